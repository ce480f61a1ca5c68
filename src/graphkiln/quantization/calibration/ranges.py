"""The calibration methods that choose the clipping range of an activation."""

from collections.abc import Callable

import numpy as np

from graphkiln.ir import Array

_CLIPPING_PERCENTILE = 99.999
_HISTOGRAM_BIN_COUNT = 2048


def _find_kl_threshold(magnitudes: Array, peak: float, level_count: int) -> float:
    """Return the threshold up to `peak` at which `magnitudes` in `level_count` levels have the least KL divergence."""
    counts = np.histogram(magnitudes, _HISTOGRAM_BIN_COUNT, (0, peak))[0].astype(float)

    def compute_divergence(stop: int) -> float:
        in_range, levels = counts[:stop], np.arange(stop) * level_count // stop
        clipped = np.append(in_range[:-1], counts[stop - 1 :].sum())
        is_used = clipped > 0
        quantized = (np.bincount(levels, in_range) / np.maximum(np.bincount(levels, is_used), 1))[levels][is_used]
        p, q = clipped[is_used] / clipped.sum(), np.maximum(quantized, 1e-3) / counts.sum()
        return float(np.sum(p * np.log(p / q)))

    return min(range(_HISTOGRAM_BIN_COUNT, 2 * level_count, -16), key=compute_divergence) * peak / _HISTOGRAM_BIN_COUNT


#: Each method maps sampled nonzero magnitudes, the observed peak and the number of levels to a clipping threshold.
METHODS: dict[str, Callable[[Array, float, int], float]] = {
    "minmax": lambda magnitudes, peak, level_count: peak,
    "percentile": lambda magnitudes, peak, level_count: float(np.percentile(magnitudes, _CLIPPING_PERCENTILE)),
    "kl": _find_kl_threshold,
}


def choose_range(values: Array, low: float, high: float, method: str) -> tuple[float, float]:
    """Return the clipping range that `method` chooses for the sampled `values`, within `low` <= 0 <= `high`."""
    # Zero is exactly representable, and after a ReLU the zeros would dominate the histogram.
    magnitudes = np.abs(values[values != 0])
    if not magnitudes.size:
        return low, high
    threshold = METHODS[method](magnitudes, max(high, -low), 128 if low < 0 < high else 256)
    return max(low, -threshold), min(high, threshold)
