"""Tests of If, Loop and Scan, and of the sequences and optionals in them."""

import numpy as np
import onnx
import pytest
from onnx_frontend.text_models import (
    assert_matches_onnxruntime,
    generate_floats,
    make_int64_array,
    parse_text_model,
    run_graphkiln,
)

from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import If, interpret_graph


def format_if(condition, then_node, else_node):
    """Return the text of an If on `condition` whose branches are the nodes `then_node` and `else_node`."""
    names = [f"{side}_{abs(hash((condition, then_node, else_node)))}" for side in ("then", "else")]
    then_branch, else_branch = (
        f"g () => ({name}) {{ {name} = {call} }}" for name, call in zip(names, (then_node, else_node), strict=True)
    )
    return f"If({condition}) <then_branch = {then_branch}, else_branch = {else_branch}>"


def count_ifs(graph):
    return sum(1 + sum(map(count_ifs, node.op.graphs)) for node in graph.nodes if isinstance(node.op, If))


def test_nested_branches_capture_outer_names_and_differ_in_shape():
    inner = format_if("d", "Concat<axis = 0>(a, x)", "Neg(a)")
    proto = parse_text_model(
        f"(float[n] x, bool c, bool d) => (y) {{ a = Relu(x) b = {format_if('c', inner, 'Abs(x)')} y = Exp(b) }}"
    )
    assert_matches_onnxruntime(proto, *([generate_floats(3), c, d] for c in (True, False) for d in (True, False)))


SQUEEZE_IF_SINGLE = f"""(float[n, m] x) => (y) <int64[1] one = {{1}}> {{
    width = Shape<start = 1>(x)
    single = Equal(width, one)
    a = {format_if("single", "Squeeze(x, one)", "Identity(x)")}
    %s
}}"""


def test_branches_of_different_ranks_specialize_consumers():
    rest = f"b = Softmax(a) c = {format_if('single', 'Unsqueeze(b, one)', 'Identity(b)')} y = Add(c, x)"
    proto = parse_text_model(SQUEEZE_IF_SINGLE % rest)
    assert_matches_onnxruntime(proto, [generate_floats(3, 1)], [generate_floats(3, 4)])
    assert count_ifs(import_model(proto).graph) == 1
    assert count_ifs(import_model(proto, shapes={"x": (3, 1)}).graph) == 0


def test_rank_difference_propagates_through_outer_branch():
    inner = format_if("d", "ReduceSum<keepdims = 0>(x)", "Neg(x)")
    proto = parse_text_model(
        f"(float[n] x, bool c, bool d) => (y) {{ a = {format_if('c', inner, 'Abs(x)')} y = Add(a, x) }}"
    )
    x = generate_floats(3)
    for c, d, a in [(True, True, x.sum()), (True, False, -x), (False, True, abs(x))]:
        np.testing.assert_allclose(run_graphkiln(proto, x=x, c=np.array(c), d=np.array(d))[0], a + x, rtol=1e-5)


def test_output_rank_depends_on_branch():
    assert_matches_onnxruntime(
        parse_text_model(SQUEEZE_IF_SINGLE % "y = Relu(a)"), [generate_floats(3, 1)], [generate_floats(3, 4)]
    )


def test_ill_typed_branch_with_shape_condition_fails_only_when_taken():
    proto = parse_text_model(SQUEEZE_IF_SINGLE % "[transpose] y = Transpose<perm = [1, 0]>(a)")
    np.testing.assert_array_equal(run_graphkiln(proto, x=generate_floats(2, 3))[0], generate_floats(2, 3).T)
    with pytest.raises(GraphkilnError, match="cannot run: node 'transpose'"):
        run_graphkiln(proto, x=generate_floats(2, 1))


def test_ill_typed_branch_with_data_condition_fails_only_when_taken():
    proto = parse_text_model(f"(float[2, 3] x, bool c) => (y) {{ y = {format_if('c', 'Neg(x)', 'MatMul(x, x)')} }}")
    np.testing.assert_array_equal(
        run_graphkiln(proto, x=generate_floats(2, 3), c=np.array(True))[0], -generate_floats(2, 3)
    )
    with pytest.raises(GraphkilnError, match=r"cannot run.*cannot multiply"):
        run_graphkiln(proto, x=generate_floats(2, 3), c=np.array(False))


