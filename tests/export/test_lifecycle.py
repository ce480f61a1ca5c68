"""The lifetime of an exported model's weights, working memory and threads."""

import os

import numpy as np
import pytest
from export.programs import STRICT_CFLAGS, check_output, requires_c_compiler
from onnx_frontend.text_models import parse_text_model
from runtime.models import create_mlp, create_wide_mlp

from graphkiln import abi
from graphkiln.tools.export import export

pytestmark = requires_c_compiler

PRELUDE = r"""
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
#include "model.h"

long read_status(const char *format) {
    char line[4096];
    long number = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file) && sscanf(line, format, &number) != 1) {}
    fclose(file);
    return number;
}
#define RESIDENT_MB (read_status("VmRSS: %ld") >> 10)
#define THREAD_COUNT read_status("Threads: %ld")
#define WAIT_UNTIL(condition) for (int attempt = 0; !(condition); attempt++) assert(attempt < 12000), usleep(10000)

float x[1 << 20], y[1 << 20];
#define RUN(run, state, rows, width, result) do { \
    const int64_t shape[] = {rows, width}; \
    graphkiln_tensor input = {x, sizeof x, 2, shape}, output = {result, sizeof result, 0, NULL}; \
    assert(run(state, &input, &output) == GRAPHKILN_OK); \
} while (0)
"""


def run_program(directory, source, objects=("model.o",)):
    (directory / "test.c").write_text(PRELUDE + source)
    flags = [flag for flag in STRICT_CFLAGS.split() if flag != "-pedantic"]  # ISO C cannot convert the result of dlsym
    check_output("cc", *flags, "test.c", *objects, "-lm", "-ldl", "-pthread", directory=directory)
    return check_output("./a.out", directory=directory)


def test_shared_states_outlive_the_original(tmp_path):
    proto, reference = create_mlp(2048)
    export(proto, tmp_path)
    stdout = run_program(
        tmp_path,
        r"""
        void *share_repeatedly(void *state) {
            float row[2048];
            for (int count = 0; count < 20000; count++) {
                model_state *next = model_share(state);
                model_destroy(state);
                state = next;
            }
            RUN(model_run, state, 1, 2048, row);
            model_destroy(state);
            printf("%f\n", row[0]);
            return NULL;
        }
        int main(void) {
            long initial_mb = RESIDENT_MB;
            model_state *state = model_create("model.weights", 2);
            pthread_t threads[4];
            for (int n = 0; n < 2048; n++) x[n] = 1;
            assert(RESIDENT_MB - initial_mb >= 15);
            for (int n = 0; n < 4; n++) pthread_create(threads + n, NULL, share_repeatedly, model_share(state));
            model_destroy(state);
            for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
            assert(RESIDENT_MB - initial_mb <= 8);
            return 0;
        }
        """,
    )
    np.testing.assert_allclose(list(map(float, stdout.split())), [reference(np.ones(2048))[0]] * 4, atol=1e-4)


@pytest.fixture(scope="module")
def wide_mlp_directory(tmp_path_factory):
    export(create_wide_mlp()[0], directory := tmp_path_factory.mktemp("wide"))
    return directory


def test_working_memory_is_released(wide_mlp_directory):
    stdout = run_program(
        wide_mlp_directory,
        r"""
        int main(void) {
            model_state *state = model_create("model.weights", 1), *unused = model_share(state);
            long initial_mb = RESIDENT_MB;
            RUN(model_run, unused, 16384, 4, y);
            RUN(model_run, state, 16384, 4, y);
            printf("%ld\n", RESIDENT_MB - initial_mb);
            for (int n = 0; n < 10; n++) RUN(model_run, state, 1, 4, y);
            printf("%ld\n", RESIDENT_MB - initial_mb);
            RUN(model_run, model_share(state), 16384, 4, y);
            WAIT_UNTIL(RESIDENT_MB - initial_mb <= 10);
            return 0;
        }
        """,
    )
    peak_mb, retained_mb = map(int, stdout.split())
    assert peak_mb >= 120
    assert retained_mb <= 10


