#!/usr/bin/env python
"""Measure the error that rounding differences cause in the published, dynamically quantized int8 MiniLM.

The reference is ONNX Runtime with its optimizations off. The inputs are passages of Python's language reference.
"""

import argparse
import pydoc_data.topics

import numpy as np
from transformers import AutoTokenizer
from zoo import find_cases

import graphkiln
from graphkiln.tools.common.baseline_runtimes import load_onnxruntime

SEQUENCE_LENGTH, ERROR_THRESHOLD = 128, 5e-2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=300)
    passage_count = parser.parse_args().passages
    ((path, _),) = find_cases(["minilm_int8"])
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    rows = tokenizer(text, max_length=SEQUENCE_LENGTH, truncation=True, return_overflowing_tokens=True)["input_ids"][
        :passage_count
    ]
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in (np.int64([row]) for row in rows)
    ]

    def compute_outputs(run) -> list[np.ndarray]:
        return [next(iter(run(feed).values())) for feed in feeds]

    expected = compute_outputs(load_onnxruntime(path, 1, optimize=False))
    for name, run in {"graphkiln": graphkiln.load(path).run, "onnxruntime": load_onnxruntime(path, 1)}.items():
        errors = np.array(
            [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(compute_outputs(run), expected, strict=True)]
        )
        fraction = np.mean(errors <= ERROR_THRESHOLD)
        summary = f"median error {np.median(errors):.3f}, max {errors.max():.3f}"
        print(f"{name}: {summary}, {fraction:.0%} within {ERROR_THRESHOLD}")


if __name__ == "__main__":
    main()
