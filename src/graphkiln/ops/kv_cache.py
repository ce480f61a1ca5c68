"""Updates of a KV cache ``(batch, heads, capacity, head_size)``. Lengths are int64 tensors ``(batch, 1)``."""

from dataclasses import dataclass

from graphkiln.ir import Dim, DType, Iota, Value, constant, dims
from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ops.arithmetic import cast, clip, equal, maximum, minimum, where
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.quantization import unpack_fields
from graphkiln.ops.views import align_to_axis, move_axis, narrow, pad, reshape, unsqueeze

_INT4_OFFSET = 8


def write_cache(cache: Value, update: Value, indices: Value, axis: int) -> Value:
    """Write `update` into `cache` along `axis` at `indices`, which is ``(batch, length)`` or ``(length,)``."""
    rows = unsqueeze(Iota(cache.shape[0])(), [1])
    return move_axis(scatter(move_axis(cache, axis, 1), move_axis(update, axis, 1), [rows, indices]), 1, axis)


def _clear_unused_entries(cache: Value, lengths: Value) -> Value:
    return where(unsqueeze(Iota(cache.shape[2])(), [1]) < align_to_axis(lengths, 0, 4), cache, 0)


def append_entries(cache: Value, entries: Value, lengths: Value, min_capacity: Dim) -> Value:
    """Return the first `lengths` entries of `cache`, then `entries`, then zeros up to at least `min_capacity`."""
    padded = pad(cache, (0, 0), (dims.maximum(min_capacity - cache.shape[2], 0), 0))
    return write_cache(_clear_unused_entries(padded, lengths), entries, lengths + Iota(entries.shape[2])(), 2)


def count_resident_entries(lengths: Value, capacity: Dim, window_size: int) -> Value:
    """Count those of the first `lengths` tokens that a cache of `capacity` with a sliding `window_size` holds.

    On overflow, the cache evicts all entries but the last `window_size` at once.
    """
    eviction_count = capacity - window_size + 1
    return lengths - (maximum(lengths - capacity, 0) + (eviction_count - 1)) / eviction_count * eviction_count


def evict_entries(cache: Value, lengths: Value, resident_counts: Value, capacity: Dim) -> Value:
    """Return a cache of `capacity` with the last `resident_counts` of the first `lengths` entries of `cache`."""
    rows = unsqueeze(Iota(cache.shape[0])(), [1])
    indices = minimum(lengths - resident_counts + Iota(capacity)(), cache.shape[2] - 1)
    return _clear_unused_entries(move_axis(gather(move_axis(cache, 2, 1), [rows, indices]), 1, 2), resident_counts)


@dataclass(frozen=True)
class CacheQuantization:
    """Symmetric quantization to int8, or to 4 bits with an offset of 8 and two values per uint8."""

    bits: int
    #: A float32 tensor that broadcasts to the entries.
    scale: Value

    def quantize(self, entries: Value) -> Value:
        scaled = cast(entries, FLOAT32) * where(equal(self.scale, 0), constant(1, FLOAT32), 1 / self.scale)
        limit = 2 ** (self.bits - 1)
        rounded = clip(scaled.apply("round"), -limit, limit - 1)
        if self.bits == 8:
            return cast(rounded, INT8)
        shape = (*entries.shape[:-1], entries.shape[-1] // 2)
        pairs = reshape(cast(rounded + _INT4_OFFSET, UINT8), (*shape, 2))
        return reshape(narrow(pairs, -1, 0, 1) | narrow(pairs, -1, 1, 1) << 4, shape)

    def dequantize(self, cache: Value, dtype: DType) -> Value:
        values = cast(cache, FLOAT32) if self.bits == 8 else cast(unpack_fields(cache, 4), FLOAT32) - _INT4_OFFSET
        return cast(values * self.scale, dtype)
