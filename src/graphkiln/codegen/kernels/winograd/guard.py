"""The run-time guard of Winograd convolution.

The transforms mix all pixels of an input tile, so the error of an output is relative to the whole tile, and not to its
own window. The guard accepts a tile only if that makes little difference. The kernel recomputes any other directly.
"""

import functools
from collections.abc import Sequence

import numpy as np

from graphkiln.codegen.kernels.gemm.microkernel_driver import MicrokernelCall, call_microkernel
from graphkiln.codegen.kernels.gemm.outliers import has_enough_resolved
from graphkiln.ir.dtypes import FLOAT32, INT32, INT64
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.llvm_ir.vector_ops import iterate_vectors, reduce_vectors
from graphkiln.lowering.winograd import TileGuard, Transform, count_tile_elements
from graphkiln.target.microkernels.base import Microkernel

#: The limits of a tile's energy within which no transform or scale overflows or underflows.
_SAFE_ENERGY = (1e-14, 1e30)
#: The pixels whose energies are accumulated in one loop, each in a register.
_PIXELS_PER_PASS = 8


def define_tile_guard(code: Function, axes: Sequence[Transform], guard: TileGuard, is_masked: bool) -> None:
    """Emit into `code` a function that returns 1 if `guard` rejects a tile of `axes`; `is_masked` permits a tail.

    Its array of pixel addresses must be readable up to a multiple of 8. Its parameters are those of `create_guard`,
    and its scratch memory has one float for each channel, rounded up to whole vectors.
    """
    _GuardGenerator(code, axes, is_masked).emit_body(guard)


def define_direct_convolution(code: Function, axes: Sequence[Transform], microkernel: Microkernel) -> None:
    """Emit into `code` the direct convolution of one input tile of `axes` with one panel, using `microkernel`."""
    pixels, channels = code.add_pointer_parameter("pixels"), code.add_integer_parameter("channels")
    panel, results = (code.add_pointer_parameter(name, FLOAT32) for name in ("panel", "results"))
    (corners, taps), mr, nr = _compute_window_offsets(axes), microkernel.mr, microkernel.nr
    # The last output is repeated up to a multiple of MR, so that one function serves all rows.
    corners += corners[-1:] * (-len(corners) % mr)
    indirection = code.alloca(INT64, count=len(corners) * len(taps))
    offsets = code.get_symbol(code.module.add_table([corner + tap for corner in corners for tap in taps]), INT64)
    with code.for_range(0, len(corners) * len(taps)) as index:
        indirection[index] = pixels[offsets[index]]
    with code.for_range(0, len(corners), mr) as row:
        a, c, tap_count = indirection + row * len(taps), results + row * nr, code.constant(len(taps))
        call = MicrokernelCall(code.constant(mr), a, channels, panel, c, nr, tap_count=tap_count, a_stride=tap_count)
        call_microkernel(microkernel, FLOAT32, mr, call)


def _compute_window_offsets(axes: Sequence[Transform]) -> tuple[list[int], list[int]]:
    """Return the index in a tile of `axes` of the first pixel of each output's window, and each tap's offset."""
    indices = np.arange(count_tile_elements(axes)).reshape([axis.tile_size for axis in axes])
    corners = indices[tuple(slice(axis.output_count) for axis in axes)]
    return corners.ravel().tolist(), indices[tuple(slice(axis.window) for axis in axes)].ravel().tolist()


