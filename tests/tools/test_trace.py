"""Tests of the Chrome trace that `bench --trace` records."""

import itertools
import json

import numpy as np

import graphkiln
from graphkiln.abi import MAX_TRACE_EVENTS

LOOP = """
    (float[3] x, int64 count) => (float[3] y) {
        z = Loop(count, , x) <body = body (i, c, a) => (c, b) { [sine] b = Sin(a) }>
        [last] y = Exp(z)
    }
"""


def test_trace_has_one_event_per_loop_iteration(cli, model_file, npz_file, tmp_path):
    path, feed = tmp_path / "trace.json", npz_file({"x": np.ones(3, np.float32), "count": np.array(5)})
    cli.expect_success("bench", model_file(LOOP), "--input", feed, "--seconds", 0, "--trace", path)
    run, *events = json.loads(path.read_text())["traceEvents"]
    assert [name for event in events for name in event["args"]["sources"]] == [*["sine"] * 5, "last"]
    assert {(event["ph"], event["args"]["threads"]) for event in events} == {("X", 1)}
    timestamps = [0, *(round(t, 3) for x in events for t in (x["ts"], x["ts"] + x["dur"])), run["dur"]]
    assert all(earlier <= later for earlier, later in itertools.pairwise(timestamps))
    assert timestamps[1] > 0


def test_trace_is_truncated_at_event_limit(model_file):
    model, feed = graphkiln.load(model_file(LOOP)), {"x": [1, 2, 3], "count": MAX_TRACE_EVENTS}
    trace, calls = model.trace(feed), sum(launch.calls for launch in model.profile(feed, 1))
    assert (len(trace.events), trace.left_out) == (MAX_TRACE_EVENTS, calls - MAX_TRACE_EVENTS)
