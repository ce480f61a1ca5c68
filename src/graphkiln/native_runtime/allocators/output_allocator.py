"""A caching allocator for NumPy, which reuses the memory of large outputs that the caller has dropped.

malloc would return that memory to the operating system, and a decoder would spend a tenth of its time faulting it in
again. Each new block evicts as many bytes from the free list, so the total never exceeds what the caller has held at
once. `retention` clears the free list when runs no longer need it.
"""

from graphkiln.abi import ALLOCATOR_FUNCTIONS, AddressField, NativeSymbol, RetentionRecord, Struct, create_fields
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.memory import HUGE_PAGE_BYTES
from graphkiln.native_runtime.allocators import retention
from graphkiln.native_runtime.allocators.slot_allocator import MAX_PAGE_BYTES, map_pages
from graphkiln.native_runtime.functions import emit_ret_if, export_function, get_global
from graphkiln.native_runtime.libc import call_posix

MIN_CACHED_BYTES = 1 << 15
_MAX_FREE_BLOCKS, _MAX_FREE_BYTES = 256, 1 << 28
#: A larger request cannot succeed, and could overflow when it is rounded up.
_MAX_REQUEST_BYTES = 1 << 60
#: The cache line before a block holds its capacity.
_HEADER_BYTES = 64
#: A block of this size or more is mapped in huge pages, and its length is a multiple of `MAX_PAGE_BYTES`.
_MIN_MAPPED_BYTES = 2 * HUGE_PAGE_BYTES
_MALLOC_SYMBOL, _CALLOC_SYMBOL, _REALLOC_SYMBOL, _FREE_SYMBOL = ALLOCATOR_FUNCTIONS


class _FreeList(Struct):
    """The cached blocks. A thread that fails to acquire `lock` bypasses the list instead of waiting."""

    lock, blocks = AddressField(), AddressField(_MAX_FREE_BLOCKS)
    is_enabled, block_count, total_bytes = create_fields(3)


def count_output_bytes(code: Function, output_bytes: Val) -> None:
    """Emit into `code` a report of a run's `output_bytes`, which determines how long the free list is retained."""
    record = get_global(code, RetentionRecord)
    with code.if_then(retention.is_listed(record)):
        retention.track_record(code, record, 0, output_bytes)
        retention.count_run(code, record.words.cast_to_address(), output_bytes)


def _get_capacity(block: Val) -> Val:
    return (block - _HEADER_BYTES).cast_to_pointer(INT64).load()


def _pop_block(free_list: _FreeList, index: Val | int) -> Val:
    """Remove the block at `index` from `free_list`, and return it."""
    block: Val = free_list.blocks[index]
    free_list.block_count -= 1
    free_list.total_bytes -= _get_capacity(block)
    free_list.blocks[index] = free_list.blocks[free_list.block_count]
    return block


def _deallocate_block(code: Function, block: Val) -> None:
    length = _HEADER_BYTES + _get_capacity(block)
    with code.if_then(length >= _MIN_MAPPED_BYTES):
        call_posix(code, "munmap", block - _HEADER_BYTES, length)
    with code.if_then(length < _MIN_MAPPED_BYTES):
        code.call_void("free", [block - _HEADER_BYTES])


def _evict_blocks(code: Function, free_list: _FreeList, max_bytes: Val | int) -> None:
    """Emit into `code` the deallocation of blocks from `free_list` until it holds at most `max_bytes`."""
    with code.while_loop() as break_unless:
        break_unless((free_list.block_count > 0) & (free_list.total_bytes > max_bytes))
        _deallocate_block(code, _pop_block(free_list, 0))


