"""File leases that protect weights mapped from a cache entry against a writer that overwrites it in place.

A read lease makes Linux block any ``open`` for writing, and any ``truncate``, until the lease is released or
``/proc/sys/fs/lease-break-time`` (45 s) has passed. In that time a thread replaces the mapping by a private copy.
"""

import fcntl
import mmap
import os
import signal
import threading
import time
import weakref

from graphkiln.memory import make_mapping_private
from graphkiln.threads import start_thread

_POLL_SECONDS = 0.5


class Lease:
    """A read lease on an open file, released when this object is garbage collected."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def is_breaking(self) -> bool:
        return fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


_leases: weakref.WeakKeyDictionary[mmap.mmap, Lease] = weakref.WeakKeyDictionary()
_is_watching = False
_lock = threading.RLock()


def acquire_lease(descriptor: int) -> Lease | None:
    """Acquire a read lease on the file that `descriptor` refers to.

    Return None if the file is open for writing, belongs to another user, or is on a file system without leases.
    """
    try:
        # A lease belongs to an open file description, which `descriptor` shares with its mappings and forks.
        lease = Lease(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
        # A lease break sends SIGIO, which would terminate the process. SIGURG is ignored, and F_SETOWN cancels it.
        fcntl.fcntl(lease.descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(lease.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(lease.descriptor, fcntl.F_SETOWN, 0)
    except OSError:
        return None
    return lease


def _poll_leases() -> bool:
    """Handle every pending lease break, and return whether any lease remains."""
    global _is_watching
    with _lock:
        for mapping, lease in list(_leases.items()):
            if lease.is_breaking() and make_mapping_private(mapping):
                del _leases[mapping]
        _is_watching = bool(_leases)
        return _is_watching


def _watch_leases() -> None:
    while _poll_leases():
        time.sleep(_POLL_SECONDS)


def protect_mapping(mapping: mmap.mmap, lease: Lease | None) -> bool:
    """Monitor `lease` so that the content of `mapping` never changes. Return False if that is impossible."""
    global _is_watching
    if lease is None:
        return False
    with _lock:
        _is_watching = _is_watching or start_thread("graphkiln-cache", _watch_leases) is not None
        if _is_watching:
            _leases[mapping] = lease
        return _is_watching


def _renew_leases_in_child() -> None:
    global _is_watching, _lock
    _is_watching, _lock, inherited = False, threading.RLock(), list(_leases.items())
    _leases.clear()
    for mapping, lease in inherited:
        if not protect_mapping(mapping, acquire_lease(lease.descriptor)):
            make_mapping_private(mapping)


os.register_at_fork(after_in_child=_renew_leases_in_child)
