"""Recurrent layers. Sequences are ``(steps, batch, features)``, and states ``(batch, hidden_size)``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import TypeAlias

from graphkiln.ir import Dim, ShapeGuards, Value, constant
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast, clip, upcast, where
from graphkiln.ops.control import LoopBodyResults, extract_dim, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import matmul
from graphkiln.ops.normalization import LayerNorm
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import flip, narrow, pad, squeeze, transpose, unsqueeze

Activation: TypeAlias = Callable[[Value], Value]

_SIGMOID, _TANH = methodcaller("apply", "sigmoid"), methodcaller("apply", "tanh")
_GATE_NORM_EPSILON = 1e-8


def _apply_linear(x: Value, weight: Value, bias: Value | None) -> Value:
    """Multiply `x` by the transpose of `weight`, and add `bias`."""
    product = matmul(x, transpose(upcast(weight), (1, 0)))
    return product if bias is None else product + upcast(bias)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A recurrent cell. Weights are ``(gates * hidden_size, inputs)`` and biases ``(gates * hidden_size,)``."""

    input_weight: Value
    state_weight: Value
    input_bias: Value | None = None
    state_bias: Value | None = None
    #: The maximum magnitude of the input of a gate's activation.
    gate_clip: float | None = None

    def project_inputs(self, x: Value) -> Value:
        """Return the input projection of the whole sequence `x`, which includes both biases."""
        biases = [upcast(bias) for bias in (self.input_bias, self.state_bias) if bias is not None]
        return _apply_linear(x, self.input_weight, sum(biases[1:], biases[0]) if biases else None)

    def compute_step(self, projected: Value, state: Sequence[Value]) -> list[Value]:
        """Return the state that follows `state` for the `projected` input. Its first tensor is the step's output."""
        raise NotImplementedError

    def get_state_size(self, index: int) -> Dim:
        """Return the last dimension of the state tensor `index`."""
        return self.state_weight.shape[1]

    def _slice_gates(self, x: Value, first: int, count: int = 1, axis: int = -1) -> Value:
        hidden_size = self.state_weight.shape[1]
        return narrow(x, axis, first * hidden_size, count * hidden_size)

    def _clip_gate(self, x: Value) -> Value:
        return x if self.gate_clip is None else clip(x, -self.gate_clip, self.gate_clip)


@dataclass(frozen=True, kw_only=True)
class RnnCell(Cell):
    """An Elman RNN cell."""

    activation: Activation = _TANH

    def compute_step(self, projected: Value, state: Sequence[Value]) -> list[Value]:
        return [self.activation(self._clip_gate(_apply_linear(state[0], self.state_weight, projected)))]


@dataclass(frozen=True, kw_only=True)
class GruCell(Cell):
    """A GRU cell with the gate order update, reset, candidate."""

    gate_activation: Activation = _SIGMOID
    candidate_activation: Activation = _TANH
    #: Whether the reset gate scales the candidate's recurrent projection instead of the state.
    reset_after: bool = False

    def project_inputs(self, x: Value) -> Value:
        return _apply_linear(x, self.input_weight, self.input_bias) if self.reset_after else super().project_inputs(x)

    def compute_step(self, projected: Value, state: Sequence[Value]) -> list[Value]:
        (hidden,) = state
        if self.reset_after:
            recurrent = _apply_linear(hidden, self.state_weight, self.state_bias)
        else:
            recurrent = _apply_linear(hidden, self._slice_gates(self.state_weight, 0, 2, axis=0), None)
        logits = (self._slice_gates(projected, gate) + self._slice_gates(recurrent, gate) for gate in (0, 1))
        update, reset = (self.gate_activation(self._clip_gate(x)) for x in logits)
        if self.reset_after:
            gated_state = reset * self._slice_gates(recurrent, 2)
        else:
            gated_state = _apply_linear(reset * hidden, self._slice_gates(self.state_weight, 2, axis=0), None)
        candidate = self.candidate_activation(self._clip_gate(self._slice_gates(projected, 2) + gated_state))
        return [(1 - update) * candidate + update * hidden]


@dataclass(frozen=True, kw_only=True)
class LstmCell(Cell):
    """An LSTM cell with the gate order input, output, forget, candidate. Its state is the hidden and the cell state."""

    gate_activation: Activation = _SIGMOID
    candidate_activation: Activation = _TANH
    output_activation: Activation = _TANH
    #: The peephole weights of the first three gates.
    peepholes: Value | None = None
    #: Whether the forget gate is one minus the input gate.
    has_coupled_gates: bool = False

    def compute_step(self, projected: Value, state: Sequence[Value]) -> list[Value]:
        hidden, cell = state
        logits = _apply_linear(hidden, self.state_weight, projected)

        def compute_gate(index: int, cell: Value) -> Value:
            logit = self._slice_gates(logits, index)
            if self.peepholes is not None:
                logit += self._slice_gates(upcast(self.peepholes), index) * cell
            return self.gate_activation(self._clip_gate(logit))

        input_gate = compute_gate(0, cell)
        forget_gate = 1 - input_gate if self.has_coupled_gates else compute_gate(2, cell)
        candidate = self.candidate_activation(self._clip_gate(self._slice_gates(logits, 3)))
        cell = forget_gate * cell + input_gate * candidate
        return [compute_gate(1, cell) * self.output_activation(cell), cell]


