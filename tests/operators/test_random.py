"""The distributions and seeding of the random operators."""

import numpy as np
import pytest
from onnx_frontend import text_models
from operators.single_node import DynamicInput, Initializer, build_node_model, run_node

import graphkiln

SAMPLE_COUNT = 100_000


def test_random_uniform_is_uniform_and_uncorrelated():
    (x,) = run_node("RandomUniform", [], shape=[SAMPLE_COUNT], low=2.0, high=6.0, seed=1.0)
    counts, _ = np.histogram(x, 20, (2, 6))
    assert counts.sum() == SAMPLE_COUNT
    np.testing.assert_allclose(counts, SAMPLE_COUNT / 20, rtol=0.06)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.015


def test_random_normal_has_expected_moments():
    (x,) = run_node("RandomNormalLike", [DynamicInput(np.zeros((4, SAMPLE_COUNT // 4)), "ab")], mean=3.0, scale=2.0)
    assert (x.dtype, x.shape) == (np.float64, (4, SAMPLE_COUNT // 4))
    np.testing.assert_allclose([np.mean(((x - 3) / 2) ** power) for power in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.1)


def test_seed_determines_results_of_successive_runs():
    def run_model_twice(seed):
        model = graphkiln.load(build_node_model("RandomNormal", [], shape=[8], seed=seed)[0])
        return [model.run({})["y0"] for _ in range(2)]

    first, repeated, other = run_model_twice(1.0), run_model_twice(1.0), run_model_twice(2.0)
    np.testing.assert_array_equal(first, repeated)
    assert len(np.unique([first, other])) == 32


def test_random_values_differ_between_nodes_and_loop_iterations():
    model = text_models.parse_text_model("""(int64 n) => (float[4] a, float[4] b, float[?, 4] c) {
        a = RandomUniform<shape=[4]>()
        b = RandomUniform<shape=[4]>()
        c = Loop(n, "") <body = iteration (int64 i, bool condition) => (bool next_condition, float[4] r) {
            next_condition = Identity(condition)
            r = RandomUniform<shape=[4]>()
        }>
    }""")
    assert len(np.unique(np.vstack(text_models.run_graphkiln(model, n=np.array(3))))) == 20


def test_bernoulli_frequencies_match_probabilities():
    (x,) = run_node("Bernoulli", [np.tile(np.float32([0, 0.25, 1]), (SAMPLE_COUNT, 1))])
    np.testing.assert_allclose(x.mean(0), [0, 0.25, 1], rtol=0.02)


def test_multinomial_frequencies_match_logits():
    (x,) = run_node("Multinomial", [np.float32([[-np.inf, 50, 50 + np.log(3), -np.inf]])], sample_size=SAMPLE_COUNT)
    assert x.dtype == np.int32
    np.testing.assert_allclose(np.bincount(x[0], minlength=4) / SAMPLE_COUNT, [0, 0.25, 0.75, 0], rtol=0.02)


@pytest.mark.parametrize(
    ("training", "keep_probability"), [(np.array(True), 0.75), (np.array(False), 1), (Initializer(False), 1)]
)
def test_dropout_preserves_mean(training, keep_probability):
    y, mask = run_node("Dropout", [np.ones(SAMPLE_COUNT, np.float32), np.float32(0.25), training], outputs=2)
    assert mask.mean() == pytest.approx(keep_probability, abs=0.01)
    np.testing.assert_allclose(y, mask / keep_probability, rtol=1e-6)
