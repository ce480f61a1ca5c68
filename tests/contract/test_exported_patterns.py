"""The numerical contract for subgraphs as exporters decompose them, loaded from ONNX with default options."""

import numpy as np
import pytest
from contract.onnx_cases import PRECISIONS, OnnxCase, assert_within_bound
from machine_code.native import HAS_AVX2

needs_avx2 = pytest.mark.skipif(not HAS_AVX2, reason="the test names cpu='haswell', which this host cannot run")


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


#: The graph, the input shape, the weight shape, the padding, and the number of outputs for each input along axis 2.
CAUSAL_CASES = {
    "replicated time axis of a square image": (
        'p = Pad<mode="edge">(x, pads) y = Conv(p, w)', (1, 64, 40, 40), (64, 64, 3, 3), [0, 0, 2, 1, 0, 0, 0, 1], 1,
    ),
    "reflected and cropped": (
        'p = Pad<mode="reflect">(x, pads) c = Conv(p, w) y = Slice(c, start, end, axis)',
        (1, 64, 200), (64, 64, 3), [0, 0, 2, 0, 0, 2], 1,
    ),
    "stack padded once": (
        "p = Pad(x, pads) c = Conv<pads=[0, 1, 0, 1]>(p, w) r = Relu(c) y = Conv<pads=[0, 1, 0, 1]>(r, w)",
        (1, 64, 40, 40), (64, 64, 3, 3), [0, 0, 4, 0, 0, 0, 0, 0], 1,
    ),
    "transposed": ("y = ConvTranspose<strides=[4]>(x, w)", (1, 64, 200), (64, 64, 12), [0], 4),
}  # fmt: skip


@needs_avx2
@pytest.mark.parametrize("name", CAUSAL_CASES)
def test_convolution_is_exactly_causal(name):
    body, shape, weight_shape, pads, stride = CAUSAL_CASES[name]
    constants = {"w": sample_normal(*weight_shape), "pads": pads, "start": [0], "end": [-2], "axis": [2]}
    x = sample_normal(*shape)
    model = OnnxCase(body, constants).load_model(x, cpu="haswell")
    expected = model.run({"x": x})["y"]
    for start in range(26, 19, -1):
        x[:, :, start] *= 1.5
        actual = model.run({"x": x})["y"]
        np.testing.assert_array_equal(actual[:, :, : start * stride], expected[:, :, : start * stride])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_outside_image_ignores_border_pixels(mode):
    x = np.full((1, 3, 8, 8), np.nan, np.float32)
    grid = 2 + np.abs(sample_normal(1, 5, 5, 2))
    case = OnnxCase(f'y = GridSample<mode="{mode}">(x, grid)', {"grid": grid}, opset=20)
    np.testing.assert_array_equal(case.run_model(x), np.zeros((1, 3, 5, 5)))


def test_roi_align_outside_image_ignores_border_pixels():
    x = np.full((1, 3, 8, 8), np.inf, np.float32)
    case = OnnxCase("y = RoiAlign(x, regions, images)", {"regions": [[12.0, 12.0, 15.0, 15.0]], "images": [0]})
    np.testing.assert_array_equal(case.run_model(x), np.zeros((1, 3, 1, 1)))


@needs_avx2
@pytest.mark.parametrize(("offset", "weight_scale"), [(0, 1), (6, 1), (200, 0.01)])
def test_half_is_accurate_with_folded_scaler_and_small_bias(offset, weight_scale):
    deviations, weights = np.logspace(-2, 3, 128), sample_normal(128, 96) * weight_scale / 11
    x = np.float32((sample_normal(32, 128) + offset) * deviations)
    case = OnnxCase("y = Gemm(x, w, b)", {"w": weights / deviations[:, None], "b": -offset * weights.sum(0)})
    assert_within_bound(
        case.run_model(x, precision="half", cpu="haswell"), case.evaluate_reference(x), 2e-3 * weight_scale
    )


@needs_avx2
@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_after_normalized_sign_matrix_is_exact(precision):
    x = np.rint(sample_normal(40, 256) * 20)
    case = OnnxCase("p = MatMul(x, w) q = MatMul(p, w) y = Floor(q)", {"w": np.sign(sample_normal(256, 256)) / 16})
    np.testing.assert_array_equal(case.run_model(x, precision=precision, cpu="haswell"), case.evaluate_reference(x))


@needs_avx2
def test_half_is_accurate_on_hidden_features_of_mixed_magnitude():
    magnitudes = np.logspace(0, 4, 512)
    x, weights = sample_normal(32, 512), sample_normal(512, 96) / np.sqrt(512)
    constants = {"scale": magnitudes, "w": weights / magnitudes[:, None]}
    case = OnnxCase("h = LayerNormalization(x, scale) y = MatMul(h, w)", constants)
    model = case.load_model(x, precision="half", cpu="haswell")
    assert "int16" in {kernel.number_format for kernel in model.kernels}
    assert_within_bound(model.run({"x": x})["y"], case.evaluate_reference(x), 1.5e-3)
