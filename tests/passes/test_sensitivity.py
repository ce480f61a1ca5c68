"""The values that the static analysis reports as rounding-sensitive."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_frontend.text_models import generate_floats, parse_text_model

from graphkiln import frontends
from graphkiln.ir import MatMul
from graphkiln.ops.sensitivity import find_sensitive_values
from graphkiln.passes import optimize

CONSTANTS = "float zero={0}, float one={1}, float two={2}, float epsilon={1e-6}, float half={0.5}, int64 count={3}"
LOOP = """last_a, last_b = Loop(count, "", {initial}) <body = body (int64 i, bool go, float[4,8] a, float[4,8] b)
    => (bool again, float[4,8] next_a, float[4,8] next_b) {{ again = Identity(go)  {body} }}>"""
BRANCH = """chosen = If(flag) <then_branch = yes () => (float[4,8] a) { a = Neg(p) },
    else_branch = no () => (float[4,8] b) { b = Abs(x) }>"""
VARIANCE = "m = ReduceMean<axes=[1]>(p)  c = Sub(p, m)  s = Pow(c, two)  v = ReduceMean<axes=[1]>(s)"

SENSITIVE_BODIES = {
    **{name: f"y = {name}(p)" for name in ("Sqrt", "Log", "Reciprocal", "Acos", "Atanh", "Floor", "Round", "Sign")},
    "divisor": "y = Div(x, p)",
    "fractional power": "y = Pow(p, half)",
    "root with epsilon": "a = Add(p, epsilon)  y = Sqrt(a)",
    "clamped logarithm": "a = Max(p, epsilon)  y = Log(a)",
    "equality": "a = Equal(p, zero)  y = Cast<to=1>(a)",
    "step": "a = Greater(p, zero)  y = Where(a, one, zero)",
    "thresholded relu": "y = ThresholdedRelu(p)",
    "integer cast": "a = Cast<to=6>(p)  y = Cast<to=1>(a)",
    "views and sums": "a = Transpose(p)  b = Relu(a)  c = ReduceMean<axes=[0]>(b)  y = Sqrt(c)",
    "box filter": "a = MatMul(p, ones)  y = Floor(a)",
    "norm without epsilon": VARIANCE + " d = Sqrt(v)  y = Div(c, d)",
    "rounded norm": "s = Mul(p, p)  m = ReduceMean(s)  e = Add(m, one)  r = Sqrt(e)  y = Floor(r)",
    "branch result": BRANCH + " y = Sqrt(chosen)",
    "loop state": LOOP.format(initial="x, p", body="next_a = Neg(b)  next_b = Neg(b)") + " y = Sqrt(last_a)",
    "loop feedback": LOOP.format(initial="x, x", body="next_a = Sqrt(b)  next_b = Add(a, p)") + " y = Neg(last_a)",
}
INSENSITIVE_BODIES = {
    **{
        name: f"y = {name}(p)"
        for name in ("LeakyRelu", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Softmax", "LogSoftmax", "HardSwish")
    },
    "dividend": "y = Div(p, x)",
    "integer power": "y = Pow(p, two)",
    "NaN test": "a = IsNaN(p)  y = Where(a, zero, p)",
    "parametric relu": "y = PRelu(p, x)",
    "masked relu": "a = Greater(p, zero)  b = Cast<to=1>(a)  y = Mul(p, b)",
    "selected maximum": "a = Greater(p, x)  y = Where(a, p, x)",
    "decomposed sigmoid": "a = Neg(p)  b = Exp(a)  c = Add(b, one)  y = Div(one, c)",
    "thresholded sigmoid": "a = Sigmoid(p)  y = Round(a)",
    "trained layer": "a = MatMul(p, w)  y = Sqrt(a)",
    "decomposed norm": VARIANCE + " e = Add(v, epsilon)  d = Sqrt(e)  y = Div(c, d)",
    "variance from moments": """m = ReduceMean<axes=[1]>(p)  s = Mul(p, p)  t = ReduceMean<axes=[1]>(s)  u = Mul(m, m)
        v = Sub(t, u)  r = Relu(v)  e = Add(r, epsilon)  d = Sqrt(e)  c = Sub(p, m)  y = Div(c, d)""",
    "clamped L2 norm": "n = ReduceL2<axes=[1]>(p)  d = Max(n, epsilon)  y = Div(p, d)",
    "unrelated branch": BRANCH + " a = Sqrt(x)  y = Add(a, chosen)",
    "unrelated loop state": LOOP.format(initial="x, p", body="next_a = Sqrt(a)  next_b = Add(a, b)")
    + " y = Add(last_a, last_b)",
}


def is_matmul_sensitive(body, is_optimized):
    """Return whether the analysis marks `p`, the matmul result that `body` reads, optimized if `is_optimized`."""
    proto = parse_text_model(
        f"(float[4,8] x, bool flag) => (float[] y) <{CONSTANTS}> {{ p = MatMul(x, w)  {body} }}", opset=17
    )
    for name, array in {"w": generate_floats(8, 8), "ones": np.ones((8, 8), np.float32)}.items():
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    graph = frontends.import_model(proto).graph
    graph = optimize(graph)[0] if is_optimized else graph
    return next(node for node in graph.nodes if isinstance(node.op, MatMul)) in find_sensitive_values(graph)


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize("name", SENSITIVE_BODIES)
def test_analysis_marks_ill_conditioned_operand(name, is_optimized):
    assert is_matmul_sensitive(SENSITIVE_BODIES[name], is_optimized)


@pytest.mark.parametrize("is_optimized", [False, True])
@pytest.mark.parametrize("name", INSENSITIVE_BODIES)
def test_analysis_ignores_well_conditioned_operand(name, is_optimized):
    assert not is_matmul_sensitive(INSENSITIVE_BODIES[name], is_optimized)
