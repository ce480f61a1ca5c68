"""The specialized forms of loop kernels, and the fusion decisions that produce them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, cpus, sample_normal, seeds

from graphkiln.ir import Graph, Input, Scan, Symbol, constant, dtypes
from graphkiln.loop_ir.expr import Load, MemRef, Store, get_loop_var
from graphkiln.loop_ir.transforms import build_loop_nest
from graphkiln.lowering.pipeline import lower_graph
from graphkiln.ops import views
from graphkiln.ops.activations import RELU, RELU6
from graphkiln.ops.arithmetic import cast, maximum
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import conv
from graphkiln.ops.normalization import GroupNorm, LayerNorm, Softmax, log_softmax
from graphkiln.ops.pooling import Window, pool
from graphkiln.ops.reductions import arg_reduce, reduce
from graphkiln.ops.scale import scale
from graphkiln.ops.sorting import flatnonzero
from graphkiln.ops.transposed_conv import conv_transpose
from graphkiln.target.registry import get_host_target

axis_sets = st.sets(st.integers(0, 3))
element_dtypes = st.sampled_from(["?", "u1", "i2", "f2", "f4", "i8"])
paddings = st.tuples(st.integers(0, 2), st.integers(0, 2))
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def sample_integers(seed, shape, dtype="f4"):
    return (sample_normal(seed, *shape) * 9).astype(np.int64).astype(dtype)


def list_operations(compiled):
    return [",".join(kernel.operations) for kernel in compiled.program.kernels]


@given(cpus, seeds, st.integers(5, 70), st.integers(5, 40) | st.integers(250, 300), axis_sets, element_dtypes, paddings)
def test_tiled_transpose_matches_interpreter(cpu, seed, rows, columns, free, dtype, padding):
    def transpose_inputs(x, y):
        padded = views.pad(x, padding, padding[::-1], 1)
        return [maximum(views.transpose(x, (2, 1, 0)), y), views.transpose(padded, (0, 2, 1))]

    check_against_interpreter(
        transpose_inputs,
        sample_integers(seed, (columns, 3, rows), dtype),
        sample_integers(seed, (3, 1), dtype),
        cpu=cpu,
        free=free,
        tolerance=0,
    )


@given(
    cpus, seeds, st.sampled_from([2, 3, 4, 5, 12]), st.integers(1, 50), axis_sets, element_dtypes, paddings, paddings
)
def test_padding_of_few_channel_images_matches_interpreter(cpu, seed, channels, width, free, dtype, before, after):
    def pad_images(x, y):
        return [
            views.transpose(views.pad(image, before, after, 1), TO_CHANNELS_LAST)
            for image in (x, views.transpose(y, TO_CHANNELS_FIRST))
        ]

    x, y = sample_integers(seed, (2, channels, 3, width), dtype), sample_integers(seed, (2, 3, width, channels), dtype)
    check_against_interpreter(pad_images, x, y, cpu=cpu, free=free - {1}, tolerance=0)


@given(cpus, seeds, st.sampled_from([3, 16, 24]), st.integers(4, 70), axis_sets, paddings, paddings, st.data())
def test_pooling_windows_match_interpreter(cpu, seed, channels, width, free, before, after, data_source):
    extent, strides = (data_source.draw(st.tuples(st.integers(1, 4), st.integers(1, 4))) for _ in range(2))
    extent = data_source.draw(st.sampled_from([extent, (5, 4)]))
    combine, dtype = (
        data_source.draw(st.sampled_from(["max", "min", "add"])),
        data_source.draw(st.sampled_from(["f4", "u1", "f8"])),
    )
    window = Window(extent, strides, (1, 1), before, after)

    def pool_inputs(x, y):
        return [
            pool(x, combine, window),
            views.transpose(pool(views.transpose(y, TO_CHANNELS_FIRST), combine, window), TO_CHANNELS_LAST),
        ]

    x, y = sample_integers(seed, (2, channels, 5, width), dtype), sample_integers(seed, (2, 5, width, channels), dtype)
    if dtype != "u1":
        x[x == 17], y[y == 17] = np.nan, np.nan
    check_against_interpreter(pool_inputs, x, y, cpu=cpu, free=free, tolerance=0)


@pytest.mark.parametrize(("combine", "fill"), [("max", -np.inf), ("add", 0)])
def test_large_pooling_window_is_separated_by_axis(combine, fill):
    x, window = sample_integers(0, (2, 3, 17, 19)), Window((7, 5), (2, 1), (1, 2), (3, 1), (2, 4))
    compiled = check_against_interpreter(lambda x: pool(x, combine, window), x, tolerance=0)
    padded = np.pad(x, [(0, 0), (0, 0), (3, 2), (1, 4)], constant_values=fill)
    taps = np.lib.stride_tricks.sliding_window_view(padded, (7, 9), (2, 3))[:, :, ::2, :, :, ::2]
    np.testing.assert_array_equal(compiled.run_model(x)[0], (np.max if combine == "max" else np.sum)(taps, (4, 5)))
    assert len(compiled.kinds) == 2


@given(cpus, seeds, st.integers(1, 20), st.integers(2, 70) | st.just(600), axis_sets, st.integers(1, 2))
@settings(max_examples=12)
def test_row_kernels_cache_costly_intermediates(cpu, seed, rows, length, free, axis):
    def normalize_rows(x):
        return [LayerNorm((axis,), 1e-2)((x * 2).apply("tanh")), Softmax(axis)(x * 3 + 1), log_softmax(x, axis)]

    compiled = check_against_interpreter(normalize_rows, sample_normal(seed, 3, rows + 1, length), cpu=cpu, free=free)
    if not (axis == 1 and axis in free):  # a reduction over a dynamic outer axis is not fused with its consumers
        assert len(compiled.kinds) == 3


@given(cpus, seeds, st.integers(1, 200), st.integers(1, 100), axis_sets, st.sampled_from(["i4", "i8"]), st.booleans())
def test_gather_handles_clustered_and_scattered_indices(cpu, seed, length, count, free, index_type, ascending):
    indices = np.random.default_rng(seed).integers(0 if ascending else -length, length, count).astype(index_type)

    def gather_columns(x, indices):
        return [gather(x, [indices], 1), views.pad(gather(x, [indices], 1), (1, 0), (2, 0))]

    check_against_interpreter(
        gather_columns,
        sample_normal(seed, 3, length),
        np.sort(indices) if ascending else indices,
        cpu=cpu,
        free=free,
        tolerance=0,
    )


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("length", [2, 3, 4, 5, 40])
def test_scan_handles_short_rows(cpu, length):
    check_against_interpreter(lambda x: Scan("add", 1)(x), sample_integers(0, (37, length)), cpu=cpu, tolerance=0)


@given(cpus, seeds, st.sampled_from([16, 21, 32, 70]), st.integers(1, 30), paddings, st.integers(1, 9), axis_sets)
@settings(max_examples=12)
def test_window_reduction_handles_interior_and_border(cpu, seed, channels, length, padding, taps, free):
    weight = constant(sample_integers(seed, (1, channels, 2, taps)))

    def filter_windows(x):
        padded = views.pad(views.transpose(x, TO_CHANNELS_FIRST), padding, padding[::-1], 2)
        return reduce(
            views.sliding_windows(padded, (2, taps), (1, 1), (1, 1)) * views.unsqueeze(weight, [2, 3]), "add", [1, 4, 5]
        )

    check_against_interpreter(
        filter_windows, sample_integers(seed, (2, 3, length + taps, channels)), cpu=cpu, free=free - {3}, tolerance=0
    )


def test_consecutive_norms_use_at_most_one_kernel_each():
    def normalize_twice(x):
        first = LayerNorm((2,), 1e-5)(x) * 3
        return [first, LayerNorm((2,), 1e-5)(first)]

    assert len(check_against_interpreter(normalize_twice, sample_normal(0, 2, 19, 768), free=[0, 1]).kinds) <= 2


def test_gather_fuses_into_layer_norm():
    table, indices = sample_normal(0, 50, 768), np.arange(38).reshape(2, 19)
    compiled = check_against_interpreter(
        lambda i, x: LayerNorm((2,), 1e-5)(gather(x, [i]) * 3 + 1), indices, table, free=[0, 1]
    )
    assert len(compiled.kinds) == 1


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((70_001,), [0]), ((2, 70_001), [1]), ((23_001, 3), [0]), ((2, 61, 47, 24), [1, 2]), ((3, 71, 331), [0, 1, 2])],
)
@given(cpu=cpus, seed=seeds, dtype=st.sampled_from(["f4", "f2", "i4", "u1"]))
@settings(max_examples=3)
def test_large_reduction_splits_into_two_stages(cpu, seed, shape, axes, dtype):
    def reduce_input(x):
        return [*(reduce(x, combine, axes) for combine in ("add", "max", "min")), arg_reduce(x, "max", axes[0])]

    compiled = check_against_interpreter(reduce_input, sample_integers(seed, shape, dtype), cpu=cpu, tolerance=0)
    assert any("partial" in kernel for kernel in list_operations(compiled))


@given(cpus, seeds, st.sampled_from([1, 8, 20, 24]), st.integers(1, 9), st.sets(st.integers(2, 3)))
@settings(max_examples=8)
def test_epilogue_fuses_across_conv_transpose_phases(cpu, seed, filters, size, free):
    weight, bias = constant(sample_normal(seed, 5, filters, 2, 2)), constant(sample_normal(seed, filters, 1, 1))

    def upsample_input(x):
        result = conv_transpose(x, weight, None, Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)))
        return views.transpose(RELU(result + bias), TO_CHANNELS_LAST)

    compiled = check_against_interpreter(upsample_input, sample_normal(seed, 2, 5, 3, size), cpu=cpu, free=free)
    assert filters % 8 or list_operations(compiled)[-1].startswith("conv,add,max")


def test_activation_fuses_into_conv_instead_of_pool():
    weight = constant(sample_normal(0, 16, 16, 1, 1))
    window = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    compiled = check_against_interpreter(
        lambda x: pool(RELU(conv(x, weight, None) + 1), "max", window), sample_normal(1, 1, 16, 6, 7)
    )
    assert "conv,add,max" in list_operations(compiled)


@pytest.mark.parametrize("flipped", [False, True])
def test_buffer_reuse_requires_equal_load_and_store_addresses(flipped):
    def chain_scans(x):
        totals = Scan("add", 0)(x)
        return Scan("max", 0)(Scan("add", 1)(views.flip(totals, [0]) if flipped else totals))

    compiled = check_against_interpreter(chain_scans, sample_integers(0, (301, 257)), tolerance=0)
    assert compiled.program.slot_count == 2 + flipped


@given(cpus, seeds, st.sampled_from([1, 3, 24]), st.integers(2, 9), st.sets(st.integers(0, 1)))
@settings(max_examples=10)
def test_short_concat_slices_fuse_into_one_kernel(cpu, seed, channels, size, free):
    def build_pyramid(x):
        upsampled = views.repeat(views.repeat(x, 0, 4), 1, 4)
        return views.concat([upsampled, views.flip(upsampled, [1]), (upsampled * 2).apply("tanh")], 2)

    compiled = check_against_interpreter(build_pyramid, sample_normal(seed, 5, size, channels), cpu=cpu, free=free)
    assert sum("piece" in kernel for kernel in list_operations(compiled)) == 1


@pytest.mark.parametrize(("source", "target"), [("f4", "u1"), ("f4", "i2"), ("i4", "u1"), ("i8", "i4"), ("f4", "f2")])
def test_single_lane_truncating_store_preserves_adjacent_elements(source, target):
    def concat_cast_first(x, y):
        return views.concat([cast(x, target), y], 1)

    def concat_cast_last(x, y):
        return views.concat([y, cast(x, target)], 1)

    x, y = abs(sample_integers(0, (9, 65), source)), abs(sample_integers(1, (9, 70), target)) + 1
    check_against_interpreter(lambda x, y: [concat_cast_first(x, y), concat_cast_last(x, y)], x, y, tolerance=0)


def test_kv_cache_concat_copies_each_operand_once():
    def append_to_cache(past, new):
        return views.concat([past, views.transpose(new, (0, 2, 1, 3))], 2)

    compiled = CompiledGraph(append_to_cache, [("f4", (1, 3, Symbol("past"), 64)), ("f4", (1, Symbol("new"), 3, 64))])
    compiled.check_results(sample_normal(0, 1, 3, 9, 64), sample_normal(1, 1, 2, 3, 64), tolerance=0)
    assert list_operations(compiled) == ["piece", "piece"]


@pytest.mark.parametrize("free", [[], [1]])
def test_concat_slices_share_kernels(free):
    def reverse_rows(x):
        return views.concat([views.narrow(x, 0, row, 1) * 2 for row in reversed(range(40))], 0)

    compiled = check_against_interpreter(reverse_rows, sample_normal(0, 40, 21), free=free, tolerance=0)
    assert len({kernel.name for kernel in compiled.program.kernels}) <= 3


@given(cpus, seeds, st.integers(1, 20))
@settings(max_examples=5)
def test_gather_indexes_last_axis_of_constant_table(cpu, seed, count):
    table, indices = constant(sample_normal(seed, 2, 40, 3, 7)), np.random.default_rng(seed).integers(-7, 7, count)
    check_against_interpreter(lambda indices: gather(table, [indices], 3), indices, cpu=cpu, free=[0], tolerance=0)


def test_data_dependent_shapes_share_kernels():
    def select_rows(x, y):
        return [Softmax(1)(gather(x, [flatnonzero(z > 0)])) for z in (y, -y - 1)]

    compiled = check_against_interpreter(select_rows, sample_normal(0, 40, 21), sample_normal(1, 40))
    assert len({kernel.name for kernel in compiled.program.kernels if "exp" in kernel.operations}) == 1


@given(cpus, seeds, st.integers(0, 2), st.sampled_from(["f2", "f4"]), st.sampled_from([None, RELU, RELU6]), st.data())
def test_scale_of_16_bit_floats_casts_only_the_tensor(cpu, seed, axis, parameter_type, activation, data_source):
    dtype = data_source.draw(st.sampled_from([dtypes.FLOAT16, dtypes.BFLOAT16]))
    x = (sample_normal(seed, 3, 5, data_source.draw(st.integers(2, 70))) * 4).astype(dtype)
    factor, offset = map(constant, sample_normal(seed, 2, x.shape[axis]).astype(parameter_type))
    offset = data_source.draw(st.sampled_from([None, offset]))
    compiled = check_against_interpreter(
        lambda x: scale(x, factor, offset, axis, activation), x, cpu=cpu, tolerance=1e-2
    )
    (kernel,) = compiled.program.kernels
    assert kernel.operations.count("cast") == 2  # the constants are cast at compile time


def test_channels_last_layout_propagates_through_reshapes():
    def unfold_patches(x):
        patches = views.reshape(conv(x, constant(sample_normal(0, 32, 16, 1, 1))), (32 * 4, 2, 4, 2))
        tokens = views.transpose(views.reshape(views.transpose(patches, (0, 2, 1, 3)), (32, 16, 4)), (2, 1, 0))
        return LayerNorm((2,), 1e-5)(tokens) * 2

    x = Input("x", dtypes.FLOAT32, (1, 16, 8, 8))()
    graph, layouts, _ = lower_graph(Graph([x], [unfold_patches(x)]), get_host_target())
    assert all(layouts.get_order(node)[-1] == 2 for node in graph.nodes if node.shape == (4, 16, 32))
    check_against_interpreter(unfold_patches, sample_normal(1, 1, 16, 8, 8))


def test_vectorizer_selects_loop_with_strided_dynamic_extent():
    batch, samples = Symbol("batch"), Symbol("samples")
    rows, column = get_loop_var("row", batch), get_loop_var("column", samples // 320 * 256)
    element = Load(MemRef(1, rows * (column.extent + 256) + column, dtypes.FLOAT32))
    loops = build_loop_nest(
        [[rows, column]],
        [Store(MemRef(0, rows * column.extent + column, dtypes.FLOAT32), element)],
        get_host_target(None),
    )
    assert loops.vector_loop is column


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("free", [(), (0, 1, 2)])
def test_group_norm_handles_channels_last_layout(groups, free):
    check_against_interpreter(
        lambda x: GroupNorm(groups, 1e-5)(views.transpose(x, TO_CHANNELS_FIRST)),
        sample_normal(0, 2, 50, 60, 24) + 3,
        free=free,
    )


@pytest.mark.parametrize("cpu", CPUS)
def test_tiled_transpose_handles_gathered_rows(cpu):
    rows = np.int64([4, 0, -1, 2, 2, 1])
    check_against_interpreter(
        lambda x, i: gather(views.transpose(x, (2, 0, 1)), [i], 1) * 2, sample_normal(0, 5, 40, 21), rows, cpu=cpu
    )
