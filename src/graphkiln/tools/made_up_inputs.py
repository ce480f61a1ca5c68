"""Synthetic inputs for a model, derived from the names, element types and shapes of its inputs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.errors import GraphkilnError
from graphkiln.runtime import Model, TensorInfo

_SAMPLE_RATE_HZ = 16000


@dataclass(frozen=True)
class _Candidate:
    """One choice of values for the dynamic dimensions, and of the range of integer inputs."""

    #: Includes `cache_length`.
    sequence_length: int
    image_size: int
    #: The exclusive upper bound of integers that have no other meaning, such as token ids.
    id_limit: int
    #: The number of tokens in the KV cache.
    cache_length: int = 0
    #: Whether every dynamic dimension but the last of each input is 1.
    is_last_axis_only: bool = False


def make_up_inputs(model: Model, own_past: bool = False) -> dict[str, NDArray[Any]]:
    """Return deterministic synthetic inputs for `model`, with a prefilled KV cache if `own_past` is set.

    The inputs are the first candidate that `model` accepts.

    With `own_past`, a decoder's KV cache is the one that it computes from a synthetic prompt. That costs one run, but
    error measurements need it, because a random KV cache can amplify errors a hundredfold.
    """
    errors = []
    for candidate in _generate_candidates(model.inputs):
        feed = _create_feed(model.inputs, candidate)
        try:
            model.run(feed)
        except GraphkilnError as error:
            errors.append(error)
        else:
            return feed | _prefill_kv_cache(model, feed, candidate) if own_past and candidate.cache_length else feed
    raise GraphkilnError(f"the model rejects all synthetic inputs; pass --input or --shape. First error: {errors[0]}")


def _prefill_kv_cache(model: Model, feed: dict[str, NDArray[Any]], candidate: _Candidate) -> dict[str, NDArray[Any]]:
    """Run `model` on a prompt of the cache length of `candidate`, and return replacements for the KV cache in `feed`.

    Each cache input receives the next output of its shape and type. The result is empty if the model rejects an empty
    cache.
    """
    prompt = _create_feed(model.inputs, replace(candidate, sequence_length=candidate.cache_length, cache_length=0))
    try:
        outputs = iter(model.run(prompt).values())
    except GraphkilnError:
        return {}
    caches = ((name, cache) for name, cache in feed.items() if not prompt[name].size)
    return {name: next((y for y in outputs if (y.shape, y.dtype) == (x.shape, x.dtype)), x) for name, x in caches}


def _generate_candidates(inputs: Sequence[TensorInfo]) -> Iterator[_Candidate]:
    """Yield the candidates for a model with `inputs`, most likely first."""
    has_kv_cache = any("past" in _split_words(size) for x in inputs for size in x.shape if isinstance(size, str))
    for id_limit in (100, 1):
        if has_kv_cache:
            yield _Candidate(128, 224, id_limit, cache_length=127)
        for sequence_length, image_size in ((128, 224), (512, 256), (16, 32), (1, 1)):
            yield _Candidate(sequence_length, image_size, id_limit)
            yield _Candidate(sequence_length, image_size, id_limit, is_last_axis_only=True)
        yield _Candidate(_SAMPLE_RATE_HZ, 1, id_limit, is_last_axis_only=True)


def _create_feed(inputs: Sequence[TensorInfo], candidate: _Candidate) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(0)
    dimensions: dict[str, int] = {}
    feed = {}
    for tensor in inputs:
        shape = [
            dimensions.setdefault(size, _choose_dimension(tensor, axis, candidate)) if isinstance(size, str) else size
            for axis, size in enumerate(tensor.shape)
        ]
        try:
            feed[tensor.name] = np.full(shape, _generate_values(tensor, shape, candidate, rng)).astype(tensor.dtype)
        except (MemoryError, ValueError) as error:
            raise GraphkilnError(f"out of memory: input '{tensor.name}' of shape {tuple(shape)}") from error
    return feed


def _split_words(name: str) -> set[str]:
    """Return the lowercase words of the snake-case or camel-case `name`."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _choose_dimension(tensor: TensorInfo, axis: int, candidate: _Candidate) -> int:
    """Return a value from `candidate` for the dynamic dimension at `axis` of `tensor`, by its name and index."""
    symbol, rank = str(tensor.shape[axis]), len(tensor.shape)
    words, is_last = _split_words(symbol), axis == rank - 1
    if "batch" in words or (axis == 0 and rank > 1 and not words & {"seq", "sequence", "length", "time"}):
        return 1
    if "total" in words or "+" in symbol or ("mask" in _split_words(tensor.name) and is_last):
        return candidate.sequence_length
    if "past" in words:
        return candidate.cache_length
    is_recurrent_state = rank == 3 and bool(_split_words(tensor.name) & {"state", "h", "c"})  # (layers, batch, width)
    if not is_last and (candidate.is_last_axis_only or (is_recurrent_state and isinstance(tensor.shape[0], int))):
        return 1
    if words & {"channel", "channels"} or (rank == 4 and axis == 1 and tensor.shape[-1] not in (1, 3, 4)):
        return 3
    if rank == 4 or words & {"height", "width"}:
        return candidate.image_size
    if rank > 4:
        return min(candidate.image_size, 32)
    return candidate.sequence_length - candidate.cache_length


def _generate_values(tensor: TensorInfo, shape: list[int], candidate: _Candidate, rng: np.random.Generator) -> Any:
    """Return values for `tensor` that broadcast to `shape`, from `candidate` or the random generator `rng`.

    The result is an array or a scalar, chosen by the name and element type of `tensor`.
    """
    words = _split_words(tensor.name)
    if words & {"mask", "masks", "scale", "scales", "speed", "temperature"} or tensor.dtype == np.bool_:
        return 1
    if "int" not in tensor.dtype.name:
        return rng.standard_normal(shape, np.float32)
    if words & {"sr", "rate"}:
        return _SAMPLE_RATE_HZ
    if words & {"type", "segment"}:
        return 0
    if words & {"position", "positions"} and shape:
        return candidate.cache_length + np.arange(shape[-1])
    if words & {"length", "lengths", "len", "lens"}:
        return candidate.cache_length if "past" in words else candidate.sequence_length
    return rng.integers(candidate.id_limit, size=shape) if shape else 1
