"""Latency, memory and error measurements that are identical for every runtime.

This module imports nothing from graphkiln, so that a process can measure the footprint of a baseline alone.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A runtime's worker threads spin-wait after a run, and would compete for cores with the next runtime.
COOLDOWN_SECONDS = 0.15


def time_runs(run: Callable[[], object], seconds: float) -> list[float]:
    """Call `run` for about `seconds`, at least twice after one warm-up call, and return each duration in seconds."""
    run()
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations


def time_interleaved(
    runs: Mapping[str, Callable[[], object]], seconds: float, rounds: int, cooldown_seconds: float = COOLDOWN_SECONDS
) -> dict[str, list[float]]:
    """Time each of `runs` for `seconds` in total, in `rounds` interleaved repetitions `cooldown_seconds` apart.

    Return the durations by name. The functions alternate, so that a drift in the host's speed affects all equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(cooldown_seconds)
            durations[name] += time_runs(run, seconds / rounds)
    return durations


def read_peak_rss_mb() -> int:
    """Return the peak resident set size of this process in MiB.

    Unlike `ru_maxrss`, it excludes the parent's memory before `exec`.
    """
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


def compute_max_relative_error(outputs: Mapping[str, NDArray[Any]], expected: Mapping[str, NDArray[Any]]) -> float:
    """Return the maximum relative L2 error of `outputs` over the tensors in `expected`."""
    return max((compute_relative_error(outputs[name], array) for name, array in expected.items()), default=0.0)


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the relative L2 error of `actual` against `expected`; infinity if shapes or non-finite values differ."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        return math.inf
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    # `np.linalg.norm` would wake the BLAS threads, which then spin-wait during the timings.
    distance, norm = (math.sqrt(np.square(x).sum()) for x in (actual[finite] - expected[finite], expected[finite]))
    return distance / max(norm, 1e-30)
