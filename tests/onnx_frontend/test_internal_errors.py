"""Tests that an importer bug is reported as internal, and an invalid argument as an invalid model."""

import pytest
from onnx_frontend.text_models import parse_text_model

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends import import_model
from graphkiln.frontends.common.arguments import call_operator
from graphkiln.frontends.common.nodes import InternalImporterError
from graphkiln.frontends.onnx.registry import OPERATORS, OnnxOperator
from graphkiln.ir import Value, constant

ONE = constant(1.0)


@pytest.mark.parametrize("error_class", [AssertionError, AttributeError, TypeError])
def test_bug_in_operator_function_is_reported_as_internal_error(monkeypatch, error_class):
    def raise_error(x: Value):
        raise error_class("injected")

    proto = parse_text_model("(float[2] x) => (y) { [first] y = Relu(x) }")
    import_model(proto)  # registers the operators
    monkeypatch.setitem(OPERATORS.versions, ("", "Relu"), [OnnxOperator(raise_error, since=1)])
    with pytest.raises(InternalImporterError, match=r"^node 'first': internal error .* for Relu.*injected") as raised:
        import_model(proto)
    assert isinstance(raised.value.__cause__, error_class)


def test_attribute_name_must_be_utf8():
    content = parse_text_model("(float[2] x) => (y) { y = Softmax<axis = 0>(x) }").SerializeToString()
    with pytest.raises(GraphkilnError, match=r"attribute name b'ax.*s' is not valid UTF-8"):
        import_model(content.replace(b"axis", b"ax\xffs"))


def multiply_rank(x: Value, *, factor: int):
    return x.rank * factor + 1


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([ONE, ONE], {"factor": 2}, "2 inputs .* too many positional arguments"),
        ([ONE], {}, "missing a required .*'factor'"),
        ([None], {"factor": 2}, "'x' is missing"),
        ([ONE], {"factor": "two"}, "'factor' cannot be of type str"),
    ],
)
def test_argument_that_contradicts_signature_is_named(inputs, attributes, message):
    with pytest.raises(ShapeError, match=message):
        call_operator(multiply_rank, *inputs, **attributes)
