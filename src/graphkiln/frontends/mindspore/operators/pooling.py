"""Pooling operators."""

from dataclasses import replace

from graphkiln.frontends.mindspore.conversions import Item, convert_to_int
from graphkiln.frontends.mindspore.registry import Ints, Node, lite, mindir
from graphkiln.frontends.mindspore.windows import create_pad_pairs, create_window, expand_ints, parse_pad_mode
from graphkiln.ir import Value
from graphkiln.ops import pooling
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.pooling import adaptive_pool
from graphkiln.ops.reductions import mean, reduce


def _apply_pool(x: Value, window: pooling.Window, node: Node) -> Value:
    return pooling.pool(x, "max", window) if node.op_type.startswith("Max") else pooling.average_pool(x, window)


@mindir("MaxPool", "AvgPool", channels_first=True)
def pool_2d(x: Value, kernel_size: Ints, strides: Ints, pad_mode: Item, format: Item, *, node: Node) -> Value:
    if format == "NHWC" and len(kernel_size) == 4 and node.op_type == "MaxPool":
        kernel_size, strides = kernel_size[1:3], strides[1:3]
    return _apply_pool(x, create_window(x, expand_ints(kernel_size, 2, "kernel_size"), strides, (1,), pad_mode), node)


@lite("MaxPoolFusion", "AvgPoolFusion", channels_first=True)
def pool_fusion(
    x: Value, *, kernel_size: Ints, strides: Ints, pad: Ints, pad_mode: int, round_mode: bool, whole: bool, node: Node
) -> Value:
    if whole:  # the schema's `global`, which is a Python keyword
        spatial_axes = range(2, x.rank)
        return reduce(x, "max", spatial_axes) if node.op_type.startswith("Max") else mean(x, spatial_axes)
    mode = "same" if parse_pad_mode(pad_mode) == "same" else "pad"
    window = create_window(x, expand_ints(kernel_size, x.rank - 2, "kernel_size"), strides, pad_mode=mode, pads=pad)
    if round_mode and mode == "pad":  # Lite's ceil mode keeps a last window even if it starts in the padding
        window = replace(window, after=tuple(n + s - 1 for n, s in zip(window.after, window.strides, strict=True)))
    return _apply_pool(x, window, node)


@mindir("MaxPool3D", "AvgPool3D", channels_first=True)
def pool_3d(
    x: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    pad_mode: Item,
    pad_list: Ints,
    ceil_mode: bool,
    count_include_pad: bool = False,
    divisor_override: int = 0,
    node: Node,
) -> Value:
    window = create_window(x, expand_ints(kernel_size, 3, "kernel_size"), strides, pad_mode=pad_mode, pads=pad_list)
    ceil_mode = ceil_mode and parse_pad_mode(pad_mode) != "same"
    return _apply_padded_pool(x, window, ceil_mode, count_include_pad, divisor_override, node)


@mindir("AvgPool2D")
def avg_pool_2d(
    x: Value, extent: Ints, strides: Ints, pads: Ints, ceil_mode: bool, padded: bool, divisor: int | None, *, node: Node
) -> Value:
    window = create_window(x, expand_ints(extent, 2, "kernel_size"), strides, (1,), "pad", create_pad_pairs(pads, 2))
    return _apply_padded_pool(x, window, ceil_mode, padded, divisor, node)


def _apply_padded_pool(
    x: Value, window: pooling.Window, ceil_mode: bool, count_include_pad: bool, divisor: int | None, node: Node
) -> Value:
    """Pool `x` over `window` as `node` specifies, with `ceil_mode`, `count_include_pad` and an optional `divisor`.

    `count_include_pad` counts the declared padding, but not the padding that `ceil_mode` adds.
    """
    declared_padding = window.before, window.after
    window = window.apply_ceil_mode(x.shape[2:]) if ceil_mode else window
    if divisor:
        return cast(pooling.pool(upcast(x), "add", window) / divisor, x.dtype)
    return pooling.average_pool(x, window, declared_padding) if count_include_pad else _apply_pool(x, window, node)


@mindir("MaxPoolWithArgmaxV2", "MaxPoolWithMask", "MaxPoolWithIndices")
def max_pool_with_argmax(
    x: Value, kernel_size: Ints, strides: Ints | None, pads: Ints, dilation: Ints, ceil_mode: bool, index_type: Item = 0
) -> tuple[Value]:
    """Max-pool `x` with `kernel_size`, `strides`, `pads`, `dilation` and `ceil_mode`, ignoring `index_type`.

    The indices are not returned, because their definition differs between releases and devices.
    """
    kernel_shape, pad_pairs = expand_ints(kernel_size, x.rank - 2, "kernel_size"), create_pad_pairs(pads, x.rank - 2)
    window = create_window(x, kernel_shape, strides or kernel_size, dilation, "pad", pad_pairs)
    return (pooling.pool(x, "max", window.apply_ceil_mode(x.shape[2:]) if ceil_mode else window),)


@mindir("MaxPool3DWithArgmax")
def max_pool_3d_with_argmax(
    x: Value, *, ksize: Ints, strides: Ints, pads: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Value]:
    return max_pool_with_argmax(x, ksize, strides, pads, dilation, ceil_mode)


@mindir("AdaptiveAvgPool2D", "AdaptiveAvgPool3D", "AdaptiveMaxPool2D", "AdaptiveAvgPool2DExt")
def import_adaptive_pool(x: Value, output_size: Item, *, node: Node) -> Item:
    use_max = node.op_type.startswith("AdaptiveMax")
    for axis, size in enumerate(output_size, x.rank - len(output_size)):
        if size not in (None, -1):
            x = adaptive_pool(x, axis, convert_to_int(size), use_max)
    return (x,) if use_max else x
