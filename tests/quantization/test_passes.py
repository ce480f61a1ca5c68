"""The passes for quantized graphs, compared with the interpreter's results for the unoptimized graph."""

import ml_dtypes
import numpy as np
import pytest
from passes.support import N, build_graph, create_float_constant, create_input

from graphkiln.compiler import compile_graph
from graphkiln.ir import constant, interpret_graph
from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ops.activations import RELU, Clamp, Silu
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.pooling import Window, pool
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize
from graphkiln.ops.views import concat, narrow, pad, reshape, transpose
from graphkiln.passes import optimize
from graphkiln.runtime import Model

RANDOM = np.random.default_rng(0)


def generate_integers(*shape, dtype=np.int8):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def create_scales(*shape):
    return create_float_constant(np.random.default_rng(shape).uniform(0.002, 0.01, shape))


def dequantize(x, scale=0.031, zero_point=100):
    return Dequantize(FLOAT32)(x, create_float_constant(scale), constant(zero_point, x.dtype))


def quantize(x, scale=0.031, zero_point=100, dtype=UINT8):
    return Quantize(dtype)(x, create_float_constant(scale), constant(zero_point, dtype))


def create_weights(*shape, axis=-1):
    return Dequantize(FLOAT32, Granularity(axis))(constant(generate_integers(*shape)), create_scales(shape[axis]))


def check_optimized_graph(*outputs, max_mismatch_fraction=0.0, disable=(), **overrides):
    """Optimize `outputs` without the passes in `disable`, and check them on `overrides` to `max_mismatch_fraction`.

    Run the optimized graph, compare it with the interpreter, and return the remaining op kinds.

    At most `max_mismatch_fraction` of the quantized values may be off by one. `overrides` replace random inputs.
    """
    graph = build_graph(*outputs)
    result = optimize(graph, disable)[0]
    result.verify_invariants()
    feed = {}
    for x in graph.inputs:
        shape = [3 if size is N else size for size in x.shape]
        random_input = (
            np.float32(RANDOM.normal(size=shape)) if x.dtype == FLOAT32 else generate_integers(*shape, dtype=x.dtype)
        )
        feed[x.op.name] = overrides.get(x.op.name, random_input)
    compiled = Model(compile_graph(result)).run(feed).values()
    for actual, expected in zip(compiled, interpret_graph(graph, list(feed.values())), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
        else:
            differences = np.abs(actual.astype(int) - expected)
            assert differences.max() <= 1
            assert differences.mean() <= max_mismatch_fraction
    return [node.op.kind for node in result.nodes if node.op.kind not in ("input", "constant")]


IMAGE, ROWS = create_input(N, 8, 9, 9, dtype="uint8"), create_input(N, 32)


@pytest.mark.parametrize(("dtype", "clamp"), [(UINT8, RELU), (INT8, Clamp(0, 1.5)), (UINT8, Clamp(None, -0.2))])
def test_channels_last_conv_becomes_integer_gemm_and_one_scale(dtype, clamp):
    x = transpose(dequantize(create_input(N, 9, 9, 8, dtype=dtype), zero_point=5), [0, 3, 1, 2])
    filters = transpose(create_weights(16, 3, 3, 8, axis=0), [0, 3, 1, 2])
    y = conv(pad(x, [1, 0], [2, 1]), filters, create_float_constant(np.arange(16) / 9))
    op_kinds = check_optimized_graph(
        quantize(clamp(transpose(y, [0, 2, 3, 1])), 0.05, 20, dtype), max_mismatch_fraction=1e-3
    )
    assert op_kinds == ["reindex", "integer_product", "cast", "scale", "round", "cast", "reindex"]


def test_skip_connection_preserves_each_rounding_step():
    branch = dequantize(quantize(conv(dequantize(IMAGE), create_weights(8, 8, 1, 1, axis=0)), 0.02, 131), 0.02, 131)
    op_kinds = check_optimized_graph(quantize(branch + dequantize(IMAGE), 0.043, 7), max_mismatch_fraction=1e-3)
    assert (op_kinds.count("round"), "quantize" in op_kinds, "dequantize" in op_kinds) == (2, False, False)


def test_pooling_and_views_operate_on_quantized_values():
    pooled = pool(dequantize(IMAGE), "max", Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)))
    assert not {"quantize", "dequantize"} & set(check_optimized_graph(quantize(reshape(pooled, (N, 200)))))
    assert check_optimized_graph(quantize(concat([dequantize(IMAGE), dequantize(IMAGE, 0.0123)], 1))) == [
        "dequantize",
        "quantize",
        "concat",
    ]


@pytest.mark.parametrize("change", [{"scale": 0.0417}, {"zero_point": 90}, {"dtype": INT8}])
def test_dequantize_quantize_pair_with_different_parameters_is_kept(change):
    assert check_optimized_graph(quantize(dequantize(IMAGE), **change)) == ["dequantize", "quantize"]


