#!/usr/bin/env python
"""Build models of families that the zoo lacks, to test coverage. Usage: further_models.py [NAME...]

The models have the zoo's layout, under a separate root. Set `ZOO` to that root to run compare.py on them.
A name that ends in `_dynamo` or `_traced` says which of PyTorch's two exporters wrote the model.
"""

import functools
import os
from pathlib import Path
from unittest import mock

import numpy as np
from zoo import (
    Cases,
    Feed,
    build_zoo,
    compute_expected_outputs,
    download_from_hub,
    export_model,
    generate_chirp,
    import_timm,
    load_photos,
    tokenize_text,
)

ROOT_DIRECTORY = Path(os.environ.get("FURTHER_MODELS", Path.home() / ".cache" / "graphkiln-further"))
SEQUENCE_AXES = {0: "batch", 1: "sequence"}
IMAGE_AXES = {"pixels": {0: "batch", 2: "height", 3: "width"}}


def create_image_cases(*shapes: tuple[int, int, int]) -> Cases:
    return {"x".join(map(str, shape)): {"pixels": load_photos(*shape) * 4 - 2} for shape in shapes}


def create_text_cases(repo: str) -> Cases:
    return {f"{batch}x{length}": tokenize_text(repo, batch, length) for batch, length in ((1, 32), (3, 11))}


def build_distilgpt2(directory: Path, dynamo: bool) -> Cases:
    """Export DistilGPT2 to `directory`, with the dynamo exporter if `dynamo`.

    It is a causal language model with learned position embeddings.
    """
    from transformers import AutoModelForCausalLM

    repo = "distilbert/distilgpt2"
    export_model(
        directory, AutoModelForCausalLM.from_pretrained(repo),
        lambda n, ids, mask: n(ids, attention_mask=mask, use_cache=False).logits,
        tokenize_text(repo, 2, 16), {"input_ids": SEQUENCE_AXES, "attention_mask": SEQUENCE_AXES}, ["logits"], dynamo,
    )  # fmt: skip
    return create_text_cases(repo)


def build_t5_small(directory: Path, dynamo: bool) -> Cases:
    """Export T5-small to `directory`, with the dynamo exporter if `dynamo`.

    It is an encoder-decoder model with bucketed relative positions.
    """
    from transformers import AutoModelForSeq2SeqLM

    repo = "google-t5/t5-small"

    def create_feed(batch: int, source: int, target: int) -> Feed:
        return tokenize_text(repo, batch, source) | {"decoder_ids": tokenize_text(repo, batch, target)["input_ids"]}

    dynamic = {"input_ids": SEQUENCE_AXES, "attention_mask": SEQUENCE_AXES, "decoder_ids": {0: "batch", 1: "target"}}
    export_model(
        directory, AutoModelForSeq2SeqLM.from_pretrained(repo),
        lambda n, ids, mask, target: n(ids, mask, decoder_input_ids=target, use_cache=False).logits,
        create_feed(2, 16, 7), dynamic, ["logits"], dynamo,
    )  # fmt: skip
    return {"1x32x8": create_feed(1, 32, 8), "3x11x1": create_feed(3, 11, 1)}


def build_mpnet(directory: Path, dynamo: bool) -> Cases:
    """Export MPNet to `directory`, with the dynamo exporter if `dynamo`.

    It is a sentence encoder whose position ids are a cumulative sum.
    """
    from transformers import AutoModel

    repo = "sentence-transformers/all-mpnet-base-v2"
    export_model(
        directory, AutoModel.from_pretrained(repo), lambda n, ids, mask: n(ids, mask).last_hidden_state,
        tokenize_text(repo, 2, 16), {"input_ids": SEQUENCE_AXES, "attention_mask": SEQUENCE_AXES}, ["hidden"], dynamo,
    )  # fmt: skip
    return create_text_cases(repo)


def build_wav2vec2(directory: Path, dynamo: bool) -> Cases:
    """Export wav2vec 2.0 to `directory`, with the dynamo exporter if `dynamo`.

    It is a speech recognizer with strided and grouped 1-D convolutions and group norm.
    """
    from transformers import AutoModelForCTC

    export_model(
        directory, AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"), lambda n, x: n(x).logits,
        {"audio": np.stack([generate_chirp(8000)] * 2)}, {"audio": {0: "batch", 1: "samples"}}, ["logits"], dynamo,
    )  # fmt: skip
    return {"1s": {"audio": generate_chirp(16000)[None]}, "2x0.3s": {"audio": generate_chirp(9998).reshape(2, -1)}}


def build_whisper_decoder(directory: Path, dynamo: bool) -> Cases:
    """Export Whisper's decoder to `directory`, with the dynamo exporter if `dynamo`.

    It is a text decoder with cross-attention over audio features.
    """
    from transformers import WhisperForConditionalGeneration

    repo = "openai/whisper-tiny"

    def create_feed(batch: int, length: int, frames: int) -> Feed:
        encoder_states = np.random.default_rng(0).standard_normal((batch, frames, 384), np.float32)
        return {"input_ids": tokenize_text(repo, batch, length)["input_ids"], "encoder_states": encoder_states}

    def run_decoder(network, ids, encoder_states):
        hidden = network.model.decoder(ids, ids >= 0, encoder_hidden_states=encoder_states, use_cache=False)
        return network.proj_out(hidden.last_hidden_state)

    dynamic = {"input_ids": SEQUENCE_AXES, "encoder_states": {0: "batch", 1: "frames"}}
    network = WhisperForConditionalGeneration.from_pretrained(repo)
    export_model(directory, network, run_decoder, create_feed(2, 5, 30), dynamic, ["logits"], dynamo)
    return {"1x8": create_feed(1, 8, 1500), "3x1": create_feed(3, 1, 77)}


