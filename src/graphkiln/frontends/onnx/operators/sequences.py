"""The sequence and optional operators, which are resolved during import."""

from collections.abc import Sequence
from typing import Any

from graphkiln import limits
from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import convert_to_dim
from graphkiln.frontends.common.tagged_unions import require_first_alternative
from graphkiln.frontends.onnx import containers
from graphkiln.frontends.onnx.containers import Item, RaggedSequence, StackedSequence, StaticSequence, TensorSequence
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.translator import Subgraph
from graphkiln.ir import Dim, Reindex, ShapeGuards, Value, constant, dims, dtypes
from graphkiln.ops import views
from graphkiln.ops.indexing import gather
from graphkiln.ops.reductions import reduce, scan
from graphkiln.ops.views import concat, move_axis, narrow, normalize_axis, reshape


def _resolve_position(position: Value | None, default: int, items: Sequence[Value], extra_count: int = 0) -> int:
    """Return `position`, or `default` if omitted, as a non-negative index below ``len(items) + extra_count``."""
    (index,) = [default] if position is None else operands.require_constant_ints(position, "position")
    if not -len(items) <= index < len(items) + extra_count:
        raise ShapeError(f"position {index} is out of range for a sequence of {len(items)} tensors")
    return index + len(items) if index < 0 else index


def _create_sequence(tensors: Sequence[Value]) -> StaticSequence:
    is_uniform = len({x.type for x in tensors}) == 1
    return StaticSequence(tuple(tensors)).cache_stack(views.stack(tensors, 0) if is_uniform else None)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> StaticSequence:
    return StaticSequence(())


@operator("SequenceConstruct")
def sequence_construct(*tensors: Value) -> StaticSequence:
    return _create_sequence(tensors)


@operator("SequenceLength", accepts_containers=True)
def sequence_length(sequence: TensorSequence) -> Value:
    return constant(sequence.length, dtypes.INT64)


@operator("SequenceAt", accepts_containers=True)
def sequence_at(sequence: TensorSequence, position: Value, *, node: Node) -> Value:
    if isinstance(sequence, RaggedSequence):
        values, offsets, axis = sequence.values, sequence.offsets, sequence.axis
        starts, ends = (narrow(offsets, 0, first, sequence.length) for first in (0, 1))
        start, count = (convert_to_dim(gather(x, [reshape(position, ())]), "size") for x in (starts, ends - starts))
        node.guards.require_at_least(values.shape[axis], start + count, "input_sequence has extent {}, below offset {}")
        return narrow(values, axis, start, count)
    if isinstance(sequence, StaticSequence) and operands.is_constant_operand(position):
        return sequence.items[_resolve_position(position, 0, sequence.items)]
    return gather(sequence.tensor, [reshape(position, ())])


@operator("SequenceInsert", accepts_containers=True)
def sequence_insert(
    sequence: TensorSequence, tensor: Value, position: Value | None = None, *, node: Node
) -> TensorSequence:
    if isinstance(sequence, StackedSequence) and position is None:
        return StackedSequence(concat([sequence.tensor, views.unsqueeze(tensor, [0])], 0))
    if isinstance(sequence, RaggedSequence) and position is None:
        # The first tensor determines the sizes along the other axes.
        shape, count = list(sequence.values.shape), sequence.length
        for axis, (old_size, new_size) in enumerate(zip(sequence.values.shape, tensor.shape, strict=True)):
            if axis != sequence.axis:
                message = f"input_sequence has dimension {{}} along axis {axis}, but tensor has {{}}"
                difference = dims.minimum(count, 1) * (old_size - new_size)
                node.guards.require_equal(difference, 0, message, old_size, new_size)
                shape[axis] = new_size
        values = concat([reshape(sequence.values, shape), tensor], sequence.axis)
        end = constant([values.shape[sequence.axis]], dtypes.INT64)
        return RaggedSequence(values, concat([sequence.offsets, end], 0), sequence.axis)
    items = sequence.items
    index = _resolve_position(position, len(items), items, extra_count=1)
    return StaticSequence((*items[:index], tensor, *items[index:]))


@operator("SequenceErase", accepts_containers=True)
def sequence_erase(sequence: TensorSequence, position: Value | None = None) -> StaticSequence:
    items = sequence.items
    index = _resolve_position(position, -1, items)
    return StaticSequence((*items[:index], *items[index + 1 :]))


