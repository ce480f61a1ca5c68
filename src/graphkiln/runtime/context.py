"""The execution context: the state of one run. Each concurrent run of a model has its own."""

import ctypes
import weakref
from typing import Any

import numpy as np

from graphkiln.abi import DIM_OUT_OF_RANGE, MAX_ERROR_ARGUMENTS, ContextField
from graphkiln.errors import GraphkilnError, format_shape
from graphkiln.runtime.linker import LinkedProgram

Array = np.ndarray[Any, Any]


class ExecutionContext:
    """The owner of a native execution context and its working memory. It keeps the code and the weights alive."""

    def __init__(self, linked: LinkedProgram) -> None:
        self.linked, word_count = linked, linked.program.context_words
        if not (address := linked.runtime.create_context(word_count)):
            raise GraphkilnError(f"out of memory: cannot allocate an execution context of {8 * word_count} bytes")
        weakref.finalize(self, linked.runtime.destroy_context, address).atexit = False
        self.words = (ctypes.c_int64 * word_count).from_address(address)
        self.words[ContextField.IO_TABLE] = linked.io_table.ctypes.data
        self.words[ContextField.SLOT_COUNT] = linked.program.slot_count
        #: See `native_runtime.cpython_binding`.
        self.call_model = linked.runtime.create_entry_point(address)

    def run_model(self, feed: dict[str, Array]) -> dict[str, Array]:
        """Return the outputs for `feed`, which holds a contiguous array of the expected dtype for each input."""
        outputs: dict[str, Array] | None = self.call_model(feed)
        self.raise_pending_error()
        if outputs is None:
            self._validate_shapes(feed)
            raise GraphkilnError(f"an array in feed (keys {list(feed)}) was modified during the run")
        return outputs

    def raise_pending_error(self) -> None:
        """Raise the error that the last run recorded in this context, if any."""
        if error_id := self.words[ContextField.ERROR]:
            node_name, template = self.linked.program.error_messages[error_id - 1]
            arguments = self.words[ContextField.ERROR_ARGUMENTS : ContextField.ERROR_ARGUMENTS + MAX_ERROR_ARGUMENTS]
            raise GraphkilnError((f"node {node_name!r}: " if node_name else "") + template.format(*arguments))

    def _validate_shapes(self, feed: dict[str, Array]) -> None:
        """Raise an error for the first array in `feed` whose shape the native runtime rejects."""
        program, bind_shape = self.linked.program, self.linked.runtime.bind_shape
        for binding, expected in zip(program.inputs, self.linked.expected_shapes, strict=True):
            shape = np.array(feed[name := binding.info.name].shape, np.int64)
            if error := bind_shape(ctypes.addressof(self.words), expected.ctypes.data, len(shape), shape.ctypes.data):
                reason = program.describe_shape_errors(binding)[error]
                size = self.words[error] if error > DIM_OUT_OF_RANGE else ""
                raise GraphkilnError(f"input {name!r} has shape {format_shape(shape)}, but {reason}{size}")
