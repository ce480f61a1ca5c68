"""Error reporting and input shape validation, which the CPython binding and the C API share."""

from graphkiln.abi import DIM_OUT_OF_RANGE, SHAPE_MISMATCH, ContextField, DimConstraint, NativeSymbol
from graphkiln.limits import MAX_DIMENSION
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.native_runtime.functions import emit_ret_if, export_function


@export_function(NativeSymbol.FAIL)
def set_error(code: Function, context: Pointer, error_id: Val, arg0: Val, arg1: Val, arg2: Val, arg3: Val) -> None:
    """Emit into `code` a store of `error_id` and format arguments `arg0`, `arg1`, `arg2` and `arg3` to `context`.

    Nothing is stored if the run already has an error.
    """
    with code.if_then((context + ContextField.ERROR).compare_exchange(0, error_id)):
        for index, argument in enumerate((arg0, arg1, arg2, arg3), ContextField.ERROR_ARGUMENTS):
            context[index] = argument


@export_function(NativeSymbol.BIND_SHAPE)
def bind_shape(code: Function, context: Pointer, expected: Pointer, rank: Val, shape: Pointer) -> int:
    """Emit into `code` a check of `rank` and `shape` against `expected` that stores dynamic dimensions in `context`.

    `expected` is the input's shape table.
    Return 0, or a key of `Program.describe_shape_errors`. The inputs must be bound in order.
    """
    emit_ret_if(rank.not_equals(expected[0]), SHAPE_MISMATCH)
    with code.for_range(0, rank) as axis:
        constraint, size = DimConstraint.from_array(expected + 1, axis), shape[axis]
        index = constraint.dim_index
        emit_ret_if(index.equals(0) & size.not_equals(constraint.static_size), SHAPE_MISMATCH)
        emit_ret_if((size < 0) | (size > MAX_DIMENSION), DIM_OUT_OF_RANGE)
        with code.if_then(constraint.is_definition.not_equals(0)):
            context[index] = size
        emit_ret_if(index.not_equals(0) & size.not_equals(context[index]), index)
    return 0
