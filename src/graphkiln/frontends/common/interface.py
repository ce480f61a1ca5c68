"""The format-independent model interface: model files, input declarations, shape specialization and output names."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.ir import Dim, DType, Graph, Input, Symbol, Value, dims
from graphkiln.options import PartialShape, Shapes, normalize_shapes


@dataclass(frozen=True)
class ModelFile:
    """The content of a model file, and its path if it has one."""

    content: bytes
    path: Path | None = None
    #: The graph to import, for formats that store several.
    signature: str | None = None

    @property
    def display_name(self) -> str:
        """The name of the file in error messages."""
        return "the model buffer" if self.path is None else repr(str(self.path))


@dataclass(frozen=True)
class ImportedModel:
    """An imported graph and the metadata of its model file."""

    graph: Graph
    #: The external data files that were read, relative to the model directory.
    external_files: tuple[Path, ...] = ()
    #: The name of each node's first output, for formats in which nodes and tensors have separate names.
    node_outputs: Mapping[str, str] = field(default_factory=dict)
    #: The file's metadata, keyed by the field names of `session.ModelMetadata`.
    metadata: dict[str, Any] = field(default_factory=dict)


class InputDeclaration(NamedTuple):
    """A model input as its file declares it.

    Each dimension is an integer, a name or None. The shape is None if the rank is unknown.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    #: Whether `shapes` may override its static dimensions.
    is_resizable: bool = False

    def get_dimension_name(self, axis: int) -> str | None:
        """Return the name that `Model.inputs` shows for `axis`, or None if the axis is static."""
        size = None if self.shape is None else self.shape[axis]
        return None if isinstance(size, int) else size or f"{self.name}_{axis}"


def create_inputs(declarations: Sequence[InputDeclaration], shapes: Shapes | None) -> list[Value]:
    """Create the graph inputs for `declarations`, specialized by `shapes`.

    Each remaining dynamic axis gets its own symbol, even if dimension names repeat.
    """
    input_shapes, named_sizes = _split_shapes(declarations, normalize_shapes(shapes))
    # An input that `shapes` does not list takes the sizes of its named dimensions from the listed inputs.
    implied_sizes: dict[str | None, int] = {}
    for x in declarations:
        for declared_size, size in zip(x.shape or (), input_shapes.get(x.name, ()), strict=False):
            if isinstance(declared_size, str) and size is not None:
                implied_sizes.setdefault(declared_size, size)
    first_symbols: dict[str, Symbol] = {}

    def resolve_axis(x: InputDeclaration, axis: int) -> Dim:
        name, declared_size = x.get_dimension_name(axis), None if x.shape is None else x.shape[axis]
        size = input_shapes[x.name][axis] if x.name in input_shapes else None
        if name is None:
            return int(declared_size or 0) if size is None else size
        if size is not None and named_sizes.get(name, size) != size:
            raise GraphkilnError(f"`shapes` sets {name!r} to {named_sizes[name]}, but to {size} in input {x.name!r}")
        if size is not None or name in named_sizes:
            return named_sizes[name] if size is None else size
        if x.name not in input_shapes and declared_size in implied_sizes:
            return implied_sizes[name]
        symbol = Symbol(name)
        if declared_size is not None and first_symbols.setdefault(name, symbol) is not symbol:
            symbol.alias_of = first_symbols[name]
        return symbol

    inputs = []
    for x in declarations:
        if (template := input_shapes.get(x.name, x.shape)) is None:
            raise GraphkilnError(f"the rank of input {x.name!r} is not declared: specify its shape in `shapes`")
        shape = tuple(resolve_axis(x, axis) for axis in range(len(template)))
        limits.check_tensor_size(f"input {x.name!r}", x.dtype, shape)
        inputs.append(Input(x.name, x.dtype, shape)())
    return inputs


def rewrite_inputs(inputs: Iterable[Value], rewrite: Callable[[Dim], Dim]) -> list[Value]:
    """Return copies of `inputs` with `rewrite` applied to each dimension."""
    return [Input(x.op.name, x.dtype, tuple(map(rewrite, x.shape)))() for x in inputs if isinstance(x.op, Input)]


def _split_shapes(
    declarations: Sequence[InputDeclaration], shapes: Mapping[str, int | PartialShape]
) -> tuple[dict[str, PartialShape], dict[str, int]]:
    """Split `shapes` into input shapes and values of named dimensions, and validate both against `declarations`."""
    inputs = {x.name: x for x in declarations}
    axis_names = (x.get_dimension_name(axis) for x in declarations for axis in range(len(x.shape or ())))
    dimension_names = dict.fromkeys(name for name in axis_names if name is not None)
    input_shapes, named_sizes = {}, {}
    for name, entry in shapes.items():
        if name in inputs and isinstance(entry, tuple):
            _check_shape(inputs[name], entry)
            input_shapes[name] = entry
        elif name in dimension_names:
            # The command line cannot distinguish a size from a shape of rank 1.
            size = entry[0] if isinstance(entry, tuple) and len(entry) == 1 else entry
            if not isinstance(size, int):
                raise GraphkilnError(f"{name!r} is a dimension, so shapes[{name!r}] must be an integer, got {entry!r}")
            named_sizes[name] = size
        elif name in inputs:
            raise GraphkilnError(f"the shape of input {name!r} must be a list of integers, got {entry!r}")
        else:
            dimensions = f", and its dimensions {', '.join(map(repr, dimension_names))}" if dimension_names else ""
            valid_names = ", ".join(map(repr, inputs)) + dimensions
            raise GraphkilnError(f"`shapes` has the unknown key {name!r}: the model's inputs are {valid_names}")
    return input_shapes, named_sizes


def _check_shape(declaration: InputDeclaration, shape: PartialShape) -> None:
    """Raise GraphkilnError if `shape` contradicts the rank or a static dimension of `declaration`."""
    if (declared_shape := declaration.shape) is None:
        return
    pairs = zip(declared_shape, shape, strict=False)
    overrides_static = any(isinstance(declared, int) and size not in (declared, None) for declared, size in pairs)
    if len(declared_shape) != len(shape) or (overrides_static and not declaration.is_resizable):
        actual, expected = (dims.format_shape("?" if n is None else n for n in x) for x in (shape, declared_shape))
        raise GraphkilnError(f"shapes[{declaration.name!r}] is {actual}, but the model expects {expected}")


def resolve_output_names(outputs: Iterable[str], keep: Iterable[str], tensors: Collection[str]) -> list[str]:
    """Return `outputs`, which may repeat a name, followed once by each other name of `tensors` in `keep`.

    `tensors` are the names that `keep` may contain.
    """
    if isinstance(keep, str) or not isinstance(keep, Iterable):
        raise GraphkilnError(f"`keep` must be a list of tensor names, got {keep!r}")
    kept_names = list(keep)
    for name in kept_names:
        if not isinstance(name, str) or name not in tensors:
            similar = difflib.get_close_matches(str(name), tensors)
            hint = f"; similar names are {', '.join(map(repr, similar))}" if similar else ""
            raise GraphkilnError(f"cannot keep {name!r}: the model's main graph has no such tensor{hint}")
    names = list(outputs)
    return names + [name for name in dict.fromkeys(kept_names) if name not in names]
