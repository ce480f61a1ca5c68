"""Size hints: the values that heuristics assume for dynamic dimensions. Results never depend on them."""

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim

_DEFAULT_SIZE_HINT = 96
#: A size that stays above 0 after the strides of any network, and the minimum hint for a size that strides reduce.
LARGE_SIZE_HINT, _MIN_STRIDED_SIZE = 3 << 12, 8


def _substitute_all_symbols(dim: dims.Polynomial, symbol_value: int) -> int:
    values = {symbol: dims.clamp(symbol_value, *dims.get_bounds(symbol)) for symbol in dim.symbols}
    return int(dims.substitute(dim, values))


def get_size_hint(dim: Dim, symbol_value: int = _DEFAULT_SIZE_HINT) -> int:
    """Return the value of `dim` if each of its symbols is `symbol_value`.

    If strides reduce that to almost 0, the real input must be larger, so the hint is raised.
    """
    if isinstance(dim, int):
        return dim
    size = _substitute_all_symbols(dim, symbol_value)
    return size if size >= _MIN_STRIDED_SIZE else min(_substitute_all_symbols(dim, LARGE_SIZE_HINT), _MIN_STRIDED_SIZE)
