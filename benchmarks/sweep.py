#!/usr/bin/env python
"""Compare single operators and short chains with ONNX Runtime, to find slow cases that whole models do not show.

A row shows median microseconds, the relative L2 distance between the two results, and graphkiln's speedup over ONNX
Runtime. Rows are sorted by descending speedup. The exit status is 1 if a case fails or its results differ.

    sweep.py
    sweep.py large-
    sweep.py conv-depthwise softmax --threads 1
"""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
from rich.console import Console
from rich.progress import Progress
from sweep_cases import CASES, Case

import graphkiln
from graphkiln.tools.common import baseline_runtimes, measurement

ROUND_COUNT = 3
COOLDOWN_SECONDS = 0.06


@dataclass(frozen=True)
class Result:
    graphkiln_us: float
    baseline_us: float
    error: float

    @property
    def speedup(self) -> float:
        return self.baseline_us / self.graphkiln_us


def benchmark_case(case: Case, threads: int, seconds: float) -> Result:
    model, feed = case.build_model()
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        run_graphkiln = partial(graphkiln.load(file.name, threads=threads).run, feed)
        run_baseline = partial(baseline_runtimes.load_onnxruntime(Path(file.name), threads), feed)
    error = measurement.compute_max_relative_error(run_graphkiln(), run_baseline())
    durations = measurement.time_interleaved(
        {"graphkiln": run_graphkiln, "onnxruntime": run_baseline}, seconds, ROUND_COUNT, COOLDOWN_SECONDS
    )
    return Result(*(statistics.median(each) * 1e6 for each in durations.values()), error)


def print_report(results: dict[str, Result], failures: dict[str, str]) -> None:
    print(f"{'case':52} {'graphkiln':>10} {'ort':>10} {'error':>6} {'speedup':>7}")
    for name, result in sorted(results.items(), key=lambda item: -item[1].speedup):
        latencies = f"{result.graphkiln_us:10.1f} {result.baseline_us:10.1f}"
        print(f"{name:52} {latencies} {result.error:6.0e} {result.speedup:6.2f}x")
    for name, reason in failures.items():
        print(f"{name:52} FAILED ({reason})")
    if speedups := [result.speedup for result in results.values()]:
        mean = statistics.geometric_mean(speedups)
        print(f"geomean {mean:.2f}x, min {min(speedups):.2f}x, {len(speedups)} timed, {len(failures)} failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("substrings", nargs="*", metavar="SUBSTRING", help="select the cases whose names contain one")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=0.09, help="how long to time each engine on a case")
    parser.add_argument("--list", action="store_true", help="only print the names of the cases")
    arguments = parser.parse_args()

    cases = [case for case in CASES if any(text in case.name for text in arguments.substrings or [""])]
    if not cases:
        parser.error(f"no case name contains any of {arguments.substrings}: see --list")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    results, failures = {}, {}
    # Automatic refresh would run in a background thread and disturb the timings.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for index, case in enumerate(cases):
            progress.update(task, description=case.name, completed=index, refresh=True)
            try:
                results[case.name] = result = benchmark_case(case, arguments.threads, arguments.seconds)
                if result.error > case.tolerance:
                    failures[case.name] = f"error {result.error:.0e} exceeds tolerance {case.tolerance:.0e}"
            except Exception as error:  # one broken case must not hide the others
                failures[case.name] = baseline_runtimes.describe_failure(error)
    print_report(results, failures)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
