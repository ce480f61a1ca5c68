"""Cache blocking of a GEMM and its division into tasks. Results depend neither on M nor on the thread count."""

from collections.abc import Callable

from graphkiln.codegen.emitter.dimensions import THREAD_COUNT
from graphkiln.codegen.kernels.base import count_blocks
from graphkiln.codegen.kernels.gemm.panel_reader import compute_group_header_bytes, compute_step_bytes, is_compressed
from graphkiln.ir import Dim, dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.loop_ir.loop_nest import count_iterations
from graphkiln.schedule.tuned_kernels import GemmKernel
from graphkiln.target.number_formats import FP32, MAX_SCALED_K

#: Above this M, weights that fit in L2 stay there while the rows of A stream through.
_MIN_STREAMING_M = 512
#: Up to this M, a GEMM is bound by reading B. A small KC then keeps the prefetches flowing from start to end.
_MAX_MEMORY_BOUND_M = 32
_MIN_BLOCK_ROWS, _MAX_BLOCK_TILES = 64, 48


def _compute_even_block_size(size: Dim, max_block_size: Dim) -> Dim:
    """Return the block size that splits `size` into the minimum number of equal blocks of at most `max_block_size`."""
    return count_blocks(size, count_blocks(size, max_block_size))


class Blocking:
    """The loop sizes of `kernel`: M in blocks of tiles, N in panels, and K in blocks of taps or of steps."""

    def __init__(self, kernel: GemmKernel, l2_bytes: int) -> None:
        self.kernel, self.microkernel, is_scaled = kernel, kernel.microkernel, kernel.format.is_scaled
        self.m_size, self.source_taps = count_iterations(kernel.indirection.rows), kernel.indirection.column.extent
        # Packing A concatenates the taps of a row.
        self.tap_count = 1 if is_scaled else self.source_taps
        self.tap_steps = self.microkernel.count_steps(kernel.reduction_size if is_scaled else kernel.tap_size)
        self.panel_steps = self.tap_count * self.tap_steps
        self.panel_count = dims.ceildiv(kernel.epilogue.column.extent, self.microkernel.nr)
        self.header_bytes = compute_group_header_bytes(kernel.weight_format, self.microkernel.nr)
        self.step_bytes = compute_step_bytes(self.microkernel, kernel.weight_format)
        self.tap_bytes = self.header_bytes + self.tap_steps * self.step_bytes
        #: 1 if K is so long that each K block is summed separately, which bounds the growth of rounding errors.
        self.is_sum_blocked = dims.is_less(MAX_SCALED_K, self.panel_steps) if kernel.format == FP32 else 0
        self._choose_k_blocking(l2_bytes)
        self._choose_m_blocking(l2_bytes)

    def _choose_k_blocking(self, l2_bytes: int) -> None:
        """Set the size and count of K blocks so that a KC x NR block of B and the prefetched one fit in `l2_bytes`."""

        def select_size(compute_size: Callable[[int], Dim]) -> Dim:
            step_bytes, m_size = 4 * self.microkernel.step_words * self.microkernel.nr, self.m_size
            small, large = (compute_size(max(l2_bytes // divisor // step_bytes, 1)) for divisor in (32, 5))
            is_small_m = dims.is_less(self.microkernel.mr, m_size) * dims.is_less(m_size, _MAX_MEMORY_BOUND_M + 1)
            return dims.select(is_small_m * (1 - self.is_sum_blocked), small, large)

        taps, steps = self.k_block_taps, self.k_block_steps = self.tap_count, self.tap_steps
        if taps != 1:
            self.k_block_taps = select_size(lambda kc: _compute_even_block_size(taps, max(1, kc // int(steps))))
            self.k_block_count = count_blocks(taps, self.k_block_taps)
        elif self.header_bytes:
            self.k_block_count = 1
        else:
            self.k_block_steps = select_size(lambda kc: _compute_even_block_size(steps, kc))
            self.k_block_count = select_size(lambda kc: count_blocks(steps, kc))

    def _choose_m_blocking(self, l2_bytes: int) -> None:
        """Set `tiles_per_block` so that an MC x K block of A fits in half of `l2_bytes`, and all threads have work."""
        kernel, mr = self.kernel, self.microkernel.mr
        tile_count, batch_size = dims.ceildiv(self.m_size, mr), count_iterations(kernel.batch)
        row_bytes = 4 * self.microkernel.step_words * max(get_size_hint(self.tap_steps), 1)
        max_tiles = min(l2_bytes // 2 // row_bytes // mr, _MAX_BLOCK_TILES)
        min_block_count = count_blocks(tile_count, max(max_tiles, -(-_MIN_BLOCK_ROWS // mr)))
        # Threads that divide M each read all of B; threads that divide N each read all of A.
        b_bytes = max(get_size_hint(self.panel_count * self.tap_count * self.tap_bytes), 1)
        row_traffic = 4 * (max(get_size_hint(kernel.tap_size), 1) + get_size_hint(kernel.epilogue.column.extent))
        max_m_splits = dims.floordiv(self.m_size, max(b_bytes // row_traffic // 4, mr))
        m_splits = dims.clamp(max_m_splits, 1, count_blocks(THREAD_COUNT, dims.maximum(batch_size, 1)))
        self.tiles_per_block = count_blocks(tile_count, count_blocks(min_block_count, m_splits) * m_splits)
        #: 1 if B stays in L2 while the rows of A stream through.
        self.is_streaming: Dim = 0
        if b_bytes <= l2_bytes // 4 and not is_compressed(kernel.weight_format):
            self.is_streaming = dims.is_less(_MIN_STREAMING_M, self.m_size)
            self.tiles_per_block = dims.select(self.is_streaming, 2, self.tiles_per_block)
        #: The groups of a convolution that alternate within each M block, since they share its cache lines.
        self.interleaved_groups: Dim = 1
        if kernel.kind == "conv" and self.is_streaming != 0 and get_size_hint(batch_size) * b_bytes <= l2_bytes // 8:
            self.interleaved_groups = batch_size
        self.m_block_count = dims.ceildiv(tile_count, self.tiles_per_block)
