"""Loop kernels compared with the interpreter: scalar operations, views, reductions, gathers and scatters."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, cpus, sample_normal, seeds

from graphkiln import GraphkilnError
from graphkiln.ir import Scan, Sort, Symbol, dtypes, scalars
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.normalization import LayerNorm, RmsNorm, Softmax
from graphkiln.ops.reductions import arg_reduce, reduce

DTYPES = [*map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]), dtypes.BFLOAT16]
shapes = st.lists(st.sampled_from([0, 1]) | st.integers(2, 9) | st.integers(10, 70), min_size=1, max_size=4).filter(
    lambda shape: np.prod(shape) < 200_000
)
axis_sets = st.sets(st.integers(0, 3))
element_dtypes = st.sampled_from(DTYPES)


def list_edge_values(dtype):
    """Return the edge cases of `dtype`: signed zeros, ties, range limits, infinities and NaN."""
    if dtypes.is_float(dtype):
        values = [
            0,
            -0.0,
            0.5,
            -0.5,
            1,
            -1,
            1.5,
            2.5,
            -2.5,
            7,
            255.9,
            -129,
            1e-7,
            6e4,
            2**31,
            1e20,
            np.inf,
            -np.inf,
            np.nan,
        ]
        with np.errstate(over="ignore"):
            return np.array(values).astype(dtype)
    low, high = dtypes.get_value_range(dtype)
    return np.array([n for n in (low, high, 0, 1, -1, 2, -7, 7, 8, 31, 32, 64, 100) if low <= n <= high], dtype)


def sample_integers(seed, shape, dtype=np.float32):
    return (sample_normal(seed, *shape) * 9).astype(np.int64).astype(dtype)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scalar_operations_and_casts_match_interpreter(cpu, dtype):
    table = {
        name: op for name, op in scalars.TABLE.items() if dtypes.get_kind(dtype) in op.dtype_kinds and op.arity < 3
    }
    a, b = (grid.ravel() for grid in np.meshgrid(list_edge_values(dtype), list_edge_values(dtype)))

    def apply_all_operations(a, b):
        return [*(a.apply(name, *[b][: op.arity - 1]) for name, op in table.items()), *(cast(a, t) for t in DTYPES)]

    compiled = CompiledGraph(apply_all_operations, [(dtype, a.shape)] * 2, cpu)
    references = compiled.run_interpreter(a, b)
    for name, actual, expected in zip([*table, *DTYPES], compiled.run_model(a, b), references, strict=True):
        if dtypes.is_float(expected.dtype):
            precision = max(2.0 ** (-5 * expected.itemsize + 3) if expected.itemsize == 2 else 0, 1e-6)
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), precision, 1e-37, err_msg=str(name))
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=str(name))


@pytest.mark.parametrize("cpu", CPUS)
def test_elementwise_kernel_masks_tails_of_all_lengths(cpu):
    n = Symbol("n")
    compiled = CompiledGraph(
        lambda x, y: [(x * y + 1).apply("tanh"), reduce(x, "add", [1])], [("f4", (3, n)), ("f4", (n,))], cpu
    )
    for size in [*range(140), 50_001]:
        compiled.check_results(sample_normal(0, 3, size), sample_normal(1, size))


def test_dynamic_dimensions_broadcast_at_run_time():
    compiled = CompiledGraph(
        lambda x, y: x - y, [("f4", (Symbol("a"), Symbol("b"))), ("f4", (Symbol("c"), Symbol("d")))]
    )
    for first, second in [((1, 37), (5, 1)), ((5, 37), (5, 37)), ((0, 1), (1, 4)), ((1, 1), (1, 1))]:
        compiled.check_results(sample_normal(0, *first), sample_normal(1, *second))
    with pytest.raises(GraphkilnError, match="does not broadcast"):
        compiled.run_model(sample_normal(0, 2, 3), sample_normal(0, 2, 4))


@given(cpus, seeds, shapes, axis_sets, element_dtypes, st.data())
def test_view_chains_match_interpreter(cpu, seed, shape, free, dtype, data_source):
    def apply_views(x):
        for _ in range(data_source.draw(st.integers(1, 3))):
            axis = data_source.draw(st.integers(0, x.rank - 1))
            match data_source.draw(st.sampled_from(["transpose", "slice", "pad", "concat", "merge", "repeat"])):
                case "transpose":
                    x = views.transpose(x, data_source.draw(st.permutations(range(x.rank))))
                case "slice":
                    ends = (data_source.draw(st.none() | st.integers(-20, 20)) for _ in range(2))
                    x = views.slice_axis(x, axis, *ends, data_source.draw(st.sampled_from([1, 2, 3, 5, -1, -2])))
                case "pad":
                    x = views.pad(x, *(data_source.draw(st.tuples(*[st.integers(0, 3)] * x.rank)) for _ in range(2)), 1)
                case "concat":
                    x = views.concat([x, views.flip(x, [axis])], axis)
                case "merge":
                    x = views.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))
                case "repeat":
                    x = broadcast_to(views.unsqueeze(x, [axis]), (*x.shape[:axis], 2, *x.shape[axis:]))
        return x

    check_against_interpreter(apply_views, sample_integers(seed, shape, dtype), cpu=cpu, free=free, tolerance=0)


@given(
    cpus,
    seeds,
    shapes,
    axis_sets,
    st.sampled_from(["add", "max", "min"]),
    st.sampled_from(["f4", "f8", "i4", "u1"]),
    axis_sets,
)
def test_reductions_match_interpreter(cpu, seed, shape, free, combine, dtype, axes):
    axes = [axis % len(shape) for axis in axes]
    check_against_interpreter(
        lambda x: reduce(x, combine, axes), sample_integers(seed, shape, dtype), cpu=cpu, free=free, tolerance=0
    )


@pytest.mark.parametrize("shape", [(3_000_001,), (1_000_001, 3), (2, 1_000_003)])
def test_long_sum_stays_within_tolerance(shape):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    check_against_interpreter(lambda x: reduce(x, "add", [int(np.argmax(shape))]), x)


@given(cpus, seeds, shapes.filter(all), axis_sets, st.integers(0, 3))
def test_row_kernels_match_interpreter(cpu, seed, shape, free, axis):
    axis %= len(shape)

    def apply_row_operations(x):
        norms = [LayerNorm((axis,), 1e-2)(x), RmsNorm(tuple(range(axis, x.rank)), 1e-5)(x)]
        return [Softmax(axis)(x * 3), *norms, arg_reduce(x, "max", axis), Scan("add", axis)(x)]

    check_against_interpreter(apply_row_operations, sample_normal(seed, *shape), cpu=cpu, free=free)


@given(
    cpus,
    seeds,
    shapes.filter(all),
    axis_sets,
    st.integers(0, 3),
    st.integers(0, 40),
    st.sampled_from([None, "add", "max"]),
)
def test_gather_and_scatter_match_interpreter(cpu, seed, shape, free, axis, count, combine):
    axis %= len(shape)
    index = np.random.default_rng(seed).integers(-shape[axis], shape[axis], count)

    def gather_and_scatter(x, index):
        gathered = gather(x, [index], axis)
        return [gathered, scatter(x, gathered + 1, [index], axis, combine)]

    check_against_interpreter(gather_and_scatter, sample_integers(seed, shape), index, cpu=cpu, free=free, tolerance=0)


@pytest.mark.parametrize("size", [0, 5])
@pytest.mark.parametrize("invalid_index", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("operation", [lambda x, i: gather(x, [i]), lambda x, i: scatter(x, cast(i, "f4"), [i])])
def test_out_of_range_index_raises_error(operation, invalid_index, size):
    compiled = CompiledGraph(operation, [("f4", (Symbol("n"),)), ("i8", (21,))])
    with pytest.raises(GraphkilnError, match=f"out of range for an axis of size {size}"):
        compiled.run_model(sample_normal(0, size), np.int64([0] * 20 + [invalid_index]))
    compiled.check_results(sample_normal(0, 5), np.arange(21) % 5)


@given(cpus, seeds, st.integers(0, 300), st.floats(0, 1), st.booleans(), element_dtypes)
def test_sort_is_stable(cpu, seed, length, fraction, descending, dtype):
    x = np.random.default_rng(seed).choice(list_edge_values(dtype), (3, length))
    check_against_interpreter(Sort(int(length * fraction), descending), x, cpu=cpu, free=[0])
