"""Tests that the generated LLVM IR depends only on the model and the target.

Run as a script, this prints the IR of the test model.
"""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from graphkiln.compiler import generate_llvm_ir
from graphkiln.ir import Graph, Input, Symbol, constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.normalization import LayerNorm, Softmax
from graphkiln.ops.pooling import Window, average_pool
from graphkiln.ops.views import reshape, transpose
from graphkiln.passes import optimize
from graphkiln.target.registry import get_cross_target


def create_weights(*shape):
    return constant(np.random.default_rng(0).standard_normal(shape), FLOAT32)


def build_model(channels=16):
    """Return an optimized text recognition network of `channels`, with dynamic shapes, strides and repeated kernels."""
    image = Input("image", FLOAT32, (Symbol("batch"), channels, 8, Symbol("width")))()
    x = image
    for strides in [(1, 1), (2, 2), (1, 1), (1, 2)]:
        depthwise = create_weights(channels, 1, 3, 3)
        x = conv(x, depthwise, strides=strides, before=(1, 1), after=(1, 1), groups=channels)
        x = conv(x, create_weights(channels, channels, 1, 1)).apply("tanh")
    x = average_pool(x, Window((4, 2), (4, 2), (1, 1), (0, 0), (0, 0)))
    x = transpose(reshape(x, (*x.shape[:2], x.shape[3])), (0, 2, 1))
    for _ in range(2):
        x = LayerNorm((2,), 1e-5)(x + matmul(x, create_weights(channels, channels)))
    return optimize(Graph([image], [Softmax(2)(x)]))[0]


def generate_ir_text(graph, precision="fp32"):
    return str(generate_llvm_ir(graph, get_cross_target("x86_64", "znver3"), precision).module)


@pytest.fixture(scope="module")
def fresh_process_ir():
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    return subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_llvm_ir_is_independent_of_earlier_compilations(fresh_process_ir):
    gc.disable()  # keeps the symbols of each compilation alive during the next
    try:
        generate_ir_text(build_model(channels=8))
        assert generate_ir_text(build_model()).splitlines() == fresh_process_ir.splitlines()
    finally:
        gc.enable()


def test_llvm_ir_is_independent_of_garbage_collection(fresh_process_ir):
    thresholds = gc.get_threshold()
    gc.set_threshold(100, 1, 1)
    try:
        assert generate_ir_text(build_model()).splitlines() == fresh_process_ir.splitlines()
    finally:
        gc.set_threshold(*thresholds)


def test_llvm_ir_is_independent_of_earlier_compilations_of_same_graph(fresh_process_ir):
    graph = build_model()
    generate_ir_text(graph, "half")
    assert generate_ir_text(graph).splitlines() == fresh_process_ir.splitlines()


if __name__ == "__main__":
    sys.stdout.write(generate_ir_text(build_model()))
