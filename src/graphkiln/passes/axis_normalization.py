"""Axis normalization (normalize-axes): one canonical form, so that equal reductions compare equal."""

from graphkiln.ir import Reduce, Value
from graphkiln.rewrite import match, rule


@rule(match(Reduce), "normalize-axes")
def normalize_reduction_axes(root: Value) -> Value | None:
    """Replace negative, unsorted, repeated or omitted axes of `root` with explicit, non-negative, sorted ones."""
    assert isinstance(root.op, Reduce)
    axes = root.op.resolve_axes(root.rank)
    return None if axes == root.op.axes else Reduce(root.op.combine, axes)(*root.inputs)


RULES = (normalize_reduction_axes,)
