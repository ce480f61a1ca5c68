"""External data: weights in files next to the model file, which are memory-mapped instead of copied."""

import mmap
import os
from pathlib import Path

from graphkiln.errors import GraphkilnError


def _find_hub_blob_directory(model_path: Path) -> Path | None:
    """Return ``models--OWNER--REPO/blobs`` if `model_path` is in a snapshot of a Hugging Face cache."""
    for directory in Path(os.path.realpath(model_path.parent)).parents:
        if directory.name == "snapshots" and "--" in directory.parent.name:
            return directory.parent / "blobs"
    return None


def _is_model_data(data_path: Path, model_path: Path) -> bool:
    """Return whether `data_path` resolves into the directory of `model_path` or to a blob of its hub repository.

    A repository's blob may be a symlink into ``blobs/<xx>/<hash>`` at the cache's root. All repositories share that
    store, so a file in it is accepted only if this repository links to it.
    """
    target = Path(os.path.realpath(data_path))
    if target.is_relative_to(os.path.realpath(model_path.parent)):
        return True
    blob_directory = _find_hub_blob_directory(model_path)
    if blob_directory is None or not blob_directory.is_dir():
        return target.is_relative_to(os.path.dirname(os.path.realpath(model_path)))
    shared_store = blob_directory.parent.parent / "blobs"
    if target.is_relative_to(os.path.realpath(shared_store)):
        return any(os.path.realpath(blob) == str(target) for blob in blob_directory.iterdir())
    return target.is_relative_to(os.path.realpath(blob_directory))


class ExternalData:
    """A reader for the external data files of the model at `model_path`."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._mappings: dict[str, memoryview] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(map(Path, self._mappings))

    def read_bytes(self, location: str, start: int, length: int | None) -> memoryview:
        """Return `length` bytes at offset `start` of the file `location`, or all the rest if `length` is None."""
        if location not in self._mappings:
            self._mappings[location] = self._map_file(location)
        content = self._mappings[location]
        stop = max(start, len(content)) if length is None else start + length
        if not 0 <= start <= stop <= len(content):
            raise GraphkilnError(
                f"external data range {start}:{stop} is out of bounds for {location!r} of {len(content)} bytes: "
                "the file is truncated or belongs to another model"
            )
        return content[start:stop]

    def _map_file(self, location: str) -> memoryview:
        """Memory-map the file `location`, which must be in the model directory."""
        if self._model_path is None:
            raise GraphkilnError(f"external data {location!r} requires the model to be loaded by its path")
        directory = self._model_path.parent
        path = Path(os.path.realpath(directory / location))
        relative_path = Path(os.path.normpath(location))
        escapes_directory = relative_path.anchor or ".." in relative_path.parts
        if escapes_directory or not _is_model_data(directory / location, self._model_path):
            raise GraphkilnError(f"external data {location!r} is outside the model directory {str(directory)!r}")
        try:
            if not path.is_file():
                raise GraphkilnError(f"external data {location!r} is missing from directory {str(directory)!r}")
            with path.open("rb") as file:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
        except OSError as error:
            raise GraphkilnError(f"cannot read external data {location!r}: {error.strerror}") from None
