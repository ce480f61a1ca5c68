"""The vector math library: float32 transcendental functions as vector code, with ULP bounds that the tests enforce.

Polynomial coefficients are in ascending order. Unless noted, they are minimax fits of the relative error.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from graphkiln.llvm_ir.builder import Val
from graphkiln.target.target import get_target

_LN2_HIGH = 0.693359375  # has so few significant bits that its integer multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
#: (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP_COEFFS = (0.499999935, 0.166665207, 0.0416683874, 0.00836871013, 0.00138146121)
#: (log(1 + r) - r) / r^2 for 1 + r between sqrt(1/2) and sqrt(2).
_LOG_COEFFS = (-0.499999883, 0.333333255, -0.250015845, 0.200019834, -0.166090608, 0.141816562, -0.132429734,
               0.129053835, -0.0762293673)  # fmt: skip
#: (sin(r) / r - 1) / r^2 as a polynomial in r^2, for |r| <= pi / 2.
_SIN_COEFFS = (-0.166666666, 0.00833333111, -0.000198408682, 2.75253842e-06, -2.38889056e-08)
#: (atan(r) / r - 1) / r^2 as a polynomial in r^2, for |r| <= 1. The fit minimizes the relative error of atan.
_ATAN_COEFFS = (-0.333331527, 0.199937728, -0.142110549, 0.10666003, -0.0755221056, 0.0432118148, -0.0163678985,
                0.00292068454)  # fmt: skip
#: erf(x) / erfc(x) = x P(x) / (t Q(t)), where t = 4 - x.
_ERF_P_COEFFS = (1.0, -0.474853963, 0.209945232, 0.00500427326, 0.00451836921, 0.000249029807, 0.00170887692)
_ERF_Q_COEFFS = (-1.05436538e-05, 0.000200539711, -0.000615941477, 0.00108120381, -0.000794798892, 0.0003563395)
#: tanh(x) / x = P(x^2) / Q(x^2), up to the argument at which tanh rounds to 1.
_TANH_P_COEFFS = (1.0, 0.133797393, 0.00349405896, 2.05838465e-05, 1.33195047e-08)
_TANH_Q_COEFFS = (1.0, 0.467130546, 0.0258711684, 0.00032831312, 7.76221245e-07)
#: Taylor series, accurate to 1e-12: log2((1 + s) / (1 - s)) / s in s^2 for |s| <= 0.172, and 2^r for |r| <= 0.5.
_LOG2_COEFFS = tuple(2 / math.log(2) / (2 * n + 1) for n in range(7))
_EXP2_COEFFS = tuple(math.log(2) ** n / math.factorial(n) for n in range(11))
#: The largest angle for which range reduction by one float64 FMA is accurate enough.
_MAX_REDUCIBLE_RADIANS = 1e5
#: Above this angle the sine rounds to 1, which the polynomial may not return exactly.
_SIN_SATURATION_RADIANS = math.pi / 2 - 2.0**-12
#: Above this argument, x^2 + 1 and x^2 - 1 round to x^2.
_MIN_ASYMPTOTIC_ARGUMENT = 1e9


def evaluate_polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Evaluate the polynomial with ascending `coefficients` at `x` by Horner's method."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total.fma(x, c), reversed(lower), x.code.constant(highest, x.dtype))


def call_libm(name: str, *operands: Val) -> Val:
    """Call the scalar libm function `name` on each lane of `operands`."""
    operands = tuple(operands[0].broadcast_operands(*operands[1:]))
    code, dtype, lanes = operands[0].code, operands[0].dtype, operands[0].lanes
    arrays = [code.alloca(dtype, count=lanes) for _ in operands]
    for array, operand in zip(arrays, operands, strict=True):
        array.store(operand)
    with code.for_range(0, lanes) as lane:
        arrays[0][lane] = code.call(name + "f" * (dtype == FLOAT32), [array[lane] for array in arrays], dtype)
    return arrays[0].load(lanes)


def _emit_ldexp(x: Val, exponent: Val) -> Val:
    """Return `x` times 2 to the power `exponent`, which is an integer in float32."""
    if (result := get_target(x.code).try_emit_ldexp(x, exponent)) is not None:
        return result
    n = exponent.equals(exponent).select(exponent, 0).to(INT32)
    for part in (n >> 1, n - (n >> 1)):  # two factors, so that the result can be subnormal or infinite
        x *= (part + 127 << 23).bitcast(FLOAT32)
    return x


def _reduce_exp_argument(x: Val) -> tuple[Val, Val]:
    """Return the integer ``n`` and the remainder ``r`` such that `x` equals ``n * ln(2) + r``."""
    x = x.max(-104).min(89)
    n = (x * math.log2(math.e)).call_intrinsic("rint")
    return n, n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def _reduce_log_argument(x: Val) -> tuple[Val, Val]:
    """Split the positive normal `x` into an int32 exponent and a mantissa between sqrt(1/2) and sqrt(2)."""
    bits = x.bitcast(INT32)
    exponent = bits - _SQRT_HALF_BITS >> 23
    return exponent, (bits - (exponent << 23)).bitcast(FLOAT32)


def exp(x: Val) -> Val:
    n, r = _reduce_exp_argument(x)
    return _emit_ldexp(evaluate_polynomial(r, (1, 1, *_EXP_COEFFS)), n)


def approximate_exp2(x: Val, degree: int) -> Val:
    """Return ``2**x`` for `x` <= 0 by a polynomial of `degree`, with subnormal results flushed to zero.

    The relative error is 2e-7 for degree 5, and 1e-4 for degree 3.
    """
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial)
    x, magic_bias = x.max(-127), 1.5 * 2**23 + 127  # adding it rounds, and puts the biased exponent in the low bits
    biased = x + magic_bias
    mantissa = evaluate_polynomial(x - (biased - magic_bias), fit.coef.astype(float).tolist())
    return mantissa * (biased.bitcast(INT32) << 23).bitcast(FLOAT32)


def expm1(x: Val) -> Val:
    n, r = _reduce_exp_argument(x)
    expm1_r = (r * r).fma(evaluate_polynomial(r, _EXP_COEFFS), r)
    return n.equals(0).select(expm1_r, _emit_ldexp(expm1_r + 1, n) - 1)


def log(x: Val) -> Val:
    is_subnormal = x < 2.0**-126
    exponent, mantissa = _reduce_log_argument(is_subnormal.select(x * 2.0**23, x))
    r, n = mantissa - 1, is_subnormal.select(exponent - 23, exponent).to(FLOAT32)
    result = n.fma(_LN2_HIGH, (r * r).fma(evaluate_polynomial(r, _LOG_COEFFS), n * _LN2_LOW) + r)
    special_result = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special_result)


def log1p(x: Val) -> Val:
    rounded_sum = x + 1
    correction = (x - (rounded_sum - 1)) / rounded_sum
    return log(rounded_sum) + correction.equals(correction).select(correction, 0)


def erf(x: Val) -> Val:
    """Return the error function of `x` as ``p / (p + q)``.

    The rounding error of p cancels as q approaches 0. The tail of GELU depends on the last bits of the result.
    """
    magnitude = abs(x).min(4)
    t = 4 - magnitude
    p = magnitude * evaluate_polynomial(magnitude, _ERF_P_COEFFS)
    return (p / t.fma(evaluate_polynomial(t, _ERF_Q_COEFFS), p)).call_intrinsic("copysign", x)


def tanh(x: Val) -> Val:
    x = x.max(-10.5).min(10.5)  # slightly beyond the fitted interval, where the magnitude of the ratio exceeds 1
    x2 = x * x
    return (x * evaluate_polynomial(x2, _TANH_P_COEFFS) / evaluate_polynomial(x2, _TANH_Q_COEFFS)).max(-1).min(1)


def _emit_sinusoid(x: Val, libm_name: str, phase: float) -> Val:
    """Return the sine of `x` plus `phase` times pi, calling `libm_name` if a lane of `x` is large or NaN."""
    result = x.code.add_variable(x)
    for needs_libm in x.code.if_else((abs(x) > _MAX_REDUCIBLE_RADIANS).any() | x.not_equals(x).any()):
        if needs_libm:
            result.value = call_libm(libm_name, x)
        else:
            x64 = x.to(FLOAT64)
            n = x64.fma(1 / math.pi, phase).call_intrinsic("rint")
            r = (n - phase).fma(-math.pi, x64).to(FLOAT32)
            y = (r * r * r).fma(evaluate_polynomial(r * r, _SIN_COEFFS), r)
            y = (abs(r) > _SIN_SATURATION_RADIANS).select(x.code.constant(1, FLOAT32).call_intrinsic("copysign", r), y)
            result.value = (y.bitcast(INT32) ^ n.to(INT32) << 31).bitcast(FLOAT32)
    return result.value


sin = functools.partial(_emit_sinusoid, libm_name="sin", phase=0)
cos = functools.partial(_emit_sinusoid, libm_name="cos", phase=0.5)


def _emit_atan2(y: Val, x: Val) -> Val:
    """Return ``atan2(y, x)`` for non-negative `y` and `x`."""
    is_swapped = y > x
    r = is_swapped.select(x, y) / is_swapped.select(y, x)
    angle = (r * r * r).fma(evaluate_polynomial(r * r, _ATAN_COEFFS), r)
    return is_swapped.select(math.pi / 2 - angle, angle)


def atan(x: Val) -> Val:
    return _emit_atan2(abs(x), x.code.constant(1, FLOAT32)).call_intrinsic("copysign", x)


def asin(x: Val) -> Val:
    return _emit_atan2(abs(x), ((1 - x) * (1 + x)).call_intrinsic("sqrt")).call_intrinsic("copysign", x)


def acos(x: Val) -> Val:
    angle = _emit_atan2(((1 - x) * (1 + x)).call_intrinsic("sqrt"), abs(x))
    return (x < 0).select(math.pi - angle, angle)


def _emit_half_exp(x: Val) -> Val:
    """Return ``exp(x) / 2``, also for `x` where that is finite but ``exp(x)`` overflows."""
    is_large = x > 64
    return exp(is_large.select(x - 32, x)) * is_large.select(math.exp(32) / 2, x.code.constant(0.5, FLOAT32))


def sinh(x: Val) -> Val:
    t = expm1(abs(x))
    return (abs(x) > 20).select(_emit_half_exp(abs(x)), (t + t / (t + 1)) * 0.5).call_intrinsic("copysign", x)


def cosh(x: Val) -> Val:
    half_exp = _emit_half_exp(abs(x))
    return half_exp + 0.25 / half_exp


def _emit_asymptotic_log1p(x: Val, t: Val) -> Val:
    """Return ``log(1 + t)``. For large `x`, `t` approaches ``2 * x`` and may overflow, so return ``log(2 * x)``."""
    is_large = x > _MIN_ASYMPTOTIC_ARGUMENT
    return log1p(is_large.select(x, t)) + is_large.select(math.log(2), x.code.constant(0, FLOAT32))


def asinh(x: Val) -> Val:
    magnitude, square = abs(x), x * x
    t = magnitude + square / (1 + (square + 1).call_intrinsic("sqrt"))
    return _emit_asymptotic_log1p(magnitude, t).call_intrinsic("copysign", x)


def acosh(x: Val) -> Val:
    return (x < 1).select(math.nan, _emit_asymptotic_log1p(x, x - 1 + ((x - 1) * (x + 1)).call_intrinsic("sqrt")))


def atanh(x: Val) -> Val:
    return (log1p(2 * abs(x) / (1 - abs(x))) * 0.5).call_intrinsic("copysign", x)


def _emit_positive_power(x: Val, y: Val) -> Val:
    """Return the positive normal `x` to the power `y`, computed in float64 so that a representable result is exact."""
    exponent, mantissa = _reduce_log_argument(x)
    mantissa = mantissa.to(FLOAT64)
    s = (mantissa - 1) / (mantissa + 1)
    log2_x = s.fma(evaluate_polynomial(s * s, _LOG2_COEFFS), exponent.to(FLOAT64))
    log2_result = (log2_x * y.to(FLOAT64)).max(-200).min(200)
    n = log2_result.call_intrinsic("rint")
    result_mantissa = evaluate_polynomial(log2_result - n, _EXP2_COEFFS)
    return (result_mantissa * (n.to(INT32).to(INT64) + 1023 << 52).bitcast(FLOAT64)).to(FLOAT32)


def power(x: Val, y: Val) -> Val:
    x, y = x.broadcast_operands(y)
    is_zero = x.bitcast(INT32).equals(0) & (y > 0)
    is_fast_path = (is_zero | (x >= 2.0**-126) & (x < math.inf)) & (abs(y) < math.inf)
    result = x.code.add_variable(x)
    for needs_libm in x.code.if_else((~is_fast_path).any()):
        result.value = call_libm("pow", x, y) if needs_libm else is_zero.select(0, _emit_positive_power(x, y))
    return result.value


#: The vector implementations by the IR's elementwise function name. Other names fall back to scalar libm calls.
FUNCTIONS: dict[str, Callable[..., Val]] = {
    "exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "pow": power, "erf": erf,
    "sin": sin, "cos": cos, "tan": lambda x: sin(x) / cos(x), "asin": asin, "acos": acos, "atan": atan,
    "sinh": sinh, "cosh": cosh, "tanh": tanh, "asinh": asinh, "acosh": acosh, "atanh": atanh,
}  # fmt: skip
