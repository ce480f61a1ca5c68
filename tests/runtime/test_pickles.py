"""A loaded model keeps no reference to its source, and its pickle runs on any CPU with the required features."""

import gc
import io
import pickle
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx_frontend.text_models import generate_floats, parse_text_model
from runtime.models import assert_matches_reference, create_mlp

import graphkiln
from graphkiln import GraphkilnError, backend, compiler, loader
from graphkiln.rewrite import capture, match, rule
from graphkiln.runtime import model as model_module
from graphkiln.runtime.cache import digests

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def forbid_compile(monkeypatch):
    return lambda: monkeypatch.setattr(compiler, "compile_graph", lambda *_, **__: pytest.fail("compiled"))


@pytest.fixture
def change_version(monkeypatch):
    def patch_digests():
        monkeypatch.setattr(digests, "compute_package_digest", lambda: "another version")
        monkeypatch.setattr(digests, "compute_toolchain_digest", lambda: "another toolchain")

    return patch_digests


@pytest.mark.parametrize("create", [graphkiln.load, graphkiln.InferenceSession])
def test_model_keeps_no_reference_to_bytes(create):
    content = create_mlp()[0].SerializeToString()
    reference_count = sys.getrefcount(content)
    models = [create(content) for _ in ("compiled", "cached")]
    gc.collect()
    assert sys.getrefcount(content) == reference_count
    assert all(content not in pickle.dumps(each) for each in models)


@pytest.mark.parametrize("create", [graphkiln.load, backend.prepare])
def test_model_keeps_no_reference_to_proto(create):
    proto, reference = create_mlp()
    reference_count = sys.getrefcount(proto)
    loaded = create(proto)
    gc.collect()
    assert sys.getrefcount(proto) == reference_count
    assert_matches_reference(getattr(loaded, "model", loaded), reference)


def test_model_needs_no_file_and_never_compiles(save_model, tmp_path, forbid_compile):
    proto, reference = create_mlp()
    loaded = graphkiln.load(path := save_model(proto, save_as_external_data=True, location="weights.bin"))
    gc.collect()
    assert "weights.bin" not in Path("/proc/self/maps").read_text()
    path.unlink()
    (tmp_path / "weights.bin").write_bytes(b"")
    forbid_compile()
    x = generate_floats(5, 64)
    x[2, 3] = np.nan
    assert loaded.profile({"x": x}, 1)
    assert loaded.trace({"x": x}).events
    np.testing.assert_allclose(np.delete(loaded.run({"x": x})["y"], 2, 0), np.delete(reference(x), 2, 0), atol=1e-4)


def test_pickle_runs_on_another_cpu_with_its_features(monkeypatch, forbid_compile):
    proto, reference = create_mlp()
    pickled = pickle.dumps(graphkiln.load(proto))
    monkeypatch.setattr(digests, "compute_toolchain_digest", lambda: "another CPU")
    # Generated code uses none of these, so their absence must not matter.
    unused = dict.fromkeys(("sse4a", "sha", "clzero", "rdpid", "aes", "amx-tile"), False)
    features = llvm.get_host_cpu_features() | unused
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    forbid_compile()
    assert_matches_reference(pickle.loads(pickled), reference)


def test_pickle_without_file_names_missing_features(monkeypatch):
    pickled = pickle.dumps(graphkiln.load(create_mlp()[0]))
    monkeypatch.setattr(digests, "compute_toolchain_digest", lambda: "another CPU")
    monkeypatch.setattr(model_module, "detect_host_features", frozenset)
    with pytest.raises(GraphkilnError, match=r"needs .*(sse3|neon).*, which this CPU lacks, and cannot be recompiled"):
        pickle.loads(pickled)


@rule(match("neg", capture("x")))
def drop_sign(x):
    return x


def test_pickle_from_another_version_is_recompiled_with_its_rules(save_model, change_version):
    pickled = pickle.dumps(
        graphkiln.load(save_model(parse_text_model("(float[1] x) => (y) { y = Neg(x) }")), rules=[drop_sign])
    )
    change_version()
    assert pickle.loads(pickled).run({"x": [3]})["y"] == 3


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_pickle_is_not_recompiled_from_modified_file(save_model, tmp_path, change_version, name):
    proto, reference = create_mlp()
    pickled = pickle.dumps(graphkiln.load(save_model(proto, save_as_external_data=True, location="weights.bin")))
    change_version()
    assert_matches_reference(pickle.loads(pickled), reference)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[::-1])
    with pytest.raises(GraphkilnError, match=r"another version of graphkiln.*modified or deleted"):
        pickle.loads(pickled)


def test_pickle_refers_to_one_graphkiln_global(save_model):
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(graphkiln.load(save_model(create_mlp()[0]), rules=[drop_sign])))).load()
    assert {name for name in names if not name.startswith("numpy")} == {"graphkiln.runtime.model._unpickle_model"}


def test_pickle_is_recompiled_after_class_is_renamed(save_model, change_version):
    proto, reference = create_mlp()
    pickled = pickle.dumps(graphkiln.load(save_model(proto)))
    change_version()
    assert b"TensorInfo" in pickled
    assert_matches_reference(pickle.loads(pickled.replace(b"TensorInfo", b"RenamedOne")), reference)


@pytest.mark.parametrize("replacement", [None, lambda path: None], ids=["renamed", "other signature"])
def test_pickle_is_rejected_after_recompile_function_changes(save_model, change_version, monkeypatch, replacement):
    pickled = pickle.dumps(graphkiln.load(save_model(create_mlp()[0])))
    change_version()
    monkeypatch.delattr(loader, "recompile_file")
    if replacement:
        monkeypatch.setattr(loader, "recompile_file", replacement, raising=False)
    with pytest.raises(GraphkilnError, match=r"another version of graphkiln.*cannot be recompiled"):
        pickle.loads(pickled)


def test_model_with_unpicklable_rule_is_pickled(save_model):
    rules = [rule(match("neg", capture("x")), "local")(lambda x: x)]
    pickled = pickle.dumps(
        graphkiln.load(save_model(parse_text_model("(float[1] x) => (y) { y = Neg(x) }")), rules=rules)
    )
    assert pickle.loads(pickled).run({"x": [3]})["y"] == 3


def test_pickle_from_version_0_1_0_is_rejected():
    with pytest.raises(GraphkilnError, match=r"pickled by graphkiln 0\.1\.0"):
        pickle.loads(b"cgraphkiln.runtime.model\n_unpickled\n.")
