"""Attention fusion (recognize-attention and simplify-attention).

The pattern is a softmax between two matmuls, with any scaling, biases, masks and views in between.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphkiln.ir import Cast, MatMul, Reindex, Reshape, Shape, Value, constant, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.attention import Attention
from graphkiln.ops.normalization import Softmax
from graphkiln.ops.views import move_axis, reshape
from graphkiln.passes import expressions, strided_views
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, expand_rank, get_splat_value, is_normal, match_affine_op
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import get_kind, list_operand_orders
from graphkiln.rewrite.provenance import VIEW_OPS

#: The maximum number of views and arithmetic operations between the first matmul and the softmax.
_MAX_SCORE_OP_COUNT = 10


def _reshape_batch(operand: Value, old_batch: Shape, new_batch: Shape) -> Value:
    """Reshape the batch axes of `operand`, which broadcast to `old_batch`, to `new_batch`."""
    if old_batch == new_batch:
        return expand_rank(operand, len(old_batch) + 2)
    matrix_shape = expand_rank(operand, max(operand.rank, 2)).shape[-2:]
    return reshape(broadcast_to(operand, (*old_batch, *matrix_shape)), (*new_batch, *matrix_shape))


@dataclass(frozen=True)
class _Scores:
    """The expression ``query @ key.T * scale + bias`` with the batch shape `batch`.

    The node that it describes may have reshaped the batch axes. In the methods, `node` is that node and `result`
    is its user.
    """

    batch: Shape
    query: Value
    key: Value
    scale: float
    bias: Value | None = None
    #: These three fields have the same meaning as in `Attention`.
    mask: Value | None = None
    softcap: float | None = None
    min_score: float | None = None

    def reshape_batch(self, batch: Shape) -> _Scores:
        query, key = (_reshape_batch(operand, self.batch, batch) for operand in (self.query, self.key))
        bias, mask = (None if x is None else _reshape_batch(x, self.batch, batch) for x in (self.bias, self.mask))
        return replace(self, batch=batch, query=query, key=key, bias=bias, mask=mask)

    def apply_view(self, view: Reindex, node: Value) -> _Scores | None:
        """Apply `view` of `node` if it keeps each score matrix intact or transposes it, as an einsum does."""
        rank, steps = node.rank, strided_views.get_axis_steps(view)
        matrix_axes = (rank - 2, rank - 1)
        row_step, column_step = ((i, 1) if node.shape[i] != 1 else strided_views.BROADCAST_STEP for i in matrix_axes)
        is_transposed = steps[-2:] != [row_step, column_step] or view.shape[-2:] != node.shape[-2:]
        if is_transposed and (steps[-2:] != [column_step, row_step] or view.shape[-2:] != node.shape[-2:][::-1]):
            return None
        if view.starts[-2:] != (0, 0) or any(axis in matrix_axes for axis, _ in steps[:-2]):
            return None
        batch_steps = [*steps[:-2], (rank - 2, 1), (rank - 1, 1)]

        def view_operand(operand: Value, swap_axes: bool = False) -> Value:
            matrix_shape = expand_rank(operand, rank).shape[-2:]
            batch_view = strided_views.create_view((*view.shape[:-2], *matrix_shape), batch_steps, view.starts)
            result = batch_view(broadcast_to(operand, (*node.shape[:-2], *matrix_shape)))
            return move_axis(result, -1, -2) if swap_axes else result

        scores = self.reshape_batch(node.shape[:-2])
        query, key = (scores.key, scores.query) if is_transposed else (scores.query, scores.key)
        bias, mask = (None if x is None else view_operand(x, is_transposed) for x in (scores.bias, scores.mask))
        query, key = view_operand(query), view_operand(key)
        return replace(self, batch=view.shape[:-2], query=query, key=key, bias=bias, mask=mask)

    def add_bias(self, bias: Value, node: Value, result: Value) -> _Scores:
        """Return the scores for `result`, which is `node` plus `bias`."""
        scores = self.reshape_batch(node.shape[:-2])
        if scores.bias is not None:
            bias = cast(scores.bias, bias.dtype) + bias
        return replace(scores, batch=result.shape[:-2], bias=bias)

    def apply_scale(self, factor: float) -> _Scores:
        bias = None if self.bias is None else expressions.apply_factor(self.bias, factor)
        if self.softcap is None:
            return replace(self, scale=self.scale * factor, bias=bias)
        return replace(self, softcap=self.softcap * factor, bias=bias)

    def apply_multiplicative_mask(self, mask: Value, node: Value, result: Value) -> _Scores | None:
        """Return the scores for `result`, which is `node` times `mask`: zeros and ones, or a per-head temperature."""
        if self.bias is not None:
            return None
        scores = self.reshape_batch(node.shape[:-2])
        return replace(scores, batch=result.shape[:-2], bias=constant(-0.0, node.dtype), mask=mask)

    def apply_boolean_mask(self, mask: Value, fill: Value, node: Value, result: Value) -> _Scores | None:
        """Return the scores for `result`, which is `node` where `mask` is true and `fill` elsewhere.

        A bias without the mask would propagate the NaN of a masked key.
        """
        if self.mask is not None and self.mask.dtype != dtypes.BOOL:
            return None
        scores = self.reshape_batch(node.shape[:-2])
        bias = where(mask, -0.0 if scores.bias is None else cast(scores.bias, fill.dtype), fill)
        mask = mask if scores.mask is None else mask & scores.mask
        return replace(scores, batch=result.shape[:-2], bias=bias, mask=mask)


def _extract_scale(value: Value, context: Context, max_depth: int = MAX_MATCH_DEPTH) -> tuple[float, Value]:
    """Split the query or key `value` into a positive factor and a tensor, up to `max_depth` nodes deep in `context`.

    The tensor is unscaled. The search continues through single-use views.
    """
    if max_depth and context.has_one_use(value):
        if isinstance(value.op, VIEW_OPS):
            factor, unscaled = _extract_scale(value.inputs[0], context, max_depth - 1)
            return factor, value.replace_inputs([unscaled])
        if (affine := match_affine_op(value)) and affine.slope > 0 and not affine.intercept:
            factor, unscaled = _extract_scale(affine.base, context, max_depth - 1)
            return factor * affine.slope, unscaled
    return 1, value


def _is_matrix_transpose(value: Value) -> bool:
    order = (*range(value.rank - 2), value.rank - 1, value.rank - 2)
    return isinstance(value.op, Reindex) and value.op.get_permutation(value.inputs[0].shape) == order


def _is_batch_reshape_or_cast(value: Value) -> bool:
    """Return whether `value` reshapes only batch axes, or is a cast that the kernel's compute dtype makes redundant."""
    if isinstance(value.op, Cast):
        return dtypes.get_compute_dtype(value.dtype) == dtypes.get_compute_dtype(value.inputs[0].dtype)
    if not isinstance(value.op, Reshape) or value.rank < 2:
        return False
    return value.shape[-2:] == value.inputs[0].shape[-2:] and value.size == value.inputs[0].size


