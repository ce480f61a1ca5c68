"""The `cache` tool: a listing of the cache of compiled models, and its deletion."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from graphkiln.errors import GraphkilnError
from graphkiln.runtime.cache import store
from graphkiln.tools.common import atomic


@dataclass(frozen=True)
class CachedModel:
    """One cache entry."""

    #: The path that the model was first loaded from.
    model: str
    precision: str
    bytes: int
    last_used: str
    file: str


@dataclass(frozen=True)
class Cache:
    """The result of `cache`, whose field names are the keys of `cache --json`."""

    #: None if there is no home directory and GRAPHKILN_CACHE is not set.
    folder: str | None
    bytes: int
    most_bytes: int
    #: Most recently used first.
    entries: list[CachedModel]
    cleared_bytes: int


def _describe_entry(entry: store.EntryFile) -> CachedModel:
    annotations = {"model": "(incomplete)" if entry.is_partial else "(corrupt)", **(entry.read_annotations() or {})}
    last_used = datetime.fromtimestamp(entry.last_used).isoformat(" ", "seconds")
    model = atomic.resolve_destination(Path(str(annotations["model"])))  # `convert` and `quantize` load temporary files
    return CachedModel(str(model), str(annotations.get("precision", "")), entry.size_bytes, last_used, entry.path.name)


def cache(clear: bool = False) -> Cache:
    """Return the contents of the cache, after deleting all entries if `clear` is set.

    Loaded models remain valid.
    """
    if (directory := store.find_directory()) is None:
        return Cache(None, 0, store.MAX_CACHE_BYTES, [], 0)
    try:
        cleared_bytes = store.clear_entries(directory) if clear else 0
        entries = [] if clear else list(map(_describe_entry, store.list_entries(directory)))
    except OSError as error:
        verb = "clear" if clear else "read"
        raise GraphkilnError(f"cannot {verb} the cache in '{directory}': {error.strerror}") from None
    return Cache(str(directory), sum(entry.bytes for entry in entries), store.MAX_CACHE_BYTES, entries, cleared_bytes)
