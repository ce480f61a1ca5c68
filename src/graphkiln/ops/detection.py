"""Object detection postprocessing: non-maximum suppression (NMS)."""

import math
from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Iota, Operand, ShapeGuards, Value, dims, try_fold_symbolic
from graphkiln.ir.dedicated import NonMaxSuppression
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import convert_to_value
from graphkiln.ops.arithmetic import cast, equal, maximum, minimum, where
from graphkiln.ops.control import LoopBodyResults, extract_dim, trace_loop
from graphkiln.ops.indexing import gather
from graphkiln.ops.reductions import arg_reduce, reduce
from graphkiln.ops.sorting import flatnonzero, nonzero
from graphkiln.ops.views import concat, move_axis, narrow, slice_axis, squeeze, stack

#: Up to this limit, padding each class's selection costs less than a pass that counts its candidates.
_MAX_PADDED_COUNT = 512


def convert_centers_to_corners(boxes: Value) -> Value:
    """Convert `boxes` from a center and a size in the last axis to two opposite corners."""
    center, half_size = slice_axis(boxes, -1, 0, 2), slice_axis(boxes, -1, 2, None) * 0.5
    return concat([center - half_size, center + half_size], -1)


def suppress_overlaps(
    boxes: Value, scores: Value, limit: Value, iou_threshold: Operand, score_threshold: Operand | None
) -> Value:
    """Apply NMS to `boxes` with `scores`, `iou_threshold` and `score_threshold`, selecting up to `limit` per class.

    Return a row ``(image, class, box)`` for each selected box. `boxes` is ``(images, boxes, 4)``, any two opposite
    corners, and `scores` is ``(images, classes, boxes)``. Each class selects, by descending score, up to `limit` boxes
    that score above `score_threshold` and whose intersection over union (IoU) with each previously selected box is at
    most `iou_threshold`.
    """
    if scores.rank != 3:
        raise ShapeError(f"scores must have rank 3, got {scores}")
    image_count, _, box_count = scores.shape
    boxes = cast(ensure_shape(boxes, (image_count, box_count, 4)), FLOAT32)
    thresholds = [
        cast(convert_to_value(x, FLOAT32), FLOAT32) for x in (iou_threshold, score_threshold) if x is not None
    ]
    scores, limit = cast(scores, FLOAT32), minimum(cast(limit, INT64), box_count)
    static_limit = try_fold_symbolic(limit)
    is_small = static_limit is not None and dims.is_always_le(static_limit.item(), _MAX_PADDED_COUNT)
    if score_threshold is not None and not is_small:
        candidate_counts = reduce(cast(scores > thresholds[1], INT32), "add", [2])
        limit = minimum(limit, cast(reduce(candidate_counts, "max", None, keepdims=False), INT64))
    selected = NonMaxSuppression(extract_dim(maximum(limit, 0), "max_count"))(boxes, scores, *thresholds)
    coordinates = nonzero(selected >= 0)
    image, class_index, slot = (squeeze(narrow(coordinates, 0, axis, 1), [0]) for axis in range(3))
    return stack([image, class_index, gather(selected, [image, class_index, slot])], 1)


def soft_non_max_suppression(
    boxes: Value, scores: Value, limit: Dim, iou_threshold: Value, score_threshold: Value, sigma: Value
) -> tuple[Value, Value]:
    """Select up to `limit` of `boxes` by Soft-NMS with `scores`, `iou_threshold`, `score_threshold` and `sigma`.

    Return the selected indices and their decayed scores. `boxes` has the corners as ``(boxes, 4)``. A selected box
    removes the candidates whose IoU with it reaches `iou_threshold`. If `sigma` is positive, it multiplies the other
    scores by ``exp(-iou ** 2 / (2 * sigma))``. A candidate must stay above `score_threshold`.
    """
    candidates = flatnonzero(scores > score_threshold)
    corners = move_axis(gather(ensure_shape(boxes, (scores.size, 4)), [candidates]), 1, 0)
    first, second = narrow(corners, 0, 0, 2), narrow(corners, 0, 2, 2)
    lows, highs = minimum(first, second), maximum(first, second)
    areas, decay_rate = reduce(highs - lows, "mul", [0], keepdims=False), where(sigma > 0, -0.5 / sigma, 0)

    def select_best_box(guards: ShapeGuards, _: Value, state: Sequence[Value]) -> LoopBodyResults:
        (current_scores,) = state
        best = arg_reduce(current_scores, "max", 0)
        sides = minimum(highs, gather(highs, [best], 1)) - maximum(lows, gather(lows, [best], 1))
        intersection = reduce(maximum(sides, 0), "mul", [0], keepdims=False)
        iou = where(intersection > 0, intersection / (areas + gather(areas, [best]) - intersection), 0)
        decayed = current_scores * (decay_rate * iou * iou).apply("exp")
        remains = (decayed > score_threshold) & (iou < iou_threshold) & ~equal(Iota(candidates.size)(), best)
        selection = [squeeze(gather(x, [best]), [0]) for x in (candidates, current_scores)]
        return reduce(remains, "max", None), [where(remains, decayed, -math.inf)], selection

    max_count = dims.minimum(limit, candidates.size)
    _, indices, decayed_scores = trace_loop(max_count, True, [gather(scores, [candidates])], select_best_box)
    return indices, decayed_scores
