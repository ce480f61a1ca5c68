"""Fusion of decomposed normalizations (recognize-norms) and softmaxes (recognize-softmax)."""

from typing import NamedTuple

from graphkiln.ir import Cast, Dim, Reduce, Reshape, Sizes, Value, dims, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.normalization import GroupNorm, LayerNorm, RmsNorm, Softmax, log_sum_exp_shifted
from graphkiln.ops.views import reshape
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, flatten_product, get_splat_value, is_close, match_affine_op
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import get_kind, list_operand_orders
from graphkiln.rewrite.provenance import VIEW_OPS

#: Outside these limits, the per-channel statistics of `GroupNorm` would cost more than they save.
_MIN_PIXEL_COUNT, _MAX_CHANNELS_PER_GROUP = 16, 256

x = capture("x")


class _Statistic(NamedTuple):
    """The expression ``slope * reduce(operand, axes) / divisor + intercept``."""

    operand: Value
    axes: tuple[int, ...]
    slope: float
    divisor: Dim
    intercept: float

    @property
    def is_plain_reduction(self) -> bool:
        return (self.slope, self.divisor, self.intercept) == (1, 1, 0)

    @property
    def is_offset_mean(self) -> bool:
        """Whether this statistic of a sum is the mean of `operand` plus `intercept`."""
        count = dims.product(self.operand.shape[axis] for axis in self.axes)
        if self.divisor in (count, dims.maximum(count, 1)):
            return is_close(self.slope, 1, self.operand.dtype)
        return isinstance(count, int) and self.divisor == 1 and is_close(self.slope * count, 1, self.operand.dtype)

    @property
    def is_mean(self) -> bool:
        return not self.intercept and self.is_offset_mean


def _match_dim_divisor(quotient: Value) -> Dim | None:
    """Return the dimension that `quotient` divides by, including one that the model casts from a shape, or None."""
    dividend, divisor = quotient.inputs
    sizes = divisor.inputs[0].op if isinstance(divisor.op, Cast) and divisor.dtype.itemsize > 2 else divisor.op
    is_scalar = divisor.size == 1 and dividend.shape == quotient.shape
    return sizes.elements[0] if is_scalar and isinstance(sizes, Sizes) else None


def _match_statistic(value: Value, combine: str) -> _Statistic | None:
    """Match `value`, of any shape, as a `combine` reduction followed by reshapes and arithmetic with scalars."""
    slope, intercept = 1.0, 0.0
    divisor: Dim = 1
    for _ in range(MAX_MATCH_DEPTH):
        if isinstance(value.op, Reduce) and value.op.combine == combine:
            return _Statistic(value.inputs[0], value.op.resolve_axes(value.rank), slope, divisor, intercept)
        if isinstance(value.op, Reshape):
            value = value.inputs[0]
        elif get_kind(value) == "div" and (count := _match_dim_divisor(value)) is not None:
            value, divisor = value.inputs[0], divisor * count
        elif (affine := match_affine_op(value)) and (divisor == 1 or not affine.intercept):
            value, slope, intercept = affine.base, slope * affine.slope, intercept + slope * affine.intercept
        else:
            break
    return None


def _match_aligned_statistic(value: Value, combine: str, user: Value | None = None) -> _Statistic | None:
    """Match `value` as a `combine` statistic that broadcasts, in the shape of `user`, against its own operand.

    The broadcast must be along the reduced axes. Reshapes keep the element order, so only the final shape matters: that
    of `user`, by default `value`.
    """
    if not (statistic := _match_statistic(value, combine)):
        return None
    shape, reduced = (user or value).shape, Reduce(combine, statistic.axes)(statistic.operand)
    return statistic if (*[1] * (reduced.rank - len(shape)), *shape) == reduced.shape else None


def _match_reduction_axes(value: Value, combine: str, x: Value) -> tuple[int, ...] | None:
    """Return the axes over which `value` is the unscaled `combine` reduction of `x`, or None."""
    statistic = _match_aligned_statistic(value, combine)
    return statistic.axes if statistic and statistic.operand is x and statistic.is_plain_reduction else None


def _match_mean_axes(value: Value, x: Value) -> tuple[int, ...] | None:
    """Return the axes over which `value` is the mean of `x`, or None."""
    statistic = _match_aligned_statistic(value, "add")
    if statistic and statistic.operand is x and statistic.is_mean:
        return statistic.axes
    return _match_reduction_axes(value, "mean", x)


def _match_rsqrt(factor: Value, is_numerator: bool) -> Value | None:
    """Return v if multiplying by `factor`, or dividing unless `is_numerator`, divides by sqrt(v); otherwise None."""
    for _ in range(MAX_MATCH_DEPTH):
        kind = get_kind(factor)
        if kind is Reshape:
            factor = factor.inputs[0]
        elif kind == "div" and get_splat_value(factor.inputs[0]) == 1 and factor.inputs[1].shape == factor.shape:
            factor, is_numerator = factor.inputs[1], not is_numerator
        else:
            exponent = 0.5 if kind == "sqrt" else get_splat_value(factor.inputs[1]) if kind == "pow" else None
            is_rsqrt = exponent == (-0.5 if is_numerator else 0.5) and factor.inputs[0].shape == factor.shape
            return factor.inputs[0] if is_rsqrt else None
    return None


