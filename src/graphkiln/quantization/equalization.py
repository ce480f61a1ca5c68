"""Channel equalization, as in SmoothQuant: each input channel is divided by a constant that multiplies its weights."""

import itertools
from collections.abc import Sequence

import numpy as np

from graphkiln.ir import Array
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.quantization.calibration.observer import ActivationStats
from graphkiln.quantization.layers import Layer

#: A channel is an outlier if its activation peak times its weight peak, each relative to the median, exceeds this.
_OUTLIER_RATIO = 4
#: Each outlier adds a float multiply-add to the epilogue, which takes as long as four int8 channels.
_MAX_OUTLIER_COUNT, _MIN_CHANNELS_PER_OUTLIER = 4, 96
#: Pairs of an activation alpha and a weight alpha: the exponents of the relative peaks that equalization cancels.
_CANDIDATE_ALPHAS = list(itertools.product((0, 0.25, 0.5, 0.75), (0, 0.25, 0.5)))


def _normalize_peaks(peaks: Array, min_ratio: float) -> Array:
    """Return `peaks` divided by the median of the positive ones, clamped to at least `min_ratio`."""
    median = np.median(peaks[peaks > 0]) if peaks.any() else 1
    return np.asarray(np.clip(peaks / median, min_ratio, 1e4))


class Equalizer:
    """The search for the channel divisors of one activation, which all `consumers` share."""

    def __init__(self, consumers: Sequence[Layer]) -> None:
        self._consumers = consumers
        #: For each consumer, the maximum weight magnitude of each filter and channel.
        self._filter_peaks = [np.abs(layer.weights).max(3) for layer in consumers]
        self._weight_peaks = np.max([peaks.max(1).ravel() for peaks in self._filter_peaks], 0)

    def compute_divisors(self, peaks: Array, alphas: tuple[float, float], min_ratio: float = 1) -> Array:
        """Return each channel's divisor for the activation `peaks`, clamped by `min_ratio`, with exponents `alphas`.

        `alphas` holds the activation alpha and the weight alpha. A peak counts as at least `min_ratio` times the
        median, because other inputs may activate a near-zero channel.
        """
        activation_ratios, weight_ratios = (_normalize_peaks(x, min_ratio) for x in (peaks, self._weight_peaks))
        return np.asarray(activation_ratios ** alphas[0] / weight_ratios ** alphas[1], FLOAT32)

    def find_outlier_channels(self, peaks: Array) -> list[int]:
        """Return the channels that no divisor can equalize, because both their `peaks` and their weights are large."""
        ratios = _normalize_peaks(peaks, 0) * _normalize_peaks(self._weight_peaks, 0)
        max_count = min(_MAX_OUTLIER_COUNT, len(ratios) // _MIN_CHANNELS_PER_OUTLIER)
        return sorted(int(c) for c in np.argsort(-ratios, kind="stable")[:max_count] if ratios[c] > _OUTLIER_RATIO)

    def select_alphas(self, stats: ActivationStats) -> tuple[float, float]:
        """Return the alphas with the lowest estimated output noise, by two-fold cross-validation on `stats`."""
        if len(stats.sampled_rows) < 2:
            return _CANDIDATE_ALPHAS[0]
        gains = sum(np.square(layer.weights, dtype=float).sum((1, 3)).ravel() for layer in self._consumers)
        gains += np.mean(gains) / 4  # a skip connection reads every channel
        noise = np.zeros(len(_CANDIDATE_ALPHAS))
        for training, validation in itertools.permutations(stats.split_folds()):
            rows = validation.rows
            densities, variances = np.mean(rows != 0, 0), rows.var(0, dtype=float)
            for index, alphas in enumerate(_CANDIDATE_ALPHAS):
                divisors = self.compute_divisors(training.peaks, alphas)
                low, high = divisors * np.min(training.low / divisors), divisors * np.max(training.high / divisors)
                mse = np.square((high - low) / 255, dtype=float) * densities / 12
                is_clipped = (validation.low < low) | (validation.high > high)
                x = rows[:, is_clipped]
                mse[is_clipped] += np.square(x - np.clip(x, low[is_clipped], high[is_clipped]), dtype=float).mean(0)
                noise[index] += np.sum(mse * gains) + self._estimate_weight_noise(divisors, variances)
        return _CANDIDATE_ALPHAS[int(np.argmin(noise))]

    def _estimate_weight_noise(self, divisors: Array, variances: Array) -> float:
        """Return the total output variance that weight rounding adds, for channels with `divisors` and `variances`."""
        total = 0.0
        for layer, peaks in zip(self._consumers, self._filter_peaks, strict=True):
            scales = (peaks * divisors.reshape(len(peaks), 1, -1)).max(2) / 127
            power = (variances / divisors**2).reshape(len(peaks), -1).sum(1) * (layer.raw_weights.size // peaks.size)
            total += float(np.sum(np.square(scales, dtype=float).sum(1) * power)) / 12
        return total
