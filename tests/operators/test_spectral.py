"""DFT, STFT and MelWeightMatrix."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, Initializer, check_node, generate_floats, run_node, run_onnx_reference

from graphkiln import GraphkilnError


@pytest.mark.parametrize(("component_count", "inverse", "one_sided"), [(1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize(("size", "length"), [(12, 9), (7, 16), (1000, 1200)])
def test_dft_matches_reference(size, length, component_count, inverse, one_sided):
    operands = [DynamicInput(generate_floats(2, size, 3, component_count), "ab"), Initializer(np.int64(length))]
    check_node("DFT", operands, run_onnx_reference, opset=17, inverse=inverse, onesided=one_sided)


@pytest.mark.parametrize("axis", [0, -3, 2])
def test_dft_accepts_run_time_axis(axis):
    check_node(
        "DFT", [DynamicInput(generate_floats(3, 4, 5, 1), "abc"), None, np.int64(axis)], run_onnx_reference, onesided=1
    )


def test_dft_rejects_complex_component_axis():
    with pytest.raises(GraphkilnError, match="along axis -1"):
        run_node("DFT", [generate_floats(3, 4, 2), None, np.int64(-1)])


@pytest.mark.parametrize("component_count", [(1,), ()])
def test_stft_supports_dynamic_length(component_count):
    check_node(
        "STFT",
        [
            DynamicInput(generate_floats(2, 203, *component_count), "nt"),
            Initializer(np.int64(5)),
            Initializer(generate_floats(20)),
        ],
    )


def test_stft_rejects_signal_shorter_than_frame():
    with pytest.raises(GraphkilnError, match="shorter than a frame of 20"):
        run_node(
            "STFT",
            [DynamicInput(generate_floats(1, 9, 1), "nt"), Initializer(np.int64(5)), Initializer(generate_floats(20))],
        )


def test_mel_weight_matrix_matches_onnxruntime():
    operands = [np.int64(80), np.int64(400), np.int64(16000), np.float32(20), np.float32(7600)]
    check_node("MelWeightMatrix", list(map(Initializer, operands)))


@pytest.mark.parametrize("size", [0, 1, 6])
def test_dft_pads_short_signals(size):
    check_node(
        "DFT",
        [DynamicInput(generate_floats(2, size, 1), "ab"), Initializer(np.int64(11))],
        run_onnx_reference,
        opset=17,
        onesided=1,
    )
