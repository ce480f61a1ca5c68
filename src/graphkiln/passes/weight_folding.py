"""Folding of preceding padding and of following scales and biases into a convolution or matmul (fold-into-weights).

Scaled weights are copies, so other nodes that share the weights are not affected.
"""

from dataclasses import replace

import numpy as np

from graphkiln.ir import Array, Constant, Conv, MatMul, Pad, Value, constant, dims, dtypes
from graphkiln.ops.views import pad
from graphkiln.passes.expressions import get_array, get_splat_value, is_constant
from graphkiln.passes.rounding_sensitivity import is_rounding_relaxed
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import get_kind, list_operand_orders

#: A larger matrix is not rescaled: it is stored in 16 bits if its values allow, and the epilogue's multiply is free.
_MAX_RESCALED_MATRIX_ELEMENTS = 1 << 14

x = single_use(capture("x"))


def _match_biased_layer(value: Value, context: Context) -> tuple[Value, Array | None] | None:
    """Match `value` as a float convolution or matmul with one use in `context`, plus an optional constant bias."""
    if not dtypes.is_float(value.dtype):
        return None
    if isinstance(value.op, (Conv, MatMul)):
        return value, None
    if (kind := get_kind(value)) in ("add", "sub"):
        for layer, bias in list_operand_orders(value):
            is_candidate = isinstance(layer.op, (Conv, MatMul)) and context.has_one_use(layer)
            if is_candidate and is_constant(bias) and layer.shape == value.shape:
                return layer, get_array(bias).astype(float) * (1 if kind == "add" else -1)
    return None


def _create_finite_constant(array: Array, dtype: dtypes.DType) -> Value | None:
    """Return `array` as a constant of `dtype`, or None if any element is not finite in that dtype."""
    result = constant(array, dtype)
    return result if np.all(np.isfinite(get_array(result))) else None


@rule(match(["add", "sub"], x, capture("offset", match(Constant))), "merge-biases")
def merge_biases(root: Value, x: Value, offset: Value, context: Context) -> Value | None:
    """Merge `offset` of `root` into the bias of the convolution or matmul `x`, if rounding is relaxed in `context`.

    An offset of zeros is removed, which is exact because the accumulator starts at +0 and is therefore never -0.
    """
    if x.shape != root.shape or not (matched := _match_biased_layer(x, context)):
        return None
    layer, bias = matched
    if get_splat_value(offset) == 0:
        return x
    addend = np.asarray(get_array(offset), float) * (1 if get_kind(root) == "add" else -1)
    if bias is None or np.broadcast(bias, addend).size > max(bias.size, addend.size):
        return None
    with np.errstate(all="ignore"):
        merged_bias = _create_finite_constant(bias + addend, root.dtype)
    return None if merged_bias is None or not is_rounding_relaxed(root, context) else layer + merged_bias


def _align_factor_with_weights(factor: Array, layer: Value) -> Array | None:
    """Reshape `factor` to multiply the weights of `layer`; return None unless it varies only by channel."""
    channel_axis = 1 if isinstance(layer.op, Conv) else layer.rank - 1
    shape = (*[1] * (layer.rank - factor.ndim), *factor.shape)
    if factor.size != shape[channel_axis]:
        return None
    return factor.reshape(-1, *[1] * (layer.rank - 1)) if isinstance(layer.op, Conv) else factor.ravel()


def _is_underflowing(weights: Array, factor: Array, scaled: Value) -> bool:
    """Return whether normal `weights` and `factor` give a zero or a subnormal in `scaled`; a run treats both as 0."""
    min_normal = dtypes.get_float_info(scaled.dtype).tiny
    is_flushed = abs(get_array(scaled)) < min_normal
    return bool(is_flushed.any() and np.any(is_flushed & (abs(weights) >= min_normal) & (abs(factor) >= min_normal)))


@rule(x * capture("factor", match(Constant)), "scale-weights")
def scale_weights(root: Value, x: Value, factor: Value, context: Context) -> Value | None:
    """Fold `factor` of `root` into the convolution or matmul `x`, if rounding is relaxed in `context`.

    Each output channel is linear in its own weights and bias.
    """
    if x.shape != root.shape or not (matched := _match_biased_layer(x, context)):
        return None
    layer, bias = matched
    if not is_constant(layer.inputs[1]):
        return None
    weights = get_array(layer.inputs[1])
    if isinstance(layer.op, MatMul) and weights.size > _MAX_RESCALED_MATRIX_ELEMENTS:
        return None
    weight_factor = _align_factor_with_weights(get_array(factor), layer)
    if weight_factor is None or not is_rounding_relaxed(root, context):
        return None
    with np.errstate(all="ignore"):
        scaled = _create_finite_constant(weights * weight_factor, root.dtype)
        scaled_bias = None if bias is None else _create_finite_constant(bias * get_array(factor), root.dtype)
    if scaled is None or (scaled_bias is None) != (bias is None) or _is_underflowing(weights, weight_factor, scaled):
        return None
    result = layer.op(layer.inputs[0], scaled)
    return result if scaled_bias is None else result + scaled_bias


def fold_spatial_padding(conv: Conv, padded: Value) -> tuple[Conv, Value] | None:
    """Move the spatial padding of the `Pad` node `padded` into `conv`; return the new operation and its input.

    Return None for negative padding, because padding again does not restore cropped elements.
    """
    padding = padded.op
    assert isinstance(padding, Pad)
    amounts = (*padding.before[2:], *padding.after[2:])
    if all(amount == 0 for amount in amounts):
        return None
    if not all(dims.is_always_le(0, amount) for amount in (*amounts, *conv.get_dim_attributes())):
        return None
    before = tuple(a + b for a, b in zip(conv.before, padding.before[2:], strict=True))
    after = tuple(a + b for a, b in zip(conv.after, padding.after[2:], strict=True))
    zeros = [0] * len(before)
    x = pad(padded.inputs[0], [*padding.before[:2], *zeros], [*padding.after[:2], *zeros], padded.inputs[1])
    return replace(conv, before=before, after=after), x


@rule(match(Conv, capture("padded", match(Pad)), capture("weights")), "absorb-padding")
def fold_zero_padding(root: Value, padded: Value, weights: Value) -> Value | None:
    """Fold `padded` into `root`, its convolution by `weights`, if it pads with zeros as the convolution does."""
    assert isinstance(root.op, Conv)
    folded = fold_spatial_padding(root.op, padded) if get_splat_value(padded.inputs[1]) == 0 else None
    return folded[0](folded[1], weights) if folded else None


RULES = (merge_biases, scale_weights, fold_zero_padding)
