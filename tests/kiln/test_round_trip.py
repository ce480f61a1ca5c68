"""Tests that writing a graph to a .kiln file and reading it back preserves its results."""

import importlib
import pkgutil

import numpy as np
import pytest
import safetensors
from onnx_frontend.node_cases import CASES, EXPECTED_FAILURES, convert_to_arrays
from onnx_frontend.test_control_flow import SQUEEZE_IF_SINGLE, count_ifs, format_if
from onnx_frontend.text_models import generate_floats, parse_text_model, run_onnxruntime
from passes.graph_builder import generate_random_inputs
from passes.random_graphs import generate_random_graph
from passes.support import build_graph, create_input, create_weights

import graphkiln
from graphkiln import GraphkilnError, ir, ops
from graphkiln.frontends import import_model
from graphkiln.ir import MatMul, Symbol, constant, interpret_graph
from graphkiln.passes import optimize
from graphkiln.serialization.schema import DTYPES, OP_SCHEMAS
from graphkiln.serialization.writer import write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.kiln"


def convert_model(proto, path, **options):
    write_model(optimize(import_model(proto, **options).graph)[0], path)
    return path


def assert_same_bits(actual, expected):
    assert [(x.dtype, x.shape, x.tobytes()) for x in actual] == [(x.dtype, x.shape, x.tobytes()) for x in expected]


def assert_round_trip(graph, path, feeds):
    write_model(graph, path)
    expected = interpret_graph(graph, feeds)
    static_shapes = {x.op.name: array.shape for x, array in zip(graph.inputs, feeds, strict=True)}
    for shapes in (None, static_shapes):
        copy = import_model(path, shapes=shapes).graph
        copy.verify_invariants()
        assert copy.output_names == graph.output_names
        for actual, reference in zip(interpret_graph(copy, feeds), expected, strict=True):
            assert actual.dtype == reference.dtype
            # NumPy sums in an order that depends on the memory layout.
            np.testing.assert_allclose(actual.astype(float), reference.astype(float), rtol=2e-3, atol=1e-4, strict=True)


def test_schema_covers_all_operations():
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    op_classes = [ir.Op]
    for op_class in op_classes:
        op_classes += op_class.__subclasses__()
    serializable = {
        op_class for op_class in op_classes if op_class.__module__.startswith(("graphkiln.ir.", "graphkiln.ops."))
    }
    bases = {base for op_class in op_classes for base in op_class.__bases__}
    special_cases = {ir.Input, ir.BindSymbol, ir.If, ir.Loop, ir.Result}
    assert serializable - bases - special_cases <= {entry.op_class for entry in OP_SCHEMAS.values()}, (
        "see serialization/schema.py"
    )


@pytest.mark.parametrize("seed", range(60))
def test_round_trip_preserves_random_graph(seed, path):
    graph = generate_random_graph(seed)
    assert_round_trip(optimize(graph)[0], path, generate_random_inputs(graph, seed, False))


_CONTROL_FLOW_PREFIXES = ("test_if", "test_loop", "test_scan", "test_nonzero", "test_unique", "test_range", "test_lstm")
_PASSING_CASES = sorted(CASES.keys() - EXPECTED_FAILURES.keys())


@pytest.mark.parametrize(
    "name", [name for n, name in enumerate(_PASSING_CASES) if n % 12 == 0 or name.startswith(_CONTROL_FLOW_PREFIXES)]
)
def test_round_trip_preserves_onnx_node_case(name, path):
    feeds = list(map(np.asarray, convert_to_arrays(CASES[name].data_sets[0][0])))
    assert_round_trip(optimize(import_model(CASES[name].model).graph)[0], path, feeds)


@pytest.mark.parametrize("name", DTYPES)
def test_round_trip_preserves_constant_bits(name, path):
    bits = np.arange(24, dtype=np.uint8).reshape(1, 3, 8) % (2 if name == "bool" else 256 - 1)
    array = bits.view(DTYPES[name])
    stored = [array, array.transpose(2, 0, 1), array[:, ::2], array[0, 0, 0, ...], array[:0]]
    write_model(build_graph(*map(constant, stored)), path)
    assert_same_bits(interpret_graph(import_model(path).graph, []), stored)


def test_writer_packs_floats_to_16_bits_only_if_lossless(path):
    exact = np.r_[np.arange(-2000, 2000) / 8, -0.0, np.inf, 2.0**-24].astype(np.float32)
    for last in (1, 2.0**-25, 2.0**16, 0.1):
        array = np.r_[exact, np.float32(last)]
        write_model(build_graph(constant(array)), path)
        assert_same_bits(interpret_graph(import_model(path).graph, []), [array])
        assert (path.stat().st_size < array.nbytes) == (last == 1)
    upper_halves = np.arange(2**16, dtype=np.uint32) << 16
    for lowest_bit in (0, 1):
        array = np.r_[upper_halves, np.uint32(lowest_bit)].view(np.float32)
        write_model(build_graph(constant(array)), path)
        assert_same_bits(interpret_graph(import_model(path).graph, []), [array])
        assert (path.stat().st_size < array.nbytes) == (not lowest_bit)


