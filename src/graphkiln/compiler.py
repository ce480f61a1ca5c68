"""The compiler's pipeline from a model to a program, and dumps of its intermediate forms."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import frontends, limits, progress
from graphkiln.codegen import object_code
from graphkiln.codegen.driver import Driver
from graphkiln.codegen.program_builder import build_program
from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, dims
from graphkiln.llvm_ir.builder import Module
from graphkiln.loop_ir.printer import format_kernel
from graphkiln.lowering.pipeline import lower_graph
from graphkiln.native_runtime.c_api import CLibrary
from graphkiln.native_runtime.cpython_binding import compile_python_runtime
from graphkiln.options import CompileOptions
from graphkiln.passes import optimize
from graphkiln.program import Program
from graphkiln.schedule.plan import Launch, walk_steps
from graphkiln.schedule.scheduler import schedule_graph
from graphkiln.target.registry import get_host_target
from graphkiln.target.target import Target
from graphkiln.threads import call_llvm


def generate_llvm_ir(
    graph: Graph, target: Target, precision: str = "fp32", report: progress.ProgressCallback = progress.log_stage
) -> Driver:
    """Return the LLVM module of the optimized `graph` for `target` and `precision`, passing each stage to `report`.

    The graph is lowered and scheduled first.
    """
    with dims.open_symbol_scope():
        report("selecting kernels")
        plan = schedule_graph(lower_graph(graph, target, precision), target)
        report("generating LLVM IR")
        return Driver(Module(target), plan)


def compile_graph(
    graph: Graph,
    cpu: str | None = None,
    precision: str = "fp32",
    *,
    library: CLibrary | None = None,
    report: progress.ProgressCallback = progress.log_stage,
) -> Program:
    """Compile `graph` for `cpu` and `precision`, or for the C `library`, passing each stage name to `report`.

    No optimization pass runs. With `library`, the program is one object file.
    """
    target = library.target if library else get_host_target(cpu)
    driver = generate_llvm_ir(graph, target, precision, report)
    program = build_program(graph, driver, target)
    report(f"generating machine code for {len(driver.kernels)} launches")
    if library:
        return replace(program, model_object=call_llvm(lambda: library.compile_object(driver.module, program)))
    runtime_object = call_llvm(lambda: compile_python_runtime(target))
    model_object = call_llvm(lambda: object_code.emit_object(driver.module))
    return replace(program, runtime_object=runtime_object, model_object=model_object)


def import_source(source: Any, options: CompileOptions) -> frontends.ImportedModel:
    """Import the model `source` with the `shapes`, `keep` and `signature` of `options`."""
    return frontends.import_model(source, shapes=options.shapes, keep=options.keep, signature=options.signature)


def compile_model(
    source: Any, options: CompileOptions, library: CLibrary | None = None
) -> tuple[Program, Sequence[Path]]:
    """Compile the model `source` with `options`, for the C `library` if one is given.

    Return the program and the model's external data files.
    """
    get_host_target(options.cpu)  # reject an unknown CPU name before the import
    with limits.enforce_limits(), np.errstate(all="ignore"), progress.show_progress() as report:
        report("importing the model")
        imported = import_source(source, options)
        graph, counts = optimize(
            imported.graph, options.disable, options.rules, lambda name, _: report(f"optimizing ({name})")
        )
        program = compile_graph(graph, options.cpu, options.precision, library=library, report=report)
    return replace(program, passes=counts, metadata=imported.metadata), imported.external_files


def build_graph_stages(source: Any, options: CompileOptions, last_stage: str | None = None) -> dict[str, Graph]:
    """Return the graph of `source` under `options` after each stage, by stage name, at least up to `last_stage`.

    The stages are the import, each pass and each lowering step. The lowering steps are omitted if `last_stage` names an
    earlier stage. A repeated pass keeps its last result.
    """
    stages = {"import": import_source(source, options).graph}
    graph, _ = optimize(stages["import"], options.disable, options.rules, stages.__setitem__)
    if last_stage not in stages:
        with dims.open_symbol_scope():
            lower_graph(graph, get_host_target(options.cpu), options.precision, stages.__setitem__)
    return stages


def dump_kernel(source: Any, kernel_name: str, options: CompileOptions, level: str) -> str:
    """Return the kernel `kernel_name` of `source` under `options` at `level`: "loop_ir", "llvm_ir" or "assembly".

    The last two include the functions that the kernel calls, such as its microkernels.
    """
    graph, _ = optimize(import_source(source, options).graph, options.disable, options.rules)
    driver = generate_llvm_ir(graph, get_host_target(options.cpu), options.precision)
    launches = (step for step in walk_steps(driver.plan.steps) if isinstance(step, Launch))
    kernels = {info.name: launch.kernel for info, launch in zip(driver.kernels, launches, strict=True)}
    if kernel_name not in kernels:
        raise GraphkilnError(f"unknown kernel {kernel_name!r}: expected one of {', '.join(kernels)}")
    if level == "loop_ir":
        return format_kernel(kernels[kernel_name])
    module = driver.module.extract_function(kernel_name)
    return str(module) if level == "llvm_ir" else object_code.emit_assembly(module)
