"""ONNX Runtime's GroupQueryAttention: decoder self-attention that also updates the KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import operands
from graphkiln.frontends.onnx.operators.attention import check_past_inputs
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator
from graphkiln.ir import Dim, Iota, Shape, ShapeGuards, Value, constant, dims
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast, maximum, minimum, where
from graphkiln.ops.control import extract_dim
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.kv_cache import CacheQuantization, append_entries, count_resident_entries, evict_entries
from graphkiln.ops.multihead_attention import merge_heads, multihead_attention, split_heads
from graphkiln.ops.normalization import RmsNorm
from graphkiln.ops.reductions import reduce
from graphkiln.ops.rotary import apply_rotary_embedding
from graphkiln.ops.views import align_to_axis, move_axis, narrow, pad, reshape, unsqueeze


class _TokenRange(NamedTuple):
    """The index range of this run's tokens in each batch row. Both tensors are ``(batch, 1)``."""

    starts: Value
    ends: Value


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    node: Node,
) -> tuple[Value | None, ...]:
    """Import GroupQueryAttention of `query` over `key` and `value`, with the KV cache `past_key` and `past_value`.

    Each batch row has its own length, ``seqlens_k + 1``. The remaining parameters are the operator's other inputs and
    its attributes. Unused entries of the returned KV cache are zero.
    """
    check_past_inputs(past_key, past_value)
    if qk_output not in (0, 1, 2):
        raise GraphkilnError(f"qk_output must be 0, 1 or 2, got {qk_output}")
    if sliding_window_cache and (local_window_size < 1 or past_key is None or qk_output):
        raise GraphkilnError(
            "sliding_window_cache=1 requires past_key, local_window_size > 0 and qk_output=0, "
            f"got {past_key=}, {local_window_size=} and {qk_output=}"
        )
    query, key, value = _split_operands(query, key, value, num_heads, kv_num_heads, node.guards)
    query = _normalize_heads(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    key = _normalize_heads(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    batch, _, query_count, _ = query.shape
    key_count = operands.convert_to_dim(total_sequence_length, "total_sequence_length")
    ends = reshape(cast(seqlens_k, INT64), (batch, 1)) + 1
    if query_seqlens is None:
        # A prefill starts at 0 even in a shorter row, which is padded on the right.
        has_past = dims.is_less(query_count, key_count)
        tokens = _TokenRange((ends - query_count) * has_past, ends)
    else:
        has_past, tokens = 1, _TokenRange(ends - reshape(cast(query_seqlens, INT64), (batch, 1)), ends)

    if do_rotary:
        if cos is None or sin is None:
            raise GraphkilnError(f"do_rotary=1 requires cos_cache and sin_cache, got {cos} and {sin}")
        positions = _compute_positions(tokens, query_count, position_ids, has_past)
        if query_seqlens is not None:  # padding may exceed the tables
            positions = where(tokens.starts + Iota(query_count)() < ends, positions, 0)
        tables = [gather(table, [positions]) for table in (cos, sin)]
        query, key = (_rotate_tokens(x, tables, bool(rotary_interleaved)) for x in (query, key))

    # A layer that shares the cache of another layer has no new entries, and its own tokens are in the cache already.
    past_lengths = tokens.starts
    if key.shape[2] != query_count:
        past_lengths = where(constant(dims.is_less(0, key.shape[2])) > 0, tokens.starts, ends)
    if sliding_window_cache and past_key is not None:
        capacity = past_key.shape[2]
        node.guards.require_at_least(capacity, local_window_size, "past_key capacity {} is below local_window_size={}")
        past_lengths = count_resident_entries(maximum(tokens.starts, 0), capacity, local_window_size)
        evicted_counts = tokens.starts - past_lengths
        tokens = _TokenRange(past_lengths, ends - evicted_counts)
        key_count = capacity + query_count
        bias = None if bias is None else _shift_columns(bias, evicted_counts, key_count)
    else:
        unused_count = extract_dim(reduce(key_count - ends, "min", None), "unused_count", -dims.MAX_SIZE)
        message = "seqlens_k is out of range for total_sequence_length={}"
        node.guards.require_at_least(unused_count, 0, message, key_count)

    presents, attended = [], []
    cache_operands = (past_key, key, k_quant_type, k_scale), (past_value, value, v_quant_type, v_scale)
    for past, entries, quant_type, cache_scale in cache_operands:
        quantization = _parse_quantization(quant_type, kv_cache_bit_width, cache_scale, entries)
        entries = quantization.quantize(entries) if quantization else entries
        past_capacity = 0 if past_key is None else past_key.shape[2]
        shape = (batch, kv_num_heads, past_capacity, entries.shape[3])
        cache = full(shape, 0, entries.dtype) if past is None else ensure_shape(past, shape)
        cache = append_entries(cache, entries, past_lengths, key_count)
        used_entries = narrow(cache, 2, 0, key_count)
        attended.append(quantization.dequantize(used_entries, query.dtype) if quantization else used_entries)
        if sliding_window_cache:
            resident_counts = count_resident_entries(ends, past_capacity, local_window_size)
            cache = evict_entries(cache, tokens.ends, resident_counts, past_capacity)
        presents.append(cache)

    is_visible = _build_mask(tokens, query_count, key_count, bool(causal), local_window_size)
    bias = None if bias is None else views.slice_axis(bias, -1, 0, key_count)
    masks = [is_visible] if bias is None else [is_visible, bias]
    if head_sink is not None or smooth_softmax == 1:
        # A sink is one more key, which is always visible and has the value 0.
        sink = constant(0, query.dtype) if head_sink is None else align_to_axis(head_sink, 1, 4)
        sink_bias = _build_sink_bias(bias, sink, (batch, num_heads, query_count), key_count)
        masks = [pad(is_visible, [0], [1], True), sink_bias]
        attended = [pad(x, (0, 0), (1, 0)) for x in attended]
    has_masked_rows = bias is not None or local_window_size == 0
    key, value = attended
    result, stages = multihead_attention(query, key, value, masks, scale, softcap, zero_masked_rows=has_masked_rows)
    scores = where(is_visible, narrow(stages.biased if qk_output == 1 else stages.weights, 3, 0, key_count), 0)
    return merge_heads(result), *presents, scores if qk_output else None


def _split_operands(
    query: Value, key: Value | None, value: Value | None, head_count: int, kv_head_count: int, guards: ShapeGuards
) -> tuple[Value, Value, Value]:
    """Split `query` into `head_count` heads, and `key` and `value` into `kv_head_count` heads, adding to `guards`.

    Each result is ``(batch, heads, length, head_size)``. If `key` is omitted, `query` packs all three.
    """
    if kv_head_count < 1 or head_count < 1 or head_count % kv_head_count:
        raise GraphkilnError(f"num_heads={head_count} must be a positive multiple of kv_num_heads={kv_head_count}")
    counts = (head_count, kv_head_count, kv_head_count)
    if key is None or value is None:
        widths = [query.shape[2] // sum(counts) * count for count in counts]
        query, key, value = views.split_axis(query, 2, widths, guards)
    query, key, value = map(split_heads, (query, key, value), counts)
    (batch, _, query_count, head_size), new_count = query.shape, key.shape[2]
    message = "key must have the length of query or 0, got lengths {} and {}"
    guards.require_equal(new_count * (new_count - query_count), 0, message, new_count, query_count)
    shape = (batch, kv_head_count, new_count, head_size)
    return query, ensure_shape(key, shape), ensure_shape(value, shape)


def _normalize_heads(x: Value, weight: Value | None, epsilon: float) -> Value:
    return x if weight is None else RmsNorm((3,), epsilon)(x) * weight


def _compute_positions(tokens: _TokenRange, query_count: Dim, position_ids: Value | None, has_past: Dim) -> Value:
    """Return the rotary positions of `query_count` queries, from `position_ids` and `has_past` or else from `tokens`.

    The result is ``(batch, query_count)``. A prefill starts at ``position_ids[0, 0]``.
    """
    if position_ids is None:
        return tokens.starts + Iota(query_count)()
    indices = unsqueeze(Iota(tokens.starts.shape[0])(), [1]) * query_count + Iota(query_count)()
    return gather(reshape(position_ids, (-1,)), [indices * has_past]) + Iota(query_count)() * (1 - has_past)


def _rotate_tokens(x: Value, tables: Sequence[Value], is_interleaved: bool) -> Value:
    cos, sin = (narrow(table, 1, 0, x.shape[2]) for table in tables)
    return apply_rotary_embedding(x, cos, sin, is_interleaved)


def _parse_quantization(quant_type: str, bits: int, scale: Value | None, entries: Value) -> CacheQuantization | None:
    shapes = {"NONE": None, "PER_TENSOR": (), "PER_CHANNEL": (entries.shape[1], 1, entries.shape[3])}
    shape = operands.parse_enum("k_quant_type and v_quant_type", quant_type.upper(), shapes)
    if shape is None:
        return None
    if scale is None or bits not in (4, 8):
        raise GraphkilnError(f"{quant_type=} requires a scale and kv_cache_bit_width 4 or 8, got {scale} and {bits}")
    return CacheQuantization(bits, reshape(scale, shape))


def _shift_columns(bias: Value, offsets: Value, column_count: Dim) -> Value:
    """Return `column_count` columns of `bias`, starting at `offsets` in each batch row."""
    rows = minimum(unsqueeze(Iota(offsets.shape[0])(), [1]), bias.shape[0] - 1)
    columns = minimum(offsets + Iota(column_count)(), bias.shape[3] - 1)
    return move_axis(gather(move_axis(bias, 3, 1), [rows, columns]), 1, 3)


def _build_mask(tokens: _TokenRange, query_count: Dim, key_count: Dim, is_causal: bool, window_size: int) -> Value:
    """Return the mask of `query_count` queries of `tokens` over `key_count` keys, for `is_causal` and `window_size`.

    It is a bool tensor that is true where a query attends to a key.
    """
    ends, key_indices = align_to_axis(tokens.ends, 0, 4), Iota(key_count)()
    if is_causal:
        ends = minimum(align_to_axis(tokens.starts, 0, 4) + unsqueeze(Iota(query_count)(), [1]) + 1, ends)
    return (key_indices < ends) & (key_indices >= ends - window_size) if window_size >= 0 else key_indices < ends


def _build_sink_bias(bias: Value | None, sink: Value, row_shape: Shape, key_count: Dim) -> Value:
    """Return `bias` broadcast to `row_shape` by `key_count`, with the score `sink` appended as one more column."""
    bias = constant(0, sink.dtype) if bias is None else bias
    return views.concat([broadcast_to(bias, (*row_shape, key_count)), broadcast_to(sink, (*row_shape, 1))], 3)
