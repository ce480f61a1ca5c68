"""Operators that create a tensor from a shape and scalars."""

import zlib

from graphkiln.frontends.common import tensorflow_ops
from graphkiln.frontends.tflite.operands import promote_to_int64, read_dim, read_dims
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import Value, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import creation, random
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.views import reshape


@operator("FILL", mode=QuantMode.MOVEMENT)
def fill(shape: Value, value: Value) -> Value:
    return broadcast_to(reshape(value, ()), read_dims(shape, "shape"))


@operator("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return creation.full(x.shape, 0, x.dtype)


@operator("RANGE")
def arange(start: Value, limit: Value, delta: Value) -> Value:
    return cast(creation.arange(*map(promote_to_int64, (start, limit, delta))), start.dtype)


@operator("ONE_HOT", mode=QuantMode.MOVEMENT)
def one_hot(indices: Value, depth: Value, on_value: Value, off_value: Value, *, axis: int = 0) -> Value:
    return tensorflow_ops.one_hot(indices, promote_to_int64(depth), on_value, off_value, axis)


def _create_stream(seed: int, seed2: int, node: Node) -> random.RandomStream:
    """Create a random stream seeded with `seed` and `seed2`, or with the name of `node` if both are 0.

    Unseeded nodes therefore produce different values.
    """
    return random.RandomStream.from_seed(zlib.crc32(repr((seed, seed2) if seed or seed2 else node.name).encode()))


@operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def import_random(shape: Value, *, seed: int = 0, seed2: int = 0, node: Node) -> Value:
    stream, sizes = _create_stream(seed, seed2, node), read_dims(shape, "shape")
    return stream.sample_uniform(sizes) if node.op_type == "RANDOM_UNIFORM" else stream.sample_normal(sizes)


@operator("MULTINOMIAL")
def multinomial(logits: Value, num_samples: Value, *, seed: int = 0, seed2: int = 0, node: Node) -> Value:
    dtype = node.dtype if dtypes.is_integer(node.dtype) else dtypes.INT64
    return random.categorical(_create_stream(seed, seed2, node), logits, read_dim(num_samples, "num_samples"), dtype)
