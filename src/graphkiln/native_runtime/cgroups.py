"""The CPU quotas of the process's control groups, v1 and v2, which limit the default thread count."""

from graphkiln.abi import NativeSymbol
from graphkiln.ir.dtypes import INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime.functions import create_cold_function, emit_ret_if, export_function
from graphkiln.native_runtime.libc import call_posix, call_variadic, format_string, get_string

_PATH_MAX = 4096
#: For each cgroup version: the path template and the scanf format of a group's quota, and of its period.
_V2_FILES = (("%s%s/cpu.max", "%lld"), ("%s%s/cpu.max", "%*s %lld"))
_V1_FILES = (("%s/cpu%s/cpu.cfs_quota_us", "%lld"), ("%s/cpu%s/cpu.cfs_period_us", "%lld"))


@create_cold_function
def _read_number(code: Function, root: Pointer, group: Pointer, path_template: Pointer, scan_format: Pointer) -> Val:
    """Emit into `code` a `scan_format` read of a number from the file `path_template` of `group` under `root`.

    The result is 0 if the file is missing or holds "max".
    """
    path, number = code.alloca(UINT8, count=_PATH_MAX), code.alloca(INT64)
    format_string(path, _PATH_MAX, path_template, root, group)
    number.store(0)
    with code.if_then((file := code.call("fopen", [path, get_string(code, "re")])).not_equals(0)):
        call_variadic(code, "fscanf", "i64, ptr", [file, scan_format, number])
        call_posix(code, "fclose", file)
    return number[0]


@export_function(NativeSymbol.APPLY_QUOTAS, is_optimized=False)
def apply_cgroup_quotas(code: Function, core_count: Val, root: Pointer, membership_path: Pointer) -> Val:
    """Emit into `code` a clamp of `core_count` to the quotas, under `root`, of the cgroups in `membership_path`.

    The quota of each group in that file, and of each of its ancestors, is rounded up.
    """
    result, file = code.add_variable(core_count), code.call("fopen", [membership_path, get_string(code, "re")])
    emit_ret_if(file.equals(0), core_count)
    line, controllers = (code.alloca(UINT8, count=_PATH_MAX) for _ in range(2))
    with code.while_loop() as break_unless:
        break_unless(code.call("fgets", [line, code.constant(_PATH_MAX, INT32), file]).not_equals(0))
        (cursor := code.alloca(INT64)).store(line.cast_to_address())
        # A line is ID:CONTROLLERS:GROUP, with no controllers in v2.
        _, names, group = (
            code.call("strsep", [cursor, get_string(code, end)]).cast_to_pointer(UINT8) for end in "::\n"
        )
        break_unless(group.cast_to_address().not_equals(0))
        format_string(controllers, _PATH_MAX, ",%s,", names)
        for pattern, files in ((",,", _V2_FILES), (",cpu,", _V1_FILES)):
            is_match = code.call("strstr", [controllers, get_string(code, pattern)]).not_equals(0)
            with code.if_then(is_match), code.while_loop() as continue_if:
                strings = [[get_string(code, text) for text in file_format] for file_format in files]
                quota, period = (_read_number(code, root, group, *pair) for pair in strings)
                with code.if_then((quota > 0) & (period > 0)):
                    result.value = result.value.min((quota + period - 1) // period)
                separator = code.call("strrchr", [group, code.constant(ord("/"), INT32)])
                continue_if(separator.not_equals(0))
                separator.cast_to_pointer(UINT8).store(0)
    call_posix(code, "fclose", file)
    return result.value
