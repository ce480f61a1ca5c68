"""Variants of ONNX's node tests that resemble real models: constant operands, dynamic shapes and other dtypes.

They exercise other code paths of the importer. The interpreter runs the graphs, because compiling them all would take
minutes.
"""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.runner import Runner
from onnx_frontend.node_cases import CASES, EXPECTED_FAILURES, convert_to_arrays

from graphkiln.frontends import import_model
from graphkiln.ir import interpret_graph

CASE_NAMES = [name for name in CASES if name not in EXPECTED_FAILURES and "_expanded" not in name]


def _convert_operands_to_initializers(case):
    """Return the model of `case` with all inputs but the first as initializers, and the remaining input data."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = list(map(np.asarray, convert_to_arrays(case.data_sets[0][0])))
    model.graph.initializer.extend(map(numpy_helper.from_array, inputs[1:], [x.name for x in model.graph.input[1:]]))
    return model, inputs[:1]


def _assert_outputs_match(case, model, inputs):
    graph = import_model(model).graph
    graph.verify_invariants()
    Runner.assert_similar_outputs(
        convert_to_arrays(case.data_sets[0][1]), interpret_graph(graph, inputs), case.rtol, case.atol
    )


@pytest.mark.parametrize("name", CASE_NAMES)
def test_node_case_passes_with_constant_operands_and_dynamic_shapes(name):
    model, inputs = _convert_operands_to_initializers(CASES[name])
    _assert_outputs_match(CASES[name], model, inputs)
    if model.graph.node[0].op_type == "ConstantOfShape":
        return  # the size of its input is the rank of its result
    for x in model.graph.input[:1]:
        for size in x.type.tensor_type.shape.dim:
            size.dim_param = ""
    _assert_outputs_match(CASES[name], model, inputs)


def _list_alternative_types(name):
    """Yield each type that the schema of case `name` allows in place of float32 for its first input.

    Each comes with the names of the inputs that share that type constraint.
    """
    model = CASES[name].model
    node, *other_nodes = model.graph.node
    if other_nodes or node.domain or not model.graph.input or any(a.type == a.GRAPH for a in node.attribute):
        return
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    first = schema.inputs[0]
    last = len(schema.inputs) - 1
    shared = [x for n, x in enumerate(node.input) if schema.inputs[min(n, last)].type_str == first.type_str]
    if model.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT:
        for text in sorted(first.types):
            if text.startswith("tensor") and not any(word in text for word in ("string", "complex")):
                yield shared, TensorProto.DataType.Value(text[len("tensor(") : -1].upper())


def _generate_type_variants(name):
    """Yield the model of case `name` in each type for which ONNX infers all output types, and those output types."""
    for shared, data_type in _list_alternative_types(name):
        model = onnx.ModelProto.FromString(CASES[name].model.SerializeToString())
        for x in model.graph.input:
            if x.name in shared:
                x.type.tensor_type.elem_type = data_type
        for x in model.graph.output:
            x.ClearField("type")
        inferred = [x.type.tensor_type.elem_type for x in onnx.shape_inference.infer_shapes(model).graph.output]
        if all(inferred):
            yield model, list(map(helper.tensor_dtype_to_np_dtype, inferred))


@pytest.mark.parametrize("name", [name for name in CASE_NAMES if any(_list_alternative_types(name))])
def test_output_dtypes_match_onnx_inference_for_every_schema_type(name):
    variants = list(_generate_type_variants(name))
    assert variants, f"ONNX infers no output types for any variant of {name}"
    for model, expected_dtypes in variants:
        assert [x.dtype for x in import_model(model).graph.outputs] == expected_dtypes
