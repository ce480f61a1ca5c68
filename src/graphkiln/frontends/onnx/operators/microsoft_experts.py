"""The mixture-of-experts operators of the com.microsoft domain."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.operators.activations import swish
from graphkiln.frontends.onnx.operators.microsoft_quantized import unpack_values
from graphkiln.frontends.onnx.registry import MICROSOFT, operator, require_default
from graphkiln.ir import Dim, Iota, Value, constant
from graphkiln.ir.dtypes import FLOAT32, UINT8
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.activations import RELU, Gelu, Silu
from graphkiln.ops.arithmetic import cast, clip, equal, minimum, upcast, where
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import matmul
from graphkiln.ops.mixture_of_experts import mix_experts
from graphkiln.ops.normalization import Softmax
from graphkiln.ops.quantization import Dequantize, Granularity
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import select_top_k
from graphkiln.ops.views import flip, reshape, slice_axis, transpose, unsqueeze

#: Maps the index of an expert and the input feature count to the expert's weights ``(outputs, inputs)``.
WeightReader: TypeAlias = Callable[[Value, Dim], Value]


@operator("MoE", domain=MICROSOFT)
def moe(
    x: Value,
    logits: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    *fc3: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Value:
    def read_weights(weights: Value, expert: Value, input_count: Dim) -> Value:
        return reshape(upcast(gather(weights, [expert])), (-1, input_count))

    _reject_inputs("fc3", *fc3)
    routing_weights = _route_tokens(logits, None, k, bool(normalize_routing_weights))
    fc1, fc2 = (functools.partial(read_weights, weights) for weights in (fc1_weights, fc2_weights))
    return _apply_experts(x, routing_weights, fc1, fc1_bias, fc2, fc2_bias, **attributes)


@operator("QMoE", domain=MICROSOFT)
def qmoe(
    x: Value,
    logits: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *float_format_scales: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Value:
    """Import QMoE, which routes `x` by `logits` to `k` experts with the quantized `fc1_weights` and `fc2_weights`.

    Each layer has scales, an optional bias and optional zero points. The keyword parameters are the operator's
    attributes. As in ONNX Runtime's CPU kernel, routing weights computed from `logits` are always normalized.
    """

    def read_weights(
        packed: Value, scales: Value, zero_points: Value | None, bits: int, expert: Value, input_count: Dim
    ) -> Value:
        output_count = scales.shape[1]
        values = unpack_values(reshape(gather(packed, [expert]), (output_count, -1)), bits, input_count)
        expert_scales = upcast(gather(scales, [expert]))
        zero = constant(2 ** (bits - 1), UINT8)
        if zero_points is not None:
            zero = unpack_values(gather(zero_points, [expert]), bits, expert_scales.shape[-1])
        is_blockwise = expert_scales.rank == 2
        granularity = Granularity(1, block_size or int(input_count // expert_scales.shape[1])) if is_blockwise else None
        return Dequantize(FLOAT32, granularity or Granularity(0))(values, expert_scales, zero)

    require_default("int", quant_type=quant_type)
    if weights_prepacked > 0:
        require_default(-1, weights_prepacked=weights_prepacked)
    _reject_inputs("fc3", fc3_weights, fc3_scales, fc3_bias, fc3_zero_points)
    _reject_inputs("global and activation scale", *float_format_scales)
    routing_weights = _route_tokens(logits, router_weights, k, router_weights is None or normalize_routing_weights == 1)
    fc1_bits, fc2_bits = (bits or expert_weight_bits for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits))
    fc1 = functools.partial(read_weights, fc1_weights, fc1_scales, fc1_zero_points, fc1_bits)
    fc2 = functools.partial(read_weights, fc2_weights, fc2_scales, fc2_zero_points, fc2_bits)
    return _apply_experts(x, routing_weights, fc1, fc1_bias, fc2, fc2_bias, **attributes)


def _reject_inputs(description: str, *inputs: Value | None) -> None:
    if any(x is not None for x in inputs):
        raise GraphkilnError(f"the {description} inputs are not supported, got {inputs}")


def _route_tokens(logits: Value, weights: Value | None, k: int, is_normalized: bool) -> Value:
    """Return `weights` with 0 for all but the `k` highest `logits` of a token, with a sum of 1 if `is_normalized`.

    `weights` defaults to the softmax of `logits`.
    """
    if logits.rank != 2 or k < 1:
        raise ShapeError(f"router_probs must have rank 2 and k must be positive, got {logits} and k={k}")
    expert_count = logits.shape[1]
    # Of equal logits, ONNX Runtime selects the last.
    indices = expert_count - 1 - select_top_k(flip(upcast(logits), [1]), k, 1)[1]
    is_selected = reduce(equal(unsqueeze(indices, [2]), Iota(expert_count)()), "max", [1], keepdims=False)
    selected = where(is_selected, Softmax(1)(upcast(logits)) if weights is None else upcast(weights), 0)
    total = reduce(selected, "add", [1])
    return where(equal(total, 0), 0, selected / total) if is_normalized else selected


def _apply_experts(
    x: Value,
    routing_weights: Value,
    fc1: WeightReader,
    fc1_bias: Value | None,
    fc2: WeightReader,
    fc2_bias: Value | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    """Apply the expert layers `fc1` with `fc1_bias` and `fc2` with `fc2_bias` to `x`, and sum by `routing_weights`.

    The keyword parameters are the operator's attributes, which select the activation. ONNX Runtime's CPU kernels ignore
    `use_sparse_mixer`.
    """

    def swiglu(hidden: Value) -> Value:
        require_default(1, swiglu_fusion=swiglu_fusion)
        gate, linear = (slice_axis(hidden, 1, start, None, 2) for start in (0, 1))
        activated = swish(minimum(gate, swiglu_limit), alpha=activation_alpha)
        return activated * (clip(linear, -swiglu_limit, swiglu_limit) + activation_beta)

    def apply_linear(tokens: Value, read_weights: WeightReader, bias: Value | None, expert: Value) -> Value:
        result = matmul(tokens, transpose(read_weights(expert, tokens.shape[1]), (1, 0)))
        return result if bias is None else result + upcast(gather(bias, [expert]))

    def apply_expert(expert: Value, tokens: Value) -> Value:
        return apply_linear(activation(apply_linear(tokens, fc1, fc1_bias, expert)), fc2, fc2_bias, expert)

    require_default(0, swiglu_limit_after_activation=swiglu_limit_after_activation)
    activations: dict[str, Callable[[Value], Value]] = {
        "relu": RELU, "gelu": Gelu(approximate=True), "silu": Silu(), "identity": lambda x: x, "swiglu": swiglu
    }  # fmt: skip
    activation = parse_enum("activation_type", activation_type, activations)
    tokens = reshape(upcast(x), (-1, x.shape[-1]))
    routing_weights = ensure_shape(routing_weights, (tokens.shape[0], routing_weights.shape[1]))
    return reshape(cast(mix_experts(tokens, routing_weights, apply_expert), x.dtype), x.shape)
