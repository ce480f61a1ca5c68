"""Recurrent operators, whose state is in variable tensors among their inputs."""

from collections.abc import Sequence
from typing import TypeAlias

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.tflite.operators.activations import get_activation
from graphkiln.frontends.tflite.operators.indexing import matrix_diag
from graphkiln.frontends.tflite.quantization import dequantize_bias
from graphkiln.frontends.tflite.registry import Node, QuantMode, StateMode, operator
from graphkiln.ir import Value
from graphkiln.ops.linear import matmul
from graphkiln.ops.recurrent import Cell, ProjectedLstmCell, RnnCell, run_cell
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import concat, move_axis, reshape, slice_axis, squeeze, transpose, unsqueeze

Operands: TypeAlias = Sequence[Value | None]

#: The number of inputs that hold the parameters of one LSTM direction.
_LSTM_WEIGHT_COUNT = 17
#: The input indices of the output state and the cell state of a unidirectional LSTM.
_LSTM_STATE_INDICES = (18, 19)
#: The quantization scale of the layer-normalized values in an integer LSTM.
_LAYER_NORM_SCALE = 2**-10


def _drop_omitted_inputs(operands: Operands) -> list[Value]:
    return [x for x in operands if x is not None]


def _create_lstm_cell(weights: Operands, norms: Operands, activation: int, cell_clip: float, proj_clip: float) -> Cell:
    """Return an LSTM cell with `weights`, layer norm coefficients `norms`, `activation`, `cell_clip` and `proj_clip`.

    `norms` is optional. `weights` holds 4 input weights, 4 recurrent weights, 3 peepholes, 4 biases, and the projection
    weight and bias.
    """
    recurrent_weights = [matrix_diag(x) if x.rank == 1 else x for x in _drop_omitted_inputs(weights[4:8])]
    biases, coefficients = concat(_drop_omitted_inputs(weights[11:15]), 0), _drop_omitted_inputs(norms)
    return ProjectedLstmCell(
        input_weight=concat(_drop_omitted_inputs(weights[:4]), 0),
        state_weight=concat(recurrent_weights, 0),
        input_bias=None if coefficients else biases,
        norm=(concat(coefficients, 0), biases) if coefficients else None,
        has_coupled_gates=weights[0] is None,
        peepholes=(weights[8], weights[9], weights[10]),
        projection=weights[15],
        projection_bias=weights[16],
        activation=get_activation(activation),
        cell_clip=cell_clip if cell_clip > 0 else None,
        projection_clip=proj_clip if proj_clip > 0 else None,
    )


def _dequantize_lstm_biases(inputs: Operands, node: Node) -> Operands:
    """Return the weights among the `inputs` of the unidirectional LSTM `node`, with their integer biases dequantized.

    A gate bias has the scale of the gate's layer norm if there is one, and otherwise that of its input matmul.
    """
    operands = list(inputs)
    for gate in range(4):
        if (bias := operands[12 + gate]) is None:
            continue
        if _drop_omitted_inputs(inputs[20:]):
            operands[12 + gate] = dequantize_bias(bias, [node.inputs[20 + gate]], _LAYER_NORM_SCALE)
        else:
            operands[12 + gate] = dequantize_bias(bias, [node.inputs[0], node.inputs[1 + gate]])
    # With 16-bit gates there are five intermediates, and the last is the input of the projection.
    if (bias := operands[17]) is not None and len(node.intermediates) == 5:
        operands[17] = dequantize_bias(bias, [node.intermediates[4], node.inputs[16]])
    return operands[1 : 1 + _LSTM_WEIGHT_COUNT]


def _create_rnn_cell(weights: Operands, activation: int) -> Cell:
    weight, state_weight, bias = _drop_omitted_inputs(weights)
    function = get_activation(activation)
    return RnnCell(input_weight=weight, state_weight=state_weight, input_bias=bias, activation=function)


def _run_sequence(
    cell: Cell, inputs: Operands, state_indices: Sequence[int], time_major: bool, node: Node, reverse: bool = False
) -> Value:
    """Run `cell` over the sequence in `inputs` with `time_major` and `reverse`, updating `state_indices` of `node`.

    The sequence is ``inputs[0]``, and `state_indices` are the indices of the state tensors in `inputs`.
    """
    if (x := inputs[0]) is None or x.rank != 3:
        raise ShapeError(f"input 0 (the sequence) must be a tensor of rank 3, got {x}")
    x = x if time_major else move_axis(x, 1, 0)
    states = [inputs[index] for index in state_indices]
    initial_states = [None if state is None else reshape(state, (x.shape[1], -1)) for state in states]
    outputs, *final_states = run_cell(cell, x, initial_states, reverse=reverse)
    for index, state, final_state in zip(state_indices, states, final_states, strict=True):
        node.state_updates[index] = final_state if state is None else reshape(final_state, state.shape)
    return outputs if time_major else move_axis(outputs, 0, 1)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", mode=QuantMode.HYBRID, state=StateMode.RESET)
