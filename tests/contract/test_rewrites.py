"""The numerical contract for graph rewrites, fused multiply-adds and 16-bit models."""

import ml_dtypes
import numpy as np
import pytest
from contract.onnx_cases import PRECISIONS, UNIT_ROUNDOFF, OnnxCase, assert_within_bound

CHANNEL_COUNT = 64
SPECIAL_VALUES = (0, -0.0, 1e30, -1e30, np.nan, np.inf, -np.inf)

#: Each computes `t`, which an unfused float32 evaluation makes exactly 0 where x is `limit`.
BOUNDARY_EXPRESSIONS = {
    "division": "q = Div(x, limit)  t = Sub(one, q)",
    "distributed factor": "s = Sub(x, limit)  t = Mul(s, factor)",
    "multiply-add": "p = Mul(x, factor)  t = Add(p, negated_product)",
    "two scales": "p = Mul(x, factor)  s = Sub(p, product)  t = Mul(s, limit)",
    "sum": "q = Div(x, limit)  s = Sum(q, q)  t = Sub(two, s)",
    "sunk view": "v = Transpose(x)  q = Div(v, column_limit)  s = Sub(one, q)  t = Transpose(s)",
    "bias of a matmul": "p = MatMul(x, identity)  s = Sub(p, limit)  t = Mul(s, factor)",
    "branch": """t = If(flag) <then_branch = yes () => (a) { q = Div(x, limit)  a = Sub(one, q) },
        else_branch = no () => (b) { b = Neg(x) }>  """,
    "loop": """t = Loop(count, true, x) <body = step (int64 i, bool go, state) => (bool again, next)
        { again = Identity(go)  q = Div(state, limit)  next = Sub(one, q) }>""",
}
SENSITIVE_FUNCTIONS = {
    "root": "y = Sqrt(t)",
    "logarithm": "y = Log(t)",
    "power": "y = Pow(t, exponent)",
    "divisor": "y = Div(two, t)",
    "comparison": "y = Equal(t, zero)",
    "floor": "y = Floor(t)",
    "arc cosine": "u = Sub(one, t)  y = Acos(u)",
}


def create_boundary_case(body, seed):
    """Return a case for `body` and an input, both generated from `seed`.

    The first row of the input is at the boundary, and other rows hold zeros, outliers and NaN.
    """
    generator = np.random.default_rng(seed)
    limit = generator.integers(3, 256, CHANNEL_COUNT).astype(np.float32)
    factor = generator.uniform(0.01, 0.06, CHANNEL_COUNT).astype(np.float32)
    special_rows = np.repeat(np.float32(SPECIAL_VALUES)[:, None], CHANNEL_COUNT, 1)
    x = np.vstack([limit, limit - 1, limit + 1, special_rows])
    constants = {"zero": 0.0, "one": 1.0, "two": 2.0, "exponent": 0.3, "count": 1, "true": True, "limit": limit}
    constants |= {"factor": factor, "product": limit * factor, "negated_product": -limit * factor}
    constants |= {"column_limit": limit[:, None], "identity": np.eye(CHANNEL_COUNT)}
    flag = "first = ReduceMax<keepdims=0>(x)  finite = Less(first, zero)  flag = Not(finite)  "
    return OnnxCase(flag * ("If" in body) + body, constants), x


def assert_matches_unfused_evaluation(case, x, precision):
    actual, expected = case.run_model(x, precision=precision), case.evaluate_reference(x, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=16 * UNIT_ROUNDOFF, atol=0, strict=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("seed", "name"), list(enumerate(BOUNDARY_EXPRESSIONS)))
def test_rewrite_preserves_exact_zero(seed, name, precision):
    case, x = create_boundary_case(f"{BOUNDARY_EXPRESSIONS[name]}  y = Sqrt(t)", seed)
    assert not case.evaluate_reference(x, np.float32)[0].any()
    assert_matches_unfused_evaluation(case, x, precision)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(SENSITIVE_FUNCTIONS)))
def test_exact_zero_reaches_sensitive_function(seed, name):
    case, x = create_boundary_case(f"{BOUNDARY_EXPRESSIONS['division']}  {SENSITIVE_FUNCTIONS[name]}", seed)
    assert_matches_unfused_evaluation(case, x, PRECISIONS[seed % 2])


def test_transpose_cancellation_preserves_exact_zero():
    body = "v = Transpose(x)  q = Div(v, column_limit)  s = Sub(one, q)  r = Sqrt(s)  y = Transpose(r)"
    assert_matches_unfused_evaluation(*create_boundary_case(body, 0), "fp32")


def test_decomposed_hard_swish_keeps_exact_results():
    body = "s = Add(x, three)  c = Clip(s, zero, six)  p = Mul(x, c)  q = Div(p, six)  f = Mul(q, steps)  y = Ceil(f)"
    x = np.arange(-4, 4, 3 / 64, np.float32) + np.float32(1 / 64)
    assert_matches_unfused_evaluation(
        OnnxCase(body, {"zero": 0.0, "three": 3.0, "six": 6.0, "steps": 8192.0}), x, "fp32"
    )


