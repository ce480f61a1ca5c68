"""The generator of the tables at the end of operators.md. Run it as ``python docs/generate_operators.py``."""

import textwrap
from pathlib import Path

from onnx import defs

import graphkiln.frontends.mindspore.operators
import graphkiln.frontends.onnx.operators
import graphkiln.frontends.tflite.operators  # noqa: F401
from graphkiln.frontends.mindspore import registry as mindspore_registry
from graphkiln.frontends.onnx import registry
from graphkiln.frontends.onnx.support import is_supported
from graphkiln.frontends.tflite import registry as tflite_registry
from graphkiln.frontends.tflite.parser import BUILTIN_NAMES

PAGE_PATH = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest of this page is written by generate_operators.py. -->\n"
#: The tables show ONNX 1.24, regardless of the installed release.
OPSETS = range(7, 30)


def list_standard_operators():
    """Return a map from each operator of the default domain to the opsets in which it exists."""
    names = sorted({schema.name for schema in defs.get_all_schemas() if not schema.domain}, key=str.lower)
    opsets_by_name = {name: [opset for opset in OPSETS if defs.has(name, opset, "")] for name in names}
    return {name: opsets for name, opsets in opsets_by_name.items() if opsets}


def render_onnx_tables():
    rows, unsupported = [], []
    for name, opsets in list_standard_operators().items():
        if supported := [opset for opset in opsets if is_supported("", name, opset)]:
            operator = registry.OPERATORS.find_operator(name, "", supported[-1])
            module_name = operator and operator.function.__module__.rpartition(".")[2]
            source = f"`{module_name}.py`" if operator else "the standard's function"
            rows.append(f"| {name} | {supported[0]} | {source} |")
        else:
            unsupported.append(name)
    operator_count = len(rows) + len(unsupported)
    microsoft = registry.OPERATORS.list_names(registry.MICROSOFT)
    others = [name for name in registry.OPERATORS.list_names() if not defs.has(name)]
    return "\n".join(
        [
            "",
            "## ONNX: the default domain",
            "",
            f"Opsets {OPSETS[0]} to {OPSETS[-1]} have {operator_count} operators. {len(rows)} are supported.",
            f"The unsupported ones are {', '.join(unsupported)}.",
            "",
            "| Operator | From opset | Defined by |",
            "|---|---|---|",
            *rows,
            "",
            "## ONNX: outside the standard",
            "",
            *(f"- {name}" for name in others),
            "",
            f"## ONNX: {registry.MICROSOFT}",
            "",
            *(f"- {name}" for name in microsoft),
            "",
        ]
    )


def render_tflite_tables():
    builtins, customs = map(tflite_registry.OPERATORS.list_names, ("", tflite_registry.CUSTOM))
    others = set(BUILTIN_NAMES.values()) - {*builtins, "CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    unsupported = sorted(name for name in others if not name.startswith("STABLEHLO_"))
    paragraphs = [
        "## TFLite: the operators",
        f"{len(builtins)} builtin operators are supported: {', '.join(builtins)}.",
        f"Supported custom operators: {', '.join(customs)}.",
        f"The unsupported builtins are {', '.join(unsupported)}, and the rest of StableHLO.",
    ]
    return wrap_paragraphs(paragraphs)


def render_mindspore_tables():
    domains = {"MindIR": mindspore_registry.MINDIR, ".ms": mindspore_registry.LITE}
    sections = {title: mindspore_registry.OPERATORS.list_names(domain) for title, domain in domains.items()}
    return "".join(
        wrap_paragraphs(
            [f"## {title}: the operators", f"{len(table)} are supported: {', '.join(sorted(table, key=str.lower))}."]
        )
        for title, table in sections.items()
    )


def wrap_paragraphs(paragraphs):
    return "".join(f"\n{textwrap.fill(paragraph, 120)}\n" for paragraph in paragraphs)


#: For each format, the function that renders its sections.
RENDERERS = [render_onnx_tables, render_tflite_tables, render_mindspore_tables]


def render_page():
    prose = PAGE_PATH.read_text(encoding="utf-8").partition(MARKER)[0]
    return prose + MARKER + "".join(render_tables() for render_tables in RENDERERS)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
