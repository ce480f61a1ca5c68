"""The `bench` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import Json, OptionalInputs, Source, add_load_options, split_names
from graphkiln.tools.bench import DEFAULT_SECONDS, KernelTime, Latency, bench
from graphkiln.tools.common.baseline_runtimes import LOADERS

_AGAINST_HELP = f"Baseline runtimes to time: {', '.join(LOADERS)}."


@add_load_options()
def benchmark_model(
    source: Source,
    inputs: OptionalInputs = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="The measurement time per runtime.")] = DEFAULT_SECONDS,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one run as a Chrome trace.")] = None,
    against: Annotated[list[str] | None, typer.Option(metavar="RUNTIME,...", help=_AGAINST_HELP)] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Measure the load time, latency and peak memory of MODEL."""
    result = bench(source, inputs, seconds, profile, split_names(against), trace, **options)
    if as_json:
        return terminal.print_json(result)
    terminal.print_tensors("input", result.inputs)
    if result.profile:
        _print_profile(result.profile)
    headers = ["load s", "median ms", "p95 ms", "runs"]
    rows = [["graphkiln", *_format_timings(result.load_seconds, result.latency)]]
    if result.peers:
        headers += ["time / graphkiln's", "output difference"]
    for name, timing in result.peers.items():
        difference = "mismatch" if timing.difference is None else f"{timing.difference:.0e}"
        rows.append([name, *_format_timings(timing.load_seconds, timing.latency), f"{timing.speedup:.2f}x", difference])
    terminal.print_table(("runtime", *headers), rows, headers)
    for name, reason in result.failed_peers.items():
        terminal.print_text(f"{name} failed: {reason}")
    return terminal.print_text(f"peak memory: {result.peak_mb} MB, threads: {result.threads}, cpu: {result.cpu}")


def _print_profile(profile: Sequence[KernelTime]) -> None:
    total_ms = sum(launch.ms for launch in profile) or 1.0
    headers, rows = ("ms", "share", "GFLOP/s", "GB/s"), []
    for x in profile:
        metrics = f"{x.ms:.5f}", f"{x.ms / total_ms:.1%}", f"{x.gflop_per_s:.1f}", f"{x.gb_per_s:.1f}"
        rows.append((*terminal.get_kernel_cells(x.kernel), *metrics, terminal.format_names(x.kernel.sources)))
    terminal.print_table((*terminal.KERNEL_HEADERS, *headers, "nodes"), rows, headers)


def _format_timings(load_seconds: float, latency: Latency) -> list[str]:
    return [f"{load_seconds:.3f}", f"{latency.median_ms:.4f}", f"{latency.p95_ms:.4f}", str(latency.runs)]
