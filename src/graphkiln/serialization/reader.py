"""Deserialization of graphs. A file declares only the types of its inputs: every node's type is inferred again.

A corrupt record raises `GraphkilnError` or a built-in exception such as `KeyError`, which the importer translates.
"""

from collections.abc import Sequence
from typing import Any

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.ir import BindSymbol, Dim, DType, Graph, Shape, ShapeGuard, ShapeGuards, Symbol, dims, try_fold_symbolic
from graphkiln.ir.value import Value, allocate_serial, assign_origins
from graphkiln.ops.control import LoopBodyResults, retrace_branch, trace_loop
from graphkiln.serialization.attributes import AttributeDecoder, decode_integer, decode_string, find_symbol_names
from graphkiln.serialization.container import ContainerReader
from graphkiln.serialization.schema import DTYPES, GUARD_KEYS, OP_SCHEMAS, Record, reject_unknown_keys
from graphkiln.serialization.validation import validate_message, validate_node


def read_input_types(record: Record) -> list[tuple[str, DType, tuple[int | str, ...]]]:
    """Return the name, dtype and shape of each input of the graph `record`, with the model's dimension names."""
    aliases, inputs = record.get("aliases", {}), []
    for x in record["inputs"]:
        reject_unknown_keys(x, "name", "dtype", "shape")
        if not all(isinstance(size, str) or 0 <= decode_integer(size, "shape") <= dims.MAX_SIZE for size in x["shape"]):
            raise ValueError(f"input {x['name']!r} has the invalid shape {x['shape']}")
        shape = tuple(decode_string(aliases[size], "an alias") if size in aliases else size for size in x["shape"])
        inputs.append((decode_string(x["name"], "an input name"), DTYPES[x["dtype"]], shape))
    if len({name for name, _, _ in inputs}) < len(inputs):
        raise ValueError(f"the input names {[name for name, _, _ in inputs]} are not unique")
    return inputs


def read_graph(container: ContainerReader, record: Record, inputs: Sequence[Value]) -> Graph:
    """Build the main graph `record` of `container` on `inputs`, whose shapes may be more specific than the file's."""
    guards = ShapeGuards()
    outputs = _GraphReader(container, {}, guards, 0).read_outputs(record, inputs)
    return Graph(inputs, outputs, guards, [decode_string(name, "an output name") for name in record["names"]])


