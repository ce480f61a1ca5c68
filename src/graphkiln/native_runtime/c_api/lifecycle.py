"""A count of the loaded models. Destroying the last one joins all threads, so that a program may unload the code."""

from graphkiln.abi import FORK_HANDLERS, AddressField, Field, Struct
from graphkiln.llvm_ir.builder import Function
from graphkiln.native_runtime.allocators.retention import stop_expiry_thread
from graphkiln.native_runtime.functions import NativeFunction, export_function, get_global
from graphkiln.native_runtime.libc import PTHREAD_OBJECT_WORDS, call_posix
from graphkiln.native_runtime.thread_pool import stop_workers


class _Registry(Struct):
    model_count, has_fork_handlers, mutex = Field(), AddressField(), AddressField(PTHREAD_OBJECT_WORDS)


@NativeFunction
def _lock_registry(code: Function) -> None:
    call_posix(code, "pthread_mutex_lock", get_global(code, _Registry).mutex)


@NativeFunction
def _unlock_registry(code: Function) -> None:
    call_posix(code, "pthread_mutex_unlock", get_global(code, _Registry).mutex)


@export_function("kiln_register_model")
def register_model(code: Function) -> None:
    """Emit into `code` an increment of the count of loaded weight sets. The first one installs the fork handlers."""
    registry, handlers = get_global(code, _Registry), (_lock_registry, _unlock_registry, _unlock_registry)
    with code.if_then(registry.has_fork_handlers.compare_exchange(0, 1)):
        # A fork calls the last registered handler first, which gives the lock order of `unregister_model`.
        call_posix(code, "pthread_atfork", *map(code.get_symbol, FORK_HANDLERS))
        call_posix(code, "pthread_atfork", *(handler.get_pointer(code) for handler in handlers))
    _lock_registry(code)
    registry.model_count += 1
    _unlock_registry(code)


@export_function("kiln_unregister_model")
def unregister_model(code: Function) -> None:
    """Emit into `code` the inverse of `register_model`, which joins all threads if no model remains."""
    registry = get_global(code, _Registry)
    _lock_registry(code)
    registry.model_count -= 1
    with code.if_then(registry.model_count.equals(0)):
        stop_workers(code)
        stop_expiry_thread(code)
    _unlock_registry(code)
