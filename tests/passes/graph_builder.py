"""A builder for random graphs, and a generator of random inputs for them."""

import random

import numpy as np

from graphkiln.ir import Graph, Input, Symbol, constant, dtypes
from graphkiln.ir.value import broadcast_to

FLOAT_DTYPES = ["float32"] * 8 + ["float64", "float16"]
SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 6.0, -50.0]
SPECIAL_INTEGERS = [2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 5 * 10**9, 2**62, 2**63 - 1, -(2**63)]


class GraphBuilder:
    """A random graph under construction. `pool` holds the values that later patterns may use as operands."""

    def __init__(self, seed):
        self.random, self.array_rng = random.Random(seed), np.random.default_rng(seed)
        self.symbols = [Symbol("n"), Symbol("m")]
        self.float_dtype = np.dtype(self.choose_item(*FLOAT_DTYPES))
        self.inputs, self.pool, self.outputs = [], [], []

    def choose_item(self, *choices):
        return self.random.choice(choices)

    def sample_bool(self, probability):
        return self.random.random() < probability

    def sample_dim(self):
        return self.choose_item(1, 2, 2, 3, 4, 5, 6, 17, *self.symbols, self.symbols[0])

    def sample_axis(self, x):
        return self.random.randrange(-x.rank, x.rank)

    def add_input(self, shape, dtype=None):
        """Add an input of `dtype` and broadcast it to `shape`.

        The broadcast is necessary because an input's dimensions must be integers or symbols.
        """
        input_shape = tuple(dim if isinstance(dim, int) or dim in self.symbols else 1 for dim in shape)
        self.inputs.append(Input(f"x{len(self.inputs)}", np.dtype(dtype or self.float_dtype), input_shape)())
        return broadcast_to(self.inputs[-1], shape)

    def sample_tensor(self, dtype=None, ranks=(1, 2, 2, 3, 3, 4)):
        """Return a tensor of `dtype` with one of `ranks`.

        It is usually a recent one, so that patterns chain and overlap.
        """
        dtype = np.dtype(dtype or self.float_dtype)
        candidates = [x for x in self.pool if x.dtype == dtype and x.rank in ranks]
        if candidates and self.sample_bool(0.8):
            return self.choose_item(*candidates[-3:])
        self.pool.append(self.add_input([self.sample_dim() for _ in range(self.choose_item(*ranks))], dtype))
        return self.pool[-1]

    def sample_weights(self, *shape):
        return constant(self.array_rng.normal(size=shape), self.float_dtype)

    def sample_parameter(self, x):
        """Return a tensor that broadcasts against `x`: usually a constant, and sometimes one of special values."""
        shape = [dim if self.sample_bool(0.4) else 1 for dim in x.shape][self.random.randint(0, x.rank) :]
        if self.sample_bool(0.2) or not all(isinstance(dim, int) for dim in shape):
            return self.add_input(shape, x.dtype)
        if self.sample_bool(0.25):
            return constant(np.full(shape, self.choose_item(0, -0.0, 1, -1, 2, 0.5, np.inf, np.nan, 1000)), x.dtype)
        return constant(self.array_rng.normal(size=shape) * 2, x.dtype)

    def perturb_scalar(self, scalar):
        """Return `scalar`, or with 10% probability another value, with which the pattern must not match."""
        return scalar if self.sample_bool(0.9) else scalar * self.choose_item(1.02, -1, 2) + self.choose_item(0, 0.1)

    def expose_value(self, value):
        """Return the intermediate `value`, and with 6% probability make it an output or available to other users."""
        if self.sample_bool(0.06):
            self.choose_item(self.outputs, self.pool).append(value)
        return value

    def multiply_factors(self, *factors):
        """Multiply `factors` in a random order and association."""
        factors = [x if hasattr(x, "op") else constant(x, self.float_dtype) for x in factors]
        while len(factors) > 1:
            self.random.shuffle(factors)
            factors.append(self.expose_value(factors.pop() * factors.pop()))
        return factors[0]

    def build_sum(self, a, b):
        """Add `a` and `b` in a random order."""
        return self.expose_value(a + b if self.sample_bool(0.5) else b + a)

    def build_graph(self):
        """Return the graph whose outputs are `outputs`, the unused values of `pool`, and a few of the used ones."""
        used = {x for node in Graph(self.inputs, [*self.pool, *self.outputs]).nodes for x in node.inputs}
        outputs = list(
            dict.fromkeys([*self.outputs, *(x for x in self.pool if x not in used or self.sample_bool(0.1))])
        )
        return Graph(self.inputs, outputs, output_names=[f"y{index}" for index in range(len(outputs))])


def generate_random_inputs(graph, seed, has_edge_cases):
    """Return random inputs for `graph` from `seed`, with edge cases if `has_edge_cases`.

    The edge cases are NaN, infinities, large integers and dimensions of 0 or 1.
    """
    rng, symbol_values, arrays = np.random.default_rng([seed, has_edge_cases]), {}, []
    for x in graph.inputs:
        sizes = [0, 1, 1, 2, 3, 5] if has_edge_cases else [2, 3, 4, 7, 9]
        shape = [dim if isinstance(dim, int) else symbol_values.setdefault(dim, rng.choice(sizes)) for dim in x.shape]
        if dtypes.is_float(x.dtype):
            array, special_values = rng.normal(size=shape) * 2, SPECIAL_FLOATS
        elif x.dtype == dtypes.BOOL:
            array, special_values = rng.random(shape) < 0.6, [False]
        else:
            array, special_values = rng.integers(-9, 10, shape), SPECIAL_INTEGERS
        if has_edge_cases:
            special_fraction = rng.choice([0, 0.03, 0.3])
            array = np.where(rng.random(shape) < special_fraction, rng.choice(special_values, shape), array)
        arrays.append(np.asarray(array).astype(x.dtype))
    return arrays
