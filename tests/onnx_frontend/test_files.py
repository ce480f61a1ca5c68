"""Tests of valid and corrupt ONNX model files, and of external data."""

import contextlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_frontend.text_models import generate_floats, parse_text_model, run_graphkiln

from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import Constant

WEIGHT = generate_floats(64, 32)
X = generate_floats(3, 64)


def create_matmul_model():
    proto = parse_text_model("(float[n, 64] x) => (y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return proto


def save_external_data_model(directory, location="weights.bin", **entries):
    """Write a model to `directory` whose weight refers to `location`, with the additional external data `entries`.

    The data file is not written.
    """
    proto = create_matmul_model()
    (weight,) = proto.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.onnx").write_bytes(proto.SerializeToString())
    return directory / "model.onnx"


def assert_computes_matmul(source):
    np.testing.assert_allclose(run_graphkiln(source, x=X)[0], X @ WEIGHT, atol=1e-4)


def get_weight(imported):
    return next(node.op.array for node in imported.graph.nodes if isinstance(node.op, Constant))


def test_load_accepts_path_bytes_and_proto(tmp_path):
    path = tmp_path / "mon modèle.onnx"
    onnx.save(create_matmul_model(), path)
    for source in (path, str(path), path.read_bytes(), create_matmul_model()):
        assert_computes_matmul(source)


@pytest.mark.parametrize("offset", [0, 3, 4096])
def test_external_data_is_read_at_offset(tmp_path, offset):
    path = save_external_data_model(tmp_path / "déjà vu", "data/poids à part.bin", offset=offset, length=WEIGHT.nbytes)
    (path.parent / "data").mkdir()
    (path.parent / "data/poids à part.bin").write_bytes(bytes(offset) + WEIGHT.tobytes() + b"more")
    assert import_model(path).external_files == (Path("data/poids à part.bin"),)
    assert_computes_matmul(path)


def test_external_data_is_memory_mapped_beyond_2_gib(tmp_path):
    path = save_external_data_model(tmp_path, offset=3 << 30)
    with (tmp_path / "weights.bin").open("wb", buffering=0) as file:
        file.seek(3 << 30)
        file.write(WEIGHT.tobytes())
        weight = get_weight(import_model(path))
        np.testing.assert_array_equal(weight, WEIGHT)
        file.seek(3 << 30)
        file.write(np.float32(7).tobytes())
    assert weight[0, 0] == 7


def test_external_data_resolves_in_hugging_face_cache(tmp_path):
    save_external_data_model(tmp_path / "blobs").rename(tmp_path / "blobs/1f")
    WEIGHT.tofile(tmp_path / "blobs/2e")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1f")
    (snapshot / "weights.bin").symlink_to("../../blobs/2e")
    assert_computes_matmul(snapshot / "model.onnx")


@pytest.mark.parametrize("reference_kind", ["relative", "absolute", "link"])
def test_external_data_outside_model_directory_is_rejected(tmp_path, reference_kind):
    WEIGHT.tofile(outside := tmp_path / "outside.bin")
    path = save_external_data_model(
        tmp_path / "model", {"relative": "../outside.bin", "absolute": outside, "link": "link"}[reference_kind]
    )
    (path.parent / "link").symlink_to(outside)
    with pytest.raises(GraphkilnError, match="outside the model directory"):
        import_model(path)


@pytest.mark.parametrize(
    ("entries", "size", "message"),
    [
        ({}, None, "'weights.bin' is missing"),
        ({"length": WEIGHT.nbytes}, 100, "truncated"),
        ({}, 0, "expected 8192 bytes of data, got 0"),
        ({"offset": -4}, 9000, "truncated"),
        ({"offset": "soon"}, 9000, "corrupt"),
    ],
)
def test_invalid_external_data_is_rejected(tmp_path, entries, size, message):
    path = save_external_data_model(tmp_path, **entries)
    if size is not None:
        (tmp_path / "weights.bin").write_bytes(bytes(size))
    with pytest.raises(GraphkilnError, match=f"tensor 'w'.*{message}"):
        import_model(path)


def test_external_data_requires_model_path(tmp_path):
    with pytest.raises(GraphkilnError, match="loaded by its path"):
        import_model(save_external_data_model(tmp_path).read_bytes())


def test_import_ignores_initializer_inputs_and_stale_value_info():
    proto = create_matmul_model()
    proto.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, WEIGHT.shape))
    proto.graph.value_info.append(helper.make_tensor_value_info("y", TensorProto.INT8, [7]))
    assert [x.op.name for x in import_model(proto).graph.inputs] == ["x"]
    assert_computes_matmul(proto)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer_is_densified(indices):
    proto = parse_text_model("(float[2, 3] x) => (y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([4, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    np.testing.assert_array_equal(get_weight(import_model(proto)), [[0, 4, 0], [0, 0, 9]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (create_matmul_model().SerializeToString()[:5000], "truncated"),
    ],
    ids=["empty", "lfs", "zip", "html", "truncated"],
)
def test_error_identifies_other_file_formats(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(GraphkilnError, match=rf"m\.onnx.*{message}"):
        import_model(tmp_path / "m.onnx")


def test_import_rejects_unreadable_source(tmp_path):
    for source, message in [(tmp_path / "none.onnx", "cannot read"), (tmp_path, "cannot read"), (3, "path, bytes")]:
        with pytest.raises(GraphkilnError, match=message):
            import_model(source)


def test_mutated_file_is_imported_or_rejected():
    content = parse_text_model("""(float[n, 2, 6, 6] x, bool c) => (y)
        <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] s = {0, -1}> {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)
        b = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER">(a)
        d = Reshape(b, s)
        e, f = Split<axis = 1, num_outputs = 2>(d)
        y = If(c) <then_branch = t () => (g) { g = Softmax(e) },
                   else_branch = u () => (h) { h = Concat<axis = 0>(e, f) }>
    }""").SerializeToString()
    rng, accepted_count = np.random.default_rng(0), 0
    for _ in range(3000):
        corrupt = bytearray(content)
        corrupt[rng.integers(len(content))] = rng.integers(256)
        with contextlib.suppress(GraphkilnError):
            import_model(bytes(corrupt)).graph.verify_invariants()
            accepted_count += 1
    assert 0 < accepted_count < 3000
