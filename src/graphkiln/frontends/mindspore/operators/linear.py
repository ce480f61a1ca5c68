"""Matmul and convolution operators."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.frontends.common.operands import Integers, convert_to_dims
from graphkiln.frontends.common.tensorflow_ops import compute_uncropped_shape, crop_window
from graphkiln.frontends.mindspore.conversions import Item
from graphkiln.frontends.mindspore.registry import Ints, Node, both, lite, mindir
from graphkiln.frontends.mindspore.windows import create_pad_pairs, create_window, expand_ints, parse_pad_mode
from graphkiln.ir import Dim, Value, dims
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import linear
from graphkiln.ops.pooling import Window
from graphkiln.ops.transposed_conv import conv_transpose
from graphkiln.ops.views import align_to_axis, move_axis, reshape


def _orient_matrix(matrix: Value, is_transposed: bool) -> Value:
    return move_axis(matrix, -1, -2) if is_transposed and matrix.rank > 1 else matrix


@mindir("MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt", "Mm")
def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return linear.matmul(_orient_matrix(a, transpose_a), _orient_matrix(b, transpose_b))


@lite("MatMulFusion")
def matmul_fusion(a: Value, b: Value, bias: Value | None = None, *, transpose_a: bool, transpose_b: bool) -> Value:
    result = matmul(a, b, transpose_a, transpose_b)
    return result if bias is None else result + bias


@mindir("Dense")
def dense(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return matmul_fusion(x, weight, bias, transpose_a=False, transpose_b=True)


@lite("FullConnection")
def full_connection(x: Value, weight: Value, bias: Value | None = None, *, use_axis: bool, axis: int) -> Value:
    batch_shape = x.shape[:axis] if use_axis else (-1,)
    return dense(reshape(x, (*batch_shape, weight.shape[1])), weight, bias)


@mindir("Addmm", "Baddbmm")
def addmm(x: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    result = linear.matmul(a, b) * alpha
    return result + x * beta if beta else result


@both("BiasAdd", channels_first=True)
def bias_add(x: Value, bias: Value, format: Item = 0) -> Value:
    return broadcast_to(x + align_to_axis(bias, min(1, x.rank - 1), x.rank), x.shape)


@mindir("Conv2D", "Conv3D", channels_first=True)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints,
    dilation: Ints,
    pad_mode: Item,
    pad: Ints,
    group: int,
    format: Item,
    node: Node,
) -> Value:
    weight = move_axis(weight, -1, 1) if format == "NHWC" else weight
    window = create_window(x, weight.shape[2:], stride, dilation, pad_mode, pad)
    return linear.conv_with_window(x, weight, bias, window, group, node.guards)


@mindir("Conv1DExt", "Conv2DExt", "Conv3DExt")
def conv_ext(
    x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints, groups: int, *, node: Node
) -> Value:
    window = create_window(x, weight.shape[2:], stride, dilation, "pad", create_pad_pairs(padding, x.rank - 2))
    return linear.conv_with_window(x, weight, bias, window, groups, node.guards)


@lite("Conv2DFusion", channels_first=True)
def conv_2d_fusion(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints,
    dilation: Ints,
    pad_mode: int,
    pad_list: Ints,
    group: int,
    node: Node,
) -> Value:
    """Convolve `x` with `weight` and `bias`, using `stride`, `dilation`, `pad_mode`, `pad_list` and `group` of `node`.

    Unlike MindSpore, Lite also applies `pad_list` if `pad_mode` is "valid".
    """
    mode = "same" if parse_pad_mode(pad_mode) == "same" else "pad"
    window = create_window(x, weight.shape[1:3], stride, dilation, mode, pad_list)
    groups = group or int(weight.shape[0])  # group=0 means depthwise
    return linear.conv_with_window(x, move_axis(weight, -1, 1), bias, window, groups, node.guards)


def _fit_window(x: Value, window: Window, output_dims: Sequence[Dim], pad_mode: Item) -> Window:
    """Pad `window` in `pad_mode` so that the transposed convolution of `x` has the spatial shape `output_dims`."""
    if parse_pad_mode(pad_mode) == "same":
        axes = zip(compute_uncropped_shape(window, x.shape[2:]), output_dims, strict=True)
        window = replace(window, before=tuple(dims.maximum(uncropped - dim, 0) // 2 for uncropped, dim in axes))
    return crop_window(window, x.shape[2:], output_dims)


@mindir("Conv2DTranspose", "Conv2DBackpropInput", channels_first=True)
def conv_2d_transpose(
    x: Value, weight: Value, shape: Integers, *, stride: Ints, dilation: Ints, pad_mode: Item, pad: Ints, group: int
) -> Value:
    window = create_window(x, weight.shape[2:], stride, dilation, pad_mode, pad)
    return conv_transpose(x, weight, None, _fit_window(x, window, convert_to_dims(shape, "shape")[2:], pad_mode), group)


@mindir("Conv3DTranspose", channels_first=True)
def import_conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Ints,
    dilations: Ints,
    pad_mode: Item,
    pad_list: Ints,
    output_padding: Ints,
    group: int,
) -> Value:
    window = create_window(x, weight.shape[2:], strides, dilations, pad_mode, pad_list)
    return conv_transpose(x, weight, bias, _apply_output_padding(x, window, output_padding, pad_mode), group)


def _apply_output_padding(x: Value, window: Window, output_padding: Ints, pad_mode: Item) -> Window:
    """Return `window` for a transposed convolution of `x` in `pad_mode`, its output extended by `output_padding`."""
    if parse_pad_mode(pad_mode) == "same":
        output_dims = [dim * stride for dim, stride in zip(x.shape[2:], window.strides, strict=True)]
    else:
        axes = zip(compute_uncropped_shape(window, x.shape[2:]), window.before, window.after, strict=True)
        output_dims = [uncropped - before - after for uncropped, before, after in axes]
    amounts = expand_ints(output_padding or [0], len(output_dims), "output_padding")
    output_dims = [dim + amount for dim, amount in zip(output_dims, amounts, strict=True)]
    return _fit_window(x, window, output_dims, pad_mode)


@lite("Conv2dTransposeFusion", channels_first=True)
def conv_2d_transpose_fusion(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints,
    dilation: Ints,
    pad_mode: int,
    pad_list: Ints,
    output_paddings: Ints,
    group: int,
) -> Value:
    weight, groups = move_axis(weight, -1, 1), group or int(weight.shape[0])
    window = create_window(x, weight.shape[2:], stride, dilation, pad_mode, pad_list)
    return conv_transpose(x, weight, bias, _apply_output_padding(x, window, output_paddings, pad_mode), groups)
