"""The MindSpore operator registry. An operator importer is one function, registered for `mindir`, `lite` or `both`::

    @both("LogSoftmax")
    def log_softmax(x: Value, axis: int) -> Value:
        ...

Inputs are passed by position, and attributes by name to the remaining parameters, because many attributes of
MindSpore 2.0 are inputs in later releases. Each argument is converted according to its annotation (see
`_CONVERTERS`). A parameter named ``node`` receives the `Node`. Attributes that match no parameter are dropped, because
MindIR has many private ones. A parameter therefore has a default only if files omit the attribute.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.arguments import bind_arguments, call_operator
from graphkiln.frontends.common.operands import Integers
from graphkiln.frontends.common.registry import NodeContext, Operator, OperatorRegistry
from graphkiln.frontends.mindspore import conversions
from graphkiln.frontends.mindspore.conversions import Item
from graphkiln.ir import DType, Value
from graphkiln.ops.views import move_axis

#: The registry domains of the two formats.
MINDIR, LITE = "mindir", "ms"
#: A list of integers that must be constants. A scalar is converted to a list of one element.
Ints: TypeAlias = list[int]

_CONVERTERS: dict[Any, Callable[[Item], Any]] = {
    Value: conversions.ensure_tensor,
    int: conversions.convert_to_int,
    float: conversions.convert_to_float,
    bool: lambda item: bool(conversions.convert_to_float(item)),
    Ints: conversions.read_constant_ints,
    Integers: conversions.convert_to_integers,
    DType: conversions.convert_to_dtype,
}
_CONVERTERS |= {annotation | None: convert for annotation, convert in _CONVERTERS.items()}
#: By the name or the code of a `format` attribute.
_IS_CHANNELS_LAST = {"NCHW": False, 0: False, "NCDHW": False, 14: False, "NHWC": True, 1: True}


@dataclass(frozen=True)
class Node(NodeContext):
    """The context of a MindSpore node, which an operator importer receives as ``node``."""

    #: The declared dtype of each output, or None if the file has no reliable one.
    output_dtypes: Sequence[DType | None]
    is_lite: bool = False


@dataclass(frozen=True)
class MindSporeOperator(Operator):
    #: Whether the function's first operand and first result have the layout ``(batch, channels, *spatial)``.
    channels_first: bool = False

    def __call__(self, node: Any, inputs: Sequence[Item], attributes: Mapping[str, Item]) -> Item:
        """Call the importer with converted `inputs` and `attributes`, and adapt the image layout of `node`."""
        call = bind_arguments(self.signature.bind_partial, *inputs, **self.select_keywords(node, inputs, attributes))
        arguments = call.arguments
        for name, parameter in self.signature.parameters.items():
            if (convert := _CONVERTERS.get(parameter.annotation)) and arguments.get(name) is not None:
                is_variadic = parameter.kind is parameter.VAR_POSITIONAL
                try:
                    arguments[name] = tuple(map(convert, arguments[name])) if is_variadic else convert(arguments[name])
                except GraphkilnError as error:
                    raise type(error)(f"input or attribute {name!r}: {error}") from None
        layout = arguments.get("format", attributes.get("format", 0))
        # Lite's kernels are channels-last, regardless of the node's `format`.
        if not self.channels_first or not (node.is_lite or _is_channels_last(layout)):
            return call_operator(self.function, *call.args, **call.kwargs)
        image = conversions.ensure_tensor(call.args[0])
        image = move_axis(image, -1, min(1, image.rank - 1))
        result = call_operator(self.function, image, *call.args[1:], **call.kwargs)
        first, *others = conversions.flatten_item(result)
        first = move_axis(first, min(1, first.rank - 1), -1)
        return (first, *others) if isinstance(result, tuple) else first


def _is_channels_last(layout: Item) -> bool:
    if layout not in _IS_CHANNELS_LAST:
        raise GraphkilnError(f"format={layout!r} is not supported, expected NCHW, NCDHW or NHWC")
    return _IS_CHANNELS_LAST[layout]


OPERATORS = OperatorRegistry(MindSporeOperator)
mindir = functools.partial(OPERATORS.register_operator, domain=MINDIR)
lite = functools.partial(OPERATORS.register_operator, domain=LITE)
both = functools.partial(OPERATORS.register_operator, domain=(MINDIR, LITE))
