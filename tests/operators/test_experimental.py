"""The experimental operators of opsets 7 to 9, compared with ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def
from operators.single_node import DynamicInput, Initializer, check_node, generate_floats, run_node

from graphkiln import GraphkilnError
from graphkiln.frontends.onnx.support import is_supported

IMAGE = DynamicInput(generate_floats(2, 3, 6, 7) * 3, "nchw")


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": -1.5, "beta": 3.0}),
        ("Scale", {"scale": 0.3}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.4}),
        ("ParametricSoftplus", {"alpha": 0.5, "beta": -30.0}),
        ("ThresholdedRelu", {"alpha": 0.7}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [2, 1, 0, 3]}),
        ("Crop", {"border": [2, 1, 9, 9], "scale": [4, 3]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"across_channels": 0, "normalize_variance": 0}),
    ],
)
def test_experimental_image_operator_matches_onnxruntime(op_type, attributes):
    check_node(op_type, [IMAGE], opset=8, **attributes)


def test_dynamic_slice_matches_onnxruntime():
    check_node("DynamicSlice", [IMAGE, np.int64([1, -4]), np.int64([100, -1]), Initializer(np.int64([2, 3]))], opset=9)
    check_node("DynamicSlice", [IMAGE, np.int32([1, 0]), np.int32([2, 2])], opset=9)


def test_crop_rejects_small_input():
    with pytest.raises(GraphkilnError, match="input dimension is 6, but border and scale require 7"):
        run_node("Crop", [IMAGE], opset=7, border=[0, 4, 0, 3])


def test_all_onnxruntime_kernels_of_opset_7_are_supported():
    kernels = (x for x in get_all_opkernel_def() if x.provider == "CPUExecutionProvider" and not x.domain)
    names = {kernel.op_name for kernel in kernels if kernel.version_range[0] <= 7 <= kernel.version_range[1]}
    assert {name for name in names if not is_supported("", name, 7)} <= {"MemcpyFromHost", "MemcpyToHost"}
