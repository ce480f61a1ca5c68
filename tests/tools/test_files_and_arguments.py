"""Tests of the file and argument handling that all tools share."""

import functools

import numpy as np
import onnx
import pytest

from graphkiln import GraphkilnError
from graphkiln.tools.bench import bench
from graphkiln.tools.convert import convert
from graphkiln.tools.page import write_page
from graphkiln.tools.run import run
from graphkiln.tools.verify import verify

WRITING_COMMANDS = [["inspect", "--html"], ["bench", "--seconds", 0, "--trace"], ["run", "--input", "{}", "--output"]]


@pytest.mark.parametrize("arguments", WRITING_COMMANDS, ids=lambda arguments: arguments[0])
@pytest.mark.parametrize("name", ["model.onnx", "model.data"])
def test_commands_never_overwrite_model_files(cli, digits_path, digits_input_path, tmp_path, arguments, name):
    onnx.save(
        onnx.load(digits_path), model := tmp_path / "model.onnx", save_as_external_data=True, location="model.data"
    )
    content = (tmp_path / name).read_bytes()
    assert "a file of the source model" in cli.expect_error(
        *(digits_input_path if x == "{}" else x for x in arguments), tmp_path / name, model
    )
    assert (tmp_path / name).read_bytes() == content


def test_output_in_symlink_loop_is_rejected(cli, digits_path, digits_input_path, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "cannot write" in cli.expect_error(
        "run", digits_path, "--input", digits_input_path, "--output", tmp_path / "loop" / "out.npz"
    )


def test_tools_reject_in_memory_model(digits_path, tmp_path):
    writers = (functools.partial(run, inputs={}), convert, write_page)
    for tool in (bench, verify, *(functools.partial(writer, output=tmp_path / "out.kiln") for writer in writers)):
        with pytest.raises(GraphkilnError, match="source must be a path, got bytes"):
            tool(digits_path.read_bytes())


@pytest.mark.parametrize(
    "inputs", [None, np.zeros((1, 1, 8, 8), np.float32), [np.zeros(1)]], ids=lambda x: type(x).__name__
)
def test_run_rejects_inputs_that_are_not_dict_or_paths(digits_path, output_path, inputs):
    with pytest.raises(GraphkilnError, match="a dict of tensors, a path or a list of paths"):
        run(digits_path, inputs, output_path)


@pytest.mark.parametrize("keep", ["images", np.array(["images"]), {"images": 0}.keys()], ids=lambda x: type(x).__name__)
def test_tools_normalize_load_options_identically(digits_path, tmp_path, keep):
    options = {"keep": keep, "shapes": {"images": np.array([2, 1, 8, 8])}}
    assert [x.name for x in verify(digits_path, **options).outputs] == ["probabilities", "images"]
    assert [x.shape for x in convert(digits_path, tmp_path / "out.kiln", **options).outputs] == [(2, 10), (2, 1, 8, 8)]
