"""The operators for attention, rotary embedding and KV cache updates."""

import math

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir import Iota, Operand, Value, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops import multihead_attention as mha
from graphkiln.ops.indexing import gather
from graphkiln.ops.kv_cache import write_cache
from graphkiln.ops.multihead_attention import merge_heads, multihead_attention, split_heads
from graphkiln.ops.rotary import apply_rotary_embedding
from graphkiln.ops.views import align_to_axis, concat, normalize_axis, pad, unsqueeze


def check_past_inputs(past_key: Value | None, past_value: Value | None) -> None:
    """Raise ShapeError if only one of `past_key` and `past_value` is present."""
    if (past_key is None) != (past_value is None):
        raise ShapeError(f"past_key and past_value must both be present or omitted, got {past_key} and {past_value}")


@operator("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Value, ...]:
    """Import Attention of `query` over `key` and `value`, with `mask` and the KV cache `past_key` and `past_value`.

    `key_counts` is the input nonpad_kv_seqlen, and the keyword parameters are the operator's attributes. The softmax is
    computed in at least float32, regardless of `softmax_precision`.
    """
    is_packed = query.rank == 3
    if is_packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if not query.rank == key.rank == 4:
        raise ShapeError(f"query and key must both have rank 3 or 4, got {query} and {key}")
    check_past_inputs(past_key, past_value)
    if not 0 <= qk_matmul_output_mode <= 3:
        raise GraphkilnError(f"qk_matmul_output_mode must be 0, 1, 2 or 3, got {qk_matmul_output_mode}")
    offset: Operand = 0
    if past_key is not None and past_value is not None:
        key, value, offset = concat([past_key, key], 2), concat([past_value, value], 2), past_key.shape[2]
    query_count, key_count = query.shape[2], key.shape[2]
    masks = []
    if mask is not None:
        masks.append(pad(mask, [0], [key_count - mask.shape[-1]], mask.dtype != dtypes.BOOL and -math.inf))
    if key_counts is not None:
        counts = align_to_axis(key_counts, 0, 4)
        masks.append(Iota(key_count)() < counts)
        offset = counts - query_count if past_key is None else offset
    left, right = (None if window_size < 0 else window_size for window_size in (left_window_size, right_window_size))
    masks += mha.build_window_masks(query_count, key_count, offset, left, 0 if is_causal else right)
    has_masked_rows = mask is not None or key_counts is not None or left is not None
    result, stages = multihead_attention(query, key, value, masks, scale, softcap, zero_masked_rows=has_masked_rows)
    return merge_heads(result) if is_packed else result, key, value, stages[qk_matmul_output_mode]


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    tables = (table if positions is None else gather(table, [positions]) for table in (cos, sin))
    pair_count = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (ensure_shape(table, (*table.shape[:-1], pair_count)) for table in tables)
    rotated = apply_rotary_embedding(heads, cos, sin, bool(interleaved))
    return rotated if x.rank == 4 else merge_heads(rotated)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    if normalize_axis(axis, cache.rank) == 0:
        raise ShapeError(f"axis={axis} is the batch axis, but must be the sequence axis")
    indices = Iota(update.shape[normalize_axis(axis, update.rank)])()
    if starts is not None:
        indices += unsqueeze(starts, [1])
    if parse_enum("mode", mode, {"linear": False, "circular": True}):
        indices = indices.apply("rem", cache.shape[axis])
    return write_cache(cache, update, indices, axis)
