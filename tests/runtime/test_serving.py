"""Threads, forks, pickles, memory and signals."""

import copy
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_frontend.text_models import generate_floats, parse_text_model
from runtime.models import assert_matches_reference, create_counting_loop, create_mlp

import graphkiln
from graphkiln import GraphkilnError, abi


def test_concurrent_runs_match_single_threaded_results():
    proto, _ = create_mlp(256)
    single_threaded, multi_threaded = graphkiln.load(proto, threads=1), graphkiln.load(proto, threads=4)
    inputs = [generate_floats(row_count, 256) for row_count in (0, 1, 2, 7, 33, 130)]
    expected = [single_threaded.run({"x": x})["y"].tobytes() for x in inputs]

    def run_random_inputs(seed):
        order = np.random.default_rng(seed).integers(len(inputs), size=100)
        return all(multi_threaded.run({"x": inputs[n]})["y"].tobytes() == expected[n] for n in order)

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(run_random_inputs, range(8)))


def test_models_share_one_pool_that_sleeps_when_idle(run_script, save_model):
    paths = [save_model(create_mlp(256, factor)[0], f"{factor}.onnx") for factor in (1, 2)]
    for path in paths:
        graphkiln.load(path)
    stdout = run_script(
        """
        import time
        before = get_thread_states().keys()
        for path in sys.argv[1:]:
            graphkiln.load(path, threads=3).run({"x": np.ones((256, 256), np.float32)})
        while "R" in (states := [state for thread_id, state in get_thread_states().items() if thread_id not in before]):
            time.sleep(0.01)
        print(*states, *{len(os.sched_getaffinity(thread_id)) for thread_id in get_thread_states()})
        """,
        *paths,
    )
    assert stdout.split() == ["S", "S", str(len(os.sched_getaffinity(0)))]


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/a:b", {"cpu/a:b/cpu.cfs_quota_us": "400000", "cpu/a:b/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/outside", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_limits_default_thread_count(tmp_path, monkeypatch, memberships, files, expected):
    for name, text in {**files, "memberships": memberships}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(abi, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(abi, "CGROUP_MEMBERSHIP_FILE", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert graphkiln.load(create_mlp()[0]).threads == expected


def test_thread_count_is_clamped_to_pool_size():
    assert graphkiln.load(create_mlp()[0], threads=1000).threads == 256


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2,), (2, 3)], "input 'a' has shape (2), but the model expects (n, 3)"),
        ([(2, 3), (2, 4)], "input 'b' has shape (2, 4), but the model expects (n, 3)"),
        ([(2, 3), (5, 3)], "input 'b' has shape (5, 3), but dimension 'n' of input 'a' is 2"),
    ],
)
def test_run_rejects_invalid_shape(shapes, message):
    loaded = graphkiln.load(parse_text_model("(float[n,3] a, float[n,3] b) => (y) { y = Concat<axis=1>(a, b) }"))
    with pytest.raises(GraphkilnError) as error:
        loaded.run({name: np.zeros(shape, np.float32) for name, shape in zip("ab", shapes, strict=True)})
    assert str(error.value) == message
    assert loaded.run({"a": [[1, 2, 3]], "b": [[4, 5, 6]]})["y"].tolist() == [[1, 2, 3, 4, 5, 6]]


def test_run_rejects_dimension_above_limit():
    loaded = graphkiln.load(parse_text_model("(float[n,m] x) => (y) { y = Neg(x) }"))
    with pytest.raises(GraphkilnError, match=r"shape \(0, 2147483648\), but each dimension must be from 0 to"):
        loaded.run({"x": np.zeros((0, 2**31), np.float32)})


@pytest.mark.parametrize("runs", ["a", 0, 1.5, None, 10**12])
def test_profile_rejects_invalid_run_count(runs):
    with pytest.raises(GraphkilnError, match="runs must be"):
        graphkiln.load(create_mlp()[0]).profile({"x": generate_floats(1, 64)}, runs)


