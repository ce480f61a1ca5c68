"""RNN, GRU and LSTM, compared with ONNX Runtime."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, Initializer, build_node_model, check_node, generate_floats

from graphkiln import frontends, ir

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def build_operands(op_type, directions=1, steps=5, axes="tn", lengths=None):
    rows = GATE_COUNTS[op_type] * 6
    weights = [
        generate_floats(directions, rows, 4),
        generate_floats(directions, rows, 6),
        generate_floats(directions, 2 * rows),
    ]
    states = [DynamicInput(generate_floats(directions, 3, 6, seed=n), ".b") for n in range(1 + (op_type == "LSTM"))]
    peepholes = [Initializer(generate_floats(directions, 18))] * (op_type == "LSTM")
    return [
        DynamicInput(generate_floats(steps, 3, 4), axes),
        *(Initializer(w / 2) for w in weights),
        lengths,
        *states,
        *peepholes,
    ]


def check_recurrent_node(op_type, operands, **options):
    check_node(op_type, operands, outputs=2 + (op_type == "LSTM"), hidden_size=6, **options)


@pytest.mark.parametrize("op_type", GATE_COUNTS)
def test_bidirectional_layer_supports_unequal_sequence_lengths(op_type):
    check_recurrent_node(
        op_type, build_operands(op_type, 2, lengths=DynamicInput(np.int32([5, 1, 3]), "m")), direction="bidirectional"
    )


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("RNN", {"activations": ["Relu"], "direction": "reverse"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        (
            "GRU",
            {"activations": ["HardSigmoid", "Affine"], "activation_alpha": [0.3, 0.5], "activation_beta": [0.4, 0.1]},
        ),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Softsign"], "activation_alpha": [0.2]}),
    ],
)
def test_recurrent_attributes_match_onnxruntime(op_type, options):
    check_recurrent_node(op_type, build_operands(op_type), **options)


def test_single_step_lstm_imports_without_loop():
    operands = build_operands("LSTM", steps=1, axes=".n")
    check_recurrent_node("LSTM", operands)
    graph = frontends.import_model(build_node_model("LSTM", operands)[0]).graph
    assert not any(isinstance(node.op, ir.Loop) for node in graph.nodes)
