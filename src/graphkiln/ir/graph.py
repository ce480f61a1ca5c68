"""The dataflow graph and its traversals. A graph is immutable: a rewrite builds a new one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from graphkiln.ir import dims
from graphkiln.ir.dims import Symbol
from graphkiln.ir.guards import ShapeGuard
from graphkiln.ir.leaves import Input
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import Value, allocate_serial, assign_origins

Vertex = TypeVar("Vertex")


def list_post_order(
    roots: Iterable[Vertex], get_dependencies: Callable[[Vertex], Iterable[Vertex]], visited: set[Vertex]
) -> list[Vertex]:
    """Return the vertices that `get_dependencies` reaches from `roots` in post-order; skip and update `visited`."""
    order = []
    for root in roots:
        stack = [] if root in visited else [(root, iter(get_dependencies(root)))]
        visited.add(root)
        while stack:
            vertex, dependencies = stack[-1]
            for dependency in dependencies:
                if dependency not in visited:
                    visited.add(dependency)
                    stack.append((dependency, iter(get_dependencies(dependency))))
                    break
            else:
                order.append(vertex)
                stack.pop()
    return order


def collect_used_symbols(node: Value) -> frozenset[Symbol]:
    """Return the symbols that the attributes and guards of `node` read and that it does not define."""
    symbols = dims.collect_symbols(*node.op.get_dim_attributes()).union(*(guard.symbols for guard in node.guards))
    return symbols.difference(node.op.get_defined_symbols())


class Graph:
    """A dataflow graph. `nodes` holds the inputs, then all dependencies of the outputs and guards in topological order.

    A node that uses an unbacked symbol depends on the node that defines it: its entry in `definers`, by default
    `Symbol.definer`. The `outer_symbols` and the symbols of the input shapes are defined by the enclosing graph.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        guards: Iterable[ShapeGuard] = (),
        output_names: Sequence[str] = (),
        definers: Mapping[Symbol, Value] | None = None,
        outer_symbols: Iterable[Symbol] = (),
    ) -> None:
        self.inputs, self.outputs, self.output_names = tuple(inputs), tuple(outputs), tuple(output_names)
        self.outer_symbols = dims.collect_symbols(*(size for x in inputs for size in x.shape)).union(outer_symbols)

        def find_definers(symbols: Iterable[Symbol]) -> Iterable[Value]:
            for symbol in dims.sort_symbols(symbols):
                if definers is not None and symbol in definers:
                    yield definers[symbol]
                elif symbol.definer is not None and symbol not in self.outer_symbols:
                    yield symbol.definer

        def get_dependencies(node: Value) -> Iterable[Value]:
            if not node.guards and not node.op.get_dim_attributes():
                return node.inputs
            return (*node.inputs, *find_definers(collect_used_symbols(node)))

        all_guards = dict.fromkeys(guards)
        guard_definers = find_definers(frozenset().union(*(guard.symbols for guard in all_guards)))
        self.nodes = list_post_order((*self.inputs, *self.outputs, *guard_definers), get_dependencies, set())
        self.definers: dict[Symbol, Value] = {}
        for node in self.nodes:
            for guard in node.guards:
                if guard not in all_guards:
                    all_guards[guard.attach_node_name(next(iter(node.origins), ""))] = None
            for symbol in node.op.get_defined_symbols():
                self.definers[symbol] = node
        self.guards = tuple(all_guards)

    def replace_fields(
        self,
        *,
        inputs: Sequence[Value] | None = None,
        outputs: Sequence[Value] | None = None,
        guards: Iterable[ShapeGuard] | None = None,
        output_names: Sequence[str] | None = None,
        definers: Mapping[Symbol, Value] | None = None,
    ) -> Graph:
        """Return a graph in the same scope with new `inputs`, `outputs`, `guards`, `output_names` or `definers`."""
        return Graph(
            self.inputs if inputs is None else inputs,
            self.outputs if outputs is None else outputs,
            self.guards if guards is None else guards,
            self.output_names if output_names is None else output_names,
            self.definers if definers is None else definers,
            outer_symbols=self.outer_symbols,
        )

    @property
    def named_inputs(self) -> dict[str, Value]:
        """The inputs of a model's main graph by name. The inputs of a subgraph have no names."""
        return {x.op.name: x for x in self.inputs if isinstance(x.op, Input)}

    @cached_property
    def use_counts(self) -> Counter[Value]:
        """The number of uses of each node as an operand or an output."""
        return Counter([*self.outputs, *(x for node in self.nodes for x in node.inputs)])

    def find_users(self) -> dict[Value, list[Value]]:
        """Return the users of each node, in order and once for each operand. Any other key maps to an empty list."""
        users: dict[Value, list[Value]] = defaultdict(list)
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        return users

    @cached_property
    def free_symbols(self) -> tuple[Symbol, ...]:
        """The symbols that the graph uses and that none of its nodes defines."""
        used = dims.collect_symbols(*(size for x in self.nodes for size in (*x.shape, *x.op.get_dim_attributes())))
        return tuple(dims.sort_symbols(used.union(*(guard.symbols for guard in self.guards)) - self.definers.keys()))

    def map_nodes(self, transform: Callable[[Value, Value], Value], inputs: Sequence[Value] | None = None) -> Graph:
        """Replace each node by the result of `transform`, and the graph's inputs by `inputs`.

        The call is ``transform(old, new)``, where `new` is `old` with its operands already replaced. The replacement
        must have the same type and define the same symbols.
        """
        replaced = dict(zip(self.inputs, self.inputs if inputs is None else inputs, strict=True))
        for old in self.nodes[len(self.inputs) :]:
            new = old.replace_inputs([replaced[x] for x in old.inputs])
            since = allocate_serial()
            result = transform(old, new)
            if result is not new or result.shape != old.shape:
                result = ensure_shape(result, old.shape)
                assign_origins([result], old.origins, since)
            assert result.dtype == old.dtype, f"{old} was replaced by {result}, which has another dtype"
            replaced[old] = result
        if all(old is new for old, new in replaced.items()):
            return self
        definers = {symbol: replaced[node] for symbol, node in self.definers.items()}
        new_inputs, outputs = ([replaced[x] for x in values] for values in (self.inputs, self.outputs))
        return self.replace_fields(inputs=new_inputs, outputs=outputs, definers=definers)

    def map_graphs(self, transform: Callable[[Graph], Graph]) -> Graph:
        """Apply `transform` to every subgraph, innermost first, and then to this graph."""

        def map_subgraphs(old: Value, new: Value) -> Value:
            graphs = tuple(graph.map_graphs(transform) for graph in new.op.get_subgraphs())
            return new if graphs == new.op.get_subgraphs() else new.op.replace_subgraphs(graphs)(*new.inputs)

        return transform(self.map_nodes(map_subgraphs) if any(x.op.get_subgraphs() for x in self.nodes) else self)

    def verify_invariants(self, outer_symbols: Iterable[Symbol] = ()) -> None:
        """Assert that every node has its inferred type, and uses only `outer_symbols` and symbols defined before it."""
        defined = set(outer_symbols) | dims.collect_symbols(*(size for x in self.inputs for size in x.shape))
        for node in self.nodes:
            assert isinstance(node.op, Input) == (node in self.inputs), f"{node} does not match the graph's inputs"
            assert node.op(*node.inputs).type == node.type, f"{node} does not have its inferred type"
            defined.update(node.op.get_defined_symbols())
            undefined = dims.collect_symbols(*node.shape, *node.op.get_dim_attributes()) - defined
            assert not undefined, f"{node} uses the undefined symbols {dims.sort_symbols(undefined)}"
            for graph in node.op.get_subgraphs():
                graph.verify_invariants(defined)


def list_all_nodes(graph: Graph) -> list[Value]:
    """Return the nodes of `graph` and of its subgraphs, each after its dependencies."""
    graphs = list_post_order([graph], lambda g: [inner for x in g.nodes for inner in x.op.get_subgraphs()], set())
    return list(dict.fromkeys(node for subgraph in graphs for node in subgraph.nodes))


def replace_origins(graph: Graph, origins: Mapping[Value, tuple[str, ...]]) -> Graph:
    """Return a copy of `graph` and its subgraphs in which the copy of each node has its entry of `origins`."""

    def copy_node(old: Value, new: Value) -> Value:
        op = old.op.replace_subgraphs([replace_origins(subgraph, origins) for subgraph in old.op.get_subgraphs()])
        return op(*new.inputs, guards=old.guards, origins=origins.get(old, old.origins))

    return graph.map_nodes(copy_node, [copy_node(x, x) for x in graph.inputs])