def test_child_forked_during_run_starts_its_own_workers(run_script, save_model):
    path = save_model(create_mlp(256)[0])
    graphkiln.load(path)
    stdout = run_script(
        """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model, feed, done = graphkiln.load(sys.argv[1], threads=2), {"x": np.ones((300, 256), np.float32)}, []
        expected = model.run(feed)["y"]
        def run_until_done():
            while not done:
                model.run(feed)
        threading.Thread(target=run_until_done).start()
        for _ in range(10):
            if not (child := os.fork()):
                results = [each.run(feed)["y"] for each in (model, graphkiln.load(sys.argv[1]))]
                os._exit(0 if (np.array(results) == expected).all() and len(get_thread_states()) > 1 else 1)
            print(os.waitpid(child, 0)[1], end="")
        done.append(True)
        """,
        path,
    )
    assert stdout == "0" * 10


def test_pickle_runs_without_model_file_or_cache(run_script, save_model, tmp_path, monkeypatch):
    proto, reference = create_mlp()
    loaded = graphkiln.load(path := save_model(proto), threads=3)
    (tmp_path / "pickle").write_bytes(pickle.dumps(loaded))
    path.unlink()
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path / "empty"))
    stdout = run_script(
        """
        import pickle
        model = pickle.loads(Path(sys.argv[1]).read_bytes())
        print(model.threads, model.run({"x": np.ones((1, 64), np.float32)})["y"][0, 0], "onnx" in sys.modules)
        """,
        tmp_path / "pickle",
    ).split()
    assert stdout[::2] == ["3", "False"]
    assert float(stdout[1]) == pytest.approx(reference(np.ones(64, np.float32))[0], 1e-4)
    assert_matches_reference(copy.deepcopy(loaded), reference)


def test_closed_model_raises_error_and_outputs_stay_valid():
    proto, reference = create_mlp()
    x = generate_floats(1000, 64)
    with graphkiln.load(proto) as loaded:
        y = loaded.run({"x": x})["y"]
    loaded.close()
    for operation in (loaded.run, loaded.profile, lambda _: pickle.dumps(loaded)):
        with pytest.raises(GraphkilnError, match="the model is closed"):
            operation({"x": x})
    np.testing.assert_allclose(y, reference(x), atol=1e-4)


def test_close_lets_active_runs_finish():
    proto, reference = create_mlp(256)
    loaded, started_barrier = graphkiln.load(proto), threading.Barrier(5)

    def run_until_closed():
        assert_matches_reference(loaded, reference, 300)
        started_barrier.wait()
        while True:
            assert_matches_reference(loaded, reference, 300)

    with ThreadPoolExecutor(4) as callers:
        futures = [callers.submit(run_until_closed) for _ in range(4)]
        started_barrier.wait()
        loaded.close()
    assert {str(future.exception()) for future in futures} == {"the model is closed"}


def test_memory_is_stable_across_shapes_and_released_on_close(run_script, save_model, cache_directory):
    stdout = run_script(
        """
        import gc
        graphkiln.load(sys.argv[1], disable=["dead-code"]).close()  # the compiler's own memory
        gc.disable()
        x = np.ones((1200, 3072), np.float32)
        for _ in ("compiled", "cached"):
            start = get_resident_mb()
            with graphkiln.load(sys.argv[1]) as model:
                model.run({"x": x})
                full = get_resident_mb()
                for row_count in range(1, 40):
                    model.run({"x": x[:row_count]})
                print(full - start, get_resident_mb() - full, end=" ")
            print(get_resident_mb() - start)
        """,
        save_model(create_mlp(3072)[0]),
    )
    for line in stdout.splitlines():
        loaded_mb, growth_mb, remaining_mb = map(int, line.split())
        assert loaded_mb >= 50
        assert max(growth_mb, remaining_mb) <= 10


