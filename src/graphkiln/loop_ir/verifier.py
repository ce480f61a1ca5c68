"""A verifier for the invariants of kernel descriptions that code generation relies on."""

from collections.abc import Iterator, Sequence

from graphkiln.ir import DType, dtypes, scalars
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, MemRef
from graphkiln.loop_ir.loop_nest import LoopNest, RowNest


class VerificationError(AssertionError):
    """A violated invariant of the loop IR, which is a bug in the compiler and not in the model."""


def verify_kernel(kernel: object, argument_dtypes: Sequence[DType]) -> None:
    """Raise `VerificationError` if `kernel` is invalid for a launch with buffers of `argument_dtypes`.

    The errors are type errors, unbound loop variables and invalid buffer references.
    """
    leaves = expr.list_leaves(kernel)
    nodes = expr.walk_exprs(leaf for leaf in leaves if isinstance(leaf, Expr))
    errors = [*_find_scope_errors(kernel, frozenset()), *filter(None, map(_find_type_error, nodes))]
    references = [*leaves, *(leaf for node in nodes for leaf in node.leaves)]
    for ref in (x for x in references if isinstance(x, (MemRef, expr.BufferAddress))):
        buffer = ref.buffer
        if isinstance(buffer, expr.ScratchBuffer):
            if isinstance(kernel, LoopNest):
                errors.append(f"scratch buffer {buffer.name!r} is not available in a LoopNest")
        elif not 0 <= buffer < len(argument_dtypes):
            errors.append(f"argument index {buffer} is out of range for {len(argument_dtypes)} arguments")
        elif isinstance(ref, MemRef) and ref.dtype != argument_dtypes[buffer]:
            errors.append(f"argument {buffer} has dtype {argument_dtypes[buffer]}, but is accessed as {ref.dtype}")
    if errors:
        raise VerificationError(f"invalid {type(kernel).__name__}: {'; '.join(dict.fromkeys(errors))}")


def _find_scope_errors(nest: object, outer_loops: frozenset[expr.LoopVar]) -> Iterator[str]:
    """Yield an error for each loop variable in `nest` that neither `outer_loops` nor a field of `nest` binds."""
    fields = expr.get_fields(nest).values()
    leaves = expr.list_leaves(tuple(field for field in fields if not isinstance(field, RowNest)))
    bound = outer_loops.union(leaf for leaf in leaves if isinstance(leaf, expr.LoopVar))
    if isinstance(nest, LoopNest):
        bound = frozenset((*nest.parallel_loops, *nest.serial_loops))
    used = expr.find_loop_vars(*(x.address for x in leaves if isinstance(x, MemRef))).union(
        *(x.free_vars for x in leaves if isinstance(x, Expr)), (x for x in leaves if isinstance(x, expr.LoopVar))
    )
    yield from (f"loop variable {loop} is not bound by an enclosing loop" for loop in used - bound)
    for field in fields:
        yield from _find_scope_errors(field, bound) if isinstance(field, RowNest) else ()


def _find_type_error(node: Expr) -> str | None:
    """Return the error message if the operand dtypes of `node` do not match its operation and its own dtype."""
    actual = [operand.dtype for operand in node.operands]
    expected, name = [node.dtype] * len(actual), type(node).__name__
    if isinstance(node, expr.Apply):
        if (op := scalars.TABLE.get("mul" if node.name == "fma" else node.name)) is None:
            return f"unknown scalar operation {node.name!r}"
        name, arity = node.name, op.arity + (node.name == "fma")
        expected = [actual[0] if op.is_comparison else node.dtype] * arity
        if dtypes.get_kind(expected[0]) not in op.dtype_kinds or (op.is_comparison and node.dtype != dtypes.BOOL):
            return f"{name} is not defined for operand dtype {expected[0]} and result dtype {node.dtype}"
        expected[0] = dtypes.BOOL if name == "where" else expected[0]
    elif isinstance(node, (expr.Convert, expr.Reinterpret, expr.Load)):
        if isinstance(node, expr.Reinterpret) and actual[0].itemsize != node.dtype.itemsize:
            return f"Reinterpret requires equal item sizes, got operand dtype {actual[0]} and result dtype {node.dtype}"
        expected = actual
    if invalid := [x.value for x in expr.find_indirect_indices(node.indices) if not dtypes.is_integer(x.value.dtype)]:
        return f"{name} requires an indirect index of an integer dtype, got {invalid[0].dtype}"
    if actual != expected:
        return f"{name} expects operand dtypes ({', '.join(map(str, expected))}), got ({', '.join(map(str, actual))})"
    return None
