"""The control flow operators If, Loop and Scan."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import tagged_unions
from graphkiln.frontends.common.specialization import resolve_condition
from graphkiln.frontends.common.tagged_unions import LoopBodyResult, build_loop, get_alternatives, map_alternatives
from graphkiln.frontends.onnx.containers import Item, RaggedSequence, StackedSequence, StaticSequence, require_tensors
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.translator import ScopedGraph, Subgraph
from graphkiln.ir import Input, ShapeGuards, Symbol, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.value import allocate_serial
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.views import flip, move_axis, reshape, stack

_UNLIMITED_TRIP_COUNT = 2**63 - 1
_MAX_UNROLLED_ITERATIONS = 256


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, node: Node) -> ScopedGraph:
    if condition.dtype != BOOL:
        raise ShapeError(f"cond must have dtype bool, got {condition.dtype}")
    node.guards.require_equal(condition.size, 1, "cond has {} elements, expected {}")
    return (then_branch if resolve_condition(condition) else else_branch).bind_inputs()


class _LoopBody:
    """The body of a Loop node. Calling it traces one iteration."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        # Some exporters declare the iteration and the condition as vectors of one element.
        self._shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in subgraph.proto.input[:2]]

    def __call__(self, guards: ShapeGuards, iteration: Value, state: Sequence[Item]) -> LoopBodyResult:
        condition, *outputs = self._subgraph(guards, *map(reshape, (iteration, constant(True)), self._shapes), *state)
        if len(outputs) < len(state):
            raise GraphkilnError(f"body returns {len(outputs)} values, but the loop state has {len(state)}")
        condition, *scan_outputs = require_tensors([condition, *outputs[len(state) :]])
        return condition, outputs[: len(state)], scan_outputs


@operator("Loop", accepts_containers=True)
def loop_(
    trip_count: Value | None = None, condition: Value | None = None, *state: Item, body: Subgraph, node: Node
) -> Sequence[Item]:
    """Import the Loop `node`, which runs `body` on `state` while `condition` holds, at most `trip_count` times.

    As in ONNX Runtime, the condition of `body` ends the loop even if `condition` is omitted.
    """
    trace_body = _LoopBody(body)
    trip_count, condition = trip_count or constant(_UNLIMITED_TRIP_COUNT), condition or constant(True)
    if not all(isinstance(item, Value) for item in state):
        if (results := _unroll_loop(trip_count, condition, state, trace_body, node.guards)) is not None:
            return results
        state = _stack_sequences(state, trace_body)

    def trace_iteration(guards: ShapeGuards, iteration: Value, state: Sequence[Item]) -> LoopBodyResult:
        next_condition, next_state, scan_outputs = trace_body(guards, iteration, state)
        return next_condition, [map_alternatives(_stack_static_sequence, item) for item in next_state], scan_outputs

    final_state, scan_outputs = build_loop(trip_count, condition, state, trace_iteration, node.guards)
    return [*final_state, *scan_outputs]


def _stack_static_sequence(item: Item) -> Item:
    return StackedSequence(item.tensor) if isinstance(item, StaticSequence) else item


def _unroll_loop(
    trip_count: Value, condition: Item, state: Sequence[Item], trace_body: _LoopBody, outer_guards: ShapeGuards
) -> list[Item] | None:
    """Unroll `trace_body` on `state` under `outer_guards`, if `trip_count` is small and `condition` is constant.

    Return the outputs of the loop, or None if it is not unrolled. Unrolling lets the tensors of a sequence in `state`
    differ in shape.
    """
    if (count := try_fold_constant(trip_count)) is None or not 0 < count.item() <= _MAX_UNROLLED_ITERATIONS:
        return None
    guards, per_iteration = ShapeGuards(), []
    select_first = functools.partial(tagged_unions.require_first_alternative, guards=guards)
    for iteration in range(count.item()):
        if not isinstance(condition, Value) or (flag := try_fold_constant(condition)) is None or not flag.item():
            return None
        condition, state, scan_outputs = trace_body(guards, constant(iteration, INT64), state)
        # A sequence of tensors of dynamic rank has an alternative for each combination of ranks.
        state = [x if isinstance(get_alternatives(x)[0], Value) else select_first(x) for x in state]
        per_iteration.append(list(map(select_first, scan_outputs)))
    outer_guards += guards
    return [*state, *(stack(column, 0) for column in zip(*per_iteration, strict=True))]


