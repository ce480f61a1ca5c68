"""The registry of ONNX operators. An operator is one function::

    @operator("LeakyRelu")
    def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
        return where(x < 0, x * alpha, x)

Inputs are passed by position, with None for an omitted one. Attributes are passed by keyword, in snake case
(``transA`` is ``trans_a``): lists as tuples, strings decoded, tensors as arrays. One parameter can therefore receive an
operand that is an attribute in old opsets and an input in new ones; the functions of `common.operands` accept both.
A function with a parameter ``node`` also receives the `Node`. It returns a value, or a tuple with one for each output;
outputs that the model does not request may be None or missing from the end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.arguments import call_operator
from graphkiln.frontends.common.registry import NodeContext, Operator, OperatorRegistry
from graphkiln.ir import Value

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Node(NodeContext):
    """The context of an ONNX node."""

    #: The node name, or a generated one if it has none.
    name: str
    #: The version of the operator's domain that the model imports.
    opset: int
    #: The output names. An omitted output has an empty name.
    outputs: tuple[str, ...]

    def has_output(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])


@dataclass(frozen=True)
class OnnxOperator(Operator):
    """The importer function of an ONNX operator."""

    #: Whether its inputs may be sequences and optionals as well as tensors.
    accepts_containers: bool = False

    def __call__(self, node: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """Call the function for `node` with `inputs` and `attributes`, and reject any unimplemented attribute."""
        for index, x in enumerate(inputs):
            if not (self.accepts_containers or x is None or isinstance(x, Value)):
                raise ShapeError(f"input {index} of {node.op_type} must be a tensor, got {type(x).__name__}")
        keywords = self.select_keywords(node, inputs, attributes)
        if unsupported := attributes.keys() - keywords.keys():
            raise GraphkilnError(f"attribute {min(unsupported)!r} of {node.op_type} is not supported")
        return call_operator(self.function, *inputs, **keywords)


OPERATORS = OperatorRegistry(OnnxOperator)
operator = OPERATORS.register_operator


def require_default(default: object, **attributes: object) -> None:
    """Reject each of `attributes` that differs from `default`, the only value that is implemented."""
    for name, actual in attributes.items():
        if actual != default:
            raise GraphkilnError(f"{name}={actual!r} is not supported, only {name}={default!r}")
