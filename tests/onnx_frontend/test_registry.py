"""Tests of the operator registry that all frontends share."""

import pytest

from graphkiln.frontends.common.registry import Operator, OperatorRegistry


def echo_arguments(x, axis=None, *, alpha=None, node):
    return x, axis, alpha, node


def echo_attributes(x, **attributes):
    return x, attributes


def test_find_operator_selects_version_and_domain():
    registry = OperatorRegistry(Operator)
    registry.register_operator("Op", since=13)(echo_attributes)
    registry.register_operator("Op", "Alias", domain=("", "other"), since=7)(echo_arguments)
    operators = [registry.find_operator("Op", version=version) for version in (6, 7, 12, 13)]
    assert [x and x.function for x in operators] == [None, echo_arguments, echo_arguments, echo_attributes]
    assert registry.get_operator("Op").function is echo_attributes
    assert registry.get_operator("Op", "other").function is echo_arguments
    assert registry.list_names("other") == ["Alias", "Op"]
    assert registry.find_operator("Op", "unknown") is None


def test_register_operator_rejects_duplicate_version():
    registry = OperatorRegistry(Operator)
    registry.register_operator("Op")(echo_arguments)
    with pytest.raises(AssertionError, match="registered twice with since=1"):
        registry.register_operator("Op")(echo_attributes)


@pytest.mark.parametrize(("inputs", "expected_axis"), [(["x"], "attribute"), (["x", "input"], "input")])
def test_operator_passes_attributes_to_unfilled_parameters(inputs, expected_axis):
    attributes = {"axis": "attribute", "alpha": 0.5, "unknown": 1}
    assert Operator(echo_arguments, 1)("context", inputs, attributes) == ("x", expected_axis, 0.5, "context")


def test_operator_passes_unknown_attributes_to_variadic_keywords():
    assert Operator(echo_attributes, 1)("context", ["x"], {"x": 0, "unknown": 1}) == ("x", {"unknown": 1})
