"""Models from ONNX Runtime's quantizer and their operators, compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_frontend.text_models import run_onnxruntime
from onnxruntime import quantization
from operators.single_node import (
    DynamicInput,
    Initializer,
    build_node_model,
    check_node,
    generate_floats,
    generate_integers,
)
from quantization import networks
from quantization.networks import measure_error

import graphkiln
from graphkiln import frontends
from graphkiln.passes import optimize

MICROSOFT = {"domain": "com.microsoft"}


def list_op_kinds(model):
    return [node.op.kind for node in optimize(frontends.import_model(model).graph)[0].nodes]


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("quant_format", "activations", "per_channel"), [("QDQ", "QInt8", True), ("QOperator", "QUInt8", False)]
)
def test_static_model_keeps_8_bit_activations(quant_format, activations, per_channel, tmp_path):
    source, path = networks.save_network(networks.build_convnet(), tmp_path), tmp_path / "int8.onnx"
    # With the full range, ONNX Runtime saturates on CPUs without VNNI.
    options = {"activation_type": quantization.QuantType[activations], "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static(
        source, path, FeedReader(networks.generate_images(4)), quantization.QuantFormat[quant_format], **options
    )
    assert measure_error(graphkiln.load(path), onnx.load(path), networks.generate_images(2, seed=1)) < 1e-2
    graph = optimize(frontends.import_model(path).graph)[0]
    assert [node.op.kind for node in graph.nodes].count("integer_product") == 6
    assert {node.dtype.itemsize for node in graph.nodes if node.op.kind in ("concat", "pad")} == {1}


def test_dynamic_model_fuses_attention_and_projections(tmp_path):
    source, path = networks.save_network(networks.build_transformer(), tmp_path), tmp_path / "int8.onnx"
    quantization.quantize_dynamic(source, path, per_channel=True, reduce_range=True)
    assert measure_error(graphkiln.load(path), onnx.load(path), networks.generate_token_ids(2)) < 3e-3
    op_kinds = list_op_kinds(path)
    assert [op_kinds.count(kind) for kind in ("integer_product", "attention", "layer_norm", "gelu")] == [3, 1, 1, 1]


def create_scalar(value, dtype=np.float32):
    return Initializer(np.array(value, dtype))


def generate_scales(*shape):
    return np.abs(generate_floats(*shape)) / 50 + np.float32(0.01)


QUANTIZED_INPUT = [generate_integers(np.uint8, 2, 4, 5, 3), create_scalar(0.0231), create_scalar(99, np.uint8)]


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")])
def test_matmul_n_bits_becomes_weight_only_gemm(bits, zeros):
    zero_points = {
        "packed": [generate_integers(np.uint8, 20, 3 if bits == 8 else 2)],
        "float": [generate_floats(20, 3) + 8],
        None: [],
    }
    weights = [generate_integers(np.uint8, 20, 3, 4 * bits), generate_scales(20, 3), *zero_points[zeros]]
    operands = [DynamicInput(generate_floats(2, 5, 80), "nm"), *map(Initializer, weights)]
    options = {"K": 80, "N": 20, "bits": bits, "block_size": 32, **MICROSOFT}
    check_node("MatMulNBits", operands, **options)
    (product,) = optimize(frontends.import_model(build_node_model("MatMulNBits", operands, **options)[0]).graph)[
        0
    ].outputs
    assert (product.op.kind, product.op.bits, product.op.group) == ("weight_only_product", bits, 32)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_gather_block_quantized_matches_onnxruntime(bits, zeros):
    table, zero_points = (
        generate_integers(np.uint8, 9, 8 * bits),
        [Initializer(generate_integers(np.uint8, 9, bits // 2))] * zeros,
    )
    operands = [
        Initializer(table),
        DynamicInput(np.int64([[8, 0, -2]]), "nm"),
        Initializer(generate_scales(9, 4)),
        *zero_points,
    ]
    check_node("GatherBlockQuantized", operands, bits=bits, block_size=16, **MICROSOFT)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [3, 1], "channels_last": 1}),
    ],
)
def test_qlinear_unary_operator_matches_onnxruntime(name, attributes):
    check_node(name, [*QUANTIZED_INPUT, create_scalar(0.0317), create_scalar(9, np.uint8)], **attributes, **MICROSOFT)


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax_matches_onnxruntime(opset):
    model, feeds = build_node_model(
        "QLinearSoftmax", [*QUANTIZED_INPUT, create_scalar(1 / 256), create_scalar(0, np.uint8)], axis=2, **MICROSOFT
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    actual, (expected,) = graphkiln.load(model).run(feeds)["y0"], run_onnxruntime(model, feeds)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1, strict=True)


def test_qlinear_where_matches_onnxruntime():
    branches = [generate_integers(np.uint8, 3, 4), create_scalar(0.0231), create_scalar(99, np.uint8)]
    branches += [generate_integers(np.uint8, 4), create_scalar(0.0173), create_scalar(3, np.uint8)]
    check_node(
        "QLinearWhere",
        [generate_floats(3, 4) > 0, *branches, create_scalar(0.0317), create_scalar(90, np.uint8)],
        **MICROSOFT,
    )


def test_fused_integer_gemms_match_onnxruntime():
    weights, x = (
        [Initializer(generate_integers(np.int8, 16, 24) // 2), Initializer(generate_scales(24))],
        generate_integers(np.uint8, 2, 5, 16),
    )
    zero, bias = create_scalar(120, np.uint8), Initializer(generate_floats(24))
    check_node("DynamicQuantizeMatMul", [generate_floats(2, 5, 16), *weights, None, bias], **MICROSOFT)
    check_node("MatMulIntegerToFloat", [x, weights[0], create_scalar(0.02), weights[1], zero, None, bias], **MICROSOFT)
    check_node(
        "QAttention", [x, weights[0], bias, create_scalar(0.002), weights[1], None, zero], num_heads=2, **MICROSOFT
    )
    weights = [Initializer(generate_integers(np.int8, 24, 16) // 2), weights[1], Initializer(np.zeros(24, np.int8))]
    operands = [x[0], create_scalar(0.02), zero, *weights, Initializer(np.arange(24, dtype=np.int32) * 99)]
    check_node("QGemm", operands, transB=1, alpha=0.5, **MICROSOFT)


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4_matches_onnxruntime(kind):
    operands = [
        generate_floats(2, 5, 24),
        Initializer(generate_integers(np.uint8, 10 * 12)),
        Initializer(generate_scales(15) * 50),
    ]
    check_node("MatMulBnb4", operands, K=24, N=10, block_size=16, quant_type=kind, **MICROSOFT)


def test_qembed_layer_normalization_matches_onnxruntime():
    ids = [np.int32([[3, 0, 8], [1, 1, 2]]), np.int32([[0, 0, 1], [0, 1, 1]])]
    tables = [Initializer(generate_integers(np.uint8, *shape)) for shape in ((9, 16), (5, 16), (2, 16), (16,), (16,))]
    parameters = [
        *(create_scalar(n / 100) for n in range(1, 6)),
        *(create_scalar(n, np.uint8) for n in range(100, 150, 10)),
    ]
    check_node(
        "QEmbedLayerNormalization",
        [*ids, *tables, np.int32([[1, 1, 1], [1, 0, 0]]), *parameters],
        outputs=2,
        **MICROSOFT,
    )


@pytest.mark.parametrize(("weight_type", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_dynamic_quantize_lstm_matches_onnxruntime(weight_type, per_channel, tmp_path):
    text = """(float[steps, 2, 24] x) => (float[steps, 2, 2, 16] y) {
        y = LSTM<direction="bidirectional", hidden_size=16>(x, w, r, b)
    }"""
    weights = {"w": generate_floats(2, 64, 24) / 5, "r": generate_floats(2, 64, 16) / 4, "b": generate_floats(2, 128)}
    source, path = networks.save_network(networks.build_network(text, **weights), tmp_path), tmp_path / "int8.onnx"
    options = {"weight_type": quantization.QuantType[weight_type], "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_dynamic(source, path, **options)
    assert measure_error(graphkiln.load(path), onnx.load(path), [{"x": generate_floats(7, 2, 24)}]) < 2e-2
    assert "weight_only_product" in list_op_kinds(path)
