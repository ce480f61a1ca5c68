"""The subgraphs of random graphs that exercise the passes for quantized models."""

import numpy as np
from passes.patterns import apply_random_arithmetic, apply_random_clamp, apply_random_view, register_pattern

from graphkiln.ir import constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize
from graphkiln.ops.reductions import reduce


def sample_quantization(builder):
    """Return an 8-bit dtype, and a list of a scale and an optional zero point, sampled by `builder`."""
    dtype = np.dtype(builder.choose_item("uint8", "uint8", "int8"))
    zero_point = builder.choose_item([], [constant(3, dtype)], [constant(128 if dtype.kind == "u" else -128, dtype)])
    return dtype, [constant(builder.choose_item(0.03, 0.125, 0.7), FLOAT32), *zero_point]


def apply_fake_quantization(builder, x, quantization):
    dtype, parameters = quantization
    return Dequantize(FLOAT32)(builder.expose_value(Quantize(dtype)(x, *parameters)), *parameters)


def sample_quantized_weights(builder, shape, axis, dtype):
    """Return dequantized weights of `shape` and `dtype` from `builder`, scaled per tensor or usually along `axis`."""
    limits = np.iinfo(dtype)
    values = constant(builder.array_rng.integers(limits.min, limits.max, shape, endpoint=True), dtype)
    axis = axis if builder.sample_bool(0.85) else 1 - axis
    scale_shape = builder.choose_item((), (shape[axis],))
    scale = constant(builder.array_rng.uniform(0.002, 0.02, scale_shape), FLOAT32)
    zero_point = [constant(builder.array_rng.integers(100, 127, scale_shape), dtype)] if dtype == "uint8" else []
    return Dequantize(FLOAT32, Granularity(axis))(values, scale, *zero_point)


def apply_random_epilogue(builder, y):
    y = apply_random_arithmetic(builder, y) if builder.sample_bool(0.4) else y
    y = apply_random_clamp(builder, y) if builder.sample_bool(0.4) else y
    return cast(
        apply_fake_quantization(builder, y, sample_quantization(builder)) if builder.sample_bool(0.6) else y,
        builder.float_dtype,
    )


@register_pattern(1)
def build_quantized_views(builder):
    quantization = sample_quantization(builder)
    x = apply_fake_quantization(builder, cast(builder.sample_tensor(), FLOAT32), quantization)
    match builder.choose_item("view", "pad", "pool", "concat"):
        case "view":
            x = apply_random_view(builder, x)
        case "pad":
            x = views.pad(x, [1], [2], builder.perturb_scalar(0))
        case "pool":
            x = reduce(views.pad(x, [1], [0], builder.choose_item(0, -np.inf)), builder.choose_item("max", "min"), [-1])
        case "concat":
            x = views.concat([x, builder.choose_item(x, -x)], builder.sample_axis(x))
    return cast(
        apply_fake_quantization(
            builder, builder.expose_value(x), quantization if builder.sample_bool(0.8) else sample_quantization(builder)
        ),
        builder.float_dtype,
    )


@register_pattern(1)
def build_quantized_function(builder):
    x = apply_fake_quantization(builder, cast(builder.sample_tensor(), FLOAT32), sample_quantization(builder))
    for _ in range(builder.choose_item(1, 2)):
        x = apply_fake_quantization(
            builder,
            builder.expose_value(x.apply(builder.choose_item("erf", "tanh", "sigmoid"))) * builder.choose_item(1, 3, x),
            sample_quantization(builder),
        )
    return cast(x, builder.float_dtype)


@register_pattern(1)
def build_quantized_projections(builder):
    x = builder.add_input([builder.sample_dim(), builder.choose_item(1, 3, 8, 35)], FLOAT32)
    x = apply_fake_quantization(builder, x, sample_quantization(builder)) if builder.sample_bool(0.6) else x
    dtype, results = builder.choose_item("int8", "int8", "uint8"), []
    for _ in range(builder.choose_item(1, 2, 3)):
        y = matmul(x, sample_quantized_weights(builder, (x.shape[-1], builder.choose_item(1, 3, 18)), 1, dtype))
        results.append(y + cast(builder.sample_weights(y.shape[-1]), FLOAT32) if builder.sample_bool(0.6) else y)
    builder.pool += [cast(y, builder.float_dtype) for y in results[1:]]
    return apply_random_epilogue(builder, results[0])


@register_pattern(1)
def build_quantized_convolution(builder):
    channels, groups = builder.choose_item((3, 1), (4, 1), (4, 2), (5, 5))
    x = apply_fake_quantization(
        builder,
        builder.add_input(
            [builder.choose_item(1, builder.symbols[1]), channels, 4, builder.choose_item(3, 7)], FLOAT32
        ),
        sample_quantization(builder),
    )
    x = views.pad(x, [1, 0], [1, 2], builder.perturb_scalar(0)) if builder.sample_bool(0.4) else x
    shape = (groups * builder.choose_item(1, 9), channels // groups, *builder.choose_item((1, 1), (3, 3)))
    weights, padding = (
        sample_quantized_weights(builder, shape, 0, builder.choose_item("int8", "int8", "uint8")),
        [builder.choose_item(0, 1)] * 2,
    )
    return apply_random_epilogue(
        builder,
        conv(x, weights, None, strides=[builder.choose_item(1, 2), 1], before=padding, after=padding, groups=groups),
    )
