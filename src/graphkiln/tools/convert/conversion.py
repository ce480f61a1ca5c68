"""The conversion pipeline: import, optimize, write, and verify the file before it replaces the output."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphkiln.compiler import import_source
from graphkiln.errors import GraphkilnError
from graphkiln.frontends import ImportedModel
from graphkiln.ir import Graph, Input, Result
from graphkiln.ir.graph import list_all_nodes
from graphkiln.loader import load
from graphkiln.options import CompileOptions, Shapes
from graphkiln.passes import optimize
from graphkiln.rewrite import Rule
from graphkiln.serialization.writer import write_model
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import atomic
from graphkiln.tools.common.arguments import check_non_negative, list_model_files, resolve_model_path
from graphkiln.tools.common.bisection.kernels import find_faulty_kernel
from graphkiln.tools.common.bisection.passes import find_faulty_pass
from graphkiln.tools.common.comparison import Difference
from graphkiln.tools.common.reference import Reference
from graphkiln.tools.common.tensor_files import Tensors, read_feed
from graphkiln.tools.common.tensor_summary import TensorSummary, summarize_graph_io
from graphkiln.tools.common.tolerances import FLOAT16_TOLERANCE, MIN_FAULT_ERROR, choose_fault_threshold
from graphkiln.tools.convert.io_formats import Setting, convert_io_formats
from graphkiln.tools.convert.weights import demote_weights
from graphkiln.tools.made_up_inputs import make_up_inputs


@dataclass(frozen=True)
class ModelStats:
    """The file size and the operation counts of a model."""

    #: The total size of the model's files.
    bytes: int
    #: By operation kind, the number of nodes that depend on the inputs.
    operations: dict[str, int]


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`, whose field names are the keys of `convert --json`."""

    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    before: ModelStats
    after: ModelStats
    #: The comparison of each output with that of the unoptimized graph; None if `check` is false.
    differences: list[Difference] | None


@ensure_large_stack
def convert(
    source: str | Path,
    output: str | Path,
    *,
    weights: str | None = None,
    input_layout: Setting = None,
    input_type: Setting = None,
    output_type: Setting = None,
    check: bool = True,
    inputs: Tensors | None = None,
    tolerance: float | None = None,
    shapes: Shapes | None = None,
    keep: Sequence[str] = (),
    disable: Sequence[str] = (),
    rules: Sequence[Rule] = (),
    signature: str | None = None,
) -> Conversion:
    """Optimize the model `source`, write it to the .kiln file `output`, and verify it on `inputs` if `check` is set.

    A failure preserves an existing file.

    Args:
        weights: "fp16" stores float32 weight matrices in 16 bits.
        input_layout: "NHWC" or "NCHW", as one value or as a dict by input name.
        input_type, output_type: an element type, as one value or as a dict by tensor name.
        check: whether to compare the file's outputs with those of the unoptimized graph.
        inputs, tolerance: the inputs for the check, synthetic by default, and its maximum relative error.
        shapes, keep, disable, rules, signature: as for `graphkiln.load`. `shapes` are in the layout of `source`.
    """
    if weights not in (None, "fp16"):
        raise GraphkilnError(f"weights must be 'fp16' or None, got {weights!r}")
    if not isinstance(output, str | os.PathLike):
        raise GraphkilnError(f"output must be a path, got {type(output).__name__}")
    if not check and (inputs, tolerance) != (None, None):
        raise GraphkilnError("inputs and tolerance require check=True, got check=False (--no-check)")
    check_non_negative("tolerance", tolerance)
    options = CompileOptions(shapes=shapes, keep=keep, disable=disable, signature=signature, rules=rules)
    source, output = resolve_model_path(source), Path(output)
    with atomic.replace_kiln_file(output) as temporary_path:
        imported = import_source(source, options)
        graph = convert_io_formats(imported.graph, input_layout, input_type, output_type)
        imported = dataclasses.replace(imported, graph=graph)
        files = list_model_files(source, imported.external_files)
        atomic.check_output_path(files, output)
        optimized = optimize(graph, options.disable, options.rules)[0]
        result = demote_weights(optimized) if weights else optimized
        write_model(result, temporary_path, metadata=imported.metadata)
        differences = _verify_file(temporary_path, imported, options, inputs, tolerance, weights) if check else None
        before, after = _compute_stats(graph, files), _compute_stats(result, [temporary_path])
    return Conversion(*summarize_graph_io(result), before, after, differences)


def _compute_stats(graph: Graph, files: Iterable[Path]) -> ModelStats:
    variable_nodes = (node for node in list_all_nodes(graph) if not node.is_constant_foldable)
    kinds = Counter(node.op.kind for node in variable_nodes if not isinstance(node.op, Input | Result))
    return ModelStats(sum(file.stat().st_size for file in files), dict(kinds.most_common()))


def _verify_file(
    path: Path,
    imported: ImportedModel,
    options: CompileOptions,
    inputs: Tensors | None,
    tolerance: float | None,
    weights: str | None,
) -> list[Difference]:
    """Verify the file `path`, with `options` and `weights`, against `imported` on `inputs` within `tolerance`.

    Compare the .kiln file with the interpreter, and raise with the cause if they differ.

    `inputs`, `tolerance` and `weights` are the arguments of `convert`.
    """
    model = load(path)
    feed = make_up_inputs(model, own_past=True) if inputs is None else read_feed(inputs, model)
    actual = load(path).run(feed)  # reloaded, because random operators depend on the number of earlier runs
    reference = Reference(imported.graph, feed)
    file_reference = Reference(imported.graph, feed, "half") if weights else reference
    min_output_tolerance = FLOAT16_TOLERANCE if weights else MIN_FAULT_ERROR
    differences = file_reference.compare_outputs(actual, None, tolerance, min_output_tolerance)
    mismatch = next((difference for difference in differences if not difference.matches), None)
    min_tolerance = choose_fault_threshold(tolerance, MIN_FAULT_ERROR)
    # The tolerance for fp16 weights or for quantization must not mask a faulty pass.
    is_relaxed = any((x.tolerance or 0.0) > max(reference.tolerances[x.name], min_tolerance) for x in differences)
    if mismatch is None and not is_relaxed:
        return differences
    cause: object = find_faulty_pass(imported, reference, options, min_tolerance)
    if mismatch and not cause:
        cause = find_faulty_kernel(imported, feed, options, mismatch.tolerance, min_tolerance)
        cause = cause or f"{'with fp16 weights, ' if weights else ''}output {mismatch.name!r} {mismatch}"
    if cause:
        raise GraphkilnError(f"verification failed, so no file was written: {cause}")
    return differences