def test_data_dependent_output_survives_release(tmp_path):
    proto = parse_text_model("""(float[n,4] x) => (y) <int64[2] r = {1, 64}, int64[1] axis = {1}> {
        t = Tile(x, r) c = CumSum(t, axis) u = Transpose(c) d = CumSum(u, axis)
        v = Transpose(d) m = ReduceMax<keepdims=0>(v, axis) y = NonZero(m) }""")
    export(proto, tmp_path)
    stdout = run_program(
        tmp_path,
        r"""
        int main(void) {
            model_state *state = model_create("model.weights", 1);
            const int64_t shape[] = {1 << 17, 4};
            graphkiln_tensor input = {x, sizeof x, 2, shape}, output = {NULL, 0, 0, NULL};
            long long sum = 0;
            for (int n = 0; n < 1 << 19; n++) x[n] = 1;
            long initial_mb = RESIDENT_MB;
            assert(model_run(state, &input, &output) == GRAPHKILN_OK);
            WAIT_UNTIL(THREAD_COUNT == 2 && RESIDENT_MB - initial_mb <= 16);
            for (int n = 0; n < output.shape[1]; n++) sum += ((int64_t *)output.data)[n];
            printf("%lld\n", sum);
            return model_run(state, &input, &output);
        }
        """,
    )
    assert int(stdout) == sum(range(1 << 17))


def test_library_can_be_unloaded(wide_mlp_directory):
    check_output("cc", "-shared", "model.o", "-lm", "-pthread", "-o", "model.so", directory=wide_mlp_directory)
    stdout = run_program(
        wide_mlp_directory,
        r"""
        #define FIND(name) ((__typeof__(name) *)dlsym(library, #name))
        int main(void) {
            for (int n = 0; n < 3; n++) {
                void *library = dlopen("./model.so", RTLD_NOW);
                for (int repeat = 0; repeat < 2; repeat++) {
                    model_state *state = FIND(model_create)("model.weights", 3);
                    RUN(FIND(model_run), state, 8192, 4, y);
                    printf("%ld ", THREAD_COUNT);
                    FIND(model_destroy)(state);
                    WAIT_UNTIL(THREAD_COUNT == 1);
                }
                assert(dlclose(library) == 0 && !dlopen("./model.so", RTLD_NOW | RTLD_NOLOAD));
            }
            fflush(stdout);
            return fork() < 0; /* calls no handler of the unloaded library */
        }
        """,
        objects=(),
    )
    assert stdout.split() == ["4"] * 6


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_cgroup_quota_limits_default_thread_count(tmp_path, monkeypatch):
    directory = tmp_path / "export"
    monkeypatch.setattr(abi, "CGROUP_ROOT", "cgroup")
    monkeypatch.setattr(abi, "CGROUP_MEMBERSHIP_FILE", "cgroup/memberships")
    export(create_mlp(256)[0], directory)
    source = r"""
        int main(void) {
            model_state *state = model_create("model.weights", 0);
            RUN(model_run, state, 1024, 256, y);
            printf("%ld", THREAD_COUNT);
            return 0;
        }
    """
    assert int(run_program(directory, source)) > 1
    cases = [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "100000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("0::/pod/box", {"pod/box/cpu.max": "100001 100000"}, 2),
        ("4:memory:/\n3:cpu,cpuacct:/a:b", {"cpu/a:b/cpu.cfs_quota_us": "9", "cpu/a:b/cpu.cfs_period_us": "10"}, 1),
        ("3:cpu:/a", {"cpu/cpu.cfs_quota_us": "20", "cpu/cpu.cfs_period_us": "10", "cpu/a/cpu.cfs_quota_us": "-1"}, 2),
    ]
    for index, (memberships, files, expected) in enumerate(cases):
        working_directory = tmp_path / str(index)
        for name, text in {**files, "memberships": memberships}.items():
            (working_directory / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (working_directory / "cgroup" / name).write_text(text + "\n")
        (working_directory / "model.weights").symlink_to(directory / "model.weights")
        assert int(check_output(directory / "a.out", directory=working_directory)) == expected, memberships
