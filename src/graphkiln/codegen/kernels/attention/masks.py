"""Exclusion from attention of the keys that a causal or padding mask hides, whose probabilities are exactly 0."""

import functools

from graphkiln.codegen.kernels.base import KernelEmitter
from graphkiln.ir.dtypes import BOOL, FLOAT32
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.loop_ir.loop_nest import RowNest, get_root_exprs
from graphkiln.ops.attention import MASKING_BIAS_THRESHOLD


def count_unmasked_vectors(emitter: KernelEmitter, biases: RowNest, begin: Val, end: Val) -> Val:
    """Count with `emitter` the key vectors up to the last that `biases` leave unmasked in queries `begin` to `end`.

    A query whose keys are all masked needs all of them.
    """
    code, lanes, (store,) = emitter.code, emitter.code.lanes, biases.stores
    vector_count, max_count = (emitter(biases.column.extent) + (lanes - 1)) // lanes, code.add_variable(0)
    queries = emitter.emit_row_loop(biases.rows, get_root_exprs(biases.stores), begin, end)
    with queries, emitter.if_then(max_count.value < vector_count):
        count, is_found = code.add_variable(vector_count), code.add_variable(code.constant(0, BOOL))
        emitter.hoist_invariants([store.value])
        with code.while_loop() as break_unless, emitter.enter_scope():
            for vector in emitter.emit_vector_loop(biases.column, lanes, [], count.value - 1, count.value):
                is_visible = ~(emitter.emit_value(store.value) <= MASKING_BIAS_THRESHOLD)
                is_found.value = (is_visible if vector.mask is None else is_visible & vector.mask).any()
            break_unless(~is_found.value)
            count.value -= 1
            break_unless(count.value > 0)
        max_count.value = max_count.value.max(is_found.value.select(count.value, vector_count))
    return max_count.value


def define_recompute_nan_rows(code: Function, nr: int) -> None:
    """Emit into `code` the recomputation of the NaN rows of a tile of `nr` columns, skipping keys of probability 0."""
    c, row_count = code.add_pointer_parameter("c", FLOAT32), code.add_integer_parameter("row_count")
    probability_rows, panel = code.add_pointer_parameter("rows"), code.add_pointer_parameter("values", FLOAT32)
    key_count, columns = code.add_integer_parameter("key_count"), range(0, nr, code.lanes)
    with code.for_range(0, row_count) as row:
        results = [c + (row * nr + column) for column in columns]
        total = functools.reduce(Val.__add__, (result.load(code.lanes) for result in results))
        with code.if_then(total.not_equals(total).any()):
            probabilities = probability_rows[row].cast_to_pointer(FLOAT32)
            accumulators = [code.add_accumulator(FLOAT32) for _ in columns]
            with code.for_range(0, key_count) as key, code.if_then((probability := probabilities[key]).not_equals(0)):
                for column, accumulator in zip(columns, accumulators, strict=True):
                    value = (panel + (key * nr + column)).load(code.lanes)
                    accumulator.value = value.fma(probability, accumulator.value)
            for result, accumulator in zip(results, accumulators, strict=True):
                result.store(accumulator.value)
