"""Helpers that export a graph, build its example program with `make`, and run it."""

import platform
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

from graphkiln.ir import Graph, Input
from graphkiln.serialization.writer import write_model
from graphkiln.tools.export import export, exporter

STRICT_CFLAGS = "-O1 -std=c99 -Wall -Wextra -pedantic -Werror"
AARCH64_TRIPLE = "aarch64-linux-gnu"
_IS_AARCH64_HOST = platform.machine() == "aarch64"


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}; .ci/run names the Debian packages")


requires_c_compiler = require_programs("make", "cc")
requires_aarch64_toolchain = require_programs(
    "make", "cc" if _IS_AARCH64_HOST else f"{AARCH64_TRIPLE}-gcc", "qemu-aarch64"
)


def get_arm_emulator(cpu):
    return ["qemu-aarch64", "-L", f"/usr/{AARCH64_TRIPLE}", "-cpu", cpu]


def trace_graph(function, *types):
    """Return the graph of `function` applied to inputs of `types`, which are pairs of a dtype and a shape."""
    inputs = [Input(f"x{n}", np.dtype(dtype), tuple(shape))() for n, (dtype, shape) in enumerate(types)]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return Graph(inputs, outputs, output_names=[f"y{n}" for n in range(len(outputs))])


def run_command(*command, directory):
    return subprocess.run(
        list(map(str, command)), cwd=directory, capture_output=True, text=True, timeout=300, check=False
    )


def check_output(*command, directory):
    """Run `command` in `directory`, assert that it succeeds, and return its stdout."""
    result = run_command(*command, directory=directory)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def export_graph(source, directory, **options):
    """Export `source`, a `Graph` or anything that `export` accepts, into `directory` with `options`."""
    if isinstance(source, Graph):
        write_model(source, path := directory.with_suffix(".kiln"))
        source = path
    return export(source, directory, **options)


def export_for_target(graph, directory, target, **options):
    """Export `graph` into `directory` with `options` for the `Target` `target`, which may force a microkernel."""
    with mock.patch.object(exporter, "get_cross_target", return_value=target):
        return export_graph(graph, directory, **options)


class ExampleProgram:
    """The program `main`, built in a directory that `export` wrote."""

    def __init__(self, directory, emulator=()):
        self.directory, self._emulator = directory, emulator
        check_output("make", f"CFLAGS={STRICT_CFLAGS}", directory=directory)

    def _run_main(self, *arrays, options=("-t", 2)):
        for n, array in enumerate(arrays):
            np.save(self.directory / f"in{n}.npy", array)
        files = (f"in{n}.npy" for n in range(len(arrays)))
        return run_command(*self._emulator, "./main", "-o", "out", *options, *files, directory=self.directory)

    def run_model(self, *arrays, **options):
        result = self._run_main(*arrays, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return [np.load(self.directory / f"out{n}.npy") for n in range(len(list(self.directory.glob("out*.npy"))))]

    def capture_error(self, *arrays, **options):
        result = self._run_main(*arrays, **options)
        assert result.returncode == 1
        return result.stderr