class _GuardGenerator:
    """The body of the guard. A pixel's energy is the sum of its squared channels, scaled by the weight magnitudes."""

    def __init__(self, code: Function, axes: Sequence[Transform], is_masked: bool) -> None:
        self.code, self.axes, self.is_masked, self.pixel_count = code, axes, is_masked, count_tile_elements(axes)
        self.pixels, self.padding = code.add_pointer_parameter("pixels"), code.add_pointer_parameter("padding")
        self.channels = code.add_integer_parameter("channels")
        self.parameters = code.add_pointer_parameter("parameters", FLOAT32)
        self.channel_energies = code.add_pointer_parameter("scratch", FLOAT32)
        self.channel_weights = self.parameters + 2

    def _compute_energies(self, first: int) -> Val:
        """Return the energies of `_PIXELS_PER_PASS` pixels from index `first` on; those past the tile are 0."""
        code, lanes = self.code, self.code.lanes
        indices = range(first, min(first + _PIXELS_PER_PASS, self.pixel_count))
        pixels = [self.pixels[index].cast_to_pointer(FLOAT32) for index in indices]
        energies = [code.add_accumulator(FLOAT32) for _ in pixels]
        for offset, mask in iterate_vectors(code, self.channels, self.is_masked):
            weight = (self.channel_weights + offset).load(lanes, mask)
            squares = [(x := (pixel + offset).load(lanes, mask)) * x for pixel in pixels]
            for square, energy in zip(squares, energies, strict=True):
                energy.value = square.fma(weight, energy.value)
            total = self.channel_energies + offset
            total.store(functools.reduce(Val.__add__, squares).fma(weight, total.load(lanes) if first else 0))
        padding = [code.constant(0, FLOAT32, lanes)] * (_PIXELS_PER_PASS - len(energies))
        return reduce_vectors([energy.value for energy in energies] + padding, Val.__add__)

    def emit_body(self, guard: TileGuard) -> None:
        code, starts = self.code, range(0, self.pixel_count, _PIXELS_PER_PASS)
        energies = [self._compute_energies(first) for first in starts]
        total = functools.reduce(Val.__add__, energies).reduce_lanes(Val.__add__)
        with code.if_then(~((total > _SAFE_ENERGY[0]) & (total < _SAFE_ENERGY[1]))):
            code.ret(self._has_nonzero_element().to(INT64))
        with code.if_then(~self._has_resolved_channels(total)):
            code.ret(1)
        is_inside = [
            (self.pixels + first).load(_PIXELS_PER_PASS).not_equals(self.padding.cast_to_address())
            & (code.constant_vector(range(first, first + _PIXELS_PER_PASS)) < self.pixel_count)
            for first in starts
        ]
        inside_count = functools.reduce(Val.__add__, (mask.to(FLOAT32) for mask in is_inside)).reduce_lanes(Val.__add__)
        min_energy = total / (inside_count * guard.max_ratio**2)
        margins = [mask.select(energy - min_energy, 0) for mask, energy in zip(is_inside, energies, strict=True)]
        with code.if_then((functools.reduce(Val.min, margins) < 0).any()):
            code.ret(self._has_low_energy_window(margins).to(INT64) if guard.has_dense_taps else 1)

    def _has_nonzero_element(self) -> Val:
        """Return whether the tile has a nonzero element. Its energy is 0 also if all squares underflow."""
        code = self.code
        bits = code.add_accumulator(INT32)
        with code.for_range(0, self.pixel_count) as index:
            for offset, mask in iterate_vectors(code, self.channels, self.is_masked):
                bits.value |= (self.pixels[index].cast_to_pointer(INT32) + offset).load(code.lanes, mask)
        return (bits.value << 1).not_equals(0).any()

    def _has_resolved_channels(self, total_energy: Val) -> Val:
        code, squared_resolution, min_fraction = self.code, self.parameters[0], self.parameters[1]
        resolved, nonzero = code.add_accumulator(INT32), code.add_accumulator(INT32)
        with code.for_range(0, self.channels, code.lanes) as offset:
            energy = (self.channel_energies + offset).load(code.lanes)
            resolved.value += (energy >= total_energy * squared_resolution).to(INT32)
            nonzero.value += (energy > 0).to(INT32)
        return has_enough_resolved(resolved.value, nonzero.value, self.channels, min_fraction)

    def _has_low_energy_window(self, margins: Sequence[Val]) -> Val:
        """Return whether the `margins` of the pixels in the window of some output have a negative sum."""
        code, buffer = self.code, self.code.alloca(FLOAT32, _PIXELS_PER_PASS, len(margins))
        for index, margin in enumerate(margins):
            (buffer + index * _PIXELS_PER_PASS).store(margin)
        corners, taps = _compute_window_offsets(self.axes)
        min_sum = code.add_variable(code.constant(0, FLOAT32))
        table = code.get_symbol(code.module.add_table(corners), INT64)
        with code.for_range(0, len(corners)) as output:
            window = buffer + table[output]
            min_sum.value = min_sum.value.min(functools.reduce(Val.__add__, (window[tap] for tap in taps)))
        return min_sum.value < 0
