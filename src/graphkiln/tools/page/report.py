"""The data of the HTML report, and its serialization into one self-contained file."""

import dataclasses
import json
from collections import defaultdict
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any, Unpack

from graphkiln.compiler import import_source
from graphkiln.errors import GraphkilnError
from graphkiln.ir import Constant, Graph
from graphkiln.ir.graph import list_all_nodes
from graphkiln.loader import load
from graphkiln.options import CompileOptions
from graphkiln.passes import PASSES, optimize
from graphkiln.target.registry import get_host_target
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import atomic
from graphkiln.tools.common.arguments import LoadOptions, create_compile_options, list_model_files, resolve_model_path
from graphkiln.tools.common.launches import list_launches
from graphkiln.tools.common.tensor_files import Tensors, read_feed
from graphkiln.tools.common.tensor_summary import summarize_graph_io, summarize_tensors
from graphkiln.tools.made_up_inputs import make_up_inputs
from graphkiln.tools.page.drawing import Drawing
from graphkiln.tools.page.roofline import measure_roofline_peaks


@ensure_large_stack
def write_page(
    source: str | Path,
    output: str | Path,
    profile: bool = False,
    inputs: Tensors | None = None,
    **options: Unpack[LoadOptions],
) -> None:
    """Write to `output` an HTML report of `source` with `options`, with kernel timings on `inputs` if `profile`.

    The report shows the graph before and after optimization. `inputs` default to synthetic ones. `options` are those of
    `graphkiln.load`.
    """
    source, compile_options = resolve_model_path(source), create_compile_options(options)
    if inputs is not None and not profile:
        raise GraphkilnError("inputs requires profile=True, got profile=False")
    with atomic.replace_file(Path(output)) as temporary_path:
        timings = None
        if profile:
            model = load(source, **options)
            feed = make_up_inputs(model) if inputs is None else read_feed(inputs, model)
            totals = [[launch.seconds, launch.calls, launch.flops, launch.bytes] for launch in model.profile(feed)]
            peaks = measure_roofline_peaks(compile_options, model.threads)._asdict()
            timings = {"inputs": summarize_tensors(feed), "threads": model.threads, "launches": totals, "peaks": peaks}
        imported = import_source(source, compile_options)
        atomic.check_output_path(list_model_files(source, imported.external_files), Path(output))
        optimized, passes = _record_passes(imported.graph, compile_options)
        launches = list_launches(optimized, compile_options)
        input_summaries, output_summaries = summarize_graph_io(optimized)
        report = {
            "title": source.name,
            "cpu": get_host_target(compile_options.cpu).cpu,
            "precision": compile_options.precision,
            "inputs": input_summaries,
            "outputs": output_summaries,
            "before": Drawing(imported.graph).convert_to_json(),
            "after": Drawing(optimized, launches).convert_to_json(),
            "passes": passes,
            "kernels": [launch.kernel for launch in launches],
            "profile": timings,
        }
        temporary_path.write_text(_render_html(report), encoding="utf-8")


def _record_passes(graph: Graph, options: CompileOptions) -> tuple[Graph, list[dict[str, Any]]]:
    """Optimize `graph` under `options`; also return, per pass, its node counts and the nodes that each rule rewrote."""
    rewrites: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    node_counts: dict[str, int] = {}
    optimized, _ = optimize(
        graph,
        options.disable,
        observe=lambda name, result: node_counts.update({name: _count_nodes(result)}),
        on_rewrite=lambda name, rule, old, _: rewrites[name][rule.name].append(next(reversed(old.origins), "")),
    )
    return optimized, [
        {"name": x.name, "summary": x.summary, "disabled": x.name in options.disable, "rules": rewrites[x.name]}
        | {"before": previous_count, "after": node_counts[x.name]}
        for x, previous_count in zip(PASSES, [_count_nodes(graph), *node_counts.values()], strict=False)
    ]


def _count_nodes(graph: Graph) -> int:
    return sum(not isinstance(node.op, Constant) for node in list_all_nodes(graph))


def _render_html(report: dict[str, Any]) -> str:
    """Return the HTML document with `report`, the style sheet and the script inlined."""
    directory = resources.files(__package__)
    html, css, js = (directory.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js"))
    # With "<" escaped, no name can close the element that holds the data. The script puts names in text nodes only.
    data = json.dumps(report, separators=(",", ":"), default=dataclasses.asdict).replace("<", r"\u003c")
    return Template(html).substitute(css=css, js=js, data=data)
