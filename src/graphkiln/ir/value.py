"""Graph nodes (`Value`), the base class of operations (`Op`), and the operations that a node's operators build.

``x + 1`` builds a `Constant`, a broadcasting `Reindex` and an `Elementwise` node, so these are defined with `Value`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from graphkiln.errors import ShapeError
from graphkiln.ir import dims, dtypes, scalars
from graphkiln.ir.dims import Dim, Polynomial, Shape, Symbol
from graphkiln.ir.dtypes import BOOL, INT64, Array, DType
from graphkiln.ir.guards import ShapeGuard, ShapeGuards

MAX_SYMBOLIC_ELEMENTS = 256
_MAX_COMPARED_BYTES = 4096
_BROADCAST_MESSAGE = "dimension {} does not broadcast to {}"

#: A `Graph`. That class depends on this module, which only passes its instances through.
Subgraph: TypeAlias = Any
#: Provenance: the names of the source model's nodes that a node implements.
Origins: TypeAlias = tuple[str, ...]

_serials = itertools.count()


def allocate_serial() -> int:
    """Return a number between the `Value.serial` of all existing nodes and that of all later ones."""
    return next(_serials)


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


class EvaluationContext:
    """The state of one run that `Op.evaluate_arrays` reads. `Interpreter` is the implementation."""

    def __init__(self, run_count: int = 0) -> None:
        self.symbol_values: dict[Symbol, int] = {}
        self.run_count = run_count

    def evaluate_dim(self, dim: Dim) -> int:
        return int(dims.substitute(dim, self.symbol_values))

    def evaluate_shape(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.evaluate_dim, shape))

    def run_graph(self, graph: Subgraph, arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs of `graph` for the inputs `arrays`."""
        raise NotImplementedError


class Op:
    """An operation with its attributes. Subclasses are frozen dataclasses, so equal operations compare equal."""

    #: Whether the result depends only on the operands.
    is_foldable: ClassVar[bool] = True
    #: Whether `evaluate_arrays` only copies elements, so that it also accepts object arrays of dimensions.
    is_data_movement: ClassVar[bool] = False
    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        """Set the `kind` that dumps and reports show. It defaults to the class name in snake case."""
        cls._kind = kind or re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def kind(self) -> str:
        return self._kind

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        """Return the result type for `inputs`, adding to `guards` the conditions that keep the kernel within bounds."""
        raise NotImplementedError

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Any:
        """Compute the result for `inputs` in `context` with NumPy.

        This is the reference for kernels, and the constant folder.
        """
        raise NotImplementedError

    def evaluate_dims(self, inputs: Sequence[Array]) -> Array | None:
        """Compute the result for `inputs`, object arrays of dimensions, or return None if it has no symbolic form."""
        return None

    def get_dim_attributes(self) -> Iterable[Dim]:
        """Return the attributes that may be symbolic."""
        return ()

    def get_defined_symbols(self) -> tuple[Symbol, ...]:
        """Return the unbacked symbols whose values this operation determines."""
        return ()

    def get_subgraphs(self) -> tuple[Subgraph, ...]:
        return ()

    def replace_subgraphs(self, graphs: Sequence[Subgraph]) -> Op:
        """Return this operation with `graphs` as its subgraphs."""
        return self

    def __call__(self, *inputs: Value, guards: Iterable[ShapeGuard] = (), origins: Origins = ()) -> Value:
        """Build the node that applies this operation to `inputs`, with the additional `guards` and with `origins`."""
        all_guards = ShapeGuards(guards)
        result_type = self.infer_type(all_guards, inputs)
        node = _create_node(self, inputs, result_type, tuple(all_guards), origins)
        for symbol in self.get_defined_symbols():
            if symbol.definer is None:
                symbol.definer = node
        return node


def get_wire_name(field: dataclasses.Field[Any]) -> str:
    """Return the name of the attribute `field` in dumps and .kiln files: its "wire_name" metadata, or its own name."""
    return str(field.metadata.get("wire_name", field.name))


