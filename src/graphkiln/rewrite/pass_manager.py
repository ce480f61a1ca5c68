"""The pass manager: named groups of rules that run in order, and can be disabled, observed and counted."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, Value
from graphkiln.rewrite.engine import apply_rules
from graphkiln.rewrite.rules import Rule

_logger = logging.getLogger(__name__)

#: Receives the name of a pass and the graph after it.
Observer = Callable[[str, Graph], object]
#: Receives the name of the pass that owns a rule, the rule, the matched node and its replacement.
RewriteListener = Callable[[str, Rule, Value, Value], object]


@dataclass(frozen=True)
class Pass:
    """A named group of rules that are applied in one traversal of the graph."""

    name: str
    summary: str
    rules: Sequence[Rule]
    #: Whether the rules also apply around every rewrite of a later pass.
    is_canonicalization: bool = False


def run_passes(
    graph: Graph,
    passes: Sequence[Pass],
    disable: Iterable[str] = (),
    observe: Observer | None = None,
    on_rewrite: RewriteListener | None = None,
) -> tuple[Graph, dict[str, int]]:
    """Run `passes` on `graph`, except those named in `disable`, with the callbacks `observe` and `on_rewrite`.

    Return the rewritten graph and each pass's rewrite count. `observe` is called after each pass, disabled or not, and
    `on_rewrite` for each rewrite.
    """
    counts = {current.name: 0 for current in passes}
    disabled = {disable} if isinstance(disable, str) else set(disable)
    if unknown := sorted(disabled - counts.keys()):
        raise GraphkilnError(f"invalid name in disable: no pass {unknown[0]!r}; expected one of: {', '.join(counts)}")
    owners = {rule: current.name for current in passes for rule in current.rules}
    listener = (lambda rule, old, new: on_rewrite(owners[rule], rule, old, new)) if on_rewrite else None
    canonicalizations: list[Rule] = []
    for current in passes:
        if current.name not in disabled:
            graph, rule_counts = apply_rules(graph, current.rules, canonicalizations, listener)
            _logger.debug("pass %s: %d rewrites, %d nodes remain", current.name, rule_counts.total(), len(graph.nodes))
            for rule, count in rule_counts.items():
                _logger.debug("pass %s: rule %s/%s fired %d times", current.name, owners[rule], rule.name, count)
                counts[owners[rule]] += count
            canonicalizations += current.rules if current.is_canonicalization else ()
        if observe:
            observe(current.name, graph)
    return graph, counts
