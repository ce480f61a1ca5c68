"""The compile-time part of the numerical contract: the fast algorithms that each node must not use."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Flag, auto

from graphkiln import ir
from graphkiln.ir import Graph, Value, dtypes
from graphkiln.ir.graph import list_post_order
from graphkiln.lowering.causality import is_causal
from graphkiln.lowering.folded_scalers import find_raw_features, has_cancelling_bias, has_folded_scaler
from graphkiln.ops.activations import Clamp
from graphkiln.ops.quantization import Quantize
from graphkiln.ops.quantized_linear import HalfProduct


class Restriction(Flag):
    NONE = 0
    #: No 16-bit operands.
    NO_HALF = auto()
    #: No Winograd convolution, whose rounding errors depend on the neighboring pixels.
    NO_WINOGRAD = auto()
    #: No Winograd inner product, whose sums are inexact where plain ones are exact.
    NO_INNER_PRODUCT = auto()
    #: No fused multiply-add and no multiplication by a reciprocal: each operation of the model rounds separately.
    SEPARATE_ROUNDING = auto()
    #: Sums accumulate in float64, so that the order of their terms has no effect.
    WIDE_SUMS = auto()

    PLAIN_PRODUCTS = NO_HALF | NO_WINOGRAD | NO_INNER_PRODUCT


def find_restrictions(graph: Graph, sensitive: Collection[Value], is_half: bool) -> Mapping[Value, Restriction]:
    """Return the restriction on each node of `graph`, given its `sensitive` values and the precision flag `is_half`.

    `sensitive` holds the rounding-sensitive values.
    """
    users = graph.find_users()
    restrictions: dict[Value, Restriction] = defaultdict(lambda: Restriction.NONE)
    restrictions.update(dict.fromkeys(_find_control_dependencies(graph), Restriction.NO_HALF))
    if not is_half:
        strict = Restriction.NO_HALF | Restriction.SEPARATE_ROUNDING | Restriction.WIDE_SUMS
        restrictions.update(dict.fromkeys(_find_dynamic_scale_dependencies(graph), strict))
    for node in _find_predicted_length_dependencies(graph):
        restrictions[node] |= Restriction.NO_WINOGRAD
    raw_features = find_raw_features(graph)
    for node in graph.nodes:
        op = node.op.contraction if isinstance(node.op, HalfProduct) else node.op
        is_unmarked_product = isinstance(node.op, (ir.Conv, ir.MatMul))
        if is_half and is_unmarked_product and has_folded_scaler(node, raw_features):
            restrictions[node] |= Restriction.NO_HALF
        if isinstance(op, ir.Conv) and is_causal(op, node, users):
            restrictions[node] |= Restriction.NO_WINOGRAD
        if isinstance(op, (ir.Conv, ir.MatMul)) and has_cancelling_bias(node, users):
            restrictions[node] |= Restriction.NO_HALF
        if node in sensitive:
            # The quantizer has measured the error of each `HalfProduct`, many of which feed a rounding.
            restrictions[node] |= Restriction.PLAIN_PRODUCTS if is_unmarked_product else Restriction.SEPARATE_ROUNDING
    return restrictions


def _list_ancestors(nodes: Iterable[Value]) -> list[Value]:
    return list_post_order(list(nodes), lambda node: node.inputs, set())


def _find_control_dependencies(graph: Graph) -> list[Value]:
    """Return the nodes of `graph` that a dimension, an index or a branch condition depends on."""
    roots: list[Value] = []
    for node in graph.nodes:
        first_index = {ir.BindSymbol: 0, ir.Gather: 1, ir.Scatter: 2}.get(type(node.op), len(node.inputs))
        inner = (x for body in node.op.get_subgraphs() for x in _find_control_dependencies(body))
        if any(dtypes.is_float(x.dtype) for x in inner):
            roots += node.inputs
        else:
            roots += node.inputs[:1] if isinstance(node.op, ir.If) else node.inputs[first_index:]
    return _list_ancestors(roots)


def _find_predicted_length_dependencies(graph: Graph) -> list[Value]:
    """Return the nodes of `graph` that a dimension is rounded from, such as a speech synthesizer's durations.

    One changed rounding shifts all later samples. A count of selected elements, such as detected boxes, has no such
    effect, so the search ends at comparisons and sorts.
    """

    def get_arithmetic_operands(node: Value) -> Sequence[Value]:
        is_arithmetic = isinstance(node.op, (ir.BindSymbol, ir.Cast, Clamp, ir.Elementwise, ir.Reduce, ir.Scan))
        return node.inputs if (is_arithmetic or node.op.is_data_movement) and node.dtype != dtypes.BOOL else ()

    bindings = [x for x in graph.nodes if isinstance(x.op, ir.BindSymbol)]
    lengths = list_post_order(bindings, get_arithmetic_operands, set())
    return _list_ancestors(x for x in lengths if dtypes.is_float(x.dtype))


def _find_dynamic_scale_dependencies(graph: Graph) -> list[Value]:
    """Return the nodes of `graph` that a dynamic per-tensor quantization scale depends on.

    One changed quantized value changes all later scales, and so all later quantized values.
    """
    scales = (node.inputs[1] for node in graph.nodes if isinstance(node.op, Quantize))
    return _list_ancestors(x for x in scales if x.size == 1 and not x.is_constant_foldable)
