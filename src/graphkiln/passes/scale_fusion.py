"""Fusion of multiplications, additions and clamps into `Scale` nodes (form-scale and scale-activation)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphkiln.ir import Array, Cast, Value, constant, dtypes, try_fold_constant
from graphkiln.ops.activations import Clamp
from graphkiln.ops.scale import Scale
from graphkiln.ops.views import reshape
from graphkiln.passes.expressions import expand_rank, get_array, is_constant, is_normal, is_power_of_two
from graphkiln.passes.rounding_sensitivity import is_rounding_relaxed
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import get_kind

#: The limit on ``c * f``. ``(x - c) * f`` is exact near c, while ``x * f - c * f`` has the rounding error of ``c * f``.
_MAX_DISTRIBUTED_OFFSET = 16
#: The limit on c itself, the range of a pixel, because a small f does not prevent cancellation in a raw feature.
_MAX_INPUT_OFFSET = 256

_SCALE = single_use(capture("scale", match(Scale)))


def _is_parameter(operand: Value, result: Value) -> bool:
    """Return whether `operand` is a constant or broadcasts to a larger `result`.

    Any other tensor counts as data.
    """
    return is_constant(operand) or expand_rank(operand, result.rank).shape != result.shape


def _build_scale(x: Value, parameters: Sequence[Value], activation: Clamp | None = None) -> Value:
    """Build a `Scale` of `x` from `parameters` and `activation`.

    `parameters` holds a factor and an optional offset that broadcast against `x`.
    """
    shapes = [(*[1] * (x.rank - parameter.rank), *parameter.shape) for parameter in parameters]
    varying_axes = [[axis for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    start = min((axes[0] for axes in varying_axes if axes), default=0)
    shapes = [shape[start : axes[-1] + 1] if axes else () for shape, axes in zip(shapes, varying_axes, strict=True)]
    return Scale(start, activation)(x, *map(reshape, parameters, shapes))


@rule(capture("x") * capture("factor"), "from-product")
def convert_mul_to_scale(root: Value, x: Value, factor: Value) -> Value | None:
    """Convert `root`, which is `x` times `factor`, to a scale unless `x` is constant-foldable.

    A constant-foldable `x` is part of a weight's dequantization.
    """
    is_data = dtypes.is_float(root.dtype) and x.shape == root.shape and not x.is_constant_foldable
    return _build_scale(x, [factor]) if is_data and _is_parameter(factor, root) else None


@rule(match(["add", "sub"], _SCALE, capture("offset")), "take-offset")
def fuse_offset(root: Value, scale: Value, offset: Value) -> Value | None:
    """Fuse `root`, which adds or subtracts `offset`, into `scale` if that has no offset or activation."""
    assert isinstance(scale.op, Scale)
    if scale.op.activation or len(scale.inputs) > 2 or scale.shape != root.shape or not _is_parameter(offset, root):
        return None
    x, factor = scale.op.align_operands(scale.inputs)
    return _build_scale(x, [factor, offset if get_kind(root) == "add" else -offset])


def match_constant_scale(value: Value) -> tuple[Value, Array, Array | None] | None:
    """Return the operand, factor and optional offset of `value` if it is a `Scale` with constant parameters."""
    if not isinstance(value.op, Scale) or not all(map(is_constant, value.inputs[1:])):
        return None
    x, *parameters = value.op.align_operands(value.inputs)
    factor, *offset = (np.asarray(try_fold_constant(parameter), float) for parameter in parameters)
    return x, factor, offset[0] if offset else None


def _match_constant_affine(value: Value) -> tuple[Value, Array, Array | None] | None:
    """Match `value`, before any activation, as ``x * factor + offset`` with a constant factor and offset."""
    if (kind := get_kind(value)) in ("add", "sub") and dtypes.is_float(value.dtype):
        for is_swapped, (x, other) in enumerate((value.inputs, value.inputs[::-1])):
            if is_constant(other) and x.shape == value.shape:
                sign, offset = -1.0 if kind == "sub" else 1.0, np.asarray(get_array(other), float)
                return (x, np.array(sign), offset) if is_swapped else (x, np.array(1.0), sign * offset)
    return match_constant_scale(value)


def _is_distributable(offset: Array, inner_factor: Array, outer_factor: Array) -> bool:
    """Return whether `outer_factor` distributes over ``x * inner_factor + offset`` without harmful cancellation."""
    with np.errstate(all="ignore"):
        # With any other inner factor, the product has already been rounded at the magnitude of the offset.
        is_large_mean = is_power_of_two(inner_factor) & (abs(offset) > _MAX_INPUT_OFFSET * abs(inner_factor))
        return bool(np.all((abs(offset * outer_factor) <= _MAX_DISTRIBUTED_OFFSET) & ~is_large_mean))


@rule(match([Scale, "add", "sub"]), "merge-scales")
def merge_scales(root: Value, context: Context) -> Value | None:
    """Rewrite `root`, ``(x*a + b)*c + d``, as ``x*(a*c) + (b*c + d)`` if rounding is relaxed in `context`.

    No factor may be zero or infinite, because that would change which elements are NaN.
    """
    if not any(isinstance(x.op, Scale) for x in (root, *root.inputs)) or not (outer := _match_constant_affine(root)):
        return None
    intermediate, c, d = outer
    if not context.has_one_use(intermediate) or (isinstance(intermediate.op, Scale) and intermediate.op.activation):
        return None
    if not (inner := _match_constant_affine(intermediate)) or not is_rounding_relaxed(root, context):
        return None
    x, a, b = inner
    # The dequantization (q - zero_point) * scale is exactly 0 at the zero point, and integer kernels match this form.
    if isinstance(x.op, Cast) and not dtypes.is_float(x.inputs[0].dtype) and not isinstance(intermediate.op, Scale):
        return None
    arrays = [array for array in (a, b, c, d) if array is not None]
    if np.broadcast(*arrays).size > max(array.size for array in arrays):
        return None
    with np.errstate(all="ignore"):
        factor, scaled_offset = a * c, None if b is None else b * c
    if not is_normal(factor, x.dtype) or (b is not None and not _is_distributable(b, a, c)):
        return None
    offsets = [array for array in (scaled_offset, d) if array is not None]
    parameters = [factor, sum(offsets[1:], offsets[0])] if offsets else [factor]
    activation = root.op.activation if isinstance(root.op, Scale) else None
    return _build_scale(x, [constant(array, x.dtype) for array in parameters], activation)


@rule(match(Clamp, _SCALE), "take-activation")
def fuse_activation(root: Value, scale: Value) -> Value:
    """Fuse the clamp `root` into `scale`, even if that has an activation: two consecutive clamps compose into one."""
    assert isinstance(root.op, Clamp)
    assert isinstance(scale.op, Scale)
    activation = scale.op.activation.compose_clamp(root.op) if scale.op.activation else root.op
    return replace(scale.op, activation=activation)(*scale.inputs)


SCALE_RULES = (convert_mul_to_scale, fuse_offset, merge_scales)
ACTIVATION_RULES = (fuse_activation,)
