"""Tests of recurrent layers and control flow."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tflite_frontend.model_builder import (
    RELU,
    TANH,
    SubgraphBuilder,
    assert_outputs_close,
    compare_with_litert,
    generate_normal,
    run_graphkiln,
    run_litert,
)

import graphkiln

BATCH_SIZE, STEP_COUNT, INPUT_SIZE, CELL_SIZE = 2, 4, 3, 5
I32 = np.int32


def generate_lstm_weights(coupled=False, peepholes=False, output_size=CELL_SIZE, seed=0):
    shapes = (
        [(CELL_SIZE, INPUT_SIZE)] * 4
        + [(CELL_SIZE, output_size)] * 4
        + [(CELL_SIZE,)] * 7
        + [(output_size, CELL_SIZE), (output_size,)]
    )
    omitted = [0, 4, 8, 11] * coupled + [8, 9, 10] * (not peepholes) + [15, 16] * (output_size == CELL_SIZE)
    return [None if n in omitted else generate_normal(*shape, seed=seed + n) for n, shape in enumerate(shapes)]


def add_states(net, *widths):
    return [net.add_tensor(shape=(BATCH_SIZE, width), is_variable=True) for width in widths]


def add_sequence_input(net, time_major):
    return net.add_input(
        generate_normal(*((STEP_COUNT, BATCH_SIZE) if time_major else (BATCH_SIZE, STEP_COUNT)), INPUT_SIZE)
    )


@pytest.mark.parametrize(
    ("time_major", "coupled", "peepholes", "output_size", "normalized"),
    [
        (False, False, False, CELL_SIZE, False),
        (True, True, True, 3, False),
        (False, False, True, 3, True),
        (True, True, False, CELL_SIZE, True),
    ],
)
def test_sequence_lstm_matches_litert(time_major, coupled, peepholes, output_size, normalized):
    net = SubgraphBuilder()
    norms = [None if coupled and not n else generate_normal(CELL_SIZE, seed=n) for n in range(4 * normalized)]
    operands = [
        add_sequence_input(net, time_major),
        *generate_lstm_weights(coupled, peepholes, output_size),
        *add_states(net, output_size, CELL_SIZE),
        *norms,
    ]
    options = {"fused_activation_function": TANH, "cell_clip": 0.9, "proj_clip": 0.7, "time_major": time_major}
    y = net.add_op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options="UnidirectionalSequenceLSTM", **options)
    compare_with_litert(net, y)


def test_sequence_lstm_resets_state_for_any_batch_size():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(BATCH_SIZE, STEP_COUNT, INPUT_SIZE), dynamic_axes=(0, 1), name="x")
    weights = generate_lstm_weights()
    weights[4:8] = (generate_normal(CELL_SIZE, seed=n) for n in range(4))
    options = {
        "options": "UnidirectionalSequenceLSTM",
        "fused_activation_function": TANH,
        "diagonal_recurrent_tensors": True,
    }
    content = net.set_outputs(
        net.add_op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *weights, *add_states(net, CELL_SIZE, CELL_SIZE), **options)
    ).serialize_model()
    model, (expected,) = graphkiln.load(content), run_litert(content, net.feed)
    for part in (np.s_[:], np.s_[:1, :3]):
        assert_outputs_close(model.run({"x": net.feed[0][part]}).values(), [expected[part]])


# With merge_outputs=True and time_major=False, LiteRT reads out of bounds of its state.
@pytest.mark.parametrize(("time_major", "merge_outputs"), [(True, True), (False, False)])
def test_bidirectional_layers_match_litert(time_major, merge_outputs):
    net = SubgraphBuilder()
    x, out = add_sequence_input(net, time_major), [np.float32] * (2 - merge_outputs)
    options = {"fused_activation_function": TANH, "time_major": time_major}
    lstms = [
        *generate_lstm_weights(),
        *generate_lstm_weights(peepholes=True, seed=20),
        *add_states(net, *[CELL_SIZE] * 4),
        *[None] * 9,
    ]
    rnns = [
        [
            generate_normal(CELL_SIZE, INPUT_SIZE, seed=n),
            generate_normal(CELL_SIZE, CELL_SIZE, seed=n),
            generate_normal(CELL_SIZE),
            *add_states(net, CELL_SIZE),
        ]
        for n in range(3)
    ]
    auxiliary_input = net.add_input(net.feed[0] * 2) if time_major else None  # LiteRT ignores it unless time_major
    compare_with_litert(
        net,
        net.add_op(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            x,
            *lstms,
            options="BidirectionalSequenceLSTM",
            merge_outputs=merge_outputs,
            out=out,
            **options,
        ),
        net.add_op(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            x,
            *rnns[0],
            *rnns[1],
            auxiliary_input,
            None,
            None,
            options="BidirectionalSequenceRNN",
            merge_outputs=merge_outputs,
            out=out,
            **options,
        ),
        net.add_op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *rnns[2], options="SequenceRNN", **options),
    )


def test_single_step_operators_expose_state():
    net = SubgraphBuilder()
    x, relu = net.add_input(generate_normal(BATCH_SIZE, INPUT_SIZE), name="x"), {"fused_activation_function": RELU}
    content = net.set_outputs(
        net.add_op(
            "LSTM",
            x,
            *generate_lstm_weights(output_size=3),
            *add_states(net, 3, CELL_SIZE),
            options="LSTM",
            fused_activation_function=TANH,
        ),
        net.add_op(
            "RNN",
            x,
            generate_normal(CELL_SIZE, INPUT_SIZE),
            generate_normal(CELL_SIZE, CELL_SIZE),
            generate_normal(CELL_SIZE),
            *add_states(net, CELL_SIZE),
            options="RNN",
            **relu,
        ),
        net.add_op(
            "SVDF",
            x,
            generate_normal(6, INPUT_SIZE),
            generate_normal(6, 4),
            generate_normal(3),
            *add_states(net, 24),
            options="SVDF",
            rank=2,
            **relu,
        ),
    ).serialize_model()
    model, interpreter = graphkiln.load(content), Interpreter(model_content=content)
    interpreter.allocate_tensors()
    state = {info.name: np.zeros(info.shape, info.dtype) for info in model.inputs[1:]}
    assert len(state) == 4
    for step in generate_normal(STEP_COUNT, BATCH_SIZE, INPUT_SIZE):
        interpreter.set_tensor(x.index, step)
        interpreter.invoke()
        results = model.run({"x": step, **state})
        state = {name: results.pop(f"{name}_next") for name in state}
        assert_outputs_close(results.values(), [interpreter.get_tensor(index) for index in net.graph.outputs])


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("is_constant", [True, False])
def test_if_matches_litert(flag, is_constant):
    net = SubgraphBuilder()
    then_branch, else_branch = net.add_subgraph(), net.add_subgraph()
    then_branch.set_outputs(then_branch.add_op("TANH", then_branch.add_input(generate_normal(3))))
    else_branch.set_outputs(else_branch.add_op("TILE", else_branch.add_input(generate_normal(3)), [2]))
    condition = [flag] if is_constant else net.add_input([flag])
    compare_with_litert(
        net,
        net.add_op(
            "IF",
            condition,
            net.add_input(generate_normal(3)),
            options="If",
            then_subgraph_index=1,
            else_subgraph_index=2,
        ),
    )


@pytest.mark.parametrize("trip_count", [0, 3])
def test_while_supports_invariant_weights_and_growing_state(trip_count):
    net, examples = (
        SubgraphBuilder(),
        [I32(0), I32(trip_count), generate_normal(1, 4), generate_normal(4, 4), generate_normal(1, 4)],
    )
    condition, body = net.add_subgraph(), net.add_subgraph()
    count, limit, *_ = map(condition.add_input, examples)
    condition.set_outputs(condition.add_op("LESS", count, limit, out=bool))
    count, limit, state, weights, history = map(body.add_input, examples)
    state = body.add_op("TANH", body.add_op("FULLY_CONNECTED", state, weights, None, options="FullyConnected"))
    history = body.add_op("CONCATENATION", history, state, options="Concatenation")
    body.set_outputs(body.add_op("ADD", count, 1, options="Add", out=I32), limit, state, weights, history)
    x = net.add_input(examples[2])
    operands, out = (0, net.add_input(examples[1]), x, examples[3], x), [example.dtype for example in examples]
    results = net.add_op("WHILE", *operands, options="While", cond_subgraph_index=1, body_subgraph_index=2, out=out)
    assert compare_with_litert(net, results[0], results[2], results[4])[2].shape == (trip_count + 1, 4)


def add_composite(net, x, index):
    options = {"name": "any.name", "decomposition_subgraph_index": index, "composite_attributes": [0]}
    return net.add_op("STABLEHLO_COMPOSITE", x, options="StableHLOComposite", **options)


def test_composite_inlines_decomposition():
    net = SubgraphBuilder()
    inner = net.add_subgraph()
    inner.set_outputs(inner.add_op("TANH", inner.add_input(generate_normal(3))))
    content = net.set_outputs(add_composite(net, net.add_input(generate_normal(3)), inner.index)).serialize_model()
    assert_outputs_close(run_graphkiln(content, net.feed), [np.tanh(generate_normal(3))])


def test_load_rejects_recursive_subgraph():
    net = SubgraphBuilder()
    with pytest.raises(graphkiln.GraphkilnError, match="calls itself"):
        graphkiln.load(net.set_outputs(add_composite(net, net.add_input(generate_normal(3)), 0)).serialize_model())
