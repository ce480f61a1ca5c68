"""Equalization and scaling of constant weights for a scaled format.

The error of a scaled format is proportional to the norms of a row of A and a column of B. So rows of B that are far
larger or smaller than the others are scaled towards them, and the matching columns of A by the inverse factor.
"""

import functools
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, INT32
from graphkiln.target.microkernels.base import Microkernel, compute_k_index
from graphkiln.target.number_formats import SCALED_FLOAT32_MAGNITUDE, NumberFormat

#: Bounds on the mean magnitude of a column, and on a row's factor relative to the largest. They keep scales in range.
_MIN_MAGNITUDE, _MAX_MAGNITUDE, _MIN_ROW_FACTOR = 2.0**-90, 2.0**80, 2.0**-30
_SAMPLE_ROWS = 256
#: Rows within this ratio of the upper quartile are not scaled, because a large row often multiplies large inputs too.
_MAX_UNSCALED_RATIO = 8
#: The same for small rows in Winograd convolution, which amplifies the errors of the large inputs that they may meet.
_MAX_UNSCALED_WINOGRAD_RATIO = 2
#: If the 90th percentile of the row magnitudes exceeds the median by this ratio, the weights compensate for inputs of
#: mixed magnitude. Then all rows are equalized, so that large inputs do not multiply coarsely rounded weights.
_MAX_ROW_SPREAD = 3
#: Fractions of the minimum resolved magnitude, below which a weight counts as coarse and as negligible.
_COARSE_THRESHOLD, _NEGLIGIBLE_THRESHOLD = 1 / 4, 1 / 16
#: The maximum fractions of coarse and of negligible weights in a column.
_MAX_COARSE_FRACTION, _MAX_NEGLIGIBLE_FRACTION = 0.65, 0.3
#: The minimum resolved fraction of a row of A, and its minimum excess over the fraction of negligible weights.
_MIN_RESOLVED_FRACTION, _MIN_OVERLAP_FRACTION = 1 / 8, 1 / 16


class ScaledWeights(NamedTuple):
    #: ``(..., steps * step_words, N)``.
    words: Array
    #: ``(..., 2, N)``: the bits of each column's correction, which initializes its accumulators, and of its scale.
    headers: Array
    #: ``(..., K)``: the equalization factor for each column of A.
    input_factors: Array
    #: ``(..., steps * k_step, N)``: the weights before rounding to integers, in packed K order, for the outliers of A.
    #: None for float32, whose `words` are not rounded, and for Winograd convolution, which extracts no outliers.
    reference: Array | None


def _round_to_power_of_two(x: Array) -> Array:
    return np.asarray(np.exp2(np.rint(np.log2(x))), FLOAT32)


def _compute_k_order(steps: int, k_step: int, lanes: int) -> Array:
    """Return the index in K of each of the `k_step` slots of each of `steps` steps, for vectors of `lanes`."""
    return np.asarray(compute_k_index(np.arange(steps)[:, None], np.arange(k_step), steps, k_step, lanes, np.minimum))


