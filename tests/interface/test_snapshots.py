"""Snapshot tests of the names that files, models or programs depend on, which a rename must not change."""

import dataclasses
import difflib
import json
import re

import pytest
from interface.public_names import DIGITS, JSON_FUNCTIONS, ROOT, get_commands, get_result_type
from interface.update import GENERATORS, SNAPSHOT_DIRECTORY

from graphkiln.cli import main


def read_snapshot(file_name):
    return (SNAPSHOT_DIRECTORY / file_name).read_text().splitlines()


@pytest.mark.parametrize("file_name", GENERATORS)
def test_names_match_snapshot(file_name):
    expected, actual = read_snapshot(file_name), list(GENERATORS[file_name]())
    diff = "\n".join(difflib.unified_diff(expected, actual, file_name, "actual", n=1, lineterm=""))
    assert not diff, f"{diff}\nIf this change is intended, run: PYTHONPATH=tests python -m interface.update"


def test_every_documented_python_path_is_in_snapshot():
    manual = "\n".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    documented = set(re.findall(r"(?<![\w/.])graphkiln(?:\.\w+)+", manual))
    for module, names in re.findall(r"^from (graphkiln\S*) import (.+)", manual, re.M):
        documented |= {f"{module}.{name}" for name in names.split(", ")}
    assert "graphkiln.load" in documented
    paths = {re.match(r"[\w.]+", line)[0] for line in read_snapshot("python_api.txt")}
    assert documented - paths - {path.rpartition(".")[0] for path in paths} == set()


def test_every_json_command_is_in_snapshot():
    commands = {name for name, command in get_commands().items() if any("--json" in x.opts for x in command.params)}
    assert commands == JSON_FUNCTIONS.keys()


@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", DIGITS, "--seconds", "0.01"],
        ["cache"],
        ["convert", DIGITS, "output.kiln"],
        ["export", DIGITS, "output"],
        ["inspect", DIGITS],
        ["quantize", DIGITS, "output.kiln", "--mode", "weight"],
        ["verify", DIGITS],
    ],
    ids=lambda arguments: arguments[0],
)
def test_printed_json_has_keys_of_result_type(arguments, tmp_path, monkeypatch, capsys):
    """Check that the command in `arguments` prints the keys of its result type, from which the snapshot is derived."""
    monkeypatch.chdir(tmp_path)
    assert main([*map(str, arguments), "--json"]) == 0
    expected = [field.name for field in dataclasses.fields(get_result_type(arguments[0]))]
    assert list(json.loads(capsys.readouterr().out)) == expected