class _GraphReader:
    """A reader of one graph. It sees the dimension names of the enclosing graphs, and its own are local."""

    def __init__(self, container: ContainerReader, outer_dims: dict[str, Dim], guards: ShapeGuards, depth: int) -> None:
        limits.check_nesting_depth(depth)
        self._container, self._guards, self._depth = container, guards, depth
        self._dims = dict(outer_dims)
        self._decoder = AttributeDecoder(self._dims, container.read_tensor)
        #: Each guard record that still uses an undefined name, after all the names that it uses.
        self._pending_guards: list[tuple[set[str], Record]] = []

    def read_outputs(self, record: Record, inputs: Sequence[Value]) -> list[Value]:
        """Build the nodes of the graph `record` on `inputs`, and return its outputs."""
        self._pending_guards = [(find_symbol_names([x["subject"], x["shown"]]), x) for x in record["checks"]]
        self._bind_names([x["shape"] for x in record["inputs"]], [x.shape for x in inputs])
        values = dict(enumerate(inputs))
        limits.count_nodes(len(record["nodes"]))
        for node in record["nodes"]:
            origins, since = tuple(decode_string(x, "a source") for x in node.get("sources", ())), allocate_serial()
            operands = [values[index] for index in node.get("operands", ())]
            try:
                results = self._read_node(node["op"], node.get("attributes", {}), operands)
            except ShapeError as error:
                raise (ShapeError(f"node {origins[0]!r}: {error}") if origins else error) from None
            if origins:
                assign_origins(results, origins, since)
            values.update(enumerate(results, len(values)))
        if self._pending_guards:
            undefined = self._pending_guards[0][0] - self._dims.keys()
            raise ValueError(f"a shape guard uses the undefined dimension {min(undefined)!r}")
        return [values[index] for index in record["outputs"]]

    def _bind_names(self, stored_shapes: Sequence[Sequence[Any]], shapes: Sequence[Shape]) -> None:
        """Bind the names in `stored_shapes` to the dimensions in `shapes`, and read the guards that this completes."""
        for stored_shape, shape in zip(stored_shapes, shapes, strict=True):
            for name, size in zip(stored_shape, shape, strict=True):
                if isinstance(name, str):
                    message = "two dimensions that share a symbol must be equal, got {} and {}"
                    self._guards.require_equal(self._dims.setdefault(name, size), size, message)
        pending, self._pending_guards = self._pending_guards, []
        for names, record in pending:
            if names <= self._dims.keys():
                self._guards.add_guard(self._read_guard(record))
            else:
                self._pending_guards.append((names, record))

    def _read_guard(self, record: Record) -> ShapeGuard:
        reject_unknown_keys(record, *GUARD_KEYS)
        expression, is_equality, message, format_args, node_name = (record[key] for key in GUARD_KEYS)
        validate_message(decode_string(message, "a guard message"), len(format_args))
        expression, *format_args = map(self._decoder.decode_dim, [expression, *format_args])
        return ShapeGuard(expression, bool(is_equality), message, tuple(format_args), decode_string(node_name, "node"))

    def _read_node(self, name: str, attributes: Record, operands: list[Value]) -> list[Value]:
        """Apply the operation `name` with `attributes` to `operands`, and return its validated results."""
        if name == "measure":
            return [self._read_bind_symbol(attributes, *operands)]
        if name in ("if", "loop"):
            reject_unknown_keys(attributes, "graphs", "shapes", "carried")
            results = (self._read_if if name == "if" else self._read_loop)(attributes, *operands)
            self._bind_names(attributes["shapes"], [x.shape for x in results])
            return results
        if name not in OP_SCHEMAS:
            raise GraphkilnError(f"the file uses the operation {name!r}, which this release does not support")
        schema = OP_SCHEMAS[name]
        if not schema.min_operands <= len(operands) <= schema.max_operands:
            raise ValueError(f"{name} cannot have {len(operands)} operands")
        result: Value = self._decoder.decode_fields(schema.op_class, attributes)(*operands)
        limits.check_tensor_size(f"the result of {name}", *result.type)
        validate_node(result, self._guards)
        return [result]

    def _read_bind_symbol(self, attributes: Record, x: Value) -> Value:
        """Bind the name in `attributes` to a new unbacked symbol for `x`, or to its value if that is now static."""
        reject_unknown_keys(attributes, "symbol", "low", "high")
        low, high = decode_integer(attributes["low"], "low"), decode_integer(attributes["high"], "high")
        symbol = Symbol(decode_string(attributes["symbol"], "symbol"), low, high)
        node, array = BindSymbol(symbol)(x), try_fold_symbolic(x)
        is_static = array is not None and isinstance(size := array.item(), int) and low <= size <= high
        self._bind_names([[symbol.name]], [(size if is_static else symbol,)])
        return x if is_static else node

    def _read_subgraph(self, record: Record, inputs: Sequence[Value], guards: ShapeGuards) -> list[Value]:
        return _GraphReader(self._container, self._dims, guards, self._depth + 1).read_outputs(record, inputs)

    def _read_if(self, attributes: Record, condition: Value, *operands: Value) -> list[Value]:
        then_graph, else_graph = attributes["graphs"]

        def read_branch(is_then_branch: bool, guards: ShapeGuards) -> list[Value]:
            return self._read_subgraph(then_graph if is_then_branch else else_graph, operands, guards)

        return retrace_branch(condition, read_branch, self._guards)

    def _read_loop(self, attributes: Record, limit: Value, condition: Value, *operands: Value) -> list[Value]:
        (graph,), state_count = attributes["graphs"], attributes["carried"]
        if state_count not in range(len(operands) + 1):
            raise ValueError(f"carried={state_count!r} is out of range for a loop with {len(operands)} tensor operands")

        def read_body(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
            next_condition, *outputs = self._read_subgraph(graph, [iteration, *state, *operands[state_count:]], guards)
            return next_condition, outputs[:state_count], outputs[state_count:]

        return trace_loop(limit, condition, operands[:state_count], read_body)