class Foldability(IntEnum):
    """The degree to which the elements of a node are known at compile time. It never exceeds that of an operand."""

    #: They depend on input data, or the shape is dynamic.
    NONE = 0
    #: They are computed from dimensions in a float or a large tensor, so they fold only if those are static.
    CONDITIONAL = 1
    #: They are integers that are computed from dimensions.
    SYMBOLIC = 2
    #: They are computed from constants only.
    CONSTANT = 3


_MIN_FOLDABILITY = Foldability.SYMBOLIC


def _infer_foldability(op: Op, inputs: Sequence[Value], dtype: DType, shape: Shape) -> Foldability:
    for x in inputs:
        if not x.foldability:  # the common case
            return x.foldability
    level = min((x.foldability for x in inputs), default=Foldability.CONSTANT)
    if not op.is_foldable or not all(isinstance(size, int) for size in shape):
        return Foldability.NONE
    if level is Foldability.CONSTANT and all(isinstance(size, int) for size in op.get_dim_attributes()):
        return level
    can_hold_dims = dtype.kind in "biu" and dims.product(shape) <= MAX_SYMBOLIC_ELEMENTS
    return min(level, Foldability.SYMBOLIC if can_hold_dims else Foldability.CONDITIONAL)


def _create_operator(name: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        return elementwise(name, other, self) if is_reflected else elementwise(name, self, other)

    return apply_operator


class _NodeFields:
    """The fields of a `Value`, which are writable while `_create_node` initializes them."""

    __slots__ = ("dtype", "fold_cache", "foldability", "guards", "inputs", "op", "origins", "serial", "shape")
    op: Op
    inputs: tuple[Value, ...]
    dtype: DType
    shape: Shape
    guards: tuple[ShapeGuard, ...]
    origins: Origins
    #: The creation order, which is topological. It is not part of the node's identity.
    serial: int
    foldability: Foldability
    #: The memoized result of `try_fold_symbolic`, which alone uses it. It is unset until then.
    fold_cache: Array | None


def _create_node(
    op: Op, inputs: tuple[Value, ...], type_: tuple[DType, Shape], guards: tuple[ShapeGuard, ...], origins: Origins
) -> Value:
    """Create a node of `op` on `inputs` with `type_`, `guards` and `origins`.

    A class change freezes it; `object.__setattr__` per field is slower.
    """
    node: Any = _NodeFields()
    node.op, node.inputs, node.guards, node.origins = op, inputs, guards, origins
    node.dtype, node.shape = type_
    node.serial, node.foldability = next(_serials), _infer_foldability(op, inputs, node.dtype, node.shape)
    node.__class__ = Value
    return cast(Value, node)


class Value(_NodeFields):
    """An immutable graph node, which stands for its result tensor. Calling an `Op` builds one.

    ``==`` is identity; the other operators build nodes. `origins` is metadata that no result depends on, and the only
    field that can be replaced, through `set_origins`.
    """

    __slots__ = ()
    __array_ufunc__ = None  # makes `array * value` build a node

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot assign to {name!r} of {self}: graph nodes are immutable")

    def replace_inputs(self, inputs: Sequence[Value]) -> Value:
        """Return this node with the operands `inputs`. Its type is inferred again only if theirs differ."""
        inputs = tuple(inputs)
        if inputs == self.inputs:
            return self
        for new, old in zip(inputs, self.inputs, strict=True):
            if new.shape != old.shape or new.dtype != old.dtype:
                return self.op(*inputs, origins=self.origins)
        return _create_node(self.op, inputs, (self.dtype, self.shape), self.guards, self.origins)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_constant_foldable(self) -> bool:
        """Whether the elements follow from constants and dimensions. Folding may still fail, as on an invalid index."""
        return self.foldability >= _MIN_FOLDABILITY

    def apply(self, name: str, *others: Operand) -> Value:
        """Apply the scalar operation `name` of `scalars.TABLE` to this value and `others`."""
        return elementwise(name, self, *others)

    __add__, __radd__ = _create_operator("add"), _create_operator("add", is_reflected=True)
    __sub__, __rsub__ = _create_operator("sub"), _create_operator("sub", is_reflected=True)
    __mul__, __rmul__ = _create_operator("mul"), _create_operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _create_operator("div"), _create_operator("div", is_reflected=True)
    __and__, __or__, __xor__ = _create_operator("and"), _create_operator("or"), _create_operator("xor")
    __lshift__, __rshift__ = _create_operator("shl"), _create_operator("shr")
    __lt__, __gt__ = _create_operator("less"), _create_operator("less", is_reflected=True)
    __le__, __ge__ = _create_operator("less_equal"), _create_operator("less_equal", is_reflected=True)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __invert__(self) -> Value:
        return self.apply("not")

    def __repr__(self) -> str:
        return f"<{self.op.kind} {self.dtype}{dims.format_shape(self.shape)}>"


Operand: TypeAlias = Value | Array | float | Dim


# Provenance


def set_origins(node: Value, origins: Origins) -> None:
    """Replace the provenance of the existing `node` by `origins`."""
    object.__setattr__(node, "origins", origins)


def assign_origins(results: Iterable[Value], origins: Origins, since: int) -> list[Value]:
    """Assign `origins` to `results` and their ancestors that have none and follow serial `since`; return those."""
    pending = list(results)
    visited: dict[Value, None] = {}
    while pending:
        node = pending.pop()
        if node.serial > since and not node.origins and node not in visited:
            visited[node] = None
            set_origins(node, origins)
            pending += node.inputs
            pending += (s.definer for s in dims.collect_symbols(*node.op.get_dim_attributes()) if s.definer is not None)
    return list(visited)


# Constants


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Op, kind="constant"):
    """A constant tensor. Small arrays compare by their bits, and large ones by identity."""

    array: Array

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return self.array

    def _get_key(self) -> object:
        array = self.array
        return (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _MAX_COMPARED_BYTES else id(array)

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._get_key() == other._get_key()


@dataclass(frozen=True)
class Sizes(Op, kind="sizes"):
    """A small tensor whose elements are symbolic dimensions."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType = INT64

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return np.array(context.evaluate_shape(self.elements), INT64).astype(self.dtype).reshape(self.shape)

    def evaluate_dims(self, inputs: Sequence[Array]) -> Array | None:
        return np.array(self.elements, object).reshape(self.shape) if self.dtype.kind in "biu" else None

    def get_dim_attributes(self) -> Iterable[Dim]:
        return self.elements


def constant(data: ArrayLike | Dim | Sequence[Dim], dtype: DTypeLike | None = None) -> Value:
    """Return a tensor of `dtype` with the numbers or dimensions in `data`. Dimensions default to int64."""
    array = np.asarray(data)
    if array.dtype == object and any(isinstance(element, Polynomial) for element in array.flat):
        elements = tuple(element if isinstance(element, Polynomial) else int(element) for element in array.flat)
        return Sizes(elements, array.shape, np.dtype(dtype or INT64))()
    with np.errstate(all="ignore"):
        return Constant(np.asarray(data, dtype or (INT64 if array.dtype == object else None)))()


def convert_to_value(operand: Operand, dtype: DType | None) -> Value:
    """Return `operand` if it is a node, and otherwise a constant of `dtype`."""
    return operand if isinstance(operand, Value) else constant(operand, dtype)


# Strided views and broadcasting


def require_nonnegative(guards: ShapeGuards, shape: Shape) -> Shape:
    """Add to `guards` that no dimension of `shape` is negative, and return `shape`."""
    for axis, size in enumerate(shape):
        guards.require_at_least(size, 0, f"shape[{axis}] must be at least 0, got {{}}", size)
    return shape


@dataclass(frozen=True)
class Reindex(Op, kind="reindex"):
    """A strided view: any combination of transpose, broadcast, slice and sliding window.

    The first element of the result is the operand's element at the index `starts`. Result axis ``j`` advances by
    ``steps[j]`` along operand axis ``axes[j]``, or broadcasts if that is None. The caller must keep the view in bounds.
    """

    shape: Shape
    axes: tuple[int | None, ...]
    steps: tuple[Dim, ...]
    starts: tuple[Dim, ...]
    is_data_movement = True

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        assert len(self.shape) == len(self.axes) == len(self.steps)
        assert len(self.starts) == inputs[0].rank
        return TensorType(inputs[0].dtype, require_nonnegative(guards, self.shape))

    def compute_source_index(self, index: Sequence[Dim]) -> tuple[Dim, ...]:
        """Return the operand index that the result `index` reads."""
        source = list(self.starts)
        for coordinate, axis, step in zip(index, self.axes, self.steps, strict=True):
            if axis is not None:
                source[axis] += coordinate * step
        return tuple(source)

    def get_permutation(self, operand_shape: Shape) -> tuple[int, ...] | None:
        """Return the axis permutation if this view is a transpose of a tensor of `operand_shape`, or else None."""
        order = tuple(axis for axis in self.axes if axis is not None)
        is_transpose = len(self.axes) == len(operand_shape) and sorted(order) == list(range(len(operand_shape)))
        is_transpose = is_transpose and self.shape == tuple(operand_shape[axis] for axis in order)
        return order if is_transpose and set(self.steps) <= {1} and set(self.starts) <= {0} else None

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        (x,) = inputs
        shape, steps, starts = map(context.evaluate_shape, (self.shape, self.steps, self.starts))
        if 0 in shape:
            return np.empty(shape, x.dtype)
        base = np.asarray(x[tuple(slice(start, None) for start in starts)], x.dtype)
        strides = [0 if axis is None else step * x.strides[axis] for axis, step in zip(self.axes, steps, strict=True)]
        if x.dtype.kind in "biu" or x.dtype.hasobject:
            return np.lib.stride_tricks.as_strided(base, shape, strides, writeable=False)
        # The array interface that as_strided uses cannot describe the types of ml_dtypes.
        bits = np.lib.stride_tricks.as_strided(base.view(f"u{x.itemsize}"), shape, strides, writeable=False)
        return bits.view(x.dtype)

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (*self.shape, *self.steps, *self.starts)


def _merge_shapes(shapes: Sequence[Shape], merge_dims: Callable[[Dim, Dim], Dim]) -> Shape:
    """Align `shapes` at their last axis, and reduce the dimensions other than 1 of each axis with `merge_dims`."""
    rank = max(map(len, shapes))
    sizes_by_axis = ([s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1] for axis in range(-rank, 0))
    return tuple(functools.reduce(merge_dims, sizes or [1]) for sizes in sizes_by_axis)


def infer_common_shape(guards: ShapeGuards, shapes: Sequence[Shape]) -> Shape:
    """Return the shape that `shapes` broadcast to if only a static 1 broadcasts, adding equalities to `guards`."""
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    return _merge_shapes(shapes, lambda a, b: guards.require_equal(a, b, _BROADCAST_MESSAGE))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to by NumPy's rules."""
    return _merge_shapes(shapes, dims.broadcast)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast `x` to `shape`, including each dynamic dimension that is 1 at run time."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    new_axis_count = len(shape) - x.rank
    if new_axis_count < 0:
        raise ShapeError(f"shape {dims.format_shape(x.shape)} does not broadcast to {dims.format_shape(shape)}")
    guards = ShapeGuards()
    axes: list[int | None] = [None] * new_axis_count
    steps: list[Dim] = [0] * new_axis_count
    for axis, (size, target) in enumerate(zip(x.shape, shape[new_axis_count:], strict=True)):
        if size == target or dims.is_never_equal(size, 1):
            guards.require_equal(size, target, _BROADCAST_MESSAGE)
            steps.append(1)
        else:
            guards.require_equal((size - 1) * (size - target), 0, _BROADCAST_MESSAGE, size, target)
            steps.append(dims.is_less(1, size))
        axes.append(None if steps[-1] == 0 else axis)
    return Reindex(shape, tuple(axes), tuple(steps), (0,) * x.rank)(x, guards=guards)


def align_shapes(values: Sequence[Value], trailing: int = 0) -> list[Value]:
    """Make explicit the broadcasts among `values` that depend on dynamic dimensions, ignoring `trailing` last axes."""
    prefixes = [x.shape[: x.rank - trailing] for x in values]
    if all(prefix == prefixes[0] or not prefix for prefix in prefixes):
        return list(values)
    shape = broadcast_shapes(*prefixes)
    aligned = []
    for x, prefix in zip(values, prefixes, strict=True):
        pairs = zip(prefix, shape[len(shape) - len(prefix) :], strict=True)
        aligned_prefix = (1 if size == 1 else target for size, target in pairs)
        aligned.append(broadcast_to(x, (*aligned_prefix, *x.shape[len(prefix) :])))
    return aligned


# Elementwise operations


def infer_common_dtype(operation: str, inputs: Sequence[Value], kinds: str = "biufx") -> DType:
    """Return the dtype of `inputs`. Raise `ShapeError` for `operation` unless they have one, of one of `kinds`."""
    dtype = inputs[0].dtype
    if any(x.dtype != dtype for x in inputs):
        raise ShapeError(f"{operation} requires operands of one dtype, got {', '.join(str(x.dtype) for x in inputs)}")
    if dtypes.get_kind(dtype) not in kinds:
        raise ShapeError(f"{operation} is not defined for {dtype}")
    return dtype


def map_dims(function: Callable[..., Dim], inputs: Sequence[Array]) -> Array:
    """Apply `function` elementwise to `inputs`, and return an object array of dimensions."""
    return np.asarray(np.frompyfunc(function, len(inputs), 1)(*(x.astype(object) for x in inputs)), object)


@dataclass(frozen=True)
class Elementwise(Op):
    """The operation `name` of `scalars.TABLE`. Missing leading axes and static dimensions of 1 broadcast."""

    name: str

    @property
    def kind(self) -> str:
        return self.name

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        scalar = scalars.TABLE[self.name]
        if len(inputs) != scalar.arity:
            raise ShapeError(f"{self.name} takes {scalar.arity} operands, got {len(inputs)}")
        if self.name == "where":
            infer_common_dtype("the condition of where", inputs[:1], "b")
        dtype = infer_common_dtype(self.name, inputs[self.name == "where" :], scalar.dtype_kinds)
        shape = infer_common_shape(guards, [x.shape for x in inputs])
        return TensorType(BOOL if scalar.is_comparison else dtype, shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return scalars.TABLE[self.name].evaluate(*map(dtypes.upcast_array, inputs))

    def evaluate_dims(self, inputs: Sequence[Array]) -> Array | None:
        function = scalars.TABLE[self.name].evaluate_dims
        if function is None and all(dims.is_always_within(dim, 0, 1) for x in inputs for dim in x.flat):
            function = scalars.BOOLEAN_DIM_FUNCTIONS.get(self.name)
        return map_dims(function, inputs) if function else None


def elementwise(name: str, *operands: Operand) -> Value:
    """Apply the scalar operation `name` to `operands` with NumPy's broadcasting. Scalars take the tensors' dtype."""
    conditions = [convert_to_value(x, BOOL) for x in operands[: name == "where"]]
    data = operands[len(conditions) :]
    dtype = next((x.dtype for x in data if isinstance(x, Value)), None)
    return Elementwise(name)(*align_shapes([*conditions, *(convert_to_value(x, dtype) for x in data)]))
