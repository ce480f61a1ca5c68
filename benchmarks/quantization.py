#!/usr/bin/env python
"""Quantize zoo models, and measure their size, their latency and their error on held-out inputs."""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from quantization_data import load_crops, load_passages, load_token_ids
from zoo import ZOO_DIRECTORY, Feed, find_model_file, load_feed

import graphkiln
from graphkiln.tools.common import measurement
from graphkiln.tools.quantize import quantize

#: The model and the options of each case.
CASES = {
    "minilm_dynamic": ("minilm", {"mode": "dynamic"}),
    "resnet50_static": ("resnet50", {"mode": "static"}),
    "resnet50_static_varied": ("resnet50", {"mode": "static"}),
    "smollm2_8bit": ("smollm2", {"mode": "weight"}),
    "smollm2_4bit": ("smollm2", {"mode": "weight", "bits": 4}),
    "smollm2_4bit_calibrated": ("smollm2", {"mode": "weight", "bits": 4}),
    "minilm_max_error": ("minilm", {"mode": "dynamic", "max_error": 0.01}),
    "resnet50_max_error": ("resnet50", {"mode": "static", "max_error": 0.01}),
    "mobilenetv3_max_error": ("mobilenetv3", {"mode": "static", "max_error": 0.01}),
}
ZOO_CASES = {"minilm": "1x128", "smollm2": "decode"}
SMOLLM2_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODE_LENGTH = 500


def create_prefill_feed(model: graphkiln.Model, ids: np.ndarray) -> Feed:
    """Return the inputs of the decoder `model` for the prompt `ids` and an empty KV cache."""
    feed = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for x in model.inputs[3:]}
    return feed | {
        "input_ids": ids[None],
        "attention_mask": ids[None] * 0 + 1,
        "position_ids": np.arange(len(ids))[None],
    }


def load_samples(name: str, model: graphkiln.Model, split: str) -> list[Feed]:
    if name == "smollm2":
        return [
            create_prefill_feed(model, ids) for ids in load_token_ids(SMOLLM2_REPO, split)[: 12 * 128].reshape(12, 128)
        ]
    return load_passages(split) if name == "minilm" else load_crops(split)


def predict_next_tokens(model: graphkiln.Model, split: str) -> np.ndarray:
    """Return the top-1 prediction of `model` after each token of `split`, decoding with its own KV cache."""
    ids = load_token_ids(SMOLLM2_REPO, split)[:DECODE_LENGTH]
    feed, predictions = create_prefill_feed(model, ids[:1]), []
    for position, token in enumerate(ids):
        feed["input_ids"], feed["position_ids"] = np.int64([[token]]), np.int64([[position]])
        feed["attention_mask"] = np.ones((1, position + 1), np.int64)
        logits, *present = model.run(feed).values()
        predictions.append(logits.argmax())
        feed |= {x.name: past for x, past in zip(model.inputs[3:], present, strict=True)}
    return np.array(predictions)


@functools.cache
def load_float_model(name: str) -> graphkiln.Model:
    return graphkiln.load(find_model_file(ZOO_DIRECTORY / name))


@functools.cache
def predict_expected_tokens(split: str) -> np.ndarray:
    return predict_next_tokens(load_float_model("smollm2"), split)


def load_zoo_feed(name: str) -> Feed:
    return load_feed(find_model_file(ZOO_DIRECTORY / name), ZOO_CASES.get(name, "b1"))


def evaluate_quantization(case: str, output: Path) -> None:
    """Quantize the model of `case` to `output`, and print its size and its error on each data split."""
    name, options = CASES[case]
    calibrated = options["mode"] == "static" or "max_error" in options or case.endswith("calibrated")
    calibration = load_samples(name, load_float_model(name), "calibration") if calibrated else None
    splits = ["tuning", "test"] if name in ("minilm", "smollm2") else ["tuning", "wallpapers", "test"]
    if case.endswith("varied"):
        calibration = calibration + load_crops("wallpapers")[::2]
        splits.remove("wallpapers")
    start = time.perf_counter()
    report = quantize(find_model_file(ZOO_DIRECTORY / name), output, calibration=calibration, **options)
    sizes = f"{report.before.bytes / 1e6:.1f} MB to {report.after.bytes / 1e6:.1f} MB"
    print(f"{case}: {sizes} in {time.perf_counter() - start:.0f} s, layers {report.formats}")
    model = graphkiln.load(output)

    def measure_error(feed: Feed) -> float:
        return measurement.compute_max_relative_error(model.run(feed), load_float_model(name).run(feed))

    print(f"  error on the zoo's input: {measure_error(load_zoo_feed(name)):.4f}")
    for split in splits:
        if name == "smollm2":
            agreement = np.mean(predict_next_tokens(model, split) == predict_expected_tokens(split))
            print(f"  {split}: top-1 agreement {agreement:.1%} over {DECODE_LENGTH} positions", flush=True)
        else:
            errors = [measure_error(feed) for feed in load_samples(name, model, split)]
            summary = f"median {statistics.median(errors):.4f}, max {max(errors):.4f}"
            print(f"  {split}: errors on {len(errors)} inputs: {summary}", flush=True)


def compare_latency(case: str, output: Path, seconds: float) -> None:
    """Print the latency of the quantized model `output` and of `case`'s float model, timing each for `seconds`."""
    name = CASES[case][0]
    half, feed = graphkiln.load(find_model_file(ZOO_DIRECTORY / name), precision="half"), load_zoo_feed(name)
    models = {"fp32": load_float_model(name), "half": half, "quantized": graphkiln.load(output)}
    runs = {key: functools.partial(model.run, feed) for key, model in models.items()}
    times = measurement.time_interleaved(runs, seconds, 8, cooldown_seconds=0)
    print(f"{case} ms:", ", ".join(f"{key} {1000 * statistics.median(each):.3f}" for key, each in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep the .kiln files in this directory")
    parser.add_argument("--time-only", action="store_true", help="only time the files in the --keep directory")
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each model; 0 disables timing")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in arguments.cases or CASES:
            output = (arguments.keep or Path(temporary_directory)) / f"{case}.kiln"
            if not arguments.time_only:
                evaluate_quantization(case, output)
            if arguments.seconds:
                compare_latency(case, output, arguments.seconds)


if __name__ == "__main__":
    main()
