"""Casts to and from the 8-bit and sub-byte types, compared with ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from operators.single_node import run_node

from graphkiln import GraphkilnError

FLOAT_TYPES_WITH_NAN = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
FINITE_FLOAT_TYPES = [ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]
INTEGER_TYPES = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
ALL_FLOAT16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_cast(x, dtype, **options):
    return run_node("Cast", [x], opset=28, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **options)[0]


def assert_values_identical(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", FLOAT_TYPES_WITH_NAN + FINITE_FLOAT_TYPES)
def test_cast_from_float16_rounds_and_overflows_like_ml_dtypes(dtype):
    x = ALL_FLOAT16_VALUES if dtype in FLOAT_TYPES_WITH_NAN else ALL_FLOAT16_VALUES[~np.isnan(ALL_FLOAT16_VALUES)]
    assert_values_identical(run_cast(x, dtype, saturate=0), x.astype(dtype))
    assert_values_identical(run_cast(x, dtype), numpy_helper.saturate_cast(x.astype(np.float32), dtype))


def test_cast_from_float64_avoids_double_rounding():
    assert run_cast(np.float64([1.0625, 1.0625 + 1e-12]), ml_dtypes.float8_e4m3fn).tolist() == [1, 1.125]


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES_WITH_NAN, *FINITE_FLOAT_TYPES, ml_dtypes.float8_e8m0fnu])
def test_cast_to_float32_decodes_every_bit_pattern(dtype):
    bit_patterns = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    assert_values_identical(run_cast(bit_patterns, np.float32), bit_patterns.astype(np.float32))


@pytest.mark.parametrize("rounding", ["up", "down", "nearest"])
@pytest.mark.parametrize("saturate", [0, 1])
def test_cast_to_e8m0_honors_round_mode(rounding, saturate):
    x = (np.arange(2**15, dtype=np.uint32) << 16).view(np.float32)
    expected = numpy_helper.to_float8e8m0(x, saturate, rounding)
    assert_values_identical(run_cast(x, expected.dtype, saturate=saturate, round_mode=rounding), expected)


@pytest.mark.parametrize("dtype", INTEGER_TYPES)
def test_cast_to_sub_byte_integer_wraps(dtype):
    x = np.arange(-20, 20, dtype=np.int16)
    assert_values_identical(run_cast(x, dtype), x.astype(dtype))
    assert_values_identical(run_cast(x.astype(dtype), np.int32), x.astype(dtype).astype(np.int32))


def test_bit_cast_rejects_unequal_widths():
    with pytest.raises(GraphkilnError, match="equal bit widths, got uint8 and dtype=int4"):
        run_node("BitCast", [np.uint8([1])], opset=26, to=helper.np_dtype_to_tensor_dtype(np.dtype(ml_dtypes.int4)))
