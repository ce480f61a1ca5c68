"""Counter-based random numbers: each is a hash of its index, a seed and the run count, with no generator state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import Dim, DType, Iota, RunCount, Scan, Value, constant, dims, dtypes
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops.arithmetic import cast, upcast, where
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import search_sorted
from graphkiln.ops.views import narrow, reshape

_UINT32 = np.dtype(np.uint32)
_SIGNIFICAND_BITS = 24


def _mix_bits(word: Value) -> Value:
    """Apply MurmurHash3's finalizer to `word`: a permutation of uint32 in which every bit affects every other."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@dataclass(frozen=True)
class RandomStream:
    """A key for random numbers. Equal keys give equal numbers."""

    key: Value

    @staticmethod
    def from_seed(seed: int) -> "RandomStream":
        """Return a stream for `seed` that changes with each run, in the same sequence whenever the model is loaded."""
        return RandomStream(constant(seed % 2**32, _UINT32)).derive_stream(RunCount()())

    def derive_stream(self, number: Value | int) -> "RandomStream":
        """Return an independent stream for each value of the integer scalar `number`."""
        data = cast(number, _UINT32) if isinstance(number, Value) else number
        return RandomStream(_mix_bits(_mix_bits(self.key + 0x9E3779B9) + data))

    def sample_uniform(self, shape: Sequence[Dim]) -> Value:
        """Return uniform float32 samples of `shape` in ``[0, 1)``."""
        counter = cast(Iota(dims.product(shape))(), _UINT32)
        # The key is mixed in twice; otherwise two streams would be permutations of each other.
        word = _mix_bits(_mix_bits(counter ^ self.key) + self.key)
        significand = cast(word >> (32 - _SIGNIFICAND_BITS), dtypes.INT32)
        return reshape(cast(significand, FLOAT32) * 2.0**-_SIGNIFICAND_BITS, shape)

    def sample_normal(self, shape: Sequence[Dim]) -> Value:
        """Return standard normal float32 samples of `shape`, by the Box-Muller transform."""
        radius = ((1 - self.derive_stream(0).sample_uniform(shape)).apply("log") * -2).apply("sqrt")
        return radius * (self.derive_stream(1).sample_uniform(shape) * math.tau).apply("cos")


def bernoulli(stream: RandomStream, probability: Value) -> Value:
    """Draw one bool from `stream` for each element of `probability`."""
    probability = upcast(probability)
    return cast(stream.sample_uniform(probability.shape), probability.dtype) < probability


def categorical(stream: RandomStream, logits: Value, count: Dim, dtype: DType) -> Value:
    """Draw `count` class indices of `dtype` from `stream` for each row of the unnormalized `logits`."""
    logits = upcast(logits)
    row_count, class_count = logits.shape
    cumulative = Scan("add", 1)((logits - reduce(logits, "max", [1])).apply("exp"))
    samples = cast(stream.sample_uniform((row_count, count)), logits.dtype) * reduce(cumulative, "max", [1])
    return cast(search_sorted(narrow(cumulative, 1, 0, dims.maximum(class_count - 1, 0)), samples), dtype)


def dropout(stream: RandomStream, x: Value, ratio: Value) -> tuple[Value, Value]:
    """Zero a fraction `ratio` of the elements of `x`, drawn from `stream`, and rescale the others.

    Return the result and the keep mask.
    """
    mask = stream.sample_uniform(x.shape) >= cast(ratio, FLOAT32)
    promoted = upcast(x)
    return cast(where(mask, promoted / (1 - cast(ratio, promoted.dtype)), 0), x.dtype), mask
