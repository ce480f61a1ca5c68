"""The com.microsoft operators that ONNX Runtime's quantizer inserts.

Most are imported as a float operator between dequantization and quantization, which the passes fuse into integer GEMMs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.operators.activations import flattened_softmax, softmax
from graphkiln.frontends.onnx.operators.linear import gemm
from graphkiln.frontends.onnx.operators.microsoft_attention import attention
from graphkiln.frontends.onnx.operators.microsoft_fused import add_optional_term, embed_layer_normalization
from graphkiln.frontends.onnx.operators.pooling import global_average_pool, parse_pool_window
from graphkiln.frontends.onnx.operators.quantization import build_integer_matmul
from graphkiln.frontends.onnx.operators.recurrent import lstm
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator, require_default
from graphkiln.ir import Dim, DType, Value, constant, dims
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops import quantization, views
from graphkiln.ops.activations import apply_leaky_relu
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import matmul
from graphkiln.ops.pooling import average_pool
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize, list_quantization_operands, unpack_fields
from graphkiln.ops.views import move_axis, reshape, slice_axis, transpose

#: The real values of the 16 quantized values in FP4 and in NF4, whose levels are quantiles of the normal distribution.
_BITSANDBYTES_LEVELS = {
    "0": [sign * level / 12 for sign in (1, -1) for level in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
    "1": [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
          0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1],
}  # fmt: skip


def _dequantize(values: Value, scale: Value, zero: Value | None, axis: int = -1) -> Value:
    return Dequantize(scale.dtype, Granularity(axis))(values, *list_quantization_operands(scale, zero))


def _quantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return Quantize(dtype)(x, *list_quantization_operands(scale, zero))


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def qlinear_binary(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    node: Node,
) -> Value:
    name = node.op_type.removeprefix("QLinear").lower()
    return _quantize(_dequantize(a, a_scale, a_zero).apply(name, _dequantize(b, b_scale, b_zero)), scale, zero, a.dtype)


def _register_qlinear(name: str) -> Callable[[Callable[..., Value]], None]:
    """Return a decorator that registers a unary float function as the quantized operator `name`."""

    def register_function(function: Callable[..., Value]) -> None:
        @operator(name, domain=MICROSOFT)
        def qlinear_unary(
            x: Value,
            x_scale: Value,
            x_zero: Value | None,
            scale: Value,
            zero: Value | None = None,
            *,
            node: Node,
            channels_last: int = 0,
            **attributes: Any,
        ) -> Value:
            dequantized = _dequantize(move_axis(x, -1, 1) if channels_last else x, x_scale, x_zero)
            values = _quantize(function(dequantized, node, **attributes), scale, zero, x.dtype)
            return move_axis(values, 1, -1) if channels_last else values

    return register_function


@_register_qlinear("QLinearSigmoid")
def _sigmoid(x: Value, node: Node) -> Value:
    return x.apply("sigmoid")


@_register_qlinear("QLinearLeakyRelu")
def _leaky_relu(x: Value, node: Node, alpha: float = 0.01) -> Value:
    return apply_leaky_relu(x, alpha)


@_register_qlinear("QLinearSoftmax")
def _softmax(x: Value, node: Node, opset: int, axis: int = -1) -> Value:
    function = softmax if opset >= 13 else flattened_softmax
    return function(x, axis=axis, node=dataclasses.replace(node, op_type="Softmax"))


@_register_qlinear("QLinearAveragePool")
def _average_pool(x: Value, node: Node, count_include_pad: int = 0, **attributes: Any) -> Value:
    """Import the QLinearAveragePool `node` on `x`, with `count_include_pad` and the window `attributes`.

    `count_include_pad` also counts the taps that `ceil_mode` adds to the pads.
    """
    window = parse_pool_window(x, **attributes)
    return average_pool(x, window, (window.before, window.after) if count_include_pad else None)


@_register_qlinear("QLinearGlobalAveragePool")
def _global_average_pool(x: Value, node: Node) -> Value:
    return global_average_pool(x)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Value, zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ShapeError(f"inputs must be (tensor, scale, zero point) triples, got {len(operands)} inputs")
    inputs = [_dequantize(*triple) for triple in zip(operands[::3], operands[1::3], operands[2::3], strict=True)]
    return _quantize(views.concat(inputs, axis), scale, zero, zero.dtype)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    selected = where(condition, _dequantize(a, a_scale, a_zero), _dequantize(b, b_scale, b_zero))
    return _quantize(selected, scale, zero, zero.dtype)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    """Import QGemm of the quantized `a` and `b`, plus `bias`, with the output quantized by `scale` and `zero`.

    `a_scale`, `a_zero`, `b_scale` and `b_zero` are the quantization parameters of the operands, and `alpha`, `trans_a`
    and `trans_b` are as in Gemm. `bias` has the scale of the accumulators.
    """
    float_bias = None if bias is None else cast(bias, FLOAT32) * (a_scale * b_scale * alpha)
    operands = _dequantize(a, a_scale, a_zero), _dequantize(b, b_scale, b_zero, 0 if trans_b else 1)
    result = gemm(*operands, float_bias, alpha=alpha, trans_a=trans_a, trans_b=trans_b)
    return result if scale is None else _quantize(result, scale, zero, a.dtype if zero is None else zero.dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    output_scale = cast(a_scale, FLOAT32) * cast(b_scale, FLOAT32)
    return add_optional_term(
        cast(build_integer_matmul(a, b, a_zero, b_zero, FLOAT32) * output_scale, a_scale.dtype), bias
    )


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    values, scale, zero = quantization.quantize_dynamically(x)
    return matmul_integer_to_float(values, b, scale, b_scale, zero, b_zero, bias)


@operator("QAttention", domain=MICROSOFT)
def qattention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    operands = _dequantize(x, x_scale, x_zero), _dequantize(weights, weight_scale, weight_zero)
    return attention(*operands, bias, mask, past, **attributes)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def qembed_layer_normalization(
    tokens: Value, segments: Value | None, *operands: Value | None, **attributes: Any
) -> Any:
    """Import QEmbedLayerNormalization of `tokens` and `segments`, with the quantized `operands` and `attributes`.

    The embedding tables and norm weights are dequantized. `operands` are three tables, the norm's scale and shift, the
    mask, their five scales and their five zero points.
    """
    if len(operands) != 16:
        raise ShapeError(f"QEmbedLayerNormalization requires 18 inputs, got {len(operands) + 2}")
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    weights = [_dequantize(x, scale, zero) if x and scale else None for x, scale, zero in triples]
    if None in (*weights[:2], *weights[3:]):
        raise ShapeError(f"only segment_embedding may be omitted, got inputs {operands[:5]}")
    inputs: list[Any] = [tokens, segments, *weights, operands[5]]
    return embed_layer_normalization(*inputs, **attributes)[:2]


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell_state: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Import DynamicQuantizeLSTM over `x`, whose quantized weights `w` and `r` are ``(directions, inputs, gates)``.

    `w_scale`, `w_zero`, `r_scale` and `r_zero` dequantize them. `bias`, `lengths`, `hidden`, `cell_state`, `peepholes`
    and `attributes` are as in LSTM. ONNX Runtime also quantizes the activations; this implementation does not.
    """

    def dequantize_directions(*operands: Value) -> Value:
        indices = range(int(operands[0].shape[0]))
        triples = ([views.squeeze(views.narrow(x, 0, index, 1), [0]) for x in operands] for index in indices)
        return views.stack([transpose(_dequantize(x, scale, zero), (1, 0)) for x, scale, zero in triples], 0)

    if w.rank != 3 or r.rank != 3:
        raise ShapeError(f"W and R must have rank 3, got ranks {w.rank} and {r.rank}")
    weights = dequantize_directions(w, w_scale, w_zero), dequantize_directions(r, r_scale, r_zero)
    return lstm(x, *weights, bias, lengths, hidden, cell_state, peepholes, **attributes)


