"""The activation operators, including softmax, and the parser for activations that an attribute names."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.registry import OPERATORS, Node, operator
from graphkiln.ir import Value, dims, dtypes, try_fold_constant
from graphkiln.ops.activations import RELU, Clamp, Gelu, HardSwish, Silu, apply_elu, apply_leaky_relu
from graphkiln.ops.arithmetic import cast, equal, maximum, minimum, softplus, upcast, where
from graphkiln.ops.creation import build_axis_iota
from graphkiln.ops.normalization import Softmax, log_softmax
from graphkiln.ops.reductions import arg_reduce
from graphkiln.ops.views import normalize_axis, reshape


def _compute_in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Decorate `function` to compute 16-bit float inputs in float32, so that its result is rounded only once."""

    @functools.wraps(function)
    def call_upcast(x: Value, *arguments: Any, **attributes: Any) -> Value:
        return cast(function(upcast(x), *arguments, **attributes), x.dtype)

    return call_upcast


@operator("Relu")
def relu(x: Value) -> Value:
    return RELU(x)


@operator("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = _try_fold_scalar(min), _try_fold_scalar(max)
    if not isinstance(low, Value) and not isinstance(high, Value):
        return x if low is None and high is None else Clamp(low, high)(x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _try_fold_scalar(bound: Value | float | None) -> Value | float | None:
    if not isinstance(bound, Value):
        return bound
    scalar = reshape(bound, ())
    return scalar if (array := try_fold_constant(scalar)) is None else array.item()


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return apply_leaky_relu(x, alpha)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return apply_leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(upcast(x) > alpha, x, 0)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """Import Shrink of `x` with the threshold `lambd` and the offset `bias`.

    An integer result is truncated, as in ONNX Runtime; the standard truncates `bias` instead.
    """
    real = upcast(x) if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT64)
    return cast(where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)), x.dtype)


@operator("Elu")
@_compute_in_float32
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return apply_elu(x, alpha)


@operator("Selu", since=6)
@_compute_in_float32
def selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
@_compute_in_float32
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, (x / alpha).apply("expm1") * alpha, x)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return Gelu(parse_enum("approximate", approximate, {"none": False, "tanh": True}))(x)


@operator("HardSigmoid")
@_compute_in_float32
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return Clamp(0, 1)(x * alpha + beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return HardSwish()(x)


@operator("Swish")
@_compute_in_float32
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return Silu()(x) if alpha == 1 else x * (x * alpha).apply("sigmoid")


@operator("Softplus")
@_compute_in_float32
def softplus_(x: Value) -> Value:
    return softplus(x)


@operator("Mish")
@_compute_in_float32
def mish(x: Value) -> Value:
    return x * softplus(x).apply("tanh")


@operator("Softsign")
@_compute_in_float32
def softsign(x: Value) -> Value:
    return x / (x.apply("abs") + 1)


def _hardmax(x: Value, axis: int) -> Value:
    return cast(equal(build_axis_iota(x.shape[axis], axis, x.rank), arg_reduce(x, "max", axis)), x.dtype)


_SOFTMAX_FUNCTIONS: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": lambda x, axis: Softmax(axis)(x),
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_SOFTMAX_FUNCTIONS, since=13)
def softmax(x: Value, *, axis: int = -1, node: Node) -> Value:
    return _SOFTMAX_FUNCTIONS[node.op_type](x, normalize_axis(axis, x.rank))


@operator(*_SOFTMAX_FUNCTIONS)
def flattened_softmax(x: Value, *, axis: int = 1, node: Node) -> Value:
    """Import the softmax `node` of an opset before 13, which flattens the axes of `x` from `axis` on."""
    axis = normalize_axis(axis, x.rank)
    rows = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return reshape(softmax(rows, node=node), x.shape)


#: The attributes of each activation, in the order in which a node lists their values.
_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Softplus", "Softsign", "HardSwish", "Tanh", "Sigmoid"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu", "Celu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def parse_activation(name: str, values: Mapping[str, Iterator[float]] | Iterator[float]) -> Callable[[Value], Value]:
    """Return the activation function `name`, with its attributes consumed from `values`.

    `values` is one iterator for all attributes, or one for each. An attribute without a value takes its default.
    """
    name = parse_enum("activation", name.lower(), {key.lower(): key for key in _ACTIVATION_ATTRIBUTES})
    if name in ("Tanh", "Sigmoid"):  # their operator function requires a node
        return lambda x: x.apply(name.lower())
    keys = _ACTIVATION_ATTRIBUTES[name]
    sources = (values.get(key, iter(())) if isinstance(values, Mapping) else values for key in keys)
    attributes = {key: x for key, source in zip(keys, sources, strict=True) if (x := next(source, None)) is not None}
    return functools.partial(OPERATORS.get_operator(name).function, **attributes)
