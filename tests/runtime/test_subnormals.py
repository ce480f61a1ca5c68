"""Kernels flush subnormal numbers to zero, except where a result depends on them."""

import ctypes
import platform

import ml_dtypes
import numpy as np
import pytest
from machine_code.native import CPUS
from onnx import numpy_helper
from onnx_frontend.text_models import generate_floats, parse_text_model
from runtime.models import create_mlp

import graphkiln

SUBNORMALS = np.array([1e-45, 3e-42, 1e-39, 1.1e-38] * 5, np.float32)


def run_text_model(text, x, **options):
    return graphkiln.load(parse_text_model(text), **options).run({"x": x})["y"]


def test_workers_flush_subnormals_and_caller_does_not():
    loaded = graphkiln.load(create_mlp(256)[0], threads=4)
    x = generate_floats(512, 256) * np.float32(1e-39)
    for _ in range(20):
        assert not loaded.run({"x": x})["y"].any()
    assert (x * 2).any()


def test_softmax_and_layer_norm_flush_subnormals():
    for size in ("2", "n"):
        assert run_text_model(f"(float[{size}] x) => (y) {{ y = Softmax(x) }}", np.float32([0, -95])).tolist() == [1, 0]
    text = "(float[20] x) => (float[20] y) <float[1] s = {1}> { y = LayerNormalization(x, s) }"
    assert not run_text_model(text, SUBNORMALS).any()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Log(x)", np.log),
        ("y = Sqrt(x)", np.sqrt),
        ("y = Sign(x)", np.sign),
        ("y = Ceil(x)", np.ceil),
        ("m = ReduceMax(x) y = Div(x, m)", lambda x: x / x.max()),
        ("y = Cast<to=9>(x)", lambda x: x != 0),
        ("y = Cast<to=11>(x)", np.float64),
        ("y = Cast<to=16>(x)", lambda x: x.astype(ml_dtypes.bfloat16)),
        ("y = ArgMax(x)", lambda x: [x.argmax()]),
        ("y = Concat<axis=0>(x, x)", lambda x: np.tile(x, 2)),
    ],
)
def test_sensitive_operations_preserve_subnormals(nodes, expected):
    y = run_text_model(f"(float[20] x) => (y) {{ {nodes} }}", SUBNORMALS)
    np.testing.assert_allclose(y.astype(np.float64), np.asarray(expected(SUBNORMALS), np.float64), rtol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "half"])
@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMul(p, w) y = Log(m)",
        "m = MatMul(p, w) t = Transpose(m) u = MatMul(w, t) c = Transpose(u) y = Log(c)",
        "m = Loop(count, , p) <body = b (i, c, a) => (c, d) { d = MatMul(a, w) }> y = Log(m)",
    ],
    ids=["epilogue", "chain", "loop"],
)
def test_subnormals_reach_log_through_other_kernels(nodes, precision):
    proto = parse_text_model(f"(float[n,64] x, int64 count) => (y) {{ p = Exp(x) {nodes} }}")
    proto.graph.initializer.append(numpy_helper.from_array(np.eye(64, dtype=np.float32), "w"))
    x = generate_floats(20, 64) / 4 - 92
    y = graphkiln.load(proto, precision).run({"x": x, "count": np.array(2)})["y"]
    np.testing.assert_allclose(y, x, atol=1e-2)


@pytest.mark.parametrize("cpu", CPUS)
def test_add_is_exact_for_every_float16(cpu):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run_text_model("(float16[n] x) => (y) { y = Add(x, x) }", x, cpu=cpu), x + x)


def test_caller_rounding_mode_is_ignored_and_restored():
    loaded, x = graphkiln.load(create_mlp(256)[0], threads=3), generate_floats(200, 256)
    expected, libc = loaded.run({"x": x})["y"], ctypes.CDLL(None)
    toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    libc.fesetround(toward_zero)
    try:
        y = loaded.run({"x": x})["y"]
        third = np.float32(1) / np.float32(3)
    finally:
        libc.fesetround(0)
    assert third < np.float32(1) / np.float32(3)
    np.testing.assert_array_equal(y, expected)
