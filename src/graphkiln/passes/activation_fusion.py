"""Activation fusion (recognize-activations): ``x * gate(x)`` among the factors of a product, in any order."""

import math
from collections.abc import Sequence

from graphkiln.ir import Composite, Value, dtypes
from graphkiln.ops.activations import RELU, Clamp, Gelu, HardSwish, Silu
from graphkiln.passes.expressions import flatten_product, is_close, match_affine_chain, match_polynomial
from graphkiln.passes.rounding_sensitivity import is_rounding_sensitive
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import get_kind

_GELU_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_TANH_COEFFICIENTS = (0, _GELU_TANH_SLOPE, 0, 0.044715 * _GELU_TANH_SLOPE)
#: Mish's gate rounds to 1 well below this input.
_MISH_SATURATION_INPUT = 20

#: Each row has a scalar function, whether the gate is 1 plus that function, the coefficients of its polynomial
#: argument, and the multiplier and activation for which ``x * gate == multiplier * activation(x)``.
_GATES: Sequence[tuple[str, bool, Sequence[float], float, Composite]] = (
    ("erf", True, (0, math.sqrt(0.5)), 2, Gelu()),
    ("tanh", True, _GELU_TANH_COEFFICIENTS, 2, Gelu(approximate=True)),
    ("sigmoid", False, [2 * c for c in _GELU_TANH_COEFFICIENTS], 1, Gelu(approximate=True)),
    ("sigmoid", False, (0, 1), 1, Silu()),
)


def _has_polynomial_operand(node: Value, x: Value, coefficients: Sequence[float]) -> bool:
    """Return whether the operand of `node` is the polynomial in `x` with `coefficients`."""
    actual = match_polynomial(node.inputs[0], x)
    if actual is None or len(actual) != len(coefficients):
        return False
    return all(is_close(a, b, x.dtype) for a, b in zip(actual, coefficients, strict=True))


def _match_gate(x: Value, gate: Value) -> tuple[float, Composite] | None:
    """Return the multiplier and the activation for which `x` * `gate` == multiplier * activation(x), or None."""
    slope, function, intercept = match_affine_chain(gate)
    if isinstance(function.op, Clamp):
        low, high = function.op.low, function.op.high
        if low == 0 == intercept and high is not None and 0 < high < math.inf:
            return (slope * high, HardSwish()) if _has_polynomial_operand(function, x, (high / 2, high / 6)) else None
    for kind, adds_one, coefficients, multiplier, activation in _GATES:
        # Erf and tanh are odd, and TensorFlow exports erfc as 1 - erf(-z).
        sign = -1 if adds_one and slope * intercept < 0 else 1
        is_candidate = get_kind(function) == kind and is_close(intercept, sign * slope * adds_one, x.dtype)
        if is_candidate and _has_polynomial_operand(function, x, [sign * c for c in coefficients]):
            return sign * slope * multiplier, activation
    return None


def _match_reciprocal_gate(x: Value, divisor: Value) -> tuple[float, Composite] | None:
    """Return the multiplier and SiLU if `divisor` is a multiple of ``1 + exp(-x)``; otherwise None."""
    slope, function, intercept = match_affine_chain(divisor)
    is_candidate = get_kind(function) == "exp" and slope == intercept != 0
    return (1 / slope, Silu()) if is_candidate and _has_polynomial_operand(function, x, (0, -1)) else None


@rule(match(["mul", "div"]), "recognize-gate")
def fuse_gated_activation(root: Value, context: Context) -> Value | None:
    """Replace a tensor and its gate among the factors of `root` in `context` with GELU, SiLU or hard-swish."""
    product = flatten_product(root, context)
    for gates, match_gate in ((product.numerators, _match_gate), (product.denominators, _match_reciprocal_gate)):
        for gate in gates:
            for x in product.numerators:
                # A gate with another user would be computed twice.
                if x.serial < gate.serial and context.has_one_use(gate) and (matched := match_gate(x, gate)):
                    multiplier, activation = matched
                    # Hard-swish has exact results, such as 1.125 at 1.5, which the composite's reciprocal would miss.
                    if isinstance(activation, HardSwish) and is_rounding_sensitive(context):
                        return None
                    return product.replace_factors([x, gate], activation(x), multiplier)
    return None


x = capture("x")
_SOFTPLUS = capture("relu", match(Clamp, x)) + match("log1p", match("exp", -match("abs", x)))


@rule(match("tanh", single_use(_SOFTPLUS)), "close-mish-gate")
def simplify_mish_gate(root: Value, x: Value, relu: Value) -> Value | None:
    """Compute `root`, the tanh of the softplus of `x` whose clamp is `relu`, with one transcendental function.

    The original form has three. With ``e = exp(x)`` and ``n = e * (e + 2)``, ``tanh(log(1 + e))`` equals ``n / (n +
    2)``.
    """
    if relu.op != RELU or root.dtype != dtypes.FLOAT32:
        return None
    exponential = Clamp(high=_MISH_SATURATION_INPUT)(x).apply("exp")
    numerator = exponential * (exponential + 2)
    return numerator / (numerator + 2)


RULES = (fuse_gated_activation, simplify_mish_gate)
