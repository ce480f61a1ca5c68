import os
import subprocess
import sys
import textwrap

import onnx
import pytest


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def save_model(tmp_path):
    def write_model(model, name="model.onnx", **options):
        onnx.save(model, tmp_path / name, **options)
        return tmp_path / name

    return write_model


@pytest.fixture
def start_script(pytestconfig):
    """A function that starts a script with `graphkiln`, `np`, `sys` and `runtime.process_statistics` imported."""
    processes = []

    def start_process(script, *arguments, **options):
        prelude = "import sys, numpy as np, graphkiln\nfrom runtime.process_statistics import *\n"
        paths = os.pathsep.join(filter(None, [str(pytestconfig.rootpath / "tests"), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_script(start_script):
    """A function that runs a script, asserts exit status 0 and an empty stderr, and returns its stdout."""

    def run_process(*arguments):
        process = start_script(*arguments)
        stdout, stderr = process.communicate(timeout=600)
        assert (process.returncode, stderr) == (0, ""), stdout
        return stdout.strip()

    return run_process
