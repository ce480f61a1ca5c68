"""The `inspect` tool: a summary of a compiled model, and dumps of its graph and kernels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from graphkiln import hub
from graphkiln.errors import GraphkilnError
from graphkiln.loader import load
from graphkiln.runtime import KernelInfo
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common.arguments import LoadOptions, create_compile_options
from graphkiln.tools.common.tensor_summary import TensorSummary


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`, whose field names are the keys of `inspect --json`."""

    cpu: str
    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    passes: dict[str, int]
    kernels: list[KernelInfo]


def inspect(source: str | Path, **options: Unpack[LoadOptions]) -> Inspection:
    """Return the inputs, outputs, rewrite count per pass and kernel launches of the model `source` with `options`."""
    model = load(source, **options)
    inputs, outputs = ([TensorSummary.from_tensor(x.name, x) for x in side] for side in (model.inputs, model.outputs))
    return Inspection(model.cpu, inputs, outputs, dict(model.passes), list(model.kernels))


@ensure_large_stack
def graph_after(source: str | Path, stage: str, **options: Unpack[LoadOptions]) -> str:
    """Return as text the graph of the model `source` with `options` after `stage`.

    `stage` is "import", a pass or a lowering step. For a pass that runs more than once, the last run counts. `options`
    are those of `graphkiln.load`.
    """
    from graphkiln import compiler, ir

    graphs = compiler.build_graph_stages(hub.resolve_source(source), create_compile_options(options), stage)
    if stage not in graphs:
        raise GraphkilnError(f"unknown stage {stage!r}: expected one of {', '.join(graphs)}")
    return ir.format_graph(graphs[stage])


@ensure_large_stack
def dump_kernel(source: str | Path, kernel: str, level: str, **options: Unpack[LoadOptions]) -> str:
    """Return the text of `kernel` in `source` with `options` at `level`: "loop_ir", "llvm_ir" or "assembly".

    `kernel` is a name that `inspect` lists. `options` are those of `graphkiln.load`.
    """
    from graphkiln import compiler

    if level not in ("loop_ir", "llvm_ir", "assembly"):
        raise GraphkilnError(f"unknown level {level!r}: expected one of loop_ir, llvm_ir, assembly")
    return compiler.dump_kernel(hub.resolve_source(source), kernel, create_compile_options(options), level)


def assembly(source: str | Path, kernel: str, **options: Unpack[LoadOptions]) -> str:
    """Return the assembly of `kernel` in the model `source`, compiled with `options`."""
    return dump_kernel(source, kernel, "assembly", **options)
