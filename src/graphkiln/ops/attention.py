"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphkiln.ir import Composite, Elementwise, MatMul, Value
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.arithmetic import cast, equal, is_finite, is_nan, maximum, upcast, where
from graphkiln.ops.normalization import Softmax
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import move_axis

#: A bias up to this masks its key: minus infinity, or the minimum float32, which exporters use instead.
MASKING_BIAS_THRESHOLD = -1e37


class AttentionStages(NamedTuple):
    """The intermediate tensors from scores to weights. One that no output depends on is not computed."""

    scaled: Value
    capped: Value
    biased: Value
    weights: Value


@dataclass(frozen=True)
class Attention(Composite, kind="attention"):
    """The attention ``softmax(query @ key.T * scale + bias) @ value``, whose kernel never stores all scores.

    The operands are query ``(..., m, d)``, key ``(..., n, d)``, value ``(..., n, e)`` and optionally a bias
    ``(..., m, n)``, which also carries additive masks. Their leading axes broadcast as in `Elementwise`, so
    grouped-query attention has a query ``(batch, groups, heads, m, d)`` and a key ``(batch, groups, 1, n, d)``.
    A mask may follow the bias. Where a bool mask is false, the score is the bias alone, even if the product is NaN.
    A float mask multiplies the product instead.

    A masked key never affects the result: a bias up to `MASKING_BIAS_THRESHOLD` acts like a false mask, and a value
    whose weight is exactly 0 is omitted from the sum, even if it is infinite or NaN.
    """

    scale: float
    #: Whether a row whose softmax is NaN, such as a fully masked one, gets zero weights.
    zero_nan_rows: bool = False
    #: Whether the kernel may multiply in 16 bits, as with ``precision="half"``, regardless of the model's precision.
    allow_half: bool = field(default=False, repr=False, metadata={"wire_name": "half"})
    #: If set, the scaled product is replaced by ``softcap * tanh(product)``.
    softcap: float | None = field(default=None, repr=False, metadata={"wire_name": "cap"})
    #: The lower bound to which the biased scores are clamped.
    min_score: float | None = field(default=None, repr=False, metadata={"wire_name": "lowest"})
    #: Whether a row whose scores are all minus infinity gets zero weights. Any other NaN is kept.
    zero_masked_rows: bool = field(default=False, repr=False)

    def build_stages(self, inputs: Sequence[Value]) -> AttentionStages:
        """Build the scores and the weights for the operands `inputs`, in their compute dtype."""
        query, key, *bias = map(upcast, (*inputs[:2], *inputs[3:]))
        scaled = MatMul()(query, move_axis(key, -1, -2)) * self.scale
        capped = scaled if self.softcap is None else scaled.apply("tanh") * self.softcap
        biased = _add_bias(capped, *bias) if bias else capped
        scores = biased if self.min_score is None else maximum(biased, self.min_score)
        weights = Softmax(scores.rank - 1)(scores)
        if self.zero_masked_rows:
            weights = where(equal(reduce(scores, "max", [-1]), -math.inf), 0, weights)
        if self.zero_nan_rows:
            weights = where(is_nan(weights), 0, weights)
        return AttentionStages(scaled, capped, biased, weights)

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        return cast(_sum_weighted_values(self.build_stages(inputs).weights, upcast(inputs[2])), inputs[0].dtype)


def _add_bias(scores: Value, bias: Value, mask: Value | None = None) -> Value:
    """Return `scores` with `bias` and `mask` applied as `Attention` defines them."""
    weighted = Elementwise("mul")(scores, mask) if mask and mask.dtype != BOOL else scores
    biased = Elementwise("add")(weighted, bias)
    biased = Elementwise("where")(bias <= MASKING_BIAS_THRESHOLD, bias, biased)
    if mask and mask.dtype == BOOL:
        biased = Elementwise("where")(mask, biased, bias)
    return ensure_shape(biased, (*biased.shape[:-2], *scores.shape[-2:]))


def _sum_weighted_values(weights: Value, value: Value) -> Value:
    """Return the matmul of the non-negative `weights` and `value`, without the terms whose weight is 0."""
    total = MatMul()(weights, where(is_finite(value), value, 0))
    for infinity in (math.inf, -math.inf):  # NaN counts as both infinities, whose sum is NaN
        is_present = cast(equal(value, infinity) | is_nan(value), value.dtype)
        total = where(MatMul()(weights, is_present) > 0, total + infinity, total)
    return total
