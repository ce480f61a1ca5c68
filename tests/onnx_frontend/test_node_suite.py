"""ONNX's node tests, run through `graphkiln.backend`.

A failing case is listed in expected_failures.txt, and must be removed from that list once it passes.
"""

import pytest
from onnx.backend.test.runner import Runner
from onnx_frontend.node_cases import CASES, EXPECTED_FAILURES, NON_NUMERIC_CASES, convert_to_arrays

from graphkiln import GraphkilnError, backend


def _assert_case_passes(case):
    prepared = backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        Runner.assert_similar_outputs(convert_to_arrays(outputs), prepared.run(inputs), case.rtol, case.atol)


@pytest.mark.parametrize("name", CASES)
def test_node_case_matches_expected_outputs(name):
    if name not in EXPECTED_FAILURES:
        _assert_case_passes(CASES[name])
        return
    with pytest.raises({"rejected": GraphkilnError, "mismatch": AssertionError}[EXPECTED_FAILURES[name]]):
        _assert_case_passes(CASES[name])
    pytest.xfail(EXPECTED_FAILURES[name])


@pytest.mark.parametrize("name", NON_NUMERIC_CASES)
def test_non_numeric_model_inputs_and_outputs_are_rejected(name):
    with pytest.raises(GraphkilnError, match=r"string|sequence|not supported|optional_input"):
        _assert_case_passes(NON_NUMERIC_CASES[name])


def test_expected_failures_name_existing_cases():
    assert EXPECTED_FAILURES.keys() <= CASES.keys()
