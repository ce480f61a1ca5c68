"""Helpers that build models from ONNX's text format and compare graphkiln's results with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime

import graphkiln


def parse_text_model(graph, opset=21, functions=""):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} main {graph} {functions}")


def generate_floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def make_int64_array(*values):
    return np.array(values, np.int64)


def run_graphkiln(proto, **feeds):
    return list(graphkiln.load(proto).run(feeds).values())


def create_onnxruntime_session(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def run_onnxruntime(proto, feeds):
    """Return ONNX Runtime's outputs for `proto` and `feeds`, ignoring the declared output types as graphkiln does."""
    untyped = onnx.ModelProto.FromString(proto.SerializeToString())
    for output in untyped.graph.output:
        output.ClearField("type")
    return create_onnxruntime_session(untyped).run(None, feeds)


def assert_matches_onnxruntime(proto, *runs):
    """Compile `proto` once, and compare it with ONNX Runtime on each of `runs`, a list of inputs in order."""
    compiled = graphkiln.load(proto)
    for arrays in runs:
        feeds = {x.name: np.asarray(array) for x, array in zip(proto.graph.input, arrays, strict=True)}
        for actual, expected in zip(compiled.run(feeds).values(), run_onnxruntime(proto, feeds), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
