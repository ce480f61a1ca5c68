"""Tests of ``hf:`` sources, with the real huggingface_hub client and a server on loopback."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from runtime.models import assert_matches_reference, create_mlp

import graphkiln

COMMIT = "0123456789" * 4
#: Replaces only the Xet transfer, by a plain GET. The client creates its own cache layout.
SCRIPT_PRELUDE = """
import sys, urllib.request
from huggingface_hub import file_download
import graphkiln, graphkiln.cli, graphkiln.hub

def download_over_http(*, incomplete_path, xet_file_data, **_):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    incomplete_path.write_bytes(opener.open(xet_file_data.refresh_route).read())

file_download.xet_get = download_over_http
"""
RESOLVE_SOURCES = "for name in sys.argv[1:]: print(graphkiln.hub.resolve_source(name))"
RUN_COMMAND = "sys.exit(graphkiln.cli.main(sys.argv[1:]))"


@pytest.fixture
def hub_server(tmp_path):
    """Serve `tmp_path`/REPO/FILE at any revision, and record each metadata request as (repository, file, revision).

    Files with a suffix in `xet_suffixes` are announced as Xet files. The client reads its endpoint on import, so
    `run_script` starts it in a subprocess.
    """
    pytest.importorskip("huggingface_hub", minversion="2.9")
    state = SimpleNamespace(requests=[], xet_suffixes=(".onnx", ".bin"))

    class Handler(BaseHTTPRequestHandler):
        def send_file(self):
            if "/resolve/" not in self.path:
                return self.send_error(404)
            _, owner, repository, _, revision, name = self.path.split("/", 5)
            if self.command == "HEAD":
                state.requests.append((f"{owner}/{repository}", name, unquote(revision)))
            if not (path := tmp_path / repository / name).is_file():
                return self.send_error(404)
            content = path.read_bytes()
            digest = hashlib.sha256(content).hexdigest()
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digest}"', "Content-Length": len(content)}
            if name.endswith(state.xet_suffixes):
                headers |= {"X-Xet-Hash": digest[::-1], "X-Xet-Refresh-Route": endpoint + self.path}
            self.send_response(200)
            for key, value in headers.items():
                self.send_header(key, value)
            self.end_headers()
            return self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD = send_file  # noqa: N815 - the method names that http.server dispatches to

    def run_script(script, *arguments, status=0):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", SCRIPT_PRELUDE + script, *arguments]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert process.returncode == status, process.stderr
        return process.stderr if status else process.stdout

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint, state.run_script = f"http://127.0.0.1:{server.server_port}", run_script
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield state
        server.shutdown()


@pytest.fixture
def served_model_path(tmp_path):
    """Return the path that the server provides as ``hf:someone/digits/onnx/model.onnx``."""
    (directory := tmp_path / "digits" / "onnx").mkdir(parents=True)
    return directory / "model.onnx"


def save_mlp(directory, factor=1.0):
    """Save an MLP with weights scaled by `factor` as external data in `directory`, and return its NumPy reference."""
    proto, reference = create_mlp(factor=factor)
    directory.mkdir(parents=True)
    onnx.save(proto, directory / "model.onnx", save_as_external_data=True, location="weights.bin")
    return reference


def test_load_downloads_external_data_from_same_commit(hub_server, served_model_path, digits_path, digits_input_path):
    onnx.save(onnx.load(digits_path), served_model_path, save_as_external_data=True, location="weights.bin")
    script = """
import numpy as np
print(graphkiln.load(sys.argv[1]).run(dict(np.load(sys.argv[2])))["probabilities"].argmax(axis=1).tolist())
"""
    stdout = hub_server.run_script(script, "hf:someone/digits@v2/onnx/model.onnx", digits_input_path)
    assert stdout == f"{list(range(10))}\n"
    expected = [("someone/digits", "onnx/model.onnx", "v2"), ("someone/digits", "onnx/weights.bin", COMMIT)]
    assert hub_server.requests == expected


def test_command_requests_model_once(hub_server, served_model_path, digits_path):
    shutil.copy(digits_path, served_model_path)
    assert "passed" in hub_server.run_script(RUN_COMMAND, "verify", "hf:someone/digits/onnx/model.onnx")
    assert hub_server.requests == [("someone/digits", "onnx/model.onnx", "main")]


def test_external_data_outside_model_directory_is_not_requested(hub_server, served_model_path, digits_path):
    model = onnx.load(digits_path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../elsewhere.bin")
    served_model_path.write_bytes(model.SerializeToString())
    assert "outside" in hub_server.run_script(RUN_COMMAND, "inspect", "hf:someone/digits/onnx/model.onnx", status=1)
    assert len(hub_server.requests) == 1


def test_download_error_names_file(hub_server):
    stderr = hub_server.run_script(RUN_COMMAND, "inspect", "hf:someone/digits/absent.onnx", status=1)
    assert "error: cannot download 'absent.onnx'" in stderr


@pytest.mark.parametrize("name", ["hf:", "hf:someone/digits", "hf:someone/digits/", "hf:someone/digits/../x.onnx"])
def test_malformed_source_is_rejected_before_download(hub_server, name):
    assert "expected hf:OWNER/REPO/FILE" in hub_server.run_script(RUN_COMMAND, "inspect", name, status=1)
    assert not hub_server.requests


def test_missing_client_error_names_package(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in cli.expect_error("inspect", "hf:someone/digits/model.onnx")


@pytest.mark.parametrize("xet_suffixes", [(".onnx", ".bin"), (".bin",), (".onnx",)])
def test_external_data_loads_from_shared_blob_store(hub_server, tmp_path, xet_suffixes, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))
    reference = save_mlp(tmp_path / "mlp" / "onnx")
    hub_server.xet_suffixes = xet_suffixes
    (path,) = hub_server.run_script(RESOLVE_SOURCES, "hf:someone/mlp/onnx/model.onnx").splitlines()
    assert len(list(tmp_path.glob("home/hub/blobs/??/" + "?" * 64))) == len(xet_suffixes)
    assert_matches_reference(graphkiln.load(path), reference)


def test_external_data_cannot_link_to_blob_of_another_repository(hub_server, tmp_path):
    for repository, factor in (("first", 3), ("second", 4)):
        save_mlp(tmp_path / repository, factor)
    sources = "hf:someone/first/model.onnx", "hf:someone/second/model.onnx"
    path, _ = hub_server.run_script(RESOLVE_SOURCES, *sources).splitlines()
    own_weights, other_weights = sorted(tmp_path.glob("home/hub/*/snapshots/*/weights.bin"))
    np.zeros(64 * 64, np.float32).tofile(outside := tmp_path / "outside.bin")
    for target in (other_weights.resolve(), outside):
        own_weights.unlink()
        own_weights.symlink_to(target)
        with pytest.raises(graphkiln.GraphkilnError, match="outside the model directory"):
            graphkiln.load(path)


def test_revision_may_contain_slashes(hub_server, tmp_path):
    save_mlp(tmp_path / "mlp" / "onnx")
    revisions = ["refs/pr/1", "refs/convert/onnx-v1.2", "release%2F2", "refs"]
    sources = (f"hf:someone/mlp@{revision}/onnx/model.onnx" for revision in revisions)
    paths = hub_server.run_script(RESOLVE_SOURCES, *sources).splitlines()
    assert [path.endswith(f"{COMMIT}/onnx/model.onnx") for path in paths] == [True] * len(revisions)
    assert [revision for *_, revision in hub_server.requests if revision != COMMIT] == list(map(unquote, revisions))
