"""A printer that formats kernel descriptions as pseudo-code."""

import itertools
from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Any

from graphkiln.ir import Symbol, dims
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, LoopVar
from graphkiln.loop_ir.loop_nest import LoopNest, RowNest


def format_kernel(kernel: object) -> str:
    """Return `kernel` as pseudo-code, with each value defined outside the loops that it does not depend on.

    A kernel other than a `LoopNest` is listed as its parameters and its row nests, such as the epilogue.
    """
    if isinstance(kernel, LoopNest):
        return _Printer(kernel).format_loops((*kernel.parallel_loops, *kernel.serial_loops), kernel.stores)
    lines = []
    for name, value in expr.get_fields(kernel).items():
        if isinstance(value, RowNest):
            nest = LoopNest((), (*value.rows, value.column), value.stores, value.column)
            lines.append(f"{name}:\n{indent(format_kernel(nest), '  ')}")
        elif value is not None:
            text = _Printer(LoopNest((), (), (), None)).format_value(value)
            lines.append(f"{name} = {text}" + (f" in range({value.extent})" if isinstance(value, LoopVar) else ""))
    return "\n".join(lines)


class _Printer:
    def __init__(self, nest: LoopNest) -> None:
        self._nest, self._counter = nest, itertools.count()
        self._names: dict[Expr, str] = {}

    def format_loops(self, loops: Sequence[LoopVar], body: Sequence[Expr]) -> str:
        """Format `loops` around `body`, which is a sequence of stores or the term of a reduction."""
        outer_names, self._names = self._names, dict(self._names)
        lines = list(self._define_invariants(loops, body))
        if loops:
            loop, nest = loops[0], self._nest
            prefix = "parallel " * (loop in nest.parallel_loops) + "vectorized " * (loop is nest.vector_loop)
            lines += [f"{prefix}for {loop} in range({loop.extent}):", indent(self.format_loops(loops[1:], body), "  ")]
        else:
            lines += (self._format_node(x) if type(x) is expr.Store else f"yield {self.format_value(x)}" for x in body)
        self._names = outer_names
        return "\n".join(lines)

    def _define_invariants(self, loops: Sequence[LoopVar], body: Sequence[Expr]) -> Iterator[str]:
        """Name each value in `body` that does not depend on `loops`, and yield its definition."""
        bound = {loop for node in body for loop in node.free_vars}.difference(loops)
        for node in expr.walk_exprs(body):
            if node not in self._names and node.free_vars <= bound and type(node) not in (expr.Literal, expr.Store):
                name = f"%{next(self._counter)}"
                yield f"{name}: {node.dtype} = {self._format_node(node)}"
                self._names[node] = name

    def _format_node(self, node: Expr) -> str:
        text = self.format_value
        match node:
            case expr.Load(ref, predicate, after):
                suffix = f" if {self._format_predicate(predicate)} else 0" if predicate else ""
                suffix += f" after {text(after)}" if after else ""
                return "transposed " * (node in self._nest.transposed_loads) + f"load {text(ref)}{suffix}"
            case expr.Store(ref, value, combine):
                return f"store {text(ref)}, {text(value)}" + (f" combine {combine}" if combine else "")
            case expr.Select(_, predicate, if_true, if_false):
                return f"{text(if_true)} if {self._format_predicate(predicate)} else {text(if_false)}"
            case expr.Reduction(_, combine, loops, term):
                return f"reduce {combine}:\n{indent(self.format_loops(loops, [term]), '  ')}"
            case expr.Apply(_, name, arguments):
                return f"{name}{text(arguments)}"
            case expr.IndexValue(_, index):
                return text(index)
            case expr.BufferAddress(_, buffer):
                return f"&{_format_buffer(buffer)}"
        return f"{type(node).__name__.lower()}{text(node.fields[1:])}"

    def _format_predicate(self, predicate: expr.Predicate) -> str:
        return " and ".join(f"{self.format_value(term)} >= 0" for term in predicate)

    def format_value(self, value: Any) -> str:
        """Format `value`, which is an operand, an index expression or a kernel parameter."""
        if isinstance(value, expr.Literal):
            return str(value.number)
        if isinstance(value, Expr):
            return self._names[value]
        if isinstance(value, expr.MemRef):
            return f"{_format_buffer(value.buffer)}[{self.format_value(value.address)}]"
        if isinstance(value, dims.Polynomial):
            indirect = expr.find_indirect_indices([value])
            names = (f"checked_index{self.format_value((x.value, x.extent))}" for x in indirect)
            return str(dims.substitute(value, dict(zip(indirect, map(Symbol, names), strict=True))))
        if isinstance(name := getattr(value, "name", None), str):
            return name
        fields = [f"{name}={self.format_value(field)}" for name, field in expr.get_fields(value).items()]
        parts = fields or (list(map(self.format_value, value)) if isinstance(value, tuple) else None)
        return str(value) if parts is None else f"({', '.join(parts)})"


def _format_buffer(buffer: expr.BufferRef) -> str:
    return f"arg{buffer}" if isinstance(buffer, int) else buffer.name
