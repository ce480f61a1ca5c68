"""The DFT of any length in O(n log n) time: an FFT, or Bluestein's algorithm if a prime factor exceeds every radix.

Bluestein's algorithm is a convolution with the chirp ``c[j] = exp(-pi i j^2 / n)``, done by FFTs of a padded size:
``X[k] = c[k] * sum(x[j] * c[j] * conj(c[k - j]))``.
"""

import math

from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.fft import RADICES, Complex, ComplexArray, emit_fft, fill_unit_roots, get_lane_count
from graphkiln.ir import Dim, dims
from graphkiln.ir.dedicated import Dft
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.llvm_ir.builder import Val
from graphkiln.schedule.kernels import DedicatedKernel


def _is_smooth(length: int) -> bool:
    """Return whether `length` factors completely into `RADICES`."""
    return pow(math.prod(RADICES), length.bit_length(), length) == 0


class _DftEmitter:
    """The emitter of the DFT kernel. A task transforms up to `max_batch` signals, one in each vector lane."""

    def __init__(self, k: KernelEmitter, kernel: DedicatedKernel) -> None:
        assert isinstance(kernel.op, Dft)
        self.k, self.code, self.kernel, self.op = k, k.code, kernel, kernel.op
        *batch, self.length, component_count = kernel.shapes[0]
        self.is_complex, self.signal_count, self.dtype = component_count == 2, dims.product(batch), kernel.result.dtype
        self.lanes = get_lane_count(k.code, self.dtype)
        # Each sample takes two planes in each of two buffers.
        cached_samples = k.target.l2_cache_bytes // (4 * self.dtype.itemsize)
        self.max_batch = dims.clamp(dims.minimum(cached_samples // self.length, self.signal_count), 1, self.lanes)
        is_direct = isinstance(self.length, int) and _is_smooth(self.length)
        max_size = self.length if is_direct else (self.length + self.op.bin_count) * 5 // 4
        self.buffers = self._allocate_array(max_size * self.max_batch), self._allocate_array(max_size * self.max_batch)
        self.twiddles = self._allocate_array(max_size)
        self.chirp = self._allocate_array(0 if is_direct else self.length)
        self.chirp_spectrum = self._allocate_array(0 if is_direct else max_size)
        self.zero = k.code.constant(0, self.dtype)

    def _allocate_array(self, count: Dim) -> ComplexArray:
        plane_stride = (dims.ceildiv(count, self.lanes) + 2) * self.lanes
        return ComplexArray(self.k.allocate_scratch(self.dtype, 2 * plane_stride), self.k(plane_stride))

    def _has_large_factor(self) -> Val:
        """Emit a test of whether the dynamic length has a prime factor that is not in `RADICES`."""
        cofactor = self.code.add_variable(self.k(self.length))
        for radix in RADICES:
            with self.code.while_loop() as break_unless:
                break_unless((cofactor.value % radix).equals(0))
                cofactor.value //= radix
        return cofactor.value > 1

    def _compute_padded_size(self) -> Val:
        """Round the convolution's size up to 4, 5, 6 or 7 times a power of two, which adds less than a quarter."""
        min_size = self.k(self.length + self.op.bin_count - 1)
        leading_zeros = self.code.call("llvm.ctlz.i64", [min_size, self.code.constant(0, BOOL)], INT64)
        unit = self.k(1) << (61 - leading_zeros)
        return (min_size + unit - 1) & -unit

    def _fill_zeros(self, array: ComplexArray, start: Val, stop: Val) -> None:
        zeros = self.zero.splat(self.lanes)
        with self.code.for_range(start, stop, self.lanes) as index:
            array.store_element(index, Complex(zeros, zeros))

    def _prepare_chirp(self, size: Val) -> None:
        """Compute the chirp, and the spectrum of its conjugate after zero-padding to `size`."""
        code, length, taps = self.code, self.k(self.length), self.buffers[0]
        fill_unit_roots(self.chirp, length, length * 2, lambda index: index * index % (length * 2))
        self._fill_zeros(taps, self.k(0), size)
        with code.for_range(0, self.k(self.op.bin_count)) as index:
            taps.store_element(index, self.chirp.load_element(index).conjugate())
        with code.for_range(1, length) as index:
            taps.store_element(size - index, self.chirp.load_element(index).conjugate())
        spectrum, _ = emit_fft(*self.buffers, self.twiddles, size, self.k(1))
        with code.for_range(0, size, self.lanes) as index:
            value = spectrum.load_element(index, self.lanes).multiply_by_real(1 / size.to(self.dtype))
            self.chirp_spectrum.store_element(index, value)

    def _load_signals(self, first_signal: Val, batch: Val, uses_chirp: bool) -> None:
        """Interleave `batch` signals from `first_signal` in the first buffer, times the chirp if `uses_chirp`.

        An inverse DFT is a forward DFT that conjugates its input and its output.
        """
        k, code, step = self.k, self.code, 2 if self.is_complex else 1
        with code.for_range(0, batch) as lane:
            signal = k.emit_pointer(self.kernel.operands[0]) + (first_signal + lane) * k(self.length * step)
            with code.for_range(0, k(self.length)) as index:
                sample = Complex(signal[index * step], signal[index * 2 + 1] if self.is_complex else self.zero)
                sample = sample.conjugate() if self.op.inverse else sample
                offset = index * batch + lane
                self.buffers[0].store_element(offset, sample * self.chirp.load_element(index) if uses_chirp else sample)

    def _convolve_with_chirp(self, size: Val, batch: Val) -> ComplexArray:
        """Convolve `batch` signals with the chirp by FFTs of `size`, and return the conjugate of the result.

        The inverse FFT is computed as a forward FFT of the conjugate.
        """
        self._fill_zeros(self.buffers[0], self.k(self.length) * batch, size * batch)
        spectrum, product = emit_fft(*self.buffers, self.twiddles, size, batch)
        with self.code.for_range(0, size) as index:  # later stores overwrite the lanes beyond `batch`
            value = spectrum.load_element(index * batch, self.lanes) * self.chirp_spectrum.load_element(index)
            product.store_element(index * batch, value.conjugate())
        return emit_fft(product, spectrum, self.twiddles, size, batch)[0]

    def _store_spectra(self, result: ComplexArray, first_signal: Val, batch: Val, uses_chirp: bool) -> None:
        """De-interleave `batch` spectra of `result` to output row `first_signal`, times the chirp if `uses_chirp`."""
        k, code, bin_count = self.k, self.code, self.k(self.op.bin_count)
        with code.for_range(0, batch) as lane:
            spectrum = k.emit_pointer(self.kernel.result) + (first_signal + lane) * bin_count * 2
            with code.for_range(0, bin_count) as index:
                value = result.load_element(index * batch + lane)
                value = value.conjugate() * self.chirp.load_element(index) if uses_chirp else value
                value = value.conjugate() if self.op.inverse else value
                spectrum[index * 2], spectrum[index * 2 + 1] = value.real, value.imag
            if not self.is_complex:  # the DC and Nyquist bins are real, and a rounding error would flip their phase
                spectrum[1] = 0
                with code.if_then((k(self.length) % 2).equals(0) & (k(self.length) < bin_count * 2)):
                    spectrum[k(self.length) + 1] = 0

    def emit_kernel(self) -> TaskGrid:
        k, code = self.k, self.code
        is_static = isinstance(self.length, int)
        for uses_chirp in [not _is_smooth(int(self.length))] if is_static else code.if_else(self._has_large_factor()):
            size = self._compute_padded_size() if uses_chirp else k(self.length)
            with k.cache_packing(k(0)):
                fill_unit_roots(self.twiddles, size, size, lambda index: index)
                if uses_chirp:
                    self._prepare_chirp(size)
            with code.for_range(k.begin, k.end) as task:
                first_signal = task * k(self.max_batch)
                batch = (k(self.signal_count) - first_signal).min(k(self.max_batch))
                self._load_signals(first_signal, batch, uses_chirp)
                if uses_chirp:
                    result = self._convolve_with_chirp(size, batch)
                else:
                    result, _ = emit_fft(*self.buffers, self.twiddles, size, batch)
                self._store_spectra(result, first_signal, batch, uses_chirp)
        return TaskGrid(dims.ceildiv(self.signal_count, self.max_batch) * dims.minimum(self.op.bin_count, 1))


def emit_dft(k: KernelEmitter, kernel: DedicatedKernel) -> TaskGrid:
    """Emit the DFT `kernel` with the emitter `k`."""
    return _DftEmitter(k, kernel).emit_kernel()
