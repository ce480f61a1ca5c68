"""The expressions of the loop IR: a typed DAG that computes one element from the loop variables.

Addresses are `Dim` polynomials in the loop variables, and count elements. Tensors are referenced by their index among
the kernel's arguments and all nodes are hash-consed, so kernels that do the same work compare equal.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from graphkiln.ir import Dim, DType, Symbol, dims, dtypes, scalars
from graphkiln.ir.graph import list_post_order

T = TypeVar("T")
#: A conjunction that is true where each of its terms is at least 0.
Predicate: TypeAlias = tuple[Dim, ...]


@dataclass(frozen=True)
class ScratchBuffer:
    """Thread-local memory through which a tuned kernel exchanges data with its loop nests."""

    name: str


ACCUMULATORS, INDIRECTION_BUFFER, ROW_SCALES = map(ScratchBuffer, ("accumulators", "indirection_buffer", "row_scales"))
#: The index of a kernel argument, or a scratch buffer.
BufferRef: TypeAlias = int | ScratchBuffer


class MemRef(NamedTuple):
    """A reference to the element of `buffer` at `address`."""

    buffer: BufferRef
    address: Dim
    dtype: DType


class LoopVar(Symbol):
    """A loop variable that runs from 0 to `extent`. `get_loop_var` returns the interned instance.

    `depth` is the number of reductions that enclose the loop's body. It keeps nested reductions' variables distinct.
    """

    __slots__ = ("depth",)
    extent: Dim

    def __init__(self, name: str, extent: Dim, depth: int) -> None:
        super().__init__(name, extent=extent)
        self.depth = depth

    def __bool__(self) -> bool:
        """Return True, so that the truth value of an optional loop variable tells whether it is present."""
        return True

    def __repr__(self) -> str:
        return f"{self.name}_{self.depth}" if self.depth > 1 else self.name

    def derive_loop(self, suffix: str, extent: Dim) -> LoopVar:
        """Return the variable of a loop of `extent` steps that replaces this one, with `suffix` added to its name."""
        return get_loop_var(self.name + suffix, extent, self.depth)


class IndirectIndex(Symbol):
    """An index that `value` reads from data. Negative values wrap around; it is bounds-checked where `predicate` holds.

    `error_id` identifies the gather or scatter in the error message.
    """

    __slots__ = ("error_id", "predicate", "value")
    extent: Dim

    def __init__(self, value: Expr, extent: Dim, predicate: Predicate, error_id: int) -> None:
        super().__init__("indirect", extent=extent)
        self.value, self.predicate, self.error_id = value, predicate, error_id


_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def _get_intern_key(value: object) -> object:
    """Return a hashable key for the structure of `value` that keeps no symbol or expression alive."""
    if isinstance(value, tuple):
        return tuple(map(_get_intern_key, value))
    if isinstance(value, dims.Polynomial):
        return dims.get_sort_key(value)
    return id(value) if isinstance(value, Expr) else value


def get_loop_var(name: str, extent: Dim, depth: int = 0) -> LoopVar:
    """Return the interned loop variable with `name`, `extent` and reduction `depth`."""
    return dims.intern_symbol(_get_intern_key((LoopVar, name, extent, depth)), lambda: LoopVar(name, extent, depth))


def get_loop_vars(prefix: str, shape: Sequence[Dim], depth: int = 0) -> tuple[Dim, ...]:
    """Return a loop variable at `depth` for each axis of `shape`, named `prefix` plus the axis.

    An axis of dimension 1 gets the index 0 instead.
    """
    return tuple(0 if size == 1 else get_loop_var(f"{prefix}{axis}", size, depth) for axis, size in enumerate(shape))


def get_indirect_index(value: Expr, extent: Dim, predicate: Predicate, error_id: int) -> IndirectIndex:
    """Return the interned `IndirectIndex` of `value` into an axis of `extent`, with `predicate` and `error_id`."""
    parts = (value, extent, predicate, error_id)
    return dims.intern_symbol(_get_intern_key((IndirectIndex, *parts)), lambda: IndirectIndex(*parts))


def filter_loop_vars(index: Iterable[Dim]) -> tuple[LoopVar, ...]:
    """Return the components of `index` that are plain loop variables."""
    return tuple(component for component in index if isinstance(component, LoopVar))


def find_indirect_indices(indices: Iterable[Dim]) -> list[IndirectIndex]:
    """Return the indirect indices that occur in `indices`, in order of creation."""
    return sorted((s for s in dims.collect_symbols(*indices) if isinstance(s, IndirectIndex)), key=attrgetter("serial"))


def find_loop_vars(*indices: Dim) -> frozenset[LoopVar]:
    """Return the loop variables that `indices` depend on, directly or through indirect indices."""
    direct = frozenset(filter_loop_vars(dims.collect_symbols(*indices)))
    return direct.union(*(x.value.free_vars | find_loop_vars(*x.predicate) for x in find_indirect_indices(indices)))


class _HashConsing(type):
    """The metaclass that makes a constructor return the existing node with equal fields, if there is one."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        node = super().__call__(*args, **kwargs)
        node.__dict__["fields"] = tuple(vars(node).values())
        return _interned.setdefault((cls, _get_intern_key(node.fields)), node)


