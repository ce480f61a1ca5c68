"""Test support that compiles small graphs and compares their results with the interpreter's."""

import functools

import llvmlite.binding as llvm
import numpy as np
from hypothesis import strategies as st

from graphkiln import Model
from graphkiln.compiler import compile_graph
from graphkiln.ir import Graph, Input, Symbol, interpret_graph
from graphkiln.ir.dtypes import is_float

_FEATURES = llvm.get_host_cpu_features()
HAS_AVX2 = bool(_FEATURES.get("avx2"))
#: The host's instruction set, AVX2, and SSE2.
CPUS = [None, *(["haswell"] if HAS_AVX2 else []), *(["x86-64"] if _FEATURES.get("sse2") else [])]
#: The random perturbations of the inputs from which error bounds are estimated, and their size in tolerances.
PERTURBATION_COUNT, PERTURBATION_GAIN = 6, 16

cpus = st.sampled_from(CPUS)
seeds = st.integers(0, 2**32 - 1)


def make_symbolic(shape, free):
    """Return `shape` with a symbol on each axis in `free`."""
    return tuple(Symbol(f"n{axis}") if axis in free else size for axis, size in enumerate(shape))


def sample_normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class CompiledGraph:
    def __init__(self, function, types, cpu=None, **options):
        inputs = [Input(f"x{n}", np.dtype(dtype), tuple(shape))() for n, (dtype, shape) in enumerate(types)]
        outputs = function(*inputs)
        self.graph = Graph(inputs, outputs if isinstance(outputs, list | tuple) else [outputs])
        self.program = compile_graph(self.graph, cpu, **options)
        self._model = functools.cache(lambda threads: Model(self.program, threads))

    @property
    def kinds(self):
        return [kernel.kind for kernel in self.program.kernels]

    def run_model(self, *arrays, threads=2):
        return list(self._model(threads).run({f"x{n}": array for n, array in enumerate(arrays)}).values())

    def run_interpreter(self, *arrays):
        return interpret_graph(self.graph, arrays)

    def estimate_error_bounds(self, arrays, outputs, tolerance):
        """Return per-element error bounds of the float `outputs` for relative errors of `tolerance` in `arrays`.

        The bound of an element follows its own terms, so a small result is checked beside large ones. It never exceeds
        `tolerance` times the largest result.
        """
        generator, changes = np.random.default_rng(0), [np.zeros(y.shape) for y in outputs]
        for _ in range(PERTURBATION_COUNT):
            noise = (1 + PERTURBATION_GAIN * tolerance * generator.standard_normal(x.shape) for x in arrays)
            perturbed = [
                np.asarray(x * n, x.dtype) if is_float(x.dtype) else x for x, n in zip(arrays, noise, strict=True)
            ]
            for change, y, actual in zip(changes, outputs, self.run_interpreter(*perturbed), strict=True):
                np.maximum(change, np.abs(actual.astype(float) - y) if actual.shape == y.shape else np.inf, out=change)
        peaks = [np.abs(y[np.isfinite(y)]).max(initial=0) for y in outputs]
        # An absolute term remains for cancellation inside a function, as in the negative tail of GELU.
        return [
            np.fmin(x + tolerance * min(peak, 1) / 10, tolerance * peak) for x, peak in zip(changes, peaks, strict=True)
        ]

    @np.errstate(all="ignore")
    def check_results(self, *arrays, tolerance=1e-5):
        """Assert that the results for `arrays` match the interpreter within `tolerance`, on each of 1 to 4 threads."""
        results, references = self.run_model(*arrays, threads=1), self.run_interpreter(*arrays)
        outputs, bounds = [y.astype(np.float64) for y in references], None
        for index, (actual, expected) in enumerate(zip(results, references, strict=True)):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            elif not np.allclose(actual := actual.astype(np.float64), outputs[index], tolerance, 0, equal_nan=True):
                bounds = bounds or self.estimate_error_bounds(arrays, outputs, tolerance)
                is_close = np.isclose(actual, outputs[index], tolerance, bounds[index], equal_nan=True)
                np.testing.assert_array_equal(actual[~is_close], outputs[index][~is_close])
        for threads in (2, 3, 4):
            assert [x.tobytes() for x in self.run_model(*arrays, threads=threads)] == [x.tobytes() for x in results]
        return results


def check_against_interpreter(function, *arrays, cpu=None, free=(), tolerance=1e-5, **options):
    """Compile `function` for `arrays`, `cpu` and `options`, with dynamic axes `free`; check it within `tolerance`.

    `free` lists axes of the first array. The expected results are the interpreter's.
    """
    types = [(x.dtype, make_symbolic(x.shape, () if n else free)) for n, x in enumerate(arrays)]
    compiled = CompiledGraph(function, types, cpu, **options)
    compiled.check_results(*arrays, tolerance=tolerance)
    return compiled
