"""The numerical contract for scatter-adds with many updates of one element."""

import numpy as np
import pytest
from loop_ir.scheduling import schedule_function
from machine_code.native import CompiledGraph, make_symbolic

from graphkiln.ir import Symbol
from graphkiln.ops.control import trace_if, trace_loop
from graphkiln.ops.indexing import scatter


def add_updates(data, updates, indices):
    return scatter(data, updates, [indices], combine="add")


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("dtype", "update_count"), [(np.float32, 4_000_000), (np.float16, 50_000)])
def test_long_scatter_add_is_rounded_once(dtype, update_count, is_dynamic):
    data, updates, indices = np.array([7, 1, -2], dtype), np.full(update_count, 0.1, dtype), np.ones(update_count, "i8")
    shape = make_symbolic(updates.shape, [0] * is_dynamic)
    compiled = CompiledGraph(add_updates, [(dtype, (3,)), (dtype, shape), ("i8", shape)])
    expected = np.array([7, 1 + update_count * float(updates[0]), -2]).astype(dtype)
    np.testing.assert_array_equal(compiled.run_model(data, updates, indices)[0], expected)


def list_store_dtypes(function, update_count):
    types = [("f4", (50, 300)), ("f4", (update_count, 300)), ("i8", (update_count,)), ("?", ())]
    return {str(store.dtype) for launch in schedule_function(function, *types) for store in launch.kernel.stores}


@pytest.mark.parametrize(("update_count", "is_upcast"), [(128, False), (129, True)])
def test_scatter_add_is_upcast_above_128_indices(update_count, is_upcast):
    assert ("float64" in list_store_dtypes(lambda *inputs: add_updates(*inputs[:3]), update_count)) == is_upcast


def test_scatter_add_in_branch_is_upcast():
    def add_updates_in_branch(data, updates, indices, condition):
        return trace_if(condition, lambda _: [add_updates(data, updates, indices)], lambda _: [data])[0]

    assert "float64" in list_store_dtypes(add_updates_in_branch, Symbol("count"))


def test_scatter_add_into_loop_state_stays_in_place():
    def add_updates_in_loop(data, updates, indices, _):
        def build_loop_body(guards, iteration, states):
            return True, [add_updates(states[0], updates, indices)], []

        return trace_loop(5, True, [data], build_loop_body)[0]

    assert "float64" not in list_store_dtypes(add_updates_in_loop, Symbol("count"))
