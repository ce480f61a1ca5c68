"""Operator fusion: the choice of which tensors are materialized and which are inlined into their consumers.

In reverse topological order, each node receives a request from each kernel that reads it, with the index of the read.
The requests determine how often inlining would recompute an element, and whether the node can be part of an epilogue.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from graphkiln import ir
from graphkiln.ir import Value, dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.loop_ir import indexing
from graphkiln.loop_ir.expr import LoopVar, filter_loop_vars, find_loop_vars, get_loop_vars
from graphkiln.loop_ir.indexing import MultiIndex, Read, get_view_base, is_view
from graphkiln.loop_ir.loop_nest import count_iterations
from graphkiln.lowering import lowered_ops
from graphkiln.lowering.layout import Layouts
from graphkiln.lowering.lowered_ops import Anchor, FusedAttention, InPlaceConcat
from graphkiln.target.cost_model import MAX_RECOMPUTE_INSTRUCTIONS, MAX_UNCACHED_RECOMPUTE_INSTRUCTIONS

logger = logging.getLogger(__name__)

_MAX_INLINED_READS, _MAX_GROUP_MEMBERS = 3, 96
#: A kernel of this many iterations runs on one thread, however it is fused.
_MAX_SERIAL_ITERATIONS = 1 << 12
#: A node counts as recomputed above this many evaluations per element.
_MAX_EVALUATION_RATIO = 1.3
_MAX_SHORT_SLICE_ELEMENTS, _MAX_ROW_CACHE_LINES = 64, 512
#: Operations that are always the root of their own kernel.
_ROOT_OPS = (lowered_ops.Copy, ir.Scan, ir.Scatter, ir.Dedicated)


@dataclass(eq=False)
class FusionGroup:
    """The `members` that one kernel computes in order to store `root`. It runs at `position` in the node order.

    `extra_outputs` are members that later kernels also read, each with its index in terms of the root's index.
    `root_index_at_anchor` is the root's index in terms of the index of `anchor`.
    `row_loops` must be outermost, so that the reductions of each row are computed once.
    """

    root: Value
    position: int
    members: set[Value] = field(default_factory=set)
    extra_outputs: dict[Value, MultiIndex] = field(default_factory=dict)
    anchor: Value | None = None
    root_index_at_anchor: MultiIndex = ()
    row_loops: frozenset[LoopVar] | None = None
    has_reduction: bool = False

    @property
    def index(self) -> MultiIndex:
        return get_loop_vars("i", self.root.shape)

    def list_loops(self, layouts: Layouts) -> tuple[LoopVar, ...]:
        """Return the loops over the root in the memory order that `layouts` gives it, outermost first."""
        return filter_loop_vars(map(self.index.__getitem__, layouts.get_order(self.root)))


@dataclass(frozen=True)
class _Request:
    """A read of the element `index` by the kernel of `group`, inside `loops`."""

    group: FusionGroup
    index: MultiIndex
    loops: frozenset[LoopVar]
    is_predicated: bool = False
    is_attention_bias: bool = False


#: The (consumer, operand) edges from a root to a node if all are bijective; otherwise None.
_Path: TypeAlias = tuple[tuple[Value, Value], ...] | None
_Requests: TypeAlias = dict[_Request, _Path]


def _create_request(group: FusionGroup, index: MultiIndex, is_attention_bias: bool = False) -> _Request:
    return _Request(group, index, frozenset(filter_loop_vars(index)), is_attention_bias=is_attention_bias)


def _estimate_iterations(loops: Iterable[LoopVar]) -> int:
    return math.prod(get_size_hint(loop.extent) for loop in loops)


def _is_recomputed(node: Value, loops: Iterable[LoopVar]) -> bool:
    """Return whether the trip count of `loops` significantly exceeds the element count of `node`."""
    return _estimate_iterations(loops) > _MAX_EVALUATION_RATIO * math.prod(map(get_size_hint, node.shape))


def _is_bijective(consumer: Value, operand: Value) -> bool:
    """Return whether `consumer` reads each element of `operand` exactly once, for a single result element."""
    op, data = consumer.op, consumer.inputs[0]
    if isinstance(op, ir.Reindex):
        return indexing.invert_view_index(consumer, (0,) * operand.rank) is not None
    if isinstance(op, ir.Gather) and data.rank == 1 and isinstance(data.op, ir.Constant):
        return operand is consumer.inputs[1]
    return consumer.size == operand.size and not isinstance(op, (ir.Gather, ir.Pad, ir.Concat, ir.Reduce, ir.Scan))


def _compute_root_index(path: tuple[tuple[Value, Value], ...], index: MultiIndex) -> MultiIndex:
    """Map `index` from the last operand of the bijective `path` to its root."""
    for consumer, operand in reversed(path):
        if isinstance(consumer.op, ir.Reindex):
            index = indexing.invert_view_index(consumer, index) or ()
        elif consumer.shape != operand.shape:
            index = indexing.reshape_index(index, operand.shape, consumer.shape)
    return index


def get_score_index(attention: Value) -> MultiIndex:
    """Return the index of one score of `attention`: the result's index with the key loop on the last axis."""
    return (*get_loop_vars("a", attention.shape)[:-1], *get_loop_vars("key", attention.inputs[1].shape[-2:-1]))