def _stack_parts(x: Value, axis: int, count: Dim, part_size: Dim) -> Value:
    return move_axis(reshape(x, (*x.shape[:axis], count, part_size, *x.shape[axis + 1 :])), axis, 0)


def _split_by_lengths(x: Value, lengths: Value, axis: int, guards: ShapeGuards) -> TensorSequence:
    """Split `axis` of `x` into parts of `lengths`, whose count may be dynamic, and add the checks to `guards`."""
    count = lengths.size
    if isinstance(count, int):
        return _create_sequence(views.split_axis(x, axis, operands.convert_to_dims(lengths, "split"), guards))
    if isinstance(lengths.op, Reindex) and lengths.inputs[0].size == 1:
        # One length repeated, as in PyTorch's repeat_interleave. All the tensors then have one shape.
        part_size = convert_to_dim(lengths.inputs[0], "split")
        return StackedSequence(_stack_parts(x, axis, count, part_size))
    lengths = operands.cast_to_int64_vector(lengths)
    padded = views.pad(lengths, [1], [0])
    min_size, total = (convert_to_dim(reduce(padded, combine, [0]), "split") for combine in ("min", "add"))
    guards.require_equal(min_size, 0, "split must not be negative, got {}", min_size)
    guards.require_equal(total, x.shape[axis], "split sums to {}, but the input dimension is {}")
    return RaggedSequence(x, scan(padded, "add", 0), axis)


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1, node: Node
) -> TensorSequence:
    axis = normalize_axis(axis, x.rank)
    if split is not None and split.rank:
        return _split_by_lengths(x, split, axis, node.guards)
    total, part_size = x.shape[axis], 1 if split is None else convert_to_dim(split, "split", low=1)
    node.guards.require_at_least(part_size, 1, "split must be positive, got {}", part_size)
    drops_axis = split is None and not keepdims

    def build_stack() -> Value:
        count = dims.floordiv(total, part_size)
        return move_axis(x, axis, 0) if drops_axis else _stack_parts(x, axis, count, part_size)

    if isinstance(total, int) and isinstance(part_size, int):
        limits.count_nodes(total // part_size)
        sizes = [min(part_size, total - start) for start in range(0, total, part_size)]
        parts = views.split_axis(x, axis, sizes, node.guards)
        items = tuple(views.squeeze(part, [axis]) if drops_axis else part for part in parts)
        return StaticSequence(items).cache_stack(build_stack() if items and total % part_size == 0 else None)
    node.guards.require_equal(total % part_size, 0, "dimension {} is not a multiple of split={}", total, part_size)
    return StackedSequence(build_stack())


@operator("ConcatFromSequence", accepts_containers=True)
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    if new_axis:
        return move_axis(sequence.tensor, 0, axis)
    if isinstance(sequence, RaggedSequence) and normalize_axis(axis, sequence.values.rank) == sequence.axis:
        return sequence.values
    if isinstance(sequence, StaticSequence) and sequence.items:
        return concat(sequence.items, axis)
    count, *shape = sequence.tensor.shape
    axis = normalize_axis(axis, len(shape))
    shape[axis] *= count
    return reshape(move_axis(sequence.tensor, 0, axis), shape)


@operator("SequenceMap", accepts_containers=True)
def sequence_map(
    first: TensorSequence, *others: Value | TensorSequence, body: Subgraph, node: Node
) -> list[StaticSequence]:
    columns = [[x] * len(first.items) if isinstance(x, Value) else x.items for x in (first, *others)]
    iterations = (containers.require_tensors(body(node.guards, *inputs)) for inputs in zip(*columns, strict=True))
    results = [[require_first_alternative(x, node.guards) for x in outputs] for outputs in iterations]
    return [StaticSequence(tuple(outputs[index] for outputs in results)) for index in range(len(node.outputs))]


@operator("Optional", accepts_containers=True)
def optional(item: Item | None = None, *, type: Any = None) -> Item:
    return containers.EmptyOptional() if item is None else item


@operator("OptionalHasElement", accepts_containers=True)
def optional_has_element(item: Item | None = None) -> Value:
    return constant(item is not None and not isinstance(item, containers.EmptyOptional))


@operator("OptionalGetElement", accepts_containers=True)
def optional_get_element(item: Item) -> Item:
    if isinstance(item, containers.EmptyOptional):
        raise ShapeError("the input of OptionalGetElement is an empty optional")
    return item
