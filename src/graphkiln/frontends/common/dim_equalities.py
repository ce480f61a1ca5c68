"""Inference, from shape guards, of which dimensions with the same name are equal in every run.

The guards are polynomial equations with min, max and floordiv, so they are evaluated on a grid of sample sizes instead
of being solved. Each inferred equality becomes a guard itself, and holds trivially if all axes with the same name are
equal. A wrong inference can therefore only reject a run in which they differ; it cannot change a result.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from graphkiln.frontends.common.retracing import DimRewrite, rewrite_guard
from graphkiln.ir import Array, Dim, ShapeGuard, Symbol, dims
from graphkiln.ir.dims import Atom, Call

#: 1 broadcasts, some divide others, two are adjacent, and two exceed the length of any position table.
_SAMPLE_SIZES = (1, 2, 4, 3, 720_720, 1_441_440, 6)
_MAX_SAMPLE_COUNT = 20_000
#: If the guards leave a dimension fewer values than this, an equality is probably an artifact of the grid.
_MIN_DISTINCT_VALUES = 3
_ARRAY_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "floordiv": np.floor_divide,
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class _SampleGrid:
    """A grid of sample values for `symbols`, on which dimensions are evaluated."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        sizes = np.array(_SAMPLE_SIZES[: int(_MAX_SAMPLE_COUNT ** (1 / len(symbols)))], np.int64)
        grid = sizes[np.indices([len(sizes)] * len(symbols)).reshape(len(symbols), -1)]
        self.values: dict[Atom, Array] = dict(zip(symbols, grid, strict=True))
        self._point_count = grid.shape[1]

    def evaluate_dim(self, dim: Dim) -> Array:
        total = np.zeros(self._point_count, np.int64)
        for monomial, coefficient in dims.get_terms(dim):
            term = np.array(coefficient % 2**64, np.uint64).astype(np.int64)
            for atom in monomial:
                if atom not in self.values:
                    assert isinstance(atom, Call)
                    self.values[atom] = _ARRAY_FUNCTIONS[atom.function](*map(self.evaluate_dim, atom.arguments))
                term = term * self.values[atom]
            total += term
        return total

    def filter_by_guard(self, guard: ShapeGuard) -> None:
        """Remove the grid points that violate `guard`."""
        expression = self.evaluate_dim(guard.expression)
        holds = expression == 0 if guard.is_equality else expression >= 0
        self.values = {atom: values[holds] for atom, values in self.values.items()}
        self._point_count = int(holds.sum())

    def is_always_equal(self, atom: Atom, dim: Dim) -> bool:
        values = self.values[atom]
        return np.array_equal(values, self.evaluate_dim(dim)) and len(np.unique(values)) >= _MIN_DISTINCT_VALUES


def _propose_equalities(atoms: Sequence[Atom]) -> Iterator[tuple[Atom, Dim]]:
    """Yield pairs of one of `atoms` and a simpler dimension that equals it if same-named axes are equal."""
    symbols = [atom for atom in atoms if isinstance(atom, Symbol)]
    for first, second in itertools.combinations(symbols, 2):
        if first.nominal is second.nominal:
            yield second, first
    for atom in atoms:
        if isinstance(atom, Call) and all(symbol.definer is None for symbol in atom.symbols):
            simpler = (*atom.arguments, *(symbol for symbol in symbols if symbol.definer is None))
            yield from ((atom, dim) for dim in simpler if dims.get_nominal_dim(dim) == dims.get_nominal_dim(atom))


def _is_reshape_quotient(dim: Dim) -> bool:
    """Return whether `dim` is the -1 of a reshape that divides one axis by another with the same name."""
    if not isinstance(dim, Call) or dim.function != "floordiv" or isinstance(dim.arguments[1], int):
        return False
    return dims.is_multiple(*map(dims.get_nominal_dim, dim.arguments))


def _list_assumptions(atoms: Sequence[Atom]) -> Iterator[ShapeGuard]:
    """Yield guards that equate each reshape quotient in `atoms` with the symbol that it is broadcast with.

    A reshape of unequal axes mixes their elements, and its result matches a residual only by coincidence, namely if the
    residual's size is 1. Allowing for that would put the quotient into every later dimension.
    """
    for atom in atoms:
        if isinstance(atom, Call) and atom.function == "broadcast":
            for quotient, other in itertools.permutations(atom.arguments):
                if _is_reshape_quotient(quotient) and isinstance(other, Symbol):
                    yield ShapeGuard(quotient - other, True, "", ())


