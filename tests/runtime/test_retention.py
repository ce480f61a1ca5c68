"""The memory of a large request is released, unless the workload keeps needing it."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_frontend.text_models import generate_floats, parse_text_model
from runtime.models import create_wide_mlp

import graphkiln

#: A large run takes 128 MiB.
PRELUDE = """
model = graphkiln.load(sys.argv[1], threads=1)
small, large = ({"x": np.ones((row_count, 4), np.float32)} for row_count in (1, 16384))
model.run(small)
initial_mb = get_resident_mb()
def get_retained_mb():
    return get_resident_mb() - initial_mb
def run_small_inputs(count):
    for _ in range(count):
        model.run(small)
"""
MODELS = {
    "working memory": lambda: create_wide_mlp()[0],
    "output": lambda: parse_text_model("(float[n,4] x) => (y) <int64[2] r = {1, 512}> { y = Tile(x, r) }"),
}


@pytest.fixture(params=MODELS)
def run_scenario(request, run_script, save_model):
    graphkiln.load(path := save_model(MODELS[request.param]()))
    return lambda text: list(map(int, run_script(PRELUDE + textwrap.dedent(text), path).split()))


def test_memory_is_released_after_small_runs(run_scenario):
    peak_mb, retained_mb = run_scenario("""
        outputs = model.run(large)
        print(get_retained_mb())
        del outputs
        run_small_inputs(10)
        print(get_retained_mb())
    """)
    assert peak_mb >= 120
    assert retained_mb <= 10


def test_memory_is_released_when_idle(run_scenario):
    assert run_scenario("""
        expected = model.run(large)["y"].sum()
        wait_until(lambda: get_retained_mb() <= 10)
        print(int(model.run(large)["y"].sum() == expected))
    """) == [1]


def test_memory_of_idle_contexts_is_released(run_scenario):
    (retained_mb,) = run_scenario("""
        from graphkiln.runtime.context import ExecutionContext
        contexts = [ExecutionContext(model._linked) for _ in range(3)]  # as after three concurrent runs
        outputs = [context.run_model(large) for context in contexts]
        model._idle_contexts[:0] = contexts
        del outputs
        run_small_inputs(10)
        print(get_retained_mb())
    """)
    assert retained_mb <= 10


def test_alternating_workload_keeps_its_memory(run_scenario):
    (retained_mb,) = run_scenario("""
        for _ in range(4):
            model.run(large)
            run_small_inputs(20)
        print(get_retained_mb())
    """)
    assert retained_mb >= 120


def test_child_of_fork_releases_inherited_memory(run_scenario):
    assert run_scenario("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model.run(large)
        if not (child := os.fork()):
            is_released = get_retained_mb() <= 10
            model.run(large)
            wait_until(lambda: get_retained_mb() <= 10)
            os._exit(0 if is_released else 1)
        print(os.waitpid(child, 0)[1])
    """) == [0]


def test_release_does_not_affect_concurrent_runs():
    proto, reference = create_wide_mlp()
    loaded, x = graphkiln.load(proto), generate_floats(5000, 4)
    expected = reference(x.astype(np.float64))

    def run_random_sizes(seed):
        for row_count in np.random.default_rng(seed).choice([1, 7, 5000], 200, p=[0.5, 0.47, 0.03]):
            np.testing.assert_allclose(loaded.run({"x": x[:row_count]})["y"], expected[:row_count], atol=1e-3)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(run_random_sizes, range(4)))