@export_function(_MALLOC_SYMBOL)
def _allocate_block(code: Function, _: Val, size_bytes: Val) -> Val:
    """Emit into `code` an allocation that returns a block of `size_bytes`, or 0.

    A cached block is reused if it is at most a quarter larger.
    """
    free_list = get_global(code, _FreeList)
    with code.if_then(free_list.lock.compare_exchange(0, 1)):
        free_list.is_enabled = 1
        with code.for_range(0, free_list.block_count) as index:
            capacity = _get_capacity(free_list.blocks[index])
            with code.if_then((size_bytes <= capacity) & (capacity - size_bytes <= size_bytes // 4)):
                block = _pop_block(free_list, index)
                free_list.lock.atomic_rmw("xchg", 0)
                code.ret(block)
        _evict_blocks(code, free_list, free_list.total_bytes - size_bytes)
        free_list.lock.atomic_rmw("xchg", 0)
    emit_ret_if(size_bytes > _MAX_REQUEST_BYTES)
    length = size_bytes + size_bytes // 8 + 2 * _HEADER_BYTES & -_HEADER_BYTES  # outputs often grow
    is_mapped, start = length >= _MIN_MAPPED_BYTES, code.add_variable(0)
    length = is_mapped.select(length + MAX_PAGE_BYTES & -MAX_PAGE_BYTES, length)
    with code.if_then(is_mapped):
        start.value = map_pages(code, length, HUGE_PAGE_BYTES)
    with code.if_then(~is_mapped):
        start.value = code.call("aligned_alloc", [_HEADER_BYTES, length])
    emit_ret_if(start.value.equals(0))
    start.value.cast_to_pointer(INT64).store(length - _HEADER_BYTES)
    return start.value + _HEADER_BYTES


@export_function(_FREE_SYMBOL)
def _free_block(code: Function, _: Val, block: Val, _size_bytes: Val) -> None:
    """Emit into `code` the insertion of `block` into the free list, ignoring `_size_bytes`.

    The block is deallocated instead if the list is full, disabled or locked.
    """
    free_list, cached_bytes = get_global(code, _FreeList), code.add_variable(0)
    emit_ret_if(block.equals(0))
    with code.if_then(free_list.lock.compare_exchange(0, 1)):
        count, total = free_list.block_count, free_list.total_bytes + _get_capacity(block)
        with code.if_then(free_list.is_enabled.not_equals(0) & (count < _MAX_FREE_BLOCKS) & (total <= _MAX_FREE_BYTES)):
            free_list.blocks[count], free_list.block_count = block, count + 1
            free_list.total_bytes = cached_bytes.value = total
        free_list.lock.atomic_rmw("xchg", 0)
    with code.if_then(cached_bytes.value.equals(0)):
        _deallocate_block(code, block)
    with code.if_then(cached_bytes.value > retention.MAX_UNTRACKED_BYTES):
        record = get_global(code, RetentionRecord)
        record.owner = record.words.cast_to_address()
        record.release_function = _clear_free_list.get_pointer(code).cast_to_address()
        retention.track_record(code, record, cached_bytes.value, 0)


@export_function(_CALLOC_SYMBOL, is_optimized=False)
def _allocate_zeroed_block(code: Function, _: Val, element_count: Val, element_bytes: Val) -> Val:
    block = _allocate_block(code, 0, size_bytes := element_count * element_bytes)
    with code.if_then(block.not_equals(0)):
        code.call("memset", [block.cast_to_pointer(INT64), code.constant(0, INT32), size_bytes])
    return block


@export_function(_REALLOC_SYMBOL, is_optimized=False)
def _reallocate_block(code: Function, _: Val, old_block: Val, size_bytes: Val) -> Val:
    block = _allocate_block(code, 0, size_bytes)
    with code.if_then(block.not_equals(0) & old_block.not_equals(0)):
        code.call("memcpy", [block, old_block, size_bytes.min(_get_capacity(old_block))])
        _free_block(code, 0, old_block, 0)
    return block


@export_function(NativeSymbol.CLEAR_FREE_LIST, is_optimized=False)
def _clear_free_list(code: Function, _record: Pointer) -> None:
    """Emit into `code` the deallocation of all cached blocks, ignoring `_record`, which may be NULL.

    Caching is disabled until the next allocation.
    """
    free_list = get_global(code, _FreeList)
    with code.if_then(free_list.lock.compare_exchange(0, 1)):
        free_list.is_enabled = 0
        _evict_blocks(code, free_list, 0)
        free_list.lock.atomic_rmw("xchg", 0)


EXPORTED_FUNCTIONS = (_allocate_block, _allocate_zeroed_block, _reallocate_block, _free_block, _clear_free_list)
