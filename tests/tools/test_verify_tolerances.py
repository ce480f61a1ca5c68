"""Tests of per-output tolerances, and that rounding and random numbers are not attributed to a pass."""

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.ir import Input, constant
from graphkiln.ir.dtypes import FLOAT32, INT8, INT32
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.quantization import Quantize
from graphkiln.ops.reductions import reduce
from graphkiln.rewrite import capture, match, rule
from graphkiln.tools.common.tolerances import Subexpression
from graphkiln.tools.convert import convert
from graphkiln.tools.verify import verify

X = np.random.default_rng(0).standard_normal((8, 512), np.float32)
CONSTANTS = "<float scale = {0.01}, int8 zero = {0}, float gain = {100}>"
QUANTIZED_TANH = f"""(float[8, 512] x) => (y) {CONSTANTS} {{
    [activation] t = Tanh(x) [step] q = QuantizeLinear(t, scale, zero) y = DequantizeLinear(q, scale, zero) }}"""


@rule(match("tanh", capture("x")))
def scale_tanh(x):
    """Rewrite the tanh of `x` with an injected error of 3%."""
    return (2 * (2 * x).apply("sigmoid") - 1) * 0.97


@rule(match("tanh", capture("x")))
def expand_tanh(x):
    """Rewrite the tanh of `x` to an equivalent expression that rounds differently."""
    return 2 * (2 * x).apply("sigmoid") - 1


def get_tolerances(verification):
    return {output.name: output.tolerance for output in verification.outputs}


def create_tie_inputs():
    """Return inputs whose tanh lies within a rounding error of a tie between two quantized values."""
    ties = (np.random.default_rng(1).integers(-20, 20, X.shape) + 0.5) * np.float32(0.01)
    return {"x": np.arctanh(ties).astype(np.float32)}


def test_tolerance_follows_ancestors_of_each_output(model_file):
    path = model_file("""(float[8, 512] x) => (plain, half, bfloat, integers, product) {
        plain = Tanh(x) h = Cast<to = 10>(x) half = Tanh(h) b = Cast<to = 16>(x) bfloat = Cast<to = 1>(b)
        integers = Cast<to = 3>(x) t = Transpose(x) product = MatMul(x, t) }""")
    expected = {"plain": 1e-4, "half": 1e-2, "bfloat": 5e-2, "integers": 1e-4, "product": 1e-4}
    assert get_tolerances(verify(path, {"x": X})) == expected
    verification = verify(path, {"x": X}, precision="half")
    assert get_tolerances(verification) == expected | {"product": 1e-2}
    assert (verification.passed, verification.tolerance) == (True, 5e-2)


def test_tolerance_follows_each_result_of_a_branch(model_file):
    path = model_file("""(float[8, 512] x, bool c) => (plain, half) { plain, half = If(c) <
        then_branch = a () => (p, q) { p = Tanh(x) h = Cast<to = 10>(x) q = Cast<to = 1>(h) },
        else_branch = b () => (r, s) { r = Neg(x) s = Abs(x) }> }""")
    assert get_tolerances(verify(path, {"x": X, "c": True})) == {"plain": 1e-4, "half": 1e-2}


@pytest.mark.parametrize(
    "graph",
    [
        QUANTIZED_TANH,
        "(float[8, 512] x) => (y, integers) { [activation] y = Tanh(x) integers = Cast<to = 3>(x) }",
        f"(float[8, 512] x) => (y) {CONSTANTS} {{ [activation] t = Tanh(x) s = Mul(t, gain) y = Cast<to = 3>(s) }}",
    ],
    ids=["quantized", "unrelated_cast", "cast"],
)
def test_quantization_does_not_mask_faulty_rule(model_file, tmp_path, graph):
    path = model_file(graph)
    verification = verify(path, {"x": X}, rules=[scale_tanh])
    assert (verification.passed, verification.culprit.kind, verification.culprit.node) == (False, "pass", "activation")
    assert verification.tolerance < 5e-3
    with pytest.raises(GraphkilnError, match="pass 'scale-tanh'"):
        convert(path, tmp_path / "model.kiln", rules=[scale_tanh])


