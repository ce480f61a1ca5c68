"""Error metrics between two tensors, and the test of whether they match within a tolerance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from graphkiln.tools.common.measurement import compute_relative_error

#: The error of a single element, relative to the largest magnitude, may be this multiple of the tolerance.
_ELEMENT_TOLERANCE_FACTOR = 10
#: An absolute error of this fraction of the tolerance passes, because the relative error against zero is undefined.
_ABSOLUTE_TOLERANCE_FRACTION = 1e-3


def is_exact_type(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is bool or an integer of 32 bits or more, which hold predicates, counts or indices."""
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize >= 4)


@dataclass(frozen=True)
class Difference:
    """The result of comparing an actual tensor with an expected one."""

    name: str
    matches: bool
    #: The three metrics are None if there is a `remark`.
    max_error: float | None = None
    relative_error: float | None = None
    cosine: float | None = None
    #: The reason why the tensors cannot be compared numerically.
    remark: str | None = None
    #: The maximum relative error allowed for this tensor.
    tolerance: float | None = None

    @classmethod
    def from_arrays(cls, name: str, actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> Self:
        """Compare the `actual` and `expected` values of the tensor `name` under the relative `tolerance`."""
        if actual.shape != expected.shape:
            return cls(name, False, remark=f"has shape {actual.shape} instead of {expected.shape}", tolerance=tolerance)
        a, b = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return cls(name, False, remark="has different NaNs or infinities", tolerance=tolerance)
        a, b = a[finite], b[finite]
        scale = float(max(abs(a).max(initial=0), abs(b).max(initial=0))) or 1.0  # prevents overflow of the squares
        a, b = a / scale, b / scale
        scaled_max_error, relative_error = float(abs(a - b).max(initial=0)), compute_relative_error(a, b)
        norm_product = math.sqrt(np.square(a).sum()) * math.sqrt(np.square(b).sum())
        cosine = float((a * b).sum()) / norm_product if norm_product else float(not scaled_max_error)
        if is_exact_type(actual.dtype):
            matches = np.array_equal(actual, expected)
        else:
            is_close = relative_error <= tolerance and scaled_max_error <= _ELEMENT_TOLERANCE_FACTOR * tolerance
            matches = is_close or scaled_max_error * scale <= _ABSOLUTE_TOLERANCE_FRACTION * tolerance
        return cls(name, matches, scaled_max_error * scale, relative_error, cosine, tolerance=tolerance)

    def __str__(self) -> str:
        return self.remark or f"has a relative error of {self.relative_error:.1e} (max absolute {self.max_error:.1e})"


def measure_distance(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the minimum tolerance at which `actual` matches `expected`; infinity if their shapes or NaNs differ."""
    difference = Difference.from_arrays("", actual, expected, 0.0)
    if difference.max_error is None or difference.relative_error is None:
        return math.inf
    magnitudes = abs(expected.astype(np.float64))
    max_magnitude = float(magnitudes[np.isfinite(magnitudes)].max(initial=0)) or 1.0
    return max(difference.relative_error, difference.max_error / max_magnitude / _ELEMENT_TOLERANCE_FACTOR)


def compare_tensors(
    actual: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]], tolerances: Mapping[str, float]
) -> list[Difference]:
    """Compare each tensor of `actual` that `expected` also has, under its entry in `tolerances`."""
    names = (name for name in actual if name in expected)
    return [Difference.from_arrays(name, actual[name], np.asarray(expected[name]), tolerances[name]) for name in names]
