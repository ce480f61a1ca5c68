"""Symbolic dimensions: each is an ``int`` or a canonical integer polynomial over symbols.

``a == b`` means "equal for every input". Unequal dimensions may still coincide at run time, so an order comparison
that depends on the input raises `UndecidableError`. A predicate such as `is_always_le` returns False if it finds no
proof. The same polynomials serve as index expressions in kernels, where the symbols are loop indices.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.errors import format_shape as format_shape

MAX_SIZE = limits.MAX_DIMENSION
_MAX_PROOF_DEPTH = 8

_serials = itertools.count()
_get_serial = operator.attrgetter("serial")
_unscoped_atoms: MutableMapping[object, Any] = weakref.WeakValueDictionary()
_interned_atoms = ContextVar("interned_atoms", default=_unscoped_atoms)


class UndecidableError(GraphkilnError):
    """An error for a result that depends on dimensions that are known only at run time."""


class Polynomial:
    """A non-constant dimension, built by arithmetic on symbols."""

    __slots__ = ("__weakref__", "_bounds", "_hash", "symbols", "terms")
    terms: tuple[tuple[Monomial, int], ...]
    symbols: frozenset[Symbol]

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.symbols = frozenset().union(*(atom.symbols for monomial, _ in terms for atom in monomial))
        self._hash = hash(terms)
        self._bounds: tuple[int, int] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Polynomial and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, (int, Polynomial, Integral)):
            return NotImplemented
        return from_terms((*self.terms, *get_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, (int, Polynomial, Integral)):
            return NotImplemented
        max_factors = limits.MAX_POLYNOMIAL_FACTORS
        if isinstance(other, Polynomial) and _count_factors(self) * _count_factors(other) > max_factors:
            raise limits.LimitError(f"the polynomial of a dimension has more than the limit of {max_factors:,} factors")
        return from_terms(
            (tuple(sorted(m + n, key=_get_serial)), a * b) for m, a in self.terms for n, b in get_terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __ge__(self, other: Dim) -> bool:
        if is_always_le(other, self):
            return True
        if is_always_le(self + 1, other):
            return False
        raise UndecidableError(f"the comparison {self} >= {other} depends on the input shapes")

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __int__(self) -> int:
        raise UndecidableError(f"expected a static dimension, but {self} depends on the input shapes")

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in reversed(self.terms):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + list(map(repr, monomial))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


class Atom(Polynomial):
    """An irreducible factor of a polynomial. Atoms compare by identity; `serial`, the creation order, sorts terms."""

    __slots__ = ("serial",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.serial = next(_serials)
        self.terms = (((self,), 1),)
        self.symbols = symbols
        self._bounds = (low, high)


class Symbol(Atom):
    """An integer variable: a dynamic dimension from `low` to `high`, or an index less than `extent`."""

    __slots__ = ("alias_of", "calls", "definer", "extent", "name")

    def __init__(self, name: str, low: int = 0, high: int = MAX_SIZE, extent: Dim | None = None) -> None:
        super().__init__(low, high if extent is None else max(get_bounds(extent)[1] - 1, 0), frozenset((self,)))
        self.name = name
        self.extent = extent
        #: For an unbacked (data-dependent) symbol, the node that first defined it.
        self.definer: Any = None
        #: Input axes that share a name in the model may differ, so each has a symbol. The others refer to the first.
        self.alias_of: Symbol | None = None
        #: The unscoped calls whose newest symbol this is. They live as long as it does, so their order is stable.
        self.calls: dict[object, Call] = {}

    @property
    def nominal(self) -> Symbol:
        return self if self.alias_of is None else self.alias_of

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """One of `FUNCTIONS`, applied to two dimensions for which it does not simplify."""

    __slots__ = ("arguments", "function", "nominal_form")

    def __init__(self, function: str, a: Dim, b: Dim) -> None:
        super().__init__(*_compute_call_bounds(function, a, b), collect_symbols(a, b))
        self.function = function
        self.arguments = (a, b)
        #: The cached result of `get_nominal_dim`.
        self.nominal_form: Dim | None = None

    def __repr__(self) -> str:
        return f"{self.function}({self.arguments[0]}, {self.arguments[1]})"


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]
_SymbolType = TypeVar("_SymbolType", bound=Symbol)


# Interning


@contextmanager
def open_symbol_scope() -> Iterator[None]:
    """Open a scope with an empty `intern_symbol` table, which keeps its symbols alive until the block ends.

    Terms are sorted by the creation order of their atoms. A symbol that survives from an earlier compilation, or that
    is garbage-collected and created again, would therefore change the generated code.
    """
    token = _interned_atoms.set({})
    try:
        yield
    finally:
        _interned_atoms.reset(token)


def intern_symbol(key: object, create_symbol: Callable[[], _SymbolType]) -> _SymbolType:
    """Return the symbol for `key` in the current `open_symbol_scope`, calling `create_symbol` on first use."""
    table = _interned_atoms.get()
    symbol: _SymbolType | None = table.get(key)
    return table.setdefault(key, create_symbol()) if symbol is None else symbol


def create_global_symbol(name: str, low: int) -> Symbol:
    """Create the symbol `name` with the lower bound `low` for a module-level constant.

    It sorts before other atoms, whenever it is created.
    """
    symbol = Symbol(name, low)
    symbol.serial -= 2**62
    return symbol


def _intern_call(function: str, a: Dim, b: Dim) -> Call:
    """Return the unique call of `function` on `a` and `b`.

    A new call belongs to the open scope, so that compiling a graph leaves no trace in its symbols. Outside a scope it
    belongs to its newest symbol, unless that is global and would retain it forever.
    """
    key = (function, a, b) if function == "floordiv" or get_sort_key(a) <= get_sort_key(b) else (function, b, a)
    newest, table = max(collect_symbols(a, b), key=_get_serial), _interned_atoms.get()
    if table is _unscoped_atoms and newest.serial >= 0:
        table = newest.calls
    call: Call | None = table.get(key, newest.calls.get(key))
    return table.setdefault(key, Call(*key)) if call is None else call


# The canonical form


def _get_monomial_key(monomial: Monomial) -> tuple[int, ...]:
    return len(monomial), *map(_get_serial, monomial)


def get_sort_key(dim: Dim) -> tuple[object, ...]:
    """Return a key that identifies `dim` and holds no reference to its symbols."""
    return tuple((_get_monomial_key(monomial), coefficient) for monomial, coefficient in get_terms(dim))


def get_terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """Return the ``(monomial, coefficient)`` pairs of `dim`, in canonical order."""
    if isinstance(dim, Polynomial):
        return dim.terms
    return (((), int(dim)),) if dim else ()


def _count_factors(dim: Polynomial) -> int:
    return sum(len(monomial) or 1 for monomial, _ in dim.terms)


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    """Return the canonical sum of `terms`, which are ``(monomial, coefficient)`` pairs."""
    coefficients: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    nonzero = [term for term in coefficients.items() if term[1]]
    if not nonzero:
        return 0
    if len(nonzero) > 1:
        nonzero.sort(key=lambda term: _get_monomial_key(term[0]))
    elif not nonzero[0][0]:
        return nonzero[0][1]
    elif len(nonzero[0][0]) == 1 == nonzero[0][1]:
        return nonzero[0][0][0]
    return Polynomial(tuple(nonzero))


def collect_symbols(*sizes: Dim) -> frozenset[Symbol]:
    """Return the symbols in `sizes`, including those inside calls."""
    return frozenset().union(*(dim.symbols for dim in sizes if isinstance(dim, Polynomial)))


def sort_symbols(symbols: Iterable[_SymbolType]) -> list[_SymbolType]:
    """Return `symbols` in creation order. The order of a set would depend on object addresses."""
    return sorted(symbols, key=_get_serial)


def list_atoms(dim: Dim) -> list[Atom]:
    """Return the atoms of `dim` in creation order, without descending into calls."""
    return sorted({atom for monomial, _ in get_terms(dim) for atom in monomial}, key=_get_serial)


def product(sizes: Iterable[Dim]) -> Dim:
    """Return the product of `sizes`."""
    result: Dim = 1
    for dim in sizes:
        result = result * dim
    return result


def sum_dims(sizes: Iterable[Dim]) -> Dim:
    """Return the sum of `sizes`."""
    return from_terms(term for dim in sizes for term in get_terms(dim))


def split_linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """Return ``(factor, rest)`` with ``dim == factor * atom + rest``, or None if `dim` is not linear in `atom`."""
    factor, rest = [], []
    for monomial, coefficient in get_terms(dim):
        others = tuple(other for other in monomial if other is not atom)
        if len(others) == len(monomial):
            rest.append((monomial, coefficient))
        elif len(others) == len(monomial) - 1:
            factor.append((others, coefficient))
        else:
            return None
    return from_terms(factor), from_terms(rest)


# Bounds and proofs


def get_bounds(dim: Dim) -> tuple[int, int]:
    """Return a lower and an upper bound of `dim`, by interval arithmetic."""
    if not isinstance(dim, Polynomial):
        return dim, dim
    if dim._bounds is None:
        total_low = total_high = 0
        for monomial, coefficient in dim.terms:
            low = high = coefficient
            for atom in monomial:
                corners = [a * b for a in (low, high) for b in get_bounds(atom)]
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        dim._bounds = total_low, total_high
    return dim._bounds


def _compute_call_bounds(function: str, a: Dim, b: Dim) -> tuple[int, int]:
    (a_low, a_high), (b_low, b_high) = get_bounds(a), get_bounds(b)
    if function == "min":
        return min(a_low, b_low), min(a_high, b_high)
    if function == "max":
        return max(a_low, b_low), max(a_high, b_high)
    if function == "broadcast":
        return min(a_low, b_low), max(a_high, b_high)
    if b_low > 0:
        corners = [x // y for x in (a_low, a_high) for y in (b_low, b_high)]
        return min(corners), max(corners)
    magnitude = max(abs(a_low), abs(a_high))
    return (0 if a_low >= 0 and b_low >= 0 else -magnitude), magnitude


def _is_nonnegative(dim: Dim, depth: int) -> bool:
    """Prove that `dim` is non-negative by substituting the newest atom's worst case, through at most `depth` calls."""
    low, high = get_bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for atom in reversed(list_atoms(dim)):
        if (isinstance(atom, Symbol) and atom.extent is None) or not (parts := split_linear(dim, atom)):
            continue
        factor, rest = parts
        is_increasing = get_bounds(factor)[0] >= 0
        if not is_increasing and get_bounds(factor)[1] > 0:
            continue
        if isinstance(atom, Symbol):
            assert atom.extent is not None
            return _is_nonnegative(rest if is_increasing else rest + factor * (atom.extent - 1), depth)
        assert isinstance(atom, Call)
        a, b = atom.arguments
        if atom.function != "floordiv":
            quantifier = any if atom.function == ("max" if is_increasing else "min") else all
            return quantifier(_is_nonnegative(rest + factor * argument, depth - 1) for argument in (a, b))
        if isinstance(b, int):
            return _is_nonnegative(rest * b + factor * (a - b + 1 if is_increasing else a) + b - 1, depth - 1)
        return _is_nonnegative(rest + factor * get_bounds(atom)[not is_increasing], depth - 1)
    return False


