"""The CPython binding: a built-in function from a dict of arrays to a dict of arrays, which runs no Python code.

It returns None if the context holds an error, or if the dict is invalid or needs conversion; the Python runtime then
converts the inputs or raises the error. It uses only the stable ABIs of Python and NumPy.
"""

import functools

from graphkiln import abi
from graphkiln.abi import AddressField, ContextField, Field, IoTable, IoTableEntry, NativeSymbol, Struct
from graphkiln.codegen import object_code
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime import functions
from graphkiln.native_runtime.allocators import output_allocator, slot_allocator
from graphkiln.native_runtime.core import build_runtime_module
from graphkiln.native_runtime.errors import bind_shape, set_error
from graphkiln.native_runtime.fp_env import use_fp_environment
from graphkiln.native_runtime.functions import NativeFunction, emit_ret_if, export_function
from graphkiln.native_runtime.libc import CLOCK_MONOTONIC_COARSE, read_clock
from graphkiln.target.target import Target

_OBJECT_HEADER_WORDS = object.__basicsize__ // 8
_NPY_ARRAY_C_CONTIGUOUS, _PY_EQ = 1, 2
#: Checking for signals acquires the GIL, which can block a run for 5 ms.
_SIGNAL_POLL_NANOSECONDS = 200_000_000


class _PyArrayObject(Struct):
    """NumPy's array object. `nd` and `flags` are C ints."""

    header, data, nd, dimensions = AddressField(_OBJECT_HEADER_WORDS), Field(), AddressField(), Field()
    strides, base, descr, flags = Field(), Field(), Field(), AddressField()


def _has_type(py_object: Val, type_symbol: str) -> Val:
    """Return whether the type of `py_object`, the last word of its header, is exactly `type_symbol`."""
    type_address = py_object.code.get_symbol(type_symbol).cast_to_address()
    return py_object.cast_to_pointer(INT64)[_OBJECT_HEADER_WORDS - 1].equals(type_address)


def _get_io_table(context: Pointer) -> IoTable:
    return IoTable(context[ContextField.IO_TABLE].cast_to_pointer(INT64))


@NativeFunction
def _bind_inputs(code: Function, context: Pointer, feed: Val) -> int:
    """Emit into `code` stores to `context` of the addresses and dimensions of the arrays in the dict `feed`.

    The result is 0 if any array is invalid.
    """
    table = _get_io_table(context)
    emit_ret_if(code.call("PyDict_Size", [feed]) > table.input_count)
    with code.for_range(0, table.input_count) as index:
        entry = IoTableEntry.from_array(table.entries, index)
        value = code.call("PyDict_GetItem", [feed, entry.name])
        emit_ret_if(value.equals(0))
        emit_ret_if(~_has_type(value, "PyArray_Type"))
        array = _PyArrayObject(value.cast_to_pointer(INT64))
        comparison = [array.descr, entry.dtype, code.constant(_PY_EQ, INT32)]
        emit_ret_if(code.call("PyObject_RichCompareBool", comparison, INT32).not_equals(1))
        emit_ret_if((array.flags.to(INT32).load() & _NPY_ARRAY_C_CONTIGUOUS).equals(0))
        rank, shape = array.nd.to(INT32).load().to(INT64), array.dimensions.cast_to_pointer(INT64)
        emit_ret_if(bind_shape(code, context, entry.expected_shape.cast_to_pointer(INT64), rank, shape).not_equals(0))
        context[entry.address_index] = array.data
    return 1


def _create_array(code: Function, context: Pointer, entry: IoTableEntry, size_bytes: Val) -> Val:
    """Emit into `code` the creation of an array of `size_bytes` for the output `entry` of `context`.

    Return the array, or 0, with no Python error set, if out of memory.
    """
    dtype, previous_allocator = entry.dtype, code.add_variable(0)
    with code.if_then(size_bytes >= output_allocator.MIN_CACHED_BYTES):
        previous_allocator.value = code.call("PyDataMem_SetHandler", [_get_io_table(context).output_allocator])
    code.call_void("Py_IncRef", [dtype])
    rank = entry.rank_index.equals(0).select(entry.rank, context[entry.rank_index]).to(INT32)
    array_type, shape, flags = code.get_symbol("PyArray_Type"), context + entry.shape_index, code.constant(0, INT32)
    array = code.call("PyArray_NewFromDescr", [array_type, dtype, rank, shape, 0, 0, flags, 0])
    code.call_void("PyErr_Clear")
    with code.if_then(previous_allocator.value.not_equals(0)):
        code.call_void("Py_DecRef", [code.call("PyDataMem_SetHandler", [previous_allocator.value])])
        code.call_void("Py_DecRef", [previous_allocator.value])
    return array


@NativeFunction
def _create_outputs(code: Function, context: Pointer, arrays: Val, is_data_dependent: Val) -> None:
    """Emit into `code` the creation, in the tuple `arrays`, of the `context` outputs that match `is_data_dependent`.

    Those with a data-dependent shape are copied from their slots after the run. The others are filled by the run.
    """
    table = _get_io_table(context)
    with code.for_range(0, table.output_count) as index:
        entry = IoTableEntry.from_array(table.entries, table.input_count + index)
        with code.if_then(entry.is_data_dependent.equals(is_data_dependent) & context[ContextField.ERROR].equals(0)):
            size_bytes, shape = code.add_variable(entry.item_bytes), context + entry.shape_index
            with code.for_range(0, entry.rank) as axis:
                size_bytes.value *= shape[axis]
            context[ContextField.OUTPUT_BYTES] += size_bytes.value
            array = _create_array(code, context, entry, size_bytes.value)
            with code.if_then(array.equals(0)):
                set_error(code, context, abi.OUTPUT_OUT_OF_MEMORY, 0, 0, 0, 0)
                code.ret()
            code.call("PyTuple_SetItem", [arrays, index, array], INT32)
            data = _PyArrayObject(array.cast_to_pointer(INT64)).data
            with code.if_then(is_data_dependent.not_equals(0)):
                code.call("memcpy", [data, context[entry.address_index], size_bytes.value])
            with code.if_then(is_data_dependent.equals(0)):
                context[entry.address_index] = data