def _match_scores(value: Value, context: Context, max_depth: int = _MAX_SCORE_OP_COUNT) -> _Scores | None:
    """Match `value` as a matmul followed by fewer than `max_depth` operations that have one use in `context`.

    The operations must be views and arithmetic that `Attention` supports.
    """
    if not max_depth or not context.has_one_use(value):
        return None
    if isinstance(value.op, MatMul):
        (query_scale, query), (key_scale, key) = (_extract_scale(operand, context) for operand in value.inputs)
        return _Scores(value.shape[:-2], query, move_axis(key, -1, -2), query_scale * key_scale)
    if _is_batch_reshape_or_cast(value):
        return _match_scores(value.inputs[0], context, max_depth - 1)
    if isinstance(value.op, Reindex):
        scores = _match_scores(value.inputs[0], context, max_depth - 1)
        return scores.apply_view(value.op, value.inputs[0]) if scores else None
    return _match_score_arithmetic(value, context, max_depth - 1)


def _match_score_arithmetic(value: Value, context: Context, max_depth: int) -> _Scores | None:
    """Match `value` as an elementwise operation on scores that match within `max_depth` nodes in `context`.

    Only views may follow a clamp to a minimum score.
    """

    def match_operand(operand: Value) -> _Scores | None:
        scores = _match_scores(operand, context, max_depth) if operand.shape[-2:] == value.shape[-2:] else None
        return scores if scores and scores.min_score is None else None

    kind = get_kind(value)
    if (affine := match_affine_op(value)) and affine.slope > 0 and not affine.intercept:
        return (scores := match_operand(affine.base)) and scores.apply_scale(affine.slope)
    if kind == "tanh" and (scores := match_operand(value.inputs[0])):
        return replace(scores, softcap=1.0) if scores.bias is None and scores.softcap is None else None
    if isinstance(value.op, Clamp) and value.op.high is None and (scores := match_operand(value.inputs[0])):
        return replace(scores, min_score=value.op.low)
    if kind in ("add", "sub", "mul"):
        for operand, other in list_operand_orders(value):
            if scores := match_operand(operand):
                apply_other = scores.apply_multiplicative_mask if kind == "mul" else scores.add_bias
                return apply_other(-other if kind == "sub" else other, operand, value)
    if kind == "where":
        condition, true_value, false_value = value.inputs
        for operand, fill in ((true_value, false_value), (false_value, true_value)):
            if scores := match_operand(operand):
                mask = condition if operand is true_value else ~condition
                return scores.apply_boolean_mask(mask, fill, operand, value)
    return None


