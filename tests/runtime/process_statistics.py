"""Memory and thread statistics of this process, and a limit on its address space."""

import os
import resource
import time
from pathlib import Path


def _read_status_bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def get_resident_mb():
    return _read_status_bytes("VmRSS") >> 20


def get_thread_states():
    """Return the scheduler state of each thread by its id: R for running, S for sleeping."""
    tasks = Path("/proc/self/task")
    return {int(name): (tasks / name / "stat").read_text().rpartition(")")[2].split()[0] for name in os.listdir(tasks)}


def limit_memory(additional_mb):
    """Limit the address space to its current size plus `additional_mb`."""
    limit_bytes = _read_status_bytes("VmSize") + (additional_mb << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, resource.RLIM_INFINITY))


def wait_until(predicate, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"predicate is still false after {timeout_seconds} s"
        time.sleep(0.05)
