"""Multi-head attention layers on top of `Attention`. Tensors with heads are ``(batch, heads, length, head_size)``."""

import functools
import math
import operator
from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, DType, Iota, Operand, Value, constant, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.attention import Attention, AttentionStages
from graphkiln.ops.views import reshape, transpose, unsqueeze


def split_heads(x: Value, head_count: Dim) -> Value:
    """Split `x`, of shape ``(batch, length, head_count * head_size)``, into `head_count` heads."""
    if x.rank != 3 or head_count == 0:
        raise ShapeError(f"cannot split {x} into head_count={head_count} heads")
    return transpose(reshape(x, (*x.shape[:2], head_count, x.shape[2] // head_count)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    """Merge the heads of `x` into the shape ``(batch, length, heads * head_size)``."""
    batch, head_count, length, head_size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, head_count * head_size))


def build_window_masks(
    query_count: Dim, key_count: Dim, offset: Operand, left: int | None, right: int | None
) -> list[Value]:
    """Mask `query_count` queries from `offset` to `left` earlier and `right` later keys out of `key_count`.

    Return the masks. A `left` or `right` of None means no limit. The first query is aligned with key `offset`, which
    may be a tensor ``(batch, 1, 1, 1)``.
    """
    query, key = unsqueeze(Iota(query_count)(), [1]) + offset, Iota(key_count)()
    return [*([] if left is None else [key >= query - left]), *([] if right is None else [key <= query + right])]


def _combine_masks(masks: Sequence[Value], dtype: DType) -> Value | None:
    """Return a bias of `dtype`: the sum of the numeric `masks`, or minus infinity wherever a bool mask is false."""
    terms = [cast(mask, dtype) for mask in masks if mask.dtype != dtypes.BOOL]
    bias = functools.reduce(operator.add, terms) if terms else None
    if conditions := [mask for mask in masks if mask.dtype == dtypes.BOOL]:
        return where(functools.reduce(operator.and_, conditions), bias or constant(0, dtype), -math.inf)
    return bias


def multihead_attention(
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value],
    scale: float | None = None,
    softcap: float = 0.0,
    *,
    zero_masked_rows: bool,
) -> tuple[Value, AttentionStages]:
    """Attend from `query` to `key` and `value` with `masks`, `scale`, `softcap` and `zero_masked_rows`.

    Return the attention and its stages, each ``(batch, heads, queries, keys)``. Consecutive query heads may share a key
    and value head. `masks` broadcast to the shape of the stages. A numeric mask is added to the scores; where a bool
    mask is false, the key and its value are ignored. A positive `softcap` maps a score to
    ``softcap * tanh(score / softcap)``. With `zero_masked_rows`, a fully masked query gives zeros.
    """
    if not query.rank == key.rank == value.rank == 4:
        raise ShapeError(f"query, key and value must have rank 4, got {query}, {key} and {value}")
    (batch, heads, query_count, head_size), (_, kv_heads, key_count, _) = query.shape, key.shape
    key = ensure_shape(cast(key, query.dtype), (batch, kv_heads, key_count, head_size))
    value = ensure_shape(cast(value, query.dtype), (batch, kv_heads, key_count, value.shape[3]))
    if not scale and not isinstance(head_size, int):
        query, scale = query / constant(head_size, query.dtype).apply("sqrt"), 1.0
    scale = scale or 1 / math.sqrt(max(int(head_size), 1))
    score_shape = (batch, heads, query_count, key_count)

    def group_heads(x: Value) -> Value:
        if kv_heads == heads:
            return x
        head_axes = (x.shape[1], 1) if x.shape[1] in (1, kv_heads) else (kv_heads, heads // kv_heads)
        return reshape(x, (x.shape[0], *head_axes, *x.shape[2:]))

    operands = [group_heads(x) for x in (query, key, value)]
    if (bias := _combine_masks(masks, query.dtype)) is not None:
        bias = unsqueeze(bias, range(4 - bias.rank))
        bias_shape = [1 if size == 1 else target for size, target in zip(bias.shape, score_shape, strict=False)]
        operands.append(group_heads(broadcast_to(bias, bias_shape)))
    cap = softcap if softcap > 0 else None
    attention = Attention(scale / cap if cap else scale, softcap=cap, zero_masked_rows=zero_masked_rows)
    stages = attention.build_stages(operands)
    if cap:  # the scale of `attention` includes the division by the cap
        stages = stages._replace(scaled=stages.scaled * cap)
    output = reshape(attention(*operands), (batch, heads, query_count, value.shape[-1]))
    return output, AttentionStages(*(reshape(cast(stage, query.dtype), score_shape) for stage in stages))
