"""Time the graph optimizer on transformers of increasing depth, in which most passes rewrite every layer.

python benchmarks/pass_scaling.py [NODES ...]
"""

import argparse
import math
import time

import numpy as np

from graphkiln.ir import Graph, Input, Symbol, Value, constant
from graphkiln.ops.activations import RELU
from graphkiln.ops.linear import matmul
from graphkiln.ops.normalization import Softmax
from graphkiln.ops.reductions import mean
from graphkiln.ops.views import concat, reshape, slice_axis, transpose
from graphkiln.passes import optimize

HEAD_COUNT, HIDDEN_SIZE = 2, 8
RANDOM = np.random.default_rng(0)


def create_weights(*shape: int) -> Value:
    return constant(RANDOM.normal(size=shape), "float32")


def build_dense(x: Value) -> Value:
    return matmul(x, transpose(create_weights(HIDDEN_SIZE, HIDDEN_SIZE), [1, 0])) + create_weights(HIDDEN_SIZE)


def build_layer_norm(x: Value) -> Value:
    centered = x - mean(x, [-1])
    return centered / (mean(centered.apply("pow", 2), [-1]) + 1e-5).apply("sqrt") * create_weights(
        HIDDEN_SIZE
    ) + create_weights(HIDDEN_SIZE)


def build_block(x: Value, mask: Value) -> Value:
    head_shape = (*x.shape[:2], HEAD_COUNT, HIDDEN_SIZE // HEAD_COUNT)
    query, key, value = (transpose(reshape(build_dense(x), head_shape), [0, 2, 1, 3]) for _ in range(3))
    scores = matmul(query, transpose(key, [0, 1, 3, 2])) / math.sqrt(head_shape[-1]) + mask
    x = build_layer_norm(x + build_dense(reshape(transpose(matmul(Softmax(3)(scores), value), [0, 2, 1, 3]), x.shape)))
    hidden = build_dense(concat([slice_axis(x, -1, None, 3), slice_axis(x, -1, 3, None)], -1))
    return RELU(build_layer_norm(x + build_dense(hidden * ((hidden / math.sqrt(2)).apply("erf") + 1) * 0.5)))


def build_transformer(node_count: int) -> Graph:
    """Return a transformer with at least `node_count` nodes."""
    batch, length = Symbol("batch"), Symbol("length")
    x = x_input = Input("x", np.dtype("float32"), (batch, length, HIDDEN_SIZE))()
    mask = Input("mask", np.dtype("float32"), (batch, 1, 1, length))()
    for _ in range(math.ceil(node_count / (len(Graph([x, mask], [build_block(x, mask)]).nodes) - 2))):
        x = build_block(x, mask)
    return Graph([x_input, mask], [x])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1_000, 10_000, 30_000, 100_000])
    print("| Nodes | After | CPU seconds | Microseconds per node |\n|---|---|---|---|")
    for node_count in parser.parse_args().nodes:
        graph = build_transformer(node_count)
        start = time.process_time()
        optimized, _ = optimize(graph)
        seconds, size = time.process_time() - start, len(graph.nodes)
        print(f"| {size:,} | {len(optimized.nodes):,} | {seconds:.2f} | {seconds / size * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
