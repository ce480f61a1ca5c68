"""Horizontal fusion (merge-matmuls and merge-quantized-products).

Matmuls of one input with constant weights, such as the Q, K and V projections, become one matmul whose result is
sliced. That is valid because each output column depends only on its own weights, scales and bias. The two passes
differ only in how they choose the fusion groups.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import ControlFlow, Graph, MatMul, Value, constant, dtypes
from graphkiln.ir.value import set_origins
from graphkiln.ops.quantized_linear import IntegerProduct, WeightOnlyProduct
from graphkiln.ops.views import narrow
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, POINTWISE_OPS, get_array, is_constant
from graphkiln.rewrite import Context, capture, match, rule
from graphkiln.rewrite.patterns import get_kind, list_operand_orders

_MAX_GROUP_SIZE = 64
#: The number of elementwise operations after a float matmul that are searched for one shared with another matmul.
_MAX_EPILOGUE_LENGTH = 24
_MATMUL_OPS = (MatMul, IntegerProduct, WeightOnlyProduct)

_Users = dict[Value, list[Value]]


def _get_canonical_operands(node: Value) -> Sequence[Value]:
    """Return the operands of `node`, with a constant last if the operation is commutative."""
    return list_operand_orders(node)[-1] if is_constant(node.inputs[0]) else node.inputs


def _is_shared_operand(node: Value, index: int) -> bool:
    """Return whether operand `index` of `node` must be the same in the whole group, instead of per-column data."""
    if isinstance(node.op, _MATMUL_OPS):
        return index == 0 or (index == 2 and isinstance(node.op, IntegerProduct))
    operand = _get_canonical_operands(node)[index]
    return operand.shape[-1:] in ((), (1,)) and not is_constant(operand)


def _merge_origins(nodes: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


@dataclass(frozen=True)
class _Member:
    """One matmul of a fusion group, together with the columnwise operations that are fused with it."""

    #: The last of those operations, and the same value before a final bias. They are identical if there is no bias.
    output: Value
    unbiased: Value

    @property
    def column_count(self) -> int:
        return int(self.output.shape[-1])


@dataclass
class _FusionGroup:
    """A horizontal fusion group. The fused node is built when the traversal reaches the first member's output."""

    members: list[_Member]
    fused: Value | None = None

    def slice_output(self, old: Value, new: Value) -> Value | None:
        """Return the slice of the fused node that replaces the member output `old`, whose current copy is `new`."""
        index = [member.output for member in self.members].index(old)
        if self.fused is None:
            unbiased = new if self.members[index].unbiased is old else _get_canonical_operands(new)[0]
            if (fused := self._fuse_nodes([member.unbiased for member in self.members], unbiased)) is None:
                return None
            self.fused = self._add_biases(fused)
        start = sum(member.column_count for member in self.members[:index])
        return narrow(self.fused, -1, start, self.members[index].column_count)

    def _fuse_nodes(self, nodes: Sequence[Value], current: Value) -> Value | None:
        """Fuse `nodes`, one per member. The shared operands come from `current`, the current copy of one of them."""
        if current.op != nodes[0].op:
            return None
        operands: list[Value | None] = []
        operand_lists = map(_get_canonical_operands, (current, *nodes))
        for index, (operand, *originals) in enumerate(zip(*operand_lists, strict=True)):
            if _is_shared_operand(nodes[0], index):
                operands.append(operand)
            elif is_constant(originals[0]):
                is_matrix = isinstance(current.op, _MATMUL_OPS) and operand.rank == 2
                operands.append(self._concat_constants(originals, is_matrix))
            else:
                operands.append(self._fuse_nodes(originals, operand))
        return None if None in operands else current.op(*filter(None, operands), origins=_merge_origins(nodes))

    def _add_biases(self, fused: Value) -> Value:
        """Add the members' biases to `fused`. A member without one gets -0, the identity of addition."""
        if all(member.output is member.unbiased for member in self.members):
            return fused
        zero = constant(-0.0, fused.dtype)
        biases = [zero if x.output is x.unbiased else _get_canonical_operands(x.output)[1] for x in self.members]
        result = fused + self._concat_constants(biases)
        set_origins(result, _merge_origins(member.output for member in self.members))
        return result

    def _concat_constants(self, nodes: Sequence[Value], is_matrix: bool = False) -> Value:
        """Concatenate the constants `nodes`, one per member, by columns; as vectors unless `is_matrix`."""
        if not is_matrix and nodes[0].size == 1 and all(node.op == nodes[0].op for node in nodes):
            return nodes[0]
        arrays = [array if is_matrix else array.ravel() for array in map(get_array, nodes)]
        shapes = [(*array.shape[:-1], member.column_count) for array, member in zip(arrays, self.members, strict=True)]
        return constant(np.concatenate(list(map(np.broadcast_to, arrays, shapes)), -1))


def _create_groups(candidate_lists: Iterable[list[_Member]]) -> dict[Value, _FusionGroup]:
    """Split each of `candidate_lists` into groups of two or more members, and map each member's output to its group."""
    groups = (
        _FusionGroup(members[start : start + _MAX_GROUP_SIZE])
        for members in candidate_lists
        for start in range(0, len(members) - 1, _MAX_GROUP_SIZE)
    )
    return {member.output: group for group in groups for member in group.members}


def _replace_member(root: Value, context: Context, groups: dict[Value, _FusionGroup]) -> Value | None:
    """Return the fused matmul's slice that replaces `root`, if its original in `context` is an output in `groups`."""
    original = context.original_node
    if original is None or (group := groups.pop(original, None)) is None or root.op != original.op:
        return None
    return group.slice_output(original, root)


