"""Interpolation filters and taps, shared by resizing and the sampling operators."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Value, dtypes
from graphkiln.ops.arithmetic import cast, clip, maximum, where
from graphkiln.ops.indexing import gather
from graphkiln.ops.views import unsqueeze


class Tap(NamedTuple):
    """One source element along one axis, and its weight in the result."""

    source_index: Value
    weight: Value
    #: Where this is false, the element is read as 0, regardless of the value at the clamped index.
    is_inside: Value | None = None

    def clamp_index(self, size: Dim) -> "Tap":
        """Return this tap with its index clamped to an axis of `size`."""
        return Tap(clip(self.source_index, 0, size - 1), self.weight)

    def apply_boundary(self, size: Dim, is_zero_padded: bool) -> "Tap":
        """Clamp this tap's index to an axis of `size`. If `is_zero_padded`, also mask it where it was outside."""
        clamped = self.clamp_index(size)
        return clamped.apply_mask((self.source_index >= 0) & (self.source_index < size)) if is_zero_padded else clamped

    def apply_mask(self, is_inside: Value) -> "Tap":
        return Tap(self.source_index, where(is_inside, self.weight, 0), is_inside)


@dataclass(frozen=True)
class InterpolationFilter:
    """The triangle filter of linear interpolation or, with `cubic_coefficient`, the cubic filter of Keys."""

    cubic_coefficient: float | None = None

    @property
    def radius(self) -> int:
        return 1 if self.cubic_coefficient is None else 2

    def compute_weight(self, offset: Value) -> Value:
        """Return the weight of a source element at `offset` from the sampled position."""
        distance, a = offset.apply("abs"), self.cubic_coefficient
        if a is None:
            return maximum(1 - distance, 0)
        near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * a
        return where(distance <= 1, near, where(distance < 2, far, 0))

    def compute_taps(self, position: Value) -> list[Tap]:
        """Return the taps that interpolate at the fractional `position`."""
        floor = position.apply("floor")
        start, fraction = cast(floor, dtypes.INT32), position - floor
        if self.cubic_coefficient is None:
            return [Tap(start, 1 - fraction), Tap(start + 1, fraction)]
        return [Tap(start + step, self.compute_weight(fraction - step)) for step in range(-1, 3)]


def sum_values(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def gather_weighted_corners(image: Value, batch_indices: Sequence[Value], taps: Sequence[Sequence[Tap]]) -> list[Value]:
    """Gather the weighted elements of `image` at `batch_indices` for each combination of one of `taps` per axis.

    Each result is ``image[*batch_indices, *indices] * weights``. The last axis of `image` holds the channels.
    """
    terms = []
    for corner in itertools.product(*taps):
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
        pixels = gather(image, [*batch_indices, *(tap.source_index for tap in corner)])
        if masks := [tap.is_inside for tap in corner if tap.is_inside is not None]:
            pixels = where(unsqueeze(functools.reduce(operator.and_, masks), [-1]), pixels, 0)
        terms.append(pixels * unsqueeze(cast(weight, image.dtype), [-1]))
    return terms


def get_interpolation_dtype(dtype: DType) -> DType:
    """Return the float type in which elements of `dtype` are interpolated."""
    return dtypes.FLOAT32 if dtype.itemsize < 4 or dtype == dtypes.FLOAT32 else dtypes.FLOAT64
