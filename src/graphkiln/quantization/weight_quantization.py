"""Weight quantization: symmetric int8, and asymmetric int4 with error compensation as in GPTQ."""

from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array
from graphkiln.ir.dtypes import FLOAT32, INT8

_MIN_SCALE = float(np.finfo(FLOAT32).tiny)
#: The filters that are quantized together. One group of all these filters fits in the cache.
_FILTERS_PER_CHUNK = 2048
_REFIT_ITERATION_COUNT = 4
#: Input correlations are shrunk by half when there are this many calibration rows per column.
_SHRINKAGE_ROWS_PER_COLUMN = 0.25
#: The fraction of the median input power that is added to each channel, because other inputs may activate it.
_DAMPING_FRACTION = 0.1


class GroupedWeights(NamedTuple):
    """An ``(N, K)`` matrix as ``values * scales + offsets``, where `scales` and `offsets` are ``(N, groups)``."""

    values: Array
    scales: Array
    offsets: Array | None
    group_size: int


def quantize_symmetric(weights: Array, axes: int | tuple[int, ...]) -> tuple[Array, Array]:
    """Quantize `weights` to integers from -127 to 127. Return them and their scales, which are shared along `axes`."""
    scales = np.maximum(np.abs(weights).max(axes, keepdims=True) / 127, _MIN_SCALE)
    return np.rint(weights / scales).astype(INT8), scales


def _split_filters(matrix: Array) -> list[Array]:
    return np.split(matrix, range(_FILTERS_PER_CHUNK, len(matrix), _FILTERS_PER_CHUNK))


def _round_to_int4(weights: Array, scales: Array, offsets: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(np.rint((weights - offsets) / scales), -8), 7))


def _fit_int4_params(group: Array, importance: Array) -> tuple[Array, Array]:
    """Return a scale and an offset for each column of `group`, whose rows are weighted by `importance`.

    The search starts from the column's extrema, and alternates between rounding and a least-squares fit.
    """
    low, high = group.min(0), group.max(0)
    scales = np.maximum(high / 15.5 - low / 15.5, _MIN_SCALE)
    offsets = high / 2 + low / 2 + scales / 2
    row_weights = (importance / importance.sum()).astype(FLOAT32)
    mean = row_weights @ group
    centered = group - mean
    for _ in range(_REFIT_ITERATION_COUNT):
        values = _round_to_int4(group, scales, offsets)
        values -= (mean_value := row_weights @ values)
        slopes = row_weights @ (values * centered) / np.maximum(row_weights @ (values * values), 1e-6)
        scales = np.where(slopes > scales / 2, slopes, scales)
        offsets = mean - scales * mean_value
    return scales, offsets


def _factor_hessian(rows: Array, power: Array) -> tuple[Array, Array]:
    """Factor the second-moment matrix of `rows`, with the diagonal `power`, as ``U @ diag(d) @ U.T``.

    Return the unit upper triangular U, and d. A filter with the weight errors e then has the mean squared output error
    ``sum(d * (e @ U) ** 2)``.
    """
    row_count, k = rows.shape
    hessian = (rows.T @ rows).astype(float) / (row_count + _SHRINKAGE_ROWS_PER_COLUMN * k)
    np.fill_diagonal(hessian, power)
    cholesky = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    return (cholesky / cholesky.diagonal()).astype(FLOAT32), cholesky.diagonal() ** 2


def _quantize_int4_chunk(weights: Array, spans: list[slice], importance: Array, feedback: Array | None) -> list[Array]:
    """Quantize the ``(K, N)`` `weights` to int4 with a group per entry of `spans`, using `importance` and `feedback`.

    Return the values, scales and offsets. `importance` weights the error of each row.

    With `feedback`, the factor U of `_factor_hessian`, later weights compensate for the errors of earlier ones.
    """
    values, errors, params = np.empty(weights.shape, INT8), np.empty_like(weights), []
    for span in spans:
        group, start = weights[span], span.start
        if feedback is None:
            params.append(_fit_int4_params(group, importance[span]))
            values[span] = _round_to_int4(group, *params[-1])
            continue
        correction = feedback[:start, span].T @ errors[:start]
        compensated = group + np.linalg.inv(feedback[span, span].T) @ correction if start else group
        params.append(_fit_int4_params(compensated, importance[span]))
        scales, offsets = params[-1]
        for k, target in enumerate(group + correction, start):
            values[k] = rounded = _round_to_int4(target + feedback[start:k, k] @ errors[start:k], scales, offsets)
            errors[k] = weights[k] - (rounded * scales + offsets)
    return [values, *map(np.stack, zip(*params, strict=True))]


def _quantize_int4(matrix: Array, group_size: int, rows: Array | None) -> GroupedWeights:
    """Quantize `matrix` to int4 in groups of `group_size`, in descending order of the input power in `rows`.

    The most important weights come first, so that most other weights can still compensate for their errors.
    """
    k = matrix.shape[1]
    power = np.ones(k)
    if rows is not None and rows.any():
        rows = rows / np.abs(rows).max()
        power = np.repeat(np.square(rows, dtype=float).mean(0), k // rows.shape[1])
        power += _DAMPING_FRACTION * np.median(power[power > 0])
    starts = np.arange(0, k, group_size)
    group_order = np.argsort(-np.maximum.reduceat(power, starts), kind="stable")
    groups = [start + np.argsort(-power[start : start + group_size], kind="stable") for start in starts[group_order]]
    order, stops = np.concatenate(groups), np.cumsum([len(group) for group in groups])
    spans = [slice(stop - len(group), stop) for stop, group in zip(stops, groups, strict=True)]
    feedback, importance = None, power[order]
    if rows is not None and rows.shape[1] == k:
        feedback, importance = _factor_hessian(rows[:, order], importance)
    chunks = (np.ascontiguousarray(chunk.T[order]) for chunk in _split_filters(matrix))
    results = [_quantize_int4_chunk(chunk, spans, importance, feedback) for chunk in chunks]
    values, *params = (np.concatenate(arrays, 1) for arrays in zip(*results, strict=True))
    scales, offsets = (np.ascontiguousarray(array[np.argsort(group_order)].T) for array in params)
    return GroupedWeights(np.ascontiguousarray(values[np.argsort(order)].T), scales, offsets, group_size)


def quantize_groups(matrix: Array, bits: int, group_size: int, rows: Array | None = None) -> GroupedWeights:
    """Quantize the ``(N, K)`` `matrix` to `bits` in groups of `group_size` along K, calibrated on the input `rows`.

    A `group_size` of 0 means all of K. 8 bits are symmetric. 4 bits have offsets, and minimize the error of the matmul
    with `rows`. Rows shorter than K are the pixels of a convolution, which has several taps for each channel.
    """
    n, k = matrix.shape
    group_size = min(group_size or k, k)
    if bits == 4:
        return _quantize_int4(matrix, group_size, rows)
    chunks = (np.pad(chunk, [(0, 0), (0, -k % group_size)]) for chunk in _split_filters(matrix))
    results = [quantize_symmetric(chunk.reshape(len(chunk), -1, group_size), -1) for chunk in chunks]
    values, scales = (np.concatenate(arrays).reshape(n, -1) for arrays in zip(*results, strict=True))
    return GroupedWeights(np.ascontiguousarray(values[:, :k]), scales, None, group_size)