def _match_rms_factor(factor: Value, is_numerator: bool) -> tuple[Value, RmsNorm] | None:
    """Return x and the norm of x that results from multiplying by `factor`, or dividing unless `is_numerator`."""
    radicand = _match_rsqrt(factor, is_numerator)
    mean_square = radicand and _match_aligned_statistic(radicand, "add", factor)
    if not mean_square or get_kind(mean_square.operand) != "mul":
        return None
    x, other = mean_square.operand.inputs
    if x is not other or mean_square.intercept < 0 or not mean_square.is_offset_mean:
        return None
    return x, RmsNorm(mean_square.axes, mean_square.intercept)


def _is_float_view_or_cast(value: Value) -> bool:
    return isinstance(value.op, (*VIEW_OPS, Cast)) and dtypes.is_float(value.inputs[0].dtype)


def _skip_float_views_and_casts(value: Value) -> Value:
    while _is_float_view_or_cast(value):
        value = value.inputs[0]
    return value


def _rebuild_exact_mean(value: Value, x: Value, max_depth: int = MAX_MATCH_DEPTH) -> Value | None:
    """Rebuild `value`, a mean of `x` up to `max_depth` nodes deep, with "mean" reductions instead of sums.

    Return None unless `value` is a mean of the elements of `x` or of their means.
    """
    if not max_depth:
        return None
    if _is_float_view_or_cast(value):
        operand = _rebuild_exact_mean(value.inputs[0], x, max_depth - 1)
        return operand and value.op(operand)
    if not (statistic := _match_statistic(value, "add")) or not statistic.is_mean:
        return None
    operand = statistic.operand
    if operand.size != x.size or _skip_float_views_and_casts(operand) is not _skip_float_views_and_casts(x):
        operand = _rebuild_exact_mean(operand, x, max_depth - 1)
    return operand and reshape(Reduce("mean", statistic.axes)(operand), value.shape)


@rule(match("sub"), "recognize-centering")
def use_exact_mean_in_centering(root: Value) -> Value | None:
    """Make `root`, ``x - mean(x)``, exactly 0 on a constant row, even in a norm that no other rule recognizes."""
    if not dtypes.is_float(root.dtype):
        return None
    left, right = root.inputs
    if mean := _rebuild_exact_mean(right, left):
        return left - mean
    return mean - right if (mean := _rebuild_exact_mean(left, right)) else None


@rule(capture("mean_square") - capture("mean") * capture("mean"), "recognize-variance")
def use_exact_mean_in_variance(root: Value, mean_square: Value, mean: Value) -> Value | None:
    """Make `mean_square` minus `mean` squared exactly 0 on a constant row, since a negative variance has no root."""
    statistic = dtypes.is_float(root.dtype) and _match_statistic(_skip_float_views_and_casts(mean_square), "add")
    if not statistic or get_kind(square := _skip_float_views_and_casts(statistic.operand)) != "mul":
        return None
    first_moment = _rebuild_exact_mean(mean, square.inputs[0])
    second_moment = _rebuild_exact_mean(mean_square, square)
    return second_moment - first_moment * first_moment if first_moment and second_moment else None


@rule(match(["mul", "div"]), "recognize-rms-norm")
def fuse_rms_norm(root: Value, context: Context) -> Value | None:
    """Replace a tensor and its reciprocal root mean square among the factors of `root` in `context` with a norm.

    The result is an `RmsNorm` node.
    """
    product = flatten_product(root, context)
    for is_numerator, factors in ((True, product.numerators), (False, product.denominators)):
        for factor in factors:
            if (matched := _match_rms_factor(factor, is_numerator)) and matched[0] in product.numerators:
                x, norm = matched
                return product.replace_factors([x, factor], norm(x))
    return None


@rule(match(RmsNorm, x - capture("mean")), "recognize-layer-norm")
def fuse_layer_norm(root: Value, x: Value, mean: Value) -> Value | None:
    assert isinstance(root.op, RmsNorm)
    return LayerNorm(root.op.axes, root.op.epsilon)(x) if _match_mean_axes(mean, x) == root.op.axes else None


