"""Lookup tables (tabulate-codes) for functions between 8-bit quantized tensors, which have only 256 results."""

from collections import Counter

import numpy as np

from graphkiln.ir import Elementwise, Gather, Value, constant, scalars, try_fold_constant
from graphkiln.ir.dtypes import INT32, UINT8
from graphkiln.ops.activations import Gelu, Silu
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.quantization import Dequantize, Quantize
from graphkiln.ops.quantized_linear import BYTE_DTYPES
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, POINTWISE_OPS, get_array, is_constant
from graphkiln.rewrite import Context, match, rule

_TABLE_SIZE = 256
#: In the cost units of `scalars.TABLE`.
_LOOKUP_COST, _CONVERSION_COST = 40, 4


def _is_table_lookup(node: Value) -> bool:
    return node.op == Gather(0) and is_constant(node.inputs[0]) and node.inputs[0].shape == (_TABLE_SIZE,)


def _get_varying_operands(node: Value) -> list[Value] | None:
    """Return the operands of `node` that are not scalar constants, or None unless it is elementwise in them."""
    if _is_table_lookup(node):
        return [node.inputs[1]]
    operands = [x for x in node.inputs if not (is_constant(x) and x.size == 1)]
    if isinstance(node.op, Quantize | Dequantize):
        return operands if operands == [node.inputs[0]] and node.op.granularity.block <= 0 else None
    return operands if isinstance(node.op, POINTWISE_OPS) and all(x.shape == node.shape for x in operands) else None


def _estimate_cost(node: Value) -> int:
    if isinstance(node.op, Elementwise | Gelu | Silu):
        return scalars.TABLE[node.op.name if isinstance(node.op, Elementwise) else "erf"].cost
    return _LOOKUP_COST if _is_table_lookup(node) else _CONVERSION_COST


def _match_unary_function(root: Value, context: Context) -> tuple[Value, list[Value]] | None:
    """Return the earliest 8-bit tensor that `root` is a function of in `context` and the nodes between, or None.

    Those nodes are in topological order and have no user outside the function.
    """
    nodes: list[Value] = []
    matched, internal_uses = None, Counter({root: context.uses(root)})
    while internal_uses and len(nodes) < 4 * MAX_MATCH_DEPTH:
        node = max(internal_uses, key=lambda x: x.serial)
        has_external_user = internal_uses.pop(node) < context.uses(node)
        if nodes and not internal_uses and node.dtype in BYTE_DTYPES:
            matched = node, nodes[::-1]
        operands = _get_varying_operands(node)
        if operands is None or (has_external_user and not isinstance(node.op, Dequantize)):
            break
        nodes.append(node)
        # A dequantization is cheap to recompute, but its external users keep its operand live.
        internal_uses.update(dict.fromkeys(operands, 0) if has_external_user else operands)
    return matched


@rule(match(Quantize), "look-up")
def convert_function_to_lookup(root: Value, context: Context) -> Value | None:
    """Replace the elementwise function that ends in the quantization `root` in `context` with a table lookup.

    The rule applies only if the lookup is cheaper. ONNX Runtime's quantizer requantizes after each step of a GELU,
    which takes longer than the preceding matmul.
    """
    is_candidate = root.dtype in BYTE_DTYPES and not root.is_constant_foldable
    if not is_candidate or (matched := _match_unary_function(root, context)) is None:
        return None
    argument, nodes = matched
    if sum(map(_estimate_cost, nodes)) < _LOOKUP_COST:
        return None
    # The table is ordered by bit pattern, because a negative index counts from the end.
    results = {argument: constant(np.arange(_TABLE_SIZE, dtype=UINT8).view(argument.dtype))}
    for node in nodes:
        results[node] = node.op(*(results.get(x) or constant(np.squeeze(get_array(x))) for x in node.inputs))
    table = try_fold_constant(results[root])
    return None if table is None else Gather(0)(constant(table), cast(argument, INT32))


RULES = (convert_function_to_lookup,)
