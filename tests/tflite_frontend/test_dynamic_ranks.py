"""Tests of dynamic ranks and strides, compared with LiteRT."""

import itertools

import numpy as np
import pytest
from tflite_frontend.model_builder import SubgraphBuilder, assert_outputs_close, generate_normal, run_litert

import graphkiln


def assert_feeds_match_litert(net, *feeds):
    content = net.serialize_model()
    model = graphkiln.load(content, threads=1)
    for feed in feeds:
        outputs = model.run({info.name: array for info, array in zip(model.inputs, feed, strict=True)})
        assert_outputs_close(list(outputs.values()), run_litert(content, feed))


def test_squeeze_of_dynamic_axes_matches_litert():
    net = SubgraphBuilder()
    squeezed = net.add_op("SQUEEZE", net.add_input(generate_normal(2, 1, 3), dynamic_axes=(0, 2)), options="Squeeze")
    net.set_outputs(net.add_op("TANH", squeezed), net.add_op("RANK", squeezed, out=np.int32))
    assert_feeds_match_litert(net, *([generate_normal(n, 1, m)] for n in (1, 2) for m in (1, 3)))


def test_squeeze_of_data_dependent_axis_matches_litert():
    net = SubgraphBuilder()
    indices = net.add_op("WHERE", net.add_input(np.zeros(3, bool)), out=np.int64)
    net.set_outputs(net.add_op("SQUEEZE", indices, options="Squeeze", out=np.int64))
    assert_feeds_match_litert(net, [np.array([True, False, True])], [np.array([False, True, False])])


@pytest.mark.parametrize("is_masked", [False, True])
def test_strided_slice_with_dynamic_strides_matches_numpy(is_masked):
    """Check that a slice with dynamic strides matches NumPy, with begin and end masks if `is_masked`.

    NumPy is the reference because LiteRT's Python API cannot return an empty result of dynamic shape.
    """
    net, x = SubgraphBuilder(), generate_normal(3, 4)
    operands = [net.add_input(x), *(net.add_input(np.int32([1, 1])) for _ in range(3))]
    net.set_outputs(
        net.add_op("STRIDED_SLICE", *operands, options="StridedSlice", begin_mask=is_masked, end_mask=2 * is_masked)
    )
    model = graphkiln.load(net.serialize_model(), threads=1)
    for start, stop, step in itertools.product((-9, -4, -1, 1, 9), (-9, 0, 2, 9), (-2, -1, 1, 3)):
        feed = [x, *(np.int32([value, value]) for value in (start, stop, step))]
        (actual,) = model.run({info.name: array for info, array in zip(model.inputs, feed, strict=True)}).values()
        expected = x[:stop:step, start::step] if is_masked else x[start:stop:step, start:stop:step]
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_if_branches_may_differ_in_rank():
    net = SubgraphBuilder()
    then_branch, else_branch = net.add_subgraph(), net.add_subgraph()
    then_branch.set_outputs(then_branch.add_op("RESHAPE", then_branch.add_input(generate_normal(4)), [2, 2]))
    else_branch.set_outputs(else_branch.add_op("NEG", else_branch.add_input(generate_normal(4))))
    options = {"options": "If", "then_subgraph_index": 1, "else_subgraph_index": 2}
    net.set_outputs(
        net.add_op("TANH", net.add_op("IF", net.add_input([True]), net.add_input(generate_normal(4)), **options))
    )
    assert_feeds_match_litert(net, *([np.array([flag]), generate_normal(4)] for flag in (True, False)))


def test_while_state_changes_rank():
    net, examples = SubgraphBuilder(), [np.int32(0), np.int32(0), generate_normal(1, 3)]
    condition, body = net.add_subgraph(), net.add_subgraph()
    count, limit, _ = map(condition.add_input, examples)
    condition.set_outputs(condition.add_op("LESS", count, limit, out=bool))
    count, limit, state = map(body.add_input, examples)
    state = body.add_op("TANH", body.add_op("SQUEEZE", state, options="Squeeze"))
    body.set_outputs(body.add_op("ADD", count, 1, options="Add", out=np.int32), limit, state)
    operands, types = (0, net.add_input(examples[1]), net.add_input(examples[2])), [x.dtype for x in examples]
    net.set_outputs(
        net.add_op("WHILE", *operands, options="While", cond_subgraph_index=1, body_subgraph_index=2, out=types)[2]
    )
    assert_feeds_match_litert(net, *([np.array(limit, np.int32), generate_normal(1, 3)] for limit in (0, 2)))
