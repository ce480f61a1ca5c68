#!/usr/bin/env python
"""Measure how graphkiln's latency and memory depend on the input shape, on the zoo.

    scaling.py static resnet50/b1 minilm    latency with dynamic shapes, divided by that with static shapes
    scaling.py tenfold minilm/1x128         ten times the batch size, then the length, relative to the original case

For `tenfold`, each shape runs in a new process with a warm cache. If a model rejects the larger input, for example
because it exceeds the position embeddings, the row shows the error.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from zoo import Feed, find_cases, load_feed

import graphkiln
from graphkiln.tools.common import measurement

TILE_FACTOR = 10


@dataclass(frozen=True)
class Cost:
    ms: float
    gflop: float
    peak_mb: int


def compare_static_shapes(path: Path, feed: Feed, threads: int | None, seconds: float) -> list[str]:
    """Return a report row of dynamic against static shapes for `path` on `feed`, timed on `threads` for `seconds`."""
    shapes = {"dynamic": None, "static": {name: array.shape for name, array in feed.items()}}
    runs = {name: partial(graphkiln.load(path, threads=threads, shapes=s).run, feed) for name, s in shapes.items()}
    error = measurement.compute_max_relative_error(runs["dynamic"](), runs["static"]())
    durations = measurement.time_interleaved(runs, seconds, rounds=5)
    dynamic, static = (statistics.median(durations[name]) * 1e3 for name in runs)
    return [f"dynamic {dynamic:.4g} ms | static {static:.4g} ms | {dynamic / static:.3f}x | difference {error:.0e}"]


def measure_cost(path: Path, feed: Feed, threads: int | None, seconds: float) -> Cost:
    model = graphkiln.load(path, threads=threads)
    ms = statistics.median(measurement.time_runs(partial(model.run, feed), seconds)) * 1e3
    peak_mb = measurement.read_peak_rss_mb()
    return Cost(ms, sum(kernel.flops for kernel in model.profile(feed, 1)) / 1e9, peak_mb)


def measure_cost_in_subprocess(*arguments) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_cost, *arguments).result()


def create_tiled_feeds(inputs, feed: Feed) -> dict[str, Feed]:
    """Return `feed` tiled along the batch axis and along the length axis, for each that is dynamic in `inputs`.

    The batch axis is the first_dim input's first_dim axis. The length axis is each input's last other dynamic axis.
    """
    first_dim = inputs[0].shape[0]
    batch = {first_dim} if isinstance(first_dim, str) else set()
    dynamic_dims = ([dim for dim in x.shape if isinstance(dim, str) and dim not in batch] for x in inputs)
    length = {dims[-1] for dims in dynamic_dims if dims}
    return {
        axis: {x.name: np.tile(feed[x.name], [TILE_FACTOR if dim in symbols else 1 for dim in x.shape]) for x in inputs}
        for axis, symbols in (("batch", batch), ("length", length))
        if symbols
    }


def compare_tenfold_inputs(path: Path, feed: Feed, threads: int | None, seconds: float) -> list[str]:
    """Return report rows for the model `path` on `feed` and on its tiled variants, timed on `threads` for `seconds`.

    `feed` is tiled along each dynamic axis.
    """
    inputs = graphkiln.load(path).inputs  # also warms the cache, so that peak memory excludes compilation
    original = measure_cost_in_subprocess(path, feed, threads, seconds)
    rows = [f"original   {original.ms:.4g} ms | {original.gflop:.3g} GFLOP | peak {original.peak_mb} MB"]
    for axis, tiled_feed in create_tiled_feeds(inputs, feed).items():
        try:
            tiled = measure_cost_in_subprocess(path, tiled_feed, threads, seconds)
            summary = (
                f"{tiled.ms:.4g} ms ({tiled.ms / original.ms:.1f}x) | "
                f"{tiled.gflop:.3g} GFLOP ({tiled.gflop / original.gflop:.1f}x) | "
                f"peak {tiled.peak_mb} MB ({tiled.peak_mb - original.peak_mb:+} MB)"
            )
        except graphkiln.GraphkilnError as error:
            summary = f"rejected: {error}"
        rows.append(f"{f'{TILE_FACTOR}x {axis}':10} {summary}")
    return rows


def main() -> None:
    experiments = {"static": compare_static_shapes, "tenfold": compare_tenfold_inputs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("cases", nargs="*", metavar="MODEL[/CASE]")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each variant")
    arguments = parser.parse_args()

    for path, case in find_cases(arguments.cases):
        feed = load_feed(path, case)
        try:
            rows = experiments[arguments.experiment](path, feed, arguments.threads, arguments.seconds)
        except graphkiln.GraphkilnError as error:
            rows = [f"FAILED ({error})"]
        for row in rows:
            print(f"{f'{path.parent.name}/{case}':24} {row}", flush=True)


if __name__ == "__main__":
    main()
