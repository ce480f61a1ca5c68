"""Hash-consing, free variables and rewriting of loop IR expressions."""

import gc
import weakref
from dataclasses import replace

from graphkiln.ir import Input, Reduce, Symbol
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Load, MemRef, Reduction, Rewriter, Store, build_apply, build_literal, get_loop_var
from graphkiln.loop_ir.indexing import list_reads

ROW, COLUMN = get_loop_var("row", 4), get_loop_var("column", 8)


def build_load(address, buffer=0, dtype=FLOAT32):
    return Load(MemRef(buffer, address, dtype))


def test_equal_nodes_are_identical():
    load = build_load(8 * ROW + COLUMN)
    assert load is Load(MemRef(0, COLUMN + ROW * 8, FLOAT32), predicate=(), after=None)
    assert load is replace(replace(load, predicate=(ROW - 1,)), predicate=())
    assert build_apply("neg", load) is build_apply("neg", load)
    assert build_literal(float("nan"), FLOAT32) is build_literal(float("nan"), FLOAT32)


def test_nodes_differ_by_each_field_and_by_class():
    load = build_load(ROW)
    nodes = [
        load,
        build_load(COLUMN),
        build_load(ROW, 1),
        build_load(ROW, expr.ACCUMULATORS),
        build_load(ROW, 0, INT64),
    ]
    nodes += [build_literal(0.0, FLOAT32), build_literal(-0.0, FLOAT32), Store(load.ref, load)]
    nodes.append(expr.CacheWrite(load.ref, load))
    assert len(set(nodes)) == len(nodes)


def test_hash_consing_does_not_keep_symbols_alive():
    symbol = Symbol("length")
    node, reference = build_apply("neg", build_load(symbol * ROW)), weakref.ref(symbol)
    del symbol, node
    gc.collect()
    assert reference() is None


def test_comparison_has_bool_dtype():
    assert build_apply("less", build_load(ROW), build_load(COLUMN)).dtype == BOOL


def test_reduction_binds_its_loops():
    assert Reduction(FLOAT32, "add", (COLUMN,), build_load(8 * ROW + COLUMN)).free_vars == {ROW}


def test_free_vars_include_those_of_indirect_indices():
    index = build_load(ROW, 1, INT64)
    load = build_load(expr.get_indirect_index(index, 100, (COLUMN - 1,), 0))
    assert (load.free_vars, load.dependencies) == ({ROW, COLUMN}, (index,))


def test_nested_reductions_of_equal_extent_have_distinct_loop_vars():
    reduction = Reduce("add", (1,))(Input("x", FLOAT32, (8, 8))())
    (outer,) = list_reads(reduction, (COLUMN, 0))[0].loops
    (inner,) = list_reads(reduction, (outer, 0))[0].loops
    assert (outer.depth, inner.depth, inner.name) == (1, 2, outer.name)
    assert inner.derive_loop("c", 64) is not outer.derive_loop("c", 64)


def test_rewriter_substitutes_in_addresses_predicates_and_indirect_indices():
    def build_store(row):
        index = expr.get_indirect_index(build_load(row, 1, INT64), 100, (row - 1,), 0)
        return Store(MemRef(2, row, FLOAT32), Load(MemRef(0, index, FLOAT32), (row - 1,)))

    assert Rewriter({ROW: 2 * COLUMN}).rewrite((build_store(ROW),)) == (build_store(2 * COLUMN),)
