"""The compute and bandwidth peaks of a roofline plot, measured on the host with graphkiln's own kernels."""

from typing import NamedTuple

import numpy as np

from graphkiln.compiler import compile_graph
from graphkiln.ir import Graph, Input, MatMul, Reduce, Value, constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.options import CompileOptions
from graphkiln.runtime import Model

#: M, N and K of the GEMM.
_GEMM_SIZE = 768
#: The fastest repetition gives the peak.
_REPETITION_COUNT = 8
#: 256 MB, more than any core's share of a last-level cache.
_STREAM_SHAPE = (8192, 8192)


class RooflinePeaks(NamedTuple):
    """The throughput of a large GEMM, and the bandwidth of a reduction over a tensor that exceeds the caches."""

    gflop_per_s: float
    gb_per_s: float


def measure_roofline_peaks(options: CompileOptions, threads: int) -> RooflinePeaks:
    """Measure the peaks on `threads` threads, with the CPU and the precision of `options`."""

    def measure_nanoseconds(x: Value, y: Value, shape: tuple[int, int]) -> float:
        model = Model(compile_graph(Graph([x], [y]), options.cpu, options.precision), threads)
        feed = {"x": np.ones(shape, FLOAT32)}
        return 1e9 * min(sum(launch.seconds for launch in model.profile(feed, 1)) for _ in range(_REPETITION_COUNT))

    gemm_shape = (_GEMM_SIZE, _GEMM_SIZE)
    gemm_input, stream_input = (Input("x", FLOAT32, shape)() for shape in (gemm_shape, _STREAM_SHAPE))
    weights = constant(np.random.default_rng(0).standard_normal(gemm_shape, np.float32))
    gemm_ns = measure_nanoseconds(gemm_input, MatMul()(gemm_input, weights), gemm_shape)
    stream_ns = measure_nanoseconds(stream_input, Reduce("add", (1,))(stream_input), _STREAM_SHAPE)
    flop_count, stream_bytes = 2 * _GEMM_SIZE**3, FLOAT32.itemsize * _STREAM_SHAPE[0] * _STREAM_SHAPE[1]
    return RooflinePeaks(flop_count / gemm_ns, stream_bytes / stream_ns)
