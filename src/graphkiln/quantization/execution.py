"""The compilation of the quantizer's graphs, their execution on samples, and progress reporting."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from graphkiln.compiler import compile_graph
from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, Graph
from graphkiln.runtime import Model

Arrays: TypeAlias = Mapping[str, Array]
_Item = TypeVar("_Item")


class ProgressTracker(Protocol):
    def __call__(self, items: Sequence[_Item], description: str) -> Iterable[_Item]:
        """Yield `items`, optionally showing a progress bar labelled `description`."""


def skip_progress(items: Sequence[_Item], description: str) -> Iterable[_Item]:
    return items


class Sample(NamedTuple):
    """The input arrays of one run, and the label that identifies them in error messages."""

    label: str
    feed: Arrays

    def run_model(self, model: Model, extra_inputs: Arrays | None = None) -> dict[str, Array]:
        """Run `model` on this sample and `extra_inputs`, and prefix any error message with the label."""
        try:
            return model.run({**self.feed, **(extra_inputs or {})})
        except GraphkilnError as error:
            raise GraphkilnError(f"{self.label}: {error}") from None


def compile_to_model(graph: Graph, threads: int | None) -> Model:
    """Compile `graph` without optimizing or caching it, and return a model that runs on `threads` threads."""
    return Model(compile_graph(graph), threads)
