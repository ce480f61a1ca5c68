"""Helper threads with large stacks for loading and compiling, and the locks that a fork waits for."""

import contextvars
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from graphkiln.errors import GraphkilnError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

#: LLVM, protobuf and Python's import system recurse on the C stack.
_MIN_STACK_BYTES, _THREAD_STACK_BYTES = 4 << 20, 8 << 20
#: At least ``sizeof(pthread_attr_t)`` on every supported platform.
_PTHREAD_ATTR_WORDS = 16
_SIGNAL_POLL_SECONDS = 0.1

#: Serializes compiles.
compile_lock = threading.RLock()
#: Held during a call into LLVM, which outlives a compile that a signal handler interrupts.
_llvm_lock = threading.RLock()
_stack_size_lock = threading.RLock()

# A fork waits for these locks, or the child would inherit inconsistent LLVM state and incomplete imports.
# `before` hooks run in reverse order of registration, and so acquire `compile_lock` first.
for _lock in (_stack_size_lock, _llvm_lock, compile_lock):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _has_large_stack() -> bool:
    """Return whether the calling thread's stack size is at least `_MIN_STACK_BYTES`, or unknown."""
    libc, attributes, size = ctypes.CDLL(None), (ctypes.c_int64 * _PTHREAD_ATTR_WORDS)(), ctypes.c_size_t()
    libc.pthread_self.restype = ctypes.c_void_p
    if libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes):
        return True
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value >= _MIN_STACK_BYTES


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread | None:
    """Run `target` on a daemon thread called `name`, whose stack size is independent of `threading.stack_size`.

    Return None if the thread cannot be created.
    """
    thread = threading.Thread(target=target, name=name, daemon=True)
    with _stack_size_lock:
        previous_size = threading.stack_size(_THREAD_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:
            return None
        finally:
            threading.stack_size(previous_size)
    return thread


def _call_in_thread(name: str, function: Callable[[], Result]) -> Result:
    """Call `function` on a new thread called `name`, and wait interruptibly for its result."""
    future: Future[Result] = Future()
    context = contextvars.copy_context()

    def resolve_future() -> None:
        try:
            future.set_result(context.run(function))
        except BaseException as error:
            future.set_exception(error)

    if not (thread := start_thread(name, resolve_future)):
        if not _has_large_stack():
            raise GraphkilnError(f"cannot start thread {name!r}, and the stack is below {_MIN_STACK_BYTES >> 20} MiB")
        return function()
    while thread.is_alive():
        thread.join(_SIGNAL_POLL_SECONDS)  # a signal that another thread received does not interrupt the join
    return future.result()


def ensure_large_stack(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run on a new thread if the caller's stack is too small for the compiler."""

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        call = functools.partial(function, *args, **kwargs)
        return call() if _has_large_stack() else _call_in_thread("graphkiln-load", call)

    return call_function


def call_llvm(function: Callable[[], Result]) -> Result:
    """Call `function` on a daemon thread, so that `KeyboardInterrupt` can interrupt the caller.

    Python handles no signal during a call into LLVM. An interrupted call is abandoned.
    """

    def call_with_lock() -> Result:
        with _llvm_lock:
            return function()

    return _call_in_thread("graphkiln-llvm", call_with_lock)
