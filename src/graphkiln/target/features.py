"""The CPU features that generated code may use, by their LLVM names, and how to detect them."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple


class Feature(NamedTuple):
    """The bit that reports a feature: in a CPUID register on x86-64, or in ``getauxval(leaf)`` on AArch64."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    #: The features that LLVM enables together with this one.
    implies: tuple[str, ...] = ()


EAX, EBX, ECX, EDX = range(4)
_AT_HWCAP, _AT_HWCAP2 = 16, 26

#: In both tables a feature follows those that it implies.
X86_FEATURES = {
    "sse3": Feature(1, 0, ECX, 0),
    "ssse3": Feature(1, 0, ECX, 9, ("sse3",)),
    "sse4.1": Feature(1, 0, ECX, 19, ("ssse3",)),
    "sse4.2": Feature(1, 0, ECX, 20, ("sse4.1",)),
    "movbe": Feature(1, 0, ECX, 22),
    "popcnt": Feature(1, 0, ECX, 23),
    "avx": Feature(1, 0, ECX, 28, ("sse4.2",)),
    "fma": Feature(1, 0, ECX, 12, ("avx",)),
    "f16c": Feature(1, 0, ECX, 29, ("avx",)),
    "bmi": Feature(7, 0, EBX, 3),
    "avx2": Feature(7, 0, EBX, 5, ("avx",)),
    "bmi2": Feature(7, 0, EBX, 8),
    "avx512f": Feature(7, 0, EBX, 16, ("avx2", "fma", "f16c")),
    "avx512dq": Feature(7, 0, EBX, 17, ("avx512f",)),
    "avx512ifma": Feature(7, 0, EBX, 21, ("avx512f",)),
    "avx512cd": Feature(7, 0, EBX, 28, ("avx512f",)),
    "avx512bw": Feature(7, 0, EBX, 30, ("avx512f",)),
    "avx512vl": Feature(7, 0, EBX, 31, ("avx512f",)),
    "avx512vbmi": Feature(7, 0, ECX, 1, ("avx512bw",)),
    "avx512vbmi2": Feature(7, 0, ECX, 6, ("avx512bw",)),
    "gfni": Feature(7, 0, ECX, 8),
    "avx512vnni": Feature(7, 0, ECX, 11, ("avx512f",)),
    "avx512vpopcntdq": Feature(7, 0, ECX, 14, ("avx512f",)),
    "avx512fp16": Feature(7, 0, EDX, 23, ("avx512bw",)),
    "avxvnni": Feature(7, 1, EAX, 4, ("avx2",)),
    "avx512bf16": Feature(7, 1, EAX, 5, ("avx512bw",)),
    "lzcnt": Feature(0x80000001, 0, ECX, 5),
}
AARCH64_FEATURES = {
    "fp-armv8": Feature(_AT_HWCAP, 0, 0, 0),
    "neon": Feature(_AT_HWCAP, 0, 0, 1, ("fp-armv8",)),
    "lse": Feature(_AT_HWCAP, 0, 0, 8),
    "fullfp16": Feature(_AT_HWCAP, 0, 0, 10, ("fp-armv8",)),
    "dotprod": Feature(_AT_HWCAP, 0, 0, 20, ("neon",)),
    "fp16fml": Feature(_AT_HWCAP, 0, 0, 23, ("neon", "fullfp16")),
    "i8mm": Feature(_AT_HWCAP2, 0, 0, 13, ("neon",)),
    "bf16": Feature(_AT_HWCAP2, 0, 0, 14, ("neon",)),
}


def _read_auxiliary_value(key: int) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(key))


def _filter_usable_features(table: dict[str, Feature], reported: Iterable[str]) -> frozenset[str]:
    """Return the `reported` features, except those that imply an absent feature according to `table`.

    For example, a hypervisor may mask AVX2 but not AVX-VNNI.
    """
    usable = set(reported) & table.keys()
    for name, feature in table.items():
        if not usable.issuperset(feature.implies):
            usable.discard(name)
    return frozenset(usable)


def detect_host_features() -> frozenset[str]:
    """Return the features of this CPU that generated code may use."""
    import llvmlite.binding as llvm  # noqa: PLC0415 - a cache hit must not load LLVM

    if not llvm.get_process_triple().startswith("aarch64"):
        reported = llvm.get_host_cpu_features()
        return _filter_usable_features(X86_FEATURES, filter(reported.get, reported))
    # LLVM does not report dotprod, fullfp16, fp16fml or i8mm on Linux.
    reported = (name for name, x in AARCH64_FEATURES.items() if _read_auxiliary_value(x.leaf) >> x.bit & 1)
    return _filter_usable_features(AARCH64_FEATURES, reported)
