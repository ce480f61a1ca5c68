"""The `bench` tool: latency, kernel profiles and traces of a model, and timings of baseline runtimes."""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from graphkiln.loader import load
from graphkiln.runtime import KernelInfo, KernelProfile, Trace
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import arguments, atomic, measurement
from graphkiln.tools.common.baseline_runtimes import describe_failure, load_baseline
from graphkiln.tools.common.tensor_files import Tensors, read_feed
from graphkiln.tools.common.tensor_summary import TensorSummary, summarize_tensors
from graphkiln.tools.made_up_inputs import make_up_inputs

DEFAULT_SECONDS = 2.0
_INTERLEAVED_ROUND_COUNT = 4
_MAX_PROFILED_RUNS = 1000


@dataclass(frozen=True)
class Latency:
    """Latency statistics over `runs` runs."""

    runs: int
    median_ms: float
    p95_ms: float

    @classmethod
    def from_durations(cls, durations: Sequence[float]) -> Self:
        """Return the statistics of `durations`, which are in seconds."""
        median, p95 = np.percentile(durations, [50, 95]).tolist()
        return cls(len(durations), median * 1e3, p95 * 1e3)


@dataclass(frozen=True)
class KernelTime:
    """The time and throughput of one kernel launch, per run."""

    kernel: KernelInfo
    calls: float
    ms: float
    gflop_per_s: float
    gb_per_s: float

    @classmethod
    def from_profile(cls, profile: KernelProfile) -> Self:
        """Convert the totals in `profile` to milliseconds and rates."""
        nanoseconds = profile.seconds * 1e9 or math.inf  # a kernel in an untaken branch has zero time
        rates = profile.flops / nanoseconds, profile.bytes / nanoseconds
        return cls(profile.kernel, profile.calls, profile.seconds * 1e3, *rates)


@dataclass(frozen=True)
class BaselineTiming:
    """The timings of one baseline runtime, and the distance between its outputs and graphkiln's."""

    load_seconds: float
    latency: Latency
    #: The baseline's median latency divided by graphkiln's.
    speedup: float
    #: The relative L2 distance from the baseline's outputs; None if their shapes, NaNs or infinities differ.
    difference: float | None


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`, whose field names are the keys of `bench --json`."""

    cpu: str
    threads: int
    inputs: list[TensorSummary]
    load_seconds: float
    latency: Latency
    peak_mb: int
    profile: list[KernelTime]
    peers: dict[str, BaselineTiming]
    failed_peers: dict[str, str]


@ensure_large_stack
def bench(
    source: str | Path,
    inputs: Tensors | None = None,
    seconds: float = DEFAULT_SECONDS,
    profile: bool = False,
    against: Sequence[str] = (),
    trace: str | Path | None = None,
    **options: Unpack[arguments.LoadOptions],
) -> Benchmark:
    """Time `source` with `options`, and the runtimes `against`, on `inputs` for `seconds`, with `profile` and `trace`.

    The model and each baseline runtime run for about `seconds`. `inputs` default to synthetic inputs. `profile` also
    times each kernel. `trace` is the path for a Chrome trace of one run, and implies `profile`. `options` are those of
    `graphkiln.load`.
    """
    compile_options = arguments.create_compile_options(options)
    against = [against] if isinstance(against, str) else against
    arguments.check_non_negative("seconds", seconds)
    for name in against:
        arguments.check_baseline(name, compile_options.signature)
    source = arguments.resolve_model_path(source)
    start = time.perf_counter()
    model = load(source, **options)
    load_seconds = time.perf_counter() - start
    if trace is not None:
        atomic.check_output_path(arguments.list_model_files(source, model.external_files), Path(trace))
    feed = make_up_inputs(model) if inputs is None else read_feed(inputs, model)
    outputs = {name: array for name, array in model.run(feed).items() if name not in compile_options.keep}
    peak_mb = measurement.read_peak_rss_mb()  # before a baseline runtime allocates memory

    runs: dict[str, Callable[[], object]] = {"graphkiln": partial(model.run, feed)}
    loaded, failures = {}, {}
    for name in dict.fromkeys(against):
        try:
            start = time.perf_counter()
            run = partial(load_baseline(name, source, model.threads, compile_options.signature), feed)
            elapsed, expected = time.perf_counter() - start, run()
            distance = measurement.compute_max_relative_error(outputs, {key: expected[key] for key in outputs})
            loaded[name], runs[name] = (elapsed, distance if math.isfinite(distance) else None), run
        except Exception as error:  # a baseline that is missing or cannot run the model is reported in the result
            failures[name] = describe_failure(error)

    durations = measurement.time_interleaved(runs, seconds, _INTERLEAVED_ROUND_COUNT if loaded else 1)
    latency = Latency.from_durations(durations["graphkiln"])
    baselines = {}
    for name, (elapsed, difference) in loaded.items():
        other = Latency.from_durations(durations[name])
        baselines[name] = BaselineTiming(elapsed, other, other.median_ms / latency.median_ms, difference)

    kernels = []
    if profile or trace is not None:
        time.sleep(measurement.COOLDOWN_SECONDS)
        kernels = list(map(KernelTime.from_profile, model.profile(feed, min(latency.runs, _MAX_PROFILED_RUNS))))
    if trace is not None:
        _write_chrome_trace(Path(trace), model.trace(feed))
    summaries = summarize_tensors(feed)
    return Benchmark(model.cpu, model.threads, summaries, load_seconds, latency, peak_mb, kernels, baselines, failures)


def _write_chrome_trace(path: Path, trace: Trace) -> None:
    """Write `trace` to `path` in the Trace Event Format, which Perfetto and chrome://tracing read."""
    events = [_create_trace_event("run", "model", 0, trace.seconds, {"calls_left_out": trace.left_out})]
    for kernel, start, seconds, threads in trace.events:
        args = vars(kernel) | {"threads": threads}
        events.append(_create_trace_event(kernel.name, kernel.kind, start, seconds, args))
    with atomic.replace_file(path) as temporary_path:
        temporary_path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _create_trace_event(name: str, category: str, start: float, seconds: float, args: object) -> dict[str, Any]:
    microseconds = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
    return {"name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, **microseconds, "args": args}
