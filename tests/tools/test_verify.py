"""Tests that `verify` passes correct models, and reports the rewrite or kernel into which a fault was injected."""

import json

import numpy as np
import pytest

import graphkiln.compiler
from graphkiln.frontends.onnx import operators, registry  # noqa: F401 - the first fills the second
from graphkiln.ir import Elementwise
from graphkiln.passes import pipeline
from graphkiln.rewrite import capture, match, rule
from graphkiln.tools.common.comparison import Difference
from graphkiln.tools.verify import verify

CHAIN = """
    (float[n, 4] x) => (float[n, 4] y) <float[4, 4] w = {1, 2, 3, 4, 0, 1, 0, 1, -1, 2, -3, 4, 2, 0, 0, 1}>
    { [first] a = MatMul(x, w) [sine] b = Sin(a) [second] c = MatMul(b, w) [last] y = Abs(c) }
"""
BRANCH = """
    (float[n, 4] x) => (float[n, 4] y) <float zero = {0}> {
        sum = ReduceSumSquare<keepdims = 0>(x) positive = Greater(sum, zero)
        z = If(positive) <
            then_branch = yes () => (float[n, 4] b) { [sine] b = Sin(x) },
            else_branch = no () => (float[n, 4] c) { [unused] c = Sin(x) }
        >
        y = Abs(z)
    }
"""
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


@rule(match("sin", capture("x")))
def approximate_sine(x):
    return x


@rule(match("abs", capture("x")))
def rewrite_abs_as_max(x):
    return x.apply("max", -x)


@pytest.mark.parametrize("reference", [[], ["--against", "onnxruntime"]], ids=str)
def test_correct_model_passes(cli, digits_path, reference):
    report = json.loads(cli.expect_success("verify", digits_path, "--json", *reference))
    (output,) = report["outputs"]
    assert (report["passed"], report["culprit"], output["name"]) == (True, None, "probabilities")
    assert output["relative_error"] < 1e-5
    assert output["cosine"] == pytest.approx(1)


@pytest.mark.parametrize("graph", [CHAIN, BRANCH], ids=["chain", "branch"])
def test_faulty_rule_is_reported_with_first_divergent_tensor(model_file, graph):
    path = model_file(graph)
    assert verify(path, {"x": X}, rules=[rewrite_abs_as_max]).passed
    verification = verify(path, {"x": X}, rules=[rewrite_abs_as_max, approximate_sine])
    culprit = verification.culprit
    assert not verification.passed
    assert (culprit.kind, culprit.name, culprit.node, culprit.difference.name) == (
        "pass",
        "approximate-sine",
        "sine",
        "b",
    )


