"""The x86-64 target: SSE2, AVX2 and AVX-512."""

import re
from dataclasses import replace
from typing import Self

import numpy as np

from graphkiln.ir import DType
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT16, INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.target.features import EAX, ECX, X86_FEATURES, Feature
from graphkiln.target.target import Target

#: The microarchitecture levels of the x86-64 psABI.
_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_CPUS_BY_FEATURES = {
    (): "x86-64 generic nocona core2 penryn",
    _V2: "x86-64-v2 nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    _V3: "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
    (*_V3, "avxvnni"): "alderlake raptorlake meteorlake arrowlake lunarlake sierraforest",
    _V4: "x86-64-v4 skylake-avx512",
    (*_V4, "avx512vnni"): "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake znver4",
    (*_V4, "avx512vnni", "avxvnni"): "sapphirerapids emeraldrapids graniterapids znver5",
}
#: MXCSR: all exceptions masked and rounding to nearest; the bits FTZ and DAZ.
_MXCSR_DEFAULT, _MXCSR_FTZ_DAZ = 0x1F80, 0x8040
#: The bits of XCR0 that enable the YMM and the ZMM state.
_XCR0_AVX, _XCR0_AVX512 = 0x06, 0xE6
_OSXSAVE = Feature(1, 0, ECX, 27)
_MM_FROUND_CUR_DIRECTION, _MM_FROUND_NO_EXC = 4, 8
#: The signature and machine code of two functions. LLVM has no intrinsic for CPUID, and llvmlite has an assembler
#: only for the host architecture.
_ROUTINES = {
    # (leaf, subleaf, out): push rbx; mov eax, edi; mov ecx, esi; mov rdi, rdx; cpuid; store 4 registers; pop rbx; ret
    "cpuid": ("void @cpuid(i64, i64, ptr)", "53 89f8 89f1 4889d7 0fa2 8907 895f04 894f08 89570c 5b c3"),
    # xor ecx, ecx; xgetbv; ret
    "xgetbv": ("i32 @xgetbv()", "31c9 0f01d0 c3"),
}


class X86Target(Target):
    feature_table = X86_FEATURES
    features_by_cpu = {cpu: key for key, cpus in _CPUS_BY_FEATURES.items() for cpu in cpus.split()}  # noqa: RUF012
    baseline_cpu, baseline_feature, default_cpu = "x86-64", "sse2", "x86-64-v3"

    @classmethod
    def from_features(cls, triple: str, cpu: str, features: frozenset[str]) -> Self:
        target = cls(triple, cpu, features, 4, 16, ((4, 2), (8, 1)), has_masked_memory_access=True)
        if not features.issuperset(_V3):
            return target
        target = replace(target, has_f16_conversion=True)
        if not features.issuperset(_V4):
            return replace(target, lanes=8, tile_shapes=((6, 2), (4, 3), (8, 1)), l2_cache_bytes=1 << 19)
        target = replace(target, lanes=16, register_count=32, has_mask_registers=True, has_permute=True)
        target = replace(target, tile_shapes=((6, 4), (8, 3), (5, 5), (8, 2), (8, 1)))
        if not re.fullmatch("znver[4-9]", cpu):
            return target
        # From Zen 4 on, a core has enough registers to keep its vector adders as busy as its multipliers.
        # Non-temporal prefetches stream weights a tenth faster, as measured on Zen 5.
        return replace(target, inner_product_tile_shapes=((8, 2), (7, 3)), has_fast_non_temporal_prefetch=True)

    def get_fp_control(self, flush_subnormals: bool) -> int:
        return _MXCSR_DEFAULT | _MXCSR_FTZ_DAZ * flush_subnormals

    def emit_read_fp_control(self, code: Function) -> Val:
        code.call_void("llvm.x86.sse.stmxcsr", [slot := code.alloca(INT32)])
        return slot[0].to(INT64)

    def emit_write_fp_control(self, control: Val) -> None:
        slot = control.code.alloca(INT32)
        slot[0] = control.to(INT32)
        control.code.call_void("llvm.x86.sse.ldmxcsr", [slot])

    def emit_feature_test(self, code: Function, name: str) -> Val:
        return _emit_cpuid_test(code, X86_FEATURES[name])

    def emit_vector_state_test(self, code: Function) -> Val:
        required = _XCR0_AVX512 if "avx512f" in self.features else _XCR0_AVX if "avx" in self.features else 0
        is_enabled = code.add_variable(code.constant(not required, BOOL))
        with code.if_then(_emit_cpuid_test(code, _OSXSAVE)):  # XGETBV faults without OSXSAVE
            is_enabled.value = (code.call(_define_routine(code, "xgetbv"), [], INT32) & required).equals(required)
        return is_enabled.value

    def emit_spin_hint(self, code: Function) -> None:
        code.call_void("llvm.x86.sse2.pause")

    def emit_permute(self, low: Val, high: Val, indices: Val) -> Val:
        return low.code.call("llvm.x86.avx512.vpermi2var.d.512", [low, indices, high], INT32, 16)

    def try_emit_ldexp(self, x: Val, exponent: Val) -> Val | None:
        return _emit_scalef(x, exponent) if self.lanes == 16 else None

    def try_emit_saturating_round(self, x: Val, dtype: DType) -> Val | None:
        """Round `x` to `dtype` uint8 on AVX-512, which rounds as it converts and saturates as it truncates."""
        if (self.lanes, x.lanes, x.dtype, dtype) != (16, 16, FLOAT32, UINT8):
            return None
        code, uint32 = x.code, np.dtype(np.uint32)
        all_lanes, rounding = code.constant(-1, INT16), code.constant(_MM_FROUND_NO_EXC, INT32)
        operands = [(x > 0).select(x, 0), code.constant(0, uint32, 16), all_lanes, rounding]
        return code.call("llvm.x86.avx512.mask.cvtps2udq.512", operands, uint32, 16).min(255).to(UINT8)


