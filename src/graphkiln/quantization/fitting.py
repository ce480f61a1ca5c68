"""The fitting of each scheme's parameters to a layer's weights and to the statistics of its input."""

from collections.abc import Sequence

import numpy as np

from graphkiln.ir import Array, MatMul
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.quantization.calibration.observer import ActivationStats
from graphkiln.quantization.calibration.ranges import choose_range
from graphkiln.quantization.equalization import Equalizer
from graphkiln.quantization.layers import Layer
from graphkiln.quantization.schemes import ActivationParams, DynamicInt8, Int8Weights, StaticInt8, WeightOnly
from graphkiln.quantization.weight_quantization import quantize_groups, quantize_symmetric

_MAX_HEADROOM_FACTOR = 2


def _fit_int8_weights(layer: Layer, multipliers: Array | None) -> tuple[Int8Weights, Array]:
    """Quantize the weights of `layer` times the per-input-channel `multipliers`. Also return them dequantized."""
    weights = layer.weights
    weights = weights if multipliers is None else weights * multipliers.reshape(len(weights), 1, -1, 1)
    values, scales = quantize_symmetric(weights, (2, 3))
    return Int8Weights(layer.convert_to_raw_layout(values), scales.ravel()), values * scales


def fit_weight_only(layer: Layer, bits: int, group_size: int, stats: ActivationStats | None) -> WeightOnly:
    """Quantize the weights of `layer` to `bits` in groups of `group_size`. 4 bits use `stats` to compensate errors."""
    weights = layer.weights
    rows = stats.rows if stats and bits < 8 and len(weights) == 1 else None
    matrix = weights.reshape(len(weights) * weights.shape[1], -1)
    return WeightOnly(f"{bits}-bit weights", bits, quantize_groups(matrix, bits, group_size, rows))


def fit_dynamic(consumers: Sequence[Layer], stats: ActivationStats | None) -> dict[Layer, DynamicInt8]:
    """Return dynamic schemes for the `consumers` of one activation, which is equalized if it has `stats`."""
    divisors, multipliers, outliers = None, None, []
    if stats:
        equalizer = Equalizer(consumers)
        # Dynamic scales never clip, so fixed, moderate alphas suffice.
        divisors = equalizer.compute_divisors(stats.peaks, (0.4, 0.4), min_ratio=0.5)
        if all(isinstance(layer.node.op, MatMul) for layer in consumers):
            outliers = equalizer.find_outlier_channels(stats.peaks)
        divisors[outliers] = 0
        multipliers = np.divide(1, divisors, np.zeros_like(divisors), where=divisors > 0)
    schemes = {}
    for layer in consumers:
        weights, dequantized = _fit_int8_weights(layer, divisors)
        column_sums = dequantized.sum((2, 3), float).ravel() if isinstance(layer.node.op, MatMul) else None
        outlier_weights = {channel: layer.weights[0, :, channel, 0] for channel in outliers}
        schemes[layer] = DynamicInt8(weights, multipliers, column_sums, outlier_weights)
    return schemes


def _compute_headroom(stats: ActivationStats, divisors: Array) -> float:
    """Return the factor by which to extend the range of `stats` after equalization with `divisors`.

    A new input may exceed the largest sample by as much as that sample exceeds the median one.
    """
    peaks = np.max(np.abs(stats.extrema) / divisors, (1, 2))
    return float(np.clip(peaks.max() / max(np.median(peaks), 1e-30), 1, _MAX_HEADROOM_FACTOR))


def _fit_activation_params(consumers: Sequence[Layer], stats: ActivationStats, method: str) -> ActivationParams:
    """Return the parameters for the input of `consumers`, from its `stats` and the range calibration `method`."""
    equalizer = Equalizer(consumers)
    divisors = equalizer.compute_divisors(stats.peaks, equalizer.select_alphas(stats))
    extrema = float(np.min(stats.low / divisors)), float(np.max(stats.high / divisors))
    low, high = choose_range(stats.rows / divisors, *extrema, method)
    scale = (high - low) / 255 if high - low > 1e-30 else 1.0
    scales = divisors * FLOAT32.type(scale * _compute_headroom(stats, divisors))
    return ActivationParams(consumers[0].activation[1], scales, round(-low / scale))


def fit_static(consumers: Sequence[Layer], stats: ActivationStats, method: str) -> dict[Layer, StaticInt8]:
    """Return bias-corrected static schemes for the `consumers` of one activation, calibrated on `stats` by `method`."""
    params, rows = _fit_activation_params(consumers, stats, method), stats.rows
    centered_values = np.clip(np.rint(rows / params.scales), -params.zero_point, 255 - params.zero_point)
    means = rows.mean(0, float), centered_values.mean(0, float)
    schemes = {}
    for layer in consumers:
        weights, dequantized = _fit_int8_weights(layer, params.scales)
        expected, actual = (
            np.einsum("gfct,gc->gf", w, mean.reshape(len(w), -1)).ravel()
            for w, mean in zip((layer.weights, dequantized), means, strict=True)
        )
        schemes[layer] = StaticInt8(weights, params, expected - actual)
    return schemes
