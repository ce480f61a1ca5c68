"""Differential tests of the optimizer on random graphs."""

from collections import Counter

import numpy as np
import pytest
from passes.error_bounds import assert_within_bounds, evaluate_with_bounds
from passes.graph_builder import generate_random_inputs
from passes.random_graphs import check_random_graph
from passes.support import build_graph, create_input

from graphkiln.ops.normalization import Softmax
from graphkiln.passes import PASSES


@pytest.mark.parametrize("first_seed", range(0, 300, 25))
def test_optimized_and_compiled_graphs_match_interpreter(first_seed):
    for seed in range(first_seed, first_seed + 25):
        check_random_graph(seed)


def test_random_graphs_cover_all_passes_with_tight_bounds():
    statistics = sum((check_random_graph(seed, native=False) for seed in range(300, 700)), Counter())
    assert [x.name for x in PASSES if statistics[x.name] < 3] == []
    assert statistics["elements bounded within 5%"] > 0.85 * statistics["elements"]


@pytest.mark.parametrize("corrupt_output", [lambda y: y * np.float32(1.0001), lambda y: y * np.nan, lambda y: y[::-1]])
def test_bounds_check_detects_corrupted_output(corrupt_output):
    graph = build_graph(Softmax(1)(create_input(3, 5)))
    expected = evaluate_with_bounds(graph, generate_random_inputs(graph, 0, has_edge_cases=False))
    with pytest.raises(AssertionError, match="output 0 has"):
        assert_within_bounds([corrupt_output(expected[0][0])], expected)
