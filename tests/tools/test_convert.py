"""Tests of `graphkiln convert` against NumPy and against the source model."""

import json
import os
import stat

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.ir import Value
from graphkiln.rewrite import capture, match, rule
from graphkiln.tools.convert import convert

RNG = np.random.default_rng(0)
CONV = (
    """(float[n, 3, h, w] image) => (y) <float[2, 3, 1, 1] weight = {1, 2, 3, -1, 0, 1}> { y = Conv(image, weight) }"""
)
CONV_WEIGHT = np.array([[1, 2, 3], [-1, 0, 1]], np.float32)


@pytest.fixture
def kiln_path(tmp_path):
    return tmp_path / "out.kiln"


@pytest.fixture
def matmul_model_file(model_file):
    def save_model(weight, nodes="y = MatMul(x, weight)", external=False):
        path = model_file(f"(float[n, {len(weight)}] x) => (y) {{ {nodes} }}")
        model = onnx.load(path)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), "weight"))
        onnx.save(model, path, save_as_external_data=external, location="weights.kiln")
        return path

    return save_model


def run_single_output(path, **feed):
    (y,) = graphkiln.load(path).run(feed).values()
    return y


def test_converted_model_matches_source_outputs(cli, digits_path, digits_input_path, kiln_path):
    stdout = cli.expect_success("convert", digits_path, kiln_path)
    assert f"{digits_path.stat().st_size:,} bytes before, {kiln_path.stat().st_size:,} after" in stdout
    assert "check passed" in stdout
    source, copy = graphkiln.load(digits_path), graphkiln.load(kiln_path)
    assert (copy.inputs, copy.outputs) == (source.inputs, source.outputs)
    feed = dict(np.load(digits_input_path))
    np.testing.assert_equal(copy.run(feed), source.run(feed))
    assert kiln_path.stat().st_mode & stat.S_IROTH == digits_path.stat().st_mode & stat.S_IROTH


def test_conversion_is_deterministic(digits_path, kiln_path):
    convert(digits_path, kiln_path, check=False)
    first = kiln_path.read_bytes()
    convert(digits_path, kiln_path, check=False)
    assert kiln_path.read_bytes() == first


def test_report_counts_operations(cli, model_file, kiln_path):
    path = model_file("(float[n, 4] x) => (y) { s = Sigmoid(x) a = Mul(x, s) y = Exp(a) }")
    report = json.loads(
        cli.expect_success("convert", path, kiln_path, "--json", "--shape", "x=2,4", "--keep", "a", "--no-check")
    )
    assert report["before"]["operations"] == {"sigmoid": 1, "mul": 1, "exp": 1}
    assert report["after"]["operations"] == {"silu": 1, "exp": 1}
    assert report["differences"] is None
    assert [(x.name, x.shape) for x in graphkiln.load(kiln_path).outputs] == [("y", (2, 4)), ("a", (2, 4))]


def test_fp16_weights_halve_file_size(matmul_model_file, kiln_path):
    weight, x = RNG.standard_normal((256, 300), np.float32), RNG.normal(size=(5, 256)).astype(np.float32)
    conversion = convert(matmul_model_file(weight), kiln_path, weights="fp16")
    assert conversion.after.bytes < 0.51 * conversion.before.bytes
    np.testing.assert_allclose(
        run_single_output(kiln_path, x=x), x @ weight.astype(np.float16).astype(float), atol=1e-4
    )


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_outside_fp16_range_stay_float32(matmul_model_file, kiln_path, scale):
    weight, x = RNG.normal(size=(64, 64)) * scale, RNG.normal(size=(5, 64)).astype(np.float32)
    convert(matmul_model_file(weight), kiln_path, weights="fp16")
    np.testing.assert_allclose(run_single_output(kiln_path, x=x), x @ weight, atol=1e-4 * scale)


def test_excessive_fp16_error_prevents_write(cli, matmul_model_file, kiln_path):
    path = matmul_model_file(RNG.normal(size=(64, 64)) * 1000, "a = MatMul(x, weight) y = Sin(a)")
    assert "with fp16 weights, output 'y' has a relative error" in cli.expect_error(
        "convert", path, kiln_path, "--weights", "fp16", "--tolerance", "0.05"
    )
    assert not kiln_path.exists()


@rule(match("exp", capture("x")))
def approximate_exp(x: Value) -> Value:
    return x.apply("expm1") + 1.008


@pytest.mark.parametrize("weights", [None, "fp16"])
def test_mismatch_names_pass_and_preserves_existing_file(model_file, kiln_path, weights):
    path = model_file("(float[n] x) => (y) { [exponential] y = Exp(x) }")
    kiln_path.write_bytes(b"old")
    with pytest.raises(GraphkilnError, match=r"no file was written: pass 'approximate-exp'.*node 'exponential'"):
        convert(path, kiln_path, rules=[approximate_exp], weights=weights)
    assert kiln_path.read_bytes() == b"old"
    assert set(kiln_path.parent.iterdir()) == {path, kiln_path}


