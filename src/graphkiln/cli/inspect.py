"""The `inspect` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import Json, OptionalInputs, Source, add_load_options
from graphkiln.cli.common.terminal import format_names, get_kernel_cells
from graphkiln.tools.inspect import Inspection, dump_kernel, graph_after, inspect

_STAGE_HELP = "Print the graph after 'import', a pass or a lowering step."


@add_load_options()
def inspect_model(
    source: Source,
    as_json: Json = False,
    stage: Annotated[str | None, typer.Option("--graph-after", metavar="STEP", help=_STAGE_HELP)] = None,
    loop_ir: Annotated[str | None, typer.Option(metavar="KERNEL", help="Print a kernel's loop IR.")] = None,
    llvm_ir: Annotated[str | None, typer.Option(metavar="KERNEL", help="Print a kernel's LLVM IR.")] = None,
    assembly: Annotated[str | None, typer.Option(metavar="KERNEL", help="Print a kernel's assembly.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report of the graph.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Add kernel timings to the HTML report.")] = False,
    inputs: OptionalInputs = None,
    **options: Any,
) -> None:
    """Print the inputs, outputs, applied passes and kernels of MODEL."""
    kernel_by_level = {"loop_ir": loop_ir, "llvm_ir": llvm_ir, "assembly": assembly}
    dumps = [(kernel, level) for level, kernel in kernel_by_level.items() if kernel is not None]
    if as_json + (stage is not None) + len(dumps) > 1:
        raise typer.BadParameter("--json, --graph-after, --loop-ir, --llvm-ir and --assembly are mutually exclusive")
    if html is None and (profile or inputs):
        raise typer.BadParameter("--profile and --input require --html")
    if html is not None:
        from graphkiln.tools.page import write_page  # noqa: PLC0415 - it imports the compiler

        write_page(source, html, profile, inputs, **options)
    if stage is not None:
        terminal.print_text(graph_after(source, stage, **options))
    elif dumps:
        terminal.print_text(dump_kernel(source, *dumps[0], **options))
    elif html is None or as_json:
        (terminal.print_json if as_json else _print_inspection)(inspect(source, **options))
    else:
        terminal.print_text(f"wrote {html}")


def _print_inspection(result: Inspection) -> None:
    terminal.print_tensors("input", result.inputs)
    terminal.print_tensors("output", result.outputs)
    terminal.print_table(("pass", "rewrites"), (row for row in result.passes.items() if row[1]), ["rewrites"])
    rows = ((*get_kernel_cells(x), format_names(x.operations), format_names(x.sources)) for x in result.kernels)
    terminal.print_table((*terminal.KERNEL_HEADERS, "operations", "nodes"), rows)
    terminal.print_text(f"kernel launches: {len(result.kernels)}, cpu: {result.cpu}")
