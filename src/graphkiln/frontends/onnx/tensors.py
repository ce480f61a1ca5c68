"""Conversion of ONNX tensors and element types to NumPy arrays and dtypes."""

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.ir import Array, DType, dims, dtypes

_UNSUPPORTED_TYPES = (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)


def parse_dtype(data_type: int) -> DType:
    """Return the dtype for `data_type`, a value of ``TensorProto.DataType``."""
    if data_type in _UNSUPPORTED_TYPES:
        raise GraphkilnError(f"tensors of type {TensorProto.DataType.Name(data_type).lower()} are not supported")
    try:
        return helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        raise GraphkilnError(f"data_type={data_type} is not an ONNX element type") from None


def read_tensor_file(path: Path) -> tuple[str, Array]:
    """Return the name and the elements of the serialized ``TensorProto`` at `path`, as in ONNX's test data."""
    tensor = TensorProto.FromString(path.read_bytes())
    return tensor.name, TensorReader(path).read_tensor(tensor)


class TensorReader:
    """A reader for the dense, sparse and external tensors of the model at `model_path`."""

    def __init__(self, model_path: Path | None) -> None:
        self.external_data = ExternalData(model_path)

    def read_tensor(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """Return the elements of `tensor` as a dense array."""
        stored = tensor if isinstance(tensor, TensorProto) else tensor.values
        try:
            if not all(0 <= size <= dims.MAX_SIZE for size in tensor.dims):
                raise ValueError(f"dimensions must be between 0 and {dims.MAX_SIZE}, got dims={list(tensor.dims)}")
            limits.check_tensor_size("a constant", parse_dtype(stored.data_type), tensor.dims)
            return self._read_dense(tensor) if isinstance(tensor, TensorProto) else self._read_sparse(tensor)
        except GraphkilnError as error:
            raise GraphkilnError(f"tensor {stored.name!r}: {error}") from None
        except (ValueError, TypeError, IndexError) as error:
            shape = dims.format_shape(tensor.dims)
            raise GraphkilnError(f"tensor {stored.name!r} of shape {shape} is corrupt: {error}") from None

    def _read_dense(self, tensor: TensorProto) -> Array:
        dtype, shape = parse_dtype(tensor.data_type), tuple(tensor.dims)
        data: bytes | memoryview
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._read_external_data(tensor)
        elif not (data := tensor.raw_data):
            return numpy_helper.to_array(tensor)
        count = math.prod(shape)
        if dtypes.get_kind(dtype) == "x":  # several elements may share a byte
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(data[:count]))
            return numpy_helper.to_array(packed)
        if len(data) < count * dtype.itemsize:
            raise ValueError(f"expected {count * dtype.itemsize} bytes of data, got {len(data)}")
        return np.frombuffer(data, dtype, count).reshape(shape)

    def _read_sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self._read_dense(tensor.values), self._read_dense(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _read_external_data(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        length = int(entries["length"]) if entries.get("length") else None
        return self.external_data.read_bytes(entries.get("location", ""), int(entries.get("offset") or 0), length)
