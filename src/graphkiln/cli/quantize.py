"""The `quantize` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import Json, KilnOutput, Source, add_load_options

_MAX_LISTED_LAYERS = 8


@add_load_options("precision", "cpu")
def quantize_model(
    source: Source,
    output: KilnOutput,
    mode: Annotated[str, typer.Option(metavar="weight|dynamic|static", help="The quantization mode.")],
    bits: Annotated[int, typer.Option(metavar="N", help="Bits per weight: 8, or 4 with --mode weight.")] = 8,
    group: Annotated[
        int | None, typer.Option(metavar="N", help="Weights per scale; 0 is per channel. Default: 64, for 4 bits 32.")
    ] = None,
    calibration: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Real inputs, as .npz or .npy.")] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="The maximum number of calibration samples.")] = 256,
    method: Annotated[str, typer.Option(metavar="minmax|percentile|kl", help="The calibration method.")] = "minmax",
    max_error: Annotated[
        float | None, typer.Option(metavar="E", help="Use mixed precision to keep the relative L2 error below E.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Do not quantize this layer; * is a wildcard. Repeatable.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Quantize MODEL to 8 or 4 bits, and write it as a .kiln file."""
    from graphkiln.tools.quantize import quantize  # noqa: PLC0415 - it imports the compiler

    console = Console(stderr=True)
    progress = partial(track, console=console, transient=True, disable=not console.is_terminal)
    options.update(bits=bits, group=group, calibration=calibration, samples=samples, method=method, max_error=max_error)
    result = quantize(source, output, mode, exclude=exclude or (), progress=progress, **options)
    if as_json:
        terminal.print_json(result)
        return
    layers = ((x.name, x.format, f"{x.loss:.1e}") for x in result.layers[:_MAX_LISTED_LAYERS] if x.loss is not None)
    headers = ("most sensitive layers", "format", "error if quantized alone")
    terminal.print_table(headers, layers, headers[2:])
    terminal.print_table(("format", "layers"), result.formats.items(), ["layers"])
    before, after, errors = result.before, result.after, result.errors
    rows = [
        ("size, bytes", f"{before.bytes:,}", f"{after.bytes:,}"),
        ("time, ms", f"{before.ms:.3f}", f"{after.ms:.3f}"),
        ("mean error", 0, f"{sum(errors) / len(errors):.1e}"),
        ("max error", 0, f"{max(errors):.1e}"),
    ]
    terminal.print_table(("", "before", "after"), rows, ["before", "after"])
    validation_set = f"{len(errors)} for validation ({result.judged_on})"
    terminal.print_text(f"samples: {result.calibrated_on} for calibration, {validation_set}")
    if result.judged_on != "held-out":
        terminal.print_text("the error on other inputs may differ: pass several real inputs with --calibration")
