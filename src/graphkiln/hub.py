"""The resolver for ``hf:OWNER/REPO/FILE`` sources, which uses the Hugging Face Hub client and its cache."""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from graphkiln.errors import GraphkilnError

_logger = logging.getLogger(__name__)
_Source = TypeVar("_Source")
#: As in the client's ``hf://`` URIs, any other revision that contains a slash must be percent-encoded.
_REVISION_PATTERN = r"refs/pr/\d+|refs/convert/[\w.-]+|[^/]+"


def resolve_source(source: _Source) -> _Source | Path:
    """Download an ``hf:`` `source` with its external data and return its path. Return any other source unchanged."""
    if not isinstance(source, str) or not source.startswith("hf:"):
        return source
    match = re.fullmatch(rf"hf:([^/@]+/[^/@]+)(?:@((?>{_REVISION_PATTERN})))?/(.*[^/])", source)
    if match is None or not _is_safe_relative_path(file := PurePosixPath(match[3])):
        raise GraphkilnError(f"invalid source {source!r}: expected hf:OWNER/REPO/FILE or hf:OWNER/REPO@REVISION/FILE")
    path = _download_file(match[1], file, match[2] and unquote(match[2]))
    commit = path.parents[len(file.parts) - 1].name  # the client's cache has one snapshot directory per commit
    for location in map(PurePosixPath, _list_external_files(path)):
        if _is_safe_relative_path(location):  # the frontend rejects any other location, and names it
            _download_file(match[1], file.parent / location, commit)
    return path


def _is_safe_relative_path(path: PurePosixPath) -> bool:
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _download_file(repository: str, file: PurePosixPath, revision: str | None) -> Path:
    """Download `file` from `repository` at `revision` into the client's cache, and return its local path."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise GraphkilnError(f"repository {repository!r} requires a client: pip install huggingface_hub") from None
    _logger.info("fetching %s from %s at revision %s", file, repository, revision or "main")
    try:
        return Path(hf_hub_download(repository, str(file), revision=revision))
    except Exception as error:  # the exceptions of the client and of its HTTP library share no narrower base class
        cause = " ".join(str(error).split())
        raise GraphkilnError(f"cannot download {str(file)!r} from repository {repository!r}: {cause}") from error


def _list_external_files(path: Path) -> list[str]:
    """Return the external data locations that the model at `path` refers to."""
    # Searching for the key first avoids importing onnx for a self-contained model.
    if path.suffix != ".onnx" or b"location" not in (content := path.read_bytes()):
        return []
    from graphkiln.frontends.common.interface import ModelFile
    from graphkiln.frontends.onnx.model_file import list_external_files

    return list_external_files(ModelFile(content, path))
