"""The numerical contract for GEMM, convolution and attention, elementwise against float64."""

import dataclasses

import numpy as np
import pytest
from machine_code.native import HAS_AVX2, CompiledGraph
from numpy.lib.stride_tricks import sliding_window_view

from graphkiln import compiler
from graphkiln.codegen.kernels.attention import kernel as attention_kernel
from graphkiln.codegen.kernels.attention import masks, pack_kv
from graphkiln.codegen.kernels.gemm import outliers, pack_a
from graphkiln.codegen.kernels.winograd import guard as winograd_guard
from graphkiln.codegen.kernels.winograd import kernel as winograd_kernel
from graphkiln.ir import BindSymbol, Iota, Symbol, constant
from graphkiln.lowering import equalization, folded_scalers, pipeline, restrictions
from graphkiln.ops import padding as padding_ops
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast, equal
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.reductions import reduce
from graphkiln.target.registry import get_host_target

pytestmark = pytest.mark.skipif(not HAS_AVX2, reason="the tests name cpu='haswell', which this host cannot run")

#: Each result's error is at most this fraction of the sum of the magnitudes of its terms.
ERROR_BOUNDS = {"fp32": 2.0**-16, "half": 2.0**-9}
#: In a window with only a few significant inputs, the rounding errors of Winograd convolution do not average out. They
#: are within this multiple of the bound, with each weight taken at the mean magnitude of all.
FEW_TERMS_FACTOR = 8
#: Attention rounds the operands of two matmuls, and its weights are exponentials of the first.
ATTENTION_FACTOR = 4
every_precision = pytest.mark.parametrize("precision", ERROR_BOUNDS)


@pytest.fixture(params=["plain", "inner product"])
def microkernel(request, monkeypatch):
    """The kind of microkernel. The Winograd inner product is portable code, so AVX2 can run it too."""
    if request.param == "inner product":
        target = dataclasses.replace(get_host_target("haswell"), inner_product_tile_shapes=((4, 2),))
        monkeypatch.setattr(compiler, "get_host_target", lambda _: target)
    return request.param


def compile_function(function, shapes, precision):
    return CompiledGraph(function, [("f4", shape) for shape in shapes], "haswell", precision=precision)


def sample_normal(generator, *shape):
    return generator.standard_normal(shape, np.float32)


def select_region(generator, shape, channel_axis):
    """Return the index of a random region of `shape`, drawn from `generator`, that spans all of `channel_axis`."""
    starts = [generator.integers(size) for size in shape]
    box = [
        slice(start, start + generator.integers(1, size // 2 + 2)) for start, size in zip(starts, shape, strict=True)
    ]
    box[channel_axis] = slice(None)
    return tuple(box)


def generate_inputs(seed, shape, channel_axis):
    """Yield a name and an input of `shape` from `seed` for each edge case, with channels along `channel_axis`.

    The first eighth of the channels are the outliers.
    """
    generator = np.random.default_rng(seed)
    outlier_channels = shape[channel_axis] // 8

    def modify_sample(index, function):
        x = sample_normal(generator, *shape)
        x[index] = function(x[index])
        return x

    def select_elements(count):
        return tuple(generator.integers(size, size=count) for size in shape)

    def select_channels(count):
        return (slice(None),) * (channel_axis % len(shape)) + (slice(count),)

    yield "normal", sample_normal(generator, *shape)
    yield "sparse", modify_sample(..., lambda x: np.maximum(x - 1.8, 0))
    yield "heavy tails", modify_sample(..., lambda x: x * np.exp(4 * sample_normal(generator, *shape)))
    yield "large offset", modify_sample(..., lambda x: x + 1e4)
    for factor in (0, 1e-25, 1e-4, 30, 1e3, 1e6, 1e25):
        yield (
            f"region * {factor}",
            modify_sample(select_region(generator, shape, channel_axis), lambda x, f=factor: x * f),
        )
    for value in (300, 7e3, -1e8, 1e30, np.inf, -np.inf, np.nan):
        yield f"elements = {value}", modify_sample(select_elements(5), lambda _, value=value: value)
    for count in (1, 3, outlier_channels):
        for offset in (1e2, 1e4, 1e7):
            yield (
                f"{count} channels + {offset}",
                modify_sample(select_channels(count), lambda x, offset=offset: x + offset),
            )
    yield "opposite infinities", modify_sample(select_channels(2), lambda x: x * np.inf)


def sample_weights(*shape, channel_axis, filter_axis):
    """Return random weights of `shape`, with outlier channels on `channel_axis` and filters on `filter_axis`.

    Every other filter has zero weights for the outlier channels.
    """
    weights = sample_normal(np.random.default_rng(shape), *shape)
    np.moveaxis(weights, (filter_axis, channel_axis), (0, 1))[::2, : shape[channel_axis] // 8] = 0
    return weights


def is_within_bound(actual, expected, magnitude, precision):
    is_finite = np.isfinite(expected)
    with np.errstate(invalid="ignore"):
        is_close = np.abs(actual - expected) <= ERROR_BOUNDS[precision] * magnitude + 1e-36
    return bool(is_close[is_finite].all()) and np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True)


def find_violations(compiled, compute_reference, weights, inputs, precision):
    """Return the names of `inputs` where `compiled` deviates from `compute_reference` on `weights` in `precision`.

    A deviation is an error above the contract's bound.
    """
    violations = []
    for name, x in inputs:
        with np.errstate(invalid="ignore"):
            expected = compute_reference(np.float64(x), np.float64(weights))
            magnitude = compute_reference(np.abs(np.float64(x)), np.abs(np.float64(weights)))
        if "winograd" in compiled.kinds and name in ("sparse", "heavy tails"):
            magnitude = FEW_TERMS_FACTOR * compute_reference(np.abs(x), np.full_like(weights, np.abs(weights).mean()))
        if not is_within_bound(compiled.run_model(x)[0], expected, magnitude, precision):
            violations.append(name)
    return violations


def compute_matmul(x, weights):
    return np.einsum("mk,kn->mn", x, weights)


def compute_conv(x, weights, padding, stride=1, dilation=1):
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * rank])
    span = [(size - 1) * dilation + 1 for size in weights.shape[2:]]
    windows = sliding_window_view(padded, span, range(2, x.ndim))
    windows = windows[:, :, *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank]
    pixels, taps = "xyz"[:rank], "ijk"[:rank]
    return np.einsum(f"nc{pixels}{taps},fc{taps}->nf{pixels}", windows, weights)


