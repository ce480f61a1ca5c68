"""Lowering of convolution to indirect GEMM, Winograd convolution, the depthwise kernel or a loop kernel."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphkiln.ir import Array, Conv, Dim, Shape, TensorType, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.value import broadcast_to
from graphkiln.lowering import winograd
from graphkiln.lowering.gemm import list_scaled_formats, transpose_matrix
from graphkiln.lowering.lowered_ops import Depthwise, PackedConv, WinogradConv, get_channels_last_order
from graphkiln.lowering.restrictions import Restriction
from graphkiln.lowering.weight_packing import LoweringContext, PackedWeights
from graphkiln.lowering.winograd import TileGuard, Transform
from graphkiln.ops import views
from graphkiln.ops.arithmetic import upcast
from graphkiln.ops.reductions import reduce
from graphkiln.target.microkernels.base import Microkernel

_MAX_DEPTHWISE_WINDOW_WIDTH = 64


def is_depthwise(op: Conv, weight_shape: Sequence[int]) -> bool:
    """Return whether the depthwise kernel applies to `op` with weights of `weight_shape`."""
    return weight_shape[1] == 1 < op.groups and weight_shape[-1] <= _MAX_DEPTHWISE_WINDOW_WIDTH


def reshape_to_gemm_weights(op: Conv, weight: Value) -> Value:
    """Return `weight` ``(filters, channels, *window)`` of `op` as ``(groups, taps * channels, filters per group)``."""
    channels_last = views.transpose(weight, get_channels_last_order(weight.rank))
    return transpose_matrix(views.reshape(channels_last, (op.groups, weight.shape[0] // op.groups, -1)))


def lower_conv(context: LoweringContext, op: Conv, node: Value, restriction: Restriction) -> Value:
    """Lower the float convolution `node` of `op` to the fastest algorithm in `context` that `restriction` allows.

    The result is float32.
    """
    x, weight, lanes = upcast(node.inputs[0]), node.inputs[1], context.target.lanes
    if not all(isinstance(size, int) and size > 0 for size in weight.shape):
        return lower_conv_to_loops(op, node)
    filters, channels, *window = weight_shape = list(map(int, weight.shape))
    has_small_groups = op.groups > 1 and filters == channels * op.groups and lanes // 2 % channels == 0
    if is_depthwise(op, weight_shape) or (has_small_groups and window[-1] <= lanes):
        return build_depthwise_conv(context, op, node.shape, x, upcast(weight))
    if filters == 1 and channels >= lanes:  # all but one column of a microkernel would be padding
        return lower_conv_to_loops(op, op(context.layouts.make_unit_stride(x, 1), upcast(weight)))
    formats = list_scaled_formats(context, weight, node.shape[0] * dims.product(node.shape[2:]), restriction)
    tap_count, result = math.prod(window), TensorType(FLOAT32, node.shape)
    direct = context.microkernels.rank_formats(formats, channels * tap_count, filters // op.groups, tap_count > 1)
    allows_winograd = tap_count > 1 and Restriction.NO_WINOGRAD not in restriction
    if allows_winograd and (array := try_fold_constant(upcast(weight))) is not None:
        candidates = context.microkernels.rank_formats(formats, channels, filters)
        if fast := _try_lower_to_winograd(context, op, result, x, array, direct[0], candidates):
            return fast
    packed = context.pack_weights(reshape_to_gemm_weights(op, weight), direct)
    return build_packed_conv(context, op, result, x, window, packed)


def _try_lower_to_winograd(
    context: LoweringContext, op: Conv, result: TensorType, x: Value, weights: Array, direct: Microkernel,
    candidates: Sequence[Microkernel],
) -> Value | None:  # fmt: skip
    """Lower `op` of `x` and `weights` to a Winograd `result` in `context` if `candidates` are faster than `direct`.

    Return a sum of guarded Winograd convolutions of type `result`. Return None if the microkernels `candidates` are no
    faster than the microkernel `direct`, or if `weights` are unsuitable.
    """
    parts = list(winograd.split_window(op, weights))
    choices = [winograd.rank_transforms(conv, w.shape, result.shape[2:], direct, candidates[0]) for conv, w in parts]
    if not all(choices):
        return None
    terms = []
    for (conv, part), (transforms, *_) in zip(parts, choices, strict=True):
        transformed = constant(winograd.transform_weights(part, transforms))
        packed = context.pack_weights(transformed, candidates, is_winograd=True)
        if (guard_and_parameters := winograd.create_guard(part, packed.microkernel.format)) is None:
            return None
        guard, parameters = guard_and_parameters
        matrix = views.squeeze(reshape_to_gemm_weights(conv, constant(part)), [0])
        fallback_operands = constant(parameters), context.split_into_panels(matrix, packed.microkernel.nr)
        packed = packed._replace(operands=[*packed.operands, *fallback_operands])
        terms.append(build_winograd_conv(context, conv, result, x, transforms, packed, guard=guard))
    return functools.reduce(operator.add, terms)


def _list_image_operands(context: LoweringContext, x: Value, channels: Dim, fill: Value | None) -> list[Value]:
    """Return the image `x` with contiguous channels in `context`, and a pixel of `channels` elements of `fill`.

    The pixel is the padding, and `fill` defaults to 0.
    """
    if fill is None:
        pixel = constant(np.zeros(int(channels), x.dtype))
    elif (array := try_fold_constant(pixel := broadcast_to(fill, (channels,)))) is not None:
        pixel = constant(array.copy())
    return [context.layouts.make_unit_stride(x, 1), context.layouts.make_dense(pixel)]


def build_winograd_conv(
    context: LoweringContext, op: Conv, result: TensorType, x: Value, transforms: Sequence[Transform],
    packed: PackedWeights, fill: Value | None = None, guard: TileGuard | None = None,
) -> Value:  # fmt: skip
    """Build in `context` the `result` of `op` on `x` and `packed` through `transforms`, with `fill` and `guard`.

    `result` is its type, `packed` its weights, `fill` its padding value, and `guard` the run-time check of each tile.
    """
    window = tuple(axis.window for axis in transforms)
    lowered = WinogradConv(result, op, window, packed.microkernel, packed.weight_format, tuple(transforms), guard)
    return lowered(*_list_image_operands(context, x, x.shape[1], fill), *packed.operands)


def build_packed_conv(
    context: LoweringContext, op: Conv, result: TensorType, x: Value, window: Sequence[int], packed: PackedWeights,
    fill: Value | None = None,
) -> Value:  # fmt: skip
    """Build in `context` the convolution `op` of `x`, padded with `fill`, and `packed` over `window`, of type `result`.

    It is an indirect GEMM, whose weights are `packed`.
    """
    channels = x.shape[1] // op.groups
    if dims.is_always_le(channels, context.target.lanes - 1) and op.groups == 1 and op.dilations[-1] == 1 < window[-1]:
        # Few channels give each tap a small K. In a padded dense image, each row of the window is one tap.
        padded = views.pad(x, op.before, op.after, 0 if fill is None else fill)
        x = context.layouts.make_dense(padded, get_channels_last_order(x.rank))
        op = Conv(op.strides, op.dilations, (0,) * len(window), (0,) * len(window))
    lowered = PackedConv(result, op, tuple(window), packed.microkernel, packed.weight_format)
    return lowered(*_list_image_operands(context, x, channels, fill), *packed.operands)


def build_depthwise_conv(
    context: LoweringContext, op: Conv, shape: Shape, x: Value, weight: Value, fill: Value | None = None
) -> Value:
    """Build in `context` the depthwise convolution `op` of `x`, padded with `fill`, and `weight`, giving `shape`."""
    filters, channels, *window = weight.shape
    if filters != op.groups * channels:  # a channel multiplier
        batch, _, *spatial = x.shape
        repeated = broadcast_to(views.unsqueeze(x, [2]), (batch, op.groups, filters // op.groups, *spatial))
        x = views.reshape(repeated, (batch, filters, *spatial))
    panels = context.split_into_panels(reshape_to_gemm_weights(replace(op, groups=1), weight), context.target.lanes)
    lowered = Depthwise(TensorType(FLOAT32, shape), op, tuple(window), channels != 1)
    return lowered(*_list_image_operands(context, x, filters, fill), panels)


def lower_conv_to_loops(op: Conv, node: Value) -> Value:
    """Lower the convolution `node` of `op` to a reduction over sliding windows."""
    x, weight = map(upcast, node.inputs)
    (batch, filters, *spatial), (_, channels, *window) = node.shape, weight.shape
    if (array := try_fold_constant(weight)) is not None:  # stored channels last, like the image
        weight = views.move_axis(constant(np.moveaxis(array, 1, -1)), -1, 1)
    patches = views.sliding_windows(views.pad(x, op.before, op.after), window, op.strides, op.dilations)
    patches = views.reshape(patches, (batch, op.groups, 1, channels, *spatial, *window))
    weight = views.reshape(weight, (op.groups, filters // op.groups, channels, *[1] * len(spatial), *window))
    return views.reshape(reduce(patches * weight, "add", [3, *range(-len(window), 0)]), node.shape)