def _match_nan_guard(value: Value, context: Context) -> Value | None:
    """Return w if `value` is ``where(w == w, w, 0)`` and w has no other user in `context`; otherwise None."""
    if get_kind(value) != "where":
        return None
    condition, weights, fill = value.inputs
    is_guard = get_kind(condition) == "equal" and condition.inputs == (weights, weights) and get_splat_value(fill) == 0
    has_no_other_user = context.has_one_use(condition) and context.uses(weights) == 3
    return weights if is_guard and has_no_other_user and weights.shape == value.shape else None


def _build_attention(shape: Shape, weights: Value, values: Value, context: Context) -> Value | None:
    """Return the matmul of `weights` and `values` in `context` as an `Attention` node with result shape `shape`.

    Return None if `weights` is not a softmax of scores, or if another user would cause either to be computed twice.
    """
    if not context.has_one_use(weights):
        return None
    softmax, has_nan_guard = weights, False
    for _ in range(MAX_MATCH_DEPTH):
        if (unguarded := _match_nan_guard(softmax, context)) is not None:
            softmax, has_nan_guard = unguarded, True
        elif _is_batch_reshape_or_cast(softmax) and context.has_one_use(softmax.inputs[0]):
            softmax = softmax.inputs[0]
        else:
            break
    if softmax.op != Softmax(softmax.rank - 1) or (scores := _match_scores(softmax.inputs[0], context)) is None:
        return None
    factors = np.array([x for x in (scores.scale, scores.softcap) if x is not None])
    if scores.query.dtype != values.dtype or not is_normal(factors, dtypes.get_compute_dtype(values.dtype)):
        return None
    batch = shape[:-2]
    if weights.shape[:-2] == batch:
        values, batch = _reshape_batch(values, batch, scores.batch), scores.batch
    else:  # `values` has batch axes that `weights` lacks
        scores = scores.reshape_batch(weights.shape[:-2])
    operands = [scores.query, scores.key, values, *(x for x in (scores.bias, scores.mask) if x is not None)]
    op = Attention(scores.scale, has_nan_guard, softcap=scores.softcap, min_score=scores.min_score)
    return reshape(op(*(expand_rank(operand, len(batch) + 2) for operand in operands)), shape)


