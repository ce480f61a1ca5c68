"""Readers for a model's inputs and expected outputs in `.npz`, `.npy`, `.pb` and raw binary files."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphkiln.errors import GraphkilnError, format_shape
from graphkiln.runtime import Model, TensorInfo
from graphkiln.runtime.input_conversion import convert_feed, validate_names
from graphkiln.tools.common import npz

#: Tensors by name, or one or more file specifications: ``FILE``, ``NAME=FILE`` or a directory of ONNX test data.
Tensors: TypeAlias = Mapping[str, Any] | str | Path | Sequence[str | Path]

_RAW_SUFFIXES = (".bin", ".raw")
_SINGLE_TENSOR_SUFFIXES = (".npy", ".pb", *_RAW_SUFFIXES)


def read_feed(inputs: Tensors, model: Model) -> dict[str, NDArray[Any]]:
    """Read and validate `inputs`, and return one array per input of `model`, in the model's order."""
    return convert_feed(model.inputs, read_tensors(inputs, model.inputs, "input"))


def read_tensors(source: Tensors, tensors: Sequence[TensorInfo], role: str) -> dict[str, Any]:
    """Read from `source` the arrays for `tensors`, whose `role` is "input" or "output", and return them by name.

    Unnamed arrays are assigned, in order, to the tensors that no named array covers.
    """
    if isinstance(source, Mapping):
        return dict(source)
    infos = {tensor.name: tensor for tensor in tensors}
    specifications = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(specifications, Sequence) or not all(isinstance(x, str | os.PathLike) for x in specifications):
        raise GraphkilnError(f"{role}s must be a dict of tensors, a path or a list of paths, got {source!r:.60}")
    items = [item for x in specifications for item in _read_file(*_parse_specification(x, infos), infos, role)]
    explicit_names = {name for name, _ in items}
    names = [tensor.name for tensor in tensors]  # a model may list an output more than once
    unassigned_names = (name for name in names if name not in explicit_names)
    arrays = {}
    for explicit_name, content in items:
        if (name := next(unassigned_names, None) if explicit_name is None else explicit_name) is None:
            raise GraphkilnError(f"too many tensors: got {len(items)} for the {role}s {', '.join(map(repr, infos))}")
        if name in arrays and names.count(name) < 2:
            raise GraphkilnError(f"{role} {name!r} is specified twice")
        if isinstance(content, Path):
            validate_names(role, [name], list(infos))
        array = _read_raw_file(content, infos[name], role) if isinstance(content, Path) else content
        arrays[name] = _restore_type(array, infos[name], role) if name in infos else array
    return arrays


def _parse_specification(specification: str | Path, infos: Mapping[str, TensorInfo]) -> tuple[str | None, Path]:
    """Split the ``[NAME=]FILE`` `specification`, preferring the names in `infos` because both parts may contain "="."""
    if not isinstance(specification, str) or "=" not in specification or os.path.exists(specification):
        return None, Path(specification)
    candidates = (name for name in infos if specification.startswith(f"{name}="))
    name = max(candidates, key=len, default=specification.partition("=")[0])
    return name, Path(os.path.expanduser(specification[len(name) + 1 :]))  # a shell does not expand "~" after "="


def _read_file(
    name: str | None, path: Path, infos: Mapping[str, TensorInfo], role: str
) -> Iterator[tuple[str | None, NDArray[Any] | Path]]:
    """Yield each tensor in `path`, a file for the `role` tensors `infos`, with `name`, its stored name or None.

    A raw file is yielded as its path, because its element type and shape depend on the tensor that it is assigned to.
    """
    suffix = path.suffix.lower()
    if name is not None and suffix not in _SINGLE_TENSOR_SUFFIXES:
        raise GraphkilnError(f"{role} {name!r} requires a {', '.join(_SINGLE_TENSOR_SUFFIXES)} file, got '{path}'")
    if os.path.isdir(path):
        for file in _list_test_data_files(path, role):
            yield from _read_file(name, file, infos, role)
    elif suffix in _RAW_SUFFIXES:
        yield name, path
    elif suffix == ".npy":
        with _wrap_read_errors(path, "an .npy file without pickled objects"), path.open("rb") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        yield name, array
    elif suffix == ".pb":
        from graphkiln.frontends.onnx.tensors import read_tensor_file  # noqa: PLC0415 - onnx is slow to import

        with _wrap_read_errors(path, "an ONNX TensorProto"):
            stored_name, array = read_tensor_file(path)
        yield stored_name if name is None and stored_name in infos else name, array
    else:
        with _wrap_read_errors(path, "an .npz file without pickled objects"):
            arrays = npz.read_arrays(path)
        positional_keys = [f"arr_{index}" for index in range(len(arrays))]
        if arrays.keys() == set(positional_keys) and not arrays.keys() & infos.keys():
            yield from ((None, arrays[key]) for key in positional_keys)
        else:
            yield from arrays.items()


