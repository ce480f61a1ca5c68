#!/usr/bin/env python
"""Compare graphkiln's latency with that of the baseline runtimes on the zoo, and check every engine's outputs.

An engine is RUNTIME or RUNTIME:PRECISION. Each runs in its own process, and the engines are timed in short
interleaved bursts, so that drift in the machine's speed affects all equally. A row shows each engine's median
milliseconds and (relative L2 error against the expected outputs), then the speedup of each graphkiln engine over
the fastest baseline.

    compare.py resnet50 minilm/1x128
    compare.py --engines graphkiln,openvino:bf16,onnxruntime
    compare.py --engines graphkiln,onnxruntime --footprint
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import runpy
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from zoo import find_cases, load_feed

BURST_SECONDS = 0.25


def load_tool_module(name: str) -> SimpleNamespace:
    """Load the module `name` of `graphkiln.tools.common` without importing graphkiln.

    graphkiln's import time and memory must not count against the baseline runtimes.
    """
    package_directory = Path(importlib.util.find_spec("graphkiln").origin).parent
    return SimpleNamespace(**runpy.run_path(str(package_directory / "tools" / "common" / f"{name}.py")))


measurement, baseline_runtimes = load_tool_module("measurement"), load_tool_module("baseline_runtimes")


def load_graphkiln(path: Path, threads: int, precision: str):
    import graphkiln

    return graphkiln.load(path, precision=precision, threads=threads).run


LOADERS = {"graphkiln": load_graphkiln, **baseline_runtimes.LOADERS}


def run_worker(pipe, engine: str, path: Path, case: str, threads: int) -> None:
    """Load `path` in `engine` with `threads`, report its first run of `case` on `pipe`, then time each burst."""
    runtime, _, precision = engine.partition(":")
    feed = load_feed(path, case)
    try:
        start = time.perf_counter()
        run = LOADERS[runtime](path, threads, precision or "fp32")
        outputs = run(feed)
        first_result_seconds = time.perf_counter() - start
        error = measurement.compute_max_relative_error(outputs, np.load(path.parent / f"{case}.out.npz"))
        pipe.send({"first_s": first_result_seconds, "error": error})
    except Exception as exception:  # an engine's failure on a model is reported as its result
        pipe.send({"failed": baseline_runtimes.describe_failure(exception)})
        return
    while seconds := pipe.recv():
        pipe.send(statistics.median(measurement.time_runs(lambda: run(feed), seconds)) * 1e3)
    pipe.send(measurement.read_peak_rss_mb())


def compare_engines(path: Path, case: str, engines: list[str], threads: int, rounds: int) -> dict[str, dict]:
    """Return the timings, for each of `engines`, of `rounds` bursts of `case` of the model `path` on `threads`."""
    context = multiprocessing.get_context("spawn")
    results, pipes = {}, {}
    for engine in engines:
        if path.suffix not in baseline_runtimes.SUPPORTED_SUFFIXES.get(engine.partition(":")[0], [path.suffix]):
            continue
        parent_pipe, child_pipe = context.Pipe()
        context.Process(target=run_worker, args=(child_pipe, engine, path, case, threads), daemon=True).start()
        child_pipe.close()
        try:
            results[engine] = parent_pipe.recv()
        except EOFError:
            results[engine] = {"failed": "the worker process exited without a result"}
        if "failed" not in results[engine]:
            pipes[engine] = parent_pipe
    burst_medians: dict[str, list[float]] = {engine: [] for engine in pipes}
    for _ in range(rounds):
        for engine, pipe in pipes.items():
            time.sleep(measurement.COOLDOWN_SECONDS)
            pipe.send(BURST_SECONDS)
            burst_medians[engine].append(pipe.recv())
    for engine, pipe in pipes.items():
        pipe.send(0)
        results[engine] |= {"ms": statistics.median(burst_medians[engine]), "peak_mb": pipe.recv()}
    return results


def compute_speedups(results: dict[str, dict]) -> dict[str, float]:
    """Return the speedup of each graphkiln engine in `results` over the fastest baseline runtime."""
    latencies = {engine: result["ms"] for engine, result in results.items() if "ms" in result}
    baseline = [ms for engine, ms in latencies.items() if not engine.startswith("graphkiln")]
    return {name: min(baseline) / ms for name, ms in latencies.items() if baseline and name.startswith("graphkiln")}


def format_result(engine: str, result: dict, has_footprint: bool) -> str:
    if "failed" in result:
        return f"{engine} FAILED ({result['failed']})"
    footprint = f" first {result['first_s']:.2f}s peak {result['peak_mb']}MB" if has_footprint else ""
    return f"{engine} {result['ms']:.4g} ({result['error']:.0e}){footprint}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="MODEL[/CASE]")
    parser.add_argument("--engines", default="graphkiln,onnxruntime,openvino,litert")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--footprint", action="store_true", help="also show time to first result and peak memory")
    parser.add_argument("--json", type=Path, help="write all results to this file")
    arguments = parser.parse_args()

    table = {}
    for path, case in find_cases(arguments.cases):
        row = f"{path.parent.name}/{case}"
        table[row] = compare_engines(path, case, arguments.engines.split(","), arguments.threads, arguments.rounds)
        cells = [format_result(engine, result, arguments.footprint) for engine, result in table[row].items()]
        cells += [f"{engine} {speedup:.2f}x" for engine, speedup in compute_speedups(table[row]).items()]
        print(f"{row:24}", " | ".join(cells), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(table, indent=1))
    rows = [compute_speedups(results) for results in table.values()]
    for engine in sorted({engine for row in rows for engine in row}):
        speedups = [row[engine] for row in rows if engine in row]
        mean = statistics.geometric_mean(speedups)
        print(f"{engine}: geomean {mean:.2f}x, min {min(speedups):.2f}x, ran {len(speedups)} of {len(rows)} cases")


if __name__ == "__main__":
    main()
