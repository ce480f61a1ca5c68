"""Linking of a program's object files into this process, and Python wrappers for the native runtime's functions."""

import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_void_p, py_object
from typing import Any

import numpy as np

from graphkiln import abi
from graphkiln.abi import IoTable, IoTableEntry, NativeSymbol
from graphkiln.errors import GraphkilnError
from graphkiln.program import IoBinding, Program
from graphkiln.runtime.elf_loader import LoadedObject, process

#: Indices into the function table of NumPy's C API.
_NUMPY_API_INDICES = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}
_METH_O = 8


def _get_python_function(name: str, result_type: Any, *parameter_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(result_type, *parameter_types)((name, ctypes.pythonapi))


def _resolve_numpy_api() -> dict[str, int]:
    """Return the addresses of the NumPy symbols that the native runtime imports."""
    get_pointer = _get_python_function("PyCapsule_GetPointer", ctypes.POINTER(c_void_p), py_object, c_char_p)
    table = get_pointer(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
    return {name: table[index] for name, index in _NUMPY_API_INDICES.items()}


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", ctypes.c_int), ("doc", c_char_p))


class _PyDataMemHandler(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 127), ("version", ctypes.c_uint8), ("ctx", c_void_p), ("table", c_void_p * 4))


class _NativeRuntime:
    """The loaded native runtime, which all models of the process share."""

    def __init__(self, object_file: bytes) -> None:
        self._loaded_object = LoadedObject(object_file, _resolve_numpy_api())
        self.exports = exports = self._loaded_object.exports
        self.create_context = ctypes.PYFUNCTYPE(c_void_p, c_int64)(exports[NativeSymbol.CREATE_CONTEXT])
        self.destroy_context = ctypes.CFUNCTYPE(None, c_void_p)(exports[NativeSymbol.DESTROY_CONTEXT])
        self.bind_shape = ctypes.PYFUNCTYPE(*[c_int64] * 5)(exports[NativeSymbol.BIND_SHAPE])
        self.clear_free_list = ctypes.PYFUNCTYPE(None, c_void_p)(exports[NativeSymbol.CLEAR_FREE_LIST])
        self._method = _PyMethodDef(NativeSymbol.CALL.encode(), exports[NativeSymbol.CALL], _METH_O, None)
        self._create_builtin = _get_python_function("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
        self._handler = _PyDataMemHandler(b"graphkiln", 1, None, tuple(map(exports.get, abi.ALLOCATOR_FUNCTIONS)))
        create_capsule = _get_python_function("PyCapsule_New", py_object, *[c_void_p] * 3)
        self._capsule_name = b"mem_handler"
        self.output_allocator = create_capsule(ctypes.addressof(self._handler), self._capsule_name, None)
        # `os.register_at_fork` would run Python code while the handlers hold a mutex that a run takes with the GIL.
        # glibc exports ``pthread_atfork`` under another name, with a fourth parameter.
        register_handlers = getattr(process, "__register_atfork", None) or process.pthread_atfork
        register_handlers(*(c_void_p(exports[name]) for name in abi.FORK_HANDLERS), None)
        # Never unload this code: it runs the worker threads and frees outputs, even during interpreter shutdown.
        _get_python_function("Py_IncRef", None, py_object)(self)

    def create_entry_point(self, context_address: int) -> Callable[[object], Any]:
        """Return the CPython binding as a built-in function that is bound to the context at `context_address`."""
        return self._create_builtin(ctypes.addressof(self._method), context_address, None)  # type: ignore[no-any-return]

    def count_available_cores(self) -> int:
        """Return the number of cores in the process's affinity mask, limited by its cgroup CPU quotas."""
        apply_quotas = ctypes.CFUNCTYPE(c_int64, c_int64, c_char_p, c_char_p)(self.exports[NativeSymbol.APPLY_QUOTAS])
        paths = map(os.fsencode, (abi.CGROUP_ROOT, abi.CGROUP_MEMBERSHIP_FILE))
        return int(apply_quotas(len(os.sched_getaffinity(0)), *paths))


#: If several threads load a runtime at once, all use the first one. A fork could inherit a lock in its locked state.
_runtimes: list[_NativeRuntime] = []


def _pack_entry(binding: IoBinding, expected_shape: int = 0) -> list[int]:
    """Return the `IoTableEntry` for `binding`. `expected_shape` is the address of an input's shape table."""
    return IoTableEntry.pack_fields(
        name=id(binding.info.name),
        dtype=id(binding.info.dtype),
        item_bytes=binding.info.dtype.itemsize,
        rank=len(binding.dim_indices),
        address_index=binding.address_index,
        shape_index=binding.shape_index,
        rank_index=binding.rank_index,
        is_data_dependent=binding.is_data_dependent,
        expected_shape=expected_shape,
    )


class LinkedProgram:
    """A program whose code is loaded and ready to run, until this object is garbage collected."""

    def __init__(self, program: Program, thread_count: int | None) -> None:
        """Load `program`. If `thread_count` is None, use all available cores."""
        try:
            if not _runtimes:
                _runtimes.append(_NativeRuntime(program.runtime_object))
            self.program, self.runtime = program, _runtimes[0]
            self._loaded_object = LoadedObject(program.model_object, self.runtime.exports)
        except OSError as error:
            raise GraphkilnError(f"cannot load the model's machine code: {error.strerror}") from None
        self.thread_count = min(thread_count or self.runtime.count_available_cores(), abi.MAX_THREADS)
        self.expected_shapes = [np.array(table, np.int64) for table in program.encode_input_shapes()]
        header = IoTable.pack_fields(
            plan_function=self._loaded_object.exports[NativeSymbol.PLAN],
            run_function=self._loaded_object.exports[NativeSymbol.RUN],
            constants=program.constants.ctypes.data,
            thread_count=self.thread_count,
            output_allocator=id(self.runtime.output_allocator),
            input_count=len(program.inputs),
            output_count=len(program.outputs),
        )
        inputs = map(_pack_entry, program.inputs, (table.ctypes.data for table in self.expected_shapes))
        self.io_table = np.concatenate([header, *inputs, *map(_pack_entry, program.outputs)], dtype=np.int64)
        weakref.finalize(self, self.runtime.clear_free_list, None).atexit = False