STANDARDIZATIONS = {
    "multiplication": "s = Sub(x, mean)  y = Mul(s, inverse)",
    "division": "s = Sub(x, mean)  y = Div(s, deviation)",
    "batch norm": "y = BatchNormalization(x, ones, zeros, mean, variance)",
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", STANDARDIZATIONS)
@pytest.mark.parametrize(("mean", "deviation"), [(200, 0.01), (101325, 20000)])
def test_large_mean_does_not_cancel(mean, deviation, name, precision):
    generator = np.random.default_rng(mean)
    means, deviations = generator.uniform(0.9, 1.1, (2, CHANNEL_COUNT)) * [[mean], [deviation]]
    x = (means + generator.normal(0, deviation / 100, (16, CHANNEL_COUNT))).astype(np.float32)
    x[1, : len(SPECIAL_VALUES)] = SPECIAL_VALUES
    constants = {"mean": means, "deviation": deviations, "inverse": 1 / deviations, "variance": deviations**2}
    case = OnnxCase(STANDARDIZATIONS[name], constants | {"ones": np.ones_like(means), "zeros": np.zeros_like(means)})
    expected = case.evaluate_reference(x)
    assert_within_bound(case.run_model(x, precision=precision), expected, 8 * UNIT_ROUNDOFF * abs(expected))


@pytest.mark.parametrize(
    ("body", "constant", "magnitude"),
    [
        ("p = Mul(x, c)  y = Mul(p, c)", 3e25, 1e-30),
        ("p = Mul(x, c)  y = Mul(p, c)", 3e-25, 1e30),
        ("y = Div(x, c)", 1.5e38, 1e30),
        ("p = MatMul(x, w)  y = Mul(p, c)", 3e25, 1e-30),
        ("p = MatMul(x, w)  y = Mul(p, c)", 3e-25, 1e30),
        ("p = Add(x, x)  y = Mul(p, c)", 0, 1),
        ("p = MatMul(x, w)  y = Mul(p, c)", 0, 1),
    ],
)
def test_merged_constant_stays_in_range(body, constant, magnitude):
    generator = np.random.default_rng(0)
    x = (generator.uniform(1, 2, (4, 8)) * magnitude).astype(np.float32)
    x[:3, 0] = np.nan, np.inf, 0
    constants = {"c": np.full(8, constant, float), "w": generator.uniform(1, 2, (8, 8)) * (constant or 1)}
    case = OnnxCase(body, constants)
    expected = case.evaluate_reference(x)
    assert_within_bound(case.run_model(x), expected, 16 * UNIT_ROUNDOFF * abs(expected))


ROOT_MEAN = "m = ReduceMean<axes=[1]>(s)  e = Add(m, epsilon)  r = Sqrt(e)"
#: Each has an intermediate above 65504. Those that another kernel reads are stored.
OVERFLOWING_BODIES = {
    "power": f"s = Pow(x, two)  {ROOT_MEAN}  y = Div(x, r)",
    "layer norm": f"a = ReduceMean<axes=[1]>(x)  c = Sub(x, a)  s = Mul(c, c)  {ROOT_MEAN}  y = Div(c, r)",
    "global norm": "s = Mul(x, x)  t = ReduceSum(s)  r = Sqrt(t)  y = Div(x, r)",
    "exponential": "q = Div(x, hundred)  p = Mul(q, two)  e = Exp(p)  t = ReduceSum(e, axis)  y = Div(e, t)",
    "running sum": "s = Mul(x, x)  t = CumSum(s, last)  y = Sqrt(t)",
    "concatenation": "s = Mul(x, x)  t = Add(s, s)  c = Concat<axis=0>(s, t)  y = Sqrt(c)",
    "gather": "s = Mul(x, x)  g = Gather<axis=1>(s, indices)  y = Sqrt(g)",
    "operand of a matmul": "s = Mul(x, x)  t = Transpose(s)  p = MatMul(s, t)  r = Sqrt(p)  y = Sqrt(r)",
    "comparison": "s = Pow(x, two)  t = Add(s, s)  c = Less(s, t)  y = Where(c, x, two)",
}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", OVERFLOWING_BODIES)
def test_16_bit_model_rounds_only_its_output(name, dtype):
    x = np.random.default_rng(0).normal(0, 4, (4, 300))
    x[:, 5], x[3, 100:] = 900, 0
    constants = {"two": 2.0, "hundred": 100.0, "epsilon": 1e-3, "axis": [1], "last": 1, "indices": [5, 0, 7]}
    case, x = OnnxCase(OVERFLOWING_BODIES[name], constants), x.astype(dtype)
    expected, limits = case.evaluate_reference(x), ml_dtypes.finfo(dtype)
    bound = 0.51 * float(limits.eps) * np.maximum(abs(expected), float(limits.tiny))
    assert_within_bound(case.run_model(x), expected, bound)


def test_float16_arithmetic_on_constants_does_not_overflow():
    case = OnnxCase("s = Mul(w, w)  t = ReduceSum(s)  norm = Sqrt(t)  y = Div(x, norm)", {"w": [300.0, 400.0]})
    np.testing.assert_array_equal(case.run_model(np.float16([500, -1000])), [1, -2])


def test_explicit_cast_to_float16_rounds():
    x = np.float32([1 + 2**-12, 300, 0.1])
    case = OnnxCase("s = Mul(x, x)  h = Cast<to=10>(s)  n = Neg(h)  y = Cast<to=1>(n)")
    np.testing.assert_array_equal(case.run_model(x), case.evaluate_reference(x, np.float32))
