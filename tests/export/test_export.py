"""`graphkiln export`, and the C API of the object file that it writes."""

import json
import platform

import numpy as np
import onnx
import pytest
from export.programs import (
    STRICT_CFLAGS,
    ExampleProgram,
    check_output,
    export_graph,
    require_programs,
    requires_c_compiler,
    trace_graph,
)
from machine_code.native import sample_normal
from onnx_frontend.text_models import generate_floats, make_int64_array, parse_text_model, run_onnxruntime

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.cli import main
from graphkiln.ir import Symbol, constant, interpret_graph
from graphkiln.ops.linear import conv, matmul
from graphkiln.tools.export import export

pytestmark = requires_c_compiler


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "exported"


@pytest.fixture(scope="module")
def digits_path(pytestconfig):
    return pytestconfig.rootpath / "examples" / "digits.onnx"


@pytest.fixture(scope="module")
def images(digits_path):
    return np.load(digits_path.with_suffix(".in.npz"))["images"]


@pytest.fixture(scope="module")
def digits_example(digits_path, tmp_path_factory):
    export(digits_path, directory := tmp_path_factory.mktemp("digits"))
    return ExampleProgram(directory)


def test_export_command_lists_written_files(digits_path, directory, capsys):
    assert main(["export", str(digits_path), str(directory), "--json", "--name", "digits"]) == 0
    files = json.loads(capsys.readouterr().out)["files"]
    assert files == {file.name: file.stat().st_size for file in directory.iterdir()}
    assert files.keys() == {"Makefile", "main.c", "model.h", "model.o", "model.weights"}


def test_results_match_load_for_any_batch_size_and_thread_count(digits_example, digits_path, images):
    for batch, threads in ((images, 0), (np.tile(images, (40, 1, 1, 1)), 3), (images[:1], 1), (images[:0], 2)):
        expected = list(graphkiln.load(digits_path).run({"images": batch}).values())
        np.testing.assert_equal(digits_example.run_model(batch, options=("-t", threads, "-n", 2)), expected)


@require_programs("nm", "readelf")
def test_object_needs_only_libc_and_exports_only_api_symbols(digits_example):
    libraries = [
        line
        for line in check_output("readelf", "-d", "main", directory=digits_example.directory).splitlines()
        if "NEEDED" in line
    ]
    assert all(any(name in line for name in ("libc.so", "libm.so", "libpthread.so")) for line in libraries)
    symbols = [
        line.split()[1:]
        for line in check_output(
            "nm", "-g", "--defined-only", "model.o", directory=digits_example.directory
        ).splitlines()
    ]
    suffixes = ("create", "destroy", "error", "plan", "run", "share")
    assert [name for kind, name in symbols if kind != "W"] == [f"model_{suffix}" for suffix in suffixes]


def test_example_rejects_invalid_inputs_and_thread_count(digits_example, images):
    assert "input 'images' has rank 3, but the model expects (batch, 1, 8, 8)" in digits_example.capture_error(
        images[0]
    )
    assert "has shape (1, 1, 8, 7), but the model expects (batch, 1, 8, 8)" in digits_example.capture_error(
        images[:1, ..., :7].copy()
    )
    assert "does not have the input's element type" in digits_example.capture_error(images.astype(np.int32))
    assert "threads must not be negative, got -1" in digits_example.capture_error(images, options=("-t", -1))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "is not this model's weights file"),
        (lambda content: bytes(8) + content[8:], "is not this model's weights file"),
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content + b"\n", "is corrupt"),
        (lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:], "is corrupt"),
    ],
)
def test_create_rejects_corrupt_weights(digits_example, images, tmp_path, corrupt, message):
    path = tmp_path / "other%s.weights"
    assert f"cannot read weights file '{path}': No such" in digits_example.capture_error(images, options=("-w", path))
    path.write_bytes(corrupt((digits_example.directory / "model.weights").read_bytes()))
    assert message in digits_example.capture_error(images, options=("-w", path))


