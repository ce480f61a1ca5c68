"""Atomic creation and replacement of output files and directories."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkiln.errors import GraphkilnError

_TEMPORARY_PREFIX = ".graphkiln-"


@contextmanager
def _replace_path(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield `path` with symlinks resolved, and a temporary path that is renamed to it if the block succeeds."""
    try:
        target = Path(os.path.realpath(path))  # `resolve` raises RuntimeError for a symlink loop
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=_TEMPORARY_PREFIX) as temporary_directory:
            temporary_path = Path(temporary_directory, target.name)
            yield target, temporary_path
            temporary_path.replace(target)
    except OSError as error:
        raise GraphkilnError(f"cannot write '{path}': {error.strerror or error}") from error


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file path that atomically replaces `path` if the block succeeds."""
    with _replace_path(path) as (target, temporary_path):
        if target.exists() and not target.is_file():
            raise GraphkilnError(f"cannot write '{path}': the output path is not a regular file")
        yield temporary_path


@contextmanager
def replace_kiln_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file path that atomically replaces `path`, which must end in ``.kiln``.

    The suffix check keeps swapped arguments from overwriting a model of another format.
    """
    if path.suffix.lower() != ".kiln":
        raise GraphkilnError(f"cannot write '{path}': the output file name must end in .kiln")
    with replace_file(path) as temporary_path:
        yield temporary_path


@contextmanager
def create_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path`, which must be new or empty, if the block succeeds."""
    with _replace_path(path) as (target, temporary_path):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise GraphkilnError(f"cannot write '{path}': the output path exists and is not an empty directory")
        temporary_path.mkdir()
        yield temporary_path


def resolve_destination(path: Path) -> Path:
    """Return the final location of the temporary file `path`, or `path` itself if it is not one."""
    return path.parent.parent / path.name if path.parent.name.startswith(_TEMPORARY_PREFIX) else path


def check_output_path(model_files: Iterable[Path], output: Path) -> None:
    """Raise `GraphkilnError` if `output` is the same file as one of `model_files`."""
    if output.exists() and any(map(output.samefile, model_files)):
        raise GraphkilnError(f"cannot write '{output}': the output path is a file of the source model")