def test_max_pool_with_negative_scale_stays_in_float():
    pooled = pool(dequantize(IMAGE, -0.031), "max", Window((3, 3), (2, 2), (1, 1), (0, 0), (0, 0)))
    assert "dequantize" in check_optimized_graph(quantize(pooled, -0.031))


def test_input_quantization_keeps_division_and_rounds_ties_exactly():
    ties = np.float32(np.arange(96).reshape(3, 32) + 0.5) * np.float32(0.031)
    assert check_optimized_graph(quantize(ROWS, zero_point=7), x=ties) == ["quantize"]


def test_quantize_folding_does_not_distribute_large_offset():
    x = np.float32(RANDOM.uniform(9.21, 9.2104, (3, 32)))
    assert check_optimized_graph(
        quantize((ROWS.apply("abs") * 1000 - 9210) + (ROWS * 1e-9).apply("tanh"), 0.002, 0),
        x=x,
        max_mismatch_fraction=0.3,
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("shape", "axis", "block"), [((), 0, 0), ((20,), 1, 0), ((3, 20), 0, 12)])
def test_float_matmul_with_quantized_weights_becomes_weight_only_gemm(dtype, shape, axis, block):
    operands = (
        constant(generate_integers(32, 20, dtype=dtype)),
        create_scales(*shape),
        constant(generate_integers(*shape, dtype=dtype)),
    )
    assert check_optimized_graph(matmul(ROWS, Dequantize(FLOAT32, Granularity(axis, block))(*operands))) == [
        "weight_only_product"
    ]


@pytest.mark.parametrize(("shape", "axis", "block"), [((), 0, 0), ((20,), 1, 0), ((1,), 0, 0), ((1, 20), 0, 8)])
def test_single_row_weights_keep_per_column_scales(shape, axis, block):
    row = Dequantize(FLOAT32, Granularity(axis, block))(constant(generate_integers(1, 20)), create_scales(*shape))
    assert "weight_only_product" in check_optimized_graph(matmul(create_input(N, 1), row), disable=["fold-constants"])


def test_scales_along_k_prevent_integer_gemm():
    op_kinds = check_optimized_graph(
        matmul(dequantize(create_input(N, 32, dtype="uint8")), create_weights(32, 20, axis=0))
    )
    assert op_kinds == ["dequantize", "scale", "weight_only_product"]


@pytest.mark.parametrize(("shape", "axis", "block"), [((), 0, 0), ((50,), 0, 0), ((16,), 1, 0), ((50, 2), 1, 8)])
def test_embedding_is_dequantized_after_gather(shape, axis, block):
    table = Dequantize(FLOAT32, Granularity(axis, block))(constant(generate_integers(50, 16)), create_scales(*shape))
    op_kinds = check_optimized_graph(
        gather(table, [create_input(N, 2, dtype="int64")]), x=np.int64([[0, 49], [-1, 7], [7, 3]])
    )
    assert "gather" not in op_kinds[op_kinds.index("dequantize") :]


def test_sliced_weights_keep_matching_scales():
    assert check_optimized_graph(
        matmul(ROWS, narrow(create_weights(32, 20), 1, 3, 9)), matmul(ROWS, narrow(create_weights(40, 20), 0, 8, 32))
    )


def test_horizontal_fusion_includes_scales_biases_and_requantization():
    x = dequantize(create_input(N, 32, dtype="uint8"))
    outputs = [
        quantize(matmul(x, create_weights(32, n)) + create_float_constant(np.arange(n) / 7), n / 200)
        for n in (16, 20, 24)
    ]
    assert check_optimized_graph(*outputs, max_mismatch_fraction=1e-2) == [
        "integer_product",
        "cast",
        "scale",
        "round",
        "cast",
        *["reindex"] * 3,
    ]


def test_gate_and_up_projections_are_not_fused():
    gate, up = matmul(ROWS, create_weights(32, 20)), matmul(ROWS, transpose(create_weights(20, 32, axis=0), [1, 0]))
    assert check_optimized_graph(Silu()(gate) * up).count("weight_only_product") == 2


@pytest.mark.parametrize("dtype", [UINT8, INT8])
def test_stepwise_quantized_gelu_becomes_one_lookup_table(dtype):
    def fake_quantize(x, scale, zero_point):
        return dequantize(quantize(x, scale, zero_point, dtype), scale, zero_point)

    x = dequantize(create_input(N, 256, dtype=dtype))
    gate = fake_quantize(fake_quantize((x / 1.414).apply("erf"), 1 / 127.5, 127) + 1, 2 / 255, 0)
    assert check_optimized_graph(quantize(x * gate, 0.02, 9, dtype)) == ["cast", "gather"]
    assert (
        check_optimized_graph(quantize(x * gate, 0.02, 9, dtype), gate, max_mismatch_fraction=0.1).count("gather") == 1
    )
    assert "gather" not in check_optimized_graph(
        quantize(x * create_scales(256) * x.apply("erf"), 0.001), max_mismatch_fraction=0.01
    )
