"""Kernel descriptions: all that code generation needs. Equal descriptions share one generated function."""

from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir import Dedicated, Dim, Shape
from graphkiln.loop_ir.expr import LoopVar, MemRef
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.schedule.tuned_kernels import AttentionKernel, DepthwiseKernel, GemmKernel, WinogradKernel
from graphkiln.target.number_formats import FP32


@dataclass(frozen=True)
class SortKernel:
    """A partial argsort: the indices of the `count` smallest of the `length` integer keys in each row."""

    rows: tuple[LoopVar, ...]
    keys: MemRef
    length: Dim
    result: MemRef
    count: Dim
    kind = "sort"
    format = FP32


@dataclass(frozen=True)
class DedicatedKernel:
    """A `Dedicated` operation on row-major tensors, each referenced by its first element."""

    op: Dedicated
    operands: tuple[MemRef, ...]
    shapes: tuple[Shape, ...]
    result: MemRef
    format = FP32

    @property
    def kind(self) -> str:
        return self.op.kind


Kernel: TypeAlias = (
    LoopNest | GemmKernel | WinogradKernel | DepthwiseKernel | AttentionKernel | SortKernel | DedicatedKernel
)
