"""Terminal output. All commands print through it, so that a name from a model never acts as markup or as an escape."""

import dataclasses
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from graphkiln.errors import format_shape
from graphkiln.runtime import KernelInfo
from graphkiln.tools.common.tensor_summary import TensorSummary

KERNEL_HEADERS = ("kernel", "kind", "format", "shape")
#: Files and pipes have no width limit, and tools such as grep need each row on one line.
_UNLIMITED_WIDTH = 10_000
_MAX_LISTED_NAMES = 4


def _escape_text(text: str) -> str:
    """Return `text` with escapes for control characters and for characters that the output encoding lacks."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_text(text: str, to_stderr: bool = False) -> None:
    """Print `text` with escapes to standard output, or to standard error if `to_stderr` is set."""
    typer.echo("\n".join(_escape_text(line.expandtabs()) for line in text.split("\n")), err=to_stderr)


def print_json(result: Any) -> None:
    """Print the dataclass or dict `result` as JSON, with escapes for everything but printable ASCII."""
    plain = json.loads(json.dumps(result, default=dataclasses.asdict), parse_constant=str)  # JSON has no Infinity
    typer.echo(json.dumps(plain, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numeric_headers: Sequence[str] = ()) -> None:
    """Print `rows` under `headers`, with the columns in `numeric_headers` aligned right.

    On a narrow terminal the other columns wrap, so no text is truncated.
    """
    columns = (
        Column(header, justify="right", no_wrap=True) if header in numeric_headers else Column(header, overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_escape_text(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    typer.echo("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def print_tensors(role: str, tensors: Sequence[TensorSummary]) -> None:
    """Print a table of `tensors` whose first header is `role`, "input" or "output"."""
    print_table((role, "type", "shape"), ((x.name, x.dtype, format_shape(x.shape)) for x in tensors))


def get_kernel_cells(kernel: KernelInfo) -> tuple[str, ...]:
    """Return the table cells of `kernel` for `KERNEL_HEADERS`."""
    return kernel.name, kernel.kind, kernel.number_format, kernel.shape


def format_names(names: Sequence[str]) -> str:
    """Return the first `_MAX_LISTED_NAMES` of `names`, followed by the number of omitted ones."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


class _EscapingHandler(logging.Handler):
    """A log handler that prints escaped records to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print_text(f"{record.relativeCreated / 1e3:7.3f} s  {record.name}: {self.format(record)}", to_stderr=True)


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print graphkiln's log records of every level to standard error while the context is active."""
    logger, handler = logging.getLogger("graphkiln"), _EscapingHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
