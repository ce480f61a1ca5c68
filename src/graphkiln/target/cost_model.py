"""The cost model: estimates of cycles and instructions on one core. It takes no timings, so choices are repeatable."""

from collections.abc import Sequence

from graphkiln.ir import Dim
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.target.microkernels.base import Microkernel

#: The vector instructions that a core starts per cycle.
VECTOR_ISSUE_WIDTH = 2
#: The bandwidth of one core from its caches, and from memory while the other cores stream too.
CACHE_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 32, 5.5
#: Instructions per lane of a gather and of a scatter, and per reduction of a vector to a scalar.
GATHER_INSTRUCTIONS_PER_LANE, SCATTER_INSTRUCTIONS_PER_LANE, HORIZONTAL_REDUCTION_INSTRUCTIONS = 1, 3, 12
#: The instructions that storing a vector and loading it again is worth.
STORE_RELOAD_INSTRUCTIONS = 6
#: The most instructions per vector to recompute instead of storing a tensor that stays in the cache, or that does not.
MAX_RECOMPUTE_INSTRUCTIONS, MAX_UNCACHED_RECOMPUTE_INSTRUCTIONS = 4, 48
#: The cycles that packing A takes per vector to compute the norm, to concatenate taps and to store; and per row.
_PACK_NORM_CYCLES, _PACK_TAP_CYCLES, _PACK_STORE_CYCLES, _PACK_ROW_CYCLES = 2, 2, 1.6, 22
#: The N that is assumed for the share of padding if N is dynamic.
_DYNAMIC_N_HINT = 512
#: The cycles for the addresses and the loop control of one element of a Winograd tile, times the lane count.
_WINOGRAD_ELEMENT_OVERHEAD = 80


def add_streaming_cycles(compute_cycles: float, streamed_bytes: float) -> float:
    """Return the cycles of a kernel that computes for `compute_cycles` and reads `streamed_bytes` from memory.

    The two overlap, except for a quarter of the shorter one.
    """
    memory_cycles = streamed_bytes / MEMORY_BYTES_PER_CYCLE
    return max(compute_cycles, memory_cycles) + min(compute_cycles, memory_cycles) / 4


def _count_loads_per_mac(microkernel: Microkernel) -> float:
    return 1 / microkernel.mr + microkernel.lanes / microkernel.nr


def estimate_tile_cost(microkernel: Microkernel, n_size: Dim) -> float:
    """Return the relative time in which `microkernel` covers `n_size` columns, including padding and loads."""
    nr = microkernel.nr
    padded_size = -(-n_size // nr) * nr if isinstance(n_size, int) else 1 + nr / _DYNAMIC_N_HINT
    return padded_size * (1 + _count_loads_per_mac(microkernel) / 4) / microkernel.speed


def estimate_gemm_row_cycles(microkernel: Microkernel, k_size: int, n_size: Dim, has_taps: bool = False) -> float:
    """Return the cycles of one GEMM row of `k_size` by `n_size` in `microkernel`, plus an im2col copy if `has_taps`.

    Packing is included. With `has_taps`, the row is first concatenated from the taps of a convolution.
    """
    number_format, lanes = microkernel.format, microkernel.lanes
    vectors = -(-get_size_hint(n_size) // microkernel.nr) * microkernel.nr / lanes
    loads = k_size * _count_loads_per_mac(microkernel) / number_format.k_packing
    multiply_cycles = vectors * max(k_size / microkernel.speed, loads) / VECTOR_ISSUE_WIDTH
    if not number_format.is_scaled:
        return multiply_cycles + vectors
    read_cycles = -(-k_size // lanes) * (_PACK_NORM_CYCLES + has_taps * _PACK_TAP_CYCLES)
    store_cycles = -(-int(microkernel.count_steps(k_size)) // lanes) * microkernel.k_step * _PACK_STORE_CYCLES
    return multiply_cycles + 2 * vectors + read_cycles + store_cycles + _PACK_ROW_CYCLES


def estimate_winograd_element_cycles(
    microkernel: Microkernel, channels: int, filters: int, tile_sizes: Sequence[int]
) -> float:
    """Return the cycles in `microkernel` per element of a Winograd tile of `tile_sizes`, for `channels` and `filters`.

    They cover the element's GEMM row and its share of the transforms. `tile_sizes` are the tile's lengths along the
    transformed axes; `channels` and `filters` are K and N.
    """
    transform_cycles = (channels + filters) * (1 + sum(size / 5 for size in tile_sizes)) + _WINOGRAD_ELEMENT_OVERHEAD
    return estimate_gemm_row_cycles(microkernel, channels, filters) + transform_cycles / microkernel.lanes
