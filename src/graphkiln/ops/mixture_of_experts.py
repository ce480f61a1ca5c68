"""Mixture of experts."""

from collections.abc import Callable, Sequence

from graphkiln.ir import ShapeGuards, Value
from graphkiln.ops.control import LoopBodyResults, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import flatnonzero
from graphkiln.ops.views import unsqueeze


def mix_experts(tokens: Value, weights: Value, apply_expert: Callable[[Value, Value], Value]) -> Value:
    """Return the sum over the experts of `apply_expert` on `tokens`, weighted by `weights`.

    The call is ``apply_expert(index, tokens)``. `tokens` is ``(token_count, hidden_size)`` and `weights` is
    ``(token_count, expert_count)``. An expert is applied only to the tokens whose weight for it is not 0, so an expert
    without tokens is skipped.
    """
    is_routed = ~(weights.apply("abs") <= 0)
    active_experts = flatnonzero(reduce(is_routed, "max", [0]))

    def add_expert(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
        expert = gather(active_experts, [iteration])
        rows = flatnonzero(gather(is_routed, [expert], 1))
        outputs = apply_expert(expert, gather(tokens, [rows])) * unsqueeze(gather(weights, [rows, expert]), [1])
        return True, [scatter(state[0], outputs, [rows], combine="add")], []

    return trace_loop(active_experts.shape[0], True, [full(tokens.shape, 0, tokens.dtype)], add_expert)[0]
