"""Compilation of a module to machine code with LLVM."""

from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from graphkiln.llvm_ir.builder import Module
from graphkiln.target.target import Target


def _optimize_module(
    module: Module, context: llvm.ContextRef | None = None
) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    """Parse, verify and optimize `module` in `context`, and return it with its target machine."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = module.target
    assert isinstance(target, Target)
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.baseline_cpu, target.llvm_features, opt=2, reloc="pic", codemodel="small"
    )
    parsed = llvm.parse_assembly(str(module), context or llvm.create_context())
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The generators vectorize, unroll and hoist by themselves, so a few cleanup passes suffice.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, parsed


def emit_object(module: Module) -> bytes:
    machine, parsed = _optimize_module(module)
    return bytes(machine.emit_object(parsed))


def emit_assembly(module: Module) -> str:
    machine, parsed = _optimize_module(module)
    return str(machine.emit_assembly(parsed))


def link_modules(modules: Sequence[Module], weak_names: Mapping[str, str], export_prefix: str) -> bytes:
    """Link `modules` into one object file, with weak linkage for `weak_names`, exporting names with `export_prefix`.

    The target is that of the first module. Each function in `weak_names` is renamed to its value there and gets weak
    linkage, so a linker keeps one copy.
    """
    context = llvm.create_context()
    (machine, linked), *others = (_optimize_module(module, context) for module in modules)
    for _, other in others:
        linked.link_in(other)
    for function in linked.functions:
        if function.name in weak_names:
            function.name, function.linkage = weak_names[function.name], "weak_any"
        elif not function.is_declaration and not function.name.startswith(export_prefix):
            function.linkage = "internal"
    return bytes(machine.emit_object(linked))
