"""Loop transforms: splitting, coalescing, unrolling, caching of intermediates, and the choice of the vector loop.

A `body` is a tuple of stores, or of the one term of a reduction.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from graphkiln.ir import Dim, dims, dtypes
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, Load, LoopVar, Reduction, Rewriter, Select, Store, find_exprs, find_loop_vars
from graphkiln.loop_ir.indexing import compute_lane_stride, compute_stride
from graphkiln.loop_ir.loop_nest import LoopNest, RowNest, count_iterations, get_root_exprs
from graphkiln.target import cost_model
from graphkiln.target.target import Target

#: An innermost loop up to this extent is not divided among threads.
_MAX_SERIAL_EXTENT = 2048
_SMALL_TASK_ITERATIONS, _MIN_TASK_COUNT = 256, 32
#: Accesses up to this stride use contiguous vectors and shuffles.
MAX_SHUFFLE_STRIDE = 4
#: The limits for unrolling any reduction, and a window: one with several loops or with padding.
_MAX_UNROLLED_TERMS, _MAX_UNROLLED_WINDOW_TERMS = 4, 16
_MAX_UNROLLED_TERM_NODES = 8
_MAX_TRANSPOSED_LOADS = 4
#: Below this extent, a loop's idle lanes and overhead cost more than masks do.
_MIN_UNCOALESCED_EXTENT = 64

E = TypeVar("E", bound=Expr)
_Stores: TypeAlias = tuple[Store, ...]
#: The new loops, and the old loop variables in terms of the new ones.
_LoopChange: TypeAlias = tuple[list[LoopVar], dict[LoopVar, Dim]]


def _list_indices(body: Sequence[Expr]) -> list[Dim]:
    """Return the distinct index expressions in `body`, those of its stores first."""
    indices: list[Dim] = []
    for node in sorted(expr.walk_exprs(body), key=lambda node: not isinstance(node, Store)):
        indices += (*node.indices, *(term for x in expr.find_indirect_indices(node.indices) for term in x.predicate))
    return list(dict.fromkeys(indices))


def _find_divisions(index: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Yield the dividend and the divisor of each floor division in `index`, outermost first."""
    for atom in dims.list_atoms(index):
        if isinstance(atom, dims.Call):
            if atom.function == "floordiv":
                yield atom.arguments
            for argument in atom.arguments:
                yield from _find_divisions(argument)


def _try_split_loop(loops: list[LoopVar], indices: list[Dim]) -> _LoopChange | None:
    """Split one of `loops` by a divisor of its extent, if that eliminates a division in `indices`."""
    for dividend, divisor in (division for index in indices for division in _find_divisions(index)):
        for level, loop in enumerate(loops):
            has_unit_stride = compute_stride(dividend, loop) == 1
            if has_unit_stride and dims.is_always_le(0, divisor) and not dims.is_always_le(loop.extent, divisor):
                quotient = dims.floordiv(loop.extent, divisor)
                if quotient * divisor == loop.extent and quotient != 1:
                    outer, inner = loop.derive_loop("o", quotient), loop.derive_loop("i", divisor)
                    return [*loops[:level], outer, inner, *loops[level + 1 :]], {loop: outer * divisor + inner}
    return None


def _try_coalesce_loops(loops: list[LoopVar], indices: list[Dim]) -> _LoopChange | None:
    """Coalesce two adjacent `loops`, if each of `indices` has a single stride across both."""
    for level, (outer, inner) in enumerate(itertools.pairwise(loops)):
        strides = ((compute_stride(index, outer), compute_stride(index, inner)) for index in indices)
        if all(b is not None and a == b * inner.extent and not find_loop_vars(b) for a, b in strides):
            coalesced = inner.derive_loop("c", outer.extent * inner.extent)
            return [*loops[:level], coalesced, *loops[level + 2 :]], {outer: 0, inner: coalesced}
    return None


def _map_predicates(body: tuple[E, ...], map_term: Callable[[Dim], Dim]) -> tuple[E, ...]:
    """Apply `map_term` to each predicate term in `body`, and drop the terms that always hold."""

    def map_predicate(node: Expr) -> Expr:
        if not isinstance(node, (Load, Select)):
            return node
        predicate = tuple(term for term in map(map_term, node.predicate) if not dims.is_always_le(0, term))
        return node.if_true if isinstance(node, Select) and not predicate else replace(node, predicate=predicate)

    return Rewriter(transform=map_predicate).rewrite(body)


