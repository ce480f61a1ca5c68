"""Operators on float16, bfloat16 and float64 operands, compared with their float32 results."""

import ml_dtypes
import numpy as np
import pytest
from operators.single_node import Initializer, generate_floats, run_node

IMAGE, REGION = generate_floats(1, 2, 4, 5), np.float32([[0.5, 1, 3, 2.5]])
CASES = {
    "Resize": ([IMAGE, None, Initializer(np.float32([1, 1, 1.5, 2]))], {"mode": "cubic"}),
    "ConvTranspose": ([IMAGE, generate_floats(2, 3, 3, 3), generate_floats(3)], {"strides": [2, 2]}),
    "LSTM": (
        [generate_floats(3, 2, 4), generate_floats(1, 8, 4), generate_floats(1, 8, 2), generate_floats(1, 16)],
        {"hidden_size": 2},
    ),
    "GRU": (
        [generate_floats(3, 2, 4), generate_floats(1, 6, 4), generate_floats(1, 6, 2), generate_floats(1, 12)],
        {"hidden_size": 2},
    ),
    "Attention": ([IMAGE, IMAGE, IMAGE, generate_floats(4, 4)], {"opset": 23, "is_causal": 1}),
    "GridSample": ([IMAGE, generate_floats(1, 3, 3, 2)], {}),
    "RoiAlign": ([IMAGE, REGION, np.int64([0])], {"output_height": 2}),
    "DeformConv": ([IMAGE, generate_floats(3, 2, 2, 2), generate_floats(1, 8, 3, 4)], {}),
    "Col2Im": ([generate_floats(1, 4, 4), Initializer(np.int64([3, 3])), Initializer(np.int64([2, 2]))], {}),
    "DFT": ([generate_floats(2, 6, 2)], {}),
    "Det": ([generate_floats(3, 3)], {}),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (ml_dtypes.bfloat16, 3e-2), (np.float64, 1e-5)])
@pytest.mark.parametrize("name", CASES)
def test_operator_preserves_float_type_and_matches_float32(name, dtype, tolerance):
    def cast_operands(operands, source, target):
        return [x.astype(target) if isinstance(x, np.ndarray) and x.dtype == source else x for x in operands]

    operands, options = CASES[name]
    operands = cast_operands(operands, np.float32, dtype)
    (actual,), (expected,) = (
        run_node(name, inputs, **options) for inputs in (operands, cast_operands(operands, dtype, np.float32))
    )
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
