"""Reference outputs for a compiled model, from the NumPy interpreter on the unoptimized graph."""

import contextlib
import functools
from collections.abc import Mapping

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, Graph, interpret_graph
from graphkiln.runtime import TensorInfo
from graphkiln.runtime.input_conversion import convert_feed
from graphkiln.tools.common.comparison import Difference, compare_tensors
from graphkiln.tools.common.tolerances import PerturbingInterpreter, analyze_error_sources, compute_amplified_tolerance

Arrays = Mapping[str, Array]


class Reference:
    """The interpreter's outputs of `graph` for `feed`, and the tolerance of each for rounding in `precision`."""

    def __init__(self, graph: Graph, feed: Arrays, precision: str = "fp32") -> None:
        self.graph, self.feed = graph, feed
        self._sources_by_node = analyze_error_sources(graph, precision)
        outputs = zip(graph.output_names, graph.outputs, strict=True)
        self.error_sources = {name: self._sources_by_node[node] for name, node in outputs}
        #: By output name, before any amplification by a quantization step.
        self.tolerances = {name: sources.tolerance for name, sources in self.error_sources.items()}
        self._amplified_tolerances: dict[bool, dict[str, float]] = {}

    @functools.cached_property
    def outputs(self) -> dict[str, Array]:
        return compute_outputs(self.graph, self.feed)

    def compare_outputs(
        self, actual: Arrays, expected: Arrays | None = None, tolerance: float | None = None, min_tolerance: float = 0.0
    ) -> list[Difference]:
        """Compare `actual` with `expected` under `tolerance`, or per-output tolerances of at least `min_tolerance`.

        `expected` holds another runtime's outputs, and defaults to the interpreter's.
        """
        is_external, expected = expected is not None, self.outputs if expected is None else expected
        if tolerance is not None:
            return compare_tensors(actual, expected, dict.fromkeys(actual, tolerance))
        tolerances = {name: max(value, min_tolerance) for name, value in self.tolerances.items()}
        differences = compare_tensors(actual, expected, tolerances)
        names = [x.name for x in differences if not x.matches and self.error_sources[x.name].quantization_step]
        if not names:
            return differences
        amplified = self.measure_amplification(is_external)
        return compare_tensors(actual, expected, tolerances | {x: max(tolerances[x], amplified[x]) for x in names})

    def measure_amplification(self, is_external: bool) -> dict[str, float]:
        """Return by output name the tolerance for amplified rounding errors, against another runtime if `is_external`.

        The quantization steps amplify the errors. `is_external` also allows for that runtime's fixed-point
        requantization.
        """
        if is_external not in self._amplified_tolerances:
            runs = []
            for sign in (1, -1):
                interpreter = PerturbingInterpreter(sign, self._sources_by_node.get, is_fixed_point=is_external)
                with contextlib.suppress(GraphkilnError):  # the perturbation moved an index or a dimension out of range
                    runs.append(interpreter.run_model(self.graph, order_inputs(self.graph, self.feed)))
            self._amplified_tolerances[is_external] = {
                name: compute_amplified_tolerance((run[index] for run in runs), exact)
                for index, (name, exact) in enumerate(self.outputs.items())
            }
        return self._amplified_tolerances[is_external]

    @functools.cached_property
    def random_outputs(self) -> set[str]:
        """The names of the outputs that change, for this feed, when the random operators are reseeded."""
        names = [name for name, sources in self.error_sources.items() if sources.random_node]
        if not names:
            return set()
        reseeded = compute_outputs(self.graph, self.feed, run_count=1)
        differences = compare_tensors({name: reseeded[name] for name in names}, self.outputs, self.tolerances)
        return {difference.name for difference in differences if not difference.matches}


def compute_outputs(graph: Graph, feed: Arrays, run_count: int = 0) -> dict[str, Array]:
    """Interpret `graph` on `feed` and return its outputs by name. `run_count` seeds the random operators."""
    return dict(zip(graph.output_names, interpret_graph(graph, order_inputs(graph, feed), run_count), strict=True))


def order_inputs(graph: Graph, feed: Arrays) -> list[Array]:
    """Validate `feed` and return its arrays in the order of the inputs of `graph`."""
    return [*convert_feed([TensorInfo(name, x.dtype, ()) for name, x in graph.named_inputs.items()], feed).values()]
