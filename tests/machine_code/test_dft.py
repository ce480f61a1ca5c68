"""The DFT kernel against NumPy in float64."""

import functools

import numpy as np
import pytest
from machine_code.native import CPUS, CompiledGraph, check_against_interpreter, sample_normal

from graphkiln import GraphkilnError
from graphkiln.ir import Symbol
from graphkiln.ir.dedicated import Dft
from graphkiln.ops.spectral import compute_dft, compute_inverse_dft

#: Every radix, mixed radices, strides below and above the vector length, primes, and prime multiples.
LENGTHS = [*range(1, 41), 49, 64, 105, 125, 127, 210, 256, 257, 400, 1021, 2 * 1021, 4096, 4099, 16000]


@functools.cache
def compile_transform(cpu, dtype, component_count, inverse, one_sided):
    transform = compute_inverse_dft if inverse else compute_dft
    types = [(dtype, (Symbol("batch"), Symbol("length"), component_count))]
    return CompiledGraph(lambda x: transform(x, x.shape[1], one_sided), types, cpu)


def convert_to_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def assert_rows_close(actual, expected, dtype):
    error = np.abs(convert_to_complex(actual) - expected).max(-1) / np.abs(expected).max(-1)
    assert error.max() < 8 * np.finfo(dtype).eps


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("dtype", "component_count", "inverse", "one_sided"),
    [("float32", 1, False, True), ("float32", 2, True, False), ("float64", 2, False, False)],
)
def test_dft_with_dynamic_length_matches_numpy(cpu, dtype, component_count, inverse, one_sided):
    compiled = compile_transform(cpu, dtype, component_count, inverse, one_sided)
    for length in LENGTHS:
        for batch in (1, 3, 19):
            x = sample_normal(0, batch, length, component_count).astype(dtype)
            expected = (np.fft.ifft if inverse else np.fft.fft)(convert_to_complex(x))
            assert_rows_close(
                compiled.run_model(x)[0], expected[:, : length // 2 + 1] if one_sided else expected, dtype
            )


@pytest.mark.parametrize("length", [1, 12, 13, 400, 1021])
def test_static_length_is_independent_of_thread_count(length):
    check_against_interpreter(lambda x: compute_dft(x, length), sample_normal(0, 70, length, 2), free=[0])


@pytest.mark.parametrize("length", [1 << 18, 262147])
def test_dft_error_is_bounded_for_long_signals(length):
    x = sample_normal(0, 1, length, 1)
    assert_rows_close(
        compile_transform(None, "float32", 1, False, True).run_model(x)[0],
        np.fft.rfft(convert_to_complex(x).real),
        "float32",
    )


@pytest.mark.parametrize("length", [12, 22])
def test_real_signal_has_real_dc_and_nyquist_bins(length):
    (spectrum,) = compile_transform(None, "float32", 1, False, True).run_model(sample_normal(0, 9, length, 1))
    assert not spectrum[:, [0, -1], 1].any()


@pytest.mark.parametrize("length", [12, 22])
def test_dft_isolates_non_finite_signals(length):
    compiled, x = compile_transform(None, "float32", 1, False, True), sample_normal(0, 11, length, 1)
    (expected,) = compiled.run_model(x)
    x[::2, 3] = np.nan
    np.testing.assert_array_equal(compiled.run_model(x)[0][1::2], expected[1::2])


def test_empty_signal_has_zero_spectrum():
    (spectrum,) = compile_transform(None, "float32", 1, False, True).run_model(sample_normal(0, 2, 0, 1))
    np.testing.assert_array_equal(spectrum, np.zeros((2, 1, 2), np.float32), strict=True)


def test_bin_count_beyond_length_is_rejected():
    with pytest.raises(GraphkilnError, match="length 3 has fewer than 4 bins"):
        CompiledGraph(Dft(4, False), [("float32", (Symbol("length"), 2))]).run_model(sample_normal(0, 3, 2))
