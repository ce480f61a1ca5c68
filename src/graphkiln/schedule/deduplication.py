"""Kernel deduplication: kernels that differ only in address offsets or in dimension symbols share one function.

Each difference becomes a kernel parameter: a symbol that an `AssignDims` step sets before each launch.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from graphkiln.ir import Dim, Symbol, dims
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, MemRef, Rewriter
from graphkiln.schedule.kernels import Kernel
from graphkiln.schedule.plan import AssignDims, KernelCost, Launch, Step, list_blocks, walk_steps

_MAX_OFFSET = 1 << 62

#: Everything that the machine code of a launch is generated from.
_Description: TypeAlias = tuple[Kernel, KernelCost]


class _Instance(NamedTuple):
    """A description as a template with parameters, and the values of those parameters."""

    template: _Description
    offsets: dict[Symbol, Dim]
    dimensions: dict[Symbol, Dim]


def _get_parameter(name: str, low: int = -_MAX_OFFSET, high: int = _MAX_OFFSET) -> Symbol:
    return dims.intern_symbol(("parameter", name, low, high), lambda: Symbol(name, low, high))


def _collect_symbols(description: _Description) -> list[Symbol]:
    """Return all symbols in `description` in order of creation, including loop variables and their extents' symbols."""
    leaves = expr.list_leaves(description)
    symbols: set[Symbol] = set()
    for leaf in leaves:  # the loop also visits what it appends
        if isinstance(leaf, Expr):
            leaves += (x for node in expr.walk_exprs([leaf]) for x in node.leaves if not isinstance(x, Expr))
            continue
        for symbol in dims.collect_symbols(leaf.address if isinstance(leaf, MemRef) else leaf) - symbols:
            symbols.add(symbol)
            leaves += expr.list_leaves((symbol.extent, isinstance(symbol, expr.IndirectIndex) and symbol.predicate))
    return sorted(symbols, key=lambda symbol: symbol.serial)


def _substitute_symbols(description: _Description, values: Mapping[Symbol, Dim]) -> _Description:
    """Substitute `values` everywhere in `description`, including the extents of loops."""
    values = dict(values)
    for loop in expr.filter_loop_vars(_collect_symbols(description)):
        values[loop] = loop.derive_loop("", dims.substitute(loop.extent, values))
    return Rewriter(values).rewrite(description)


def _is_invariant(factors: Sequence[Dim]) -> bool:
    return not (expr.find_loop_vars(*factors) or expr.find_indirect_indices(factors))


def _parameterize_offsets(description: _Description) -> tuple[_Description, dict[Symbol, Dim]]:
    """Replace the loop-invariant terms of each address in `description` by a parameter; also return their values."""
    parameters: dict[tuple[int, Dim], Symbol] = {}

    def parameterize_address(buffer: expr.BufferRef, address: Dim) -> Dim:
        if isinstance(buffer, expr.ScratchBuffer):
            return address
        offset = dims.from_terms(term for term in dims.get_terms(address) if _is_invariant(term[0]))
        return address - offset + parameters.setdefault((buffer, offset), _get_parameter(f"offset{len(parameters)}"))

    def parameterize_memref(ref: MemRef) -> MemRef:
        return ref._replace(address=parameterize_address(ref.buffer, ref.address))

    def parameterize_node(node: Expr) -> Expr:
        match node:
            case expr.MemoryAccess(ref):
                return replace(node, ref=parameterize_memref(ref))
            case expr.Apply(arguments=(expr.BufferAddress() as base, expr.IndexValue(dtype, index))):  # a row pointer
                return replace(node, arguments=(base, expr.IndexValue(dtype, parameterize_address(base.buffer, index))))
        return node

    rewrite = Rewriter(transform=parameterize_node).rewrite
    template = expr.map_leaves(description, lambda x: parameterize_memref(x) if isinstance(x, MemRef) else rewrite(x))
    return template, {parameter: offset for (_, offset), parameter in parameters.items()}


def _create_instance(description: _Description) -> _Instance:
    template, offsets = _parameterize_offsets(description)
    symbols = (symbol for symbol in _collect_symbols(template) if symbol.extent is None and symbol not in offsets)
    parameters = {x: _get_parameter(f"size{index}", *dims.get_bounds(x)) for index, x in enumerate(symbols)}
    if parameters:
        template = _substitute_symbols(template, parameters)
    return _Instance(template, offsets, {parameter: symbol for symbol, parameter in parameters.items()})


def _specialize_template(instances: Sequence[_Instance]) -> tuple[_Description, list[Symbol]]:
    """Return the most specific description that covers all `instances` of one template, and its parameters.

    A parameter with one value in all instances is replaced by it. Offsets at a fixed distance share one parameter.
    """
    first = instances[0]
    values = {x: dim for x, dim in first.dimensions.items() if all(other.dimensions[x] == dim for other in instances)}
    offset_parameters: dict[tuple[Dim, ...], Symbol] = {}
    for parameter, offset in first.offsets.items():
        deltas = tuple(instance.offsets[parameter] - offset for instance in instances)
        if all(delta == 0 for delta in deltas):
            values[parameter] = offset
        else:
            shared = offset_parameters.setdefault(deltas, parameter)
            values[parameter] = shared + offset - first.offsets[shared]
    parameters = [*offset_parameters.values(), *(x for x in first.dimensions if x not in values)]
    return _substitute_symbols(first.template, values), parameters


def deduplicate_kernels(steps: list[Step]) -> None:
    """Parameterize the launches in `steps` and in their nested blocks, in place."""
    groups: dict[_Description, dict[_Description, _Instance]] = defaultdict(dict)
    for description in dict.fromkeys((x.kernel, x.cost) for x in walk_steps(steps) if isinstance(x, Launch)):
        instance = _create_instance(description)
        groups[instance.template][description] = instance
    replacements: dict[_Description, tuple[_Description, dict[Symbol, Dim]]] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        shared, parameters = _specialize_template(list(group.values()))
        for description, instance in group.items():
            values = instance.offsets | instance.dimensions
            replacements[description] = shared, {parameter: values[parameter] for parameter in parameters}

    def parameterize_step(step: Step) -> list[Step]:
        if not isinstance(step, Launch) or (step.kernel, step.cost) not in replacements:
            return [step]
        (kernel, cost), values = replacements[step.kernel, step.cost]
        return [AssignDims(values), replace(step, kernel=kernel, cost=cost)]

    for block in [steps, *(block for step in walk_steps(steps) for block in list_blocks(step))]:
        block[:] = [new_step for step in block for new_step in parameterize_step(step)]