def test_check_accepts_unequal_dimensions_with_same_name(cli, model_file, npz_file, kiln_path):
    path = model_file("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    feed = {"a": np.ones(2, np.float32), "b": np.zeros(3, np.float32)}
    cli.expect_success("convert", path, kiln_path, "--input", npz_file(feed))
    assert run_single_output(kiln_path, **feed).tolist() == [1, 1, 0, 0, 0]


def test_input_converts_to_nhwc_uint8_and_back(cli, model_file, kiln_path, tmp_path):
    cli.expect_success("convert", model_file(CONV), kiln_path, "--input-layout", "NHWC", "--input-type", "uint8")
    assert [(x.dtype, x.shape) for x in graphkiln.load(kiln_path).inputs] == [(np.uint8, ("n", "h", "w", 3))]
    image = RNG.integers(256, size=(2, 3, 5, 3), dtype=np.uint8)
    expected = np.einsum("nhwc,fc->nfhw", image, CONV_WEIGHT)
    np.testing.assert_array_equal(run_single_output(kiln_path, image=image), expected)
    # Both the height and the channel count are 3, so only the convolution identifies the channel axis.
    second_path = tmp_path / "again.kiln"
    cli.expect_success("convert", kiln_path, second_path, "--shape", "image=2,3,5,3", "--input-layout", "image=nchw")
    np.testing.assert_array_equal(run_single_output(second_path, image=image.transpose(0, 3, 1, 2)), expected)


def test_ambiguous_layout_requires_explicit_source_layout(cli, model_file, kiln_path):
    path = model_file("(float[1, 3, 2, 3] x) => (y) { y = Neg(x) }")
    assert "applies to no input" in cli.expect_error("convert", path, kiln_path, "--input-layout", "NHWC")
    assert "NCHW:NHWC" in cli.expect_error("convert", path, kiln_path, "--input-layout", "x=NHWC")
    cli.expect_success("convert", path, kiln_path, "--input-layout", "x=NCHW:NHWC")
    x = RNG.normal(size=(1, 2, 3, 3)).astype(np.float32)
    np.testing.assert_array_equal(run_single_output(kiln_path, x=x), -x.transpose(0, 3, 1, 2))


def test_type_conversion_rounds_and_saturates(model_file, kiln_path):
    path = model_file("(float[4] x, int64[2] i) => (y, z, j) { y = Neg(x) z = Abs(x) j = Mul(i, i) }")
    convert(path, kiln_path, input_type={"i": "int32"}, output_type={"y": "int8", "z": "float16", "j": "int32"})
    x = np.array([-0.7, 1.5, 300, -300], np.float32)
    y, z, j = graphkiln.load(kiln_path).run({"x": x, "i": np.array([3, 100_000], np.int32)}).values()
    assert (y.dtype, y.tolist(), j.dtype, j.tolist()) == (np.int8, [1, -2, -128, 127], np.int32, [9, 2**31 - 1])
    np.testing.assert_array_equal(z, abs(x).astype(np.float16), strict=True)
    conversion = convert(path, kiln_path, input_type="float16", output_type="float64")
    assert [x.dtype for x in (*conversion.inputs, *conversion.outputs)] == [
        "float16", "int64", "float64", "float64", "int64",
    ]  # fmt: skip


def test_float_type_dequantizes_quantized_inputs_and_outputs(model_file, kiln_path):
    path = model_file("""(uint8[4] x) => (y) <float step = {0.25}, uint8 zero = {100}> {
        a = DequantizeLinear(x, step, zero) b = Neg(a) y = QuantizeLinear(b, step, zero) }""")
    convert(path, kiln_path, input_type="float32", output_type="float32")
    assert run_single_output(kiln_path, x=np.array([-1, 0.3, 2.5, 99], np.float32)).tolist() == [1, -0.25, -2.5, -25]


def test_type_conversion_preserves_data_dependent_shapes(model_file, kiln_path):
    convert(
        model_file("(float[n] x) => (y) { y = NonZero(x) }"), kiln_path, input_type="int8", output_type={"y": "int32"}
    )
    assert run_single_output(kiln_path, x=np.array([0, 5, 0, 1], np.int8)).tolist() == [[1, 3]]


def test_convert_never_overwrites_source_files(cli, matmul_model_file, digits_path, kiln_path, tmp_path):
    convert(digits_path, kiln_path, check=False)
    content = kiln_path.read_bytes()
    (tmp_path / "soft.kiln").symlink_to(kiln_path)
    os.link(kiln_path, tmp_path / "hard.kiln")
    for name in ("out.kiln", "soft.kiln", "hard.kiln"):
        assert "a file of the source model" in cli.expect_error("convert", kiln_path, tmp_path / name)
    source = matmul_model_file(np.ones((64, 64)), external=True)
    assert "a file of the source model" in cli.expect_error("convert", source, tmp_path / "weights.kiln")
    assert "must end in .kiln" in cli.expect_error("convert", kiln_path, source)
    assert kiln_path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights int8", "weights must be 'fp16' or None, got 'int8'"),
        ("--input-layout CHW", "unknown layout 'CHW'"),
        ("--input-layout pixels=NHWC", "unknown input 'pixels'"),
        ("--input-type string", "unknown element type 'string'"),
        ("--output-type image=uint8", "unknown output 'image'"),
        ("--tolerance -1", "tolerance must be"),
        ("--tolerance 1 --no-check", "require check=True"),
        ("--disable nothing", "pass 'nothing'"),
    ],
)
def test_convert_rejects_invalid_option(cli, model_file, kiln_path, options, message):
    assert message in cli.expect_error("convert", model_file(CONV), kiln_path, *options.split())
    assert not kiln_path.exists()


def test_convert_rejects_missing_output_directory(cli, digits_path, tmp_path):
    assert "No such file" in cli.expect_error("convert", digits_path, tmp_path / "missing" / "out.kiln")
