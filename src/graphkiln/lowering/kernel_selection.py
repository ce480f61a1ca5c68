"""The main lowering step: each node becomes a tuned kernel's operation, or primitives for a loop kernel."""

import logging
from collections.abc import Collection, Sequence

import numpy as np

from graphkiln import ir
from graphkiln.ir import Graph, Value, constant, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.loop_ir.indexing import get_view_base
from graphkiln.lowering.convolution import lower_conv, lower_conv_to_loops
from graphkiln.lowering.gemm import lower_attention, lower_matmul, lower_matmul_to_loops
from graphkiln.lowering.layout import AxisOrder
from graphkiln.lowering.lowered_ops import ConcatSlice, Copy, InPlaceConcat, UnfusedMul
from graphkiln.lowering.quantized_gemm import IntegerLowering, lower_weight_only_matmul
from graphkiln.lowering.restrictions import Restriction, find_restrictions
from graphkiln.lowering.split_reduction import lower_scan, split_reduction
from graphkiln.lowering.weight_packing import LoweringContext
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.attention import Attention
from graphkiln.ops.quantized_linear import HalfProduct, IntegerProduct, WeightOnlyProduct
from graphkiln.ops.sorting import compute_sort_keys
from graphkiln.ops.views import move_axis

_logger = logging.getLogger(__name__)
#: Within these limits, selecting from the operands of a concatenation is cheaper than storing each of them.
_MAX_INLINED_CONCAT_ELEMENTS, _MAX_INLINED_CONCAT_OPERANDS = 256, 8
#: A 16-bit constant up to this size is upcast at compile time; a larger one is not worth twice its memory.
_MAX_FOLDED_UPCAST_ELEMENTS = 1 << 16
#: A gathered table is transposed if it has an outer axis of this length, and at most this many elements.
_MIN_TRANSPOSED_AXIS_LENGTH, _MAX_TRANSPOSED_TABLE_ELEMENTS = 32, 1 << 22


