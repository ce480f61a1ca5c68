"""The `convert` command."""

from typing import Annotated, Any

import typer

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import Json, KilnOutput, OptionalInputs, Source, Tolerance, add_load_options

_ElementTypes = Annotated[
    list[str] | None, typer.Option(metavar="[NAME=]TYPE", help="Change the element type to TYPE. Repeatable.")
]


@add_load_options("precision", "threads", "cpu")
def convert_model(
    source: Source,
    output: KilnOutput,
    weights: Annotated[str | None, typer.Option(metavar="fp16", help="Store the weights in 16 bits.")] = None,
    input_layout: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]LAYOUT", help="Change image inputs to NHWC or NCHW. Repeatable.")
    ] = None,
    input_type: _ElementTypes = None,
    output_type: _ElementTypes = None,
    check: Annotated[bool, typer.Option(help="Compare the file's outputs with those of the unoptimized graph.")] = True,
    inputs: OptionalInputs = None,
    tolerance: Tolerance = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Optimize MODEL, and write it as a portable .kiln file."""
    from graphkiln.tools.convert import convert  # noqa: PLC0415 - it imports the compiler

    options["input_layout"] = _parse_tensor_settings(input_layout, "--input-layout")
    options["input_type"] = _parse_tensor_settings(input_type, "--input-type")
    options["output_type"] = _parse_tensor_settings(output_type, "--output-type")
    result = convert(source, output, weights=weights, check=check, inputs=inputs, tolerance=tolerance, **options)
    if as_json:
        terminal.print_json(result)
        return
    terminal.print_tensors("input", result.inputs)
    terminal.print_tensors("output", result.outputs)
    before, after = result.before.operations, result.after.operations
    rows = [(kind, before.get(kind, 0), after.get(kind, 0)) for kind in after | before]
    rows.append(("total", sum(before.values()), sum(after.values())))
    terminal.print_table(("operation", "before", "after"), rows, ["before", "after"])
    terminal.print_text(f"size: {result.before.bytes:,} bytes before, {result.after.bytes:,} after")
    if result.differences is not None:
        error = max((difference.relative_error or 0.0 for difference in result.differences), default=0.0)
        kind = "the supplied" if inputs else "synthetic"
        terminal.print_text(f"check passed on {kind} inputs: relative error {error:.1e} against the unoptimized graph")


def _parse_tensor_settings(values: list[str] | None, flag: str) -> str | dict[str, str] | None:
    """Parse the `values` of the option `flag`: one ``VALUE``, or any number of ``NAME=VALUE``."""
    if not values or (len(values) == 1 and "=" not in values[0]):
        return values[0] if values else None
    if not all("=" in value for value in values):
        raise typer.BadParameter(f"expected one VALUE, or NAME=VALUE for each tensor, got {values}", param_hint=flag)
    return {name: setting for name, _, setting in (value.rpartition("=") for value in values)}
