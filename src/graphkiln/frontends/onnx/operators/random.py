"""The random operators."""

import zlib
from collections.abc import Sequence

from onnx import TensorProto

from graphkiln.errors import ShapeError
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import DType, Value, constant, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.value import broadcast_to, convert_to_value
from graphkiln.ops import random
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.low_precision import convert_dtype
from graphkiln.ops.views import reshape


def _create_stream(node: Node, seed: float | None) -> random.RandomStream:
    """Return the random stream for `seed`. Without a seed, the names of `node` distinguish it from other nodes."""
    key = f"{node.name} {node.outputs[0]}" if seed is None else float(seed).hex()
    return random.RandomStream.from_seed(zlib.crc32(key.encode()))


def _resolve_dtype(data_type: int | None, like: Value) -> DType:
    return like.dtype if data_type is None else parse_dtype(data_type)


@operator("RandomUniform")
def random_uniform(
    *,
    node: Node,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return cast(_create_stream(node, seed).sample_uniform(shape) * (high - low) + low, parse_dtype(dtype))


@operator("RandomUniformLike")
def random_uniform_like(
    x: Value, *, node: Node, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return cast(_create_stream(node, seed).sample_uniform(x.shape) * (high - low) + low, _resolve_dtype(dtype, x))


@operator("RandomNormal")
def random_normal(
    *,
    node: Node,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return cast(_create_stream(node, seed).sample_normal(shape) * scale + mean, parse_dtype(dtype))


@operator("RandomNormalLike")
def random_normal_like(
    x: Value, *, node: Node, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return cast(_create_stream(node, seed).sample_normal(x.shape) * scale + mean, _resolve_dtype(dtype, x))


@operator("Bernoulli", since=15)
def bernoulli(probability: Value, *, node: Node, dtype: int | None = None, seed: float | None = None) -> Value:
    return cast(random.bernoulli(_create_stream(node, seed), probability), _resolve_dtype(dtype, probability))


@operator("Multinomial", since=7)
def multinomial(
    logits: Value, *, node: Node, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    if logits.rank != 2:
        raise ShapeError(f"the input of Multinomial must have rank 2, got {logits}")
    return random.categorical(_create_stream(node, seed), logits, sample_size, parse_dtype(dtype))


@operator("Dropout", since=7)
def dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, *, node: Node, seed: int | None = None
) -> tuple[Value, Value]:
    if training is None or try_fold_constant(training) == 0:
        return x, broadcast_to(constant(True, x.dtype if node.opset < 10 else None), x.shape)
    drop_ratio = reshape(convert_dtype(convert_to_value(0.5 if ratio is None else ratio, FLOAT32), FLOAT32), ())
    float_x = x if dtypes.is_float(x.dtype) else convert_dtype(x, FLOAT32)
    result, mask = random.dropout(_create_stream(node, seed), float_x, where(reshape(training, ()), drop_ratio, 0))
    return convert_dtype(result, x.dtype), mask