def check_matmul(precision, k_size, n_size, weights=None):
    weights = sample_weights(k_size, n_size, channel_axis=0, filter_axis=1) if weights is None else weights
    compiled = compile_function(lambda x: matmul(x, constant(weights)), [(Symbol("m"), k_size)], precision)
    inputs = [case for rows in (1, 15) for case in generate_inputs(rows, (rows, k_size), 1)]
    return compiled, find_violations(compiled, compute_matmul, weights, inputs, precision)


CONVOLUTIONS = {
    "winograd 3x3": ((1, 64, 14, 17), (64, 64, 3, 3), {"padding": 1}),
    "winograd unpadded": ((2, 44, 15, 12), (56, 44, 3, 3), {"padding": 0}),
    "winograd 1-D dilated": ((1, 64, 301), (64, 64, 5), {"padding": 6, "dilation": 3}),
    "winograd 1-D in pieces": ((1, 64, 203), (64, 64, 11), {"padding": 5}),
    "conv strided": ((1, 32, 13, 12), (96, 32, 3, 3), {"padding": 1, "stride": 2}),
}


def check_conv(precision, name):
    shape, weight_shape, options = CONVOLUTIONS[name]
    weights, rank = sample_weights(*weight_shape, channel_axis=1, filter_axis=0), len(shape) - 2
    padding, strides, dilations = ([options.get(key, 1)] * rank for key in ("padding", "stride", "dilation"))

    def build_conv(x):
        return conv(x, constant(weights), strides=strides, dilations=dilations, before=padding, after=padding)

    compiled = compile_function(build_conv, [(*shape[:2], *map(Symbol, "hw"[:rank]))], precision)
    assert name.split()[0] in compiled.kinds
    inputs = generate_inputs(0, shape, 1)
    return compiled, find_violations(compiled, lambda x, w: compute_conv(x, w, **options), weights, inputs, precision)


def get_formats(compiled):
    return {kernel.number_format for kernel in compiled.program.kernels if kernel.kind != "loops"}


@every_precision
@pytest.mark.parametrize(("k_size", "n_size"), [(64, 96), (301, 100), (2051, 112)])
def test_matmul_is_within_bound(microkernel, precision, k_size, n_size):
    compiled, violations = check_matmul(precision, k_size, n_size)
    assert violations == []
    assert get_formats(compiled) == {"int16" if precision == "half" else "float32"}


@every_precision
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_is_within_bound(microkernel, precision, name):
    compiled, violations = check_conv(precision, name)
    assert violations == []
    assert get_formats(compiled) == {"int16" if precision == "half" else "float32"}


