"""Hoisting of run-time broadcasts between dimensions with the same name to the graph inputs.

A mask whose batch size may be 1 is then expanded once, as a view, and all later nodes have one symbol for the batch
size, so the rewrite patterns match. A dimension is expanded only if every node treats its indices independently. Each
tensor that has it then repeats the original tensor along it, so the results do not change.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from graphkiln import ir
from graphkiln.frontends.common.retracing import apply_view
from graphkiln.ir import Dim, Graph, Reindex, Reshape, Shape, ShapeGuards, Value, dims
from graphkiln.ir.dims import Atom
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import allocate_serial, assign_origins, broadcast_to

#: Reductions that repeated elements do not change, such as those of dynamic quantization.
_IDEMPOTENT_REDUCTIONS = ("min", "max")


def _find_broadcasts(graph: Graph) -> dict[Atom, Dim]:
    """Return an acyclic map from each broadcast dimension of `graph` to its same-named broadcast target."""
    targets: dict[Atom, Dim] = {}
    guarded = {guard.expression for guard in graph.guards if guard.is_equality}
    for node in graph.nodes:
        if isinstance(view := node.op, Reindex):
            for target, axis in zip(view.shape, view.axes, strict=True):
                size = 1 if axis is None else node.inputs[0].shape[axis]
                if isinstance(size, Atom) and size not in targets and _resolve_target(target, targets) != size:
                    is_same_named = dims.get_nominal_dim(size) == dims.get_nominal_dim(target)
                    is_data_dependent = dims.collect_symbols(target) & graph.definers.keys()
                    if is_same_named and not is_data_dependent and (size - 1) * (size - target) in guarded:
                        targets[size] = target
    return targets


def _resolve_target(size: Dim, targets: Mapping[Atom, Dim]) -> Dim:
    """Return the dimension at the end of the chain of `targets` that starts at `size`."""
    while isinstance(size, Atom) and size in targets:
        size = targets[size]
    return size


class _Expansion:
    """The expansion of each key of `targets` to its value.

    A flattened axis is expanded if the key is its outermost factor.
    """

    def __init__(self, targets: Mapping[Atom, Dim]) -> None:
        self._targets = targets
        #: The reduced dimensions, set by `find_conflicts`. Expanding them from 1 to 0 would drop their only element.
        self._reduced: set[Atom] = set()

    def _find_factor(self, size: Dim) -> Atom | None:
        """Return the expanded dimension that `size` is a multiple of, or None."""
        candidates = (atom for atom in dims.list_atoms(size) if atom in self._targets)
        return next((atom for atom in candidates if all(atom in term for term, _ in dims.get_terms(size))), None)

    def _find_factors(self, *shapes: Shape) -> set[Atom]:
        return {atom for shape in shapes for size in shape if (atom := self._find_factor(size)) is not None}

    def _expand_dim(self, size: Dim) -> Dim:
        atom = self._find_factor(size)
        return size if atom is None else dims.floordiv(size, atom) * _resolve_target(atom, self._targets)

    def _is_source(self, node: Value) -> bool:
        """Return whether no input of `node` has an expanded dimension."""
        return not self._find_factors(*(x.shape for x in node.inputs))

    def find_conflicts(self, graph: Graph) -> set[Atom]:
        """Return the dimensions that cannot be expanded in `graph`."""
        conflicts = self._find_factors(*(x.shape for x in graph.outputs))
        return conflicts.union(*map(self._find_node_conflicts, graph.nodes))

    def _find_node_conflicts(self, node: Value) -> set[Atom]:
        if self._is_source(node):
            return self._find_factors(tuple(size for size in node.shape if not isinstance(size, Atom)))
        op, shapes = node.op, [x.shape for x in node.inputs]
        if isinstance(op, Reshape):
            return {atom for _, atom in self._locate_factors(shapes[0]) ^ self._locate_factors(node.shape)}
        if isinstance(op, ir.Reduce) and op.combine in _IDEMPOTENT_REDUCTIONS:
            self._reduced |= self._find_factors(tuple(shapes[0][axis] for axis in op.resolve_axes(node.rank)))
            return set()
        # An axis that a guard equates with a differently named axis would have to be expanded with it.
        equated = [] if isinstance(op, Reindex) else [guard.expression for guard in node.guards if guard.is_equality]
        conflicts = {atom for expression in equated for atom in dims.list_atoms(expression) if atom in self._targets}
        if not isinstance(op, ir.Composite) or dims.collect_symbols(*op.get_dim_attributes()):
            return conflicts | self._find_factors(tuple(self._list_dependent_dims(node)))
        # A decomposition reads the expanded dimension from its operands, so it must build nothing else from it.
        for inner in op.trace_graph([x.type for x in node.inputs]).nodes[len(shapes) :]:
            if self._is_source(inner):
                used = dims.collect_symbols(*inner.shape, *inner.op.get_dim_attributes())
                conflicts |= {atom for atom in self._find_factors(*shapes) if atom.symbols & used}
            else:
                conflicts |= self._find_node_conflicts(inner)
        return conflicts

    def _locate_factors(self, shape: Shape) -> set[tuple[Dim, Atom]]:
        """Return each expanded dimension in `shape`, paired with the product of the preceding axes."""
        factors = ((axis, self._find_factor(size)) for axis, size in enumerate(shape))
        return {(dims.product(shape[:axis]), atom) for axis, atom in factors if atom is not None}

    def _list_dependent_dims(self, node: Value) -> Iterator[Dim]:
        """Yield the dimensions of the axes along which `node` does not treat indices independently."""
        shape = node.inputs[0].shape
        match node.op:
            case ir.Elementwise() | ir.Cast() | ir.Bitcast():
                pass
            case Reindex() as view:
                yield from self._list_view_dependent_dims(view, shape)
            case ir.MatMul():
                yield from (shape[-1], node.inputs[1].shape[-2])
            case ir.Conv():
                yield from (*shape[1:], *node.inputs[1].shape, *node.shape[1:])
            case ir.Gather(axis):
                yield from shape[axis : axis + len(node.inputs) - 1]
            case ir.Concat(axis) | ir.Scan(_, axis):
                yield from (x.shape[axis] for x in (node, *node.inputs))
            case ir.Reduce() as reduction:
                yield from (shape[axis] for axis in reduction.resolve_axes(node.rank))
            case ir.Pad(before, after):
                padded = [axis for axis in range(node.rank) if (before[axis], after[axis]) != (0, 0)]
                yield from (sizes[axis] for axis in padded for sizes in (shape, node.shape))
            case _:
                yield from (size for x in (node, *node.inputs) for size in x.shape)

    def _list_view_dependent_dims(self, view: Reindex, shape: Shape) -> Iterator[Dim]:
        for axis, size in enumerate(shape):
            mappings = [(view.shape[n], view.steps[n]) for n, source in enumerate(view.axes) if source == axis]
            if len(mappings) == 1 and view.starts[axis] == 0:
                ((count, step),) = mappings
                if (count, step) == (size, 1):
                    continue
                is_broadcast = not isinstance(step, int) and step == dims.is_less(1, size)
                if is_broadcast and self._expand_dim(size) == self._expand_dim(count):
                    continue
            yield from (size, *(count for count, _ in mappings))

    def rebuild_graph(self, graph: Graph) -> Graph:
        """Return `graph` with the dimensions expanded."""
        values: dict[Value, Value] = {}
        for node in graph.nodes:
            first_serial, operands = allocate_serial(), [values[x] for x in node.inputs]
            shape = tuple(map(self._expand_dim, node.shape))
            if self._is_source(node):
                result = broadcast_to(node.replace_inputs(operands), shape)
            elif isinstance(view := node.op, Reindex):
                sizes = (1 if axis is None else node.inputs[0].shape[axis] for axis in view.axes)
                steps = (step if self._find_factor(n) is None else 1 for n, step in zip(sizes, view.steps, strict=True))
                result = apply_view(dataclasses.replace(view, shape=shape, steps=tuple(steps)), *operands)
            elif isinstance(node.op, Reshape):
                result = ensure_shape(Reshape(shape)(*operands), shape)
            else:
                result = ensure_shape(node.replace_inputs(operands), shape)
            assign_origins([result], node.origins, first_serial)
            values[node] = result
        definers = {symbol: values[node] for symbol, node in graph.definers.items()}
        guards = ShapeGuards(graph.guards)
        for size in (size for size in self._targets if size in self._reduced):
            guards.require_at_least(self._expand_dim(size), size, "broadcast size {} is less than the input size {}")
        return graph.replace_fields(outputs=[values[x] for x in graph.outputs], guards=guards, definers=definers)


def hoist_broadcasts(graph: Graph) -> Graph:
    """Return `graph` with its broadcasts hoisted and all its guards kept. Subgraphs are not rewritten."""
    targets = _find_broadcasts(graph)
    while targets:
        expansion = _Expansion(targets)
        if not (conflicts := expansion.find_conflicts(graph)):
            return expansion.rebuild_graph(graph)
        targets = {size: target for size, target in targets.items() if size not in conflicts}
    return graph
