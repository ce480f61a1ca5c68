"""The fused normalization, activation and GEMM operators that ONNX Runtime's optimizer inserts."""

from collections.abc import Sequence
from typing import Any

from graphkiln.frontends.onnx.operators.activations import parse_activation, swish
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.operators.linear import gemm
from graphkiln.frontends.onnx.operators.normalization import compute_statistics, rms_normalization
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import Iota, Value
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.ops.activations import Gelu, Silu
from graphkiln.ops.arithmetic import cast, equal
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import matmul
from graphkiln.ops.normalization import LayerNorm
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import move_axis, reshape


@operator("SimplifiedLayerNormalization", domain=("", MICROSOFT))
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    _, inverse_rms = compute_statistics(x, axis, epsilon, parse_dtype(stash_type), is_centered=False)
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon), inverse_rms


def add_optional_term(x: Value, term: Value | None) -> Value:
    """Return ``x + term``, or `x` if the optional input `term` is omitted."""
    return x if term is None else x + term


def _layer_norm(x: Value, scale: Value, shift: Value | None, epsilon: float) -> Value:
    return add_optional_term(LayerNorm((x.rank - 1,), epsilon)(x) * scale, shift)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    summed = add_optional_term(x, bias) + skip
    return _layer_norm(summed, gamma, beta, epsilon), *compute_statistics(summed, -1, epsilon, FLOAT32), summed


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    summed = add_optional_term(x, bias) + skip
    statistics = compute_statistics(summed, -1, epsilon, FLOAT32, is_centered=False)
    return rms_normalization(summed, scale, epsilon=epsilon), *statistics, summed


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    batch, length = tokens.shape
    summed = gather(token_table, [tokens]) + gather(position_table, [positions or Iota(length)()])
    if segments is not None and segment_table is not None:
        summed += gather(segment_table, [segments])
    lengths = full([batch], 0, INT32) if mask is None else reduce(cast(equal(mask, 1), INT32), "add", [1], False)
    return _layer_norm(summed, scale, shift, epsilon), lengths, summed


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(x: Value, bias: Value | None = None, *, node: Node) -> Value:
    return Gelu(approximate=node.op_type == "FastGelu")(add_optional_term(x, bias))


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@operator("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return Silu()(x * (alpha if scale is None else reshape(cast(scale, x.dtype), ())))


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Value:
    def transpose_operand(x: Value, is_batch_transposed: int, is_transposed: int) -> Value:
        x = move_axis(x, 0, -2) if is_batch_transposed else x
        return move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    result = matmul(transpose_operand(a, trans_batch_a, trans_a), transpose_operand(b, trans_batch_b, trans_b))
    return result if alpha == 1 else result * alpha


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(*operands: Value, activation: str = "", **attributes: Any) -> Value:
    keys = [key for key in ("alpha", "beta", "gamma") if f"activation_{key}" in attributes]
    values = {key: iter([attributes.pop(f"activation_{key}")]) for key in keys}
    result = gemm(*operands, **attributes)
    return parse_activation(activation, values)(result) if activation else result


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    node: Node,
    **attributes: Any,
) -> Value:
    summed = add_optional_term(conv(x, weight, bias, node=node, **attributes), residual)
    return parse_activation(activation, iter(activation_params))(summed) if activation else summed