def _list_test_data_files(directory: Path, role: str) -> list[Path]:
    """Return the ONNX test data files for `role` in `directory`, ``{role}_N.pb``, sorted by N."""
    matches = (re.fullmatch(rf"{role}_(\d+)\.pb", file.name) for file in directory.glob("*.pb"))
    files = {int(match[1]): directory / match[0] for match in matches if match}
    if not files:
        raise GraphkilnError(f"directory '{directory}' contains no ONNX test data, such as {role}_0.pb")
    return [files[index] for index in sorted(files)]


@contextmanager
def _wrap_read_errors(path: Path, expected_format: str) -> Iterator[None]:
    """Convert an exception from reading `path` to a `GraphkilnError` that names `expected_format`."""
    try:
        yield
    except OSError as error:
        raise GraphkilnError(f"cannot read '{path}': {error.strerror or error}") from error
    except Exception as error:  # the exceptions of zipfile, NumPy and protobuf share no narrower base class
        raise GraphkilnError(f"cannot parse '{path}' as {expected_format}: {error}") from error


def _read_raw_file(path: Path, info: TensorInfo, role: str) -> NDArray[Any]:
    """Read the row-major elements of the `role` tensor `info` from `path`.

    The file size can determine one dynamic dimension.
    """
    with _wrap_read_errors(path, "raw data"):
        content = path.read_bytes()
    description = f"{role} {info.name!r} of type {info.dtype} and shape {format_shape(info.shape)}"
    if (dynamic_count := sum(isinstance(size, str) for size in info.shape)) > 1:
        raise GraphkilnError(f"cannot infer the dynamic dimensions of {description} from '{path}': pass --shape")
    static_bytes = info.dtype.itemsize * math.prod(size for size in info.shape if isinstance(size, int))
    dynamic_size = len(content) // max(static_bytes, 1) if dynamic_count else 1
    if len(content) != dynamic_size * static_bytes:
        expected = f"a multiple of {static_bytes}" if dynamic_count else static_bytes
        raise GraphkilnError(f"'{path}' has {len(content)} bytes, but {description} requires {expected}")
    shape = [dynamic_size if isinstance(size, str) else size for size in info.shape]
    return _reinterpret_bytes(np.frombuffer(content, (np.void, info.dtype.itemsize)).reshape(shape), info, role)


def _reinterpret_bytes(array: NDArray[Any], info: TensorInfo, role: str) -> NDArray[Any]:
    """Reinterpret the raw elements of `array` as the dtype of the `role` tensor `info`.

    Raise if a sub-byte type would drop set bits.
    """
    result = array.view(info.dtype)
    if info.dtype.itemsize > 1 or "float8" in info.dtype.name:
        return result
    stored, values = array.view(np.uint8), result.astype(np.float32)
    # A signed integer may also be sign-extended to the whole byte.
    is_valid = (values.astype(info.dtype).view(np.uint8) == stored) | (values == array.view(np.int8))
    if not is_valid.all():
        raise GraphkilnError(
            f"{role} {info.name!r} has type {info.dtype}, with one element per byte, "
            f"but the file contains the byte {int(stored[~is_valid][0]):#04x}"
        )
    return values.astype(info.dtype)


def _restore_type(array: NDArray[Any], info: TensorInfo, role: str) -> NDArray[Any]:
    """Convert `array` to the dtype of the `role` tensor `info`, if NumPy's file formats lack that dtype.

    Raise if the conversion would change a value.
    """
    if npz.is_storable(info.dtype) or array.dtype == info.dtype:
        return array
    if array.dtype == np.dtype((np.void, info.dtype.itemsize)):  # how `np.save` writes an `ml_dtypes` array
        return _reinterpret_bytes(array, info, role)
    if role == "output" or array.dtype.kind not in "iuf":  # expected outputs are compared unconverted
        return array
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype)
        values = result.astype(np.float64)
        # The second comparison detects the 64-bit integers that float64 rounds.
        is_exact = ((values == array) & (values.astype(array.dtype) == array)) | (np.isnan(values) & np.isnan(array))
    if not is_exact.all():
        raise GraphkilnError(
            f"input {info.name!r} has type {info.dtype}, which cannot represent {array[~is_exact][0]!s}: "
            f"round the array to that type first, as with array.astype(ml_dtypes.{info.dtype}).astype('float32')"
        )
    return result
