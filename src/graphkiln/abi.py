"""The binary interface between a model's code, the native runtime and their callers: layouts, symbols and errors."""

from enum import IntEnum, StrEnum
from typing import Any, Self


class Struct:
    """A record of named 64-bit fields. `words` is a pointer in generated code, or a list in Python."""

    WORD_COUNT = 0

    def __init__(self, words: Any) -> None:
        self.words = words

    @classmethod
    def from_array(cls, array: Any, index: Any) -> Self:
        """Return the element at `index` of the array of structs that the pointer `array` points to."""
        return cls(array + index * cls.WORD_COUNT)

    @classmethod
    def pack_fields(cls, **values: int) -> list[int]:
        """Return the words of a struct with the field `values`. Other fields are 0."""
        words = [0] * cls.WORD_COUNT
        cls(words).set_fields(**values)
        return words

    def set_fields(self, **values: Any) -> None:
        for name, value in values.items():
            self.words[vars(type(self))[name].index] = value


class Field:
    """A field of a `Struct`, which follows the previous field at the next multiple of `alignment` words."""

    def __init__(self, word_count: int = 1, alignment: int = 1) -> None:
        self._word_count, self._alignment = word_count, alignment

    def __set_name__(self, owner: type[Struct], name: str) -> None:
        self.index = owner.WORD_COUNT + -owner.WORD_COUNT % self._alignment
        owner.WORD_COUNT = self.index + self._word_count

    def __get__(self, struct: Struct, owner: object = None) -> Any:
        return struct.words[self.index]

    def __set__(self, struct: Struct, value: Any) -> None:
        struct.words[self.index] = value


class AddressField(Field):
    """A field that evaluates to a pointer to itself: an atomic variable, an array or an opaque C object."""

    def __get__(self, struct: Struct, owner: object = None) -> Any:
        return struct.words + self.index


def create_fields(count: int) -> list[Field]:
    return [Field() for _ in range(count)]


class Slot(Struct):
    """A growable buffer of an execution context."""

    address, capacity = create_fields(2)
    #: The largest reservation of the current run; and the prefix that a C caller may still read after the run.
    used_bytes, pinned_bytes = create_fields(2)


class RetentionRecord(Struct):
    """The state by which `native_runtime.allocators.retention` tracks one holder of memory."""

    next_record, is_listed = AddressField(), AddressField()
    held_bytes, deadline, small_run_count, backoff, released_bytes, release_time = create_fields(6)
    #: The key of the runs that count against this record; and a function of the record that frees the memory.
    owner, release_function = create_fields(2)


class ContextField(IntEnum):
    """The fixed part of an execution context, an array of 64-bit words that holds the state of one run."""

    #: 0, or an error id: 1 plus an index into `Program.error_messages`. The message's format arguments follow.
    ERROR, ERROR_ARGUMENTS = 0, 1
    THREAD_COUNT, RUN_COUNT = 5, 6
    #: 0, or the address of one `ProfileCounters` for each launch.
    PROFILE = 7
    CONSTANTS = 8
    #: 0, or a function of the context that a long run calls periodically. It cancels the run by setting an error.
    POLL_FUNCTION = 9
    #: Only for calls from Python: the address of the `IoTable`, the caller's thread state, and the next poll's time.
    IO_TABLE, THREAD_STATE, POLL_DEADLINE = 10, 11, 12
    #: 0, or the address of a count of kernel calls, followed by an array of `MAX_TRACE_EVENTS` `TraceEvent`s.
    TRACE = 13
    #: Only for calls from Python: the total size of this run's outputs.
    OUTPUT_BYTES = 14
    SLOT_COUNT, RETENTION = 15, 16
    #: An array of `Slot`s. The first is the threads' scratch memory.
    SLOTS = RETENTION + RetentionRecord.WORD_COUNT


class LaunchField(IntEnum):
    """The constant launch arguments that a kernel receives."""

    #: The index into `Program.kernels`, and the error id of the kernel's first indirect index.
    LAUNCH_INDEX, FIRST_ERROR_ID = 0, 1
    #: For each buffer, the context index of its base address, and an offset in bytes.
    ARGUMENTS = 2


class IoTable(Struct):
    """The CPython binding's I/O table for one model. `entries` is an array of `IoTableEntry`, inputs first."""

    plan_function, run_function, constants, thread_count, output_allocator, input_count, output_count = create_fields(7)
    run_count, entries = AddressField(), AddressField(word_count=0)


class IoTableEntry(Struct):
    """The binary form of an `IoBinding`. `name` and `dtype` are the addresses of Python objects."""

    name, dtype, item_bytes, rank, address_index, shape_index, rank_index, is_data_dependent = create_fields(8)
    #: For an input, the address of its table from `Program.encode_input_shapes`.
    expected_shape = Field()


class DimConstraint(Struct):
    """One axis of an input: `static_size` if `dim_index` is 0, and otherwise the dimension at that context index.

    The first axis with a given `dim_index` defines the dimension; the others must equal it.
    """

    static_size, dim_index, is_definition = create_fields(3)


class ProfileCounters(Struct):
    nanoseconds, calls, flops, bytes = create_fields(4)


class TraceEvent(Struct):
    launch_index, start_ns, end_ns, thread_count = create_fields(4)


class NativeSymbol(StrEnum):
    """The symbols that one object file defines, and another one or Python refers to."""

    #: Defined by a model's code.
    PLAN, RUN = "kiln_plan", "kiln_run"
    #: Defined by the native runtime for a model's code.
    FAIL, POLL, LAUNCH, RESERVE, EXECUTE = "kiln_fail", "kiln_poll", "kiln_launch", "kiln_reserve", "kiln_execute"
    #: Defined by the native runtime for Python.
    CALL, CREATE_CONTEXT, DESTROY_CONTEXT = "kiln_call", "kiln_create_context", "kiln_destroy_context"
    BIND_SHAPE, APPLY_QUOTAS, CLEAR_FREE_LIST = "kiln_bind_shape", "kiln_apply_quotas", "kiln_clear_free_list"


#: The native runtime's arguments for ``pthread_atfork``, and the functions of its ``PyDataMemAllocator``.
FORK_HANDLERS = ("kiln_before_fork", "kiln_after_fork_in_parent", "kiln_after_fork_in_child")
ALLOCATOR_FUNCTIONS = ("kiln_malloc", "kiln_calloc", "kiln_realloc", "kiln_free")
#: The arguments of `NativeSymbol.APPLY_QUOTAS`.
CGROUP_ROOT, CGROUP_MEMBERSHIP_FILE = "/sys/fs/cgroup", "/proc/self/cgroup"

MAX_ERROR_ARGUMENTS = ContextField.THREAD_COUNT - ContextField.ERROR_ARGUMENTS
MAX_TRACE_EVENTS, MAX_THREADS = 100_000, 256
#: The first entries of every `Program.error_messages`, and their error ids.
COMMON_ERROR_MESSAGES = (
    "out of memory: cannot allocate {} bytes of working memory",
    "out of memory: cannot allocate an output array",
    "the run was cancelled by a signal handler",
)
OUT_OF_MEMORY, OUTPUT_OUT_OF_MEMORY, CANCELLED = 1, 2, 3
#: Results of `NativeSymbol.BIND_SHAPE`. A larger result is the context index of a dimension that two axes disagree on.
SHAPE_MISMATCH, DIM_OUT_OF_RANGE = 1, 2