def is_always_le(a: Dim, b: Dim) -> bool:
    """Return whether `a` is provably at most `b` for every input."""
    return _is_nonnegative(b - a, _MAX_PROOF_DEPTH)


def is_always_within(dim: Dim, low: int, high: int) -> bool:
    """Return whether `dim` is provably from `low` to `high`, inclusive, for every input."""
    return is_always_le(low, dim) and is_always_le(dim, high)


def is_never_equal(a: Dim, b: Dim) -> bool:
    """Return whether `a` provably differs from `b` for every input."""
    difference = dict(get_terms(a - b))
    constant = difference.pop((), 0)
    if not difference:
        return constant != 0
    return constant % math.gcd(*difference.values()) != 0 or is_always_le(a + 1, b) or is_always_le(b + 1, a)


# Non-polynomial functions


def minimum(a: Dim, b: Dim) -> Dim:
    return a if is_always_le(a, b) else b if is_always_le(b, a) else _intern_call("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if is_always_le(a, b) else a if is_always_le(b, a) else _intern_call("max", a, b)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def is_less(a: Dim, b: Dim) -> Dim:
    """Return a dimension that is 1 where `a` is less than `b`, and 0 elsewhere."""
    return 1 if is_always_le(a + 1, b) else 0 if is_always_le(b, a) else clamp(b - a, 0, 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    """Return a dimension that is 1 where `a` equals `b`, and 0 elsewhere."""
    return 0 if is_never_equal(a, b) else 1 - is_less(0, maximum(a - b, b - a))


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    """Return `if_true` where `condition` is 1, and `if_false` where it is 0."""
    return if_false + condition * (if_true - if_false)


def _list_broadcast_operands(dim: Dim) -> set[Dim]:
    if isinstance(dim, Call) and dim.function == "broadcast":
        return set().union(*map(_list_broadcast_operands, dim.arguments))
    return {dim}


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the dimension that `a` and `b` broadcast to, assuming that they are equal or that one is 1."""
    if a == b or b == 1 or a == 1:
        return b if a == 1 else a
    for first, second in sorted([(a, b), (b, a)], key=lambda pair: isinstance(pair[0], Polynomial)):
        if is_never_equal(first, 1) or (isinstance(first, Symbol) and substitute(second, {first: 1}) == 1):
            return first
        if _list_broadcast_operands(second) <= _list_broadcast_operands(first):
            return first
        if isinstance(second, Call) and second.function == "max" and set(second.arguments) == {0, first}:
            return first  # a dimension is never negative, although its bounds may not prove it
    return _intern_call("broadcast", a, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """Return `a` divided by `b`, rounded up. `b` must be positive."""
    return floordiv(a + b - 1, b)


def floordiv(a: Dim, b: Dim) -> Dim:
    """Return `a` divided by `b`, rounded down. Where `b` is 0 the result is unspecified, and never traps."""
    if isinstance(b, Polynomial):
        quotient, remainder = _divide_polynomials(a, b)
        if remainder == 0 or (is_always_le(0, remainder) and is_always_le(remainder + 1, b)):
            return quotient
        return quotient + _intern_call("floordiv", remainder, b)
    if b <= 0:
        return floordiv(-a, -b) if b else 0
    if not isinstance(a, Polynomial):
        return int(a // b)
    quotient = from_terms((m, c // b) for m, c in a.terms if not m or c % b == 0)
    remainder = a - quotient * b
    low, high = get_bounds(remainder)
    if low // b == high // b:
        return quotient + low // b
    for factor in sorted({math.gcd(c, b) for m, c in get_terms(remainder) if m} - {1}, reverse=True):
        indivisible = from_terms((m, c) for m, c in get_terms(remainder) if c % factor)
        low, high = get_bounds(indivisible)
        if low // factor == high // factor:
            return quotient + floordiv(floordiv(remainder - indivisible, factor) + low // factor, b // factor)
    for atom in list_atoms(remainder):
        if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(remainder - atom, int):
            dividend, divisor = atom.arguments
            if isinstance(divisor, int):
                return quotient + floordiv(dividend + (remainder - atom) * divisor, divisor * b)
    return quotient + _intern_call("floordiv", remainder, b)


def is_multiple(a: Dim, b: Dim) -> bool:
    """Return whether `a` is `b` times a polynomial."""
    return floordiv(a, b) * b == a


def _divide_polynomials(a: Dim, b: Polynomial) -> tuple[Dim, Dim]:
    """Return the quotient and the remainder of the polynomial long division of `a` by `b`."""
    leading_monomial, leading_coefficient = b.terms[-1]
    quotient: Dim = 0
    while True:
        for monomial, coefficient in reversed(get_terms(a)):
            cofactor = list(monomial)
            for atom in leading_monomial:
                if atom in cofactor:
                    cofactor.remove(atom)
            if len(cofactor) + len(leading_monomial) == len(monomial) and coefficient % leading_coefficient == 0:
                term = from_terms([(tuple(cofactor), coefficient // leading_coefficient)])
                quotient, a = quotient + term, a - term * b
                break
        else:
            return quotient, a


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


# Substitution


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replace the symbols of `dim` by `values` and simplify. With an ``int`` for each symbol, return an ``int``."""
    return _substitute_memoized(dim, values, {})


def _substitute_memoized(dim: Dim, values: Mapping[Symbol, Dim], memo: dict[Call, Dim]) -> Dim:
    """Substitute `values` in `dim`, caching the result of each call in `memo`.

    As a tree, `dim` may be exponential in the layer count.
    """
    if not isinstance(dim, Polynomial) or not any(symbol in values for symbol in dim.symbols):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Call):
        if dim not in memo:
            a, b = (_substitute_memoized(argument, values, memo) for argument in dim.arguments)
            memo[dim] = FUNCTIONS[dim.function](a, b)
        return memo[dim]
    return sum_dims(product(_substitute_memoized(atom, values, memo) for atom in m) * c for m, c in dim.terms)


def get_nominal_dim(dim: Dim) -> Dim:
    """Return `dim` under the assumption that input axes with the same name are equal."""
    if not isinstance(dim, Polynomial) or all(symbol.alias_of is None for symbol in dim.symbols):
        return dim
    if isinstance(dim, Symbol):
        return dim.nominal
    if isinstance(dim, Call):
        if dim.nominal_form is None:
            dim.nominal_form = FUNCTIONS[dim.function](*map(get_nominal_dim, dim.arguments))
        return dim.nominal_form
    return sum_dims(product(map(get_nominal_dim, monomial)) * coefficient for monomial, coefficient in dim.terms)


def get_display_shape(shape: Shape) -> tuple[int | str, ...]:
    """Return `shape` for display, with each dynamic dimension as an expression over the model's dimension names."""
    return tuple(size if isinstance(size, int) else str(get_nominal_dim(size)) for size in shape)
