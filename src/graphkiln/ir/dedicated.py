"""The primitives whose algorithm is not a loop nest: sort, discrete Fourier transform and non-maximum suppression."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.ir import dims, dtypes
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, infer_common_dtype

#: About ``5 * log2(length)`` at typical lengths; a dimension cannot express the logarithm.
_DFT_FLOPS_PER_SAMPLE = 50
_NMS_FLOPS_PER_SCORE, _NMS_FLOPS_PER_BOX_PAIR = 16, 12


class Dedicated(Op):
    """An operation with a dedicated kernel. It is never fused: its operands and its result are in memory."""

    def estimate_flops(self, shapes: Sequence[Shape]) -> Dim:
        """Estimate the operation count for operands of `shapes`. The launch derives its thread count from it."""
        return dims.sum_dims(map(dims.product, shapes))


@dataclass(frozen=True)
class Sort(Dedicated, kind="sort"):
    """The first `count` indices of a stable argsort along the last axis. NaN is the greatest value."""

    count: Dim
    descending: bool

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        infer_common_dtype("sort", inputs, "biuf")
        *batch, length = inputs[0].shape
        guards.require_at_least(self.count, 0, "count must not be negative, got {}", self.count)
        guards.require_at_least(length, self.count, "the sorted axis has {} elements, fewer than count={}")
        return TensorType(INT64, (*batch, self.count))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        x = dtypes.upcast_array(inputs[0])
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.asarray(order[..., : context.evaluate_dim(self.count)])

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (self.count,)


@dataclass(frozen=True)
class Dft(Dedicated, kind="dft"):
    """The first `bin_count` bins of the unnormalized DFT, from ``(..., length, parts)`` to ``(..., bin_count, 2)``.

    `parts` is 1 for a real signal and 2 for a complex one. With `inverse` the sign of the exponent is positive.
    """

    bin_count: Dim
    inverse: bool

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        (signal,) = inputs
        if signal.dtype not in (FLOAT32, FLOAT64) or signal.rank < 2 or signal.shape[-1] not in (1, 2):
            raise ShapeError(f"a DFT requires a float32 or float64 signal of shape (..., length, 1 or 2), got {signal}")
        *batch, length, _ = signal.shape
        guards.require_at_least(length, 1, "the length of a DFT must be positive, got {}", length)
        guards.require_at_least(self.bin_count, 0, "bin_count must not be negative, got {}", self.bin_count)
        guards.require_at_least(length, self.bin_count, "a DFT of length {} has fewer than {} bins")
        return TensorType(signal.dtype, (*batch, self.bin_count, 2))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        parts = np.ascontiguousarray(inputs[0], np.float64)
        signal = (parts.view(np.complex128) if parts.shape[-1] == 2 else parts)[..., 0]
        spectrum = np.fft.ifft(signal, norm="forward") if self.inverse else np.fft.fft(signal)
        return np.stack([spectrum.real, spectrum.imag], -1)[..., : context.evaluate_dim(self.bin_count), :]

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (self.bin_count,)

    def estimate_flops(self, shapes: Sequence[Shape]) -> Dim:
        return dims.product(shapes[0][:-1]) * _DFT_FLOPS_PER_SAMPLE


@dataclass(frozen=True)
class NonMaxSuppression(Dedicated, kind="non_max_suppression"):
    """The indices of the selected boxes, ``(images, classes, max_count)``, padded with -1.

    The float32 operands are boxes ``(images, boxes, 4)`` as two opposite corners, scores ``(images, classes, boxes)``,
    a scalar IoU threshold and, optionally, a scalar that a candidate's score must exceed. Candidates are visited in the
    order of a descending `Sort`, and selected unless their IoU with a selected box exceeds the threshold. The IoU of
    two empty boxes is NaN, which exceeds nothing.
    """

    max_count: Dim

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        boxes, scores, *thresholds = inputs
        if (boxes.rank, scores.rank) != (3, 3) or any(x.rank for x in thresholds):
            raise ShapeError(f"boxes and scores must have rank 3 and the thresholds rank 0, got {inputs}")
        if any(x.dtype != FLOAT32 for x in inputs):
            raise ShapeError(f"boxes, scores and thresholds must be float32, got {inputs}")
        for actual, expected in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4), strict=True):
            guards.require_equal(actual, expected, "the boxes have a dimension of {}, expected {}")
        guards.require_at_least(self.max_count, 0, "max_count must not be negative, got {}", self.max_count)
        return TensorType(INT64, (*scores.shape[:2], self.max_count))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        boxes, scores, iou_threshold, *score_threshold = inputs
        orders = Sort(scores.shape[2], descending=True).evaluate_arrays(context, [scores])
        lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
        selected = np.full((*scores.shape[:2], context.evaluate_dim(self.max_count)), -1)
        for image, class_index in np.ndindex(scores.shape[:2]):
            low, high, order = lows[image], highs[image], orders[image, class_index]
            areas = (high - low).prod(1)
            candidates = order[scores[image, class_index, order] > score_threshold[0]] if score_threshold else order
            for slot in range(selected.shape[2]):
                if not candidates.size:
                    break
                best, candidates = candidates[0], candidates[1:]
                selected[image, class_index, slot] = best
                sides = np.minimum(high[candidates], high[best]) - np.maximum(low[candidates], low[best])
                intersection = np.maximum(sides, 0).prod(1)
                iou = intersection / (areas[candidates] + areas[best] - intersection)
                candidates = candidates[~(iou > iou_threshold)]
        return selected

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (self.max_count,)

    def estimate_flops(self, shapes: Sequence[Shape]) -> Dim:
        images, classes, box_count = shapes[1]
        pair_count = self.max_count * dims.minimum(self.max_count, box_count)
        return images * classes * (box_count * _NMS_FLOPS_PER_SCORE + pair_count * _NMS_FLOPS_PER_BOX_PAIR)