class Expr(metaclass=_HashConsing):
    """The base class of all nodes, which are immutable and compare by identity."""

    dtype: DType
    fields: tuple[object, ...]

    @cached_property
    def leaves(self) -> list[Leaf]:
        return list_leaves(self.fields)

    @cached_property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Expr))

    @cached_property
    def indices(self) -> tuple[Dim, ...]:
        """The node's own address, predicate terms and other index expressions."""
        leaves = () if isinstance(self, Reduction) else self.leaves
        return tuple(x.address if isinstance(x, MemRef) else x for x in leaves if not isinstance(x, Expr))

    @cached_property
    def dependencies(self) -> tuple[Expr, ...]:
        """The operands, followed by the values of the indirect indices."""
        return (*self.operands, *(index.value for index in find_indirect_indices(self.indices)))

    @cached_property
    def free_vars(self) -> frozenset[LoopVar]:
        """The loop variables that the value depends on."""
        loops = find_loop_vars(*self.indices).union(*map(attrgetter("free_vars"), self.operands))
        return loops.difference(self.loops) if isinstance(self, Reduction) else loops

    @property
    def cost(self) -> int:
        """The approximate number of vector instructions for this node alone."""
        return scalars.TABLE[self.name].cost if isinstance(self, Apply) and self.name in scalars.TABLE else 1


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    """A scalar constant. It is held as bytes, so that -0.0 and NaN are hash-consed correctly."""

    dtype: DType
    data: bytes

    @property
    def number(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """The index expression `index`, converted to `dtype`."""

    dtype: DType
    index: Dim


@dataclass(frozen=True, eq=False)
class BufferAddress(Expr):
    """The base address of `buffer` as an integer."""

    dtype: DType
    buffer: BufferRef


@dataclass(frozen=True, eq=False)
class RunCounter(Expr):
    """The run counter of the execution context."""

    dtype: DType


@dataclass(frozen=True, eq=False)
class MemoryAccess(Expr):
    """The base class of loads and stores."""

    ref: MemRef

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.ref.dtype


@dataclass(frozen=True, eq=False)
class Load(MemoryAccess):
    """The element at `ref`, or 0 where `predicate` is false. The reduction `after` must first write that element."""

    predicate: Predicate = ()
    after: Expr | None = None


@dataclass(frozen=True, eq=False)
class Store(MemoryAccess):
    """A store of `value` to `ref`. The scalar operation `combine` merges it with the element in memory."""

    value: Expr
    combine: str | None = None


class CacheWrite(Store):
    """A store within an expression, which caches an intermediate for a later `Load`. It evaluates to `value`."""


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """The scalar operation `name`, which is a key of `scalars.TABLE` or "fma", applied to `arguments`."""

    dtype: DType
    name: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Convert(Expr):
    """The numeric conversion of `value` to `dtype`."""

    dtype: DType
    value: Expr


@dataclass(frozen=True, eq=False)
class Reinterpret(Expr):
    """The bitcast of `value` to `dtype`."""

    dtype: DType
    value: Expr


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """`if_true` where `predicate` holds, and `if_false` elsewhere."""

    dtype: DType
    predicate: Predicate
    if_true: Expr
    if_false: Expr


@dataclass(frozen=True, eq=False)
class Reduction(Expr):
    """The reduction of `term` over `loops`, which it binds. `combine` is a scalar operation or "mean"."""

    dtype: DType
    combine: str
    loops: tuple[LoopVar, ...]
    term: Expr


@dataclass(frozen=True, eq=False)
class PrefixScan(Expr):
    """The inclusive scan of `term` along the innermost loop, whose current iteration is `step`."""

    dtype: DType
    combine: str
    step: Dim
    term: Expr


def build_literal(value: object, dtype: DType) -> Expr:
    """Return the constant `value`, converted to `dtype`."""
    with np.errstate(over="ignore"):
        return Literal(dtype, np.array(value, dtype).tobytes())


def build_apply(name: str, *arguments: Expr) -> Expr:
    """Return the scalar operation `name` on `arguments`. Unless it is a comparison, it has the last one's dtype."""
    is_comparison = name in scalars.TABLE and scalars.TABLE[name].is_comparison
    return Apply(dtypes.BOOL if is_comparison else arguments[-1].dtype, name, arguments)


def build_select(predicate: Predicate, if_true: Expr, if_false: Expr) -> Expr:
    """Return a `Select` between `if_true` and `if_false`, or just `if_true` if `predicate` has no terms."""
    return Select(if_true.dtype, predicate, if_true, if_false) if predicate else if_true


def walk_exprs(roots: Iterable[Expr]) -> list[Expr]:
    """Return all nodes reachable from `roots`, in post-order."""
    return list_post_order(roots, attrgetter("dependencies"), set())


def find_exprs(node_type: type[T], roots: Iterable[Expr]) -> list[T]:
    """Return the nodes of `node_type` reachable from `roots`, in post-order."""
    return [node for node in walk_exprs(roots) if isinstance(node, node_type)]


def estimate_instructions(roots: Iterable[Expr], loop: LoopVar) -> int:
    """Estimate the instruction count of `roots` in one iteration of `loop`, after invariants are hoisted."""
    nodes = list_post_order(roots, lambda node: node.dependencies if loop in node.free_vars else (), set())
    return sum(node.cost for node in nodes if loop in node.free_vars)


#: What the tuples and dataclasses of a kernel description, and the fields of a node, are traversed down to.
Leaf: TypeAlias = Expr | MemRef | dims.Polynomial


@cache
def _get_field_names(cls: type) -> Sequence[str]:
    return [field.name for field in fields(cls)] if is_dataclass(cls) else getattr(cls, "_fields", ())


def get_fields(value: Any) -> dict[str, Any]:
    """Return the fields of the dataclass or named tuple `value` by name; any other object has none."""
    return {name: getattr(value, name) for name in _get_field_names(value.__class__)}


def list_leaves(value: object) -> list[Leaf]:
    """Return the leaves of the nested tuples and dataclasses in `value`, in field order."""
    if isinstance(value, Leaf):
        return [value]
    parts = value if isinstance(value, tuple) else get_fields(value).values()
    return [leaf for part in parts for leaf in list_leaves(part)]


def map_leaves(value: Any, transform: Callable[[Any], object]) -> Any:
    """Rebuild the nested tuples and dataclasses in `value` with `transform` applied to each leaf."""
    if isinstance(value, Leaf):
        return transform(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_leaves(item, transform) for item in value)
    parts = {name: map_leaves(part, transform) for name, part in get_fields(value).items()}
    return replace(value, **parts) if parts else value


class Rewriter:
    """A memoized bottom-up rewrite of expressions.

    It substitutes `values` for symbols, swaps the nodes in `replacements`, and applies `transform` to all other nodes.
    """

    def __init__(
        self,
        values: Mapping[Any, Dim] | None = None,
        transform: Callable[[Expr], Expr] | None = None,
        replacements: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._values: dict[Symbol, Dim] = dict(values or {})
        self._transform = transform
        self._results: dict[Any, Any] = dict(replacements or {})
        self._skips_invariants = not (transform or replacements) and all(isinstance(x, LoopVar) for x in self._values)

    def rewrite(self, value: T) -> T:
        """Return `value`, which is a leaf or a structure of leaves, with the rewrite applied."""
        return cast(T, map_leaves(value, self._rewrite_leaf))

    def _rewrite_leaf(self, leaf: Leaf) -> Any:
        if isinstance(leaf, MemRef):
            return MemRef(leaf.buffer, self.rewrite(leaf.address), leaf.dtype)
        if leaf not in self._results:
            self._results[leaf] = self._rewrite_node(leaf) if isinstance(leaf, Expr) else self._rewrite_index(leaf)
        return self._results[leaf]

    def _rewrite_index(self, index: Dim) -> Dim:
        for old in find_indirect_indices([index]):
            if old not in self._values:
                value, extent, predicate = self.rewrite((old.value, old.extent, old.predicate))
                self._values[old] = get_indirect_index(value, extent, predicate, old.error_id)
        return dims.substitute(index, self._values)

    def _rewrite_node(self, node: Expr) -> Expr:
        if self._skips_invariants and node.free_vars.isdisjoint(self._values):
            return node
        if list(map(self._rewrite_leaf, node.leaves)) != node.leaves:
            node = type(node)(*self.rewrite(node.fields))
        return self._transform(node) if self._transform else node
