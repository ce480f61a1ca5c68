"""Unrolled steps that differ only in the offsets of their operands and results share one kernel."""

import numpy as np
import pytest
from machine_code.native import CompiledGraph, check_against_interpreter, sample_normal

from graphkiln.ir import Symbol, constant
from graphkiln.ops.attention import Attention
from graphkiln.ops.linear import conv, matmul
from graphkiln.ops.views import concat, narrow

STEP_COUNT = 5
MATRIX, FILTERS, DEPTHWISE_FILTERS = (
    constant(sample_normal(1, *s) / 16) for s in ((32, 32), (32, 32, 3, 3), (32, 1, 3, 3))
)
PADDING = {"before": (1, 1), "after": (1, 1)}
STEPS = {
    "matmul": ((12, 32), lambda x: matmul(x, MATRIX)),
    "conv": ((2, 32, 3, 3), lambda x: conv(x, FILTERS, None, dilations=(9, 9), before=(9, 9), after=(9, 9))),
    "winograd": ((2, 32, 24, 24), lambda x: conv(x, FILTERS, None, **PADDING)),
    "depthwise": ((2, 32, 6, 6), lambda x: conv(x, DEPTHWISE_FILTERS, None, groups=32, **PADDING)),
    "attention": ((2, 9, 32), lambda x: Attention(0.125, False)(x, x, x)),
    "loops": ((12, 32), lambda x: x * x),
}


def count_kernels(compiled):
    return len({kernel.name for kernel in compiled.program.kernels})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", STEPS)
def test_concatenated_steps_share_kernels(name, axis):
    shape, apply_step = STEPS[name]

    def compile_steps(step_count):
        def unroll_steps(x):
            states = [x]
            for _ in range(step_count):
                states.append(apply_step(states[-1]).apply("tanh"))
            return concat(states[1:], axis)

        return check_against_interpreter(unroll_steps, sample_normal(0, *shape), free=[0], tolerance=1e-4)

    assert count_kernels(compile_steps(2 * STEP_COUNT)) == count_kernels(compile_steps(STEP_COUNT))


def test_slices_at_varying_distances_share_kernels():
    def compile_steps(step_count):
        def unroll_steps(x):
            slices = [narrow(x, 1, 32 * index, 32) for index in range(step_count)]
            pairs = zip(slices, reversed(slices), strict=True)
            return [result for a, b in pairs for result in (matmul(a, MATRIX) + b, a * b)]

        return check_against_interpreter(unroll_steps, sample_normal(0, 7, 32 * step_count), free=[0])

    assert count_kernels(compile_steps(2 * STEP_COUNT)) == 2


def test_weights_sliced_from_one_input_give_distinct_results():
    def multiply_slices(x, weights):
        return concat([matmul(x, narrow(weights, 0, 32 * index, 32)) for index in range(STEP_COUNT)], 1)

    x, weights = sample_normal(0, 12, 32), sample_normal(1, 32 * STEP_COUNT, 32)
    compiled = check_against_interpreter(multiply_slices, x, weights)
    expected = np.concatenate([x @ part for part in np.split(weights, STEP_COUNT)], 1)
    np.testing.assert_allclose(compiled.run_model(x, weights)[0], expected, atol=1e-4)
    assert count_kernels(compiled) <= 2


@pytest.mark.parametrize("name", STEPS)
def test_steps_on_independent_dimension_symbols_share_kernels(name):
    shape, apply_step = STEPS[name]

    def compile_steps(step_count):
        types = [("float32", (*shape[:-2], Symbol("length"), shape[-1])) for _ in range(step_count)]
        return CompiledGraph(lambda *inputs: list(map(apply_step, inputs)), types)

    compiled = compile_steps(3)
    compiled.check_results(*(sample_normal(0, *shape[:-2], length, shape[-1]) for length in (5, 17, 8)), tolerance=1e-4)
    assert count_kernels(compiled) == count_kernels(compile_steps(1))


def test_equal_constants_are_stored_once():
    weights = sample_normal(0, 100, 96)
    changed = weights.copy()
    changed[3, 5] += 1

    def compile_matmuls(*matrices):
        return CompiledGraph(lambda x: [matmul(x, constant(matrix)) for matrix in matrices], [("f4", (5, 100))])

    single, compiled = compile_matmuls(weights, changed), compile_matmuls(weights, changed, weights.copy())
    assert len(compiled.program.constants) == len(single.program.constants)
    compiled.check_results(sample_normal(1, 5, 100))