@rule(match(MatMul, capture("weights"), capture("values")), "recognize")
def fuse_attention(root: Value, weights: Value, values: Value, context: Context) -> Value | None:
    return _build_attention(root.shape, weights, values, context)


@rule(match(MatMul, capture("values"), single_use(match(Reindex, capture("weights")))), "recognize-transposed")
def fuse_transposed_attention(root: Value, values: Value, weights: Value, context: Context) -> Value | None:
    """Fuse `root`, the matmul of `values` and the transpose of `weights`, into an attention in `context`.

    This form occurs in networks whose sequence axis is last.
    """
    if not _is_matrix_transpose(root.inputs[1]):
        return None
    shape = (*root.shape[:-2], root.shape[-1], root.shape[-2])
    result = _build_attention(shape, weights, move_axis(values, -1, -2), context)
    return None if result is None else move_axis(result, -1, -2)


@rule(match(Attention), "drop-zero-bias")
def remove_zero_bias(root: Value) -> Value | None:
    if len(root.inputs) != 4 or get_splat_value(root.inputs[3]) != 0:
        return None
    return broadcast_to(root.op(*root.inputs[:3]), root.shape)


@rule(match(Attention), "unfold-heads")
def split_batch_axes(root: Value) -> Value | None:
    """Split the batch axes of `root` as they were before the key's reshape, which exposes heads and query groups."""
    key, batch = root.inputs[1], root.shape[:-2]
    if not isinstance(key.op, Reshape) or key.shape[:-2] != batch or key.inputs[0].shape[-2:] != key.shape[-2:]:
        return None
    split_batch = key.inputs[0].shape[:-2]
    groups = strided_views.group_reshape_axes(batch, split_batch)
    if not groups or any(len(merged) > 1 for merged, _ in groups) or all(len(split) == 1 for _, split in groups):
        return None
    return reshape(root.op(*(_reshape_batch(operand, batch, split_batch) for operand in root.inputs)), root.shape)


@rule(match(Attention), "leave-broadcasts-implicit")
def remove_operand_broadcasts(root: Value) -> Value | None:
    """Make the broadcasts of the operands of `root` implicit, so that the queries of a group share one key."""
    axes = [range(x.rank - 2) if index < 3 else None for index, x in enumerate(root.inputs)]
    operands = tuple(map(strided_views.remove_broadcast, root.inputs, axes))
    return None if operands == root.inputs else broadcast_to(root.op(*operands), root.shape)


@rule(match(MatMul, capture("left"), capture("right")), "share-repeated-matrices")
def remove_matmul_broadcast(root: Value, left: Value, right: Value) -> Value | None:
    """Make the broadcast of `right` over heads or samples implicit in `root`, the matmul of `left` and `right`.

    Each distinct matrix is then packed once.
    """
    reshaped, batch = right.inputs[0] if _is_matrix_transpose(right) else right, root.shape[:-2]
    if not isinstance(reshaped.op, Reshape) or not _is_batch_reshape_or_cast(reshaped) or reshaped.shape[:-2] != batch:
        return None
    (broadcast,) = reshaped.inputs
    if (distinct := strided_views.remove_broadcast(broadcast, range(broadcast.rank - 2))) is broadcast:
        return None
    distinct = distinct if reshaped is right else move_axis(distinct, -1, -2)
    return reshape(root.op(_reshape_batch(left, batch, broadcast.shape[:-2]), distinct), root.shape)


FUSION_RULES = (fuse_attention, fuse_transposed_attention)
SIMPLIFICATION_RULES = (remove_zero_bias, split_batch_axes, remove_operand_broadcasts, remove_matmul_broadcast)
