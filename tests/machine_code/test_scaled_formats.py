"""The Winograd inner product and the 16-bit formats, against NumPy in float64."""

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, cpus, sample_normal, seeds

import graphkiln
from graphkiln.ir import Symbol, constant
from graphkiln.ops.activations import RELU
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.registry import get_host_target

TOLERANCES = {"fp32": 3e-6, "half": 2e-3}
#: The CPUs that multiply in 16 bits.
HALF_CPUS = [cpu for cpu in CPUS if MicrokernelSet(get_host_target(cpu)).half_format]
precisions = pytest.mark.parametrize("precision", TOLERANCES)


def compile_matmul(weights, precision, cpu=None):
    types = [("f4", (Symbol("rows"), len(weights)))]
    return CompiledGraph(lambda x: matmul(x, constant(weights)), types, cpu, precision=precision)


def compute_row_errors(actual, expected):
    peaks = np.maximum(np.abs(expected).max(-1, keepdims=True), 1e-300)
    return np.linalg.norm((actual - expected) / peaks, axis=-1) / np.maximum(
        np.linalg.norm(expected / peaks, axis=-1), 1
    )


def insert_outlier(values, axis):
    np.moveaxis(values, axis, 0)[7] *= 1e4
    return values


def create_extreme_rows(k_size):
    plain = sample_normal(1, k_size)
    rows = [
        np.ones(k_size),
        -np.ones(k_size),
        np.abs(plain),
        insert_outlier(plain.copy(), 0),
        np.zeros(k_size),
        np.eye(1, k_size)[0],
    ]
    return np.float32([row * size for row in [*rows, plain] for size in (1, 1e30, 1e-30)])


EXTREME_WEIGHTS = {
    "random": lambda k_size: sample_normal(0, k_size, 96),
    "equal": lambda k_size: np.ones((k_size, 96), np.float32),
    "outlier": lambda k_size: insert_outlier(sample_normal(0, k_size, 96), 0),
    "outlier column": lambda k_size: insert_outlier(sample_normal(0, k_size, 96), 1) / 1e4,
    "zero columns": lambda k_size: sample_normal(0, k_size, 96) * np.float32(np.arange(96) % 3 > 0),
}


@precisions
@pytest.mark.parametrize("cpu", HALF_CPUS)
@pytest.mark.parametrize(
    ("kind", "k_size"), [*((kind, 301) for kind in EXTREME_WEIGHTS), ("equal", 16384), ("equal", 65536)]
)
def test_extreme_operands_do_not_overflow(precision, cpu, kind, k_size):
    weights, x = EXTREME_WEIGHTS[kind](k_size) / 64, create_extreme_rows(k_size)
    compiled = compile_matmul(weights, precision, cpu)
    (actual,), expected = compiled.run_model(x), np.float64(x) @ np.float64(weights)
    assert precision == "fp32" or k_size > 16384 or compiled.program.kernels[0].number_format.endswith("16")
    # Sums of equal terms round to one side, and random ones may cancel: measure against the terms.
    limit = np.linalg.norm(np.float64(x), axis=1)[:, None] * np.linalg.norm(np.float64(weights), axis=0)
    flushed = k_size * np.finfo(np.float32).tiny
    # At worst each of the equal terms loses half a unit of the 16-bit format, or adds a rounding to the sum.
    growth = (k_size / 8192) ** 0.5 if precision == "half" else k_size / 150
    assert (np.abs(actual - expected) <= TOLERANCES[precision] * max(growth, 1) * limit + flushed).all()


@precisions
def test_rows_are_independent_and_propagate_nan_and_infinity(precision):
    weights, x = sample_normal(0, 200, 100), sample_normal(1, 19, 200)
    compiled, special = compile_matmul(weights, precision), x.copy()
    special[1] *= 1e30
    special[2], special[3, 5], special[4, 9], special[6] = 0, np.nan, -np.inf, 1e-38
    (actual,), (plain,) = compiled.run_model(special), compiled.run_model(x)
    unchanged_rows = [0, 5, *range(7, 19)]
    np.testing.assert_array_equal(actual[unchanged_rows], plain[unchanged_rows])
    np.testing.assert_array_equal(compiled.run_model(x[5:6])[0][0], plain[5])
    np.testing.assert_array_equal(actual[2:4], [[0] * 100, [np.nan] * 100])
    large = np.abs(weights[9]) > 1e-2
    np.testing.assert_array_equal(actual[4, large], -np.inf * weights[9, large])


