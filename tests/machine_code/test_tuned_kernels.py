"""The GEMM, Winograd, depthwise and attention kernels in float32, against the interpreter."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, cpus, sample_normal, seeds

from graphkiln.ir import Symbol, constant
from graphkiln.ir.dtypes import BFLOAT16
from graphkiln.ops import views
from graphkiln.ops.activations import RELU, Gelu
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.target.registry import get_host_target

sizes = st.sampled_from([0, 1]) | st.integers(2, 20) | st.integers(21, 150)
free_axes = st.sets(st.integers(0, 4))


@given(cpus, seeds, st.integers(0, 3), sizes, sizes, sizes, st.sets(st.integers(0, 1)))
def test_matmul_with_constant_weights_fuses_epilogue(cpu, seed, batch, m, k, n, free):
    weights, bias = constant(sample_normal(seed, k, n)), constant(sample_normal(seed, n))
    check_against_interpreter(
        lambda x: Gelu()(matmul(x, weights) + bias), sample_normal(seed, batch, m, k), cpu=cpu, free=free
    )


@given(cpus, seeds, sizes, sizes, sizes, st.booleans(), st.booleans(), st.integers(1, 3), st.sampled_from([1, 2]))
def test_batched_matmul_of_transposed_inputs(cpu, seed, m, k, n, swap_a, swap_b, heads, batch):
    def multiply_transposed_inputs(a, b):
        return matmul(views.move_axis(a, -1, -1 - swap_a), views.move_axis(b, -1, -1 - swap_b))

    a = sample_normal(seed, 2, heads, *((k, m) if swap_a else (m, k)))
    check_against_interpreter(
        multiply_transposed_inputs, a, sample_normal(seed + 1, batch, 1, *((n, k) if swap_b else (k, n))), cpu=cpu
    )


@pytest.mark.parametrize("cpu", CPUS)
def test_dynamic_matmul_handles_all_tail_sizes(cpu):
    m, k, n = Symbol("m"), Symbol("k"), Symbol("n")
    compiled = CompiledGraph(matmul, [("f4", (m, k)), ("f4", (k, n))], cpu)
    for size in range(82):
        compiled.check_results(sample_normal(0, size % 19, size % 7), sample_normal(1, size % 7, size))
    compiled.check_results(sample_normal(0, 500, 2000), sample_normal(1, 2000, 70))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("weight_dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("rows", [1, 50])
def test_matmul_with_large_k_compresses_weights_losslessly(cpu, weight_dtype, rows):
    weights = constant(sample_normal(0, 7001, 100).astype(weight_dtype).astype(np.float32))
    compiled = check_against_interpreter(lambda x: matmul(x, weights), sample_normal(1, rows, 7001), cpu=cpu, free=[0])
    assert (compiled.program.constants.nbytes < weights.size * 4) == (
        weight_dtype == BFLOAT16 or (weight_dtype == np.float16 and get_host_target(cpu).has_f16_conversion)
    )


@st.composite
def draw_convolution(draw, depthwise=False):
    rank = draw(st.integers(1, 3))

    def draw_axis_values(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    window, dilations, before, after = (
        draw_axis_values(1, 7 - 2 * rank + 1),
        draw_axis_values(1, 2),
        draw_axis_values(0, 3),
        draw_axis_values(0, 3),
    )
    min_sizes = [max((k - 1) * d + 1 - a - b, 0) for k, d, a, b in zip(window, dilations, before, after, strict=True)]
    spatial = [n + extra for n, extra in zip(min_sizes, draw_axis_values(0, (40, 18, 6)[rank - 1]), strict=True)]
    groups = draw(st.integers(2, 40) if depthwise else st.sampled_from([1, 1, 2, 3, 8]))
    channels, filters = (1, draw(st.integers(1, 2))) if depthwise else (draw(st.integers(1, 36)) for _ in range(2))
    options = {
        "strides": draw_axis_values(1, 3),
        "dilations": dilations,
        "before": before,
        "after": after,
        "groups": groups,
    }
    return (draw(st.integers(0, 2)), groups * channels, *spatial), (groups * filters, channels, *window), options


@given(cpus, seeds, draw_convolution() | draw_convolution(depthwise=True), free_axes, st.booleans())
def test_convolution_matches_interpreter(cpu, seed, case, free, channels_last):
    shape, weight_shape, options = case
    weights, bias = constant(sample_normal(seed, *weight_shape)), constant(sample_normal(seed, weight_shape[0]))
    axis, x = -1 if channels_last else 1, sample_normal(seed, *shape)

    def build_layer(x):
        return views.move_axis(RELU(conv(views.move_axis(x, axis, 1), weights, bias, **options)), 1, axis)

    check_against_interpreter(build_layer, np.moveaxis(x, 1, axis).copy(), cpu=cpu, free=free - {axis % x.ndim})


@given(
    cpus, seeds, st.integers(0, 70), st.integers(0, 40), st.sampled_from([3, 5, 7, 11]), st.integers(1, 5), free_axes
)
def test_winograd_1d_and_2d_match_interpreter(cpu, seed, width, height, length, dilation, free):
    square, line = constant(sample_normal(seed, 72, 64, 3, 3)), constant(sample_normal(seed, 64, 64, length))
    x, padding = sample_normal(seed, 2, 64, height, width), length // 2 * dilation
    free -= {1}
    check_against_interpreter(
        lambda x: RELU(conv(x, square, before=[1, 1], after=[1, 1])), x, cpu=cpu, free=free, tolerance=3e-5
    )
    options = {"dilations": [dilation], "before": [padding], "after": [padding]}
    check_against_interpreter(
        lambda x: x + conv(x, line, **options), x.reshape(2, 64, height * width), cpu=cpu, free=free, tolerance=3e-5
    )


@pytest.mark.parametrize("cpu", CPUS)
def test_3d_convolution_uses_winograd_per_plane(cpu):
    weights, options = constant(sample_normal(0, 32, 32, 3, 3, 3)), {"before": [4, 1, 1], "after": [0, 1, 1]}
    x = sample_normal(1, 2, 32, 7, 19, 22)
    compiled = check_against_interpreter(
        lambda x: conv(x, weights, dilations=[2, 1, 1], **options), x, cpu=cpu, free=[2], tolerance=3e-5
    )
    assert compiled.kinds.count("winograd") == 3


@given(cpus, draw_convolution())
def test_convolution_with_dynamic_weights_matches_interpreter(cpu, case):
    shape, weight_shape, options = case
    check_against_interpreter(
        lambda x, w: conv(x, w, **options), sample_normal(0, *shape), sample_normal(1, *weight_shape), cpu=cpu
    )


@given(cpus, seeds, sizes, sizes, st.integers(1, 70), st.integers(1, 70), st.sampled_from([None, "keys", "scores"]))
def test_grouped_query_attention_matches_interpreter(cpu, seed, m, n, k_size, width, bias):
    rows, keys = Symbol("rows"), Symbol("keys")

    def list_shapes(m, n):
        biases = {None: [], "keys": [(2, 1, 1, 1, n)], "scores": [(3, m, n)]}[bias]
        return [(2, 2, 3, m, k_size), (2, 2, 1, n, k_size), (2, 2, 1, n, width), *biases]

    compiled = CompiledGraph(
        Attention(k_size**-0.5), [("f4", s) for s in list_shapes(*((rows, keys) if seed % 2 else (m, n)))], cpu
    )
    assert n == 0 or "attention" in compiled.kinds
    compiled.check_results(*(sample_normal(seed + index, *shape) for index, shape in enumerate(list_shapes(m, n))))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("cap", "min_score", "has_float_mask"), [(3.0, None, False), (None, -2.0, False), (2.0, -9.0, True)]
)
def test_attention_applies_softcap_min_score_and_float_mask(cpu, cap, min_score, has_float_mask):
    masks = [np.triu(np.full((100, 100), -np.inf, np.float32), 1), sample_normal(3, 100, 100)][: 1 + has_float_mask]
    check_against_interpreter(
        Attention(0.3, softcap=cap, min_score=min_score),
        *(sample_normal(seed, 100, 8) for seed in range(3)),
        *masks,
        cpu=cpu,
    )


@pytest.mark.parametrize("zero_nan_rows", [False, True])
@pytest.mark.parametrize("mask", [-np.inf, -3.4e38, np.nan])
def test_attention_with_fully_masked_row_matches_interpreter(zero_nan_rows, mask):
    bias = np.zeros((5, 21), np.float32)
    bias[2], bias[3, 4:] = mask, mask
    check_against_interpreter(
        Attention(0.3, zero_nan_rows), sample_normal(0, 5, 8), sample_normal(1, 21, 8), sample_normal(2, 21, 9), bias
    )


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_matmul_and_conv_support_float64_and_integers(dtype):
    x, weights = ((9 * sample_normal(0, *shape)).astype(dtype) for shape in [(2, 4, 7, 6), (6, 2, 3, 3)])
    check_against_interpreter(
        lambda x, w: [conv(x, w, before=[1, 0], groups=2), matmul(x, views.reshape(w, (6, 18)))], x, weights
    )


def test_residual_block_takes_one_launch_per_convolution():
    weights, bias = constant(sample_normal(0, 32, 32, 1, 1)), constant(sample_normal(1, 32))

    def build_block(x):
        x = views.move_axis(x, -1, 1)
        return views.move_axis(RELU(x + conv(RELU(conv(x, weights, bias)), weights, bias)), 1, -1)

    assert check_against_interpreter(build_block, sample_normal(2, 1, 9, 9, 32)).kinds == ["conv", "conv"]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("groups", "channels"), [(33, 2), (35, 4), (3, 8)])
def test_grouped_convolution_with_small_groups_keeps_nan_local(cpu, groups, channels):
    weights, x = (
        constant(sample_normal(0, groups * channels, channels, 3, 3)),
        sample_normal(1, 2, groups * channels, 19, 21),
    )
    x[0, 5, 3, 3] = np.nan
    check_against_interpreter(
        lambda x: conv(x, weights, before=[1, 1], after=[1, 0], groups=groups), x, cpu=cpu, free=[3]
    )


def test_epilogue_reuses_only_buffers_without_other_readers():
    weights = constant(sample_normal(0, 48, 48))

    def build_chain(x):
        first = RELU(matmul(x, weights))
        second = first + matmul(first, weights)  # also the operand A of the matmul
        third = second + matmul(RELU(matmul(second, weights)), weights)  # its buffer can be reused
        fourth = views.flip(third, [0]) + matmul(RELU(matmul(third, weights)), weights)  # read at other indices
        return matmul(fourth, weights)

    check_against_interpreter(build_chain, sample_normal(1, 700, 48), free=[0])


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_16_bit_model_adds_only_input_upcast_launch(dtype):
    def build_layers(x):
        weights = constant((sample_normal(0, 40, 40) / 6).astype(x.dtype))
        query = matmul(x, weights) + constant(sample_normal(1, 40).astype(x.dtype))
        return matmul(Gelu()(Attention(0.2)(query, query, query)) + query, weights)

    x = sample_normal(2, 30, 40)
    half_model, float32_model = (
        check_against_interpreter(build_layers, x.astype(dtype), tolerance=3e-2),
        check_against_interpreter(build_layers, x),
    )
    assert half_model.kinds == ["loops", *float32_model.kinds]  # the first launch upcasts the input


def test_explicit_cast_to_float16_after_matmul_rounds():
    weights = constant(np.eye(20, dtype=np.float32))
    x = np.float32([[1e5] + [0] * 19, [1.0001] * 20])
    check_against_interpreter(lambda x: cast(cast(matmul(x, weights), np.float16) * 1, np.float32), x, tolerance=0)


@pytest.mark.parametrize("k_size", [25, 36, 100])
def test_small_m_matmul_with_wide_dynamic_operand_matches_interpreter(k_size):
    check_against_interpreter(matmul, sample_normal(0, 2, 3, k_size), sample_normal(1, 2, k_size, 301))


@pytest.mark.parametrize(("cpu", "precision"), [*((cpu, "fp32") for cpu in CPUS), (None, "half")])
def test_attention_skips_only_fully_masked_keys(cpu, precision):
    length = Symbol("length")
    types = [("f4", (2, length, 24))] * 3 + [("f4", (length, length))]
    compiled, tolerance = (
        CompiledGraph(Attention(0.2), types, cpu, precision=precision),
        1e-5 if precision == "fp32" else 2e-3,
    )
    for size, mask_value in [(96, -np.inf), (203, -3.4e38)]:
        query, key, value = (sample_normal(seed, 2, size, 24) for seed in range(3))
        causal = np.triu(np.full((size, size), mask_value, np.float32), 1)
        compiled.check_results(query, key, value, causal, tolerance=tolerance)
        causal[30], causal[50, -1], causal[70, -2] = mask_value, 0, np.nan
        compiled.check_results(query, key, value, causal, tolerance=tolerance)
        key[0, -1, 0], value[1, -1, 5] = np.nan, np.inf
        compiled.check_results(query, key, value, causal, tolerance=tolerance)
