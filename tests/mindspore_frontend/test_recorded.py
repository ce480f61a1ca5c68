"""Tests against the recorded outputs of MindSpore and Lite."""

import numpy as np
import pytest
from mindspore_frontend.cases import CASE_NAMES, assert_outputs_close, interpret_model, load_case
from mindspore_frontend.write_ms import assemble_model, create_node, encode_model, generate_input, generate_normal

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import Constant

RUNNABLE_CASES = [name for name in CASE_NAMES if not name.startswith(("countdown", "table_fse"))]
#: The reference outputs of the int8 cases come from the corresponding float models.
TOLERANCES = {"classifier_int8.ms": 0.06, "attention_int8.ms": 0.01, "table_int8.ms": 0.01}
TOLERANCES["classifier_fp16.2_10.mindir"] = 0.01
COMPILED_CASES = [
    name for name in RUNNABLE_CASES if name.startswith(("classifier", "transformer_dy", "lstm", "scales", "sizes"))
]


@pytest.mark.parametrize("name", RUNNABLE_CASES)
def test_interpreted_graph_matches_recorded_outputs(name):
    model, inputs, outputs = load_case(name)
    assert_outputs_close(interpret_model(model, inputs), outputs, TOLERANCES.get(name, 1e-4))


@pytest.mark.parametrize("name", COMPILED_CASES)
def test_compiled_model_matches_recorded_outputs(name):
    content, inputs, outputs = load_case(name)
    model = graphkiln.load(content)
    results = model.run({tensor.name: array for tensor, array in zip(model.inputs, inputs, strict=True)})
    assert_outputs_close(results.values(), outputs, TOLERANCES.get(name, 1e-4))


@pytest.mark.parametrize(
    "name",
    [
        "classifier_dynamic.ms",
        "attention_dynamic.ms",
        "classifier_dynamic.2_10.mindir",
        "transformer_dynamic.2_10.mindir",
    ],
)
def test_dynamic_batch_accepts_different_size(name):
    model, (batch,), outputs = load_case(name)
    assert_outputs_close(interpret_model(model, [batch[[1, 0, 1]]]), [output[[1, 0, 1]] for output in outputs])


@pytest.mark.parametrize("sign", [-1, 1])
def test_conditional_executes_selected_branch(sign):
    y = np.full((2, 3), sign * 0.5, np.float32)
    assert_outputs_close(
        interpret_model(load_case("branches.2_10.mindir").model, [y]), (y, y + 1) if sign > 0 else (y * 3, y * y)
    )


def test_loop_unrolls_when_trip_count_is_specialized():
    model, inputs, outputs = load_case("countdown.2_10.mindir")
    with pytest.raises(GraphkilnError, match=r"a loop with a dynamic trip count .* `shapes`"):
        import_model(model)
    assert_outputs_close(interpret_model(model, inputs, shapes={"x": (4, 3)}), outputs)
    assert import_model(model, shapes={"x": (1200, 3)}).graph.outputs[0].shape == (1200, 3)


def test_mindir_uses_parameter_and_node_names():
    model, inputs, outputs = load_case("classifier.2_10.mindir")
    intermediate_name = "Default/body-SequentialCell/3-MaxPool2d/MaxPool-op0"
    graph = import_model(model, keep=[intermediate_name]).graph
    assert [(tensor.op.name, tensor.shape) for tensor in graph.inputs] == [("image", (2, 3, 12, 10))]
    assert graph.output_names == ("Default/head-Dense/BiasAdd-op0", "Default/StridedSlice-op0", intermediate_name)
    assert_outputs_close([interpret_model(model, inputs, keep=[intermediate_name])[2][:, 1:, :-1]], outputs[1:])


def test_lite_keeps_names_and_layout():
    graph = import_model(load_case("classifier_dynamic.ms").model, shapes={"x": (1, 8, 6, 3)}, keep=["Conv_0"]).graph
    assert graph.output_names == ("y", "Conv_0")
    assert [tensor.shape for tensor in graph.outputs] == [(1, 20), (1, 4, 3, 16)]


@pytest.mark.parametrize(("name", "dtype"), [("classifier_int8.ms", np.int8), ("classifier_fp16.ms", np.float16)])
def test_import_preserves_low_precision_weight_dtype(name, dtype):
    constants = [value for value in import_model(load_case(name).model).graph.nodes if isinstance(value.op, Constant)]
    assert max(constants, key=lambda value: value.size).dtype == dtype


def test_import_honors_attributes_that_lite_mishandles():
    slope = generate_normal(3, 4)
    record, (a, b, c, d) = assemble_model(
        [
            create_node("PReLUFusion", generate_input(2, 3, 4), slope),
            create_node("SubFusion", generate_input(3, 4), slope, activation_type=1),
            create_node("ExpFusion", generate_input(4), base=2, scale=0.5, shift=1),
            create_node("StridedSlice", generate_input(2, 3), [-1], [-3], [-1]),
        ]
    )
    expected = [np.where(a < 0, a * slope, a), np.maximum(b - slope, 0), 2 ** (0.5 * c + 1), d[::-1]]
    assert_outputs_close(interpret_model(encode_model(record), [a, b, c, d]), expected)
