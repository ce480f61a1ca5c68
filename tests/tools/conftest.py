"""Fixtures for end-to-end tests: model files in a temporary directory, and the command line."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
import pytest

from graphkiln.cli import main


@dataclass(frozen=True)
class CommandResult:
    """The exit status, standard output and standard error of a command."""

    status: int
    out: str
    err: str


class CliRunner:
    """An in-process runner for the command line that captures its output."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run_command(self, *arguments):
        """Run the command in `arguments` and return its `CommandResult`."""
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *self._capsys.readouterr())

    def expect_success(self, *arguments):
        """Run the command in `arguments`, assert that it succeeds, and return its standard output."""
        result = self.run_command(*arguments)
        assert (result.status, result.err) == (0, "")
        return result.out

    def expect_error(self, *arguments, status=1):
        """Run the command in `arguments`, assert that it exits with `status`, and return its error message."""
        result = self.run_command(*arguments)
        assert (result.status, result.out) == (status, "")
        assert result.err.startswith("error: ")
        return result.err


@pytest.fixture
def cli(capsys):
    return CliRunner(capsys)


@pytest.fixture
def model_file(tmp_path):
    """Return a function that saves a graph in ONNX's text syntax and returns the path.

    Its parameter `rename` maps tensor and node names to strings that the syntax cannot express.
    """
    indices = count()

    def save_model(graph, rename=None):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "custom": 1]> model {graph}')
        rename = rename or {}
        for proto in (*model.graph.input, *model.graph.output, *model.graph.node):
            proto.name = rename.get(proto.name, proto.name)
        for names in (side for node in model.graph.node for side in (node.input, node.output)):
            names[:] = [rename.get(name, name) for name in names]
        path = tmp_path / f"model{next(indices)}.onnx"
        onnx.save(model, path)
        return path

    return save_model


@pytest.fixture
def npz_file(tmp_path):
    """Return a function that saves a dict of arrays as an `.npz` file and returns the path."""
    indices = count()

    def save_arrays(arrays):
        path = tmp_path / f"in{next(indices)}.npz"
        np.savez(path, **arrays)
        return path

    return save_arrays


@pytest.fixture
def digits_path(pytestconfig):
    return pytestconfig.rootpath / "examples" / "digits.onnx"


@pytest.fixture
def digits_input_path(digits_path):
    return digits_path.with_suffix(".in.npz")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.npz"
