"""The asymptotic complexity of operators, measured by the kernels' FLOP and byte counters instead of timings."""

import numpy as np
import pytest
from machine_code.native import CompiledGraph, sample_normal
from onnx import parser
from onnx_frontend.text_models import run_onnxruntime
from operators.single_node import DynamicInput, Initializer, build_node_model, generate_floats

import graphkiln
from graphkiln.ir import Symbol, constant
from graphkiln.ops.control import trace_loop
from graphkiln.ops.indexing import scatter
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import search_sorted
from graphkiln.ops.views import concat, narrow


def count_work(model, feeds):
    """Return the FLOPs plus the bytes of all kernel launches in one run of `model` on `feeds`."""
    return sum(launch.flops + launch.bytes for launch in model.profile(feeds, runs=1))


def measure_node(op_type, operands, is_random=False, **options):
    """Return the work of an `op_type` node with `options` on `operands`; check its result unless `is_random`.

    The reference is ONNX Runtime.
    """
    proto, feeds = build_node_model(op_type, operands, **options)
    model = graphkiln.load(proto)
    if not is_random:
        for actual, expected in zip(model.run(feeds).values(), run_onnxruntime(proto, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max())
    return count_work(model, feeds)


@pytest.mark.parametrize("axes", ["", "bn"])
def test_dft_cost_is_subquadratic_for_prime_length(axes):
    short, long = (
        measure_node("DFT", [DynamicInput(generate_floats(1, length, 1), axes)], opset=20) for length in (101, 1009)
    )
    assert long < 20 * short


def test_nms_cost_is_sublinear_in_selected_boxes():
    corners, scores = generate_floats(1, 20000, 2), generate_floats(1, 1, 20000)
    operands = [np.concatenate([corners, corners + 0.1], -1), scores]
    small_cost, large_cost = (measure_node("NonMaxSuppression", [*operands, np.int64([limit])]) for limit in (10, 100))
    assert large_cost < 2 * small_cost


@pytest.mark.parametrize("op_type", ["RoiAlign", "MaxRoiPool"])
def test_large_region_does_not_pad_small_regions(op_type):
    def measure_regions(*sizes):
        image, regions = generate_floats(1, 8, 64, 64), np.float32([[0, 1, 1, size, size] for size in sizes])
        if op_type == "MaxRoiPool":
            return measure_node(op_type, [image, regions], opset=16, pooled_shape=[2, 2])
        operands = [image, regions[:, 1:].copy(), np.zeros(len(sizes), np.int64)]
        return measure_node(op_type, operands, opset=16, output_height=2, output_width=2)

    assert measure_regions(60, *[4] * 50) <= measure_regions(60) + measure_regions(*[4] * 50)


@pytest.mark.parametrize(("stride", "dilation"), [(2, 1), (2, 12), (2, 13), (8, 1)])
def test_conv_transpose_multiplies_no_zeros(stride, dilation):
    x, weight = generate_floats(1, 256, 16, 16), generate_floats(256, 16, 3, 3)
    work = measure_node("ConvTranspose", [x, Initializer(weight)], strides=[stride] * 2, dilations=[dilation] * 2)
    assert work < 1.4 * 2 * weight.size * 16 * 16


def test_multinomial_searches_classes_by_bisection():
    small_cost, large_cost = (
        measure_node("Multinomial", [generate_floats(2, n)], is_random=True, sample_size=2000) for n in (100, 1000)
    )
    assert large_cost < 2 * small_cost


def test_max_pool_indices_cost_is_linear_in_window_side():
    x = generate_floats(1, 2, 40, 40).round()
    small, large = (measure_node("MaxPool", [x], outputs=2, kernel_shape=[n, n], pads=[n // 2] * 4) for n in (7, 21))
    assert large < 4 * small


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 3)])
def test_pooling_cost_is_logarithmic_in_window_size(op_type, stride, dilation):
    def measure_window(extent):
        window = {"kernel_shape": [extent, 1], "pads": [70, 0, 31, 0]}
        placement = {"strides": [stride, 1], "dilations": [dilation, 1]}
        return measure_node(op_type, [DynamicInput(generate_floats(1, 2, 9000, 3), "n.t")], **window, **placement)

    assert measure_window(1003) < 5 * measure_window(104)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_lstm_skips_steps_beyond_the_longest_sequence(direction):
    def measure_steps(length):
        operands = [
            generate_floats(200, 2, 16),
            Initializer(generate_floats(1, 64, 16) / 4),
            Initializer(generate_floats(1, 64, 16, seed=1) / 4),
            None,
        ]
        return measure_node("LSTM", [*operands, np.int32([3, length])], outputs=3, hidden_size=16, direction=direction)

    assert measure_steps(10) < measure_steps(200) / 5


def test_sequence_indexed_in_a_loop_is_not_restacked():
    proto = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        main (float[100, 64] x, float[64] z, int64 n) => (float[64] y) {
            rows = SplitToSequence<keepdims = 0>(x)
            y = Loop<body = step (int64 i, bool c, float[64] s) => (bool d, float[64] t) {
                d = Identity(c)
                row = SequenceAt(rows, i)
                t = Add(s, row)
            }>(n, "", z)
        }""")
    model, feeds = graphkiln.load(proto), {"x": generate_floats(100, 64), "z": generate_floats(64), "n": np.array(100)}
    np.testing.assert_allclose(model.run(feeds)["y"], feeds["x"].sum(0) + feeds["z"], atol=1e-4)
    assert count_work(model, feeds) < 10 * feeds["x"].nbytes


@pytest.mark.parametrize("boundary_count", [0, 1, 5, 33, 100])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_search_sorted_matches_numpy(boundary_count, is_dynamic):
    boundaries, values = np.sort(generate_floats(2, boundary_count).round(1)), generate_floats(2, 300).round(1) * 2
    types = [("float32", (2, Symbol("n") if is_dynamic else boundary_count)), (values.dtype, values.shape)]
    expected = [np.searchsorted(*row, side="right") for row in zip(boundaries, values, strict=True)]
    np.testing.assert_array_equal(CompiledGraph(search_sorted, types).run_model(boundaries, values)[0], expected)


def test_einsum_contracts_the_cheapest_pair_first():
    size = 200
    work = measure_node(
        "Einsum",
        [generate_floats(size, size), generate_floats(size, size, seed=1), generate_floats(size)],
        equation="ij,jk,k->i",
    )
    assert work < 20 * size**2


def test_determinant_updates_only_the_trailing_submatrix():
    size = 60
    assert (
        measure_node("Det", [np.eye(size, dtype=np.float32)[::-1] + generate_floats(size, size) / size]) < 5 * size**3
    )


LOOP_UPDATES = {
    "append_rows": lambda state, x, index: concat([state, x], 0),
    "append_columns": lambda state, x, index: concat([state, x, -x], 1),
    "read_and_append": lambda state, x, index: concat([state, narrow(state, 0, state.shape[0] - 1, 1) + 1], 0),
}


@pytest.mark.parametrize("name", LOOP_UPDATES)
def test_loop_appends_in_linear_time(name):
    def build_loop(x, count):
        def append_element(guards, index, state):
            return True, [LOOP_UPDATES[name](state[0], x, index)], []

        return trace_loop(count, True, [x], append_element)

    x = sample_normal(0, 2, 32)
    compiled = CompiledGraph(build_loop, [(x.dtype, x.shape), ("int64", ())])
    for count in (0, 1, 100):
        compiled.check_results(x, np.array(count))
    model = graphkiln.Model(compiled.program, 1)
    assert count_work(model, {"x0": x, "x1": np.array(200)}) < 11 * count_work(model, {"x0": x, "x1": np.array(20)})


@pytest.mark.parametrize("reads_state", [False, True])
def test_loop_scatters_in_place_unless_it_reads_its_state(reads_state):
    def build_loop(table, row):
        def update_row(guards, index, state):
            update = reduce(state[0], "max", [0], keepdims=False) + row if reads_state else row
            return True, [scatter(state[0], update, [index], combine="add")], []

        return [*trace_loop(constant(50), True, [table], update_row), -table]

    table, row = sample_normal(0, 50, 32), sample_normal(0, 32)
    compiled = CompiledGraph(build_loop, [(x.dtype, x.shape) for x in (table, row)])
    compiled.check_results(table, row)
    work = count_work(graphkiln.Model(compiled.program, 1), {"x0": table, "x1": row})
    assert (work > 50 * table.nbytes) == reads_state
