"""The inliner, which turns the graph nodes of a fusion group into the loop IR expression for one element."""

from collections.abc import Sequence

import numpy as np

from graphkiln import ir
from graphkiln.ir import Value, dims, dtypes
from graphkiln.loop_ir import expr, indexing
from graphkiln.loop_ir.expr import Expr, Predicate, Store, build_literal, build_select
from graphkiln.loop_ir.indexing import MultiIndex
from graphkiln.schedule.fusion import FusionGroup
from graphkiln.schedule.plan import Buffer
from graphkiln.schedule.storage import Storage

_MAX_EXPANDED_CONSTANT_ELEMENTS = 4096


class Inliner:
    """The builder of one kernel's expressions. It numbers the kernel's `arguments` and its nodes' `error_ids`.

    `anchor_element` is the expression that an epilogue substitutes for the anchor's result.
    """

    def __init__(self, group: FusionGroup, storage: Storage) -> None:
        self.group, self.storage = group, storage
        self.arguments: dict[Buffer, int] = {}
        self.error_ids: dict[Value, int] = {}
        self.anchor_element: Expr | None = None
        self._elements: dict[tuple[Value, MultiIndex, Predicate], Expr] = {}

    def get_memref(self, value: Value, index: MultiIndex) -> expr.MemRef:
        """Return the reference to the element `index` of `value`, whose buffer becomes a kernel argument."""
        buffer, address = self.storage.locate_element(value, index)
        return expr.MemRef(self.arguments.setdefault(buffer, len(self.arguments)), address, value.dtype)

    def build_store(
        self, value: Value, index: MultiIndex, element: Expr | None = None, combine: str | None = None
    ) -> Store:
        """Return the store of `element` to `value` at `index`, merged by the scalar operation `combine`, if any.

        `element` defaults to the inlined definition of `value`.
        """
        element = element or self.build_element(value, index)
        return Store(self.get_memref(value, index), element, combine)

    def build_stores(self, index: MultiIndex) -> list[Store]:
        """Return the stores of all the group's outputs for the root's element `index`."""
        values = {loop: i for loop, i in zip(self.group.index, index, strict=True) if isinstance(loop, dims.Symbol)}
        others = [(x, tuple(dims.substitute(i, values) for i in own)) for x, own in self.group.extra_outputs.items()]
        return [self.build_store(*output) for output in [(self.group.root, index), *others]]

    def build_data_index(
        self, node: Value, indices: Sequence[Expr], axis: int, index: MultiIndex, predicate: Predicate = ()
    ) -> MultiIndex:
        """Return the data index of `node` for the element `index`, with `indices` from `axis` on, under `predicate`.

        `node` is a gather or scatter, and `index` refers to the selection. `indices` select along the axes from `axis`
        on, and are bounds-checked where `predicate` holds.
        """
        sizes, error_id = node.inputs[0].shape[axis:], self.error_ids.setdefault(node, len(self.error_ids))
        indirect = [expr.get_indirect_index(x, n, predicate, error_id) for x, n in zip(indices, sizes, strict=False)]
        return (*index[:axis], *indirect, *index[len(index) - (len(sizes) - len(indirect)) :])

    def build_element(self, value: Value, index: MultiIndex, predicate: Predicate = ()) -> Expr:
        """Return the expression for the element `index` of `value`. It reads memory only where `predicate` holds."""
        key = (*indexing.resolve_views(value, index), predicate)
        if key not in self._elements:
            self._elements[key] = self._inline_node(*key)
        return self._elements[key]

    def _inline_node(self, node: Value, index: MultiIndex, predicate: Predicate) -> Expr:
        op = node.op
        if isinstance(op, ir.Constant) and op.array.size == 1:
            return build_literal(op.array, node.dtype)
        if isinstance(op, (ir.Iota, ir.Sizes, ir.RunCount)):
            return _build_generated_element(op, index)
        if node is self.group.anchor and self.anchor_element:
            return self.anchor_element
        if isinstance(op, ir.Constant) and self.group.anchor:
            node, index = _expand_constant(node, op.array, index)
        if node not in self.group.members:
            return expr.Load(self.get_memref(node, index), predicate)
        reads = indexing.list_reads(node, index)
        if isinstance(op, (ir.Pad, ir.Concat)):
            result = None
            for read in reversed([read for read in reads if not indexing.is_never_true(read.predicate)]):
                part = self.build_element(read.operand, read.index, tuple(dict.fromkeys((*predicate, *read.predicate))))
                result = build_select(read.predicate, part, result) if result else part
            return result or build_literal(0, node.dtype)
        operands = tuple(self.build_element(read.operand, read.index, predicate) for read in reads)
        if isinstance(op, ir.Gather):
            sizes = node.inputs[0].shape[op.axis : op.axis + len(operands)]
            data_index = self.build_data_index(node, operands, op.axis, index, predicate)
            base, index = indexing.resolve_views(node.inputs[0], data_index)
            predicate += tuple(term for size in sizes for term in indexing.build_bounds_predicate(0, size))
            # The data is loaded even if it is a member, of which this kernel may compute other elements.
            if base.inputs:
                return expr.Load(self.get_memref(base, index), predicate)
            return self.build_element(base, index, predicate)
        if isinstance(op, ir.Reduce) and reads[0].loops:
            return expr.Reduction(node.dtype, op.combine, reads[0].loops, operands[0])
        if isinstance(op, (ir.Cast, ir.Bitcast)):
            return (expr.Convert if isinstance(op, ir.Cast) else expr.Reinterpret)(node.dtype, operands[0])
        return self._build_elementwise(node, op.name, operands) if isinstance(op, ir.Elementwise) else operands[0]

    def _build_elementwise(self, node: Value, name: str, operands: tuple[Expr, ...]) -> Expr:
        """Return the scalar operation `name` on `operands` for the elementwise `node`.

        FMAs are formed here, not by LLVM, so that a value is rounded identically in all kernels.
        """
        if name == "add" and dtypes.is_float(node.dtype):
            for x, term, addend in zip(node.inputs, operands, operands[::-1], strict=True):
                is_product = x.op == ir.Elementwise("mul") and isinstance(term, expr.Apply) and term.name == "mul"
                if is_product and self.storage.graph.use_counts[x] == 1:
                    return expr.build_apply("fma", *term.operands, addend)
        return expr.Apply(node.dtype, name, operands)


