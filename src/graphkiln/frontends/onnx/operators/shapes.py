"""The operators that change the shape or the order of a tensor's elements."""

import functools
from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import Integers, convert_to_dims, parse_enum, resolve_length
from graphkiln.frontends.common.squeeze import squeeze_unit_axes
from graphkiln.frontends.onnx.containers import Item
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Dim, ShapeGuards, Symbol, Value, constant, dims, dtypes
from graphkiln.ir.value import broadcast_shapes, broadcast_to
from graphkiln.ops import dynamic, views
from graphkiln.ops.arithmetic import equal, where
from graphkiln.ops.block_rearrangement import depth_to_space, space_to_depth


@operator("Identity", accepts_containers=True)
def identity(x: Item) -> Item:
    return x


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0, node: Node) -> Value:
    target = operands.fold_elements(shape, "shape")
    if not allowzero:
        if 0 in target[x.rank :]:
            raise ShapeError(f"shape={target} has a 0 that copies an axis beyond the input's rank {x.rank}")
        target = _copy_zero_dims(x, target, node.guards)
    if None in target and not allowzero:
        copied = (*x.shape, *[0] * len(target))[: len(target)]
        shape = views.reshape(shape, (-1,))
        shape = where(equal(shape, 0), constant(copied, dtypes.INT64), shape)
    return dynamic.dynamic_reshape(x, shape, target)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else views.normalize_axis(axis, x.rank)
    return views.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    if axes is None or not resolve_length(axes, "axes"):
        return squeeze_unit_axes(x)
    if isinstance(axes, Value) and not operands.is_constant_operand(axes):
        return dynamic.dynamic_squeeze(x, axes)
    return views.squeeze(x, operands.require_constant_ints(axes, "axes"))


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    if resolve_length(axes, "axes") and isinstance(axes, Value) and not operands.is_constant_operand(axes):
        return dynamic.dynamic_unsqueeze(x, axes)
    return views.unsqueeze(x, operands.require_constant_ints(axes, "axes") if resolve_length(axes, "axes") else [])


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] = ()) -> Value:
    return views.transpose(x, perm or range(x.rank)[::-1])


@operator("Expand")
def expand(x: Value, shape: Value, *, node: Node) -> Value:
    target = tuple(convert_to_dims(shape, "size"))
    result = broadcast_shapes(x.shape, target)
    node.guards.extend(broadcast_to(broadcast_to(constant(False), target), result).guards)
    return broadcast_to(x, result)


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    return views.tile(x, convert_to_dims(repeats, "repeats"))


@operator("SpaceToDepth", "DepthToSpace")
def rearrange_blocks(x: Value, *, blocksize: int, mode: str = "DCR", node: Node) -> Value:
    rearrange = space_to_depth if node.op_type == "SpaceToDepth" else depth_to_space
    return rearrange(x, blocksize, parse_enum("mode", mode, {"DCR": False, "CRD": True}))


_AMBIGUOUS_ZERO_MESSAGE = "a computed 0 in shape copies input size {} to an empty tensor: export with allowzero=1"


def _flag_zero(size: Dim) -> Dim:
    """Return a dimension that is 1 if `size` is 0, and 0 otherwise."""
    return dims.maximum(1 - (size if dims.is_always_le(0, size) else dims.maximum(size, -size)), 0)


def _is_zero_implied(size: Dim, other: Dim) -> bool:
    """Return whether `other` is provably 0 whenever `size` is 0."""
    terms = dims.get_terms(size)
    if len(terms) == 1 and terms[0][0]:
        return all(dims.is_multiple(other, atom) for atom in terms[0][0])
    return dims.is_multiple(other, size)


def _has_equal_element_count(x: Value, target: Sequence[Dim | None]) -> bool:
    """Return whether `target`, read literally, has as many elements as `x` if same-named axes are equal."""
    count = dims.get_nominal_dim(x.size)
    target_count = dims.get_nominal_dim(dims.product(size for size in target if size is not None and size != -1))
    return dims.is_multiple(count, target_count) if -1 in target else target_count == count


def _copy_zero_dims(x: Value, target: Sequence[Dim | None], guards: ShapeGuards) -> list[Dim | None]:
    """Return `target` with its zeros replaced by the dimensions of `x`, adding any required guard to `guards`.

    This implements Reshape with ``allowzero=0``. None represents a data-dependent size. A size that is 0 only at run
    time is replaced too, but the exact expression would prevent every later reshape and broadcast from simplifying. A
    target that only splits and merges axes is therefore read literally. It has a 0 only if `x` is empty, and a guard
    rejects the runs in which copying would give that empty tensor another shape.
    """
    literal = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    copied: dict[int, Dim] = {}
    for axis, (size, input_size) in enumerate(zip(target, x.shape, strict=False)):
        can_be_zero = isinstance(size, dims.Polynomial) and not dims.is_never_equal(size, 0)
        if size is not None and can_be_zero and not _is_zero_implied(size, input_size):
            copied[axis] = input_size * _flag_zero(size)
    exact = [size if size is None else size + copied.get(axis, 0) for axis, size in enumerate(literal)]
    candidates = [target[axis] for axis in copied]
    depends_on_data = any(isinstance(size, Symbol) and size.definer is not None for size in candidates)
    if not copied or depends_on_data or not _has_equal_element_count(x, literal):
        return exact
    min_size = functools.reduce(dims.minimum, (size for size in exact if size is not None and size != -1))
    # Copying is an error unless it leaves a 0 for an empty tensor, or else no 0 next to a -1.
    is_valid = dims.minimum(min_size, 1) if -1 in target else _flag_zero(min_size)
    for size in copied.values():
        guards.require_equal(dims.minimum(size, is_valid), 0, _AMBIGUOUS_ZERO_MESSAGE, size)
    return literal