def specialize_interior(reduction: Reduction, vector_loop: LoopVar | None) -> tuple[expr.Predicate, Reduction]:
    """Return a predicate, uniform along `vector_loop`, under which `reduction` reads no padding.

    Also return the reduction without those bounds checks. Checks that vary along `vector_loop` are kept, so that the
    predicate is uniform across lanes.
    """
    minima: dict[Dim, Dim] = {}
    nodes = expr.walk_exprs([reduction.term])
    for term in (term for node in nodes if isinstance(node, (Load, Select)) for term in node.predicate):
        loops, strides = find_loop_vars(term), {loop: compute_stride(term, loop) for loop in reduction.loops}
        is_affine = all(isinstance(x, int) for x in strides.values()) and not expr.find_indirect_indices([term])
        if is_affine and vector_loop not in loops and loops <= reduction.free_vars.union(reduction.loops):
            minima[term] = dims.substitute(term, {x: (x.extent - 1) * (s < 0) for x, s in strides.items() if s})
    if not minima or any(isinstance(node, Reduction) for node in nodes):
        return (), reduction
    return tuple(minima.values()), _map_predicates((reduction,), lambda term: 0 if term in minima else term)[0]


def _coalesce_padded_loops(loops: list[LoopVar], body: tuple[E, ...]) -> tuple[list[LoopVar], tuple[E, ...]]:
    """Coalesce the last two `loops`, such as padded pixels and a few channels, by scaling the predicates of `body`."""
    if len(loops) < 2 or not isinstance(extent := loops[-1].extent, int) or extent >= _MIN_UNCOALESCED_EXTENT:
        return loops, body
    *others, outer, inner = loops

    def scale_term(term: Dim) -> Dim:
        stride = compute_stride(term, outer)
        return term * extent + (inner if stride == 1 else extent - 1 - inner) if stride in (1, -1) else term

    scaled = _map_predicates(body, scale_term)
    if not (change := _try_coalesce_loops([outer, inner], _list_indices(scaled))):
        return loops, body
    return [*others, *change[0]], Rewriter(change[1]).rewrite(scaled)


def _estimate_abs_stride(loop: LoopVar, addresses: Iterable[Dim]) -> int:
    """Estimate the absolute stride along `loop` of the first of `addresses` that has a nonzero one; 1 if none has."""
    strides = (compute_stride(address, loop) for address in addresses)
    return next((max(get_size_hint(x), get_size_hint(-x)) for x in strides if x is not None and x != 0), 1)


def _simplify_loops(
    original_loops: Sequence[LoopVar], body: tuple[E, ...], can_reorder: bool = False
) -> tuple[list[LoopVar], tuple[E, ...]]:
    """Split and coalesce `original_loops` to simplify the addresses in `body`; sort by stride if `can_reorder`."""
    loops = list(original_loops)
    for try_change in (_try_split_loop, _try_coalesce_loops):
        if can_reorder and try_change is _try_coalesce_loops:
            addresses = [load.ref.address for load in find_exprs(Load, body)]
            loops.sort(key=lambda loop: -_estimate_abs_stride(loop, addresses))
        while change := try_change(loops, _list_indices(body)):
            loops, body = change[0], Rewriter(change[1]).rewrite(body)
    return loops, body


def _unroll_reduction(node: Expr) -> Expr:
    """Unroll `node` if it is a short reduction, so that its addresses and predicates can be hoisted or folded."""
    if not isinstance(node, Reduction) or node.combine == "mean":
        return node
    count, is_window = count_iterations(node.loops), len(node.loops) > 1 or isinstance(node.term, Select)
    max_terms = _MAX_UNROLLED_WINDOW_TERMS if is_window else _MAX_UNROLLED_TERMS
    is_short = isinstance(count, int) and 0 < count <= max_terms
    if not is_short or len(expr.walk_exprs([node.term])) > _MAX_UNROLLED_TERM_NODES:
        return node
    iterations = itertools.product(*(range(int(loop.extent)) for loop in node.loops))
    terms = tuple(Rewriter(dict(zip(node.loops, values, strict=True))).rewrite(node.term) for values in iterations)
    return functools.reduce(functools.partial(expr.build_apply, node.combine), _map_predicates(terms, lambda x: x))


