"""Tests of the simplifier and the prover against brute force. A false proof would let a kernel read out of bounds."""

import gc
import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.ir import dims
from graphkiln.ir.dims import Symbol, UndecidableError

A, B, SIGNED = Symbol("a", 0, 6), Symbol("b", 1, 4), Symbol("s", -3, 2)
INDEX, SIZE = Symbol("i", extent=A), Symbol("n")
VALUES = {A: range(7), B: range(1, 5), SIGNED: range(-3, 3), INDEX: range(6), SIZE: (0, 1, 2, 3, 8, dims.MAX_SIZE)}


class UndefinedError(Exception):
    pass


def broadcast_integers(a, b):
    if min(a, b) < 0 or (a != b and 1 not in (a, b)):
        raise UndefinedError
    return b if a == 1 else a


#: The symbolic and the integer implementation of each operation.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (dims.floordiv, operator.floordiv),
    "%": (lambda a, b: a - dims.floordiv(a, b) * b, operator.mod),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "<": (dims.is_less, lambda a, b: int(a < b)),
    "==": (dims.is_equal, lambda a, b: int(a == b)),
    "broadcast": (dims.broadcast, broadcast_integers),
}

expressions = st.recursive(
    st.sampled_from(list(VALUES)) | st.integers(-4, 8),
    lambda parts: st.tuples(st.sampled_from(list(OPERATIONS)), parts, parts),
    max_leaves=8,
)
PROPERTY_SETTINGS = settings(max_examples=400, deadline=None, derandomize=True)


def build_dim(expression):
    if not isinstance(expression, tuple):
        return expression
    name, a, b = expression
    return OPERATIONS[name][0](build_dim(a), build_dim(b))


def evaluate_expression(expression, values):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    name, a, b = expression
    return OPERATIONS[name][1](evaluate_expression(a, values), evaluate_expression(b, values))


def collect_expression_symbols(expression):
    if isinstance(expression, tuple):
        return set().union(*map(collect_expression_symbols, expression[1:]))
    return {INDEX, A} if expression is INDEX else set(dims.collect_symbols(expression))


def enumerate_assignments(*trees):
    """Yield each assignment of the symbols under which all `trees` are defined, with the values of `trees`."""
    used = sorted(set().union(*map(collect_expression_symbols, trees)), key=repr)
    for numbers in itertools.product(*(VALUES[symbol] for symbol in used)):
        values = dict(zip(used, numbers, strict=True))
        if INDEX not in values or values[INDEX] < values[A]:
            try:
                yield values, [evaluate_expression(tree, values) for tree in trees]
            except (ZeroDivisionError, UndefinedError):
                continue


@PROPERTY_SETTINGS
@given(expressions)
def test_simplification_preserves_value_within_bounds(expression):
    dim = build_dim(expression)
    low, high = dims.get_bounds(dim)
    for values, (expected,) in enumerate_assignments(expression):
        assert dims.substitute(dim, values) == expected
        assert low <= expected <= high


@PROPERTY_SETTINGS
@given(expressions, st.sampled_from([A, B, SIGNED, SIZE]))
def test_partial_substitution_preserves_value(expression, first):
    dim = build_dim(expression)
    for values, (expected,) in itertools.islice(enumerate_assignments(expression), 0, None, 5):
        partial = dims.substitute(dim, {symbol: values[symbol] for symbol in values.keys() & {first}})
        assert dims.substitute(partial, values) == expected


@PROPERTY_SETTINGS
@given(expressions, expressions)
def test_prover_is_sound(left, right):
    """Check that the prover rejects false claims about the expressions `left` and `right`.

    Each claim is the tightest false one: it is off by 1 from the extreme difference of the two sides.
    """
    differences = {b - a for _, (a, b) in enumerate_assignments(left, right)}
    a, b = build_dim(left), build_dim(right)
    if differences:
        assert not dims.is_always_le(a + min(differences) + 1, b)
        assert not dims.is_always_le(b, a + max(differences) - 1)
        assert not any(dims.is_never_equal(a + difference, b) for difference in sorted(differences)[:4])


def test_prover_proves_kernel_index_bounds():
    assert dims.is_always_le(INDEX + 1, A)
    assert dims.is_always_le(dims.minimum(SIZE, 4), SIZE)
    assert dims.is_always_le(SIZE // 2 * 2, SIZE)
    assert dims.is_never_equal(2 * SIZE, 1)
    assert (SIZE * A + INDEX) // A == SIZE
    assert SIZE // 2 // 3 == SIZE // 6


def test_undecidable_comparison_raises():
    assert SIZE + 1 > 0
    with pytest.raises(UndecidableError, match="depends on the input"):
        bool(SIZE > 3)


def test_term_order_survives_garbage_collection():
    n = Symbol("n")
    serial = (n // 3).serial
    gc.collect()
    assert (n // 3).serial == serial


def test_symbol_scope_isolates_interned_symbols():
    def intern_index():
        return dims.intern_symbol("index", lambda: Symbol("i", extent=4))

    outer = intern_index()
    with dims.open_symbol_scope():
        serial = intern_index().serial
        gc.collect()
        assert intern_index().serial == serial != outer.serial
    assert intern_index() is outer


def test_symbol_scope_reuses_outer_calls_and_discards_its_own():
    n = Symbol("n")
    outer = n // 3
    with dims.open_symbol_scope():
        inner = n // 5
        assert n // 3 is outer
        assert n // 5 is inner
    assert n // 5 is not inner


def test_global_symbol_sorts_before_older_symbols():
    threads = dims.create_global_symbol("threads", low=1)
    assert dims.list_atoms(SIZE + threads) == [threads, SIZE]
