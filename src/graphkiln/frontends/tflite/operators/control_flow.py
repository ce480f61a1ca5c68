"""Control flow operators, which call subgraphs."""

from collections.abc import Sequence

from graphkiln.frontends.common.specialization import resolve_condition
from graphkiln.frontends.common.tagged_unions import DynamicTensor, LoopBodyResult, build_loop
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import ShapeGuards, Value, dtypes

_UNBOUNDED_TRIP_COUNT = int(dtypes.get_value_range(dtypes.INT64)[1])


@operator("IF", mode=QuantMode.RAW)
def import_if(
    condition: Value, *arguments: Value, then_subgraph_index: int, else_subgraph_index: int, node: Node
) -> list[DynamicTensor]:
    subgraph_index = then_subgraph_index if resolve_condition(condition) else else_subgraph_index
    return node.call_subgraph(subgraph_index, arguments, node.guards)


@operator("WHILE", mode=QuantMode.RAW)
def import_while(*inputs: Value, cond_subgraph_index: int, body_subgraph_index: int, node: Node) -> list[DynamicTensor]:
    """Build the loop of `node` over `inputs` from the subgraphs at `cond_subgraph_index` and `body_subgraph_index`.

    The loop state is the subset of `inputs` that the body modifies. TFLite passes weights as loop-invariant variables.
    Excluding them from the state keeps them constant.
    """
    state_indices = [index for index in range(len(inputs)) if not node.is_passthrough(body_subgraph_index, index)]

    def merge_invariants(state: Sequence[DynamicTensor]) -> list[DynamicTensor]:
        updated = dict(zip(state_indices, state, strict=True))
        return [updated.get(index, x) for index, x in enumerate(inputs)]

    def build_condition(state: Sequence[DynamicTensor], guards: ShapeGuards) -> DynamicTensor:
        (condition,) = node.call_subgraph(cond_subgraph_index, merge_invariants(state), guards)
        return condition

    def build_body(guards: ShapeGuards, _: Value, state: Sequence[DynamicTensor]) -> LoopBodyResult:
        results = node.call_subgraph(body_subgraph_index, merge_invariants(state), guards)
        next_state = [results[index] for index in state_indices]
        return build_condition(next_state, guards), next_state, []

    initial_state = [inputs[index] for index in state_indices]
    condition = build_condition(initial_state, node.guards)
    return merge_invariants(build_loop(_UNBOUNDED_TRIP_COUNT, condition, initial_state, build_body, node.guards)[0])


@operator("STABLEHLO_COMPOSITE", mode=QuantMode.RAW)
def stablehlo_composite(*arguments: Value, decomposition_subgraph_index: int, node: Node) -> list[DynamicTensor]:
    return node.call_subgraph(decomposition_subgraph_index, arguments, node.guards)