def _simplify_reduction(node: Expr) -> Expr:
    if not isinstance(node, Reduction):
        return node
    loops, (term,) = _coalesce_padded_loops(*_simplify_loops(node.loops, (node.term,), can_reorder=True))
    return replace(node, loops=tuple(loops), term=term)


def _cache_intermediate(rows: Sequence[LoopVar], columns: Sequence[LoopVar], stores: _Stores) -> _Stores:
    """Cache, for each of `rows`, the costliest value that several passes of `stores` over `columns` share.

    The first reduction that needs the value writes it to the result's memory, where the later passes load it.
    """
    ref, nodes = stores[0].ref, expr.walk_exprs(get_root_exprs(stores))
    reductions = [node for node in nodes if isinstance(node, Reduction)]
    passes = [
        (reduction, Rewriter(dict(zip(columns, reduction.loops, strict=True))), set(expr.walk_exprs([reduction.term])))
        for reduction in reductions
        if reduction.free_vars == set(rows) and [x.extent for x in reduction.loops] == [x.extent for x in columns]
    ]

    def find_users(node: Expr) -> list[tuple[Expr, Rewriter]]:
        return [(reduction, renamer) for reduction, renamer, parts in passes if renamer.rewrite(node) in parts]

    def estimate_saving(node: Expr) -> int:
        saving_per_use = expr.estimate_instructions([node], columns[-1]) - cost_model.STORE_RELOAD_INSTRUCTIONS
        return saving_per_use * len(find_users(node))

    would_round = dtypes.get_compute_dtype(ref.dtype) != ref.dtype
    if not passes or not columns or would_round or any(x.free_vars.intersection(columns) for x in reductions):
        return stores
    candidates = [node for node in nodes if node.dtype == ref.dtype and node.free_vars == {*rows, *columns}]
    best = max(candidates, key=estimate_saving, default=None)
    if best is None or estimate_saving(best) <= 0:
        return stores
    (first, renamer), *later = find_users(best)
    write = expr.CacheWrite(*renamer.rewrite((ref, best)))
    producer = Rewriter(replacements={write.value: write}).rewrite(first)
    reload = Load(ref, after=producer)
    replacements = {first: producer, best: reload} | {x.rewrite(best): x.rewrite(reload) for _, x in later}
    return Rewriter(replacements=replacements).rewrite(stores)


def build_row_nest(rows: Sequence[LoopVar], column: LoopVar, stores: Sequence[Store]) -> RowNest:
    """Return the nest of `stores` over `rows` and `column`, with the row loops simplified but not reordered."""
    loops, body = _simplify_loops(rows, tuple(stores))
    return RowNest(tuple(loops), column, body)


def build_loop_nest(
    bands: Sequence[Sequence[LoopVar]], stores: Sequence[Store], target: Target, sequential_band: int | None = None
) -> LoopNest:
    """Return the nest of `stores` over `bands`, optimized for `target`; `sequential_band` is never vectorized.

    The bands are groups of loops, outermost first, and the first is parallel. `sequential_band` is the index of the
    band that carries a dependence.
    """
    body, simplified_bands = tuple(stores), []
    if find_exprs(Reduction, body):
        body = Rewriter(transform=_unroll_reduction).rewrite(body)
    for band in bands:
        loops, body = _simplify_loops(band, body)
        simplified_bands.append(loops)
    parallel, serial = simplified_bands[0], [loop for band in simplified_bands[1:] for loop in band]
    if find_exprs(Reduction, body):
        body = Rewriter(transform=_simplify_reduction).rewrite(body)
        body = _cache_intermediate(parallel, serial, body) if sequential_band is None else body
    elif sequential_band is None and not serial and len(parallel) > 1:
        parallel, body = _coalesce_padded_loops(parallel, body)
        simplified_bands = [parallel]
        if transpose := _try_build_transpose(parallel, body):
            return transpose
    candidates = [loop for index, band in enumerate(simplified_bands) if index != sequential_band for loop in band]
    vector = min([*reversed(candidates), None], key=lambda loop: _estimate_nest_cost(body, loop, target.lanes))
    if not serial and len(parallel) > 1 and dims.is_always_le(parallel[-1].extent, _MAX_SERIAL_EXTENT):
        serial = [parallel.pop()]
        # Unraveling a task index takes divisions, which a task of few elements does not amortize.
        while (
            parallel[-1] is not vector
            and dims.is_always_le(count_iterations((parallel[-1], *serial)), _SMALL_TASK_ITERATIONS)
            and get_size_hint(count_iterations(parallel[:-1])) >= _MIN_TASK_COUNT
        ):
            serial.insert(0, parallel.pop())
    return LoopNest(tuple(sorted(parallel, key=lambda loop: loop is vector)), tuple(serial), body, vector)


