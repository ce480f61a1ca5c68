"""Selection of a target: the host's, or one that is named by triple and CPU."""

import re
from dataclasses import replace

import llvmlite.binding as llvm

from graphkiln.errors import GraphkilnError
from graphkiln.target.aarch64 import AArch64Target
from graphkiln.target.caches import detect_l2_cache_bytes
from graphkiln.target.features import detect_host_features
from graphkiln.target.target import Target
from graphkiln.target.x86 import X86Target

ARCHITECTURES: dict[str, type[Target]] = {"x86_64": X86Target, "aarch64": AArch64Target}


def get_named_target(triple: str, cpu: str) -> Target:
    """Return the target for `triple` with all the features of the CPU name `cpu`, whatever the host is."""
    architecture = ARCHITECTURES[name := triple.partition("-")[0]]
    if cpu not in architecture.features_by_cpu:
        raise GraphkilnError(f"unknown cpu {cpu!r} for {name}: choose from {', '.join(architecture.features_by_cpu)}")
    return architecture.from_features(triple, cpu, frozenset(architecture.features_by_cpu[cpu]))


def get_host_target(cpu: str | None = None) -> Target:
    """Return the target for the CPU name `cpu`, which the host must be able to run; by default the host's CPU."""
    triple, host_cpu, host_features = llvm.get_process_triple(), llvm.get_host_cpu_name(), detect_host_features()
    if (architecture := ARCHITECTURES.get(triple.partition("-")[0])) is None:
        raise GraphkilnError(f"unsupported host {triple!r}: the architecture must be {' or '.join(ARCHITECTURES)}")
    if cpu is None or cpu == host_cpu:
        target = architecture.from_features(triple, host_cpu, host_features)
        return replace(target, l2_cache_bytes=detect_l2_cache_bytes() or target.l2_cache_bytes)
    target = get_named_target(triple, cpu)
    if missing := [name for name in architecture.features_by_cpu[cpu] if name not in host_features]:
        raise GraphkilnError(f"code for cpu {cpu!r} cannot run on this {host_cpu}, which lacks {', '.join(missing)}")
    return target


def get_cross_target(triple: str | None, cpu: str | None) -> Target:
    """Return the target for `triple` and `cpu`, which the host need not run. None for both selects the host."""
    host = get_host_target()
    match = re.fullmatch(r"(x86_64|aarch64)(-(unknown-|pc-)?linux(-gnu|-musl)?)?", triple or host.triple)
    if not match:
        raise GraphkilnError(f"unknown target {triple or host.triple!r}: choose x86_64-linux-gnu or aarch64-linux-gnu")
    if (triple, cpu) == (None, None) or (cpu == host.cpu and host.triple.startswith(match[1])):
        return host
    return get_named_target(f"{match[1]}-unknown-linux{match[4] or '-gnu'}", cpu or ARCHITECTURES[match[1]].default_cpu)


def get_baseline_target(target: Target) -> Target:
    """Return the target for functions that run on every CPU of the architecture of `target`."""
    return replace(target.from_features(target.triple, target.baseline_cpu, frozenset()), is_baseline=True)
