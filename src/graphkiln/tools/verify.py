"""The `verify` tool: a comparison of a compiled model's outputs with a reference, and a search for the root cause."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from graphkiln import frontends
from graphkiln.compiler import import_source
from graphkiln.errors import GraphkilnError
from graphkiln.loader import load
from graphkiln.options import CompileOptions
from graphkiln.rewrite import Rule
from graphkiln.runtime import TensorInfo
from graphkiln.runtime.input_conversion import convert_to_array, validate_names
from graphkiln.threads import ensure_large_stack
from graphkiln.tools.common import arguments, tolerances
from graphkiln.tools.common.baseline_runtimes import describe_failure, load_baseline
from graphkiln.tools.common.bisection.kernels import find_faulty_kernel
from graphkiln.tools.common.bisection.passes import find_faulty_pass
from graphkiln.tools.common.bisection.root_cause import RootCause, get_original_names
from graphkiln.tools.common.comparison import Difference, measure_distance
from graphkiln.tools.common.reference import Arrays, Reference
from graphkiln.tools.common.tensor_files import Tensors, read_feed, read_tensors
from graphkiln.tools.common.tensor_summary import TensorSummary, summarize_tensors
from graphkiln.tools.made_up_inputs import make_up_inputs

_NO_LOCAL_FAULT = "no single rewrite or kernel differs by more than a rounding error"


@dataclass(frozen=True)
class Verification:
    """The result of `verify`, whose field names are the keys of `verify --json`."""

    passed: bool
    #: "interpreter", "expected" or the name of a baseline runtime.
    reference: str
    #: The maximum of the outputs' tolerances.
    tolerance: float
    inputs: list[TensorSummary]
    outputs: list[Difference]
    culprit: RootCause | None = None
    #: A sentence that describes the cause of a mismatch or of a raised tolerance.
    explanation: str | None = None


@ensure_large_stack
def verify(
    source: str | Path,
    inputs: Tensors | None = None,
    expect: Tensors | None = None,
    against: str | None = None,
    tolerance: float | None = None,
    rules: Sequence[Rule] = (),
    **options: Unpack[arguments.LoadOptions],
) -> Verification:
    """Compare `source`, with `rules` and `options`, on `inputs` with `expect` or `against`, within `tolerance`.

    The reference is the expected outputs `expect`, the baseline runtime `against`, or else the interpreter.

    `inputs` default to synthetic inputs. `tolerance` overrides the maximum relative error of every output. `rules` and
    `options` are those of `graphkiln.load`.
    """
    if expect is not None and against is not None:
        raise GraphkilnError(f"expect and against={against!r} are mutually exclusive")
    if expect is not None and inputs is None:
        raise GraphkilnError("expect (--expect) requires inputs (--input), got inputs=None")
    arguments.check_non_negative("tolerance", tolerance)
    source = arguments.resolve_model_path(source)
    compile_options = arguments.create_compile_options(options, rules=rules)
    if against is not None:
        arguments.check_baseline(against, compile_options.signature)
    model = load(source, rules=rules, **options)
    if inputs is None:
        feed = make_up_inputs(model, own_past=True)
        model = load(source, rules=rules, **options)  # random operators depend on the number of earlier runs
    else:
        feed = read_feed(inputs, model)
    actual = model.run(feed)
    imported = import_source(source, compile_options)
    reference = Reference(imported.graph, feed, compile_options.precision)
    expected = None
    if expect is not None:
        expected = _read_expected_outputs(expect, actual, imported.graph.output_names)
    elif against is not None:
        expected = _run_baseline(against, source, feed, actual, model.threads, compile_options.signature)
    differences = reference.compare_outputs(actual, expected, tolerance)
    threads = model.threads
    diagnosis = _Diagnosis(source, imported, reference, actual, expected, against, threads, tolerance, compile_options)
    cause, explanation = diagnosis.explain_differences(differences)
    if cause and cause.kind == "rounding" and explanation:
        explanation += "; precision 'fp32' has smaller rounding errors" * (compile_options.precision == "half")
        explanation += "; real inputs (--input) may give smaller errors than synthetic ones" * (inputs is None)
    return Verification(
        passed=cause is None and all(difference.matches for difference in differences),
        reference="expected" if expect is not None else against or "interpreter",
        tolerance=max(difference.tolerance or 0.0 for difference in differences),
        inputs=summarize_tensors(feed),
        outputs=differences,
        culprit=cause,
        explanation=explanation,
    )


def _read_expected_outputs(expect: Tensors, actual: Arrays, names: Sequence[str]) -> Arrays:
    """Read `expect` for the outputs `names`, taking the types and shapes of raw files from `actual`."""
    infos = [TensorInfo(name, actual[name].dtype, actual[name].shape) for name in names]
    expected = read_tensors(expect, infos, "output")
    if not expected:
        raise GraphkilnError(f"expect contains no tensors, got {expect!r}")
    try:
        validate_names("output", expected, list(actual))
    except GraphkilnError as error:
        raise GraphkilnError(f"{error}; --keep adds intermediate tensors") from None
    return {name: convert_to_array(f"output {name!r}", tensor) for name, tensor in expected.items()}


def _run_baseline(
    runtime: str, source: Path, feed: Arrays, names: Iterable[str], threads: int, signature: str | None = None
) -> Arrays:
    """Run `signature` of `source` on `feed` in `runtime` on `threads` threads, and return its outputs in `names`."""
    try:
        outputs = load_baseline(runtime, source, threads, signature)(feed)
    except Exception as error:  # a missing or failing runtime can raise any exception type
        raise GraphkilnError(f"baseline runtime {runtime!r} failed: {describe_failure(error)}") from error
    if not (common_outputs := {name: outputs[name] for name in names if name in outputs}):
        raise GraphkilnError(f"no output name of baseline runtime {runtime!r} matches the model's: got {list(outputs)}")
    return common_outputs


@dataclass(frozen=True)
class _Diagnosis:
    """The root cause analysis for one comparison of `actual` outputs with a reference."""

    source: Path
    imported: frontends.ImportedModel
    reference: Reference
    actual: Arrays
    #: None if the reference is the interpreter.
    expected: Arrays | None
    baseline: str | None
    threads: int
    tolerance: float | None
    options: CompileOptions

    def explain_differences(self, differences: Sequence[Difference]) -> tuple[RootCause | None, str | None]:
        """Return the root cause of `differences` and its description. There may be one even if all of them match."""
        mismatches = [difference for difference in differences if not difference.matches]
        if not mismatches:
            return self._check_amplified_outputs(differences)
        if self.expected is not None:
            if all(difference.name in self.reference.random_outputs for difference in mismatches):
                return self._explain_random_output(mismatches[0])
            mismatches = [x for x in mismatches if x.name not in self.reference.random_outputs]
            if all(map(self._is_shared_by_interpreter, mismatches)):
                cause = self._find_baseline_mismatch()
                description = cause or "the reference is inaccurate, or interprets the model differently"
                agreement = "the interpreter on the unoptimized graph agrees with the compiled model"
                return cause, f"{agreement}, so no pass or kernel is the cause: {description}"
        cause = self._find_compiler_cause(tolerances.FLOAT32_TOLERANCE)
        if cause and cause.kind != "rounding":
            return cause, str(cause)
        sentences = [self._describe_amplification(mismatches), str(cause or _NO_LOCAL_FAULT)]
        return cause, "; ".join(filter(None, sentences))

    def _check_amplified_outputs(self, differences: Sequence[Difference]) -> tuple[RootCause | None, str | None]:
        """Check each rewrite and kernel if quantization raised a tolerance in `differences`, which could mask a bug."""
        amplified = [x for x in differences if (x.tolerance or 0.0) > self.reference.tolerances[x.name]]
        if self.tolerance is not None or not amplified:
            return None, None
        if (cause := self._find_compiler_cause(tolerances.MIN_FAULT_ERROR)) and cause.kind != "rounding":
            return cause, str(cause)
        return None, f"{self._describe_amplification(amplified)}; {_NO_LOCAL_FAULT}"

    def _describe_amplification(self, differences: Sequence[Difference]) -> str | None:
        """Return a sentence about the first of `differences` that quantization can explain, if there is one."""
        for difference in differences:
            if (step := self.reference.error_sources[difference.name].quantization_step) is None:
                continue
            tolerance = self.reference.measure_amplification(self.expected is not None)[difference.name]
            if tolerance > self.reference.tolerances[difference.name]:
                node, tensor = get_original_names(self.imported, step)
                return (
                    f"quantization amplifies rounding errors, starting at node {node or tensor!r}: they can explain "
                    f"a relative error of up to {tolerance:.1e} in output {difference.name!r}"
                )
        return None

    def _is_shared_by_interpreter(self, mismatch: Difference) -> bool:
        """Return whether the output of `mismatch` is far closer to the interpreter's than to the expected one."""
        assert self.expected is not None
        name = mismatch.name
        distance = measure_distance(self.actual[name], np.asarray(self.expected[name]))
        tolerance = max(mismatch.tolerance or 0.0, min(distance, 1.0) * tolerances.ROUNDING_FRACTION)
        return Difference.from_arrays(name, self.actual[name], self.reference.outputs[name], tolerance).matches

    def _explain_random_output(self, mismatch: Difference) -> tuple[RootCause, str]:
        random_node = self.reference.error_sources[mismatch.name].random_node
        assert random_node is not None
        node, tensor = get_original_names(self.imported, random_node)
        cause = RootCause("random", node or tensor, None, node, mismatch)
        advice = "compare with the interpreter, which uses the same generator, or pass inputs that disable the noise"
        return cause, f"{cause}: {advice}"

    def _find_baseline_mismatch(self) -> RootCause | None:
        """Return the first node on which the baseline runtime and the interpreter disagree, for ONNX models only."""
        from graphkiln.frontends.onnx.model_file import expose_intermediate_tensors  # noqa: PLC0415 - onnx is slow to import

        if self.baseline is None:
            return None
        try:
            with tempfile.TemporaryDirectory() as directory:
                names = expose_intermediate_tensors(self.source, instrumented_path := Path(directory, "model.onnx"))
                expected = _run_baseline(self.baseline, instrumented_path, self.reference.feed, names, self.threads)
            graph = import_source(self.source, CompileOptions(shapes=self.options.shapes, keep=names)).graph
            exposed = Reference(graph, self.reference.feed)
            actual = {name: exposed.outputs[name] for name in names if name not in exposed.random_outputs}
            differences = exposed.compare_outputs(actual, expected, self.tolerance)
        except Exception:  # another format, or either runtime rejects the copy; the mismatch is then reported alone
            return None
        nodes = {tensor: node for node, tensor in self.imported.node_outputs.items()}
        for difference in (x for x in differences if not x.matches):
            name = difference.name
            # Integer accumulators differ wherever a preceding quantization step does.
            is_quantized = exposed.error_sources[name].quantization_step is not None
            if not is_quantized or measure_distance(actual[name], expected[name]) > (difference.tolerance or 0.0):
                return RootCause("node", nodes.get(name, name), None, None, difference)
        return None

    def _find_compiler_cause(self, default_tolerance: float) -> RootCause | None:
        """Return the first pass, or else kernel, whose error exceeds the user's tolerance or `default_tolerance`."""
        imported, feed = self.imported, self.reference.feed
        min_tolerance = tolerances.choose_fault_threshold(self.tolerance, default_tolerance)
        reference = self.reference if self.options.precision == "fp32" else Reference(imported.graph, feed)
        cause = find_faulty_pass(imported, reference, self.options, min_tolerance)
        return cause or find_faulty_kernel(imported, feed, self.options, self.tolerance, min_tolerance)