def _try_build_transpose(loops: Sequence[LoopVar], stores: _Stores) -> LoopNest | None:
    """Return a tiled transpose if `stores` are contiguous along the last of `loops`, and some loads along another."""
    *others, column = loops
    is_contiguous = all(compute_stride(store.ref.address, column) == 1 for store in stores)
    if get_size_hint(column.extent) <= MAX_SHUFFLE_STRIDE or not is_contiguous:
        return None
    loads = [x for x in find_exprs(Load, stores) if _estimate_abs_stride(column, [x.ref.address]) > MAX_SHUFFLE_STRIDE]
    for row in (loop for loop in others if get_size_hint(loop.extent) > MAX_SHUFFLE_STRIDE):
        direct = (x for x in loads if find_loop_vars(*expr.find_indirect_indices(x.indices)).isdisjoint((row, column)))
        transposed = tuple(load for load in direct if compute_stride(load.ref.address, row) == 1)
        if 0 < len(transposed) <= _MAX_TRANSPOSED_LOADS:
            return LoopNest((*(x for x in others if x is not row), row, column), (), stores, column, transposed)
    return None


def _estimate_access_cost(access: expr.MemoryAccess, vector_loop: LoopVar, lanes: int) -> int:
    """Estimate the instruction count of `access` for one vector of `lanes` iterations of `vector_loop`."""
    address, is_load = access.ref.address, isinstance(access, Load)
    lane_cost = cost_model.GATHER_INSTRUCTIONS_PER_LANE if is_load else cost_model.SCATTER_INSTRUCTIONS_PER_LANE
    stride = compute_lane_stride(address, vector_loop, lanes)
    gather_cost = lane_cost * min(lanes, max(get_size_hint(vector_loop.extent), 1))
    if not isinstance(stride, int):
        # Elements gathered from a single row are often close enough for a permute.
        is_one_row = any(vector_loop not in find_loop_vars(address - x) for x in expr.find_indirect_indices([address]))
        return lanes // 2 if is_one_row else gather_cost + 2
    return max(abs(stride), 1) if abs(stride) <= MAX_SHUFFLE_STRIDE else gather_cost


def _estimate_nest_cost(stores: _Stores, vector_loop: LoopVar | None, lanes: int) -> int:
    """Estimate the total instruction count of `stores` if `vector_loop` is vectorized with `lanes` lanes."""
    visited: set[tuple[Expr, LoopVar | None]] = set()

    def estimate_node_cost(node: Expr, vectorized: LoopVar | None) -> int:
        vectorized = vectorized if vectorized in node.free_vars else None
        if (node, vectorized) in visited:
            return 0
        visited.add((node, vectorized))
        loops = find_loop_vars(node.ref.address) if type(node) is Store else node.free_vars
        count = math.prod(-(-max(get_size_hint(x.extent), 1) // (lanes if x is vectorized else 1)) for x in loops)
        if isinstance(node, Reduction) and not vectorized:
            return cost_model.HORIZONTAL_REDUCTION_INSTRUCTIONS * count + estimate_node_cost(node.term, node.loops[-1])
        cost = node.cost
        if isinstance(node, (Load, Store)) and not isinstance(node, expr.CacheWrite) and vectorized in loops:
            cost = _estimate_access_cost(node, vectorized, lanes)
        return count * cost + sum(estimate_node_cost(dependency, vectorized) for dependency in node.dependencies)

    return sum(estimate_node_cost(store, vector_loop) for store in stores)
