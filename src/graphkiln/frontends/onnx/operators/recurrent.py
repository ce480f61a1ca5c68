"""The recurrent operators RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.operators.activations import parse_activation
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir import Value
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.recurrent import Activation, Cell, GruCell, LstmCell, RnnCell, run_cell
from graphkiln.ops.views import move_axis, narrow, slice_axis, squeeze, stack

#: For each value of `direction`, whether each of its passes runs in reverse.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _select_direction(x: Value, index: int) -> Value:
    return squeeze(slice_axis(x, 0, index, index + 1), [0])


def _build_layer(
    create_cell: Callable[..., Cell],
    gate_count: int,
    default_activations: Sequence[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    *initial_states: Value | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    """Build a recurrent layer of `create_cell` cells over `x`, with `w`, `r`, `bias`, `lengths` and `initial_states`.

    Return the output sequence and the final states. A cell has `gate_count` gates, and uses `default_activations` if
    `activations` is empty. The keyword parameters are the operator's attributes. `create_cell` receives the index of a
    direction and its activations, and by keyword the fields of `Cell`.
    """
    reversals = parse_enum("direction", direction, _DIRECTIONS)
    count, activation_count = len(reversals), len(default_activations)
    names = activations or [*default_activations] * count
    if not x.rank == w.rank == r.rank == 3:
        raise ShapeError(f"X, W and R must have rank 3, got ranks {x.rank}, {w.rank} and {r.rank}")
    if len(names) < count * activation_count:
        raise ShapeError(f"{direction=} requires {count * activation_count} activations, got {activations}")
    attribute_values = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [parse_activation(name, attribute_values) for name in names]
    state_size = hidden_size or r.shape[2]
    row_count = gate_count * state_size
    w, r = ensure_shape(w, (count, row_count, w.shape[2])), ensure_shape(r, (count, row_count, state_size))
    results = []
    for index, is_reversed in enumerate(reversals):
        input_bias = state_bias = None
        if bias is not None:
            biases = _select_direction(ensure_shape(bias, (count, 2 * row_count)), index)
            input_bias, state_bias = (narrow(biases, 0, start, row_count) for start in (0, row_count))
        weights = {"input_weight": _select_direction(w, index), "state_weight": _select_direction(r, index)}
        selected = functions[index * activation_count :][:activation_count]
        cell = create_cell(index, selected, input_bias=input_bias, state_bias=state_bias, gate_clip=clip, **weights)
        states = [None if s is None else _select_direction(move_axis(s, layout, 0), index) for s in initial_states]
        results.append(run_cell(cell, move_axis(x, layout, 0), states, lengths, is_reversed))
    outputs, *final_states = zip(*results, strict=True)
    sequence = stack(outputs, 1)
    return [move_axis(sequence, 2, 0) if layout else sequence, *(stack(state, layout) for state in final_states)]


def _pad_inputs(inputs: Sequence[Value | None], count: int) -> list[Any]:
    """Return `inputs` padded to `count` with None for the omitted optional inputs."""
    return [*inputs, *[None] * (count - len(inputs))]


@operator("RNN", since=7)
def rnn(*inputs: Value | None, **attributes: Any) -> list[Value]:
    def create_cell(direction: int, functions: Sequence[Activation], **fields: Any) -> Cell:
        return RnnCell(activation=functions[0], **fields)

    return _build_layer(create_cell, 1, ["Tanh"], *_pad_inputs(inputs, 6), **attributes)


@operator("GRU", since=7)
def gru(*inputs: Value | None, linear_before_reset: int = 0, **attributes: Any) -> list[Value]:
    def create_cell(direction: int, functions: Sequence[Activation], **fields: Any) -> Cell:
        fields["gate_activation"], fields["candidate_activation"] = functions
        return GruCell(reset_after=bool(linear_before_reset), **fields)

    return _build_layer(create_cell, 3, ["Sigmoid", "Tanh"], *_pad_inputs(inputs, 6), **attributes)


@operator("LSTM", since=7)
def lstm(*inputs: Value | None, input_forget: int = 0, **attributes: Any) -> list[Value]:
    *common, peepholes = _pad_inputs(inputs, 8)

    def create_cell(direction: int, functions: Sequence[Activation], **fields: Any) -> Cell:
        fields["gate_activation"], fields["candidate_activation"], fields["output_activation"] = functions
        if peepholes is not None:
            state_size = fields["state_weight"].shape[1]
            fields["peepholes"] = ensure_shape(_select_direction(peepholes, direction), (3 * state_size,))
        return LstmCell(has_coupled_gates=bool(input_forget), **fields)

    return _build_layer(create_cell, 4, ["Sigmoid", "Tanh", "Tanh"], *common, **attributes)
