"""Argument validation for operator functions, which distinguishes an invalid model from an importer bug."""

import inspect
import typing
from collections.abc import Callable, Sequence
from inspect import BoundArguments
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.nodes import PROGRAMMING_ERRORS
from graphkiln.ir import Value

#: The Python type of the arguments for each annotation that is validated.
_ARGUMENT_TYPES: dict[Any, Any] = {
    NoneType: NoneType, Value: Value, bool: Integral, int: Integral, float: Real, str: str,
    Sequence: tuple | list, tuple: tuple | list, list: tuple | list,
}  # fmt: skip


def _is_annotated_type(argument: object, annotation: Any) -> bool:
    """Return whether `argument` has the type `annotation`. An unknown annotation accepts all but None."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (UnionType, typing.Union):
        return any(_is_annotated_type(argument, member) for member in typing.get_args(annotation))
    if argument is None:
        return annotation in (NoneType, Any)
    return isinstance(argument, _ARGUMENT_TYPES.get(origin, object))


def bind_arguments(bind: Callable[..., BoundArguments], /, *inputs: Any, **attributes: Any) -> BoundArguments:
    """Call `bind`, a signature's `bind` or `bind_partial`, with `inputs` and `attributes`.

    Raise ShapeError if they do not match the signature.
    """
    try:
        return bind(*inputs, **attributes)
    except TypeError as error:
        raise ShapeError(f"{len(inputs)} inputs and attributes {list(attributes)} do not match: {error}") from None


def _validate_arguments(function: Callable[..., Any], inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
    """Raise ShapeError if `inputs` or `attributes` contradict the signature of `function`."""
    signature = inspect.signature(function)
    for name, bound in bind_arguments(signature.bind, *inputs, **attributes).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        for argument in bound if parameter.kind is parameter.VAR_POSITIONAL else [bound]:
            if not _is_annotated_type(argument, parameter.annotation):
                problem = "is missing" if argument is None else f"cannot be of type {type(argument).__name__}"
                raise ShapeError(f"input or attribute {name!r} {problem}") from None


def call_operator(function: Callable[..., Any], /, *inputs: Any, **attributes: Any) -> Any:
    """Call `function` with `inputs` and `attributes`, and raise ShapeError if they contradict its signature.

    The arguments are validated only after a failure, so that a valid node has no overhead.
    """
    try:
        return function(*inputs, **attributes)
    except PROGRAMMING_ERRORS:
        _validate_arguments(function, inputs, attributes)
        raise
