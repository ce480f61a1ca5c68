"""The real FFT, and the operators that convert complex tensors to real ones."""

from graphkiln.frontends.tflite.operands import read_dims
from graphkiln.frontends.tflite.registry import Complex, operator
from graphkiln.ir import Value
from graphkiln.ops.spectral import compute_dft
from graphkiln.ops.views import move_axis, narrow, squeeze, unsqueeze


@operator("RFFT2D")
def rfft_2d(x: Value, fft_length: Value) -> Complex:
    height, width = read_dims(fft_length, "fft_length", low=1)
    spectrum = compute_dft(unsqueeze(x, [-1]), width, one_sided=True)
    if (height, x.shape[-2]) != (1, 1):  # converters write a 1-D transform as a 2-D transform of height 1
        spectrum = move_axis(compute_dft(move_axis(spectrum, -3, -2), height), -2, -3)
    return Complex(*(squeeze(narrow(spectrum, -1, part, 1), [-1]) for part in (0, 1)))


@operator("REAL", accepts_complex=True)
def real(x: Complex) -> Value:
    return x.real


@operator("IMAG", accepts_complex=True)
def imag(x: Complex) -> Value:
    return x.imaginary


@operator("COMPLEX_ABS", accepts_complex=True)
def complex_abs(x: Complex) -> Value:
    return (x.real * x.real + x.imaginary * x.imaginary).apply("sqrt")
