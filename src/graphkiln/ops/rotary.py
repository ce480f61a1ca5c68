"""Rotary position embedding (RoPE)."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import Composite, Value, constant
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.views import concat, flip, narrow, repeat, reshape, slice_axis, unsqueeze


@dataclass(frozen=True)
class Rotary(Composite, kind="rotary"):
    """The rotation ``x * cos + rotate(x) * sin``, where ``rotate`` maps each pair ``(a, b)`` to ``(-b, a)``.

    The operands are x, and a cosine and a sine that broadcast against it. The elements of a pair are half of the last
    axis apart or, if `interleaved`, adjacent.
    """

    interleaved: bool = False

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        length = inputs[0].shape[-1]
        pairs, axis = ((length // 2, 2), -1) if self.interleaved else ((2, length // 2), -2)
        # With each pair on a separate axis, the swap is a view, so the whole rotation fuses into one loop.
        x, cos, sin = (reshape(broadcast_to(v, (*v.shape[:-1], length)), (*v.shape[:-1], *pairs)) for v in inputs)
        signs = constant([-1, 1] if self.interleaved else [[-1], [1]], x.dtype)
        result = x * cos + flip(x, [axis]) * signs * sin
        return reshape(result, (*result.shape[:-2], length))


def apply_rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotate the leading pairs of each head of `x`, adjacent if `interleaved`, by `cos` and `sin`.

    `cos` and `sin` are ``(batch, length, pair_count)``. `x` is ``(batch, heads, length, head_size)``, and `interleaved`
    is as in `Rotary`.
    """
    rotary_size, head_size = 2 * cos.shape[-1], x.shape[-1]
    prefix = upcast(ensure_shape(slice_axis(x, -1, 0, rotary_size), (*x.shape[:-1], rotary_size)))

    def expand_pairs(table: Value) -> Value:
        table = unsqueeze(cast(table, prefix.dtype), [-3])
        doubled = repeat(table, -1, 2) if interleaved else repeat(unsqueeze(table, [-2]), -2, 2)
        return reshape(doubled, (*table.shape[:-1], rotary_size))

    rotated = Rotary(interleaved)(prefix, expand_pairs(cos), expand_pairs(sin))
    rotated = cast(ensure_shape(rotated, prefix.shape), x.dtype)
    if rotary_size == head_size:
        return rotated
    return concat([rotated, narrow(x, -1, rotary_size, head_size - rotary_size)], -1)
