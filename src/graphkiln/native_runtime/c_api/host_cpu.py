"""Run-time checks of the CPU that executes exported code: its features and its available cores."""

from graphkiln import abi
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime.cgroups import apply_cgroup_quotas
from graphkiln.native_runtime.libc import append_message, call_posix, get_string, is_empty
from graphkiln.target.target import Target

_AFFINITY_MASK_WORDS = 128


def check_cpu_features(code: Function, message: Pointer, target: Target) -> None:
    """Emit into `code` a check that writes an error to the empty buffer `message` if the CPU cannot run `target`."""
    for name in filter(target.features.__contains__, target.feature_table):
        with code.if_then(~target.emit_feature_test(code, name)):
            prefix = get_string(code, ",").replace_pointer_if(is_empty(message), get_string(code, "this CPU lacks"))
            append_message(message, f"%s {name}", prefix)
    with code.if_then(is_empty(message)), code.if_then(~target.emit_vector_state_test(code)):
        append_message(message, f"the operating system has not enabled the vector registers of cpu {target.cpu!r}")
    with code.if_then(~is_empty(message)):
        append_message(message, ": export the model with another --cpu")


def count_available_cores(code: Function) -> Val:
    """Emit into `code` a count of the cores in the process's affinity mask, limited by its cgroup CPU quotas."""
    mask, count = code.alloca(INT64, count=_AFFINITY_MASK_WORDS), code.add_variable(0)
    status = call_posix(code, "sched_getaffinity", code.constant(0, INT32), 8 * _AFFINITY_MASK_WORDS, mask)
    with code.if_then(status.equals(0)), code.for_range(0, _AFFINITY_MASK_WORDS) as index:
        count.value += mask[index].call_intrinsic("ctpop")
    paths = (get_string(code, path) for path in (abi.CGROUP_ROOT, abi.CGROUP_MEMBERSHIP_FILE))
    return apply_cgroup_quotas(code, count.value, *paths).max(1)
