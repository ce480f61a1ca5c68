"""Loading of a panel of packed weights into registers, one row of NR columns at a time."""

from graphkiln.codegen.emitter import conversions
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import QuantizedWeights, WeightFormat


def _compute_row_bytes(weight_format: WeightFormat, nr: int) -> int:
    return nr * weight_format.bits // 8 if isinstance(weight_format, QuantizedWeights) else nr * weight_format.itemsize


def compute_step_bytes(microkernel: Microkernel, weight_format: WeightFormat) -> int:
    """Return the bytes of weights in `weight_format` that one K step of `microkernel` reads."""
    return microkernel.step_words * _compute_row_bytes(weight_format, microkernel.nr)


def compute_group_header_bytes(weight_format: WeightFormat, nr: int) -> int:
    """Return the bytes of scales and offsets for `nr` columns that start each quantization group of `weight_format`."""
    return 4 * nr * (1 + weight_format.has_offsets) if isinstance(weight_format, QuantizedWeights) else 0


def is_compressed(weight_format: WeightFormat) -> bool:
    """Return whether weights in `weight_format` are upcast or dequantized to float32 as they are loaded."""
    return isinstance(weight_format, QuantizedWeights) or weight_format.itemsize < 4


class PanelReader:
    """A cursor in the panel at `start`, which has `nr` columns in `weight_format`."""

    def __init__(self, start: Pointer, weight_format: WeightFormat, nr: int) -> None:
        self._format, self._nr, self._lanes = weight_format, nr, start.code.lanes
        self._start, self._offset = start.to(UINT8), start.code.add_variable(0)
        self._header: list[Val] = []

    def _consume_bytes(self, count: int) -> Pointer:
        pointer = self._start + self._offset.value
        self._offset.value += count
        return pointer

    def load_group_header(self) -> None:
        """Load the scales and offsets, if the format has any, of the quantization group at the cursor."""
        if size := compute_group_header_bytes(self._format, self._nr):
            header = self._consume_bytes(size).to(FLOAT32)
            self._header = [(header + n).load(self._lanes) for n in range(0, size // 4, self._lanes)]
            if self._format == QuantizedWeights(4, has_offsets=False):
                self._header += [scale * -8 for scale in self._header]

    def load_row(self) -> list[Val]:
        """Load the next row as vectors of words; compressed weights become float32."""
        weight_format, lanes = self._format, self._lanes
        row, columns = self._consume_bytes(_compute_row_bytes(weight_format, self._nr)), range(0, self._nr, lanes)
        if not isinstance(weight_format, QuantizedWeights):
            row = row.to(conversions.get_storage_dtype(weight_format))
            vectors = [conversions.convert_from_storage((row + n).load(lanes), weight_format) for n in columns]
            return [x.to(FLOAT32) for x in vectors] if is_compressed(weight_format) else vectors
        if weight_format.bits == 8:
            quantized = [(row.to(INT8) + n).load(lanes) for n in columns]
        else:  # a byte holds the elements of two vectors
            pairs = [(row + n // 2).load(lanes).to(INT32) for n in columns[::2]]
            quantized = [nibble for pair in pairs for nibble in (pair & 15, pair >> 4)]
        scales, offsets = self._header[: len(quantized)], self._header[len(quantized) :]
        if not offsets:
            return [x.to(FLOAT32) * scale for x, scale in zip(quantized, scales, strict=True)]
        return [x.to(FLOAT32).fma(*operands) for x, *operands in zip(quantized, scales, offsets, strict=True)]
