"""Selection of a microkernel for a GEMM, by the cost model."""

from collections.abc import Iterator, Sequence

from graphkiln.ir import Dim
from graphkiln.target.cost_model import estimate_gemm_row_cycles, estimate_tile_cost
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import FP32, MAX_SCALED_K, NumberFormat
from graphkiln.target.target import Target

#: A scaled format is used only if it takes less than this fraction of the cycles of plain float32.
_MAX_SCALED_CYCLE_RATIO = 0.95


def _iterate_microkernels(target: Target, base: type[Microkernel]) -> Iterator[Microkernel]:
    """Yield every format and tile shape that the subclasses of `base` implement on `target` without spills."""
    for subclass in base.__subclasses__():
        for number_format in subclass.list_formats(target):
            shapes = target.inner_product_tile_shapes if number_format.is_inner_product else target.tile_shapes
            for mr, vectors in shapes:
                if (mr + 1) * vectors + subclass.temporary_registers <= target.register_count:
                    yield subclass(number_format, target.lanes, mr, vectors * target.lanes)
        yield from _iterate_microkernels(target, subclass)


class MicrokernelSet:
    """The microkernels that `target` can run."""

    def __init__(self, target: Target) -> None:
        self.microkernels = list(_iterate_microkernels(target, Microkernel))  # type: ignore[type-abstract]
        plain = [x for x in self.microkernels if not x.format.is_inner_product]
        #: The scaled 16-bit format, if there is one, and the fastest format for exact products of 8-bit integers.
        self.half_format = next((x.format for x in plain if x.format.is_scaled), None)
        self.integer_format = max((x for x in plain if x.format.is_exact), key=lambda x: x.speed).format
        self.has_inner_product = len(plain) < len(self.microkernels)

    def filter_by_format(self, number_format: NumberFormat) -> list[Microkernel]:
        """Return the microkernels of `number_format`, in the target's order of preference."""
        return [x for x in self.microkernels if x.format == number_format]

    def select_microkernel(self, number_format: NumberFormat, n_size: Dim) -> Microkernel:
        """Return the microkernel of `number_format` that covers `n_size` columns in the least time."""
        return min(self.filter_by_format(number_format), key=lambda x: estimate_tile_cost(x, n_size))

    def rank_formats(
        self, formats: Sequence[NumberFormat], k_size: int, n_size: Dim, has_taps: bool = False
    ) -> list[Microkernel]:
        """Rank by speed the microkernels of the scaled `formats` for a GEMM of `k_size`, `n_size` and `has_taps`.

        The result lists those that are faster than float32, fastest first, and then the float32 one. `k_size`, `n_size`
        and `has_taps` are as for `estimate_gemm_row_cycles`.
        """
        plain = self.select_microkernel(FP32, n_size)
        scaled = [self.select_microkernel(x, n_size) for x in formats if 0 < k_size <= MAX_SCALED_K]
        cycles = {x: estimate_gemm_row_cycles(x, k_size, n_size, has_taps) for x in (plain, *scaled)}
        faster = (x for x in scaled if cycles[x] < _MAX_SCALED_CYCLE_RATIO * cycles[plain])
        return [*sorted(faster, key=cycles.__getitem__), plain]