class EqualizedWeights:
    """A `matrix` ``(..., K, N)`` with the powers of two that equalize its rows and columns."""

    def __init__(self, matrix: Array, is_winograd: bool = False) -> None:
        self._matrix, self._is_winograd, magnitudes = matrix, is_winograd, np.abs(matrix)
        with np.errstate(all="ignore"):
            rows = (magnitudes @ (1 / np.maximum(magnitudes.mean(-2), _MIN_MAGNITUDE))[..., None])[..., 0]
            self._is_nonzero_row = is_nonzero = rows > 0
            median, typical, high = np.maximum(np.quantile(rows, (0.5, 0.75, 0.9), -1, keepdims=True), _MIN_MAGNITUDE)
            max_ratio = np.where(high > _MAX_ROW_SPREAD * median, 1, _MAX_UNSCALED_RATIO)
            min_ratio = 1 / np.minimum(max_ratio, _MAX_UNSCALED_WINOGRAD_RATIO) if is_winograd else 1 / max_ratio
            excess = np.where(is_nonzero, rows / np.clip(rows / typical, min_ratio, max_ratio), typical)
            excess /= excess.max(-1, keepdims=True)
            self._row_factors = _round_to_power_of_two(np.maximum(excess, _MIN_ROW_FACTOR))
            sums = ((1 / self._row_factors)[..., None, :] @ magnitudes)[..., 0, :]
            means = sums / np.maximum(is_nonzero.sum(-1), 1)[..., None]
            self._column_factors = _round_to_power_of_two(np.maximum(means, _MIN_MAGNITUDE))
        self._is_nonzero_column, self._is_normal_column = means > 0, means > _MIN_MAGNITUDE
        self._is_in_range = np.isfinite(rows).all() and means.max() < _MAX_MAGNITUDE and self._is_normal_column.any()

    @property
    def row_magnitudes(self) -> Array:
        """The factor for each column of A that compensates for the equalization; 0 for a row of zeros in B."""
        return np.asarray(self._row_factors * self._is_nonzero_row)

    @functools.cached_property
    def _row_sample(self) -> tuple[Array, Array]:
        """Evenly spaced equalized rows as fractions of each column's L2 norm, and the count of significant ones."""
        stride = -(-self._matrix.shape[-2] // _SAMPLE_ROWS) | 1
        equalized = self._matrix * (1 / self._row_factors)[..., None] * (1 / self._column_factors)[..., None, :]
        norms = np.sqrt(np.einsum("...kn,...kn->...n", equalized, equalized))[..., None, :]
        sample = np.abs(equalized[..., ::stride, :]) / np.maximum(norms, _MIN_MAGNITUDE)
        is_significant = (self.row_magnitudes > _MIN_ROW_FACTOR)[..., ::stride]
        return sample * is_significant[..., None], np.maximum(is_significant.sum(-1), 1)[..., None]

    def compute_min_resolved_fraction(self, number_format: NumberFormat) -> float | None:
        """Return the fraction of a row of A that must be resolved in `number_format`; None if the format is unusable.

        It exceeds the fraction of negligible weights in any column, so every sum has terms in which both factors are
        precise. A column that selects a few inputs, as in a filter bank, would receive the errors of all the others.
        """
        if not self._is_in_range:
            return None
        (sample, row_counts), resolution = self._row_sample, number_format.compute_resolution(self._matrix.shape[-2])
        coarse, negligible = (
            1 - float(((sample >= resolution * threshold).sum(-2) / row_counts)[self._is_normal_column].min())
            for threshold in (_COARSE_THRESHOLD, _NEGLIGIBLE_THRESHOLD)
        )
        if coarse > _MAX_COARSE_FRACTION or negligible > _MAX_NEGLIGIBLE_FRACTION:
            return None
        return max(_MIN_RESOLVED_FRACTION, negligible + _MIN_OVERLAP_FRACTION)

    def pack_scaled(self, microkernel: Microkernel) -> ScaledWeights:
        """Equalize, scale and round the matrix, and pack it for `microkernel`."""
        (*outer, k_size, n_size), number_format, lanes = self._matrix.shape, microkernel.format, microkernel.lanes
        # Random signs keep the correction of a row small, even if all inputs are positive.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), k_size)
        input_factors, scales = self._row_factors * signs, self._column_factors / np.float32(SCALED_FLOAT32_MAGNITUDE)
        k_order = _compute_k_order(int(microkernel.count_steps(k_size)), microkernel.k_step, lanes).ravel()
        factors = np.pad(1 / input_factors, [(0, 0)] * len(outer) + [(0, k_order.size - k_size)])[..., k_order, None]
        padded = np.zeros((*outer, k_order.size, -(-n_size // lanes) * lanes), FLOAT32)
        operands = np.multiply(self._matrix[..., np.minimum(k_order, k_size - 1), :], factors, out=padded[..., :n_size])
        operands *= (1 / scales)[..., None, :]
        reference = None
        if number_format.k_packing > 1:
            norms = np.sqrt(np.einsum("...kn,...kn->...n", operands, operands))
            peaks, limits = np.maximum(operands.max(-2), -operands.min(-2)), number_format.b_limits
            excess = np.maximum(np.maximum(norms / limits.norm, peaks / limits.peak), np.float32(2.0**-20))
            operands *= (1 / excess)[..., None, :]
            scales, reference = scales * excess, None if self._is_winograd else operands.astype(FLOAT16)
            rounded = padded if number_format.operand == FLOAT16 else np.rint(padded, out=padded)
            padded = rounded.astype(number_format.operand)
        header_rows = _compute_column_corrections(padded[..., :n_size], microkernel), scales * self._is_nonzero_column
        headers = np.stack([row.view(INT32) for row in header_rows], -2)
        return ScaledWeights(microkernel.pack_b(padded), headers, input_factors * self._is_nonzero_row, reference)


def pack_exact_weights(matrix: Array, microkernel: Microkernel) -> list[Array]:
    """Return the words of the integer `matrix` for the int16 `microkernel`, and any column corrections.

    Unlike in a scaled format, a word holds two consecutive elements of K.
    """
    (*outer, k_size, n_size), steps = matrix.shape, int(microkernel.count_steps(matrix.shape[-2]))
    pairs = np.zeros((*outer, steps * microkernel.step_words, 2, n_size), microkernel.format.operand)
    pairs.reshape(*outer, -1, n_size)[..., :k_size, :] = matrix
    word_order = _compute_k_order(steps, microkernel.step_words, microkernel.lanes)
    operands = pairs[..., word_order, :, :].reshape(*outer, -1, n_size)
    corrections = _compute_column_corrections(operands, microkernel)[..., None, :]
    return [microkernel.pack_b(operands), *[corrections] * microkernel.format.is_inner_product]


def _compute_column_corrections(operands: Array, microkernel: Microkernel) -> Array:
    """Return ``-sum(b0 * b1)`` over each column of `operands`, or zeros unless `microkernel` uses the inner product."""
    number_format, k_packing = microkernel.format, microkernel.format.k_packing
    if not number_format.is_inner_product:
        return np.zeros_like(operands[..., 0, :], number_format.accumulator)
    steps = operands.reshape(*operands.shape[:-2], -1, microkernel.k_step, operands.shape[-1])
    b0, b1 = steps[..., :k_packing, :], steps[..., k_packing : 2 * k_packing, :]
    dtype = np.float64 if k_packing == 1 else INT32  # wraps around, as the accumulators do
    return np.asarray(-np.einsum("...kgn,...kgn->...n", b0, b1, dtype=dtype), number_format.accumulator)