def _match_float_member(matmul: Value, graph: Graph, users: _Users) -> _Member:
    """Return `matmul` of `graph` as a member, with its only entry in `users` if that adds a constant column bias."""
    if graph.use_counts[matmul] == 1 and users[matmul] and get_kind(add := users[matmul][0]) == "add":
        bias = _get_canonical_operands(add)[1]
        if is_constant(bias) and add.shape == matmul.shape and bias.shape[-1:] == (bias.size,) == matmul.shape[-1:]:
            return _Member(add, matmul)
    return _Member(matmul, matmul)


def _find_epilogue(matmul: Value, users: _Users) -> set[Value]:
    """Return `matmul` and the nodes that it reaches in `users` through elementwise operations only."""
    nodes = [matmul]
    for node in nodes:
        if len(nodes) < _MAX_EPILOGUE_LENGTH:
            candidates = users[node][:_MAX_EPILOGUE_LENGTH]
            nodes += [x for x in candidates if isinstance(x.op, POINTWISE_OPS) and x not in nodes]
    return set(nodes)


def _find_float_groups(graph: Graph) -> dict[Value, _FusionGroup]:
    """Group the float matmuls of `graph` by their input.

    Matmuls whose epilogues intersect stay separate, because one of them fuses into the epilogue of the other.
    """
    users, candidate_lists = graph.find_users(), []
    matmuls_by_input: _Users = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, MatMul) and dtypes.is_float(node.dtype) and not node.is_constant_foldable:
            x, weights = node.inputs
            if is_constant(weights) and weights.rank == 2:
                matmuls_by_input[x].append(node)
    for matmuls in (matmuls for matmuls in matmuls_by_input.values() if len(matmuls) > 1):
        epilogues = {matmul: _find_epilogue(matmul, users) for matmul in matmuls}
        counts = Counter(node for epilogue in epilogues.values() for node in epilogue)
        members = [_match_float_member(x, graph, users) for x in matmuls if all(counts[n] == 1 for n in epilogues[x])]
        # Control flow takes contiguous operands, so a slice would have to be copied.
        candidate_lists.append([x for x in members if not any(isinstance(u.op, ControlFlow) for u in users[x.output])])
    return _create_groups(candidate_lists)


def _is_fusible_quantized_matmul(node: Value) -> bool:
    op = node.op
    if not (isinstance(op, WeightOnlyProduct) or (isinstance(op, IntegerProduct) and op.contraction == MatMul())):
        return False
    parameters = (x for index, x in enumerate(node.inputs) if not _is_shared_operand(node, index))
    return node.inputs[1].rank == 2 and node.shape[-1] != 1 and all(map(is_constant, parameters))


def _compute_fusion_key(node: Value, predecessor: Value | None, is_nested: bool = False) -> Hashable | None:
    """Return the fusion key of `node` after `predecessor`, recursing into operands unless `is_nested`, or None.

    Nodes that differ only in `predecessor` and per-column constants have equal keys. None means that `node` is not
    fusible.
    """
    keys: list[Hashable | None] = []
    for index, x in enumerate(_get_canonical_operands(node)):
        if x is predecessor or _is_shared_operand(node, index):
            keys.append("predecessor" if x is predecessor else x)
        elif is_constant(x):
            keys.append(x.dtype.name if isinstance(node.op, _MATMUL_OPS) or x.size in (1, *x.shape[-1:]) else None)
        else:  # for example a run-time input scale times the weight scales
            is_fusible = isinstance(x.op, POINTWISE_OPS) and not is_nested
            keys.append(_compute_fusion_key(x, None, is_nested=True) if is_fusible else None)
    return None if None in keys else (node.op, *keys)


def _match_quantized_member(matmul: Value, graph: Graph, users: _Users) -> tuple[Hashable, _Member] | None:
    """Return the key and the member for `matmul` of `graph` with its whole epilogue, which is found in `users`.

    Return None if fusion would split the epilogue.
    """
    chain, keys = [matmul], [_compute_fusion_key(matmul, None)]
    while any(isinstance(user.op, POINTWISE_OPS) for user in users[chain[-1]]):
        user = users[chain[-1]][0]
        if graph.use_counts[chain[-1]] > 1 or user.shape != matmul.shape or len(chain) > 2 * MAX_MATCH_DEPTH:
            return None
        keys.append(_compute_fusion_key(user, chain[-1]))
        chain.append(user)
    if None in keys:
        return None
    has_bias = get_kind(chain[-1]) == "add" and is_constant(_get_canonical_operands(chain[-1])[1])
    return tuple(keys[: len(keys) - has_bias]), _Member(chain[-1], chain[-1 - has_bias])


def _find_quantized_groups(graph: Graph) -> dict[Value, _FusionGroup]:
    """Group the quantized matmuls of `graph` that have the same input and the same epilogue, apart from a bias."""
    matmuls = list(filter(_is_fusible_quantized_matmul, graph.nodes))
    users = graph.find_users() if matmuls else {}
    members_by_key: dict[Hashable, list[_Member]] = defaultdict(list)
    for key, member in filter(None, (_match_quantized_member(matmul, graph, users) for matmul in matmuls)):
        members_by_key[key].append(member)
    return _create_groups(members_by_key.values())


@rule(match([MatMul, "add"]), "take-share-of-merged-product")
def fuse_float_matmuls(root: Value, context: Context) -> Value | None:
    return _replace_member(root, context, context.analysis(_find_float_groups))


@rule(capture("root"), "take-share-of-merged-product")
def fuse_quantized_matmuls(root: Value, context: Context) -> Value | None:
    return _replace_member(root, context, context.analysis(_find_quantized_groups))


FLOAT_RULES = (fuse_float_matmuls,)
QUANTIZED_RULES = (fuse_quantized_matmuls,)
