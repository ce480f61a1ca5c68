"""The GEMM kernel: each block of rows of A is multiplied by each panel of B, one MR x NR tile at a time."""

from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid, count_blocks, is_epilogue_unrollable
from graphkiln.codegen.kernels.gemm import microkernel_driver as driver
from graphkiln.codegen.kernels.gemm.blocking import Blocking
from graphkiln.codegen.kernels.gemm.microkernel_driver import MicrokernelCall, call_microkernel
from graphkiln.codegen.kernels.gemm.outliers import define_outlier_matmul, pack_a_with_outliers
from graphkiln.codegen.kernels.gemm.pack_a import PackedALayout, concatenate_taps
from graphkiln.codegen.kernels.gemm.panel_reader import is_compressed
from graphkiln.codegen.kernels.gemm.prefetch import prefetch_epilogue
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.expr import ACCUMULATORS, INDIRECTION_BUFFER
from graphkiln.loop_ir.loop_nest import count_iterations, get_root_exprs
from graphkiln.memory import CACHE_LINE_BYTES
from graphkiln.schedule.tuned_kernels import GemmKernel

#: Up to this K in words, and above this M, a kernel inlines the microkernel and runs its epilogue from the registers.
_MAX_INLINED_K_WORDS, _MIN_INLINED_M = 64, 100


