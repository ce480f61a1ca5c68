"""Tests of quantized, low-precision and sparse tensors. A quantized result may differ from LiteRT's by one step."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_frontend.model_builder import (
    RELU,
    RELU6,
    SAME,
    TANH,
    VALID,
    SubgraphBuilder,
    assert_outputs_close,
    compare_with_litert,
    create_quantization,
    generate_integers,
    generate_normal,
    set_fields,
)

import graphkiln
from graphkiln import frontends
from graphkiln.compiler import generate_llvm_ir
from graphkiln.passes import optimize
from graphkiln.target.registry import get_cross_target

#: For each dtype, the scale and zero point that cover a real range of about -4 to 4.
QUANT_PARAMS = {np.int8: (0.031, -9), np.uint8: (0.031, 120), np.int16: (0.000121, 0)}
parametrize_dtype = pytest.mark.parametrize("dtype", QUANT_PARAMS)


def add_quantized_input(net, dtype, *shape, seed=0):
    return net.add_input(generate_integers(*shape, dtype=dtype, seed=seed), create_quantization(*QUANT_PARAMS[dtype]))


def add_quantized_output(net, dtype, scale_factor=1.0):
    scale, zero_point = QUANT_PARAMS[dtype]
    return net.add_tensor(dtype, (), create_quantization(scale * scale_factor, zero_point))


def add_weights_and_bias(net, dtype, *shape, axis=0):
    """Add weights of `dtype` and `shape` and their bias to `net`, quantized per tensor for uint8, else along `axis`."""
    if dtype == np.uint8:
        scales = 0.003
        weights = net.add_constant(generate_integers(*shape, dtype=dtype), create_quantization(scales, 131))
    else:
        scales = np.linspace(0.001, 0.004, shape[axis])
        weights = net.add_constant(
            generate_integers(*shape, dtype=np.int8, low=-127), create_quantization(scales, 0, axis)
        )
    bias = generate_integers(shape[axis], dtype=np.int64 if dtype == np.int16 else np.int32, low=-9000, high=9000)
    return weights, net.add_constant(bias, create_quantization(scales * QUANT_PARAMS[dtype][0]))


@parametrize_dtype
def test_quantized_conv_and_matmul_match_litert(dtype):
    net, window = SubgraphBuilder(), {"padding": SAME, "stride_h": 2, "stride_w": 1}
    x = add_quantized_input(net, dtype, 2, 6, 5, 8)
    weights, bias = add_weights_and_bias(net, dtype, 7, 3, 3, 8)
    matmuls = []
    if dtype != np.uint8:
        matmuls.append(
            net.add_op("BATCH_MATMUL", x, x, options="BatchMatMul", adj_y=True, out=add_quantized_output(net, dtype, 9))
        )
    depthwise = add_weights_and_bias(net, dtype, 1, 3, 3, 8, axis=3)
    compare_with_litert(
        net,
        net.add_op(
            "CONV_2D",
            x,
            weights,
            bias,
            options="Conv2D",
            fused_activation_function=RELU6,
            out=add_quantized_output(net, dtype, 2),
            **window,
        ),
        net.add_op(
            "DEPTHWISE_CONV_2D",
            x,
            *depthwise,
            options="DepthwiseConv2D",
            depth_multiplier=1,
            out=add_quantized_output(net, dtype),
            **window,
        ),
        net.add_op(
            "TRANSPOSE_CONV",
            [2, 12, 5, 7],
            weights,
            x,
            bias,
            options="TransposeConv",
            out=add_quantized_output(net, dtype, 2),
            **window,
        ),
        net.add_op(
            "FULLY_CONNECTED",
            x,
            *add_weights_and_bias(net, dtype, 9, 40),
            options="FullyConnected",
            out=add_quantized_output(net, dtype, 2),
        ),
        matmuls,
        integer_tolerance=1,
    )


def test_integer_bias_requires_no_scale():
    net = SubgraphBuilder()
    weights, bias = add_weights_and_bias(net, np.int8, 7, 1, 1, 8)
    net.graph.tensors[bias.index].quantization = None
    options = {"options": "Conv2D", "padding": VALID, "stride_h": 1, "stride_w": 1}
    compare_with_litert(
        net,
        net.add_op(
            "CONV_2D",
            add_quantized_input(net, np.int8, 1, 3, 3, 8),
            weights,
            bias,
            out=add_quantized_output(net, np.int8),
            **options,
        ),
        integer_tolerance=1,
    )


@pytest.mark.parametrize(
    ("target", "cpu", "number_format"),
    [
        ("x86_64", "haswell", "int16"),
        ("x86_64", "alderlake", "uint8"),
        ("x86_64", "cascadelake", "uint8"),
        ("aarch64", "neoverse-n1", "int8"),
    ],
)
def test_quantized_conv_selects_integer_kernel(target, cpu, number_format):
    net, window = SubgraphBuilder(), {"padding": VALID, "stride_h": 1, "stride_w": 1, "fused_activation_function": RELU}
    x = add_quantized_input(net, np.int8, 1, 8, 8, 32)
    for _ in range(2):
        operands = add_weights_and_bias(net, np.int8, 32, 1, 1, 32)
        x = net.add_op("CONV_2D", x, *operands, options="Conv2D", out=add_quantized_output(net, np.int8), **window)
    graph, _ = optimize(frontends.import_model(net.set_outputs(x).serialize_model()).graph)
    kernels = generate_llvm_ir(graph, get_cross_target(target, cpu)).kernels
    assert [kernel.number_format for kernel in kernels if kernel.kind == "conv"] == [number_format] * 2


@parametrize_dtype
def test_quantized_arithmetic_pooling_and_reductions_match_litert(dtype):
    net, window = (
        SubgraphBuilder(),
        {"padding": SAME, "stride_h": 2, "stride_w": 2, "filter_height": 3, "filter_width": 2},
    )
    a, b = add_quantized_input(net, dtype, 1, 5, 6, 4), add_quantized_input(net, dtype, 4, seed=1)
    compare_with_litert(
        net,
        [
            net.add_op(
                n, a, b, options=n.title(), fused_activation_function=RELU, out=add_quantized_output(net, dtype, 1.7)
            )
            for n in ("ADD", "SUB", "MUL")
        ],
        [net.add_op(name, a, b, out=add_quantized_output(net, dtype)) for name in ("MAXIMUM", "MINIMUM")],
        [net.add_op(name, a, out=add_quantized_output(net, dtype, 0.8)) for name in ("RELU", "RELU6")],
        net.add_op("LEAKY_RELU", a, options="LeakyRelu", alpha=0.2, out=add_quantized_output(net, dtype)),
        net.add_op("AVERAGE_POOL_2D", a, options="Pool2D", out=add_quantized_output(net, dtype), **window),
        net.add_op(
            "MAX_POOL_2D",
            a,
            options="Pool2D",
            fused_activation_function=RELU,
            out=add_quantized_output(net, dtype),
            **window,
        ),
        net.add_op("MEAN", a, [1, 2], options="Reducer", keep_dims=True, out=add_quantized_output(net, dtype, 0.4)),
        net.add_op("SUM", a, [3], options="Reducer", out=add_quantized_output(net, dtype, 3)),
        net.add_op("QUANTIZE", a, out=add_quantized_output(net, np.int8, 1.3)),
        net.add_op("QUANTIZE", net.add_input(generate_normal(50) * 3), out=add_quantized_output(net, dtype)),
        net.add_op("DEQUANTIZE", a),
        integer_tolerance=1,
    )


@pytest.mark.parametrize(("dtype", "min_value"), [(np.int8, -128), (np.uint8, 0)])
def test_quantized_activations_match_litert(dtype, min_value):
    net = SubgraphBuilder()
    x = add_quantized_input(net, dtype, 1, 6, 8, 10)

    def add_output(scale, zero_point):
        return net.add_tensor(dtype, (), create_quantization(scale, min_value + zero_point))

    compare_with_litert(
        net,
        net.add_op("LOGISTIC", x, out=add_output(1 / 256, 0)),
        net.add_op("SOFTMAX", x, options="Softmax", beta=1.0, out=add_output(1 / 256, 0)),
        net.add_op("LOG_SOFTMAX", x, out=add_output(16 / 256, 255)),
        net.add_op("TANH", x, out=add_output(1 / 128, 128)),
        net.add_op("L2_NORMALIZATION", x, options="L2Norm", out=add_output(1 / 128, 128)),
        net.add_op("HARD_SWISH", x, out=add_output(0.02, 20)),
        net.add_op("PRELU", x, add_quantized_input(net, dtype, 10), out=add_quantized_output(net, dtype, 2)),
        net.add_op(
            "RESIZE_BILINEAR",
            x,
            [9, 13],
            options="ResizeBilinear",
            half_pixel_centers=True,
            out=add_quantized_output(net, dtype),
        ),
        integer_tolerance=1,
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_data_movement_preserves_quantized_values(dtype):
    net, paddings = SubgraphBuilder(), [[0, 0], [1, 1], [2, 0], [0, 1]]
    x, other = add_quantized_input(net, dtype, 1, 4, 4, 3), add_quantized_input(net, dtype, 1, 4, 4, 3, seed=1)
    compare_with_litert(
        net,
        net.add_op("PAD", x, paddings, out=add_quantized_output(net, dtype)),
        net.add_op("SPACE_TO_BATCH_ND", x, [2, 2], paddings[1:3], out=add_quantized_output(net, dtype)),
        net.add_op("CONCATENATION", x, other, options="Concatenation", axis=3, out=add_quantized_output(net, dtype)),
        net.add_op("TRANSPOSE", x, [3, 1, 2, 0], out=add_quantized_output(net, dtype)),
        [net.add_op("RESHAPE", x, [-1], out=out) for out in (dtype, add_quantized_output(net, dtype, 2))],
        net.add_op("TOPK_V2", x, 2, out=[add_quantized_output(net, dtype), np.int32]),
        net.add_op("ARG_MAX", x, 3, options="ArgMax", output_type=2, out=np.int32),
        net.add_op("LESS", x, other, out=bool),
        net.add_op("CAST", x),
    )


def test_load_rejects_integer_output_without_scale():
    net = SubgraphBuilder()
    with pytest.raises(graphkiln.GraphkilnError, match="output 't1' has dtype int8 but no quantization scale"):
        graphkiln.load(
            net.set_outputs(net.add_op("TANH", add_quantized_input(net, np.int8, 3), out=np.int8)).serialize_model()
        )


def test_integer_lstm_matches_litert():
    net, output_scale = SubgraphBuilder(), 1 / 128
    weights = [
        net.add_constant(generate_integers(8, width, dtype=np.int8, low=-127, seed=gate), create_quantization(0.002))
        for width in (5, 8)
        for gate in range(4)
    ]
    biases = [
        net.add_constant(generate_integers(8, low=-9000, high=9000, seed=gate), create_quantization(0.002 * 0.031))
        for gate in range(4)
    ]
    state = [
        net.add_tensor(dtype, (2, 8), create_quantization(scale), is_variable=True)
        for dtype, scale in ((np.int8, output_scale), (np.int16, 2**-11))
    ]
    operands = [add_quantized_input(net, np.int8, 2, 6, 5), *weights, None, None, None, *biases, None, None, *state]
    options = {"options": "UnidirectionalSequenceLSTM", "fused_activation_function": TANH}
    y = net.add_op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *operands,
        out=net.add_tensor(np.int8, (), create_quantization(output_scale)),
        **options,
    )
    net.graph.operators[0].intermediates = [
        net.add_tensor(np.int8, (0,), create_quantization(output_scale)).index for _ in range(5)
    ]
    compare_with_litert(net, y, integer_tolerance=1)


@pytest.mark.parametrize("flags", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_int16_resize_matches_litert(flags):
    net = SubgraphBuilder()
    x, out = add_quantized_input(net, np.int16, 1, 6, 8, 3), add_quantized_output(net, np.int16)
    compare_with_litert(
        net, net.add_op("RESIZE_BILINEAR", x, [23, 5], options="ResizeBilinear", out=out, **flags), integer_tolerance=1
    )


def test_concatenation_requantizes_inputs():
    net = SubgraphBuilder()
    inputs = (
        add_quantized_input(net, np.uint8, 3, 9),
        net.add_input(generate_integers(2, 9, dtype=np.uint8), create_quantization(0.05, 7)),
    )
    compare_with_litert(
        net,
        net.add_op("CONCATENATION", *inputs, options="Concatenation", out=add_quantized_output(net, np.uint8, 2)),
        integer_tolerance=1,
    )


@pytest.mark.parametrize("stored_dtype", [np.int8, np.uint8])
def test_hybrid_operators_keep_float_activations(stored_dtype):
    """Check that hybrid operators with weights of `stored_dtype` match LiteRT on float activations.

    The tolerance is large because LiteRT also quantizes the activations to 8 bits.
    """
    net, weights = SubgraphBuilder(), generate_integers(6, 32, dtype=np.int8, low=-127)
    table = net.add_constant(weights.view(stored_dtype), create_quantization(0.002))
    output = net.add_op(
        "FULLY_CONNECTED", net.add_input(generate_normal(3, 32)), table, generate_normal(6), options="FullyConnected"
    )
    actual = compare_with_litert(
        net, output, net.add_op("EMBEDDING_LOOKUP", net.add_input(np.int32([5, 0])), table), tolerance=0.03
    )
    dequantized = weights * np.float32(0.002)
    assert_outputs_close(actual, [generate_normal(3, 32) @ dequantized.T + generate_normal(6), dequantized[[5, 0]]])


def test_int4_and_float16_constants_match_litert():
    net, packed = SubgraphBuilder(), generate_integers(3 * 32, dtype=np.uint8)
    rows, scales = net.add_input(np.int32([2, 0])), net.add_constant(abs(generate_normal(3, 2)).astype(np.float16))
    details = set_fields(schema.BlockwiseQuantizationT(), scales=scales.index, zero_points=-1, block_size=32)
    blockwise = set_fields(schema.QuantizationParametersT(), details_type=2, details=details)
    tables = [
        net.add_constant(packed, scheme, "int4", (3, 64))
        for scheme in (create_quantization([0.1, 0.2, 0.3]), blockwise)
    ]
    upcast_values = net.add_op("DEQUANTIZE", generate_normal(2, 64).astype(np.float16))
    compare_with_litert(
        net,
        [
            net.add_op("MUL", net.add_op("EMBEDDING_LOOKUP", rows, table), upcast_values, options="Mul")
            for table in tables
        ],
    )


def add_sparse_constant(net, dense, block, order):
    """Add the matrix `dense` to `net` in block CSR format, with blocks of shape `block` traversed in `order`."""
    (rows, columns), (height, width) = dense.shape, block
    blocks = (
        dense.reshape(rows // height, height, columns // width, width).transpose(0, 2, 1, 3).transpose(0, 1, *order)
    )
    is_nonzero = blocks.any(axis=(2, 3))
    compressed = set_fields(
        schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR),
        array_segments_type=schema.SparseIndexVector.Uint16Vector,
        array_segments=schema.Uint16VectorT([0, *is_nonzero.sum(axis=1).cumsum().tolist()]),
        array_indices_type=schema.SparseIndexVector.Uint8Vector,
        array_indices=schema.Uint8VectorT(is_nonzero.nonzero()[1].tolist()),
    )
    outer, *inner = (schema.DimensionMetadataT(denseSize=size) for size in (len(is_nonzero), *blocks.shape[2:]))
    sparsity = schema.SparsityParametersT([0, 1, *order], [0, 1], [outer, compressed, *inner])
    return net.add_constant(blocks[is_nonzero], shape=dense.shape, sparsity=sparsity)


@pytest.mark.parametrize(("block", "order"), [((1, 1), (2, 3)), ((1, 4), (2, 3)), ((2, 2), (3, 2))])
def test_densify_expands_block_sparse_tensor(block, order):
    net, dense = SubgraphBuilder(), generate_normal(6, 8) * (generate_normal(6, 8, seed=1) > 0.8)
    output = net.add_op(
        "ADD",
        net.add_input(np.zeros_like(dense)),
        net.add_op("DENSIFY", add_sparse_constant(net, dense, block, order)),
        options="Add",
    )
    assert_outputs_close(compare_with_litert(net, output), [dense])


def test_load_rejects_out_of_range_sparse_index():
    net = SubgraphBuilder()
    x = add_sparse_constant(net, np.eye(4, dtype=np.float32), (1, 1), (2, 3))
    net.graph.tensors[x.index].sparsity.dimMetadata[1].arrayIndices.values[0] = 4
    with pytest.raises(graphkiln.GraphkilnError, match=r"tensor 't0': sparse array_indices must be in \[0, 4\), got 4"):
        graphkiln.load(net.set_outputs(net.add_op("DENSIFY", x)).serialize_model())
