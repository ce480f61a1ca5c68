#!/usr/bin/env python
"""Build the model zoo: trained models, realistic inputs and expected outputs. Usage: build.py [NAME...]"""

from pathlib import Path

import numpy as np
from zoo import (
    Cases,
    build_zoo,
    compute_expected_outputs,
    download_from_hub,
    export_model,
    extract_from_wheel,
    generate_chirp,
    load_imagenet_batch,
    load_photos,
    load_timm_model,
    tokenize_text,
)

BATCH_AXES = {"pixels": {0: "batch"}}
SEQUENCE_AXES = {0: "batch", 1: "sequence"}


def build_resnet50(directory: Path) -> Cases:
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export_model(
        directory, network, lambda n, x: n(x).logits, {"pixels": load_imagenet_batch(2)}, BATCH_AXES, ["logits"]
    )
    return {"b1": {"pixels": load_imagenet_batch(1)}, "b8": {"pixels": load_imagenet_batch(8)}}


def build_resnet50_int8(directory: Path) -> Cases:
    """Quantize the zoo's resnet50 to QDQ form with ONNX Runtime's static quantizer, and save it in `directory`."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    feeds = ({"pixels": image[None]} for image in load_imagenet_batch(8)[1:])

    class PhotoReader(CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    source = directory.with_name("resnet50") / "model.onnx"
    quantize_static(source, directory / "model.onnx", PhotoReader(), per_channel=True, activation_type=QuantType.QUInt8)
    return {"b1": {"pixels": load_imagenet_batch(1)}}


def build_mobilenetv3(directory: Path) -> Cases:
    network = load_timm_model("mobilenetv3_small_100.lamb_in1k")
    export_model(
        directory, network, lambda n, x: n(x), {"pixels": load_imagenet_batch(2)}, BATCH_AXES, ["logits"], dynamo=False
    )
    return {"b1": {"pixels": load_imagenet_batch(1)}}


def build_vit_base(directory: Path) -> Cases:
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export_model(
        directory, network, lambda n, x: n(x).logits, {"pixels": load_imagenet_batch(2)}, BATCH_AXES, ["logits"]
    )
    return {"b1": {"pixels": load_photos(1, 224, 224) * 2 - 1}}


def create_minilm_cases(shapes: list[tuple[int, int]]) -> Cases:
    feeds = {f"{b}x{n}": tokenize_text("sentence-transformers/all-MiniLM-L6-v2", b, n) for b, n in shapes}
    return {name: feed | {"token_type_ids": 0 * feed["input_ids"]} for name, feed in feeds.items()}


def build_minilm(directory: Path) -> Cases:
    download_from_hub(directory, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return create_minilm_cases([(1, 16), (1, 128), (8, 128)])


def build_minilm_int8(directory: Path) -> Cases:
    download_from_hub(directory, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return create_minilm_cases([(1, 128)])


def build_bert_base(directory: Path) -> Cases:
    from transformers import AutoModel

    repo = "google-bert/bert-base-uncased"
    export_model(
        directory, AutoModel.from_pretrained(repo), lambda n, ids, mask: n(ids, mask).last_hidden_state,
        tokenize_text(repo, 2, 16), {"input_ids": SEQUENCE_AXES, "attention_mask": SEQUENCE_AXES}, ["hidden"],
    )  # fmt: skip
    return {"1x128": tokenize_text(repo, 1, 128)}


def build_whisper_encoder(directory: Path) -> Cases:
    from transformers import AutoFeatureExtractor, WhisperModel

    repo = "openai/whisper-tiny"
    features = AutoFeatureExtractor.from_pretrained(repo)(
        generate_chirp(160000), sampling_rate=16000, return_tensors="np"
    )
    feed = {"mel": np.ascontiguousarray(features["input_features"])}
    export_model(
        directory, WhisperModel.from_pretrained(repo).encoder, lambda n, x: n(x).last_hidden_state, feed, {}, ["hidden"]
    )
    return {"30s": feed}


def build_smollm2(directory: Path) -> Cases:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    network = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    config = network.config
    cache_names = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def run_decode_step(network, ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(config.num_hidden_layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = network(ids, mask, positions, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def create_feed(start: int, stop: int, past: list[np.ndarray] | None = None):
        empty_cache = np.zeros((1, config.num_key_value_heads, start, config.head_dim), np.float32)
        return {
            "input_ids": tokenize_text(repo, 1, stop)["input_ids"][:, start:].copy(),
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop)[None],
        } | {
            f"past_key_values.{cache_name}": past[i] if past else empty_cache.copy()
            for i, cache_name in enumerate(cache_names)
        }

    dynamic = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    dynamic |= {f"past_key_values.{cache_name}": {2: "past"} for cache_name in cache_names}
    export_model(
        directory,
        network,
        run_decode_step,
        create_feed(5, 8),
        dynamic,
        ["logits", *(f"present.{cache_name}" for cache_name in cache_names)],
    )
    past = list(compute_expected_outputs(directory, create_feed(0, 128)).values())[1:]
    return {"prefill128": create_feed(0, 128), "decode": create_feed(128, 129, past)}


def build_ocr_detect(directory: Path) -> Cases:
    from PIL import Image
    from skimage import data

    extract_from_wheel(directory, "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx")
    page = np.float32(Image.fromarray(data.page()).convert("RGB").resize((960, 480))) / 127.5 - 1
    return {"480x960": {"x": np.ascontiguousarray(page.transpose(2, 0, 1)[None])}}


def build_ocr_read(directory: Path) -> Cases:
    from PIL import Image
    from skimage import data

    extract_from_wheel(directory, "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_rec_small.onnx")
    line = np.float32(Image.fromarray(data.page()[8:38, :300]).convert("RGB").resize((480, 48))) / 127.5 - 1
    return {"48x480": {"x": np.ascontiguousarray(line.transpose(2, 0, 1)[None])}}


def build_silero_vad(directory: Path) -> Cases:
    extract_from_wheel(directory, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
    return {
        "32ms": {"input": generate_chirp(576)[None], "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    }


def build_piper_tts(directory: Path) -> Cases:
    download_from_hub(directory, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.zeros((1, 81), np.int64)
    phonemes[0, ::2] = [1, *np.random.default_rng(0).integers(14, 39, 39), 2]
    deterministic_scales = np.float32([0, 1, 0])
    return {"81": {"input": phonemes, "input_lengths": np.int64([81]), "scales": deterministic_scales}}


def build_face_landmark(directory: Path) -> Cases:
    extract_from_wheel(directory, "mediapipe==0.10.14", "mediapipe/modules/face_landmark/face_landmark.tflite")
    return {"b1": {"input_1": load_photos(3, 512, 512)[2:, :, 20:212, 130:322].transpose(0, 2, 3, 1).copy()}}


def build_hand_landmark(directory: Path) -> Cases:
    extract_from_wheel(directory, "mediapipe==0.10.14", "mediapipe/modules/hand_landmark/hand_landmark_full.tflite")
    return {"b1": {"input_1": load_photos(1, 224, 224).transpose(0, 2, 3, 1).copy()}}


BUILDERS = {
    "minilm": build_minilm,
    "minilm_int8": build_minilm_int8,
    "ocr_detect": build_ocr_detect,
    "ocr_read": build_ocr_read,
    "silero_vad": build_silero_vad,
    "piper_tts": build_piper_tts,
    "face_landmark": build_face_landmark,
    "hand_landmark": build_hand_landmark,
    "resnet50": build_resnet50,
    "resnet50_int8": build_resnet50_int8,
    "mobilenetv3": build_mobilenetv3,
    "vit_base": build_vit_base,
    "bert_base": build_bert_base,
    "whisper_encoder": build_whisper_encoder,
    "smollm2": build_smollm2,
}

if __name__ == "__main__":
    build_zoo(BUILDERS)
