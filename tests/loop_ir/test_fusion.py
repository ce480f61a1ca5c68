"""Fusion decisions, and the log that explains them."""

import logging

import pytest
from loop_ir.scheduling import schedule_function
from machine_code.native import sample_normal

from graphkiln.ir import constant
from graphkiln.ops import views
from graphkiln.ops.linear import matmul


@pytest.fixture
def fusion_log(caplog):
    caplog.set_level(logging.DEBUG, logger="graphkiln.schedule.fusion")
    return caplog


def test_fusion_logs_inlined_and_materialized_nodes(fusion_log):
    def scale_rows(x, y):
        return x * y.apply("tanh") + y.apply("neg")

    schedule_function(scale_rows, ("f4", (500, 64)), ("f4", (64,)))
    assert fusion_log.messages == [
        "materialize <add float32(500, 64)> from []: it is required in memory",
        "inline <neg float32(64)> from []: only one kernel reads it",
        "inline <mul float32(500, 64)> from []: only one kernel reads it",
        "materialize <tanh float32(64)> from []: recomputing it would cost more than storing it",
    ]


def test_fusion_logs_epilogue(fusion_log):
    schedule_function(lambda x: matmul(x, constant(sample_normal(0, 32, 32))) * 3, ("f4", (12, 32)))
    assert any(text.startswith("inline <matmul") and "becomes its epilogue" in text for text in fusion_log.messages)


@pytest.mark.parametrize(("cpu", "expected_count"), [("haswell", 1), ("skylake-avx512", 2)])
def test_epilogue_fuses_if_stores_are_contiguous_within_target_vectors(cpu, expected_count):
    def split_heads(x):
        projected = matmul(x, constant(sample_normal(0, 32, 32)))
        return views.transpose(views.reshape(projected, (12, 4, 8)), (1, 0, 2))

    assert len(schedule_function(split_heads, ("f4", (12, 32)), cpu=cpu)) == expected_count
