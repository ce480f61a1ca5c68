"""Constant folding (fold-constants), except where storing the result would cost more than computing it."""

from graphkiln.ir import Constant, Iota, Reindex, Sizes, Value, constant, dtypes, try_fold_symbolic
from graphkiln.passes.expressions import is_constant
from graphkiln.rewrite import capture, rule

#: A result of up to this size is stored even if it is larger than its operands.
_MAX_EXPANDED_BYTES = 1 << 18
#: A broadcast is free at run time, so only one of about the size of a shape tensor is materialized.
_MAX_BROADCAST_ELEMENTS = 16


def _count_bytes(value: Value) -> int:
    return int(value.size) * value.dtype.itemsize


def _is_quantized_weight(value: Value) -> bool:
    is_low_precision = dtypes.get_kind(value.dtype) in "iux" and value.dtype.itemsize <= 2
    return is_low_precision and sum(dim != 1 for dim in value.shape) >= 2


def _is_folding_profitable(node: Value) -> bool:
    if isinstance(node.op, Reindex):
        return node.size <= max(node.inputs[0].size, _MAX_BROADCAST_ELEMENTS)
    if not node.op.is_data_movement and any(map(_is_quantized_weight, node.inputs)):
        return False
    return _count_bytes(node) <= max(sum(map(_count_bytes, node.inputs)), _MAX_EXPANDED_BYTES)


def _is_foldable_operand(value: Value) -> bool:
    """Return whether `value` is a constant, or a small broadcast or range that is itself left unfolded."""
    if isinstance(value.op, (Reindex, Iota)):
        return all(map(is_constant, value.inputs)) and _count_bytes(value) <= _MAX_EXPANDED_BYTES
    return isinstance(value.op, (Constant, Sizes))


@rule(capture("root"), "fold")
def fold_constant(root: Value) -> Value | None:
    """Evaluate `root` with the interpreter. A view of a constant stays a NumPy view, so no weight is copied."""
    if not root.is_constant_foldable or is_constant(root) or not all(map(_is_foldable_operand, root.inputs)):
        return None
    if not _is_folding_profitable(root) or (array := try_fold_symbolic(root)) is None:
        return None
    return None if isinstance(root.op, Sizes) and array.dtype == object else constant(array, root.dtype)


RULES = (fold_constant,)
