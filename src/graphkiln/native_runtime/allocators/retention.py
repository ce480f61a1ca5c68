"""The policy that returns memory which is retained for later runs to the operating system.

Each holder of memory (an execution context, or the free list of outputs) has a `RetentionRecord`. While a holder is
idle and has more than `MAX_UNTRACKED_BYTES`, its record is in a process-wide list. Its memory is released after
`_MAX_SMALL_RUNS` consecutive runs that need less than half as much, or by a background thread after
`_TIMEOUT_NANOSECONDS` without a run that needs more. Both limits grow whenever released memory is needed again, so
that a workload which alternates between sizes stops paying for page faults.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.abi import AddressField, RetentionRecord, Struct, create_fields
from graphkiln.ir.dtypes import INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime import libc
from graphkiln.native_runtime.functions import NativeFunction, create_cold_function, emit_ret_if, get_global
from graphkiln.native_runtime.libc import NANOSECONDS_PER_SECOND, call_posix, read_clock

MAX_UNTRACKED_BYTES = 32 << 20
_MAX_SMALL_RUNS, _TIMEOUT_NANOSECONDS = 8, NANOSECONDS_PER_SECOND
#: Both limits are shifted left by `RetentionRecord.backoff`.
_BACKOFF_STEP, _MAX_BACKOFF = 2, 6
_POLL_NANOSECONDS = NANOSECONDS_PER_SECOND // 4


class _RecordList(Struct):
    """The list of idle holders and its background thread. `mutex` guards these fields and every listed record."""

    first_record, thread = AddressField(), AddressField()
    has_thread, is_parked, must_exit = create_fields(3)
    mutex, condition = AddressField(libc.PTHREAD_OBJECT_WORDS), AddressField(libc.PTHREAD_OBJECT_WORDS)


def lock_records(code: Function) -> None:
    call_posix(code, "pthread_mutex_lock", get_global(code, _RecordList).mutex)


def unlock_records(code: Function) -> None:
    call_posix(code, "pthread_mutex_unlock", get_global(code, _RecordList).mutex)


def is_listed(record: RetentionRecord) -> Val:
    """Return whether `record` is in the list. If not, no other thread accesses it or its memory."""
    flag: Val = record.is_listed.atomic_load()
    return flag.not_equals(0)


@contextmanager
def _iterate_records(code: Function) -> Iterator[RetentionRecord]:
    """Emit into `code` a loop over the listed records. The body may unlink the current one."""
    address = code.add_variable(get_global(code, _RecordList).first_record.load())
    with code.while_loop() as break_unless:
        break_unless(address.value.not_equals(0))
        record = RetentionRecord(address.value.cast_to_pointer(INT64))
        address.value = record.next_record.load()
        yield record


@NativeFunction
def _unlink_record(code: Function, record: RetentionRecord) -> None:
    link = code.add_variable(get_global(code, _RecordList).first_record.cast_to_address())
    with code.while_loop() as break_unless:
        current = link.value.cast_to_pointer(INT64).load()
        break_unless(current.not_equals(record.words.cast_to_address()))
        link.value = RetentionRecord(current.cast_to_pointer(INT64)).next_record.cast_to_address()
    link.value.cast_to_pointer(INT64).atomic_rmw("xchg", record.next_record.load())
    record.is_listed.atomic_rmw("xchg", 0)


@create_cold_function
def _expire_record(code: Function, record: RetentionRecord) -> None:
    """Emit into `code` the release of the memory of `record`, and its removal from the list."""
    code.call_void(record.release_function.cast_to_pointer(UINT8), [record.words])
    record.released_bytes, record.release_time = record.held_bytes, read_clock(code, libc.CLOCK_MONOTONIC_COARSE)
    record.held_bytes = record.deadline = 0
    _unlink_record(code, record)


@create_cold_function
def _run_expiry_thread(code: Function, _: Pointer) -> int:
    """Emit into `code` the thread that expires the records whose deadline has passed.

    It polls while any record is listed, and otherwise waits for one.
    """
    records, wake_time = get_global(code, _RecordList), code.alloca(INT64, count=2)
    lock_records(code)
    with code.while_loop() as break_unless:
        break_unless(records.must_exit.equals(0))
        time = read_clock(code, libc.CLOCK_MONOTONIC_COARSE)
        with _iterate_records(code) as record, code.if_then(time >= record.deadline):
            _expire_record(code, record)
        records.is_parked = records.first_record.load().equals(0).to(INT64)
        for is_parked in code.if_else(records.is_parked.not_equals(0)):
            if is_parked:
                call_posix(code, "pthread_cond_wait", records.condition, records.mutex)
            else:
                wake_ns = read_clock(code, libc.CLOCK_REALTIME) + _POLL_NANOSECONDS
                wake_time[0], wake_time[1] = wake_ns // NANOSECONDS_PER_SECOND, wake_ns % NANOSECONDS_PER_SECOND
                call_posix(code, "pthread_cond_timedwait", records.condition, records.mutex, wake_time)
    unlock_records(code)
    return 0


def _update_backoff(code: Function, record: RetentionRecord, held_bytes: Val, time: Val) -> None:
    """Emit into `code` an update of the backoff of `record`, which holds `held_bytes` at `time`.

    The backoff increases if `held_bytes` shows that recently released memory is needed again.
    """
    released_bytes = record.released_bytes
    # The history of much smaller requests does not predict this one.
    with code.if_then(held_bytes > 2 * released_bytes.max(record.held_bytes)):
        record.backoff = record.released_bytes = 0
    with code.if_then((record.released_bytes > 0) & (2 * held_bytes >= released_bytes)):
        is_recent = time - record.release_time < _TIMEOUT_NANOSECONDS << _MAX_BACKOFF
        record.backoff = is_recent.select((record.backoff + _BACKOFF_STEP).min(_MAX_BACKOFF), 0)
        record.released_bytes = 0


@create_cold_function
def track_record(code: Function, record: RetentionRecord, held_bytes: Val, used_bytes: Val) -> None:
    """Emit into `code` the insertion of `record`, with its `held_bytes` and `used_bytes`, into the list.

    Its holder is idle and holds at least `held_bytes`, and its last run needed `used_bytes`.
    """
    records, time = get_global(code, _RecordList), read_clock(code, libc.CLOCK_MONOTONIC_COARSE)
    lock_records(code)
    held_bytes = held_bytes.max(record.held_bytes)
    _update_backoff(code, record, held_bytes, time)
    record.held_bytes = held_bytes
    with code.if_then(record.deadline.equals(0) | (2 * used_bytes >= held_bytes)):
        record.deadline, record.small_run_count = time + (code.constant(_TIMEOUT_NANOSECONDS) << record.backoff), 0
    with code.if_then(record.is_listed.compare_exchange(0, 1)):
        record.next_record.store(records.first_record.atomic_rmw("xchg", record.words.cast_to_address()))
    with code.if_then(records.has_thread.equals(0)):  # if creating it fails, small runs still release memory
        start_routine = _run_expiry_thread.get_pointer(code)
        status = call_posix(code, "pthread_create", records.thread, 0, start_routine, record.words)
        records.has_thread = status.equals(0).to(INT64)
    with code.if_then(records.is_parked.not_equals(0)):
        call_posix(code, "pthread_cond_signal", records.condition)
    unlock_records(code)


def untrack_record(code: Function, record: RetentionRecord) -> None:
    """Emit into `code` the removal of `record` from the list, if listed, before its holder is used or destroyed."""
    with code.if_then(is_listed(record)):
        lock_records(code)
        with code.if_then(is_listed(record)):
            _unlink_record(code, record)
        unlock_records(code)


@NativeFunction
def count_run(code: Function, owner: Val, used_bytes: Val) -> None:
    """Emit into `code` a small-run count for each record of `owner` that holds over twice the run's `used_bytes`."""
    records = get_global(code, _RecordList)
    emit_ret_if(records.first_record.atomic_load().equals(0))
    # A small run must not wait for another thread's munmap.
    emit_ret_if(call_posix(code, "pthread_mutex_trylock", records.mutex).not_equals(0))
    with _iterate_records(code) as record:
        is_small_run = record.owner.equals(owner) & (2 * used_bytes < record.held_bytes)
        with code.if_then(is_small_run):
            record.small_run_count += 1
            with code.if_then(record.small_run_count >> record.backoff >= _MAX_SMALL_RUNS):
                _expire_record(code, record)
    unlock_records(code)


def stop_expiry_thread(code: Function) -> None:
    """Emit into `code` a join of the background thread. No run may be in progress."""
    records = get_global(code, _RecordList)
    with code.if_then(records.has_thread.not_equals(0)):
        lock_records(code)
        records.must_exit = 1
        call_posix(code, "pthread_cond_signal", records.condition)
        unlock_records(code)
        call_posix(code, "pthread_join", records.thread.load(), 0)
        records.has_thread = records.must_exit = 0


def reset_records_in_child(code: Function) -> None:
    """Emit into `code` the expiry of all records in the child of a fork.

    The child has no background thread, and would pin its parent's pages.
    """
    with _iterate_records(code) as record:
        _expire_record(code, record)
    code.call("memset", [get_global(code, _RecordList).words, code.constant(0, INT32), 8 * _RecordList.WORD_COUNT])
