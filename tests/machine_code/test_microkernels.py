"""Each microkernel, selected by name: its assembly on any host, and its results natively or under emulation."""

import re

import numpy as np
import pytest
from export.programs import ExampleProgram, export_graph, get_arm_emulator, requires_aarch64_toolchain, trace_graph
from loop_ir.kernel_verification import list_launches
from machine_code.native import check_against_interpreter
from machine_code.workloads import WORKLOADS, Workload, build_integer_gemm, get_target_by_cpu, require_cpu, sample_bytes

from graphkiln.codegen.object_code import emit_assembly
from graphkiln.compiler import generate_llvm_ir
from graphkiln.ir import Conv, MatMul, Symbol, constant, interpret_graph
from graphkiln.ops import views
from graphkiln.ops.quantized_linear import IntegerProduct
from graphkiln.target.aarch64 import AArch64Target
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.registry import ARCHITECTURES

INT8_WINOGRAD = Workload(
    build_integer_gemm(Conv((1, 1), (1, 1), (1, 1), (1, 1)), sample_bytes(np.int8, 96, 128, 3, 3) >> 1),
    sample_bytes(np.uint8, 1, 128, 28, 28),
    "winograd",
)
#: Weights that need 9 bits without their zero point, and too few filters to shift them into 8.
INT16_GEMM = Workload(
    lambda x: IntegerProduct(MatMul())(
        x, constant(sample_bytes(np.int8, 131, 40)), constant(3, np.uint8), constant(100, np.int8)
    ),
    sample_bytes(np.uint8, 37, 131),
    "matmul",
)
#: For each microkernel: a workload, and the CPU names on which that workload selects it.
MICROKERNELS = {
    "fma_float32": (WORKLOADS["float32 GEMM"], "x86-64 haswell skylake-avx512 cortex-a72"),
    "fma_scaled_float32_inner_product": (WORKLOADS["float32 GEMM"], "znver5"),
    "pmaddwd_int16": (WORKLOADS["int8 GEMM"], "x86-64 haswell skylake-avx512"),
    "pmaddwd_scaled_int16": (WORKLOADS["half GEMM"], "haswell skylake-avx512"),
    "vpdpwssd_int16": (INT16_GEMM, "alderlake cascadelake"),
    "vpdpwssd_int16_inner_product": (INT8_WINOGRAD, "znver5"),
    "vpdpwssd_scaled_int16": (WORKLOADS["half GEMM"], "alderlake cascadelake"),
    "vpdpwssd_scaled_int16_inner_product": (WORKLOADS["half GEMM"], "znver5"),
    "vpdpbusd_uint8": (WORKLOADS["int8 GEMM"], "alderlake cascadelake"),
    "mla_int16": (WORKLOADS["int8 GEMM"], "cortex-a72"),
    "sdot_int8": (WORKLOADS["int8 GEMM"], "neoverse-n1"),
    "smmla_int8": (WORKLOADS["int8 GEMM"], "neoverse-v1"),
    "fmlal_scaled_float16": (WORKLOADS["half GEMM"], "neoverse-v1"),
}
#: The mnemonics of the instructions that differ between instruction sets.
MNEMONICS = {"fma": r"vfmadd\d+ps|mulps|fmla", "pmaddwd": "v?pmaddwd", "mla": "[su]?mlal?2?"}
CASES = [(name, cpu) for name, (_, cpus) in MICROKERNELS.items() for cpu in cpus.split()]


def is_aarch64(cpu):
    return isinstance(get_target_by_cpu(cpu), AArch64Target)


def list_microkernel_names(driver):
    return [x.kernel.microkernel.name for x in list_launches(driver.plan.steps) if hasattr(x.kernel, "microkernel")]


def build_emulated_program(graph, directory, cpu, precision="fp32"):
    export_graph(graph, directory, target="aarch64", cpu=cpu, precision=precision)
    return ExampleProgram(directory, get_arm_emulator("max"))


def test_every_microkernel_has_test_case():
    cpus = [cpu for architecture in ARCHITECTURES.values() for cpu in architecture.features_by_cpu]
    assert {x.name for cpu in cpus for x in MicrokernelSet(get_target_by_cpu(cpu)).microkernels} == set(MICROKERNELS)


