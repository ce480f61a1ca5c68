"""Pooling operators, including MediaPipe's custom ones."""

from collections.abc import Callable

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.tflite import operands
from graphkiln.frontends.tflite.operands import create_window, move_channels_first, move_channels_last
from graphkiln.frontends.tflite.registry import CUSTOM, QuantMode, operator
from graphkiln.ir import Value, dims
from graphkiln.ir.dtypes import INT32
from graphkiln.ops.arithmetic import cast, equal, where
from graphkiln.ops.creation import build_flat_indices
from graphkiln.ops.pooling import Window, average_pool, pool
from graphkiln.ops.reductions import arg_reduce
from graphkiln.ops.views import reshape, unsqueeze


def _register_pool(op_type: str, apply_pool: Callable[[Value, Window], Value], mode: QuantMode) -> None:
    @operator(op_type, mode=mode)
    def pool_2d(
        x: Value, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
    ) -> Value:
        window = create_window(x.shape[1:-1], padding, (filter_height, filter_width), (stride_h, stride_w))
        return move_channels_last(apply_pool(move_channels_first(x), window))


_register_pool("MAX_POOL_2D", lambda x, window: pool(x, "max", window), QuantMode.MOVEMENT)
_register_pool("AVERAGE_POOL_2D", average_pool, QuantMode.OUTPUT_SCALE)
_register_pool("L2_POOL_2D", lambda x, window: average_pool(x * x, window).apply("sqrt"), QuantMode.FLOAT)


def _parse_mediapipe_window(x: Value, custom_options: bytes) -> Window:
    """Return the pooling window over `x` in `custom_options`. LiteRT supports only non-overlapping windows."""
    padding, stride_w, stride_h, width, height, activation = operands.unpack_mediapipe_options(custom_options, 6)
    if (strides := (stride_h, stride_w)) != (height, width) or activation:
        raise GraphkilnError(f"expected strides={height, width} and activation=0, got {strides=} and {activation=}")
    return create_window(x.shape[1:-1], padding, (height, width), strides)


@operator("MaxPoolingWithArgmax2D", domain=CUSTOM)
def max_pool_with_argmax(x: Value, *, custom_options: bytes) -> list[Value]:
    """Max-pool `x` over the window in `custom_options`, and return the maxima and their indices.

    Each index is a float, in row-major order within its window.
    """
    window, x = _parse_mediapipe_window(x, custom_options), move_channels_first(x)
    patches = window.extract_patches(x, -float("inf"))
    indices = arg_reduce(reshape(patches, (*patches.shape[:-2], dims.product(window.kernel_shape))), "max", -1, False)
    return [move_channels_last(pool(x, "max", window)), move_channels_last(cast(indices, x.dtype))]


@operator("MaxUnpooling2D", domain=CUSTOM)
def max_unpool(x: Value, indices: Value, *, custom_options: bytes) -> Value:
    (height, width), (batch, rows, columns, channels) = _parse_mediapipe_window(x, custom_options).kernel_shape, x.shape
    mask = equal(cast(unsqueeze(indices, [2, 4]), INT32), cast(build_flat_indices((height, 1, width, 1)), INT32))
    return reshape(where(mask, unsqueeze(x, [2, 4]), 0), (batch, rows * height, columns * width, channels))
