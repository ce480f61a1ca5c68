#!/usr/bin/env python
"""Compare the bandwidth of the float16 scale kernel with a plain copy's, for the first, a middle and the last axis.

The copy is NumPy's, between preallocated arrays, on the same number of threads. Bandwidths count the bytes read and
written. The exit status is 1 if a result is incorrect.
"""

import argparse
import itertools
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import graphkiln
from graphkiln.compiler import compile_graph
from graphkiln.ir import Graph, Input, constant
from graphkiln.ops.activations import RELU6
from graphkiln.ops.scale import scale
from graphkiln.tools.common import measurement

ROUND_COUNT, COOLDOWN_SECONDS = 3, 0.02
PLANE_SHAPE = (256, 512)
AXIS_NAMES = ("first", "middle", "last")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=64, help="the size of the input, in MiB")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=0.15, help="how long to time the kernel, and the copy")
    parser.add_argument("--cpu")
    arguments = parser.parse_args()

    random = np.random.default_rng(0)
    x = random.standard_normal((4 * arguments.megabytes, *PLANE_SHAPE), np.float32).astype(np.float16)
    targets, sources = (np.array_split(array, arguments.threads) for array in (np.ones_like(x), x))
    has_mismatch = False
    print(f"{'axis':8}{'factor':9}{'scale GB/s':>11}{'copy GB/s':>11}{'ratio':>7}")
    with ThreadPoolExecutor(arguments.threads) as pool:
        for (axis, axis_name), dtype in itertools.product(enumerate(AXIS_NAMES), ("float16", "float32")):
            factor, offset = random.standard_normal((2, x.shape[axis])).astype(dtype)
            x_input = Input("x", x.dtype, x.shape)()
            graph = Graph(
                [x_input], [scale(x_input, constant(factor), constant(offset), axis, RELU6)], output_names=["y"]
            )
            run = partial(graphkiln.Model(compile_graph(graph, arguments.cpu), arguments.threads).run, {"x": x})
            # Only the last plane is checked, because NumPy's float16 is slow.
            a, b = (np.broadcast_to(p.reshape(-1, *[1] * (2 - axis)), x.shape)[-1] for p in (factor, offset))
            expected = np.clip(np.float32(x[-1]) * a + b, 0, 6)
            has_mismatch |= measurement.compute_relative_error(run()["y"][-1], expected) > 1e-3
            runs = {"scale": run, "copy": lambda: list(pool.map(np.copyto, targets, sources))}
            durations = measurement.time_interleaved(runs, arguments.seconds, ROUND_COUNT, COOLDOWN_SECONDS).values()
            scale_rate, copy_rate = (2 * x.nbytes / statistics.median(seconds) / 1e9 for seconds in durations)
            print(f"{axis_name:8}{dtype:9}{scale_rate:11.1f}{copy_rate:11.1f}{scale_rate / copy_rate:7.0%}")
    return int(has_mismatch)


if __name__ == "__main__":
    sys.exit(main())
