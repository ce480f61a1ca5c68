"""The use counts and cached analyses that a rule can query."""

from collections.abc import Callable
from typing import Any, TypeVar

from graphkiln.ir import Graph, Value

_Result = TypeVar("_Result")


class Context:
    """The state of one traversal of one graph. Its use counts stay current while nodes are replaced."""

    def __init__(self, graph: Graph, is_subgraph: bool = False) -> None:
        #: The graph before the traversal, and the node of that graph that is being rewritten.
        self.graph = graph
        self.original_node: Value | None = None
        #: Whether the outputs of `graph` have users outside the traversal.
        self.is_subgraph = is_subgraph
        # A node that only defines a dimension symbol is live although it is no operand.
        self._use_counts = dict.fromkeys(graph.definers.values(), 1) | graph.use_counts
        self._analyses: dict[Callable[[Graph], Any], Any] = {}

    def uses(self, value: Value) -> int:
        """Return the number of times that `value` is an operand or a graph output."""
        return self._use_counts.get(value, 0)

    def has_one_use(self, value: Value) -> bool:
        """Return whether `value` has at most one use, so that it becomes dead with its user."""
        return self._use_counts.get(value, 0) <= 1

    def analysis(self, analyze: Callable[[Graph], _Result]) -> _Result:
        """Return the result of `analyze` on the graph, computed once per traversal."""
        if analyze not in self._analyses:
            self._analyses[analyze] = analyze(self.graph)
        result: _Result = self._analyses[analyze]
        return result

    def record_copy(self, old: Value, new: Value) -> None:
        """Move the use count of `old` to `new`, its copy on replaced operands whose counts are already current."""
        self._use_counts[new] = self._use_counts.pop(old, 1)

    def record_replacement(self, old: Value, new: Value) -> list[Value]:
        """Move the uses of `old` to `new`, and return the nodes that become dead."""
        use_count = self._use_counts.get(old, 1)
        self._add_uses(new, use_count)
        return self._add_uses(old, -use_count)

    def _add_uses(self, value: Value, delta: int) -> list[Value]:
        """Add `delta` to the use count of `value`, and return the nodes whose liveness changes as a result."""
        worklist, changed = [(value, delta)], []
        while worklist:
            value, delta = worklist.pop()
            old_count = self._use_counts.get(value, 0)
            new_count = self._use_counts[value] = max(old_count + delta, 0)
            if bool(old_count) != bool(new_count):
                worklist += [(operand, 1 if new_count else -1) for operand in value.inputs]
                changed.append(value)
        return changed
