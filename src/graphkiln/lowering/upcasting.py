"""Upcasting of the intermediate results of a 16-bit float model to float32, whether they are fused or materialized.

Rounding between operations would cost accuracy, and a square or a sum could overflow. Weights, inputs, outputs and
whatever is only moved or selected from them stay in 16 bits, and the model's own casts still round.
"""

from collections.abc import Sequence

from graphkiln import ir
from graphkiln.ir import Graph, Op, Value, constant, dims, scalars, try_fold_constant
from graphkiln.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.quantization import Quantize

_HALF_DTYPES = (FLOAT16, BFLOAT16)
#: Constants up to this size, such as biases, are upcast at compile time.
_MAX_FOLDED_ELEMENTS = 1 << 14
_EXACT_FUNCTIONS = {"max", "min", "neg", "abs", "where", "floor", "ceil", "round"}


def _upcast_operand(x: Value) -> Value:
    if x.dtype not in _HALF_DTYPES:
        return x
    upcast = cast(x, FLOAT32)
    array = try_fold_constant(upcast) if dims.is_always_le(x.size, _MAX_FOLDED_ELEMENTS) else None
    return upcast if array is None else constant(array)


def _is_rounding(op: Op) -> bool:
    """Return whether `op` can produce values that are not representable in the type of its operands."""
    if isinstance(op, (ir.Reduce, ir.Scan)):
        return op.combine not in _EXACT_FUNCTIONS
    if isinstance(op, ir.Elementwise):
        return op.name not in _EXACT_FUNCTIONS and not scalars.TABLE[op.name].is_comparison
    return isinstance(op, (ir.MatMul, ir.Conv, ir.Composite)) and not isinstance(op, (Clamp, Quantize))


def _is_upcast_propagated(op: Op, are_upcast: Sequence[bool]) -> bool:
    """Return whether `op` follows its non-constant 16-bit operands to float32; `are_upcast` has a flag for each."""
    if isinstance(op, (ir.Concat, ir.Gather, ir.Scatter)):  # a KV cache with 16-bit input and output is only copied
        return any(are_upcast) and all(are_upcast)
    is_propagating = isinstance(op, (ir.Elementwise, ir.Reshape, ir.Reindex, ir.Pad, ir.Reduce, ir.Scan, Clamp))
    return any(are_upcast) and is_propagating


def upcast_intermediates(graph: Graph) -> Graph:
    """Return `graph` with its arithmetic on 16-bit floats, and the values between it, in float32."""
    float32_values: dict[Value, Value] = {}

    def upcast_node(_: Value, node: Value) -> Value:
        op, inputs = node.op, node.inputs
        if isinstance(op, ir.Cast):
            source = float32_values.get(inputs[0], inputs[0])
            result = node if source is inputs[0] else source if source.dtype == node.dtype else op(source)
            if node.dtype in _HALF_DTYPES and not node.is_constant_foldable and (op.is_implicit or inputs[0].inputs):
                float32_values[result] = cast(source if op.is_implicit else result, FLOAT32)
            return result
        half_inputs = [x for x in inputs if x.dtype in _HALF_DTYPES]
        if not half_inputs or (node.dtype not in _HALF_DTYPES and not isinstance(op, ir.Elementwise)):
            return node
        are_upcast = [x in float32_values for x in half_inputs if x in float32_values or not x.is_constant_foldable]
        is_constant = node.is_constant_foldable and not any(are_upcast)
        if is_constant or not (_is_rounding(op) or _is_upcast_propagated(op, are_upcast)):
            return node
        upcast = op(*(float32_values.get(x) or _upcast_operand(x) for x in inputs), guards=node.guards)
        if upcast.dtype != FLOAT32:
            return upcast if isinstance(op, ir.Elementwise) else node  # a comparison, or a composite of a fixed type
        float32_values[result := cast(upcast, node.dtype)] = upcast
        return result

    return graph.map_nodes(upcast_node) if any(node.dtype in _HALF_DTYPES for node in graph.nodes) else graph