@functions.create_cold_function
def _check_signals(code: Function, context: Pointer) -> None:
    """Emit into `code` a call to Python's signal handlers if the poll deadline of `context` has passed.

    An exception cancels the run.
    """
    time, deadline = read_clock(code, CLOCK_MONOTONIC_COARSE), context[ContextField.POLL_DEADLINE]
    emit_ret_if(time < deadline)
    context[ContextField.POLL_DEADLINE] = time + _SIGNAL_POLL_NANOSECONDS
    with code.if_then(deadline.not_equals(0)), use_fp_environment(code, flush_subnormals=False):
        code.call_void("PyEval_RestoreThread", [context[ContextField.THREAD_STATE]])
        with code.if_then(code.call("PyErr_CheckSignals", [], INT32).not_equals(0)):
            set_error(code, context, abi.CANCELLED, 0, 0, 0, 0)
        code.call("PyEval_SaveThread", [])


@NativeFunction
def _run_model(code: Function, context: Pointer) -> Val:
    """Emit into `code` a run, without the GIL, on the inputs bound in `context`. Return the dict of outputs, or 0."""
    table, outputs = _get_io_table(context), code.add_variable(0)
    context[ContextField.CONSTANTS], context[ContextField.THREAD_COUNT] = table.constants, table.thread_count
    context[ContextField.POLL_FUNCTION] = _check_signals.get_pointer(code).cast_to_address()
    context[ContextField.POLL_DEADLINE] = context[ContextField.OUTPUT_BYTES] = 0
    code.call_void(table.plan_function.cast_to_pointer(INT64), [context])
    arrays = code.call("PyTuple_New", [table.output_count])
    emit_ret_if(arrays.equals(0))
    slot_allocator.begin_run(code, context)
    _create_outputs(code, context, arrays, 0)
    with code.if_then(context[ContextField.ERROR].equals(0)):
        context[ContextField.RUN_COUNT] = table.run_count.atomic_rmw("add", 1)
        context[ContextField.THREAD_STATE] = code.call("PyEval_SaveThread", [])
        code.call_void(table.run_function.cast_to_pointer(INT64), [context])
        code.call_void("PyEval_RestoreThread", [context[ContextField.THREAD_STATE]])
    _create_outputs(code, context, arrays, 1)
    slot_allocator.end_run(code, context)
    output_allocator.count_output_bytes(code, context[ContextField.OUTPUT_BYTES])
    with code.if_then(context[ContextField.ERROR].equals(0)):
        outputs.value = code.call("PyDict_New", [])
    with code.for_range(0, table.output_count) as index, code.if_then(outputs.value.not_equals(0)):
        name = IoTableEntry.from_array(table.entries, table.input_count + index).name
        array = code.call("PyTuple_GetItem", [arrays, index])
        with code.if_then(code.call("PyDict_SetItem", [outputs.value, name, array], INT32).not_equals(0)):
            code.call_void("Py_DecRef", [outputs.value])
            outputs.value = 0
    code.call_void("Py_DecRef", [arrays])
    return outputs.value


@export_function(NativeSymbol.CALL)
def _call_model(code: Function, context_address: Val, feed: Val) -> Val:
    """Emit into `code` a run on the Python object `feed` in the context at `context_address`.

    `context_address`, the built-in's ``self``, is a Python int.
    """
    context, result = code.call("PyLong_AsVoidPtr", [context_address]).cast_to_pointer(INT64), code.add_variable(0)
    context[ContextField.ERROR] = 0
    with code.if_then(_has_type(feed, "PyDict_Type")):
        # The copy keeps the arrays alive even if another thread modifies the caller's dict.
        copy = code.call("PyDict_Copy", [feed])
        with code.if_then(copy.not_equals(0)), code.if_then(_bind_inputs(code, context, copy).not_equals(0)):
            result.value = _run_model(code, context)
        code.call_void("Py_DecRef", [copy])
    with code.if_then(result.value.equals(0)), code.if_then(code.call("PyErr_Occurred", []).equals(0)):
        result.value = code.get_symbol("_Py_NoneStruct").cast_to_address()
        code.call_void("Py_IncRef", [result.value])
    return result.value


@export_function(NativeSymbol.CREATE_CONTEXT)
def _create_context(code: Function, word_count: Val) -> Val:
    """Emit into `code` the allocation of a context of `word_count` words with calloc.

    Python's own memory is freed at exit, while the retention thread may still access the context's record.
    """
    return code.call("calloc", [word_count, 8])


@export_function(NativeSymbol.DESTROY_CONTEXT)
def _destroy_context(code: Function, context: Pointer) -> None:
    slot_allocator.free_slots(code, context)
    code.call_void("free", [context.cast_to_address()])


@functools.cache
def compile_python_runtime(target: Target) -> bytes:
    """Return the object file of the native runtime and the CPython binding for `target`."""
    module = build_runtime_module(target)
    module.globals += (f"@{name} = external global i8" for name in ("PyArray_Type", "PyDict_Type", "_Py_NoneStruct"))
    functions.add_functions(module, *output_allocator.EXPORTED_FUNCTIONS)
    functions.add_functions(module, _create_context, _destroy_context, _call_model)
    return object_code.emit_object(module)