def sample_structured_weights(kind):
    weights = sample_normal(np.random.default_rng(0), 256, 96)
    if kind == "block diagonal":
        weights[:128, 48:] = weights[128:, :48] = 0
    else:
        weights[200, ::3] *= 1e5
    return weights


def check_structured_weights(precision, kind):
    weights, generator = sample_structured_weights(kind), np.random.default_rng(0)
    compiled = compile_function(lambda x: matmul(x, constant(weights)), [(15, 256)], precision)
    x = sample_normal(generator, 15, 256)
    x[:, 128:] *= 1e-6
    return find_violations(compiled, compute_matmul, weights, [(kind, x)], precision)


@every_precision
@pytest.mark.parametrize("kind", ["block diagonal", "outlier weights"])
def test_matmul_with_structured_weights_is_within_bound(microkernel, precision, kind):
    assert check_structured_weights(precision, kind) == []


@every_precision
def test_matmul_row_is_independent_of_outliers_in_other_rows(microkernel, precision):
    weights = sample_weights(64, 96, channel_axis=0, filter_axis=1)
    compiled = compile_function(lambda x: matmul(x, constant(weights)), [(Symbol("m"), 64)], precision)
    for name, x in generate_inputs(0, (700, 64), 1):
        (batched,) = compiled.run_model(x)
        np.testing.assert_array_equal(compiled.run_model(x, threads=3)[0], batched, name)
        np.testing.assert_array_equal(compiled.run_model(x[7:12])[0], batched[7:12], name)


def compute_folded_scaler_error():
    generator = np.random.default_rng(0)
    deviations = generator.uniform(10, 20, 128)
    means, weights = deviations * generator.uniform(0, 300, 128), sample_normal(generator, 128, 128) / 11
    folded, bias = np.float32(weights / deviations[:, None]), np.float32(-(means / deviations) @ weights)
    x = np.float32(means + deviations * sample_normal(generator, 32, 128))
    compiled = compile_function(lambda x: matmul(x, constant(folded)) + constant(bias), [x.shape], "half")
    return np.abs(compiled.run_model(x)[0] - (np.float64(x) @ folded + bias)).max()


def test_half_is_accurate_on_raw_features_with_folded_scaler():
    assert compute_folded_scaler_error() < 1e-3


def test_half_winograd_is_accurate_on_channels_of_mixed_magnitude(monkeypatch):
    monkeypatch.setattr(folded_scalers, "_MAX_FEATURE_WEIGHT_RATIO", np.inf)  # treats the layer as a hidden one
    generator, magnitudes = np.random.default_rng(0), np.float32([300] * 12 + [1] * 52)[:, None, None]
    x = sample_normal(generator, 1, 64, 24, 24) * magnitudes
    weights = sample_normal(generator, 64, 64, 3, 3) / 24 / magnitudes
    compiled = compile_function(lambda x: conv(x, constant(weights), before=[1, 1], after=[1, 1]), [x.shape], "half")
    assert get_formats(compiled) == {"int16"}
    assert np.std(compiled.run_model(x)[0] - compute_conv(np.float64(x), weights, 1)) < 1.2e-3


def count_inexact_comparisons(precision):
    """Return the mismatches in `precision` when a convolution of integers is compared with its most frequent value."""
    generator = np.random.default_rng(0)
    x, weights = np.float32(generator.random((1, 64, 20, 20)) < 0.9), np.ones((64, 64, 3, 3), np.float32)
    compiled = compile_function(lambda x: equal(conv(x, constant(weights)), 518), [x.shape], precision)
    return np.sum(compiled.run_model(x)[0] != (compute_conv(x, weights, 0) == 518))


@every_precision
def test_convolution_that_feeds_comparison_is_exact(microkernel, precision):
    assert count_inexact_comparisons(precision) == 0


def apply_causal_conv(x, weights, style):
    """Convolve `x` with `weights`, causally in `style` along the last axis and centered along the others."""
    rank, span = x.rank - 2, weights.shape[-1] - 1
    centered = [1] * (rank - 1)
    if style == "padding attribute":
        return conv(x, weights, before=[*centered, span], after=[*centered, 0])
    if style == "cropped result":
        full = conv(x, weights, before=[*centered, span], after=[*centered, span])
        return views.narrow(full.apply("tanh"), x.rank - 1, 0, x.shape[-1])
    if style == "edge padding":
        padded = padding_ops.pad_by_indexing(x, [0] * (x.rank - 1) + [span], [0] * x.rank, padding_ops.clamp_indices)
    elif style == "zero padding":
        padded = views.pad(x, [span], [0])
    else:
        padded = views.concat([constant(np.ones((*x.shape[:-1], span), np.float32)), x], -1)
    return conv(padded, weights, before=[*centered, 0], after=[*centered, 0])


