"""The attention kernel. It holds the scores of one block of queries at a time, so memory is linear in the length."""

import math
from collections.abc import Callable

import numpy as np

from graphkiln.codegen.kernels.attention.masks import count_unmasked_vectors, define_recompute_nan_rows
from graphkiln.codegen.kernels.attention.pack_kv import PackedOperand, pack_keys, pack_values
from graphkiln.codegen.kernels.attention.softmax import KEYS_PER_BLOCK, ROWS_PER_REDUCTION, define_softmax
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.gemm.microkernel_driver import MicrokernelCall, call_microkernel
from graphkiln.codegen.kernels.gemm.pack_a import PackedALayout, pack_a
from graphkiln.ir import dims
from graphkiln.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir.expr import ACCUMULATORS, INDIRECTION_BUFFER, ROW_SCALES
from graphkiln.loop_ir.loop_nest import count_iterations, get_root_exprs
from graphkiln.schedule.tuned_kernels import AttentionKernel, compute_score_stride
from graphkiln.target.microkernels.fma import get_float32_fallback
from graphkiln.target.number_formats import MAX_SCALED_K

#: Fewer queries, or fewer keys, do not repay packing to 16 bits.
_MIN_HALF_LENGTH = 40
#: Fewer do not repay the search for masked keys.
_MIN_MASK_SEARCH_QUERIES, _MIN_MASK_SEARCH_KEYS = 16, 96
#: The limit on the product of a query's norm, a key's norm and the score's gain for 16-bit operands. The root mean
#: square of the score's error is about 1e-5 of that product.
_MAX_SCORE_BOUND = 192


