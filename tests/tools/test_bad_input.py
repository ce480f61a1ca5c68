"""Tests of invalid models, inputs and options: each raises `GraphkilnError`, and the CLI prints the same message."""

import zipfile

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError

LOOKUP = """
    (float[rows, 3] table, float[rows, 3] offsets, int64[n] ids) => (float[n, 3] y)
    { sums = Add(table, offsets) [lookup] y = Gather(sums, ids) }
"""
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
VALID_FEED = {"table": TABLE, "offsets": 10 * TABLE, "ids": np.int64([3, 0, -2])}
EXPECTED = 11 * TABLE[VALID_FEED["ids"]]


def get_error_message(function, *arguments, **options):
    with pytest.raises(GraphkilnError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def has_substrings(message, *substrings):
    return all(substring in message for substring in substrings)


INVALID_FILES = {
    "missing": lambda path, content: None,
    "directory": lambda path, content: path.mkdir(),
    "empty": lambda path, content: path.touch(),
    "truncated": lambda path, content: path.write_bytes(content[: len(content) // 2]),
    "text": lambda path, content: path.write_text("<html>Not found</html>\n"),
    "archive": lambda path, content: zipfile.ZipFile(path, "w").close(),
    "noise": lambda path, content: path.write_bytes(np.random.default_rng(0).bytes(4096)),
}


@pytest.mark.parametrize("create_file", INVALID_FILES.values(), ids=INVALID_FILES)
def test_load_error_names_invalid_model_file(cli, digits_path, digits_input_path, tmp_path, output_path, create_file):
    path = tmp_path / "invalid.onnx"
    create_file(path, digits_path.read_bytes())
    assert "invalid.onnx" in get_error_message(graphkiln.load, path)
    for command in (
        ["run", "--input", digits_input_path, "--output", output_path], ["bench"], ["inspect"],
        ["inspect", "--graph-after", "import"], ["inspect", "--assembly", "k"],
    ):  # fmt: skip
        assert "invalid.onnx" in cli.expect_error(*command, path)


@pytest.mark.parametrize("source", [b"", b"not a model", None, 7, onnx.ModelProto(), "nul\0.onnx"], ids=repr)
def test_load_rejects_invalid_source(source):
    assert get_error_message(graphkiln.load, source)


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(bytes(8))])
def test_load_detects_missing_external_data_with_warm_cache(digits_path, tmp_path, corrupt_file):
    path = tmp_path / "split.onnx"
    onnx.save(onnx.load(digits_path), path, save_as_external_data=True, location="weights.bin")
    graphkiln.load(path)
    corrupt_file(tmp_path / "weights.bin")
    assert "weights.bin" in get_error_message(graphkiln.load, path)


def test_error_lists_all_unsupported_operators(cli, model_file):
    model = model_file("(float[3] x) => (y) { a = custom.OpA(x) b = Relu(a) c = custom.OpB(b) y = OpC(c) }")
    assert has_substrings(get_error_message(graphkiln.load, model), "OpA", "OpB", "OpC")
    assert has_substrings(cli.expect_error("inspect", model), "OpA", "OpB", "OpC")


INVALID_FEEDS = {
    "missing": ({"table": TABLE, "ids": VALID_FEED["ids"]}, ["offsets"]),
    "unknown": (VALID_FEED | {"unknown_name": TABLE}, ["unknown_name"]),
    "rank": (VALID_FEED | {"table": TABLE.ravel()}, ["table", "(12", "(rows, 3)"]),
    "size": (VALID_FEED | {"table": TABLE.reshape(3, 4)}, ["table", "(3, 4)", "(rows, 3)"]),
    "inconsistent dimensions": (VALID_FEED | {"offsets": TABLE[:2]}, ["4", "2"]),
    "float type": (VALID_FEED | {"table": TABLE.astype(np.float64)}, ["table", "float64", "float32"]),
    "index type": (VALID_FEED | {"ids": np.float32([0])}, ["ids", "float32", "int64"]),
    "text": (VALID_FEED | {"ids": np.array(["a"])}, ["ids", "int64"]),
    "index too high": (VALID_FEED | {"ids": np.int64([0, 4])}, ["lookup", "range"]),
    "index too low": (VALID_FEED | {"ids": np.int64([-5])}, ["lookup", "range"]),
    "index that wraps in 32 bits": (VALID_FEED | {"ids": np.int64([2**32])}, ["lookup", "range"]),
}


@pytest.mark.parametrize(("feed", "substrings"), INVALID_FEEDS.values(), ids=INVALID_FEEDS)
def test_invalid_feed_raises_error_and_leaves_model_usable(cli, model_file, npz_file, output_path, feed, substrings):
    path = model_file(LOOKUP)
    model = graphkiln.load(path)
    message = get_error_message(model.run, feed)
    assert has_substrings(message, *substrings), message
    np.testing.assert_array_equal(model.run(VALID_FEED)["y"], EXPECTED)

    assert cli.expect_error("run", path, "--input", npz_file(feed), "--output", output_path) == f"error: {message}\n"
    assert not output_path.exists()


@pytest.mark.parametrize(
    "feed", [None, TABLE, [TABLE], VALID_FEED | {"ids": None}, VALID_FEED | {"ids": [[1], [1, 2]]}]
)
def test_run_rejects_feed_of_invalid_type(model_file, feed):
    assert get_error_message(graphkiln.load(model_file(LOOKUP)).run, feed)


@pytest.mark.parametrize(
    "ids", [np.array(["a"], np.dtypes.StringDType()), np.broadcast_to(np.int64(0), 2**56)], ids=["strings", "huge"]
)
def test_run_error_names_unconvertible_input(model_file, ids):
    assert "ids" in get_error_message(graphkiln.load(model_file(LOOKUP)).run, VALID_FEED | {"ids": ids})


def make_read_only_array(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": make_read_only_array,
    "misaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("convert_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_run_accepts_any_memory_layout(cli, model_file, npz_file, output_path, convert_layout):
    path, feed = model_file(LOOKUP), {name: convert_layout(x) for name, x in VALID_FEED.items()}
    np.testing.assert_array_equal(graphkiln.load(path).run(feed)["y"], EXPECTED, strict=True)
    cli.expect_success("run", path, "--input", npz_file(feed), "--output", output_path)
    np.testing.assert_array_equal(np.load(output_path)["y"], EXPECTED, strict=True)


INVALID_OPTIONS = [
    ({"precision": "fp7"}, ["--precision", "fp7"], "fp7"),
    ({"threads": 0}, ["--threads", 0], "threads"),
    ({"threads": -2}, ["--threads", -2], "threads"),
    ({"threads": 10**12}, ["--threads", 10**12], "threads"),
    ({"cpu": "unknown-cpu"}, ["--cpu", "unknown-cpu"], "unknown-cpu"),
    ({"disable": ["unknown-pass"]}, ["--disable", "unknown-pass"], "unknown-pass"),
    ({"keep": ["unknown_name"]}, ["--keep", "unknown_name"], "unknown_name"),
    ({"shapes": {"unknown_name": (1,)}}, ["--shape", "unknown_name=1"], "unknown_name"),
    ({"shapes": {"images": (1, 8, 8)}}, ["--shape", "images=1,8,8"], "images"),
    ({"shapes": {"images": (1, 1, 9, 9)}}, ["--shape", "images=1,1,9,9"], "images"),
]


@pytest.mark.parametrize(
    ("options", "arguments", "substring"), INVALID_OPTIONS, ids=[str(row[0]) for row in INVALID_OPTIONS]
)
def test_error_names_invalid_option(cli, digits_path, options, arguments, substring):
    assert substring in get_error_message(graphkiln.load, digits_path, **options)
    assert substring in cli.expect_error("bench", digits_path, *arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 1.5}, {"threads": "2"}, {"cpu": 7}, {"shapes": (1, 1, 8, 8)}, {"shapes": {"images": 1}},
        {"shapes": {"images": (-1, 1, 8, 8)}}, {"shapes": {"images": (1.5, 1, 8, 8)}}, {"keep": 7}, {"disable": [7]},
        {"rules": [7]}, {"rules": 7}, {"shapes": np.ones(4)},
    ],
    ids=str,
)  # fmt: skip
def test_load_rejects_option_of_invalid_type(digits_path, options):
    assert get_error_message(graphkiln.load, digits_path, **options)


@pytest.mark.parametrize(
    "arguments",
    [["--shape", "images"], ["--shape", "images=1x1x8x8"], ["--shape", "=1"], ["--threads", "many"], ["--unknown"]],
    ids=" ".join,
)
def test_usage_error_names_option(cli, digits_path, arguments):
    assert arguments[0] in cli.expect_error("bench", digits_path, *arguments, status=2)
