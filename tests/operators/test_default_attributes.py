"""The equivalence of an omitted attribute and one that is set to its default value."""

import inspect

import numpy as np
import onnx
import pytest
from onnx_frontend.node_cases import CASES, EXPECTED_FAILURES, convert_to_arrays
from onnx_frontend.text_models import run_onnxruntime
from onnxruntime.capi._pybind_state import get_all_operator_schema
from operators.single_node import Initializer, build_node_model, generate_floats, generate_integers

import graphkiln
import graphkiln.frontends.onnx.operators
from graphkiln.frontends import import_model
from graphkiln.frontends.onnx import registry
from graphkiln.frontends.onnx.translator import convert_to_snake_case
from graphkiln.ir import interpret_graph

MICROSOFT_SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.domain == registry.MICROSOFT and registry.OPERATORS.find_operator(schema.name, schema.domain, 1)
}
SYNONYMS = {"bilinear": "linear"}
SCALE, ZERO_POINT = Initializer(np.float32(0.03)), Initializer(np.uint8(120))
TOKENS, QUANTIZED_IMAGE = (
    generate_floats(2, 3, 16),
    [generate_integers(np.uint8, 1, 2, 4, 4), SCALE, ZERO_POINT, SCALE, ZERO_POINT],
)
WINDOW = {"pads": [0] * 4, "strides": [1, 1]}
ATTENTION = {"num_heads": 2, "scale": 0.0, "mask_filter_value": -10000.0}
PROJECTED_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0, **ATTENTION}
#: Operands for the functions that take ``**attributes``, and the attributes whose schema states no default.
SAMPLES = {
    "Attention": (
        [TOKENS, generate_floats(16, 48) / 4, generate_floats(48)],
        {"rotary_embedding_dim": 0, **PROJECTED_ATTENTION},
    ),
    "MultiHeadAttention": ([TOKENS] * 3, ATTENTION),
    "QAttention": (
        [
            generate_integers(np.uint8, 2, 3, 16) // 16,
            generate_integers(np.int8, 16, 48) // 4,
            generate_floats(48),
            SCALE,
            SCALE,
        ],
        PROJECTED_ATTENTION,
    ),
    "FusedConv": (
        [generate_floats(1, 2, 4, 4), generate_floats(3, 2, 2, 2)],
        {"dilations": [1, 1], "activation": "Relu", **WINDOW},
    ),
    "FusedGemm": ([generate_floats(2, 3), generate_floats(3, 4)], {"activation": "Relu"}),
    "MoE": ([TOKENS, generate_floats(6, 2), generate_floats(2, 8, 16), None, generate_floats(2, 16, 8)], {}),
    "QMoE": (
        [
            TOKENS,
            generate_floats(6, 2),
            *[Initializer(generate_integers(np.uint8, 2, 16, 8)), Initializer(generate_floats(2, 16) / 8), None] * 2,
        ],
        {"block_size": 0},
    ),
    "DynamicQuantizeLSTM": (
        [
            generate_floats(2, 1, 4) * 0,
            *[Initializer(generate_integers(np.int8, 1, 4, 16) * 0)] * 2,
            generate_floats(1, 32),
            *[None] * 4,
            *[Initializer(np.float32([0.1])), Initializer(np.int8([0]))] * 2,
        ],
        {"hidden_size": 4, "activations": ["Sigmoid", "Tanh", "Tanh"]},
    ),
    "QEmbedLayerNormalization": (
        [
            np.int32([[0, 2]]),
            None,
            *[generate_integers(np.uint8, 3, 8)] * 2,
            None,
            *[generate_integers(np.uint8, 8)] * 2,
            None,
            *[SCALE, SCALE, None, SCALE, SCALE],
            *[ZERO_POINT, ZERO_POINT, None, ZERO_POINT, ZERO_POINT],
        ],
        {"outputs": 2},
    ),
    "QLinearAveragePool": (QUANTIZED_IMAGE, {"kernel_shape": [3, 3], **WINDOW}),
    "QLinearGlobalAveragePool": (QUANTIZED_IMAGE, {}),
    "QLinearLeakyRelu": (QUANTIZED_IMAGE, {}),
    "QLinearSigmoid": (QUANTIZED_IMAGE, {}),
    "QLinearSoftmax": (
        [*QUANTIZED_IMAGE[:3], Initializer(np.float32(1 / 256)), Initializer(np.uint8(0))],
        {"opset": 13},
    ),
}


def get_defaults(schema):
    protos = {name: onnx.AttributeProto.FromString(x._default_value) for name, x in schema.attributes.items()}
    values = {name: onnx.helper.get_attribute_value(proto) for name, proto in protos.items() if proto.name}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


@pytest.mark.parametrize("op_type", sorted(MICROSOFT_SCHEMAS.keys() - SAMPLES.keys()))
def test_microsoft_signature_matches_schema(op_type):
    schema, parameters = (
        MICROSOFT_SCHEMAS[op_type],
        registry.OPERATORS.find_operator(op_type, registry.MICROSOFT, 1).signature.parameters,
    )
    assert set(map(convert_to_snake_case, schema.attributes)) <= parameters.keys()
    for name, expected in get_defaults(schema).items():
        actual = parameters[convert_to_snake_case(name)].default
        assert actual is inspect.Parameter.empty or actual == pytest.approx(SYNONYMS.get(expected, expected)), name


@pytest.mark.parametrize("op_type", SAMPLES)
def test_microsoft_operator_accepts_defaults(op_type):
    operands, attributes = SAMPLES[op_type]
    attributes = get_defaults(MICROSOFT_SCHEMAS[op_type]) | attributes
    outputs = attributes.pop("outputs", 1)
    proto, feeds = build_node_model(op_type, operands, outputs, domain=registry.MICROSOFT)
    proto.graph.node[0].attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
    actual, expected = graphkiln.load(proto).run(feeds)["y0"], run_onnxruntime(proto, feeds)[0]
    np.testing.assert_allclose(actual.astype(float), expected, atol=1 if expected.dtype == np.uint8 else 1e-3)


def test_standard_operators_accept_defaults():
    cases = [case for name, case in CASES.items() if len(case.model.graph.node) == 1 and name not in EXPECTED_FAILURES]
    for op_type, case in {case.model.graph.node[0].op_type: case for case in cases}.items():
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        (node,), (inputs, outputs) = model.graph.node, case.data_sets[0]
        schema = onnx.defs.get_schema(op_type, model.opset_import[0].version, node.domain)
        explicit_names = {attribute.name for attribute in node.attribute}
        defaults = [x.default_value for x in schema.attributes.values() if x.name not in explicit_names]
        node.attribute.extend(default for default in defaults if default.name)
        if model != case.model and not op_type.startswith("Random"):
            actual = interpret_graph(import_model(model.SerializeToString()).graph, convert_to_arrays(inputs))[0]
            expected = convert_to_arrays(outputs)[0]
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), 2e-2, 1e-4, err_msg=op_type)
