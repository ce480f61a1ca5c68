"""The cache lookup of a model: its key, the validation of its external data, and the compile after a miss."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from graphkiln.options import CompileOptions
from graphkiln.program import Program
from graphkiln.runtime.cache import digests, store
from graphkiln.threads import compile_lock

_logger = logging.getLogger(__name__)

#: The digests of a model's external data, by file name.
ExternalDigests = dict[str, str | None]
#: The digests of a model and of its external data.
SourceDigests = tuple[str, ExternalDigests]


def load_or_compile_program(
    source: Any, options: CompileOptions, compile_source: Callable[[], tuple[Program, Sequence[Path]]]
) -> tuple[Program, SourceDigests | None]:
    """Return the cached program for `source` and `options`, or call `compile_source` and cache its result.

    `compile_source` returns the program and the external data files that it read. The second result is the digests
    of what the program was compiled from, or None if a file was unreadable or changed during the compile.
    """
    digest, is_file = digests.compute_model_digest(source), isinstance(source, Path)
    model_directory, model_name = (source.parent, str(source)) if is_file else (Path(), "(in memory)")
    entry_path = _find_entry_path(digest, options)
    if not (result := _read_entry(entry_path, model_directory)):
        with compile_lock:
            if not (result := _read_entry(entry_path, model_directory)):  # another thread may have just compiled it
                _logger.info("cache %s: compiling %s, %s", "miss" if entry_path else "bypassed", model_name, options)
                start_time_ns = time.time_ns()
                program, files = compile_source()
                external = {str(name): digests.compute_file_digest(model_directory / name) for name in files}
                program = dataclasses.replace(program, external_files=tuple(external))
                is_modified = any(_is_modified_since(model_directory / name, start_time_ns) for name in files)
                if is_modified or not all(external.values()) or digests.compute_model_digest(source) != digest:
                    return program, None
                if entry_path:
                    annotations = {"files": external, "model": model_name, "precision": options.precision}
                    store.write_program(entry_path, program, annotations)
                result = program, external
    return result[0], (digest, result[1]) if digest else None


def _find_entry_path(model_digest: str | None, options: CompileOptions) -> Path | None:
    """Return the path of the entry for `model_digest` and `options`, or None if the program cannot be cached."""
    # No digest distinguishes two versions of a user's rule.
    if not model_digest or options.rules or not (directory := store.find_directory()):
        return None
    key = xxhash.xxh3_128_hexdigest(ascii((model_digest, options, digests.compute_toolchain_digest())).encode())
    return directory / f"{key}.program"


def _read_entry(path: Path | None, model_directory: Path) -> tuple[Program, ExternalDigests] | None:
    """Return the program at `path` and its external data digests, if they match the files in `model_directory`."""
    if not path or not (entry := store.read_program(path)):
        return None
    program, annotations = entry
    for name, digest in annotations["files"].items():
        if digests.compute_file_digest(model_directory / name) != digest:
            _logger.debug("cannot use cache entry %s: the external data file %r has changed", path, name)
            return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction orders the entries by this time
    _logger.info("cache hit: %s", path)
    return program, annotations["files"]


def _is_modified_since(path: Path, time_ns: int) -> bool:
    try:
        return time_ns < path.stat().st_ctime_ns <= time.time_ns()
    except OSError:
        return True
