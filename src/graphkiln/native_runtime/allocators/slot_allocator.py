"""The working memory of an execution context: slots grow during a run, and may be released between runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.abi import OUT_OF_MEMORY, ContextField, NativeSymbol, RetentionRecord, Slot
from graphkiln.ir.dtypes import INT32
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.memory import CACHE_LINE_BYTES, HUGE_PAGE_BYTES, MIN_HUGE_ALLOCATION_BYTES
from graphkiln.native_runtime.allocators import retention
from graphkiln.native_runtime.errors import set_error
from graphkiln.native_runtime.functions import create_cold_function, emit_ret_if, export_function
from graphkiln.native_runtime.libc import advise_huge_pages, call_posix

#: The smallest page size, and a multiple of the page size of every supported Linux kernel.
_MIN_PAGE_BYTES, MAX_PAGE_BYTES = 1 << 12, 1 << 16
_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS = 0x3, 0x22


@contextmanager
def _iterate_slots(context: Pointer) -> Iterator[Slot]:
    with context.code.for_range(0, context[ContextField.SLOT_COUNT]) as index:
        yield Slot.from_array(context + ContextField.SLOTS, index)


@create_cold_function
def _shrink_slot(code: Function, slot: Slot, kept_bytes: Val) -> None:
    """Emit into `code` the unmapping of all pages of `slot` after its first `kept_bytes`."""
    address, is_freed = slot.address, kept_bytes.equals(0)
    start = is_freed.select(address & -_MIN_PAGE_BYTES, address + kept_bytes + MAX_PAGE_BYTES & -MAX_PAGE_BYTES)
    end = address + slot.capacity
    with code.if_then(start < end):
        call_posix(code, "munmap", start, end - start)
        slot.address, slot.capacity = is_freed.select(0, address), is_freed.select(0, start - address)


@create_cold_function
def map_pages(code: Function, length: Val, alignment: Val) -> Val:
    """Emit into `code` a mapping of `length` bytes at a multiple of `alignment`, which returns 0 on failure.

    `alignment` is the size of a base page or a huge page.
    Unlike heap memory, a mapping returns to the operating system as soon as it is freed.
    """
    flags = (code.constant(value, INT32) for value in (_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, -1))
    is_aligned = alignment.equals(_MIN_PAGE_BYTES)
    mapping = code.call("mmap", [0, length + is_aligned.select(0, alignment), *flags, 0])
    emit_ret_if(mapping.equals(-1) | is_aligned, mapping.max(0))
    start = mapping + alignment - 1 & -alignment
    with code.if_then(start > mapping):
        call_posix(code, "munmap", mapping, start - mapping)
    call_posix(code, "munmap", start + length, mapping + alignment - start)
    advise_huge_pages(start, length)
    return start


@export_function(NativeSymbol.RESERVE)
def reserve_slot(code: Function, context: Pointer, slot_word: Val, size_bytes: Val, kept_bytes: Val) -> None:
    """Emit into `code` a resize of slot `slot_word` of `context` to `size_bytes` that preserves `kept_bytes`.

    `slot_word` is a word index. The slot only grows, and its first `kept_bytes` are preserved.
    """
    slot = Slot(context + slot_word)
    with code.if_then(size_bytes > slot.used_bytes):
        slot.used_bytes = size_bytes
    emit_ret_if((size_bytes < slot.capacity) | context[ContextField.ERROR].not_equals(0))
    # Each slot starts at another page offset, or 4K aliasing would make loads wait for unrelated stores.
    offset = ((slot_word - ContextField.SLOTS) // Slot.WORD_COUNT * 10 + 11) * CACHE_LINE_BYTES % _MIN_PAGE_BYTES
    page_bytes = (size_bytes >= MIN_HUGE_ALLOCATION_BYTES).select(HUGE_PAGE_BYTES, _MIN_PAGE_BYTES)
    # Growth is geometric: a slot that has grown tends to grow again, and untouched pages cost nothing.
    length = (size_bytes.max(slot.capacity + slot.capacity // 2) + kept_bytes + offset + page_bytes) & -page_bytes
    with code.if_then(kept_bytes.equals(0)):
        _shrink_slot(code, slot, 0)
    start = map_pages(code, length, page_bytes)
    with code.if_then(start.equals(0)):
        set_error(code, context, OUT_OF_MEMORY, size_bytes, 0, 0, 0)
        code.ret()
    code.call("memcpy", [start + offset, slot.address, kept_bytes])
    _shrink_slot(code, slot, 0)
    slot.address, slot.capacity = start + offset, length - offset


@create_cold_function
def _release_unpinned_memory(code: Function, record: Pointer) -> None:
    """Emit into `code` the truncation to its pinned bytes of each slot of the context that contains `record`.

    `record` is the context's retention record.
    """
    with _iterate_slots(record + -ContextField.RETENTION) as slot:
        _shrink_slot(code, slot, slot.pinned_bytes)


@export_function("kiln_begin_run")
def begin_run(code: Function, context: Pointer) -> None:
    """Emit into `code` a usage reset for the slots of `context`, and prevent their release until `end_run`."""
    retention.untrack_record(code, RetentionRecord(context + ContextField.RETENTION))
    with _iterate_slots(context) as slot:
        slot.used_bytes = slot.pinned_bytes = 0


@export_function("kiln_end_run")
def end_run(code: Function, context: Pointer) -> None:
    """Emit into `code` a report of the memory that the run in `context` used to the retention policy.

    The policy may then release the context's slots.
    """
    record, used_bytes = RetentionRecord(context + ContextField.RETENTION), code.add_variable(0)
    with _iterate_slots(context) as slot:
        used_bytes.value += slot.used_bytes.min(slot.capacity)  # an allocation may have failed
    with code.if_then(used_bytes.value.max(record.held_bytes) > retention.MAX_UNTRACKED_BYTES):
        record.owner = context[ContextField.CONSTANTS]
        record.release_function = _release_unpinned_memory.get_pointer(code).cast_to_address()
        retention.track_record(code, record, used_bytes.value, used_bytes.value)
    retention.count_run(code, context[ContextField.CONSTANTS], used_bytes.value)


@export_function("kiln_free_slots")
def free_slots(code: Function, context: Pointer) -> None:
    begin_run(code, context)
    _release_unpinned_memory(code, context + ContextField.RETENTION)


EXPORTED_FUNCTIONS = (reserve_slot, begin_run, end_run, free_slots)