class KernelSelector:
    """The lowering of a graph and its subgraphs, whose rounding-sensitive values are `sensitive`."""

    def __init__(self, context: LoweringContext, is_half: bool, sensitive: Collection[Value]) -> None:
        self._context, self._layouts, self._is_half, self._sensitive = context, context.layouts, is_half, sensitive
        self._integers = IntegerLowering(context)
        self._transposed_tables: dict[tuple[ir.Constant, int], Value] = {}

    def lower_graph(self, graph: Graph, inherited: Restriction = Restriction.NONE) -> Graph:
        """Lower every node of `graph` under its own restrictions and `inherited`, and make the outputs row-major."""
        restrictions = find_restrictions(graph, self._sensitive, self._is_half)
        # Only an elementwise user can inline a concatenation.
        materialized = {x for node in graph.nodes if not isinstance(node.op, ir.Elementwise) for x in node.inputs}
        outputs = set(graph.outputs)

        def lower_node(old: Value, new: Value) -> Value:
            if isinstance(old.op, ir.Concat) and old in outputs:
                return _lower_concat(new, tuple(range(new.rank)))
            if _is_binary_concat(old) and old not in materialized and graph.use_counts[old] == 1:
                return new
            lowered = self._lower_node(new, restrictions[old] | inherited)
            if restrictions[old]:
                _logger.debug("lowered %s %s under %s", old, old.origins, restrictions[old])
            return lowered

        return self._copy_outputs(graph.map_nodes(lower_node))

    def _copy_outputs(self, graph: Graph) -> Graph:
        """Copy each output of `graph` that no kernel can write directly into a separate row-major buffer."""
        outputs: list[Value] = []
        for x in graph.outputs:
            base, row_major = get_view_base(x), tuple(range(x.rank))
            has_kernel = base.inputs and not isinstance(base.op, (ir.Result, ir.BindSymbol))
            is_writable = has_kernel and base not in map(get_view_base, outputs) and base.size == x.size
            is_direct = is_writable and self._layouts.is_dense(x, row_major)
            outputs.append(x if is_direct else Copy(row_major)(x, origins=x.origins))
        return graph.replace_fields(outputs=outputs)

    def _lower_node(self, node: Value, restriction: Restriction) -> Value:
        """Return the lowered form of `node`, whose inputs are already lowered, under `restriction`."""
        if (product := self._try_lower_anchor(node, restriction)) is not None:
            return cast(product, node.dtype)
        op, inputs, layouts = node.op, node.inputs, self._layouts
        match op:
            case ir.Composite():
                is_strict = Restriction.SEPARATE_ROUNDING in restriction
                result = op.build_strict_decomposition(inputs) if is_strict else op.build_decomposition(inputs)
                return self._lower_decomposition(result, inputs, restriction)
            case ir.Elementwise("mul") if Restriction.SEPARATE_ROUNDING in restriction and dtypes.is_float(node.dtype):
                return UnfusedMul("mul")(*inputs)
            case ir.Concat():
                return _lower_concat(node, layouts.get_order(node))
            case ir.Gather() if isinstance(table := inputs[0].op, ir.Constant) and node.dtype == FLOAT32:
                if op.axis + len(inputs) > inputs[0].rank and (transposed := self._transpose_table(table, op.axis)):
                    return op(transposed, *inputs[1:])
                compressed = self._context.compress_weights(inputs[0])
                return node if compressed.dtype == FLOAT32 else cast(op(compressed, *inputs[1:]), FLOAT32)
            case ir.Cast() if node.dtype == FLOAT32:
                return self._integers.float_results.get(inputs[0]) or _fold_small_upcast(node)
            case ir.Reduce():
                needs_float64 = Restriction.WIDE_SUMS in restriction and op.combine in ("add", "mean")
                if needs_float64 and dtypes.get_compute_dtype(node.dtype) == FLOAT32:
                    return cast(split_reduction(op, op(cast(inputs[0], FLOAT64)), layouts), node.dtype)
                return split_reduction(op, node, layouts)
            case ir.Scan():
                return lower_scan(op, inputs[0])
            case ir.Sort():
                keys = compute_sort_keys(inputs[0], op.descending)
                return ir.Sort(op.count, False)(layouts.make_unit_stride(keys, -1))
            case ir.Dedicated() | ir.BindSymbol():
                return op(*map(layouts.make_dense, inputs))
            case ir.ControlFlow():
                graphs = [self.lower_graph(graph, restriction & Restriction.NO_HALF) for graph in op.graphs]
                return op.replace_subgraphs(graphs)(*map(layouts.make_dense, inputs))
        return node

    def _try_lower_anchor(self, node: Value, restriction: Restriction) -> Value | None:
        """Lower `node` under `restriction` if it is a matmul, convolution or attention that is not to be decomposed."""
        op, context, is_float32 = node.op, self._context, dtypes.get_compute_dtype(node.dtype) == FLOAT32
        if not (self._is_half or isinstance(op, HalfProduct) or (isinstance(op, Attention) and op.allow_half)):
            restriction |= Restriction.NO_HALF
        if isinstance(op, HalfProduct):
            node, op = op.build_decomposition(node.inputs), op.contraction
        match op:
            case Attention() if is_float32 and all(x.shape[-1] != 0 for x in node.inputs):
                return lower_attention(context, op, node, restriction)
            case IntegerProduct():
                return self._integers.try_lower_node(op, node)
            case WeightOnlyProduct() if is_float32:
                return lower_weight_only_matmul(context, op, node)
            case ir.MatMul() if is_float32 and node.shape[-1] != 1:
                return lower_matmul(context, node, restriction)
            case ir.MatMul():
                return lower_matmul_to_loops(node)
            case ir.Conv():
                return lower_conv(context, op, node, restriction) if is_float32 else lower_conv_to_loops(op, node)
        return None

    def _transpose_table(self, table: ir.Constant, axis: int) -> Value | None:
        """Return `table`, which is gathered from `axis` on, with a long outer axis innermost in memory; or None."""
        array = table.array
        longest = max(range(axis), key=array.shape.__getitem__, default=None)
        is_small = array.size <= _MAX_TRANSPOSED_TABLE_ELEMENTS
        if longest is None or array.shape[longest] < _MIN_TRANSPOSED_AXIS_LENGTH or not is_small:
            return None
        if (table, longest) not in self._transposed_tables:
            self._transposed_tables[table, longest] = move_axis(constant(np.moveaxis(array, longest, -1)), -1, longest)
        return self._transposed_tables[table, longest]

    def _lower_decomposition(self, result: Value, operands: Sequence[Value], restriction: Restriction) -> Value:
        """Lower the nodes between `operands` and `result` under `restriction`."""
        lowered = {x: x for x in operands}
        for node in list_post_order([result], lambda node: node.inputs, set(operands)):
            inputs = tuple(lowered[x] for x in node.inputs)
            new = node if inputs == node.inputs else node.op(*inputs, guards=node.guards)
            is_inlined = _is_binary_concat(node)
            lowered[node] = new if is_inlined else ensure_shape(self._lower_node(new, restriction), node.shape)
        return lowered[result]


def _is_binary_concat(node: Value) -> bool:
    return isinstance(node.op, ir.Concat) and len(node.inputs) == 2


def _lower_concat(node: Value, order: AxisOrder) -> Value:
    """Store each operand of the concatenation `node` directly into the result, whose axes are in `order`."""
    assert isinstance(node.op, ir.Concat)
    is_small = isinstance(node.size, int) and node.size <= _MAX_INLINED_CONCAT_ELEMENTS
    if is_small and len(node.inputs) <= _MAX_INLINED_CONCAT_OPERANDS:
        return node
    return InPlaceConcat(node.op.axis)(*(ConcatSlice(node.shape, order)(x, origins=x.origins) for x in node.inputs))


def _fold_small_upcast(node: Value) -> Value:
    """Return the cast `node` as a constant if its operand is a small 16-bit constant."""
    is_small = node.is_constant_foldable and get_size_hint(node.size) <= _MAX_FOLDED_UPCAST_ELEMENTS
    array = try_fold_constant(node) if is_small and node.inputs[0].dtype.itemsize == 2 else None
    return node if array is None else constant(array)