def _expand_constant(table: Value, array: ir.Array, index: MultiIndex) -> tuple[Value, MultiIndex]:
    """Return a contiguously read copy of `table`, whose data is `array`, if `index` is non-affine in a single loop.

    Also return the index into the returned table.
    """
    offset = indexing.ravel_index(index, table.shape)
    loop, *others = dims.collect_symbols(offset) or [None]
    if others or not isinstance(loop, expr.LoopVar) or indexing.compute_stride(offset, loop) is not None:
        return table, index
    if not isinstance(loop.extent, int) or loop.extent > _MAX_EXPANDED_CONSTANT_ELEMENTS or not table.size:
        return table, index
    offsets = [int(dims.substitute(offset, {loop: step})) for step in range(loop.extent)]
    return ir.constant(array.take(np.array(offsets, int), mode="clip")), (loop,)


def _build_generated_element(op: ir.Iota | ir.Sizes | ir.RunCount, index: MultiIndex) -> Expr:
    """Return the element `index` of `op`, which is computed without reading a tensor."""
    if isinstance(op, ir.RunCount):
        return expr.RunCounter(dtypes.INT64)
    if isinstance(op, ir.Iota):
        return expr.IndexValue(op.dtype, index[0])
    offset = indexing.ravel_index(index, op.shape)
    result: Expr = build_literal(0, op.dtype)
    for element_offset, element in reversed(list(enumerate(op.elements))):
        predicate = () if dims.is_always_le(offset, element_offset) else (element_offset - offset,)
        if not indexing.is_never_true(predicate):
            result = build_select(predicate, expr.IndexValue(op.dtype, element), result)
    return result
