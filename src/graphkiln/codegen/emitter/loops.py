"""The emitter of scalar and vector loops, and of index expressions and predicates within them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from graphkiln.codegen.emitter.dimensions import ContextLayout, DimEmitter
from graphkiln.codegen.emitter.memory_access import MaskBuilder, build_mask, create_threshold_mask
from graphkiln.ir import Dim, dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, LoopVar
from graphkiln.loop_ir.indexing import compute_stride
from graphkiln.target.target import get_target

#: With mask registers, a body of this many instructions is emitted once with a mask, and has no separate tail.
_MIN_TAIL_FOLDING_INSTRUCTIONS = 100


@dataclass(frozen=True)
class VectorLoop:
    """The current vector loop, in which ``loop == block * lanes + lane``.

    `mask` selects the lanes within the loop's extent, and `tail_masks` rebuild it. They are None and () if all are.
    """

    loop: LoopVar
    block: LoopVar
    lane: LoopVar
    lanes: int
    tail_masks: tuple[MaskBuilder, ...]
    mask: Val | None


class LoopEmitter(DimEmitter, ABC):
    """An emitter of loops. Each takes `roots`, the expressions of its body, and hoists their invariant parts."""

    def __init__(self, code: Function, layout: ContextLayout) -> None:
        super().__init__(code, layout)
        self.target = get_target(code)
        self.vector: VectorLoop | None = None

    @abstractmethod
    def emit_value(self, node: Expr) -> Val:
        """Return the value of `node`, and emit it unless it is available in the current scope."""

    def choose_lane_count(self, loop: LoopVar, max_registers: int = 1) -> int:
        """Choose the vector width for `loop`, using up to `max_registers` to hide the latency of a dependency chain."""
        extent, lanes = get_size_hint(loop.extent), self.target.lanes
        lanes *= max(1, min(max_registers, 1 << (extent // (2 * lanes)).bit_length() >> 1))
        return max(2, min(lanes, 1 << (extent - 1).bit_length())) if isinstance(loop.extent, int) else lanes

    @contextmanager
    def emit_loop(
        self, loop: LoopVar, roots: Sequence[Expr], start: Val | int = 0, stop: Val | None = None
    ) -> Iterator[Val]:
        """Emit a scalar `loop` over the expressions `roots` from `start` to `stop`, and yield its counter.

        `stop` defaults to the extent of `loop`.
        """
        self.hoist_invariants(roots)
        end = self.emit_dynamic_dim(loop.extent) if stop is None else stop
        with self.code.for_range(start, end) as counter, self.enter_scope({loop: counter}):
            yield counter

    @contextmanager
    def emit_flat_range(
        self, loops: Sequence[LoopVar], roots: Sequence[Expr], begin: Val, end: Val, last_extent: Dim | None = None
    ) -> Iterator[tuple[Val, Val]]:
        """Emit the range from `begin` to `end` of the flattened `loops` over `roots`, the last with `last_extent`.

        Bind all but the last loop, and yield its range. `last_extent`, if not None, replaces the extent of the last
        loop.
        """
        extents = [*(loop.extent for loop in loops[:-1]), loops[-1].extent if last_extent is None else last_extent]
        self.hoist_invariants(roots)
        flat_range = self.code.iterate_flat_range(list(map(self, extents)), begin, end)
        with flat_range as (counters, start, stop), self.enter_scope(dict(zip(loops, counters, strict=False))):
            yield start, stop

    @contextmanager
    def emit_row_loop(self, loops: Sequence[LoopVar], roots: Sequence[Expr], begin: Val, end: Val) -> Iterator[None]:
        """Emit the iterations from `begin` to `end` of the flattened `loops` over the expressions `roots`."""
        if not loops:
            with self.enter_scope():
                yield
            return
        with self.emit_flat_range(loops, roots, begin, end) as bounds, self.emit_loop(loops[-1], roots, *bounds):
            yield

    def emit_vector_loop(
        self, loop: LoopVar, lanes: int, roots: Sequence[Expr], start: Val | int = 0, stop: Val | None = None
    ) -> Iterator[VectorLoop]:
        """Emit `loop` over the expressions `roots` in vectors of `lanes`, from vector `start` to vector `stop`.

        Yield once for the main loop and once for the masked tail.
        """
        self.hoist_invariants(roots)
        full_count, total_count = dims.floordiv(loop.extent, lanes), dims.ceildiv(loop.extent, lanes)
        remainder = loop.extent - full_count * lanes
        can_fold_tail = remainder != 0 and self.target.has_mask_registers
        folds_tail = can_fold_tail and expr.estimate_instructions(roots, loop) >= _MIN_TAIL_FOLDING_INSTRUCTIONS
        if (count := total_count if folds_tail else full_count) != 0:
            end = self.emit_dynamic_dim(count) if stop is None else stop.min(self(count))
            with self.code.for_range(start, end) as block, self.enter_vector(loop, lanes, block, folds_tail) as vector:
                yield vector
        if remainder != 0 and not folds_tail:
            block = self(full_count)
            has_tail = self(remainder) > 0 if stop is None else (stop > block) & (block >= start)
            with self.code.if_then(has_tail), self.enter_vector(loop, lanes, block, masked=True) as vector:
                yield vector

    @contextmanager
    def enter_vector(self, loop: LoopVar, lanes: int, block: Val, masked: bool) -> Iterator[VectorLoop]:
        """Bind `loop` to the `lanes` iterations of vector number `block`; if `masked`, mask those past its extent."""
        block_var, lane_var = loop.derive_loop("b", dims.ceildiv(loop.extent, lanes)), expr.get_loop_var("lane", lanes)
        outer, lane_indices = self.vector, self.code.constant_vector(range(lanes))
        masks = (create_threshold_mask(self(loop.extent) - block * lanes, lanes, is_below=True),) if masked else ()
        with self.enter_scope({block_var: block, lane_var: lane_indices, loop: block * lanes + lane_indices}):
            self.vector = VectorLoop(loop, block_var, lane_var, lanes, masks, build_mask(masks, range(lanes)))
            yield self.vector
            self.vector = outer

    def hoist_invariants(self, roots: Iterable[Expr]) -> None:
        """Emit all parts of `roots` that depend only on loop variables that are already bound."""
        pending, visited = list(roots), set()
        while pending:
            node = pending.pop()
            if node in visited or node in self.emitted:
                continue
            visited.add(node)
            if all(loop in self.emitted for loop in node.free_vars):
                self.emit_value(node)
                continue
            pending += node.dependencies
            for atom in (atom for index in node.indices for atom in dims.list_atoms(index)):
                if all(loop in self.emitted for loop in expr.find_loop_vars(atom)) and not self._is_varying(atom):
                    self(atom)

    def emit_conditions(self, predicate: expr.Predicate) -> list[Val]:
        """Emit a boolean for each term of `predicate`: a scalar if it is uniform across lanes, and otherwise a mask."""
        conditions, masks = self._emit_predicate(predicate)
        return [*conditions, *(mask(range(self.vector.lanes)) for mask in masks if self.vector)]

    def _emit_predicate(self, predicate: expr.Predicate) -> tuple[list[Val], list[MaskBuilder]]:
        """Emit the terms of `predicate`; return the uniform conditions, and mask builders for the varying ones."""
        vector, conditions, masks = self.vector, [], []
        for scalar_term in predicate:
            term = self._expand_lanes(scalar_term)
            if vector and (self._is_varying(term) or vector.lane in dims.collect_symbols(term)):
                if vector.lane not in dims.collect_symbols(per_vector := dims.floordiv(term, vector.lanes)):
                    term = per_vector  # the quotient has the same sign, and is uniform
                elif isinstance(stride := self._compute_lane_stride(term), int):
                    first = term - stride * vector.lane
                    threshold = -dims.floordiv(first, stride) if stride > 0 else dims.floordiv(first, -stride) + 1
                    masks.append(create_threshold_mask(self(threshold), vector.lanes, is_below=stride < 0))
                    continue
            if (condition := self(term) >= 0).lanes == 1:
                conditions.append(condition)
            else:
                masks.append(condition.shuffle)
        return conditions, masks

    def _is_varying(self, index: Dim) -> bool:
        """Return whether `index` depends on the current vector loop."""
        return self.vector is not None and self.vector.loop in expr.find_loop_vars(index)

    def _expand_lanes(self, index: Dim) -> Dim:
        """Return `index` with the vector loop's variable expanded to ``block * lanes + lane``."""
        vector = self.vector
        return dims.substitute(index, {vector.loop: vector.block * vector.lanes + vector.lane}) if vector else index

    def _compute_lane_stride(self, index: Dim) -> Dim | None:
        """Return the stride between the lanes of the lane-expanded `index`, or None if it has no single stride."""
        if self.vector is None:
            return 0
        is_gather = any(map(self._is_varying, expr.find_indirect_indices([index])))
        return None if is_gather else compute_stride(index, self.vector.lane)