def _stack_sequences(state: Sequence[Item], trace_body: _LoopBody) -> tuple[Item, ...]:
    """Return `state` with its static sequences converted to sequences of dynamic length, as `trace_body` requires.

    An empty sequence takes the shape of its tensors from a trial call of `trace_body`.
    """
    first_serial, trial = allocate_serial(), state
    if StaticSequence(()) in state:
        _, trial, _ = trace_body(ShapeGuards(), Input("", INT64, ())(), state)

    def is_loop_variant(symbol: Symbol) -> bool:
        return symbol.definer is not None and symbol.definer.serial > first_serial

    def convert_item(item: Item, next_item: Item) -> Item:
        next_item = get_alternatives(next_item)[0]
        if not isinstance(item, StaticSequence) or not isinstance(next_item, StaticSequence | StackedSequence):
            return item
        if item.items:
            return StackedSequence(item.tensor)
        dtype, (_, *shape) = next_item.tensor.type
        varying = [axis for axis, size in enumerate(shape) if any(map(is_loop_variant, dims.collect_symbols(size)))]
        if not varying:
            return StackedSequence(full([0, *shape], 0, dtype))
        empty_shape = [0 if axis in varying else size for axis, size in enumerate(shape)]
        return RaggedSequence(full(empty_shape, 0, dtype), constant([0], INT64), varying[0])

    return tuple(map(convert_item, state, trial))


@operator("Scan", since=9)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> list[Item]:
    if not 0 < num_scan_inputs <= len(operands):
        raise GraphkilnError(f"num_scan_inputs must be between 1 and {len(operands)}, got {num_scan_inputs}")
    state_count = len(operands) - num_scan_inputs
    layouts = _zip_scan_layout(operands[state_count:], scan_input_axes, scan_input_directions)
    scanned = [flip(move_axis(x, axis, 0), [0] if is_reversed else []) for x, axis, is_reversed in layouts]
    for x in scanned:
        node.guards.require_equal(x.shape[0], scanned[0].shape[0], "scan input length is {}, but input 0 has {}")

    def trace_iteration(guards: ShapeGuards, iteration: Value, state: Sequence[Item]) -> LoopBodyResult:
        outputs = require_tensors(body(guards, *state, *(gather(x, [iteration]) for x in scanned)))
        return True, outputs[:state_count], outputs[state_count:]

    state, scan_outputs = build_loop(scanned[0].shape[0], True, operands[:state_count], trace_iteration, node.guards)
    layouts = _zip_scan_layout(scan_outputs, scan_output_axes, scan_output_directions)
    arranged = (map_alternatives(functools.partial(_reorder_scan_output, axis, flag), x) for x, axis, flag in layouts)
    return [*state, *arranged]


def _reorder_scan_output(axis: int, is_reversed: int, x: Value) -> Value:
    return move_axis(flip(x, [0] if is_reversed else []), 0, axis)


def _zip_scan_layout(tensors: Sequence[Any], axes: Sequence[int], directions: Sequence[int]) -> Iterator[Any]:
    zeros = [0] * len(tensors)
    return zip(tensors, axes or zeros, directions or zeros, strict=True)


@operator("Scan", since=8)
def scan_v8(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    node: Node,
) -> list[Item]:
    """Import the opset 8 Scan `node` of `body` over `operands`, with `num_scan_inputs`, `directions` and `lengths`.

    Each batch element is scanned separately. `lengths` must be omitted.
    """
    if lengths is not None:
        raise GraphkilnError(f"sequence_lens is not supported by Scan of opset 8, got {lengths}")
    scan_element = functools.partial(scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    def trace_batch_element(guards: ShapeGuards, iteration: Value, state: Sequence[Item]) -> LoopBodyResult:
        return True, [], scan_element(*(gather(x, [iteration]) for x in operands), node=replace(node, guards=guards))

    return build_loop(operands[0].shape[0], True, [], trace_batch_element, node.guards)[1]
