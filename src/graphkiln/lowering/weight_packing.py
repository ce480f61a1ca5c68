"""Packing of the operand B of a GEMM into panels of NR columns, each of which a microkernel reads sequentially."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, Cast, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from graphkiln.lowering.equalization import EqualizedWeights
from graphkiln.lowering.layout import Layouts
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.target.microkernel_selection import MicrokernelSet
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import WeightFormat
from graphkiln.target.target import Target

_logger = logging.getLogger(__name__)
#: Smaller weights stay in the cache, where 16-bit storage does not repay upcasting them at every use.
_MIN_COMPRESSED_ELEMENTS = 1 << 17
#: The sample that is tested before all weights are.
_SAMPLE_ELEMENTS = 256


class PackedWeights(NamedTuple):
    microkernel: Microkernel
    weight_format: WeightFormat
    #: The panels. A scaled format adds the column headers, the equalization factors of A and, except for Winograd
    #: convolution, the minimum fraction of resolved inputs and the panels of reference weights.
    operands: list[Value]


class LoweringContext:
    """The state that the lowering of one model shares: the target, the layouts, and the weights packed so far."""

    def __init__(self, target: Target) -> None:
        self.target, self.microkernels, self.layouts = target, MicrokernelSet(target), Layouts()
        self._compressed: dict[Value, Value] = {}
        self._packed: dict[object, PackedWeights] = {}

    def split_into_panels(self, matrix: Value, nr: int) -> Value:
        """Return `matrix` ``(..., K, N)`` as zero-padded panels of `nr` columns, ``(..., panels, K, nr)``."""
        *outer, n_size = matrix.shape
        panel_count = dims.ceildiv(n_size, nr)
        padded = views.pad(matrix, [0], [panel_count * nr - n_size])
        panels = views.move_axis(views.reshape(padded, (*outer, panel_count, nr)), -2, -3)
        return self.layouts.make_dense(panels) if (array := try_fold_constant(panels)) is None else constant(array)

    def wrap_panels(
        self, microkernel: Microkernel, words: Value, *others: Value, is_winograd: bool = False
    ) -> PackedWeights:
        """Split `words` and the first of `others` into the panels of `microkernel`, for Winograd if `is_winograd`.

        The first of `others`, if any, holds the column headers. If `is_winograd`, a panel holds the matrices of all
        elements of a tile, which are along the leading axis.
        """
        matrices = [views.reshape(x, (-1, x.shape[-1])) if is_winograd else x for x in (words, *others[:1])]
        panels = [self.split_into_panels(x, microkernel.nr) for x in matrices]
        _logger.debug("packed %s for %s", words, microkernel)
        return PackedWeights(microkernel, words.dtype, [*panels, *others[1:]])

    def pack_weights(
        self, matrix: Value, candidates: Sequence[Microkernel], is_winograd: bool = False
    ) -> PackedWeights:
        """Pack the float `matrix` for the first accurate microkernel of `candidates`, for Winograd if `is_winograd`.

        The format of the last candidate is always accurate.
        """
        key = (matrix, *candidates, is_winograd)
        if key not in self._packed:
            *scaled, plain = candidates
            packed = self._try_pack_scaled(matrix, scaled, is_winograd)
            packed = packed or self.wrap_panels(plain, self.compress_weights(matrix), is_winograd=is_winograd)
            self._packed[key] = packed
        return self._packed[key]

    def _try_pack_scaled(
        self, matrix: Value, candidates: Sequence[Microkernel], is_winograd: bool
    ) -> PackedWeights | None:
        if not candidates or (array := try_fold_constant(upcast(matrix))) is None:
            return None
        equalized = EqualizedWeights(array, is_winograd)
        for microkernel in candidates:
            if (min_fraction := equalized.compute_min_resolved_fraction(microkernel.format)) is None:
                continue
            scaled = equalized.pack_scaled(microkernel)
            words, headers, factors = map(constant, (scaled.words, scaled.headers, scaled.input_factors))
            words = self.compress_weights(words) if microkernel.format.k_packing == 1 else words
            packed = self.wrap_panels(microkernel, words, headers, factors, is_winograd=is_winograd)
            if not is_winograd:
                reference = packed.operands[0]
                if scaled.reference is not None:
                    reference = self.split_into_panels(constant(scaled.reference), microkernel.nr)
                packed.operands.extend([constant(np.array([min_fraction], FLOAT32)), reference])
            return packed
        return None

    def compress_weights(self, weights: Value) -> Value:
        """Return `weights` in a 16-bit float if they are constant and that is lossless, and else in float32."""
        if weights not in self._compressed:
            self._compressed[weights] = _compress_to_16_bits(upcast(weights), self.target.has_f16_conversion)
        return self._compressed[weights]


def _compress_to_16_bits(weights: Value, allows_float16: bool) -> Value:
    while isinstance(weights.op, Cast) and weights.is_constant_foldable and weights.inputs[0].dtype == BFLOAT16:
        weights = weights.inputs[0]
    array = try_fold_constant(weights)
    if array is None or array.dtype != FLOAT32 or array.size < _MIN_COMPRESSED_ELEMENTS:
        return weights if weights.dtype == BFLOAT16 and array is not None else cast(weights, FLOAT32)
    sample = array[np.unravel_index(np.linspace(0, array.size - 1, _SAMPLE_ELEMENTS, dtype=np.int64), array.shape)]
    for try_convert in (_try_convert_to_bfloat16, _try_convert_to_float16)[: 1 + allows_float16]:
        if try_convert(sample) is not None and (converted := try_convert(array)) is not None:
            return constant(converted)
    return constant(array)


def _try_convert_to_bfloat16(array: Array) -> Array | None:
    is_lossless = not np.bitwise_or.reduce(array.view(np.uint32), axis=None) & 0xFFFF
    return array[..., None].view(BFLOAT16)[..., 1] if is_lossless else None


def _try_convert_to_float16(array: Array) -> Array | None:
    if np.bitwise_or.reduce(array.view(np.uint32), axis=None) & 0x1FFF:
        return None
    with np.errstate(over="ignore"):
        converted = array.astype(FLOAT16)
    return converted if np.array_equal(converted, array) else None
