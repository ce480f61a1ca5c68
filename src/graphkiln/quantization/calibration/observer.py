"""The collection of activation statistics, by running the model with the inputs of its layers as outputs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, Graph
from graphkiln.ops.arithmetic import upcast
from graphkiln.ops.views import move_axis, reshape
from graphkiln.quantization.execution import ProgressTracker, Sample, compile_to_model
from graphkiln.quantization.layers import Activation, Layer

#: The elements to keep of each activation, summed over all samples.
_MAX_SAMPLED_ELEMENTS = 1 << 20
#: A sample is an outlier for an activation if its peak magnitude there exceeds the median sample's by this factor.
_OUTLIER_PEAK_RATIO = 6


@dataclass(frozen=True)
class ActivationStats:
    """The statistics of an activation: for each sample, per-channel extrema and random rows (pixels or tokens)."""

    extrema: list[Array]
    sampled_rows: list[Array]
    #: Whether samples were removed because they would dominate every statistic. No static scale suits all samples then.
    has_outliers: bool = False

    @cached_property
    def low(self) -> Array:
        return np.asarray(np.min(self.extrema, (0, 1)))

    @cached_property
    def high(self) -> Array:
        return np.asarray(np.max(self.extrema, (0, 1)))

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def rows(self) -> Array:
        return np.concatenate(self.sampled_rows)

    def remove_outliers(self) -> "ActivationStats":
        """Return the statistics without the samples whose peak exceeds `_OUTLIER_PEAK_RATIO` times the median."""
        peaks = np.max(np.abs(self.extrema), (1, 2))
        if not peaks.any():
            return self
        inliers = np.flatnonzero(peaks / _OUTLIER_PEAK_RATIO <= statistics.median_low(peaks[peaks > 0]))
        extrema, rows = ([column[index] for index in inliers] for column in (self.extrema, self.sampled_rows))
        return ActivationStats(extrema, rows, has_outliers=len(inliers) < len(peaks))

    def split_folds(self) -> "list[ActivationStats]":
        """Split the samples into two contiguous folds, which are less correlated than alternating samples."""
        middle = len(self.extrema) // 2
        return [ActivationStats(self.extrema[x], self.sampled_rows[x]) for x in (slice(middle), slice(middle, None))]


def observe_activations(
    graph: Graph, layers: Sequence[Layer], samples: Sequence[Sample], threads: int | None, progress: ProgressTracker
) -> dict[Activation, ActivationStats]:
    """Run `graph` on `samples` with `threads` and `progress`, and return input statistics for the GEMMs in `layers`.

    Only top-level GEMMs are observed. An activation that is empty in every sample has no entry.
    """
    consumers = {layer.activation: layer for layer in layers if layer.is_gemm and not layer.is_nested}
    if not consumers:
        return {}
    outputs = [reshape(move_axis(upcast(x), axis, -1), (-1, x.shape[axis])) for x, axis in consumers]
    model = compile_to_model(graph.replace_fields(outputs=outputs, output_names=()), threads)
    random = np.random.default_rng(0)
    all_stats: dict[Activation, ActivationStats] = {}
    for sample in progress(samples, "calibrating"):
        for (activation, layer), rows in zip(consumers.items(), sample.run_model(model).values(), strict=True):
            extrema = np.stack([rows.min(0, initial=0), rows.max(0, initial=0)])
            if not np.isfinite(extrema).all():
                raise GraphkilnError(f"{sample.label} produces infinity or NaN in the input of layer {layer.name!r}")
            if rows.size:
                stats = all_stats.setdefault(activation, ActivationStats([], []))
                stats.extrema.append(extrema)
                row_count = min(len(rows), -(-_MAX_SAMPLED_ELEMENTS // (len(samples) * rows.shape[1])))
                stats.sampled_rows.append(rows[random.choice(len(rows), row_count, replace=False)])
    return {activation: stats.remove_outliers() for activation, stats in all_stats.items()}
