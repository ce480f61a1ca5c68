"""Loading without a home directory, on a small stack, after an interrupt, and with other dependency versions."""

import json
import pwd

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_frontend.text_models import generate_floats, parse_text_model
from runtime.models import assert_matches_reference, create_mlp

import graphkiln
from graphkiln.cli import main

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.mark.parametrize("configured", [None, "~/cache"])
def test_load_without_home_directory(monkeypatch, tmp_path, capsys, configured):
    for name in ("HOME", "XDG_CACHE_HOME", "GRAPHKILN_CACHE"):
        monkeypatch.delenv(name, raising=False)
    if configured:
        monkeypatch.setenv("GRAPHKILN_CACHE", configured)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    proto, reference = create_mlp()
    assert_matches_reference(graphkiln.load(proto), reference)
    assert not list(tmp_path.iterdir())
    assert main(["cache", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["folder"] is None
    assert main(["cache", "--clear"]) == 0
    assert "no home directory" in capsys.readouterr().out


@pytest.mark.parametrize("caller", ["main", "thread"])
def test_load_and_run_with_minimum_thread_stack(run_script, save_model, caller):
    proto = parse_text_model("""(float[1,64,n,24] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w) t = Transpose<perm=[0,1,3,2]>(c) s = MatMul(c, t) p = Softmax(s) y = MatMul(p, c)
    }""")
    proto.graph.initializer.append(numpy_helper.from_array(generate_floats(64, 64, 3, 3) / 24, "w"))
    stdout = run_script(
        """
        import pickle, threading
        threading.stack_size(32768)
        def load_and_run():
            graphkiln.load(sys.argv[1])
            model = pickle.loads(pickle.dumps(graphkiln.load(sys.argv[1])))
            feed = {"x": np.ones((1, 64, 24, 24), np.float32)}
            model.profile(feed, 1), model.trace(feed)
            print(model.run(feed)["y"].sum(), threading.stack_size())
        threading.Thread(target=load_and_run).start() if sys.argv[2] == "thread" else load_and_run()
        """,
        path := save_model(proto),
        caller,
    )
    assert stdout == f"{graphkiln.load(path).run({'x': np.ones((1, 64, 24, 24), np.float32)})['y'].sum()!s} 32768"


@pytest.mark.parametrize(
    ("module", "expression"),
    [
        ("verify", "tool.verify(path).passed"),
        ("convert", "tool.convert(path, path + '.kiln').after.bytes"),
        ("quantize", "tool.quantize(path, path + '.kiln', 'weight').after.bytes"),
        ("inspect", "tool.graph_after(path, 'import') and tool.assembly(path, tool.inspect(path).kernels[0].name)"),
        ("export", "tool.export(path, path + '.export').files"),
    ],
)
def test_tool_with_minimum_thread_stack(run_script, save_model, module, expression):
    stdout = run_script(
        f"""
        import threading
        import graphkiln.tools.{module} as tool
        path = sys.argv[1]
        threading.stack_size(32768)
        threading.Thread(target=lambda: print(bool({expression}))).start()
        """,
        save_model(create_mlp()[0]),
    )
    assert stdout == "True"


def test_child_compiles_after_interrupted_compile(run_script, save_model):
    stdout = run_script(
        """
        import signal, threading, warnings
        from llvmlite.binding import ffi
        from graphkiln.codegen import object_code
        warnings.simplefilter("ignore", DeprecationWarning)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compile_module, forking = object_code.emit_object, threading.Event()
        def interrupt_inside_llvm(module):
            object_code.emit_object = compile_module
            with ffi.lib._lock:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                forking.wait()
                return compile_module(module)
        object_code.emit_object = interrupt_inside_llvm
        try:
            graphkiln.load(sys.argv[1])
        except KeyboardInterrupt:
            os.register_at_fork(before=forking.set)
        if not (child := os.fork()):
            signal.alarm(300)
            graphkiln.load(sys.argv[1])
            os._exit(0)
        print(forking.is_set(), os.waitpid(child, 0)[1])
        """,
        save_model(create_mlp()[0]),
    )
    assert stdout == "True 0"


def test_cache_key_covers_dependency_versions(run_script, tmp_path):
    stdout = run_script(
        """
        from graphkiln.runtime.cache import digests
        keys = {digests.compute_toolchain_digest.__wrapped__()}
        sys.path.insert(0, sys.argv[1])
        for name in ("unrelated", "onnx", "numpy", "ml_dtypes", "protobuf"):
            Path(sys.argv[1], f"{name}-99.0.dist-info").mkdir()
            keys.add(digests.compute_toolchain_digest.__wrapped__())
            print(len(keys), end=" ")
        print("onnx" in sys.modules)
        """,
        tmp_path,
    )
    assert stdout == "1 2 3 4 5 False"


def test_overwriting_cache_entry_does_not_affect_loaded_models(run_script, save_model, cache_directory):
    graphkiln.load(path := save_model(create_mlp(1100)[0]))
    stdout = run_script(
        """
        import warnings
        from graphkiln.runtime.cache import entry_format
        warnings.simplefilter("ignore", DeprecationWarning)
        entry_format._MAX_FAULTS_PER_HUGE_PAGE = 10**9  # map the weights on any file system
        model, feed = graphkiln.load(sys.argv[1]), {"x": np.ones((1, 1100), np.float32)}
        expected, entry = model.run(feed)["y"], Path(sys.argv[2])
        (ready_read, ready_write), (done_read, done_write) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.write(ready_write, b"x"), os.close(done_write), os.read(done_read, 1)
            os._exit(int((model.run(feed)["y"] != expected).any()))
        os.read(ready_read, 1)
        entry.write_bytes(b"truncated")
        os.close(done_write)
        print((model.run(feed)["y"] == expected).all(), os.waitpid(child, 0)[1])
        """,
        path,
        *cache_directory.iterdir(),
    )
    assert stdout == "True 0"
