"""Per-launch timings that the generated code records: medians over several runs, or the trace of one run."""

import time
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from graphkiln.abi import MAX_TRACE_EVENTS, ContextField, ProfileCounters, TraceEvent
from graphkiln.errors import GraphkilnError
from graphkiln.program import KernelInfo
from graphkiln.runtime.context import Array, ExecutionContext

_MAX_PROFILE_RUNS = 100_000


@dataclass(frozen=True)
class KernelProfile:
    """The cost of one launch in one run, summed over all iterations of an enclosing loop."""

    kernel: KernelInfo
    seconds: float
    calls: int
    flops: int
    bytes: int


class Event(NamedTuple):
    """One call of a kernel. `start` is in seconds since the beginning of the run."""

    kernel: KernelInfo
    start: float
    seconds: float
    #: The number of threads that its tasks were distributed to.
    threads: int


@dataclass(frozen=True)
class Trace:
    """The duration of one run, and its kernel calls in order."""

    seconds: float
    events: list[Event]
    #: The number of calls after the first `MAX_TRACE_EVENTS`, which are not recorded.
    left_out: int


def profile_kernels(context: ExecutionContext, feed: dict[str, Array], runs: int) -> list[KernelProfile]:
    """Run `feed` `runs` times in `context`, and return the median counters of each launch."""
    if not isinstance(runs, Integral) or not 1 <= runs <= _MAX_PROFILE_RUNS:
        raise GraphkilnError(f"runs must be an integer from 1 to {_MAX_PROFILE_RUNS}, not {runs!r}")
    kernels = context.linked.program.kernels
    counters = np.zeros((runs, len(kernels), ProfileCounters.WORD_COUNT), np.int64)
    for run_counters in counters:
        context.words[ContextField.PROFILE] = run_counters.ctypes.data
        context.run_model(feed)
    medians = map(ProfileCounters, np.median(counters, axis=0).tolist())
    totals = ((x.nanoseconds / 1e9, int(x.calls), int(x.flops), int(x.bytes)) for x in medians)
    return [KernelProfile(kernel, *total) for kernel, total in zip(kernels, totals, strict=True)]


def trace_run(context: ExecutionContext, feed: dict[str, Array]) -> Trace:
    """Run `feed` once in `context`, and return the start and duration of each kernel call."""
    log = np.full(1 + MAX_TRACE_EVENTS * TraceEvent.WORD_COUNT, 0, np.int64)  # `zeros` would page-fault during the run
    context.words[ContextField.TRACE] = log.ctypes.data
    start_ns = time.monotonic_ns()  # the clock that the generated code reads
    context.run_model(feed)
    end_ns, call_count, kernels = time.monotonic_ns(), int(log[0]), context.linked.program.kernels
    events = [
        Event(kernels[x.launch_index], (x.start_ns - start_ns) / 1e9, (x.end_ns - x.start_ns) / 1e9, x.thread_count)
        for x in map(TraceEvent, log[1:].reshape(-1, TraceEvent.WORD_COUNT)[:call_count].tolist())
    ]
    return Trace((end_ns - start_ns) / 1e9, events, call_count - len(events))
