"""The signal processing operators: Fourier transforms, window functions and mel filters."""

from collections.abc import Callable, Sequence

from onnx import TensorProto

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import Value, constant, dims, dtypes, try_fold_constant
from graphkiln.ops import spectral
from graphkiln.ops.control import trace_if
from graphkiln.ops.views import move_axis, normalize_axis, unsqueeze

_COEFFICIENTS = {"HannWindow": (0.5, -0.5), "HammingWindow": (25 / 46, -21 / 46), "BlackmanWindow": (0.42, -0.5, 0.08)}


@operator("DFT", since=17)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    node: Node,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    def transform_axis(index: int) -> Value:
        if normalize_axis(index, x.rank) == x.rank - 1:
            raise ShapeError(f"axis={index} holds the real and imaginary parts, and cannot be transformed")
        size = x.shape[index]
        default = 2 * (size - 1) if inverse and onesided else size
        count = default if length is None else operands.convert_to_dim(length, "dft_length", 1)
        transform = spectral.compute_inverse_dft if inverse else spectral.compute_dft
        return move_axis(transform(move_axis(x, index, -2), count, bool(onesided)), -2, index)

    if axis is None:
        return transform_axis(1 if node.opset < 20 else -2)
    if not isinstance(axis, Value) or try_fold_constant(axis) is not None:
        return transform_axis(int(operands.convert_to_dim(axis, "axis")))
    return _dispatch_on_axis(node, axis, x.rank, transform_axis)


def _dispatch_on_axis(node: Node, axis: Value, rank: int, transform: Callable[[int], Value]) -> Value:
    """Return ``transform(axis)`` for a run-time `axis`, by a branch per axis below `rank` - 1, guarded in `node`."""
    axis_dim = operands.convert_to_dim(axis, "axis", -rank, rank - 2)
    node.guards.require_equal(dims.is_equal(axis_dim, -1), 0, "cannot transform along axis {}", axis_dim)

    def build_branches(first_axis: int) -> list[Value]:
        if first_axis >= rank - 2:
            return [transform(first_axis)]
        is_selected = constant(dims.is_equal(axis_dim % rank, first_axis), dtypes.BOOL)
        return trace_if(is_selected, lambda _: [transform(first_axis)], lambda _: build_branches(first_axis + 1))

    return build_branches(0)[0]


@operator("STFT", since=17)
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    if signal.rank == 2:  # PyTorch's first exporter omits the last axis of a real signal
        signal = unsqueeze(signal, [2])
    if length is not None:
        size = operands.convert_to_dim(length, "frame_length", 1)
    else:
        size = dims.product(signal.shape[1:2]) if window is None else window.size
    return spectral.compute_stft(signal, size, operands.convert_to_dim(step, "frame_step", 1), window, bool(onesided))


def _build_window(size: Value, coefficients: Sequence[float], periodic: int, data_type: int) -> Value:
    length = operands.convert_to_dim(size, "size")
    return spectral.build_cosine_window(length, coefficients, bool(periodic), parse_dtype(data_type))


@operator(*_COEFFICIENTS, since=17)
def cosine_window(size: Value, *, output_datatype: int = TensorProto.FLOAT, periodic: int = 1, node: Node) -> Value:
    return _build_window(size, _COEFFICIENTS[node.op_type], periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = TensorProto.FLOAT, periodic: int = 1
) -> Value:
    return _build_window(size, (alpha, -beta), periodic, output_datatype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bin_count: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = TensorProto.FLOAT
) -> Value:
    sizes = operands.convert_to_dim(bin_count, "num_mel_bins"), operands.convert_to_dim(length, "dft_length")
    return spectral.compute_mel_filters(*sizes, rate, low, high, parse_dtype(output_datatype))
