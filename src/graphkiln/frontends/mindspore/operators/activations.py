"""Activation operators, including softmax."""

from collections.abc import Callable

from graphkiln.frontends.mindspore.conversions import parse_enum_attribute
from graphkiln.frontends.mindspore.registry import Ints, Node, both, lite, mindir
from graphkiln.ir import DType, Value
from graphkiln.ops import normalization
from graphkiln.ops.activations import RELU, RELU6, Clamp, Gelu, HardSwish, Silu, apply_elu, apply_leaky_relu
from graphkiln.ops.arithmetic import cast, softplus, where
from graphkiln.ops.views import align_to_axis, normalize_axis, reshape, split_axis

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "ReLU": RELU,
    "ReLU6": RELU6,
    "Sigmoid": lambda x: x.apply("sigmoid"),
    "Tanh": lambda x: x.apply("tanh"),
    "HSwish": HardSwish(),
    "HSigmoid": lambda x: Clamp(0, 1)(x * (1 / 6) + 0.5),
    "SiLU": Silu(),
    "GeLU": Gelu(approximate=True),
    "FastGeLU": lambda x: x * (x * 1.702).apply("sigmoid"),
    "SeLU": lambda x: apply_elu(x, 1.6732632423543772) * 1.0507009873554805,
    "Softplus": softplus,
    "Softsign": lambda x: x / (x.apply("abs") + 1),
    "Mish": lambda x: x * softplus(x).apply("tanh"),
}
#: Lite's `ActivationType`, by code. An empty name marks a type for which Lite has no kernel.
_LITE_ACTIVATION_TYPES = (
    "None", "ReLU", "Sigmoid", "ReLU6", "Elu", "LeakyRelu", "", "", "", "Softplus", "Tanh", "", "HSwish", "HSigmoid",
    "", "", "Hardtanh", "", "SiLU", "GeLU", "FastGeLU",
)  # fmt: skip


@mindir(*_ACTIVATIONS)
def import_activation(x: Value, *, node: Node) -> Value:
    return _ACTIVATIONS[node.op_type](x)


@lite("Activation")
def apply_activation(
    x: Value, activation_type: int, alpha: float = 0, min_val: float = 0, max_val: float = 0, approximate: bool = False
) -> Value:
    """Apply `activation_type` to `x`, with its parameters `alpha`, `min_val`, `max_val` and `approximate`.

    This implements both Lite's Activation node and the fused activation of other nodes.
    """
    functions: dict[str, Callable[[Value], Value]] = _ACTIVATIONS | {
        "None": lambda x: x,
        "Elu": lambda x: apply_elu(x, alpha),
        "LeakyRelu": lambda x: apply_leaky_relu(x, alpha),
        "Hardtanh": Clamp(min_val, max_val),
        "GeLU": Gelu(approximate),
    }
    return functions[parse_enum_attribute("activation_type", activation_type, _LITE_ACTIVATION_TYPES)](x)


@mindir("Elu", "EluExt")
def elu(x: Value, alpha: float) -> Value:
    return apply_elu(x, alpha)


@mindir("CeLU")
def celu(x: Value, alpha: float) -> Value:
    return apply_elu(x / alpha) * alpha


@mindir("LeakyReLUExt")
def leaky_relu(x: Value, negative_slope: float) -> Value:
    return apply_leaky_relu(x, negative_slope)


@lite("PReLUFusion")
def prelu_fusion(x: Value, slope: Value) -> Value:
    """Apply PReLU to `x`. A per-channel `slope` keeps its source model's shape, such as ``(channels, 1, 1)``."""
    return apply_leaky_relu(x, reshape(slope, (-1,)) if slope.size in slope.shape else slope)


@mindir("PReLU")
def prelu(x: Value, slope: Value) -> Value:
    return apply_leaky_relu(x, align_to_axis(reshape(cast(slope, x.dtype), (-1,)), min(1, x.rank - 1), x.rank))


@mindir("GeluExt")
def gelu(x: Value, approximate: object) -> Value:
    return Gelu(parse_enum_attribute("approximate", approximate, ("none", "tanh")) == "tanh")(x)


@mindir("SoftplusExt")
def softplus_ext(x: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, x, softplus(x * beta) / beta)


@mindir("HShrink")
def hard_shrink(x: Value, lambd: float) -> Value:
    return where(x.apply("abs") <= lambd, 0, x)


@mindir("SoftShrink")
def soft_shrink(x: Value, lambd: float) -> Value:
    return x - Clamp(-lambd, lambd)(x)


@both("GLU")
def glu(x: Value, axis: int, *, node: Node) -> Value:
    value, gate = split_axis(x, axis, [x.shape[axis] // 2] * 2, node.guards)
    return value * gate.apply("sigmoid")


@both("Softmax")
def softmax(x: Value, axis: Ints) -> Value:
    (single_axis,) = axis or [-1]
    return normalization.Softmax(normalize_axis(single_axis, x.rank))(x)


@both("LogSoftmax")
@mindir("LogSoftmaxExt")
def log_softmax(x: Value, axis: int, dtype: DType | None = None) -> Value:
    return normalization.log_softmax(x if dtype is None else cast(x, dtype), axis)
