"""Integer operators whose intermediate results do not fit their element type."""

from fractions import Fraction

import numpy as np
import pytest
from operators.single_node import DynamicInput, Initializer, check_node, generate_integers, run_node


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("axes", ["..", "rc"], ids=["static", "dynamic"])
def test_mean_does_not_overflow(dtype, axes):
    x = generate_integers(dtype, 12, 300)
    x[0], x[1] = np.iinfo(dtype).max, np.iinfo(dtype).min
    (actual,) = run_node("ReduceMean", [DynamicInput(x, axes), Initializer(np.int64([1]))], keepdims=0)
    expected = [int(Fraction(sum(row), len(row))) for row in x.tolist()]
    np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("op_type", ["ReduceMean", "ReduceL2"])
def test_int32_reduction_matches_onnxruntime(op_type):
    check_node(op_type, [generate_integers(np.int32, 6, 40) // 8, Initializer(np.int64([1]))])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.float32])
@pytest.mark.parametrize(("bias", "lambd"), [(1.5, 1.5), (0.75, 2.5), (-2.25, 0.5)])
def test_shrink_truncates_result(dtype, bias, lambd):
    check_node("Shrink", [np.arange(0 if dtype == np.uint8 else -6, 7).astype(dtype)], bias=bias, lambd=lambd)
