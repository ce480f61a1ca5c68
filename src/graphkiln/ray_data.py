"""Batch inference over a Ray dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from graphkiln.errors import GraphkilnError
from graphkiln.loader import load
from graphkiln.runtime.context import Array
from graphkiln.runtime.input_conversion import cast_input, validate_names


class Predictor:
    """A callable class for ``Dataset.map_batches`` that reads each input from a column and adds a column per output.

    Columns that are not inputs pass through. `outputs` selects outputs by name, and `options` are those of
    `graphkiln.load`. The thread count defaults to the number of CPUs that Ray has assigned to the worker.
    """

    def __init__(self, source: Any, outputs: Sequence[str] | None = None, **options: Any) -> None:
        self.model = load(source, **{"threads": _get_assigned_cpu_count(), **options})
        output_names = [output.name for output in self.model.outputs]
        self._output_names = output_names if outputs is None else list(outputs)
        validate_names("output", self._output_names, output_names)
        self._has_unit_batch = any(tensor.shape[:1] == (1,) for tensor in self.model.inputs)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Run the model on the rows of `batch`, grouped by shape, and return the columns in the original row order."""
        input_names = [tensor.name for tensor in self.model.inputs]
        if missing := [name for name in input_names if name not in batch]:
            raise GraphkilnError(f"missing column for input {missing[0]!r}: got {', '.join(map(repr, batch))}")
        other_columns = {name: column for name, column in batch.items() if name not in input_names}
        if conflicts := [name for name in self._output_names if name in other_columns]:
            raise GraphkilnError(f"output {conflicts[0]!r} would overwrite the column with the same name")

        columns = [batch[name] for name in input_names]
        groups: dict[object, list[int]] = {}
        for index, row in enumerate(zip(*columns, strict=True)):
            groups.setdefault(index if self._has_unit_batch else tuple(map(np.shape, row)), []).append(index)
        rows: dict[int, Sequence[Array]] = {}
        for indices in groups.values():
            results = self._run_batch([np.stack([column[index] for index in indices]) for column in columns])
            rows.update(zip(indices, zip(*results, strict=True), strict=True))
        ordered = [rows[index] for index in range(len(rows))]
        return other_columns | {name: _stack_rows([x[i] for x in ordered]) for i, name in enumerate(self._output_names)}

    def _run_batch(self, columns: Sequence[Array]) -> list[Array]:
        """Run the model on one array per input in `columns`, and return the selected outputs.

        Ray stores Python numbers in 64 bits, so the columns are converted to the input types as lists are.
        """
        inputs = zip(self.model.inputs, columns, strict=True)
        outputs = self.model.run({tensor.name: cast_input(tensor, column) for tensor, column in inputs})
        for name in self._output_names:
            if (shape := outputs[name].shape)[:1] != (row_count := len(columns[0]),):
                raise GraphkilnError(f"output {name!r} has shape {shape}, expected a batch dimension of {row_count}")
        return [outputs[name] for name in self._output_names]


def _get_assigned_cpu_count() -> int | None:
    """Return the number of CPUs that Ray has assigned to this actor, or None outside an actor."""
    if not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        return None
    return max(int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)), 1)


def _stack_rows(rows: Sequence[Array]) -> Array:
    """Stack `rows` into a column. Rows of different shapes give an object array, which is Ray's ragged format."""
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else np.fromiter(rows, object, len(rows))
