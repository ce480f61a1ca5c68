"""Digests of everything that determines a compiled program: the model, graphkiln, its dependencies and the CPU."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import xxhash

from graphkiln.limits import MAX_FILE_BYTES

#: A chunk of this size is still in the CPU cache when it is hashed.
_CHUNK_BYTES = 1 << 18
#: The lines of /proc/cpuinfo that identify a CPU model, on x86-64 and on AArch64.
_CPU_INFO_LINE = re.compile(r"(vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part)\s*:.*")
#: The installation records of the packages that read models, fold constants and emit code, with their versions.
_DEPENDENCY_RECORD = re.compile(
    r"(flatbuffers|llvmlite|ml_dtypes|numpy|onnx|onnx_weekly|protobuf|safetensors|tflite)(-.+)?\.(dist|egg)-info", re.I
)


def compute_file_digest(path: Path) -> str | None:
    """Return the digest of the file at `path`, or None if it is unreadable, too large or not a regular file."""
    digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:  # a pipe can be read only once
            return None
        with path.open("rb", buffering=0) as file:
            while byte_count := file.readinto(chunk):
                digest.update(chunk[:byte_count])
    except (OSError, ValueError):
        return None
    return digest.hexdigest()


def compute_model_digest(source: Any) -> str | None:
    """Return the digest of `source`, a path, bytes or a protobuf message; or None, if the frontend will reject it."""
    if isinstance(source, Path):
        return compute_file_digest(source)
    try:
        return xxhash.xxh3_128_hexdigest(source if isinstance(source, bytes) else source.SerializeToString())
    except Exception:  # naming protobuf's exception types would require importing it
        return None


def _identify_cpu() -> list[object]:
    """Return the model and features of the host CPU without loading LLVM.

    NumPy queries the CPU itself, so its answer is also correct under an emulator, unlike /proc/cpuinfo.
    """
    identifiers: list[object] = [np.show_config("dicts")["SIMD Extensions"]]
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        identifiers += (line for line in iter(lambda: file.readline().strip(), "") if _CPU_INFO_LINE.match(line))
    return identifiers


def _list_dependency_versions() -> list[str]:
    """Return the metadata directory names of the dependencies, such as ``onnx-1.24.0.dist-info``.

    `importlib.metadata` would add 25 ms to every start.
    """
    names: list[str] = []
    for directory in sys.path:
        with contextlib.suppress(OSError):
            names += sorted(filter(_DEPENDENCY_RECORD.fullmatch, os.listdir(directory or ".")))
    return list(dict.fromkeys(names))


@functools.cache
def compute_package_digest() -> str:
    """Return a digest of graphkiln's source and the platform ABI, which determine how generated code is called."""
    digest = xxhash.xxh3_128(repr([os.uname().machine, object.__basicsize__]).encode())
    for directory, _, names in sorted(os.walk(sys.modules["graphkiln"].__path__[0])):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(directory, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


@functools.cache
def compute_toolchain_digest() -> str:
    """Return a digest of everything that determines the generated code, apart from the model and the options."""
    versions = [sys.version_info[:2], llvmlite.__version__, np.__version__, *_list_dependency_versions()]
    return xxhash.xxh3_128_hexdigest(ascii([compute_package_digest(), versions, _identify_cpu()]).encode())
