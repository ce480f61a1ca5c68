"""Fourier transforms, window functions and mel filters.

The last two axes of a signal are ``(length, components)``, with one component if it is real and two if it is complex.
"""

import math
from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, DType, Iota, Reindex, Reshape, ShapeGuards, Value, constant, dims
from graphkiln.ir.dedicated import Dft
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.arithmetic import cast, equal, maximum, upcast, where
from graphkiln.ops.views import align_to_axis, narrow, pad, reshape, unsqueeze


def _apply_dft(signal: Value, bin_count: Dim, inverse: bool) -> Value:
    """Return `bin_count` bins of the DFT of `signal`, or of its inverse DFT if `inverse`.

    An empty signal gets one zero, so that its one-sided spectrum is 0.
    """
    length = signal.shape[-2]
    return Dft(bin_count, inverse)(pad(signal, (0, 0), (dims.maximum(length, 1) - length, 0)))


def _crop_or_pad(signal: Value, length: Dim) -> Value:
    """Return `signal` in its compute dtype, cropped or zero-padded to `length` samples."""
    if signal.rank < 2:
        raise ShapeError(f"a signal must have the shape (..., length, 1 or 2), got {signal}")
    (*_, samples, components), guards = signal.shape, ShapeGuards()
    message = "the last dimension of a signal must be 1 or 2, got {}"
    guards.require_equal((components - 1) * (components - 2), 0, message, components)
    checked = Reshape(signal.shape)(upcast(signal), guards=guards)
    return pad(checked, (0, 0), (length - samples, 0 if isinstance(components, int) else 2 - components))


def compute_dft(signal: Value, length: Dim, one_sided: bool = False) -> Value:
    """Return the DFT of `length` samples of `signal`; if `one_sided`, only the non-negative frequencies."""
    bin_count = length // 2 + 1 if one_sided else length
    return cast(_apply_dft(_crop_or_pad(signal, length), bin_count, False), signal.dtype)


def compute_inverse_dft(spectrum: Value, length: Dim, one_sided: bool = False) -> Value:
    """Return `length` samples of the inverse DFT of `spectrum`. A `one_sided` spectrum gives a real signal."""
    if not one_sided:
        return cast(_apply_dft(_crop_or_pad(spectrum, length), length, True) / length, spectrum.dtype)
    bins = length // 2 + 1
    frequency, half = unsqueeze(Iota(bins)(), [1]), _crop_or_pad(spectrum, bins)
    # Each bin also represents its negative frequency, except the DC and Nyquist bins.
    half = where(equal(frequency, 0) | equal(frequency * 2, length), half, half * 2)
    return cast(narrow(_apply_dft(_crop_or_pad(half, length), length, True), -1, 0, 1) / length, spectrum.dtype)


def compute_stft(signal: Value, length: Dim, step: Dim, window: Value | None, one_sided: bool) -> Value:
    """Return the STFT of `signal` with `window` and frames of `length` every `step` samples, optionally `one_sided`.

    The result is ``(batch, frames, bins, 2)``.
    """
    if signal.rank != 3:
        raise ShapeError(f"the signal must have rank 3, got {signal}")
    (batch, samples, components), guards = signal.shape, ShapeGuards()
    guards.require_at_least(step, 1, "the frame step must be positive, got {}", step)
    guards.require_at_least(samples, length, "a signal of {} samples is shorter than a frame of {}")
    shape = (batch, dims.floordiv(samples - length, step) + 1, length, components)
    frames = Reindex(shape, (0, 1, 1, 2), (1, step, 1, 1), (0, 0, 0))(upcast(signal), guards=guards)
    if window is not None:
        frames *= align_to_axis(ensure_shape(upcast(window), (length,)), 2, 4)
    return cast(compute_dft(frames, length, one_sided), signal.dtype)


def build_cosine_window(size: Dim, coefficients: Sequence[float], periodic: bool, dtype: DType) -> Value:
    """Return the `periodic` or symmetric cosine-sum window of `size` and `dtype` with `coefficients`.

    It is ``sum(coefficients[k] * cos(k * angle))`` at `size` angles that cover one period.
    """
    angle = Iota(size, FLOAT64)() * math.tau / (size if periodic else size - 1)
    waves = ((angle * k).apply("cos") * coefficient for k, coefficient in enumerate(coefficients) if k)
    return cast(sum(waves, constant(coefficients[0], FLOAT64)), dtype)


def compute_mel_filters(bands: Dim, length: Dim, sample_rate: Value, low: Value, high: Value, dtype: DType) -> Value:
    """Return `bands` triangular `dtype` filters from `low` to `high` hertz for a DFT of `length` at `sample_rate`.

    The result is a matrix ``(length // 2 + 1, bands)``. The triangles have height 1, are evenly spaced on the mel
    scale, and have their corners on whole bins.
    """
    low, high = ((cast(reshape(edge, ()), FLOAT64) / 700).apply("log1p") for edge in (low, high))
    hertz = (Iota(bands + 2, FLOAT64)() * ((high - low) / (bands + 2)) + low).apply("expm1") * 700
    corners = (hertz * (length + 1) / cast(reshape(sample_rate, ()), FLOAT64)).apply("floor")
    # Bin indices are exact in float32, so a quotient is rounded only once.
    corners = cast(corners, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    left, peak, right = (narrow(corners, 0, start, bands) for start in range(3))
    index = unsqueeze(Iota(length // 2 + 1, corners.dtype)(), [1])
    slope = where(index < peak, index - left, right - index) / where(index < peak, peak - left, right - peak)
    return cast(where(equal(index, peak), 1, maximum(slope, 0)), dtype)
