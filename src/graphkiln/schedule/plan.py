"""The execution plan that scheduling produces: buffers, and the steps that the driver executes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from graphkiln.ir import Array, Dim, DType, Shape, ShapeGuard, Symbol
from graphkiln.schedule.kernels import Kernel


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor: the constant `data`, a caller's array if `is_external`, or a `slot` while it is live.

    The results of both branches of an `If` are an `alias_of` one buffer, and so share its slot.
    """

    dtype: DType
    shape: Shape
    data: Array | None = None
    is_external: bool = False
    slot: int | None = None
    alias_of: Buffer | None = None

    @property
    def owner(self) -> Buffer:
        return self.alias_of.owner if self.alias_of else self


class BufferView(NamedTuple):
    """The location of a tensor in `buffer`, with `offset` and `strides` in elements."""

    buffer: Buffer
    offset: Dim
    strides: Shape


class KernelCost(NamedTuple):
    """The estimated arithmetic and memory traffic of one launch."""

    flops: Dim
    bytes: Dim


@dataclass
class Allocate:
    """A step that sizes the slot of `buffer`, which the next launch may write in place over `reusable_buffers`."""

    buffer: Buffer
    reusable_buffers: tuple[Buffer, ...] = ()


@dataclass
class Launch:
    """A step that runs `kernel`. `indexing_nodes` has the node name for each `IndirectIndex.error_id`.

    `operations` and `sources` are the op kinds and the origins of the fused nodes, in graph order.
    """

    kernel: Kernel
    cost: KernelCost
    arguments: list[Buffer]
    indexing_nodes: list[str]
    shape: Shape
    operations: tuple[str, ...]
    sources: tuple[str, ...]


@dataclass
class ReadDim:
    """A step that reads the value of the unbacked `symbol` from `source`."""

    symbol: Symbol
    source: BufferView
    node_name: str


@dataclass
class AssignDims:
    """A step that assigns `values` to dimension symbols simultaneously."""

    values: dict[Symbol, Dim]


@dataclass
class Branch:
    """A step that runs one of two blocks, both of which write `results`."""

    condition: BufferView
    then_steps: list[Step]
    else_steps: list[Step]
    results: list[Buffer]


class LoopState(NamedTuple):
    """A loop-carried tensor. If `is_appended`, `updated` holds only the rows to append to `current`."""

    initial: BufferView
    initial_shape: Shape
    current: Buffer
    updated: Buffer
    is_appended: bool

    @property
    def next_shape(self) -> Shape:
        shape = self.updated.shape
        return (self.current.shape[0] + shape[0], *shape[1:]) if self.is_appended else shape


class ScanOutput(NamedTuple):
    """A loop output to which each iteration appends its `element`."""

    element: Buffer
    stacked: Buffer


@dataclass
class WhileLoop:
    """A step that repeats `body` while the condition holds, at most `max_iterations` times."""

    max_iterations: BufferView
    initial_condition: BufferView
    iteration: Buffer
    next_condition: Buffer
    states: list[LoopState]
    scan_outputs: list[ScanOutput]
    body: list[Step]
    unbacked_symbols: tuple[Symbol, ...]
    node_name: str


Step: TypeAlias = Allocate | Launch | ShapeGuard | ReadDim | AssignDims | Branch | WhileLoop


@dataclass
class ExecutionPlan:
    """A scheduled graph. An output with a data-dependent shape is in a slot; the others are external.

    `input_guards` depend on the input shapes only. `rank_symbols` holds the rank of each dynamic-rank output by index.
    """

    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    input_guards: list[ShapeGuard]
    slot_count: int
    rank_symbols: dict[int, Symbol]


def list_blocks(step: Step) -> list[list[Step]]:
    """Return the blocks of steps that are nested directly in `step`."""
    if isinstance(step, Branch):
        return [step.then_steps, step.else_steps]
    return [step.body] if isinstance(step, WhileLoop) else []


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield `steps` and all steps nested in them, in pre-order."""
    for step in steps:
        yield step
        for block in list_blocks(step):
            yield from walk_steps(block)
