"""Progress reporting for compilation stages, as log records or as a spinner on a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[str], None]

_logger = logging.getLogger(__name__)


def log_stage(stage: str) -> None:
    """Log the compilation stage `stage`."""
    _logger.debug("compiling: %s", stage)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that reports the current compilation stage.

    If standard error is a terminal, the stage and the elapsed time appear on a transient line. Debug logging takes
    precedence, because log records would corrupt that line.
    """
    if _logger.isEnabledFor(logging.DEBUG) or not (sys.stderr and not sys.stderr.closed and sys.stderr.isatty()):
        yield log_stage
        return
    from rich import console, progress  # noqa: PLC0415 - only a terminal needs it

    columns = (progress.SpinnerColumn("line"), "compiling: {task.description}", progress.TimeElapsedColumn())
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as spinner:
        task = spinner.add_task("starting", total=None)
        yield lambda stage: spinner.update(task, description=stage, refresh=True)
