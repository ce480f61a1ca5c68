"""The vector math library against NumPy in float64."""

import math

import numpy as np
import pytest
from machine_code.native import CPUS, CompiledGraph

from graphkiln.ops.arithmetic import cast

#: Each function's float64 reference, and its maximum error in ULP.
ULP_BOUNDS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 6),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 6),
    "erf": (np.vectorize(math.erf), 7),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tan": (np.tan, 5),
    "atan": (np.arctan, 2.5),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "sinh": (np.sinh, 6),
    "cosh": (np.cosh, 3),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 4),
}


@pytest.mark.parametrize("cpu", CPUS)
def test_functions_meet_ulp_bounds(cpu):
    all_exponents = np.arange(0, 2**32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate([all_exponents, np.linspace(-12, 12, 200_001, dtype=np.float32)])
    results = CompiledGraph(lambda x: [x.apply(name) for name in ULP_BOUNDS], [("f4", x.shape)], cpu).run_model(x)
    for (name, (function, bound)), actual in zip(ULP_BOUNDS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.float64))
            rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite], err_msg=name)
        # Subnormal results, and the slightly larger results of subnormal arguments, may be flushed to 0.
        ulps = np.where(abs(exact) < 2.0**-125, 2.0**-126, np.spacing(abs(rounded)))[finite]
        assert (abs(actual[finite] - exact[finite]) / ulps).max() <= bound, name


@pytest.mark.parametrize("cpu", CPUS)
def test_erf_and_tanh_saturate_at_exactly_one(cpu):
    x = np.float32([-np.inf, -1e9, -11, 11, 1e9, np.inf])
    for actual in CompiledGraph(lambda x: [x.apply("erf"), x.apply("tanh")], [("f4", x.shape)], cpu).run_model(x):
        np.testing.assert_array_equal(actual, np.sign(x))


@pytest.mark.parametrize("cpu", CPUS)
def test_erf_tail_is_within_two_ulp_and_at_most_one(cpu):
    x = np.linspace(2, 4.1, 100_000, dtype=np.float32)
    (actual,) = CompiledGraph(lambda x: [x.apply("erf")], [("f4", x.shape)], cpu).run_model(x)
    np.testing.assert_allclose(actual, np.vectorize(math.erf)(x.astype(float)), rtol=0, atol=2 * 2.0**-24)
    assert actual.max() == 1


@pytest.mark.parametrize("cpu", CPUS)
def test_sin_and_cos_extrema_are_exactly_one(cpu):
    x = np.float32(np.arange(-4, 5) * np.pi / 2)
    sin, cos = CompiledGraph(lambda x: [x.apply("sin"), x.apply("cos")], [("f4", x.shape)], cpu).run_model(x)
    assert (sin[1::2].tolist(), cos[::2].tolist()) == ([1, -1, 1, -1], [1, -1, 1, -1, 1])


@pytest.mark.parametrize("cpu", CPUS)
def test_cast_converts_every_float16_to_and_from_float32(cpu):
    float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        midpoints = float16_values.astype(np.float32) * np.float32(1 + 2.0**-11)
    types = [("f2", float16_values.shape), ("f4", float16_values.shape)]
    upcast, downcast = CompiledGraph(lambda a, b: [cast(a, "f4"), cast(b, "f2")], types, cpu).run_model(
        float16_values, midpoints
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(upcast, float16_values.astype(np.float32))
        np.testing.assert_array_equal(downcast, midpoints.astype(np.float16))


@pytest.mark.parametrize("cpu", CPUS)
def test_pow_is_almost_correctly_rounded(cpu):
    random = np.random.default_rng(0)
    integer_pairs = [grid.ravel() for grid in np.meshgrid(np.arange(48), np.arange(1, 5))]
    x = np.concatenate([integer_pairs[0], np.exp(random.uniform(-80, 80, 50_000)), random.uniform(0.9, 1.1, 50_000)])
    y = np.concatenate([integer_pairs[1], random.uniform(-1, 1, 50_000), random.uniform(-700, 700, 50_000)])
    x, y = np.float32([x, y])
    (actual,) = CompiledGraph(lambda x, y: [x.apply("pow", y)], [("f4", x.shape)] * 2, cpu).run_model(x, y)
    exact = np.float64(x) ** np.float64(y)
    np.testing.assert_array_equal(actual[:192], exact[:192])
    assert (abs(actual - exact) / np.spacing(np.float32(exact))).max() < 0.51
