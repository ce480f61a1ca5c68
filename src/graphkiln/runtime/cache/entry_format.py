"""The file format of a cache entry: constants, object code, a JSON header, the header's length, and a checksum.

The constants come first, so that they are page-aligned and can be mapped directly from the page cache.
"""

import dataclasses
import json
import mmap
import os
import resource
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import xxhash

from graphkiln.memory import HUGE_PAGE_BYTES, advise_huge_pages, allocate_constants
from graphkiln.program import IoBinding, KernelInfo, Program, TensorInfo
from graphkiln.runtime.cache import leases

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 16
#: The fields of `Program` that are stored in binary, in this order. The header holds their lengths.
_BINARY_FIELDS = ("constants", "runtime_object", "model_object")
#: Smaller constants are copied, which takes negligible time and needs no lease on the file.
_MIN_MAPPED_BYTES = 2 * HUGE_PAGE_BYTES
#: A file in small pages causes a page fault every 64 KiB. Fewer faults than this mean that it is mostly in huge pages.
_MAX_FAULTS_PER_HUGE_PAGE = 16


def write_entry(file: BinaryIO, key: str, program: Program, annotations: dict[str, Any]) -> None:
    """Write `program` and `annotations` to `file`, with a checksum that also covers `key`."""
    fields = dataclasses.asdict(dataclasses.replace(program, constants=program.constants[:0]))
    sections = {name: getattr(program, name) for name in _BINARY_FIELDS}
    header = json.dumps([annotations, fields | {name: len(x) for name, x in sections.items()}], default=str).encode()
    checksum = xxhash.xxh3_128(key.encode())
    for section in (*sections.values(), header, len(header).to_bytes(_LENGTH_BYTES)):
        checksum.update(section)
        file.write(section)
    file.write(checksum.digest())


def _parse_header(content: mmap.mmap) -> Any:
    end = len(content) - _CHECKSUM_BYTES - _LENGTH_BYTES
    return json.loads(content[max(0, end - int.from_bytes(content[end:-_CHECKSUM_BYTES])) : end])


def _map_file(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, access=mmap.ACCESS_READ)


def read_annotations(file: BinaryIO) -> dict[str, Any]:
    """Return the annotations of the entry in `file`, for display only: the checksum is not verified."""
    with _map_file(file) as content:
        return dict(_parse_header(content)[0])


def _iterate_chunks(content: mmap.mmap, size_bytes: int) -> Iterator[tuple[int, memoryview]]:
    """Yield the offset and the data of each huge page in the first `size_bytes` of `content`.

    Each page is dropped after use, so that only the weights that a run reads are resident, and only once.
    """
    for offset in range(0, size_bytes, HUGE_PAGE_BYTES):
        yield offset, memoryview(content)[offset : min(offset + HUGE_PAGE_BYTES, size_bytes)]
        content.madvise(mmap.MADV_DONTNEED, offset, HUGE_PAGE_BYTES)


def _count_page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt


def _restore_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with each list, which JSON substitutes for a tuple, converted back."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _parse_binding(fields: dict[str, Any]) -> IoBinding:
    info = fields["info"]
    if info["dtype"] not in np.sctypeDict:
        import ml_dtypes  # noqa: F401, PLC0415 - registers the dtype with NumPy; too slow to import for every model
    info = TensorInfo(info["name"], np.dtype(info["dtype"]), tuple(info["shape"]))
    return IoBinding(**_restore_tuples(fields | {"info": info}))


def read_entry(file: BinaryIO, key: str) -> tuple[Program, dict[str, Any]]:
    """Return the program and the annotations in `file`. Raise ValueError if it is corrupt or not the entry of `key`."""
    lease = leases.acquire_lease(file.fileno())
    content, checksum = _map_file(file), xxhash.xxh3_128(key.encode())
    advise_huge_pages(content)
    initial_faults = _count_page_faults()
    for _, chunk in _iterate_chunks(content, len(content) - _CHECKSUM_BYTES):
        checksum.update(chunk)
    has_huge_pages = _count_page_faults() - initial_faults < len(content) / HUGE_PAGE_BYTES * _MAX_FAULTS_PER_HUGE_PAGE
    if checksum.digest() != content[-_CHECKSUM_BYTES:]:
        raise ValueError(f"checksum mismatch in cache entry {key}")
    annotations, fields = _parse_header(content)
    constant_bytes = offset = fields["constants"]
    for name in _BINARY_FIELDS[1:]:
        fields[name] = content[offset : offset + fields[name]]
        offset += len(fields[name])
    fields["constants"] = np.frombuffer(content, np.uint8, constant_bytes)
    if constant_bytes < _MIN_MAPPED_BYTES or not has_huge_pages or not leases.protect_mapping(content, lease):
        fields["constants"] = allocate_constants(constant_bytes)
        for offset, chunk in _iterate_chunks(content, constant_bytes):
            fields["constants"].data[offset : offset + len(chunk)] = chunk
    for name in ("inputs", "outputs"):
        fields[name] = list(map(_parse_binding, fields[name]))
    fields["error_messages"] = list(map(tuple, fields["error_messages"]))
    fields["kernels"] = [KernelInfo(**_restore_tuples(kernel)) for kernel in fields["kernels"]]
    return Program(**_restore_tuples(fields)), annotations
