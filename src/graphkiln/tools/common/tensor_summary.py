"""The name, element type and shape of a tensor, in the serializable form that the tools report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from graphkiln.ir import Graph


class TensorLike(Protocol):
    """An object with an element type and a shape: an array, a graph node, or a model input or output."""

    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> Sequence[object]: ...


@dataclass(frozen=True)
class TensorSummary:
    """The name, element type and shape of a tensor, with dynamic dimensions as strings."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    @classmethod
    def from_tensor(cls, name: str, tensor: TensorLike) -> Self:
        """Return the summary of `tensor` under `name`."""
        return cls(name, tensor.dtype.name, tuple(n if isinstance(n, int) else str(n) for n in tensor.shape))


def summarize_tensors(tensors: Mapping[str, TensorLike]) -> list[TensorSummary]:
    """Return a summary of each of the named `tensors`."""
    return [TensorSummary.from_tensor(name, tensor) for name, tensor in tensors.items()]


def summarize_graph_io(graph: "Graph") -> tuple[list[TensorSummary], list[TensorSummary]]:
    """Return the summaries of the inputs and of the outputs of `graph`."""
    from graphkiln.codegen.program_builder import create_tensor_info  # noqa: PLC0415 - a cache hit must not import the compiler

    outputs = {name: create_tensor_info(name, x) for name, x in zip(graph.output_names, graph.outputs, strict=True)}
    return summarize_tensors(graph.named_inputs), summarize_tensors(outputs)
