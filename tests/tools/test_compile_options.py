"""Tests of `CompileOptions`: immutability, normalization and validation."""

import dataclasses
import pickle

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.options import CompileOptions


def test_equivalent_arguments_have_same_repr():
    from_arrays = CompileOptions(shapes={"x": np.array([2, 3]), "n": np.int64(4)}, keep=np.array(["a"]), disable="b")
    from_lists = CompileOptions(shapes={"x": [2, 3], "n": 4}, keep=["a"], disable=["b"], rules=[])
    assert repr(from_arrays) == repr(from_lists)
    assert (from_lists.shapes, from_lists.keep, from_arrays.disable) == ({"x": (2, 3), "n": 4}, ("a",), ("b",))
    assert repr(CompileOptions(shapes={})) == repr(CompileOptions())


def test_options_are_frozen_copies_of_arguments():
    shapes, keep = {"x": [2, 3]}, ["a"]
    options = CompileOptions(shapes=shapes, keep=keep)
    shapes["x"][0], keep[0] = 5, "b"
    assert (options.shapes, options.keep) == ({"x": (2, 3)}, ("a",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.precision = "half"
    assert pickle.loads(pickle.dumps(options)) == options


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(CompileOptions)])
def test_validation_error_names_option_and_value(name):
    with pytest.raises(GraphkilnError, match=rf"{name}.* 1\.5"):
        CompileOptions(**{name: 1.5})
