"""The Winograd convolution kernel: a block of input tiles is transformed, multiplied and inverse-transformed in L2.

Each element of the transform domain has its own GEMM, in which an input tile is a row of A.
"""

from contextlib import ExitStack

from graphkiln.codegen.emitter.dimensions import THREAD_COUNT
from graphkiln.codegen.emitter.memory_access import combine_masks
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.gemm import microkernel_driver as driver
from graphkiln.codegen.kernels.gemm.pack_a import PackedALayout, compute_row_corrections, pack_a
from graphkiln.codegen.kernels.gemm.panel_reader import compute_step_bytes
from graphkiln.codegen.kernels.gemm.prefetch import prefetch_epilogue
from graphkiln.codegen.kernels.winograd.guard import define_direct_convolution, define_tile_guard
from graphkiln.codegen.kernels.winograd.transforms import define_input_transform, define_output_transform
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.expr import ACCUMULATORS, INDIRECTION_BUFFER
from graphkiln.loop_ir.loop_nest import count_iterations, get_root_exprs
from graphkiln.schedule.tuned_kernels import WinogradKernel
from graphkiln.target.microkernels.fma import get_float32_fallback

_INPUT_PREFETCH_ELEMENTS = 2048
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 30, 54


class _WinogradGenerator:
    def __init__(self, emitter: KernelEmitter, kernel: WinogradKernel) -> None:
        self.emitter, self.code, self.kernel, microkernel = emitter, emitter.code, kernel, kernel.microkernel
        mr, nr = self.mr, self.nr = microkernel.mr, microkernel.nr
        self.element_count, self.m_size = int(kernel.indirection.column.extent), count_iterations(kernel.epilogue.rows)
        self.step_count = int(microkernel.count_steps(kernel.channels))
        self.step_bytes = compute_step_bytes(microkernel, kernel.weight_format)
        self.layout = PackedALayout.from_microkernel(microkernel)
        channels_per_word = kernel.format.k_packing if kernel.format.is_exact else 1
        #: The words of one transformed row, in whole vectors, and of MR rows.
        self.row_words = -(-kernel.channels // (channels_per_word * microkernel.lanes)) * microkernel.lanes
        self.tile_words = int(self.layout.count_words(kernel.channels)) if kernel.scales else mr * self.row_words
        self.has_channel_tail = kernel.channels != self.row_words * channels_per_word
        self.panel_count = int(dims.ceildiv(kernel.epilogue.column.extent, nr))
        self.tile_count, l2_bytes = dims.ceildiv(self.m_size, mr), emitter.target.l2_cache_bytes
        #: Whether the weights stay in L2 while the image streams through.
        self.is_streaming = self.element_count * self.step_count * self.step_bytes * self.panel_count <= l2_bytes // 3
        max_tiles = l2_bytes * 3 // 4 // (4 * self.element_count * (self.tile_words + mr * nr))
        max_tiles = (
            2 if self.is_streaming else min(max(max_tiles, -(-_MIN_BLOCK_ROWS // mr)), -(-_MAX_BLOCK_ROWS // mr))
        )
        min_blocks, block_rows = dims.ceildiv(self.tile_count, max_tiles), max_tiles * mr
        # Each thread gets equally many blocks; a single block is divided by panels.
        balanced_blocks = dims.minimum(dims.ceildiv(min_blocks, THREAD_COUNT) * THREAD_COUNT, self.tile_count)
        self.block_count = dims.select(dims.is_less(1, min_blocks), balanced_blocks, min_blocks)
        #: An odd number of cache lines, so that the elements map to different cache sets.
        self.element_stride = (max_tiles * self.tile_words + 15 & -16) | 16
        self.pixel_addresses = emitter.allocate_scratch(INT64, block_rows * self.element_count + 8)
        self.row_addresses = emitter.allocate_scratch(INT64, block_rows)
        #: For each row of the block, whether the guard sends it to the direct convolution.
        self.is_rejected = emitter.allocate_scratch(INT64, block_rows)
        self.transformed = emitter.allocate_scratch(FLOAT32, self.element_count * self.element_stride)
        self.products = emitter.allocate_scratch(FLOAT32, block_rows * self.element_count * nr)

    def _transform_row(self, row: Val, destination: Pointer, stride: int, layout: PackedALayout | None = None) -> None:
        """Transform the input tile `row` into `destination` in `layout`, with `stride` words between elements."""
        emitter, kernel, module = self.emitter, self.kernel, self.code.module
        is_masked, prefetch = layout is not None or self.has_channel_tail, _INPUT_PREFETCH_ELEMENTS * self.is_streaming
        key = kernel.transforms, kernel.input_dtype, is_masked, prefetch, layout
        name = module.get_function("winograd_input", define_input_transform, *key)
        pixels = self.pixel_addresses + row * self.element_count
        self.code.call_void(name, [pixels, kernel.channels, destination, stride])
        if fallback := kernel.fallback:
            padding, parameters = emitter.emit_pointer(fallback.padding), emitter.emit_pointer(fallback.parameters)
            scratch = emitter.allocate_scratch(FLOAT32, self.row_words)
            guard_key = kernel.transforms, fallback.guard, self.has_channel_tail
            name = module.get_function("winograd_guard", define_tile_guard, *guard_key, returns=True)
            self.is_rejected[row] = self.code.call(name, [pixels, padding, kernel.channels, parameters, scratch])

    def _transform_block(self, begin: Val, end: Val) -> None:
        """Transform the input tiles from `begin` to `end`, and pack them if the format requires that."""
        emitter, code, kernel, mr = self.emitter, self.code, self.kernel, self.mr
        emitter.buffer_pointers[INDIRECTION_BUFFER] = self.pixel_addresses + -begin * self.element_count
        emitter.emit_row_nest(kernel.indirection, begin, end)
        if not kernel.scales:
            with code.for_range(0, end - begin) as row:
                self.row_addresses[row] = (destination := self.transformed + row * self.row_words).cast_to_address()
                self._transform_row(row, destination, self.element_stride)
            return
        if kernel.format.is_exact:  # nothing is scaled, so the transform stores packed A itself
            with code.for_range(0, end - begin) as row:
                destination = self._get_packed_tile(emitter(0), row) + row % mr * code.lanes
                self._transform_row(row, destination, self.element_stride, self.layout)
            with code.for_range(0, end - begin, mr) as first_row, code.for_range(0, self.element_count) as element:
                compute_row_corrections(self.layout, self._get_packed_tile(element, first_row), self.step_count)
            return
        assert kernel.scales.input_factors
        stride = mr * self.row_words | 16
        unpacked = emitter.allocate_scratch(FLOAT32, self.element_count * stride)
        with emitter.for_range(0, end - begin, mr) as first_row:
            row_count = (end - begin - first_row).min(mr)
            with code.for_range(0, row_count) as row:
                self._transform_row(first_row + row, unpacked + row * self.row_words, stride)
            with emitter.for_range(0, self.element_count) as element:
                for index in range(mr):
                    self.row_addresses[index] = (unpacked + element * stride + index * self.row_words).cast_to_address()
                factors = emitter.emit_pointer(kernel.scales.input_factors) + element * kernel.channels
                tile = self._get_packed_tile(element, first_row)
                pack_a(self.layout, self.row_addresses, row_count, kernel.channels, factors, tile)

    def _get_packed_tile(self, element: Val, row: Val) -> Pointer:
        return self.transformed + (element * self.element_stride + row // self.mr * self.tile_words)

    def _multiply_panel(self, panel: Val, begin: Val, row_count: Val) -> None:
        """Multiply each element's `row_count` transformed rows, from row `begin` on, by its matrix in `panel`."""
        emitter, kernel, scales, mr, nr = self.emitter, self.kernel, self.kernel.scales, self.mr, self.nr
        prefetch_stride = driver.compute_prefetch_stride(self.step_bytes, (row_count + (mr - 1)) // mr)
        with self.code.for_range(0, self.element_count) as element, emitter.for_range(0, row_count, mr) as row:
            matrix = panel * self.element_count + element
            b = emitter.emit_pointer(kernel.weights).to(UINT8) + matrix * (self.step_count * self.step_bytes)
            call = driver.MicrokernelCall(
                row_count=(row_count - row).min(mr),
                a=self._get_packed_tile(element, row) if scales else self.row_addresses + row,
                step_count=self.step_count,
                b=b,
                c=self.products + (row * self.element_count + element) * nr,
                c_stride=self.element_count * nr,
                first_step=None if scales else element * self.element_stride,
                headers=scales and emitter.emit_pointer(scales.headers) + matrix * (kernel.format.header_rows * nr),
            )
            if self.is_streaming:  # a few before each call, since a core drops prefetches that come in a burst
                tile_rows = (row_count - row).min(mr)
                first, last = (begin + row + tile_rows * n // self.element_count for n in (element, element + 1))
                prefetch_epilogue(emitter, kernel.epilogue, first, last, panel, nr, kernel.pixels)
            call = driver.add_b_prefetch(call, self.step_bytes, prefetch_stride, self.step_count, row // mr)
            driver.call_microkernel(kernel.microkernel, kernel.weight_format, self.m_size, call)

    def _emit_outputs(self, panel: Val, begin: Val, end: Val) -> None:
        """Inverse-transform, or recompute, `panel` of the tiles from `begin` to `end`, and run the epilogue."""
        emitter, code, kernel, fallback, nr = self.emitter, self.code, self.kernel, self.kernel.fallback, self.nr
        transform = code.module.get_function("winograd_output", define_output_transform, kernel.transforms, nr)
        row = code.add_variable(0)
        results = emitter.allocate_scratch(FLOAT32, (count_iterations(kernel.pixels) + self.mr) * nr)
        emitter.buffer_pointers[ACCUMULATORS] = results + -panel * nr
        emitter.hoist_invariants(get_root_exprs(kernel.epilogue.stores))
        with emitter.emit_row_loop(kernel.epilogue.rows, [], begin, end):
            for is_direct in emitter.if_else(self.is_rejected[row.value].not_equals(0) if fallback else None):
                if not (fallback and is_direct):
                    code.call_void(transform, [self.products + row.value * (self.element_count * nr), results])
                    continue
                weights = emitter.emit_pointer(fallback.weights) + panel * (int(kernel.reduction_size) * nr)
                pixels = self.pixel_addresses + row.value * self.element_count
                key = kernel.transforms, get_float32_fallback(kernel.microkernel)
                name = code.module.get_function("winograd_fallback", define_direct_convolution, *key)
                code.call_void(name, [pixels, kernel.channels, weights, results])
            self._emit_epilogue(panel)
            row.value += 1

    def _emit_epilogue(self, panel: Val) -> None:
        """Run the epilogue for `panel` of one tile. No load is hoisted, since a pixel may lie outside the image."""
        emitter = self.emitter
        with ExitStack() as stack:
            for loop in self.kernel.pixels:
                stack.enter_context(emitter.emit_loop(loop, []))
            if (is_inside := combine_masks(emitter.emit_conditions(self.kernel.predicate))) is not None:
                stack.enter_context(self.code.if_then(is_inside))
            stack.enter_context(emitter.enter_scope())
            emitter.emit_row(self.kernel.epilogue, (panel, self.nr))

    def emit_tasks(self) -> TaskGrid:
        """Emit the task loop. A task is one panel of one block of input tiles."""
        emitter = self.emitter
        with emitter.iterate_tasks(self.block_count, self.panel_count) as ((block,), first_panel, last_panel):
            tiles = (n * emitter(self.tile_count) // emitter(self.block_count) for n in (block, block + 1))
            begin, end = ((tile * self.mr).min(emitter(self.m_size)) for tile in tiles)
            with emitter.cache_packing(block):
                self._transform_block(begin, end)
            with emitter.for_range(first_panel, last_panel) as panel:
                self._multiply_panel(panel, begin, end - begin)
                self._emit_outputs(panel, begin, end)
        return TaskGrid(self.block_count * self.panel_count, round(6 * self.kernel.microkernel.speed))


def emit_winograd(emitter: KernelEmitter, kernel: WinogradKernel) -> TaskGrid:
    return _WinogradGenerator(emitter, kernel).emit_tasks()
