"""Tests that names from a model are printed as literal text, not as markup or escape sequences."""

import json

import numpy as np
import pytest

NAME = "[bold]a[/nothing] :smile: \x1b]0;title\x07\x9b2J\r\u202e"
ESCAPED_NAME = r"[bold]a[/nothing] :smile: \x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def model_path(model_file):
    graph = "(float[3] x) => (float[3] y) { [node] y = Neg(x) }"
    return model_file(graph, rename={"x": NAME, "y": f"{NAME} out", "node": f"{NAME} node"})


def is_printable(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", [["inspect"], ["bench", "--profile", "--seconds", 0]], ids=str)
def test_tables_escape_names(cli, model_path, command):
    stdout = cli.expect_success(*command, model_path)
    assert f"{ESCAPED_NAME} node" in stdout
    assert is_printable(stdout)


def test_run_escapes_names(cli, model_path, npz_file, output_path):
    stdout = cli.expect_success(
        "run", model_path, "--input", npz_file({NAME: np.zeros(3, np.float32)}), "--output", output_path
    )
    assert f"{ESCAPED_NAME} out" in stdout


def test_graph_dumps_and_errors_escape_names(cli, model_path, npz_file):
    for stdout in (
        cli.expect_success("inspect", model_path, "--graph-after", "import"),
        cli.expect_error("bench", model_path, "--input", npz_file({})),
    ):
        assert ESCAPED_NAME in stdout
        assert is_printable(stdout)


def test_json_preserves_names_exactly(cli, model_path):
    stdout = cli.expect_success("inspect", model_path, "--json")
    assert json.loads(stdout)["inputs"][0]["name"] == NAME
    assert is_printable(stdout)