def test_branch_guards_apply_only_when_taken():
    proto = parse_text_model(
        f"(float[n] x, bool c) => (y) <int64[1] s = {{4}}> {{ y = {format_if('c', 'Reshape(x, s)', 'Neg(x)')} }}"
    )
    assert_matches_onnxruntime(proto, [generate_floats(4), True], [generate_floats(5), False])
    with pytest.raises(GraphkilnError, match="cannot reshape 5"):
        run_graphkiln(proto, x=generate_floats(5), c=np.array(True))


def test_loop_state_grows_until_condition_is_false():
    proto = parse_text_model("""(float[n] x, int64 limit, bool start) => (y, sizes) <int64 max_size = {20}> {
        y, sizes = Loop(limit, start, x) <body = g (int64 i, bool c, float[?] s) => (more, t, size) {
            t = Concat<axis = 0>(s, x)
            size = Size(t)
            more = Less(size, max_size)
        }>
    }""")
    assert_matches_onnxruntime(
        proto,
        [generate_floats(3), 100, True],
        [generate_floats(2), 2, True],
        [generate_floats(3), 0, True],
        [generate_floats(3), 5, False],
    )


def test_while_loop_with_nested_branch_matches_onnxruntime():
    proto = parse_text_model(f"""(int64 x) => (steps) <int64 one = {{1}}, int64 two = {{2}}, int64 three = {{3}}> {{
        start = Greater(x, one)
        last, steps = Loop("", start, x) <body = g (int64 i, bool c, int64 n) => (bool more, int64 m, int64 seen) {{
            rest = Mod(n, two)
            odd = Equal(rest, one)
            triple = Mul(n, three)
            m = {format_if("odd", "Add(triple, one)", "Div(n, two)")}
            more = Greater(m, one)
            seen = Identity(m)
        }}>
    }}""")
    assert_matches_onnxruntime(proto, [27], [2])


def test_scan_supports_axes_and_reverse_directions():
    proto = parse_text_model("""(float[b] start, float[b, t] x, float[t, b] z) => (last, all) {
        last, all = Scan(start, x, z) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = g (float[b] s, float[b] p, float[b] q) => (float[b] n, float[b] o) { o = Mul(s, p) n = Add(o, q) }>
    }""")
    assert_matches_onnxruntime(
        proto,
        [generate_floats(2), generate_floats(2, 5), generate_floats(5, 2)],
        [generate_floats(3), generate_floats(3, 1), generate_floats(1, 3)],
    )


APPEND_LOOP = """(float[n, 2] x, int64 count) => (y) <int64 three = {3}, bool yes = {1}, int64[1] zero = {0}> {
    empty = SequenceEmpty()
    all = Loop(%s, yes, empty) <body = g (int64 i, bool c, seq(float[?, 2]) s) => (bool more, seq(float[?, 2]) t) {
        more = Identity(c)
        %s
        t = SequenceInsert(s, item)
    }>
    y = ConcatFromSequence<axis = 0>(all)
}"""


def test_dynamic_loop_appends_to_sequence():
    proto = parse_text_model(APPEND_LOOP % ("count", "f = Cast<to = 1>(i) item = Add(x, f)"))
    assert_matches_onnxruntime(proto, [generate_floats(3, 2), 4], [generate_floats(1, 2), 1])


def test_static_loop_appends_tensors_of_different_shapes():
    proto = parse_text_model(APPEND_LOOP % ("three", "end = Unsqueeze(i, zero) item = Slice(x, zero, end)"))
    assert_matches_onnxruntime(proto, [generate_floats(5, 2), 0])


def test_dynamic_loop_appends_tensors_of_different_shapes():
    proto = parse_text_model(APPEND_LOOP % ("count", "end = Unsqueeze(i, zero) item = Slice(x, zero, end)"))
    assert_matches_onnxruntime(
        proto, [generate_floats(5, 2), 4], [generate_floats(2, 2), 5], [generate_floats(3, 2), 1]
    )


def test_traced_repeat_interleave_matches_onnxruntime():
    proto = parse_text_model("""(float[n, 2] x, int64[n] repeats) => (y) <int64[1] two = {2}, bool yes = {1}> {
        count = Shape(repeats)
        ones = ConstantOfShape<value = int64[1] {1}>(count)
        rows = SplitToSequence(x, ones)
        times = SplitToSequence(repeats, ones)
        none = SequenceEmpty()
        all = Loop(count, yes, none) <body = g (int64 i, bool go, seq(float[]) s) => (bool again, seq(float[]) t) {
            again = Identity(go)
            row = SequenceAt(rows, i)
            time = SequenceAt(times, i)
            shape = Concat<axis = 0>(time, two)
            repeated = Expand(row, shape)
            t = SequenceInsert(s, repeated)
        }>
        y = ConcatFromSequence<axis = 0>(all)
    }""")
    assert_matches_onnxruntime(
        proto, [generate_floats(3, 2), make_int64_array(2, 1, 4)], [generate_floats(1, 2), make_int64_array(3)]
    )


