"""The pseudo-code that `format_kernel` prints."""

from textwrap import dedent

import pytest
from loop_ir.scheduling import schedule_function
from machine_code.native import sample_normal

from graphkiln.ir import Scan, Sort, Symbol, constant
from graphkiln.loop_ir.printer import format_kernel
from graphkiln.ops import views
from graphkiln.ops.attention import Attention
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.normalization import Softmax

MATRIX, FILTERS, DEPTHWISE_FILTERS = (constant(sample_normal(0, *x)) for x in ((32, 32), (32, 32, 3, 3), (32, 1, 3, 3)))


def format_last_kernel(function, *input_types):
    return format_kernel(schedule_function(function, *input_types)[-1].kernel)


def test_printer_nests_reductions_and_hoists_invariants():
    expected = """\
        parallel for i0 in range(rows):
          %0: float32 = reduce max:
            for r1 in range(64):
              %1: float32 = load arg0[r1 + 64*i0]
              yield %1
          %2: float32 = reduce add:
            for r1 in range(64):
              %3: float32 = load arg0[r1 + 64*i0]
              %4: float32 = sub(%3, %0)
              %5: float32 = exp(%4)
              %6: float32 = store arg1[r1 + 64*i0], %5
              yield %6
          %7: float32 = div(1.0, %2)
          vectorized for i1 in range(64):
            %8: float32 = load arg1[i1 + 64*i0] after %2
            %9: float32 = mul(%8, %7)
            store arg1[i1 + 64*i0], %9"""
    assert format_last_kernel(Softmax(1), ("f4", (Symbol("rows"), 64))) == dedent(expected)


def test_printer_shows_predicates():
    expected = """\
        parallel vectorized for i0 in range(103):
          %0: float32 = load arg0[i0 - 2] if i0 - 2 >= 0 and -i0 + 101 >= 0 else 0
          %1: float32 = %0 if i0 - 2 >= 0 and -i0 + 101 >= 0 else 7.0
          store arg1[i0], %1"""
    assert format_last_kernel(lambda x: views.pad(x, (2,), (1,), 7), ("f4", (100,))) == dedent(expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, index: gather(x, [index]), "load arg1[40*checked_index(%0, 50) + i1]"),
        (lambda x, index: scatter(x, views.narrow(x, 0, 0, 9), [index], 0, "max"), "combine max"),
        (lambda x, _: views.transpose(x, (1, 0)), "transposed load arg0["),
        (lambda x, _: Scan("add", 1)(x), "prefixscan(add, i1, %0)"),
    ],
)
def test_printer_shows_special_accesses(function, expected):
    assert expected in format_last_kernel(function, ("f4", (50, 40)), ("i8", (9,)))


@pytest.mark.parametrize(
    ("kind", "shape", "function"),
    [
        ("matmul", (12, 32), lambda x: matmul(x, MATRIX)),
        ("winograd", (2, 32, 24, 24), lambda x: views.move_axis(conv(x, FILTERS, None), 1, -1)),
        ("depthwise", (2, 32, 6, 6), lambda x: views.move_axis(conv(x, DEPTHWISE_FILTERS, None, groups=32), 1, -1)),
        ("attention", (2, 9, 32), lambda x: Attention(0.125, False)(x, x, x)),
    ],
)
def test_printer_shows_parameters_and_epilogue_of_tuned_kernel(kind, shape, function):
    (launch,) = (x for x in schedule_function(lambda x: function(x) * 3, ("f4", shape)) if x.kernel.kind == kind)
    parameters, epilogue = format_kernel(launch.kernel).split("\nepilogue:\n")
    assert ("keys = arg" if kind == "attention" else "weights = arg") in parameters
    for text in ("vectorized for column in range(32):", "= load accumulators[", ", 3.0)", "store arg"):
        assert text in epilogue


def test_printer_shows_parameters_of_sort_kernel():
    text = format_last_kernel(Sort(5, False), ("i4", (3, 40)))
    assert {"rows = (i0)", "length = 40", "count = 5"} <= set(text.splitlines())
