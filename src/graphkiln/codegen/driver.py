"""The driver: the generated code that executes a plan's steps, and the two functions that a model exports.

``kiln_plan(context)`` checks the input shape guards and computes the output shapes. ``kiln_run(context)`` runs the
whole model.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from graphkiln.abi import COMMON_ERROR_MESSAGES, MAX_ERROR_ARGUMENTS, ContextField, NativeSymbol, Slot
from graphkiln.codegen.emitter.dimensions import ContextLayout, DimEmitter
from graphkiln.codegen.launchers import define_kernel, get_launcher_name
from graphkiln.codegen.subnormals import SubnormalAnalysis
from graphkiln.ir import Array, Dim, Shape, ShapeGuard, Symbol, dims
from graphkiln.ir.control import SCAN_SHAPE_MISMATCH_MESSAGE, SIZE_OUT_OF_RANGE_MESSAGE
from graphkiln.ir.dtypes import FLOAT64, INT64, UINT8, DType
from graphkiln.ir.indexing import INDEX_OUT_OF_RANGE_MESSAGE
from graphkiln.llvm_ir.builder import Module, Val
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.memory import CACHE_LINE_BYTES
from graphkiln.program import KernelInfo
from graphkiln.schedule import plan
from graphkiln.schedule.plan import Buffer
from graphkiln.target.target import get_target

#: No allocation of this size succeeds, and a sum of a few such sizes does not overflow an int64.
_SATURATION_LIMIT = 2**60
#: The number of elements by which constants are hashed for deduplication.
_HASHED_ELEMENT_COUNT = 64


def _get_slot_word(slot_index: int) -> int:
    """Return the context index of the plan's slot `slot_index`, which follows the slot of scratch memory."""
    return ContextField.SLOTS + Slot.WORD_COUNT * (1 + slot_index)


