"""The KV caches and masks of the com.microsoft attention operators, compared with ONNX Runtime."""

import functools

import numpy as np
import pytest
from onnx_frontend.text_models import run_onnxruntime
from operators import single_node
from operators.single_node import (
    DynamicInput,
    Initializer,
    build_node_model,
    generate_floats,
    generate_integers,
)

import graphkiln

check_microsoft_node = functools.partial(single_node.check_node, domain="com.microsoft")
run_microsoft_node = functools.partial(single_node.run_node, domain="com.microsoft")
HEADS = {"num_heads": 4, "kv_num_heads": 2}
ROTARY_TABLES = [Initializer(generate_floats(40, 8, seed=seed)) for seed in range(2)]


def build_gqa_operands(query_count, capacity, lengths, *, new_count=None, head_size=16, unused_entry=0.0):
    """Return GQA operands for `query_count` queries and `lengths`, a cache of `capacity` and `new_count` new keys.

    These are the first seven operands, of `head_size`. The fully dynamic cache is padded with `unused_entry`.
    """
    batch, new_count = len(lengths), query_count if new_count is None else new_count
    query = DynamicInput(generate_floats(batch, query_count, 4 * head_size), "ns")
    entries = [DynamicInput(generate_floats(batch, new_count, 2 * head_size, seed=seed), "ne") for seed in range(2)]
    is_used = (np.arange(capacity) < np.array(lengths)[:, None] - new_count)[:, None, :, None]
    caches = [generate_floats(batch, 2, capacity, head_size, seed=seed) for seed in range(2)]
    caches = [DynamicInput(np.where(is_used, cache, np.float32(unused_entry)), "nhpd") for cache in caches]
    return [query, *entries, *caches, DynamicInput(np.int32(lengths) - 1, "n"), np.array(max(lengths), np.int32)]


