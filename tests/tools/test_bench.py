"""Tests of the `bench` command and of its measurement functions."""

import json
import math
import sys

import numpy as np
import pytest

from graphkiln.runtime import KernelProfile
from graphkiln.tools.bench import KernelTime, Latency
from graphkiln.tools.common import measurement

ZERO_SECONDS = ("--seconds", 0)


def test_json_reports_inputs_and_consistent_metrics(cli, digits_path, digits_input_path):
    report = json.loads(
        cli.expect_success("bench", digits_path, "--input", digits_input_path, "--threads", 2, "--json", *ZERO_SECONDS)
    )
    assert report["inputs"] == [{"name": "images", "dtype": "float32", "shape": [10, 1, 8, 8]}]
    assert report["threads"] == 2
    assert 0 < report["latency"]["median_ms"] <= report["latency"]["p95_ms"]
    assert report["load_seconds"] > 0
    assert 0 < report["peak_mb"] <= measurement.read_peak_rss_mb()


def test_shape_option_sets_synthetic_input_shape(cli, digits_path):
    assert "(5, 1, 8, 8)" in cli.expect_success("bench", digits_path, "--shape", "images=5,1,8,8", *ZERO_SECONDS)


def test_profile_lists_every_kernel_with_flop_count(cli, model_file):
    model = model_file("(float[30, 40] a, float[40, 50] b) => (float[30, 50] y) { [product] y = MatMul(a, b) }")
    profile = json.loads(cli.expect_success("bench", model, "--profile", "--json", *ZERO_SECONDS))["profile"]
    assert [row["kernel"] for row in profile] == json.loads(cli.expect_success("inspect", model, "--json"))["kernels"]
    assert sum(row["gflop_per_s"] * row["ms"] * 1e6 for row in profile) == pytest.approx(2 * 30 * 40 * 50, rel=0.05)
    table = cli.expect_success("bench", model, "--profile", *ZERO_SECONDS)
    assert all(word in table for word in ("GFLOP/s", "GB/s", "product"))


def test_baseline_receives_same_inputs(cli, digits_path):
    report = json.loads(cli.expect_success("bench", digits_path, "--against", "onnxruntime", "--json", *ZERO_SECONDS))
    baseline = report["peers"]["onnxruntime"]
    assert baseline["difference"] < 1e-4
    assert baseline["speedup"] == pytest.approx(baseline["latency"]["median_ms"] / report["latency"]["median_ms"])


def test_missing_baseline_does_not_abort_other_baselines(cli, digits_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    stdout = cli.expect_success("bench", digits_path, "--against", "openvino,onnxruntime", *ZERO_SECONDS)
    assert "openvino failed: it is not installed (pip install openvino)" in stdout
    assert any(line.startswith("onnxruntime  ") for line in stdout.splitlines())


def test_baseline_comparison_ignores_kept_tensors(cli, model_file):
    model = model_file("(float[n] x) => (float[n] y) { inner = Neg(x) y = Relu(inner) }")
    report = json.loads(
        cli.expect_success("bench", model, "--keep", "inner", "--against", "onnxruntime", "--json", *ZERO_SECONDS)
    )
    assert report["peers"]["onnxruntime"]["difference"] == 0


def test_unknown_baseline_error_lists_choices(cli, digits_path):
    assert "onnxruntime" in cli.expect_error("bench", digits_path, "--against", "unknown-runtime")


@pytest.mark.parametrize("seconds", ["-1", "inf", "nan"])
def test_seconds_must_be_finite_and_non_negative(cli, digits_path, seconds):
    assert "seconds" in cli.expect_error("bench", digits_path, "--seconds", seconds)


def test_latency_is_in_milliseconds():
    latency = Latency.from_durations(np.arange(101) / 1e3)
    assert (latency.runs, latency.median_ms, latency.p95_ms) == pytest.approx((101, 50, 95))


def test_unexecuted_kernel_has_zero_throughput():
    launch = KernelTime.from_profile(KernelProfile(kernel=None, seconds=0, calls=0, flops=0, bytes=0))
    assert (launch.ms, launch.gflop_per_s, launch.gb_per_s) == (0, 0, 0)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], 0),
        ([np.nan, 1], [1, 1], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([[1, 2]], [1, 2], math.inf),
        ([], [], 0),
    ],
)
def test_max_relative_error_detects_nan_and_shape_mismatch(actual, expected, error):
    assert measurement.compute_max_relative_error({"y": np.array(actual)}, {"y": np.array(expected)}) == pytest.approx(
        error
    )
