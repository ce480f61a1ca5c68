"""Operations on several vectors, and loops over vectors."""

from collections.abc import Callable, Iterator, Sequence

from graphkiln.llvm_ir.builder import Function, Val


def reduce_vectors(vectors: Sequence[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """Return a vector whose lane ``n`` is the reduction of ``vectors[n]`` by `combine`.

    The length of `vectors` must be a power of two.
    """
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        lanes = vectors[0].lanes * min(len(vectors), 2)
        if vectors[0].lanes * len(vectors) == count:
            vectors = [a.shuffle(range(lanes), b) for a, b in pairs]
        else:
            vectors = [combine(*(a.shuffle(range(odd, lanes, 2), b) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]


def transpose_vectors(rows: Sequence[Val]) -> list[Val]:
    """Transpose the square matrix `rows` by interleaving its halves, once for each bit of its size."""
    size = len(rows)
    halves = [[lane // 2 + start + lane % 2 * size for lane in range(size)] for start in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[row].shuffle(indices, rows[row + size // 2]) for row in range(size // 2) for indices in halves]
    return list(rows)


def iterate_vectors(code: Function, length: Val | int, has_tail: bool = True) -> Iterator[tuple[Val, Val | None]]:
    """Loop in `code` over `length` elements, yielding each vector's offset, and a mask for the tail if `has_tail`.

    The other vectors have no mask.
    """
    bulk_length = length & -code.lanes
    with code.for_range(0, bulk_length, code.lanes) as offset:
        yield offset, None
    if has_tail and (not isinstance(length, int) or bulk_length != length):
        with code.for_range(bulk_length, length, code.lanes) as offset:
            yield offset, code.mask_first_lanes(length - offset, code.lanes)
