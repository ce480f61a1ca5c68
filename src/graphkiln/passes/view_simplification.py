"""View simplification (simplify-views). The shape guards of a removed view stay in the graph."""

from dataclasses import replace

import numpy as np

from graphkiln.ir import Concat, Constant, Dim, Gather, Iota, Pad, Reindex, Reshape, Shape, Value, dims, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.views import narrow, reshape
from graphkiln.passes import strided_views
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, get_array, get_splat_value
from graphkiln.passes.strided_views import BROADCAST_STEP, create_view, is_in_bounds
from graphkiln.rewrite import capture, match, rule

x = capture("x")


@rule(match(Reshape, x), "join-reshape")
def simplify_reshape(root: Value, x: Value) -> Value | None:
    """Remove the reshape `root` if it is an identity, or compose it with the view `x`."""
    if x.shape == root.shape:
        return x
    if isinstance(x.op, Reshape):
        return reshape(x.inputs[0], root.shape)
    if isinstance(x.op, Reindex) and (view := strided_views.fold_output_reshape(x.op, root.shape)):
        return view(*x.inputs)
    return None


@rule(match(Reindex, x), "join-reindex")
def simplify_reindex(root: Value, x: Value) -> Value | None:
    """Compose the strided view `root` with the view `x`, or convert it to a reshape if it keeps the element order."""
    assert isinstance(root.op, Reindex)
    if isinstance(x.op, Reindex):
        return strided_views.compose_views(root.op, x.op)(*x.inputs)
    if strided_views.is_reshape(root.op, x.shape):
        return reshape(x, root.shape)
    if isinstance(x.op, Reshape) and (view := strided_views.fold_input_reshape(root.op, x)):
        return view(*x.inputs)
    return None


@rule(match(Pad), "drop-empty-padding")
def remove_empty_padding(root: Value) -> Value | None:
    return root.inputs[0] if all(amount == 0 for amount in root.op.get_dim_attributes()) else None


@rule(match(Gather, x, capture("index", match(Constant))), "gather-to-slice")
def convert_gather_to_slice(root: Value, x: Value, index: Value) -> Value | None:
    """Replace the gather `root` with a slice of `x` if the constant `index` is evenly spaced and in bounds."""
    assert isinstance(root.op, Gather)
    indices, size = get_array(index).ravel().astype(np.int64), x.shape[root.op.axis]
    if not indices.size or (indices.min() < 0 <= indices.max()):
        return None
    if not dims.is_always_le(max(int(indices.max()) + 1, -int(indices.min())), size):
        return None
    start, step = int(indices[0]), int(indices[1] - indices[0]) if indices.size > 1 else 1
    if np.any(np.diff(indices) != step):
        return None
    return reshape(narrow(x, root.op.axis, start + size if start < 0 else start, indices.size, step), root.shape)


def _match_iota_view(index: Value, shape: Shape) -> Reindex | None:
    """Return `index`, broadcast to `shape`, as a strided view of the sequence 0, 1, 2, ..., or None."""
    if (scalar := get_splat_value(index)) is not None:
        return create_view(shape, [BROADCAST_STEP] * len(shape), [scalar])
    source, view = strided_views.collapse_views(broadcast_to(index, shape))
    return view if isinstance(source.op, Iota) and source.dtype == dtypes.INT64 else None


@rule(match(Gather), "gather-to-view")
def convert_gather_to_view(root: Value) -> Value | None:
    """Replace the gather `root` with a view if its indices are in-bounds views of an iota, as in exported masks."""
    assert isinstance(root.op, Gather)
    (x, *indices), first_axis = root.inputs, root.op.axis
    trailing_axes = range(first_axis + len(indices), x.rank)
    index_shape = root.shape[first_axis : root.rank - len(trailing_axes)]
    steps, starts = [BROADCAST_STEP] * len(index_shape), list[Dim]([0] * x.rank)
    for axis, index in enumerate(indices, first_axis):
        if not (iota_view := _match_iota_view(index, index_shape)) or not is_in_bounds(iota_view, 0, x.shape[axis]):
            return None
        starts[axis] = iota_view.starts[0]
        for index_axis, (source_axis, step) in enumerate(strided_views.get_axis_steps(iota_view)):
            if source_axis is not None:
                if steps[index_axis] != BROADCAST_STEP:
                    return None
                steps[index_axis] = (axis, step)
    steps = [*((axis, 1) for axis in range(first_axis)), *steps, *((axis, 1) for axis in trailing_axes)]
    return create_view(root.shape, steps, starts)(x)


@rule(match(Reindex, capture("concat", match(Concat))), "view-one-piece")
def bypass_concat(root: Value, concat: Value) -> Value | None:
    """Apply the view `root` to one operand of `concat` if it reads no other operand."""
    assert isinstance(root.op, Reindex)
    assert isinstance(concat.op, Concat)
    axis, starts = concat.op.axis, list(root.op.starts)
    for operand in concat.inputs[:MAX_MATCH_DEPTH]:
        if is_in_bounds(view := replace(root.op, starts=tuple(starts)), axis, operand.shape[axis]):
            return view(operand)
        starts[axis] -= operand.shape[axis]
    return None


RULES = (
    simplify_reshape, simplify_reindex, bypass_concat, remove_empty_padding, convert_gather_to_slice,
    convert_gather_to_view,
)  # fmt: skip
