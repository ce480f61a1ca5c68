"""LSTM and GRU operators. MindSpore exports its other recurrent layers as individual time steps."""

import functools
from collections.abc import Callable, Sequence

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.mindspore.registry import Node, lite, mindir
from graphkiln.ir import Value
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.recurrent import Cell, GruCell, LstmCell, run_cell
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import concat, move_axis, narrow, reshape, slice_axis, split_axis, squeeze, stack

#: MindSpore's gate index for each gate of `LstmCell`: input, output, forget and candidate.
_GATE_ORDER = (0, 3, 1, 2)


def _select_direction(x: Value, direction: int) -> Value:
    return squeeze(slice_axis(x, 0, direction, direction + 1), [0])


def _run_layer(
    cell_class: Callable[..., Cell], x: Value, weights: Sequence[Value], bias: Value | None, states: Sequence[Value]
) -> tuple[Value, ...]:
    """Run a `cell_class` layer with `weights` and `bias` over `x` from `states`, and return outputs and final states.

    The outputs have shape ``(steps, directions, batch, hidden)``. The first axis of `weights`, `bias` and the initial
    `states` is the direction.
    """
    direction_count, gate_rows, _ = weights[0].shape
    results = []
    for direction in range(int(direction_count)):
        select = functools.partial(_select_direction, direction=direction)
        bias_sum = None if bias is None else reduce(reshape(select(bias), (-1, gate_rows)), "add", [0], keepdims=False)
        state_weight = ensure_shape(select(weights[1]), (gate_rows, weights[1].shape[2]))
        cell = cell_class(input_weight=select(weights[0]), state_weight=state_weight, input_bias=bias_sum)
        results.append(run_cell(cell, x, list(map(select, states)), reverse=direction == 1))
    outputs, *final_states = zip(*results, strict=True)
    return stack(outputs, 1), *(stack(state, 0) for state in final_states)


@mindir("LSTM")
def import_packed_lstm(
    x: Value,
    hidden_state: Value,
    cell_state: Value,
    parameters: Value,
    *,
    bidirectional: bool,
    num_layers: int,
    proj_size: int = 0,
    node: Node,
) -> tuple[Value, ...]:
    """Run the LSTM `node` with `parameters` over `x` from `hidden_state` and `cell_state`, optionally `bidirectional`.

    `num_layers` must be 1 and `proj_size` 0. The vector `parameters` holds all weights, followed by the biases. A CPU
    export has one bias, and stores the input weights of both directions first. A GPU export has two biases, and stores
    all weights of one direction first.
    """
    if num_layers > 1 or proj_size:
        raise GraphkilnError(f"LSTM requires num_layers=1 and proj_size=0, got {num_layers=} and {proj_size=}")
    directions, hidden_size, input_size = 1 + bidirectional, hidden_state.shape[-1], x.shape[2]
    gate_rows, parameters = 4 * hidden_size, reshape(parameters, (-1,))
    weight_count = directions * gate_rows * (input_size + hidden_size)
    matrices, biases = split_axis(parameters, 0, [weight_count, parameters.size - weight_count], node.guards)
    block_count = directions if biases.size == 2 * directions * gate_rows else 1
    lengths = [directions // block_count * gate_rows * columns for columns in (input_size, hidden_size)]
    parts = split_axis(reshape(matrices, (block_count, -1)), 1, lengths, node.guards)

    def reorder_gates(packed: Value) -> Value:
        return concat([narrow(packed, -2, gate * hidden_size, hidden_size) for gate in _GATE_ORDER], -2)

    weights = [reorder_gates(reshape(part, (directions, gate_rows, -1))) for part in parts]
    bias = None if biases.size == 0 else reorder_gates(reshape(biases, (directions, -1, gate_rows, 1)))
    outputs, *states = _run_layer(LstmCell, x, weights, bias, [hidden_state, cell_state])
    return reshape(move_axis(outputs, 1, 2), (*x.shape[:2], directions * hidden_size)), *states


@lite("LSTM")
def import_lite_lstm(
    x: Value,
    *operands: Value,
    bidirectional: bool,
    num_layers: int,
    zoneout_cell: float,
    zoneout_hidden: float,
    proj_size: int,
    node: Node,
) -> tuple[Value, ...]:
    """Run the LSTM `node` over `x` with the weights and states in `operands`, in both directions if `bidirectional`.

    `operands` are the three of `import_packed_lstm`, which also receives `num_layers` and `proj_size`, or ONNX's
    weights, bias and states. `zoneout_cell` and `zoneout_hidden` must be 0.
    """
    if zoneout_cell or zoneout_hidden:
        raise GraphkilnError(f"LSTM zoneout must be 0, got {zoneout_cell=} and {zoneout_hidden=}")
    if len(operands) == 3:
        return import_packed_lstm(
            x, *operands, bidirectional=bidirectional, num_layers=num_layers, proj_size=proj_size, node=node
        )
    input_weight, state_weight, bias, hidden_state, cell_state = operands
    return _run_layer(LstmCell, x, [input_weight, state_weight], bias, [hidden_state, cell_state])


@lite("GRU")
def gru(x: Value, input_weight: Value, state_weight: Value, bias: Value, hidden_state: Value) -> tuple[Value, ...]:
    return _run_layer(GruCell, x, [input_weight, state_weight], bias, [hidden_state])
