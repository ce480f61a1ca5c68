"""Each kernel on each x86-64 instruction set, selected by CPU name: its assembly on any host, and its results."""

import re

import pytest
from machine_code.native import check_against_interpreter
from machine_code.workloads import WORKLOADS, get_target_by_cpu, require_cpu

from graphkiln.codegen.object_code import emit_assembly
from graphkiln.compiler import generate_llvm_ir

#: The vector register, and the multiply-add instructions for int16 and for int8.
INSTRUCTION_SETS = {
    "haswell": ("ymm", "vpmaddwd", "vpmaddwd"),
    "alderlake": ("ymm", r"\{vex\}\s+vpdpwssd", r"\{vex\}\s+vpdpbusd"),
    "skylake-avx512": ("zmm", "vpmaddwd", "vpmaddwd"),
    "cascadelake": ("zmm", "vpdpwssd", "vpdpbusd"),
    "znver5": ("zmm", "vpdpwssd", "vpdpbusd"),
}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("cpu", INSTRUCTION_SETS)
def test_assembly_uses_expected_instructions(cpu, name):
    (register, int16_instruction, int8_instruction), workload = INSTRUCTION_SETS[cpu], WORKLOADS[name]
    driver = generate_llvm_ir(workload.create_graph(), get_target_by_cpu(cpu), workload.precision)
    assert workload.kernel_kind in [kernel.kind for kernel in driver.kernels]
    assembly = emit_assembly(driver.module)
    instruction = {"half": int16_instruction, "int8": int8_instruction}.get(name.split()[0], r"vfmadd\d+ps")
    assert re.search(rf"{instruction}\s.*%{register}", assembly)
    assert register == "zmm" or "zmm" not in assembly
    assert int8_instruction != "vpmaddwd" or "vpdp" not in assembly


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("cpu", [pytest.param(cpu, marks=require_cpu(cpu)) for cpu in INSTRUCTION_SETS])
def test_results_match_interpreter(cpu, name):
    workload = WORKLOADS[name]
    options = {"tolerance": workload.tolerance, "precision": workload.precision}
    assert (
        workload.kernel_kind
        in check_against_interpreter(workload.build, workload.x, cpu=cpu, free=[0], **options).kinds
    )
