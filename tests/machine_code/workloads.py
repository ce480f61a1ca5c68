"""Small graphs that select particular kernels, and targets by name, for tests that must not depend on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from export.programs import trace_graph
from machine_code.native import make_symbolic, sample_normal

from graphkiln.ir import Conv, Gather, MatMul, constant
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.quantization import quantize_dynamically
from graphkiln.ops.quantized_linear import IntegerProduct, WeightOnlyProduct
from graphkiln.target.features import detect_host_features
from graphkiln.target.registry import ARCHITECTURES, get_named_target


def get_target_by_cpu(cpu):
    """Return the target with all features of the CPU name `cpu`, even if the host has that name but masks some."""
    architecture = next(name for name, kind in ARCHITECTURES.items() if cpu in kind.features_by_cpu)
    return get_named_target(f"{architecture}-unknown-linux-gnu", cpu)


def require_cpu(cpu):
    """Return a mark that skips a test if the host lacks a feature of `cpu`."""
    missing = sorted(get_target_by_cpu(cpu).features - detect_host_features())
    return pytest.mark.skipif(bool(missing), reason=f"the host cannot run cpu={cpu!r}: it lacks {', '.join(missing)}")


class Workload(NamedTuple):
    build: Callable
    #: The input. Its first axis is compiled as dynamic.
    x: np.ndarray
    kernel_kind: str
    precision: str = "fp32"
    tolerance: float = 1e-5

    def create_graph(self):
        return trace_graph(self.build, (self.x.dtype, make_symbolic(self.x.shape, [0])))


def sample_bytes(dtype, *shape):
    return np.asarray(np.random.default_rng(shape).integers(0, 256, shape, np.uint8)).view(dtype)


def build_gemm(x):
    return matmul(x, constant(sample_normal(1, 301, 200)))


def build_integer_gemm(op, weights):
    zero_points = constant(np.array(3, np.uint8)), constant(np.array(0, np.int8))
    return lambda x: IntegerProduct(op)(x, constant(weights), *zero_points)


def build_conv(*weight_shape, groups=1):
    return lambda x: conv(x, constant(sample_normal(1, *weight_shape)), before=[1, 1], after=[1, 1], groups=groups)


def build_weight_only_gemm(x):
    return WeightOnlyProduct(8, 64)(x, constant(sample_bytes(np.int8, 128, 70)), constant(sample_normal(1, 2, 70)))


def build_elementwise(x):
    """Apply to `x` three operations with special AVX-512 instructions: exp, conversion to uint8, and a table lookup."""
    indices = cast(quantize_dynamically(x)[0], np.dtype(np.int32))
    return [x.apply("exp"), Gather(0)(constant(sample_bytes(np.int8, 256)), indices)]


WORKLOADS = {
    "float32 GEMM": Workload(build_gemm, sample_normal(0, 37, 301), "matmul"),
    "half GEMM": Workload(build_gemm, sample_normal(0, 37, 301), "matmul", "half", 1e-3),
    "int8 GEMM": Workload(
        build_integer_gemm(MatMul(), sample_bytes(np.int8, 131, 75)), sample_bytes(np.uint8, 37, 131), "matmul",
    ),
    "int8 convolution": Workload(
        build_integer_gemm(Conv((2, 1), (1, 1), (1, 0), (1, 1)), sample_bytes(np.int8, 70, 21, 3, 2)),
        sample_bytes(np.uint8, 2, 21, 13, 12), "conv",
    ),
    "weight-only GEMM": Workload(build_weight_only_gemm, sample_normal(0, 5, 128), "matmul"),
    "Winograd": Workload(build_conv(64, 64, 3, 3), sample_normal(0, 1, 64, 22, 25), "winograd", tolerance=3e-5),
    "depthwise": Workload(build_conv(37, 1, 3, 3, groups=37), sample_normal(0, 1, 37, 9, 11), "depthwise"),
    "attention": Workload(lambda x: Attention(0.2)(x, x, x), sample_normal(0, 2, 50, 24), "attention"),
    "elementwise": Workload(build_elementwise, sample_normal(0, 3, 77), "loops"),
}  # fmt: skip
