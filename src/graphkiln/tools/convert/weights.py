"""Demotion of weights to float16 storage. The arithmetic stays float32."""

import numpy as np

from graphkiln.ir import Cast, Constant, Graph, Value, constant
from graphkiln.ir.dtypes import FLOAT16, FLOAT32

#: Biases, scales and small tables save little space, and their rounding errors do not average out.
_MIN_ELEMENT_COUNT = 1024
#: Twice the unit roundoff of float16.
_MAX_RELATIVE_ERROR = 2.0**-10


def demote_weights(graph: Graph) -> Graph:
    """Return `graph` with its float32 weight matrices, including those of subgraphs, stored as float16."""
    return graph.map_graphs(lambda subgraph: subgraph.map_nodes(lambda _, node: _demote_constant(node)))


def _demote_constant(node: Value) -> Value:
    """Return a float16 constant and an upcast if `node` is a weight matrix within float16's range, or else `node`."""
    if not isinstance(node.op, Constant):
        return node
    array = node.op.array
    if array.dtype != FLOAT32 or array.size < _MIN_ELEMENT_COUNT or array.squeeze().ndim < 2:
        return node
    with np.errstate(all="ignore"):
        demoted, max_magnitude = array.astype(FLOAT16), np.abs(array).max()
        max_error = np.abs(demoted - array).max()
        is_accurate = np.isfinite(max_magnitude) and max_error <= _MAX_RELATIVE_ERROR * max_magnitude
    return Cast(FLOAT32)(constant(demoted)) if is_accurate else node
