"""Detection of the host's cache sizes."""

from pathlib import Path

_CPU_DIRECTORY = Path("/sys/devices/system/cpu/cpu0")
#: The range in which block sizes follow the L2 size. Hypervisors often report a larger cache than the CPU has.
_MIN_L2_BYTES, _MAX_L2_BYTES = 1 << 18, 1 << 20


def _count_cpus(mask_file: Path) -> int:
    return int(mask_file.read_text().replace(",", ""), 16).bit_count()


def detect_l2_cache_bytes() -> int | None:
    """Return one core's share of the host's L2 cache, or None if the operating system does not report it."""
    try:
        cache = next(x for x in _CPU_DIRECTORY.glob("cache/index*") if int((x / "level").read_text()) == 2)
        size = int((cache / "size").read_text().strip().removesuffix("K")) << 10
        core_count = _count_cpus(cache / "shared_cpu_map") // _count_cpus(_CPU_DIRECTORY / "topology/thread_siblings")
    except (OSError, ValueError, StopIteration):
        return None
    return min(max(size // max(core_count, 1), _MIN_L2_BYTES), _MAX_L2_BYTES)
