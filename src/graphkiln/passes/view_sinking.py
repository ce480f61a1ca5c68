"""View sinking (sink-views), which is valid because elementwise operations commute with views."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.ir import Constant, Reindex, Reshape, Value, constant, scalars
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.views import reshape, transpose
from graphkiln.passes import strided_views
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, POINTWISE_OPS, expand_rank, get_splat_value
from graphkiln.rewrite import Context, capture, match, rule

x = capture("x")


@rule(match([*scalars.TABLE, *POINTWISE_OPS]), "broadcast-last")
def sink_broadcast(root: Value) -> Value | None:
    """Compute `root` before its operands are broadcast, which keeps attention masks small."""
    if not any(isinstance(x.op, Reindex) for x in root.inputs):
        return None
    operands = tuple(map(strided_views.remove_broadcast, root.inputs))
    return None if operands == root.inputs else broadcast_to(root.op(*operands), root.shape)


@dataclass
class _ViewPropagation:
    """The propagation of one view to the leaves of an elementwise expression, each of which must absorb it."""

    context: Context
    #: Returns the view of a leaf if that is a constant or cancels another view, and otherwise None.
    rewrite_leaf: Callable[[Value], Value | None]
    node_budget: int = 2 * MAX_MATCH_DEPTH

    def rewrite_view(self, view: Value) -> Value | None:
        """Return the operand of `view` with the view moved to its leaves, or None if a leaf cannot absorb it."""
        (x,) = view.inputs
        if not isinstance(x.op, POINTWISE_OPS) or x.is_constant_foldable or x.size == 1:
            return None
        result = self._rewrite_expression(x)
        return result if result is not None and result.shape == view.shape else None

    def _rewrite_expression(self, value: Value) -> Value | None:
        self.node_budget -= 1
        if all(size == 1 for size in value.shape):
            return reshape(value, ())
        if isinstance(value.op, Constant) and get_splat_value(value) is not None:
            return constant(value.op.array.flat[0], value.dtype)
        if not isinstance(value.op, POINTWISE_OPS):
            return self.rewrite_leaf(value)
        if self.node_budget < 0 or not self.context.has_one_use(value):
            return None
        operands = []
        for operand in value.inputs:
            if (rewritten := self._rewrite_expression(operand)) is None:
                return None
            operands.append(rewritten)
        return value.op(*operands)


@rule(match(Reindex, x), "cancel-transposes")
def cancel_transposes(root: Value, x: Value, context: Context) -> Value | None:
    """Cancel the transpose `root` against inverses at the leaves of the elementwise expression `x` in `context`."""
    assert isinstance(root.op, Reindex)
    if not isinstance(x.op, POINTWISE_OPS) or (order := root.op.get_permutation(x.shape)) is None:
        return None

    def transpose_leaf(leaf: Value) -> Value | None:
        if isinstance(leaf.op, Constant):
            return transpose(expand_rank(leaf, x.rank), order)
        if isinstance(leaf.op, Reindex) and leaf.rank == x.rank:
            steps, shape = strided_views.get_axis_steps(leaf.op), [leaf.shape[axis] for axis in order]
            view = strided_views.create_view(shape, [steps[axis] for axis in order], leaf.op.starts)
            if strided_views.is_reshape(view, leaf.inputs[0].shape):
                return reshape(leaf.inputs[0], shape)
        return None

    return _ViewPropagation(context, transpose_leaf).rewrite_view(root)


@rule(match(Reshape, x), "cancel-reshapes")
def cancel_reshapes(root: Value, x: Value, context: Context) -> Value | None:
    """Cancel the reshape `root` against inverses at the leaves of the elementwise expression `x` in `context`."""

    def reshape_leaf(leaf: Value) -> Value | None:
        if isinstance(leaf.op, Reshape) and leaf.shape == x.shape and leaf.inputs[0].shape == root.shape:
            return leaf.inputs[0]
        if isinstance(leaf.op, Constant) and isinstance(broadcast := broadcast_to(leaf, x.shape).op, Reindex):
            view = strided_views.fold_output_reshape(broadcast, root.shape)
            return view(leaf) if view else None
        return None

    return _ViewPropagation(context, reshape_leaf).rewrite_view(root)


RULES = (sink_broadcast, cancel_transposes, cancel_reshapes)
