"""Tests of declared scales that LiteRT ignores, output dtypes other than float32, and integer overflow."""

import numpy as np
import pytest
from tflite_frontend.model_builder import (
    RELU,
    RELU6,
    SAME,
    TANH,
    SubgraphBuilder,
    assert_outputs_close,
    compare_with_litert,
    create_quantization,
    generate_integers,
    run_graphkiln,
    run_litert,
)

WINDOW = {"padding": SAME, "stride_h": 1, "stride_w": 1}


@pytest.mark.parametrize(("dtype", "bias_dtype"), [(np.int8, np.int32), (np.int16, np.int64)])
@pytest.mark.parametrize("bias_scale", [None, 0.003])
def test_bias_has_accumulator_scale(dtype, bias_dtype, bias_scale):
    net = SubgraphBuilder()
    x = net.add_input(generate_integers(1, 3, 3, 4, dtype=dtype, low=-100, high=100), create_quantization(0.05))

    def build_operands(*shape, axis=0):
        weights = net.add_constant(
            generate_integers(*shape, dtype=np.int8, low=-127), create_quantization([0.001, 0.002] * 2, 0, axis)
        )
        bias = generate_integers(4, dtype=bias_dtype, low=-9000, high=9000)
        return weights, net.add_constant(bias, bias_scale and create_quantization([bias_scale] * 4))

    def build_output():
        return net.add_tensor(dtype, (), create_quantization(0.2))

    depthwise = {"options": "DepthwiseConv2D", "depth_multiplier": 1, **WINDOW}
    weights, bias = build_operands(4, 2, 2, 4)
    outputs = [
        net.add_op("CONV_2D", x, *build_operands(4, 2, 2, 4), options="Conv2D", out=build_output(), **WINDOW),
        net.add_op("DEPTHWISE_CONV_2D", x, *build_operands(1, 2, 2, 4, axis=3), out=build_output(), **depthwise),
        net.add_op(
            "TRANSPOSE_CONV", [1, 3, 3, 4], weights, x, bias, options="TransposeConv", out=build_output(), **WINDOW
        ),
        net.add_op("FULLY_CONNECTED", x, *build_operands(4, 4), options="FullyConnected", out=build_output()),
    ]
    compare_with_litert(net, outputs, integer_tolerance=1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_pooling_and_resizing_ignore_input_scale(dtype):
    net = SubgraphBuilder()
    x = net.add_input(generate_integers(1, 5, 5, 3, dtype=dtype, low=0, high=120), create_quantization(0.02))
    pool = {"options": "Pool2D", "filter_height": 3, "filter_width": 2, "fused_activation_function": RELU6, **WINDOW}
    outputs = [net.add_tensor(dtype, (), create_quantization(0.07)) for _ in range(3)]
    net.add_op("AVERAGE_POOL_2D", x, out=outputs[0], **pool)
    net.add_op("MAX_POOL_2D", x, out=outputs[1], **pool)
    net.add_op("RESIZE_BILINEAR", x, [7, 9], options="ResizeBilinear", out=outputs[2])
    compare_with_litert(net, outputs, integer_tolerance=1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_integer_average_pool_does_not_overflow(dtype):
    net = SubgraphBuilder()
    x = net.add_input(generate_integers(2, 9, 8, 3, dtype=dtype))
    compare_with_litert(
        net, net.add_op("AVERAGE_POOL_2D", x, options="Pool2D", filter_height=4, filter_width=3, out=dtype, **WINDOW)
    )


def test_int32_mean_does_not_overflow():
    net = SubgraphBuilder()
    compare_with_litert(
        net,
        net.add_op(
            "MEAN", net.add_input(generate_integers(6, 50), dynamic_axes=[1]), [1], options="Reducer", out=np.int32
        ),
    )


@pytest.mark.parametrize("scales", [0.013, np.linspace(0.01, 0.02, 6)], ids=["per tensor", "per row"])
def test_hybrid_embedding_lookup_returns_float16(scales):
    net = SubgraphBuilder()
    table = net.add_constant(generate_integers(6, 8, dtype=np.int8), create_quantization(scales))
    output = net.add_op("EMBEDDING_LOOKUP", net.add_input(np.int32([5, 0, 2])), table, out=np.float16)
    compare_with_litert(net, output, tolerance=1e-3)


@pytest.mark.parametrize("dtypes", [(np.float32, np.float16), (np.float16, np.float32), (np.float16, np.float16)])
def test_hybrid_fully_connected_returns_declared_dtype(dtypes):
    net, x, weights = (
        SubgraphBuilder(),
        generate_integers(2, 8, dtype=np.int8).astype(dtypes[0]),
        generate_integers(3, 8, dtype=np.int8),
    )
    operands = net.add_input(x), net.add_constant(weights, create_quantization(0.01))
    net.set_outputs(net.add_op("FULLY_CONNECTED", *operands, options="FullyConnected", out=dtypes[1]))
    (actual,) = run_graphkiln(net.serialize_model(), net.feed)
    np.testing.assert_allclose(actual, (x.astype(float) @ weights.T * 0.01).astype(dtypes[1]), 1e-3, strict=True)


@pytest.mark.parametrize("scales", [0.002, [0.001, 0.002] * 2], ids=["per tensor", "per channel"])
def test_int8_weight_zero_point_matches_litert(scales):
    net = SubgraphBuilder()
    x = net.add_input(generate_integers(1, 3, 3, 4, dtype=np.int8), create_quantization(0.05, 3))
    outputs = [net.add_tensor(np.int8, (), create_quantization(0.05)) for _ in range(3)]
    depthwise, transposed, dense = (
        net.add_constant(
            generate_integers(*shape, dtype=np.int8, low=-100, high=100), create_quantization(scales, 9, axis)
        )
        for shape, axis in (((1, 2, 2, 4), 3), ((4, 2, 2, 4), 0), ((4, 4), 0))
    )
    bias, options = [0] * 4, {"options": "DepthwiseConv2D", "depth_multiplier": 1, **WINDOW}
    net.add_op("DEPTHWISE_CONV_2D", x, depthwise, bias, out=outputs[0], **options)
    net.add_op("TRANSPOSE_CONV", [1, 3, 3, 4], transposed, x, bias, options="TransposeConv", out=outputs[1], **WINDOW)
    net.add_op("FULLY_CONNECTED", x, dense, options="FullyConnected", out=outputs[2])
    compare_with_litert(net, outputs, integer_tolerance=1)


def test_data_movement_does_not_rescale():
    net = SubgraphBuilder()
    shapes = (3, 3), (3,), (), ()
    matrix, vector, on, off = (
        net.add_input(generate_integers(*shape, dtype=np.uint8, seed=seed), create_quantization(0.02, 7))
        for seed, shape in enumerate(shapes)
    )
    outputs = [net.add_tensor(np.uint8, (), create_quantization(0.05, 100)) for _ in range(5)]
    net.add_op("REVERSE_SEQUENCE", matrix, [2, 3, 1], options="ReverseSequence", seq_dim=1, out=outputs[0])
    net.add_op("MATRIX_SET_DIAG", matrix, vector, out=outputs[1])
    net.add_op("SPARSE_TO_DENSE", [0, 2, 3], [5], vector, off, options="SparseToDense", out=outputs[2])
    net.add_op("ONE_HOT", [2, 0], 3, on, off, options="OneHot", out=outputs[3])
    net.add_op("EMBEDDING_LOOKUP", [2, 0], matrix, out=outputs[4])
    compare_with_litert(net, outputs)


@pytest.mark.parametrize(("has_norms", "has_projection"), [(False, False), (True, False), (False, True)])
def test_lstm_bias_has_accumulator_scale(has_norms, has_projection):
    def build_constants(*shape, dtype, limit, scale):
        arrays = (generate_integers(*shape, dtype=dtype, low=-limit, high=limit, seed=gate) for gate in range(4))
        return [net.add_constant(array, create_quantization(scale)) for array in arrays]

    net, output_scale = SubgraphBuilder(), create_quantization(1 / 128)
    operands = [net.add_input(generate_integers(2, 3, 8, dtype=np.int8), create_quantization(0.03))]
    operands += [*build_constants(8, 8, dtype=np.int8, limit=127, scale=0.002) * 2, None, None, None]
    operands += [*build_constants(8, dtype=np.int32, limit=2**23 if has_norms else 9000, scale=1.0), None, None]
    if has_projection:
        operands[16] = build_constants(8, 8, dtype=np.int8, limit=127, scale=0.002)[0]
        operands[17] = build_constants(8, dtype=np.int32, limit=30000, scale=1.0)[0]
    operands.append(net.add_tensor(np.int8, (2, 8), output_scale, is_variable=True))
    operands.append(net.add_tensor(np.int16, (2, 8), create_quantization(2**-11), is_variable=True))
    operands += build_constants(8, dtype=np.int16, limit=9000, scale=1e-4) if has_norms else []
    options = {"options": "UnidirectionalSequenceLSTM", "fused_activation_function": TANH}
    output = net.add_op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, out=net.add_tensor(np.int8, (), output_scale), **options
    )
    scales = [*[create_quantization(2**-11)] * 4, create_quantization(0.006) if has_projection else output_scale]
    net.graph.operators[0].intermediates = [net.add_tensor(np.int16, (0,), scale).index for scale in scales]
    compare_with_litert(net, output, integer_tolerance=1)


def test_svdf_bias_has_accumulator_scale():
    net = SubgraphBuilder()
    x = net.add_input(generate_integers(2, 5, dtype=np.int8), create_quantization(0.03))
    features = net.add_constant(generate_integers(4, 5, dtype=np.int8, low=-127), create_quantization(0.002))
    time_weights = net.add_constant(generate_integers(4, 3, dtype=np.int16), create_quantization(3e-5))
    bias = net.add_constant(generate_integers(4, low=0, high=2**26), create_quantization(1.0))
    state = net.add_tensor(np.int16, (2, 12), create_quantization(2e-4), is_variable=True)
    options = {"options": "SVDF", "rank": 1, "fused_activation_function": RELU}
    output = net.add_op(
        "SVDF",
        x,
        features,
        time_weights,
        bias,
        state,
        out=net.add_tensor(np.int8, (), create_quantization(0.01, -128)),
        **options,
    )
    content = net.set_outputs(output).serialize_model()
    assert_outputs_close(
        run_graphkiln(content, [*net.feed, np.zeros((2, 12), np.int16)])[:1],
        run_litert(content, net.feed),
        integer_tolerance=1,
    )
