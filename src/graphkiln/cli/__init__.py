"""The command-line interface. Each command has a module that calls a function of `graphkiln.tools`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import graphkiln
from graphkiln import limits
from graphkiln.cli import bench, cache, convert, export, inspect, passes, quantize, run, verify
from graphkiln.cli.common import terminal
from graphkiln.errors import GraphkilnError

app = typer.Typer(
    help="Compile trained neural networks to machine code for the CPU, and run them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run_model)
app.command("bench")(bench.benchmark_model)
app.command("verify")(verify.verify_model)
app.command("inspect")(inspect.inspect_model)
app.command("convert")(convert.convert_model)
app.command("quantize")(quantize.quantize_model)
app.command("export")(export.export_model)
app.command("cache")(cache.manage_cache)
app.command("passes")(passes.list_passes)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        terminal.print_text(f"graphkiln {graphkiln.__version__}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print the log to standard error.")] = False,
) -> None:
    if verbose:
        context.with_resource(terminal.print_log_records())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` and return the exit status: 1 for an invalid model or input, 2 for bad usage."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with limits.enforce_limits():
            return app(arguments or ["--help"], prog_name="graphkiln", standalone_mode=False) or 0
    except (GraphkilnError, OSError) as error:  # writing to standard output can raise OSError
        terminal.print_text(f"error: {error}", to_stderr=True)
        return 1
    except typer.TyperException as error:
        terminal.print_text(f"error: {error.format_message()} (see --help)", to_stderr=True)
        return error.exit_code
