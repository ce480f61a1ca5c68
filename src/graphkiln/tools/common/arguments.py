"""The arguments that several tools accept, and their validation."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from graphkiln import hub
from graphkiln.errors import GraphkilnError
from graphkiln.options import CompileOptions, Shapes
from graphkiln.tools.common.baseline_runtimes import LOADERS


class LoadOptions(TypedDict, total=False):
    """The keyword arguments that a tool forwards to `graphkiln.load`."""

    precision: str
    threads: int | None
    shapes: Shapes | None
    keep: Sequence[str]
    disable: Sequence[str]
    cpu: str | None
    signature: str | None


def create_compile_options(options: Mapping[str, Any], **overrides: Any) -> CompileOptions:
    """Return the `CompileOptions` for the keyword arguments `options` of `graphkiln.load`, with `overrides`."""
    return CompileOptions(**{name: value for name, value in options.items() if name != "threads"} | overrides)


def resolve_model_path(source: object) -> Path:
    """Return the local path of `source`, a path or an ``hf:`` name, for a tool that needs a model file."""
    if not isinstance(source, str | os.PathLike):
        raise GraphkilnError(f"source must be a path, got {type(source).__name__}")
    return Path(hub.resolve_source(source))


def list_model_files(path: Path, external_files: Iterable[str | Path]) -> list[Path]:
    """Return `path`, followed by `external_files` resolved against its directory."""
    return [path, *(path.parent / name for name in external_files)]


def check_baseline(name: str, signature: str | None) -> None:
    """Raise `GraphkilnError` unless `name` is a baseline runtime that can select `signature`."""
    if name not in LOADERS:
        raise GraphkilnError(f"unknown baseline runtime against={name!r}: expected one of {', '.join(LOADERS)}")
    if signature is not None and name != "litert":
        raise GraphkilnError(f"signature={signature!r} requires against='litert', got against={name!r}")


def check_non_negative(name: str, value: float | None) -> None:
    """Raise `GraphkilnError` unless `value`, the argument for the parameter `name`, is None or finite and >= 0."""
    if value is not None and not 0 <= value < math.inf:
        raise GraphkilnError(f"{name} must be finite and non-negative, got {value}")
