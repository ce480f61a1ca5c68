"""Einsum and Det, compared with NumPy."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, generate_floats, run_node

from graphkiln import GraphkilnError


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 3)]),
        ("abc,cbd,de->ea", [(2, 3, 4), (4, 3, 5), (5, 6)]),
        ("i,j", [(3,), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("ii", [(4, 4)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
        ("aB , Bc", [(2, 3), (3, 4)]),
        ("i...,i->...", [(3, 2, 2), (3,)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    operands = [generate_floats(*shape) for shape in shapes]
    inputs = [DynamicInput(x, letter) for x, letter in zip(operands, "pqr", strict=False)]
    (result,) = run_node("Einsum", inputs, equation=equation)
    np.testing.assert_allclose(result, np.einsum(equation, *operands), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["ij,jk", "ijk", "ij->ii", "ij->k", "i1"])
def test_einsum_rejects_invalid_equation(equation):
    with pytest.raises(GraphkilnError, match="subject"):
        run_node("Einsum", [generate_floats(2, 2)], equation=equation)


def test_det_handles_pivoting_and_singular_matrices():
    x = generate_floats(2, 3, 5, 5).astype(np.float64)
    x[0, 0], x[0, 1, :, 2] = np.eye(5)[[1, 2, 3, 0, 4]], 0
    np.testing.assert_allclose(run_node("Det", [DynamicInput(x, "abnm")])[0], np.linalg.det(x), atol=1e-12, strict=True)
