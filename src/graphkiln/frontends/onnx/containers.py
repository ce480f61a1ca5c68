"""ONNX sequences and optionals. They exist only during import: generated code sees the tensors in them.

A non-empty optional is represented by its element.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.tagged_unions import TaggedUnion, get_alternatives
from graphkiln.ir import Dim, Reshape, ShapeGuards, Value, dims
from graphkiln.ops.arithmetic import cast, equal
from graphkiln.ops.control import extract_dim
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import move_axis, narrow, squeeze, stack


@dataclass(frozen=True)
class EmptyOptional:
    """An empty optional."""


@dataclass(frozen=True)
class StaticSequence:
    """A sequence whose length is known at compile time."""

    items: tuple[Value, ...]
    #: `tensor`, if it was built with the sequence. A loop that indexes the sequence then does not restack it.
    stacked: Value | None = field(default=None, init=False, compare=False)

    def cache_stack(self, stacked: Value | None) -> Self:
        """Return a copy that caches `stacked` as its `tensor`."""
        sequence = type(self)(self.items)
        object.__setattr__(sequence, "stacked", stacked)
        return sequence

    @property
    def length(self) -> int:
        return len(self.items)

    @property
    def tensor(self) -> Value:
        if self.stacked is not None:
            return self.stacked
        if not self.items:
            raise GraphkilnError("cannot stack a sequence of length 0")
        return stack(self.items, 0)


@dataclass(frozen=True)
class StackedSequence:
    """A sequence of dynamic length whose tensors have one shape, stacked along the first axis of `tensor`."""

    tensor: Value

    @property
    def length(self) -> Dim:
        return self.tensor.shape[0]

    @property
    def items(self) -> tuple[Value, ...]:
        return tuple(squeeze(narrow(self.tensor, 0, n, 1), [0]) for n in range(int(self.length)))


@dataclass(frozen=True)
class RaggedSequence:
    """A sequence of dynamic length whose tensors differ in length along `axis`, concatenated in `values`."""

    values: Value
    #: The start offset of each tensor, followed by the end offset of the last one.
    offsets: Value
    axis: int

    @property
    def length(self) -> Dim:
        return self.offsets.shape[0] - 1

    @property
    def tensor(self) -> Value:
        """The tensors stacked along a new first axis. A run fails if their lengths differ."""
        count, shape, guards = self.length, self.values.shape, ShapeGuards()
        size = dims.floordiv(shape[self.axis], dims.maximum(count, 1))
        sizes = narrow(self.offsets, 0, 1, count) - narrow(self.offsets, 0, 0, count)
        match_count = extract_dim(reduce(cast(equal(sizes, size), sizes.dtype), "add", [0]), "match_count")
        guards.require_equal(match_count, count, f"only {{}} of {{}} sequence elements match along axis {self.axis}")
        split = Reshape((*shape[: self.axis], count, size, *shape[self.axis + 1 :]))(self.values, guards=guards)
        return move_axis(split, self.axis, 0)

    @property
    def items(self) -> tuple[Value, ...]:
        raise GraphkilnError(f"a sequence of dynamic length {self.length} supports only appending")


TensorSequence: TypeAlias = StaticSequence | StackedSequence | RaggedSequence
#: The value of a name in a graph.
Item: TypeAlias = Value | TensorSequence | EmptyOptional | TaggedUnion


def require_tensors(items: Sequence[Item]) -> Sequence[Item]:
    """Return the subgraph outputs `items`, each of which must be a tensor or a union of tensors."""
    for x in (x for item in items for x in get_alternatives(item) if not isinstance(x, Value)):
        raise GraphkilnError(f"subgraph output must be a tensor, got {type(x).__name__}")
    return items