class _GemmGenerator(Blocking):
    def __init__(self, emitter: KernelEmitter, kernel: GemmKernel) -> None:
        super().__init__(kernel, emitter.target.l2_cache_bytes)
        self.emitter, self.code, self.mr, self.nr = emitter, emitter.code, kernel.microkernel.mr, kernel.microkernel.nr
        self.prefetch_bytes = emitter(self.step_bytes + dims.ceildiv(self.header_bytes, self.tap_steps))
        self.prefetch_stride = driver.compute_prefetch_stride(self.prefetch_bytes, emitter(self.tiles_per_block))
        block_rows, allocate = self.tiles_per_block * self.mr, emitter.allocate_scratch
        self.indirection = allocate(INT64, (self.mr if kernel.scales else block_rows) * self.source_taps)
        self.accumulators = allocate(FLOAT32, (self.mr if self.k_block_count == 1 else block_rows) * self.nr)
        if kernel.scales:
            self.layout, k_size = PackedALayout.from_microkernel(self.microkernel), int(kernel.reduction_size)
            self.tile_words = int(self.layout.count_words(k_size))
            self.packed_a = allocate(INT32, self.tiles_per_block * self.tile_words)
            self.row_copies = allocate(FLOAT32, self.mr * (k_size + self.code.lanes))
            self.concatenated_rows = allocate(INT64, self.mr)
            #: For each tile of the block, the index in `outliers` of its first one; and then their count.
            self.outlier_starts = allocate(INT64, self.tiles_per_block + 1)
            self.outliers = allocate(INT64, block_rows * k_size)

    def _prepare_block(self, begin: Val, end: Val) -> None:
        """Fill the indirection buffer for the rows from `begin` to `end`, and pack them if the format is scaled."""
        emitter, kernel = self.emitter, self.kernel
        if not kernel.scales:
            emitter.buffer_pointers[INDIRECTION_BUFFER] = self.indirection + -begin * emitter(self.source_taps)
            emitter.emit_row_nest(kernel.indirection, begin, end)
            return
        tap_count, tap_size = int(self.source_taps), int(kernel.tap_size)
        self.outlier_starts[0] = 0
        with emitter.for_range(begin, end, self.mr) as row:
            row_count, rows = (end - row).min(self.mr), self.indirection
            emitter.buffer_pointers[INDIRECTION_BUFFER] = rows + -row * tap_count
            emitter.emit_row_nest(kernel.indirection, row, row + row_count)
            if tap_count > 1:
                concatenate_taps(rows, row_count, tap_count, tap_size, self.row_copies, rows := self.concatenated_rows)
            factors, fraction = (emitter.emit_pointer(ref) for ref in kernel.scales[1:3] if ref)
            bounds = self.outlier_starts + (row - begin) // self.mr
            buffers = self._get_packed_tile(row - begin), self.row_copies, self.outliers + bounds[0]
            count = pack_a_with_outliers(
                self.layout, tap_count * tap_size, rows, row_count, factors, fraction, *buffers
            )
            bounds[1] = bounds[0] + count

    def _count_outliers(self, tile: Val) -> Val:
        return self.outlier_starts[tile + 1] - self.outlier_starts[tile]

    def _accumulate_outliers(self, call: MicrokernelCall, panel: Val, tile: Val) -> None:
        """Add to the result of `call` the sparse matmul of the outliers of `tile`, if there are any, by `panel`."""
        if not (scales := self.kernel.scales):
            return
        assert scales.reference
        assert call.headers
        emitter, module = self.emitter, self.code.module
        with emitter.if_then((count := self._count_outliers(tile)) > 0):
            weights = emitter.emit_pointer(scales.reference)
            weights += panel * emitter(self.tap_steps * self.microkernel.k_step * self.nr)
            arguments = self.outliers + self.outlier_starts[tile], count, weights, call.headers + self.nr, call.c
            name = module.get_function("add_outliers", define_outlier_matmul, scales.reference.dtype, self.nr)
            self.code.call_void(name, arguments)

    def _get_packed_tile(self, block_row: Val) -> Pointer:
        return self.packed_a + block_row // self.mr * self.tile_words

    def _build_call(self, panel: Val, k_block: Val, block_row: Val, row_count: Val) -> MicrokernelCall:
        """Return the call for `k_block` of `panel`, and for `row_count` rows from row `block_row` of the M block."""
        emitter, scales, has_taps = self.emitter, self.kernel.scales, self.tap_count != 1
        k_block_bytes = self.k_block_taps * self.tap_bytes if has_taps else self.k_block_steps * self.step_bytes
        b_offset = panel * emitter(self.tap_count * self.tap_bytes) + k_block * emitter(k_block_bytes)
        tap = k_block * emitter(self.k_block_taps) if has_taps else emitter(0)
        call = MicrokernelCall(
            row_count=row_count,
            a=self._get_packed_tile(block_row)
            if scales
            else self.indirection + (block_row * emitter(self.tap_count) + tap),
            step_count=emitter(self.tap_steps),
            b=emitter.emit_pointer(self.kernel.weights).to(UINT8) + b_offset,
            c=self.accumulators if self.k_block_count == 1 else self.accumulators + block_row * self.nr,
            c_stride=self.nr,
            headers=scales
            and emitter.emit_pointer(scales.headers) + panel * (self.kernel.format.header_rows * self.nr),
            resumes=k_block * emitter(1 - self.is_sum_blocked),
            adds_to_c=k_block * emitter(self.is_sum_blocked) if self.is_sum_blocked != 0 else None,
        )
        if has_taps:
            tap_count = (emitter(self.tap_count) - tap).min(emitter(self.k_block_taps))
            return call._replace(tap_count=tap_count, a_stride=emitter(self.tap_count))
        first_step = k_block * emitter(self.k_block_steps)
        step_count = (emitter(self.tap_steps) - first_step).min(emitter(self.k_block_steps))
        later_blocks = emitter(self.k_block_count - 1) - k_block
        return call._replace(step_count=step_count, first_step=first_step, is_partial=later_blocks if scales else None)

    def _multiply_tile(self, call: MicrokernelCall, is_first_tile: Val, has_more_tiles: Val) -> None:
        """Emit the microkernel `call`; if `is_first_tile` and `has_more_tiles`, cache the upcast of compressed weights.

        The later tiles read the cached float32 weights.
        """
        microkernel, weight_format = self.microkernel, self.kernel.weight_format
        if not is_compressed(weight_format) or dims.is_always_le(self.m_size, self.mr):
            call_microkernel(microkernel, weight_format, self.m_size, call)
            return
        k_block_words = self.k_block_taps * self.k_block_steps * microkernel.step_words
        upcast_b = self.emitter.allocate_scratch(FLOAT32, k_block_words * self.nr)
        for is_first in self.code.if_else(is_first_tile):
            if not is_first:
                call_microkernel(microkernel, FLOAT32, self.m_size, call._replace(b=upcast_b))
                continue
            for is_reused in self.code.if_else(has_more_tiles):
                m_size, upcast_target = (self.mr, upcast_b) if is_reused else (self.m_size, None)
                call_microkernel(microkernel, weight_format, m_size, call._replace(upcast_b=upcast_target))

    def _add_a_prefetch(self, call: MicrokernelCall, call_index: Val) -> MicrokernelCall:
        """Make `call`, number `call_index` of its block, prefetch a part of the next block of A if A is streamed.

        That block most likely follows the last tap of the first row.
        """
        if self.is_streaming == 0:
            return call
        assert call.prefetch_start
        assert call.prefetch_stride is not None
        emitter, (row_bytes, line_count, line_bytes) = self.emitter, self.kernel.input_stride
        steps, tile_bytes = self.panel_steps, self.mr * row_bytes
        is_streaming = emitter(self.is_streaming).not_equals(0)
        step_share = count_blocks(tile_bytes * line_count, self.interleaved_groups * self.panel_count * steps)
        stride = emitter(dims.minimum(step_share, CACHE_LINE_BYTES))
        start = self.indirection[emitter(self.source_taps - 1)].cast_to_pointer(UINT8)
        start += emitter(tile_bytes * (1 if self.kernel.scales else self.tiles_per_block))
        start += -(call_index % line_count) * emitter(line_bytes)
        start = call.prefetch_start.replace_pointer_if(
            is_streaming, start + call_index // line_count * emitter(steps) * stride
        )
        return call._replace(prefetch_start=start, prefetch_stride=is_streaming.select(stride, call.prefetch_stride))

    def _multiply_panel(self, panel: Val, panel_order: Val, block_begin: Val, begin: Val, end: Val) -> None:
        """Multiply rows `begin` to `end` of the block at `block_begin` by `panel`, the block's `panel_order`-th."""
        emitter, code, epilogue = self.emitter, self.code, self.kernel.epilogue
        k_blocks = code.for_range(0, emitter.emit_dynamic_dim(self.k_block_count))
        with k_blocks as k_block, emitter.for_range(begin, end, self.mr) as row:
            row_count, tile = (end - row).min(self.mr), (row - block_begin) // self.mr
            call = self._build_call(panel, k_block, row - block_begin, row_count)
            steps = emitter(self.k_block_taps * self.k_block_steps)
            call = driver.add_b_prefetch(call, self.prefetch_bytes, self.prefetch_stride, steps, tile)
            call = self._add_a_prefetch(call, panel_order * emitter(self.tiles_per_block) + tile)
            is_last_block = k_block.equals(emitter(self.k_block_count - 1))
            with emitter.if_then(is_last_block):
                prefetch_epilogue(emitter, epilogue, row, row + row_count, panel, self.nr)
            for is_inlined in emitter.if_else(self._is_regular_tile(call, tile) if self._is_inlinable() else None):
                if is_inlined:
                    self._emit_inlined_tile(call, panel, row)
                    continue
                self._multiply_tile(call, row.equals(begin), end - begin > self.mr)
                with code.if_then(is_last_block):
                    self._accumulate_outliers(call, panel, tile)
                    emitter.buffer_pointers[ACCUMULATORS] = call.c + -(row + panel) * self.nr
                    emitter.emit_row_nest(epilogue, row, row + row_count, (panel, self.nr))

    def _is_regular_tile(self, call: MicrokernelCall, tile: Val) -> Val:
        """Return whether `call` is in the steady state, and `tile` has no outliers."""
        is_steady = driver.is_steady_state(call, self.microkernel)
        return is_steady & self._count_outliers(tile).equals(0) if self.kernel.scales else is_steady

    def _is_inlinable(self) -> bool:
        """Return whether K is so small that passing the accumulators through memory costs more than inlining."""
        kernel, n_size, target = self.kernel, self.kernel.epilogue.column.extent, self.emitter.target
        if is_compressed(kernel.weight_format) or not isinstance(n_size, int) or self.k_block_count != 1:
            return False
        has_cheap_tail = n_size % self.nr == 0 or (target.has_mask_registers and n_size > target.lanes // 2)
        is_small_k = dims.is_always_le(self.panel_steps * self.microkernel.step_words, _MAX_INLINED_K_WORDS)
        is_large_m = not dims.is_always_le(self.m_size, _MIN_INLINED_M)
        return has_cheap_tail and is_small_k and is_large_m and is_epilogue_unrollable(kernel.epilogue)

    def _emit_inlined_tile(self, call: MicrokernelCall, panel: Val, first_row: Val) -> None:
        """Inline `call` for the MR rows from `first_row`, and run the epilogue for `panel` from the registers."""
        emitter, microkernel, epilogue, lanes = self.emitter, self.microkernel, self.kernel.epilogue, self.code.lanes
        full_call = call._replace(row_count=emitter(self.mr), resumes=None, first_step=None)
        tile = driver.emit_k_loop(microkernel, self.kernel.weight_format, full_call, self.mr, prefetch_lines=1)
        n_size = int(epilogue.column.extent)
        for column in range(0, min(self.nr, n_size), lanes):
            is_masked = 0 < n_size % self.nr < column + lanes
            with emitter.enter_vector(epilogue.column, lanes, panel * (self.nr // lanes) + column // lanes, is_masked):
                emitter.hoist_invariants(get_root_exprs(epilogue.stores))
                for row in range(self.mr):
                    result = driver.apply_scales(microkernel, call, row, column, tile[row, column])
                    emitter.emit_register_epilogue(epilogue, first_row + row, result)

    def emit_tasks(self) -> TaskGrid:
        """Emit the task loop. A task is one tile of one panel, in one M block of one matrix of the batch."""
        emitter, code, tile_count = self.emitter, self.code, self.emitter(self.tiles_per_block)
        order = 1 if self.interleaved_groups == 1 else -1
        outer_grid = [count_iterations(self.kernel.batch), self.m_block_count][::order]
        with emitter.iterate_tasks(*outer_grid, inner_size := self.panel_count * self.tiles_per_block) as (
            outer,
            first,
            last,
        ):
            matrix, block = outer[::order]
            emitter.bind_loop_vars(self.kernel.batch, matrix)
            block_begin = block * tile_count * self.mr
            block_end = (block_begin + tile_count * self.mr).min(emitter(self.m_size))
            block_key = matrix * emitter(self.m_block_count) + block
            with emitter.cache_packing(block_key), code.if_then(block_end > block_begin):
                self._prepare_block(block_begin, block_end)
            with emitter.for_range(first // tile_count, (last - 1) // tile_count + 1) as panel:
                begin, end = (block_begin + (n - panel * tile_count).max(0) * self.mr for n in (first, last))
                panel_order = matrix % emitter(self.interleaved_groups) * emitter(self.panel_count) + panel
                self._multiply_panel(panel, panel_order, block_begin, begin, end.min(block_end))
        return TaskGrid(dims.product([*outer_grid, inner_size]), round(4 * self.microkernel.speed))


def emit_gemm(emitter: KernelEmitter, kernel: GemmKernel) -> TaskGrid:
    return _GemmGenerator(emitter, kernel).emit_tasks()
