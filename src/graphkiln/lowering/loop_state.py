"""In-place appending to the state of a loop. A concatenation in each iteration would take quadratic time."""

from dataclasses import dataclass

from graphkiln.ir import Concat, Graph, Input, Loop, Result, Value
from graphkiln.ir.value import allocate_serial, assign_origins
from graphkiln.ops.views import concat, move_axis


@dataclass(frozen=True, eq=False)
class AppendingLoop(Loop, kind="appending_loop"):
    """A loop whose body returns, for each state in `appended_axes`, only the rows to append along the first axis."""

    #: The axis of the original state that has been moved to the front.
    appended_axes: dict[int, int]


def _find_appended_axis(body: Graph, index: int) -> int | None:
    """Return the axis along which `body` extends state `index`, or None if that cannot be done in place."""
    state, updated = body.inputs[1 + index], body.outputs[1 + index]
    if not isinstance(updated.op, Concat) or updated.inputs[0] is not state or len(updated.inputs) < 2:
        return None
    keeps_layout_for_readers = updated.op.axis == 0 or body.use_counts[state] == 1
    return updated.op.axis if body.use_counts[updated] == 1 and keeps_layout_for_readers else None


def _rewrite_loop(node: Value, op: Loop) -> Value:
    (body,), since = op.graphs, allocate_serial()
    axes = {index: axis for index in range(op.state_count) if (axis := _find_appended_axis(body, index)) is not None}
    if not axes:
        return node
    operands, results, inputs, outputs = list(node.inputs), list(op.result_types), list(body.inputs), list(body.outputs)
    for index, axis in axes.items():
        updated, rows = outputs[1 + index], outputs[1 + index].inputs[1:]
        outputs[1 + index] = move_axis(concat(rows, axis) if len(rows) > 1 else rows[0], axis, 0)
        assign_origins([outputs[1 + index]], updated.origins, since)
        if axis:
            operands[2 + index] = move_axis(operands[2 + index], axis, 0)
            results[index] = move_axis(inputs[1 + index], axis, 0).type
            inputs[1 + index] = Input("", *results[index])()
    body = body.replace_fields(inputs=inputs, outputs=outputs)
    return AppendingLoop((body,), tuple(results), op.fresh_symbols, op.state_count, axes)(*operands)


def rewrite_appending_loops(graph: Graph) -> Graph:
    """Return `graph` with each loop that concatenates onto its state replaced by an `AppendingLoop`."""

    def rewrite_node(_: Value, node: Value) -> Value:
        if isinstance(node.op, Loop):
            return _rewrite_loop(node, node.op)
        if isinstance(node.op, Result) and isinstance(loop := node.inputs[0].op, AppendingLoop):
            axis = loop.appended_axes.get(node.op.position)
            return move_axis(node.op(*node.inputs), 0, axis) if axis else node
        return node

    return graph.map_nodes(rewrite_node) if any(isinstance(node.op, Loop) for node in graph.nodes) else graph
