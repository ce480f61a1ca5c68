"""Winograd convolution: fewer multiplications for dense windows, at the cost of transforms and larger weights.

Along one axis, F(m, r) computes m outputs of a window of r taps as the product of two polynomials. That is evaluated
at 0, at pairs of opposite interpolation points and at infinity, with one multiplication for each.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, Conv, DType, Shape, dtypes
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.lowering.equalization import EqualizedWeights
from graphkiln.target import cost_model
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import NumberFormat

#: The positive interpolation points for each tile size, chosen to keep the coefficients of the transforms small.
_FLOAT_POINTS = {4: (1,), 6: (0.625, 1.5), 8: (0.5, 1, 2), 10: (0.375, 0.75, 1.25, 2.5)}
_INTEGER_POINTS = {4: (1,), 6: (1, 2)}
#: Of the factor that makes a transform integral, the weights take a divisor of this, so that they fit in 16 bits.
_MAX_WEIGHT_FACTOR = 6
_MAX_TILE_ELEMENTS = 48
#: A longer window gains more from being split.
_MAX_WINDOW_LENGTH = 7
#: The size hint for a dynamic side of the model's input image.
_IMAGE_SIDE_HINT = 288
#: Winograd convolution is used only if it takes less than this fraction of the cycles of the direct one.
_MAX_CYCLE_RATIO = 0.92
#: The largest transforms save little more time than the next, and have twice the error. So a transform is charged this
#: fraction of its cycles per unit of error: its error gain times the square root of K.
_COST_PER_ERROR = 0.001
#: The next three tables are indexed by the K packing factor. This is the limit on the transforms' error gain.
_MAX_ERROR_GAIN = {1: 30, 2: 12}
#: The limit on the ratio of the root mean square of an input tile to that of any window in it.
_MAX_TILE_TO_WINDOW_RATIO = {1: 16, 2: 3}
#: The transforms amplify rounding errors, so a channel must be this much larger than in GEMM to count as resolved.
_CHANNEL_ERROR_GAIN = {1: 1, 2: 4}
#: A tap whose weights have less than this fraction of their filter's mean energy counts as absent.
_MIN_TAP_ENERGY = 2.0**-12


class TransformMatrices(NamedTuple):
    """The outputs for the tile ``x`` and the window ``w`` are ``output @ ((input @ x) * (weight @ w))``."""

    input: Array
    weight: Array
    output: Array


@dataclass(frozen=True)
class Transform:
    """F(`output_count`, `window`) along one axis. With one output it is the identity."""

    output_count: int
    window: int
    #: All coefficients are integers, and the outputs are too large by `output_scale`.
    is_exact: bool = False

    @property
    def tile_size(self) -> int:
        return self.output_count + self.window - 1

    @functools.cached_property
    def _finite_points(self) -> Array:
        positive = (_INTEGER_POINTS if self.is_exact else _FLOAT_POINTS)[self.tile_size]
        return np.array([0, *(sign * point for point in positive for sign in (1, -1))])

    @functools.cached_property
    def _lagrange_denominators(self) -> Array:
        points = self._finite_points
        return np.array([*(np.prod(point - points, where=points != point) for point in points), 1])

    @property
    def output_scale(self) -> int:
        return int(np.lcm.reduce(self._lagrange_denominators)) if self.is_exact and self.output_count > 1 else 1

    @functools.cached_property
    def matrices(self) -> TransformMatrices:
        if self.output_count == 1:
            return TransformMatrices(np.eye(self.window), np.eye(self.window), np.ones((1, self.window)))
        points, factors = self._finite_points, self.output_scale / self._lagrange_denominators
        rows = [*([*np.poly(points[points != point])[::-1], 0] for point in points), np.poly(points)[::-1]]

        def build_vandermonde(column_count: int) -> Array:
            return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])

        output_factors = abs(factors) / np.gcd(factors.astype(int), _MAX_WEIGHT_FACTOR) if self.is_exact else 1
        weight = build_vandermonde(self.window) * (factors / output_factors)[:, None]
        return TransformMatrices(np.array(rows), weight, build_vandermonde(self.output_count).T * output_factors)

    @property
    def error_gain(self) -> float:
        """The factor by which the transform amplifies the rounding errors of the multiplications."""
        inputs, weights, outputs = (matrix**2 for matrix in self.matrices)
        return math.sqrt((outputs @ (inputs.sum(1) * weights.sum(1))).mean() / self.window)


@dataclass(frozen=True)
class TileGuard:
    """The conditions under which an input tile is transformed, and not convolved directly."""

    #: The limit on the tile's root mean square, as a multiple of that of each window.
    max_ratio: float
    #: Every tap of every filter has weights. Otherwise the limit holds for each pixel, and not only for each window.
    has_dense_taps: bool


def count_tile_elements(transforms: Sequence[Transform]) -> int:
    return math.prod(axis.tile_size for axis in transforms)


def _find_present_taps(weights: Array) -> Array:
    """Return for each nonzero filter of `weights`, and each tap, whether it has significant weights."""
    energies = np.square(weights, dtype=np.float64).sum(1).reshape(len(weights), -1)
    energies = energies[energies.any(1)]
    return np.asarray(energies > _MIN_TAP_ENERGY * energies.mean(1, keepdims=True))


def create_guard(weights: Array, number_format: NumberFormat) -> tuple[TileGuard, Array] | None:
    """Return the run-time guard for `number_format` and its parameters, or None if `weights` are unsuitable.

    The parameters are the squared resolution of a channel, the minimum fraction of resolved channels, and a factor for
    the square of each channel. A tap that is masked in all filters makes a convolution causal, which rules it out.
    """
    if not np.isfinite(weights).all() or not (present_taps := _find_present_taps(weights)).any(0).all():
        return None
    equalized = EqualizedWeights(np.abs(weights).reshape(*weights.shape[:2], -1).sum(2).T, is_winograd=True)
    if (min_fraction := equalized.compute_min_resolved_fraction(number_format)) is None:
        return None
    resolution = number_format.compute_resolution(weights.shape[1], _CHANNEL_ERROR_GAIN[number_format.k_packing])
    guard = TileGuard(_MAX_TILE_TO_WINDOW_RATIO[number_format.k_packing], has_dense_taps=bool(present_taps.all()))
    return guard, np.array([resolution**2, min_fraction, *np.square(equalized.row_magnitudes)], np.float32)


@functools.cache
def _list_transforms(window: int, is_exact: bool) -> list[Transform]:
    counts = [size - window + 1 for size in (_INTEGER_POINTS if is_exact else _FLOAT_POINTS) if 1 < window < size]
    return [Transform(output_count, window, is_exact) for output_count in (1, *counts)]


def factor_output_scale(transforms: Sequence[Transform]) -> tuple[int, int]:
    """Return the output scale of the exact `transforms` as an odd factor and an exponent of two."""
    scale = math.prod(axis.output_scale for axis in transforms)
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift


def _bound_row_products(matrix: Array, low: float, high: float) -> Array:
    """Return the maximum magnitude of each row of `matrix` times a vector of elements from `low` to `high`."""
    plus, minus = (part.sum(1, float) for part in (np.maximum(matrix, 0), np.minimum(matrix, 0)))
    return np.asarray(np.maximum(plus * high + minus * low, -(plus * low + minus * high)))


def is_overflow_free(transforms: Sequence[Transform], weights: Array, input_dtype: DType) -> bool:
    """Return whether the exact `transforms` give correct results with `weights` for all inputs of `input_dtype`.

    The sum of a transformed input and a transformed weight must fit in 16 bits, and each scaled output in 32.
    """
    low, high = dtypes.get_value_range(input_dtype)
    inputs = _bound_row_products(functools.reduce(np.kron, (axis.matrices.input for axis in transforms)), low, high)
    operands = inputs + abs(transform_weights(weights, transforms)).max((1, 2))
    outputs = _bound_row_products(weights.reshape(len(weights), -1), low, high)
    return bool(operands.max() < 2**15 and outputs.max() < 2 ** (31 - factor_output_scale(transforms)[1]))


def _split_range(size: int, count: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(size * index // count for index in range(count + 1))


def split_window(conv: Conv, weights: Array) -> Iterator[tuple[Conv, Array]]:
    """Yield convolutions that sum to `conv` with `weights`, each on one plane and a part of the window's last axis."""
    *outer, length = window = weights.shape[2:]
    counts = [*outer[:-1], *[1] * bool(outer), -(-length // _MAX_WINDOW_LENGTH)]
    for ranges in itertools.product(*map(_split_range, window, counts)):
        axes = list(zip(ranges, window, conv.dilations, conv.before, conv.after, strict=True))
        before = tuple(before - start * dilation for (start, _), _, dilation, before, _ in axes)
        after = tuple(after - (size - stop) * dilation for (_, stop), size, dilation, _, after in axes)
        index = tuple(itertools.starmap(slice, [(None,), (None,), *ranges]))
        yield replace(conv, before=before, after=after), weights[index]


def rank_transforms(
    conv: Conv, weight_shape: Sequence[int], output_shape: Shape, direct: Microkernel, microkernel: Microkernel
) -> list[Sequence[Transform]]:
    """Rank the transforms with which `microkernel` is faster than `direct` for `conv`, `weight_shape`, `output_shape`.

    The fastest is first. `direct` is the microkernel of the direct convolution, and `output_shape` has the spatial axes
    only.
    """
    filters, channels, *window = weight_shape
    is_dense = conv.groups == 1 and set(conv.strides) == {1}
    if not is_dense or math.prod(window[:-2]) > 1 or min(filters, channels) <= direct.lanes // 2:
        return []
    is_image, is_exact, tap_count = len(output_shape) > 1, microkernel.format.is_exact, math.prod(window)
    sizes = [get_size_hint(size, _IMAGE_SIDE_HINT) if is_image else get_size_hint(size) for size in output_shape]

    def estimate_cycles(transforms: Sequence[Transform]) -> float:
        axes = zip(sizes, transforms, conv.dilations, strict=True)
        tile_count = math.prod(-(-size // (axis.output_count * dilation)) * dilation for size, axis, dilation in axes)
        tile_sizes = [axis.tile_size for axis in transforms if axis.output_count > 1]
        element_cycles = cost_model.estimate_winograd_element_cycles(microkernel, channels, filters, tile_sizes)
        elements = count_tile_elements(transforms)
        matrix_bytes = channels * filters * microkernel.format.operand.itemsize
        return cost_model.add_streaming_cycles(tile_count * elements * element_cycles, elements * matrix_bytes)

    direct_cycles = math.prod(sizes) * cost_model.estimate_gemm_row_cycles(direct, channels * tap_count, filters, True)
    direct_bytes = math.prod(weight_shape) * direct.format.operand.itemsize
    max_cycles = _MAX_CYCLE_RATIO * cost_model.add_streaming_cycles(direct_cycles, direct_bytes)
    costs: dict[Sequence[Transform], float] = {}
    for transforms in itertools.product(*(_list_transforms(size, is_exact) for size in window)):
        error_gain = 0 if is_exact else math.prod(axis.error_gain for axis in transforms)
        is_accurate = error_gain <= _MAX_ERROR_GAIN[microkernel.format.k_packing]
        is_usable = is_accurate and tap_count < count_tile_elements(transforms) <= _MAX_TILE_ELEMENTS
        if is_usable and (cycles := estimate_cycles(transforms)) < max_cycles:
            costs[transforms] = cycles * (1 + _COST_PER_ERROR * (error_gain * math.sqrt(channels)))
    return sorted(costs, key=costs.__getitem__)


def transform_weights(weights: Array, transforms: Sequence[Transform]) -> Array:
    """Apply `transforms` to `weights` ``(filters, channels, *window)``, giving ``(elements, channels, filters)``."""
    matrix = functools.reduce(np.kron, (axis.matrices.weight for axis in transforms)).astype(np.float32)
    filters, channels = weights.shape[:2]
    taps = weights.reshape(filters, channels, -1).transpose(2, 1, 0).reshape(matrix.shape[1], -1)
    return np.asarray(matrix @ taps).reshape(-1, channels, filters)
