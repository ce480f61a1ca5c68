"""Tests that reading an input file preserves every value."""

import ml_dtypes
import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.runtime import TensorInfo
from graphkiln.tools.common.tensor_files import read_tensors


def read_file(path, dtype, role="input"):
    return read_tensors(path, [TensorInfo("x", np.dtype(dtype), ("n",))], role)["x"]


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (ml_dtypes.int4, np.int32([1, 100])),
        (ml_dtypes.int4, np.float32([1, 0.5])),
        (ml_dtypes.int4, np.float32([1, np.nan])),
        (ml_dtypes.uint4, np.int8([1, -1])),
        (ml_dtypes.float8_e4m3fn, np.float32([1, 1e6])),
        (ml_dtypes.float8_e4m3fn, np.float32([1, np.inf])),
        (ml_dtypes.float8_e5m2, np.float32([1, 1e-20])),
        (ml_dtypes.float4_e2m1fn, np.float32([1, 100])),
        (ml_dtypes.bfloat16, np.float32([1, 1.001])),
        (ml_dtypes.bfloat16, np.int64([1, 2**60 + 1])),
    ],
)
def test_inexact_conversion_is_rejected(tmp_path, dtype, stored):
    np.save(path := tmp_path / "x.npy", stored)
    with pytest.raises(GraphkilnError, match=r"input 'x' has type .*, which cannot represent") as error:
        read_file(path, dtype)
    assert str(stored[1]) in str(error.value)


def test_exact_conversion_is_accepted(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=(stored := np.float64([-1.5, np.nan, np.inf, 2.0**100])))
    result = read_file(path, ml_dtypes.bfloat16)
    assert result.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(result.astype(np.float64), stored)


def test_expected_output_is_not_converted(tmp_path):
    np.save(path := tmp_path / "x.npy", np.int32([100]))
    assert read_file(path, ml_dtypes.int4, "output").tolist() == [100]


@pytest.mark.parametrize("dtype", [bool, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn])
def test_raw_byte_with_excess_bits_is_rejected(tmp_path, dtype):
    (path := tmp_path / "x.bin").write_bytes(b"\x01\x21")
    with pytest.raises(GraphkilnError, match="contains the byte 0x21"):
        read_file(path, dtype)


@pytest.mark.parametrize(
    ("dtype", "content", "expected"),
    [(bool, b"\x01\x00", [1, 0]), (ml_dtypes.int4, b"\x07\x0f\xff", [7, -1, -1]), (np.uint8, b"\xff", [255])],
)
def test_valid_raw_bytes_are_read(tmp_path, dtype, content, expected):
    (path := tmp_path / "x.bin").write_bytes(content)
    assert read_file(path, dtype).astype(np.int8 if dtype is ml_dtypes.int4 else int).tolist() == expected
