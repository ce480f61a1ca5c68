"""Resource limits for models of every format. Each limit is well above what real models need."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError, format_shape

MAX_FILE_BYTES = 64 << 30
#: A node counts once for each inlined call of its function and for each unrolled iteration of its loop.
MAX_NODE_COUNT = 250_000
#: The depth of nested branches and loops, and of nested function calls.
MAX_NESTING_DEPTH, MAX_CALL_DEPTH = 32, 64
MAX_RANK = 32
#: The length of an operand that determines a rank, such as the shape of Reshape, if it is known only at run time.
MAX_DYNAMIC_RANK = 8
MAX_DIMENSION = 2**31 - 1
MAX_TENSOR_BYTES = 256 << 30
#: For a pooling window that is larger than its input, because nothing else bounds the time spent on its padding.
MAX_PADDED_WINDOW_ELEMENTS = 1 << 20
#: For an operand that lists dimensions or axes.
MAX_SHAPE_OPERAND_ELEMENTS = 65_536
#: For an expanded product of dynamic dimensions. Larger shape expressions are evaluated at run time.
MAX_POLYNOMIAL_FACTORS = 16_384

_node_counter: ContextVar[list[int]] = ContextVar("node_counter")


class LimitError(GraphkilnError):
    """A model that exceeds a resource limit, or the memory or stack of this process."""


def check_file_size(description: str, byte_count: int) -> None:
    """Raise `LimitError`, naming the file by `description`, if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise LimitError(f"{description} has {byte_count:,} bytes, above the limit of {MAX_FILE_BYTES >> 30} GiB")


def check_node_count(count: int) -> None:
    """Raise `LimitError` if `count` exceeds `MAX_NODE_COUNT`."""
    if count > MAX_NODE_COUNT:
        raise LimitError(f"the inlined and unrolled node count {count:,} exceeds the limit of {MAX_NODE_COUNT:,} nodes")


def count_nodes(count: int = 1) -> None:
    """Add `count` to the node count of the model being imported, and check the total."""
    counter = _node_counter.get([0])
    counter[0] += count
    check_node_count(counter[0])


def check_nesting_depth(depth: int) -> None:
    """Raise `LimitError` if the subgraph nesting `depth` exceeds `MAX_NESTING_DEPTH`."""
    if depth > MAX_NESTING_DEPTH:
        raise LimitError(f"subgraphs are nested to depth {depth}, above the limit of {MAX_NESTING_DEPTH}")


def check_tensor_size(description: str, dtype: np.dtype[Any], shape: Sequence[object]) -> None:
    """Raise `LimitError`, naming the tensor by `description`, if `dtype` and `shape` exceed the rank or byte limit.

    A dynamic dimension counts as 1. So does 0, because the strides of an empty tensor must not overflow either.
    """
    if len(shape) > MAX_RANK:
        raise LimitError(f"{description} has rank {len(shape)}, which exceeds the limit of {MAX_RANK}")
    if dtype.itemsize * math.prod(size for size in shape if isinstance(size, int) and size) > MAX_TENSOR_BYTES:
        limit_gib = MAX_TENSOR_BYTES >> 30
        raise LimitError(f"{description} of shape {format_shape(shape)} exceeds the limit of {limit_gib} GiB")


@contextmanager
def enforce_limits() -> Iterator[None]:
    """Start a node count for one model, and convert `MemoryError` and `RecursionError` to `LimitError`."""
    token = _node_counter.set([0])
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"out of memory while loading the model{f': {error}' if str(error) else ''}") from None
    except RecursionError:
        raise LimitError("the model is nested too deeply for Python's recursion limit") from None
    finally:
        _node_counter.reset(token)
