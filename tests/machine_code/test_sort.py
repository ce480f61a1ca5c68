"""Both algorithms of the sort kernel, against NumPy's stable sort."""

import numpy as np
import pytest
from machine_code.native import CPUS, CompiledGraph

from graphkiln.ir import Sort, Symbol
from graphkiln.ops.control import extract_dim


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_sort_is_stable_for_any_count(cpu, dtype):
    types = [(dtype, (3, Symbol("length"))), ("int64", ())]
    compiled = CompiledGraph(lambda x, count: Sort(extract_dim(count), descending=False)(x), types, cpu)
    random, max_value = np.random.default_rng(0), np.iinfo(f"i{np.dtype(dtype).itemsize}").max
    for length, count in ((1, 1), (9, 1), (48, 48), (49, 49), (3001, 5), (3001, 125), (3001, 126), (3001, 3001)):
        for low, high in ((5, 5), (0, 200), (-3, 3), (-max_value - 1, max_value)):
            x = random.integers(low, high, (3, length), endpoint=True).astype(dtype)
            np.testing.assert_array_equal(
                compiled.run_model(x, np.array(count))[0], np.argsort(x, kind="stable")[:, :count]
            )
