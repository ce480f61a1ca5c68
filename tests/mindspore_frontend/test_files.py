"""Tests of unsupported files, corrupt files and external data."""

import contextlib

import numpy as np
import pytest
from mindspore_frontend.cases import assert_outputs_close, interpret_model, load_case
from mindspore_frontend.write_ms import assemble_model, create_node, encode_model, generate_input, generate_normal

from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.frontends.mindspore.mindir.schema import Model

MINDIR_CASE = "classifier.2_10.mindir"


def build_scale_model():
    return assemble_model([create_node("ScaleFusion", generate_input(2, 3), generate_normal(3), axis=1)])


@pytest.mark.parametrize("magic", [0x7F3A5ED8, 0x7F3A5ED9, 0x7F3A5EDA])
def test_import_rejects_encrypted_file(magic):
    with pytest.raises(GraphkilnError, match="an encrypted MindSpore model"):
        import_model(magic.to_bytes(4, "little") + bytes(range(100)))


@pytest.mark.parametrize("signature", [b"MSL1", None])
def test_import_rejects_lite_1_0_schema(signature):
    with pytest.raises(GraphkilnError, match=r"the schema of MindSpore Lite 1\.0"):
        import_model(encode_model(build_scale_model()[0] | {"version": "MindSpore Lite 1.0.0"}, signature))


def test_import_rejects_obfuscated_file():
    with pytest.raises(GraphkilnError, match="obfuscated"):
        import_model(encode_model(build_scale_model()[0] | {"obfuscated": True}))


def test_error_names_unsupported_compression():
    with pytest.raises(GraphkilnError, match="tensor 'weight0': weight compression FSE is not"):
        import_model(load_case("table_fse.ms").model)
    record = build_scale_model()[0]
    record["tensors"][1]["huffman"] = True
    with pytest.raises(GraphkilnError, match="compression Huffman"):
        import_model(encode_model(record))
    model = Model.FromString(load_case(MINDIR_CASE).model)
    model.graph.parameters[0].compression = 2
    with pytest.raises(GraphkilnError, match="compression SPARSE"):
        import_model(model.SerializeToString())


def test_error_lists_all_unsupported_operators():
    record, _ = assemble_model(
        [
            create_node("Mfcc", generate_input(2)),
            create_node("Adam", generate_input(2)),
            create_node("Adam", generate_input(2)),
            create_node("Custom", generate_input(2), type="Own"),
        ]
    )
    with pytest.raises(GraphkilnError, match=r"not supported: Adam in 2 nodes, Custom 'Own', Mfcc$"):
        import_model(encode_model(record))
    model = Model.FromString(load_case(MINDIR_CASE).model)
    for primitive in model.primitives:
        primitive.op_type = {b"ReLU": b"Zeta", b"MaxPool": b"Betainc"}.get(primitive.op_type, primitive.op_type)
    with pytest.raises(GraphkilnError, match=r"not supported: Betainc, Zeta$"):
        import_model(model.SerializeToString())


def test_mindir_import_rejects_declared_shape_mismatch():
    model = Model.FromString(load_case(MINDIR_CASE).model)
    pool = next(node for node in model.graph.nodes if b"MaxPool" in node.op_type)
    pool.attributes[0].tensors[0].dims[-1] += 1
    with pytest.raises(GraphkilnError, match=r"MaxPool-op0.* does not match the declared shape \(2, 8, 3, 3\)"):
        import_model(model.SerializeToString())


def test_shape_assertion_is_checked_at_run_time():
    model, inputs, outputs = load_case("assertion.2_10.mindir")
    assert_outputs_close(interpret_model(model, inputs), outputs)
    with pytest.raises(GraphkilnError, match="ValueError: too short"):
        interpret_model(model, [inputs[0][:1]])
    with pytest.raises(GraphkilnError, match="ValueError: too short"):
        import_model(model, shapes={"x": (1, 3)})


def test_mindir_import_reads_external_data(tmp_path):
    content, inputs, outputs = load_case(MINDIR_CASE)
    model, data = Model.FromString(content), bytes(64)
    for tensor in model.graph.parameters:
        tensor.external.location, tensor.external.offset, tensor.external.length = (
            b"data_0",
            len(data),
            len(tensor.data),
        )
        data += tensor.data
        tensor.ClearField("data")
    (path := tmp_path / "net_graph.mindir").write_bytes(model.SerializeToString())
    with pytest.raises(GraphkilnError, match="'data_0' is missing"):
        import_model(path)
    (tmp_path / "data_0").write_bytes(data)
    assert_outputs_close(interpret_model(path, inputs), outputs)
    assert [file.name for file in import_model(path).external_files] == ["data_0"]


def test_lite_import_reads_external_data(tmp_path):
    record, inputs = build_scale_model()
    data = record["tensors"][1].pop("data")
    record["tensors"][1]["external"] = [{"location": "net.msw", "offset": 4, "length": len(data)}]
    (tmp_path / "net.msw").write_bytes(bytes(4) + data.tobytes())
    (tmp_path / "net.ms").write_bytes(encode_model(record))
    assert_outputs_close(interpret_model(tmp_path / "net.ms", inputs), [inputs[0] * data.view(np.float32)])


@pytest.mark.parametrize("name", ["classifier_int8.ms", MINDIR_CASE])
def test_import_rejects_truncated_file(name):
    model = load_case(name).model
    for length in range(0, len(model) - 64, len(model) // 40):
        with pytest.raises(GraphkilnError):
            import_model(model[:length])


@pytest.mark.parametrize("name", ["packed_int8.ms", "lstm.ms", "movement.ms", MINDIR_CASE, "branches.2_10.mindir"])
def test_corrupt_file_raises_only_graphkiln_error(name):
    model, rng = np.frombuffer(load_case(name).model, np.uint8), np.random.default_rng(0)
    imported_count = 0
    for _ in range(100):
        corrupted = model.copy()
        corrupted[rng.integers(len(model), size=3)] = rng.choice([0, 1, 2, 127, 128, 255], 3)
        with contextlib.suppress(GraphkilnError):
            imported_count += bool(import_model(corrupted.tobytes()))
    assert imported_count < 100


def test_call_of_tensor_is_rejected():
    model = Model.FromString(load_case(MINDIR_CASE).model)
    model.graph.nodes[-1].op_type = b"REF::" + model.graph.inputs[0].name
    with pytest.raises(GraphkilnError, match="expected a function"):
        import_model(model.SerializeToString())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outputs": []}, r"outputs=\[\] non-empty"),
        ({"inputs": [0, 0]}, r"inputs=\[0 0\] must be distinct"),
        ({"outputs": [7]}, "tensor index 7 is out of range for 3 tensors"),
        ({"subgraphs": [{"nodes": [4]}]}, "node 4 is missing"),
    ],
)
def test_lite_import_rejects_invalid_indices(fields, message):
    with pytest.raises(GraphkilnError, match=message):
        import_model(encode_model(build_scale_model()[0] | fields))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (create_node("CumSum", generate_input(2, 3), [0, 1]), r"'axis': expected exactly 1 integer, got \[0, 1\]"),
        (create_node("Cast", generate_input(2), [99]), "'dtype': MindSpore TypeId 99 is not supported"),
        (create_node("Eltwise", generate_input(2), mode=5), "mode=5 is not supported, expected one of Mul, Add"),
    ],
)
def test_error_names_invalid_attribute_and_value(node, message):
    with pytest.raises(GraphkilnError, match=message):
        import_model(encode_model(assemble_model([node])[0]))