class _AttentionGenerator:
    def __init__(self, emitter: KernelEmitter, kernel: AttentionKernel) -> None:
        self.emitter, self.code, self.kernel, self.is_half = emitter, emitter.code, kernel, kernel.format.is_scaled
        self.query_count, self.key_count = count_iterations(kernel.indirection.rows), kernel.key.extent
        self.keys = PackedOperand(emitter, kernel.score_microkernel, kernel.head_size, self.key_count)
        self.values = PackedOperand(emitter, kernel.value_microkernel, self.key_count, kernel.epilogue.column.extent)
        self.score_stride = compute_score_stride(self.key_count, kernel.score_microkernel)
        self.block_rows = math.lcm(kernel.score_microkernel.mr, kernel.value_microkernel.mr, ROWS_PER_REDUCTION)
        self.scores = emitter.allocate_scratch(FLOAT32, self.block_rows * self.score_stride)
        self.maxima = emitter.allocate_scratch(FLOAT64, self.block_rows * self.code.lanes).to(FLOAT32)
        self.scales = emitter.allocate_scratch(FLOAT32, self.block_rows)
        self.indirection = emitter.allocate_scratch(INT64, self.block_rows)
        #: The maximum scales of 16-bit rows of queries and of probabilities; negative if the GEMM runs in float32.
        self.max_query_scale, self.max_probability_scale = (emitter.allocate_scratch(FLOAT32, 1) for _ in range(2))
        self.accumulators = emitter.allocate_scratch(FLOAT32, kernel.value_microkernel.mr * self.values.nr)

    def _pack_head(self) -> None:
        """Pack the current head's keys and values, and decide which of its GEMMs may run in 16 bits."""
        emitter, code, kernel = self.emitter, self.code, self.kernel
        pack_keys(emitter, kernel, self.keys)
        pack_values(emitter, kernel, self.values)
        if not self.is_half:
            return
        self.max_query_scale[0] = self.max_probability_scale[0] = -1
        is_large = emitter(dims.minimum(self.query_count, self.key_count)) >= _MIN_HALF_LENGTH
        is_scalable = emitter(dims.maximum(self.key_count, kernel.head_size)) <= MAX_SCALED_K
        with emitter.if_then(is_large & is_scalable):
            if 0 < kernel.max_score_gain < math.inf:
                norms = kernel.format.a_limits.norm * kernel.format.b_limits.norm
                max_scale_product = _MAX_SCORE_BOUND / kernel.max_score_gain / norms
                with emitter.if_then(self.keys.pack_to_half(equalizes_rows=False)):
                    self.max_query_scale[0] = max_scale_product / self.keys.compute_max_scale()
            is_accurate = self.values.pack_to_half(equalizes_rows=True)
            self.max_probability_scale[0] = is_accurate.select(code.constant(math.inf, FLOAT32), -1)

    def _try_pack_rows(
        self, operand: PackedOperand, layout: PackedALayout, rows: Pointer, count: Val, tile: Pointer
    ) -> Val:
        """Pack `count` `rows` for `operand` into `tile` in the 16-bit `layout`; return whether all are accurate."""
        is_accepted, are_probabilities = self.code.add_variable(self.code.constant(0, BOOL)), operand is self.values
        max_scale = (self.max_probability_scale if are_probabilities else self.max_query_scale)[0]
        with self.emitter.if_then(max_scale > 0):
            k_size = self.emitter(operand.k_size)
            rejected_rows = pack_a(layout, rows, count, k_size, operand.input_factors, tile, are_probabilities)
            is_accepted.value = (rejected_rows | layout.find_large_scale_rows(tile, count, max_scale)).equals(0)
        return is_accepted.value

    def _emit_gemm(
        self, operand: PackedOperand, row_count: Val, k_size: Val, panel_count: Val,
        get_c: Callable[[Val, Val], tuple[Pointer, Val]], emit_epilogue: Callable[[Val, Val, Val], None] | None = None,
    ) -> None:  # fmt: skip
        """Multiply `row_count` x `k_size` A by `panel_count` panels of `operand`, using `get_c` and `emit_epilogue`.

        The rows of A are in the indirection buffer, and are 0 past `k_size`. ``get_c(row, panel)`` returns the address
        and stride of a tile, after which comes ``emit_epilogue(row, row_count, panel)``.
        """
        emitter, microkernel = self.emitter, operand.microkernel
        with emitter.for_range(0, row_count, microkernel.mr) as row:
            tile_rows, is_packed = (row_count - row).min(microkernel.mr), None
            if self.is_half:
                layout = PackedALayout.from_microkernel(microkernel)
                packed_a = emitter.allocate_scratch(INT32, layout.count_words(operand.k_size))
                is_packed = self._try_pack_rows(operand, layout, self.indirection + row, tile_rows, packed_a)
            with emitter.for_range(0, panel_count) as panel:
                c = get_c(row, panel)
                for uses_half in emitter.if_else(is_packed):
                    if uses_half:
                        headers, steps = operand.get_half_panel(panel), emitter(microkernel.count_steps(operand.k_size))
                        b = headers + microkernel.format.header_rows * microkernel.nr
                        call = MicrokernelCall(tile_rows, packed_a, steps, b, *c, headers=headers)
                        call_microkernel(microkernel, INT32, self.query_count, call)
                    else:
                        call = MicrokernelCall(tile_rows, self.indirection + row, k_size, operand.get_panel(panel), *c)
                        self._multiply_in_float32(operand, call)
                if emit_epilogue:
                    emit_epilogue(row, tile_rows, panel)

    def _multiply_in_float32(self, operand: PackedOperand, call: MicrokernelCall) -> None:
        """Emit the float32 microkernel `call` for `operand`.

        A sum over many keys is blocked, which bounds the growth of rounding errors.
        """
        microkernel, k_size = get_float32_fallback(operand.microkernel), self.code.coerce_operand(call.step_count)
        if operand is self.keys or dims.is_always_le(self.key_count, KEYS_PER_BLOCK):
            call_microkernel(microkernel, FLOAT32, self.query_count, call)
        else:
            with self.emitter.for_range(0, k_size.max(1), KEYS_PER_BLOCK) as first:
                steps, b = (k_size - first).min(KEYS_PER_BLOCK), call.b + first * operand.nr
                block_call = call._replace(step_count=steps, b=b, first_step=first, adds_to_c=first)
                call_microkernel(microkernel, FLOAT32, self.query_count, block_call)
        if operand is self.values:
            name = self.code.module.get_function("recompute_nan_rows", define_recompute_nan_rows, operand.nr)
            self.code.call_void(name, [call.c, call.row_count, call.a, call.b, k_size])

    def _emit_softmax(self, begin: Val, row_count: Val, vector_count: Val, key_count: Val) -> None:
        """Emit the softmax of `row_count` queries from `begin` over `key_count` scores in `vector_count` vectors."""
        emitter, kernel, code, lanes = self.emitter, self.kernel, self.code, self.code.lanes
        (store,), row = kernel.scores.stores, code.add_variable(0)
        emitter.buffer_pointers[ACCUMULATORS] = self.scores + -begin * emitter(self.score_stride)
        with emitter.emit_row_loop(kernel.scores.rows, get_root_exprs(kernel.scores.stores), begin, begin + row_count):
            scores = self.scores + row.value * emitter(self.score_stride)
            # With a finite shift, a row that is -inf throughout gets probabilities of 0, and not NaN.
            min_shift = float(np.finfo(FLOAT32).min) if kernel.zero_masked_rows else -math.inf
            maximum = code.add_variable(code.constant(min_shift, FLOAT32, lanes))
            if self.is_half and kernel.biases:
                with code.for_range(vector_count * lanes, emitter(self.key_count), lanes) as key:
                    (scores + key).store(code.constant(0, FLOAT32, lanes))
            for vector in emitter.emit_vector_loop(kernel.key, lanes, [store.value], 0, vector_count):
                score = emitter.emit_value(store.value).splat(lanes)
                score = score if vector.mask is None else vector.mask.select(score, -math.inf)
                (scores + emitter(vector.block) * lanes).store(score)
                maximum.value = maximum.value.max(score)
            (self.maxima + row.value * lanes).store(maximum.value)
            self.indirection[row.value] = scores.cast_to_address()
            row.value += 1
        name = code.module.get_function("softmax", define_softmax, self.is_half, kernel.zero_nan_rows, kernel.is_strict)
        code.call_void(name, [self.scores, row_count, emitter(self.score_stride), key_count, self.maxima, self.scales])

    def _count_key_vectors(self, begin: Val, row_count: Val) -> Val:
        """Return the number of key vectors that `row_count` queries from `begin` need; later keys are masked."""
        emitter, code = self.emitter, self.code
        count = code.add_variable(emitter(dims.ceildiv(self.key_count, code.lanes)))
        if self.kernel.biases:
            has_many_queries = emitter(self.query_count) >= _MIN_MASK_SEARCH_QUERIES
            with emitter.if_then(has_many_queries & (emitter(self.key_count) >= _MIN_MASK_SEARCH_KEYS)):
                count.value = count_unmasked_vectors(emitter, self.kernel.biases, begin, begin + row_count)
        return count.value

    def _emit_query_block(self, begin: Val) -> None:
        """Compute attention for the block of queries that starts at `begin`."""
        emitter, kernel, key_nr, nr = self.emitter, self.kernel, self.keys.nr, self.values.nr
        row_count, score_stride = (emitter(self.query_count) - begin).min(self.block_rows), emitter(self.score_stride)

        def get_score_tile(row: Val, panel: Val) -> tuple[Pointer, Val]:
            return self.scores + (row * score_stride + panel * key_nr), score_stride

        def emit_epilogue(row: Val, tile_rows: Val, panel: Val) -> None:
            emitter.buffer_pointers[ACCUMULATORS] = self.accumulators + -(begin + row + panel) * nr
            emitter.emit_row_nest(kernel.epilogue, begin + row, begin + row + tile_rows, (panel, nr))

        emitter.buffer_pointers[INDIRECTION_BUFFER] = self.indirection + -begin
        emitter.buffer_pointers[ROW_SCALES] = self.scales + -begin
        emitter.emit_row_nest(kernel.indirection, begin, begin + row_count)
        vector_count = self._count_key_vectors(begin, row_count)
        key_count = (vector_count * self.code.lanes).min(emitter(self.key_count))
        head_size, panel_count = emitter(kernel.head_size), (key_count + (key_nr - 1)) // key_nr
        self._emit_gemm(self.keys, row_count, head_size, panel_count, get_score_tile)
        self._emit_softmax(begin, row_count, vector_count, key_count)
        panel_count, c = emitter(self.values.panel_count), (self.accumulators, emitter(nr))
        self._emit_gemm(self.values, row_count, key_count, panel_count, lambda *_: c, emit_epilogue)

    def emit_tasks(self) -> TaskGrid:
        """Emit the task loop. A task is one block of queries of one head."""
        emitter, size = self.emitter, self.block_rows
        head_count, block_count = count_iterations(self.kernel.batch), dims.ceildiv(self.query_count, size)
        with emitter.iterate_tasks(head_count, block_count) as ((head,), first_block, last_block):
            emitter.bind_loop_vars(self.kernel.batch, head)
            with emitter.cache_packing(head):
                self._pack_head()
            with emitter.for_range(first_block * size, last_block * size, size) as begin:
                self._emit_query_block(begin)
        return TaskGrid(head_count * block_count, flops_per_lane_cycle=2 * self.kernel.format.k_packing)


def emit_attention(emitter: KernelEmitter, kernel: AttentionKernel) -> TaskGrid:
    return _AttentionGenerator(emitter, kernel).emit_tasks()
