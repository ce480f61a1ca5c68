"""Tracing of conditionals and loops from Python functions, and data-dependent dimensions.

A traced function may use any value of the enclosing graph, which then becomes an operand of the control flow node.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Input, RunCount, ShapeGuards, Symbol, dims, try_fold_symbolic
from graphkiln.ir.control import BindSymbol, ControlFlow, If, Loop, Result
from graphkiln.ir.dtypes import BOOL, INT64, DType
from graphkiln.ir.graph import Graph, collect_used_symbols, list_post_order
from graphkiln.ir.value import Operand, TensorType, Value, allocate_serial, constant, convert_to_value
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.views import reshape

_RUN_COUNT_STRIDE = 2**31 - 1

#: The first argument of each builder collects the guards that must hold whenever its subgraph runs.
BranchBuilder: TypeAlias = Callable[[ShapeGuards], Sequence[Value]]
LoopBodyResults: TypeAlias = tuple[Operand, Sequence[Value], Sequence[Value]]
LoopBodyBuilder: TypeAlias = Callable[[ShapeGuards, Value, Sequence[Value]], LoopBodyResults]
#: The outputs and the guards of a traced function.
_Trace: TypeAlias = tuple[Sequence[Value], ShapeGuards]


def extract_dim(x: Value, name: str = "size", low: int = 0, high: int = dims.MAX_SIZE) -> Dim:
    """Return the only element of the integer tensor `x` as a dimension `name` from `low` to `high`.

    Unless `x` folds, the result is an unbacked symbol `name`, which each run checks to be from `low` to `high`.
    """
    scalar = reshape(cast(x, INT64), ())
    if (array := try_fold_symbolic(scalar)) is not None:
        size: Dim = array.item()
        return size
    symbol = Symbol(name, low, high)
    BindSymbol(symbol)(scalar)
    return symbol


def _build_subgraphs(traces: Sequence[_Trace], inputs: Sequence[Value], since: int) -> tuple[list[Graph], list[Value]]:
    """Return a subgraph on `inputs` for each of `traces`, and the values captured from before serial `since`.

    The captured values follow `inputs` as further inputs. This is closure conversion: the nodes built after serial
    `since` are inside, and the older ones are captured.
    """
    outer_symbols: set[Symbol] = set()

    def list_inner_definers(symbols: Iterable[Symbol]) -> list[Value]:
        unbacked = {symbol for symbol in symbols if symbol.definer is not None}
        outer_symbols.update(symbol for symbol in unbacked if symbol.definer.serial < since)
        return sorted((symbol.definer for symbol in unbacked - outer_symbols), key=lambda node: node.serial)

    def get_dependencies(node: Value) -> list[Value]:
        return [] if node.serial < since else [*node.inputs, *list_inner_definers(collect_used_symbols(node))]

    orders = []
    for outputs, guards in traces:
        roots = [*outputs, *(x for guard in guards for x in list_inner_definers(guard.symbols))]
        orders.append(list_post_order(roots, get_dependencies, set(inputs)))
    outer = dict.fromkeys(x for order in orders for x in order if x.serial < since or isinstance(x.op, RunCount))
    # Foldable values are inlined, so that weights are packed and shapes fold inside the subgraph as well.
    inlined = {x: constant(array, x.dtype) for x in outer if (array := try_fold_symbolic(x)) is not None}
    outer_symbols.update(dims.collect_symbols(*(size for x in inlined.values() for size in x.op.get_dim_attributes())))
    captured = [x for x in outer if x not in inlined]
    graphs = []
    for (outputs, guards), order in zip(traces, orders, strict=True):
        graph_inputs = [*inputs, *(Input("", *x.type)() for x in captured)]
        copies = inlined | dict(zip([*inputs, *captured], graph_inputs, strict=True))
        if inputs:  # each loop iteration gets a distinct run count, so that it draws different random numbers
            copies |= {x: copies[x] * _RUN_COUNT_STRIDE + inputs[0] for x in captured if isinstance(x.op, RunCount)}
        for node in order:
            if node not in copies:
                copies[node] = node.op(*(copies[x] for x in node.inputs), guards=node.guards, origins=node.origins)
        definers = {symbol: copies[x] for x in order if x.serial > since for symbol in x.op.get_defined_symbols()}
        graph_outputs = [copies[x] for x in outputs]
        graphs.append(Graph(graph_inputs, graph_outputs, guards, definers=definers, outer_symbols=outer_symbols))
    return graphs, captured


def _list_results(node: Value) -> list[Value]:
    assert isinstance(node.op, ControlFlow)
    return [Result(index)(node) for index in range(len(node.op.result_types))]


def _reshape_to_scalar(x: Operand, dtype: DType) -> Value:
    return reshape(convert_to_value(x, dtype), ())


def trace_if(condition: Value, build_then: BranchBuilder, build_else: BranchBuilder) -> list[Value]:
    """Return the results of `build_then` if `condition` is true at run time, and otherwise those of `build_else`.

    Corresponding results must have the same dtype and rank; their dimensions may differ.
    """
    since = allocate_serial()
    branches = ((build_then, ShapeGuards()), (build_else, ShapeGuards()))
    return join_branches(condition, [(build(guards), guards) for build, guards in branches], since)


def join_branches(condition: Value, traces: Sequence[_Trace], since: int) -> list[Value]:
    """Return the results of an `If` on `condition`, for two `traces` whose nodes were built after serial `since`."""
    graphs, captured = _build_subgraphs(traces, [], since)
    inner_symbols = graphs[0].definers.keys() | graphs[1].definers.keys()
    fresh_symbols: dict[tuple[Dim, Dim], Symbol] = {}
    unit_sizes = _find_unit_sizes(condition)

    def merge_dims(a: Dim, b: Dim) -> Dim:
        if not dims.collect_symbols(a, b) & inner_symbols:
            for size, other_branch in ((a, False), (b, True)):
                if dims.substitute(a - b, unit_sizes[other_branch]) == 0:
                    return size
        (a_low, a_high), (b_low, b_high) = dims.get_bounds(a), dims.get_bounds(b)
        low, high = max(min(a_low, b_low), 0), min(max(a_high, b_high), dims.MAX_SIZE)
        return fresh_symbols.setdefault((a, b), Symbol("branch_size", low, high))

    result_types = []
    for a, b in zip(graphs[0].outputs, graphs[1].outputs, strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            raise ShapeError(f"both branches must return the same dtype and rank, got {a} and {b}")
        result_types.append(TensorType(a.dtype, tuple(map(merge_dims, a.shape, b.shape))))
    op = If(tuple(graphs), tuple(result_types), tuple(fresh_symbols.values()))
    return _list_results(op(_reshape_to_scalar(condition, BOOL), *captured))


def _find_unit_sizes(condition: Value) -> dict[bool, dict[Symbol, Dim]]:
    """Return, for each value of `condition`, a substitution of 1 for the symbol that this value proves to be 1."""
    flag = 0 if (array := try_fold_symbolic(condition)) is None or array.size != 1 else array.item()
    return {
        value: {s: 1 for s in dims.collect_symbols(flag) if dims.is_equal(s, 1) == (flag if value else 1 - flag)}
        for value in (True, False)
    }


def assert_condition(condition: Value, expected: bool, message: str, guards: ShapeGuards) -> None:
    """Add to `guards` that `condition` equals `expected`. `message` is the literal error message."""
    escaped_message = message.replace("{", "{{").replace("}", "}}")
    guards.require_equal(extract_dim(condition, "condition", 0, 1), int(expected), escaped_message)


def forbid_branch(condition: Value, branch: bool, cause: Exception, guards: ShapeGuards) -> None:
    """Add to `guards` that `condition` does not select `branch`, whose tracing failed with `cause`."""
    assert_condition(condition, not branch, f"these inputs select a branch that cannot run: {cause}", guards)


def retrace_branch(
    condition: Value, trace_branch: Callable[[bool, ShapeGuards], list[Value]], guards: ShapeGuards
) -> list[Value]:
    """Build an `If` on `condition` by calling `trace_branch`, adding to `guards`, and return its results.

    The call is ``trace_branch(is_then_branch, branch_guards)``. If `condition` folds, or one branch raises
    `ShapeError`, the remaining branch is inlined and adds to `guards`.
    """
    if (flag := try_fold_symbolic(condition)) is not None and isinstance(flag.item(), int):
        return trace_branch(bool(flag.item()), guards)
    entered: list[bool] = []

    def enter_branch(branch: bool, branch_guards: ShapeGuards) -> list[Value]:
        entered.append(branch)
        return trace_branch(branch, branch_guards)

    try:
        return trace_if(condition, partial(enter_branch, True), partial(enter_branch, False))
    except ShapeError as error:
        forbid_branch(condition, entered[-1], error, guards)
        return trace_branch(not entered[-1], guards)


@dataclass
class _LoopShapeCache:
    """The shape inference results for one loop, which each retracing of an enclosing loop would otherwise repeat."""

    #: The ``(state index, axis)`` pairs whose dimension changes between iterations.
    varying_axes: set[tuple[int, int]] = field(default_factory=set)
    #: The caches of the loops in the body, by their ordinal and the dtypes and ranks of their state.
    inner_caches: dict[object, "_LoopShapeCache"] = field(default_factory=dict)
    inner_loop_count: int = 0


_enclosing_cache: ContextVar[_LoopShapeCache | None] = ContextVar("enclosing_cache", default=None)


@contextmanager
def _open_shape_cache(state: Sequence[Value]) -> Iterator[_LoopShapeCache]:
    """Yield the cache of the next loop with `state`. A false hit is safe: it only makes a dimension dynamic."""
    parent = _enclosing_cache.get() or _LoopShapeCache()
    parent.inner_loop_count += 1
    key = (parent.inner_loop_count, *((x.dtype, x.rank) for x in state))
    cache = parent.inner_caches.setdefault(key, _LoopShapeCache())
    token = _enclosing_cache.set(cache)
    try:
        yield cache
    finally:
        _enclosing_cache.reset(token)


def _find_varying_axes(state: Sequence[Value], next_state: Sequence[Value]) -> Iterator[tuple[int, int]]:
    for index, (old, new) in enumerate(zip(state, next_state, strict=True)):
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            raise ShapeError(f"a loop body must preserve the dtype and rank of its state, but maps {old} to {new}")
        yield from ((index, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis])


def trace_loop(
    limit: Value | Dim, condition: Value | bool, state: Sequence[Value], body: LoopBodyBuilder
) -> list[Value]:
    """Trace a loop that applies `body` to `state` while `condition` holds, at most `limit` times.

    Each iteration is ``condition, state, scan_outputs = body(guards, iteration, state)``. Return the final state,
    followed by the scan outputs, each stacked along a new first axis. `body` is traced again whenever another dimension
    of the state is found to vary.
    """
    with _open_shape_cache(state) as cache:
        while True:
            state_symbols = {key: Symbol("state_size") for key in sorted(cache.varying_axes)}
            since, guards, cache.inner_loop_count = allocate_serial(), ShapeGuards(), 0
            inputs = [Input("", INT64, ())()]
            for index, x in enumerate(state):
                shape = tuple(state_symbols.get((index, axis), size) for axis, size in enumerate(x.shape))
                inputs.append(Input("", x.dtype, shape)())
            next_condition, next_state, scan_outputs = body(guards, inputs[0], inputs[1:])
            cache.varying_axes.update(_find_varying_axes(inputs[1:], next_state))
            if len(cache.varying_axes) == len(state_symbols):
                break
    fresh_symbols = list(state_symbols.values())
    next_condition = _reshape_to_scalar(next_condition, BOOL)
    (graph,), captured = _build_subgraphs([([next_condition, *next_state, *scan_outputs], guards)], inputs, since)
    limit, condition = _reshape_to_scalar(limit, INT64), _reshape_to_scalar(condition, BOOL)
    inner_symbols = graph.definers.keys() | fresh_symbols

    def map_to_outer_dim(size: Dim | None) -> Dim:
        if size is not None and not dims.collect_symbols(size) & inner_symbols:
            return size
        fresh_symbols.append(Symbol("loop_size"))
        return fresh_symbols[-1]

    trip_count = map_to_outer_dim(_infer_trip_count(limit, [condition, next_condition]))
    stacked_types = [TensorType(x.dtype, (trip_count, *map(map_to_outer_dim, x.shape))) for x in scan_outputs]
    op = Loop((graph,), (*(x.type for x in inputs[1:]), *stacked_types), tuple(fresh_symbols), len(state))
    return _list_results(op(limit, condition, *state, *captured))


def _infer_trip_count(limit: Value, conditions: Sequence[Value]) -> Dim | None:
    """Return the iteration count if `limit` folds to a valid dimension and all `conditions` fold to true."""
    count = try_fold_symbolic(limit)
    if count is None or any((flag := try_fold_symbolic(x)) is None or flag.item() != 1 for x in conditions):
        return None
    return dims.maximum(count.item(), 0) if dims.get_bounds(count.item())[0] <= dims.MAX_SIZE else None
