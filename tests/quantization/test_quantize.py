"""Tests of `quantize`, with ONNX Runtime's results for the float model as the reference."""

import itertools
import json

import numpy as np
import pytest
from quantization import networks
from quantization.networks import (
    build_convnet,
    build_network,
    build_transformer,
    generate_images,
    generate_token_ids,
    measure_error,
)

import graphkiln
from graphkiln import GraphkilnError, frontends
from graphkiln.quantization.calibration.datasets import create_synthetic_datasets
from graphkiln.quantization.calibration.ranges import choose_range
from graphkiln.quantization.layers import find_layers
from graphkiln.quantization.weight_quantization import quantize_groups
from graphkiln.tools.made_up_inputs import make_up_inputs
from graphkiln.tools.quantize import quantize


@pytest.fixture
def output(tmp_path):
    return tmp_path / "small.kiln"


@pytest.fixture
def quantizer(tmp_path, output):
    """A function that quantizes `proto` to `output`, and returns the report and the maximum error on `test_feeds`."""

    def quantize_model(proto, test_feeds, mode, **options):
        report = quantize(networks.save_network(proto, tmp_path), output, mode, **options)
        return report, measure_error(graphkiln.load(output), proto, test_feeds)

    return quantize_model


def list_op_kinds(path):
    return [node.op.kind for node in frontends.import_model(path).graph.nodes]


@pytest.mark.parametrize(("bits", "group", "max_size_ratio", "max_error"), [(8, 0, 0.3, 0.02), (4, None, 0.22, 0.25)])
def test_weight_mode_reduces_size_with_bounded_error(quantizer, output, bits, group, max_size_ratio, max_error):
    report, error = quantizer(build_transformer(), generate_token_ids(2), "weight", bits=bits, group=group)
    assert max_error / 20 < error < max_error
    assert report.after.bytes == output.stat().st_size < max_size_ratio * report.before.bytes
    assert report.formats == {f"{bits}-bit weights": 4, "float32": 1}
    assert list_op_kinds(output).count("weight_only_product") == 3


@pytest.mark.parametrize(("mode", "options"), [("weight", {"bits": 4}), ("dynamic", {})])
def test_convnet_quantizes_without_calibration(quantizer, mode, options):
    report, error = quantizer(build_convnet(), generate_images(2), mode, **options)
    assert 1e-4 < error < (0.2 if options else 0.02)
    assert report.after.bytes < 0.6 * report.before.bytes


def test_dynamic_mode_equalizes_outlier_channel_without_calibration(quantizer, output):
    report, error = quantizer(build_transformer(outlier_gain=100), generate_token_ids(2), "dynamic")
    assert error < 0.05  # 0.2 without equalization
    nodes = frontends.import_model(output).graph.nodes
    assert [node.op.allow_half for node in nodes if node.op.kind == "attention"] == [True]
    assert (report.judged_on, list_op_kinds(output).count("integer_product")) == ("made-up", 3)