def test_quantization_does_not_mask_wrong_expected_output(model_file):
    exact = np.round(np.tanh(X.astype(np.float64)) / 0.01) * 0.01
    assert verify(model_file(QUANTIZED_TANH), {"x": X}, {"y": exact}).passed
    assert not verify(model_file(QUANTIZED_TANH), {"x": X}, {"y": exact * 1.02}).passed


def test_amplified_rounding_passes_with_explanation(model_file, tmp_path):
    path = model_file(QUANTIZED_TANH)
    verification = verify(path, create_tie_inputs(), rules=[expand_tanh])
    assert (verification.passed, verification.culprit) == (True, None)
    assert verification.outputs[0].relative_error > 1e-2
    assert "quantization amplifies rounding errors, starting at node 'step'" in verification.explanation
    assert (
        convert(path, tmp_path / "model.kiln", rules=[expand_tanh], inputs=create_tie_inputs()).differences[0].matches
    )


def test_amplified_rounding_is_not_attributed_to_pass_under_strict_tolerance(model_file):
    verification = verify(model_file(QUANTIZED_TANH), create_tie_inputs(), tolerance=1e-6, rules=[expand_tanh])
    assert not verification.passed
    assert verification.culprit is None or verification.culprit.kind == "rounding"
    assert verification.explanation.startswith("quantization amplifies rounding errors")


def test_raised_tolerance_does_not_mask_faulty_rule(model_file):
    verification = verify(model_file(QUANTIZED_TANH), create_tie_inputs(), rules=[scale_tanh])
    assert verification.outputs[0].matches
    assert (verification.passed, verification.culprit.kind, verification.culprit.node) == (False, "pass", "activation")


def test_integer_accumulator_follows_its_quantized_operand():
    x = Input("x", FLOAT32, X.shape)()
    accumulator = reduce(cast(Quantize(INT8)(x.apply("tanh"), constant(0.01, FLOAT32)), INT32), "add", [1])
    kernel = Subexpression(accumulator, {x: create_tie_inputs()["x"]}, {})
    expected = np.full((8, 1), 1000, np.int32)
    assert kernel.compare_results("sum", expected + 1, expected, 1e-4).matches
    assert not kernel.compare_results("sum", expected * 2, expected, 1e-4).matches


NOISY = """(float[8, 512] x, float level) => (y, clean) {
    [noise] n = RandomNormalLike(x) s = Mul(n, level) y = Add(x, s) clean = Tanh(x) }"""


def test_random_operator_is_reported_as_cause(model_file):
    verification = verify(model_file(NOISY), {"x": X, "level": 1.0}, against="onnxruntime")
    assert (verification.passed, verification.culprit.kind, verification.culprit.name) == (False, "random", "noise")
    assert "rounding" not in verification.explanation


def test_random_operator_without_effect_is_not_reported(model_file):
    path, feed = model_file(NOISY), {"x": X, "level": 0.0}
    assert verify(path, feed, against="onnxruntime").passed
    assert verify(path, feed, {"y": X + 1}).culprit is None


def test_random_operator_does_not_mask_fault_in_other_output(model_file):
    verification = verify(model_file(NOISY), {"x": X, "level": 1.0}, against="onnxruntime", rules=[scale_tanh])
    assert verification.culprit.kind == "pass"


def test_expected_files_follow_repeated_outputs(model_file, tmp_path):
    path = model_file("(float[8, 512] x) => (y, y, z) { y = Neg(x) z = Abs(x) }")
    np.savez(expected := tmp_path / "expected.npz", -X, -X, abs(X))
    verification = verify(path, {"x": X}, expected)
    assert (verification.passed, [output.name for output in verification.outputs]) == (True, ["y", "z"])
