"""Smoke tests of the benchmark scripts, on a zoo that contains only the example model."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from graphkiln.tools.common import baseline_runtimes


@pytest.fixture
def script_runner(pytestconfig, tmp_path, digits_path, digits_input_path):
    directory = tmp_path / "digits"
    directory.mkdir()
    shutil.copy(digits_path, directory / "model.onnx")
    shutil.copy(digits_input_path, directory / "ten.in.npz")
    np.savez(
        directory / "ten.out.npz",
        **baseline_runtimes.load_onnxruntime(digits_path, threads=1)(dict(np.load(digits_input_path))),
    )

    def run_script(name, *arguments):
        command = [sys.executable, pytestconfig.rootpath / "benchmarks" / name, *arguments]
        return subprocess.check_output(command, text=True, env=os.environ | {"ZOO": str(tmp_path)})

    return run_script


def test_comparison_checks_outputs_of_every_engine(script_runner, tmp_path):
    script_runner(
        "compare.py", "--engines", "graphkiln,onnxruntime", "--rounds", "1", "--json", tmp_path / "results.json"
    )
    results = json.loads((tmp_path / "results.json").read_text())["digits/ten"]
    assert {engine: result["error"] < 1e-4 for engine, result in results.items()} == dict.fromkeys(results, True)
    assert list(results) == ["graphkiln", "onnxruntime"]


def test_sweep_runs_selected_cases(script_runner):
    assert "1 timed, 0 failed" in script_runner("sweep.py", "scale-relu6-middle/7x", "--seconds", "0")


def test_flop_count_scales_linearly_with_batch(script_runner):
    assert "GFLOP (10.0x)" in script_runner("scaling.py", "tenfold", "--seconds", "0")


def test_dynamic_and_static_shapes_give_same_outputs(script_runner):
    assert float(script_runner("scaling.py", "static", "--seconds", "0").split("difference")[1]) < 1e-5


def test_scale_benchmark_reports_each_axis_and_dtype(script_runner):
    assert script_runner("half_scale.py", "--megabytes", "1", "--seconds", "0").count("%") == 6
