"""The floating-point environment. A run sets its own on every thread, and restores the caller's afterwards.

Arithmetic on subnormal numbers is a hundred times slower on many CPUs, so kernels flush them to zero unless
`codegen.subnormals` finds that a result depends on them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.llvm_ir.builder import Function
from graphkiln.target.target import get_target


@contextmanager
def use_fp_environment(code: Function, flush_subnormals: bool) -> Iterator[None]:
    """Emit the body into `code` with round-to-nearest and `flush_subnormals`, then restore the previous environment."""
    target = get_target(code)
    previous = target.emit_read_fp_control(code)
    target.emit_write_fp_control(code.constant(target.get_fp_control(flush_subnormals)))
    yield
    target.emit_write_fp_control(previous)
