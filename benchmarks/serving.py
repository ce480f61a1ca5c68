#!/usr/bin/env python
"""Measure graphkiln under server workloads, on a small built-in network or on a case of the zoo.

serving.py threads      8 concurrent callers with mixed shapes versus one: results, throughput, memory, idle CPU
serving.py processes    two processes that share the cores versus one process
serving.py overhead     the latency of a call with negligible computation
serving.py subnormals   subnormal versus normal inputs
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from zoo import Feed, find_cases, load_feed

import graphkiln
from graphkiln.tools.common import measurement

CALLER_COUNT, ROUND_COUNT, HIDDEN_SIZE = 8, 5, 256
Workload = tuple[bytes | Path, list[Feed]]


def parse_model(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> model {graph}')


def create_default_workload() -> Workload:
    model = parse_model(f"""(float[rows,{HIDDEN_SIZE}] x) => (y) {{
        a = MatMul(x, up) b = Gelu(a) c = MatMul(b, down) d = Add(c, x) y = Softmax(d) }}""")
    random = np.random.default_rng(0)
    for name, shape in {"up": (HIDDEN_SIZE, 2 * HIDDEN_SIZE), "down": (2 * HIDDEN_SIZE, HIDDEN_SIZE)}.items():
        weights = random.standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    rows = random.integers(1, 256, 40)
    return model.SerializeToString(), [{"x": random.standard_normal((n, HIDDEN_SIZE), np.float32)} for n in rows]


def read_rss_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def measure_concurrent_callers(workload: Workload, runs: int) -> None:
    """Compare one caller with `CALLER_COUNT` callers, each over `runs` runs of `workload`."""
    source, feeds = workload
    model, single_threaded_model = graphkiln.load(source), graphkiln.load(source, threads=1)
    expected = [[x.tobytes() for x in single_threaded_model.run(feed).values()] for feed in feeds]

    def is_correct(run: int) -> bool:
        return [x.tobytes() for x in model.run(feeds[run % len(feeds)]).values()] == expected[run % len(feeds)]

    def count_mismatches(callers: int, first: int) -> int:
        return sum(not is_correct(run) for run in range(first, runs // ROUND_COUNT, callers))

    throughputs: dict[int, list[float]] = {1: [], CALLER_COUNT: []}
    mismatch_count, memory = 0, []
    with ThreadPoolExecutor(CALLER_COUNT) as pool:
        for _ in range(ROUND_COUNT):
            for callers, throughput in throughputs.items():
                start = time.perf_counter()
                mismatch_count += sum(pool.map(partial(count_mismatches, callers), range(callers)))
                throughput.append(runs // ROUND_COUNT / (time.perf_counter() - start))
            memory.append(f"{read_rss_mb():.0f}")
    serial, concurrent = map(statistics.median, throughputs.values())
    ratio = concurrent / serial
    print(f"runs per second: {serial:.0f} with 1 caller, {concurrent:.0f} with {CALLER_COUNT} ({ratio:.2f}x)")
    print(f"results that differ from single-threaded ones: {mismatch_count}")
    print(f"MB after each round: {', '.join(memory)}")
    model.run(feeds[0])
    start = time.process_time()
    time.sleep(1)
    print(f"CPU in the second after the last run: {time.process_time() - start:.2%}")


def run_worker(pipe, workload: Workload) -> None:
    """Run `workload` for each duration that arrives on `pipe`, and reply with the throughput."""
    source, feeds = workload
    model = graphkiln.load(source)
    while seconds := pipe.recv():
        pipe.send(1 / statistics.mean(measurement.time_runs(lambda: [model.run(feed) for feed in feeds], seconds)))


def measure_shared_cores(workload: Workload, seconds: float) -> None:
    """Compare the throughput of two concurrent processes on `workload` with that of one, in rounds of `seconds`."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(2):
        parent_pipe, child_pipe = context.Pipe()
        context.Process(target=run_worker, args=(child_pipe, workload), daemon=True).start()
        pipes.append(parent_pipe)

    def measure_throughputs(active_pipes: list) -> list[float]:
        for pipe in active_pipes:
            pipe.send(seconds)
        return [pipe.recv() for pipe in active_pipes]

    measure_throughputs(pipes)
    ratios = [np.divide(measure_throughputs(pipes), measure_throughputs(pipes[:1])) for _ in range(ROUND_COUNT)]
    for pipe in pipes:
        pipe.send(0)
    first, second = np.median(ratios, axis=0)
    print(f"throughput relative to one process: {first:.0%} and {second:.0%}; minimum {np.min(ratios):.0%}")


def measure_call_overhead() -> None:
    for count in (1, 62):
        inputs, outputs = (", ".join(f"float[n] {prefix}{n}" for n in range(count)) for prefix in "xy")
        nodes = " ".join(f"y{n} = Neg(x{n})" for n in range(count))
        model = graphkiln.load(parse_model(f"({inputs}) => ({outputs}) {{ {nodes} }}"))
        call = partial(model.run, {x.name: np.ones(4, np.float32) for x in model.inputs})
        print(f"{count} inputs and outputs: {min(timeit.repeat(call, number=2000)) / 2000 * 1e6:.2f} microseconds")


def measure_subnormal_slowdown(workload: Workload, seconds: float) -> None:
    source, (feed, *_) = workload
    model = graphkiln.load(source)
    subnormal_feed = {name: x * x.dtype.type(1e-39) if x.dtype == np.float32 else x for name, x in feed.items()}
    calls = {"normal": partial(model.run, feed), "subnormal": partial(model.run, subnormal_feed)}
    normal, subnormal = map(statistics.median, measurement.time_interleaved(calls, seconds, ROUND_COUNT).values())
    print(f"subnormal inputs take {subnormal / normal:.2f}x the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=("threads", "processes", "overhead", "subnormals"))
    parser.add_argument("case", nargs="?", metavar="MODEL[/CASE]")
    parser.add_argument("--runs", type=int, default=10_000, help="the number of runs for each caller count")
    parser.add_argument("--seconds", type=float, default=0.5, help="the duration of one round")
    arguments = parser.parse_args()
    workload = create_default_workload()
    if arguments.case:
        cases = find_cases([arguments.case])
        workload = cases[0][0], [load_feed(path, case) for path, case in cases]
    measurements = {
        "threads": partial(measure_concurrent_callers, workload, arguments.runs),
        "processes": partial(measure_shared_cores, workload, arguments.seconds),
        "overhead": measure_call_overhead,
        "subnormals": partial(measure_subnormal_slowdown, workload, arguments.seconds),
    }
    measurements[arguments.experiment]()


if __name__ == "__main__":
    main()
