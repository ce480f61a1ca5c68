"""Modules, functions, and the scalars, vectors and pointers whose operators emit instructions into them.

The builder writes LLVM's text form directly, because `llvmlite.ir` lacks vectors of pointers and splat constants.
Methods that emit one LLVM instruction have that instruction's name.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Protocol, TypeAlias

from graphkiln.ir import DType
from graphkiln.ir.dtypes import BOOL, INT32, INT64, UINT8
from graphkiln.llvm_ir.types import format_literal, format_type, get_bit_width, mangle_type


class TargetInfo(Protocol):
    """The properties of a `graphkiln.target.target.Target` that the builder reads."""

    @property
    def lanes(self) -> int: ...
    @property
    def has_mask_registers(self) -> bool: ...
    @property
    def function_attributes(self) -> str: ...


def _make_operator(
    signed: str, unsigned: str, real: str = "", reflected: bool = False
) -> Callable[[Val, Operand], Val]:
    """Return a binary operator for the opcodes `signed`, `unsigned` and `real`, with operands swapped if `reflected`.

    The type of the operands selects the opcode.
    """

    def emit_operator(self: Val, other: Operand) -> Val:
        a, b = self.broadcast_operands(other)[:: -1 if reflected else 1]
        opcode = real if a.dtype.kind == "f" else signed if a.dtype.kind == "i" else unsigned
        return self.code.emit_value(f"{opcode} {a}, {b.text}", BOOL if "cmp" in opcode else a.dtype, a.lanes)

    return emit_operator


class Val:
    """An SSA value: a scalar, or a vector if `lanes` exceeds 1. Operators broadcast scalars and Python numbers."""

    __slots__ = ("code", "dtype", "lanes", "text")

    def __init__(self, code: Function, text: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.text, self.dtype, self.lanes = code, text, dtype, lanes

    def __str__(self) -> str:
        return f"{format_type(self.dtype, self.lanes)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError(f"the run-time value {self} has no truth value during code generation")

    @property
    def is_constant(self) -> bool:
        return not self.text.startswith("%")

    def broadcast_operands(self, *others: Operand) -> list[Val]:
        """Return this value and `others` with equal lane counts; Python numbers take this value's type."""
        values = [self, *(self.code.coerce_operand(x, self.dtype) for x in others)]
        lanes = max(value.lanes for value in values)
        return [value.splat(lanes) for value in values]

    def splat(self, lanes: int) -> Val:
        """Broadcast this scalar to `lanes` lanes; a vector of that length is returned unchanged."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.is_constant:
            return Val(self.code, f"splat ({self})", self.dtype, lanes)
        code, dtype = self.code, self.dtype
        first = code.emit_value(f"insertelement {format_type(dtype, lanes)} poison, {self}, i32 0", dtype, lanes)
        return code.emit_value(f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer", dtype, lanes)

    __add__ = __radd__ = _make_operator("add", "add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "mul", "fmul")
    __sub__, __rsub__ = _make_operator("sub", "sub", "fsub"), _make_operator("sub", "sub", "fsub", reflected=True)
    __truediv__ = _make_operator("sdiv", "udiv", "fdiv")
    __rtruediv__ = _make_operator("sdiv", "udiv", "fdiv", reflected=True)
    #: Unsigned: neither operand may be negative.
    __floordiv__, __mod__ = _make_operator("udiv", "udiv"), _make_operator("urem", "urem")
    __and__, __or__, __xor__ = _make_operator("and", "and"), _make_operator("or", "or"), _make_operator("xor", "xor")
    __lshift__, __rshift__ = _make_operator("shl", "shl"), _make_operator("ashr", "lshr")
    __lt__ = _make_operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _make_operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _make_operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _make_operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _make_operator("icmp eq", "icmp eq", "fcmp oeq")
    not_equals = _make_operator("icmp ne", "icmp ne", "fcmp une")

    def __neg__(self) -> Val:
        return self.code.emit_value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.call_intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def call_intrinsic(self, name: str, *others: Operand) -> Val:
        """Call the LLVM intrinsic `name`, overloaded for this value's type, with this value and `others`."""
        operands = self.broadcast_operands(*others)
        lanes = operands[0].lanes
        return self.code.call(f"llvm.{name}.{mangle_type(self.dtype, lanes)}", operands, self.dtype, lanes)

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """Return this value times `factor` plus `addend`, rounded once if the CPU has a fused multiply-add."""
        return self.call_intrinsic("fmuladd", factor, addend) if self.dtype.kind == "f" else self * factor + addend

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        """Return `if_true` in the lanes where this boolean is true, and `if_false` in the others."""
        if isinstance(if_true, Val):
            if_true, if_false = if_true.broadcast_operands(if_false)
        else:
            if_false, if_true = self.code.coerce_operand(if_false).broadcast_operands(if_true)
        if_true, if_false = (x.splat(max(x.lanes, self.lanes)) for x in (if_true, if_false))
        return self.code.emit_value(f"select {self}, {if_true}, {if_false}", if_true.dtype, if_true.lanes)

    def max(self, other: Operand) -> Val:
        """Return the maximum with `other`. As in one x86 instruction, a NaN in `other` is ignored."""
        return (self < other).select(other, self)

    def min(self, other: Operand) -> Val:
        """Return the minimum with `other`. As in one x86 instruction, a NaN in `other` is ignored."""
        return (self > other).select(other, self)

    def to(self, dtype: DType) -> Val:
        """Convert to `dtype` as C does. A float must be within the range of an integer `dtype`."""
        source, is_wider = self.dtype, get_bit_width(dtype) > get_bit_width(self.dtype)
        if dtype.kind == "b" != source.kind:
            return self.not_equals(0)
        if (source.kind == "f") != (dtype.kind == "f"):
            sign = "s" if "i" in (source.kind, dtype.kind) else "u"
            opcode = f"fpto{sign}i" if source.kind == "f" else f"{sign}itofp"
        elif get_bit_width(source) == get_bit_width(dtype):
            return Val(self.code, self.text, dtype, self.lanes)
        elif source.kind == "f":
            opcode = "fpext" if is_wider else "fptrunc"
        else:
            opcode = "trunc" if not is_wider else "sext" if source.kind == "i" else "zext"
        return self.code.emit_value(f"{opcode} {self} to {format_type(dtype, self.lanes)}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Val:
        """Reinterpret the bits as elements of `dtype`; the lane count changes with the element size."""
        lanes = self.lanes * get_bit_width(self.dtype) // get_bit_width(dtype)
        return self.code.emit_value(f"bitcast {self} to {format_type(dtype, lanes)}", dtype, lanes)

    def shuffle(self, indices: Sequence[int], other: Val | None = None) -> Val:
        """Return the lanes `indices` of the concatenation of this vector and `other`."""
        if len(indices) == 1:
            return self.code.emit_value(f"extractelement {self}, i32 {indices[0]}", self.dtype)
        operands = f"{self}, {self if other is None else other}, {self.code.constant_vector(indices, INT32)}"
        return self.code.emit_value(f"shufflevector {operands}", self.dtype, len(indices))

    def reduce_lanes(self, combine: Callable[[Val, Val], Val]) -> Val:
        """Reduce all lanes to a scalar by applying `combine` to the two halves repeatedly."""
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value

    def any(self) -> Val:
        """Return whether any lane of this boolean is true."""
        name = f"llvm.vector.reduce.or.{mangle_type(BOOL, self.lanes)}"
        return self if self.lanes == 1 else self.code.call(name, [self], BOOL)

    def pack_bit_mask(self) -> Val:
        """Return an int64 whose bit ``n`` is lane ``n`` of this boolean vector."""
        packed = self.code.emit_instruction(f"bitcast {self} to i{self.lanes}")
        return self.code.emit_value(f"zext i{self.lanes} {packed} to i64", INT64)

    def count_trailing_zeros(self) -> Val:
        zero_is_poison = self.code.constant(0, BOOL)
        return self.code.call(f"llvm.cttz.{mangle_type(self.dtype, 1)}", [self, zero_is_poison], self.dtype)

    def cast_to_pointer(self, dtype: DType) -> Pointer:
        """Convert this address, or vector of addresses, to a pointer to `dtype`."""
        pointer_type = "ptr" if self.lanes == 1 else f"<{self.lanes} x ptr>"
        return Pointer(self.code, self.code.emit_instruction(f"inttoptr {self} to {pointer_type}"), dtype, self.lanes)


Operand: TypeAlias = Val | float


class Locality(IntEnum):
    """The locality argument of ``llvm.prefetch``."""

    NON_TEMPORAL, L2, L1 = 0, 2, 3


class Pointer:
    """A pointer to `dtype`, or a vector of pointers if `lanes` exceeds 1. Offsets count elements."""

    __slots__ = ("code", "dtype", "lanes", "text")

    def __init__(self, code: Function, text: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.text, self.dtype, self.lanes = code, text, dtype, lanes

    def __str__(self) -> str:
        return f"ptr {self.text}" if self.lanes == 1 else f"<{self.lanes} x ptr> {self.text}"

    def __add__(self, offset: Val | int) -> Pointer:
        if not isinstance(offset, Val):
            return self + self.code.constant(offset) if offset else self
        text = self.code.emit_instruction(f"getelementptr {format_type(self.dtype)}, {self}, {offset}")
        return Pointer(self.code, text, self.dtype, offset.lanes)

    def __getitem__(self, index: Val | int) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Val | int, value: Operand) -> None:
        (self + index).store(value)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.text, dtype, self.lanes)

    def cast_to_address(self) -> Val:
        return self.code.emit_value(f"ptrtoint {self} to i64", INT64)

    def replace_pointer_if(self, condition: Val, other: Pointer) -> Pointer:
        """Return `other` if `condition` is true, else this pointer."""
        return Pointer(self.code, self.code.emit_instruction(f"select {condition}, {other}, {self}"), self.dtype)

    def _get_masked_intrinsic(self, operation: str, lanes: int) -> str:
        return f"llvm.masked.{operation}.{mangle_type(self.dtype, lanes)}.{f'v{lanes}' * (self.lanes > 1)}p0"

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        """Load or gather `lanes` elements. Lanes that `mask` disables access no memory, and are 0."""
        code = self.code
        if mask is None and self.lanes == 1:
            return code.emit_value(f"load {format_type(self.dtype, lanes)}, {self}, align 1", self.dtype, lanes)
        mask = (code.constant(1, BOOL) if mask is None else mask).splat(lanes)
        name = self._get_masked_intrinsic("load" if self.lanes == 1 else "gather", lanes)
        return code.call(name, [self, mask, code.constant(0, self.dtype, lanes)], self.dtype, lanes)

    def store(self, value: Operand, mask: Val | None = None) -> None:
        """Store or scatter the lanes of `value` that `mask` enables."""
        code, value = self.code, self.code.coerce_operand(value, self.dtype)
        if mask is None and self.lanes == 1:
            code.emit_statement(f"store {value}, {self}, align 1")
            return
        mask = (code.constant(1, BOOL) if mask is None else mask).splat(value.lanes)
        if code.module.target.has_mask_registers and self.dtype.kind in "iu" and self.dtype.itemsize < 8:
            # If LLVM can prove that a mask enables a single lane, it stores a truncated integer at its original width.
            mask &= code.emit_value('call i64 asm "", "=r,0"(i64 1) memory(none)', INT64).not_equals(0)
        name = self._get_masked_intrinsic("store" if self.lanes == 1 else "scatter", value.lanes)
        code.call_void(name, [value, self, mask])

    def prefetch(self, locality: Locality = Locality.L2) -> None:
        """Prefetch the cache line into the level `locality`. An invalid address does not fault."""
        access, level, data_cache = (self.code.constant(number, INT32) for number in (0, locality, 1))
        self.code.call_void("llvm.prefetch.p0", [self, access, level, data_cache])

    def atomic_load(self) -> Val:
        return self.code.emit_value(f"load atomic i64, {self} seq_cst, align 8", INT64)

    def atomic_rmw(self, operation: str, operand: Val | int) -> Val:
        """Apply `operation` with `operand` to this int64 atomically, and return the previous value."""
        return self.code.emit_value(f"atomicrmw {operation} {self}, {self.code.coerce_operand(operand)} seq_cst", INT64)

    def compare_exchange(self, expected: Val | int, desired: Val | int) -> Val:
        """Store `desired` atomically if this int64 equals `expected`, and return whether it did."""
        operands = f"{self}, {self.code.coerce_operand(expected)}, {self.code.coerce_operand(desired)}"
        pair = self.code.emit_instruction(f"cmpxchg {operands} seq_cst seq_cst")
        return self.code.emit_value(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)


