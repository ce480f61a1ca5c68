"""Matmul and convolution with quantized operands, against the interpreter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, cpus, sample_normal, seeds
from machine_code.test_tuned_kernels import draw_convolution, free_axes, sizes

from graphkiln.ir import Conv, Gather, MatMul, constant
from graphkiln.ops.attention import Attention
from graphkiln.ops.normalization import LayerNorm
from graphkiln.ops.quantization import quantize_dynamically
from graphkiln.ops.quantized_linear import IntegerProduct, WeightOnlyProduct
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.registry import get_host_target

byte_types = st.sampled_from([np.int8, np.uint8])


def sample_bytes(seed, dtype, *shape):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)).view(dtype)


def check_integer_gemm(op, x, weights, filters, is_symmetric, cpu, free):
    symmetric_zero_point = np.array(0 if weights.dtype == np.int8 else 128, weights.dtype)
    operands = (
        constant(weights),
        constant(symmetric_zero_point if is_symmetric else sample_bytes(2, weights.dtype, filters)),
    )

    def build_gemm(x, zero_point):
        return IntegerProduct(op)(x, operands[0], zero_point, operands[1])

    return check_against_interpreter(build_gemm, x, sample_bytes(x.size, x.dtype), cpu=cpu, free=free)


@settings(max_examples=20)
@given(cpus, seeds, sizes, sizes, sizes, byte_types, byte_types, st.booleans(), st.sets(st.just(0)))
def test_integer_matmul_is_exact(cpu, seed, m, k, n, x_type, weight_type, is_symmetric, free):
    check_integer_gemm(
        MatMul(), sample_bytes(seed, x_type, m, k), sample_bytes(seed, weight_type, k, n), n, is_symmetric, cpu, free
    )


@settings(max_examples=25)
@given(
    cpus, seeds, draw_convolution() | draw_convolution(depthwise=True), byte_types, byte_types, st.booleans(), free_axes
)
def test_integer_convolution_is_exact(cpu, seed, case, x_type, weight_type, is_symmetric, free):
    shape, weight_shape, options = case
    x, weights = sample_bytes(seed, x_type, *shape), sample_bytes(seed, weight_type, *weight_shape)
    check_integer_gemm(Conv(**options), x, weights, len(weights), is_symmetric, cpu, free - {1})


@st.composite
def draw_winograd_convolution(draw):
    """Generate with `draw` a convolution and shapes that are large enough for Winograd convolution to be selected."""
    window = draw(st.sampled_from([(3, 3), (3, 3), (1, 3), (3, 5), (2, 2), (5, 5), (3,), (4,)]))
    spatial = [draw(st.integers(17, 30)) * (3 - len(window)) ** 3 for _ in window]
    channels, filters = draw(st.integers(63, 140)), draw(st.integers(60, 100))
    dilations, before, after = (tuple(draw(st.integers(low, 2)) for _ in window) for low in (1, 0, 0))
    conv = Conv((1,) * len(window), dilations, before, after)
    return conv, (draw(st.integers(1, 2)), channels, *spatial), (filters, channels, *window)


@settings(max_examples=25)
@given(cpus, seeds, draw_winograd_convolution(), byte_types, byte_types, st.booleans(), free_axes)
def test_integer_winograd_is_exact(cpu, seed, case, x_type, weight_type, is_symmetric, free):
    conv, shape, weight_shape = case
    x, weights = sample_bytes(seed, x_type, *shape), sample_bytes(seed, weight_type, *weight_shape)
    check_integer_gemm(conv, x, weights, len(weights), is_symmetric, cpu, free - {1})


@pytest.mark.parametrize("x_type", [np.int8, np.uint8])
def test_weights_with_zero_points_use_fastest_integer_format(x_type):
    x, weights = sample_bytes(0, x_type, 2, 21, 13, 12), sample_bytes(1, np.uint8, 70, 21, 3, 2)
    compiled = check_integer_gemm(Conv((2, 1), (1, 2), (1, 0), (2, 1)), x, weights, 70, False, None, [2])
    formats = {kernel.number_format for kernel in compiled.program.kernels if kernel.kind == "conv"}
    assert formats == {MicrokernelSet(get_host_target()).integer_format.name}


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("weight", "channels"), [(100, 64), (127, 64), (-128, 64), (100, 160)])
def test_integer_winograd_does_not_overflow_on_extreme_inputs(cpu, weight, channels):
    """Check that Winograd convolution of `channels` with the constant `weight` does not overflow on `cpu`.

    Each tile has the signs of one row of the input transform, and the last sample maximizes the accumulators.
    """
    signs = np.array([[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, -1, -1, 1, 0], [0, -1, -1, 1, 1, 0]])
    line = np.pad(signs, [(0, 0), (0, 2)]).ravel()
    images = np.stack([np.outer(line, line), -np.outer(line, line), np.ones((32, 32))])
    x = np.repeat((images > 0)[:, None] * np.uint8(255), channels, 1)
    weights = np.full((64, channels, 3, 3), weight, np.int8)
    compiled = check_integer_gemm(Conv((1, 1), (1, 1), (0, 0), (0, 0)), x, weights, 64, True, cpu, ())
    assert "winograd" in compiled.kinds or cpu is None


@pytest.mark.parametrize("cpu", CPUS)
def test_integer_matmul_does_not_saturate(cpu):
    weights = np.tile(np.int8([127, -128]), (9000, 20))
    check_integer_gemm(MatMul(), np.full((9, 9000), 255, np.uint8), weights, 40, True, cpu, ())


@settings(max_examples=20)
@given(
    cpus,
    seeds,
    sizes,
    st.integers(1, 900),
    sizes,
    st.sampled_from([4, 8]),
    st.sampled_from([7, 32, 1000]),
    st.booleans(),
)
def test_weight_only_matmul_matches_interpreter(cpu, seed, m, k, n, bits, group, offsets):
    parameters = [constant(sample_normal(seed + part, -(-k // group), n)) for part in range(1 + offsets)]
    weights = constant(sample_bytes(seed, np.int8, k, n) >> 8 - bits)
    check_against_interpreter(
        lambda x: WeightOnlyProduct(bits, group)(x, weights, *parameters), sample_normal(seed, m, k), cpu=cpu, free=[0]
    )


def test_arithmetic_before_dynamic_quantization_uses_no_fma():
    a, b, c = (sample_normal(seed, 50, 70) for seed in range(3))
    compiled = CompiledGraph(lambda a, b, c: [x := a * b + c, quantize_dynamically(x)[0]], [(np.float32, a.shape)] * 3)
    np.testing.assert_array_equal(compiled.run_model(a, b, c)[0], a * b + c)


@pytest.mark.skipif("haswell" not in CPUS, reason="needs two CPU names with fused multiply-add")
def test_dynamic_quantization_is_independent_of_vector_width():
    def build_layer(x):
        normed = LayerNorm((3,), 1e-5)(x)
        attended = Attention(0.1, False)(normed, x, normed)
        return [attended, quantize_dynamically(attended)[0]]

    x = sample_normal(0, 1, 2, 90, 200)
    host, avx2 = (CompiledGraph(build_layer, [(x.dtype, x.shape)], cpu) for cpu in (None, "haswell"))
    np.testing.assert_allclose(host.run_model(x)[0], host.run_interpreter(x)[0], atol=1e-5)
    assert [y.tobytes() for y in host.run_model(x)] == [y.tobytes() for y in avx2.run_model(x)]


@pytest.mark.parametrize("cpu", CPUS)
def test_lookup_table_is_fused_into_epilogue(cpu):
    table, weights = constant(sample_bytes(0, np.int8, 256)), constant(sample_bytes(1, np.int8, 30, 75))

    def build_layer(x):
        accumulators = IntegerProduct(MatMul())(
            x, weights, constant(np.array(0, np.uint8)), constant(np.array(0, np.int8))
        )
        return Gather(0)(table, accumulators & 255)

    assert check_against_interpreter(build_layer, sample_bytes(2, np.uint8, 40, 30), cpu=cpu, free=[0]).kinds[-1:] == [
        "matmul"
    ]
