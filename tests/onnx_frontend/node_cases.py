"""ONNX's node test cases, and the expected failures among them."""

import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


def convert_to_arrays(tensors):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in tensors]


def _is_numeric(case):
    tensors = (x for data_set in case.data_sets for side in data_set for x in convert_to_arrays(side))
    return all(isinstance(x, np.ndarray | np.generic) and x.dtype != object for x in tensors)


def _is_random(case):
    """Return whether `case` expects the stream of NumPy's generator, which the standard does not prescribe."""
    is_dropout = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
    return is_dropout or case.name.startswith("test_bernoulli")


with warnings.catch_warnings(action="ignore"):  # generating the cases deliberately divides by zero
    _ALL_CASES = load_model_tests(kind="node")
CASES = {case.name: case for case in _ALL_CASES if _is_numeric(case) and not _is_random(case)}
NON_NUMERIC_CASES = {case.name: case for case in _ALL_CASES if not _is_numeric(case)}

_LINES = Path(__file__).with_name("expected_failures.txt").read_text().splitlines()
EXPECTED_FAILURES = dict(line.split() for line in _LINES if line and not line.startswith("#"))
