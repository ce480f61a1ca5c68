"""Tests of the log records of a load, and of the `--verbose` option that prints them."""

import logging

import pytest

import graphkiln

NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "cache"))


def test_verbose_prints_cache_miss_and_stages_then_cache_hit(cli, model_file):
    path = model_file(NEGATE)
    first, second = (cli.run_command("--verbose", "inspect", path, "--json") for _ in range(2))
    assert first.err.index("cache miss") < first.err.index("importing the model") < first.err.index("optimizing")
    assert "cache hit" not in first.err
    assert second.err.count("cache hit") == 1
    assert "compiling" not in second.err
    assert first.out == second.out == cli.expect_success("inspect", path, "--json")


def test_verbose_escapes_control_characters(cli, model_file, tmp_path):
    result = cli.run_command("-v", "inspect", model_file(NEGATE).rename(tmp_path / "\x1b[2J.onnx"))
    assert r"\x1b[2J.onnx" in result.err
    assert result.err.replace("\n", "").isprintable()


def test_verbose_restores_logger_after_error(cli, tmp_path):
    assert cli.run_command("--verbose", "inspect", tmp_path / "absent.onnx").status == 1
    logger = logging.getLogger("graphkiln")
    assert (logger.level, logger.handlers) == (logging.NOTSET, [])


def test_load_logs_below_warning_level(model_file, caplog):
    with caplog.at_level(logging.DEBUG, "graphkiln"):
        graphkiln.load(model_file(NEGATE))
    assert "compiling: importing the model" in caplog.messages
    assert max(record.levelno for record in caplog.records) < logging.WARNING
