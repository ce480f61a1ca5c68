"""The cache of compiled models: a missing, corrupt or unwritable entry causes only a recompile."""

import json
import logging
import os
import resource
import signal

import numpy as np
import pytest
from onnx_frontend.text_models import generate_floats
from runtime.models import assert_matches_reference, create_mlp

import graphkiln
from graphkiln import compiler
from graphkiln.cli import main
from graphkiln.runtime.cache import entry_format, store

pytestmark = pytest.mark.usefixtures("cache_directory")
_RUN_SCRIPT = 'print(graphkiln.load(sys.argv[1]).run({"x": np.ones((1, 64), np.float32)})["y"].sum())'


@pytest.fixture
def compile_calls(monkeypatch):
    """A list that receives the arguments of each call to `compile_model`."""
    calls, compile_model = [], compiler.compile_model
    monkeypatch.setattr(compiler, "compile_model", lambda *a, **k: calls.append(a) or compile_model(*a, **k))
    return calls


def test_cache_hit_imports_neither_llvm_nor_compiler(run_script, save_model):
    graphkiln.load(path := save_model(create_mlp()[0]))
    stdout = run_script(
        f"{_RUN_SCRIPT}; print('llvm' in Path('/proc/self/maps').read_text(), 'graphkiln.ir' in sys.modules)", path
    )
    assert stdout.split()[1:] == ["False", "False"]


@pytest.mark.parametrize("max_faults", [0, 10**9], ids=["copied", "mapped"])
def test_large_weights_survive_entry_deletion(compile_calls, monkeypatch, max_faults):
    monkeypatch.setattr(entry_format, "_MAX_FAULTS_PER_HUGE_PAGE", max_faults)
    proto, reference = create_mlp(1100)
    graphkiln.load(proto)
    loaded = graphkiln.load(proto)
    assert main(["cache", "--clear"]) == 0
    assert_matches_reference(loaded, reference)
    assert len(compile_calls) == 1


@pytest.mark.parametrize("has_external_data", [False, True])
def test_load_detects_modified_file_with_same_size_and_mtime(save_model, tmp_path, compile_calls, has_external_data):
    for factor in (1, 2):
        (tmp_path / "data").unlink(missing_ok=True)
        proto, reference = create_mlp(factor=factor)
        path = save_model(proto, save_as_external_data=has_external_data, location="data")
        for file in tmp_path.iterdir():
            os.utime(file, (1e9, 1e9))
        for _ in range(2):
            assert_matches_reference(graphkiln.load(path), reference)
    assert len(compile_calls) == 2


def test_model_modified_during_compile_is_not_cached(save_model, monkeypatch, cache_directory):
    path, compile_model = save_model(create_mlp()[0]), compiler.compile_model
    monkeypatch.setattr(compiler, "compile_model", lambda _, *a: compile_model(save_model(create_mlp(factor=2)[0]), *a))
    graphkiln.load(path)
    assert not list(cache_directory.glob("*"))


def test_load_recompiles_corrupt_cache_entry(cache_directory, compile_calls):
    proto, reference = create_mlp()
    graphkiln.load(create_mlp(factor=2)[0])
    (other_entry,) = cache_directory.iterdir()
    graphkiln.load(proto)
    (entry,) = set(cache_directory.iterdir()) - {other_entry}
    original = entry.read_bytes()
    offsets = (0, 17_000, len(original) - 100, len(original) - 20, len(original) - 1)
    flipped = [original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :] for offset in offsets]
    corrupt_contents = [b"", original[:5], original[:-1], original + b"\0", other_entry.read_bytes(), *flipped]
    for content in corrupt_contents:
        entry.write_bytes(content)
        assert main(["cache"]) == 0
        assert_matches_reference(graphkiln.load(proto), reference)
    assert_matches_reference(graphkiln.load(proto), reference)
    assert len(compile_calls) == 2 + len(corrupt_contents)


def test_load_ignores_world_writable_entry(cache_directory, compile_calls):
    graphkiln.load(create_mlp()[0])
    next(cache_directory.iterdir()).chmod(0o666)
    graphkiln.load(create_mlp()[0])
    assert len(compile_calls) == 2


