"""Lowering of float matmul and attention. Operands are float32 or 16-bit floats, and results are float32."""

from dataclasses import replace

from graphkiln.ir import Dim, Elementwise, MatMul, TensorType, Value, dims
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.movement import ensure_shape
from graphkiln.lowering.lowered_ops import FusedAttention, PackedMatMul, PartialReduce
from graphkiln.lowering.restrictions import Restriction
from graphkiln.lowering.weight_packing import LoweringContext, PackedWeights
from graphkiln.ops import views
from graphkiln.ops.arithmetic import upcast
from graphkiln.ops.attention import Attention
from graphkiln.ops.reductions import reduce
from graphkiln.target.number_formats import FP32, FP32_INNER_PRODUCT, NumberFormat

#: Up to this M, a GEMM is bound by reading B, however it multiplies.
_MAX_GEMV_M = 3
#: The rows of B that a loop kernel sums at a time if N is at least `_MIN_K_BLOCKED_N`.
_LOOP_K_BLOCK, _MIN_K_BLOCKED_N = 12, 256


def transpose_matrix(x: Value) -> Value:
    return views.move_axis(x, -1, -2)


def list_scaled_formats(
    context: LoweringContext, weights: Value, m_size: Dim, restriction: Restriction
) -> list[NumberFormat]:
    """Return the scaled formats in `context` that `restriction` allows for a GEMM of `m_size` rows with `weights`."""
    half_format = context.microkernels.half_format
    formats = [half_format] if half_format and Restriction.NO_HALF not in restriction else []
    allows_inner_product = context.microkernels.has_inner_product and Restriction.NO_INNER_PRODUCT not in restriction
    if allows_inner_product and not dims.is_always_le(m_size, _MAX_GEMV_M):
        formats += [replace(x, is_inner_product=True) for x in formats] + [FP32_INNER_PRODUCT]
    return formats if weights.is_constant_foldable else []


def lower_matmul(context: LoweringContext, node: Value, restriction: Restriction) -> Value:
    """Lower the matmul `node` with the fastest microkernel in `context` that `restriction` and its weights allow."""
    a, b = node.inputs
    if a.is_constant_foldable and not b.is_constant_foldable:  # the constant operand is the one to pack
        return transpose_matrix(lower_matmul(context, MatMul()(transpose_matrix(b), transpose_matrix(a)), restriction))
    *batch, k_size, n_size = b.shape
    if not b.is_constant_foldable and dims.is_always_le(a.shape[-2], _MAX_GEMV_M) and a.shape[:-2] == tuple(batch):
        # Packing B would take longer than the product.
        is_wide = context.layouts.compute_view_strides(b)[-1] == 1 and dims.is_always_le(_MIN_K_BLOCKED_N, n_size)
        return lower_matmul_to_loops(node, is_wide and not dims.is_always_le(k_size, 2 * _LOOP_K_BLOCK))
    formats = list_scaled_formats(context, b, dims.product(node.shape[:-1]), restriction)
    candidates = context.microkernels.rank_formats(formats, int(k_size) if formats else 0, n_size)
    return build_packed_matmul(context, TensorType(FLOAT32, node.shape), upcast(a), context.pack_weights(b, candidates))


def build_packed_matmul(context: LoweringContext, result: TensorType, a: Value, packed: PackedWeights) -> Value:
    """Build in `context` the matmul of `a` and the weights `packed`, with the type `result`."""
    op = PackedMatMul(result, packed.microkernel, packed.weight_format)
    return op(context.layouts.make_unit_stride(a, -1), *packed.operands)


def lower_matmul_to_loops(node: Value, is_k_blocked: bool = False) -> Value:
    """Lower the matmul `node` to a reduction. `is_k_blocked` sums a few rows of B at a time, to read them in order."""
    a, b = map(upcast, node.inputs)
    b = ensure_shape(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
    terms = Elementwise("mul")(views.unsqueeze(a, [-1]), views.unsqueeze(b, [-3]))
    if is_k_blocked:
        *outer, k_size, n_size = terms.shape
        block_count = dims.ceildiv(k_size, _LOOP_K_BLOCK)
        padded = views.pad(terms, [0, 0], [block_count * _LOOP_K_BLOCK - k_size, 0])
        blocks = views.reshape(padded, (*outer, block_count, _LOOP_K_BLOCK, n_size))
        terms = views.squeeze(PartialReduce("add", (blocks.rank - 2,))(blocks), [-2])
    return reduce(terms, "add", [-2], keepdims=False)


def lower_attention(context: LoweringContext, op: Attention, node: Value, restriction: Restriction) -> Value:
    """Lower the attention `node` of `op` to the fused kernel in `context`, in 16 bits if `restriction` allows."""
    operands, microkernels = [upcast(x) for x in node.inputs], context.microkernels
    half_format = None if Restriction.NO_HALF in restriction else microkernels.half_format
    if half_format and microkernels.has_inner_product:
        for_scores = for_values = microkernels.filter_by_format(replace(half_format, is_inner_product=True))[0]
    else:
        # For a dynamic key count, narrow panels leave the least padding.
        key_count = count if isinstance(count := operands[1].shape[-2], int) else 2 * context.target.lanes
        for_scores = microkernels.select_microkernel(half_format or FP32, key_count)
        for_values = microkernels.select_microkernel(half_format or FP32, node.shape[-1])
    is_strict = Restriction.WIDE_SUMS in restriction
    fused = FusedAttention(TensorType(FLOAT32, node.shape), op, for_scores, for_values, is_strict)
    return fused(*(context.layouts.make_unit_stride(x, -1) for x in operands[:3]), *operands[3:])
