"""The errors that `quantize` raises for invalid options and calibration data."""

import numpy as np
import pytest
from quantization import networks

from graphkiln import GraphkilnError
from graphkiln.tools.quantize import quantize

VALID_INPUT = np.linspace(1, 2, 256, dtype=np.float32).reshape(4, 64)


@pytest.fixture
def source(tmp_path):
    text = "(float[n, 64] x) => (float[n, 64] y) { exponential = Exp(x) y = MatMul(exponential, w) }"
    return networks.save_network(networks.build_network(text, w=(64, 64)), tmp_path)


@pytest.fixture
def failing_command(cli, source, tmp_path):
    """A function that runs a failing command on `source`, asserts an unchanged output file, and returns the message."""

    def run_failing_command(*arguments):
        output = tmp_path / "out.kiln"
        output.write_text("existing content")
        message = cli.expect_error("quantize", source, output, *arguments)
        assert output.read_text() == "existing content"
        return message

    return run_failing_command


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"x": VALID_INPUT * np.nan}, "contains NaN or infinity"),
        ({"x": -VALID_INPUT * np.inf}, "contains NaN or infinity"),
        ({"x": VALID_INPUT * 1000}, "produces infinity or NaN in the input of layer 'make_y'"),
        ({"x": VALID_INPUT[0]}, "has shape (64), but the model expects (n, 64)"),
        ({"x": VALID_INPUT[:0]}, "all inputs are empty: 'x'"),
        ({"pixels": VALID_INPUT}, "unknown input 'pixels'"),
        ({}, "missing input 'x'"),
        (b"", "as an .npz file"),
    ],
)
def test_invalid_calibration_file_error_names_file(failing_command, tmp_path, content, expected_message):
    directory = tmp_path / "data"
    directory.mkdir()
    np.savez(directory / "valid.npz", x=VALID_INPUT)
    invalid_file = directory / "invalid.npz"
    invalid_file.write_bytes(content) if isinstance(content, bytes) else np.savez(invalid_file, **content)
    message = failing_command("--mode", "static", "--calibration", directory)
    assert (expected_message in message, message.count(str(invalid_file))) == (True, 1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--mode int8", "unknown mode 'int8'"),
        ("--mode static", "mode='static' requires calibration data"),
        ("--mode dynamic --max-error 0.1", "max_error=0.1 requires calibration data"),
        ("--mode weight --max-error nan", "positive finite number, got nan"),
        ("--mode weight --bits 3", "8 or 4"),
        ("--mode weight --group 7", "multiple of 16"),
        ("--mode dynamic --bits 4", "bits=4 requires mode='weight', got mode='dynamic'"),
        ("--mode dynamic --group 32", "group=32 requires mode='weight'"),
        ("--mode dynamic --method kl", "method='kl' requires mode='static', got mode='dynamic'"),
        ("--mode weight --exclude make_x", "similar names are 'make_y'"),
        ("--mode weight --exclude *", "matches every layer"),
        ("--mode static --calibration {}", "contains no .npz or .npy file"),
        ("--mode static --calibration {}/missing", "cannot read calibration directory"),
    ],
)
def test_command_rejects_invalid_options(failing_command, tmp_path, arguments, expected_message):
    assert expected_message in failing_command(*(argument.format(tmp_path) for argument in arguments.split()))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"calibration": []}, "contains no samples"),
        ({"calibration": {"x": VALID_INPUT}}, "an iterable of samples, got dict"),
        ({"calibration": [VALID_INPUT, None]}, "calibration sample 1: "),
        ({"calibration": [(VALID_INPUT, VALID_INPUT)]}, r"one tensor for each of the inputs \['x'\], got 2"),
        ({"calibration": [[VALID_INPUT], VALID_INPUT], "max_error": 0.1}, "at least 2 distinct calibration samples"),
        ({"calibration": [VALID_INPUT * 0] * 4}, "sample 0 is constant"),
        ({"calibration": map(np.load, ["missing.npy"])}, "cannot read calibration data: .*missing.npy"),
        ({"calibration": [VALID_INPUT], "exclude": [3]}, "a list of strings"),
    ],
)
def test_quantize_rejects_invalid_arguments(source, tmp_path, options, expected_message):
    with pytest.raises(GraphkilnError, match=expected_message):
        quantize(source, tmp_path / "out.kiln", "static", **options)


def test_quantize_rejects_already_quantized_model(source, tmp_path):
    quantize(source, tmp_path / "once.kiln", "weight")
    with pytest.raises(GraphkilnError, match="no layer with float weights"):
        quantize(tmp_path / "once.kiln", tmp_path / "twice.kiln", "weight")
