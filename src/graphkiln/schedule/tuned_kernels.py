"""Descriptions of the tuned kernels: all that code generation needs. Equal descriptions share their code."""

from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, dims
from graphkiln.loop_ir.expr import LoopVar, MemRef, Predicate
from graphkiln.loop_ir.loop_nest import RowNest
from graphkiln.lowering.winograd import TileGuard, Transform
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import FP32, NumberFormat, WeightFormat

#: Extra elements between rows of attention scores, so that the rows map to different cache sets.
_SCORE_ROW_PADDING = 16


class ScaleOperands(NamedTuple):
    """The operands of a format with packed A. `equalization.ScaledWeights` describes them."""

    headers: MemRef
    input_factors: MemRef | None = None
    #: The minimum fraction of resolved elements in a row of A.
    min_fraction: MemRef | None = None
    reference: MemRef | None = None


class DirectFallback(NamedTuple):
    """The operands with which a Winograd kernel detects and recomputes tiles that violate the numerical contract."""

    guard: TileGuard
    padding: MemRef
    #: See `winograd.create_guard`.
    parameters: MemRef
    #: ``(panels, taps * channels, NR)``.
    weights: MemRef


class InputStride(NamedTuple):
    """An estimate, for prefetching, of the addresses that a row of A reads and no earlier row does."""

    row_bytes: Dim
    #: They end at the row's last tap, and span this many image lines, `line_bytes` apart.
    line_count: int = 1
    line_bytes: Dim = 0


@dataclass(frozen=True)
class IndirectGemm:
    """The fields of a GEMM kernel that reads A through an indirection buffer and has packed weights as B."""

    microkernel: Microkernel
    #: Writes INDIRECTION_BUFFER: for each row, the address of each tap.
    indirection: RowNest
    weights: MemRef
    weight_format: WeightFormat
    scales: ScaleOperands | None
    #: Reads ACCUMULATORS, whose rows have NR elements.
    epilogue: RowNest

    @property
    def format(self) -> NumberFormat:
        return self.microkernel.format


@dataclass(frozen=True)
class GemmKernel(IndirectGemm):
    """A matmul or direct convolution. Each row of A consists of `tap_size` elements at each of its taps."""

    kind: str
    batch: tuple[LoopVar, ...]
    tap_size: Dim
    input_stride: InputStride

    @property
    def reduction_size(self) -> Dim:
        return self.tap_size * self.indirection.column.extent


@dataclass(frozen=True)
class WinogradKernel(IndirectGemm):
    """A Winograd convolution. Each row is an input tile, and gives one output for each iteration of `pixels`."""

    transforms: tuple[Transform, ...]
    channels: int
    input_dtype: DType
    pixels: tuple[LoopVar, ...]
    #: True for the output pixels inside the image.
    predicate: Predicate
    #: None for exact integer transforms.
    fallback: DirectFallback | None
    kind = "winograd"

    @property
    def reduction_size(self) -> Dim:
        """The multiplication count per output of the equivalent direct convolution."""
        return self.channels * dims.product(axis.window for axis in self.transforms)


@dataclass(frozen=True)
class DepthwiseKernel:
    """A depthwise convolution that slides along the image's last axis; `tap` iterates over the window's other axes."""

    lines: tuple[LoopVar, ...]
    tap: LoopVar
    #: The start of the input line for `tap`. The line is padding where `predicate` is false.
    line_start: MemRef
    predicate: Predicate
    pixel_stride: Dim
    input_width: Dim
    window: int
    stride: int
    dilation: int
    pad_before: Dim
    weights: MemRef
    padding: MemRef
    #: Reads ACCUMULATORS, whose rows have `panel_width` elements.
    epilogue: RowNest
    panel_width: int
    #: The adjacent channels that each filter reads.
    group_size: int
    kind = "depthwise"
    format = FP32

    @property
    def reduction_size(self) -> Dim:
        return self.tap.extent * self.window


@dataclass(frozen=True)
class AttentionKernel:
    """A fused attention kernel. It uses a scaled format only if the head dimension makes that profitable."""

    batch: tuple[LoopVar, ...]
    #: Writes INDIRECTION_BUFFER: the address of each query.
    indirection: RowNest
    head_size: Dim
    key: LoopVar
    keys: MemRef
    values: MemRef
    score_microkernel: Microkernel
    value_microkernel: Microkernel
    #: Its one store computes a score, with scale and bias, from the plain product in ACCUMULATORS.
    scores: RowNest
    #: Its one store computes the bias alone. None if the bias cannot mask keys.
    biases: RowNest | None
    zero_nan_rows: bool
    zero_masked_rows: bool
    #: Reads ROW_SCALES, and ACCUMULATORS, whose rows have the NR of `value_microkernel`.
    epilogue: RowNest
    is_strict: bool
    #: The greatest factor by which an error in a product changes its score.
    max_score_gain: float
    kind = "attention"

    @property
    def format(self) -> NumberFormat:
        return self.score_microkernel.format


def compute_score_stride(key_count: Dim, microkernel: Microkernel) -> Dim:
    """Return the row stride, in elements, of the `key_count` attention scores that `microkernel` writes."""
    return dims.ceildiv(key_count, microkernel.nr) * microkernel.nr + _SCORE_ROW_PADDING