def test_outlier_channel_with_large_weights_stays_in_float(quantizer):
    """Check that `quantizer` keeps in float an outlier channel whose weights would dominate the weight scales.

    The channel is nonzero in one row only.
    """
    random = np.random.default_rng(0)
    weights, x = np.float32(random.normal(size=(192, 64))), np.float32(random.normal(size=(4, 32, 192)))
    weights[7] *= 100
    x[..., 7] = [[100, *[0] * 31]] * 3 + [[0] * 32]
    proto = build_network("(float[n, 192] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weights)
    assert quantizer(proto, [{"x": x[2]}, {"x": x[3]}], "dynamic", calibration=x[:2])[1] < 0.015


def test_decoder_calibrates_on_prompts_and_shares_tied_embedding(tmp_path, output):
    text = """(int64[n, length] ids, int64[n, length] positions, float[n, past_length, 64] past)
            => (float[n, length, 1000] y, float[n, ?, 64] present) {
        embedded = Gather(table, ids)
        position_embedded = Gather(position_table, positions)
        x = Add(embedded, position_embedded)
        present = Concat<axis=1>(past, x)
        mixed = MatMul(x, w)
        table_transposed = Transpose(table)
        y = MatMul(mixed, table_transposed)
    }"""
    source = networks.save_network(
        build_network(text, table=(1000, 64), position_table=(128, 64), w=(64, 64)), tmp_path
    )
    model, layers = graphkiln.load(source), list(find_layers(frontends.import_model(source).graph))
    (prompt, *_), (step,), _ = create_synthetic_datasets(make_up_inputs(model, own_past=True), model, layers, "weight")
    assert [x.shape[1] for x in step.feed.values()] == [1, 1, 127]
    assert [x.shape[1] for x in prompt.feed.values()] == [128, 128, 0]
    assert prompt.feed["positions"].tolist() == [list(range(128))]
    quantize(source, output, "weight", bits=4)
    assert output.stat().st_size < 1.2 * (1000 + 128 + 64) * 64 * 6 / 8


def test_dynamic_mode_scales_rows_independently_and_propagates_nan(tmp_path, output):
    proto = build_network("(float[n, 96] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(96, 64))
    quantize(networks.save_network(proto, tmp_path), output, "dynamic")
    x = np.float32(np.random.default_rng(0).normal(size=(6, 96)) * [[1e-20], [1e20], [0], [1], [1], [1]])
    x[3], x[4, 5], x[5, 5] = 7, np.nan, np.inf
    actual, expected = (graphkiln.load(model).run({"x": x})["y"].astype(float) for model in (output, proto))
    assert np.all(np.linalg.norm(actual[:4] - expected[:4], axis=1) <= 0.02 * np.linalg.norm(expected[:4], axis=1))
    assert not np.isfinite(actual[4:]).any()


@pytest.mark.parametrize("method", ["minmax", "kl"])
def test_static_mode_uses_integer_gemms_and_reports_validation_error(quantizer, output, method):
    report, error = quantizer(
        build_convnet(), generate_images(3, seed=1), "static", calibration=iter(generate_images(8)), method=method
    )
    assert 1e-4 < error < 0.02
    assert (report.calibrated_on, len(report.errors), report.judged_on) == (6, 2, "held-out")
    assert error / 3 < max(report.errors) < 3 * error
    graph = frontends.import_model(output).graph
    assert list_op_kinds(output).count("integer_product") == report.formats["int8"] >= 3
    assert [node.dtype for node in graph.nodes if node.op.kind == "pad"] == [np.uint8]


def test_bias_correction_cancels_mean_rounding_error(quantizer):
    """Check that `quantizer` corrects the bias for weights that round to zero but have a significant sum.

    All weights except the first round to zero.
    """
    weights = np.tile(np.float32([1, *[0.003] * 127])[:, None], 64)
    proto = build_network("(float[n, 128] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weights)
    feeds = [{"x": np.float32(x)} for x in np.random.default_rng(0).uniform(0.9, 1, (3, 64, 128))]
    assert quantizer(proto, feeds[1:], "static", calibration=feeds[:1])[1] < 0.01  # 0.28 without bias correction


def test_all_zero_activation_falls_back_to_dynamic_scales(quantizer):
    proto = build_network(
        "(float[n, 128] x) => (float[n, 64] y) { positive = Relu(x) y = MatMul(positive, w) }", w=(128, 64)
    )
    x = np.float32(np.random.default_rng(0).uniform(0, 1, (2, 16, 128)))
    assert quantizer(proto, [{"x": x[0]}], "static", calibration=-x)[1] < 0.02


def test_choose_range_clips_outliers():
    values = np.append(np.random.default_rng(0).laplace(size=400_000), 100)
    assert choose_range(values, -15, 100, "minmax") == (-15, 100)
    for method in ("percentile", "kl"):
        assert 8 < choose_range(values, -15, 100, method)[1] < 30


def test_int4_least_squares_fit_has_lower_error_than_min_max():
    weights = np.float32(np.random.default_rng(0).normal(size=(50, 96)))
    values, scales, offsets, _ = quantize_groups(weights, 4, 32)
    fitted = values * np.repeat(scales, 32, 1) + np.repeat(offsets, 32, 1)
    groups = weights.reshape(50, 3, 32)
    low, scale = groups.min(-1, keepdims=True), np.ptp(groups, -1, keepdims=True) / 15
    min_max = np.rint((groups - low) / scale) * scale + low
    assert (values.min(), values.max()) == (-8, 7)
    assert np.linalg.norm(fitted - weights) < 0.97 * np.linalg.norm(min_max - groups)


@pytest.mark.parametrize(("k", "group"), [(96, 32), (100, 32), (96, 0)])
def test_int4_error_compensation_reduces_output_error(k, group):
    random = np.random.default_rng(0)
    weights, mixing = np.float32(random.normal(size=(50, k))), random.normal(size=(8, k))
    calibration_rows, test_rows = np.float32(
        random.normal(size=(2, 999, 8)) @ mixing + random.normal(size=(2, 999, k)) / 3
    )

    def compute_error(rows):
        values, *params, group_size = quantize_groups(weights, 4, group, rows)
        scales, offsets = (np.repeat(x, group_size, 1)[:, :k] for x in params)
        return np.linalg.norm(test_rows @ (values * scales + offsets - weights).T)

    assert compute_error(calibration_rows) < 0.5 * compute_error(None)
    assert compute_error(calibration_rows * 0) == pytest.approx(compute_error(None), rel=1e-3)
    assert compute_error(calibration_rows * 1e30) == pytest.approx(compute_error(calibration_rows), rel=0.1)


@pytest.mark.parametrize(
    ("mode", "rows", "options", "formats"),
    [
        ("dynamic", 32, {"max_error": 0.005}, ["half", "int8"]),
        ("static", 32, {"max_error": 0.005}, ["half", "int8"]),
        ("weight", 1, {"max_error": 0.03, "bits": 4}, ["8-bit weights", "4-bit weights"]),
    ],
)
def test_max_error_keeps_sensitive_layer_in_higher_precision(quantizer, mode, rows, options, formats):
    text = """(float[n, 256] x) => (float[n, 256] y) {
        large = MatMul(x, v)
        small = MatMul(x, w)
        y = Add(large, small)
    }"""
    random = np.random.default_rng(0)
    proto = build_network(text, v=(256, 256), w=np.float32(random.normal(size=(256, 256)) / 200))
    feeds = [{"x": np.float32(x)} for x in random.normal(size=(16, rows, 256))]
    report, error = quantizer(proto, feeds[8:], mode, calibration=feeds[:8], **options)
    assert error <= options["max_error"]
    assert [(x.name, x.format) for x in report.layers] == list(zip(["make_large", "make_small"], formats, strict=True))


def test_quantize_rejects_infeasible_max_error(tmp_path, output):
    text = "(int64[n, length] ids) => (float[n, length, 64] y) { y = Gather(table, ids) }"
    source = networks.save_network(build_network(text, table=(1000, 64)), tmp_path)
    with pytest.raises(GraphkilnError, match="cannot satisfy max_error=1e-06"):
        quantize(source, output, "weight", calibration=generate_token_ids(2), max_error=1e-6)
    assert not output.exists()


def test_report_lists_excluded_layers_as_float_and_sorts_by_loss(quantizer):
    report, _ = quantizer(build_transformer(), generate_token_ids(1), "dynamic", exclude=["make_k", "*_up"])
    formats = {layer.name: layer.format for layer in report.layers}
    assert (formats["make_q_matmul"], formats["make_up"], formats["make_y"]) == ("float32", "float32", "int8")
    losses = [layer.loss for layer in report.layers]
    assert losses[0] >= losses[1] > 0
    assert losses[2:] == [None] * 3


def test_static_mode_handles_branches_and_independent_dimensions(quantizer, output):
    text = """(bool flag, float[n, 128] a, float[n, 128] b) => (float[?, 64] y, float[?, 64] z) {
        y = If(flag) <then_branch = then_body () => (float[?, 64] p) { p = MatMul(a, v) },
                      else_branch = else_body () => (float[?, 64] q) { q = MatMul(a, w) }>
        z = MatMul(b, u)
    }"""
    random = np.random.default_rng(0)
    feeds = [
        {
            "flag": np.array(n % 2 == 0),
            "a": random.random((9, 128), np.float32),
            "b": random.random((n, 128), np.float32),
        }
        for n in (9, 12, 9, 20)
    ]
    report, error = quantizer(
        build_network(text, u=(128, 64), v=(128, 64), w=(128, 64)), feeds, "static", calibration=feeds
    )
    assert 1e-3 < error < 0.02
    assert report.formats == {"int8": 3}
    assert report.after.bytes < 0.45 * report.before.bytes


def test_calibration_accepts_infinite_generator_with_reused_buffer(quantizer):
    def generate_samples(buffer):
        for seed in itertools.count():
            buffer[...] = generate_images(1, seed)[0]["x"] * (1 if seed < 3 else 0.1)
            yield buffer

    calibration = generate_samples(generate_images(1)[0]["x"])
    report, error = quantizer(build_convnet(), generate_images(1, seed=9), "static", calibration=calibration, samples=5)
    assert (report.calibrated_on, error < 0.03) == (4, True)


def test_quantize_command_is_deterministic_and_prints_report(cli, tmp_path, output):
    source, directory = networks.save_network(build_convnet(), tmp_path), tmp_path / "photos"
    directory.mkdir()
    first, *others = generate_images(4)
    np.save(directory / "first.npy", first["x"])
    (directory / "README.txt").write_text("not a sample")
    for index, feed in enumerate(others):
        np.savez(directory / f"{index}.npz", **feed)
    arguments = ("quantize", source, output, "--mode", "static", "--calibration", directory, "--exclude", "make_stem")
    report = json.loads(cli.expect_success(*arguments, "--json"))
    written = output.read_bytes()
    text = cli.expect_success(*arguments)
    assert output.read_bytes() == written
    assert f"{report['before']['bytes']:,}" in text
    assert f"{max(report['errors']):.1e}" in text
    assert report["layers"][0]["name"] in text.splitlines()[1]
    assert "3 for calibration, 1 for validation (held-out)" in text