def test_faulty_rule_in_builtin_pass_fails_command(cli, model_file, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    faulty_passes = [
        pipeline.Pass(step.name, "", [*step.rules, approximate_sine]) if step.name == "form-scale" else step
        for step in pipeline.PASSES
    ]
    monkeypatch.setattr(pipeline, "PASSES", faulty_passes)
    result = cli.run_command("verify", model_file(CHAIN))
    assert result.status == 3
    assert all(
        substring in result.out for substring in ("FAILED", "pass 'form-scale'", "approximate-sine", "'b'", "'sine'")
    )
    assert cli.run_command("verify", model_file(CHAIN), "--disable", "form-scale").status == 0


@pytest.mark.parametrize("graph", [CHAIN, BRANCH], ids=["chain", "branch"])
def test_faulty_kernel_is_reported(model_file, monkeypatch, tmp_path, graph):
    def replace_sin_with_cos(old, new):
        return new.inputs[0].apply("cos") if new.op == Elementwise("sin") else new

    lower_graph = graphkiln.compiler.lower_graph
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    monkeypatch.setattr(
        graphkiln.compiler,
        "lower_graph",
        lambda graph, *rest: lower_graph(graph.map_graphs(lambda g: g.map_nodes(replace_sin_with_cos)), *rest),
    )
    path = model_file(graph)
    culprit = verify(path, {"x": X}).culprit
    faulty_kernel = next(kernel for kernel in graphkiln.load(path).kernels if "sine" in kernel.sources)
    assert culprit.kind == "kernel"
    assert faulty_kernel.name in culprit.name.split(", ")
    assert culprit.difference.name == ("b" if graph == CHAIN else "z")


def test_amplified_rounding_fails_without_faulty_kernel(model_file):
    """Check that `verify` reports no faulty kernel when a sine amplifies the rounding error of the preceding GEMM.

    The operands of the sine are in the thousands, and the GEMM's relative error is small.
    """
    weights = ", ".join(map(str, np.random.default_rng(1).standard_normal(64 * 64)))
    path = model_file(f"""
        (float[64, 64] x) => (y) <float[64, 64] w = {{{weights}}}, int64[1] axes = {{0}}>
        {{ [product] a = MatMul(x, w) sums = ReduceSum(a, axes) [sine] y = Sin(sums) }}
    """)
    x = np.random.default_rng(2).standard_normal((64, 64), np.float32) * 30
    verification = verify(path, {"x": x}, tolerance=2e-5)
    assert not verification.passed
    assert (verification.culprit.kind, verification.culprit.node) == ("rounding", "sine")
    assert float(verification.culprit.detail) < 2e-5 < verification.culprit.difference.relative_error


def test_baseline_mismatch_is_attributed_to_node(model_file, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    monkeypatch.setitem(registry.OPERATORS.versions, ("", "Sin"), registry.OPERATORS.versions["", "Relu"])
    verification = verify(model_file(CHAIN), {"x": X}, against="onnxruntime")
    culprit = verification.culprit
    assert (culprit.kind, culprit.name, culprit.difference.name) == ("node", "sine", "b")
    assert "no pass or kernel" in verification.explanation


def test_wrong_expected_outputs_are_not_attributed_to_pass(cli, model_file, npz_file):
    arguments = [
        "verify",
        model_file("(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"),
        "--input",
        npz_file({"x": X}),
    ]
    assert "passed" in cli.expect_success(*arguments, "--expect", npz_file({"y": -X}))
    inaccurate_path = npz_file({"y": -1.01 * X})
    result = cli.run_command(*arguments, "--expect", inaccurate_path)
    assert result.status == 3
    assert "no pass or kernel" in result.out
    assert "passed" in cli.expect_success(*arguments, "--expect", inaccurate_path, "--tolerance", 0.02)


def test_verify_accepts_unequal_dimensions_with_same_name(model_file):
    path = model_file("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    assert verify(path, {"a": [1, 2], "b": [3]}).passed


def test_random_operators_are_compared_at_same_run_count(model_file):
    assert verify(model_file("(float[8] x) => (y) { y = RandomUniformLike(x) }")).passed


@pytest.mark.parametrize(
    ("arguments", "substring"),
    [
        (["--against", "unknown-runtime"], "unknown-runtime"),
        (["--tolerance", "nan"], "tolerance"),
        (["--expect", "y.npz"], "--input"),
    ],
)
def test_error_names_invalid_option(cli, digits_path, arguments, substring):
    assert substring in cli.expect_error("verify", digits_path, *arguments)


@pytest.mark.parametrize(
    ("expected", "substring"),
    [({}, "contains no tensors"), ({"unknown_name": X}, "unknown_name"), ({"probabilities": ["a"]}, "numbers")],
)
def test_invalid_expected_outputs_are_rejected(cli, digits_path, digits_input_path, npz_file, expected, substring):
    assert substring in cli.expect_error(
        "verify", digits_path, "--input", digits_input_path, "--expect", npz_file(expected)
    )


def test_difference_metrics_match_numpy():
    expected = X + np.float32(0.1) * X[::-1]
    difference = Difference.from_arrays("y", X, expected, 1e-4)
    norms = np.linalg.norm(X), np.linalg.norm(expected)
    metrics = (
        abs(X - expected).max(),
        np.linalg.norm(X - expected) / norms[1],
        np.vdot(X, expected) / np.prod(norms),
    )
    assert (difference.max_error, difference.relative_error, difference.cosine) == pytest.approx(metrics, 1e-5)


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan, 1], [0.0, 1], False),
        ([-np.inf], [np.inf], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
        ([1e-9], [0.0], True),
        ([1e300], [2e300], False),
        ([2**60 + 1], [2**60], False),
        (np.r_[1.01, np.ones(10**5)], np.ones(10**5 + 1), False),
    ],
)
def test_difference_applies_match_criteria(actual, expected, matches):
    assert Difference.from_arrays("y", np.array(actual), np.array(expected), 1e-4).matches is matches
