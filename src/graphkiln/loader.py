"""The model loader, which reads a compiled program from the cache or invokes the compiler."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphkiln import hub, limits
from graphkiln.errors import GraphkilnError
from graphkiln.memory import HUGE_PAGE_BYTES, trim_heap
from graphkiln.options import CompileOptions, Shapes
from graphkiln.program import Program
from graphkiln.runtime import Model
from graphkiln.runtime.cache import digests
from graphkiln.runtime.cache.lookup import SourceDigests, load_or_compile_program
from graphkiln.runtime.model import validate_thread_count
from graphkiln.threads import ensure_large_stack


@ensure_large_stack
def load(
    source: Any,
    precision: str = "fp32",
    threads: int | None = None,
    shapes: Shapes | None = None,
    keep: Sequence[str] = (),
    disable: Sequence[str] = (),
    cpu: str | None = None,
    rules: Sequence[Any] = (),
    signature: str | None = None,
) -> Model:
    """Load `source` with `precision`, `threads`, `shapes`, `keep`, `disable`, `cpu`, `rules` and `signature`.

    The model is compiled, or read from the cache, and returned ready to run.

    Args:
        source: a path, ``hf:OWNER/REPO/FILE``, bytes or an ``onnx.ModelProto``. The result keeps no reference to it,
            only the path and the digests of a file.
        precision: "fp32" computes in the model's own types; "half" uses 16-bit GEMM operands where that is faster.
        threads: the thread count; by default, the number of cores available to this process.
        shapes: specializes dynamic dimensions, by input (None skips an axis) or by the name of a dimension.
        keep: names of intermediate tensors to add to the outputs.
        disable: names of passes to skip.
        cpu: an LLVM CPU name such as "haswell"; by default, the host CPU.
        rules: user-defined rewrite rules.
        signature: the signature of a TFLite model to run; by default "serving_default", or else the first.
    """
    options = CompileOptions(precision, shapes, keep, disable, cpu, signature, rules)
    validate_thread_count(threads)  # reject an invalid count before the compiler runs
    source = hub.resolve_source(source)
    # A later change of the working directory, or of the caller's buffer, must have no effect.
    if isinstance(source, str | os.PathLike):
        source = Path(os.fsdecode(source)).absolute()
    elif isinstance(source, bytearray | memoryview):
        source = bytes(source)
    program, source_digests = _load_program(source, options)
    if not isinstance(source, Path) or source_digests is None:
        return Model(program, threads)
    return Model(program, threads, functools.partial(recompile_file, str(source), source_digests, options))


def recompile_file(path: str, expected_digests: SourceDigests, options: CompileOptions) -> Program:
    """Return the program for the model at `path` and `options`, provided its files still have `expected_digests`.

    Unpickling a model calls this if the pickled code cannot run in this process. Pickles refer to this function and to
    `CompileOptions` by name, so renaming either, or changing the signature, invalidates existing pickles.
    """
    if digests.compute_file_digest(Path(path)) == expected_digests[0]:
        program, actual_digests = _load_program(Path(path), options)
        if actual_digests == expected_digests:
            return program
    raise GraphkilnError(f"{path!r} or its external data was modified or deleted after the model was loaded")


@limits.enforce_limits()
def _load_program(source: Any, options: CompileOptions) -> tuple[Program, SourceDigests | None]:
    """Return the program for `source` and `options`, and the digests of its files if they are known."""
    return load_or_compile_program(source, options, lambda: _compile_source(source, options))


def _compile_source(source: Any, options: CompileOptions) -> tuple[Program, Sequence[Path]]:
    """Compile `source` with `options`, and return the program and the external data files that it was built from."""
    from graphkiln.compiler import compile_model  # noqa: PLC0415 - a cache hit must not import the compiler

    program, files = compile_model(source, options)
    if len(program.constants) > HUGE_PAGE_BYTES:
        trim_heap()
    return program, files