def _find_equality(symbols: frozenset[Symbol], guards: Sequence[ShapeGuard]) -> tuple[Atom, Dim] | None:
    """Return an equality implied by those `guards` that contain only `symbols`, or None."""
    if _MIN_DISTINCT_VALUES ** len(symbols) > _MAX_SAMPLE_COUNT:
        return None
    samples = _SampleGrid(dims.sort_symbols(symbols))
    with np.errstate(all="ignore"):
        for guard in guards:
            if dims.collect_symbols(guard.expression) <= symbols:
                samples.filter_by_guard(guard)
        for guard in _list_assumptions(list(samples.values)):
            samples.filter_by_guard(guard)
        proposals = _propose_equalities(list(samples.values))
        return next((pair for pair in proposals if samples.is_always_equal(*pair)), None)


def has_repeated_name(symbols: frozenset[Symbol]) -> bool:
    """Return whether two of `symbols` represent axes with the same dimension name."""
    return len({symbol.nominal for symbol in symbols}) < len(symbols)


def _has_same_named_symbols(guard: ShapeGuard) -> bool:
    return has_repeated_name(dims.collect_symbols(guard.expression))


class _Equalities:
    """The equalities inferred so far, as a substitution of dimensions."""

    def __init__(self) -> None:
        #: For each atom, the dimension that replaces it, and the name of the node whose guard requires that.
        self.replacements: dict[Atom, tuple[Dim, str]] = {}
        self._cache: dict[Dim, Dim] = {}

    def add_equality(self, atom: Atom, replacement: Dim, node_name: str) -> None:
        self.replacements[atom] = replacement, node_name
        self._cache = {old: new for old, new in self._cache.items() if not atom.symbols <= dims.collect_symbols(new)}

    def rewrite_dim(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim not in self._cache:
            self._cache[dim] = self._compute_rewrite(dim)
        return self._cache[dim]

    def _compute_rewrite(self, dim: dims.Polynomial) -> Dim:
        if not isinstance(dim, Atom):
            if all(self.rewrite_dim(atom) is atom for atom in dims.list_atoms(dim)):
                return dim
            return dims.sum_dims(dims.product(map(self.rewrite_dim, term)) * factor for term, factor in dim.terms)
        if isinstance(dim, Call) and (arguments := tuple(map(self.rewrite_dim, dim.arguments))) != dim.arguments:
            return self.rewrite_dim(dims.FUNCTIONS[dim.function](*arguments))
        return self.rewrite_dim(self.replacements[dim][0]) if dim in self.replacements else dim

    def build_guards(self) -> Iterator[ShapeGuard]:
        """Yield a shape guard for each equality that a rewritten dimension depends on."""
        for atom, (replacement, node_name) in self.replacements.items():
            # A call whose arguments were replaced later no longer occurs in any rewritten dimension.
            if not isinstance(atom, Call) or tuple(map(self.rewrite_dim, atom.arguments)) == atom.arguments:
                target = self.rewrite_dim(replacement)
                yield ShapeGuard(atom - target, True, "dimensions {} and {} must be equal", (atom, target), node_name)


def infer_equalities(guards: Sequence[ShapeGuard]) -> tuple[DimRewrite, list[ShapeGuard]]:
    """Return a dimension rewrite that applies the equalities implied by `guards`, and the new guards.

    The rewrite preserves values wherever the new guards hold, and the new guards imply `guards`.
    """
    equalities = _Equalities()
    pending = list(filter(_has_same_named_symbols, guards))
    exhausted: set[tuple[ShapeGuard, ...]] = set()
    while True:
        previous_count = len(equalities.replacements)
        # The guards of later layers have many symbols until the equalities of earlier layers are applied to them.
        visited: dict[ShapeGuard, None] = {}
        for original in pending:
            while has_repeated_name(
                symbols := dims.collect_symbols(expression := equalities.rewrite_dim(original.expression))
            ):
                visited[ShapeGuard(expression, original.is_equality, "", ())] = None
                related = tuple(guard for guard in visited if dims.collect_symbols(guard.expression) <= symbols)
                if related in exhausted or (equality := _find_equality(symbols, related)) is None:
                    exhausted.add(related)
                    break
                equalities.add_equality(*equality, original.node_name)
                rewritten = (rewrite_guard(guard, equalities.rewrite_dim) for guard in visited)
                visited = dict.fromkeys(filter(_has_same_named_symbols, rewritten))
        if len(equalities.replacements) == previous_count:
            kept = (rewrite_guard(guard, equalities.rewrite_dim) for guard in guards)
            return equalities.rewrite_dim, [*equalities.build_guards(), *kept]