@pytest.mark.parametrize(("name", "cpu"), CASES)
def test_microkernel_is_selected_and_uses_its_instruction(name, cpu):
    workload, instruction = MICROKERNELS[name][0], name.partition("_")[0]
    driver = generate_llvm_ir(workload.create_graph(), get_target_by_cpu(cpu), workload.precision)
    assert list_microkernel_names(driver) == [name]
    function = next(x for x in reversed(driver.module.functions) if re.fullmatch(r"microkernel_\d+", x))
    assembly = emit_assembly(driver.module.extract_function(function))
    assert re.search(rf"\s({MNEMONICS.get(instruction, instruction)})\s", assembly)


@pytest.mark.parametrize(
    ("name", "cpu"), [pytest.param(name, cpu, marks=require_cpu(cpu)) for name, cpu in CASES if not is_aarch64(cpu)]
)
def test_x86_microkernel_matches_interpreter(name, cpu):
    build, x, kernel_kind, precision, tolerance = MICROKERNELS[name][0]
    compiled = check_against_interpreter(build, x, cpu=cpu, free=[0], tolerance=tolerance, precision=precision)
    assert kernel_kind in compiled.kinds


@requires_aarch64_toolchain
@pytest.mark.parametrize(("name", "cpu"), [(name, cpu) for name, cpu in CASES if is_aarch64(cpu)])
def test_aarch64_microkernel_matches_interpreter(tmp_path, name, cpu):
    workload = MICROKERNELS[name][0]
    graph = workload.create_graph()
    (actual,) = build_emulated_program(graph, tmp_path / "model", cpu, workload.precision).run_model(workload.x)
    (expected,) = interpret_graph(graph, [workload.x])
    # The terms of each float sum have unit variance.
    max_error = 0 if expected.dtype.kind == "i" else 2 * workload.tolerance * workload.x.shape[1] ** 0.5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=max_error, strict=True)


@requires_aarch64_toolchain
def test_i8mm_is_exact_for_row_column_and_k_tails(tmp_path):
    shapes = [(8, 4), (37, 17), (64, 16), (200, 35), (20_001, 19)]
    matmuls = [build_integer_gemm(MatMul(), sample_bytes(np.int8, *shape)) for shape in shapes]

    def build_matmuls(x):
        return [matmul(views.narrow(x, 1, 0, k)) for matmul, (k, _) in zip(matmuls, shapes, strict=True)]

    graph = trace_graph(build_matmuls, ("u1", (Symbol("m"), 20_001)))
    assert set(list_microkernel_names(generate_llvm_ir(graph, get_target_by_cpu("neoverse-v1")))) == {"smmla_int8"}
    program = build_emulated_program(graph, tmp_path / "model", "neoverse-v1")
    for m in (0, 1, 2, 3, 5, 6, 7, 8, 9, 15, 131):
        x = sample_bytes(np.uint8, m, 20_001)
        for actual, (k, n) in zip(program.run_model(x), shapes, strict=True):
            np.testing.assert_array_equal(actual, (np.int64(x[:, :k]) - 3) @ sample_bytes(np.int8, k, n))


@requires_aarch64_toolchain
@pytest.mark.parametrize(
    ("image_shape", "weight_shape", "groups", "expected_name"),
    [
        ((1, 21, 7, 9), (70, 21, 3, 2), 1, "smmla_int8"),
        ((1, 16, 1, 3), (9, 16, 1, 1), 1, "smmla_int8"),
        ((2, 32, 30, 31), (24, 16, 3, 3), 2, "smmla_int8"),
        ((1, 24, 6, 5), (10, 12, 3, 3), 2, "sdot_int8"),
    ],
)
def test_i8mm_convolution_is_exact(tmp_path, image_shape, weight_shape, groups, expected_name):
    """Check that convolving `image_shape` by `weight_shape` in `groups` is exact and selects `expected_name`.

    A group whose channel count is not a multiple of SMMLA's K step of 8 needs SDOT.
    """
    build = build_integer_gemm(Conv((1, 1), (1, 1), (1, 0), (1, 1), groups), sample_bytes(np.int8, *weight_shape))
    graph, x = trace_graph(build, ("u1", image_shape)), sample_bytes(np.uint8, *image_shape)
    assert list_microkernel_names(generate_llvm_ir(graph, get_target_by_cpu("neoverse-v1"))) == [expected_name]
    (actual,) = build_emulated_program(graph, tmp_path / "model", "neoverse-v1").run_model(x)
    np.testing.assert_array_equal(actual, interpret_graph(graph, [x])[0], strict=True)
