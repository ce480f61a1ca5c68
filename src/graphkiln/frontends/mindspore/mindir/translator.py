"""Symbolic execution of a MindIR program, which builds its graph.

MindIR expresses control flow as calls: ``Switch`` selects one of two closures, and a loop is a recursive function.
Calls are inlined, so a loop with a static trip count is unrolled.
"""

import itertools
from collections import ChainMap
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.dim_simplifier import DimSimplifier
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.nodes import NodeError, record_provenance, wrap_node_errors
from graphkiln.frontends.common.specialization import PathCondition, Task, specialize_item, translate_tasks
from graphkiln.frontends.mindspore.conversions import Item, ensure_tensor, flatten_item, fold_scalar
from graphkiln.frontends.mindspore.mindir import parser
from graphkiln.frontends.mindspore.mindir.parser import MONAD, decode_string
from graphkiln.frontends.mindspore.mindir.schema import Message
from graphkiln.frontends.mindspore.registry import MINDIR, OPERATORS, Node
from graphkiln.ir import Dim, ShapeGuards, Value, dims, dtypes
from graphkiln.ir.value import allocate_serial
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.control import assert_condition, trace_if
from graphkiln.ops.views import reshape

CONTROL_OP_TYPES = ("Partial", "Switch", "UpdateState", "raise")
#: The operators that receive monad inputs. Monads are dropped from the inputs of all others.
_MONAD_OP_TYPES = ("Depend", "MakeTuple")

Scope: TypeAlias = ChainMap[bytes, Item]
#: A function, and the scope that binds its parameters.
_Call: TypeAlias = tuple[Message, Scope]


@dataclass(frozen=True)
class Closure:
    """A function with its leading arguments bound. The exporter lifts all free variables to parameters."""

    function_name: bytes
    bound_arguments: tuple[Item, ...] = ()


@dataclass(frozen=True)
class ConditionalClosure:
    """The result of a ``Switch`` whose condition is known only at run time."""

    condition: Value | Dim
    if_true: Closure
    if_false: Closure


class _RaisedError(NodeError):
    """An error that a ``raise`` node of the model produces."""


@dataclass(frozen=True)
class _Branch:
    """The shape guards of the branch being translated, and the entry functions of the enclosing branches."""

    guards: ShapeGuards
    simplify: DimSimplifier
    enclosing_functions: tuple[bytes, ...] = ()


def get_node_name(node: Message) -> str:
    """Return the scope of `node`, or the name of its output if it has no scope."""
    return decode_string(node.scope or next(iter(node.outputs), b""))


def _get_callee_name(node: Message) -> Any:
    return node.op_type.removeprefix(parser.REFERENCE_PREFIX)


def _list_reads(node: Message) -> list[bytes]:
    """Return the names of the operands of `node`, and of the primitive or closure that it calls."""
    return [*node.inputs, _get_callee_name(node)]


