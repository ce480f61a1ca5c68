"""Operator tests. Most build one model with several independent operators and compare it with LiteRT."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tflite_frontend.model_builder import (
    RELU6,
    RELU_N1_TO_1,
    SubgraphBuilder,
    assert_outputs_close,
    compare_with_litert,
    generate_integers,
    generate_normal,
    run_graphkiln,
    run_litert,
)

import graphkiln
from graphkiln import frontends
from graphkiln.ir import interpret_graph

I32, I64 = np.int32, np.int64


def test_unary_operators_match_litert():
    net = SubgraphBuilder()
    x, positive = (
        net.add_input(np.append(generate_normal(17) * 4, np.float32([0, 0.5, 1.5, -2.5]))),
        net.add_input(abs(generate_normal(9))),
    )
    names = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"
    clamps = "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1"
    compare_with_litert(
        net,
        [net.add_op(name, x) for name in f"{names} {clamps}".split()],
        [net.add_op(name, positive) for name in ("LOG", "SQRT", "RSQRT")],
        [net.add_op("GELU", x, options="Gelu", approximate=flag) for flag in (False, True)],
        net.add_op("LEAKY_RELU", x, options="LeakyRelu", alpha=1.5),
        net.add_op("FAKE_QUANT", x, options="FakeQuant", min=-1.3, max=3.1, num_bits=5),
        net.add_op("BUCKETIZE", x, options="Bucketize", boundaries=[-2.5, 0.0, 3.0], out=I32),
    )


@pytest.mark.parametrize("dtype", [np.float32, I32])
def test_binary_operators_broadcast(dtype):
    net = SubgraphBuilder()
    a, b = net.add_input((generate_normal(2, 1, 5) * 9).astype(dtype)), net.add_input(np.array([[-3], [2], [7]], dtype))
    fused = {"ADD": RELU6, "SUB": RELU_N1_TO_1, "MUL": 0, "DIV": RELU6}
    unfused = ["MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"]
    comparisons = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
    flags = [net.add_op(name, a, b, out=bool) for name in comparisons]
    compare_with_litert(
        net,
        [net.add_op(n, a, b, options=n.title(), fused_activation_function=f, out=dtype) for n, f in fused.items()],
        [net.add_op(name, a, b, out=dtype) for name in unfused],
        flags,
        [net.add_op(name, flags[2], flags[1], out=bool) for name in ("LOGICAL_AND", "LOGICAL_OR")],
        net.add_op("LOGICAL_NOT", flags[2], out=bool),
        net.add_op("POW", a, np.array([0, 1, 2, 3, 2], dtype), out=dtype),
        net.add_op("ADD_N", a, a, a, out=dtype),
        net.add_op("SELECT_V2", flags[2], a, b, out=dtype),
    )


def test_select_bitwise_and_cast_operators_match_litert():
    net = SubgraphBuilder()
    a, b, bits = (
        net.add_input(generate_normal(3, 3)),
        net.add_input(generate_normal(3, 3, seed=1)),
        net.add_input(generate_integers(3, 4)),
    )
    compare_with_litert(
        net,
        net.add_op("SELECT", net.add_input([True, False, True]), a, b),
        net.add_op("ATAN2", a, b),
        net.add_op("PRELU", a, generate_normal(3)),
        net.add_op("BITWISE_XOR", bits, [1, -2, 77, 0], out=I32),
        net.add_op("RIGHT_SHIFT", bits, [0, 1, 17, 31], out=I32),
        [net.add_op("BITCAST", bits, out=dtype) for dtype in (np.uint32, np.int16, np.uint8)],
        net.add_op("BITCAST", net.add_input(generate_integers(3, 4, dtype=np.int8)), out=I32),
        [net.add_op("CAST", a, out=dtype) for dtype in (I32, I64, bool, np.float16)],
        [net.add_op("CAST", bits, out=dtype) for dtype in (np.uint8, np.float32)],
    )


def test_normalization_operators_match_litert():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(2, 3, 2, 9) * np.float32([[0], [3]]))
    compare_with_litert(
        net,
        [net.add_op("SOFTMAX", x, options="Softmax", beta=beta) for beta in (1.0, 0.3)],
        net.add_op("LOG_SOFTMAX", x),
        net.add_op("L2_NORMALIZATION", x, options="L2Norm"),
        net.add_op(
            "LOCAL_RESPONSE_NORMALIZATION",
            x,
            options="LocalResponseNormalization",
            radius=2,
            bias=2.0,
            alpha=0.1,
            beta=0.6,
        ),
    )


def test_reduction_operators_match_litert():
    net = SubgraphBuilder()
    x, flags = net.add_input(generate_normal(3, 4, 5)), net.add_input(generate_normal(3, 4) > -0.5)
    names = ["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"]
    compare_with_litert(
        net,
        [net.add_op(name, x, [0, -1, 2], options="Reducer", keep_dims=bool(n % 2)) for n, name in enumerate(names)],
        net.add_op("SUM", x, np.zeros(0, I32), options="Reducer"),
        net.add_op("MEAN", x, net.add_input(I32([1])), options="Reducer"),
        net.add_op("MEAN", net.add_input(generate_integers(4, 3, low=-20, high=20)), 1, options="Reducer", out=I32),
        [net.add_op(name, flags, 1, options="Reducer", out=bool) for name in ("REDUCE_ANY", "REDUCE_ALL")],
        net.add_op("ARG_MAX", x, -1, options="ArgMax", output_type=2, out=I32),
        net.add_op("ARG_MIN", x, [1], options="ArgMin", output_type=4, out=I64),
        net.add_op("CUMSUM", x, 1, options="Cumsum", exclusive=True),
        net.add_op("CUMSUM", x, net.add_input(I32(-1)), options="Cumsum", reverse=True),
    )


def test_shape_operators_match_litert():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(2, 1, 3, 4))
    compare_with_litert(
        net,
        net.add_op("RESHAPE", x, [4, -1]),
        net.add_op("RESHAPE", x, net.add_input(I32([-1, 2, 2]))),
        net.add_op("RESHAPE", x, options="Reshape", new_shape=[3, 8]),
        net.add_op("RESHAPE", net.add_input(generate_normal(1)), options="Reshape", new_shape=[0]),
        [net.add_op("SQUEEZE", x, options="Squeeze", squeeze_dims=axes) for axes in ([], [-3])],
        [net.add_op("EXPAND_DIMS", x, axis) for axis in (-1, net.add_input(I32(2)))],
        net.add_op("TRANSPOSE", x, [3, 0, -2, 1]),
        net.add_op("REVERSE_V2", x, [2, 3]),
        net.add_op("TILE", x, [1, 3, 2, 1]),
        net.add_op("BROADCAST_TO", x, [2, 2, 5, 3, 4]),
        net.add_op("BROADCAST_ARGS", net.add_input(I32([3, 1])), [2, 1, 4], out=I32),
        net.add_op("PACK", x, x, options="Pack", values_count=2, axis=-1),
        net.add_op("UNPACK", x, options="Unpack", num=3, axis=-2, out=[np.float32] * 3),
        net.add_op("SHAPE", x, options="Shape", out_type=4, out=I64),
        net.add_op("RANK", x, out=I32),
    )


def test_slice_concat_and_pad_operators_match_litert():
    net = SubgraphBuilder()
    x, paddings = net.add_input(generate_normal(3, 6, 4)), [[0, 1], [2, 3], [1, 0]]
    compare_with_litert(
        net,
        net.add_op("CONCATENATION", x, generate_normal(3, 1, 4), options="Concatenation", axis=-2),
        net.add_op("SPLIT", -2, x, options="Split", num_splits=3, out=[np.float32] * 3),
        net.add_op("SPLIT_V", x, [1, -1, 2], 1, options="SplitV", num_splits=3, out=[np.float32] * 3),
        net.add_op("SLICE", x, [1, 2, 0], [-1, 3, 2]),
        net.add_op("SLICE", x, net.add_input(I32([1, 2, 0])), net.add_input(I32([-1, 3, 2]))),
        net.add_op("PAD", x, paddings),
        net.add_op("PADV2", x, net.add_input(I32(paddings)), 2.5),
        [net.add_op("MIRROR_PAD", x, paddings, options="MirrorPad", mode=mode) for mode in (0, 1)],
        net.add_op(
            "STRIDED_SLICE", x, [-2, 1, 1], [2, 4, 2], [1, 2, 1], options="StridedSlice", offset=True, end_mask=1
        ),
        net.add_op(
            "STRIDED_SLICE",
            x,
            net.add_input(I32([-1, 4])),
            net.add_input(I32([0, -9])),
            [1, -2],
            options="StridedSlice",
            shrink_axis_mask=1,
        ),
    )


def add_strided_slice(net, x, subscript):
    masks = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
    rows = []
    for index, item in enumerate(subscript):
        span = item if isinstance(item, slice) else slice(item, item + 1) if isinstance(item, int) else slice(0, 0)
        rows.append([span.start or 0, span.stop or 0, span.step or 1])
        flags = (span.start is None, span.stop is None, item is ..., item is None, isinstance(item, int))
        for name, flag in zip(masks, flags, strict=True):
            masks[name] |= flag << index
    return net.add_op("STRIDED_SLICE", x, *I32(rows).T, options="StridedSlice", **masks)


bounds = st.none() | st.integers(-7, 7)
subscript_items = st.builds(slice, bounds, bounds, st.sampled_from([1, 2, -1, -3])) | st.integers(-3, 2)


@given(
    st.lists(subscript_items, min_size=1, max_size=3),
    st.lists(st.sampled_from([None, ...]), unique=True),
    st.randoms(),
    st.booleans(),
)
def test_strided_slice_matches_numpy_indexing(subscript, special_items, rng, is_dynamic):
    for item in special_items:
        subscript.insert(rng.randint(0, len(subscript)), item)
    net, x = SubgraphBuilder(), generate_normal(3, 5, 4)
    content = net.set_outputs(
        add_strided_slice(net, net.add_input(x, dynamic_axes=range(3 * is_dynamic)), subscript)
    ).serialize_model()
    assert_outputs_close(interpret_graph(frontends.import_model(content).graph, [x]), [np.asarray(x[tuple(subscript)])])


def test_strided_slice_combines_all_masks():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(3, 5, 4, 2))
    compare_with_litert(
        net,
        [
            add_strided_slice(net, x, subscript)
            for subscript in (np.s_[1:, None, ..., -1, ::-1], np.s_[..., :3:2, None, 1])
        ],
    )


def test_gather_and_scatter_operators_match_litert():
    net = SubgraphBuilder()
    x, indices = net.add_input(generate_normal(2, 3, 4, 5)), net.add_input(generate_integers(2, 3, 2, low=0, high=2))
    rows, matrices = net.add_input(I32([2, 0, 2])), net.add_input(generate_normal(2, 3, 4))
    compare_with_litert(
        net,
        net.add_op("GATHER", x, indices, options="Gather", axis=-2),
        [
            net.add_op("GATHER", x, indices, options="Gather", axis=a, batch_dims=n)
            for a, n in ((1, 1), (3, 1), (2, -1))
        ],
        net.add_op("GATHER_ND", x, indices),
        net.add_op("EMBEDDING_LOOKUP", rows, generate_normal(4, 6)),
        net.add_op("SCATTER_ND", indices, net.add_input(generate_normal(2, 3, 4)), [2, 3, 4]),
        net.add_op(
            "SPARSE_TO_DENSE", [[0, 1], [2, 2]], [3, 4], net.add_input(generate_normal(2)), 7.0, options="SparseToDense"
        ),
        net.add_op("SPARSE_TO_DENSE", rows, [4], 1.0, -1.0, options="SparseToDense"),
        net.add_op("DYNAMIC_UPDATE_SLICE", x, generate_normal(2, 1, 2, 5), net.add_input(I32([1, 1, 3, 0]))),
        net.add_op("REVERSE_SEQUENCE", x, [3, 1, 4], options="ReverseSequence", seq_dim=2, batch_dim=1),
        net.add_op("MATRIX_DIAG", matrices),
        net.add_op("MATRIX_SET_DIAG", matrices, generate_normal(2, 3)),
        net.add_op("ONE_HOT", net.add_input(I32([[0, -1], [3, 2]])), 3, 5.0, -1.0, options="OneHot", axis=1),
    )


def test_data_dependent_shapes_match_litert():
    net = SubgraphBuilder()
    x, ties = net.add_input(generate_normal(5, 3)), net.add_input(np.float32([3, 1, 3, 2, 1, 7]))
    segments = net.add_input(I32([2, -1, 0, 2, 0]))
    compare_with_litert(
        net,
        net.add_op("WHERE", net.add_input(generate_normal(3, 4) > 0), out=I64),
        net.add_op("UNIQUE", ties, options="Unique", out=[np.float32, I32]),
        net.add_op("TOPK_V2", ties, net.add_input(I32(4)), out=[np.float32, I32]),
        net.add_op("SEGMENT_SUM", x, net.add_input(I32([0, 0, 1, 2, 2]))),
        [net.add_op(f"UNSORTED_SEGMENT_{name}", x, segments, 4) for name in ("SUM", "PROD", "MAX", "MIN")],
        net.add_op("RANGE", 9, net.add_input(I32(-2)), -3, out=I32),
        net.add_op("RANGE", 0.5, net.add_input(np.float32(2.6)), 0.5),
        net.add_op("FILL", net.add_input(I32([2, 3])), 1.5),
    )


@pytest.mark.parametrize(("rows", "lengths"), [(1, [1, 16]), (3, [4, 8])])
def test_reshape_accepts_complex_rfft_output(rows, lengths):
    net = SubgraphBuilder()
    spectrum = net.add_op("RFFT2D", net.add_input(generate_normal(2, rows, 12)), lengths, out=np.complex64)
    flat = net.add_op("RESHAPE", spectrum, [2, -1], out=np.complex64)
    compare_with_litert(net, [net.add_op(name, flat) for name in ("REAL", "IMAG", "COMPLEX_ABS")])


def test_random_operators_have_expected_distributions():
    net = SubgraphBuilder()
    uniform, other, gaussian = (
        net.add_op(f"RANDOM_{name}", [4000], options="Random") for name in ("UNIFORM", "UNIFORM", "STANDARD_NORMAL")
    )
    samples = net.add_op(
        "MULTINOMIAL", net.add_input(np.log(np.float32([[1, 3]]))), 4000, options="Random", seed=1, out=I64
    )
    uniform, other, gaussian, samples = run_graphkiln(
        net.set_outputs(uniform, other, gaussian, samples).serialize_model(), net.feed
    )
    actual = [uniform.mean(), np.corrcoef(uniform, other)[0, 1], gaussian.mean(), gaussian.std(), samples.mean()]
    np.testing.assert_allclose(actual, [0.5, 0, 0, 1, 0.75], atol=0.05)


def test_shape_arithmetic_stays_symbolic():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(2, 3, 4), dynamic_axes=(0, 1), name="x")
    shape = net.add_op("SHAPE", x, options="Shape", out_type=2, out=I32)
    rows = net.add_op(
        "REDUCE_PROD", net.add_op("GATHER", shape, [0, 1], options="Gather", out=I32), 0, options="Reducer", out=I32
    )
    flat = net.add_op("RESHAPE", x, net.add_op("PACK", rows, 4, options="Pack", values_count=2, out=I32))
    content = net.set_outputs(flat, net.add_op("RANGE", 0, rows, 1, out=I32)).serialize_model()
    assert not frontends.import_model(content).graph.definers
    model = graphkiln.load(content)
    for example in (generate_normal(2, 3, 4), generate_normal(5, 1, 4)):
        assert_outputs_close(model.run({"x": example}).values(), run_litert(content, [example]))


def test_slice_rejects_out_of_bounds_end():
    net = SubgraphBuilder()
    content = net.set_outputs(
        net.add_op("SLICE", net.add_input(generate_normal(4)), net.add_input(I32([3])), [2])
    ).serialize_model()
    with pytest.raises(graphkiln.GraphkilnError, match="slice end 5 exceeds the dimension 4"):
        run_graphkiln(content, net.feed)


@pytest.mark.parametrize(
    ("name", "operands", "options", "message"),
    [
        ("GATHER", [[[0], [1]]], {"options": "Gather", "batch_dims": 1}, "batch_dims=1 is out of range for axis=0"),
        ("ARG_MAX", [[0, 1]], {}, r"axis must have exactly 1 element, got \[0, 1\]"),
        ("PAD", [[[0, 1]]], {}, "paddings must have 4 elements for 2 axes, got 2"),
        ("MIRROR_PAD", [[[0, 1], [0, 1]]], {"options": "MirrorPad", "mode": 2}, "mode must be .* got 2"),
        ("UNPACK", [], {"options": "Unpack", "axis": 2}, "axis 2"),
        ("MaxUnpooling2D", [[0.0]], {"custom": bytes(8)}, "custom_options must have at least 24 bytes, got 8"),
    ],
)
def test_error_names_invalid_operand_and_value(name, operands, options, message):
    net = SubgraphBuilder()
    net.set_outputs(net.add_op(name, net.add_input(generate_normal(2, 3)), *operands, **options))
    with pytest.raises(graphkiln.GraphkilnError, match=message):
        frontends.import_model(net.serialize_model())
