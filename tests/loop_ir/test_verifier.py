"""Tests that the verifier accepts valid kernels and names the violated invariant of an invalid one."""

from dataclasses import replace

import pytest
from loop_ir.scheduling import schedule_function
from machine_code.native import sample_normal

from graphkiln.ir import constant
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT64
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Apply, Load, MemRef, Reduction, Store, get_loop_var
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.loop_ir.verifier import VerificationError, verify_kernel
from graphkiln.ops.linear import matmul
from graphkiln.schedule import inliner

ROW, COLUMN = get_loop_var("row", 4), get_loop_var("column", 8)
ARGUMENT_DTYPES = [FLOAT32, INT64]
X, INDEX, ELEMENT = Load(MemRef(0, ROW, FLOAT32)), Load(MemRef(1, ROW, INT64)), Load(MemRef(0, COLUMN, FLOAT32))


def build_nest(value):
    return LoopNest((ROW,), (), (Store(X.ref, value),), ROW)


def build_gather(index, predicate=()):
    return Load(MemRef(0, expr.get_indirect_index(index, 4, predicate, 0), FLOAT32))


@pytest.mark.parametrize(
    "value",
    [
        Apply(FLOAT32, "fma", (X, X, X)),
        Apply(FLOAT32, "where", (Apply(BOOL, "less", (INDEX, INDEX)), X, expr.Convert(FLOAT32, INDEX))),
        Reduction(FLOAT32, "mean", (COLUMN,), ELEMENT),
        Load(X.ref, after=Reduction(INT64, "add", (COLUMN,), INDEX)),
        build_gather(INDEX),
    ],
)
def test_verifier_accepts_valid_nest(value):
    assert verify_kernel(build_nest(value), ARGUMENT_DTYPES) is None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Apply(FLOAT32, "add", (X, INDEX)), r"add expects operand dtypes \(float32, float32\), got \(float32, int64\)"),
        (Apply(FLOAT32, "fma", (X, X)), r"fma expects operand dtypes \(float32, float32, float32\)"),
        (Apply(FLOAT32, "where", (X, X, X)), r"where expects operand dtypes \(bool, float32, float32\)"),
        (Apply(FLOAT32, "less", (X, X)), "less is not defined for operand dtype float32 and result dtype float32"),
        (Apply(FLOAT32, "xor", (X, X)), "xor is not defined for operand dtype float32"),
        (Apply(FLOAT32, "cube", (X,)), "unknown scalar operation 'cube'"),
        (INDEX, r"Store expects operand dtypes \(float32\), got \(int64\)"),
        (expr.Select(FLOAT32, (ROW - 1,), X, INDEX), "Select expects operand dtypes"),
        (Reduction(FLOAT32, "add", (COLUMN,), INDEX), "Reduction expects operand dtypes"),
        (expr.Reinterpret(FLOAT32, INDEX), "equal item sizes, got operand dtype int64 and result dtype float32"),
        (build_gather(X), "Load requires an indirect index of an integer dtype, got float32"),
        (ELEMENT, "loop variable column is not bound"),
        (Load(X.ref, (COLUMN - 1,)), "loop variable column is not bound"),
        (build_gather(INDEX, (COLUMN - 1,)), "loop variable column is not bound"),
        (Load(MemRef(2, ROW, FLOAT32)), "argument index 2 is out of range for 2 arguments"),
        (Load(MemRef(-1, ROW, FLOAT32)), "argument index -1 is out of range"),
        (expr.Convert(FLOAT32, expr.BufferAddress(INT64, 2)), "argument index 2 is out of range"),
        (Load(MemRef(1, ROW, FLOAT32)), "argument 1 has dtype int64, but is accessed as float32"),
        (Load(MemRef(expr.ACCUMULATORS, ROW, FLOAT32)), "scratch buffer 'accumulators' is not available"),
    ],
)
def test_verifier_rejects_invalid_value(value, message):
    with pytest.raises(VerificationError, match=message):
        verify_kernel(build_nest(value), ARGUMENT_DTYPES)


def test_verifier_rejects_unbound_vector_loop():
    with pytest.raises(VerificationError, match="loop variable column is not bound"):
        verify_kernel(replace(build_nest(X), vector_loop=COLUMN), ARGUMENT_DTYPES)


def test_verifier_checks_parameters_and_epilogue_of_tuned_kernel():
    (launch,) = schedule_function(lambda x: matmul(x, constant(sample_normal(0, 32, 32))), ("f4", (12, 32)))
    kernel, dtypes = launch.kernel, [buffer.dtype for buffer in launch.arguments]
    with pytest.raises(VerificationError, match="argument index 9 is out of range"):
        verify_kernel(replace(kernel, weights=kernel.weights._replace(buffer=9)), dtypes)
    with pytest.raises(VerificationError, match="loop variable a0 is not bound"):
        verify_kernel(replace(kernel, epilogue=replace(kernel.epilogue, rows=())), dtypes)


def test_verifier_runs_on_kernels_that_tests_schedule(monkeypatch):
    monkeypatch.setattr(inliner, "build_literal", lambda value, _: expr.build_literal(value, INT64))
    with pytest.raises(VerificationError, match="add expects operand dtypes"):
        schedule_function(lambda x: x + 1, ("f4", (8,)))
