"""The exception types for user errors, and the format of shapes in their messages."""

from collections.abc import Iterable


class GraphkilnError(Exception):
    """An invalid model, input or option. The message names the cause."""


class ShapeError(GraphkilnError):
    """Incompatible shapes or element types among the operands of an operation."""


def format_shape(shape: Iterable[object]) -> str:
    """Return `shape` as a parenthesized list in which dimension names are unquoted."""
    return f"({', '.join(map(str, shape))})"
