"""Element types: NumPy dtypes, with `ml_dtypes` for those that NumPy lacks."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


def get_kind(dtype: DType) -> str:
    """Return the kind of `dtype`: ``b``, ``i``, ``u``, ``f``, or ``x`` for a storage-only type without arithmetic.

    The floats of 8 bits or fewer and the sub-byte integers are storage-only, with one byte per element.
    """
    if dtype == BFLOAT16:
        return "f"
    return dtype.kind if dtype.type.__module__ == "numpy" and dtype.kind in "biuf" else "x"


def is_float(dtype: DType) -> bool:
    return get_kind(dtype) == "f"


def is_integer(dtype: DType) -> bool:
    return get_kind(dtype) in "iu"


def get_compute_dtype(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done: float32 for 16-bit floats, and otherwise `dtype`."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def upcast_array(array: Array) -> Array:
    """Return `array` in its compute dtype."""
    return array.astype(get_compute_dtype(array.dtype), copy=False)


def get_float_info(dtype: DType) -> Any:
    """Return `numpy.finfo` of `dtype`, which may also be bfloat16."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def get_value_range(dtype: DType) -> tuple[float, float]:
    """Return the minimum and the maximum value of `dtype`, including infinities."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else (-np.inf, np.inf)
