"""The `verify` command."""

from typing import Annotated, Any

import typer

from graphkiln.cli.common import terminal
from graphkiln.cli.common.options import TENSOR_METAVAR, Json, OptionalInputs, Source, Tolerance, add_load_options
from graphkiln.tools.common.baseline_runtimes import LOADERS
from graphkiln.tools.common.comparison import Difference

#: Statuses 1 and 2 indicate errors.
_MISMATCH_EXIT_STATUS = 3
_METRIC_HEADERS = ("max error", "relative error", "tolerance", "cosine")
_EXPECT_HELP = "Expected outputs, as for --input. Repeatable."
_AGAINST_HELP = f"The baseline runtime to compare with: {', '.join(LOADERS)}."


@add_load_options()
def verify_model(
    source: Source,
    inputs: OptionalInputs = None,
    expect: Annotated[list[str] | None, typer.Option(metavar=TENSOR_METAVAR, help=_EXPECT_HELP)] = None,
    against: Annotated[str | None, typer.Option(metavar="RUNTIME", help=_AGAINST_HELP)] = None,
    tolerance: Tolerance = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compare the outputs of MODEL with a reference, and find the pass or kernel that causes a mismatch."""
    from graphkiln.tools.verify import verify  # noqa: PLC0415 - it imports the compiler

    result = verify(source, inputs, expect, against, tolerance, **options)
    if as_json:
        terminal.print_json(result)
    else:
        terminal.print_tensors("input", result.inputs)
        terminal.print_table(("output", *_METRIC_HEADERS, "result"), map(_format_row, result.outputs), _METRIC_HEADERS)
        terminal.print_text(f"{'passed' if result.passed else 'FAILED'} (reference: {result.reference})")
        if result.explanation:
            terminal.print_text(result.explanation)
    if not result.passed:
        raise typer.Exit(_MISMATCH_EXIT_STATUS)


def _format_row(output: Difference) -> tuple[str, ...]:
    if output.remark:
        return output.name, "", "", "", "", output.remark
    errors = (f"{error:.1e}" for error in (output.max_error, output.relative_error, output.tolerance))
    return output.name, *errors, f"{output.cosine:.7f}", "ok" if output.matches else "differs"
