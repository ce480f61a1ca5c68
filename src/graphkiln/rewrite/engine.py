"""The rewrite driver: one traversal in topological order, in which new nodes are rewritten immediately."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, Value
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import allocate_serial
from graphkiln.rewrite.context import Context
from graphkiln.rewrite.patterns import Kind, get_kind
from graphkiln.rewrite.provenance import transfer_origins
from graphkiln.rewrite.rules import Rule

_MAX_REWRITE_DEPTH = 100
#: The maximum number of use edges between a rewritten node and a node that is canonicalized again.
_MAX_CANONICALIZATION_DISTANCE = 3

#: Receives the rule, the matched node and its replacement.
_RewriteCallback = Callable[[Rule, Value, Value], object]


class _RuleIndex(dict[Kind, list[Rule]]):
    """A lazy mapping from each node kind to the rules that can match it."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    def __missing__(self, kind: Kind) -> list[Rule]:
        return self.setdefault(kind, [x for x in self._rules if x.root_kinds is None or kind in x.root_kinds])


def _list_new_nodes(result: Value, start_serial: int) -> list[Value]:
    """Return the nodes of the expression `result` that were built after `start_serial`, in topological order."""
    if result.serial < start_serial:
        return []
    return list_post_order([result], lambda node: [x for x in node.inputs if x.serial > start_serial], set())


@dataclass
class _Rewriter:
    """The traversal of one graph or subgraph."""

    context: Context
    pass_rules: _RuleIndex
    #: The canonicalizations followed by the rules of the pass. These apply near a rewrite.
    all_rules: _RuleIndex
    on_rewrite: _RewriteCallback
    #: For how many more use edges after each node `all_rules` apply.
    remaining_distances: dict[Value, int] = field(default_factory=dict)
    #: A rule that caches nodes may return one that has been replaced since.
    replacements: dict[Value, Value] = field(default_factory=dict)

    def visit_node(self, old: Value, new: Value) -> Value:
        """Return the replacement of `old`, given its copy `new` on the replaced operands."""
        self.context.original_node = old
        distance = 0
        if new is not old:
            self.context.record_copy(old, new)
            distance = max([self.remaining_distances.get(operand, 0) for operand in new.inputs])
            if distance > 1:
                self.remaining_distances[new] = distance - 1
        return self._rewrite_node(new, self.all_rules if distance else self.pass_rules, ())

    def _rewrite_node(self, node: Value, index: _RuleIndex, rule_stack: tuple[Rule, ...]) -> Value:
        """Apply the first rule of `index` that matches `node`, which the nested rewrites of `rule_stack` built."""
        if not (rules := index[get_kind(node)]):
            return node
        start_serial = allocate_serial()
        for rule in rules:
            if (result := rule(node, self.context)) is None:
                continue
            if not isinstance(result, Value) or (result.dtype, result.rank) != (node.dtype, node.rank):
                raise GraphkilnError(f"rule {rule.name!r} must keep the dtype and rank of {node}, got {result!r}")
            if len(rule_stack) > _MAX_REWRITE_DEPTH:
                name = max(rule_stack, key=rule_stack.count).name
                raise GraphkilnError(f"rule {name!r} does not terminate: over {_MAX_REWRITE_DEPTH} nested rewrites")
            result = ensure_shape(self.replacements.get(result, result), node.shape)
            self.on_rewrite(rule, node, result)
            new_nodes = _list_new_nodes(result, start_serial)
            transfer_origins(node, self.context.record_replacement(node, result), result, new_nodes)
            result = self._rewrite_new_nodes(new_nodes, (*rule_stack, rule)) if new_nodes else result
            self.replacements[node], self.remaining_distances[result] = result, _MAX_CANONICALIZATION_DISTANCE
            return result
        return node

    def _rewrite_new_nodes(self, new_nodes: list[Value], rule_stack: tuple[Rule, ...]) -> Value:
        """Rewrite `new_nodes`, which the rules of `rule_stack` built, and return the replacement of the last one.

        `new_nodes` is in topological order.
        """
        rewritten: dict[Value, Value] = {}
        for old in new_nodes:
            new = old.replace_inputs([rewritten.get(operand, operand) for operand in old.inputs])
            self.context.record_copy(old, new)
            rewritten[old] = self._rewrite_node(new, self.all_rules, rule_stack)
        return rewritten[new_nodes[-1]]


def apply_rules(
    graph: Graph,
    rules: Sequence[Rule],
    canonicalizations: Sequence[Rule] = (),
    on_rewrite: _RewriteCallback | None = None,
) -> tuple[Graph, Counter[Rule]]:
    """Apply `rules` and `canonicalizations` to `graph` and its subgraphs, calling `on_rewrite` for each rewrite.

    Return the rewritten graph and the rewrite count of each rule. The `canonicalizations` have already run on `graph`,
    so they apply only to new nodes and their nearby users.
    """
    counts: Counter[Rule] = Counter()
    pass_rules, all_rules = _RuleIndex(rules), _RuleIndex([*canonicalizations, *rules])

    def record_rewrite(rule: Rule, old: Value, new: Value) -> None:
        counts[rule] += 1
        if on_rewrite:
            on_rewrite(rule, old, new)

    def rewrite_graph(current: Graph) -> Graph:
        # Many passes target operations that a given model lacks, and this scan is much cheaper than a traversal.
        kinds = set(map(get_kind, current.nodes))
        if all(any(map(kinds.isdisjoint, rule.pattern.required_kinds)) for rule in rules):
            return current
        context = Context(current, is_subgraph=current.inputs != graph.inputs)
        return current.map_nodes(_Rewriter(context, pass_rules, all_rules, record_rewrite).visit_node)

    return graph.map_graphs(rewrite_graph), counts
