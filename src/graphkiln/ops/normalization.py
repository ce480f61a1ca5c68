"""Softmax and the normalizations. A norm only standardizes: its weight and bias are separate operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.ir import Composite, Value, constant
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, equal, power, upcast, where
from graphkiln.ops.pooling import Window, pool
from graphkiln.ops.reductions import mean, reduce
from graphkiln.ops.views import move_axis, reshape


class _Quotient(Composite):
    """A tensor divided by a reduction. The default decomposition multiplies by the reciprocal, which is faster."""

    def build_fraction(self, x: Value) -> tuple[Value, Value]:
        """Build the numerator and the denominator for the upcast operand `x`."""
        raise NotImplementedError

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        numerator, denominator = self.build_fraction(upcast(inputs[0]))
        return cast(numerator * (1 / denominator), inputs[0].dtype)

    def build_strict_decomposition(self, inputs: Sequence[Value]) -> Value:
        numerator, denominator = self.build_fraction(upcast(inputs[0]))
        return cast(numerator / denominator, inputs[0].dtype)


@dataclass(frozen=True)
class Softmax(_Quotient, kind="softmax"):
    axis: int

    def build_fraction(self, x: Value) -> tuple[Value, Value]:
        exponentials = (x - reduce(x, "max", [self.axis])).apply("exp")
        return exponentials, reduce(exponentials, "add", [self.axis])


@dataclass(frozen=True)
class RmsNorm(_Quotient, kind="rms_norm"):
    axes: tuple[int, ...]
    epsilon: float

    def build_fraction(self, x: Value) -> tuple[Value, Value]:
        return x, (mean(x * x, self.axes) + self.epsilon).apply("sqrt")


@dataclass(frozen=True)
class LayerNorm(Composite, kind="layer_norm"):
    """Layer normalization over `axes`. With other axes or a reshaped operand, it is also instance or group norm."""

    axes: tuple[int, ...]
    epsilon: float

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x = upcast(inputs[0])
        return cast(RmsNorm(self.axes, self.epsilon)(x - reduce(x, "mean", self.axes)), inputs[0].dtype)


@dataclass(frozen=True)
class GroupNorm(_Quotient, kind="group_norm"):
    """Normalization of each of `groups` sets of adjacent channels of ``(batch, channels, *spatial)``.

    Each pass over the tensor reduces per channel, so it is equally fast in channels-first and channels-last layout.
    """

    groups: int
    epsilon: float

    def build_fraction(self, x: Value) -> tuple[Value, Value]:
        centered = x - self._average_groups(x, lambda value, axes: reduce(value, "mean", axes))
        return centered, (self._average_groups(centered * centered, mean) + self.epsilon).apply("sqrt")

    def _average_groups(self, x: Value, average: Callable[[Value, Sequence[int]], Value]) -> Value:
        """Return, for each channel of `x`, the `average` of its group."""
        by_channel = average(x, range(2, x.rank))
        batch, size = x.shape[0], x.shape[1] // self.groups
        if self.groups == 1:
            return average(by_channel, [1])
        by_group = broadcast_to(reshape(by_channel, (batch, self.groups, 1, size)), (batch, self.groups, size, size))
        return reshape(average(by_group, [3]), by_channel.shape)


def log_sum_exp_shifted(shifted: Value, axes: Sequence[int]) -> Value:
    """Return ``log(sum(exp(shifted)))`` over `axes`, where the maximum of `shifted` is 0.

    The term 1 of the maximum is excluded from the sum, where it would absorb terms below the machine epsilon.
    """
    x = upcast(shifted)
    is_maximum = equal(x, 0)
    others = reduce(where(is_maximum, 0, x.apply("exp")), "add", axes)
    return cast((others + (reduce(cast(is_maximum, x.dtype), "add", axes) - 1)).apply("log1p"), shifted.dtype)


def log_softmax(x: Value, axis: int) -> Value:
    promoted = upcast(x)
    shifted = promoted - reduce(promoted, "max", [axis])
    return cast(shifted - log_sum_exp_shifted(shifted, [axis]), x.dtype)


def local_response_norm(x: Value, axis: int, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Normalize `x` over `size` neighbors along `axis`, with the coefficients `alpha`, `beta` and `bias`.

    The result is ``x / (bias + alpha * s) ** beta``, where ``s`` sums the squares of the neighbors.
    """
    promoted = upcast(x)
    window = Window((size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    base = move_axis(pool(move_axis(promoted * promoted, axis, -1), "add", window), -1, axis) * alpha + bias
    if beta == 0.75:  # the value in nearly all models; two square roots are much cheaper than a power
        root = base.apply("sqrt")
        return cast(promoted / (root * root.apply("sqrt")), x.dtype)
    return cast(promoted / power(base, constant(beta, promoted.dtype)), x.dtype)