def _clamp_magnitude(x: Value, limit: float | None) -> Value:
    return x if limit is None else Clamp(-limit, limit)(x)


@dataclass(frozen=True, kw_only=True)
class ProjectedLstmCell(Cell):
    """An LSTM cell with optional projection and layer norms, and the gate order input, forget, candidate, output."""

    activation: Activation
    #: Whether the input gate has no weights, and is one minus the forget gate.
    has_coupled_gates: bool = False
    #: The peephole weights of the input, forget and output gates.
    peepholes: tuple[Value | None, Value | None, Value | None] = (None, None, None)
    #: The weights and the biases of a layer norm on each gate.
    norm: tuple[Value, Value] | None = None
    projection: Value | None = None
    projection_bias: Value | None = None
    cell_clip: float | None = None
    #: Ignored without `projection`.
    projection_clip: float | None = None

    def get_state_size(self, index: int) -> Dim:
        return self.state_weight.shape[0] // (4 - self.has_coupled_gates) if index else self.state_weight.shape[1]

    def compute_step(self, projected: Value, state: Sequence[Value]) -> list[Value]:
        hidden, cell = state
        logits, cell_size = matmul(hidden, transpose(self.state_weight, (1, 0))) + projected, self.get_state_size(1)

        def compute_logit(index: int, peephole: Value | None, cell: Value) -> Value:
            start = (index - self.has_coupled_gates) * cell_size
            logit, *norm = (narrow(x, -1, start, cell_size) for x in (logits, *(self.norm or ())))
            logit = logit if peephole is None else logit + peephole * cell
            return LayerNorm((1,), _GATE_NORM_EPSILON)(logit) * norm[0] + norm[1] if norm else logit

        forget_gate = _SIGMOID(compute_logit(1, self.peepholes[1], cell))
        input_gate = 1 - forget_gate if self.has_coupled_gates else _SIGMOID(compute_logit(0, self.peepholes[0], cell))
        candidate = self.activation(compute_logit(2, None, cell))
        cell = _clamp_magnitude(forget_gate * cell + input_gate * candidate, self.cell_clip)
        hidden = _SIGMOID(compute_logit(3, self.peepholes[2], cell)) * self.activation(cell)
        if self.projection is not None:
            hidden = matmul(hidden, transpose(self.projection, (1, 0)))
            hidden = hidden if self.projection_bias is None else hidden + self.projection_bias
            hidden = _clamp_magnitude(hidden, self.projection_clip)
        return [hidden, cell]


def run_cell(
    cell: Cell, x: Value, initial_state: Sequence[Value | None], lengths: Value | None = None, reverse: bool = False
) -> list[Value]:
    """Apply `cell` to the sequence `x` of `lengths` from `initial_state`, backward if `reverse`.

    Return the outputs of all steps, followed by the final state. None in `initial_state` means zeros. Beyond its entry
    of `lengths`, a batch row keeps its state and outputs zeros.
    """
    step_count, batch = x.shape[:2]
    if lengths is not None and step_count != 1:  # skip the steps beyond the longest row
        step_count = extract_dim(clip(cast(reduce(lengths, "max", None), INT64), 0, step_count), "steps")
    projected = cell.project_inputs(upcast(narrow(x, 0, 0, step_count)))
    first_state = []
    for index, tensor in enumerate(initial_state):
        shape = (batch, cell.get_state_size(index))
        first_state.append(full(shape, 0, projected.dtype) if tensor is None else ensure_shape(upcast(tensor), shape))

    def compute_masked_step(time: Value, inputs: Value, state: Sequence[Value]) -> tuple[list[Value], Value]:
        updated = cell.compute_step(inputs, state)
        if lengths is None:
            return updated, updated[0]
        is_active = unsqueeze(time < cast(ensure_shape(lengths, (batch,)), time.dtype), [1])
        return [where(is_active, *pair) for pair in zip(updated, state, strict=True)], where(is_active, updated[0], 0)

    def build_body(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
        time = step_count - 1 - iteration if reverse else iteration
        updated, output = compute_masked_step(time, gather(projected, [time]), state)
        return True, updated, [output]

    if step_count == 1:
        final_state, output = compute_masked_step(constant(0), squeeze(projected, [0]), first_state)
        outputs = unsqueeze(output, [0])
    else:
        *final_state, outputs = trace_loop(step_count, True, first_state, build_body)
        outputs = flip(outputs, [0]) if reverse else outputs
    outputs = pad(outputs, (0, 0, 0), (x.shape[0] - step_count, 0, 0))
    return [cast(result, x.dtype) for result in (outputs, *final_state)]
