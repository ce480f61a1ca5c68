"""Page-level memory management for the constants of a program."""

import contextlib
import ctypes
import gc
import mmap

import numpy as np

from graphkiln.errors import GraphkilnError

CACHE_LINE_BYTES = 64
HUGE_PAGE_BYTES = 1 << 21
#: A smaller allocation uses ordinary pages, because it would waste most of a huge page.
MIN_HUGE_ALLOCATION_BYTES = HUGE_PAGE_BYTES // 4
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
ByteArray = np.ndarray[tuple[int], np.dtype[np.uint8]]


def advise_huge_pages(mapping: mmap.mmap) -> None:
    """Request huge pages for `mapping`.

    They give higher streaming bandwidth and a lower page fault cost than base pages.
    """
    with contextlib.suppress(OSError):  # the Linux kernel may be built without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)


def allocate_constants(size_bytes: int) -> ByteArray:
    """Return a zero-filled array of `size_bytes` that is aligned to a huge page."""
    try:
        mapping = mmap.mmap(-1, size_bytes + 2 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise GraphkilnError(f"out of memory: cannot allocate {size_bytes} bytes for the weights") from None
    if size_bytes >= MIN_HUGE_ALLOCATION_BYTES:
        advise_huge_pages(mapping)
    array = np.frombuffer(mapping, np.uint8)
    offset = -array.ctypes.data % HUGE_PAGE_BYTES
    return array[offset : offset + size_bytes]


def copy_constants(constants: ByteArray) -> ByteArray:
    """Return a copy of `constants` that is aligned to a huge page."""
    copy = allocate_constants(len(constants))
    copy[:] = constants
    return copy


def make_mapping_private(mapping: mmap.mmap) -> bool:
    """Atomically replace the pages of `mapping` by an anonymous copy. Return False if out of memory."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(mapping))
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
    # An `mmap.mmap` would later unmap the range that mremap vacates, which another thread may have reused by then.
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (copy_address := libc.mmap(None, size, protection, flags, -1, ctypes.c_long(0))) == -1:
        return False
    copy = ctypes.c_void_p(copy_address)
    libc.madvise(copy, size, mmap.MADV_HUGEPAGE)
    ctypes.memmove(copy, address, len(mapping))
    if libc.mremap(copy, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, address) == -1:
        libc.munmap(copy, size)
        return False
    return True


def trim_heap() -> None:
    """Collect garbage and return free heap memory to the operating system.

    Graphs have reference cycles and malloc retains freed blocks, so a compile would otherwise leave several copies of
    the weights resident.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has, and needs, malloc_trim
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
