"""Tests of the shapes and values of synthetic inputs."""

import numpy as np
import pytest

import graphkiln
from graphkiln.tools.made_up_inputs import make_up_inputs


@pytest.fixture
def synthetic_feed(model_file):
    return lambda graph, **options: make_up_inputs(graphkiln.load(model_file(graph)), **options)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("n, 3, h, w", (1, 3, 224, 224)),
        ("?, ?, ?, ?", (1, 3, 224, 224)),
        ("n, h, w, 3", (1, 224, 224, 3)),
        ("sequence, batch, 5", (128, 1, 5)),
        ("n", (128,)),
    ],
)
def test_dynamic_dimensions_get_default_values(synthetic_feed, declared, shape):
    assert synthetic_feed(f"(float[{declared}] x) => (y) {{ y = Neg(x) }}")["x"].shape == shape


def test_recurrent_state_has_batch_on_middle_axis(synthetic_feed):
    assert synthetic_feed("(float[2, ?, 64] state) => (y) { y = Neg(state) }")["state"].shape == (2, 1, 64)


def test_decoder_gets_one_token_after_kv_cache(synthetic_feed):
    feed = synthetic_feed("""
        (int64[b, new] input_ids, int64[b, total] attention_mask, int64[b, new] position_ids, int64[b, past] cache)
        => (y) { ids = Concat<axis=1>(cache, input_ids) seen = Mul(ids, attention_mask) y = Add(seen, position_ids) }
    """)
    assert [x.shape for x in feed.values()] == [(1, 1), (1, 128), (1, 1), (1, 127)]
    assert feed["attention_mask"].all()
    assert feed["position_ids"].tolist() == [[127]]


def test_own_past_option_prefills_kv_cache_from_prompt(synthetic_feed):
    graph = """(float[b, new] x, float[b, past] keys, float[b, past] values) => (y, all_keys, all_values) {
        y = ReduceSum(x) k = Exp(x) v = Neg(k) all_keys = Concat<axis=1>(keys, k) all_values = Concat<axis=1>(values, v)
    }"""
    feed = synthetic_feed(graph, own_past=True)
    assert [x.shape for x in feed.values()] == [(1, 1), (1, 127), (1, 127)]
    assert (feed["keys"] > 0).all()
    np.testing.assert_array_equal(feed["values"], -feed["keys"])


def test_integer_values_follow_input_names(synthetic_feed):
    feed = synthetic_feed("""
        (int64[b, n] tokens, int64[b, n] token_type_ids, int32[b] input_lengths, int64 sr) => (y) { y = Neg(tokens) }
    """)
    assert len(np.unique(feed["tokens"])) > 1
    assert not feed["token_type_ids"].any()
    assert (feed["input_lengths"].tolist(), feed["sr"].tolist()) == ([128], 16000)


def test_token_ids_fall_back_to_fit_small_embedding_table(synthetic_feed):
    feed = synthetic_feed("(int64[b, n] ids) => (y) <float[2] table = {1, 2}> { y = Gather(table, ids) }")
    assert feed["ids"].max() < 2


def test_rejected_shapes_fall_back_to_next_candidate(synthetic_feed):
    feed = synthetic_feed("(float[b, n] x) => (y) <int64[2] shape = {-1, 512}> { y = Reshape(x, shape) }")
    assert feed["x"].size % 512 == 0


def test_error_suggests_input_option_when_all_candidates_fail(synthetic_feed):
    with pytest.raises(graphkiln.GraphkilnError, match="--input"):
        synthetic_feed("(float[n] x) => (y) <int64[2] shape = {-1, 1009}> { y = Reshape(x, shape) }")
