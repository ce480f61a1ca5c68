"""Activation and normalization operators."""

from collections.abc import Callable

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.tflite.registry import operator
from graphkiln.ir import Value
from graphkiln.ops import normalization
from graphkiln.ops.activations import RELU, RELU6, Clamp, Gelu, HardSwish, apply_elu, apply_leaky_relu
from graphkiln.ops.arithmetic import maximum
from graphkiln.ops.reductions import reduce

#: In the order of the schema's `ActivationFunctionType`.
_ACTIVATIONS: tuple[Callable[[Value], Value], ...] = (lambda x: x, RELU, Clamp(-1, 1), RELU6, lambda x: x.apply("tanh"))
_MIN_L2_NORM = 1e-6


def get_activation(code: int) -> Callable[[Value], Value]:
    """Return the fused activation function for the `ActivationFunctionType` `code`."""
    if not 0 <= code < len(_ACTIVATIONS):
        raise GraphkilnError(f"fused_activation_function={code} is not supported")
    return _ACTIVATIONS[code]


operator("RELU")(lambda x: RELU(x))
operator("RELU6")(lambda x: RELU6(x))
operator("RELU_N1_TO_1")(lambda x: Clamp(-1, 1)(x))
operator("RELU_0_TO_1")(lambda x: Clamp(0, 1)(x))
operator("HARD_SWISH")(lambda x: HardSwish()(x))
operator("ELU")(lambda x: apply_elu(x))
operator("PRELU")(lambda x, slope: apply_leaky_relu(x, slope))


@operator("LEAKY_RELU")
def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
    return apply_leaky_relu(x, alpha)


@operator("GELU")
def gelu(x: Value, *, approximate: bool = False) -> Value:
    return Gelu(approximate)(x)


@operator("SOFTMAX")
def softmax(x: Value, *, beta: float = 0.0) -> Value:
    return normalization.Softmax(x.rank - 1)(x if beta == 1 else x * beta)


@operator("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return normalization.log_softmax(x, x.rank - 1)


@operator("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    return x / maximum(reduce(x * x, "add", [x.rank - 1]).apply("sqrt"), _MIN_L2_NORM)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def lrn(x: Value, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0) -> Value:
    return normalization.local_response_norm(x, -1, 2 * radius + 1, alpha, beta, bias)
