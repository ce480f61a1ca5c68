"""The calibration and validation sets: reading and validating real samples, generating synthetic ones, splitting."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Input, dtypes
from graphkiln.quantization.execution import Arrays, Sample
from graphkiln.quantization.layers import Layer
from graphkiln.runtime import Model

#: A directory of .npz or .npy files, or an iterable of paths, of dicts by input name, or of tensors for a single input.
CalibrationData: TypeAlias = str | os.PathLike[str] | Iterable[Any]
#: Converts a path or a dict of tensors to an array for each input of a model.
FeedReader: TypeAlias = Callable[[Any, Model], Arrays]

_SAMPLE_SUFFIXES = (".npz", ".npy")
_MIN_VOCABULARY_SIZE, _SYNTHETIC_PROMPT_COUNT = 1000, 8


class Datasets(NamedTuple):
    """The calibration set, the validation set, and the value of `Quantization.judged_on` that describes the latter."""

    calibration: list[Sample]
    validation: list[Sample]
    validation_kind: str


def _list_sample_files(directory: Path, max_count: int) -> list[Path]:
    """Return up to `max_count` files of `directory`, evenly spaced because file names often sort by class."""
    try:
        files = sorted(x for x in directory.iterdir() if x.suffix.lower() in _SAMPLE_SUFFIXES and x.name[0] != ".")
    except OSError as error:
        raise GraphkilnError(f"cannot read calibration directory '{directory}': {error.strerror or error}") from error
    if not files:
        raise GraphkilnError(f"calibration directory '{directory}' contains no .npz or .npy file")
    count = min(max_count, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def _iterate_items(data: CalibrationData, max_count: int) -> Iterator[Any]:
    """Yield up to `max_count` paths or in-memory samples from `data`."""
    if isinstance(data, str | os.PathLike):
        data = [data] if os.path.isfile(data) else _list_sample_files(Path(data), max_count)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise GraphkilnError(f"calibration must be a directory or an iterable of samples, got {type(data).__name__}")
    try:
        yield from itertools.islice(data, max_count)
    except OSError as error:  # the caller would report it as a failure to write the output
        raise GraphkilnError(f"cannot read calibration data: {error}") from error


def _convert_to_feed(item: Any, model: Model, read_feed: FeedReader) -> Arrays:
    """Convert `item` with `read_feed` to an array per input of `model`, and reject it if it is empty or not finite."""
    if not isinstance(item, Mapping | str | os.PathLike):
        names = [info.name for info in model.inputs]
        # PyTorch's data loaders yield a list of tensors.
        is_sequence = isinstance(item, tuple) or (isinstance(item, list) and all(hasattr(x, "shape") for x in item))
        tensors = item if is_sequence else (item,)
        if len(tensors) != len(names):
            raise GraphkilnError(f"expected one tensor for each of the inputs {names}, got {len(tensors)}")
        item = dict(zip(names, tensors, strict=True))
    # The arrays are copied, because a generator may reuse its buffer.
    feed = {name: np.array(array) for name, array in read_feed(item, model).items()}
    for name, array in feed.items():
        is_mask = "mask" in name.lower()  # an additive mask excludes a position with minus infinity
        if dtypes.is_float(array.dtype) and not np.all(np.isfinite(array) | ((array < 0) & is_mask)):
            raise GraphkilnError(f"input {name!r} contains NaN or infinity")
    # Some inputs may be empty, such as the KV cache of a decoder.
    if not any(array.size for array in feed.values()):
        raise GraphkilnError(f"all inputs are empty: {', '.join(map(repr, feed))}")
    return feed


def _hash_sample(sample: Sample) -> bytes:
    return hashlib.sha256(b"".join(repr(x.shape).encode() + x.tobytes() for x in sample.feed.values())).digest()


def _is_constant(sample: Sample) -> bool:
    """Return whether each array of `sample` is constant.

    Such a sample is a placeholder, whose ranges fit no real input.
    """
    arrays = [array for array in sample.feed.values() if array.size > 1]
    return bool(arrays) and all(array.min() == array.max() for array in arrays)


def read_samples(data: CalibrationData, max_count: int, model: Model, read_feed: FeedReader) -> list[Sample]:
    """Read up to `max_count` samples from `data` with `read_feed`, and validate each by running `model` on it.

    Duplicates are removed, so that no sample is in both the calibration and the validation set.
    """
    samples: dict[bytes, Sample] = {}
    for index, item in enumerate(_iterate_items(data, max_count)):
        is_file = isinstance(item, str | os.PathLike)
        label = f"calibration file '{item}'" if is_file else f"calibration sample {index}"
        try:
            sample = Sample(label, _convert_to_feed(item, model, read_feed))
        except GraphkilnError as error:
            raise GraphkilnError(str(error) if is_file and f"'{item}'" in str(error) else f"{label}: {error}") from None
        sample.run_model(model)
        samples.setdefault(_hash_sample(sample), sample)
    if not samples:
        raise GraphkilnError("calibration contains no samples")
    first, *others = samples.values()
    if not others and _is_constant(first):
        raise GraphkilnError(f"{first.label} is constant, and calibration contains no other distinct sample")
    return [first, *others]


def split_samples(samples: list[Sample], has_max_error: bool) -> Datasets:
    """Hold out every fourth of `samples` for validation, or half of them if `has_max_error`."""
    if len(samples) == 1:
        if has_max_error:
            raise GraphkilnError("max_error requires at least 2 distinct calibration samples, got 1")
        return Datasets(samples, samples, "calibration")
    if not has_max_error:
        indices = range(min(4, len(samples)) - 1, len(samples), 4)
        calibration = [sample for index, sample in enumerate(samples) if index not in indices]
        return Datasets(calibration, [samples[index] for index in indices], "held-out")
    # Adjacent samples, such as video frames, are often correlated. Interleaving them would underestimate the error.
    first, middle, last = (math.ceil(len(samples) * quarters / 4) for quarters in (1, 2, 3))
    last = min(last, len(samples) - 1)
    return Datasets(samples[:first] + samples[middle:last], samples[first:middle] + samples[last:], "held-out")


def _find_vocabulary_sizes(layers: Sequence[Layer]) -> dict[str, int]:
    """Return the vocabulary size of each model input that holds token ids for an embedding table in `layers`."""
    sizes: dict[str, int] = {}
    for layer in (layer for layer in layers if layer.is_embedding and not layer.is_nested):
        index = layer.node.inputs[1]
        while len(index.inputs) == 1:
            index = index.inputs[0]
        if isinstance(index.op, Input) and dtypes.is_integer(index.dtype):
            size = min(len(layer.raw_weights), int(dtypes.get_value_range(index.dtype)[1]))
            sizes[index.op.name] = min(size, sizes.get(index.op.name, size))
    return {name: size for name, size in sizes.items() if size >= _MIN_VOCABULARY_SIZE}


def create_synthetic_datasets(feed: Arrays, model: Model, layers: Sequence[Layer], mode: str) -> Datasets:
    """Derive data sets for `model`, its `layers` and `mode` from the synthetic `feed`, the validation sample.

    If the embedding tables in `layers` take token ids, the calibration set consists of prompts that are drawn from the
    whole vocabulary. These expose the channels that are outliers for real text.
    """
    random, vocabulary_sizes = np.random.default_rng(0), _find_vocabulary_sizes(layers)

    def randomize_tokens(feed: Arrays) -> Sample:
        ids = {x: random.integers(n, size=feed[x].shape).astype(feed[x].dtype) for x, n in vocabulary_sizes.items()}
        return Sample("synthetic sample", {**feed, **ids})

    validation = [randomize_tokens(feed)]
    if not vocabulary_sizes:  # noise reveals outlier channels, but not the correlations that weight quantization needs
        return Datasets(validation if mode == "dynamic" else [], validation, "made-up")
    prompt = _convert_to_prefill(validation[0].feed, model)
    return Datasets([randomize_tokens(prompt) for _ in range(_SYNTHETIC_PROMPT_COUNT)], validation, "made-up")


def _convert_to_prefill(feed: Arrays, model: Model) -> Arrays:
    """Convert `feed`, a decode step of `model`, to a prompt of the same total length, which yields a row per token.

    Return `feed` itself if `model` rejects the prompt.
    """
    cache_lengths = {
        (x.name, axis): feed[x.name].shape[axis]
        for x in model.inputs
        for axis, dim in enumerate(x.shape)
        if isinstance(dim, str) and "past" in dim and dtypes.is_float(x.dtype) and len(x.shape) > 2
    }
    prompt, length = dict(feed), max(cache_lengths.values(), default=0)
    for name, axis in cache_lengths:
        prompt[name] = feed[name].take([], axis)
    for name, array in feed.items():
        if cache_lengths and dtypes.is_integer(array.dtype) and array.shape == (1, 1):  # the token id or its position
            prompt[name] = np.maximum(array - np.arange(length + 1, dtype=array.dtype)[::-1], 0)
    try:
        model.run(prompt)
    except GraphkilnError:
        return feed
    return prompt
