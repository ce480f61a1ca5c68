"""The attention and rotary embedding operators of the com.microsoft domain."""

from collections.abc import Sequence
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.onnx.operators.attention import rotary_embedding
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator, require_default
from graphkiln.ir import Dim, DType, Iota, Value, constant, dims
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops import multihead_attention as mha
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.attention import AttentionStages
from graphkiln.ops.indexing import gather
from graphkiln.ops.kv_cache import write_cache
from graphkiln.ops.linear import matmul
from graphkiln.ops.multihead_attention import merge_heads, multihead_attention, split_heads
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import align_to_axis, concat, move_axis, narrow, pad, reshape, slice_axis, stack, unsqueeze

_MASK_FILTER_VALUE = -10000.0


def _split_last_axis(x: Value, widths: Sequence[Dim]) -> list[Value]:
    """Split the last axis of `x` into parts of `widths`."""
    x = ensure_shape(x, (*x.shape[:-1], dims.sum_dims(widths)))
    return [narrow(x, -1, dims.sum_dims(widths[:index]), width) for index, width in enumerate(widths)]


def _parse_key_mask(mask: Value, batch: Dim, key_count: Dim) -> Value:
    """Return a bool tensor that is true for the unmasked keys of `mask`, for `batch` rows of `key_count` keys.

    `mask` holds a flag for each key, or for each query and key; or each row's end, optionally followed by its start. A
    vector of ``3 * batch + 2`` elements has offsets after the ends, which only GPU kernels read.
    """
    if mask.rank in (2, 3):
        return unsqueeze(mask > 0, range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise GraphkilnError(f"mask must have rank 1, 2 or 3, got shape {dims.format_shape(mask.shape)}")
    bounds = pad(cast(mask, INT64), [0], [2 * batch - mask.size])
    end, start = (align_to_axis(part, 0, 4) for part in _split_last_axis(bounds, [batch] * 2))
    return (Iota(key_count)() >= start * dims.is_equal(mask.size, 2 * batch)) & (Iota(key_count)() < end)


def _build_padding_masks(is_token: Value, masks: Sequence[Value], filter_value: float, dtype: DType) -> list[Value]:
    """Return the masks that add `filter_value` in `dtype` to the scores where `is_token` is false, given `masks`.

    If that makes their weights underflow, those keys are also masked out, so that NaN or huge padding has no effect. A
    query for which `masks` leave no other key attends to the padding, as in ONNX Runtime.
    """
    bias = where(is_token, constant(0, dtype), filter_value)
    if filter_value > _MASK_FILTER_VALUE:
        return [bias]
    is_candidate = is_token
    for mask in masks:
        is_candidate &= mask if mask.dtype == BOOL else mask > _MASK_FILTER_VALUE / 2
    return [bias, is_token | ~reduce(is_candidate, "max", [-1])]


def _compute_masked_attention(
    query: Value,
    key: Value,
    value: Value,
    past_length: Dim,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, AttentionStages]:
    """Compute attention of `query` over `key` and `value` after `past_length` tokens, with `mask` and `bias`.

    `mask` is a padding mask with the score `mask_filter_value`, and `bias` is additive. `scale` multiplies the scores,
    and `unidirectional` makes the attention causal. The first `past_length` entries of `key` and `value` precede the
    first query.
    """
    (batch, _, query_count, _), key_count = query.shape, key.shape[2]
    masks = [] if bias is None else [bias]
    if unidirectional:
        (is_causal,) = mha.build_window_masks(query_count, key_count, past_length, None, 0)
        if past_length + query_count != key_count:  # ONNX Runtime never masks the last query
            is_causal |= unsqueeze(Iota(query_count)(), [1]) >= query_count - 1
        masks.append(is_causal)
    if mask is not None:
        masks += _build_padding_masks(_parse_key_mask(mask, batch, key_count), masks, mask_filter_value, query.dtype)
    result, stages = multihead_attention(query, key, value, masks, scale, zero_masked_rows=bias is not None)
    return merge_heads(result), stages


def _select_beams(cache: Value, indirection: Value, past_length: Dim) -> Value:
    """Gather each of the first `past_length` entries of `cache` from the beam that `indirection` selects."""
    batch, _, length, _ = cache.shape
    rows, indices = unsqueeze(Iota(batch)(), [1]), Iota(length)()
    beams = narrow(reshape(cast(indirection, INT64), (batch, indirection.shape[2])), 1, 0, length)
    sources = where(indices < past_length, rows - rows.apply("rem", indirection.shape[1]) + beams, rows)
    return move_axis(gather(move_axis(cache, 2, 1), [sources, indices]), 1, 2)


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    require_default(0, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul(x, weight) if bias is None else matmul(x, weight) + bias
    widths: Sequence[Dim] = qkv_hidden_sizes or [weight.shape[1] // 3] * 3
    query, key, value = (split_heads(part, num_heads) for part in _split_last_axis(projected, widths))
    if past is not None:
        key, value = (concat([gather(past, [constant(index)]), new], 2) for index, new in enumerate((key, value)))
    cached_count = 0 if past is None else past.shape[3]
    result, _ = _compute_masked_attention(query, key, value, cached_count, mask, attention_bias, **attributes)
    return result, stack([key, value], 0) if key.shape == value.shape else None


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    node: Node,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Import MultiHeadAttention of `query` over `key` and `value` with `num_heads` heads, `bias` and `mask`.

    `attention_bias` is added to the scores. `past_key` and `past_value` are the KV cache, whose beams
    `cache_indirection` selects. An omitted `key` or `value` is packed into the preceding input. A packed input is
    ``(batch, length, heads, parts, width)``. With `past_sequence_length` the KV cache has a fixed capacity, of which
    that many entries are in use.
    """

    def unpack_operands(packed: Value, parts: int) -> list[Value]:
        if packed.rank != 5:
            raise ShapeError(f"packed {'query' if parts == 3 else 'key'} must have rank 5, got {packed}")
        shape = (*packed.shape[:2], packed.shape[2] * packed.shape[4])
        return [reshape(gather(packed, [constant(part)], 3), shape) for part in range(parts)]

    if key is None:
        parts = unpack_operands(query, 3)
    else:
        parts = [query, *unpack_operands(key, 2)] if value is None else [query, key, value]
    if bias is not None:
        widths = [part.shape[2] if part.rank == 3 else num_heads * part.shape[3] for part in parts]
        # A key and a value that are already split into heads come from a cache, and include their bias.
        biases = _split_last_axis(bias, widths)
        parts = [part + term if part.rank == 3 else part for part, term in zip(parts, biases, strict=True)]
    query, key, value = (part if part.rank == 4 else split_heads(part, num_heads) for part in parts)
    past_length: Dim = 0
    presents = attended = [key, value]
    if past_key is not None and past_value is not None:
        pairs = (past_key, key), (past_value, value)
        if past_sequence_length is None:
            past_length = past_key.shape[2]
            presents = attended = [concat(pair, 2) for pair in pairs]
        else:
            past_length = operands.convert_to_dim(past_sequence_length, "past_sequence_length")
            length, capacity = past_length + key.shape[2], past_key.shape[2]
            node.guards.require_at_least(capacity, length, "past_key has capacity {}, but {} entries are required")
            indices = Iota(key.shape[2])() + past_length
            caches = [(ensure_shape(past, (*new.shape[:2], capacity, new.shape[3])), new) for past, new in pairs]
            presents = [write_cache(cache, new, indices, 2) for cache, new in caches]
            attended = [narrow(cache, 2, 0, length) for cache in presents]
            if cache_indirection is not None:
                indirection = ensure_shape(cache_indirection, (*cache_indirection.shape[:2], capacity))
                # ONNX Runtime follows the beams only when it decodes a single token.
                indirect_length = past_length * dims.is_equal(query.shape[2], 1)
                attended = [_select_beams(cache, indirection, indirect_length) for cache in attended]
    key, value = attended
    result, stages = _compute_masked_attention(query, key, value, past_length, mask, attention_bias, **attributes)
    return result, *presents, stages.biased


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Import RotaryEmbedding, which rotates `x` by the rows of the tables `cos` and `sin` at `positions`.

    A scalar `positions` is that of the first token. The keyword parameters are the operator's attributes, of which ONNX
    Runtime ignores `scale`.
    """
    if positions.rank < 2:
        positions = reshape(positions, (1, 1)) + Iota(x.shape[-2], positions.dtype)()
    if rotary_embedding_dim:
        cos, sin = (slice_axis(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = num_heads or (int(x.shape[2] // (2 * cos.shape[1])) if x.rank == 3 else 0)
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Import MRotaryEmbedding, which rotates `x` by `cos` and `sin` at `positions`, partitioned by `mrope_section`.

    The keyword parameters are the operator's attributes. Each element pair of `x` takes one of three position streams.
    `positions` is ``(3, batch, length)``.
    """
    if len(mrope_section) != 3 or min(mrope_section) < 0 or mrope_layout not in (0, 1):
        raise GraphkilnError(f"expected 3 sections and layout 0 or 1, got {mrope_section=} and {mrope_layout=}")
    pair_count = sum(mrope_section)
    pairs = Iota(pair_count)()
    if mrope_layout == 0:
        streams = cast(pairs >= mrope_section[0], INT64) + cast(pairs >= sum(mrope_section[:2]), INT64)
    else:
        streams = pairs.apply("rem", 3)
        streams = where(pairs < 3 * gather(constant(mrope_section, INT64), [streams]), streams, 0)
    rows = gather(move_axis(positions, 0, 2), [streams], 2)
    cos, sin = (gather(table, [rows, pairs]) * scale for table in (cos, sin))
    return rotary_embedding(
        x, cos, sin, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim
    )
