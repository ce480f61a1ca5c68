"""Tests of `graphkiln.backend`, the implementation of `onnx.backend`."""

import numpy as np
import pytest
from onnx import helper
from onnx_frontend.text_models import generate_floats, parse_text_model

from graphkiln import GraphkilnError, backend

SUM_AND_DIFFERENCE = parse_text_model(
    "(float[2] a, float[2] b) => (sum, difference) { sum = Add(a, b) difference = Sub(a, b) }"
)


def test_backend_binds_inputs_and_outputs_by_index_or_name():
    a, b = generate_floats(2, 2)
    prepared = backend.prepare(SUM_AND_DIFFERENCE)
    for outputs in (
        prepared.run([a, b]),
        prepared.run({"b": b, "a": a}),
        backend.run_model(SUM_AND_DIFFERENCE, (a, b)),
    ):
        np.testing.assert_array_equal(outputs[0], a + b)
        np.testing.assert_array_equal(outputs["difference"], a - b)


def test_run_node_uses_opset_version():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), generate_floats(2, 3, 4)
    np.testing.assert_allclose(backend.run_node(node, [x]).y.sum(axis=2), 1, rtol=1e-5)
    np.testing.assert_allclose(backend.run_node(node, [x], opset_version=11).y.sum(axis=(1, 2)), 1, rtol=1e-5)


def test_backend_supports_only_cpu():
    assert backend.supports_device("CPU")
    assert not backend.is_compatible(SUM_AND_DIFFERENCE, "CUDA:0")
    with pytest.raises(GraphkilnError, match="got 'CUDA'"):
        backend.prepare(SUM_AND_DIFFERENCE, "CUDA")


def test_backend_rejects_wrong_input_count():
    with pytest.raises(GraphkilnError, match="expected 2 inputs, got 1"):
        backend.prepare(SUM_AND_DIFFERENCE).run([generate_floats(2)])