class Translator:
    """The symbolic interpreter for the functions of `model`."""

    def __init__(self, model: Message, external_data: ExternalData) -> None:
        self._external_data = external_data
        self._functions = {graph.name: graph for graph in model.functions}
        self._primitives = {primitive.name: primitive for primitive in model.primitives}
        self._attribute_cache: dict[bytes, dict[str, Item]] = {}
        #: The constants of all graphs. The file stores each only in the first graph that uses it.
        self.constants: dict[bytes, Item] = {}
        for graph in (model.graph, *model.functions):
            for tensor in graph.parameters:
                with wrap_node_errors(decode_string(tensor.name).partition(":")[2], "a weight"):
                    self.constants[tensor.name] = parser.read_tensor(tensor, external_data)
            for node in graph.nodes:
                if node.op_type == b"Constant":
                    with wrap_node_errors(get_node_name(node), "a constant"):
                        self.constants[node.outputs[0]] = parser.read_attribute(node.attributes[0], external_data)

    def get_op_type(self, node: Message) -> str | None:
        """Return the primitive type of `node`, or None if it is a constant or a function call."""
        primitive = self._primitives.get(_get_callee_name(node))
        return None if primitive is None else decode_string(primitive.op_type)

    def translate_main(self, graph: Message, outputs: Collection[bytes], scope: Scope, guards: ShapeGuards) -> None:
        """Translate `graph`, binding at least `outputs` in `scope` and adding shape guards to `guards`.

        Each node or call is specialized by rank.
        """
        limits.count_nodes(len(graph.nodes))

        def create_task(node: Message) -> Task:
            return Task(get_node_name(node), _list_reads(node), node.outputs[:1], partial(self._specialize_node, node))

        tasks = (create_task(node) for node in graph.nodes if node.op_type != b"Constant")
        translate_tasks(tasks, outputs, scope, PathCondition(guards))

    def _specialize_node(self, node: Message, scope: Scope, path: PathCondition) -> None:
        reads = (name for name in _list_reads(node) if name in scope)
        operands = scope.new_child({name: specialize_item(scope[name], path) for name in reads})
        branch = _Branch(path.guards, path.simplify)
        callee = self._translate_node(node, operands, branch)
        scope[node.outputs[0]] = self._inline_call(*callee, branch) if callee else operands[node.outputs[0]]

    def _inline_call(self, graph: Message, scope: Scope, branch: _Branch) -> Item:
        """Inline `graph` into `branch` with the bindings in `scope`, and return its result.

        The call stack is explicit, because each loop iteration adds a frame.
        """
        stack, result = [self._translate_function(graph, scope, branch)], None
        while stack:
            try:
                callee = stack[-1].send(result)
            except StopIteration as stop:
                stack.pop()
                result = stop.value
            else:
                stack.append(self._translate_function(*callee, branch))
                result = None
        return result

    def _translate_function(self, graph: Message, scope: Scope, branch: _Branch) -> Generator[_Call, Item, Item]:
        """Translate `graph` into `branch` with the bindings in `scope`, and return its result.

        Each nested call is yielded to receive its result.
        """
        limits.count_nodes(len(graph.nodes))
        for node in graph.nodes:
            if node.op_type != b"Constant" and (callee := self._translate_node(node, scope, branch)):
                scope[node.outputs[0]] = yield callee
        if not graph.outputs:
            raise GraphkilnError(f"function {decode_string(graph.name)!r} has no output")
        return self._resolve_name(graph.outputs[0].name, scope)

    def _translate_node(self, node: Message, scope: Scope, branch: _Branch) -> _Call | None:
        """Translate `node` into `branch` and bind its result in `scope`, or return its callee with a new scope."""
        op_type = self.get_op_type(node)
        with wrap_node_errors(get_node_name(node), op_type or "a call"):
            name, inputs = node.outputs[0], [self._resolve_name(operand, scope) for operand in node.inputs]
            if op_type in CONTROL_OP_TYPES:
                scope[name] = _evaluate_control_op(op_type, inputs)
            elif op_type is not None:
                scope[name] = self._apply_primitive(node, op_type, inputs, branch)
            elif isinstance(callee := self._resolve_name(_get_callee_name(node), scope), ConditionalClosure):
                scope[name] = self._call_conditional(callee, inputs, get_node_name(node), branch)
            else:
                return self._bind_call(_require_closure(callee, "callee"), inputs)
        return None

    def _resolve_name(self, name: bytes, scope: Scope) -> Item:
        if name in scope:
            return scope[name]
        if name in self._functions:
            return Closure(name)
        raise GraphkilnError(f"value {decode_string(name)!r} is used before it is defined")

    def _bind_call(self, closure: Closure, arguments: Sequence[Item]) -> _Call:
        """Return the function of `closure`, and a scope that binds its parameters to `arguments`."""
        graph = self._functions[closure.function_name]
        names = (value_info.name for value_info in graph.inputs)
        return graph, ChainMap(dict(zip(names, [*closure.bound_arguments, *arguments], strict=True)), self.constants)

    def _apply_primitive(self, node: Message, op_type: str, inputs: Sequence[Item], branch: _Branch) -> Item:
        key, first_serial = _get_callee_name(node), allocate_serial()
        if key not in self._attribute_cache:
            self._attribute_cache[key] = parser.read_attributes(self._primitives[key], self._external_data)
        declared = parser.list_declared_results(node)
        output_dtypes = [None if tensor is None else parser.parse_dtype(tensor.data_type) for tensor in declared]
        context = Node(op_type, ShapeGuards(), branch.simplify, output_dtypes)
        operands = inputs if op_type in _MONAD_OP_TYPES else [item for item in inputs if item is not MONAD]
        result = OPERATORS.get_operator(op_type, MINDIR)(context, operands, self._attribute_cache[key])
        if isinstance(result, tuple):
            result = tuple(map(_cast_result, result, itertools.chain(declared, itertools.repeat(None))))
        elif declared:
            result = _cast_result(result, declared[0])
        tensors = [item for item in flatten_item(result) if isinstance(item, Value)]
        record_provenance(tensors, context.guards, get_node_name(node), first_serial, branch.guards)
        return result

    def _call_conditional(self, callee: ConditionalClosure, inputs: Sequence[Item], name: str, branch: _Branch) -> Item:
        """Call `callee` with `inputs` for the node `name` in `branch`.

        The call becomes a run-time assertion if one side raises, and otherwise an If.
        """
        first_serial, closures = allocate_serial(), (callee.if_true, callee.if_false)
        for is_true_side, closure in zip((True, False), closures, strict=True):
            if any(self.get_op_type(node) == "raise" for node in self._functions[closure.function_name].nodes):
                try:
                    self._inline_call(*self._bind_call(closure, inputs), replace(branch, guards=ShapeGuards()))
                except _RaisedError as error:
                    # Each run checks the condition, so only the other side needs to be translated.
                    guards = ShapeGuards()
                    assert_condition(ensure_tensor(callee.condition), not is_true_side, str(error), guards)
                    record_provenance((), guards, name, first_serial, branch.guards)
                    return self._inline_call(*self._bind_call(closures[is_true_side], inputs), branch)
        limits.check_nesting_depth(len(branch.enclosing_functions) + 1)
        if callee.if_true.function_name in branch.enclosing_functions:
            raise GraphkilnError("a loop with a dynamic trip count is not supported: specialize it with `shapes`")
        enclosing_functions, structures = (*branch.enclosing_functions, callee.if_true.function_name), []

        def trace_branch(closure: Closure, guards: ShapeGuards) -> list[Value]:
            inner = _Branch(guards, DimSimplifier(guards), enclosing_functions)
            structures.append(self._inline_call(*self._bind_call(closure, inputs), inner))
            return [
                ensure_tensor(leaf) for leaf in flatten_item(structures[-1]) if leaf is not None and leaf is not MONAD
            ]

        condition = cast(ensure_tensor(callee.condition), dtypes.BOOL)
        results = trace_if(condition, partial(trace_branch, callee.if_true), partial(trace_branch, callee.if_false))
        record_provenance(results, ShapeGuards(), name, first_serial, branch.guards)
        return _replace_leaves(structures[0], iter(results))


