"""Normalization operators, and Lite's ScaleFusion."""

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.mindspore.conversions import Item
from graphkiln.frontends.mindspore.operators.activations import apply_activation
from graphkiln.frontends.mindspore.registry import Ints, both, lite, mindir
from graphkiln.ir import Value, constant, dims
from graphkiln.ops.activations import RELU, RELU6
from graphkiln.ops.arithmetic import cast, maximum, upcast
from graphkiln.ops.normalization import LayerNorm, RmsNorm, local_response_norm
from graphkiln.ops.reductions import reduce
from graphkiln.ops.scale import scale
from graphkiln.ops.views import align_to_axis, normalize_axis, reshape

#: The clamps that `scale` can fuse, by Lite's `ActivationType` code.
_FUSIBLE_CLAMPS = {1: RELU, 3: RELU6}


@lite("ScaleFusion")
def scale_fusion(x: Value, factor: Value, offset: Value | None = None, *, axis: int, activation_type: int) -> Value:
    clamp = _FUSIBLE_CLAMPS.get(activation_type)
    result = scale(x, factor, offset, axis, clamp)
    return result if clamp else apply_activation(result, activation_type)


def _apply_scale_shift(x: Value, axis: int, gamma: Value | None, beta: Value | None) -> Value:
    """Return ``x * gamma + beta``, with the axes of `gamma` and `beta` aligned to those of `x` from `axis` on."""
    x = x if gamma is None else x * align_to_axis(cast(gamma, x.dtype), axis, x.rank)
    return x if beta is None else x + align_to_axis(cast(beta, x.dtype), axis, x.rank)


@lite("FusedBatchNorm", channels_first=True)
def fused_batch_norm(x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, *, epsilon: float) -> Value:
    gamma, beta, mean, variance = (reshape(upcast(vector), (-1,)) for vector in (gamma, beta, mean, variance))
    factor = gamma / (variance + epsilon).apply("sqrt")
    return cast(_apply_scale_shift(upcast(x) - align_to_axis(mean, 1, x.rank), 1, factor, beta), x.dtype)


@lite("BatchNorm", channels_first=True)
def import_lite_batch_norm(x: Value, mean: Value, variance: Value, *, epsilon: float) -> Value:
    return fused_batch_norm(x, constant(1, x.dtype), constant(0, x.dtype), mean, variance, epsilon=epsilon)


@mindir("BatchNorm", channels_first=True)
def batch_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    mean: Value,
    variance: Value,
    is_training: bool,
    epsilon: float,
    momentum: Item,
    format: Item,
) -> tuple[Value]:
    if is_training:
        raise GraphkilnError("is_training=True is not supported: call set_train(False) before exporting the model")
    return (fused_batch_norm(x, gamma, beta, mean, variance, epsilon=epsilon),)


@mindir("BatchNormExt")
def batch_norm_ext(
    x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, training: bool, momentum: Item, epsilon: float
) -> tuple[Value]:
    return batch_norm(x, gamma, beta, mean, variance, training, epsilon, momentum, "NCHW")


@lite("LayerNormFusion")
@mindir("LayerNorm")
def layer_norm(
    x: Value,
    gamma: Value | None = None,
    beta: Value | None = None,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
) -> tuple[Value]:
    axes = tuple(range(normalize_axis(begin_norm_axis, x.rank), x.rank))
    parameter_shape = x.shape[normalize_axis(begin_params_axis, x.rank) :]
    gamma, beta = (None if vector is None else reshape(vector, parameter_shape) for vector in (gamma, beta))
    return (_apply_scale_shift(LayerNorm(axes, epsilon)(x), begin_params_axis, gamma, beta),)


@mindir("LayerNormExt")
def layer_norm_ext(x: Value, shape: Ints, gamma: Value | None, beta: Value | None, eps: float) -> tuple[Value]:
    return layer_norm(x, gamma, beta, -len(shape), -len(shape), eps)


@mindir("RmsNorm")
def rms_norm(x: Value, gamma: Value, epsilon: float) -> tuple[Value]:
    return (RmsNorm(tuple(range(x.rank - gamma.rank, x.rank)), epsilon)(x) * cast(gamma, x.dtype),)


@mindir("GroupNorm")
def group_norm(x: Value, num_groups: int, gamma: Value | None, beta: Value | None, eps: float) -> tuple[Value]:
    grouped = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups * dims.product(x.shape[2:])))
    return (_apply_scale_shift(reshape(LayerNorm((2,), eps)(grouped), x.shape), 1, gamma, beta),)


@lite("InstanceNorm")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Value:
    """Normalize each channel of `x` with `epsilon`, then scale by `gamma` and add `beta`.

    `x` is channels-first, unlike the input of Lite's other image operators.
    """
    normalized = LayerNorm(tuple(range(2, x.rank)), epsilon)(x)
    return _apply_scale_shift(normalized, 1, reshape(gamma, (-1,)), reshape(beta, (-1,)))


@mindir("L2Normalize")
@lite("L2NormalizeFusion")
def l2_normalize(x: Value, axis: Ints, epsilon: float) -> Value:
    values = upcast(x)
    return cast(values / maximum(reduce(values * values, "add", axis or None), epsilon).apply("sqrt"), x.dtype)


@both("LRN", channels_first=True)
def lrn(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    return local_response_norm(x, 1, 2 * depth_radius + 1, alpha, beta, bias)
