"""The module of the native runtime, and its functions for errors, kernel launches and forks.

Once a context holds an error, these functions do nothing, so the driver need not test for one after each step.
"""

from graphkiln import abi
from graphkiln.abi import ContextField, LaunchField, NativeSymbol, ProfileCounters, TraceEvent
from graphkiln.ir.dtypes import INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Module, Pointer, Val
from graphkiln.memory import CACHE_LINE_BYTES
from graphkiln.native_runtime.allocators import retention, slot_allocator
from graphkiln.native_runtime.cgroups import apply_cgroup_quotas
from graphkiln.native_runtime.errors import bind_shape, set_error
from graphkiln.native_runtime.fp_env import use_fp_environment
from graphkiln.native_runtime.functions import NativeFunction, add_functions, emit_ret_if, export_function, get_global
from graphkiln.native_runtime.libc import read_clock
from graphkiln.native_runtime.thread_pool import ThreadPool, parallel_for, reset_pool
from graphkiln.target.target import Target

#: The minimum work that justifies an additional thread, and the minimum work in a chunk of tasks.
_MIN_CYCLES_PER_THREAD, _MIN_CYCLES_PER_CHUNK = 3000, 3000
#: A shorter kernel is not followed by a poll.
_MIN_POLL_CYCLES = 100_000


@export_function(NativeSymbol.POLL)
def _poll_caller(code: Function, context: Pointer) -> None:
    """Emit into `code` a call to the poll function of `context`, if it has one and no error."""
    with code.if_then(context[ContextField.POLL_FUNCTION].not_equals(0) & context[ContextField.ERROR].equals(0)):
        code.call_void(context[ContextField.POLL_FUNCTION].cast_to_pointer(UINT8), [context])


@export_function(NativeSymbol.LAUNCH)
def _launch_kernel(
    code: Function,
    context: Pointer,
    launch: Pointer,
    kernel: Pointer,
    task_count: Val,
    scratch_bytes: Val,
    flops: Val,
    traffic_bytes: Val,
    cycles: Val,
) -> None:
    """Emit into `code` the `launch` of `task_count` tasks of `kernel` in `context`, with `scratch_bytes` per thread.

    The estimated `cycles` determine the thread count. `flops` and `traffic_bytes` are recorded for profiling.
    """
    max_threads = context[ContextField.THREAD_COUNT]
    thread_count = max_threads.min(abi.MAX_THREADS).min(task_count).min(cycles // _MIN_CYCLES_PER_THREAD).max(1)
    scratch_stride = scratch_bytes + 2 * CACHE_LINE_BYTES & -2 * CACHE_LINE_BYTES
    slot_allocator.reserve_slot(code, context, ContextField.SLOTS, thread_count * scratch_stride, 0)
    emit_ret_if(context[ContextField.ERROR].not_equals(0) | (task_count <= 0))
    profile, trace, scratch = (context[x] for x in (ContextField.PROFILE, ContextField.TRACE, ContextField.SLOTS))
    start_ns, used_threads = code.add_variable(0), code.add_variable(1)
    with code.if_then((profile | trace).not_equals(0)):
        start_ns.value = read_clock(code)
    active_run_count = get_global(code, ThreadPool).active_run_count.atomic_load()  # each other run occupies one core
    thread_count = thread_count.min(max_threads + 1 - active_run_count.max(1))
    with code.if_then(thread_count > 1):
        job = {
            "kernel": kernel.cast_to_address(),
            "context": context.cast_to_address(),
            "launch": launch.cast_to_address(),
        }
        job |= {"scratch": scratch, "scratch_stride": scratch_stride}
        job["min_chunk_tasks"] = (task_count * _MIN_CYCLES_PER_CHUNK // cycles).max(1)
        used_threads.value = parallel_for(code, thread_count, task_count, **job).select(thread_count, 1)
    with code.if_then(used_threads.value.equals(1)):
        scratch.cast_to_pointer(INT64).store(0)
        code.call_void(kernel, [context, launch, 0, task_count, scratch.cast_to_pointer(UINT8)])
    launch_index = launch[LaunchField.LAUNCH_INDEX]
    with code.if_then(profile.not_equals(0)):
        counters = ProfileCounters.from_array(profile.cast_to_pointer(INT64), launch_index)
        counters.nanoseconds += read_clock(code) - start_ns.value
        counters.calls += 1
        counters.flops += flops
        counters.bytes += traffic_bytes
    with code.if_then(trace.not_equals(0)):
        log = trace.cast_to_pointer(INT64)
        with code.if_then(log[0] < abi.MAX_TRACE_EVENTS):
            event = TraceEvent.from_array(log + 1, log[0])
            event.launch_index, event.thread_count = launch_index, used_threads.value
            event.start_ns, event.end_ns = start_ns.value, read_clock(code)
        log[0] += 1
    with code.if_then(cycles > _MIN_POLL_CYCLES):
        _poll_caller(code, context)


@export_function(NativeSymbol.EXECUTE)
def _execute_steps(code: Function, context: Pointer, steps: Pointer) -> None:
    """Emit into `code` a call of `steps` on `context` with subnormal numbers flushed, counted as an active run."""
    with use_fp_environment(code, flush_subnormals=True):
        get_global(code, ThreadPool).active_run_count.atomic_rmw("add", 1)
        code.call_void(steps, [context])
        get_global(code, ThreadPool).active_run_count.atomic_rmw("sub", 1)


def _reset_child_process(code: Function) -> None:
    retention.reset_records_in_child(code)
    reset_pool(code)


def build_runtime_module(target: Target) -> Module:
    """Return the part of the native runtime for `target` that the CPython binding and the C API have in common."""
    module = Module(target)
    add_functions(module, set_error, bind_shape, _poll_caller, _launch_kernel, _execute_steps, apply_cgroup_quotas)
    fork_handlers = (retention.lock_records, retention.unlock_records, _reset_child_process)
    add_functions(module, *slot_allocator.EXPORTED_FUNCTIONS, *map(NativeFunction, fork_handlers, abi.FORK_HANDLERS))
    return module
