"""Robustness of calibration against one sample whose magnitude differs from all others."""

import pytest
from quantization.networks import build_convnet, generate_images, measure_error, save_network

import graphkiln
from graphkiln.tools.quantize import quantize


@pytest.mark.parametrize(("mode", "is_single_pixel"), [("static", False), ("static", True), ("dynamic", True)])
def test_outlier_sample_does_not_degrade_accuracy(tmp_path, mode, is_single_pixel):
    proto, samples = build_convnet(), generate_images(12)
    samples[1]["x"][(0, 0, 5, 5) if is_single_pixel else ...] *= 1e4 if is_single_pixel else 255
    quantize(save_network(proto, tmp_path), output := tmp_path / "model.kiln", mode, calibration=samples)
    compiled = graphkiln.load(output)
    assert measure_error(compiled, proto, generate_images(4, seed=1)) < 0.02
    assert measure_error(compiled, proto, samples[1:2]) < 0.1
