"""Folding of a quantization's division into the preceding scales, biases and sums (fold-quantize).

A value within a rounding error of a tie may then quantize to the adjacent integer. The pass therefore applies only
downstream of a matmul, convolution, norm or function such as exp, whose last bit already differs between runtimes.
"""

from dataclasses import dataclass

import numpy as np

from graphkiln import ir
from graphkiln.ir import Array, Graph, Value, constant, dtypes, scalars, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.quantization import Dequantize, Quantize
from graphkiln.ops.quantized_linear import BYTE_DTYPES, IntegerProduct
from graphkiln.ops.scale import Scale
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, apply_factor, get_array, is_constant, is_normal
from graphkiln.passes.scale_fusion import match_constant_scale
from graphkiln.rewrite import Context, match, rule
from graphkiln.rewrite.patterns import get_kind, list_operand_orders

#: A larger offset would cancel against the terms and leave too few fraction bits.
_MAX_OFFSET_IN_QUANTIZATION_STEPS = 4096
_EXACT_OPS = (ir.Cast, ir.Reduce, ir.Scan, Clamp, Dequantize, Scale)


def _is_inexact_op(node: Value) -> bool:
    """Return whether runtimes differ in the last bit of `node`, as for a matmul, a convolution or exp."""
    if not dtypes.is_float(node.dtype):
        return isinstance(node.op, IntegerProduct)
    if isinstance(node.op, ir.Elementwise):
        return scalars.TABLE[node.op.name].cost > scalars.TABLE["sqrt"].cost
    return not node.op.is_data_movement and not isinstance(node.op, _EXACT_OPS)


def _find_inexact_values(graph: Graph) -> set[Value]:
    """Return the nodes of `graph` that are, or depend on, an inexact operation."""
    inexact: set[Value] = set()
    for node in graph.nodes:
        if node.inputs and (_is_inexact_op(node) or not inexact.isdisjoint(node.inputs)):
            inexact.add(node)
    return inexact


def _match_constant_parameters(node: Value) -> tuple[Array, Array] | None:
    """Return the constant scale and zero point of the quantize or dequantize `node`, shaped to broadcast, or None."""
    assert isinstance(node.op, Quantize | Dequantize)
    if node.op.granularity.block > 0 or not all(map(is_constant, node.inputs[1:])):
        return None
    parameters = (node.op.granularity.broadcast_parameter(x, node) for x in node.inputs[1:])
    scale, *zero_point = (np.asarray(try_fold_constant(parameter), float) for parameter in parameters)
    return (scale, zero_point[0] if zero_point else np.zeros(())) if is_normal(scale, FLOAT32) else None


def _bypass_integer_cast(quantized: Value, context: Context) -> Value | None:
    """Return `quantized` in float32 if it is a cast of a rounded float32 tensor and has one use in `context`."""
    if not isinstance(quantized.op, ir.Cast) or not context.has_one_use(quantized):
        return None
    (rounded,) = quantized.inputs
    is_rounded = get_kind(rounded) == "round" and rounded.dtype == FLOAT32
    return Clamp(*dtypes.get_value_range(quantized.dtype))(rounded) if is_rounded else None