def test_output_memory_is_reused_only_after_deletion():
    loaded = graphkiln.load(parse_text_model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    inputs = [generate_floats(size) for size in (50_000, 50_001, 49_000, 50_002)]
    views = [loaded.run({"x": x})["y"][1:] for x in inputs]
    freed_address = loaded.run({"x": inputs[0]})["y"].ctypes.data
    y = loaded.run({"x": inputs[1]})["y"]
    assert (y.ctypes.data, y.flags.owndata, y.flags.writeable) == (freed_address, True, True)
    y.resize(200_000, refcheck=False)
    np.testing.assert_array_equal(y, np.concatenate([-inputs[1], np.zeros(149_999)]))
    for view, x in zip(views, inputs, strict=True):
        np.testing.assert_array_equal(view, -x[1:])
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_run_leaks_no_references(run_script, save_model):
    """Check that runs leave reference counts unchanged, using `run_script` on a model from `save_model`.

    The count is taken in a subprocess, because the garbage of other tests also refers to NumPy's dtypes.
    """
    before, after = run_script(
        """
        import gc
        loaded = graphkiln.load(sys.argv[1])
        x, valid_index, invalid_index = np.ones(20_000, np.float32), np.array([0]), np.array([99_999])
        tracked_objects = [x, valid_index, invalid_index, x.dtype, valid_index.dtype, loaded.outputs[0].name]

        def count_references():
            rejected_count = 0
            loaded.run({"x": x, "i": valid_index})
            for feed in ({"x": x, "i": invalid_index}, {"x": x}, {"x": valid_index, "i": x}):
                try:
                    loaded.run(feed)
                except graphkiln.GraphkilnError:
                    rejected_count += 1
            gc.collect()
            return rejected_count, *map(sys.getrefcount, tracked_objects)

        count_references()
        print(*count_references())
        print(*count_references())
        """,
        save_model(
            parse_text_model("(float[n] x, int64[1] i) => (float[1] y, int64[1,m] z) {y=Gather(x,i) z=NonZero(x)}")
        ),
    ).splitlines()
    assert before == after
    assert before.startswith("3 ")


def test_signal_handler_cancels_loop_only_by_raising():
    loaded, quotients = graphkiln.load(create_counting_loop()), []

    def handle_timer(*_):
        quotients.append(np.float32(1e-38) / 8)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01 * (len(quotients) < 2))
        if len(quotients) == 2:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, handle_timer)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            loaded.run({"trip_count": np.array(2**62), "x": np.array(0, np.float32)})
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert all(quotients)  # the handler ran without flushing subnormals
    assert loaded.run({"trip_count": np.array(1), "x": np.array(0, np.float32)})["y"] == pytest.approx(1)


def test_process_exits_while_daemon_threads_run_models(run_script, save_model):
    paths = save_model(create_counting_loop()), save_model(create_mlp(256)[0], "dense.onnx")
    for path in paths:
        graphkiln.load(path)
    stdout = run_script(
        """
        import threading, time
        def run_forever(path, feed):
            model = graphkiln.load(path, threads=2)
            ready.wait()
            while True:
                model.run(feed)
        ready = threading.Barrier(3)
        feeds = {"trip_count": 2**62, "x": 0.0}, {"x": np.ones((999, 256), np.float32)}
        for arguments in zip(sys.argv[1:], feeds):
            threading.Thread(target=run_forever, args=arguments, daemon=True).start()
        ready.wait()
        time.sleep(0.2)
        print("exiting")
        """,
        *paths,
    )
    assert stdout == "exiting"


def test_ctrl_c_does_not_wait_for_llvm(start_script, save_model, cache_directory):
    process = start_script(
        """
        import ctypes, signal
        from graphkiln.codegen import object_code
        from graphkiln.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile_module = object_code.emit_object
        def block_forever(module):
            if "kiln_run" not in module.functions:
                return compile_module(module)
            print("compiling", flush=True)
            while True:  # like a call into LLVM, this ignores signals
                mutex = ctypes.create_string_buffer(64)
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        object_code.emit_object = block_forever
        sys.exit(main(["inspect", sys.argv[1]]))
        """,
        save_model(create_mlp()[0]),
    )
    assert process.stdout.readline() == "compiling\n"
    time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=600)[1]
    assert process.returncode == 130
    assert not list(cache_directory.glob("*"))


def test_compile_shows_progress_only_on_terminal(start_script, run_script, save_model, cache_directory, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    controller, replica = os.openpty()
    process = start_script("graphkiln.load(sys.argv[1])", save_model(create_mlp()[0]), stderr=replica)
    os.close(replica)
    terminal_output = b""
    with open(controller, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:  # Linux ends a terminal's output with an error
            terminal_output += terminal.read(4096)
    assert b"compiling: importing the model" in terminal_output
    assert process.communicate()[0] == ""
    assert run_script("graphkiln.load(sys.argv[1])", save_model(create_mlp(factor=2)[0])) == ""
