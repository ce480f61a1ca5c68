"""Validation of the names and dtypes of a caller's inputs, and their conversion to contiguous arrays.

Shapes are validated in generated code, by `native_runtime.errors.bind_shape`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.program import TensorInfo
from graphkiln.runtime.context import Array


def _format_names(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


def validate_names(role: str, names: Any, valid_names: Sequence[str]) -> None:
    """Raise an error unless `names` is an iterable of `valid_names`. `role` is "input" or "output"."""
    names = names if isinstance(names, Iterable) else [names]
    if unknown := _format_names(name for name in names if not isinstance(name, str) or name not in valid_names):
        raise GraphkilnError(f"unknown {role} {unknown}: the model's {role}s are {_format_names(valid_names)}")


def convert_to_array(label: str, value: Any) -> Array:
    """Convert `value`, which error messages call `label`, to an array of real numbers.

    `value` is an array, a DLPack tensor, a number or nested lists. Lists get the dtype that NumPy infers.
    """
    try:
        if isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
            array = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            array = _convert_dlpack_tensor(value)
        else:
            raise GraphkilnError(f"{label} must be an array, a tensor or a list, not {type(value).__name__}")
    except (BufferError, MemoryError, RuntimeError, TypeError, ValueError) as error:
        raise GraphkilnError(f"{label} cannot be converted to an array: {error}") from None
    if array.dtype.kind in "cmMOSTU" or array.dtype.type is np.void:
        raise GraphkilnError(f"{label} has type {array.dtype}, but must hold real numbers")
    return array


def _convert_dlpack_tensor(tensor: Any) -> Array:
    if getattr(tensor, "requires_grad", False):  # PyTorch does not export a tensor that autograd tracks
        tensor = tensor.detach()
    if hasattr(tensor, "resolve_neg"):  # PyTorch may negate lazily, and exports the memory without the negation
        tensor = tensor.resolve_neg()
    if str(getattr(tensor, "dtype", "")) == "torch.bfloat16":  # `np.from_dlpack` does not support it
        import ml_dtypes  # noqa: PLC0415 - too slow to import for every model

        return np.from_dlpack(tensor.float()).astype(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor)


def cast_input(info: TensorInfo, value: Any) -> Array:
    """Cast `value` to `info.dtype`. Raise an error if that loses more than floating-point rounding does."""
    array = convert_to_array(f"input {info.name!r}", value)
    if array.dtype == info.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype)
        if "float" in info.dtype.name:
            is_lost = np.isfinite(array) & ~np.isfinite(result.astype(np.float64))
        else:
            is_lost = result.astype(np.int64 if info.dtype.kind == "V" else info.dtype) != array
    if is_lost.any():
        raise GraphkilnError(f"input {info.name!r} has type {info.dtype}, which cannot hold {array[is_lost][0]}")
    return result


def _convert_input(info: TensorInfo, value: Any) -> Array:
    """Return `value` as a contiguous array of `info.dtype`, in native byte order."""
    label = f"input {info.name!r}"
    if not isinstance(value, np.ndarray | np.generic):
        # Python numbers have no dtype and are cast, but a tensor must have the model's dtype.
        value = convert_to_array(label, value) if hasattr(value, "__dlpack__") else cast_input(info, value)
    if value.dtype not in (info.dtype, info.dtype.newbyteorder()):
        raise GraphkilnError(f"{label} has type {value.dtype}, but the model expects {info.dtype}")
    try:
        return np.asarray(value, info.dtype, order="C")
    except MemoryError:
        raise GraphkilnError(f"out of memory: cannot allocate a contiguous copy of {label}") from None


def convert_feed(inputs: Sequence[TensorInfo], feed: Mapping[str, Any]) -> dict[str, Array]:
    """Return a contiguous array from `feed` for each of `inputs`, by name, after validating the names and dtypes."""
    names = [info.name for info in inputs]
    if not isinstance(feed, Mapping):
        raise GraphkilnError(f"feed must be a dict with the keys {_format_names(names)}, not {type(feed).__name__}")
    validate_names("input", feed, names)
    if missing := [name for name in names if name not in feed]:
        raise GraphkilnError(f"missing input {_format_names(missing)}")
    return {info.name: _convert_input(info, feed[info.name]) for info in inputs}
