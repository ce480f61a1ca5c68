"""TFLite's operand conventions: int32 shape operands, the NHWC layout, and padding."""

import struct
from collections.abc import Sequence

import tflite

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.ir import Cast, Constant, Dim, Elementwise, Reduce, Shape, ShapeGuards, Sizes, Value, constant, dims
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.graph import list_post_order
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.pooling import Window
from graphkiln.ops.views import move_axis

SAME: int = tflite.Padding.SAME
VALID: int = tflite.Padding.VALID
_MAX_SHAPE_ELEMENTS = 64


def promote_to_int64(x: Value) -> Value:
    """Rebuild the int32 arithmetic that computes `x` in int64.

    TFLite computes shapes in int32, where a product of symbolic dimensions may overflow and so cannot be folded.
    Promotion changes only values that would have overflowed.
    """

    def is_shape_arithmetic(node: Value) -> bool:
        is_small = (x.dtype == INT32 and dims.is_always_le(x.size, _MAX_SHAPE_ELEMENTS) for x in (node, *node.inputs))
        return (node.op.is_data_movement or isinstance(node.op, Elementwise | Reduce)) and all(is_small)

    promoted: dict[Value, Value] = {}
    for node in list_post_order([x], lambda node: node.inputs if is_shape_arithmetic(node) else (), set()):
        if is_shape_arithmetic(node):
            promoted[node] = node.op(*(promoted[operand] for operand in node.inputs), guards=node.guards)
        elif node.dtype != INT32:
            promoted[node] = node
        elif isinstance(node.op, Sizes):
            promoted[node] = Sizes(node.op.elements, node.op.shape)()
        elif isinstance(node.op, Constant):
            promoted[node] = constant(node.op.array, INT64)
        else:
            is_demoted = isinstance(node.op, Cast) and node.inputs[0].dtype == INT64
            promoted[node] = node.inputs[0] if is_demoted else cast(node, INT64)
    return promoted[x]


def read_dims(operand: Value, name: str, low: int = 0) -> list[Dim]:
    """Return the elements of `operand` as dimensions of at least `low`. `name` identifies it in errors."""
    return operands.convert_to_dims(promote_to_int64(operand), name, low)


def read_dim(operand: Value, name: str) -> Dim:
    """Return the single element of `operand` as a dimension. `name` identifies it in errors."""
    return operands.convert_to_dim(promote_to_int64(operand), name)


def read_axis(operand: Value) -> int:
    """Return the single element of `operand`, which must be a constant."""
    if len(axes := operands.require_constant_ints(operand, "axis")) != 1:
        raise ShapeError(f"axis must have exactly 1 element, got {axes}")
    return axes[0]


def read_paddings(paddings: Value, rank: int, guards: ShapeGuards) -> tuple[list[Dim], list[Dim]]:
    """Return the leading and trailing amounts in `paddings` for `rank` axes, requiring in `guards` that each is >= 0.

    `paddings` has shape ``(rank, 2)``.
    """
    amounts = read_dims(paddings, "paddings")
    if len(amounts) != 2 * rank:
        raise ShapeError(f"paddings must have {2 * rank} elements for {rank} axes, got {len(amounts)}")
    for amount in amounts:
        guards.require_at_least(amount, 0, "paddings must be non-negative, got {}", amount)
    return amounts[::2], amounts[1::2]


def move_channels_first(x: Value) -> Value:
    """Return a view of the NHWC image `x` in NCHW, the layout of the graph's primitives."""
    return move_axis(x, -1, 1)


def move_channels_last(x: Value) -> Value:
    """Return a view of the NCHW image `x` in NHWC, the layout of TFLite."""
    return move_axis(x, 1, -1)


def create_window(
    spatial_shape: Shape, padding: int, kernel_shape: Shape, strides: Sequence[int], dilations: Sequence[int] = (1, 1)
) -> Window:
    """Return a sliding window of `kernel_shape` over `spatial_shape`, with `padding`, `strides` and `dilations`.

    `padding` is SAME or VALID.
    """
    if not len(spatial_shape) == len(kernel_shape) == (rank := len(strides)):
        raise ShapeError(f"input and filter must have {rank} spatial axes, got {spatial_shape} and {kernel_shape}")
    if padding not in (SAME, VALID):
        raise ShapeError(f"padding must be {SAME} (SAME) or {VALID} (VALID), got {padding}")
    window = Window(kernel_shape, tuple(strides), tuple(dilations), (0,) * rank, (0,) * rank)
    return window.apply_same_padding(spatial_shape) if padding == SAME else window


def unpack_mediapipe_options(custom_options: bytes, field_count: int) -> tuple[int, ...]:
    """Return the first `field_count` integers of the C struct in `custom_options`, the first being the padding.

    The C enum `TfLitePadding` starts at 1, so the padding is converted to `SAME` or `VALID`.
    """
    if len(custom_options) < 4 * field_count:
        raise ShapeError(f"custom_options must have at least {4 * field_count} bytes, got {len(custom_options)}")
    padding, *fields = struct.unpack_from(f"<{field_count}i", custom_options)
    return padding - 1, *fields
