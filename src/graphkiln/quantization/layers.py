"""The quantizable layers of a graph: GEMMs with constant weights, embedding tables and attention."""

import difflib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, Constant, Conv, Gather, Graph, MatMul, Value, dtypes
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops.attention import Attention
from graphkiln.ops.quantized_linear import get_channel_axis

#: Quantizing a smaller layer saves neither time nor space.
_MIN_GEMM_WEIGHT_COUNT, _MIN_EMBEDDING_WEIGHT_COUNT, _MIN_EMBEDDING_WIDTH = 128, 4096, 16
#: The input tensor of a GEMM, and its channel axis.
Activation: TypeAlias = tuple[Value, int]


def get_gemm_op(node: Value) -> MatMul | Conv:
    assert isinstance(node.op, MatMul | Conv)
    return node.op


@dataclass(frozen=True, eq=False)
class Layer:
    """A quantizable node. If `is_nested`, it is inside a branch or loop, where its input cannot be observed."""

    node: Value
    is_nested: bool

    @property
    def name(self) -> str:
        """The name of the first source model node from which this layer originates."""
        return next(iter(self.node.origins), self.node.op.kind)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.node.op, Gather)

    @property
    def is_attention(self) -> bool:
        """Whether this is attention, which has no weights and supports only the `Half` scheme."""
        return isinstance(self.node.op, Attention)

    @property
    def is_gemm(self) -> bool:
        return isinstance(self.node.op, MatMul | Conv)

    @property
    def activation(self) -> Activation:
        x = self.node.inputs[0]
        return x, get_channel_axis(get_gemm_op(self.node)) % x.rank

    @property
    def reduction_size(self) -> int:
        """The GEMM's K: the number of products that are summed for one output element."""
        return self.raw_weights.size // int(self.node.shape[self.activation[1]])

    @cached_property
    def raw_weights(self) -> Array:
        """The weights in the operation's own layout and element type."""
        op = self.node.inputs[0 if self.is_embedding else 1].op
        assert isinstance(op, Constant)
        return op.array

    @property
    def weights(self) -> Array:
        """The float32 weights as ``(groups, filters per group, channels per group, taps)``.

        Each row of an embedding table counts as a filter.
        """
        array, op = self.raw_weights.astype(FLOAT32, copy=False), self.node.op
        if isinstance(op, Conv):
            return array.reshape(op.groups, len(array) // op.groups, array.shape[1], -1)
        return (array if self.is_embedding else array.T)[None, :, :, None]

    def is_tied_to(self, embedding: "Layer") -> bool:
        """Return whether this layer is a matmul whose weights are the transposed table of `embedding`."""
        return isinstance(self.node.op, MatMul) and np.array_equal(self.raw_weights.T, embedding.raw_weights)

    def convert_to_raw_layout(self, array: Array) -> Array:
        """Convert `array` from the layout of a GEMM's `weights` to that of its `raw_weights`."""
        return array.reshape(self.raw_weights.shape) if isinstance(self.node.op, Conv) else array[0, :, :, 0].T


def _is_quantizable(node: Value) -> bool:
    if dtypes.get_compute_dtype(node.dtype) != FLOAT32 or node.is_constant_foldable:
        return False
    if not isinstance(node.op, Conv | MatMul | Gather):
        return isinstance(node.op, Attention) and not node.op.allow_half
    is_embedding = isinstance(node.op, Gather)
    op = node.inputs[0 if is_embedding else 1].op
    if not isinstance(op, Constant) or (op.array.ndim != 2 and not isinstance(node.op, Conv)):
        return False
    if is_embedding and (node.op != Gather(0) or len(node.inputs) != 2 or op.array.shape[1] < _MIN_EMBEDDING_WIDTH):
        return False
    min_weight_count = _MIN_EMBEDDING_WEIGHT_COUNT if is_embedding else _MIN_GEMM_WEIGHT_COUNT
    return op.array.size >= min_weight_count and bool(np.isfinite(op.array).all())


def find_layers(graph: Graph, is_nested: bool = False) -> Iterator[Layer]:
    """Yield the quantizable layers of `graph` and its subgraphs. `is_nested` says whether `graph` is a subgraph."""
    for node in graph.nodes:
        if _is_quantizable(node):
            yield Layer(node, is_nested)
        for subgraph in node.op.get_subgraphs():
            yield from find_layers(subgraph, is_nested=True)


def exclude_layers(layers: Sequence[Layer], patterns: Sequence[str]) -> list[Layer]:
    """Return the `layers` that have no origin matching any of `patterns`, in which ``*`` and ``?`` are wildcards."""
    excluded: set[Layer] = set()
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Iterable) or not all(isinstance(pattern, str) for pattern in patterns):
        raise GraphkilnError(f"exclude must be a list of strings, got {patterns!r}")
    for pattern in patterns:
        escaped = pattern.replace("[", "[[]")  # brackets are common in node names
        matches = {x for x in layers if any(fnmatch.fnmatchcase(name, escaped) for name in x.node.origins)}
        if not matches:
            similar = difflib.get_close_matches(pattern, {name for x in layers for name in x.node.origins}, cutoff=0.3)
            hint = f"; similar names are {', '.join(map(repr, similar))}" if similar else ""
            raise GraphkilnError(f"exclude pattern {pattern!r} matches no layer{hint}")
        excluded |= matches
    return [layer for layer in layers if layer not in excluded]