def test_writer_deduplicates_transposed_weights(path):
    table = create_weights(40, 50).op.array
    write_model(build_graph(MatMul()(MatMul()(create_input(2, 40), constant(table)), constant(table.T))), path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"graphkiln_format": "2"}
        assert file.keys() == ["0", "checksum", "model.json"]
        np.testing.assert_array_equal(file.get_tensor("0"), table)


def test_round_trip_preserves_dynamic_dimensions_and_origins(path):
    proto = parse_text_model("(float[n, m] x, float[k, 3] w) => (y) { [product] y = MatMul(x, w) }")
    loaded = graphkiln.load(convert_model(proto, path).read_bytes())
    assert [x.shape for x in (*loaded.inputs, *loaded.outputs)] == [("n", "m"), ("k", 3), ("n", 3)]
    assert "product" in loaded.kernels[-1].sources
    feeds = {"x": generate_floats(2, 5), "w": generate_floats(5, 3)}
    np.testing.assert_allclose(loaded.run(feeds)["y"], feeds["x"] @ feeds["w"], rtol=1e-5)
    with pytest.raises(GraphkilnError, match="'product': cannot multiply a matrix of 4 columns by one of 5 rows"):
        loaded.run(feeds | {"x": generate_floats(2, 4)})
    with pytest.raises(GraphkilnError, match="'product': cannot multiply a matrix of 4 columns by one of 5 rows"):
        graphkiln.load(path, shapes={"x": (2, 4), "w": (5, 3)})


def test_writer_stores_symbol_bounds_as_guards(path):
    write_model(build_graph(-create_input(Symbol("n", 2, 4))), path)
    for size in (1, 5):
        with pytest.raises(GraphkilnError, match=f"dimension {size} is out of range"):
            interpret_graph(import_model(path).graph, [generate_floats(size)])


def test_round_trip_keeps_same_named_axes_independent(path):
    proto = parse_text_model("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    feeds = {"a": generate_floats(2), "b": generate_floats(3)}
    for shapes in (None, {"a": (2,), "b": (3,)}):
        loaded = graphkiln.load(convert_model(proto, path), shapes=shapes)
        assert_same_bits(loaded.run(feeds).values(), run_onnxruntime(proto, feeds))
    assert [x.shape for x in graphkiln.load(path).inputs] == [("n",), ("n",)]


def test_static_shapes_fold_branches(path):
    rest = f"b = Softmax(a) c = {format_if('single', 'Unsqueeze(b, one)', 'Identity(b)')} y = Add(c, x)"
    proto = parse_text_model(SQUEEZE_IF_SINGLE % rest)
    assert count_ifs(import_model(convert_model(proto, path)).graph) == 1
    for x in (generate_floats(3, 1), generate_floats(3, 4)):
        graph = import_model(path, shapes={"x": x.shape}).graph
        assert count_ifs(graph) == 0
        np.testing.assert_allclose(interpret_graph(graph, [x]), run_onnxruntime(proto, {"x": x}), rtol=1e-5)


def test_static_shapes_turn_invalid_branch_into_guard(path):
    proto = parse_text_model(f"(float[n, m] x, bool c) => (y) {{ y = {format_if('c', 'MatMul(x, x)', 'Neg(x)')} }}")
    graph = import_model(convert_model(proto, path), shapes={"x": (2, 3)}).graph
    assert_same_bits(interpret_graph(graph, [generate_floats(2, 3), np.array(False)]), [-generate_floats(2, 3)])
    with pytest.raises(GraphkilnError, match="a branch that cannot run"):
        interpret_graph(graph, [generate_floats(2, 3), np.array(True)])


def test_keep_accepts_only_tensors_kept_by_conversion(path):
    proto = parse_text_model("(float[n] x) => (y) { a = Relu(x) b = Neg(a) y = Exp(b) }")
    outputs = graphkiln.load(convert_model(proto, path, keep=["a"]), keep=["a", "x"]).run({"x": generate_floats(4)})
    assert list(outputs) == ["y", "a", "x"]
    assert_same_bits([outputs["a"], outputs["x"]], [np.maximum(generate_floats(4), 0), generate_floats(4)])
    with pytest.raises(GraphkilnError, match=r"cannot keep 'b'.*conversion kept"):
        graphkiln.load(path, keep=["b"])
