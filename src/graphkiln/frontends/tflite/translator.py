"""Node-by-node translation of TFLite subgraphs, including quantized operands and fused activations."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import nodes
from graphkiln.frontends.common.pytree import flatten_tensors
from graphkiln.frontends.common.specialization import Bindings, PathCondition, Task, specialize_item, translate_tasks
from graphkiln.frontends.common.tagged_unions import DynamicTensor, get_alternatives
from graphkiln.frontends.tflite.operators.activations import get_activation
from graphkiln.frontends.tflite.parser import OMITTED_INPUT, Model, ParsedNode, Subgraph
from graphkiln.frontends.tflite.quantization import dequantize_operand, quantize_result
from graphkiln.frontends.tflite.registry import CUSTOM, OPERATORS, Complex, Node, QuantMode, TfliteOperator
from graphkiln.ir import ShapeGuards, Value, constant, dtypes
from graphkiln.ir.value import allocate_serial
from graphkiln.ops.arithmetic import cast

_FUSED_ACTIVATION = "fused_activation_function"


def get_operator(node: ParsedNode) -> TfliteOperator:
    """Return the registered operator for `node`, which must have passed `check_operator_support`."""
    return OPERATORS.get_operator(node.op_type, CUSTOM if node.is_custom else "")


def _list_written_tensors(graph: Subgraph, node: ParsedNode) -> list[int]:
    return [*node.outputs, *(x for x in node.inputs if x != OMITTED_INPUT and graph.tensors[x].is_variable)]


def find_live_nodes(graph: Subgraph, outputs: Iterable[int]) -> list[ParsedNode]:
    """Return the nodes of `graph` that the tensors `outputs` depend on, in execution order."""
    live_tensors, live_nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not live_tensors.isdisjoint(_list_written_tensors(graph, node)):
            live_tensors.update(node.inputs)
            live_nodes.append(node)
    return live_nodes[::-1]


def check_operator_support(model: Model, main_nodes: Sequence[ParsedNode]) -> None:
    """Reject `model` if `main_nodes` or their callees use unsupported operators, or inline to too many nodes."""
    unsupported: Counter[str] = Counter()
    worklist, call_counts = [(-1, main_nodes)], dict[object, Counter[Any]]({-1: Counter()})
    for caller, body in worklist:
        for node in body:
            if OPERATORS.find_operator(node.op_type, CUSTOM if node.is_custom else "") is None:
                unsupported[f"{node.op_type!r} (custom)" if node.is_custom else node.op_type] += 1
                continue
            callees: Sequence[int | str] = node.callees or (node.op_type,)
            call_counts[caller].update(callees)
            for index in set(node.callees) - call_counts.keys():
                call_counts[index], subgraph = Counter(), model.get_subgraph(index)
                worklist.append((index, find_live_nodes(subgraph, subgraph.outputs)))
    nodes.reject_unsupported_operators(unsupported)
    nodes.check_inlined_node_count(call_counts)


class Translator:
    """The translator for one call of the subgraph at `index`. `callers` is the call stack of subgraph indices."""

    def __init__(self, model: Model, index: int, guards: ShapeGuards, callers: tuple[int, ...] = ()) -> None:
        if index in callers:
            raise GraphkilnError(f"subgraph {index} calls itself: recursion is not supported")
        limits.check_nesting_depth(len(callers))
        self._model, self._graph, self._call_stack = model, model.get_subgraph(index), (*callers, index)
        self._guards = guards

    def translate_subgraph(self, inputs: Mapping[int, DynamicTensor], outputs: Sequence[int]) -> list[DynamicTensor]:
        """Return the values of the tensors `outputs`, given the values of `inputs` by tensor index."""
        bindings: Bindings = ChainMap(dict(inputs))
        tasks = map(self._create_task, find_live_nodes(self._graph, outputs))
        translate_tasks(tasks, set(outputs), bindings, PathCondition(self._guards))
        results = [self._get_value(index, bindings) for index in outputs]
        for index, item in zip(outputs, results, strict=True):
            if any(isinstance(x, Complex) for x in get_alternatives(item)):
                raise GraphkilnError(f"output {self._graph.tensors[index].name!r} has an unsupported complex dtype")
        return results

    def _create_task(self, node: ParsedNode) -> Task:
        def run_task(bindings: Bindings, path: PathCondition) -> None:
            with nodes.wrap_node_errors(node.name, node.op_type):
                self._translate_node(node, bindings, path)

        return Task(node.name, node.inputs, _list_written_tensors(self._graph, node), run_task)

    def _call_subgraph(self, index: int, inputs: Sequence[DynamicTensor], guards: ShapeGuards) -> list[DynamicTensor]:
        graph = self._model.get_subgraph(index)
        if len(inputs) != len(graph.inputs):
            raise GraphkilnError(f"subgraph {index} expects {len(graph.inputs)} inputs, got {len(inputs)}")
        arguments = dict(zip(graph.inputs, inputs, strict=True))
        return Translator(self._model, index, guards, self._call_stack).translate_subgraph(arguments, graph.outputs)

    def _is_passthrough(self, subgraph_index: int, input_index: int) -> bool:
        graph = self._model.get_subgraph(subgraph_index)
        return graph.inputs[input_index] == graph.outputs[input_index]

    def _get_value(self, index: int, bindings: Bindings) -> Any:
        """Return the value of tensor `index` in `bindings`. A constant is bound on first use."""
        if index not in bindings:
            tensor = self._graph.tensors[index]
            if (data := tensor.data) is None:
                raise GraphkilnError(f"tensor {tensor.name!r} is used before it is defined")
            is_complex = data.dtype.kind == "c"
            bindings[index] = Complex(constant(data.real), constant(data.imag)) if is_complex else constant(data)
        return bindings[index]

    def _get_operand(self, index: int, operator: TfliteOperator, bindings: Bindings, path: PathCondition) -> Any:
        """Return tensor `index` of `bindings` as an operand of `operator`, specialized to `path`.

        The result is None for an omitted input or uninitialized state.
        """
        if index == OMITTED_INPUT:
            return None
        if operator.state and (tensor := self._graph.tensors[index]).is_variable and index not in bindings:
            if len(self._call_stack) > 1:
                raise GraphkilnError(f"recurrent state {tensor.name!r} is not supported inside a branch or a loop")
            return None
        return specialize_item(self._get_value(index, bindings), path)

    def _create_context(self, node: ParsedNode, path: PathCondition) -> Node:
        def get_tensors(indices: Sequence[int]) -> list[Any]:
            return [None if index == OMITTED_INPUT else self._graph.tensors[index] for index in indices]

        tensors = get_tensors(node.inputs), get_tensors(node.outputs), get_tensors(node.intermediates)
        callbacks = self._call_subgraph, self._is_passthrough
        return Node(node.op_type, ShapeGuards(), path.simplify, node.name, *tensors, *callbacks)

    def _translate_node(self, node: ParsedNode, bindings: Bindings, path: PathCondition) -> None:
        first_serial, operator, context = allocate_serial(), get_operator(node), self._create_context(node, path)
        operands = [self._get_operand(index, operator, bindings, path) for index in node.inputs]
        activation = 0 if operator.has_parameter(_FUSED_ACTIVATION) else node.options.get(_FUSED_ACTIVATION, 0)
        is_movement = operator.mode is QuantMode.MOVEMENT
        is_raw = operator.mode is QuantMode.RAW or (is_movement and not activation)
        is_hybrid = operator.mode is QuantMode.HYBRID and dtypes.is_float(context.dtype)
        if not is_raw:
            tensors = context.inputs
            if operator.mode is QuantMode.OUTPUT_SCALE or (is_movement and len(tensors) == 1):
                tensors = [context.outputs[0], *tensors[1:]]
            operands = [dequantize_operand(x, tensor, is_hybrid) for x, tensor in zip(operands, tensors, strict=True)]
        results = _apply_operator(operator, context, operands, node.options)
        if len(results) != len(node.outputs):
            raise ShapeError(f"{node.op_type} produces {len(results)} outputs, but the node has {len(node.outputs)}")
        state_updates = ((node.inputs[index], x) for index, x in context.state_updates.items())
        written = [*zip(node.outputs, results, strict=True), *state_updates]
        for index, item in written:
            if isinstance(item, Value) and not is_raw:
                item = quantize_result(get_activation(activation)(item), self._graph.tensors[index])
                item = cast(item, context.dtype) if is_hybrid else item
            bindings[index] = item
        values = flatten_tensors(tuple(bindings[index] for index, _ in written))
        nodes.record_provenance(values, context.guards, node.name, first_serial, path.guards)


def _apply_operator(operator: TfliteOperator, node: Node, operands: list[Any], options: Mapping[str, Any]) -> list[Any]:
    """Return the results of `operator` for `node` on `operands` with `options`.

    Data movement is applied to each part of a complex operand.
    """

    def compute_results(inputs: list[Any]) -> list[Any]:
        results = operator(node, inputs, options)
        return results if isinstance(results, list) else [results]

    if operator.accepts_complex or not any(isinstance(x, Complex) for x in operands):
        return compute_results(operands)
    if operator.mode is not QuantMode.MOVEMENT:
        raise GraphkilnError(f"{node.op_type} does not support complex inputs")
    real, imaginary = (compute_results([x[part] if isinstance(x, Complex) else x for x in operands]) for part in (0, 1))
    return list(map(Complex, real, imaginary))
