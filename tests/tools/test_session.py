"""Tests that the same calls give the same results on `graphkiln` and on `onnxruntime`."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkiln
from graphkiln import GraphkilnError

GRAPH = """
    (float[batch, ?] x, int64 k, double[2] d) => (float[batch, ?] y, bool small, double[2] e)
    { y = Relu(x) small = Less(k, k) e = Neg(d) }
"""
FEED = {"x": [[1, -2, 3]], "k": np.array(4), "d": np.float64([1, 2])}


@pytest.fixture
def model_path(model_file):
    model_path = model_file(GRAPH)
    model = onnx.load(model_path)
    model.producer_name, model.doc_string, model.model_version = "a test", "größe", 7
    onnx.helper.set_model_props(model, {"character": "a\nb\n字"})
    onnx.save(model, model_path)
    return model_path


def create_session(runtime, source):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.InferenceSession(source, sess_options=options, providers=[("CPUExecutionProvider", {})])


@pytest.mark.parametrize("names", [None, [], ["e", "y"]], ids=str)
def test_run_returns_outputs_in_requested_order(model_path, names):
    actual, expected = (
        create_session(runtime, model_path.read_bytes()).run(names, FEED, runtime.RunOptions())
        for runtime in (graphkiln, onnxruntime)
    )
    assert [(x.dtype, x.tolist()) for x in actual] == [(x.dtype, x.tolist()) for x in expected]


def test_metadata_matches_onnxruntime_on_cache_miss_and_hit(model_path):
    def describe_session(session):
        metadata = session.get_modelmeta()
        return (
            [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())],
            [getattr(metadata, field.name) for field in dataclasses.fields(graphkiln.ModelMetadata)],
            session.get_providers(),
            session.get_provider_options(),
            session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        )

    assert (
        describe_session(create_session(graphkiln, model_path))
        == describe_session(create_session(graphkiln, model_path))
        == describe_session(create_session(onnxruntime, model_path))
    )


def test_quantize_preserves_metadata(cli, digits_path, tmp_path):
    proto = onnx.load(digits_path)
    onnx.helper.set_model_props(proto, {"characters": "0123456789"})
    onnx.save(proto, source := tmp_path / "labelled.onnx")
    cli.expect_success("quantize", source, quantized_path := tmp_path / "small.kiln", "--mode", "weight")
    assert create_session(graphkiln, quantized_path).get_modelmeta().custom_metadata_map == {"characters": "0123456789"}


def test_convert_preserves_metadata(cli, model_path):
    cli.expect_success("convert", model_path, converted := model_path.with_suffix(".kiln"))
    assert create_session(graphkiln, converted).get_modelmeta() == create_session(graphkiln, model_path).get_modelmeta()


def test_option_defaults_match_onnxruntime():
    for name in ("SessionOptions", "RunOptions"):
        actual, expected = getattr(graphkiln, name)(), getattr(onnxruntime, name)()
        for field in (field.name for field in dataclasses.fields(actual) if field.init):
            default = getattr(expected, field)
            assert getattr(actual, field) == getattr(default, "value", default), field


def test_session_forwards_threads_and_load_options(model_path):
    assert create_session(graphkiln, model_path).model.threads == 1
    assert graphkiln.InferenceSession(model_path, shapes={"x": (1, 3)}).get_inputs()[0].shape == [1, 3]


@pytest.mark.parametrize("names", [["unknown_name"], 7], ids=str)
def test_unknown_output_error_lists_outputs(model_path, names):
    with pytest.raises(GraphkilnError, match="'y', 'small', 'e'"):
        create_session(graphkiln, model_path).run(names, FEED)


@pytest.mark.parametrize(("name", "value"), [("enable_profiling", True), ("optimized_model_filepath", "out.onnx")])
def test_session_rejects_options_that_request_output_file(model_path, name, value):
    with pytest.raises(GraphkilnError, match=name):
        graphkiln.InferenceSession(model_path, graphkiln.SessionOptions(**{name: value}))


def test_session_accepts_no_op_settings(model_path):
    for runtime in (onnxruntime, graphkiln):
        runtime.disable_telemetry_events()
        options, run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.add_free_dimension_override_by_name("absent", 1)
        run_options.add_run_config_entry("key", "value")
        session = runtime.InferenceSession(model_path, options, disabled_optimizers=["ConstantFolding"])
        session.disable_fallback()
        assert session.get_overridable_initializers() == []
        assert len(session.run(None, FEED, run_options)) == 3


@pytest.mark.parametrize(
    "options", [{"sess_options": onnxruntime.SessionOptions()}, {"unknown_option": "red"}], ids=min
)
def test_unsupported_argument_error_names_argument(model_path, options):
    with pytest.raises(GraphkilnError, match=min(options)):
        graphkiln.InferenceSession(model_path, **options)
