"""An analysis that finds the launches whose results would change substantially if subnormals were flushed to zero."""

from collections.abc import Sequence

from graphkiln.ir import dtypes
from graphkiln.ir.graph import list_post_order
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Apply, Convert, Expr, Literal
from graphkiln.loop_ir.loop_nest import get_root_exprs
from graphkiln.schedule.plan import Branch, Buffer, Launch, Step, WhileLoop

_MIN_NORMAL_FLOAT32 = 2.0**-126
#: By operation, the operands for which a subnormal and zero give very different results.
_SENSITIVE_OPERANDS = {
    **dict.fromkeys(("log", "sqrt", "pow", "floor", "ceil"), slice(0, 1)),
    **dict.fromkeys(("div", "rem"), slice(1, 2)),
    **dict.fromkeys(("equal", "less", "less_equal"), slice(0, 2)),
}


def _is_op(node: Expr, *names: str) -> bool:
    return isinstance(node, Apply) and node.name in names


def _get_addends(node: Expr) -> tuple[Expr, ...]:
    is_sum = _is_op(node, "add") or (isinstance(node, expr.Reduction) and node.combine == "add")
    return node.operands if is_sum or isinstance(node, expr.CacheWrite) else ()


def _is_sum_of_exponentials(node: Expr) -> bool:
    terms = (term for term in list_post_order([node], _get_addends, set()) if not _get_addends(term))
    return bool(_get_addends(node)) and all(_is_op(term, "exp") for term in terms)


def _is_possibly_subnormal(node: Expr) -> bool:
    """Return whether `node` can be subnormal, which the divisors of softmax, sigmoid and the norms cannot.

    Those are sums of exponentials, sums with a nonzero constant, and square roots.
    """
    if not dtypes.is_float(node.dtype) or node.dtype == dtypes.FLOAT16:
        return False
    if isinstance(node, Literal):
        return 0 < abs(float(node.number)) < _MIN_NORMAL_FLOAT32
    if isinstance(node, expr.IndexValue) or (isinstance(node, Convert) and not dtypes.is_float(node.value.dtype)):
        return False
    addends = node.operands if _is_op(node, "add") else node.operands[2:] if _is_op(node, "fma") else ()
    has_constant_addend = any(isinstance(addend, Literal) and any(addend.data) for addend in addends)
    return not (has_constant_addend or _is_sum_of_exponentials(node) or _is_op(node, "sqrt", "round"))


def _find_sensitive_operands(node: Expr) -> Sequence[Expr]:
    """Return the operands of `node` for which the difference between a subnormal and zero matters."""
    if isinstance(node, Convert):  # a cast to an integer or to float16 gives zero for a subnormal anyway
        is_sensitive = node.dtype == dtypes.BOOL or (dtypes.is_float(node.dtype) and node.dtype != dtypes.FLOAT16)
        return node.operands if is_sensitive else ()
    operands = node.operands[_SENSITIVE_OPERANDS.get(node.name, slice(0))] if isinstance(node, Apply) else ()
    literals = (x for x in operands if isinstance(x, Literal) and dtypes.is_float(x.dtype))
    return () if any(abs(float(x.number)) >= _MIN_NORMAL_FLOAT32 for x in literals) else operands


def _is_leaky_relu(node: Expr) -> bool:
    """Return whether `node` is ``where(x < 0, slope * x, x)``, both of whose branches are tiny for a subnormal x."""
    match node:
        case Apply(_, "where", (Apply(_, "less", compared), Apply(_, "mul", factors), x)):
            return x in compared and x in factors
    return False


class SubnormalAnalysis:
    """A backward dataflow analysis, from each operand in `_SENSITIVE_OPERANDS` to every launch that feeds it.

    `exact_launches` has the `id` of each launch that must preserve subnormals.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self.exact_launches: set[int] = set()
        self._sensitive_buffers: set[Buffer] = set()
        self._visit_steps(steps)

    def _mark_buffers(self, buffers: Sequence[Buffer]) -> None:
        self._sensitive_buffers.update(x.owner for x in buffers if x.data is None and dtypes.is_float(x.dtype))

    def _visit_steps(self, steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            if isinstance(step, Launch):
                self._visit_launch(step)
            elif isinstance(step, Branch):
                self._visit_steps([*step.then_steps, *step.else_steps])
            elif isinstance(step, WhileLoop):
                self._visit_loop(step)

    def _visit_loop(self, loop: WhileLoop) -> None:
        """Visit the body of `loop` to a fixed point, following the driver's copies of states and scan outputs."""
        copies = [(x.current, source) for x in loop.states for source in (x.initial.buffer, x.updated)]
        copies += [(x.stacked, x.element) for x in loop.scan_outputs]
        previous_count = -1
        while previous_count < len(self._sensitive_buffers):
            previous_count = len(self._sensitive_buffers)
            self._visit_steps(loop.body)
            self._mark_buffers([source for target, source in copies if target.owner in self._sensitive_buffers])

    def _visit_launch(self, launch: Launch) -> None:
        stores = [leaf for leaf in expr.list_leaves(launch.kernel) if isinstance(leaf, expr.Store)]
        # A kernel without stores in the loop IR, such as a dedicated one, may write any of its arguments.
        written = [launch.arguments[x.ref.buffer] for x in stores if isinstance(x.ref.buffer, int)] or launch.arguments
        nodes = list_post_order(get_root_exprs(stores), lambda x: x.dependencies[_is_leaky_relu(x) :], set())
        operands = [x for node in nodes for x in _find_sensitive_operands(node) if _is_possibly_subnormal(x)]
        sources = {load.ref.buffer for load in expr.find_exprs(expr.Load, operands)}
        if expr.ACCUMULATORS in sources or any(buffer.owner in self._sensitive_buffers for buffer in written):
            self._mark_buffers(launch.arguments)
        elif operands:
            self._mark_buffers([launch.arguments[index] for index in sources if isinstance(index, int)])
        else:
            return
        self.exact_launches.add(id(launch))
