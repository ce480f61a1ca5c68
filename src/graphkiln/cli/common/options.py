"""The command-line arguments and options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln import hub
from graphkiln.options import PartialShape

Command = Callable[..., None]

TENSOR_METAVAR = "[NAME=]FILE"
_DIMENSION_PATTERN = r"(?:\d{1,18}|\?|None)"
_SHAPE_HELP = "Specialize an input's shape, where ? skips an axis, or a named dimension. Repeatable."
_INPUT_HELP = "An .npz, .npy, .pb or raw .bin file, or a directory of ONNX test data. Repeatable."


def _resolve_model(text: str) -> Path:
    return Path(hub.resolve_source(text))


Source = Annotated[Path, typer.Argument(metavar="MODEL", parser=_resolve_model, help="A file, or hf:OWNER/REPO/FILE.")]
KilnOutput = Annotated[Path, typer.Argument(metavar="OUT.kiln", help="The output file.")]
Inputs = Annotated[list[str], typer.Option("--input", metavar=TENSOR_METAVAR, help=_INPUT_HELP)]
OptionalInputs = Annotated[
    list[str] | None, typer.Option("--input", metavar=TENSOR_METAVAR, help=f"{_INPUT_HELP} Default: synthetic inputs.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Tolerance = Annotated[
    float | None, typer.Option(metavar="E", help="The maximum relative error. Default: by the model's element types.")
]

#: By parameter of `graphkiln.load`: the flag, metavar, type, default value and help text.
_LOAD_OPTIONS = {
    "precision": ("--precision", "NAME", str, "fp32", "fp32, or half for 16-bit GEMM operands."),
    "threads": ("--threads", "N", int | None, None, "The thread count. Default: the available cores."),
    "shapes": ("--shape", "NAME=1,3,224,224", list[str] | None, None, _SHAPE_HELP),
    "keep": ("--keep", "TENSOR", list[str] | None, None, "Add an intermediate tensor to the outputs. Repeatable."),
    "disable": ("--disable", "PASS,...", list[str] | None, None, "Skip these passes. Repeatable."),
    "cpu": ("--cpu", "NAME", str | None, None, "An LLVM CPU name such as haswell. Default: the host CPU."),
    "signature": ("--signature", "NAME", str | None, None, "The signature of a TFLite model to run."),
}


def add_load_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the options of `graphkiln.load`, except `excluded_names`, to a command.

    The command receives their parsed values in `**options`. Typer derives the flags from a function's signature, so
    the wrapper's signature lists each option.
    """

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def call_command(shapes: list[str] | None, keep: list[str] | None, disable: list[str] | None, **x: Any) -> None:
            command(shapes=dict(map(_parse_shape, shapes or ())), keep=keep or (), disable=split_names(disable), **x)

        *parameters, _ = inspect.signature(command).parameters.values()
        names = (name for name in _LOAD_OPTIONS if name not in excluded_names)
        parameters += (_create_parameter(name, *_LOAD_OPTIONS[name]) for name in names)
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return call_command

    return decorate_command


def _create_parameter(name: str, flag: str, metavar: str, hint: Any, default: Any, help_text: str) -> inspect.Parameter:
    option = typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel="Compilation")
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[hint, option])


def split_names(values: list[str] | None) -> list[str]:
    """Return the comma-separated names in the `values` of a repeatable option."""
    return [name.strip() for names in values or () for name in names.split(",") if name.strip()]


def _parse_shape(text: str) -> tuple[str, PartialShape]:
    match = re.fullmatch(rf"(.+)=({_DIMENSION_PATTERN}(?:,{_DIMENSION_PATTERN})*)?", text, re.DOTALL)
    if match is None:
        raise typer.BadParameter(f"expected the form NAME=1,3,224,224, got '{text}'", param_hint="--shape")
    dimensions = match[2].split(",") if match[2] else []
    return match[1], tuple(int(dimension) if dimension.isdecimal() else None for dimension in dimensions)