def unpack_values(fields: Value, bits: int, count: Dim) -> Value:
    """Return the first `count` values of `bits` bits along the last axis of `fields`."""
    return ensure_shape(slice_axis(unpack_fields(fields, bits), -1, 0, count), (*fields.shape[:-1], count))


def _check_block_size(block_size: int) -> None:
    if block_size < 1:
        raise ShapeError(f"block_size must be positive, got {block_size}")


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Import GatherBlockQuantized: gather `indices` from `table`, and dequantize by `scales` and `zero_points`.

    `gather_axis` is indexed. The values have `bits` bits, in blocks of `block_size` along `quantize_axis`. As in any
    gather, `indices` out of range are an error.
    """
    _check_block_size(block_size)
    # Packed rows are selected first, so that a run unpacks only those.
    gathers_first = table.dtype == UINT8 and gather_axis == 0 and views.normalize_axis(quantize_axis, table.rank) > 0
    if gathers_first:
        rows = reshape(indices, (indices.size,))
        table, scales = gather(table, [rows]), gather(scales, [rows])
        zero_points = None if zero_points is None else gather(zero_points, [rows])
    if table.dtype == UINT8:
        table = unpack_fields(table, bits)
        midpoint = constant(2 ** (bits - 1), UINT8)
        zero_points = midpoint if zero_points is None else unpack_values(zero_points, bits, scales.shape[-1])
    dequantize = Dequantize(scales.dtype, Granularity(quantize_axis, block_size))
    result = dequantize(table, *list_quantization_operands(scales, zero_points))
    if gathers_first:
        return reshape(result, (*indices.shape, *result.shape[1:]))
    return gather(result, [indices], gather_axis)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    block_indices: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Import MatMulNBits of `x` and `packed`, which is `n` rows of `k` values of `bits` bits, plus `bias`.

    `scales` and `zero_points` apply to blocks of `block_size` values, or to the blocks that `block_indices` assigns.
    `accuracy_level` permits lower-precision arithmetic, which is not used.
    """
    require_default(0, weight_prepacked=weight_prepacked)
    _check_block_size(block_size)
    block_count = dims.ceildiv(k, block_size)
    scales = reshape(scales, (n, block_count))
    if zero_points is None:
        zero_points = constant(2 ** (bits - 1), UINT8)
    elif zero_points.dtype == UINT8:
        zero_points = unpack_values(reshape(zero_points, (n, -1)), bits, block_count)
    else:
        zero_points = reshape(zero_points, (n, block_count))
    if block_indices is not None:
        indices, block_size = slice_axis(block_indices, 0, 0, k), 1
        scales, zero_points = (gather(table, [indices], 1) if table.rank else table for table in (scales, zero_points))
    values = unpack_values(reshape(packed, (n, -1)), bits, k)
    weight = Dequantize(x.dtype, Granularity(1, block_size))(values, scales, zero_points)
    return add_optional_term(matmul(x, transpose(weight, (1, 0))), bias)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    x: Value,
    packed: Value,
    absmax: Value,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    trans_b: int = 1,
    training_mode: int = 0,
) -> Value:
    """Import MatMulBnb4 of `x` and the `n` by `k` `quant_type` weights `packed`, scaled by `absmax` per `block_size`.

    In `packed`, the high nibble of each byte comes first, and blocks continue across rows.
    """
    _check_block_size(block_size)
    levels = constant(parse_enum("quant_type", str(quant_type), _BITSANDBYTES_LEVELS), x.dtype)
    values = unpack_values(reshape(packed << 4 | packed >> 4, (-1,)), 4, n * k)
    scales = Granularity(0, block_size).broadcast_parameter(reshape(absmax, (-1,)), values)
    weights = gather(levels, [cast(values, INT32)]) * scales
    return matmul(x, transpose(reshape(weights, (n, k)), (1, 0) if trans_b else (0, 1)))
