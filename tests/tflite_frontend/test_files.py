"""Tests of tensor names, signatures, weight storage and invalid files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_frontend.model_builder import (
    SAME,
    SubgraphBuilder,
    assert_outputs_close,
    compare_with_litert,
    create_quantization,
    generate_integers,
    generate_normal,
    run_graphkiln,
)

import graphkiln
from graphkiln import GraphkilnError, frontends
from graphkiln.cli import main
from graphkiln.ir import Constant
from graphkiln.tools.common.baseline_runtimes import LOADERS
from graphkiln.tools.convert import convert

WEIGHTS = generate_normal(4, 3)


def build_dense_model(dynamic_axes=()):
    net = SubgraphBuilder()
    x, weights = (
        net.add_input(generate_normal(2, 3), dynamic_axes=dynamic_axes, name="x"),
        net.add_constant(WEIGHTS, name="weights"),
    )
    hidden = net.add_op(
        "FULLY_CONNECTED", x, weights, None, options="FullyConnected", out=net.add_tensor(name="hidden")
    )
    return net.set_outputs(net.add_op("TANH", hidden, out=net.add_tensor(name="y")))


def get_names(tensor_infos):
    return [info.name for info in tensor_infos]


def add_signature(net, key, inputs, outputs):
    tensor_maps = ([schema.TensorMapT(name, x.index) for name, x in tensors.items()] for tensors in (inputs, outputs))
    net.model.signatureDefs = [*(net.model.signatureDefs or ()), schema.SignatureDefT(*tensor_maps, key, net.index)]


@pytest.fixture
def signature_model_path(tmp_path):
    other = SubgraphBuilder()
    x = other.add_input(generate_normal(3))
    add_signature(other, "negate", {"x": x}, {"negative": (y := other.add_op("NEG", x))})
    net = other.set_outputs(y).add_subgraph()
    b, a = net.add_input(generate_normal(2)), net.add_input(generate_normal(2))
    difference, summed = net.add_op("SUB", a, b, options="Sub"), net.add_op("ADD", a, b, options="Add")
    add_signature(net, "serving_default", {"a": a, "b": b}, {"difference": difference, "total": summed})
    (path := tmp_path / "signed.tflite").write_bytes(net.set_outputs(summed, difference).serialize_model())
    return path


def test_default_signature_names_tensors_in_subgraph_order(signature_model_path):
    model, feed = graphkiln.load(signature_model_path), {"a": generate_normal(2), "b": generate_normal(2, seed=1)}
    assert (get_names(model.inputs), get_names(model.outputs)) == (["b", "a"], ["total", "difference"])
    expected = LOADERS["litert"](signature_model_path, 1)(feed)
    assert_outputs_close(model.run(feed).values(), [expected["total"], expected["difference"]])


def test_load_and_convert_select_named_signature(signature_model_path, tmp_path):
    convert(signature_model_path, tmp_path / "negate.kiln", signature="negate")
    for model in (graphkiln.load(signature_model_path, signature="negate"), graphkiln.load(tmp_path / "negate.kiln")):
        assert_outputs_close([model.run({"x": generate_normal(3)})["negative"]], [-generate_normal(3)])
    with pytest.raises(GraphkilnError, match=r"no signature 'encode': .*'negate', 'serving_default'"):
        graphkiln.load(signature_model_path, signature="encode")
    with pytest.raises(GraphkilnError, match="only TFLite models"):
        graphkiln.load(tmp_path / "negate.kiln", signature="negate")


def test_unnamed_and_duplicate_tensor_names_are_made_unique():
    net = SubgraphBuilder()
    a, b = (net.add_input(generate_normal(2, seed=seed), name="x") for seed in (0, 1))
    y = net.add_op("SUB", a, b, options="Sub", out=net.add_tensor(name=None))
    assert len(compare_with_litert(net, y, y, a, b)) == 4


def test_load_specializes_shapes_and_keeps_intermediate_tensors():
    model = graphkiln.load(build_dense_model(dynamic_axes=[0]).serialize_model(), shapes={"x": (5, 3)}, keep=["hidden"])
    assert [(info.name, info.shape) for info in model.outputs] == [("y", (5, 4)), ("hidden", (5, 4))]
    assert_outputs_close([model.run({"x": generate_normal(5, 3)})["hidden"]], [generate_normal(5, 3) @ WEIGHTS.T])


def test_unranked_input_takes_rank_from_shapes():
    net = SubgraphBuilder()
    content = net.set_outputs(net.add_op("NEG", net.add_input(generate_normal(), name="x"))).serialize_model()
    assert_outputs_close(
        run_graphkiln(content, [generate_normal(2, 3)], shapes={"x": (2, 3)}), [-generate_normal(2, 3)]
    )


def test_weights_share_memory_with_model_file():
    content = build_dense_model().serialize_model()
    (weights,) = (
        node.op.array for node in frontends.import_model(content).graph.nodes if isinstance(node.op, Constant)
    )
    assert np.shares_memory(weights, np.frombuffer(content, np.uint8))


def test_load_reads_buffers_appended_after_flatbuffer():
    net, offset = build_dense_model(), 4096
    net.model.buffers[1] = schema.BufferT(offset=offset, size=WEIGHTS.nbytes)
    content = net.serialize_model().ljust(offset, b"\0") + WEIGHTS.tobytes()
    assert_outputs_close(run_graphkiln(content, net.feed), [np.tanh(net.feed[0] @ WEIGHTS.T)])
    with pytest.raises(GraphkilnError, match="truncated"):
        graphkiln.load(content[:-1])


def test_load_reads_external_buffers(tmp_path):
    net = build_dense_model()
    net.graph.tensors[1].buffer, net.graph.tensors[1].externalBuffer = 0, 7
    net.model.externalBufferGroups = [schema.ExternalBufferGroupT(name) for name in ("unused", "weights.bin")]
    net.model.externalBuffers = [schema.ExternalBufferT(id=7, group=1, offset=8, length=WEIGHTS.nbytes)]
    (path := tmp_path / "model.tflite").write_bytes(net.serialize_model())
    with pytest.raises(GraphkilnError, match=r"tensor 'weights': external data 'weights\.bin' is missing"):
        graphkiln.load(path)
    (tmp_path / "weights.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    assert_outputs_close(run_graphkiln(path, net.feed), [np.tanh(net.feed[0] @ WEIGHTS.T)])


def test_error_lists_all_unsupported_operators():
    net = SubgraphBuilder()
    branch, x = net.add_subgraph(), net.add_input(generate_normal(2))
    branch.set_outputs(branch.add_op("LSH_PROJECTION", branch.add_input(generate_normal(2))))
    net.add_op("SKIP_GRAM", x)  # dead node
    x = net.add_op("ADD", net.add_op("Warp", net.add_op("Warp", x, custom=b""), custom=b""), custom=b"")
    x = net.add_op("IF", net.add_input(True), x, options="If", then_subgraph_index=1, else_subgraph_index=1)
    with pytest.raises(GraphkilnError) as error_info:
        graphkiln.load(net.set_outputs(x).serialize_model())
    assert str(error_info.value).endswith("not supported: 'ADD' (custom), 'Warp' (custom) in 2 nodes, LSH_PROJECTION")


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda net: setattr(net.model, "version", 2), "has TFLite schema 2"),
        (lambda net: setattr(net.model, "subgraphs", []), "corrupt.*index 0 is out of range for 0 subgraphs"),
        (lambda net: setattr(net.graph, "outputs", []), "has no outputs"),
        (lambda net: setattr(net.graph, "outputs", [-1]), r"corrupt.*tensor indices \[-1\] are out of range"),
        (lambda net: net.graph.operators.reverse(), "node 'y': tensor 'hidden' is used before it is defined"),
        (lambda net: setattr(net.graph.tensors[0], "type", schema.TensorType.STRING), "input 'x': tensor type string"),
        (lambda net: setattr(net.graph.tensors[1], "shape", [4, 4]), "tensor 'weights': .* has 12 elements"),
        (lambda net: setattr(net.graph.tensors[1], "buffer", 9), "corrupt.*index 9 is out of range for 2 buffers"),
        (lambda net: setattr(net.graph.operators[1], "inputs", []), "node 'y'"),
        (lambda net: setattr(net.model.operatorCodes[1], "builtinCode", 999), "builtin code 999"),
    ],
)
def test_error_identifies_invalid_field(corrupt_model, message):
    corrupt_model(net := build_dense_model())
    with pytest.raises(GraphkilnError, match=message):
        graphkiln.load(net.serialize_model())


def test_corrupt_file_raises_only_graphkiln_error():
    net = SubgraphBuilder()
    x = net.add_op(
        "DEQUANTIZE",
        net.add_input(generate_integers(1, 4, 4, 2, dtype=np.int8), create_quantization(0.1, 3), dynamic_axes=[0]),
    )
    x = net.add_op(
        "CONV_2D",
        x,
        generate_normal(2, 1, 1, 2),
        generate_normal(2),
        options="Conv2D",
        padding=SAME,
        stride_h=1,
        stride_w=2,
    )
    x = net.add_op("STRIDED_SLICE", x, [0, 1], [1, 3], [1, 1], options="StridedSlice", shrink_axis_mask=1)
    content, rng, rejected_count = (
        net.set_outputs(net.add_op("RESHAPE", x, [2, -1])).serialize_model(),
        np.random.default_rng(0),
        0,
    )
    corrupt_files = [content[:length] for length in range(8, len(content), 16)]
    for offset in range(8, len(content)):
        corrupt_files.append(content[:offset] + rng.bytes(1) + content[offset + 1 :])
    for corrupt_file in corrupt_files:
        try:
            frontends.import_model(corrupt_file)
        except GraphkilnError:
            rejected_count += 1
    assert len(corrupt_files) / 4 < rejected_count < len(corrupt_files)


def test_every_command_accepts_signature_flag(signature_model_path, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", x=generate_normal(3))

    def run_command(command, *arguments):
        assert main([command, str(signature_model_path), "--signature", "negate", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    assert "negative" in run_command("run", "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert "negative" in run_command("verify")
    assert "negative" in run_command("verify", "--against", "litert")
    assert "litert failed" not in run_command("bench", "--seconds", 0, "--against", "litert")
    assert "negative" in run_command("export", tmp_path / "library")
    assert "neg" in run_command("inspect", "--graph-after", "import")
    run_command("inspect", "--html", tmp_path / "page.html")
    assert "negative" in (tmp_path / "page.html").read_text()
    assert main(["verify", str(signature_model_path), "--signature", "negate", "--against", "openvino"]) == 1
    assert "signature='negate' requires against='litert'" in capsys.readouterr().err


def test_litert_baseline_resizes_dynamic_inputs_without_signature(tmp_path):
    (path := tmp_path / "dense.tflite").write_bytes(build_dense_model(dynamic_axes=[0]).serialize_model())
    run_baseline = LOADERS["litert"](path, 1)
    for x in (generate_normal(5, 3), generate_normal(1, 3)):
        assert_outputs_close([run_baseline({"x": x})["y"]], [np.tanh(x @ WEIGHTS.T)])
