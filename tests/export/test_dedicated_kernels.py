"""The FFT, sort and NMS kernels after a .kiln round trip, and as exported code on AArch64."""

import numpy as np
from export.programs import (
    AARCH64_TRIPLE,
    ExampleProgram,
    export_graph,
    get_arm_emulator,
    requires_aarch64_toolchain,
    trace_graph,
)
from machine_code.native import sample_normal

import graphkiln
from graphkiln.ir import Symbol, constant, interpret_graph
from graphkiln.ops.detection import suppress_overlaps
from graphkiln.ops.sorting import select_top_k
from graphkiln.ops.spectral import compute_dft
from graphkiln.serialization.writer import write_model


def build_graph():
    def apply_operations(signal, boxes, scores):
        selected = suppress_overlaps(boxes, scores, constant(100), 0.3, -1.0)
        return [compute_dft(signal, signal.shape[1], one_sided=True), selected, select_top_k(scores, 200, 2)[1]]

    return trace_graph(apply_operations, ("f4", (5, Symbol("length"), 1)), ("f4", (1, 301, 4)), ("f4", (1, 2, 301)))


def assert_matches_interpreter(graph, run):
    for length in (210, 211):
        arrays = [sample_normal(0, 5, length, 1), sample_normal(0, 1, 301, 4), sample_normal(0, 1, 2, 301)]
        for actual, expected in zip(run(*arrays), interpret_graph(graph, arrays), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def test_kernels_run_after_kiln_round_trip(tmp_path):
    write_model(graph := build_graph(), tmp_path / "model.kiln")
    model = graphkiln.load(tmp_path / "model.kiln")
    assert_matches_interpreter(
        graph, lambda *arrays: model.run(dict(zip(graph.named_inputs, arrays, strict=True))).values()
    )


@requires_aarch64_toolchain
def test_kernels_run_on_aarch64(tmp_path):
    export_graph(graph := build_graph(), tmp_path / "model", target=AARCH64_TRIPLE, cpu="generic")
    assert_matches_interpreter(graph, ExampleProgram(tmp_path / "model", get_arm_emulator("cortex-a53")).run_model)
