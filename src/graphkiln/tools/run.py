"""The `run` tool: one inference from input files to an `.npz` file."""

from pathlib import Path
from typing import Any, Unpack

from numpy.typing import NDArray

from graphkiln.loader import load
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import atomic, npz
from graphkiln.tools.common.arguments import LoadOptions, list_model_files, resolve_model_path
from graphkiln.tools.common.tensor_files import Tensors, read_feed


@ensure_large_stack
def run(
    source: str | Path, inputs: Tensors, output: str | Path, **options: Unpack[LoadOptions]
) -> dict[str, NDArray[Any]]:
    """Run `source` with `options` on `inputs`, write its outputs to the `.npz` file `output`, and return them."""
    source = resolve_model_path(source)
    model = load(source, **options)
    atomic.check_output_path(list_model_files(source, model.external_files), Path(output))
    outputs = model.run(read_feed(inputs, model))
    npz.write_arrays(Path(output), outputs)
    return outputs
