"""Helpers that build single-node ONNX models and compare graphkiln's results with those of a reference."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_frontend.text_models import run_onnxruntime

import graphkiln


class Initializer(NamedTuple):
    """An operand that is a constant of the model."""

    array: np.ndarray


class DynamicInput(NamedTuple):
    """An input with dynamic dimensions. `axes` has a symbol's letter for each axis, or "." for a static dimension."""

    array: np.ndarray
    axes: str


def generate_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def generate_integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def build_node_model(op_type, operands, outputs=1, opset=22, domain="", **attributes):
    """Return a model of one `op_type` node of `domain` and `opset` with `operands`, `outputs` and `attributes`.

    Its feeds are the second result. `outputs` is a count or a presence mask.
    """
    inputs, constants, feeds, names = [], [], {}, []
    for index, operand in enumerate(operands):
        names.append("" if operand is None else f"x{index}")
        if isinstance(operand, Initializer):
            constants.append(numpy_helper.from_array(np.asarray(operand.array), names[-1]))
        elif operand is not None:
            array, axes = operand if isinstance(operand, DynamicInput) else (np.asarray(operand), "")
            shape = [
                n if axis == "." else axis for n, axis in zip(array.shape, axes.ljust(array.ndim, "."), strict=True)
            ]
            inputs.append(helper.make_tensor_value_info(names[-1], helper.np_dtype_to_tensor_dtype(array.dtype), shape))
            feeds[names[-1]] = array
    flags = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{index}" if is_present else "" for index, is_present in enumerate(flags)]
    node = helper.make_node(op_type, names, results, "subject", domain=domain, **attributes)
    output_infos = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "main", inputs, output_infos, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run_node(op_type, operands, **options):
    """Run one `op_type` node with `options` on `operands` in graphkiln, and return its outputs."""
    model, feeds = build_node_model(op_type, operands, **options)
    return list(graphkiln.load(model).run(feeds).values())


def run_onnx_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def check_node(op_type, operands, oracle=run_onnxruntime, tolerance=1e-4, **options):
    """Assert that one `op_type` node with `options` on `operands` matches `oracle` within `tolerance`.

    Outputs other than floats must match exactly.
    """
    model, feeds = build_node_model(op_type, operands, **options)
    for actual, expected in zip(graphkiln.load(model).run(feeds).values(), oracle(model, feeds), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
