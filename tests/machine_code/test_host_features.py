"""The target that is chosen for a host, whose feature reports the tests replace."""

import re

import llvmlite.binding as llvm
import pytest
from onnx_frontend.text_models import parse_text_model

from graphkiln import GraphkilnError, compiler
from graphkiln.codegen.object_code import emit_assembly
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.llvm_ir.builder import Module
from graphkiln.options import CompileOptions
from graphkiln.target import caches, features
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.number_formats import EXACT_INT8, EXACT_INT16, EXACT_UINT8, SCALED_FLOAT16
from graphkiln.target.registry import get_host_target


def replace_host(monkeypatch, architecture, cpu, reported_features):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: f"{architecture}-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: reported_features)


def emit_wide_arithmetic(target):
    """Return the assembly for `target` of an integer and a float operation on 512 bits."""
    code = (module := Module(target)).add_function("multiply", exported=True)
    integers, floats = code.add_pointer_parameter("integers", INT32), code.add_pointer_parameter("floats", FLOAT32)
    integers.store(integers.load(16) * integers.load(16))
    floats.store(floats.load(16).fma(floats.load(16), 1))
    return emit_assembly(module)


@pytest.mark.parametrize(
    ("masked", "expected", "forbidden"),
    [
        ("gfni", r"vpmulld\s.*zmm", "gf2p8"),
        ("avx512f", r"vpmulld\s.*ymm", "zmm"),
        ("avx2", r"vpmulld\s.*xmm", r"zmm|vpmulld\s.*ymm"),
        ("fma", r"vpmulld\s.*ymm", "zmm|vfmadd"),
        ("avx", r"\spmulld\s", r"[yz]mm|\svp"),
    ],
)
def test_masked_feature_is_not_enabled_by_implication(monkeypatch, masked, expected, forbidden):
    reported = dict.fromkeys([*features.X86_FEATURES, "vaes", "vpclmulqdq", "avx512bitalg"], True)
    replace_host(monkeypatch, "x86_64", "sapphirerapids", reported | {masked: False})
    assembly = emit_wide_arithmetic(target := get_host_target())
    assert re.search(expected, assembly)
    assert not re.search(forbidden, assembly)
    assert MicrokernelSet(target).integer_format == (EXACT_INT16 if masked in ("avx", "avx2") else EXACT_UINT8)
    proto = parse_text_model("(uint8[n,64] x, int8[64,32] w) => (y) { y = MatMulInteger(x, w) }")
    assert compiler.compile_model(proto, CompileOptions())[0].model_object


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "expected", "half_format", "integer_format"),
    [
        (0x887, 0, "fp-armv8 neon", None, EXACT_INT16),
        (0x10119FFF, 0, "fp-armv8 neon lse fullfp16 dotprod", None, EXACT_INT8),
        (0xDFFFFFFF, 0x1F201, "fp-armv8 neon lse fullfp16 dotprod fp16fml i8mm bf16", SCALED_FLOAT16, EXACT_INT8),
    ],
    ids=["cortex-a72", "neoverse-n1", "neoverse-v1"],
)
def test_aarch64_features_come_from_hwcap(monkeypatch, hwcap, hwcap2, expected, half_format, integer_format):
    replace_host(monkeypatch, "aarch64", "generic", {"fp-armv8": True, "neon": True})
    monkeypatch.setattr(features, "_read_auxiliary_value", {16: hwcap, 26: hwcap2}.get)
    microkernels = MicrokernelSet(target := get_host_target())
    assert target.features == set(expected.split())
    assert (microkernels.half_format, microkernels.integer_format) == (half_format, integer_format)
    assert "fmla" in emit_wide_arithmetic(target)


def test_unsupported_architecture_is_rejected(monkeypatch):
    replace_host(monkeypatch, "riscv64", "generic", {})
    with pytest.raises(GraphkilnError, match=r"unsupported host 'riscv64.*x86_64 or aarch64"):
        get_host_target()


@pytest.mark.parametrize(
    ("size", "shared_cpus", "siblings", "expected_kib"),
    [
        ("256K", "11", "11", 256),
        ("2048K", "00000000,0000000f", "1", 512),
        ("4096K", "1", "1", 1024),
        ("", "1", "1", 512),
    ],
    ids=["SMT", "cluster of four", "hypervisor", "unreported"],
)
def test_l2_size_is_share_of_one_core(monkeypatch, tmp_path, size, shared_cpus, siblings, expected_kib):
    files = {"cache/index0/level": "1", "cache/index2/level": "2", "cache/index2/size": size}
    files |= {"cache/index2/shared_cpu_map": shared_cpus, "topology/thread_siblings": siblings}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(caches, "_CPU_DIRECTORY", tmp_path)
    replace_host(monkeypatch, "x86_64", "skylake", {name: "512" not in name for name in features.X86_FEATURES})
    assert get_host_target().l2_cache_bytes == expected_kib << 10
