"""Test cases in ONNX's text syntax that run on graphkiln and, in any float dtype, on ONNX's reference evaluator."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import graphkiln

PRECISIONS = ("fp32", "half")
UNIT_ROUNDOFF = 2.0**-24


@dataclass
class OnnxCase:
    """A graph `body` from x to y. The `dynamic_axes` of x are symbolic; float `constants` get its dtype."""

    body: str
    constants: dict = field(default_factory=dict)
    dynamic_axes: tuple = ()
    opset: int = 17

    def build_model(self, x, dtype):
        """Build the model for inputs like `x` in `dtype`, with the constants rounded to the type of `x`."""
        shape = [f"n{axis}" if axis in self.dynamic_axes else size for axis, size in enumerate(x.shape)]
        header = f'<ir_version: 10, opset_import: ["" : {self.opset}]>'
        model = onnx.parser.parse_model(f"{header} main (x) => (y) {{ {self.body} }}")
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", element_type, shape))
        for name, constant in self.constants.items():
            array = np.asarray(constant)
            array = array.astype(x.dtype).astype(dtype) if array.dtype.kind == "f" else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model

    def load_model(self, x, **options):
        return graphkiln.load(self.build_model(x, x.dtype), **options)

    def run_model(self, x, **options):
        return self.load_model(x, **options).run({"x": x})["y"]

    def evaluate_reference(self, x, dtype=np.float64):
        """Return the output for the input `x`, evaluated node by node with NumPy in `dtype`."""
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(self.build_model(x, dtype)).run(None, {"x": x.astype(dtype)})[0]


def assert_within_bound(actual, expected, bound):
    """Assert that `actual` matches the NaNs and infinities of `expected`, and is within `bound` of it elsewhere."""
    assert actual.shape == expected.shape
    actual, is_finite = actual.astype(np.float64), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    errors, bounds = abs(actual[is_finite] - expected[is_finite]), np.broadcast_to(bound, expected.shape)[is_finite]
    is_wrong = ~(errors <= bounds)
    assert not is_wrong.any(), f"{is_wrong.sum()} errors exceed bound: {errors[is_wrong][:3]} > {bounds[is_wrong][:3]}"
