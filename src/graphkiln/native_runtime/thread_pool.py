"""The work-stealing thread pool. One pool serves every model of a process.

Each thread starts on its own range of a kernel's tasks, which keeps data in its core's cache from one kernel to the
next, and then steals chunks from the other ranges. The caller waits only for workers that have joined the job, so a
preempted or sleeping worker causes no delay.
"""

from graphkiln.abi import MAX_THREADS, AddressField, Field, Struct, create_fields
from graphkiln.ir.dtypes import INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime.functions import NativeFunction, emit_ret_if, get_global
from graphkiln.native_runtime.libc import call_posix, read_clock
from graphkiln.target.target import get_target

#: Fields that different threads write are in separate pairs of cache lines, to avoid false sharing.
_ISOLATION_WORDS = 16
#: An idle worker spins for this long, which covers the gap between back-to-back runs, and then sleeps.
_WORKER_SPIN_NANOSECONDS = 1_000_000
#: A worker that takes longer to finish has probably been preempted, so the caller sleeps and frees its own core.
_CALLER_SPIN_NANOSECONDS = 100_000
_SPINS_PER_CLOCK_READ, _SPINS_PER_YIELD = 64, 256
#: The bit fields of `ThreadPool.state`, from the top: the job id, whether workers may still join, whether the caller
#: sleeps, the job's thread count, and the number of active workers.
_JOB_ID_UNIT, _OPEN_FLAG, _CALLER_ASLEEP_FLAG, _THREAD_COUNT_UNIT = 1 << 32, 1 << 31, 1 << 30, 1 << 15


class _WorkerSlot(Struct):
    """The state of one thread. The caller uses slot 0."""

    next_task, is_asleep, thread = AddressField(), AddressField(), AddressField()
    semaphore = AddressField(_ISOLATION_WORDS - 3)


class ThreadPool(Struct):
    """The global state of the pool: the current job, counters and worker slots."""

    state = AddressField()
    kernel, context, launch, thread_count, task_count, min_chunk_tasks = create_fields(6)
    scratch, scratch_stride, fp_control = create_fields(3)
    is_busy = AddressField(alignment=_ISOLATION_WORDS)
    initialized_slot_count, active_run_count, must_exit = Field(), AddressField(), AddressField()
    sleeper_count = AddressField(alignment=_ISOLATION_WORDS)
    slots = AddressField(_WorkerSlot.WORD_COUNT * MAX_THREADS, alignment=_ISOLATION_WORDS)

    def get_slot(self, thread_index: Val | int) -> _WorkerSlot:
        return _WorkerSlot.from_array(self.slots, thread_index)


class _SpinTimer:
    """The timeout of a spin loop. It starts after `_SPINS_PER_CLOCK_READ` spins, so a short wait reads no clock."""

    def __init__(self, code: Function, timeout_ns: int) -> None:
        self._code, self._timeout_ns = code, timeout_ns
        self.deadline, self.spin_count = code.add_variable(0), code.add_variable(0)

    def poll_timeout(self) -> Val:
        """Emit one iteration of the spin loop, and return whether the timeout has expired."""
        code, deadline, time = self._code, self.deadline, self._code.add_variable(0)
        get_target(code).emit_spin_hint(code)
        self.spin_count.value += 1
        with code.if_then((self.spin_count.value % _SPINS_PER_CLOCK_READ).equals(0)):
            time.value = read_clock(code)
            deadline.value = deadline.value.equals(0).select(time.value + self._timeout_ns, deadline.value)
        return time.value > deadline.value


def _wait_for_semaphore(code: Function, slot: _WorkerSlot) -> None:
    with code.while_loop() as retry_if:  # a signal interrupts the wait
        retry_if(call_posix(code, "sem_wait", slot.semaphore).not_equals(0))


