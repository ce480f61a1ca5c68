"""Einstein summation as a sequence of pairwise matmuls, the cheapest first."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.ir import Dim, Iota, Value, dims
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.indexing import gather
from graphkiln.ops.linear import matmul
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import move_axis, reshape, transpose

#: The size assumed for a dynamic dimension, and the number of leading terms that are searched for the next pair.
_SIZE_HINT, _MAX_CANDIDATE_TERMS = 96, 8
_ELLIPSIS = "..."
_SUBSCRIPTS_PATTERN = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis are labeled -1, -2, ... from the right."""

    value: Value
    labels: list[str]

    def get_size(self, label: str) -> Dim:
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def permute_axes(self, labels: Sequence[str]) -> Value:
        """Return the tensor with its axes in the order of `labels`, and a dimension of 1 for a label that it lacks."""
        permuted = transpose(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return reshape(permuted, [self.get_size(label) for label in labels])


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Evaluate `equation`, in the syntax of `numpy.einsum`, on `operands`."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    if len(subscripts) != len(operands) or not all(map(_SUBSCRIPTS_PATTERN.fullmatch, (*subscripts, right))):
        raise GraphkilnError(f"equation={equation!r} is not valid for {len(operands)} operands")
    terms = []
    for text, x in zip(subscripts, operands, strict=True):
        terms.append(_Term(upcast(x), _parse_labels(text, x.rank - len(text.replace(_ELLIPSIS, "")))))
        if len(terms[-1].labels) != x.rank:
            raise ShapeError(f"the subscripts {text!r} do not match an operand of rank {x.rank}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = _ELLIPSIS + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    output_labels = _parse_labels(right, sum(not label.isalpha() for label in counts))
    if len(set(output_labels)) < len(output_labels) or not set(output_labels) <= counts.keys():
        raise GraphkilnError(f"the output of equation={equation!r} repeats a label or has one that no operand has")
    terms = list(map(_extract_diagonals, terms))
    while len(terms) > 1:
        first, second = _choose_pair(terms, output_labels)
        live_labels = _get_live_labels(terms, (first, second), output_labels)
        terms[first] = _multiply_pair(terms[first], terms.pop(second), live_labels)
    return cast(_sum_dead_labels(terms[0], output_labels).permute_axes(output_labels), operands[0].dtype)


def _get_live_labels(terms: Sequence[_Term], pair: Collection[int], output_labels: Sequence[str]) -> set[str]:
    """Return `output_labels` and the labels of all `terms` other than those at the indices `pair`."""
    return {*output_labels, *(label for index, term in enumerate(terms) if index not in pair for label in term.labels)}


def _choose_pair(terms: Sequence[_Term], output_labels: Sequence[str]) -> tuple[int, int]:
    """Return the indices of the two `terms` to multiply next for a result with `output_labels`.

    Their matmul frees the most elements, then has the fewest FLOPs.
    """

    def count_elements(labels: Iterable[str], pair: Sequence[_Term]) -> int:
        sizes_by_label = ([term.get_size(label) for term in pair] for label in labels)
        return math.prod(max(n if isinstance(n, int) else _SIZE_HINT for n in sizes) for sizes in sizes_by_label)

    def estimate_cost(indices: tuple[int, int]) -> tuple[int, int]:
        pair = [terms[index] for index in indices]
        labels = {*pair[0].labels, *pair[1].labels}
        result_size = count_elements(labels & _get_live_labels(terms, indices, output_labels), pair)
        return result_size - sum(count_elements(term.labels, [term]) for term in pair), count_elements(labels, pair)

    return min(itertools.combinations(range(min(len(terms), _MAX_CANDIDATE_TERMS)), 2), key=estimate_cost)


def _parse_labels(text: str, ellipsis_rank: int) -> list[str]:
    batch_sizes, ellipsis, tail = text.partition(_ELLIPSIS)
    return [*batch_sizes, *map(str, range(-ellipsis_rank, 0) if ellipsis else ()), *tail]


def _extract_diagonals(term: _Term) -> _Term:
    """Return `term` with the axes of each repeated label replaced by their diagonal."""
    for label in dict.fromkeys(term.labels):
        repeated = [axis for axis, other in enumerate(term.labels) if other == label]
        if len(repeated) > 1:
            others = [axis for axis, other in enumerate(term.labels) if other != label]
            permuted, size = transpose(term.value, repeated + others), term.get_size(label)
            square = ensure_shape(permuted, (*[size] * len(repeated), *permuted.shape[len(repeated) :]))
            diagonal = gather(square, [Iota(size)()] * len(repeated))
            term = _Term(diagonal, [label, *(term.labels[axis] for axis in others)])
    return term


def _sum_dead_labels(term: _Term, live_labels: Collection[str]) -> _Term:
    summed = [axis for axis, label in enumerate(term.labels) if label not in live_labels]
    labels = [label for label in term.labels if label in live_labels]
    return _Term(reduce(term.value, "add", summed, keepdims=False), labels)


def _multiply_pair(a: _Term, b: _Term, live_labels: set[str]) -> _Term:
    """Multiply `a` and `b`, and sum over the labels that are not in `live_labels`."""
    a, b = _sum_dead_labels(a, {*live_labels, *b.labels}), _sum_dead_labels(b, {*live_labels, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in live_labels]
    inner = [label for label in a.labels if label not in live_labels]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(a.permute_axes(labels) * b.permute_axes(labels), labels)
    inner_sizes = [dims.broadcast(a.get_size(label), b.get_size(label)) for label in inner]

    def reshape_to_matrices(term: _Term, free: list[str]) -> Value:
        batch_sizes, sizes = [term.get_size(label) for label in batch], [term.get_size(label) for label in free]
        expanded = broadcast_to(term.permute_axes([*batch, *free, *inner]), (*batch_sizes, *sizes, *inner_sizes))
        return reshape(expanded, (*batch_sizes, dims.product(sizes), dims.product(inner_sizes)))

    product = matmul(reshape_to_matrices(a, rows), move_axis(reshape_to_matrices(b, columns), -1, -2))
    return _Term(reshape(product, (*product.shape[:-2], *map(a.get_size, rows), *map(b.get_size, columns))), labels)
