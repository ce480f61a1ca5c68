"""Format-independent handling of model nodes: provenance, error context and support checks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.ir import ShapeGuards, Value
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.value import assign_origins

#: In the translation of a node, these mean a bug in the importer, which includes a missing validation.
PROGRAMMING_ERRORS = (AssertionError, AttributeError, TypeError)
#: The exceptions that Python code raises for invalid operands and attributes.
INVALID_DATA_ERRORS = (ArithmeticError, LookupError, ValueError, *PROGRAMMING_ERRORS)


class NodeError(GraphkilnError):
    """An error whose message already contains the node name."""


class NodeShapeError(NodeError, ShapeError):
    """A ShapeError whose message already contains the node name."""


class InternalImporterError(NodeShapeError):
    """A bug in an importer. As a ShapeError, it does not fail the import of a branch or a rank that no run reaches."""


@contextmanager
def wrap_node_errors(name: str, op_type: str) -> Iterator[None]:
    """Add the node's `name` and `op_type` to any exception raised while it is translated."""
    limits.count_nodes()
    try:
        yield
    except NodeError:
        raise
    except GraphkilnError as error:
        error_class = NodeShapeError if isinstance(error, ShapeError) else NodeError
        raise error_class(f"node {name!r}: {error}") from None
    except PROGRAMMING_ERRORS as error:
        raise InternalImporterError(
            f"node {name!r}: internal error in graphkiln's importer for {op_type}, please report it ({error!r})"
        ) from error
    except INVALID_DATA_ERRORS as error:
        raise NodeShapeError(f"node {name!r}: invalid inputs or attributes for {op_type} ({error})") from error


def record_provenance(
    results: Sequence[Value], node_guards: ShapeGuards, name: str, first_serial: int, graph_guards: ShapeGuards
) -> None:
    """Set `name` as the origin of `results` since `first_serial`, and add `node_guards` to `graph_guards`.

    The origin is also set on the ancestors built since `first_serial`. Their guards are added to `graph_guards` too,
    where they survive rewrites and constant folding.
    """
    for result in results:
        limits.check_tensor_size("the result", *result.type)
    definers = [symbol.definer for guard in node_guards for symbol in guard.symbols if symbol.definer is not None]
    for value in sorted(assign_origins([*results, *definers], (name,), first_serial), key=lambda value: value.serial):
        node_guards += value.guards
    graph_guards += [guard.attach_node_name(name) for guard in node_guards]


def reject_unsupported_operators(node_counts: Mapping[str, int]) -> None:
    """Raise one GraphkilnError that lists the unsupported operators in `node_counts`, if there are any."""
    if node_counts:
        entries = (name + (f" in {count} nodes" if count > 1 else "") for name, count in sorted(node_counts.items()))
        raise GraphkilnError(f"the model uses operators that are not supported: {', '.join(entries)}")


def check_inlined_node_count(calls: Mapping[object, Counter[Any]]) -> None:
    """Raise LimitError if inlining `calls` would exceed the node limit, without inlining them.

    `calls` maps each function to the number of times that it uses each operator and callee.
    """
    node_counts: dict[object, int] = {}
    for function in list_post_order(calls, lambda caller: calls[caller].keys() & calls.keys(), set()):
        node_counts[function] = sum(n * (1 + node_counts.get(callee, 0)) for callee, n in calls[function].items())
        limits.check_node_count(node_counts[function])
