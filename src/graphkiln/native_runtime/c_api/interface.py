"""The functions that model.h declares: the C counterpart of `graphkiln.runtime.Model`."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from graphkiln import abi
from graphkiln.abi import AddressField, ContextField, NativeSymbol, Slot, Struct, create_fields
from graphkiln.ir.dtypes import FLOAT64, INT32, INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Module, Pointer, Val
from graphkiln.native_runtime.allocators import slot_allocator
from graphkiln.native_runtime.c_api import host_cpu, lifecycle
from graphkiln.native_runtime.c_api.weights import get_reference_count, read_weights
from graphkiln.native_runtime.errors import bind_shape
from graphkiln.native_runtime.functions import BodyEmitter, NativeFunction, emit_ret_if
from graphkiln.native_runtime.libc import MAX_MESSAGE_BYTES, append_message, encode_string, get_string, is_empty
from graphkiln.program import IoBinding, Program
from graphkiln.target.target import Target

#: Byte counts saturate at this value, up to which float64 is exact.
_MAX_BYTE_COUNT = 2**53


class Status(IntEnum):
    """The C enum ``graphkiln_status``."""

    OK, ERROR = range(2)


class _Tensor(Struct):
    """The C struct ``graphkiln_tensor``."""

    data, bytes, rank, shape = create_fields(4)


class _State(Struct):
    """The opaque C struct ``model_state``: the last error message, followed by an execution context."""

    message, context = AddressField(MAX_MESSAGE_BYTES // 8), AddressField(word_count=0)


@contextmanager
def _emit_error_if(condition: Val) -> Iterator[None]:
    """Emit a branch on `condition` whose body writes the error message, and which then returns `Status.ERROR`."""
    with condition.code.if_then(condition):
        yield
        condition.code.ret(Status.ERROR)


def _propagate_error(status: Val) -> None:
    emit_ret_if(status.not_equals(Status.OK), Status.ERROR)


def _pair_tensors(bindings: Sequence[IoBinding], tensors: Pointer) -> list[tuple[IoBinding, _Tensor]]:
    return [(binding, _Tensor.from_array(tensors, index)) for index, binding in enumerate(bindings)]


@NativeFunction
def _bind_input_shape(code: Function, state: _State, tensor: _Tensor, expected: Pointer, name: Pointer) -> Val:
    """Emit into `code` a `bind_shape` call in `state` that checks `tensor`, the input `name`, against `expected`.

    Return its result, or -1 if the shape is NULL.
    On failure, write the part of the message that describes the input `name`.
    """
    rank, shape = tensor.rank, tensor.shape.cast_to_pointer(INT64)
    with code.if_then(rank.not_equals(expected[0])):  # the shape may be shorter than an invalid rank
        append_message(state.message, "input '%s' has rank %lld, but ", name, rank)
        code.ret(abi.SHAPE_MISMATCH)
    with code.if_then((rank > 0) & tensor.shape.equals(0)):
        append_message(state.message, "input '%s' has rank %lld, but its shape is NULL", name, rank)
        code.ret(-1)
    error = bind_shape(code, state.context, expected, rank, shape)
    with code.if_then(error.not_equals(0)):
        append_message(state.message, "input '%s' has shape (%lld", name, shape[0])
        with code.for_range(1, rank) as axis:
            append_message(state.message, ", %lld", shape[axis])
        append_message(state.message, "), but ")
    return error


@NativeFunction
def _multiply_dims(code: Function, shape: Pointer, rank: Val, item_bytes: Val) -> Val:
    """Emit into `code` the multiplication of `item_bytes` by the `rank` dimensions of `shape`.

    It uses floating point so that it cannot overflow.
    """
    product = code.add_variable(item_bytes.to(FLOAT64))
    with code.for_range(0, rank) as axis:
        product.value = (product.value * shape[axis].to(FLOAT64)).min(_MAX_BYTE_COUNT)
    return product.value.to(INT64)


def _count_bytes(binding: IoBinding, shape: Pointer) -> Val:
    return _multiply_dims(shape.code, shape, len(binding.dim_indices), binding.info.dtype.itemsize)


@NativeFunction
def _bind_buffer(code: Function, state: _State, tensor: _Tensor, label: Pointer, min_bytes: Val, index: Val) -> int:
    """Emit into `code` the binding of `tensor`, named `label`, to word `index` of `state` if it has `min_bytes`.

    The address of `tensor` is stored at `index` of the state's context. Return a `Status`.
    """
    actual_bytes = tensor.data.equals(0).select(0, tensor.bytes)
    with _emit_error_if(actual_bytes < min_bytes):
        append_message(state.message, "%s needs %lld bytes, but has %lld", label, min_bytes, actual_bytes)
    state.context[index] = tensor.data
    return Status.OK


def _describe_output(context: Pointer, binding: IoBinding, tensor: _Tensor) -> None:
    """Set the fields of `tensor` to describe the output `binding` after a run in `context`.

    An output with a data-dependent shape stays in its slot until the next run.
    """
    shape, slot = context + binding.shape_index, Slot(context + binding.address_index)
    tensor.rank = context[binding.rank_index] if binding.rank_index else len(binding.dim_indices)
    tensor.shape = shape.cast_to_address()
    if binding.is_data_dependent:
        tensor.data, tensor.bytes = slot.address, _count_bytes(binding, shape)
        slot.pinned_bytes = slot.pinned_bytes.max(tensor.bytes)


class CApi:
    """The generator of the C functions of one program, whose model code is compiled for `target`."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self._report_error = NativeFunction(self._emit_error_report)
        self._infer_shapes = NativeFunction(self._emit_shape_inference, is_optimized=False)

    def add_to_module(self, module: Module, prefix: str) -> None:
        """Define the functions in `module`, under names that start with `prefix`."""
        emitters: dict[str, BodyEmitter] = {"create": self._create_state, "share": self._share_state}
        emitters |= {"destroy": self._destroy_state, "error": self._get_error}
        emitters |= {"plan": self._plan_outputs, "run": self._run_model}
        for suffix, emitter in emitters.items():
            NativeFunction(emitter, f"{prefix}_{suffix}", is_optimized=suffix == "create").add_to_module(module)

    def _allocate_state(self, code: Function) -> tuple[_State, Val]:
        """Emit into `code` the allocation of a zeroed state, and return the state and its address.

        If out of memory, `code` returns NULL.
        """
        address = code.call("calloc", [_State.WORD_COUNT + self._program.context_words, 8])
        emit_ret_if(address.equals(0))
        state = _State(address.cast_to_pointer(INT64))
        state.context[ContextField.SLOT_COUNT] = self._program.slot_count
        return state, address

    def _create_state(self, code: Function, path: Pointer, threads: Val) -> Val:
        """Emit into `code` the creation of a state from the weights file `path`, with the thread count `threads`.

        On failure the state has no weights, and holds only the message.
        """
        (state, address), threads = self._allocate_state(code), threads.to(INT32).to(INT64)
        with code.if_then(path.cast_to_address().equals(0)):
            append_message(state.message, "weights must be a path, not NULL")
        with code.if_then(is_empty(state.message) & (threads < 0)):
            append_message(state.message, "threads must not be negative, got %lld", threads)
        with code.if_then(is_empty(state.message)):
            host_cpu.check_cpu_features(code, state.message, self._target)
        emit_ret_if(~is_empty(state.message), address)
        context, core_count = state.context, host_cpu.count_available_cores(code)
        context[ContextField.CONSTANTS] = read_weights(code, path, self._program.constants, state.message, address)
        context[ContextField.THREAD_COUNT] = threads.equals(0).select(core_count, threads)
        lifecycle.register_model(code)
        return address

    def _share_state(self, code: Function, original: _State) -> Val:
        """Emit into `code` the creation of a state with the weights and thread count of `original`.

        If `original` has no weights, the state gets its message.
        """
        emit_ret_if(original.words.cast_to_address().equals(0))
        (state, address), weights = self._allocate_state(code), original.context[ContextField.CONSTANTS]
        for field in (ContextField.CONSTANTS, ContextField.THREAD_COUNT):
            state.context[field] = original.context[field]
        with code.if_then(weights.not_equals(0)):
            get_reference_count(weights, self._program.constants).atomic_rmw("add", 1)
        with code.if_then(weights.equals(0)):
            append_message(state.message, "%s", original.message)
        return address

    def _destroy_state(self, code: Function, state: _State) -> None:
        emit_ret_if(state.words.cast_to_address().equals(0))
        weights = state.context[ContextField.CONSTANTS]
        slot_allocator.free_slots(code, state.context)
        code.call_void("free", [state.words.cast_to_address()])
        emit_ret_if(weights.equals(0))
        with code.if_then(get_reference_count(weights, self._program.constants).atomic_rmw("sub", 1).equals(1)):
            code.call_void("free", [weights])
            lifecycle.unregister_model(code)

    def _get_error(self, code: Function, state: _State) -> Val:
        allocation_error = get_string(code, "out of memory: cannot allocate the model state")
        emit_ret_if(state.words.cast_to_address().equals(0), allocation_error.cast_to_address())
        return is_empty(state.message).select(0, state.message.cast_to_address())

    def _emit_error_report(self, code: Function, state: _State) -> int:
        """Emit into `code` the formatting of any error in `state.context` into `state.message`; return a `Status`."""
        templates = []
        for node_name, template in self._program.error_messages:
            prefix, template = (x.replace("%", "%%") for x in (f"node {node_name!r}: " if node_name else "", template))
            templates.append(encode_string(prefix + template.format(*["%lld"] * abi.MAX_ERROR_ARGUMENTS)) + b"\0")
        offsets = code.get_symbol(code.module.add_table([0, *itertools.accumulate(map(len, templates))]), INT64)
        with _emit_error_if((error_id := state.context[ContextField.ERROR]).not_equals(0)):
            arguments = (state.context[ContextField.ERROR_ARGUMENTS + n] for n in range(abi.MAX_ERROR_ARGUMENTS))
            append_message(state.message, get_string(code, b"".join(templates)) + offsets[error_id - 1], *arguments)
        return Status.OK

    def _emit_shape_inference(self, code: Function, state: _State, inputs: Pointer, outputs: Pointer) -> Val:
        """Emit into `code` the shape inference of `outputs` from `inputs` in `state`, which returns a `Status`.

        It validates the arguments, binds the input shapes, and computes the output shapes.
        """
        program, context = self._program, state.context
        emit_ret_if(state.words.cast_to_address().equals(0), Status.ERROR)
        emit_ret_if(context[ContextField.CONSTANTS].equals(0), Status.ERROR)
        state.message.to(UINT8).store(0)
        for name, tensors in (("inputs", inputs), ("outputs", outputs))[not program.inputs :]:
            with _emit_error_if(tensors.cast_to_address().equals(0)):
                append_message(state.message, f"{name} must be an array of tensors, not NULL")
        tables = program.encode_input_shapes()
        for (binding, tensor), table in zip(_pair_tensors(program.inputs, inputs), tables, strict=True):
            expected = code.get_symbol(code.module.add_table(table))
            error = _bind_input_shape(code, state, tensor, expected, get_string(code, binding.info.name))
            with _emit_error_if(error.not_equals(0)):
                for key, reason in program.describe_shape_errors(binding).items():
                    with code.if_then(error.equals(key)):
                        template = "%s%lld" if key > abi.DIM_OUT_OF_RANGE else "%s"
                        append_message(state.message, template, get_string(code, reason), context[key])
        code.call_void(NativeSymbol.PLAN, [context])
        return self._report_error(code, state)

    def _plan_outputs(self, code: Function, state: _State, inputs: Pointer, outputs: Pointer) -> int:
        _propagate_error(self._infer_shapes(code, state, inputs, outputs))
        for binding, tensor in _pair_tensors(self._program.outputs, outputs):
            shape = state.context + binding.shape_index
            tensor.rank = -1 if binding.rank_index else len(binding.dim_indices)
            tensor.shape = 0 if binding.is_data_dependent else shape.cast_to_address()
            tensor.bytes = 0 if binding.is_data_dependent else _count_bytes(binding, shape)
        return Status.OK

    def _run_model(self, code: Function, state: _State, inputs: Pointer, outputs: Pointer) -> Val:
        _propagate_error(self._infer_shapes(code, state, inputs, outputs))
        context, output_pairs = state.context, _pair_tensors(self._program.outputs, outputs)
        buffers = [
            ("input", x, y, y.shape.cast_to_pointer(INT64)) for x, y in _pair_tensors(self._program.inputs, inputs)
        ]
        buffers += [("output", x, y, context + x.shape_index) for x, y in output_pairs if not x.is_data_dependent]
        for role, binding, tensor, shape in buffers:
            label, required_bytes = get_string(code, f"{role} '{binding.info.name}'"), _count_bytes(binding, shape)
            _propagate_error(_bind_buffer(code, state, tensor, label, required_bytes, binding.address_index))
        slot_allocator.begin_run(code, context)
        code.call_void(NativeSymbol.RUN, [context])
        with code.if_then(context[ContextField.ERROR].equals(0)):
            for binding, tensor in output_pairs:
                _describe_output(context, binding, tensor)
        slot_allocator.end_run(code, context)
        context[ContextField.RUN_COUNT] += 1
        return self._report_error(code, state)