def build_detr(directory: Path, dynamo: bool) -> Cases:
    """Export DETR to `directory`, with the dynamo exporter if `dynamo`.

    It is an object detector: a ResNet, sinusoidal positions from a resized mask, and a transformer.
    """
    import torch
    from transformers import DetrForObjectDetection
    from transformers.models.timm_backbone import modeling_timm_backbone

    def run_detector(network, pixels):
        outputs = network(pixels, torch.ones_like(pixels[:, 0]))
        return outputs.logits, outputs.pred_boxes

    # transformers reports timm as missing unless torchvision is installed, which the backbone does not use.
    with mock.patch.multiple(modeling_timm_backbone, create=True, timm=import_timm(), requires_backends=mock.Mock()):
        network = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    export_model(
        directory, network, run_detector, {"pixels": load_photos(2, 128, 160)}, IMAGE_AXES, ["logits", "boxes"], dynamo
    )
    return create_image_cases((1, 256, 320), (2, 97, 130))


def build_dinov2(directory: Path, dynamo: bool) -> Cases:
    """Export DINOv2 to `directory`, with the dynamo exporter if `dynamo`.

    It is an image encoder that resizes its position embeddings bicubically.
    """
    from transformers import AutoModel

    export_model(
        directory, AutoModel.from_pretrained("facebook/dinov2-small"), lambda n, x: n(x).last_hidden_state,
        {"pixels": load_photos(2, 70, 98)}, IMAGE_AXES, ["hidden"], dynamo,
    )  # fmt: skip
    return create_image_cases((1, 224, 224), (2, 56, 126))


def build_segformer_untrained(directory: Path, dynamo: bool) -> Cases:
    """Export SegFormer-B0 with random weights to `directory`, with the dynamo exporter if `dynamo`.

    It is a segmentation model with bilinear upsampling.
    """
    import torch
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    torch.manual_seed(0)
    network = SegformerForSemanticSegmentation(SegformerConfig(num_labels=19))
    export_model(
        directory,
        network,
        lambda n, x: n(x).logits,
        {"pixels": load_photos(2, 128, 160)},
        IMAGE_AXES,
        ["logits"],
        dynamo,
    )
    return create_image_cases((1, 256, 256), (2, 100, 135))


def build_kokoro(directory: Path) -> Cases:
    """Save a text-to-speech model with LSTMs, data-dependent shapes and transposed convolutions in `directory`.

    The model computes the phase of an STFT in which some imaginary parts are only rounding noise, so no two
    implementations give the same waveform. That spectrum becomes an input here, which makes the rest comparable.
    """
    import onnx

    download_from_hub(directory, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    random = np.random.default_rng(0)
    phonemes, style = np.int64([[0, *random.integers(43, 68, 8), 0]]), random.normal(0, 0.1, (1, 256))
    feed = {"input_ids": phonemes, "style": np.float32(style), "speed": np.float32([1])}
    model = onnx.load(directory / "model.onnx")
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = onnx.helper.make_tensor_value_info(stft.output[0], onnx.TensorProto.FLOAT, [1, "frames", 11, 2])
    model.graph.output.append(spectrum)
    onnx.save(model, directory / "model.onnx")
    feed[spectrum.name] = compute_expected_outputs(directory, feed)[spectrum.name]
    model.graph.output.pop()
    model.graph.input.append(spectrum)
    model.graph.node.remove(stft)
    onnx.save(model, directory / "model.onnx")
    return {"10": feed}


def build_minilm_fused(directory: Path) -> Cases:
    """Save the zoo's minilm in `directory` after ONNX Runtime has fused it into com.microsoft operators."""
    import onnxruntime

    download_from_hub(directory, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / "model.onnx")
    onnxruntime.InferenceSession((directory / "model.onnx").read_bytes(), options)
    cases = create_text_cases("sentence-transformers/all-MiniLM-L6-v2")
    return {name: feed | {"token_type_ids": 0 * feed["input_ids"]} for name, feed in cases.items()}


#: Each of these is built once with each of PyTorch's exporters.
PYTORCH_BUILDERS = {
    "distilgpt2": build_distilgpt2,
    "t5_small": build_t5_small,
    "mpnet": build_mpnet,
    "wav2vec2": build_wav2vec2,
    "whisper_decoder": build_whisper_decoder,
    "detr": build_detr,
    "dinov2": build_dinov2,
    "segformer_untrained": build_segformer_untrained,
}
BUILDERS = {
    f"{name}_{suffix}": functools.partial(builder, dynamo=dynamo)
    for name, builder in PYTORCH_BUILDERS.items()
    for suffix, dynamo in (("traced", False), ("dynamo", True))
} | {"kokoro": build_kokoro, "minilm_fused": build_minilm_fused}

if __name__ == "__main__":
    build_zoo(BUILDERS, ROOT_DIRECTORY)
