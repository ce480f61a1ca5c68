"""Detection of layers into whose weights a feature scaler has been folded. They are inaccurate in 16 bits."""

from collections.abc import Collection

import numpy as np

from graphkiln.ir import Cast, Conv, Elementwise, Gather, Graph, Value, dtypes, try_fold_constant
from graphkiln.lowering.causality import Users, iterate_user_edges
from graphkiln.ops.activations import Clamp
from graphkiln.ops.scale import Scale

#: Activations are of order 1, so a bias with a greater root mean square cancels most of the sum that it is added to.
_MAX_BIAS_RMS = 8
#: A feature whose weights are smaller than the upper quartile by this ratio is assumed to have a larger magnitude.
_MAX_FEATURE_WEIGHT_RATIO = 8


def has_cancelling_bias(node: Value, users: Users) -> bool:
    """Return whether one of the `users` of `node` adds a large constant to it."""
    for _, user in iterate_user_edges(node, users, through_arithmetic=False):
        is_addition = user.op in (Elementwise("add"), Elementwise("sub"))
        terms = user.inputs[2:] if isinstance(user.op, Scale) else user.inputs * is_addition
        for bias in (try_fold_constant(term) for term in terms if term.is_constant_foldable):
            if bias is not None and bias.size and np.mean(np.square(bias, dtype=np.float64)) > _MAX_BIAS_RMS**2:
                return True
    return False


def find_raw_features(graph: Graph) -> set[Value]:
    """Return the values of `graph` that hold batched float inputs which no layer has mixed or normalized."""
    features = {x for x in graph.inputs if dtypes.is_float(x.dtype) and x.rank > 1}
    for node in graph.nodes:
        is_per_element = node.op.is_data_movement or isinstance(node.op, (Cast, Clamp, Elementwise, Gather, Scale))
        if is_per_element and dtypes.is_float(node.dtype) and not features.isdisjoint(node.inputs):
            features.add(node)
    return features


def has_folded_scaler(node: Value, raw_features: Collection[Value]) -> bool:
    """Return whether the matmul or convolution `node` has weights of very different magnitudes for `raw_features`."""
    x, weight = node.inputs
    array = try_fold_constant(weight) if x in raw_features and weight.is_constant_foldable else None
    if array is None or not array.size:
        return False
    feature_axis = 1 if isinstance(node.op, Conv) else array.ndim - 2
    other_axes = tuple(axis for axis in range(array.ndim) if axis != feature_axis)
    weights = np.abs(array.astype(np.float64))
    filter_means = weights.mean(tuple(range(1, array.ndim)) if isinstance(node.op, Conv) else -2, keepdims=True)
    magnitudes = (weights / np.where(filter_means > 0, filter_means, 1)).sum(other_axes)
    min_magnitude = magnitudes[magnitudes > 0].min(initial=np.inf)
    return bool(np.quantile(magnitudes, 0.75) > _MAX_FEATURE_WEIGHT_RATIO * min_magnitude)
