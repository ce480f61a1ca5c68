"""Splitting of convolutions with few filters (spread-taps)."""

import numpy as np
import pytest
from passes.support import N, create_float_constant, create_input, create_weights, verify_optimization

from graphkiln.ops.linear import conv


@pytest.mark.parametrize(
    ("window", "geometry", "filters"),
    [
        ((3, 3), {"before": (1, 1), "after": (1, 1)}, 27),
        ((3, 3), {"before": (0, 2), "after": (3, -1), "dilations": (2, 1)}, 27),
        ((3, 5), {"before": (1, 2), "after": (1, 0), "strides": (2, 1)}, 15),
        ((3, 3), {"before": (1, 1), "after": (1, 1), "strides": (1, 2)}, 3),
    ],
)
def test_taps_along_unit_stride_axes_become_filters(window, geometry, filters):
    optimized = verify_optimization(conv(create_input(N, 64, 6, 7), create_weights(3, 64, *window), **geometry))
    assert optimized.get_only_node("conv").shape[1] == filters


def test_padded_conv_with_infinite_weight_is_not_split():
    infinite = create_float_constant(np.full((3, 64, 3), np.inf))
    assert verify_optimization(conv(create_input(1, 64, 5), infinite, before=(1,), after=(1,))).op_kinds == ["conv"]


@pytest.mark.parametrize(("channels", "filters", "is_split"), [(2, 1, True), (3, 3, True), (5, 2, True), (4, 4, False)])
def test_small_groups_become_depthwise(channels, filters, is_split):
    x, grouped = create_input(N, 8 * channels, 7), create_weights(8 * filters, channels, 3)
    optimized = verify_optimization(conv(x, grouped, strides=(2,), before=(1,), after=(0,), groups=8))
    assert optimized.get_only_node("conv").op.groups == (8 * channels if is_split else 8)
