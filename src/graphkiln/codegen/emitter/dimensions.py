"""The emitter of `Dim` polynomials: dimensions, whose symbols are in the execution context, and index expressions."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from graphkiln.abi import ContextField
from graphkiln.ir import Dim, Symbol, dims
from graphkiln.ir.dtypes import FLOAT64, INT32, INT64
from graphkiln.llvm_ir.builder import Function, Val

#: A kernel may adapt its tasks to the thread count, provided that its results stay the same.
THREAD_COUNT = dims.create_global_symbol("threads", low=1)


class ContextLayout:
    """The allocator of the 64-bit words of the execution context, of which `word_count` are in use."""

    def __init__(self, word_count: int) -> None:
        self.word_count = word_count
        self._symbol_words: dict[Symbol, int] = {THREAD_COUNT: ContextField.THREAD_COUNT}

    def allocate_words(self, count: int = 1) -> int:
        """Allocate `count` consecutive words and return the index of the first."""
        self.word_count += count
        return self.word_count - count

    def get_symbol_word(self, symbol: Symbol) -> int:
        """Return the index of the word that holds `symbol`, which is allocated on first use."""
        if symbol not in self._symbol_words:
            self._symbol_words[symbol] = self.allocate_words()
        return self._symbol_words[symbol]


class DimEmitter:
    """An emitter of dimensions into `code`, to which it adds the execution context as a parameter.

    `emitted` is the scoped table of the values that are already available.
    """

    def __init__(self, code: Function, layout: ContextLayout) -> None:
        self.code, self.layout = code, layout
        self.context = code.add_pointer_parameter("context")
        self.emitted: ChainMap[object, Val] = ChainMap()

    @contextmanager
    def enter_scope(self, bindings: Mapping[Symbol, Val] | None = None) -> Iterator[None]:
        """Open a scope with `bindings`. Conditional code needs one, because its values do not dominate later uses."""
        self.emitted = self.emitted.new_child(dict((bindings or {}).items()))
        yield
        self.emitted = self.emitted.parents

    def __call__(self, dim: Dim) -> Val:
        """Return the int64 value of `dim`, and emit it unless it is available in the current scope."""
        if isinstance(dim, int):
            return self.code.constant(dim)
        if dim not in self.emitted:
            self.emitted[dim] = self._emit_polynomial(dim)
        return self.emitted[dim]

    def emit_dynamic_dim(self, dim: Dim) -> Val | int:
        """Return `dim` itself if it is an integer, and otherwise its emitted value."""
        return dim if isinstance(dim, int) else self(dim)

    def _emit_polynomial(self, dim: dims.Polynomial) -> Val:
        if isinstance(dim, Symbol):
            return self.context[self.layout.get_symbol_word(dim)]
        if isinstance(dim, dims.Call):
            return self._emit_call(dim)
        total = None
        for monomial, coefficient in dim.terms:
            term = self.code.constant(coefficient)
            for index, atom in enumerate(monomial):
                term = self(atom) if (index, coefficient) == (0, 1) else term * self(atom)
            total = term if total is None else total + term
        assert total is not None
        return total

    def _emit_call(self, call: dims.Call) -> Val:
        """Emit the broadcast, minimum, maximum or floor division `call`. Division by 0 gives 0."""
        dividend, divisor = call.arguments
        a, b = self(dividend), self(divisor)
        if call.function == "broadcast":
            return a.equals(1).select(b, a)
        if call.function != "floordiv":
            return a.min(b) if call.function == "min" else a.max(b)
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return a >> divisor.bit_length() - 1
        if a.lanes > 1 and max(map(abs, (*dims.get_bounds(dividend), *dims.get_bounds(divisor)))) < dims.MAX_SIZE:
            a, b = a.to(INT32), b.to(INT32)
        nonzero_b = b.equals(0).select(1, b)
        is_unsigned = dims.is_always_le(0, dividend) and dims.is_always_le(0, divisor)
        if a.lanes > 1 and not isinstance(divisor, int):  # there is no vector integer division; float64 is exact here
            quotient = (a.to(FLOAT64) / nonzero_b.to(FLOAT64)).to(a.dtype)
        else:
            quotient = a // nonzero_b if is_unsigned else a / nonzero_b
        if not is_unsigned:
            quotient -= ((quotient * nonzero_b).not_equals(a) & ((a ^ nonzero_b) < 0)).to(a.dtype)
        return b.equals(0).select(0, quotient).to(INT64)
