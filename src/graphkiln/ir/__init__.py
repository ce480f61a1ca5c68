"""The graph IR: types, symbolic dimensions, the graph, its primitives and the NumPy interpreter."""

from graphkiln.ir.casts import Bitcast, Cast
from graphkiln.ir.composite import Composite
from graphkiln.ir.control import BindSymbol, ControlFlow, If, Loop, Result
from graphkiln.ir.dedicated import Dedicated, Sort
from graphkiln.ir.dims import Dim, Shape, Symbol
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.folding import try_fold_constant, try_fold_symbolic
from graphkiln.ir.graph import Graph
from graphkiln.ir.guards import ShapeGuard, ShapeGuards
from graphkiln.ir.indexing import Gather, Scatter
from graphkiln.ir.interpreter import interpret_graph
from graphkiln.ir.leaves import Input, Iota, RunCount
from graphkiln.ir.linear import Conv, MatMul
from graphkiln.ir.movement import Concat, Pad, Reshape
from graphkiln.ir.printer import format_graph
from graphkiln.ir.reductions import Reduce, Scan
from graphkiln.ir.value import Constant, Elementwise, Op, Operand, Reindex, Sizes, TensorType, Value, constant

__all__ = [
    "Array", "BindSymbol", "Bitcast", "Cast", "Composite", "Concat", "Constant", "ControlFlow", "Conv", "DType",
    "Dedicated", "Dim", "Elementwise", "Gather", "Graph", "If", "Input", "Iota", "Loop", "MatMul", "Op", "Operand",
    "Pad", "Reduce", "Reindex", "Reshape", "Result", "RunCount", "Scan", "Scatter", "Shape", "ShapeGuard",
    "ShapeGuards", "Sizes", "Sort", "Symbol", "TensorType", "Value", "constant", "format_graph", "interpret_graph",
    "try_fold_constant", "try_fold_symbolic",
]  # fmt: skip