def list_scatter_reads(scatter: Value) -> list[Read]:
    """Return the reads that `scatter` makes for one update: of the update itself, and then of its indices."""
    assert isinstance(scatter.op, ir.Scatter)
    data, updates, *indices = scatter.inputs
    index = get_loop_vars("u", updates.shape)
    return [Read(updates, index), *indexing.list_reads(ir.Gather(scatter.op.axis)(data, *indices), index)]


class Fusion:
    """The fusion decisions for `graph` on a target with `lanes` float32 lanes.

    `groups` has the group of each node at which a kernel is launched. `_required_at` has the position of the first step
    that requires each tensor in memory. `_min_item_sizes` has, for each node on a single-use chain from an anchor, the
    smallest item size along that chain.
    """

    def __init__(self, graph: ir.Graph, layouts: Layouts, lanes: int) -> None:
        self.groups: dict[Value, FusionGroup] = {}
        self._layouts, self._lanes, self._use_counts = layouts, lanes, graph.use_counts
        self._concats = lowered_ops.map_slices_to_concats(graph)
        self._requests: dict[Value, _Requests] = defaultdict(dict)
        self._required_at = {get_view_base(x): len(graph.nodes) for x in graph.outputs}
        self._recompute_costs: dict[Value, int] = {}
        self._after_anchor: set[Value] = set()
        self._after_reduce: set[Value] = set()
        self._min_item_sizes: dict[Value, int] = {}
        self._slice_groups: dict[tuple[Value, ir.Shape], FusionGroup] = {}
        self._partial_reductions: dict[tuple[Value, tuple[int, ...]], Value] = {}
        for node in graph.nodes:
            self._analyze_node(node)
        for position in reversed(range(len(graph.nodes))):
            self._assign_node(graph.nodes[position], position)

    def _analyze_node(self, node: Value) -> None:
        """Record the cost of recomputing `node` with its operands, and whether it follows an anchor or a reduction."""
        op = node.op
        if isinstance(op, Anchor):
            self._after_anchor.add(node)
            self._min_item_sizes[node] = node.dtype.itemsize
        elif isinstance(op, ir.Reduce):
            self._after_reduce.add(node)
        if isinstance(op, (Anchor, ir.Reduce, InPlaceConcat, ir.Result, *_ROOT_OPS)) or not node.inputs:
            self._recompute_costs[node] = int(node.size != 1)
            return
        bijective = [x for x in node.inputs if _is_bijective(node, x)]
        if not self._after_reduce.isdisjoint(bijective):
            self._after_reduce.add(node)
        elif not self._after_anchor.isdisjoint(bijective) and self._after_reduce.isdisjoint(node.inputs):
            self._after_anchor.add(node)
            if chained := [x for x in bijective if x in self._min_item_sizes and self._use_counts[x] == 1]:
                self._min_item_sizes[node] = min(node.dtype.itemsize, *(self._min_item_sizes[x] for x in chained))
        cost = ir.scalars.TABLE[op.name].cost if isinstance(op, ir.Elementwise) else 0 if is_view(node) else 1
        for x in set(node.inputs):
            is_loaded = any(x in chain and node not in chain for chain in (self._after_anchor, self._after_reduce))
            cost += 1 if is_loaded else self._recompute_costs[x]
        self._recompute_costs[node] = min(cost, MAX_UNCACHED_RECOMPUTE_INSTRUCTIONS + 1)

    def _require_buffers(self, values: Iterable[Value], position: int) -> None:
        for base in map(get_view_base, values):
            self._required_at[base] = min(position, self._required_at.get(base, position))

    def _add_member(self, node: Value, request: _Request, path: _Path, reads: list[Read] | None = None) -> None:
        """Compute `node` in the group of `request`, and request its `reads`, extending the bijective `path`.

        `reads` default to all operands of `node`.
        """
        if not is_view(node):
            request.group.members.add(node)
        if isinstance(node.op, ir.Gather) and get_view_base(node.inputs[0]).inputs:
            self._require_buffers(node.inputs[:1], request.group.position)
        for read in indexing.list_reads(node, request.index) if reads is None else reads:
            if not indexing.is_never_true(read.predicate):
                loops, is_predicated = request.loops.union(read.loops), request.is_predicated or bool(read.predicate)
                operand_request = replace(request, index=read.index, loops=loops, is_predicated=is_predicated)
                if (requests := self._requests[read.operand]).get(operand_request) is None:
                    is_bijective = path is not None and _is_bijective(node, read.operand)
                    requests[operand_request] = (*(path or ()), (node, read.operand)) if is_bijective else None

    def _assign_node(self, node: Value, position: int) -> None:
        """Inline `node` into the groups that have requested it, or start a group for it at `position`."""
        op, requests = node.op, self._requests.pop(node, {})
        if is_view(node):
            for request, path in requests.items():
                self._add_member(node, request, path)
        elif isinstance(op, (ir.ControlFlow, ir.BindSymbol)):
            self._require_buffers(node.inputs, position)
        elif isinstance(op, (ir.Input, ir.Constant, ir.Result, InPlaceConcat)):
            pass
        elif not node.inputs:
            if node in self._required_at:
                self._start_group(node, position, "it is required in memory")
        elif isinstance(op, Anchor):
            self._assign_anchor(op, node, position, requests)
        elif isinstance(op, lowered_ops.PartialReduce):
            self._assign_partial_reduction(op, node, position)
        elif isinstance(op, lowered_ops.ConcatSlice):
            self._assign_concat_slice(op, node, position)
        elif isinstance(op, _ROOT_OPS):
            self._start_group(node, position, "its operation needs a kernel of its own")
        elif reason := self._try_inline_node(node, requests):
            self._start_group(node, position, reason)

    def _start_group(self, node: Value, position: int, reason: str) -> None:
        _log_decision(node, "materialize", reason)
        group = self.groups[node] = FusionGroup(node, position, {node}, has_reduction=isinstance(node.op, ir.Reduce))
        request = _create_request(group, group.index)
        if isinstance(node.op, ir.Dedicated):
            self._require_buffers(node.inputs, position)
        elif isinstance(node.op, ir.Scatter):
            self._add_member(node, request, None, [Read(node.inputs[0], group.index)])
            reads = list_scatter_reads(node)
            self._add_member(node, _create_request(group, reads[0].index), None, reads)
        else:
            self._add_member(node, request, ())

    def _add_output(self, node: Value, group: FusionGroup, path: _Path) -> None:
        _log_decision(node, "materialize", "it shares the loops of a sibling's kernel")
        group.extra_outputs[node] = group.index
        self._add_member(node, _create_request(group, group.index), path)

    def _assign_partial_reduction(self, op: ir.Reduce, node: Value, position: int) -> None:
        """Fuse `node` at `position` with the other partial reductions of its operand over the axes of `op`.

        The kernel runs at the earliest position of these nodes.
        """
        key = (node.inputs[0], op.resolve_axes(node.rank))
        if sibling := self._partial_reductions.get(key):
            group = self.groups[node] = self.groups.pop(sibling)
            group.position = position
            self._add_output(node, group, ())
        else:
            self._start_group(node, position, "it is the first stage of a split reduction")
        self._partial_reductions[key] = node

    def _assign_concat_slice(self, op: lowered_ops.ConcatSlice, node: Value, position: int) -> None:
        """Fuse the slice `node` of `op` with a later slice, or start a group for it at `position`.

        It is fused if it is short and only copies, so that each cache line is fetched once.
        """
        (x,), concat = node.inputs, self._concats[node]
        sibling = self._slice_groups.get((concat, node.shape))
        if sibling and (is_view(x) or not x.inputs) and len(sibling.extra_outputs) < _MAX_INLINED_READS:
            self._add_output(node, sibling, None)
            return
        self._start_group(node, position, "it is a slice of an in-place concatenation")
        assert isinstance(concat.op, InPlaceConcat)
        length = math.prod(get_size_hint(node.shape[axis]) for axis in op.order[op.order.index(concat.op.axis) :])
        if length <= _MAX_SHORT_SLICE_ELEMENTS and node not in self._after_anchor and node not in self._after_reduce:
            self._slice_groups[concat, node.shape] = self.groups[node]

    def _assign_anchor(self, op: Anchor, node: Value, position: int, requests: _Requests) -> None:
        """Make the group in `requests` the epilogue of the anchor `node` of `op`, or start a group at `position`."""
        index = get_loop_vars("a", node.shape)
        (request, path), *others = requests.items() or [(None, None)]
        root_index = None if path is None or others or node in self._required_at else _compute_root_index(path, index)
        if request and root_index is not None and self._is_fusable_user(request.group, root_index, index[op.order[-1]]):
            _log_decision(node, "inline", "its only consumer becomes its epilogue")
            group = request.group
        else:
            _log_decision(node, "materialize", "no consumer can be its epilogue")
            group, root_index = self.groups.setdefault(node, FusionGroup(node, position)), index
        group.anchor, group.root_index_at_anchor = node, root_index
        group.members.add(node)
        self._require_buffers(node.inputs[: 3 if isinstance(op, FusedAttention) else None], group.position)
        if isinstance(op, FusedAttention):
            index = get_score_index(node)
            biases = [Read(bias, indexing.broadcast_index(index, bias.shape)) for bias in node.inputs[3:]]
            self._add_member(node, _create_request(group, index, is_attention_bias=True), None, biases)

    def _is_fusable_user(self, group: FusionGroup, root_index: MultiIndex, column: ir.Dim) -> bool:
        """Return whether `group` is a valid epilogue, at `root_index`, of an anchor vectorized along `column`."""
        if group.anchor or group.has_reduction:
            return False
        # Strided stores are faster in a kernel of their own, which transposes tiles.
        address = indexing.compute_offset(root_index, self._layouts.get_strides(group.root))
        return not isinstance(column, LoopVar) or indexing.compute_lane_stride(address, column, self._lanes) == 1

    def _try_inline_node(self, node: Value, requests: _Requests) -> str | None:
        """Inline `node` for its `requests` and return None, or return the reason why it needs a separate kernel.

        If later kernels also need the node and it is too costly to recompute, the first one stores it for them.
        """
        is_required = node in self._required_at
        if not requests:
            return "it is required in memory" if is_required else None
        if self._is_epilogue_end(node, requests):
            return "it ends an epilogue"
        first = min((request.group for request in requests), key=lambda group: group.position)
        inlined = {request: path for request, path in requests.items() if request.group is first}
        reason = "only one kernel reads it"
        if len(inlined) < len(requests) and not is_required and self._is_cheap_to_recompute(node, requests):
            inlined, reason = requests, "it is cheap to recompute in each consumer"
        elif obstacle := self._find_inlining_obstacle(node, first, inlined):
            return obstacle
        elif len(inlined) < len(requests) or is_required:
            index = next((request.index for request, path in inlined.items() if path is not None), None)
            is_due_earlier = self._required_at.get(node, math.inf) <= first.position
            if index is None or is_due_earlier or not self._is_contiguous_in(first, node, index):
                return "later steps need it, and its first consumer cannot store it"
            first.extra_outputs[node], reason = index, "its first consumer also stores it for later steps"
        _log_decision(node, "inline", reason)
        for request, path in inlined.items():
            request.group.has_reduction |= isinstance(node.op, ir.Reduce)
            loops = request.loops
            if node in self._after_reduce and _is_recomputed(node, loops):
                loops = request.group.row_loops = find_loop_vars(*request.index)
            self._add_member(node, replace(request, loops=loops), path)
        return None

    def _is_epilogue_end(self, node: Value, requests: _Requests) -> bool:
        """Return whether none of `requests` can extend the epilogue, and `node` has its smallest item size."""
        cannot_extend = (path is None or x.group.anchor or x.group.has_reduction for x, path in requests.items())
        return self._min_item_sizes.get(node) == node.dtype.itemsize and all(cannot_extend)

    def _is_contiguous_in(self, group: FusionGroup, node: Value, index: MultiIndex) -> bool:
        """Return whether the element `index` of `node` has unit stride along the innermost loop of `group`."""
        address = indexing.compute_offset(index, self._layouts.get_strides(node))
        return all(indexing.compute_stride(address, loop) == 1 for loop in group.list_loops(self._layouts)[-1:])

    def _is_cheap_to_recompute(self, node: Value, requests: _Requests) -> bool:
        is_any_group_full = any(len(request.group.members) >= _MAX_GROUP_MEMBERS for request in requests)
        if node in self._after_anchor or node in self._after_reduce or is_any_group_full:
            return False
        if all(map(_is_quadratic_bias, requests)):
            return self._recompute_costs[node] <= MAX_UNCACHED_RECOMPUTE_INSTRUCTIONS
        return self._recompute_costs[node] <= MAX_RECOMPUTE_INSTRUCTIONS and len(requests) <= _MAX_INLINED_READS

    def _find_inlining_obstacle(self, node: Value, group: FusionGroup, requests: _Requests) -> str | None:
        """Return why `group` should not compute `node` for all of its own `requests`, or None if it should."""
        if len(group.members) >= _MAX_GROUP_MEMBERS or len(requests) > _MAX_INLINED_READS:
            return "its consumer has too many members or reads it too often"
        is_recomputed = any(_is_recomputed(node, request.loops) for request in requests)
        index, *other_indices = {request.index for request in requests}
        if node in self._after_reduce:
            if group.anchor or other_indices or any(request.is_predicated for request in requests):
                return "it follows a reduction, and is read in an epilogue, under a predicate or at several indices"
            is_profitable = not is_recomputed or self._is_valid_row_kernel(group, node, find_loop_vars(*index))
        elif not is_recomputed and not other_indices:
            return None
        elif node in self._after_anchor:
            return "it follows an anchor, and its elements are read more than once"
        else:
            is_small = node.size == 1 or all(_estimate_iterations(x.loops) <= _MAX_SERIAL_ITERATIONS for x in requests)
            if is_small or (not is_recomputed and group.has_reduction):
                is_profitable = self._recompute_costs[node] <= MAX_UNCACHED_RECOMPUTE_INSTRUCTIONS
            else:
                is_profitable = self._is_cheap_to_recompute(node, requests)
        return None if is_profitable else "recomputing it would cost more than storing it"

    def _is_valid_row_kernel(self, group: FusionGroup, node: Value, rows: frozenset[LoopVar]) -> bool:
        """Return whether `group` can compute `node` once per iteration of `rows`, by making those loops outermost.

        The kernel must remain parallel, and either follow the memory order or keep all lines of a row in the cache.
        """
        loops = group.list_loops(self._layouts)
        is_computed_once = rows <= set(loops) and not _is_recomputed(node, rows) and group.row_loops in (None, rows)
        is_parallel = bool(rows) or _estimate_iterations(loops) <= _MAX_SERIAL_ITERATIONS * 8
        row_length = count_iterations(loop for loop in loops if loop not in rows)
        is_cached = set(loops[: len(rows)]) == rows or dims.is_always_le(row_length, _MAX_ROW_CACHE_LINES)
        return is_computed_once and is_parallel and is_cached and not isinstance(group.root.op, (ir.Scan, ir.Scatter))


def _is_quadratic_bias(request: _Request) -> bool:
    """Return whether `request` reads an attention bias whose element count is quadratic in the sequence length."""
    if not (request.is_attention_bias and request.group.anchor):
        return False
    return find_loop_vars(*request.index) >= find_loop_vars(*get_score_index(request.group.anchor)[-2:])


def _log_decision(node: Value, decision: str, reason: str) -> None:
    logger.debug("%s %s from %s: %s", decision, node, list(node.origins), reason)