@dataclass
class _LinearCombination:
    """The sum of `offset` and of each tensor in `terms` times its constant factor."""

    context: Context
    terms: list[tuple[Value, Array]]
    offset: Array
    #: The sum is the epilogue of at most one GEMM. The others store their results, so those stay quantized.
    is_epilogue: bool = False

    def add_term(self, x: Value, factor: Array, max_depth: int = MAX_MATCH_DEPTH // 2) -> None:
        """Add `x` times `factor`, expanding dequantizations and up to `max_depth` nested single-use sums and scales."""
        kind, has_one_use = get_kind(x), self.context.has_one_use(x)
        if is_constant(x):
            self.offset = self.offset + get_array(x) * factor
        elif kind is Dequantize and x.inputs[0].dtype in BYTE_DTYPES and (parameters := _match_constant_parameters(x)):
            rounded = _bypass_integer_cast(x.inputs[0], self.context) if has_one_use and not self.is_epilogue else None
            self.is_epilogue |= rounded is not None
            self.terms.append((rounded or cast(x.inputs[0], FLOAT32), factor * parameters[0]))
            self.offset = self.offset - factor * parameters[0] * parameters[1]
        elif max_depth and has_one_use and kind in ("add", "sub"):
            self.add_term(x.inputs[0], factor, max_depth - 1)
            self.add_term(x.inputs[1], factor if kind == "add" else -factor, max_depth - 1)
        elif max_depth and has_one_use and (scaling := _match_constant_scaling(x)):
            operand, inner_factor, inner_offset = scaling
            self.add_term(operand, factor * inner_factor, max_depth - 1)
            self.offset = self.offset + factor * (0.0 if inner_offset is None else inner_offset)
        else:
            self.terms.append((x, factor))

    def build_sum(self, max_constant_size: int) -> Value | None:
        """Build the sum, or return None if a constant is out of range or has over `max_constant_size` elements."""
        factors = [factor for _, factor in self.terms]
        if not factors or not all(is_normal(factor, FLOAT32) for factor in factors):
            return None
        is_offset_in_range = np.all(abs(self.offset) <= _MAX_OFFSET_IN_QUANTIZATION_STEPS)
        if not is_offset_in_range or max(array.size for array in (self.offset, *factors)) > max_constant_size:
            return None
        total = constant(self.offset, FLOAT32) if self.offset.any() else None
        for term, factor in self.terms:
            product = apply_factor(term, factor.item()) if factor.size == 1 else term * constant(factor, FLOAT32)
            total = product if total is None else product + total
        return total


def _match_constant_scaling(x: Value) -> tuple[Value, Array, Array | None] | None:
    """Match `x` as a tensor times a constant factor, plus an optional constant offset."""
    if (kind := get_kind(x)) in ("mul", "div"):
        for operand, other in list_operand_orders(x):
            if is_constant(other):
                return operand, get_array(other).astype(float) ** (1 if kind == "mul" else -1), None
    return match_constant_scale(x) if isinstance(x.op, Scale) and not x.op.activation else None


def _split_clamp(x: Value, context: Context) -> tuple[Value, Clamp]:
    """Split `x` into its unclamped value and its clamp, if it has one use in `context`.

    Any other `x` gets an unbounded clamp.
    """
    if context.has_one_use(x) and isinstance(x.op, Clamp):
        return x.inputs[0], x.op
    if context.has_one_use(x) and isinstance(x.op, Scale) and x.op.activation:
        return Scale(x.op.axis)(*x.inputs), x.op.activation
    return x, Clamp()


def _quantize_clamp(clamp: Clamp, scale: Array, zero_point: Array, dtype: dtypes.DType) -> Clamp | None:
    """Quantize the bounds of `clamp` to `dtype` with `scale` and `zero_point`.

    Bounds that saturation enforces are omitted. Return None if the bounds vary by channel or a scale is negative.
    """
    dtype_min, dtype_max = dtypes.get_value_range(dtype)
    bounds = (-np.inf if clamp.low is None else clamp.low, np.inf if clamp.high is None else clamp.high)
    low, high = (np.unique(np.clip(np.rint(bound / scale) + zero_point, dtype_min, dtype_max)) for bound in bounds)
    if low.size > 1 or high.size > 1 or np.any(scale < 0):
        return None
    return Clamp(None if low[0] == dtype_min else float(low[0]), None if high[0] == dtype_max else float(high[0]))


@rule(match(Quantize), "multiply-and-round")
def fold_quantize(root: Value, context: Context) -> Value | None:
    """Replace the quantization `root` in `context` with a linear combination, a clamp, a rounding and a cast.

    A run-time scale keeps its division, because one changed quantized value would change the scales of later layers.
    """
    x = root.inputs[0]
    if root.dtype not in BYTE_DTYPES or (x.dtype, root.inputs[1].dtype) != (FLOAT32, FLOAT32) or x.size in (0, 1):
        return None
    is_inexact = context.original_node in context.analysis(_find_inexact_values)
    if not is_inexact or (parameters := _match_constant_parameters(root)) is None:
        return None
    (scale, zero_point), (unclamped, clamp) = parameters, _split_clamp(x, context)
    if (quantized_clamp := _quantize_clamp(clamp, scale, zero_point, root.dtype)) is None:
        unclamped, quantized_clamp = x, Clamp()
    combination = _LinearCombination(context, [], zero_point)
    with np.errstate(all="ignore"):
        combination.add_term(unclamped, 1 / scale)
        if (total := combination.build_sum(max(size for size in (*root.shape, 1) if isinstance(size, int)))) is None:
            total = _LinearCombination(context, [(unclamped, 1 / scale)], zero_point).build_sum(scale.size)
    if total is None:
        return None
    clamped = total if quantized_clamp == Clamp() else quantized_clamp(total)
    return broadcast_to(cast(clamped.apply("round"), root.dtype), root.shape)


RULES = (fold_quantize,)