@rule(match(LayerNorm, match(Reshape, x)), "recognize-group-norm")
def fuse_group_norm(root: Value, x: Value) -> Value | None:
    """Replace the layer norm `root` over groups of channels of `x` with a group norm.

    Exporters reshape each group's channels and pixels into one axis, although they need not be contiguous in memory.
    """
    assert isinstance(root.op, LayerNorm)
    if min(x.rank, root.rank) < 3 or root.op.axes != tuple(range(2, root.rank)) or root.shape[0] != x.shape[0]:
        return None
    channels, groups = x.shape[1], root.shape[1]
    if not isinstance(channels, int) or not isinstance(groups, int) or not 0 < groups < channels or channels % groups:
        return None
    has_few_pixels = dims.is_always_le(dims.product(x.shape[2:]), _MIN_PIXEL_COUNT - 1)
    if has_few_pixels or (groups > 1 and channels > groups * _MAX_CHANNELS_PER_GROUP):
        return None
    return reshape(GroupNorm(groups, root.op.epsilon)(x), root.shape)


_SHIFT = single_use(capture("bias") - capture("scaled_mean", match("mul")))


@rule(single_use(x * capture("factor")) + _SHIFT, "recognize-distributed-layer-norm")
def fuse_distributed_layer_norm(root: Value, x: Value, factor: Value, bias: Value, scaled_mean: Value) -> Value | None:
    """Fuse `root`, which is `x` * `factor` + (`bias` - `scaled_mean`), into a layer norm.

    This is TensorFlow's form: `factor` is weight / standard deviation, and `scaled_mean` is the mean times `factor`.
    """
    if factor not in scaled_mean.inputs:
        return None
    axes = _match_mean_axes(scaled_mean.inputs[scaled_mean.inputs[0] is factor], x)
    factorizations = [(factor,), *(list_operand_orders(factor) if get_kind(factor) == "mul" else [])]
    for inverse_std, *weight in factorizations if axes else ():
        if not (matched := _match_rms_factor(inverse_std, True)) or get_kind(matched[0]) != "sub":
            continue
        centered, norm = matched
        if centered.inputs[0] is x and _match_mean_axes(centered.inputs[1], x) == axes == norm.axes:
            normalized = LayerNorm(norm.axes, norm.epsilon)(x)
            return broadcast_to((normalized * weight[0] if weight else normalized) + bias, root.shape)
    return None


def _match_shifted_exp(value: Value) -> tuple[int, ...] | None:
    """Return the axes for which `value` is ``exp(x - max(x, axes))``, or None."""
    if get_kind(value) != "exp" or get_kind(value.inputs[0]) != "sub":
        return None
    x, maximum = value.inputs[0].inputs
    return _match_reduction_axes(maximum, "max", x)


@rule(match(["mul", "div"]), "recognize-softmax")
def fuse_softmax(root: Value, context: Context) -> Value | None:
    """Replace an exponential and its sum among the factors of `root` in `context` with a softmax.

    The maximum must be subtracted. Otherwise large inputs give NaN in the model, which a softmax would not preserve.
    """
    product = flatten_product(root, context)
    for exponential in product.numerators:
        axes = _match_shifted_exp(exponential)
        for total in product.denominators:
            if axes and len(axes) == 1 and _match_reduction_axes(total, "add", exponential) == axes:
                return product.replace_factors([exponential, total], Softmax(axes[0])(exponential.inputs[0].inputs[0]))
    return None


@rule(match(Softmax, x - capture("maximum")), "drop-softmax-shift")
def remove_softmax_shift(root: Value, x: Value, maximum: Value) -> Value | None:
    """Remove the redundant subtraction of `maximum` from `x` before the softmax `root`.

    Its second use of `x` would prevent attention fusion.
    """
    assert isinstance(root.op, Softmax)
    return root.op(x) if _match_reduction_axes(maximum, "max", x) == (root.op.axis,) else None


@rule(match(Softmax, match(Reshape, x)), "unflatten-softmax")
def unflatten_softmax(root: Value, x: Value) -> Value | None:
    """Apply `root` to `x` before the flattening that ONNX's version converter adds, which prevents attention fusion."""
    if root.op != Softmax(root.rank - 1) or root.rank != 2 or x.rank <= 2 or x.shape[-1] != root.shape[-1]:
        return None
    return reshape(Softmax(x.rank - 1)(x), root.shape)


@rule(match("log", capture("total")), "recognize-log-softmax")
def stabilize_log_softmax(root: Value, total: Value) -> Value | None:
    """Compute `root`, the log of `total`, with log1p, so that a log-probability near 0 does not round to 0."""
    statistic = _match_aligned_statistic(total, "add")
    if not statistic or not statistic.is_plain_reduction or _match_shifted_exp(statistic.operand) != statistic.axes:
        return None
    return reshape(log_sum_exp_shifted(statistic.operand.inputs[0], statistic.axes), root.shape)


NORM_RULES = (
    use_exact_mean_in_centering, use_exact_mean_in_variance, fuse_rms_norm, fuse_layer_norm, fuse_group_norm,
    fuse_distributed_layer_norm,
)  # fmt: skip
SOFTMAX_RULES = (fuse_softmax, remove_softmax_shift, unflatten_softmax, stabilize_log_softmax)
