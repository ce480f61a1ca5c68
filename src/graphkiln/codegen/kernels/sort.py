"""Stable partial sort of integer keys: a heap if few of them are requested, otherwise an LSD radix sort."""

from collections.abc import Sequence
from typing import TypeAlias

from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.ir import Dim, dims
from graphkiln.ir.dtypes import BOOL, INT32, INT64
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.loop_nest import count_iterations
from graphkiln.schedule.kernels import SortKernel

#: A key and its index, in one word if they fit.
Item: TypeAlias = tuple[Val, ...]
_HALF_WORD_BITS, _DIGIT_BITS = 32, 8
_BUCKET_COUNT = 1 << _DIGIT_BITS
#: The heap is faster up to this count, and while the row is at least this many times as long as the count.
_MAX_HEAP_COUNT, _MIN_HEAP_RATIO = 48, 24


def _is_after(a: Item, b: Item) -> Val:
    """Return whether `a` sorts after `b`, by key and then by index."""
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))


def _load_item(arrays: Sequence[Pointer], index: Val | int) -> Item:
    return tuple(words[index] for words in arrays)


def _store_item(arrays: Sequence[Pointer], index: Val, item: Item) -> None:
    for words, word in zip(arrays, item, strict=True):
        words[index] = word


class PartialSort:
    """The emitter of a partial sort of one row of `length` keys, which outputs at most `max_count` indices."""

    def __init__(self, k: KernelEmitter, keys: Pointer, length: Dim, max_count: Dim) -> None:
        self.k, self.code, self.keys, self.length, self.max_count = k, k.code, keys, length, max_count
        self.is_packed = keys.dtype.itemsize == 4 and dims.get_bounds(length)[1] <= dims.MAX_SIZE
        self.key_shift = _HALF_WORD_BITS * self.is_packed

    def _allocate_items(self, count: Dim) -> list[Pointer]:
        return [self.k.allocate_scratch(INT64, count) for _ in range(1 if self.is_packed else 2)]

    def _create_item(self, index: Val) -> Item:
        key = self.keys[index].to(INT64)
        return (key << _HALF_WORD_BITS | index,) if self.is_packed else (key, index)

    def _get_index(self, item: Item) -> Val:
        return item[-1] & (2**_HALF_WORD_BITS - 1 if self.is_packed else -1)

    def emit_argsort(self, indices: Pointer, count: Val) -> None:
        """Store the indices of the `count` smallest keys to `indices`, by ascending key. `count` must be positive."""
        heap_limit = dims.maximum(self.length // _MIN_HEAP_RATIO, _MAX_HEAP_COUNT)
        is_small = dims.is_always_le(self.max_count, heap_limit)
        for uses_heap in [True] if is_small else self.code.if_else(count <= self.k(heap_limit)):
            (self._emit_heap_sort if uses_heap else self._emit_radix_sort)(indices, count)

    def _emit_heap_sort(self, indices: Pointer, count: Val) -> None:
        """Store the first `count` sorted indices to `indices`, using a max-heap of the smallest keys seen.

        The scan compares whole vectors of keys with the heap's root.
        """
        code, keys, length, lanes = self.code, self.keys, self.k(self.length), self.k.target.lanes
        heap = self._allocate_items(self.max_count)

        def sift_down(item: Item, start: Val | int, size: Val) -> None:
            hole = code.add_variable(start)
            with code.while_loop() as break_unless:
                left = hole.value * 2 + 1
                break_unless(left < size)
                children = _load_item(heap, left), _load_item(heap, (left + 1).min(size - 1))
                is_right = _is_after(children[1], children[0])
                child = tuple(is_right.select(b, a) for a, b in zip(*children, strict=True))
                break_unless(_is_after(child, item))
                _store_item(heap, hole.value, child)
                hole.value = left + is_right.to(INT64)
            _store_item(heap, hole.value, item)

        def load_root_key() -> Val:
            return (heap[0][0] >> self.key_shift).to(keys.dtype)

        with code.for_range(0, count) as step:
            sift_down(self._create_item(count - 1 - step), count - 1 - step, count)
        cursor = code.add_variable(count)
        with code.while_loop() as break_scan_unless:
            root_key = load_root_key()
            with code.while_loop() as break_unless:  # most vectors have no smaller key, and need no mask
                break_unless(cursor.value + lanes < length)
                break_unless(~((keys + cursor.value).load(lanes) < root_key).any())
                cursor.value += lanes
            first, cursor.value = cursor.value, cursor.value + lanes
            break_scan_unless(first < length)
            mask = code.mask_first_lanes(length - first, lanes)
            is_less = ((keys + first).load(lanes, mask) < root_key) & mask
            padded = is_less.shuffle([min(lane, lanes) for lane in range(32)], code.constant(0, BOOL, lanes))
            pending = code.add_variable(padded.bitcast(INT32))  # a bit for each lane
            with code.while_loop() as break_unless:
                break_unless(pending.value.not_equals(0))
                index = first + code.call("llvm.cttz.i32", [pending.value, code.constant(1, BOOL)], INT32).to(INT64)
                pending.value &= pending.value - 1
                with code.if_then(keys[index] < load_root_key()):
                    sift_down(self._create_item(index), 0, count)
        with code.for_range(0, count) as step:
            size = count - 1 - step
            indices[size] = self._get_index(_load_item(heap, 0))
            sift_down(_load_item(heap, size), 0, size)

    def _emit_radix_sort(self, indices: Pointer, count: Val) -> None:
        """Radix-sort the whole row, and store the first `count` indices to `indices`.

        The pass for a digit is skipped if that digit is equal in all keys.
        """
        code, length, digit_count = self.code, self.k(self.length), self.keys.dtype.itemsize
        items = self._allocate_items(2 * self.length)
        histograms = self.k.allocate_scratch(INT64, digit_count * _BUCKET_COUNT)
        sign_bit = 1 << (self.key_shift + digit_count * _DIGIT_BITS - 1)

        def get_bucket(item: Item, digit: Val | int) -> Pointer:
            value = (item[0] ^ sign_bit) >> (digit * _DIGIT_BITS + self.key_shift) & (_BUCKET_COUNT - 1)
            return histograms + digit * _BUCKET_COUNT + value

        code.call("memset", [histograms, code.constant(0, INT32), digit_count * _BUCKET_COUNT * INT64.itemsize])
        with code.for_range(0, length) as index:
            _store_item(items, index, item := self._create_item(index))
            for constant_digit in range(digit_count):
                get_bucket(item, constant_digit)[0] += 1
        source = code.add_variable(0)  # the offset of the half of `items` that holds the current order
        with code.for_range(0, digit_count) as digit, code.if_then(get_bucket(_load_item(items, 0), digit)[0] < length):
            histogram, offset = histograms + digit * _BUCKET_COUNT, code.add_variable(length - source.value)
            with code.for_range(0, _BUCKET_COUNT) as value:
                histogram[value], offset.value = offset.value, offset.value + histogram[value]
            with code.for_range(source.value, source.value + length) as index:
                bucket = get_bucket(item := _load_item(items, index), digit)
                _store_item(items, target := bucket[0], item)
                bucket[0] = target + 1
            source.value = length - source.value
        with code.for_range(0, count) as index:
            indices[index] = self._get_index(_load_item(items, source.value + index))


def emit_sort(k: KernelEmitter, kernel: SortKernel) -> TaskGrid:
    """Emit the sort `kernel` with the emitter `k`. Each row is one task."""
    with k.emit_row_loop(kernel.rows, [], k.begin, k.end):
        sort = PartialSort(k, k.emit_pointer(kernel.keys), kernel.length, kernel.count)
        sort.emit_argsort(k.emit_pointer(kernel.result), k(kernel.count))
    return TaskGrid(count_iterations(kernel.rows) * dims.minimum(kernel.count, 1))
