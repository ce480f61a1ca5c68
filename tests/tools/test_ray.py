"""Tests of `Predictor`, alone and with the Serve example on a Ray instance that listens on loopback only."""

import http.client
import json
import os
import runpy
import socket

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError

# Ray reads these when it is imported. Without clusters it uses the loopback address.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ray = pytest.importorskip("ray", reason="the extra `ray` is not installed")

from graphkiln.ray_data import Predictor  # noqa: E402

EMBED = """
    (int32[batch, length] ids) => (float[batch, 2] embedding, float[batch, length, 2] tokens)
    <float[4, 2] table = {1, 2, 3, 5, 8, 13, 21, 34}, int64[1] axes = {1}>
    { tokens = Gather(table, ids) embedding = ReduceMean<keepdims = 0>(tokens, axes) }
"""
TABLE = np.float32([[1, 2], [3, 5], [8, 13], [21, 34]])
SENTENCES = [np.random.default_rng(n).integers(4, size=1 + n % 3) for n in range(24)]


@pytest.mark.parametrize("batch", ["batch", "1"])
def test_predictor_preserves_order_of_ragged_rows(model_file, batch):
    columns = {"row": np.arange(len(SENTENCES)), "ids": np.fromiter(SENTENCES, object)}
    result = Predictor(model_file(EMBED.replace("batch", batch)))(columns)
    assert list(result) == ["row", "embedding", "tokens"]
    np.testing.assert_allclose(result["embedding"], [TABLE[ids].mean(axis=0) for ids in SENTENCES], rtol=1e-6)
    assert [x.tolist() for x in result["tokens"]] == [TABLE[ids].tolist() for ids in SENTENCES]


@pytest.mark.parametrize(
    ("graph", "outputs", "columns", "message"),
    [
        (EMBED, None, {"words": [[1]]}, "missing column for input 'ids'"),
        (EMBED, None, {"ids": [[1]], "tokens": [0]}, "overwrite"),
        (EMBED, None, {"ids": [[0.5]]}, "input 'ids'.* 0.5"),
        (EMBED, ["unknown_name"], {}, "unknown_name"),
        ("(float[n] x) => (y) { y = ReduceSum(x) }", None, {"x": [1, 2]}, "expected a batch dimension of 2"),
    ],
    ids=["missing", "conflicting", "fraction", "unknown", "no batch axis"],
)
def test_predictor_error_names_invalid_column(model_file, graph, outputs, columns, message):
    with pytest.raises(GraphkilnError, match=message):
        Predictor(model_file(graph), outputs)({name: np.array(column) for name, column in columns.items()})


@pytest.fixture
def ray_instance(monkeypatch):
    def bind_grpc_to_loopback():
        """Bind gRPC servers to loopback, because no setting keeps a replica from listening on every interface."""
        from grpc.aio._server import Server  # noqa: PLC0415 - this runs in each worker

        add_port = Server.add_insecure_port
        Server.add_insecure_port = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))

    # Even with telemetry disabled, the dashboard process queries the cloud metadata endpoints.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)
    ray.init(
        "local",
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=100 << 20,
        log_to_driver=False,
        runtime_env={"worker_process_setup_hook": bind_grpc_to_loopback},
    )
    yield
    ray.shutdown()


def post_request(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/", body)
    with connection.getresponse() as response:
        return response.status, json.load(response)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_workers_and_replicas_match_direct_run(ray_instance, model_file, digits_path, digits_input_path):
    """Check that `ray_instance` gives the outputs of a direct run of `digits_path` on `digits_input_path`.

    One test covers Ray Data and Ray Serve, because starting Ray takes most of the time.
    """
    from ray import data, serve  # noqa: PLC0415

    path = model_file(EMBED)
    rows = data.from_items([{"row": n, "ids": ids.tolist()} for n, ids in enumerate(SENTENCES)], override_num_blocks=4)
    arguments = {"fn_constructor_args": [path], "batch_size": 6, "num_cpus": 1}
    results = rows.map_batches(Predictor, compute=data.ActorPoolStrategy(size=2), **arguments).take_all()
    model = graphkiln.load(path)
    assert {row["row"]: row["embedding"].tolist() for row in results} == {
        n: model.run({"ids": [ids]})["embedding"][0].tolist() for n, ids in enumerate(SENTENCES)
    }

    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(runpy.run_path(digits_path.with_name("serve_digits.py"))["app"])
        images = np.load(digits_input_path)["images"]
        expected = graphkiln.load(digits_path).run({"images": images})["probabilities"]
        assert post_request(port, json.dumps({"images": images.tolist()})) == (
            200,
            {"probabilities": expected.tolist()},
        )
        assert [post_request(port, body)[0] for body in ('{"images": [1]}', "no JSON")] == [400, 400]
    finally:
        serve.shutdown()