def _define_routine(code: Function, name: str) -> str:
    """Define the function `name` of `_ROUTINES` in the module of `code`, and return `name`."""
    signature, body = _ROUTINES[name][0], bytes.fromhex(_ROUTINES[name][1])
    prologue = f"[{len(body)} x i8] [{', '.join(f'i8 {byte}' for byte in body)}]"
    header = f"define internal {signature} naked noinline optnone #0"
    code.module.declarations[name] = f"{header} prologue {prologue} {{ unreachable }}"
    return name


def _emit_cpuid_test(code: Function, feature: Feature) -> Val:
    """Emit into `code` a test of the CPUID bit of `feature`."""
    cpuid, registers = _define_routine(code, "cpuid"), code.alloca(INT32, count=4)
    # A leaf above the maximum of its range returns the bits of another leaf.
    code.call_void(cpuid, [feature.leaf & 0x80000000, 0, registers])
    has_leaf = (registers[EAX].to(INT64) & 0xFFFFFFFF) >= feature.leaf
    code.call_void(cpuid, [feature.leaf, feature.subleaf, registers])
    return has_leaf & (registers[feature.register] >> feature.bit & 1).not_equals(0)


def _emit_scalef(x: Val, exponent: Val) -> Val:
    """Return `x` times 2 to the power `exponent` through VSCALEFPS, splitting or padding `x` to 16 lanes."""
    code, lanes = x.code, x.lanes
    if lanes > 16:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        low, high = (_emit_scalef(x.shuffle(half), exponent.shuffle(half)) for half in halves)
        return low.shuffle(range(lanes), high)
    if lanes < 16:
        x, exponent = (v.splat(16) if lanes == 1 else v.shuffle([n % lanes for n in range(16)]) for v in (x, exponent))
        return _emit_scalef(x, exponent).shuffle(range(lanes))
    all_lanes, rounding = code.constant(-1, INT16), code.constant(_MM_FROUND_CUR_DIRECTION, INT32)
    return code.call("llvm.x86.avx512.mask.scalef.ps.512", [x, exponent, x, all_lanes, rounding], FLOAT32, 16)
