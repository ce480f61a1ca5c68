"""The loop nests of the loop IR, which bind the loop variables of a list of stores."""

from collections.abc import Iterable
from dataclasses import dataclass

from graphkiln.ir import Dim, dims
from graphkiln.loop_ir.expr import Expr, Load, LoopVar, Store


@dataclass(frozen=True)
class LoopNest:
    """A loop kernel: threads divide `parallel_loops` among them, and each runs `serial_loops` in order.

    `transposed_loads` are contiguous along the second-to-last parallel loop, and are transposed tile by tile.
    """

    parallel_loops: tuple[LoopVar, ...]
    serial_loops: tuple[LoopVar, ...]
    stores: tuple[Store, ...]
    vector_loop: LoopVar | None
    transposed_loads: tuple[Load, ...] = ()
    kind = "loops"


@dataclass(frozen=True)
class RowNest:
    """A part of a tuned kernel that runs for a range of the flattened `rows` loops, vectorized along `column`."""

    rows: tuple[LoopVar, ...]
    column: LoopVar
    stores: tuple[Store, ...]


def count_iterations(loops: Iterable[LoopVar]) -> Dim:
    """Return the total trip count of the nested `loops`."""
    return dims.product(loop.extent for loop in loops)


def get_root_exprs(stores: Iterable[Store]) -> list[Expr]:
    """Return the expressions that must be evaluated before `stores` can execute."""
    return [root for store in stores for root in store.dependencies]