class Driver:
    """The emitter of an execution plan into `module`. It records the context layout, constants, errors and launches."""

    def __init__(self, module: Module, execution_plan: plan.ExecutionPlan) -> None:
        self.module, self.plan, outputs = module, execution_plan, execution_plan.outputs
        self.layout = ContextLayout(_get_slot_word(self.plan.slot_count))
        self.error_messages = [("", message) for message in COMMON_ERROR_MESSAGES]
        self.kernels: list[KernelInfo] = []
        self.constant_offsets: dict[Buffer, int] = {}
        self.constant_bytes = 0
        #: The bits and the offset of each distinct constant, by its shape and a sample of its elements.
        self._distinct_constants: dict[tuple[tuple[int, ...], bytes], list[tuple[Array, int]]] = {}
        self._exact_launches = SubnormalAnalysis(self.plan.steps).exact_launches
        #: Whether the code emitted so far leaves subnormal numbers flushed; None if that depends on control flow.
        self._is_flushing: bool | None = None
        self._external_words = {x: self.layout.allocate_words() for x in (*self.plan.inputs, *outputs) if x.is_external}
        self.output_shape_indices = [self.layout.allocate_words(len(buffer.shape)) for buffer in outputs]
        self._define_function(NativeSymbol.PLAN, self.plan.input_guards, is_plan=True)
        self._define_function("run_steps", self.plan.steps, is_plan=False)
        code = module.add_function(NativeSymbol.RUN, exported=True)
        code.call_void(NativeSymbol.EXECUTE, [code.add_pointer_parameter("context"), code.get_symbol("run_steps")])

    def _define_function(self, name: str, steps: Sequence[plan.Step], is_plan: bool) -> None:
        """Define the function `name`, which executes `steps` and stores the output shapes that `is_plan` selects.

        With `is_plan` those are the shapes that the inputs determine, and otherwise the data-dependent ones.
        """
        self._code = self.module.add_function(name, exported=is_plan)
        self._code.is_optimized = False
        self._dims = DimEmitter(self._code, self.layout)
        self._context = self._dims.context
        self._context[ContextField.ERROR] = 0
        self._emit_steps(steps)
        for buffer, shape_index in zip(self.plan.outputs, self.output_shape_indices, strict=True):
            for axis, dim in enumerate(buffer.shape if buffer.is_external == is_plan else ()):
                self._context[shape_index + axis] = self._dims(dim)

    def locate_buffer(self, buffer: Buffer) -> tuple[int, int]:
        """Return the context index of the base address of `buffer`, and its offset in bytes from that address."""
        buffer = buffer.owner
        if buffer.data is None:
            return self._external_words[buffer] if buffer.slot is None else _get_slot_word(buffer.slot), 0
        if buffer not in self.constant_offsets:
            self.constant_offsets[buffer] = self._allocate_constant(buffer.data)
        return ContextField.CONSTANTS, self.constant_offsets[buffer]

    def _allocate_constant(self, data: Array) -> int:
        """Return the offset of `data` among the constants. Equal arrays, as in two branches, are stored once."""
        bits = data.view(f"u{data.itemsize}")
        sample = bits.flat[:: max(data.size // _HASHED_ELEMENT_COUNT, 1)].tobytes()
        candidates = self._distinct_constants.setdefault((data.shape, sample), [])
        for other_bits, offset in candidates:
            if np.array_equal(other_bits, bits):
                return offset
        candidates.append((bits, offset := self.constant_bytes))
        self.constant_bytes += -(-data.nbytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return offset

    def _emit_address(self, buffer: Buffer, element_offset: Dim = 0) -> Val:
        word, byte_offset = self.locate_buffer(buffer)
        return self._context[word] + self._dims(byte_offset + element_offset * buffer.dtype.itemsize)

    def _load_scalar(self, view: plan.BufferView, dtype: DType) -> Val:
        self._emit_error_return()
        return self._emit_address(view.buffer, view.offset).cast_to_pointer(dtype)[0]

    def _emit_error_return(self) -> None:
        with self._code.if_then(self._context[ContextField.ERROR].not_equals(0)):
            self._code.ret()

    def _emit_check(self, condition: Val, node_name: str, message: str, format_args: Sequence[Val] = ()) -> None:
        """Emit code that, if `condition` holds, records `message` with `format_args` for `node_name` and returns."""
        self.error_messages.append((node_name, message))
        padding = [0] * (MAX_ERROR_ARGUMENTS - len(format_args))
        with self._code.if_then(condition):
            self._code.call_void(NativeSymbol.FAIL, [self._context, len(self.error_messages), *format_args, *padding])
            self._code.ret()

    def _emit_byte_count(self, dtype: DType, shape: Shape) -> Val:
        """Emit the byte count of a tensor of `dtype` and `shape`, in floating point so that it cannot overflow."""
        if (key := (dtype, shape)) not in self._dims.emitted:
            static_bytes = dtype.itemsize * float(math.prod(dim for dim in shape if isinstance(dim, int)))
            factors = (self._dims(dim).to(FLOAT64) for dim in shape if not isinstance(dim, int))
            byte_count = math.prod(factors, start=self._code.constant(static_bytes, FLOAT64))
            self._dims.emitted[key] = byte_count.max(0).min(_SATURATION_LIMIT).to(INT64)
        return self._dims.emitted[key]

    def _reserve_slot(self, buffer: Buffer, size_bytes: Val, kept_bytes: Val | int = 0) -> None:
        slot_word, _ = self.locate_buffer(buffer)
        self._code.call_void(NativeSymbol.RESERVE, [self._context, slot_word, size_bytes, kept_bytes])

    def _append_bytes(self, target: Buffer, kept_bytes: Val, source: Buffer, offset: Dim, size_bytes: Val) -> None:
        """Copy `size_bytes` from element `offset` of `source` to follow the first `kept_bytes` of `target`."""
        self._reserve_slot(target, kept_bytes + size_bytes, kept_bytes)
        self._emit_error_return()
        addresses = [self._emit_address(target) + kept_bytes, self._emit_address(source, offset)]
        self._code.call("memcpy", [*addresses, size_bytes])

    def _store_symbols(self, values: dict[Symbol, Val]) -> None:
        for symbol, value in values.items():
            self._context[self.layout.get_symbol_word(symbol)] = value

    def _emit_block(self, steps: Sequence[plan.Step]) -> None:
        """Emit `steps`, which control flow may enter and leave in either floating-point mode."""
        self._is_flushing = None
        self._emit_steps(steps)
        self._is_flushing = None

    def _emit_steps(self, steps: Sequence[plan.Step]) -> None:
        for step in steps:
            match step:
                case plan.Allocate(buffer):
                    self._reserve_slot(buffer, self._emit_byte_count(buffer.dtype, buffer.shape))
                case plan.Launch():
                    self._emit_launch(step)
                case ShapeGuard():
                    self._emit_shape_guard(step)
                case plan.ReadDim(symbol, source, node_name):
                    value, (low, high) = self._load_scalar(source, INT64), dims.get_bounds(symbol)
                    self._emit_check((value < low) | (value > high), node_name, SIZE_OUT_OF_RANGE_MESSAGE, [value])
                    self._store_symbols({symbol: value})
                case plan.AssignDims(values):
                    self._store_symbols({symbol: self._dims(dim) for symbol, dim in values.items()})
                case plan.Branch():
                    for is_taken in self._code.if_else(self._load_scalar(step.condition, UINT8).not_equals(0)):
                        with self._dims.enter_scope():
                            self._emit_block(step.then_steps if is_taken else step.else_steps)
                case plan.WhileLoop():
                    self._emit_while_loop(step)

    def _emit_shape_guard(self, guard: ShapeGuard) -> None:
        """Emit the check of `guard`, preceded by an overflow check.

        A product of dimensions that overflowed could satisfy the guard.
        """
        for monomial, coefficient in dims.get_terms(guard.expression):
            term = dims.from_terms([(monomial, coefficient)])
            if len(monomial) > 1 and not dims.is_always_within(term, -_SATURATION_LIMIT, _SATURATION_LIMIT):
                factors = (abs(self._dims(atom).to(FLOAT64)) for atom in monomial)
                product = math.prod(factors, start=self._code.constant(abs(coefficient), FLOAT64))
                self._emit_check(product > _SATURATION_LIMIT, guard.node_name, "dimension product exceeds 2**60")
        value, format_args = self._dims(guard.expression), list(map(self._dims, guard.format_args))
        is_violated = value.not_equals(0) if guard.is_equality else value < 0
        self._emit_check(is_violated, guard.node_name, guard.message, format_args)

    def _emit_launch(self, launch: plan.Launch) -> None:
        """Emit the call of the launcher for `launch`, with a table of the `abi.LaunchField` arguments."""
        code, kernel, first_error_id = self._code, launch.kernel, len(self.error_messages) + 1
        name = define_kernel(self.module, self.layout, launch)
        self.error_messages += ((node_name, INDEX_OUT_OF_RANGE_MESSAGE) for node_name in launch.indexing_nodes)
        locations = (word for buffer in launch.arguments for word in self.locate_buffer(buffer))
        arguments = code.get_symbol(self.module.add_table([len(self.kernels), first_error_id, *locations]))
        if (is_flushing := id(launch) not in self._exact_launches) != self._is_flushing and self._exact_launches:
            get_target(code).emit_write_fp_control(code.constant(get_target(code).get_fp_control(is_flushing)))
            self._is_flushing = is_flushing
        code.call_void(get_launcher_name(name), [self._context, arguments])
        number_format = str(kernel.stores[0].value.dtype) if isinstance(kernel, LoopNest) else kernel.format.name
        shape = dims.format_shape(launch.shape)
        self.kernels.append(KernelInfo(name, kernel.kind, number_format, shape, launch.operations, launch.sources))

    @contextmanager
    def _bind_symbols(self, symbols: Sequence[Symbol], shape_pairs: Sequence[tuple[Shape, Shape]]) -> Iterator[None]:
        """After the body, assign the `symbols` in the first shape of each of `shape_pairs` from the second shape."""
        with self._dims.enter_scope():
            yield
            pairs = (pair for declared, actual in shape_pairs for pair in zip(declared, actual, strict=True))
            self._store_symbols({x: self._dims(dim) for x, dim in pairs if isinstance(x, Symbol) and x in symbols})

    def _emit_while_loop(self, loop: plan.WhileLoop) -> None:
        code, zero = self._code, self._dims(0)
        max_iterations = self._load_scalar(loop.max_iterations, INT64)
        condition = code.add_variable(self._load_scalar(loop.initial_condition, UINT8))
        self._reserve_slot(loop.iteration, self._dims(8))
        initial_shapes: list[tuple[Shape, Shape]] = [(y.shape, (0,) * len(y.shape)) for _, y in loop.scan_outputs]
        initial_shapes += ((state.current.shape, state.initial_shape) for state in loop.states)
        with self._bind_symbols(loop.unbacked_symbols, initial_shapes):
            for initial, shape, current, *_ in loop.states:
                size_bytes = self._emit_byte_count(current.dtype, shape)
                self._append_bytes(current, zero, initial.buffer, initial.offset, size_bytes)
            for _, stacked in loop.scan_outputs:
                self._reserve_slot(stacked, zero)
        self._emit_error_return()
        iteration, trip_count = code.add_variable(0), Symbol("trip_count")
        next_shapes: list[tuple[Shape, Shape]] = [(y.shape, (trip_count, *x.shape)) for x, y in loop.scan_outputs]
        next_shapes += ((state.current.shape, state.next_shape) for state in loop.states)
        with code.while_loop() as break_unless:
            break_unless(condition.value.not_equals(0) & (iteration.value < max_iterations))
            with self._bind_symbols(loop.unbacked_symbols, next_shapes):
                self._emit_address(loop.iteration).cast_to_pointer(INT64).store(iteration.value)
                self._emit_block(loop.body)
                code.call_void(NativeSymbol.POLL, [self._context])
                condition.value = self._load_scalar(plan.BufferView(loop.next_condition, 0, ()), UINT8)
                for element, stacked in loop.scan_outputs:
                    for dim, previous in zip(element.shape, stacked.shape[1:], strict=True):
                        if dim != previous:
                            has_changed = (iteration.value > 0) & self._dims(dim).not_equals(self._dims(previous))
                            self._emit_check(has_changed, loop.node_name, SCAN_SHAPE_MISMATCH_MESSAGE)
                    size_bytes = self._emit_byte_count(element.dtype, element.shape)
                    self._append_bytes(stacked, iteration.value * size_bytes, element, 0, size_bytes)
                for state in loop.states:
                    self._update_loop_state(state)
                iteration.value += 1
                self._dims.emitted[trip_count] = iteration.value

    def _update_loop_state(self, state: plan.LoopState) -> None:
        """Append `state.updated` to `state.current`, or else swap the addresses and capacities of their slots."""
        buffers = state.current, state.updated
        if state.is_appended:
            kept_bytes, size_bytes = (self._emit_byte_count(buffer.dtype, buffer.shape) for buffer in buffers)
            self._append_bytes(state.current, kept_bytes, state.updated, 0, size_bytes)
        else:
            current, updated = (self._context + self.locate_buffer(buffer)[0] for buffer in buffers)
            previous = current.load(2)
            current.store(updated.load(2))
            updated.store(previous)
