"""Rare attribute combinations and outputs of standard operators, compared with ONNX Runtime."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, check_node, generate_floats, run_node


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool", "LpPool"])
def test_valid_padding_honors_ceil_mode(op_type):
    image = DynamicInput(generate_floats(1, 2, 6, 7), "..hw")
    check_node(op_type, [image], auto_pad="VALID", ceil_mode=1, kernel_shape=[3, 2], strides=[2, 2])


def test_batch_normalization_returns_saved_statistics():
    parameters = [np.abs(generate_floats(3, seed=seed)) for seed in range(4)]
    check_node("BatchNormalization", [generate_floats(2, 3, 4), *parameters], outputs=5, opset=9)


def test_gemm_treats_vector_as_row():
    """Check that Gemm treats a vector operand as a row.

    Match ONNX Runtime's kernel, which receives a vector only if shape inference does not know the rank.
    """
    a, b, c = generate_floats(4), generate_floats(3, 4), generate_floats(3)
    np.testing.assert_allclose(run_node("Gemm", [a, b, c], transB=1)[0], a[None] @ b.T + c, 1e-5, strict=True)


@pytest.mark.parametrize("axes", ["..", "n."], ids=["static", "dynamic"])
def test_mean_of_empty_axis_is_zero(axes):
    check_node("ReduceMean", [DynamicInput(generate_floats(0, 3), axes)], opset=17, axes=[0])


@pytest.mark.parametrize("keepdims", [0, 1])
def test_scalar_reduces_along_axis(keepdims):
    """Check that a scalar reduces along axis -1 with `keepdims`.

    PyTorch's export of ``x.squeeze().sum(-1)`` does this for one element.
    """
    scalar = np.array(-3, np.float32)
    (total,) = run_node("ReduceSumSquare", [scalar], opset=17, axes=[-1], keepdims=keepdims)
    np.testing.assert_array_equal(total, np.array(9, np.float32), strict=True)
    np.testing.assert_array_equal(
        run_node("ArgMax", [scalar], keepdims=keepdims)[0], np.array(0, np.int64), strict=True
    )
