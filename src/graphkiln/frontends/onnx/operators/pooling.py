"""The pooling and unpooling operators."""

from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.common.operands import convert_to_dims
from graphkiln.frontends.onnx.operators.convolution import parse_window
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Value, constant, dims
from graphkiln.ops import pooling
from graphkiln.ops.arithmetic import cast, power, upcast
from graphkiln.ops.creation import build_flat_indices, full
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.reductions import mean, reduce
from graphkiln.ops.views import reshape, transpose


def parse_pool_window(
    x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **attributes: Any
) -> pooling.Window:
    """Return the pooling window over `x` for `kernel_shape`, `ceil_mode` and the other `attributes`."""
    window = parse_window(x.shape[2:], kernel_shape, **attributes)
    is_same = attributes.get("auto_pad", "").startswith("SAME")
    return window.apply_ceil_mode(x.shape[2:]) if ceil_mode and not is_same else window


@operator("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, node: Node, **attributes: Any) -> tuple[Value, ...]:
    window = parse_pool_window(x, **attributes)
    result = pooling.pool(x, "max", window)
    if not node.has_output(1):
        return (result,)
    indices = pooling.max_pool_indices(x, build_flat_indices(x.shape), window)
    if storage_order:
        reversed_axes = (0, 1, *reversed(range(2, x.rank)))
        column_major = transpose(build_flat_indices(tuple(x.shape[axis] for axis in reversed_axes)), reversed_axes)
        indices = gather(reshape(column_major, (-1,)), [indices])
    return result, indices


@operator("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, ceil_mode: int = 0, **attributes: Any) -> Value:
    """Import AveragePool of `x` with `ceil_mode` and `attributes`, counting the padding if `count_include_pad`.

    The standard does not say whether the taps that `ceil_mode` adds beyond the pads count as padding. They do not in
    PyTorch, whose models rely on that. PyTorch has no dilated windows, and in ONNX's test of those they do count.
    """
    window = parse_pool_window(x, ceil_mode=ceil_mode, **attributes)
    padded = window if max(window.dilations) > 1 else parse_pool_window(x, **attributes)
    return pooling.average_pool(x, window, (padded.before, padded.after) if count_include_pad else None)


def _raise_magnitude(x: Value, p: float) -> Value:
    """Return ``abs(x) ** p``, computed in at least float32."""
    return power(upcast(x).apply("abs"), constant(p, upcast(x).dtype))


@operator("LpPool")
def lp_pool(x: Value, *, p: float = 2, **attributes: Any) -> Value:
    total = pooling.pool(_raise_magnitude(x, p), "add", parse_pool_window(x, **attributes))
    return cast(_raise_magnitude(total, 1 / p), x.dtype)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return cast(_raise_magnitude(reduce(_raise_magnitude(x, p), "add", range(2, x.rank)), 1 / p), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce(x, "max", range(2, x.rank))


@operator("MaxUnpool")
def max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **attributes: Any) -> Value:
    if output_shape is not None:
        shape = convert_to_dims(output_shape, "output_shape")
    else:
        window = parse_pool_window(x, **attributes)
        axes = zip(x.shape[2:], window.strides, window.kernel_shape, window.before, window.after, strict=True)
        shape = [*x.shape[:2], *((n - 1) * stride + taps - before - after for n, stride, taps, before, after in axes)]
    return reshape(scatter(full([dims.product(shape)], 0, x.dtype), x, [indices]), shape)
