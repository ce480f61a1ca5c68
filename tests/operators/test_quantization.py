"""The standard quantization operators."""

import numpy as np
import pytest
from operators.single_node import (
    DynamicInput,
    Initializer,
    build_node_model,
    check_node,
    generate_floats,
    generate_integers,
    run_node,
    run_onnx_reference,
)

from graphkiln import GraphkilnError, frontends
from graphkiln.ops import gguf
from graphkiln.ops.quantization import Dequantize, Granularity


def generate_scales(*shape):
    return np.abs(generate_floats(*shape)) / 50 + np.float32(0.01)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize(("shape", "options"), [((), {}), ((10,), {"axis": -1}), ((6, 3), {"block_size": 4})])
def test_quantize_and_dequantize_support_each_granularity(dtype, shape, options):
    parameters = [Initializer(generate_scales(*shape)), Initializer(generate_integers(dtype, *shape))]
    check_node(
        "QuantizeLinear", [DynamicInput(generate_floats(6, 10), "ab"), *parameters], run_onnx_reference, **options
    )
    check_node(
        "DequantizeLinear",
        [DynamicInput(generate_integers(dtype, 6, 10), "ab"), *parameters],
        run_onnx_reference,
        **options,
    )


def test_dequantize_imports_as_one_node_and_drops_all_zero_zero_point():
    model, _ = build_node_model(
        "DequantizeLinear",
        [generate_integers(np.int8, 2, 3), Initializer(generate_scales(3)), Initializer(np.zeros(3, np.int8))],
    )
    (result,) = frontends.import_model(model).graph.outputs
    assert (result.op, len(result.inputs)) == (Dequantize(np.dtype(np.float32), Granularity(1)), 2)


def test_quantize_rejects_scale_count_mismatch():
    with pytest.raises(GraphkilnError, match="dimension 4, but its required shape has 3"):
        run_node("QuantizeLinear", [generate_floats(2, 3), generate_scales(4)])


@pytest.mark.parametrize("x", [generate_floats(5, 7), np.abs(generate_floats(9)), np.zeros(4, np.float32)])
def test_dynamic_quantize_matches_onnxruntime(x):
    check_node("DynamicQuantizeLinear", [DynamicInput(x, "n")], outputs=3)


def test_matmul_integer_is_exact_beyond_float32_precision():
    a, b = np.full((2, 3, 2001), 255, np.uint8), generate_integers(np.uint8, 2001, 5)
    check_node(
        "MatMulInteger",
        [DynamicInput(a, "nm"), Initializer(b), np.uint8(2), Initializer(generate_integers(np.uint8, 5))],
        run_onnx_reference,
    )


def test_conv_integer_pads_with_zero_point():
    operands = [
        generate_integers(np.uint8, 2, 4, 5, 6),
        Initializer(generate_integers(np.uint8, 6, 2, 3, 3)),
        np.uint8(9),
        Initializer(np.uint8(100)),
    ]
    check_node("ConvInteger", operands, group=2, pads=[1, 2, 0, 1], strides=[2, 1])


def test_qlinear_conv_supports_per_channel_scales():
    x = [generate_integers(np.uint8, 1, 4, 6, 6), Initializer(generate_scales()), Initializer(np.uint8(120))]
    weight = [
        Initializer(generate_integers(np.int8, 5, 4, 3, 3)),
        Initializer(generate_scales(5)),
        Initializer(np.zeros(5, np.int8)),
    ]
    result = [Initializer(np.float32(0.5)), Initializer(np.uint8(128))]
    check_node(
        "QLinearConv",
        [*x, *weight, *result, Initializer(np.arange(5, dtype=np.int32) * 999)],
        run_onnx_reference,
        pads=[1] * 4,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", gguf.BLOCK_FORMATS)
def test_dequantize_packed_decodes_gguf_format(name):
    layout = gguf.BLOCK_FORMATS[name]
    options = {"format": f"gguf:{name}", "shape": [3, 2 * layout.element_count]}
    check_node(
        "DequantizePacked",
        [generate_integers(np.uint8, 6 * layout.byte_count)],
        run_onnx_reference,
        opset=29,
        **options,
    )


def test_dequantize_packed_rejects_unsupported_gguf_format():
    with pytest.raises(GraphkilnError, match="got 'gguf:iq1_s'"):
        run_node("DequantizePacked", [generate_integers(np.uint8, 50)], opset=29, format="gguf:iq1_s", shape=[256])
