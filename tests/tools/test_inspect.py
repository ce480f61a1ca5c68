"""Tests of the `inspect` and `passes` commands."""

import json
import re

import llvmlite.binding as llvm
import pytest

import graphkiln
from graphkiln.lowering.pipeline import LOWERING_STEPS
from graphkiln.passes import PASSES
from graphkiln.tools.inspect import dump_kernel

SCALE_RELU = """
    (float[n, 3] x) => (float[n, 3] y) <float[3] factor = {1, 2, 3}, float[3] offset = {4, 5, 6}>
    { [times] m = Mul(x, factor) [plus] s = Add(m, offset) [rectify] y = Relu(s) }
"""
GEMM = "(float[30, 40] a, float[40, 50] b) => (y) { y = MatMul(a, b) }"
KERNEL_DUMP_FLAGS = ["--loop-ir", "--llvm-ir", "--assembly"]


def test_json_lists_inputs_outputs_passes_and_kernels(cli, model_file):
    report = json.loads(cli.expect_success("inspect", model_file(SCALE_RELU), "--json"))
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 3]}]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["n", 3]}]
    assert report["passes"]["scale-activation"] == 1
    (kernel,) = report["kernels"]
    assert kernel["sources"] == ["times", "plus", "rectify"]


@pytest.mark.parametrize(
    "nodes",
    [
        "[a] r = Div(x, root) [b] e = Erf(r) [c] g = Add(e, one) [d] p = Mul(x, g) [e] y = Mul(p, half)",
        "[a] m = ReduceMean(x, axes) [b] c = Sub(x, m) [c] q = Mul(c, c) [d] v = ReduceMean(q, axes)"
        " [e] u = Add(v, half) [f] s = Sqrt(u) [g] y = Div(c, s)",
        "[a] p = MatMul(x, w) [b] q = Add(p, one) [c] r = Mul(q, root) [d] s = Add(r, half) [e] y = Relu(s)",
        "[a] p = MatMul(x, w) [b] q = Add(p, row) [c] k = MatMul(x, v) [d] l = Add(k, row) t = Transpose(l)"
        " [e] s = MatMul(q, t) [f] h = Mul(s, half) [g] o = Softmax(h) [h] y = MatMul(o, x)",
        "[a] p = Exp(x) [b] q = Exp(x) [c] y = Sub(p, q)",
    ],
    ids=["gelu", "layer norm", "folded weights", "attention", "duplicates"],
)
def test_kernel_sources_include_all_rewritten_nodes(cli, model_file, nodes):
    constants = "float root = {1.4142135}, float one = {1}, float half = {0.5}, float[2] row = {1, 2}"
    weights = "float[2, 2] w = {1, 2, 3, 4}, float[2, 2] v = {5, 6, 7, 8}"
    text = f"(float[n, 2] x) => (float[n, 2] y) <{constants}, {weights}, int64[1] axes = {{1}}> {{ {nodes} }}"
    kernels = json.loads(cli.expect_success("inspect", model_file(text), "--json"))["kernels"]
    assert {name for kernel in kernels for name in kernel["sources"]} == set(re.findall(r"\[(\w)\]", nodes))


def test_inspect_forwards_compile_options(cli, model_file):
    options = ("--shape", "x=7,3", "--disable", "scale-activation", "--keep", "m")
    report = json.loads(cli.expect_success("inspect", model_file(SCALE_RELU), "--json", *options))
    assert [(x["name"], x["shape"]) for x in report["outputs"]] == [("y", [7, 3]), ("m", [7, 3])]
    assert not report["passes"].get("scale-activation")


def test_tables_match_json(cli, digits_path):
    report, tables = (
        json.loads(cli.expect_success("inspect", digits_path, "--json")),
        cli.expect_success("inspect", digits_path),
    )
    assert all(kernel["name"] in tables for kernel in report["kernels"])
    assert all((name in tables) == bool(count) for name, count in report["passes"].items())
    assert "(batch, 1, 8, 8)" in tables


def test_graph_after_pass_has_fewer_nodes_than_imported_graph(cli, model_file):
    model = model_file(SCALE_RELU)
    before, after = (
        cli.expect_success("inspect", model, "--graph-after", stage) for stage in ("import", "scale-activation")
    )
    assert "scale(" in after
    assert len(after.splitlines()) < len(before.splitlines())


def test_unknown_stage_error_lists_choices(cli, digits_path):
    assert "import, " in cli.expect_error("inspect", digits_path, "--graph-after", "unknown-stage")


def test_every_listed_kernel_has_assembly(cli, digits_path):
    for name in {
        kernel["name"] for kernel in json.loads(cli.expect_success("inspect", digits_path, "--json"))["kernels"]
    }:
        assert "ret" in cli.expect_success("inspect", digits_path, "--assembly", name)


@pytest.mark.parametrize("step", LOWERING_STEPS)
def test_graph_after_accepts_lowering_step(cli, model_file, step):
    stdout = cli.expect_success("inspect", model_file(GEMM), "--graph-after", step)
    assert ("mat_mul(" in stdout) == (step != "select-kernels")


def test_loop_ir_shows_fused_loop_nest(cli, model_file):
    path = model_file("(float[n] x) => (y) { a = Sin(x) y = Neg(a) }")
    (kernel,) = graphkiln.load(path).kernels
    stdout = cli.expect_success("inspect", path, "--loop-ir", kernel.name)
    assert re.search(r"for \w+ in range\(n\):.* load .* sin\(.* neg\(.* store ", stdout, re.S)


def test_every_listed_kernel_has_loop_ir(digits_path):
    for name in {kernel.name for kernel in graphkiln.load(digits_path).kernels}:
        assert " in range(" in dump_kernel(digits_path, name, "loop_ir")


def test_llvm_ir_is_valid_module_with_kernel_and_microkernel(cli, model_file):
    path = model_file(GEMM)
    name = graphkiln.load(path).kernels[-1].name
    module = llvm.parse_assembly(cli.expect_success("inspect", path, "--llvm-ir", name))
    module.verify()
    definitions = [function.name for function in module.functions if not function.is_declaration]
    assert name in definitions
    assert any(definition.startswith("microkernel_") for definition in definitions)


@pytest.mark.parametrize("flag", KERNEL_DUMP_FLAGS)
def test_unknown_kernel_error_names_kernel(cli, model_file, flag):
    assert "'absent'" in cli.expect_error("inspect", model_file(SCALE_RELU), flag, "absent")


def test_dump_kernel_rejects_unknown_level(digits_path):
    with pytest.raises(graphkiln.GraphkilnError, match="unknown level 'llvm'"):
        dump_kernel(digits_path, "loops_0", "llvm")


@pytest.mark.parametrize("other", [["--json"], *([flag, "k"] for flag in KERNEL_DUMP_FLAGS)], ids=" ".join)
def test_dump_options_are_mutually_exclusive(cli, digits_path, other):
    assert "mutually exclusive" in cli.expect_error("inspect", digits_path, "--graph-after", "import", *other, status=2)


def test_passes_lists_every_pass_with_summary(cli):
    assert json.loads(cli.expect_success("passes", "--json")) == {step.name: step.summary for step in PASSES}
    table = cli.expect_success("passes")
    assert all(step.name in table and step.summary in table for step in PASSES)
