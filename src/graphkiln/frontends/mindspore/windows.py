"""MindSpore's sliding window attributes: kernel size, strides, dilations and padding."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.errors import ShapeError
from graphkiln.frontends.mindspore.conversions import Item, parse_enum_attribute
from graphkiln.ir import Dim, Value
from graphkiln.ops.pooling import Window


def expand_ints(values: Sequence[int], rank: int, name: str) -> tuple[int, ...]:
    """Return one element of `values` for each of `rank` spatial axes. `name` identifies the attribute in errors.

    A file may store a single value for all axes, or include the batch and channel axes.
    """
    if len(values) not in (1, rank, rank + 2):
        raise ShapeError(f"{name} must have 1, {rank} or {rank + 2} values, got {list(values)}")
    return tuple(values) * rank if len(values) == 1 else tuple(values[-rank:])


def create_pad_pairs(padding: Sequence[int], rank: int) -> list[int]:
    """Convert the symmetric `padding` of `rank` spatial axes to the `pads` of `create_window`."""
    return [amount for amount in expand_ints(padding, rank, "padding") for _ in range(2)]


def parse_pad_mode(pad_mode: Item) -> str:
    """Return "pad", "same" or "valid" for the attribute `pad_mode`."""
    return parse_enum_attribute("pad_mode", pad_mode, ("pad", "same", "valid"))


def create_window(
    x: Value,
    kernel_shape: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int] = (1,),
    pad_mode: Item = "valid",
    pads: Sequence[int] = (),
) -> Window:
    """Return a sliding window of `kernel_shape` over `x`, with `strides`, `dilations`, `pad_mode` and `pads`.

    `pads` holds a (before, after) pair per axis, and applies only if `pad_mode` is "pad".
    """
    rank, mode = x.rank - 2, parse_pad_mode(pad_mode)
    if rank < 1 or len(kernel_shape) != rank or (mode == "pad" and len(pads) not in (0, 2 * rank)):
        raise ShapeError(f"kernel shape {kernel_shape} and pads={pads} do not match an input of rank {x.rank}")
    strides, dilations = expand_ints(strides, rank, "strides"), expand_ints(dilations, rank, "dilations")
    window = Window(tuple(kernel_shape), strides, dilations, (0,) * rank, (0,) * rank)
    if mode == "same":
        return window.apply_same_padding(x.shape[2:])
    return replace(window, before=tuple(pads[::2]), after=tuple(pads[1::2])) if mode == "pad" and pads else window
