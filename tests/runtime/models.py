"""Small ONNX models with NumPy reference implementations."""

import numpy as np
from onnx import numpy_helper
from onnx_frontend.text_models import generate_floats, parse_text_model


def create_mlp(width=64, factor=1.0):
    """Return a model of ``relu(x @ w) @ w`` and its NumPy reference. `w` is `width` square, scaled by `factor`."""
    weights = generate_floats(width, width) * np.float32(factor / width**0.5)
    proto = parse_text_model(
        f"(float[n,{width}] x) => (float[n,{width}] y) {{ h = MatMul(x, w) r = Relu(h) y = MatMul(r, w) }}"
    )
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return proto, lambda x: np.maximum(x @ weights, 0) @ weights


def assert_matches_reference(loaded, reference, row_count=5):
    x = generate_floats(row_count, loaded.inputs[0].shape[1])
    np.testing.assert_allclose(loaded.run({"x": x})["y"], reference(x), rtol=1e-4, atol=1e-4)


def create_counting_loop():
    return parse_text_model("""(int64 trip_count, float x) => (float y) {
        y = Loop(trip_count, , x) <body = body (int64 i, bool c, float a) => (bool d, float b) {
            d = Identity(c) b = Cos(a) }> }""")


def create_wide_mlp():
    """Return a model of ``relu(x @ a) @ b``, which needs 8 KiB of working memory per row, and its NumPy reference."""
    a, b = generate_floats(4, 2048), generate_floats(2048, 4) / 64
    proto = parse_text_model("(float[n,4] x) => (float[n,4] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }")
    proto.graph.initializer.extend([numpy_helper.from_array(a, "a"), numpy_helper.from_array(b, "b")])
    return proto, lambda x: np.maximum(x @ a, 0) @ b
