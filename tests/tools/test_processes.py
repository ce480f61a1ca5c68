"""Tests that need a subprocess: entry points, imported modules, and the code blocks of the documentation."""

import re
import subprocess
import sys

import pytest

import graphkiln

COMPILER_MODULES = {
    "onnx",
    "pygraphviz",
    "graphkiln.session",
    *(f"graphkiln.{part}" for part in ("compiler", "ir", "frontends", "passes", "lowering", "schedule", "codegen")),
}


@pytest.fixture
def python_runner(pytestconfig):
    def run_python(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=pytestconfig.rootpath)

    return run_python


def test_error_exits_without_traceback(python_runner):
    process = python_runner("-m", "graphkiln", "inspect", "absent.onnx")
    assert process.returncode == 1
    assert re.fullmatch(r"error: .*absent\.onnx.*\n", process.stderr)


def test_no_arguments_prints_help(cli):
    stdout = cli.expect_success()
    assert all(command in stdout for command in ("run", "bench", "inspect", "passes"))


def test_version_option_prints_version(cli):
    assert cli.expect_success("--version") == f"graphkiln {graphkiln.__version__}\n"


def test_stdout_write_failure_is_reported():
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(
            [sys.executable, "-m", "graphkiln", "cache"], stdout=full_device, stderr=subprocess.PIPE
        )
    assert process.returncode != 0
    assert process.stderr.startswith(b"error: ")


def test_cache_hit_imports_neither_onnx_nor_compiler(python_runner, digits_path, digits_input_path, output_path):
    graphkiln.load(digits_path)
    process = python_runner(
        "-X", "importtime", "-m", "graphkiln", "run", digits_path, "--input", digits_input_path, "--output", output_path
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "graphkiln.runtime" in imported
    assert not imported & COMPILER_MODULES


def test_example_script_classifies_digits(python_runner):
    process = python_runner("examples/read_digits.py")
    assert re.findall(r"(\d) \d+%", process.stdout) == list("0123456789"), process.stderr


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/serving.md", "docs/guide.md", "docs/contributing.md"]
)
def test_documentation_code_blocks_run(python_runner, pytestconfig, page):
    blocks = re.findall(r"^```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(), re.S | re.M)
    process = python_runner("-c", "\n".join(blocks))
    assert process.returncode == 0, process.stderr
    assert process.stdout
