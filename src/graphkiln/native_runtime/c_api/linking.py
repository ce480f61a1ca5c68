"""Linking of a model's code, its C API and the native runtime into one object file."""

from dataclasses import dataclass

import xxhash

from graphkiln.codegen import object_code
from graphkiln.llvm_ir.builder import Module
from graphkiln.native_runtime.c_api.interface import CApi
from graphkiln.native_runtime.c_api.lifecycle import register_model, unregister_model
from graphkiln.native_runtime.core import build_runtime_module
from graphkiln.native_runtime.functions import add_functions
from graphkiln.program import Program
from graphkiln.target.registry import get_baseline_target
from graphkiln.target.target import Target


@dataclass(frozen=True)
class CLibrary:
    """The target of an exported model, and the prefix of its C names."""

    target: Target
    name: str

    def compile_object(self, model: Module, program: Program) -> bytes:
        """Return one object file with the module `model`, the C API for `program`, and the native runtime."""
        # The API must run on any CPU of the architecture, to report the features that the model's code lacks.
        api, runtime = Module(baseline := get_baseline_target(self.target)), build_runtime_module(baseline)
        add_functions(runtime, register_model, unregister_model)
        CApi(program, self.target).add_to_module(api, self.name)
        # The models of an executable share one runtime, unless they come from releases whose runtimes differ.
        digest = xxhash.xxh3_64_hexdigest(str(runtime).encode())
        weak_symbols = {name: f"{name}_{digest}" for name in runtime.functions if name.startswith("kiln_")}
        return object_code.link_modules([model, api, runtime], weak_symbols, f"{self.name}_")
