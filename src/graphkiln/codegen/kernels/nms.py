"""The non-maximum suppression (NMS) kernel. A task is one class of one image.

Candidates are sorted only as far as they are visited, and each is compared with vectors of the selected boxes.
"""

import math
import operator

from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.sort import PartialSort
from graphkiln.ir import Dim, dims
from graphkiln.ir.dedicated import NonMaxSuppression
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.expr import get_loop_var
from graphkiln.schedule.kernels import DedicatedKernel

#: The sorted prefix starts at this multiple of `max_count`, and grows by this factor whenever it is exhausted.
_INITIAL_PREFIX_RATIO, _PREFIX_GROWTH = 2, 8
_MIN_KEY, _MAX_KEY = -(2**31), 2**31 - 1


def _compute_key(score: Val) -> Val:
    """Return an int32 that ascends as `score` descends, with NaN first. Integers also order subnormal scores."""
    bits = score.bitcast(INT32)
    return score.not_equals(score).select(_MIN_KEY, ~(bits < 0).select(_MIN_KEY - bits, bits))


def _store_keys(k: KernelEmitter, keys: Pointer, scores: Pointer, length: Dim, score_threshold: Val | None) -> Val:
    """Store with `k` the sort `keys` of `length` `scores`, and return the number of scores above `score_threshold`.

    Every other box gets `_MAX_KEY`, to which no score maps.
    """
    code, lanes = k.code, k.target.lanes
    counts = code.add_variable(code.constant(0, INT32, lanes))
    threshold_key = None if score_threshold is None else _compute_key(score_threshold)
    for vector in k.emit_vector_loop(get_loop_var("box", length), lanes, []):
        start = k(vector.block) * lanes
        key = _compute_key((scores + start).load(lanes, vector.mask))
        if threshold_key is not None:
            is_candidate = (key < threshold_key) & key.not_equals(_MIN_KEY)
            counts.value += (is_candidate if vector.mask is None else is_candidate & vector.mask).to(INT32)
            key = is_candidate.select(key, _MAX_KEY)
        (keys + start).store(key)
    return k(length) if threshold_key is None else counts.value.to(INT64).reduce_lanes(operator.add)


def _load_box(corners: Pointer) -> list[Val]:
    """Load the box at `corners`, and return its two minimum coordinates, two maximum coordinates and area."""
    axes = [(corners[axis], corners[axis + 2]) for axis in (0, 1)]
    area = abs(axes[0][1] - axes[0][0]) * abs(axes[1][1] - axes[1][0])
    return [*(a.min(b) for a, b in axes), *(a.max(b) for a, b in axes), area]


def _compute_iou(a: list[Val], b: list[Val]) -> Val:
    height, width = ((a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0) for axis in (0, 1))
    intersection = height * width
    return intersection / (a[4] + b[4] - intersection)


def emit_nms(k: KernelEmitter, kernel: DedicatedKernel) -> TaskGrid:
    """Emit the NMS `kernel` with the emitter `k`."""
    assert isinstance(kernel.op, NonMaxSuppression)
    code, lanes, max_count = k.code, k.target.lanes, k(kernel.op.max_count)
    image_count, class_count, box_count = kernel.shapes[1]
    all_boxes, all_scores, *thresholds = map(k.emit_pointer, kernel.operands)
    iou_threshold, score_threshold = thresholds[0][0], thresholds[1][0] if thresholds[1:] else None
    keys, order = k.allocate_scratch(INT32, box_count + lanes), k.allocate_scratch(INT64, box_count)
    # One array for each item of `_load_box`. Beyond the last selected box the areas are NaN, so no mask is needed.
    planes = [k.allocate_scratch(FLOAT32, kernel.op.max_count + lanes) for _ in range(5)]
    padding = code.constant(math.nan, FLOAT32, lanes)

    def is_suppressed(box: list[Val], selected_count: Val) -> Val:
        start, is_found = code.add_variable(0), code.add_variable(code.constant(0, BOOL))
        with code.while_loop() as break_unless:
            break_unless((start.value < selected_count) & ~is_found.value)
            selected_boxes = [(plane + start.value).load(lanes) for plane in planes]
            is_found.value = (_compute_iou(selected_boxes, box) > iou_threshold).any()
            start.value += lanes
        return is_found.value

    with code.for_range(k.begin, k.end) as task:
        boxes, scores = all_boxes + task // k(class_count) * k(box_count * 4), all_scores + task * k(box_count)
        result = k.emit_pointer(kernel.result) + task * max_count
        candidate_count = _store_keys(k, keys, scores, box_count, score_threshold)
        selected, visited, sorted_count = code.add_variable(0), code.add_variable(0), code.add_variable(0)
        with code.while_loop() as break_unless:
            break_unless((selected.value < max_count) & (visited.value < candidate_count))
            with code.if_then(visited.value.equals(sorted_count.value)):
                prefix_length = (sorted_count.value * _PREFIX_GROWTH).max(max_count * _INITIAL_PREFIX_RATIO)
                sorted_count.value = prefix_length.min(candidate_count)
                PartialSort(k, keys, box_count, box_count).emit_argsort(order, sorted_count.value)
            index = order[visited.value]
            box = _load_box(boxes + index * 4)
            with code.if_then(~is_suppressed(box, selected.value)):
                (planes[-1] + selected.value).store(padding)
                for plane, value in zip(planes, box, strict=True):
                    plane[selected.value] = value
                result[selected.value] = index
                selected.value += 1
            visited.value += 1
        with code.for_range(selected.value, max_count) as slot:
            result[slot] = -1
    return TaskGrid(image_count * class_count * dims.minimum(kernel.op.max_count, 1))
