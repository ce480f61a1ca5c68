"""The safetensors container of a model: its format version, JSON description, tensors and checksum."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, DType, dtypes
from graphkiln.serialization.schema import DTYPES, FORMAT_VERSION, NATIVE_DTYPE_NAMES, Record, reject_unknown_keys

_VERSION_KEY = "graphkiln_format"
_DESCRIPTION_KEY = "model.json"
_CHECKSUM_KEY = "checksum"
_FIRST_VERSION_WITH_CHECKSUM = 2


def _compute_checksum(version: str, tensors: dict[str, Array]) -> Array:
    """Return the XXH3-128 digest of `version` and of the name, dtype, shape and bytes of each of `tensors`."""
    digest = xxhash.xxh3_128(version.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.reshape(-1).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _verify_checksum(version: str, tensors: dict[str, Array]) -> None:
    """Raise `ValueError` if the checksum in `tensors` is wrong, or is missing although `version` requires it.

    A checksum is verified in every version, so that a corrupt version field cannot disable it.
    """
    if _CHECKSUM_KEY in tensors:
        content = {name: tensor for name, tensor in tensors.items() if name != _CHECKSUM_KEY}
        actual, expected = tensors[_CHECKSUM_KEY], _compute_checksum(version, content)
        if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
            raise ValueError(f"the checksum does not match the content's digest {expected.tobytes().hex()}")
    elif int(version) >= _FIRST_VERSION_WITH_CHECKSUM:
        raise ValueError(f"the checksum is missing, but format version {version} requires it")


def _get_storage_dtype(dtype: DType) -> DType:
    return dtype if dtype.name in NATIVE_DTYPE_NAMES else np.dtype(f"u{dtype.itemsize}")


def _is_int4_packable(array: Array) -> bool:
    is_matrix = array.dtype == np.int8 and array.ndim > 1 and array.size > 0 and array.shape[-1] % 2 == 0
    return is_matrix and bool(array.min() >= -8 and array.max() < 8)


def _try_pack_16_bits(array: Array) -> Array | None:
    """Return the float32 `array` as bfloat16 bits or as float16 if that is lossless, as for many trained weights."""
    if array.dtype != np.float32 or (array.reshape(-1)[:64].view(np.uint32) & 0x1FFF).any():
        return None  # most float32 tensors are rejected here, without a full pass
    halves = array[..., None].view(np.uint16)
    if not halves[..., 0].any():
        return halves[..., 1].copy()
    with np.errstate(all="ignore"):
        packed = array.astype(np.float16)
    return packed if np.array_equal(_unpack_16_bits(packed).view(np.uint32), array.view(np.uint32)) else None


def _unpack_16_bits(stored: Array) -> Array:
    return (stored.view(dtypes.BFLOAT16) if stored.dtype == np.uint16 else stored).astype(np.float32)


def _unpack_int4(packed: Array) -> Array:
    pairs = np.stack([packed << 4, packed], -1).view(np.int8) >> 4
    return np.asarray(pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1]))


class ContainerWriter:
    """A writer that stores equal tensors once, even if one is a transposed view of the other."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._tensors: dict[str, Array] = {}

    def add_tensor(self, array: Array) -> Record:
        """Store `array`, and return the record that refers to it in the description."""
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        is_transposed = not array.flags.c_contiguous and array.transpose(order).flags.c_contiguous
        contiguous = np.asarray(array.transpose(order) if is_transposed else array, order="C")
        stored = contiguous.view(_get_storage_dtype(array.dtype))
        reference: Record = {"dtype": array.dtype.name}
        if _is_int4_packable(stored):
            nibbles = stored.view(np.uint8) & 15
            stored, reference["bits"] = nibbles[..., ::2] | nibbles[..., 1::2] << 4, 4
        elif (packed := _try_pack_16_bits(stored)) is not None:
            stored, reference["bits"] = packed, 16
        key = (stored.dtype, stored.shape, xxhash.xxh3_128_digest(stored.reshape(-1).data))
        name = self._names.setdefault(key, str(len(self._names)))
        self._tensors.setdefault(name, stored)
        reference["tensor"] = name
        return reference | {"transpose": np.argsort(order).tolist()} if is_transposed else reference

    def save_file(self, description: Record, path: Path) -> None:
        """Write the tensors and the JSON `description` to `path`."""
        text = json.dumps(description, separators=(",", ":"), allow_nan=False).encode()
        tensors = self._tensors | {_DESCRIPTION_KEY: np.frombuffer(text, np.uint8)}
        tensors[_CHECKSUM_KEY] = _compute_checksum(str(FORMAT_VERSION), tensors)
        path.touch()
        default_mode = path.stat().st_mode  # `save_file` creates the file with owner-only permissions
        try:
            safetensors.numpy.save_file(tensors, path, {_VERSION_KEY: str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(default_mode)


class ContainerReader:
    """The verified description and tensors of the file `content`. Errors call the file `display_name`."""

    def __init__(self, content: bytes, display_name: str) -> None:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        version = header.get("__metadata__", {}).get(_VERSION_KEY)
        if version is None:
            raise GraphkilnError(f"{display_name} is a safetensors file with weights only: it contains no graph")
        if not 1 <= int(version) <= FORMAT_VERSION:
            raise GraphkilnError(
                f"{display_name} has .kiln format version {int(version)}, but this release reads up to {FORMAT_VERSION}"
            )
        try:
            self._tensors = safetensors.numpy.load(content)
        except SafetensorError as error:
            raise ValueError(error) from None
        _verify_checksum(version, self._tensors)
        self.description = json.loads(self._tensors[_DESCRIPTION_KEY].tobytes())
        self._arrays: dict[object, Array] = {}

    def read_tensor(self, reference: Record) -> Array:
        """Return the array for `reference`. Equal references share one, as large constants compare by identity."""
        reject_unknown_keys(reference, "tensor", "dtype", "transpose", "bits")
        name, dtype, order = reference["tensor"], DTYPES[reference["dtype"]], reference.get("transpose")
        key = (name, dtype, order and tuple(order), reference.get("bits"))
        if key not in self._arrays:
            stored = self._tensors[name]
            if reference.get("bits") == 16 and stored.dtype in (np.float16, np.uint16):
                stored = _unpack_16_bits(stored)
            elif "bits" in reference:
                if reference["bits"] != 4 or stored.dtype != np.uint8 or not stored.ndim:
                    raise ValueError(f"bits={reference['bits']!r} is not valid for tensor {name!r} of {stored.dtype}")
                stored = _unpack_int4(stored)
            if stored.dtype != _get_storage_dtype(dtype):
                raise ValueError(f"tensor {name!r} is stored as {stored.dtype}, which does not encode {dtype}")
            array = np.asarray(stored.view(np.uint8) != 0) if dtype.kind == "b" else stored.view(dtype)
            self._arrays[key] = array if order is None else array.transpose(order)
        return self._arrays[key]
