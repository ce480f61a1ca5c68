"""Propagation of quantize and dequantize nodes (move-codes).

Operations that only move or select elements run on the quantized values, which take a quarter of the memory.
"""

from dataclasses import replace

import numpy as np

from graphkiln.ir import Concat, Gather, Pad, Reduce, Reindex, Reshape, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops.activations import Clamp
from graphkiln.ops.quantization import PER_TENSOR, Dequantize, Granularity, Quantize
from graphkiln.ops.views import normalize_axis, reshape, transpose
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, get_splat_value, is_constant, is_normal
from graphkiln.passes.strided_views import get_axis_steps
from graphkiln.rewrite import Context, capture, match, rule

_DEQUANTIZED = capture("dequantized", match(Dequantize))


def is_per_tensor(node: Value) -> bool:
    """Return whether the `Quantize` or `Dequantize` node `node` has one scale and one zero point."""
    return all(parameter.size == 1 for parameter in node.inputs[1:])


def _find_axis_in_view(view: Value, axis: int) -> int | None:
    """Return the axis of `view` that equals `axis` of its operand, or None if the view does not preserve that axis."""
    old_shape, new_shape = view.inputs[0].shape, view.shape
    if isinstance(view.op, Reindex):
        axes = [index for index, (source_axis, _) in enumerate(get_axis_steps(view.op)) if source_axis == axis]
        candidates = axes if len(axes) == 1 and view.op.steps[axes[0]] == 1 and view.op.starts[axis] == 0 else []
    else:
        candidates = [i for i in range(view.rank) if dims.product(new_shape[:i]) == dims.product(old_shape[:axis])]
    return next((index for index in candidates if new_shape[index] == old_shape[axis]), None)


@rule(match([Reshape, Reindex], _DEQUANTIZED), "view-codes")
def sink_dequantize_past_view(root: Value, dequantized: Value) -> Value | None:
    """Apply the view `root` to the quantized operand of `dequantized`, if it preserves the quantization axis."""
    op, (quantized, *parameters) = dequantized.op, dequantized.inputs
    assert isinstance(op, Dequantize)
    if is_per_tensor(dequantized):
        return replace(op, granularity=PER_TENSOR)(root.op(quantized), *parameters)
    if (axis := _find_axis_in_view(root, normalize_axis(op.granularity.axis, quantized.rank))) is None:
        return None
    if op.granularity.block > 0:
        if not isinstance(root.op, Reindex) or (order := root.op.get_permutation(quantized.shape)) is None:
            return None
        parameters = [x if x.size == 1 else transpose(x, order) for x in parameters]
    return replace(op, granularity=Granularity(axis, op.granularity.block))(root.op(quantized), *parameters)


@rule(match(Pad, _DEQUANTIZED, capture("fill")), "pad-codes")
def sink_dequantize_past_pad(root: Value, dequantized: Value, fill: Value) -> Value | None:
    """Apply the padding `root` to the quantized operand of `dequantized`, if `fill` is 0.

    The new fill value is the zero point, which represents 0.
    """
    quantized, scale, *zero_point = dequantized.inputs
    if get_splat_value(fill) != 0 or not is_per_tensor(dequantized) or not _has_invertible_scale(dequantized):
        return None
    if zero_point and zero_point[0].dtype != quantized.dtype:
        return None
    quantized_fill = reshape(zero_point[0], ()) if zero_point else constant(0, quantized.dtype)
    return dequantized.op(root.op(quantized, quantized_fill), scale, *zero_point)