Argument: TypeAlias = Val | Pointer


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial: Val) -> None:
        self._slot, self._lanes = initial.code.alloca(initial.dtype, initial.lanes), initial.lanes
        self._slot.store(initial)

    @property
    def value(self) -> Val:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Operand) -> None:
        self._slot.store(self._slot.code.coerce_operand(value, self._slot.dtype).splat(self._lanes))


def _format_signature(name: str, result_type: str, arguments: Sequence[Argument]) -> str:
    return f"{result_type} @{name}({', '.join(str(x).removesuffix(x.text).rstrip() for x in arguments)})"


class Function:
    """A function under construction. Instructions are appended at its end."""

    def __init__(self, module: Module, name: str, returns: bool, exported: bool) -> None:
        self.module, self.name = module, name
        #: The number of float32 elements in one of the target's vector registers.
        self.lanes = module.target.lanes
        #: False saves compile time on code that runs once per call.
        self.is_optimized = True
        self.parameters: dict[str, Argument] = {}
        self.result_type, self._is_exported = "i64" if returns else "void", exported
        self._serials = itertools.count()
        self._entry_lines: list[str] = []
        self._body_lines: list[str] = []
        self._lines = self._body_lines

    def __str__(self) -> str:
        header = f"define {'internal' * (not self._is_exported)} {self.result_type} @{self.name}"
        header += f"({', '.join(map(str, self.parameters.values()))}) noinline {'optnone' * (not self.is_optimized)}"
        return "\n".join([header + " #0 {", *self._entry_lines, *self._body_lines, self._format_ret(0), "}"])

    def add_integer_parameter(self, name: str) -> Val:
        """Append an int64 parameter called `name` to the signature, and return it."""
        self.parameters[name] = parameter = Val(self, f"%{name}", INT64)
        return parameter

    def add_pointer_parameter(self, name: str, dtype: DType = INT64) -> Pointer:
        """Append a parameter called `name` that points to `dtype`, and return it. A repeated `name` adds nothing."""
        self.parameters[name] = parameter = Pointer(self, f"%{name}", dtype)
        return parameter

    def emit_statement(self, text: str) -> None:
        self._lines.append(text)

    def emit_instruction(self, text: str) -> str:
        """Append the instruction `text`, and return the name of its result."""
        name = f"%v{next(self._serials)}"
        self._lines.append(f"{name} = {text}")
        return name

    def emit_value(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        """Append the instruction `text`, whose result has `lanes` elements of `dtype`."""
        return Val(self, self.emit_instruction(text), dtype, lanes)

    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Val:
        return Val(self, format_literal(number, dtype), dtype).splat(lanes)

    def constant_vector(self, numbers: Sequence[int], dtype: DType = INT64) -> Val:
        element = format_type(dtype)
        return Val(self, f"<{', '.join(f'{element} {number}' for number in numbers)}>", dtype, len(numbers))

    def coerce_operand(self, operand: Operand, dtype: DType = INT64) -> Val:
        """Return `operand`, as a constant of `dtype` if it is a Python number."""
        return operand if isinstance(operand, Val) else self.constant(operand, dtype)

    def mask_first_lanes(self, count: Val, lanes: int) -> Val:
        """Return a mask of `lanes` lanes that enables the first `count`."""
        return self.constant_vector(range(lanes), INT32) < count.min(lanes).max(0).to(INT32)

    def get_symbol(self, name: str, dtype: DType = UINT8) -> Pointer:
        """Return the address of the global variable or function `name`, as a pointer to `dtype`."""
        return Pointer(self, name if name.startswith("@") else f"@{name}", dtype)

    def _format_call(self, callee: str | Pointer, arguments: Sequence[Argument | int], result_type: str) -> str:
        values = [self.constant(x) if isinstance(x, int) else x for x in arguments]
        if isinstance(callee, str) and callee not in self.module.declarations:
            self.module.declarations[callee] = f"declare {_format_signature(callee, result_type, values)}"
        symbol = f"@{callee}" if isinstance(callee, str) else callee.text
        return f"call {result_type} {symbol}({', '.join(map(str, values))})"

    def call(self, callee: str, arguments: Sequence[Argument | int], dtype: DType = INT64, lanes: int = 1) -> Val:
        """Call `callee` with `arguments`, and return its result of `lanes` elements of `dtype`."""
        return self.emit_value(self._format_call(callee, arguments, format_type(dtype, lanes)), dtype, lanes)

    def call_void(self, callee: str | Pointer, arguments: Sequence[Argument | int] = ()) -> None:
        self.emit_statement(self._format_call(callee, arguments, "void"))

    def alloca(self, dtype: DType, lanes: int = 1, count: int = 1) -> Pointer:
        """Allocate `count` vectors of `lanes` elements of `dtype` in the stack frame."""
        with self.goto_entry_block():
            return Pointer(self, self.emit_instruction(f"alloca [{count} x {format_type(dtype, lanes)}]"), dtype)

    def add_variable(self, initial: Val | int) -> Variable:
        return Variable(self.coerce_operand(initial))

    def add_accumulator(self, dtype: DType) -> Variable:
        """Return a variable of one `dtype` element per lane of the target, initially 0."""
        return Variable(self.constant(0, dtype, self.lanes))

    @contextmanager
    def goto_entry_block(self) -> Iterator[None]:
        """Emit the straight-line body into the entry block, which dominates all other code."""
        lines, self._lines = self._lines, self._entry_lines
        yield
        self._lines = lines

    def _create_label(self) -> str:
        return f"b{next(self._serials)}"

    def _emit_jump(self, destination: str, next_label: str) -> None:
        self._lines += [f"br label %{destination}", f"{next_label}:"]

    def _emit_jump_unless(self, condition: Val, destination: str) -> None:
        next_label = self._create_label()
        self._lines += [f"br {condition}, label %{next_label}, label %{destination}", f"{next_label}:"]

    def _format_ret(self, result: Val | int) -> str:
        return "ret void" if self.result_type == "void" else f"ret {self.coerce_operand(result)}"

    def ret(self, result: Val | int = 0) -> None:
        self._lines += [self._format_ret(result), f"{self._create_label()}:"]

    @contextmanager
    def if_then(self, condition: Val) -> Iterator[None]:
        end = self._create_label()
        self._emit_jump_unless(condition, end)
        yield
        self._emit_jump(end, end)

    def if_else(self, condition: Val) -> Iterator[bool]:
        """Yield True while the branch for a true `condition` is emitted, and then False for the other branch."""
        otherwise, end = self._create_label(), self._create_label()
        self._emit_jump_unless(condition, otherwise)
        yield True
        self._emit_jump(end, otherwise)
        yield False
        self._emit_jump(end, end)

    @contextmanager
    def while_loop(self) -> Iterator[Callable[[Val], None]]:
        """Repeat the body, and yield the function ``break_unless(condition)`` that exits the loop."""
        header, end = self._create_label(), self._create_label()
        self._emit_jump(header, header)
        yield lambda condition: self._emit_jump_unless(condition, end)
        self._emit_jump(header, end)

    @contextmanager
    def for_range(self, start: Val | int, stop: Val | int, step: int = 1) -> Iterator[Val]:
        """Repeat the body for each index from `start` up to, but excluding, `stop` by `step`, and yield that index."""
        if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= step:
            yield self.constant(start)
            return
        counter = self.add_variable(start)
        with self.if_then(counter.value < stop), self.while_loop() as break_unless:
            index = counter.value
            yield index
            counter.value = self.emit_value(f"add nsw {index}, {step}", INT64)
            break_unless(counter.value < stop)

    @contextmanager
    def iterate_flat_range(self, extents: Sequence[Val], begin: Val, end: Val) -> Iterator[tuple[list[Val], Val, Val]]:
        """Repeat the body for each row that the flat indices from `begin` to `end` cover in the shape `extents`.

        Yield the indices of the outer axes, and the start and stop on the last axis.
        """
        if len(extents) == 1:
            yield [], begin, end
            return
        flat_index = self.add_variable(begin)
        with self.while_loop() as break_unless:
            break_unless(flat_index.value < end)
            *outer, start = self.unravel_index(flat_index.value, extents)
            stop = (start + end - flat_index.value).min(extents[-1])
            yield outer, start, stop
            flat_index.value += stop - start

    def unravel_index(self, flat_index: Val, extents: Sequence[Val]) -> list[Val]:
        """Convert the row-major `flat_index` to one index for each of `extents`."""
        indices = []
        for extent in reversed(extents[1:]):
            indices.append(flat_index % extent)
            flat_index //= extent
        return [flat_index, *reversed(indices)][: len(extents)]


class Module:
    """An LLVM module for `target`. `str` returns its text."""

    def __init__(self, target: TargetInfo) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.globals: list[str] = []
        self._names_by_key: dict[Hashable, str] = {}

    def add_function(self, name: str, returns: bool = False, exported: bool = False) -> Function:
        """Add the function `name`, with an int64 result if `returns`, and external linkage if `exported`.

        It has no parameters yet.
        """
        self.functions[name] = Function(self, name, returns, exported)
        return self.functions[name]

    def intern_symbol(self, key: Hashable, prefix: str, define: Callable[[str], object]) -> str:
        """Return the symbol for `key`. On the first call, `define` receives a new name that starts with `prefix`."""
        if key not in self._names_by_key:
            self._names_by_key[key] = f"{prefix}_{len(self._names_by_key)}"
            define(self._names_by_key[key])
        return self._names_by_key[key]

    def get_function(
        self, prefix: str, define: Callable[..., object], *arguments: Hashable, returns: bool = False
    ) -> str:
        """Return the name, starting with `prefix`, of the function that `define` emits for `arguments` and `returns`.

        ``define(code, *arguments)`` is called only once. If `returns`, the function has an int64 result.
        """
        return self.intern_symbol(
            (prefix, *arguments), prefix, lambda name: define(self.add_function(name, returns=returns), *arguments)
        )

    def extract_function(self, name: str) -> Module:
        """Return a module with only the function `name` and what it refers to, directly or indirectly."""
        module, symbols = Module(self.target), [name]
        for symbol in symbols:  # the loop also visits what it appends
            if symbol in self.functions and symbol not in module.functions:
                module.functions[symbol] = self.functions[symbol]
                symbols += re.findall(r"@([\w.]+)", str(self.functions[symbol]))
        module.declarations = {key: text for key, text in self.declarations.items() if key in symbols}
        module.globals = [line for line in self.globals if line[1:].partition(" ")[0] in symbols]
        return module

    def add_table(self, words: Sequence[int]) -> str:
        """Add a constant array of the int64 `words`, and return its symbol."""
        name = f"@table_{len(self.globals)}"
        self.globals.append(f"{name} = private constant [{len(words)} x i64] [{', '.join(f'i64 {w}' for w in words)}]")
        return name

    def get_zeroed_global(self, name: str, size: int, writable: bool = False) -> str:
        """Return the symbol of the zero-initialized array `name` of `size` bytes, constant unless `writable`."""
        line = f"@{name} = internal {'global' if writable else 'constant'} [{size} x i8] zeroinitializer, align 128"
        return "@" + self.intern_symbol(line, name, lambda unique: self.globals.append(line.replace(name, unique, 1)))

    def __str__(self) -> str:
        for name in self.declarations.keys() & self.functions.keys():  # LLVM's verifier accepts a mismatched call
            function = self.functions[name]
            signature = _format_signature(name, function.result_type, list(function.parameters.values()))
            assert self.declarations[name].partition("@")[2] == signature.partition("@")[2], signature
        declarations = (text for name, text in self.declarations.items() if name not in self.functions)
        attributes = f"attributes #0 = {{ nounwind {self.target.function_attributes} }}"
        return "\n".join([*self.globals, *declarations, *map(str, self.functions.values()), attributes])
