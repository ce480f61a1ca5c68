"""Tests that symbolic dimensions stay simple through the shape arithmetic of exporters."""

from onnx_frontend.text_models import assert_matches_onnxruntime, generate_floats, parse_text_model

from graphkiln.frontends import import_model

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}, int64[1] nine = {9}"


def test_recomputed_conv_output_dimension_equals_inferred_dimension():
    proto = parse_text_model(f"""(float[1, 1, n] x) => (y) <{CONSTANTS}, float[1, 1, 3] w = {{1, 2, 3}}> {{
        a = Conv<strides = [4], pads = [1, 1]>(x, w)
        n = Shape<start = 2>(x)
        less = Sub(n, one)
        steps = Div(less, four)
        count = Add(steps, one)
        y = Reshape(a, count)
    }}""")
    graph = import_model(proto).graph
    assert graph.outputs[0].shape == graph.outputs[0].inputs[0].shape[2:]
    assert_matches_onnxruntime(proto, [generate_floats(1, 1, 1)], [generate_floats(1, 1, 9)])


def test_padding_to_multiple_folds_to_dimension():
    proto = parse_text_model(f"""(float[n] x) => (y) <{CONSTANTS}> {{
        n = Shape(x)
        remainder = Mod(n, four)
        deficit = Sub(four, remainder)
        extra = Mod(deficit, four)
        pads = Concat<axis = 0>(zero, extra)
        y = Pad(x, pads)
    }}""")
    graph = import_model(proto).graph
    assert not graph.definers
    assert graph.outputs[0].size % 4 == 0
    assert_matches_onnxruntime(proto, *([generate_floats(n)] for n in (1, 4, 6)))


def test_constant_elements_of_data_dependent_operand_stay_static():
    proto = parse_text_model(f"""(float[n, 8] x, int64[1] extra) => (y)
    <{CONSTANTS}, int64[2] square = {{2, 2}}, int64[1] flat = {{-1}}> {{
        pairs = Concat<axis = 0>(one, extra, zero, two)
        table = Reshape(pairs, square)
        sides = Transpose(table)
        pads = Reshape(sides, flat)
        y = Pad(x, pads)
    }}""")
    assert import_model(proto).graph.outputs[0].shape[1] == 10
    assert_matches_onnxruntime(proto, [generate_floats(2, 8), [3]])


def test_nested_dimension_expressions_stay_bounded():
    layers = "".join(
        f"""n{k} = Shape(x{k}) less{k} = Sub(n{k}, nine) end{k} = Div(less{k}, two)
            head{k} = Slice(x{k}, one, end{k}) x{k + 1} = Concat<axis = 0>(head{k}, x0) """
        for k in range(12)
    )
    proto = parse_text_model(f"(float[n] x0) => (x12) <{CONSTANTS}> {{ {layers} }}")
    assert len(repr(import_model(proto).graph.outputs[0].size)) < 1000
    assert_matches_onnxruntime(proto, *([generate_floats(n)] for n in (0, 3, 8, 50)))
