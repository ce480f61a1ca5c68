"""The graph rewrite that replaces each layer of a plan by its quantization scheme."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

from graphkiln.ir import Conv, Graph, Input, MatMul, Pad, Reduce, Reindex, Reshape, Value, constant
from graphkiln.ir.dtypes import BOOL, UINT8
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.views import narrow, reshape
from graphkiln.passes.expressions import get_splat_value
from graphkiln.quantization.schemes import ActivationParams, Plan, StaticInt8

ENABLE_FLAGS_INPUT = "\0enable_flags"


def _quantize_feature_map(x: Value, params: ActivationParams) -> Value:
    """Quantize `x` with `params`. If `x` is a max pooling, quantize its input, so that the producer stores uint8."""
    if isinstance(x.op, Reshape) and isinstance((pooled := x.inputs[0]).op, Reduce) and pooled.op.combine == "max":
        taps = pooled.inputs[0]
        if isinstance(taps.op, Reindex) and taps.op.axes[:2] == (0, 1) and 1 not in taps.op.axes[2:]:
            image = taps.inputs[0]
            if x.shape[:2] == pooled.shape[:2] == image.shape[:2] and taps.op.steps[1] == 1 and params.axis == 1:
                if not isinstance(image.op, Pad):
                    return x.op(pooled.op(taps.op(params.quantize(image))))
                if get_splat_value(image.inputs[1]) == -float("inf") and image.op.before[1] == image.op.after[1] == 0:
                    return x.op(pooled.op(taps.op(image.op(params.quantize(image.inputs[0]), constant(0, UINT8)))))
    return params.quantize(x)


class _Rewriter:
    """The `Graph.map_nodes` callback that applies `plan` to `graph`. A node in `flags` is quantized conditionally."""

    def __init__(self, graph: Graph, plan: Plan, flags: Mapping[Value, Value]) -> None:
        self.plan, self.flags, self.schemes = plan, flags, {layer.node: scheme for layer, scheme in plan.items()}
        self.quantized_inputs: dict[tuple[Value, ActivationParams], Value] = {}
        consumers = defaultdict(list)
        for node in graph.nodes:
            if isinstance(node.op, Conv | MatMul):
                consumers[node.inputs[0]].append(node)
        #: A feature map whose GEMMs are all static int8 convolutions is stored as uint8. Other users dequantize it.
        self.uint8_feature_maps = {
            x: nodes
            for x, nodes in consumers.items()
            if x not in graph.outputs
            and all(isinstance(node.op, Conv) and isinstance(self.schemes.get(node), StaticInt8) for node in nodes)
        }

    def _select_if_enabled(self, nodes: Sequence[Value], quantized: Value, unquantized: Value) -> Value:
        """Return a value that equals `quantized` if the flags of all `nodes` are set, and `unquantized` otherwise."""
        flags = [self.flags[node] for node in nodes if node in self.flags]
        return where(functools.reduce(operator.and_, flags), quantized, unquantized) if flags else quantized

    def _replace_layer(self, old: Value, new: Value) -> Value:
        """Apply the scheme of `old` to its rebuilt node `new`. Static layers with one input share its quantization."""
        if not isinstance(scheme := self.schemes[old], StaticInt8):
            return scheme.build_replacement(new)
        if (key := (old.inputs[0], scheme.params)) not in self.quantized_inputs:
            self.quantized_inputs[key] = scheme.params.quantize(new.inputs[0])
        return scheme.build_from_quantized(new, self.quantized_inputs[key])

    def __call__(self, old: Value, new: Value) -> Value:
        if graphs := old.op.get_subgraphs():
            return new.op.replace_subgraphs([apply_plan(graph, self.plan) for graph in graphs])(*new.inputs)
        if old in self.schemes:
            new = self._select_if_enabled([old], self._replace_layer(old, new), new)
        if consumers := self.uint8_feature_maps.get(old):
            scheme = self.schemes[consumers[0]]
            assert isinstance(scheme, StaticInt8)
            quantized = self.quantized_inputs[old, scheme.params] = _quantize_feature_map(new, scheme.params)
            return self._select_if_enabled(consumers, cast(scheme.params.dequantize(quantized), new.dtype), new)
        return new


def apply_plan(graph: Graph, plan: Plan) -> Graph:
    """Return `graph` with each layer of `plan` replaced by its scheme."""
    return graph.map_nodes(_Rewriter(graph, plan, {}))


def build_switchable_graph(graph: Graph, plan: Plan) -> Graph:
    """Return a variant of `graph` that computes each layer of `plan` both quantized and in float.

    The additional input `ENABLE_FLAGS_INPUT` has a boolean for each layer, which selects the quantized result.
    """
    flags_input = Input(ENABLE_FLAGS_INPUT, BOOL, (len(plan),))()
    flags = {layer.node: reshape(narrow(flags_input, 0, index, 1), ()) for index, layer in enumerate(plan)}
    graph = graph.replace_fields(inputs=[*graph.inputs, flags_input])
    return graph.map_nodes(_Rewriter(graph, plan, flags))
