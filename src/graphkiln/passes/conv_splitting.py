"""Splitting of convolutions with few filters (spread-taps).

A convolution with few filters, such as the three colour channels of an image, leaves most lanes of a microkernel
idle. Partial sums of each output therefore become separate filters, whose results are then added.
"""

import math
from dataclasses import replace

import numpy as np

from graphkiln.ir import Constant, Conv, Value, constant, dtypes
from graphkiln.ops import views
from graphkiln.ops.reductions import reduce
from graphkiln.passes.expressions import get_array
from graphkiln.rewrite import capture, match, rule

#: The float32 lanes of the widest vector of any target.
_MAX_LANE_COUNT = 16
#: The cost of storing and adding the results of one tap, in vector multiply-adds.
_TAP_COST_IN_FMAS = 8
#: The estimated speedup that pays for the second kernel.
_MIN_SPEEDUP = 1.5
_MAX_FILTERS_PER_GROUP = 4

_CONV = match(Conv, capture("x"), capture("weights", match(Constant)))


@rule(_CONV, "spread-taps")
def split_conv_by_taps(root: Value, x: Value, weights: Value) -> Value | None:
    """Split `root`, the convolution of `x`, by converting the taps along the last axes of `weights` to filters.

    The output is the sum of their shifted results.
    """
    op, array = root.op, get_array(weights)
    assert isinstance(op, Conv)
    filter_count, channel_count, *window = map(int, array.shape)
    if op.groups != 1 or root.dtype != dtypes.FLOAT32 or not array.size or not 1 < filter_count <= _MAX_LANE_COUNT // 2:
        return None
    rank = len(window)

    def estimate_cost(first_split_axis: int) -> int:
        tap_count = math.prod(window[first_split_axis:])
        vector_count = math.ceil(filter_count * tap_count / _MAX_LANE_COUNT)
        fma_count = math.prod(window[:first_split_axis]) * channel_count * vector_count
        return fma_count + _TAP_COST_IN_FMAS * tap_count * (tap_count > 1)

    split_axis = min((axis for axis in range(rank + 1) if set(op.strides[axis:]) <= {1}), key=estimate_cost)
    # The padding is no longer multiplied by the weights, so an infinite weight would not turn it into NaN.
    if estimate_cost(split_axis) * _MIN_SPEEDUP > estimate_cost(rank) or not np.isfinite(array).all():
        return None
    split_rank = rank - split_axis
    array = np.moveaxis(array, range(-split_rank, 0), range(split_rank))
    tap_weights = constant(array.reshape(-1, channel_count, *window[:split_axis], *[1] * split_rank))
    zeros = (0,) * split_rank
    tap_conv = replace(op, before=op.before[:split_axis] + zeros, after=op.after[:split_axis] + zeros)
    partial_sums = tap_conv(x, tap_weights)
    terms = []
    for tap_index, tap in enumerate(np.ndindex(*window[split_axis:])):
        before = [op.before[axis] - offset * op.dilations[axis] for axis, offset in enumerate(tap, split_axis)]
        after = [root.shape[axis] - x.shape[axis] - before[axis] for axis in range(-split_rank, 0)]
        terms.append(views.pad(views.narrow(partial_sums, 1, tap_index * filter_count, filter_count), before, after))
    return sum(terms[1:], terms[0])


@rule(_CONV, "spread-channels")
def split_conv_by_channels(root: Value, x: Value, weights: Value) -> Value | None:
    """Split `root`, the convolution of `x` by `weights` in small groups, into a depthwise one and a sum per group."""
    op, array = root.op, get_array(weights)
    assert isinstance(op, Conv)
    _, channel_count, *window = array.shape
    filter_count = len(array) // op.groups
    has_small_groups = channel_count >= 2 and 0 < filter_count <= _MAX_FILTERS_PER_GROUP
    if op.groups < _MAX_LANE_COUNT // 2 or root.dtype != dtypes.FLOAT32 or not has_small_groups:
        return None
    # The depthwise kernel handles such groups directly, within one vector.
    if filter_count == channel_count and _MAX_LANE_COUNT % channel_count == 0:
        return None
    transposed = array.reshape(op.groups, filter_count, channel_count, *window).swapaxes(1, 2)
    depthwise_weights = constant(transposed.reshape(len(array) * channel_count, 1, *window))
    partial_sums = replace(op, groups=op.groups * channel_count)(x, depthwise_weights)
    terms = views.reshape(partial_sums, (root.shape[0], op.groups, channel_count, filter_count, *root.shape[2:]))
    return views.reshape(reduce(terms, "add", [2]), root.shape)


RULES = (split_conv_by_taps, split_conv_by_channels)
