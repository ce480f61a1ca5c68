"""Simplification of symbolic dimensions during import.

Exact expressions for slices and divisions must allow for empty axes and negative operands. Nested layer after layer,
they would grow exponentially.
"""

import bisect
import itertools
from collections.abc import Iterator

from graphkiln.ir import BindSymbol, Dim, ShapeGuards, Symbol, constant, dims

_MAX_BOUND_OFFSET = 4096
_MAX_FACTOR_COUNT = 48
_MAX_SYMBOL_MAGNITUDE = 2**62


class DimSimplifier:
    """A dimension simplifier for one graph or branch, whose `guards` grow while it is built."""

    def __init__(self, guards: ShapeGuards) -> None:
        self._guards, self._processed_count = guards, 0
        #: The amount by which the guards raise the lower bound of each symbol.
        self._bound_offsets: dict[Symbol, int] = {}
        self._bound_symbols: dict[Dim, Symbol] = {}

    def __call__(self, dim: Dim) -> Dim:
        """Return a simpler dimension that equals `dim` wherever the guards hold."""
        if not any(isinstance(atom, dims.Call) for atom in dims.list_atoms(dim)):
            return dim
        for guard in self._guards[self._processed_count :]:
            if len(symbols := dims.collect_symbols(guard.expression)) == 1:
                self._tighten_lower_bound(guard.expression, *symbols)
        self._processed_count = len(self._guards)
        # Simplification sees only the symbols' bounds, so shift each symbol to start at its guarded minimum.
        shifted = dims.substitute(dim, {symbol: symbol + offset for symbol, offset in self._bound_offsets.items()})
        dim = dims.substitute(shifted, {symbol: symbol - offset for symbol, offset in self._bound_offsets.items()})
        return dim if is_short_formula(dim) else self._bind_symbol(dim)

    def _tighten_lower_bound(self, expression: Dim, symbol: Symbol) -> None:
        """Raise the lower bound of `symbol` to the smallest value for which ``expression >= 0`` can hold."""
        low = dims.get_bounds(symbol)[0]

        def is_feasible(offset: int) -> bool:
            return dims.get_bounds(dims.substitute(expression, {symbol: Symbol("", low, low + offset)}))[1] >= 0

        if not is_feasible(start := self._bound_offsets.get(symbol, 0)):
            self._bound_offsets[symbol] = bisect.bisect_left(range(_MAX_BOUND_OFFSET), True, start, key=is_feasible)

    def _bind_symbol(self, dim: Dim) -> Symbol:
        """Return a symbol bound to `dim`, so that each run evaluates the expression only once."""
        if dim not in self._bound_symbols:
            low, high = dims.get_bounds(dim)
            low = max(low, 0 if dims.is_always_le(0, dim) else -_MAX_SYMBOL_MAGNITUDE)
            self._bound_symbols[dim] = symbol = Symbol("size", low, min(high, _MAX_SYMBOL_MAGNITUDE))
            BindSymbol(symbol)(constant(dim))
        return self._bound_symbols[dim]


def is_short_formula(dim: Dim, max_factor_count: int = _MAX_FACTOR_COUNT) -> bool:
    """Return whether `dim`, fully expanded, has at most `max_factor_count` factors."""
    return next(itertools.islice(_list_factors(dim), max_factor_count, None), None) is None


def _list_factors(dim: Dim) -> Iterator[dims.Atom]:
    """Yield every factor of the fully expanded `dim`. There may be exponentially many."""
    for atom in (atom for monomial, _ in dims.get_terms(dim) for atom in monomial):
        yield atom
        for argument in atom.arguments if isinstance(atom, dims.Call) else ():
            yield from _list_factors(argument)
