"""Tests of the attributes of .ms operators, compared with NumPy."""

import numpy as np
import pytest
from mindspore_frontend.cases import assert_outputs_close, interpret_model
from mindspore_frontend.write_ms import TYPE_IDS, ModelInput, Quantized, assemble_model, create_node, encode_model
from numpy.lib.stride_tricks import sliding_window_view

PAD_MODES = {"pad": 0, "valid": 2}


def run_node(*arguments, **attributes):
    model, inputs = assemble_model([create_node(*arguments, **attributes)])
    return interpret_model(encode_model(model), inputs)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_constant", [True, False])
def test_quant_dtype_cast_dequantizes_along_axis(axis, is_constant):
    values, scales = np.random.default_rng(0).integers(-100, 100, (3, 3), np.int8), np.float32([0.5, 0.02, 3])
    operand = Quantized(values if is_constant else ModelInput(values), scales.tolist(), 4)
    actual = run_node("QuantDTypeCast", operand, src_t=TYPE_IDS["int8"], dst_t=TYPE_IDS["float32"], axis=axis)
    assert_outputs_close(actual, [(values - np.float32(4)) * np.expand_dims(scales, 1 - axis)])


@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_conv_applies_pad_list(pad_mode):
    rng = np.random.default_rng(0)
    image, weights = (rng.standard_normal(shape, np.float32) for shape in ((1, 5, 6, 2), (4, 3, 3, 2)))
    window = {"stride": [2, 1], "dilation": [1, 1], "pad_mode": PAD_MODES[pad_mode], "pad_list": [1, 2, 0, 1]}
    windows = sliding_window_view(np.pad(image, [(0, 0), (1, 2), (0, 1), (0, 0)]), (3, 3), (1, 2))[:, ::2]
    expected = np.einsum("nhwcyx,fyxc->nhwf", windows, weights)
    assert_outputs_close(run_node("Conv2DFusion", ModelInput(image), weights, group=1, **window), [expected])


def test_integer_mean_does_not_overflow():
    values = np.int32([[2**31 - 1, 2**31 - 3], [-(2**31), -(2**30)]])
    actual = run_node("ReduceFusion", ModelInput(values), [1], mode=0, results=("int32",))
    np.testing.assert_array_equal(actual[0], values.mean(1, float))