def unidirectional_sequence_lstm(
    *inputs: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    node: Node,
) -> Value:
    weights = _dequantize_lstm_biases(inputs, node)
    cell = _create_lstm_cell(weights, inputs[20:], fused_activation_function, cell_clip, proj_clip)
    return _run_sequence(cell, inputs, _LSTM_STATE_INDICES, time_major, node)


@operator("LSTM", mode=QuantMode.HYBRID, state=StateMode.EXPOSED)
def lstm(
    x: Value,
    *others: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    kernel_type: int,
    node: Node,
) -> Value:
    if kernel_type:
        raise GraphkilnError(f"LSTM kernel_type={kernel_type} is not supported, only 0 (FULL)")
    weights = _dequantize_lstm_biases([x, *others], node)
    cell = _create_lstm_cell(weights, others[_LSTM_WEIGHT_COUNT + 2 :], fused_activation_function, cell_clip, proj_clip)
    return squeeze(_run_sequence(cell, [unsqueeze(x, [0]), *others], _LSTM_STATE_INDICES, True, node), [0])


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", mode=QuantMode.HYBRID, state=StateMode.RESET)
def unidirectional_rnn(*inputs: Value | None, fused_activation_function: int, time_major: bool, node: Node) -> Value:
    return _run_sequence(_create_rnn_cell(inputs[1:4], fused_activation_function), inputs, [4], time_major, node)


@operator("RNN", mode=QuantMode.HYBRID, state=StateMode.EXPOSED)
def rnn(x: Value, *others: Value | None, fused_activation_function: int, node: Node) -> Value:
    cell = _create_rnn_cell(others[:3], fused_activation_function)
    return squeeze(_run_sequence(cell, [unsqueeze(x, [0]), *others], [4], True, node), [0])


def _run_bidirectional_layer(
    cells: Sequence[Cell],
    inputs: Operands,
    state_indices: Sequence[Sequence[int]],
    auxiliary: Operands,
    time_major: bool,
    merge_outputs: bool,
    node: Node,
) -> list[Value]:
    """Run both `cells` of `node` over `inputs` and `auxiliary` with `state_indices`, `time_major` and `merge_outputs`.

    `cells` holds the forward and the backward cell, and the sequence is ``inputs[0]``. `auxiliary` holds a second
    sequence and its weights. Without weights, that sequence is the backward cell's input.
    """
    second_input, *weights = [None if x is None or x.size == 0 else x for x in auxiliary] or [None]
    if auxiliary_weights := _drop_omitted_inputs(weights):
        raise GraphkilnError(f"auxiliary input weights are not supported, got {len(auxiliary_weights)} tensors")
    forward = _run_sequence(cells[0], inputs, state_indices[0], time_major, node)
    backward_inputs = [second_input or inputs[0], *inputs[1:]]
    backward = _run_sequence(cells[1], backward_inputs, state_indices[1], time_major, node, reverse=True)
    return [concat([forward, backward], 2)] if merge_outputs else [forward, backward]


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", mode=QuantMode.HYBRID, state=StateMode.RESET)
def bidirectional_sequence_lstm(
    *inputs: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
    node: Node,
) -> list[Value]:
    directions = (inputs[start : start + _LSTM_WEIGHT_COUNT] for start in (1, 1 + _LSTM_WEIGHT_COUNT))
    cells = [_create_lstm_cell(weights, (), fused_activation_function, cell_clip, proj_clip) for weights in directions]
    return _run_bidirectional_layer(cells, inputs, [(35, 36), (37, 38)], inputs[39:], time_major, merge_outputs, node)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", mode=QuantMode.HYBRID, state=StateMode.RESET)
def bidirectional_sequence_rnn(
    *inputs: Value | None, fused_activation_function: int, merge_outputs: bool, time_major: bool, node: Node
) -> list[Value]:
    cells = [_create_rnn_cell(weights, fused_activation_function) for weights in (inputs[1:4], inputs[5:8])]
    return _run_bidirectional_layer(cells, inputs, [[4], [8]], inputs[9:], time_major, merge_outputs, node)


@operator("SVDF", mode=QuantMode.HYBRID, state=StateMode.EXPOSED)
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    fused_activation_function: int,
    node: Node,
) -> Value:
    """Apply the SVDF `node` of `rank` to `x` and `state`, with `feature_weights`, `time_weights` and `bias`.

    The features of `x` are appended to the history in `state`, and the history is summed weighted by `time_weights`.
    `fused_activation_function` is applied to the result.
    """
    batch, (filter_count, memory_size) = x.shape[0], time_weights.shape
    features = unsqueeze(matmul(x, transpose(feature_weights, (1, 0))), [2])
    history = concat([slice_axis(reshape(state, (batch, filter_count, memory_size)), 2, 1, None), features], 2)
    node.state_updates[4] = reshape(history, state.shape)
    weighted = reshape(history * time_weights, (batch, filter_count // rank, rank * memory_size))
    result = reduce(weighted, "add", [2], keepdims=False)
    if bias is not None:
        result += dequantize_bias(bias, [node.inputs[2], node.inputs[4]])
    return get_activation(fused_activation_function)(result)
