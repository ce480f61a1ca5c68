"""Matmul and convolution operators."""

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.tensorflow_ops import crop_window
from graphkiln.frontends.tflite import operands
from graphkiln.frontends.tflite.operands import create_window, move_channels_first, move_channels_last, read_dims
from graphkiln.frontends.tflite.quantization import dequantize_bias, drop_zero_point
from graphkiln.frontends.tflite.registry import CUSTOM, Node, QuantMode, operator
from graphkiln.ir import Dim, Shape, Value, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.linear import conv_with_window, matmul
from graphkiln.ops.pooling import Window
from graphkiln.ops.quantization import Dequantize
from graphkiln.ops.transposed_conv import compute_uncropped_size, conv_transpose
from graphkiln.ops.views import move_axis, reshape, transpose


def _prepare_bias(bias: Value | None, x: Value, channel_count: Dim, node: Node) -> Value | None:
    """Return the `bias` of `node` as a dequantized vector of `channel_count` elements in the dtype of `x`.

    `bias` is the last input of `node`, and the two inputs before it are the multiplicands.
    """
    if bias is None:
        return None
    bias = dequantize_bias(bias, node.inputs[-3:-1])
    return cast(ensure_shape(reshape(bias, (bias.size,)), (channel_count,)), x.dtype)


@operator("FULLY_CONNECTED", mode=QuantMode.HYBRID)
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    weights_format: int = 0,
    keep_num_dims: bool = False,
    node: Node,
) -> Value:
    if weights_format:
        raise GraphkilnError(f"weights_format={weights_format} (shuffled weights) is not supported")
    output_features, input_features = weights.shape
    if isinstance(weights.op, Dequantize) and weights.inputs[1].rank == 1 and dtypes.is_integer(node.dtype):
        weights = drop_zero_point(weights)  # only LiteRT's per-tensor kernel applies the zero point
    x = x if x.dtype == weights.dtype == node.dtype else upcast(x)
    rows = x if keep_num_dims else reshape(x, (-1, input_features))
    result = matmul(rows, transpose(cast(weights, x.dtype), (1, 0)))
    return result if (bias := _prepare_bias(bias, x, output_features, node)) is None else result + bias


@operator("BATCH_MATMUL")
def batch_matmul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, node: Node) -> Value:
    if node.dtype == dtypes.INT32:  # the output is the raw accumulators
        a, b = (cast(x.inputs[0] if isinstance(x.op, Dequantize) else x, dtypes.INT32) for x in (a, b))
    return matmul(move_axis(a, -1, -2) if adj_x else a, move_axis(b, -1, -2) if adj_y else b)


def _build_conv(x: Value, weights: Value, bias: Value | None, window: Window, node: Node) -> Value:
    """Convolve the channels-last `x` with `weights` over `window`, and add the `bias` of `node`.

    `weights` has shape ``(filters, channels per group, *kernel)``.
    """
    channels, group_channels = x.shape[-1], weights.shape[1]
    groups = channels // group_channels if isinstance(channels, int) and isinstance(group_channels, int) else 1
    bias = _prepare_bias(bias, x, weights.shape[0], node)
    result = conv_with_window(move_channels_first(x), cast(weights, x.dtype), bias, window, groups, node.guards)
    return move_channels_last(result)


@operator("CONV_2D", mode=QuantMode.HYBRID)
def conv_2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    node: Node,
) -> Value:
    dilations = (dilation_h_factor, dilation_w_factor)
    window = create_window(x.shape[1:-1], padding, weights.shape[1:-1], (stride_h, stride_w), dilations)
    return _build_conv(x, move_channels_first(drop_zero_point(weights)), bias, window, node)


@operator("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int,
    node: Node,
) -> Value:
    if not isinstance(x.shape[-1], int):
        x = ensure_shape(x, (*x.shape[:-1], weights.shape[-1] // max(depth_multiplier, 1)))
    dilations = (dilation_h_factor, dilation_w_factor)
    window = create_window(x.shape[1:-1], padding, weights.shape[1:-1], (stride_h, stride_w), dilations)
    return _build_conv(x, move_axis(drop_zero_point(weights), 3, 0), bias, window, node)


@operator("CONV_3D")
def conv_3d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    node: Node,
) -> Value:
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    window = create_window(x.shape[1:-1], padding, weights.shape[:-2], (stride_d, stride_h, stride_w), dilations)
    return _build_conv(x, transpose(weights, (4, 3, 0, 1, 2)), bias, window, node)


def _build_transpose_conv(
    x: Value, weights: Value, bias: Value | None, output_dims: Shape, window: Window, node: Node
) -> Value:
    """Return the transposed convolution `node` of `x`, `weights` and `bias` over `window`, cropped to `output_dims`.

    `output_dims` is the spatial shape of the result. `weights` has shape ``(channels, filters, *kernel)``. `window`
    describes the forward convolution from the output back to `x`.
    """
    bias, window = _prepare_bias(bias, x, weights.shape[1], node), crop_window(window, x.shape[1:-1], output_dims)
    return move_channels_last(conv_transpose(move_channels_first(x), cast(weights, x.dtype), bias, window))


@operator("TRANSPOSE_CONV")
def transpose_conv(
    output_shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    node: Node,
) -> Value:
    output_dims = tuple(read_dims(output_shape, "output_shape")[1:-1])
    window = create_window(output_dims, padding, weights.shape[1:-1], (stride_h, stride_w))
    return _build_transpose_conv(x, move_axis(drop_zero_point(weights), 3, 0), bias, output_dims, window, node)


@operator("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    output_shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    node: Node,
) -> Value:
    output_dims = tuple(read_dims(output_shape, "output_shape")[1:-1])
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    window = create_window(output_dims, padding, weights.shape[:-2], (stride_d, stride_h, stride_w), dilations)
    return _build_transpose_conv(x, transpose(weights, (4, 3, 0, 1, 2)), bias, output_dims, window, node)


@operator("Convolution2DTransposeBias", domain=CUSTOM)
def conv_2d_transpose_bias(x: Value, weights: Value, bias: Value, *, custom_options: bytes, node: Node) -> Value:
    """Import MediaPipe's transposed convolution `node` of `x`, `weights` and `bias`, configured by `custom_options`.

    The operator has no shape operand, so the output shape of `node` is used.
    """
    padding, stride_w, stride_h = operands.unpack_mediapipe_options(custom_options, 3)
    kernel_shape, strides = weights.shape[1:-1], (stride_h, stride_w)
    declared_dims = node.outputs[0].shape[1:-1] or (None, None)
    output_dims = tuple(
        declared or (dim * stride if padding == operands.SAME else compute_uncropped_size(dim, kernel_size, stride, 1))
        for declared, dim, kernel_size, stride in zip(declared_dims, x.shape[1:-1], kernel_shape, strides, strict=True)
    )
    window = create_window(output_dims, padding, kernel_shape, strides)
    return _build_transpose_conv(x, move_axis(weights, 3, 0), bias, output_dims, window, node)