def is_exactly_causal(precision, style, shape):
    generator = np.random.default_rng(0)
    weights = constant(sample_normal(generator, 64, 64, *[3] * (len(shape) - 2)) / 24)
    compiled = compile_function(lambda x: apply_causal_conv(x, weights, style), [shape], precision)
    x = sample_normal(generator, *shape)
    (expected,) = compiled.run_model(x)
    for start in range(20, 12, -1):
        x[..., start] = sample_normal(generator, *shape[:-1])
        if not np.array_equal(compiled.run_model(x)[0][..., :start], expected[..., :start]):
            return False
    return True


@pytest.mark.parametrize(("precision", "shape"), [("fp32", (1, 64, 400)), ("half", (1, 64, 20, 40))])
@pytest.mark.parametrize("style", ["padding attribute", "cropped result", "edge padding", "zero padding", "history"])
def test_causal_convolution_is_exactly_causal(precision, shape, style):
    assert is_exactly_causal(precision, style, shape)


@pytest.mark.parametrize("spatial", [(Symbol("w"),), (Symbol("h"), Symbol("w")), (40, 40)])
def test_symmetric_reflection_padding_keeps_winograd(spatial):
    weights = constant(sample_normal(np.random.default_rng(0), 64, 64, *[3] * len(spatial)))
    padding = [0, 0, *[1] * len(spatial)]

    def build_conv(x):
        return conv(padding_ops.pad_by_indexing(x, padding, padding, padding_ops.reflect_indices), weights)

    assert "winograd" in compile_function(build_conv, [(1, 64, *spatial)], "fp32").kinds


@pytest.mark.parametrize(("is_count", "expected_kind"), [(False, "conv"), (True, "winograd")])
def test_predicted_length_is_computed_without_winograd(is_count, expected_kind):
    generator = np.random.default_rng(0)
    first, second = (constant(sample_normal(generator, 64, 64, size) / 16) for size in (3, 1))

    def predict_length(x):
        scores = conv(conv(x, first, before=[1], after=[1]).apply("tanh"), second)
        counts = cast(scores > 0 if is_count else scores.apply("abs").apply("ceil"), np.int64)
        length = Symbol("length")
        BindSymbol(length)(reduce(counts, "add", range(3), keepdims=False))
        return Iota(length)()

    assert expected_kind == next(
        k for k in compile_function(predict_length, [(1, 64, 400)], "fp32").kinds if k != "loops"
    )


def test_matmul_over_long_axis_is_blocked():
    length = Symbol("k")
    compiled = compile_function(matmul, [(Symbol("m"), length), (length, 16)], "fp32")
    x, y = np.full((7, 1_000_003), 0.1, np.float32), np.full((1_000_003, 16), 0.7, np.float32)
    np.testing.assert_allclose(compiled.run_model(x, y)[0], np.float64(x[0, 0]) * y[0, 0] * len(y), 5e-5)


