"""Non-maximum suppression (NMS), and the post-processing operator of SSD detectors."""

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from graphkiln.errors import ShapeError
from graphkiln.frontends.tflite.operands import read_dim
from graphkiln.frontends.tflite.registry import CUSTOM, operator
from graphkiln.ir import Dim, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import detection
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.indexing import gather
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import select_top_k
from graphkiln.ops.views import concat, narrow, pad, reshape, slice_axis, squeeze, transpose, unsqueeze

#: Multiplying a positive float32 by this gives its predecessor, which turns ``>`` into ``>=``.
_PREDECESSOR_FACTOR = 1 - 2.0**-24
_DEFAULT_DETECTIONS_PER_CLASS = 100


def _select_boxes(boxes: Value, scores: Value, max_count: Dim, iou_threshold: Value, min_score: Value) -> list[Value]:
    """Run NMS on `boxes` and `scores` with `iou_threshold` and `min_score`, selecting up to `max_count` per class.

    `scores` has one row per class. The results are the class indices and the box indices.
    """
    boxes, scores = unsqueeze(boxes, [0]), unsqueeze(scores, [0])
    rows = detection.suppress_overlaps(boxes, scores, constant(max_count), iou_threshold, min_score)
    return [squeeze(narrow(rows, 1, column, 1), [1]) for column in (1, 2)]


def _pad_rows(x: Value, row_count: Dim) -> Value:
    return pad(x, [0] * x.rank, [row_count - x.shape[0], *[0] * (x.rank - 1)])


@operator("NON_MAX_SUPPRESSION_V4")
def nms_v4(boxes: Value, scores: Value, max_output_size: Value, iou_threshold: Value, min_score: Value) -> list[Value]:
    """Run NMS on `boxes` and `scores` with `iou_threshold` and `min_score`, selecting up to `max_output_size` boxes.

    The results are the selected indices, zero-padded to `max_output_size`, and their count.
    """
    max_count, threshold = read_dim(max_output_size, "max_output_size"), reshape(iou_threshold, ())
    threshold = where(threshold > 0, threshold * _PREDECESSOR_FACTOR, -1)  # even disjoint boxes have IoU >= 0
    _, indices = _select_boxes(boxes, unsqueeze(scores, [0]), max_count, threshold, reshape(min_score, ()))
    return [_pad_rows(cast(indices, INT32), max_count), constant(indices.size, INT32)]


@operator("NON_MAX_SUPPRESSION_V5")
def nms_v5(
    boxes: Value, scores: Value, max_output_size: Value, iou_threshold: Value, min_score: Value, sigma: Value
) -> list[Value]:
    if (static_sigma := try_fold_constant(sigma)) is None or static_sigma.any():
        count = read_dim(max_output_size, "max_output_size")
        scalars = (reshape(x, ()) for x in (iou_threshold, min_score, sigma))
        indices, decayed = detection.soft_non_max_suppression(boxes, scores, count, *scalars)
        return [_pad_rows(cast(indices, INT32), count), _pad_rows(decayed, count), constant(indices.size, INT32)]
    indices, valid_count = nms_v4(boxes, scores, max_output_size, iou_threshold, min_score)
    selected_scores = gather(scores, [narrow(indices, 0, 0, read_dim(valid_count, "count"))])
    return [indices, _pad_rows(selected_scores, indices.size), valid_count]


def _parse_flexbuffer(custom_options: bytes) -> dict[str, Any]:
    try:
        root = flexbuffers.GetRoot(custom_options).AsMap
        return {root.Keys[n].AsKey: root.Values[n].AsFloat for n in range(len(root.Keys))}
    except Exception as error:  # flexbuffers has no exception class of its own
        raise ShapeError(f"custom_options is not a FlexBuffers map of numbers: {error!r}") from error


def _decode_boxes(encodings: Value, anchors: Value, options: dict[str, Any]) -> Value:
    """Return the box corners of `encodings` relative to `anchors`, using the scales in `options`.

    Each row of `encodings` and `anchors` is ``(y, x, height, width)``.
    """
    encodings = slice_axis(encodings, 1, 0, 4) / constant([options[f"{name}_scale"] for name in "yxhw"], FLOAT32)
    anchor_centers, anchor_sizes = slice_axis(anchors, 1, 0, 2), slice_axis(anchors, 1, 2, 4)
    centers = slice_axis(encodings, 1, 0, 2) * anchor_sizes + anchor_centers
    sizes = slice_axis(encodings, 1, 2, 4).apply("exp") * anchor_sizes
    return detection.convert_centers_to_corners(concat([centers, sizes], 1))


@operator("TFLite_Detection_PostProcess", domain=CUSTOM)
def detection_postprocess(encodings: Value, scores: Value, anchors: Value, *, custom_options: bytes) -> list[Value]:
    """Decode `encodings` relative to `anchors`, and select boxes by `scores` with the NMS options in `custom_options`.

    The results are the boxes, classes and scores, in descending score order and zero-padded, and their count.
    """
    options = _parse_flexbuffer(custom_options)
    counts = {name: int(options[name]) for name in ("max_detections", "num_classes", "max_classes_per_detection")}
    max_count, class_count, classes_per_box = counts.values()
    if min(counts.values()) < 1 or max(row_count := max_count * classes_per_box, class_count) > dims.MAX_SIZE:
        raise ShapeError(f"custom_options counts must be between 1 and {dims.MAX_SIZE}, got {counts}")
    boxes = _decode_boxes(squeeze(encodings, [0]), anchors, options)
    scores = slice_axis(squeeze(scores, [0]), 1, -class_count, None)  # a background class may come first
    iou_threshold = constant(options["nms_iou_threshold"], FLOAT32)
    min_score = constant(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    if options.get("use_regular_nms"):
        max_per_class = min(int(options.get("detections_per_class", _DEFAULT_DETECTIONS_PER_CLASS)), max_count)
        classes, indices = _select_boxes(boxes, transpose(scores, (1, 0)), max_per_class, iou_threshold, min_score)
        top_scores, order = select_top_k(gather(scores, [indices, classes]), dims.minimum(indices.size, max_count), 0)
        classes, indices = gather(classes, [order]), gather(indices, [order])
        results = [gather(boxes, [indices]), classes, top_scores]
    else:
        max_scores = transpose(reduce(scores, "max", [1]), (1, 0))
        _, indices = _select_boxes(boxes, max_scores, max_count, iou_threshold, min_score)
        top_scores, classes = select_top_k(gather(scores, [indices]), classes_per_box, 1)
        selected = broadcast_to(unsqueeze(gather(boxes, [indices]), [1]), (indices.size, classes_per_box, 4))
        results = [reshape(x, (indices.size * classes_per_box, *x.shape[2:])) for x in (selected, classes, top_scores)]
    padded = [unsqueeze(_pad_rows(cast(x, FLOAT32), row_count), [0]) for x in results]
    return [*padded, constant([indices.size], FLOAT32)]
