"""The convolution operators, and the parser for the window attributes that they share with pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Dim, Shape, Value, dims, dtypes
from graphkiln.ops import linear
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.pooling import Window
from graphkiln.ops.transposed_conv import col2im, compute_uncropped_size, conv_transpose


def parse_window(
    spatial_shape: Shape,
    kernel_size: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Window:
    """Return the window of `kernel_size` over `spatial_shape` for `auto_pad`, `pads`, `strides` and `dilations`.

    Convolution and pooling share these attributes.
    """
    rank = len(spatial_shape)
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    if not rank or {len(kernel_size), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"expected {rank} spatial axes, got {kernel_size=}, {strides=}, {dilations=} and {pads=}")
    window = Window(tuple(kernel_size), tuple(strides), tuple(dilations), (0,) * rank, (0,) * rank)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return window.apply_same_padding(spatial_shape, pad_more_before=auto_pad == "SAME_LOWER")
    if auto_pad not in ("VALID", "NOTSET", ""):
        raise GraphkilnError(f"auto_pad must be one of NOTSET, VALID, SAME_UPPER, SAME_LOWER, got {auto_pad!r}")
    return window if auto_pad == "VALID" else replace(window, before=tuple(pads[:rank]), after=tuple(pads[rank:]))


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    node: Node,
    **window_attributes: Any,
) -> Value:
    for declared, size in zip(kernel_shape, weight.shape[2:], strict=False):
        node.guards.require_equal(declared, size, "kernel_shape has dimension {}, but input W has {}")
    window = parse_window(x.shape[2:], weight.shape[2:], **window_attributes)
    return linear.conv_with_window(x, weight, bias, window, group, node.guards)


@operator("ConvTranspose")
def conv_transpose_(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sizes = x.shape[2:]
    window = parse_window(sizes, weight.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    # Some exporters list the batch and the channels as well.
    extra_sizes, output_sizes = output_padding or (0,) * len(sizes), output_shape[-len(sizes) :]
    if len(extra_sizes) != len(sizes) or len(output_sizes) not in (0, len(sizes)):
        raise ShapeError(f"expected {len(sizes)} spatial axes, got {output_padding=} and {output_shape=}")
    before: list[Dim] = list(window.before)
    after: list[Dim] = list(window.after)
    if output_sizes or auto_pad.startswith("SAME"):
        for axis, (size, stride) in enumerate(zip(sizes, window.strides, strict=True)):
            uncropped = compute_uncropped_size(size, window.kernel_shape[axis], stride, window.dilations[axis])
            total = uncropped + extra_sizes[axis] - (output_sizes[axis] if output_sizes else size * stride)
            # An output that is longer than the windows cover is padded at its end.
            before[axis] = dims.maximum((total + (auto_pad != "SAME_UPPER")) // 2, 0)
            after[axis] = total - before[axis]
    crop_after = tuple(amount - extra for amount, extra in zip(after, extra_sizes, strict=True))
    return conv_transpose(x, weight, bias, replace(window, before=tuple(before), after=crop_after), group)


@operator("Col2Im")
def col2im_(
    columns: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    spatial_shape = tuple(operands.convert_to_dims(image_shape, "image_shape"))
    kernel_size = operands.convert_to_dims(block_shape, "block_shape", 1)
    window = parse_window(spatial_shape, kernel_size, pads=pads, strides=strides, dilations=dilations)
    addends = cast(columns, dtypes.INT32) if columns.dtype == dtypes.BOOL else columns
    return cast(col2im(addends, spatial_shape, window), columns.dtype)
