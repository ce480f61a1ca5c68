"""Activation functions. Those that rewrites and kernels recognize are composites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import Composite, Operand, Value
from graphkiln.ops.arithmetic import cast, maximum, minimum, upcast, where


@dataclass(frozen=True)
class Clamp(Composite, kind="clamp"):
    """The function ``min(max(x, low), high)``, where None is no bound. It propagates NaN."""

    low: float | None = None
    high: float | None = None

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x = inputs[0] if self.low is None else maximum(inputs[0], self.low)
        return x if self.high is None else minimum(x, self.high)

    def compose_clamp(self, outer: "Clamp") -> "Clamp":
        """Return the clamp that equals this one followed by `outer`. Its bounds are the images of the infinities."""
        low, high = (outer.clamp_scalar(self.clamp_scalar(bound)) for bound in (-math.inf, math.inf))
        return Clamp(None if low == -math.inf else low, None if high == math.inf else high)

    def clamp_scalar(self, number: float) -> float:
        number = number if self.low is None else max(number, self.low)
        return number if self.high is None else min(number, self.high)


RELU, RELU6 = Clamp(0), Clamp(0, 6)


@dataclass(frozen=True)
class Gelu(Composite, kind="gelu"):
    #: Whether to use the tanh approximation instead of erf.
    approximate: bool = False

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x = upcast(inputs[0])
        if self.approximate:
            slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2z)
            gate = (x * (x * x * (0.044715 * slope) + slope)).apply("sigmoid")
        else:
            gate = (x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5
        return cast(x * gate, inputs[0].dtype)


@dataclass(frozen=True)
class Silu(Composite, kind="silu"):
    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        return inputs[0] * inputs[0].apply("sigmoid")


@dataclass(frozen=True)
class HardSwish(Composite, kind="hard_swish"):
    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x = upcast(inputs[0])
        return cast(x * Clamp(0, 1)(x * (1 / 6) + 0.5), inputs[0].dtype)


def apply_leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def apply_elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, x.apply("expm1") * alpha, x)
