"""Listings of the documented interface: the command line, JSON results, Python names and C names."""

import dataclasses
import enum
import inspect
import pkgutil
import re
import tempfile
import typing
from pathlib import Path

import typer
from interface.formatting import format_fields, format_signature, format_type, format_value

import graphkiln
from graphkiln.cli import app
from graphkiln.tools.export import export

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits.onnx"

#: For each command with --json, the function whose result it prints.
JSON_FUNCTIONS = {
    name: f"graphkiln.tools.{name}:{name}"
    for name in ("bench", "cache", "convert", "export", "inspect", "passes", "quantize", "verify")
}
#: tests/passes/test_documentation.py checks the names that passes.md lists for these modules.
_OPS_MODULES = (
    "activations arithmetic attention indexing linear normalization quantization quantized_linear reductions rotary "
    "scale views"
)
#: The documented names of each module. These paths are public, so a module that moves must stay importable here.
PYTHON_NAMES = {
    "graphkiln": " ".join(sorted(graphkiln.__all__)),
    "graphkiln.backend": "is_compatible prepare run_model run_node supports_device",
    "graphkiln.frontends": "import_model",
    "graphkiln.ir": "Conv MatMul Reduce constant format_graph",
    "graphkiln.ir.scalars": "TABLE",
    "graphkiln.ops": "",
    **{f"graphkiln.ops.{name}": "" for name in _OPS_MODULES.split()},
    "graphkiln.ops.sensitivity": "find_sensitive_values",
    "graphkiln.passes": "PASSES optimize",
    "graphkiln.ray_data": "Predictor",
    "graphkiln.rewrite": "capture match rule single_use",
    "graphkiln.rewrite.pass_manager": "",  # the name of a logger
    "graphkiln.tools.bench": "bench",
    "graphkiln.tools.cache": "cache",
    "graphkiln.tools.convert": "convert",
    "graphkiln.tools.export": "export",
    "graphkiln.tools.inspect": "assembly dump_kernel graph_after inspect",
    "graphkiln.tools.made_up_inputs": "make_up_inputs",
    "graphkiln.tools.page": "write_page",
    "graphkiln.tools.passes": "passes",
    "graphkiln.tools.quantize": "quantize",
    "graphkiln.tools.run": "run",
    "graphkiln.tools.verify": "verify",
}
_MODEL_MEMBERS = "close cpu external_files inputs kernels metadata outputs passes profile run threads trace"


def get_commands():
    """Return the root command under the name '', and each subcommand under its own."""
    root = typer.main.get_command(app)
    return {"": root, **dict(sorted(root.commands.items()))}


def list_commands():
    for name, command in get_commands().items():
        yield f"graphkiln {name}".rstrip()
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            spelling = "/".join(parameter.opts + parameter.secondary_opts) if is_option else parameter.metavar
            value = "" if not is_option or parameter.is_flag else " VALUE"
            default = "required" if parameter.required else f"= {format_value(parameter.default)}"
            yield f"  {spelling}{value}{'...' * parameter.multiple} {default}"


def get_result_type(command):
    return typing.get_type_hints(pkgutil.resolve_name(JSON_FUNCTIONS[command]))["return"]


def list_json_keys():
    for command in JSON_FUNCTIONS:
        result_type = get_result_type(command)
        yield f"{command} --json"
        lines = format_fields(result_type) if dataclasses.is_dataclass(result_type) else [format_type(result_type)]
        yield from (f"  {line}" for line in lines)


def _list_members(label, owner, names):
    for name in names:
        member = getattr(owner, name)
        yield f"{label}.{name}{format_signature(member) if inspect.isroutine(member) else ''}"


def _list_definition(path, definition):
    if not callable(definition) or definition is graphkiln.Model:  # only `load` constructs a Model
        yield path
    elif not inspect.isclass(definition):
        result_type = typing.get_type_hints(definition).get("return") if path.startswith("graphkiln.tools.") else None
        result = f" -> {result_type.__name__}" if dataclasses.is_dataclass(result_type) else ""
        yield f"{path}{format_signature(definition)}{result}"
    elif issubclass(definition, enum.Enum):
        yield f"{path}: {' '.join(f'{member.name}={member.value}' for member in definition)}"
    elif issubclass(definition, Exception):
        yield f"{path}: {' '.join(base.__name__ for base in definition.__bases__)}"
    else:
        yield f"{path}{format_signature(definition)}"
        if not path.startswith("graphkiln.ir."):
            methods = [name for name, member in vars(definition).items() if inspect.isfunction(member)]
            yield from _list_members(path, definition, sorted(name for name in methods if not name.startswith("_")))


def _format_record(label, record):
    names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
    return f"{label}: {' '.join(names)}"


def _list_model_members():
    """Yield the members of a loaded model and of the return values of its methods."""
    session = graphkiln.InferenceSession(DIGITS, threads=1)
    with session.model as model:
        feed = pkgutil.resolve_name("graphkiln.tools.made_up_inputs:make_up_inputs")(model)
        trace, (kernel_profile, *_) = model.trace(feed), model.profile(feed, 1)
        yield from _list_members("graphkiln.Model", model, _MODEL_MEMBERS.split())
        yield _format_record("Model.inputs[]", model.inputs[0])
        yield _format_record(f"Model.kernels[] {type(model.kernels[0]).__name__}", model.kernels[0])
        yield _format_record(f"Model.profile()[] {type(kernel_profile).__name__}", kernel_profile)
        yield _format_record("Model.trace()", trace)
        yield _format_record("Model.trace().events[]", trace.events[0])


def _list_rule_arguments():
    """Yield the documented members of the `root` and `context` arguments of a rule."""
    arguments = {}

    @graphkiln.rewrite.rule(graphkiln.rewrite.match([graphkiln.ir.Conv]))
    def record_arguments(root, context):
        arguments.update(root=root, context=context)

    graphkiln.load(DIGITS, threads=1, rules=[record_arguments]).close()
    yield from _list_members("rule: root", arguments["root"], ["apply", "dtype", "op", "shape"])
    yield from _list_members("rule: context", arguments["context"], ["analysis", "uses"])


def list_python_names():
    for module_name, names in PYTHON_NAMES.items():
        module = pkgutil.resolve_name(f"{module_name}:")
        yield module_name
        for name in names.split():
            yield from _list_definition(f"{module_name}.{name}", getattr(module, name))
    yield from _list_model_members()
    yield from _list_rule_arguments()


def list_c_names():
    """Yield the names of the exported files, and the header without its comments."""
    with tempfile.TemporaryDirectory() as parent_directory:
        output_directory = Path(parent_directory) / "digits"
        exported = export(DIGITS, output_directory, "x86_64-linux-gnu", "x86-64")
        header = (output_directory / "model.h").read_text()
    yield f"files: {' '.join(exported.files)}"
    yield from filter(None, map(str.rstrip, re.sub(r"/\*.*?\*/", "", header, flags=re.S).splitlines()))