@pytest.mark.parametrize("unused_entry", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("options", [{}, {"smooth_softmax": 1}])
def test_gqa_ignores_unused_cache_entries(unused_entry, options):
    operands = build_gqa_operands(1, 12, [3, 9], unused_entry=unused_entry)
    check_microsoft_node("GroupQueryAttention", operands, outputs=3, **HEADS, **options)


@pytest.mark.parametrize(
    ("query_count", "capacity", "lengths", "position_ids"),
    [(4, 0, [4, 4], [[2, 7, 5, 11], [9, 1, 0, 3]]), (3, 2, [5], [[8, 2, 6]]), (1, 5, [6, 3], [[9], [4]])],
    ids=["first prompt", "later prompt", "decode"],
)
def test_gqa_applies_position_ids(query_count, capacity, lengths, position_ids):
    operands = [*build_gqa_operands(query_count, capacity, lengths), *ROTARY_TABLES, np.int64(position_ids)]
    check_microsoft_node("GroupQueryAttention", operands, outputs=3, do_rotary=1, **HEADS)


@pytest.mark.parametrize(("query_count", "lengths"), [(1, [6, 4]), (6, [6]), (2, [6])])
def test_gqa_reads_shared_cache(query_count, lengths):
    operands = [*build_gqa_operands(query_count, 6, lengths, new_count=0), *ROTARY_TABLES]
    check_microsoft_node("GroupQueryAttention", operands, outputs=3, do_rotary=1, **HEADS)


@pytest.mark.parametrize("options", [{"causal": 0}, {"local_window_size": 0}, {"local_window_size": 2, "softcap": 5.0}])
def test_gqa_supports_right_padded_prompt(options):
    check_microsoft_node("GroupQueryAttention", build_gqa_operands(6, 0, [6, 3]), outputs=3, **HEADS, **options)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_gqa_returns_scores(qk_output):
    operands = [*build_gqa_operands(3, 4, [7]), None, None, None, generate_floats(1, 4, 3, 7), generate_floats(4)]
    check_microsoft_node("GroupQueryAttention", operands, outputs=4, qk_output=qk_output, local_window_size=4, **HEADS)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("quant_type", ["PER_TENSOR", "PER_CHANNEL"])
def test_gqa_supports_quantized_cache(bits, quant_type):
    operands = build_gqa_operands(2, 3, [5], head_size=32)
    operands[3:5] = [generate_integers(np.int8 if bits == 8 else np.uint8, 1, 2, 3, 4 * bits)] * 2
    shape = (1,) if quant_type == "PER_TENSOR" else (1, 2, 1, 32)
    scales = [Initializer((np.abs(generate_floats(*shape, seed=seed)) + 2) / 2**bits) for seed in range(2)]
    options = {"k_quant_type": quant_type, "v_quant_type": quant_type, "kv_cache_bit_width": bits}
    check_microsoft_node("GroupQueryAttention", [*operands, *[None] * 5, *scales], outputs=3, **HEADS, **options)


@pytest.mark.parametrize("capacity", [4, 7])
def test_gqa_updates_sliding_window_cache(capacity):
    def build_step(query_count, length):
        operands = build_gqa_operands(query_count, capacity, [length])
        operands += [*ROTARY_TABLES, None, DynamicInput(generate_floats(1, 1, query_count, length), "..st")]
        options = {"sliding_window_cache": 1, "local_window_size": 4, "do_rotary": 1, **HEADS}
        return build_node_model("GroupQueryAttention", operands, outputs=3, domain="com.microsoft", **options)

    model = graphkiln.load(build_step(1, 1)[0])
    actual_caches = expected_caches = [np.full((1, 2, capacity, 16), np.nan, np.float32)] * 2
    length = 0
    for query_count in (3, 1, 1, 1, 1, 1, 9, 1, 2, 1):
        length += query_count
        proto, feeds = build_step(query_count, length)
        actual, *actual_caches = model.run(feeds | dict(zip(("x3", "x4"), actual_caches, strict=True))).values()
        expected_feeds = feeds | dict(zip(("x3", "x4"), expected_caches, strict=True))
        expected, *expected_caches = run_onnxruntime(proto, expected_feeds)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        is_used = actual_caches[0] != 0
        assert is_used.all((0, 1, 3)).sum() >= min(length, 4)
        np.testing.assert_allclose(actual_caches[0][is_used], expected_caches[0][is_used], atol=1e-5)


def test_gqa_honors_query_lengths():
    valid_counts = np.int32([3, 1])
    operands = [*build_gqa_operands(3, 10, [7, 6], new_count=3), *ROTARY_TABLES, *[None] * 7, valid_counts]
    model, feeds = build_node_model(
        "GroupQueryAttention", operands, outputs=3, domain="com.microsoft", do_rotary=1, **HEADS
    )
    actual, expected = graphkiln.load(model).run(feeds)["y0"], run_onnxruntime(model, feeds)[0]
    is_valid = np.arange(3) < valid_counts[:, None]
    np.testing.assert_allclose(actual[is_valid], expected[is_valid], atol=1e-4)


def test_gqa_normalizes_query_and_key():
    """Check that GroupQueryAttention applies its norm weights to the query and the key.

    Normalize ONNX Runtime's operands with NumPy, because it has no CPU kernel for the norm weights.
    """
    operands, weights = build_gqa_operands(2, 3, [5]), [generate_floats(16, seed=seed) for seed in range(2)]
    actual = run_microsoft_node("GroupQueryAttention", [*operands, *[None] * 7, *weights], k_norm_epsilon=0.5, **HEADS)[
        0
    ]
    for index, epsilon in enumerate((1e-6, 0.5)):
        heads = operands[index].array.reshape(1, 2, -1, 16)
        normalized = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weights[index]
        operands[index] = normalized.reshape(1, 2, -1)
    model, feeds = build_node_model("GroupQueryAttention", operands, outputs=3, domain="com.microsoft", **HEADS)
    np.testing.assert_allclose(actual, run_onnxruntime(model, feeds)[0], atol=1e-4)


def test_gqa_propagates_nan_query():
    operands = build_gqa_operands(1, 4, [5, 5])
    operands[0].array[1] = np.nan
    (actual,) = run_microsoft_node("GroupQueryAttention", operands, **HEADS)
    assert np.isfinite(actual[0]).all()
    assert np.isnan(actual[1]).all()


@pytest.mark.parametrize(("query_count", "key_count"), [(5, 3), (3, 5), (1, 4)])
@pytest.mark.parametrize("past_length", [None, 2])
def test_mha_causal_mask_supports_unequal_lengths(query_count, key_count, past_length):
    entries = [DynamicInput(generate_floats(2, key_count, 32, seed=seed), "nk") for seed in range(2)]
    operands = [DynamicInput(generate_floats(2, query_count, 32), "ns"), *entries]
    if past_length:
        operands += [None, None, None, *(generate_floats(2, 4, past_length, 8, seed=seed) for seed in range(2))]
    check_microsoft_node("MultiHeadAttention", operands, outputs=3 if past_length else 1, num_heads=4, unidirectional=1)


@pytest.mark.parametrize("has_beams", [False, True])
@pytest.mark.parametrize("query_count", [1, 2])
def test_mha_supports_fixed_capacity_cache(query_count, has_beams):
    operands = [generate_floats(4, query_count, 32, seed=seed) for seed in range(3)] + [None] * 3
    operands += [generate_floats(4, 4, 7, 8, seed=seed) for seed in range(2)]
    operands += [np.int32([3]), np.int32(generate_floats(2, 2, 7) > 0) if has_beams else None]
    check_microsoft_node("MultiHeadAttention", operands, outputs=3, num_heads=4, unidirectional=1)


def test_mha_ignores_padded_keys():
    mask = np.int32([[1, 1, 0, 0], [0, 1, 1, 1]])
    operands = [generate_floats(2, 4, 32, seed=seed) for seed in range(3)]
    model, feeds = build_node_model("MultiHeadAttention", [*operands, None, mask], domain="com.microsoft", num_heads=4)
    (expected,) = run_onnxruntime(model, feeds)
    feeds["x1"][mask == 0] = np.nan
    np.testing.assert_allclose(graphkiln.load(model).run(feeds)["y0"], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"unidirectional": 1}, {"mask_filter_value": -1.0}])
def test_mha_attends_to_padding_like_onnxruntime(options):
    """Check that MultiHeadAttention with `options` attends to padded keys as ONNX Runtime does.

    Use a larger tolerance, because adding -10000 rounds a fully masked row's scores to multiples of 1e-3.
    """
    operands = [
        *(generate_floats(2, 4, 32, seed=seed) for seed in range(3)),
        None,
        np.int32([[0, 0, 1, 1], [0, 0, 0, 0]]),
    ]
    check_microsoft_node("MultiHeadAttention", operands, tolerance=2e-3, num_heads=4, **options)