@precisions
def test_features_of_mixed_magnitude_are_accurate(precision):
    magnitudes = np.float32(10 ** np.linspace(-4, 4, 128))
    weights, x = sample_normal(0, 128, 128) / magnitudes[:, None], sample_normal(1, 16, 128) * magnitudes
    (actual,) = compile_matmul(weights, precision).run_model(x)
    assert compute_row_errors(actual, np.float64(x) @ weights).max() < 10 * TOLERANCES[precision]


@precisions
def test_filter_bank_is_accurate_for_low_power_bands(precision):
    bank = np.float32(np.maximum(1 - np.abs(np.arange(400)[:, None] / 5 - np.arange(80)), 0))
    power = np.float32(10 ** np.linspace(-8, 8, 400)) * (1 + sample_normal(0, 16, 400) ** 2)
    np.testing.assert_allclose(compile_matmul(bank, precision).run_model(power)[0], np.float64(power) @ bank, 1e-5)


@pytest.mark.parametrize(
    ("operator", "shape"), [("MatMul(x, w)", (256, 256)), ("Conv<pads=[1,1,1,1]>(x, w)", (64, 64, 3, 3))]
)
def test_float32_infinity_reaches_only_dependent_outputs(operator, shape):
    x, weights = sample_normal(0, *((9, 256) if len(shape) == 2 else (1, 64, 24, 24))), sample_normal(1, *shape)
    x.reshape(-1)[[300, 301]] = np.inf
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float{list(x.shape)} x) => (y) {{ y = {operator} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    actual = graphkiln.load(model).run({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        expected = x @ weights if x.ndim == 2 else compute_reference_conv(x, weights)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-3)


def compute_reference_conv(x, weights):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", patches, weights)


@settings(max_examples=15)
@given(cpus, seeds, st.integers(0, 70), st.integers(60, 300), st.integers(40, 150), st.sets(st.just(0)))
def test_half_matmul_matches_interpreter(cpu, seed, m, k, n, free):
    weights = constant(sample_normal(seed, k, n))
    check_against_interpreter(
        lambda x: RELU(matmul(x, weights)),
        sample_normal(seed, m, k),
        cpu=cpu,
        free=free,
        tolerance=1e-3,
        precision="half",
    )


@settings(max_examples=10)
@given(cpus, seeds, st.integers(1, 30), st.integers(40, 140), st.integers(1, 2), st.integers(1, 2), st.sets(st.just(3)))
def test_half_convolution_matches_interpreter(cpu, seed, size, channels, stride, groups, free):
    weights = constant(sample_normal(seed, 96 * groups, channels, 3, 3))
    options = {"strides": [stride, 1], "before": [1, 1], "after": [1, 1], "groups": groups}
    x = sample_normal(seed, 2, channels * groups, 20, size)
    check_against_interpreter(
        lambda x: conv(x, weights, **options), x, cpu=cpu, free=free, tolerance=4e-3, precision="half"
    )


@pytest.mark.parametrize("cpu", HALF_CPUS)
@pytest.mark.parametrize(("k_size", "width"), [(64, 64), (19, 75)])
def test_half_attention_matches_interpreter(cpu, k_size, width):
    rows, keys = Symbol("rows"), Symbol("keys")
    shapes = [(2, rows, k_size), (2, keys, k_size), (2, keys, width), (keys,)]
    compiled = CompiledGraph(Attention(k_size**-0.5), [("f4", shape) for shape in shapes], cpu, precision="half")
    for m, n in [(3, 50), (41, 40), (64, 333)]:
        query, key, value, bias = (
            sample_normal(0, 2, m, k_size),
            sample_normal(1, 2, n, k_size),
            sample_normal(2, 2, n, width),
            sample_normal(3, n),
        )
        compiled.check_results(query, key, value, bias, tolerance=1e-3)
    # Masked keys and values of any magnitude must not affect the result.
    bias[-9:] = -3.4e38
    for garbage in (1e9, 1e30):
        key[:, -9:], value[:, -9:] = garbage, garbage
        compiled.check_results(query, key, value, bias, tolerance=1e-3)
    value[0, 3, 4], value[1] = np.nan, value[1] * 1e-30
    compiled.check_results(query, key, value, bias, tolerance=1e-3)


@pytest.mark.parametrize("cpu", HALF_CPUS)
def test_attention_with_allow_half_uses_16_bits_in_fp32(cpu):
    operands = [sample_normal(seed, 50, 32) for seed in range(3)]
    (kernel,) = check_against_interpreter(
        Attention(0.2, allow_half=True), *operands, cpu=cpu, tolerance=1e-3
    ).program.kernels
    assert kernel.number_format == MicrokernelSet(get_host_target(cpu)).half_format.name
