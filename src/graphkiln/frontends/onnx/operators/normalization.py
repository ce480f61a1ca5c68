"""The normalization operators. Statistics are computed in at least float32, regardless of `stash_type`."""

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import DType, Value, constant, dims
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, equal, upcast, where
from graphkiln.ops.normalization import LayerNorm, RmsNorm, local_response_norm
from graphkiln.ops.reductions import mean, reduce
from graphkiln.ops.views import align_to_axis, normalize_axis, reshape


def _list_trailing_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, rank), rank))


def _compute_moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    center = reduce(x, "mean", axes)
    deviation = x - center
    return center, mean(deviation * deviation, axes)


def compute_statistics(
    x: Value, axis: int, epsilon: float, dtype: DType, *, is_centered: bool = True
) -> tuple[Value, Value]:
    """Return the mean if `is_centered`, and ``1 / sqrt(variance + epsilon)``, of `x` from `axis` on, as `dtype`.

    Without `is_centered`, as in RMS normalization, the mean is taken to be 0.
    """
    data, axes = upcast(x), _list_trailing_axes(axis, x.rank)
    center, variance = _compute_moments(data, axes) if is_centered else (constant(0, dtype), mean(data * data, axes))
    return broadcast_to(cast(center, dtype), variance.shape), cast(1 / (variance + epsilon).apply("sqrt"), dtype)


def _apply_channel_affine(x: Value, factor: Value, offset: Value) -> Value:
    axis = min(1, x.rank - 1)
    return broadcast_to(x * align_to_axis(factor, axis, x.rank) + align_to_axis(offset, axis, x.rank), x.shape)


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> tuple[Value, ...]:
    """Import the BatchNormalization `node` on `x` with `parameters`, `epsilon`, `momentum` and `training_mode`.

    With `spatial=0` the `parameters` have more axes, which broadcasting handles.
    """
    data = upcast(x)
    scale, bias, center, variance = (cast(parameter, data.dtype) for parameter in parameters)
    statistics = []
    if training_mode or (node.opset < 14 and node.has_output(1)):
        stored = center, variance
        center, variance = (reshape(moment, (-1,)) for moment in _compute_moments(data, (0, *range(2, x.rank))))
        for old, new in zip(stored, (center, variance), strict=True):
            statistics.append(cast(old * momentum + new * (1 - momentum), parameters[2].dtype))
        # In ONNX Runtime, the output saved_var of opsets before 14 is the inverse standard deviation.
        statistics += [cast(center, x.dtype), cast(1 / (variance + epsilon).apply("sqrt"), x.dtype)]
    factor = scale / (variance + epsilon).apply("sqrt")
    centered = data - align_to_axis(center, min(1, x.rank - 1), x.rank)
    return cast(_apply_channel_affine(centered, factor, bias), x.dtype), *statistics


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _apply_channel_affine(LayerNorm(tuple(range(2, x.rank)), epsilon)(x), scale, bias)


@operator("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, node: Node
) -> Value:
    batch, channels, *spatial_shape = x.shape
    grouped = reshape(x, (batch, num_groups, channels // num_groups * dims.product(spatial_shape)))
    normalized = LayerNorm((2,), epsilon)(grouped)
    if node.opset < 21:  # scale and bias are per group
        return reshape(_apply_channel_affine(normalized, scale, bias), x.shape)
    return _apply_channel_affine(reshape(normalized, x.shape), scale, bias)


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> tuple[Value, ...]:
    axes = _list_trailing_axes(axis, x.rank)
    result = LayerNorm(axes, epsilon)(x) * scale
    result = result if bias is None else result + bias
    if len(node.outputs) == 1:
        return (result,)
    return result, *compute_statistics(x, axis, epsilon, parse_dtype(stash_type))


@operator("RMSNormalization")
def rms_normalization(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return cast(RmsNorm(_list_trailing_axes(axis, x.rank), epsilon)(x), scale.dtype) * scale


@operator("MeanVarianceNormalization")
def legacy_mean_variance_normalization(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_normalization(x, axes=axes) if normalize_variance else x - mean(x, axes)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    data = upcast(x)
    center, variance = _compute_moments(data, axes or tuple(range(x.rank)))
    return cast((data - center) / (variance.apply("sqrt") + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise GraphkilnError(f"p must be 1 or 2, got {p}")
    data = upcast(x)
    norm = reduce(data.apply("abs"), "add", [axis]) if p == 1 else reduce(data * data, "add", [axis]).apply("sqrt")
    return cast(where(equal(norm, 0), 0, data / norm), x.dtype)


@operator("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return local_response_norm(x, 1, size, alpha / size, beta, bias)
