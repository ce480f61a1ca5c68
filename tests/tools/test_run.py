"""Tests of the `run` command and of its `.npz` output."""

import os

import ml_dtypes
import numpy as np
import pytest

from graphkiln.tools.common import npz

NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"
X = np.float32([1, -2, 3])


@pytest.mark.parametrize(
    "options",
    [[], ["--threads", 3], ["--shape", "images=10,1,8,8"], ["--disable", "scale-activation,slice-concat"]],
    ids=str,
)
def test_example_model_classifies_digits(cli, digits_path, digits_input_path, output_path, options):
    stdout = cli.expect_success("run", digits_path, "--input", digits_input_path, "--output", output_path, *options)
    assert np.load(output_path)["probabilities"].argmax(axis=1).tolist() == list(range(10))
    assert "(10, 10)" in stdout


def test_kept_tensors_are_appended_to_outputs(cli, model_file, npz_file, output_path):
    model = model_file("(float[n] x) => (float[n] y) { inner = Neg(x) y = Relu(inner) }")
    cli.expect_success("run", model, "--input", npz_file({"x": X}), "--output", output_path, "--keep", "inner")
    assert [(name, x.tolist()) for name, x in np.load(output_path).items()] == [
        ("y", [0, 2, 0]),
        ("inner", [-1, 2, -3]),
    ]


@pytest.mark.parametrize("name", ["file", "allow_pickle", "/head/Gemm:0", "../up", "y.npy", "größe"])
def test_output_name_may_be_any_string(cli, model_file, npz_file, output_path, name):
    cli.expect_success(
        "run", model_file(NEGATE, rename={"y": name}), "--input", npz_file({"x": X}), "--output", output_path
    )
    assert {key: x.tolist() for key, x in np.load(output_path).items()} == {name: [-1, 2, -3]}


def test_names_that_differ_after_nul_stay_distinct(output_path):
    npz.write_arrays(output_path, {"y\0a": X, "y\0b": -X})
    assert [x.tolist() for x in np.load(output_path).values()] == [X.tolist(), (-X).tolist()]


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float32])
def test_bfloat16_round_trips_through_npz(cli, model_file, npz_file, output_path, stored):
    model = model_file(NEGATE.replace("float", "bfloat16"))
    cli.expect_success("run", model, "--input", npz_file({"x": X.astype(stored)}), "--output", output_path)
    np.testing.assert_array_equal(np.load(output_path)["y"], -X, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_non_numpy_dtypes_are_stored_as_exact_float32(output_path, dtype):
    npz.write_arrays(output_path, {"y": X.astype(dtype)})
    np.testing.assert_array_equal(np.load(output_path)["y"], X, strict=True)


def test_failed_write_preserves_existing_file_without_temporary_files(output_path):
    output_path.write_bytes(b"old")
    with pytest.raises(ValueError, match="allow_pickle"):
        npz.write_arrays(output_path, {"written": X, "rejected": np.array([{}])})
    assert output_path.read_bytes() == b"old"
    assert list(output_path.parent.iterdir()) == [output_path]


def test_write_follows_symlink(tmp_path, output_path):
    link = tmp_path / "link.npz"
    link.symlink_to(output_path)
    npz.write_arrays(link, {"y": X})
    assert link.is_symlink()
    assert np.load(output_path)["y"].tolist() == X.tolist()


@pytest.mark.parametrize("create_path", [os.mkdir, os.mkfifo])
def test_output_must_be_regular_file(cli, digits_path, digits_input_path, output_path, create_path):
    create_path(output_path)
    assert "not a regular file" in cli.expect_error(
        "run", digits_path, "--input", digits_input_path, "--output", output_path
    )


def test_output_directory_must_exist(cli, digits_path, digits_input_path, tmp_path):
    assert "cannot write" in cli.expect_error(
        "run", digits_path, "--input", digits_input_path, "--output", tmp_path / "absent" / "out.npz"
    )


def test_input_pickle_is_never_loaded(cli, digits_path, npz_file, output_path, tmp_path):
    marker_path = tmp_path / "unpickled"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    message = cli.expect_error(
        "run", digits_path, "--input", npz_file({"images": np.array([DirectoryCreator()])}), "--output", output_path
    )
    assert "without pickled objects" in message
    assert not marker_path.exists()


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: b"1,2,3\n",
        lambda data: data[:-40],
        lambda data: data[:99] + bytes(9) + data[108:],
    ],
    ids=["empty", "foreign", "truncated", "corrupt"],
)
def test_error_names_corrupt_input_file(cli, digits_path, digits_input_path, output_path, tmp_path, corrupt_bytes):
    corrupt_path = tmp_path / "corrupt.npz"
    corrupt_path.write_bytes(corrupt_bytes(digits_input_path.read_bytes()))
    assert "corrupt.npz" in cli.expect_error("run", digits_path, "--input", corrupt_path, "--output", output_path)


def test_error_names_missing_input_file(cli, digits_path, output_path, tmp_path):
    assert "absent.npz" in cli.expect_error(
        "run", digits_path, "--input", tmp_path / "absent.npz", "--output", output_path
    )