def test_concurrent_processes_write_one_entry(start_script, save_model, cache_directory):
    proto, reference = create_mlp()
    path = save_model(proto)
    for process in [start_script(_RUN_SCRIPT, path) for _ in range(3)]:
        assert float(process.communicate()[0]) == pytest.approx(reference(np.ones(64, np.float32)).sum(), 1e-4)
    assert [file.suffix for file in cache_directory.iterdir()] == [".program"]


def test_partial_entry_of_killed_writer_is_evicted(start_script, save_model, cache_directory):
    proto, reference = create_mlp()
    size_limited_script = """
        import signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        graphkiln.load(sys.argv[1])
    """
    path = save_model(proto)
    assert start_script(size_limited_script, path).wait() == -signal.SIGXFSZ
    (partial_entry,) = cache_directory.iterdir()
    os.utime(partial_entry, (1e9, 1e9))
    assert_matches_reference(graphkiln.load(path), reference)
    assert [file.suffix for file in cache_directory.iterdir()] == [".program"]


def test_full_disk_leaves_no_partial_entry(cache_directory):
    (proto, reference), previous_limits = create_mlp(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, previous_limits[1]))
    try:
        loaded = graphkiln.load(proto)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
    assert_matches_reference(loaded, reference)
    assert not list(cache_directory.iterdir())


def test_load_succeeds_if_cache_directory_cannot_be_created(cache_directory, capsys):
    cache_directory.write_text("a file")
    proto, reference = create_mlp()
    assert_matches_reference(graphkiln.load(proto), reference)
    assert main(["cache"]) == 1
    assert "cannot read the cache" in capsys.readouterr().err


def test_least_recently_used_entry_is_evicted(cache_directory, monkeypatch, compile_calls):
    first, second, third = (create_mlp(factor=factor)[0] for factor in (1, 2, 3))
    graphkiln.load(first)
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", int(2.5 * next(cache_directory.iterdir()).stat().st_size))
    graphkiln.load(second)
    for entry in cache_directory.iterdir():
        os.utime(entry, (1e9, 1e9))
    for proto in (first, third, first):
        graphkiln.load(proto)
    assert (len(compile_calls), len(list(cache_directory.iterdir()))) == (3, 2)


def test_cache_logs_miss_hit_rejection_and_eviction(cache_directory, monkeypatch, caplog):
    def load_and_get_log(factor):
        caplog.clear()
        graphkiln.load(create_mlp(factor=factor)[0])
        return caplog.text

    caplog.set_level(logging.DEBUG, "graphkiln.runtime.cache")
    assert "cache miss" in load_and_get_log(1)
    assert "cache hit" in load_and_get_log(1)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes() + b"\0")
    assert "checksum mismatch" in load_and_get_log(1)
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", entry.stat().st_size)
    assert f"evicted cache entry {entry}" in load_and_get_log(2)


def test_converted_model_is_listed_under_output_path(save_model, cache_directory, tmp_path, capsys):
    assert main(["convert", str(save_model(create_mlp()[0])), str(output := tmp_path / "dense.kiln")]) == 0
    assert "on synthetic inputs" in capsys.readouterr().out
    assert main(["cache", "--json"]) == 0
    assert [x["model"] for x in json.loads(capsys.readouterr().out)["entries"]] == [str(output)]


def test_cache_command_lists_and_clears_only_entries(save_model, cache_directory, capsys):
    def run_cache_command(*options):
        assert main(["cache", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    assert run_cache_command()["entries"] == []
    loaded = graphkiln.load(path := save_model(create_mlp()[0]))
    size = next(cache_directory.iterdir()).stat().st_size
    (cache_directory / "my.program").write_text("mine")
    assert [(x["model"], x["precision"], x["bytes"]) for x in run_cache_command()["entries"]] == [
        (str(path), "fp32", size)
    ]
    assert run_cache_command("--clear")["cleared_bytes"] == size
    assert [file.name for file in cache_directory.iterdir()] == ["my.program"]
    assert loaded.run({"x": generate_floats(1, 64)})["y"].any()
