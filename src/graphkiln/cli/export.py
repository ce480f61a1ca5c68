"""The `export` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import Json, Source, add_load_options

_TARGET_HELP = "x86_64-linux-gnu or aarch64-linux-gnu. Default: the host."


@add_load_options("threads")
def export_model(
    source: Source,
    output_directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty output directory.")],
    target: Annotated[str | None, typer.Option(metavar="TRIPLE", help=_TARGET_HELP)] = None,
    name: Annotated[str, typer.Option(metavar="PREFIX", help="The prefix of the model's C symbols.")] = "model",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compile MODEL to an object file and a C header."""
    from graphkiln.tools.export import export  # noqa: PLC0415 - it imports the compiler

    result = export(source, output_directory, target, name=name, **options)
    if as_json:
        terminal.print_json(result)
        return
    terminal.print_tensors("input", result.inputs)
    terminal.print_tensors("output", result.outputs)
    terminal.print_table(("file", "bytes"), ((file, f"{size:,}") for file, size in result.files.items()), ["bytes"])
    terminal.print_text(f"target: {result.target}, cpu: {result.cpu}")