def test_errors_escape_special_characters_in_names(directory):
    proto = parse_text_model("(float[n] x, int64 i) => (where, y) { where = NonZero(x) [pick] y = Gather(x, i) }")
    name = proto.graph.node[1].name = '"*/ %s%n {} ??/ \\ é\n'
    proto.graph.node[1].input[1] = proto.graph.input[1].name = name
    export(proto, directory)
    example, x = ExampleProgram(directory), np.array([0, 2, 0, 3], np.float32)
    np.testing.assert_equal(example.run_model(x, np.array(3)), run_onnxruntime(proto, {"x": x, name: np.array(3)}))
    assert f"node {name!r}: index 4 is out of range for an axis of size 4" in example.capture_error(x, np.array(4))
    assert f"input '{name}' has rank 1" in example.capture_error(x, make_int64_array(1))


def test_axes_with_same_name_may_differ(directory):
    proto = parse_text_model("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    export(proto, directory)
    np.testing.assert_equal(
        ExampleProgram(directory).run_model(generate_floats(2), generate_floats(3)),
        [np.r_[generate_floats(2), generate_floats(3)]],
    )


def test_example_rejects_unequal_shared_dimension(directory):
    export(parse_text_model("(float[n,3] a, float[n,3] b) => (y) { y = Concat<axis=1>(a, b) }"), directory)
    message = ExampleProgram(directory).capture_error(generate_floats(2, 3), generate_floats(5, 3))
    assert "input 'b' has shape (5, 3), but dimension 'n' of input 'a' is 2" in message


def test_axes_with_same_name_broadcast(directory):
    export(parse_text_model("(float[n, 3] a, float[n, 3] b) => (y) { r = Relu(a)  y = Add(r, b) }"), directory)
    for a, b in ((generate_floats(1, 3), generate_floats(4, 3)), (generate_floats(4, 3), generate_floats(1, 3))):
        np.testing.assert_equal(ExampleProgram(directory).run_model(a, b), [np.maximum(a, 0) + b])


def test_model_without_inputs_or_weights_runs(directory):
    export(parse_text_model("() => (y) { y = RandomUniform<shape = [3], low = 1.0, high = 2.0>() }"), directory)
    (y,) = ExampleProgram(directory).run_model()
    assert y.shape == (3,)
    assert ((y >= 1) & (y < 2)).all()


def test_nan_reaches_only_windows_that_contain_it(directory):
    x = sample_normal(0, 1, 64, 24, 24)
    weights = constant(sample_normal(1, 64, 64, 3, 3))
    graph = trace_graph(lambda x: conv(x, weights, before=[1, 1], after=[1, 1]), (x.dtype, x.shape))
    x[0, 0, 5, 5] = np.nan
    export_graph(graph, directory)
    np.testing.assert_allclose(ExampleProgram(directory).run_model(x), interpret_graph(graph, [x]), atol=1e-3)


@require_programs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_cpu_without_required_features_reports_error(digits_path, images, tmp_path):
    export(digits_path, tmp_path / "v3", "x86_64-linux-gnu")
    message = ExampleProgram(tmp_path / "v3", ["qemu-x86_64", "-cpu", "Nehalem"]).capture_error(images)
    assert "this CPU lacks avx, fma, f16c, bmi, avx2, bmi2: export the model with another --cpu" in message
    export(digits_path, tmp_path / "v1", cpu="x86-64")
    outputs = ExampleProgram(tmp_path / "v1", ["qemu-x86_64", "-cpu", "qemu64"]).run_model(images)
    np.testing.assert_allclose(outputs, run_onnxruntime(onnx.load(digits_path), {"images": images}), atol=1e-5)


TWO_MODELS_SOURCE = r"""
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "first/model.h"
#include "second/model.h"

enum { ROWS = 300, WIDTH = 64 };
static float x[ROWS * WIDTH], y[3][ROWS * WIDTH];

static graphkiln_tensor create_tensor(float *data, int64_t count, int64_t *shape) {
    graphkiln_tensor tensor = {data, sizeof(float) * WIDTH * (size_t)count, 2, shape};
    shape[0] = count, shape[1] = WIDTH;
    return tensor;
}

static void *run_repeatedly(void *state) {
    int64_t shape[2];
    for (int count = ROWS - 50; count <= ROWS; count++) {
        graphkiln_tensor in = create_tensor(x, count, shape), out = create_tensor(y[2], count, shape);
        assert(first_run((first_state *)state, &in, &out) == GRAPHKILN_OK && out.shape[0] == count);
    }
    return NULL;
}

int main(void) {
    first_state *first = first_create("first/model.weights", 2), *shared = first_share(first);
    second_state *second = second_create("second/model.weights", 2), *failed = second_create("first/model.weights", 2);
    int64_t shape[2];
    int status;
    pthread_t thread;
    graphkiln_tensor in = create_tensor(x, ROWS, shape);
    graphkiln_tensor hidden = create_tensor(y[0], ROWS, shape), out = create_tensor(y[1], ROWS, shape);
    for (int n = 0; n < ROWS * WIDTH; n++) x[n] = (float)(n % 7);
    assert(!strcmp(first_inputs[0].name, "x0") && first_inputs[0].shape[0] == -1 && second_output_count == 1);
    assert(second_error(failed) && second_run(failed, &in, &out) == GRAPHKILN_ERROR && second_error(failed));
    assert(first_run(NULL, &in, &out) == GRAPHKILN_ERROR && first_run(first, NULL, &out) == GRAPHKILN_ERROR);

    hidden.bytes--;
    assert(first_run(first, &in, &hidden) == GRAPHKILN_ERROR);
    assert(!strcmp(first_error(first), "output 'y0' needs 76800 bytes, but has 76799"));
    assert(first_plan(first, &in, &hidden) == GRAPHKILN_OK && hidden.bytes == 76800 && !first_error(first));

    pthread_create(&thread, NULL, run_repeatedly, shared);
    for (int n = 0; n < 50; n++) assert(!first_run(first, &in, &hidden) && !second_run(second, &hidden, &out));
    pthread_join(thread, NULL);
    assert(!memcmp(y[0], y[2], sizeof y[0]));
    if (!fork()) _exit(first_run(first, &in, &hidden));
    assert(wait(&status) > 0 && status == 0);

    fwrite(y[1], sizeof y[1], 1, fopen("result", "wb"));
    first_destroy(shared), first_destroy(first), second_destroy(second), second_destroy(failed), first_destroy(NULL);
    return 0;
}
"""


@pytest.mark.parametrize("language", ["c", pytest.param("c++", marks=require_programs("c++"))])
def test_two_models_share_program_with_threads_and_fork(tmp_path, language):
    a, b = sample_normal(1, 64, 64), sample_normal(2, 64, 64)
    for name, weights in (("first", a), ("second", b)):
        graph = trace_graph(lambda x, weights=weights: matmul(x, constant(weights)), ("f4", (Symbol("rows"), 64)))
        export_graph(graph, tmp_path / name, name=name)
    (tmp_path / "both.c").write_text(TWO_MODELS_SOURCE)
    compiler = (
        ["cc", *STRICT_CFLAGS.split(), "-D_POSIX_C_SOURCE=200809L"] if language == "c" else ["c++", "-Wall", "-Werror"]
    )
    check_output(*compiler, "both.c", "first/model.o", "second/model.o", "-lm", "-pthread", directory=tmp_path)
    check_output("./a.out", directory=tmp_path)
    x = np.arange(300 * 64).reshape(300, 64) % 7
    np.testing.assert_allclose(np.fromfile(tmp_path / "result", np.float32), (x @ a @ b).ravel(), atol=1e-3)


def test_object_links_into_shared_library(digits_example):
    check_output(
        "cc",
        "-shared",
        "-Wl,-z,text,-z,defs",
        "model.o",
        "-lm",
        "-pthread",
        "-o",
        "model.so",
        directory=digits_example.directory,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my-model"}, "C identifier"),
        ({"name": "pthread"}, "reserved prefix"),
        ({"target": "riscv64-linux-gnu"}, "unknown target"),
        ({"target": "aarch64-linux-gnu", "cpu": "haswell"}, "unknown cpu 'haswell' for aarch64"),
        ({"precision": "fp8"}, "unknown precision"),
        ({"keep": ["nothing"]}, "cannot keep"),
    ],
)
def test_invalid_option_leaves_no_files(digits_path, directory, options, message):
    with pytest.raises(GraphkilnError, match=message):
        export(digits_path, directory, **options)
    assert not list(directory.parent.iterdir())


def test_export_rejects_nonempty_directory(digits_path, tmp_path):
    (tmp_path / "main.c").write_text("mine")
    with pytest.raises(GraphkilnError, match="not an empty directory"):
        export(digits_path, tmp_path)
    assert (tmp_path / "main.c").read_text() == "mine"
