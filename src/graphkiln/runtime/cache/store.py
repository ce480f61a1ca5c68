"""The cache directory: atomic writes, validated reads, and least-recently-used eviction."""

import contextlib
import errno
import logging
import os
import re
import stat
import time
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from graphkiln.errors import GraphkilnError
from graphkiln.program import Program
from graphkiln.runtime.cache import entry_format

_logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 8 << 30
#: Files with other names are never listed or deleted.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(program|[0-9a-f]+\.partial)")
#: The writer of a partial entry of this age is assumed to have died.
_PARTIAL_TIMEOUT_SECONDS = 3600


class EntryFile(NamedTuple):
    """A complete or partially written entry in the cache directory."""

    path: Path
    size_bytes: int
    #: Seconds since the epoch.
    last_used: float

    @property
    def is_partial(self) -> bool:
        return self.path.suffix == ".partial"

    def read_annotations(self) -> dict[str, Any] | None:
        """Return the unverified annotations, such as "model" and "precision", or None if the header is unreadable."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError), self.path.open("rb") as file:
            return entry_format.read_annotations(file)
        return None


def find_directory() -> Path | None:
    """Return the cache directory, or None if there is neither ``GRAPHKILN_CACHE`` nor a home directory."""
    try:
        return Path(os.environ.get("GRAPHKILN_CACHE") or platformdirs.user_cache_dir("graphkiln")).expanduser()
    except RuntimeError:
        return None


def list_entries(directory: Path) -> list[EntryFile]:
    """Return the entries in `directory`, most recently used first."""
    entries = []
    for path in directory.iterdir() if directory.exists() else ():
        if _ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another process has just deleted it
                status = path.lstat()
                entries.append(EntryFile(path, status.st_size, status.st_mtime))
    return sorted(entries, key=lambda entry: -entry.last_used)


def clear_entries(directory: Path) -> int:
    """Delete all entries in `directory`, and return their total size in bytes."""
    for entry in (entries := list_entries(directory)):
        entry.path.unlink(missing_ok=True)
    return sum(entry.size_bytes for entry in entries)


def _evict_entries(directory: Path, incoming_bytes: int) -> None:
    """Evict least recently used entries from `directory` until `incoming_bytes` fits within `MAX_CACHE_BYTES`."""
    total_bytes = incoming_bytes
    for entry in list_entries(directory):
        is_stale = entry.is_partial and entry.last_used < time.time() - _PARTIAL_TIMEOUT_SECONDS
        total_bytes += 0 if is_stale else entry.size_bytes
        if is_stale or total_bytes > MAX_CACHE_BYTES:
            with contextlib.suppress(OSError):
                entry.path.unlink()
                _logger.info("evicted cache entry %s (%d bytes)", entry.path, entry.size_bytes)


def read_program(path: Path) -> tuple[Program, dict[str, Any]] | None:
    """Return the program and annotations of the entry at `path`, or None if it is missing, corrupt or untrusted."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # An entry is machine code, so no other user may have written it.
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(f"writable by another user: uid={status.st_uid}, mode={status.st_mode:o}")
            return entry_format.read_entry(file, path.stem)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:  # a compile would need even more memory
            raise GraphkilnError(f"out of memory: cannot map the cache entry '{path}'") from None
        _logger.debug("cannot use cache entry %s: %s", path, error)
        return None


def write_program(path: Path, program: Program, annotations: dict[str, Any]) -> None:
    """Store `program` and `annotations` atomically at `path`. A full or read-only disk is not an error."""
    if len(program.constants) > MAX_CACHE_BYTES:
        return
    partial_path = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict_entries(path.parent, len(program.constants) + len(program.runtime_object) + len(program.model_object))
        with open(os.open(partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            entry_format.write_entry(file, path.stem, program, annotations)
        partial_path.replace(path)
    except OSError as error:
        _logger.info("cannot write cache entry %s: %s", path, error)
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()
