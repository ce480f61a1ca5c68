"""A compiled model: the output of the compiler and the input of the runtime."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphkiln.abi import DIM_OUT_OF_RANGE, SHAPE_MISMATCH, DimConstraint
from graphkiln.errors import format_shape
from graphkiln.limits import MAX_DIMENSION

DYNAMIC_RANK_SHAPE = ("...",)


@dataclass(frozen=True)
class TensorInfo:
    """The name and type of an input or output. A dynamic dimension is a string: a name or a formula.

    The shape of an output whose rank varies between runs is `DYNAMIC_RANK_SHAPE`.
    """

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class KernelInfo:
    """The description of one kernel launch. Launches that share their code have the same `name`."""

    name: str
    kind: str
    number_format: str
    shape: str
    operations: tuple[str, ...]
    #: The names of the source model's nodes that it computes.
    sources: tuple[str, ...]


@dataclass(frozen=True)
class IoBinding:
    """The indices of the execution context's words that hold the address and the shape of an input or output."""

    info: TensorInfo
    address_index: int
    #: None for a static dimension of an input. An output's indices are consecutive.
    dim_indices: tuple[int | None, ...]
    #: Whether this is an output with a data-dependent shape, which the run allocates itself.
    is_data_dependent: bool = False
    #: The index of the rank if that varies between runs, else 0. Dimensions beyond the rank are 1.
    rank_index: int = 0

    @property
    def shape_index(self) -> int:
        """The context index of an output's first dimension."""
        return next(iter(self.dim_indices), 0) or 0


@dataclass(frozen=True)
class Program:
    """The machine code and packed weights of a model, and the metadata that a caller needs to run them."""

    constants: np.ndarray[tuple[int], np.dtype[np.uint8]]
    cpu: str
    #: The CPU features that the object files may use.
    features: tuple[str, ...]
    inputs: tuple[IoBinding, ...]
    outputs: tuple[IoBinding, ...]
    context_words: int
    slot_count: int
    #: Pairs of a node name, which may be empty, and a format string with a ``{}`` for each error argument.
    error_messages: tuple[tuple[str, str], ...]
    kernels: tuple[KernelInfo, ...]
    #: ELF object files: the native runtime, which all models of a process share, and the model's code.
    runtime_object: bytes = b""
    model_object: bytes = b""
    #: The number of rewrites by each pass.
    passes: dict[str, int] = field(default_factory=dict)
    #: The metadata of the model file.
    metadata: dict[str, Any] = field(default_factory=dict)
    #: The external data files, relative to the model's directory.
    external_files: tuple[str, ...] = ()

    def encode_input_shapes(self) -> list[list[int]]:
        """Return the table that `NativeSymbol.BIND_SHAPE` takes for each input: the rank, then `DimConstraint`s."""
        tables, defined = [], set[int]()
        for binding in self.inputs:
            tables.append(table := [len(binding.dim_indices)])
            for index, size in zip(binding.dim_indices, binding.info.shape, strict=True):
                if index is None:
                    table += DimConstraint.pack_fields(static_size=int(size))
                else:
                    table += DimConstraint.pack_fields(dim_index=index, is_definition=int(index not in defined))
                    defined.add(index)
        return tables

    def describe_shape_errors(self, binding: IoBinding) -> dict[int, str]:
        """Return the shape error message suffixes of `binding`, by result of `NativeSymbol.BIND_SHAPE`.

        Each suffix follows "input ... has shape ..., but".

        Where the result is a context index, the caller appends the value at that index.
        """
        reasons = {
            index: f"dimension {name!r} of input {other.info.name!r} is "
            for other in reversed(self.inputs)
            for index, name in zip(other.dim_indices, other.info.shape, strict=True)
            if index and index in binding.dim_indices
        }
        reasons[SHAPE_MISMATCH] = f"the model expects {format_shape(binding.info.shape)}"
        reasons[DIM_OUT_OF_RANGE] = f"each dimension must be from 0 to {MAX_DIMENSION}"
        return reasons