def generate_attention_inputs(key_count):
    """Yield a name and a query, key, value and bias with `key_count` keys for each edge case.

    Many keys are masked.
    """
    generator = np.random.default_rng(key_count)

    def sample_operands(masking_bias=-np.inf):
        operands = [sample_normal(generator, 2, length, 64) for length in (48, key_count, key_count)]
        bias = np.zeros((2, 48, key_count), np.float32)
        bias[0, :, -key_count // 3 :] = bias[1, :, 5:20] = masking_bias
        return *operands, bias

    yield "normal", sample_operands()
    for masking_bias in (-np.inf, np.finfo(np.float32).min):
        for garbage in (1e6, 1e30, np.inf, np.nan):
            query, key, value, bias = sample_operands(masking_bias)
            key[bias[:, 0] < 0] = value[bias[:, 0] < 0] = garbage
            yield f"hidden by {masking_bias}: {garbage}", (query, key, value, bias)
    query, key, value, bias = sample_operands()
    bias[:, :, 0], value[:, 1:, :32], value[:, 0, :32] = np.log(key_count) + 3, 1, 0
    yield "dominant key", (query / 100, key, value, bias)
    query, key, value, bias = sample_operands()
    query[..., 3], key[..., 3] = 0, 1e4
    yield "outlier channel in keys", (query, key, value, bias)
    query, key, value, bias = sample_operands()
    query[..., 3], key[..., 3] = 1e4, 0
    yield "outlier channel in queries", (query, key, value, bias)
    query, key, value, bias = sample_operands()
    value[..., 3], value[:, 1, 3] = 1e5, 0
    yield "outlier channel in values", (query, key, value, bias)
    query, key, value, bias = sample_operands()
    query[0, 7, 1], value[1, 2, 3], value[1, 3, 4] = np.nan, np.inf, np.nan
    yield "visible NaN and infinity", (query, key, value, bias)


def check_attention(precision, key_counts):
    keys = Symbol("keys")
    shapes = [(2, 48, 64), (2, keys, 64), (2, keys, 64), (2, 48, keys)]
    compiled, violations = compile_function(Attention(0.125), shapes, precision), []
    for name, operands in (case for key_count in key_counts for case in generate_attention_inputs(key_count)):
        query, key, value, bias = map(np.float64, operands)
        key, value = (np.where(bias[:, 0, :, None] < 0, 0, x) for x in (key, value))
        exponentials = np.exp(query @ key.swapaxes(1, 2) * 0.125 + bias)
        weights = exponentials / exponentials.sum(-1, keepdims=True)
        magnitude = weights @ np.abs(value) * ATTENTION_FACTOR
        if not is_within_bound(compiled.run_model(*operands)[0], weights @ value, magnitude, precision):
            violations.append(name)
    return violations


@every_precision
def test_attention_is_within_bound(microkernel, precision):
    assert check_attention(precision, [50, 333, 5000]) == []


def test_attention_zeroes_masked_rows_and_keeps_nan_queries():
    query, key, value = (sample_normal(np.random.default_rng(seed), 6, 8) for seed in range(3))
    bias = np.zeros((6, 6), np.float32)
    bias[1], bias[2, 3:], query[2, 0] = -np.inf, -np.inf, np.nan
    compiled = compile_function(Attention(1.0, zero_masked_rows=True), [(6, 8)] * 3 + [(6, 6)], "fp32")
    (actual,) = compiled.check_results(query, key, value, bias)
    np.testing.assert_array_equal(actual[1:3], [[0] * 8, [np.nan] * 8])


def return_constant(value):
    return lambda *arguments, **_: value


def accept_tile(code, *arguments):
    code.ret(0)
    winograd_guard.define_tile_guard(code, *arguments)


def keep_nan_rows(code, *arguments):
    code.ret()
    masks.define_recompute_nan_rows(code, *arguments)


def accept_row(resolved, *_):
    return (resolved >= 0).any()


#: For each guard: the attribute that holds it, a replacement that disables it, and a check that must then fail.
GUARDS = {
    "Winograd tile": (winograd_kernel, "define_tile_guard", accept_tile, lambda: check_conv("fp32", "winograd 3x3")[1]),
    "Winograd channels": (
        winograd_guard, "has_enough_resolved", accept_row, lambda: check_conv("half", "winograd 3x3")[1],
    ),
    "GEMM outliers": (outliers, "has_enough_resolved", accept_row, lambda: check_matmul("half", 301, 100)[1]),
    "weight structure": (
        equalization.EqualizedWeights, "compute_min_resolved_fraction", return_constant(1 / 8),
        lambda: check_structured_weights("half", "block diagonal"),
    ),
    "cancelling bias": (folded_scalers, "_MAX_BIAS_RMS", np.inf, lambda: compute_folded_scaler_error() > 1e-3),
    "sensitivity": (pipeline, "find_sensitive_values", return_constant(()), lambda: count_inexact_comparisons("fp32")),
    "causality": (
        restrictions, "is_causal", return_constant(False),
        lambda: not is_exactly_causal("fp32", "padding attribute", (1, 64, 400)),
    ),
    "attention scores": (attention_kernel, "_MAX_SCORE_BOUND", 1e30, lambda: check_attention("half", [333])),
    "attention weights": (pack_a, "_MAX_ROUNDED_MASS", 1e30, lambda: check_attention("half", [5000])),
    "attention values": (pack_kv, "_MIN_RESOLVED_VALUE", 0, lambda: check_attention("half", [333])),
    "masked values": (
        attention_kernel, "define_recompute_nan_rows", keep_nan_rows, lambda: check_attention("fp32", [50]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("guard", GUARDS)
def test_contract_check_fails_without_guard(monkeypatch, guard):
    owner, attribute, replacement, find_failures = GUARDS[guard]
    monkeypatch.setattr(owner, attribute, replacement)
    assert find_failures()
