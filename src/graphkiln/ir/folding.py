"""Constant folding of the tensors that do not depend on input data: constants and shape arithmetic."""

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import dims, dtypes
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.indexing import Gather
from graphkiln.ir.interpreter import Interpreter
from graphkiln.ir.movement import Concat, Reshape
from graphkiln.ir.value import MAX_SYMBOLIC_ELEMENTS, Reindex, Sizes, Value


def try_fold_symbolic(value: Value) -> Array | None:
    """Return the elements of `value`, in an object array if any is symbolic, or None if they are data-dependent."""
    if not value.foldability:
        return None
    if not hasattr(value, "fold_cache"):
        for node in list_post_order([value], lambda y: [x for x in y.inputs if not hasattr(x, "fold_cache")], set()):
            object.__setattr__(node, "fold_cache", _fold_node(node))
    return value.fold_cache


def try_fold_constant(value: Value) -> Array | None:
    """Return the elements of `value`, or None if any is symbolic or data-dependent."""
    array = try_fold_symbolic(value)
    return None if array is None or array.dtype == object else array


def fold_static_elements(value: Value) -> Array:
    """Return the elements of `value`, a small integer tensor of static shape, with None for data-dependent ones."""

    def is_small_copy(node: Value) -> bool:
        is_small = all(isinstance(x.size, int) and x.size <= MAX_SYMBOLIC_ELEMENTS for x in (node, *node.inputs))
        return isinstance(node.op, Concat | Reindex | Reshape) and is_small and not _has_symbolic_attributes(node)

    arrays: dict[Value, Array] = {}
    for node in list_post_order([value], lambda node: node.inputs if is_small_copy(node) else (), set()):
        if (array := try_fold_symbolic(node)) is not None:
            arrays[node] = array.astype(object)
        elif is_small_copy(node):
            arrays[node] = node.op.evaluate_arrays(Interpreter(), [arrays[x] for x in node.inputs])
        else:
            arrays[node] = np.full(tuple(map(int, node.shape)), None)
    return arrays[value]


def _has_symbolic_attributes(node: Value) -> bool:
    return bool(dims.collect_symbols(*node.op.get_dim_attributes()))


def _fold_node(node: Value) -> Array | None:
    """Return the elements of `node` from the cached elements of its operands, or None."""
    operands = [x.fold_cache for x in node.inputs if x.fold_cache is not None]
    is_symbolic = _has_symbolic_attributes(node)
    if len(operands) < len(node.inputs) or (is_symbolic and not isinstance(node.op, Sizes)):
        return None
    try:
        if not is_symbolic and all(x.dtype != object for x in operands):
            result = np.asarray(Interpreter().evaluate_node(node, operands))
            return None if _has_float16_overflow(node, operands, result) else result
        max_size = max([int(node.size), *(x.size for x in operands)])
        if dtypes.get_kind(node.dtype) not in "biu" or max_size > MAX_SYMBOLIC_ELEMENTS:
            return None
        array = _fold_dims(node, operands)
    except GraphkilnError:
        return None  # a run that reaches this node reports the error
    return None if array is None else _convert_dims(node, array)


def _has_float16_overflow(node: Value, operands: list[Array], result: Array) -> bool:
    """Return whether `node` overflowed float16 on finite `operands`. A run keeps such a `result` in float32."""
    if node.op.is_data_movement or not operands or any(x.dtype != dtypes.FLOAT16 for x in (result, *operands)):
        return False
    return bool(np.isinf(result).any() and all(np.isfinite(x).all() for x in operands))


def _fold_dims(node: Value, operands: list[Array]) -> Array | None:
    """Evaluate `node` on `operands` as exact dimensions. The indices of a gather must be concrete."""
    data_count = 1 if isinstance(node.op, Gather) else len(operands)
    data, indices = operands[:data_count], operands[data_count:]
    if any(index.dtype == object for index in indices):
        return None
    data = [(x.astype(np.int64) if x.dtype == bool else x).astype(object) for x in data]
    if node.op.is_data_movement:
        return np.asarray(node.op.evaluate_arrays(Interpreter(), [*data, *indices]), object)
    return node.op.evaluate_dims(data)


def _convert_dims(node: Value, array: Array) -> Array | None:
    """Return the exact dimensions in `array` as the elements of `node`, or None if its dtype may not hold them."""
    if node.op.kind == "not" and node.dtype != bool:
        return None
    low, high = map(int, dtypes.get_value_range(node.dtype))
    is_symbolic = any(isinstance(element, dims.Polynomial) for element in array.flat)
    # Products of dimensions count elements in memory, so they fit int64 regardless of their bounds.
    if (is_symbolic and node.dtype == dtypes.INT64) or all(dims.is_always_within(x, low, high) for x in array.flat):
        return array if is_symbolic else array.astype(node.dtype)
    return None
