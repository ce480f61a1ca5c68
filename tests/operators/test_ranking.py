"""TopK and NonMaxSuppression."""

import numpy as np
import pytest
from machine_code import native
from operators.single_node import DynamicInput, Initializer, check_node, generate_floats, run_node

from graphkiln import GraphkilnError
from graphkiln.ir import constant
from graphkiln.ops.detection import suppress_overlaps


@pytest.mark.parametrize(("axis", "largest"), [(0, 1), (1, 0), (-1, 1)])
def test_top_k_is_stable_for_ties(axis, largest):
    check_node(
        "TopK",
        [DynamicInput(generate_floats(4, 5, 40).round(), "abc"), np.int64([3])],
        outputs=2,
        axis=axis,
        largest=largest,
    )


def test_top_k_accepts_k_attribute_in_opset_9():
    check_node("TopK", [generate_floats(3, 6)], outputs=2, opset=9, k=2)


def test_top_k_rejects_k_beyond_dimension():
    with pytest.raises(GraphkilnError, match="fewer than count=7"):
        run_node("TopK", [generate_floats(6), np.int64([7])], outputs=2)


@pytest.mark.parametrize(
    ("count", "limit", "score_threshold", "center_point_box"),
    [(60, 2**63 - 1, None, 0), (60, 5, 0.3, 1), (60, 9, 99, 0), (60, 0, None, 0), (0, 3, 0, 0)],
)
def test_nms_matches_onnxruntime(count, limit, score_threshold, center_point_box):
    boxes, scores = (
        DynamicInput(np.abs(generate_floats(2, count, 4)), "nb"),
        DynamicInput(generate_floats(2, 3, count), "ncb"),
    )
    limits = [
        Initializer(np.int64([limit])),
        Initializer(np.float32([0.2])),
        None if score_threshold is None else np.float32([score_threshold]),
    ]
    check_node("NonMaxSuppression", [boxes, scores, *limits], center_point_box=center_point_box)


@pytest.mark.parametrize(("limit", "score_threshold"), [(3, None), (40, None), (40, 1.0), (5000, None), (5000, 2.0)])
@pytest.mark.parametrize("box_size", [0.05, 3])
def test_nms_matches_onnxruntime_on_many_boxes(box_size, limit, score_threshold):
    """Check that NMS of many boxes of `box_size` with `limit` and `score_threshold` matches ONNX Runtime.

    Force the sorted prefix to grow with a large `box_size`, and create ties by rounding the scores.
    """
    corners = generate_floats(2, 3001, 2)
    boxes, scores = np.concatenate([corners, corners + box_size], -1), generate_floats(2, 3, 3001).round(2)
    thresholds = [np.float32([0.1]), None if score_threshold is None else np.float32([score_threshold])]
    check_node(
        "NonMaxSuppression", [DynamicInput(boxes, "nb"), DynamicInput(scores, "ncb"), np.int64([limit]), *thresholds]
    )


def test_non_max_suppression_matches_interpreter_on_special_values():
    boxes, scores = generate_floats(1, 70, 4).round(), generate_floats(1, 2, 70).round()
    boxes[0, ::9, 1], boxes[0, ::11, 2], scores[..., ::7], scores[..., ::8] = np.nan, np.inf, np.nan, -np.inf
    native.check_against_interpreter(
        lambda *operands: suppress_overlaps(*operands, constant(60), 0.0, None), boxes, scores
    )
