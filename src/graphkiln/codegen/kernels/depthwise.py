"""The depthwise convolution kernel: vectors along the channels, with a strip of adjacent pixels in registers.

A task computes one strip and one panel of channels for a band of lines, so that its inputs stay in L1.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from graphkiln.codegen.emitter import conversions
from graphkiln.codegen.emitter.dimensions import THREAD_COUNT
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid, count_blocks, is_epilogue_unrollable
from graphkiln.ir import dims
from graphkiln.ir.dtypes import FLOAT32, INT64
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.expr import ACCUMULATORS
from graphkiln.loop_ir.loop_nest import count_iterations, get_root_exprs
from graphkiln.schedule.tuned_kernels import DepthwiseKernel

_DEFAULT_STRIP_PIXELS, _MAX_BAND_LINES = 8, 8
#: A smaller image is divided among threads by channels, as in the convolutions around it.
_MIN_BANDED_PIXELS = 100
_ADDRESSES_PER_VECTOR = 4


class _DepthwiseGenerator:
    def __init__(self, emitter: KernelEmitter, kernel: DepthwiseKernel) -> None:
        self.emitter, self.kernel, self.output_width = emitter, kernel, count_iterations(kernel.epilogue.rows)
        self.strip_size = _DEFAULT_STRIP_PIXELS
        if isinstance(self.output_width, int) and self.output_width > 0:
            max_size = max(emitter.target.register_count // 2 - 2, _DEFAULT_STRIP_PIXELS)
            self.strip_size = int(count_blocks(self.output_width, count_blocks(self.output_width, max_size)))
        #: For the offset of each input pixel of a strip, the output pixels that read it, and at which tap.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.strip_size):
            for tap in range(kernel.window):
                self.readers.setdefault(pixel * kernel.stride + tap * kernel.dilation, []).append((pixel, tap))
        self.offsets = sorted(self.readers)
        self.address_count = -(-len(self.offsets) // _ADDRESSES_PER_VECTOR) * _ADDRESSES_PER_VECTOR
        self.indirection = emitter.allocate_scratch(INT64, _MAX_BAND_LINES * kernel.tap.extent * self.address_count)
        self.is_epilogue_unrolled = is_epilogue_unrollable(kernel.epilogue)
        self.accumulators = emitter.allocate_scratch(FLOAT32, self.strip_size * kernel.panel_width)

    def _fill_indirection(self, indirection: Pointer, first_pixel: Val) -> None:
        """Write to `indirection` the address of each input pixel, or of the padding, of the strip at `first_pixel`."""
        emitter, kernel = self.emitter, self.kernel
        offsets = emitter.code.constant_vector(self.offsets + [0] * (self.address_count - len(self.offsets)))
        x = offsets + (first_pixel * kernel.stride - emitter(kernel.pad_before))
        is_inside = (x >= 0) & (x < emitter(kernel.input_width))
        byte_offsets = x * emitter(kernel.pixel_stride * kernel.line_start.dtype.itemsize)
        with emitter.emit_loop(kernel.tap, []) as tap:
            padding = emitter.emit_pointer(kernel.padding).cast_to_address()
            addresses = is_inside.select(
                byte_offsets + emitter.emit_pointer(kernel.line_start).cast_to_address(), padding
            )
            for condition in emitter.emit_conditions(kernel.predicate):
                addresses = condition.select(addresses, padding)
            (indirection + tap * self.address_count).store(addresses)

    def _convolve_strip(self, indirection: Pointer, panel: Val, first_pixel: Val) -> None:
        """Compute the channels of `panel` for the strip at `first_pixel`, whose inputs are listed in `indirection`."""
        emitter, kernel, code, lanes = self.emitter, self.kernel, self.emitter.code, self.emitter.code.lanes
        vector_count, group_size = kernel.panel_width // lanes, kernel.group_size
        first, last, input_dtype = panel * vector_count, (panel + 1) * vector_count, kernel.line_start.dtype
        for vector in emitter.emit_vector_loop(kernel.epilogue.column, lanes, [], first, last):
            channel = emitter(vector.block) * lanes
            accumulators = [code.add_accumulator(FLOAT32) for _ in range(self.strip_size)]
            with emitter.emit_loop(kernel.tap, []) as tap:
                filters = emitter.emit_pointer(kernel.weights)
                filters += (channel * emitter(kernel.tap.extent) + tap * lanes) * (kernel.window * group_size)
                for member in range(group_size):
                    weights = [(filters + (n * group_size + member) * lanes).load(lanes) for n in range(kernel.window)]
                    for index, offset in enumerate(self.offsets):
                        address = indirection[tap * self.address_count + index]
                        source = address.cast_to_pointer(emitter.emit_pointer(kernel.padding).dtype) + channel
                        x = conversions.convert_from_storage(source.load(lanes, vector.mask), input_dtype).to(FLOAT32)
                        if group_size > 1:
                            x = x.shuffle([lane - lane % group_size + member for lane in range(lanes)])
                        for pixel, window_index in self.readers[offset]:
                            accumulators[pixel].value = x.fma(weights[window_index], accumulators[pixel].value)
            if self.is_epilogue_unrolled:
                self._emit_unrolled_epilogue([x.value for x in accumulators], first_pixel)
                continue
            for pixel, accumulator in enumerate(accumulators):
                (self.accumulators + (channel + (pixel - panel) * kernel.panel_width)).store(accumulator.value)

    def _emit_unrolled_epilogue(self, accumulators: list[Val], first_pixel: Val) -> None:
        emitter, epilogue, has_tail = self.emitter, self.kernel.epilogue, self.output_width % self.strip_size != 0
        emitter.hoist_invariants(get_root_exprs(epilogue.stores))
        for offset, accumulator in enumerate(accumulators):
            with emitter.code.if_then(first_pixel + offset < emitter(self.output_width)) if has_tail else nullcontext():
                emitter.emit_register_epilogue(epilogue, first_pixel + offset, accumulator)

    @contextmanager
    def _emit_line_loop(self, begin: Val, end: Val) -> Iterator[Pointer]:
        """Repeat the body for the lines from `begin` to `end`, and yield each line's indirection buffer."""
        offset = self.emitter.code.add_variable(0)
        with self.emitter.emit_row_loop(self.kernel.lines, [], begin, end):
            yield self.indirection + offset.value
            offset.value += self.emitter(self.kernel.tap.extent * self.address_count)

    def emit_tasks(self) -> TaskGrid:
        emitter, kernel, width = self.emitter, self.kernel, self.kernel.panel_width
        line_count, max_lines = count_iterations(kernel.lines), _MAX_BAND_LINES if kernel.tap.extent != 1 else 1
        threads = dims.select(dims.is_less(line_count * self.output_width, _MIN_BANDED_PIXELS), 1, THREAD_COUNT)
        band_count = dims.minimum(count_blocks(count_blocks(line_count, max_lines), threads) * threads, line_count)
        strip_count = dims.ceildiv(self.output_width, self.strip_size)
        grid = band_count, strip_count, dims.ceildiv(kernel.epilogue.column.extent, width)
        with emitter.iterate_tasks(*grid) as ((band, strip), first_panel, last_panel):
            begin, end = (n * emitter(line_count) // emitter(band_count) for n in (band, band + 1))
            pixel = strip * self.strip_size
            with self._emit_line_loop(begin, end) as indirection:
                self._fill_indirection(indirection, pixel)
            with emitter.for_range(first_panel, last_panel) as panel, self._emit_line_loop(begin, end) as indirection:
                self._convolve_strip(indirection, panel, pixel)
                if not self.is_epilogue_unrolled:
                    emitter.buffer_pointers[ACCUMULATORS] = self.accumulators + -(pixel + panel) * width
                    last_pixel = (pixel + self.strip_size).min(emitter(self.output_width))
                    emitter.emit_row_nest(kernel.epilogue, pixel, last_pixel, (panel, width))
        return TaskGrid(dims.product(grid), flops_per_lane_cycle=2)


def emit_depthwise(emitter: KernelEmitter, kernel: DepthwiseKernel) -> TaskGrid:
    return _DepthwiseGenerator(emitter, kernel).emit_tasks()
