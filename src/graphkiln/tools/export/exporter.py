"""`export`, which compiles a model and writes the files of its C library."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln import hub
from graphkiln.compiler import compile_model
from graphkiln.errors import GraphkilnError
from graphkiln.native_runtime.c_api import CLibrary
from graphkiln.native_runtime.c_api.weights import write_weights
from graphkiln.options import CompileOptions
from graphkiln.target.registry import get_cross_target
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import atomic
from graphkiln.tools.common.tensor_summary import TensorSummary
from graphkiln.tools.export import example
from graphkiln.tools.export.header import generate_header

#: The prefixes of symbols that the exported object file defines or imports.
_RESERVED_PREFIXES = ("graphkiln", "kiln", "pthread", "sem", "timer")


@dataclass(frozen=True)
class Export:
    """The result of `export`."""

    target: str
    cpu: str
    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    #: The size in bytes of each file written.
    files: dict[str, int]


@ensure_large_stack
def export(
    source: Any,
    folder: str | Path,
    target: str | None = None,
    cpu: str | None = None,
    name: str = "model",
    **options: Any,
) -> Export:
    """Compile `source` with `options` for `target` and `cpu`, and write the C library `name` into `folder`.

    The output directory `folder` must be new or empty.

    Args:
        target: a triple such as "aarch64-linux-gnu"; by default this machine's.
        cpu: an LLVM CPU name; by default this machine's or, with `target`, a baseline.
        name: the prefix of the model's C symbols, which must differ between the models of one program.
        options: `precision`, `shapes`, `keep`, `disable` and `signature`, as for `graphkiln.load`.
    """
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise GraphkilnError(f"name must be a C identifier that starts with a letter, got {name!r}")
    if name.partition("_")[0].lower() in _RESERVED_PREFIXES:
        raise GraphkilnError(f"name={name!r} has a reserved prefix, one of {', '.join(_RESERVED_PREFIXES)}")
    library = CLibrary(get_cross_target(target, cpu), name)
    with atomic.create_directory(Path(folder)) as directory:
        program, _ = compile_model(hub.resolve_source(source), CompileOptions(**options), library=library)
        with (directory / example.WEIGHTS_FILE_NAME).open("wb") as file:
            write_weights(file, program.constants)
        (directory / "model.o").write_bytes(program.model_object)
        (directory / "model.h").write_text(generate_header(program, library), "ascii")
        (directory / "main.c").write_text(example.generate_main(program, name), "ascii")
        (directory / "Makefile").write_text(example.generate_makefile(library.target), "ascii")
        files = {path.name: path.stat().st_size for path in sorted(directory.iterdir())}
    inputs = [TensorSummary.from_tensor(x.info.name, x.info) for x in program.inputs]
    outputs = [TensorSummary.from_tensor(x.info.name, x.info) for x in program.outputs]
    return Export(library.target.triple, library.target.cpu, inputs, outputs, files)