@rule(match(Gather, _DEQUANTIZED, capture("index")), "gather-codes")
def sink_dequantize_past_gather(root: Value, dequantized: Value, index: Value) -> Value | None:
    """Apply the gather `root` of `index` to the quantized operand of `dequantized`.

    An embedding table is then never dequantized as a whole.
    """
    op, (quantized, *parameters) = dequantized.op, dequantized.inputs
    assert isinstance(op, Dequantize)
    assert isinstance(root.op, Gather)
    if is_per_tensor(dequantized):
        return op(root.op(quantized, index), *parameters)
    axis, block_size = normalize_axis(op.granularity.axis, quantized.rank), op.granularity.block
    if axis == root.op.axis:
        if block_size > 0:
            return None
        index = reshape(index, (index.size,))
        parameters = [x if x.size == 1 else Gather(0)(x, index) for x in parameters]
        return reshape(op(root.op(quantized, index), *parameters), root.shape)
    if block_size > 0:
        parameters = [x if x.size == 1 else root.op(x, index) for x in parameters]
    granularity = Granularity(axis + (index.rank - 1) * (axis > root.op.axis), block_size)
    return replace(op, granularity=granularity)(root.op(quantized, index), *parameters)


def _has_invertible_scale(node: Value) -> bool:
    """Return whether the scale of `node` is positive and maps every quantized value to a distinct float32."""
    scale = try_fold_constant(node.inputs[1])
    if scale is None or scale.dtype != FLOAT32 or not np.all(scale > 0):
        return False
    return is_normal(scale, FLOAT32) and is_normal(scale.astype(float) * 2**17, FLOAT32)


def _is_inverse_dequantize(quantize: Value, x: Value) -> bool:
    """Return whether `x` is a dequantization with the dtype and the parameters of `quantize`."""
    if not isinstance(x.op, Dequantize) or not is_per_tensor(x) or x.dtype != FLOAT32:
        return False
    expected, actual = (list(map(get_splat_value, node.inputs[1:])) for node in (quantize, x))
    return x.inputs[0].dtype == quantize.dtype and None not in expected and actual == expected


def _cancel_dequantize(quantize: Value, x: Value, context: Context, max_depth: int = MAX_MATCH_DEPTH) -> Value | None:
    """Return `quantize` applied to `x` if it cancels within `max_depth` nodes that have one use in `context`.

    It cancels if `x` only selects from constants and from inverse dequantizations.
    """
    if _is_inverse_dequantize(quantize, x):
        return x.inputs[0]
    if is_constant(x):
        return quantize.op(x, *quantize.inputs[1:])
    is_extremum = isinstance(x.op, Reduce) and x.op.combine in ("max", "min")
    if not max_depth or not context.has_one_use(x) or not (is_extremum or isinstance(x.op, (Reshape, Reindex, Pad))):
        return None
    operands = []
    for operand in x.inputs:
        if (quantized := _cancel_dequantize(quantize, operand, context, max_depth - 1)) is None:
            return None
        operands.append(quantized)
    return x.op(*operands)


def _hoist_quantize_past_view(quantize: Value, x: Value, context: Context) -> Value | None:
    """Move `quantize` before the optionally clamped reshape or transpose `x`, if that has one use in `context`.

    It is then adjacent to arithmetic that it folds into.
    """
    clamp, view = (x.op, x.inputs[0]) if isinstance(x.op, Clamp) else (None, x)
    is_transpose = isinstance(view.op, Reindex) and view.op.get_permutation(view.inputs[0].shape) is not None
    if not (is_transpose or isinstance(view.op, Reshape)) or not (context.has_one_use(x) and context.has_one_use(view)):
        return None
    return view.op(quantize.op(clamp(*view.inputs) if clamp else view.inputs[0], *quantize.inputs[1:]))


@rule(match(Quantize), "keep-codes")
def hoist_quantize(root: Value, context: Context) -> Value | None:
    """Move the quantization `root` before data movement, max and min nodes that have one use in `context`.

    This is sound for max and min because quantization is monotonic.
    """
    x, *parameters = root.inputs
    if root.dtype.kind not in "iu" or root.dtype.itemsize > 2 or x.is_constant_foldable:
        return None
    if not is_per_tensor(root) or not _has_invertible_scale(root):
        return None
    if isinstance(x.op, Concat) and context.has_one_use(x):
        return x.op(*(root.op(operand, *parameters) for operand in x.inputs))
    return _cancel_dequantize(root, x, context) or _hoist_quantize_past_view(root, x, context)


RULES = (sink_dequantize_past_view, sink_dequantize_past_pad, sink_dequantize_past_gather, hoist_quantize)
