"""Detection of causal convolutions, which Winograd convolution would make depend on later inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphkiln.ir import Array, Concat, Conv, Gather, Input, MatMul, Pad, Reindex, Value, dims
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.interpreter import Interpreter
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.ops.quantized_linear import HalfProduct

#: The number of operations through which padding, cropping and biases are traced.
_MAX_SEARCH_DEPTH = 8
_MAX_EVALUATED_INDICES = 1 << 16

Users = Mapping[Value, Sequence[Value]]


def iterate_user_edges(node: Value, users: Users, through_arithmetic: bool) -> Iterator[tuple[Value, Value]]:
    """Yield the edges in `users` on the paths from `node`, which only move data unless `through_arithmetic`.

    Each edge is an operand and its user. The paths keep the element count of `node` and contain no GEMM.
    """
    frontier: Iterable[Value] = [node]
    for _ in range(_MAX_SEARCH_DEPTH):
        edges = [(operand, user) for operand in frontier for user in users.get(operand, ())]
        yield from edges
        frontier = {
            user
            for operand, user in edges
            if user.size == operand.size
            and (user.op.is_data_movement or through_arithmetic)
            and not isinstance(user.op, (Conv, MatMul, HalfProduct))
        }


def is_causal(op: Conv, node: Value, users: Users) -> bool:
    """Return whether the convolution `node` of `op` may be causal along some axis, given the graph's `users`.

    That is the case with one-sided padding, by `op` or before it, and with padding at both ends if the result is
    cropped on one side. A fully padded sequence, such as a lowered transposed convolution, is causal unless cropped.
    """
    x, weight = node.inputs
    is_sequence = sum(size != 1 for size in weight.shape[2:]) == 1
    paddings = list(enumerate(zip(op.before, op.after, op.dilations, strict=True), 2))
    for axis, (before, after, dilation) in paddings[-2:]:  # no transform mixes the planes of a volume
        span = (weight.shape[axis] - 1) * dilation
        is_centered = all(dims.is_always_le(1, side) and dims.is_always_le(side + 1, span) for side in (before, after))
        if span == 0 or is_centered:
            continue
        if dims.is_always_le(before + 1, after):  # it looks ahead, as an even window does under "same" padding
            continue
        if before != after:
            return True
        if before == 0:
            # An unpadded sequence may have its history prepended, as in a streaming model.
            is_symmetric = _is_padded_symmetrically(x, x.shape[axis])
            if is_symmetric is False or (is_symmetric is None and is_sequence):
                return True
            if is_symmetric and _is_cropped_on_one_side(node, users):
                return True
        elif before != span or _is_cropped_on_one_side(node, users):
            return True
        if before == span and is_sequence and not _is_cropped_at_start(node, users):
            return True
    return False


def _is_padded_symmetrically(x: Value, length: dims.Dim) -> bool | None:
    """Return whether the axis of `x` that has `length` was padded equally at both ends; None if it was not padded.

    Several axes may have that length, so the search continues past symmetric padding. It also continues through
    unpadded convolutions, since a stack of them may be padded once for all.
    """
    is_symmetric, is_past_layer = None, False
    for _ in range(_MAX_SEARCH_DEPTH):
        op, operands = x.op, [operand for operand in x.inputs if not operand.is_constant_foldable]
        if isinstance(op, (Conv, MatMul, HalfProduct)):
            if is_symmetric or not isinstance(op, Conv) or length not in x.shape[2:]:
                break
            axis = x.shape.index(length, 2)
            before, after = op.before[axis - 2], op.after[axis - 2]
            if (before, after) != (0, 0):
                return None if dims.is_always_le(before, after) else False
            x, length, is_past_layer = x.inputs[0], x.inputs[0].shape[axis], True
            continue
        if paddings := _find_padding_symmetries(x, length):
            if not all(paddings):
                return False
            is_symmetric = True
        if not (operands := [operand for operand in operands if length in operand.shape]):
            break
        x = max(operands, key=lambda operand: get_size_hint(operand.size))
    return None if is_past_layer else is_symmetric  # an earlier layer's symmetric padding says nothing of this one


def _find_padding_symmetries(x: Value, length: dims.Dim) -> list[bool]:
    """Return, for each axis that the node `x` pads to `length`, whether it pads both ends equally."""
    op = x.op
    if isinstance(op, Pad):
        sides = zip(op.before, op.after, x.shape, strict=True)
        return [before == after for before, after, size in sides if size == length and (before, after) != (0, 0)]
    if isinstance(op, Concat) and x.shape[op.axis] == length:
        return [len(x.inputs) == 3 and x.inputs[0].shape == x.inputs[2].shape]
    if isinstance(op, Gather):
        return [_is_mirror_symmetric(indices) for indices in x.inputs[1:] if length in indices.shape]
    return []


def _is_mirror_symmetric(indices: Value) -> bool:
    """Return whether `indices` depend on no data and are symmetric at the size hints of their shape."""
    nodes = list_post_order([indices], lambda node: node.inputs, set())
    if any(isinstance(node.op, Input) or node.op.get_subgraphs() for node in nodes):
        return False
    interpreter = Interpreter()
    arrays: dict[Value, Array] = {}
    symbols = dims.collect_symbols(*(size for node in nodes for size in (*node.shape, *node.op.get_dim_attributes())))
    interpreter.symbol_values = {symbol: get_size_hint(symbol) for symbol in symbols}
    if any(interpreter.evaluate_dim(node.size) > _MAX_EVALUATED_INDICES for node in nodes):
        return False
    for node in nodes:
        arrays[node] = interpreter.evaluate_node(node, [arrays[operand] for operand in node.inputs])
    return len(np.unique(arrays[indices] + np.flip(arrays[indices]))) == 1


def _is_cropped_on_one_side(node: Value, users: Users) -> bool:
    for operand, user in iterate_user_edges(node, users, through_arithmetic=True):
        if user.size != operand.size and isinstance(user.op, Reindex) and not any(x != 0 for x in user.op.starts):
            return True
        if isinstance(user.op, Pad) and user.op.before != user.op.after:
            return True
    return False


def _is_cropped_at_start(node: Value, users: Users) -> bool:
    return any(
        (isinstance(user.op, Reindex) and any(start != 0 for start in user.op.starts))
        or (isinstance(user.op, Pad) and any(amount != 0 for amount in user.op.before))
        for _, user in iterate_user_edges(node, users, through_arithmetic=True)
    )