RAGGED = """(float[2, n] x, int64[parts] lengths, int64 at) => (y, count, whole) {
    pieces = SplitToSequence<axis = 1>(x, lengths)
    more = SequenceInsert(pieces, x)
    y = SequenceAt(more, at)
    count = SequenceLength(more)
    whole = ConcatFromSequence<axis = -1>(more)
}"""


def test_split_to_sequence_supports_dynamic_part_count():
    runs = [[generate_floats(2, 6), make_int64_array(1, 0, 5), position] for position in (0, 1, -2, 3)]
    assert_matches_onnxruntime(parse_text_model(RAGGED), *runs, [generate_floats(2, 4), make_int64_array(4), 0])


@pytest.mark.parametrize(
    ("lengths", "position"), [((1, 4), 0), ((-1, 7), 1), ((2, 4), 3), ((2**63 - 1, 2**63 - 1, 8), 2)]
)
def test_ragged_sequence_rejects_invalid_lengths_and_positions(lengths, position):
    with pytest.raises(GraphkilnError, match="Sequence"):
        run_graphkiln(
            parse_text_model(RAGGED), x=generate_floats(2, 6), lengths=make_int64_array(*lengths), at=np.array(position)
        )


def test_sequence_insert_erase_and_map_match_onnxruntime():
    proto = parse_text_model("""(float[n, 6] x, int64 at) => (y, z, length)
        <int64[3] parts = {1, 2, 3}, int64 back = {-2}> {
        a = SplitToSequence<axis = 1>(x, parts)
        b = SequenceInsert(a, x, back)
        c = SequenceErase(b)
        d = SequenceMap(c, x) <body = g (float[] p, float[] q) => (float[] r) { r = Concat<axis = 1>(q, p) }>
        y = ConcatFromSequence<axis = -1>(d)
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        z = SequenceAt(columns, at)
        length = SequenceLength(d)
    }""")
    assert_matches_onnxruntime(proto, [generate_floats(2, 6), 4], [generate_floats(3, 6), -1])


@pytest.mark.parametrize("keepdims", [0, 1])
def test_split_to_sequence_supports_dynamic_axis(keepdims):
    proto = parse_text_model(f"""(float[2, n] x) => (y, z, last, length) <int64 back = {{-1}}> {{
        s = SplitToSequence<axis = 1, keepdims = {keepdims}>(x)
        y = ConcatFromSequence<axis = 0>(s)
        z = ConcatFromSequence<axis = -1, new_axis = 1>(s)
        last = SequenceAt(s, back)
        length = SequenceLength(s)
    }}""")
    assert_matches_onnxruntime(proto, [generate_floats(2, 5)], [generate_floats(2, 1)])


def test_optional_element_depends_on_branch():
    proto = parse_text_model(f"""(int64[2] x, bool c) => (y) {{
        maybe = {format_if("c", "Optional(x)", "Optional<type: type_proto = int64[2]>()")}
        has = OptionalHasElement(maybe)
        y = {format_if("has", "OptionalGetElement(maybe)", "Neg(x)")}
    }}""")
    assert [run_graphkiln(proto, x=make_int64_array(1, 2), c=np.array(c))[0].tolist() for c in (True, False)] == [
        [1, 2],
        [-1, -2],
    ]


def test_sequence_propagates_through_deeply_nested_loops():
    body, depth = "s0 = SequenceInsert(a0, x)", 14
    for d in range(depth):
        body = f"s{d + 1} = Loop(n, , a{d + 1}) <body = b{d} (i{d}, c{d}, a{d}) => (c{d}, s{d}) {{ {body} }}>"
    nested = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> m (int64 n, float[2] x) => (y) '
        f"{{ a{depth} = SequenceEmpty() {body} y = ConcatFromSequence<axis = 0>(s{depth}) }}"
    )
    (y,) = interpret_graph(import_model(nested).graph, [np.array(1), np.float32([3, 4])])
    assert y.tolist() == [3, 4]