@NativeFunction
def _run_tasks(code: Function, thread_index: Val) -> None:
    """Emit into `code` a loop over all remaining chunks of the current job, from the task range of `thread_index`."""
    pool = get_global(code, ThreadPool)
    thread_count, task_count = pool.thread_count, pool.task_count
    context, launch, kernel = (address.cast_to_pointer(UINT8) for address in (pool.context, pool.launch, pool.kernel))
    scratch = (pool.scratch + thread_index * pool.scratch_stride).cast_to_pointer(INT64)
    scratch.store(0)
    with code.for_range(0, thread_count) as distance:
        owner = (thread_index + distance) % thread_count
        next_task, range_end = pool.get_slot(owner).next_task, task_count * (owner + 1) // thread_count
        with code.while_loop() as break_unless:
            begin = next_task.atomic_load()
            break_unless(begin < range_end)
            end = (begin + ((range_end - begin) // 2).max(pool.min_chunk_tasks)).min(range_end)
            with code.if_then(next_task.compare_exchange(begin, end)):
                code.call_void(kernel, [context, launch, begin, end, scratch])


@NativeFunction
def _run_worker(code: Function, argument: Pointer) -> int:
    """Emit into `code` the main loop of the worker thread whose index is the value of `argument`."""
    thread_index, pool = argument.cast_to_address(), get_global(code, ThreadPool)
    slot, last_job_id = pool.get_slot(thread_index), code.add_variable(0)

    def is_new_job(state: Val) -> Val:
        """Return whether `state` describes a job that this worker has not seen, and that has a task range for it."""
        thread_count = state % _CALLER_ASLEEP_FLAG // _THREAD_COUNT_UNIT
        return (state // _JOB_ID_UNIT).not_equals(last_job_id.value) & (thread_index < thread_count)

    with code.while_loop():
        timer = _SpinTimer(code, _WORKER_SPIN_NANOSECONDS)
        with code.while_loop() as break_unless:
            break_unless(~is_new_job(pool.state.atomic_load()))
            with code.if_then(timer.poll_timeout()):
                pool.sleeper_count.atomic_rmw("add", 1)
                slot.is_asleep.atomic_rmw("xchg", 1)
                # If a caller clears the flag first, it posts the semaphore, and this worker must consume that post.
                has_job = is_new_job(pool.state.atomic_load())
                with code.if_then(~slot.is_asleep.compare_exchange(has_job.select(1, -1), 0)):
                    _wait_for_semaphore(code, slot)
                emit_ret_if(pool.must_exit.atomic_load().not_equals(0))
                pool.sleeper_count.atomic_rmw("sub", 1)
                timer.deadline.value = 0
            with code.if_then((timer.spin_count.value % _SPINS_PER_YIELD).equals(0)):
                call_posix(code, "sched_yield")
        with code.while_loop() as retry_if:
            state = pool.state.atomic_load()
            can_join = is_new_job(state) & (state & _OPEN_FLAG).not_equals(0)
            with code.if_then(~can_join):
                last_job_id.value = state // _JOB_ID_UNIT
            retry_if(can_join)
            with code.if_then(pool.state.compare_exchange(state, state + 1)):
                last_job_id.value = state // _JOB_ID_UNIT
                get_target(code).emit_write_fp_control(pool.fp_control)
                _run_tasks(code, thread_index)
                previous = pool.state.atomic_rmw("sub", 1) & _CALLER_ASLEEP_FLAG + _THREAD_COUNT_UNIT - 1
                with code.if_then(previous.equals(_CALLER_ASLEEP_FLAG + 1)):  # the last worker wakes the caller
                    call_posix(code, "sem_post", pool.get_slot(0).semaphore)
    return 0


def _start_workers(code: Function, thread_count: Val) -> None:
    """Emit into `code` the creation of workers until the pool has `thread_count` threads.

    If a thread cannot be created, the others steal its tasks.
    """
    pool, zero = get_global(code, ThreadPool), code.constant(0, INT32)
    with code.while_loop() as break_unless:
        index = pool.initialized_slot_count
        break_unless(index < thread_count)
        slot, start_routine = pool.get_slot(index), _run_worker.get_pointer(code)
        call_posix(code, "sem_init", slot.semaphore, zero, zero)
        with code.if_then(index > 0):
            status = call_posix(code, "pthread_create", slot.thread, 0, start_routine, index.cast_to_pointer(UINT8))
            break_unless(status.equals(0))
        pool.initialized_slot_count = index + 1


def parallel_for(code: Function, thread_count: Val, task_count: Val, **job: Val) -> Val:
    """Emit into `code` a run of `task_count` tasks of `job` on `thread_count` threads.

    Return false, without running any, if the pool is busy.
    `job` has the other fields of `ThreadPool` that describe the kernel call.
    """
    pool = get_global(code, ThreadPool)
    is_acquired: Val = pool.is_busy.compare_exchange(0, 1)
    with code.if_then(is_acquired):
        _start_workers(code, thread_count)
        with code.for_range(0, thread_count) as index:
            pool.get_slot(index).next_task.store(task_count * index // thread_count)
        fp_control = get_target(code).emit_read_fp_control(code)
        pool.set_fields(thread_count=thread_count, task_count=task_count, fp_control=fp_control, **job)
        next_job_id = (pool.state.atomic_load() & -_JOB_ID_UNIT) + _JOB_ID_UNIT
        pool.state.atomic_rmw("xchg", next_job_id + _OPEN_FLAG + thread_count * _THREAD_COUNT_UNIT)
        with code.if_then(pool.sleeper_count.atomic_load() > 0), code.for_range(1, thread_count) as index:
            is_asleep = (slot := pool.get_slot(index)).is_asleep
            with code.if_then(is_asleep.atomic_load().not_equals(0)), code.if_then(is_asleep.compare_exchange(1, 0)):
                call_posix(code, "sem_post", slot.semaphore)
        _run_tasks(code, 0)
        pool.state.atomic_rmw("sub", _OPEN_FLAG)
        _wait_for_workers(code, pool)
        pool.is_busy.atomic_rmw("xchg", 0)
    return is_acquired


def _wait_for_workers(code: Function, pool: ThreadPool) -> None:
    """Emit into `code` a wait until no worker of `pool` is active in the current job.

    It spins first, and then blocks on a semaphore.
    """
    timer = _SpinTimer(code, _CALLER_SPIN_NANOSECONDS)
    with code.while_loop() as break_unless:
        state = pool.state.atomic_load()
        break_unless((state % _THREAD_COUNT_UNIT).not_equals(0))
        asleep_state = state + _CALLER_ASLEEP_FLAG
        with code.if_then(timer.poll_timeout()), code.if_then(pool.state.compare_exchange(state, asleep_state)):
            _wait_for_semaphore(code, pool.get_slot(0))


def reset_pool(code: Function) -> None:
    """Emit into `code` a reset of the pool to zero workers, which the child of a fork requires."""
    code.call("memset", [get_global(code, ThreadPool).words, code.constant(0, INT32), 8 * ThreadPool.WORD_COUNT])


def stop_workers(code: Function) -> None:
    """Emit into `code` a join of all workers. No run may be in progress."""
    pool = get_global(code, ThreadPool)
    pool.must_exit.atomic_rmw("xchg", 1)
    with code.for_range(1, pool.initialized_slot_count) as index:
        call_posix(code, "sem_post", pool.get_slot(index).semaphore)
        call_posix(code, "pthread_join", pool.get_slot(index).thread.load(), 0)
    reset_pool(code)
