"""Conversion of the layout of a graph's inputs, and of the element types of its inputs and outputs."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Conv, DType, Graph, Input, Reindex, Value, dtypes
from graphkiln.ir.control import DynamicRank
from graphkiln.ops.arithmetic import cast, clip
from graphkiln.ops.quantization import Dequantize, Quantize
from graphkiln.ops.views import move_axis
from graphkiln.runtime.input_conversion import validate_names
from graphkiln.serialization.schema import DTYPES, NATIVE_DTYPE_NAMES

#: One value for every tensor that it applies to, or a value per tensor name.
Setting: TypeAlias = str | Mapping[str, str] | None
_Users: TypeAlias = dict[Value, list[Value]]

_CHANNEL_AXES = {"NCHW": 1, "NHWC": 3}
_IMAGE_CHANNEL_COUNTS = (1, 3, 4)
_DTYPES_BY_NAME = {name: DTYPES[name] for name in (*NATIVE_DTYPE_NAMES, "bfloat16")}


def convert_io_formats(graph: Graph, input_layout: Setting, input_type: Setting, output_type: Setting) -> Graph:
    """Return `graph` with the transposes and casts that give it `input_layout`, `input_type` and `output_type`."""
    if input_layout is None and input_type is None and output_type is None:
        return graph
    inputs, users = graph.named_inputs, graph.find_users()
    layouts = _expand_setting(
        "input_layout", input_layout, inputs, lambda x: x.rank == 4 and _infer_channel_axis(x, users)
    )
    types = _expand_type_setting("input_type", input_type, inputs, lambda x: _find_dequantize_user(x, users))
    new_inputs, replacements = [], []
    for name, old in inputs.items():
        new_axis, old_axis = _parse_layout(name, layouts[name], old, users) if name in layouts else (0, 0)
        shape = old.shape if old_axis == new_axis else move_axis(old, old_axis, new_axis).shape
        new_inputs.append(Input(name, types.get(name, old.dtype), shape)())
        converted = _convert_type(new_inputs[-1], old.dtype, _find_dequantize_user(old, users))
        replacements.append(converted if old_axis == new_axis else move_axis(converted, new_axis, old_axis))
    body = graph.map_nodes(lambda old, new: new, replacements)

    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    types = _expand_type_setting("output_type", output_type, outputs, _find_quantize_producer)
    named_results = zip(graph.output_names, body.outputs, strict=True)
    new_outputs = [_convert_type(x, types.get(name, x.dtype), _find_quantize_producer(x)) for name, x in named_results]
    return graph.replace_fields(inputs=new_inputs, outputs=new_outputs, definers=body.definers)


def _expand_setting(
    parameter: str, setting: Setting, tensors: dict[str, Value], is_applicable: Callable[[Value], object]
) -> dict[str, str]:
    """Return `setting`, the argument for `parameter`, by name. One value covers the `tensors` that `is_applicable`."""
    role = parameter.partition("_")[0]
    if isinstance(setting, str):
        if not (settings := {name: setting for name, x in tensors.items() if is_applicable(x)}):
            raise GraphkilnError(f"{parameter}={setting!r} applies to no {role}: specify one, as in NAME={setting}")
        return settings
    if not isinstance(setting, Mapping | None):
        raise GraphkilnError(f"{parameter} must be a string or a dict of strings by {role} name, got {setting!r}")
    validate_names(role, setting or (), list(tensors))
    return dict(setting or ())


def _expand_type_setting(
    parameter: str, setting: Setting, tensors: dict[str, Value], find_quantization: Callable[[Value], Value | None]
) -> dict[str, DType]:
    """Expand `setting`, the argument for `parameter`, to dtypes by name for `tensors`, using `find_quantization`.

    One value covers the float `tensors`. A float type also covers those for which `find_quantization` returns a node.
    """
    is_float = isinstance(setting, str) and dtypes.is_float(_parse_dtype(parameter, setting))
    settings = _expand_setting(
        parameter, setting, tensors, lambda x: dtypes.is_float(x.dtype) or (is_float and find_quantization(x))
    )
    return {name: _parse_dtype(parameter, type_name) for name, type_name in settings.items()}


def _parse_layout(name: str, layout: str, image: Value, users: _Users) -> tuple[int, int]:
    """Return the new and the current channel axis for `layout` of the input `image`, which has `name` and `users`.

    `layout` is ``[CURRENT:]NEW``.
    """
    *explicit_axes, new_axis = axes = [_CHANNEL_AXES.get(part) for part in str(layout).upper().split(":", 1)]
    if new_axis is None or None in axes:
        raise GraphkilnError(f"unknown layout {layout!r} for input {name!r}: expected NHWC or NCHW")
    if image.rank != 4:
        raise GraphkilnError(f"input_layout requires rank 4, but input {name!r} has rank {image.rank}")
    if (old_axis := explicit_axes[0] if explicit_axes else _infer_channel_axis(image, users)) is None:
        raise GraphkilnError(f"cannot infer the layout of input {name!r}: specify CURRENT:NEW, as in NCHW:NHWC")
    return new_axis, old_axis


def _infer_channel_axis(image: Value, users: _Users) -> int | None:
    """Return the channel axis of `image` in a convolution among its `users`, or else infer it from the shape.

    The fallback is the only axis whose dimension is 1, 3 or 4.
    """
    # For each visited tensor, the axis of `image` that corresponds to each of its axes.
    axes: dict[Value, tuple[int | None, ...]] = {image: (0, 1, 2, 3)}
    worklist = [image]
    for x in worklist:
        for user in users.get(x, ()):
            if isinstance(getattr(user.op, "contraction", user.op), Conv):
                if user.inputs[0] is x and axes[x][1] in _CHANNEL_AXES.values():
                    return axes[x][1]
            elif user not in axes and user.rank == 4 and (user.shape == x.shape or user.op.kind in ("reindex", "pad")):
                order = user.op.axes if isinstance(user.op, Reindex) else range(4)
                axes[user] = tuple(None if axis is None else axes[x][axis] for axis in order)
                worklist.append(user)
    candidates = [axis for axis in _CHANNEL_AXES.values() if image.shape[axis] in _IMAGE_CHANNEL_COUNTS]
    return candidates[0] if len(candidates) == 1 else None


def _find_dequantize_user(value: Value, users: _Users) -> Value | None:
    """Return the first per-tensor `Dequantize` among the `users` of `value`, looking through data movement."""
    worklist = [value]
    for x in worklist:
        for user in (user for user in users.get(x, ()) if user.inputs[0] is x):
            if _is_per_tensor(user, Dequantize):
                return user
            worklist += [user] * user.op.is_data_movement
    return None


def _find_quantize_producer(value: Value) -> Value | None:
    """Return the per-tensor `Quantize` that produces `value`, looking through data movement, or None."""
    while value.op.is_data_movement or isinstance(value.op, DynamicRank):
        value = value.inputs[0]
    return value if _is_per_tensor(value, Quantize) else None


def _is_per_tensor(node: Value, op_class: type[Quantize | Dequantize]) -> bool:
    return isinstance(node.op, op_class) and all(x.is_constant_foldable and x.size == 1 for x in node.inputs[1:])


def _parse_dtype(parameter: str, name: str) -> DType:
    if not isinstance(name, str) or name not in _DTYPES_BY_NAME:
        raise GraphkilnError(f"{parameter}: unknown element type {name!r}, not one of {', '.join(_DTYPES_BY_NAME)}")
    return _DTYPES_BY_NAME[name]


def _convert_type(x: Value, dtype: DType, quantization: Value | None) -> Value:
    """Convert `x` to `dtype` with rounding and saturation, or with the scale and zero point of `quantization`."""
    if isinstance(x.op, DynamicRank):
        return x.op(_convert_type(x.inputs[0], dtype, quantization))
    from_float, to_float = dtypes.is_float(x.dtype), dtypes.is_float(dtype)
    if quantization is not None and from_float != to_float:
        return (Quantize if from_float else Dequantize)(dtype)(x, *quantization.inputs[1:])
    if from_float and dtypes.is_integer(dtype):
        x = x.apply("round")
    elif dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype) and not np.can_cast(x.dtype, dtype):
        (new_min, new_max), (old_min, old_max) = dtypes.get_value_range(dtype), dtypes.get_value_range(x.dtype)
        x = clip(x, max(new_min, old_min), min(new_max, old_max))
    return cast(x, dtype)
