"""Fusion of rotary position embeddings (recognize-rotary)."""

from graphkiln.ir import Concat, Reshape, Value, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.rotary import Rotary
from graphkiln.ops.views import narrow, reshape
from graphkiln.passes.expressions import match_affine_op
from graphkiln.passes.strided_views import append_unit_axis, collapse_views, get_axis_steps, merge_adjacent_views
from graphkiln.rewrite import capture, match, rule, single_use

x, a, b, cos, sin = map(capture, ("x", "a", "b", "cos", "sin"))
_ROTATED = single_use(capture("rotated", match([Concat, Reshape])))
_FIRST_HALF, _SECOND_HALF = single_use(capture("first", a * cos - b * sin)), single_use(b * cos + a * sin)


def _get_access_pattern(value: Value) -> tuple[Value, object]:
    """Return the tensor that `value` is a view of, and a key for the elements read, ignoring unit axes."""
    source, view = collapse_views(value)
    return source, (view.starts, [axis for axis in zip(view.shape, get_axis_steps(view), strict=True) if axis[0] != 1])


def _match_rotate_half(rotated: Value, x: Value) -> Rotary | None:
    """Return the `Rotary` operation for which `rotated` is `x` with each pair (a, b) replaced by (-b, a), or None.

    This compares access patterns, because view simplification turns the slices of a view into views of its source.
    """
    length = x.shape[-1]
    if rotated.shape != x.shape or not isinstance(length, int) or length % 2 or length < 2:
        return None
    is_interleaved = isinstance(rotated.op, Reshape)
    concat = rotated.inputs[0] if is_interleaved else rotated
    if concat.op != Concat(concat.rank - 1) or len(concat.inputs) != 2:
        return None
    if any(operand.shape[-1] != (1 if is_interleaved else length // 2) for operand in concat.inputs):
        return None
    negated, first = concat.inputs
    while isinstance(negated.op, Reshape):
        negated = negated.inputs[0]
    if not (affine := match_affine_op(negated)) or (affine.slope, affine.intercept) != (-1, 0):
        return None
    starts, stride = ((0, 1), 2) if is_interleaved else ((0, length // 2), 1)
    expected = [_get_access_pattern(narrow(x, -1, start, length // 2, stride)) for start in starts]
    actual = [_get_access_pattern(first), _get_access_pattern(affine.base)]
    return Rotary(is_interleaved) if actual == expected else None


@rule(single_use(x * cos) + single_use(_ROTATED * sin), "recognize")
def fuse_rotary(root: Value, x: Value, cos: Value, rotated: Value, sin: Value) -> Value | None:
    """Fuse `root`, which is `x` * `cos` + `rotated` * `sin`, into a `Rotary` node.

    `Rotary` does the same arithmetic for any values of `cos` and `sin`.
    """
    if not dtypes.is_float(root.dtype) or x.shape != root.shape or not x.rank:
        return None
    op = _match_rotate_half(rotated, x)
    return op(x, cos, sin) if op else None


def _build_rotary(x: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Build the rotary embedding of `x` from `cos` and `sin`, pairing adjacent elements if `is_interleaved`.

    The tables have one entry per pair of elements.
    """

    def repeat_table(table: Value) -> Value:
        *batch, length = table.shape
        single, double = ((length, 1), (length, 2)) if is_interleaved else ((1, length), (2, length))
        return reshape(broadcast_to(reshape(table, (*batch, *single)), (*batch, *double)), (*batch, 2 * length))

    return Rotary(is_interleaved)(x, repeat_table(cos), repeat_table(sin))


def _is_pairwise_rotation(concat: Value, first: Value, a: Value, b: Value, cos: Value, sin: Value) -> bool:
    """Return whether `concat` is on the last axis and `first` rotates `a` and `b` by per-pair `cos` and `sin`."""
    if concat.op != Concat(concat.rank - 1) or not dtypes.is_float(a.dtype):
        return False
    return a.rank > 0 and a.shape[-1:] == cos.shape[-1:] == sin.shape[-1:] and a.shape == b.shape == first.shape


@rule(match(Concat, _FIRST_HALF, _SECOND_HALF), "recognize-by-halves")
def fuse_split_rotary(root: Value, first: Value, a: Value, b: Value, cos: Value, sin: Value) -> Value | None:
    """Fuse `root`, the concatenation of the halves `a` and `b` rotated by `cos` and `sin`, starting with `first`.

    This is the form in the ONNX specification.
    """
    x = merge_adjacent_views(a, b, root.rank - 1) if _is_pairwise_rotation(root, first, a, b, cos, sin) else None
    return x and _build_rotary(x, cos, sin, is_interleaved=False)


_STACKED_HALVES = [single_use(match(Reshape, half)) for half in (_FIRST_HALF, _SECOND_HALF)]


@rule(match(Concat, *_STACKED_HALVES), "recognize-by-neighbours")
def fuse_interleaved_rotary(root: Value, first: Value, a: Value, b: Value, cos: Value, sin: Value) -> Value | None:
    """Fuse `root`, the stack of the components `a` and `b` rotated by `cos` and `sin`, starting with `first`.

    This form is a decomposed complex multiplication.
    """
    if not _is_pairwise_rotation(root, first, a, b, cos, sin) or any(x.shape != (*a.shape, 1) for x in root.inputs):
        return None
    if (pairs := merge_adjacent_views(append_unit_axis(a), append_unit_axis(b), a.rank)) is None:
        return None
    x = reshape(pairs, (*a.shape[:-1], 2 * a.shape[-1]))
    return reshape(_build_rotary(x, cos, sin, is_interleaved=True), root.shape)


RULES = (fuse_rotary, fuse_split_rotary, fuse_interleaved_rotary)
