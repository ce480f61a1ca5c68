"""Shape guards: the compiler's assumptions about dimensions. Each one that is not proved is checked in every run."""

from dataclasses import dataclass, field, replace

from graphkiln.errors import ShapeError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim


@dataclass(frozen=True)
class ShapeGuard:
    """The condition ``expression == 0`` if `is_equality`, and ``expression >= 0`` otherwise."""

    expression: Dim
    is_equality: bool
    #: The error message, with a ``{}`` for each of `format_args`.
    message: str = field(compare=False)
    format_args: tuple[Dim, ...] = field(compare=False)
    node_name: str = field(default="", compare=False)

    @property
    def symbols(self) -> frozenset[dims.Symbol]:
        return dims.collect_symbols(self.expression, *self.format_args)

    def attach_node_name(self, node_name: str) -> "ShapeGuard":
        """Return this guard with `node_name`, unless it already names a node."""
        return self if self.node_name else replace(self, node_name=node_name)

    def format_error(self, format_args: tuple[Dim, ...]) -> str:
        """Return the error message for the values `format_args`, prefixed by the node name."""
        return (f"node {self.node_name!r}: " if self.node_name else "") + self.message.format(*format_args)


class ShapeGuards(list[ShapeGuard]):
    """A list of guards that omits those that always hold, and raises `ShapeError` for one that never holds."""

    def require_equal(self, a: Dim, b: Dim, message: str, *format_args: Dim) -> Dim:
        """Require that `a` equals `b`, with the error `message` formatted with `format_args`.

        Return the static one of the two if there is one. `format_args` defaults to ``(a, b)``.
        """
        if a != b:
            self._append_satisfiable(ShapeGuard(a - b, True, message, format_args or (a, b)))
        return b if isinstance(b, int) else a

    def require_at_least(self, a: Dim, b: Dim, message: str, *format_args: Dim) -> None:
        """Require that `a` is at least `b`, with the error `message` formatted with `format_args`.

        `format_args` defaults to ``(a, b)``.
        """
        if not dims.is_always_le(b, a):
            self._append_satisfiable(ShapeGuard(a - b, False, message, format_args or (a, b)))

    def add_guard(self, guard: ShapeGuard) -> None:
        """Append `guard` unless it always holds."""
        if not (guard.expression == 0 if guard.is_equality else dims.is_always_le(0, guard.expression)):
            self._append_satisfiable(guard)

    def _append_satisfiable(self, guard: ShapeGuard) -> None:
        if dims.is_never_equal(guard.expression, 0) if guard.is_equality else dims.is_always_le(guard.expression, -1):
            raise ShapeError(guard.format_error(guard.format_args))
        self.append(guard)
