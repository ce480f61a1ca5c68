"""The pattern language: expression trees that are written like the expressions they match."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Constant, Elementwise, Op, Value, scalars
from graphkiln.rewrite.context import Context

#: The name of a scalar operation, or the class of any other operation.
Kind: TypeAlias = str | type[Op]
Bindings: TypeAlias = dict[str, Value]

COMMUTATIVE_KINDS = frozenset(name for name, scalar in scalars.TABLE.items() if scalar.is_commutative)


def get_kind(value: Value) -> Kind:
    """Return the kind by which patterns match `value`."""
    op = value.op
    return op.name if type(op) is Elementwise else type(op)


def list_operand_orders(value: Value) -> tuple[tuple[Value, ...], ...]:
    """Return the operands of `value` in their order, and also reversed if its operation is commutative."""
    return (value.inputs, value.inputs[::-1]) if get_kind(value) in COMMUTATIVE_KINDS else (value.inputs,)


def _create_operator(name: str, is_reflected: bool = False) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda self, other: match(name, other, self) if is_reflected else match(name, self, other)


class Pattern:
    """The base class of patterns. Arithmetic operators on patterns build patterns of scalar operations."""

    capture_names: frozenset[str] = frozenset()
    #: The node kinds that can match, or None for all kinds.
    root_kinds: frozenset[Kind] | None = None
    #: A graph can contain a match only if it has a node of some kind from each of these sets.
    required_kinds: tuple[frozenset[Kind], ...] = ()

    def match_value(self, value: Value, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        """Yield each extension of `bindings` under which this pattern matches `value` in `context`."""
        raise NotImplementedError

    __add__, __radd__ = _create_operator("add"), _create_operator("add", is_reflected=True)
    __sub__, __rsub__ = _create_operator("sub"), _create_operator("sub", is_reflected=True)
    __mul__, __rmul__ = _create_operator("mul"), _create_operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _create_operator("div"), _create_operator("div", is_reflected=True)

    def __neg__(self) -> Pattern:
        return match("neg", self)


class CapturePattern(Pattern):
    def __init__(self, name: str, inner: Pattern | None) -> None:
        self.name, self.inner = name, inner
        self.capture_names = frozenset([name, *(inner.capture_names if inner else ())])
        if inner:
            self.root_kinds, self.required_kinds = inner.root_kinds, inner.required_kinds

    def match_value(self, value: Value, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        if bindings.get(self.name, value) is value:
            for extended in self.inner.match_value(value, bindings, context) if self.inner else [bindings]:
                yield {**extended, self.name: value}


class OpPattern(Pattern):
    root_kinds: frozenset[Kind]

    def __init__(self, kinds: frozenset[Kind], operands: Sequence[Pattern]) -> None:
        self.root_kinds, self.operands = kinds, operands
        self.capture_names = frozenset(name for operand in operands for name in operand.capture_names)
        self.required_kinds = (kinds, *(required for operand in operands for required in operand.required_kinds))
        self._operand_kinds = [(i, x.root_kinds) for i, x in enumerate(operands) if x.root_kinds is not None]

    def match_value(self, value: Value, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        if get_kind(value) not in self.root_kinds:
            return
        if not self.operands:
            yield bindings
        elif len(self.operands) == len(value.inputs):
            for operands in list_operand_orders(value):
                # Most matches fail on an operand's kind, which is cheaper to test before anything is bound.
                for index, kinds in self._operand_kinds:
                    if get_kind(operands[index]) not in kinds:
                        break
                else:
                    yield from self._match_operands(operands, 0, bindings, context)

    def _match_operands(
        self, values: Sequence[Value], start: int, bindings: Bindings, context: Context
    ) -> Iterator[Bindings]:
        """Yield each extension of `bindings` for which the operands match `values` from index `start` in `context`."""
        is_last = start + 1 == len(values)
        for extended in self.operands[start].match_value(values[start], bindings, context):
            yield from [extended] if is_last else self._match_operands(values, start + 1, extended, context)


class ScalarPattern(Pattern):
    def __init__(self, scalar: float) -> None:
        self.scalar = scalar

    def match_value(self, value: Value, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        if isinstance(value.op, Constant) and value.op.array.size == 1 and value.op.array.item() == self.scalar:
            yield bindings


class SingleUsePattern(Pattern):
    def __init__(self, inner: Pattern) -> None:
        self.inner, self.capture_names = inner, inner.capture_names
        self.root_kinds, self.required_kinds = inner.root_kinds, inner.required_kinds

    def match_value(self, value: Value, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        return self.inner.match_value(value, bindings, context) if context.has_one_use(value) else iter(())


def capture(name: str, pattern: Pattern | None = None) -> Pattern:
    """Return a pattern that binds a match of `pattern`, by default any value, to the rule's parameter `name`.

    All captures with the same name must match the same value.
    """
    return CapturePattern(name, pattern)


def match(kind: Kind | Sequence[Kind], *operands: Pattern | float) -> Pattern:
    """Return a pattern for a node of `kind`, or of one of several kinds, whose operands match `operands`.

    Without `operands`, any operands match. The operands of a commutative operation match in both orders.
    """
    kinds = frozenset([kind] if isinstance(kind, (str, type)) else kind)
    if unknown := [name for name in kinds if isinstance(name, str) and name not in scalars.TABLE]:
        raise GraphkilnError(f"unknown scalar operation kind={unknown[0]!r}; expected: {', '.join(scalars.TABLE)}")
    return OpPattern(kinds, [x if isinstance(x, Pattern) else ScalarPattern(x) for x in operands])


def single_use(pattern: Pattern) -> Pattern:
    """Restrict `pattern` to values that have no other user and are not graph outputs."""
    return SingleUsePattern(pattern)
