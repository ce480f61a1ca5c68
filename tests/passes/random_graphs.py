"""Differential testing on seeded random graphs: optimized and compiled graphs against the interpreter.

PYTHONPATH=tests python -m passes.random_graphs FIRST LAST [--no-native] [--cpu NAME] [--show]
"""

import argparse
import sys
import traceback
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import numpy as np
import passes.quantized_patterns  # noqa: F401 - registers more PATTERNS
from passes.error_bounds import assert_within_bounds, evaluate_with_bounds
from passes.graph_builder import GraphBuilder, generate_random_inputs
from passes.patterns import PATTERNS

from graphkiln.compiler import compile_graph
from graphkiln.errors import ShapeError
from graphkiln.ir import dims, format_graph, interpret_graph
from graphkiln.passes import PASSES, optimize
from graphkiln.runtime import Model

MAX_ELEMENT_COUNT = 20_000


def generate_random_graph(seed):
    builder = GraphBuilder(seed)
    for _ in range(builder.choose_item(1, 2, 3, 4)):
        try:
            value = builder.choose_item(*PATTERNS)(builder)
        except ShapeError:
            continue  # the random shapes are incompatible
        symbol_values = dict.fromkeys(dims.collect_symbols(*value.shape), 9)
        if dims.substitute(value.size, symbol_values) <= MAX_ELEMENT_COUNT:
            builder.pool.append(value)
    builder.pool = builder.pool or [-builder.sample_tensor()]
    return builder.build_graph()


def check_random_graph(seed, native=True, cpu=None):
    """Assert that the graph of `seed` keeps its results when optimized and, if `native`, compiled for `cpu`.

    Return the rewrite count of each pass, and the numbers of output elements and of tightly bounded ones.
    """
    graph = generate_random_graph(seed)
    # Each pass must be correct without the other passes.
    disabled = [x.name for n, x in enumerate(PASSES) if seed % 4 == 0 and (seed // 4 + n) % 5 == 0]
    optimized, counts = optimize(graph, disabled)
    optimized.verify_invariants()
    statistics = Counter(counts)
    model = Model(compile_graph(optimized, cpu=cpu), 2) if native else None
    for has_edge_cases in (False, True):
        arrays = generate_random_inputs(graph, seed, has_edge_cases)
        expected = evaluate_with_bounds(graph, arrays, optimized)
        assert_within_bounds(interpret_graph(optimized, arrays), expected, f"seed {seed}: optimized")
        if model:
            outputs = model.run({x.op.name: array for x, array in zip(graph.inputs, arrays, strict=True)})
            assert_within_bounds([outputs[name] for name in graph.output_names], expected, f"seed {seed}: native")
        for output, radius in expected:
            is_tight = radius <= 0.05 * (1 + np.abs(np.nan_to_num(output.astype(float))))
            statistics.update({"elements": radius.size, "elements bounded within 5%": int(np.sum(is_tight))})
    return statistics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, help="the exclusive end of the seed range")
    parser.add_argument("--no-native", action="store_true")
    parser.add_argument("--cpu", help="an LLVM CPU name whose code this machine can run")
    parser.add_argument("--show", action="store_true", help="print the graphs and tracebacks of failures")
    options = parser.parse_args()
    # A worker process turns a crash in native code into a failure of one seed instead of the whole run.
    statistics, failure_count, worker = Counter(), 0, ProcessPoolExecutor(1)
    for seed in range(options.first, options.last):
        try:
            statistics.update(worker.submit(check_random_graph, seed, not options.no_native, options.cpu).result())
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            if isinstance(error, BrokenProcessPool):
                worker = ProcessPoolExecutor(1)
            if options.show:
                traceback.print_exc()
                print(
                    format_graph(generate_random_graph(seed)),
                    format_graph(optimize(generate_random_graph(seed))[0]),
                    sep="\n\n",
                )
    worker.shutdown()
    print(f"{options.last - options.first} graphs, {failure_count} failures\n{dict(statistics)}")
    return min(failure_count, 1)


if __name__ == "__main__":
    sys.exit(main())
