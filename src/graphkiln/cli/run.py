"""The `run` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.common.options import Inputs, Source, add_load_options
from graphkiln.cli.common.terminal import print_tensors
from graphkiln.tools.common.tensor_summary import summarize_tensors
from graphkiln.tools.run import run


@add_load_options()
def run_model(
    source: Source,
    inputs: Inputs,
    output: Annotated[Path, typer.Option(metavar="OUT.npz", help="The output file.")],
    **options: Any,
) -> None:
    """Run MODEL once, and write its outputs to an .npz file."""
    print_tensors("output", summarize_tensors(run(source, inputs, output, **options)))
