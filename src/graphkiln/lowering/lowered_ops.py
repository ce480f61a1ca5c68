"""The operations that lowering introduces. They describe memory layouts, so no earlier stage sees them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphkiln.ir import Concat, Conv, Dim, Elementwise, Graph, Op, Reduce, Shape, ShapeGuards, TensorType, Value
from graphkiln.lowering.winograd import TileGuard, Transform
from graphkiln.ops.attention import Attention
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import WeightFormat


@dataclass(frozen=True)
class Copy(Op, kind="copy"):
    """A dense copy of the operand with its axes in `order`, outermost first."""

    order: tuple[int, ...]
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return inputs[0].type


@dataclass(frozen=True)
class ConcatSlice(Op, kind="piece"):
    """An operand that is stored directly into an `InPlaceConcat` of `concat_shape`, whose axes are in `order`."""

    concat_shape: Shape
    order: tuple[int, ...]
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return inputs[0].type

    def get_dim_attributes(self) -> Iterable[Dim]:
        return self.concat_shape


@dataclass(frozen=True)
class InPlaceConcat(Concat, kind="assemble"):
    """A concatenation of `ConcatSlice` operands, which needs no kernel."""


def map_slices_to_concats(graph: Graph) -> dict[Value, Value]:
    """Return the `InPlaceConcat` node of each `ConcatSlice` node in `graph`."""
    return {x: node for node in graph.nodes if isinstance(node.op, InPlaceConcat) for x in node.inputs}


@dataclass(frozen=True)
class UnfusedMul(Elementwise):
    """A multiplication that must not be contracted into a fused multiply-add."""


@dataclass(frozen=True)
class PartialReduce(Reduce, kind="partial"):
    """The first stage of a split reduction. It is materialized, so that it runs in parallel."""


@dataclass(frozen=True)
class Anchor(Op):
    """An operation with a tuned kernel, into which its elementwise users are fused as an epilogue."""

    result: TensorType
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return self.result

    def get_dim_attributes(self) -> Iterable[Dim]:
        return self.result.shape

    @property
    def order(self) -> tuple[int, ...]:
        """The result's axes in the kernel's loop order; the last one is vectorized."""
        return tuple(range(len(self.result.shape)))


@dataclass(frozen=True)
class PackedMatMul(Anchor, kind="matmul"):
    """A GEMM of A and `PackedWeights.operands`, with panels of shape ``(..., panels, K words, NR)``."""

    microkernel: Microkernel
    weight_format: WeightFormat
    #: The number of equal quantization groups along K.
    group_count: int = 1


@dataclass(frozen=True)
class ConvAnchor(Anchor):
    """A convolution whose operands are the image, one pixel of padding, and `PackedWeights.operands`."""

    conv: Conv
    window: Shape

    @property
    def order(self) -> tuple[int, ...]:
        return get_channels_last_order(len(self.result.shape))


@dataclass(frozen=True)
class PackedConv(ConvAnchor, kind="conv"):
    """An indirect GEMM with weights ``(groups, panels, K words, NR)``; K runs through the channels of each tap."""

    microkernel: Microkernel
    weight_format: WeightFormat


@dataclass(frozen=True)
class WinogradConv(ConvAnchor, kind="winograd"):
    """A Winograd convolution with weights ``(panels, tile elements * K words, NR)``.

    With a `guard`, the last two operands are the guard's parameters and the panels of the direct convolution.
    """

    microkernel: Microkernel
    weight_format: WeightFormat
    transforms: tuple[Transform, ...]
    guard: TileGuard | None


@dataclass(frozen=True)
class Depthwise(ConvAnchor, kind="depthwise"):
    """A depthwise convolution with weights ``(1, panels, taps * channels per group, lanes)``."""

    #: Each filter reads a group of several channels, all within one vector.
    is_grouped: bool


@dataclass(frozen=True)
class FusedAttention(Anchor, kind="attention"):
    """Attention in one kernel, with the operands of `Attention`."""

    attention: Attention
    score_microkernel: Microkernel
    value_microkernel: Microkernel
    #: The probabilities are normalized before they multiply the values, as the model specifies.
    is_strict: bool


def get_channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)