def _require_closure(item: Item, name: str) -> Closure:
    if not isinstance(item, Closure):
        raise ShapeError(f"{name}: expected a function, got a value of type {type(item).__name__}")
    return item


def _evaluate_control_op(op_type: str | None, inputs: Sequence[Item]) -> Item:
    """Return the result of `op_type`, one of `CONTROL_OP_TYPES`, on `inputs`."""
    if op_type == "UpdateState":
        return MONAD
    if op_type == "Partial":
        closure = _require_closure(inputs[0], "input 0")
        return replace(closure, bound_arguments=(*closure.bound_arguments, *inputs[1:]))
    if op_type == "raise":
        message_parts = [item for item in inputs if isinstance(item, str) and item != "None"]
        raise _RaisedError(f"the model raises {': '.join(message_parts)!r}")
    condition, if_true, if_false = inputs
    condition = fold_scalar(reshape(cast(ensure_tensor(condition), dtypes.BOOL), ()))
    if isinstance(condition, int):
        return if_true if condition else if_false
    return ConditionalClosure(condition, _require_closure(if_true, "input 1"), _require_closure(if_false, "input 2"))


def _replace_leaves(structure: Item, leaves: Iterator[Value]) -> Item:
    """Return the nested tuple `structure` with each leaf other than None and `MONAD` taken from `leaves`."""
    if isinstance(structure, tuple):
        return tuple(_replace_leaves(element, leaves) for element in structure)
    return structure if structure is None or structure is MONAD else next(leaves)


def _cast_result(result: Item, declared: Message | None) -> Item:
    """Cast `result` to the dtype of `declared`, because result dtypes differ between MindSpore releases.

    A shape mismatch is an error: it shows that the node has other semantics than its importer assumes.
    """
    if declared is None or not isinstance(result, Value):
        return result
    shape = tuple(declared.dims)
    conflicts = (size >= 0 and dims.is_never_equal(size, dim) for size, dim in zip(shape, result.shape, strict=False))
    if shape != parser.UNKNOWN_RANK_DIMS and (len(shape) != result.rank or any(conflicts)):
        raise ShapeError(f"result {result} does not match the declared shape {dims.format_shape(shape)}")
    return cast(result, parser.parse_dtype(declared.data_type))
