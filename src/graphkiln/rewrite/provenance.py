"""Provenance across rewrites, so that each kernel can list the model nodes that it implements."""

from collections.abc import Sequence

from graphkiln.ir import Reindex, Reshape, Value
from graphkiln.ir.value import set_origins
from graphkiln.rewrite.patterns import get_kind

#: Without this limit, a chain of rewrites that each absorb the previous result would take quadratic time.
_MAX_ORIGIN_COUNT = 256
VIEW_OPS = (Reshape, Reindex)


def _is_compute_node(node: Value) -> bool:
    return bool(node.inputs) and not isinstance(node.op, VIEW_OPS)


def transfer_origins(root: Value, dead_nodes: Sequence[Value], result: Value, new_nodes: Sequence[Value]) -> None:
    """Move the origins of `dead_nodes` to the `new_nodes` of the rewrite that replaces `root` with `result`.

    The recipient is a new node of the same kind, or else the last new compute node. If the rewrite builds no
    compute node, it is the existing node that computes `result`.
    """
    view_inputs = result.inputs if isinstance(result.op, VIEW_OPS) else ()
    if recipients := list(filter(_is_compute_node, new_nodes or [result])) or list(
        filter(_is_compute_node, view_inputs)
    ):
        recipients_by_kind = {get_kind(node): node for node in recipients}
        donors = [node for node in reversed(dead_nodes) if node.origins and _is_compute_node(node)]
        # Error messages quote the first origin, so it should come from a node of the recipient's kind.
        for donor in sorted(donors, key=lambda node: get_kind(node) not in recipients_by_kind):
            recipient = recipients_by_kind.get(get_kind(donor), recipients[-1])
            if len(recipient.origins) < _MAX_ORIGIN_COUNT:
                set_origins(recipient, tuple(dict.fromkeys(recipient.origins + donor.origins))[:_MAX_ORIGIN_COUNT])
    for node in new_nodes:
        if not node.origins:
            set_origins(node, root.origins[:1])
