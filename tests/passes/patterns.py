"""The subgraph builders for random graphs. Many build the pattern of a pass or a non-matching variant."""

import itertools
import math

import numpy as np

from graphkiln.ir import Bitcast, Iota, Scan, Sort, constant, dims
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import control, views
from graphkiln.ops.activations import RELU, RELU6, Clamp
from graphkiln.ops.arithmetic import cast, equal, is_nan, maximum, minimum, where
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.normalization import LayerNorm, Softmax
from graphkiln.ops.reductions import arg_reduce, mean, reduce
from graphkiln.ops.scale import scale

PATTERNS = []


def register_pattern(weight):
    """Return a decorator that adds a subgraph builder to `PATTERNS` with the relative frequency `weight`."""

    def add_pattern(build):
        PATTERNS.extend([build] * weight)
        return build

    return add_pattern


def sample_permutation(builder, x):
    return builder.random.sample(range(x.rank), x.rank)


def apply_random_slice(builder, x, axis):
    start, stop = (builder.choose_item(None, None, 0, 1, 2, 4, -1, -2, 99, -99) for _ in range(2))
    return views.slice_axis(x, axis, start, stop, builder.choose_item(1, 1, 1, 2, 3, -1, -2))


def apply_random_view(builder, x):
    if not x.rank:
        return views.unsqueeze(x, [0])
    axis = builder.sample_axis(x) % x.rank
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    match builder.choose_item(
        "transpose", "transpose", "slice", "merge", "merge", "split", "split", "broadcast", "window", "swap"
    ):
        case "slice":
            return apply_random_slice(builder, x, axis)
        case "merge" if after:
            return views.reshape(x, (*before, size * after[0], *after[1:]))
        case "swap" if after:
            return views.reshape(x, (*before, after[0], size, *after[1:]))
        case "split" if x.rank < 5:
            factor = builder.choose_item(
                *(n for n in (1, 2, 3, *builder.symbols) if size // n * n == size != 0 or n == 1)
            )
            return views.reshape(
                x, (*before, *builder.choose_item((factor, size // factor), (size // factor, factor)), *after)
            )
        case "broadcast" if x.rank < 4:
            return broadcast_to(
                views.unsqueeze(x, [axis]), (*before, builder.choose_item(2, 3, x.shape[0]), size, *after)
            )
        case "window" if x.rank < 4 and dims.is_always_le(3, x.shape[-1]):
            return views.sliding_windows(x, [2], [builder.choose_item(1, 2)], [builder.choose_item(1, 2)])
    return views.transpose(x, sample_permutation(builder, x))


def apply_random_clamp(builder, x):
    if builder.sample_bool(0.3):
        return builder.choose_item(maximum, minimum)(x, builder.choose_item(0, 6, -1, np.nan))
    return builder.choose_item(RELU, RELU, RELU6, Clamp(-1, 1), Clamp(None, -1), Clamp(2, 1))(x)


def apply_random_arithmetic(builder, x):
    operands = [x, builder.sample_parameter(x)]
    name = builder.choose_item("add", "add", "mul", "mul", "sub", "div")
    return builder.expose_value(operands[1].apply(name, x) if builder.sample_bool(0.25) else x.apply(name, operands[1]))


@register_pattern(4)
def build_view_chain(builder):
    x = builder.sample_tensor()
    for _ in range(builder.choose_item(2, 3, 5)):
        x = builder.expose_value(
            apply_random_view(builder, x) if builder.sample_bool(0.85) else apply_random_arithmetic(builder, x)
        )
    return x


@register_pattern(1)
def build_inverse_views(builder):
    x = builder.sample_tensor()
    order = sample_permutation(builder, x)
    if builder.sample_bool(0.3):
        return views.reshape(apply_random_arithmetic(builder, views.reshape(x, [x.size])), x.shape)
    inner = apply_random_clamp(builder, apply_random_arithmetic(builder, views.transpose(x, order)))
    return views.transpose(inner, np.argsort(order) if builder.sample_bool(0.8) else order)


@register_pattern(3)
def build_slice_concat(builder):
    x = builder.sample_tensor()
    axis, step = builder.sample_axis(x), builder.choose_item(1, 1, 1, 2, -1)
    boundaries = [
        builder.choose_item(None, 0, 1),
        *sorted(builder.choose_item(1, 2, 3, 4, -1, -2) for _ in range(builder.choose_item(1, 2, 3))),
        builder.choose_item(None, 5, -1),
    ]
    operands = []
    for start, stop in itertools.pairwise(boundaries):
        piece = views.slice_axis(x, axis, *(start, stop)[:: 1 if step > 0 else -1], step)
        operands.append(
            builder.expose_value(
                piece
                if builder.sample_bool(0.85)
                else builder.choose_item(-piece, x, apply_random_slice(builder, x, axis))
            )
        )
    operands = operands[:: 1 if step > 0 else -1]
    if builder.sample_bool(0.3):
        operands[:2] = [builder.expose_value(views.concat(operands[:2], axis))]
    concatenated = views.concat(operands, axis)
    return apply_random_slice(builder, concatenated, axis) if builder.sample_bool(0.3) else concatenated


@register_pattern(4)
def build_scale_chain(builder):
    x = builder.sample_tensor()
    if builder.sample_bool(0.2):
        axis = builder.sample_axis(x)
        parameter_shape = x.shape[axis:][: builder.choose_item(1, 2)]
        x = scale(
            x,
            builder.add_input(parameter_shape),
            builder.choose_item(None, builder.add_input(parameter_shape)),
            axis,
            builder.choose_item(None, RELU, RELU6),
        )
    for _ in range(builder.choose_item(1, 2, 3, 5)):
        x = (
            apply_random_arithmetic(builder, x)
            if builder.sample_bool(0.75)
            else builder.expose_value(apply_random_clamp(builder, x))
        )
    return x


@register_pattern(2)
def build_scalar_function(builder):
    x = builder.sample_tensor()
    match builder.choose_item("unary", "unary", "power", "select", "casts", "bits"):
        case "power":
            return x.apply("pow", builder.choose_item(1, 2, 3, -1, 0.5))
        case "select":
            return where(
                builder.choose_item(x < builder.sample_parameter(x), ~(x < 0), is_nan(x), constant(True)),
                x,
                builder.sample_parameter(x),
            )
        case "casts":
            for _ in range(builder.choose_item(1, 2)):
                x = cast(
                    x, builder.choose_item("float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool")
                )
            return cast(x, builder.float_dtype)
        case "bits":
            return cast(Bitcast(np.dtype(f"i{x.dtype.itemsize}"))(x) >> (8 * x.dtype.itemsize - 4), builder.float_dtype)
    return x.apply(
        builder.choose_item("neg", "abs", "floor", "round", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "sin")
    )


@register_pattern(3)
def build_gated_activation(builder):
    x = builder.sample_tensor()
    z = x if builder.sample_bool(0.9) else -x
    match builder.choose_item("erf", "tanh", "sigmoid", "exp", "clip", "hard_sigmoid"):
        case "erf":
            inner = (
                z / builder.perturb_scalar(math.sqrt(2))
                if builder.sample_bool(0.5)
                else builder.multiply_factors(z, builder.perturb_scalar(math.sqrt(0.5)))
            )
            gate = (
                builder.build_sum(inner.apply("erf"), builder.perturb_scalar(1))
                if builder.sample_bool(0.7)
                else 1 - builder.choose_item(inner, -inner).apply("erf")
            )
            return builder.multiply_factors(x, gate, builder.perturb_scalar(0.5))
        case "tanh":
            cube = builder.choose_item([z.apply("pow", 3)], [z, z, z])
            inner = builder.multiply_factors(
                builder.build_sum(z, builder.multiply_factors(*cube, builder.perturb_scalar(0.044715))),
                builder.perturb_scalar(math.sqrt(2 / math.pi)),
            )
            return builder.multiply_factors(x, builder.build_sum(inner.apply("tanh"), builder.perturb_scalar(1)), 0.5)
        case "sigmoid":
            return builder.multiply_factors(
                x,
                (z * builder.perturb_scalar(1)).apply("sigmoid"),
                *builder.choose_item([], [builder.sample_parameter(x)]),
            )
        case "exp":
            return x / builder.build_sum((-z).apply("exp"), builder.perturb_scalar(1))
        case "clip":
            return (
                builder.multiply_factors(
                    x, Clamp(builder.perturb_scalar(0), builder.perturb_scalar(6))(z + builder.perturb_scalar(3))
                )
                / 6
            )
    return builder.multiply_factors(x, Clamp(0, 1)(z * builder.perturb_scalar(1 / 6) + builder.perturb_scalar(0.5)))


@register_pattern(3)
def build_normalization(builder):
    x = builder.sample_tensor()
    norm_axes = sorted({builder.sample_axis(x) for _ in range(builder.choose_item(1, 1, 2))})

    def sample_axes():
        return norm_axes if builder.sample_bool(0.9) else [builder.sample_axis(x)]

    if builder.sample_bool(0.25):
        weights = builder.expose_value(
            (x - reduce(x, builder.choose_item("max", "max", "max", "min"), sample_axes())).apply("exp")
        )
        return weights / reduce(weights, "add", sample_axes())
    mean_value = mean(x, sample_axes())
    centered = builder.expose_value(x - mean_value * builder.perturb_scalar(1)) if builder.sample_bool(0.7) else x
    variance = mean(
        builder.choose_item(centered * centered, centered.apply("pow", 2)), sample_axes()
    ) * builder.perturb_scalar(1) + builder.choose_item(1e-2, 1e-3)
    if builder.sample_bool(0.3):
        return centered / variance.apply("sqrt")
    inverse = builder.choose_item(1 / variance.apply("sqrt"), variance.apply("pow", builder.perturb_scalar(-0.5)))
    if builder.sample_bool(0.3):
        factor = builder.multiply_factors(inverse, builder.sample_weights())
        return builder.build_sum(
            builder.multiply_factors(x, factor), builder.sample_weights() - builder.multiply_factors(mean_value, factor)
        )
    return builder.multiply_factors(centered, inverse, builder.sample_parameter(x))


@register_pattern(1)
def build_group_norm(builder):
    x = builder.add_input(
        [
            builder.choose_item(1, 2, builder.symbols[1]),
            6,
            *builder.choose_item([16], [builder.symbols[0]], [2, builder.symbols[0]]),
        ]
    )
    groups = builder.choose_item(1, 2, 3, 6)
    grouped = views.reshape(x, (x.shape[0], groups, 6 // groups * dims.product(x.shape[2:])))
    return views.reshape(
        apply_random_arithmetic(builder, LayerNorm(builder.choose_item((2,), (2,), (1, 2)), 1e-2)(grouped)), x.shape
    )


def apply_random_rotary(builder, x):
    """Apply to `x` a decomposed rotary embedding or a non-matching variant, sampled by `builder`."""
    half = x.shape[-1] // 2
    cos, sin = (builder.add_input(x.shape[-2:]) for _ in range(2))
    interleaved = builder.sample_bool(0.3)
    first, second = (views.narrow(x, -1, n if interleaved else n * half, half, 1 + interleaved) for n in (0, 1))
    if builder.sample_bool(0.25):
        cos, sin = (builder.add_input((x.shape[-2], half)) for _ in range(2))
        parts = [
            first * cos - second * sin,
            builder.build_sum(second * cos, first * builder.choose_item(sin, sin, sin, cos)),
        ]
        return views.reshape(builder.choose_item(views.concat, views.stack)(parts, -1), x.shape)
    operands = (
        [-second, first]
        if builder.sample_bool(0.8)
        else builder.choose_item([-first, second], [second, -first], [second, first])
    )
    rotated_half = views.reshape(views.stack(operands, -1), x.shape) if interleaved else views.concat(operands, -1)
    return builder.build_sum(builder.multiply_factors(x, cos), builder.multiply_factors(rotated_half, sin))


def apply_random_mask(builder, scores):
    """Apply a bias, mask, softcap, clamp or factor, sampled by `builder`, to the attention `scores`."""
    shape = [size if builder.sample_bool(0.6) else 1 for size in scores.shape][
        builder.choose_item(0, 0, 1, scores.rank - 1) :
    ]
    fill = builder.choose_item(-np.inf, -np.inf, -1e4, -3.0)
    match builder.choose_item("bias", "additive", "select", "causal", "zeros", "factor", "product", "softcap", "clamp"):
        case "bias":
            return builder.build_sum(scores, builder.add_input(shape))
        case "additive":
            mask = broadcast_to(builder.add_input(shape, "bool"), scores.shape)
            return builder.build_sum(scores, where(mask, constant(0, builder.float_dtype), fill))
        case "select":
            mask = builder.add_input(shape, "bool")
            return where(mask, scores, fill) if builder.sample_bool(0.5) else where(mask, fill, scores)
        case "causal":
            row_indices, column_indices = (Iota(size)() for size in scores.shape[-2:])
            return where(column_indices <= views.unsqueeze(row_indices, [1]), scores, fill)
        case "product":
            return builder.multiply_factors(scores, builder.add_input(shape))
        case "softcap":
            return (scores / 4).apply("tanh") * builder.choose_item(4, 4, -4)
        case "clamp":
            return maximum(
                builder.build_sum(
                    scores, where(builder.add_input(shape, "bool"), constant(0, builder.float_dtype), fill)
                ),
                builder.choose_item(-1e4, -1),
            )
        case "zeros":
            return scores + where(
                Iota(scores.shape[-1])() >= builder.choose_item(0, 0, 1), constant(0, builder.float_dtype), fill
            )
    return scores * builder.choose_item(0.5, 3, -1)


@register_pattern(3)
def build_attention(builder):
    batch, row_count, groups, group_size, feature_count = (
        builder.choose_item(1, 2, builder.symbols[1]),
        builder.sample_dim(),
        builder.choose_item(1, 2),
        builder.choose_item(1, 2),
        builder.choose_item(2, 4),
    )
    x = builder.add_input([batch, row_count, 3])
    cache_length = builder.choose_item(0, 0, 2, builder.symbols[1])

    def project_heads(count):
        projected = matmul(x, builder.sample_weights(3, count * feature_count) * 0.5)
        projected = (
            builder.build_sum(projected, builder.sample_weights(count * feature_count))
            if builder.sample_bool(0.6)
            else projected
        )
        return views.transpose(views.reshape(projected, (batch, row_count, count, feature_count)), [0, 2, 1, 3])

    def repeat_kv_heads(new):
        new = (
            builder.expose_value(
                views.concat([builder.add_input([batch, groups, cache_length, feature_count]), new], 2)
            )
            if cache_length != 0
            else new
        )
        axis = 2 if builder.sample_bool(0.85) else 1
        repeated = views.unsqueeze(new, [axis])
        repeated = broadcast_to(repeated, (*repeated.shape[:axis], group_size, *repeated.shape[axis + 1 :]))
        return views.reshape(repeated, (batch, groups * group_size, *new.shape[2:]))

    def merge_batch_axes(v):
        return views.reshape(v, (dims.product(v.shape[:-2]), *v.shape[-2:]))

    def split_batch_axes(v):
        return views.reshape(v, (batch, groups * group_size, *v.shape[-2:]))

    query, key, value = (
        project_heads(groups * group_size),
        project_heads(groups),
        repeat_kv_heads(project_heads(groups)),
    )
    query, key = (
        (apply_random_rotary(builder, query), repeat_kv_heads(apply_random_rotary(builder, key)))
        if builder.sample_bool(0.3)
        else (query, repeat_kv_heads(key))
    )
    set_layout = builder.choose_item(merge_batch_axes, split_batch_axes, split_batch_axes)
    key = set_layout(views.move_axis(builder.choose_item(merge_batch_axes, split_batch_axes)(key), -1, -2))
    scores = builder.expose_value(
        matmul(set_layout(query * builder.choose_item(1, 0.5, -0.5)), key * builder.choose_item(1, 1, 0.7))
        / builder.choose_item(1, 2, 3)
    )
    if builder.sample_bool(0.2):
        transposed = matmul(set_layout(views.move_axis(key, -1, -2)), views.move_axis(set_layout(query), -1, -2))
        scores = views.move_axis(split_batch_axes(apply_random_mask(builder, transposed)), -1, -2)
        scores = views.flip(scores, builder.choose_item([], [], [1], [2], [3]))
    for _ in range(builder.choose_item(0, 1, 1, 2)):
        scores = builder.expose_value(
            apply_random_mask(builder, builder.choose_item(set_layout, split_batch_axes)(scores))
        )
    scores = set_layout(scores)
    if builder.sample_bool(0.1):
        scores -= reduce(scores, "max", [builder.choose_item(-1, -1, -2)])
    weights = builder.expose_value(Softmax(scores.rank - builder.choose_item(1, 1, 1, 1, 1, 2))(scores))
    if builder.sample_bool(0.4):
        weights = where(is_nan(weights), builder.perturb_scalar(0), weights)
    if builder.sample_bool(0.15):
        return matmul(
            views.move_axis(set_layout(value), -1, -2), builder.expose_value(views.move_axis(weights, -1, -2))
        )
    return views.transpose(split_batch_axes(matmul(weights, set_layout(value))), [0, 2, 1, 3])


@register_pattern(2)
def build_projections(builder):
    x = builder.sample_tensor()
    x = x if isinstance(x.shape[-1], int) else views.unsqueeze(x, [-1])
    feature_count, results = builder.choose_item(1, 3, 18), []
    for _ in range(builder.choose_item(1, 2, 3)):
        y = builder.expose_value(matmul(x, builder.sample_weights(x.shape[-1], feature_count)))
        y = (
            y + builder.sample_weights(builder.choose_item(feature_count, feature_count, 1) if feature_count > 1 else 3)
            if builder.sample_bool(0.6)
            else y
        )
        results.append(apply_random_arithmetic(builder, y) if builder.sample_bool(0.4) else y)
    builder.pool += results[1:]
    return results[0] * results[-1] if builder.sample_bool(0.3) else results[0]


@register_pattern(2)
def build_convolution(builder):
    spatial, groups = builder.choose_item(1, 2), builder.choose_item(1, 1, 2)
    channels, filters = groups * builder.choose_item(1, 3), groups * builder.choose_item(1, 2, 9)
    x = builder.add_input(
        [
            builder.choose_item(1, 2, builder.symbols[1]),
            channels,
            *(builder.choose_item(3, 6, builder.symbols[0]) for _ in range(spatial)),
        ]
    )

    def sample_per_axis(*choices):
        return [builder.choose_item(*choices) for _ in range(spatial)]

    if builder.sample_bool(0.5) or dims.collect_symbols(*x.shape[2:]):
        x = builder.expose_value(
            views.pad(x, sample_per_axis(3, 4), sample_per_axis(0, 1, 1, -1), builder.perturb_scalar(0))
        )
    weights = builder.sample_weights(filters, channels // groups, *sample_per_axis(1, 2))
    for _ in range(builder.choose_item(1, 1, 2)):
        bias = builder.choose_item(None, builder.sample_weights(filters))
        y = conv(
            x,
            weights,
            bias,
            strides=sample_per_axis(1, 2),
            before=sample_per_axis(0, 1),
            after=sample_per_axis(0, 1),
            groups=groups,
        )
        if builder.sample_bool(0.6):
            shift, factor, offset = (builder.sample_weights(filters, *[1] * spatial) for _ in range(3))
            y = builder.expose_value(builder.expose_value(y) - shift) * factor + offset
        builder.pool.append(apply_random_arithmetic(builder, y) if builder.sample_bool(0.5) else y)
    return apply_random_clamp(builder, builder.pool[-1])


@register_pattern(1)
def build_conv_with_few_filters(builder):
    groups, channels, filters = builder.choose_item((1, 40, 2), (1, 24, 3), (8, 3, 1), (9, 2, 4))
    x = builder.add_input([builder.choose_item(1, builder.symbols[1]), groups * channels, 7, builder.choose_item(7, 9)])
    before, after, strides, dilations = (
        [builder.choose_item(*n) for _ in range(2)] for n in ((0, 2), (0, 1), (1, 1, 2), (1, 2))
    )
    weights = builder.sample_weights(groups * filters, channels, 3, 3)
    return conv(x, weights, strides=strides, dilations=dilations, before=before, after=after, groups=groups)


@register_pattern(2)
def build_reduction(builder):
    x = builder.sample_tensor(builder.choose_item(builder.float_dtype, builder.float_dtype, "int64"))
    if builder.sample_bool(0.2):
        return Scan(builder.choose_item("add", "max"), builder.sample_axis(x) % x.rank)(x)
    axes = builder.choose_item(None, [], [builder.sample_axis(x)], [builder.sample_axis(x), builder.sample_axis(x)])
    return reduce(
        x,
        builder.choose_item("add", "max", "min", "add" if x.dtype == builder.float_dtype else "mul"),
        axes,
        builder.sample_bool(0.5),
    )


def sample_int64_tensor(builder):
    x = builder.sample_tensor()
    match builder.choose_item("int64", "upcast", "upcast", "iota", "arg_reduce", "sort", "mask"):
        case "upcast":
            return cast(builder.add_input(x.shape, builder.choose_item("int8", "uint8", "int16", "int32")), "int64")
        case "iota":
            return Iota(x.shape[-1])() + constant(builder.choose_item(0, x.shape[0], 2**31 - 3))
        case "arg_reduce":
            return arg_reduce(
                x, builder.choose_item("max", "min"), builder.sample_axis(x), select_last=builder.sample_bool(0.3)
            )
        case "sort":
            return Sort(x.shape[-1], builder.sample_bool(0.5))(x)
        case "mask":
            return Scan("add", x.rank - 1)(cast(x > 0, "int64"))
    return builder.sample_tensor("int64")


@register_pattern(4)
def build_integer_arithmetic(builder):
    intermediates = [x := sample_int64_tensor(builder)]
    for _ in range(builder.choose_item(1, 2, 4, 6)):
        other = builder.choose_item(
            *intermediates,
            *(constant(builder.choose_item(0, 1, -1, 3, 255, 2**16, 2**24, -(2**31), 2**31)) for _ in range(2)),
        )
        name = builder.choose_item(
            "add", "sub", "mul", "mul", "div", "rem", "max", "min", "and", "or", "xor", "abs", "neg", "where"
        )
        a, b = builder.choose_item((x, other), (x, other), (other, x))
        if name == "where":
            x = where(builder.choose_item(a < b, a <= b, equal(a, b)), x, builder.choose_item(*intermediates, 7))
        else:
            x = x.apply(name) if name in ("abs", "neg") else a.apply(name, b)
        intermediates.append(builder.expose_value(x))
    match builder.choose_item("identity", "identity", "view", "cast", "concat"):
        case "view":
            return apply_random_view(builder, x) + 1
        case "cast":
            return cast(
                cast(x, builder.choose_item("int32", "float32", "float64", "uint8")),
                builder.choose_item(builder.float_dtype, "int64", "int8"),
            )
        case "concat" if x.rank:
            return views.pad(views.concat([x, x * 2], -1), [1], [0], builder.choose_item(0, 2**40)) - 1
    return x


@register_pattern(2)
def build_gather_scatter(builder):
    x = builder.sample_tensor()
    axis = builder.sample_axis(x) % x.rank
    x = x if dims.is_never_equal(x.shape[axis], 0) else views.pad(x, [1] * x.rank, [0] * x.rank)
    size = dims.get_bounds(x.shape[axis])[0]
    if size > 0 and builder.sample_bool(0.5):
        index = constant(builder.array_rng.integers(-size, size, builder.choose_item((), (1,), (2,), (3,), (2, 1))))
    elif builder.sample_bool(0.4):
        index = apply_random_view(builder, apply_random_slice(builder, Iota(x.shape[axis])(), 0))
    else:
        index = cast(builder.add_input([builder.sample_dim()], builder.choose_item("int8", "int64")), "int64").apply(
            "rem", x.shape[axis]
        )
    gathered = gather(x, [index], axis)
    return (
        scatter(x, gathered * 2, [index], axis, builder.choose_item(None, "max"))
        if builder.sample_bool(0.3)
        else gathered
    )


@register_pattern(1)
def build_control_flow(builder):
    x, unused = builder.sample_tensor(), builder.sample_tensor()
    factor = builder.sample_parameter(x)
    if builder.sample_bool(0.25):
        count = control.extract_dim(minimum(maximum(builder.add_input([], "int64"), 0), x.shape[0]))
        return RELU(views.narrow(x, 0, 0, count) * 2 + 1)
    if builder.sample_bool(0.4):

        def build_body(guards, step, state):
            return True, [RELU(state[0] * factor + 1), where(True, state[1], x)], [step * 2]

        return builder.choose_item(*control.trace_loop(builder.choose_item(0, 2, x.shape[0]), True, [x, x], build_body))

    def build_branch(guards):
        return [RELU(x * factor + 1), unused * 2, reduce(apply_random_slice(builder, x, 0), "max", [-1])]

    *others, result = builder.random.sample(
        control.trace_if(builder.add_input([], "bool"), build_branch, build_branch), builder.choose_item(1, 2)
    )
    builder.outputs += others
    return result
