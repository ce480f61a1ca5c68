"""The recorded test cases, each with a model, its inputs, and the reference outputs of MindSpore or Lite."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphkiln.frontends import import_model
from graphkiln.ir import interpret_graph

MODEL_DIRECTORY = Path(__file__).with_name("models")
CASE_NAMES = sorted(path.stem for path in MODEL_DIRECTORY.glob("*.npz"))


class Case(NamedTuple):
    model: bytes
    inputs: list
    outputs: list


def load_case(name):
    with np.load(MODEL_DIRECTORY / f"{name}.npz") as arrays:
        inputs, outputs = ([arrays[key] for key in arrays if key.startswith(prefix)] for prefix in ("in", "out"))
        return Case(arrays["model"].tobytes(), inputs, outputs)


def interpret_model(model, inputs, **options):
    return interpret_graph(import_model(model, **options).graph, inputs)


def assert_outputs_close(actual, expected, tolerance=1e-4):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance, strict=True)
