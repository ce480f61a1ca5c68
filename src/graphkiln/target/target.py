"""The target interface: the properties of a CPU, and the emitters of its target-specific instructions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from graphkiln.ir import DType
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.target.features import Feature

#: Register tiles as pairs of MR and the number of vectors in NR, best first. MR is at most 8, because the address of
#: each row of A takes a general-purpose register.
TileShapes = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Target(ABC):
    """A CPU to generate code for. Each architecture is a subclass."""

    #: How to detect each feature that generated code may use.
    feature_table: ClassVar[Mapping[str, Feature]]
    #: The features of each CPU name. LLVM has no query for them, and aborts on an unknown name.
    features_by_cpu: ClassVar[Mapping[str, tuple[str, ...]]]
    #: The CPU and the vector feature that all others extend, and the default CPU for cross-compilation.
    baseline_cpu: ClassVar[str]
    baseline_feature: ClassVar[str]
    default_cpu: ClassVar[str]

    triple: str
    #: Guides tuning only; `features` decides which instructions are used.
    cpu: str
    features: frozenset[str]
    #: The number of float32 elements in a vector register.
    lanes: int
    register_count: int
    tile_shapes: TileShapes
    #: The share of one core.
    l2_cache_bytes: int = 1 << 20
    #: Empty unless the core has vector adders that are idle during multiply-adds.
    inner_product_tile_shapes: TileShapes = ()
    has_f16_conversion: bool = False
    #: Whether masked vector loads and stores exist, and whether they take mask registers and any element size.
    has_masked_memory_access: bool = False
    has_mask_registers: bool = False
    #: Whether `emit_permute` is available.
    has_permute: bool = False
    #: Whether weights stream faster from memory with non-temporal prefetches.
    has_fast_non_temporal_prefetch: bool = False
    #: Restricts each function, and not only the module, to the baseline, so that it can be linked into any module.
    is_baseline: bool = False

    @classmethod
    @abstractmethod
    def from_features(cls, triple: str, cpu: str, features: frozenset[str]) -> Self:
        """Return the target for `triple` that is tuned for `cpu` and may use `features`."""

    @property
    def llvm_features(self) -> str:
        """The feature string. Absent features are disabled last, so that none is enabled by implication."""
        absent = self.feature_table.keys() - self.features
        return ",".join([*(f"+{name}" for name in sorted(self.features)), *(f"-{name}" for name in sorted(absent))])

    @property
    def function_attributes(self) -> str:
        if self.is_baseline:
            return f'"target-features"="+{self.baseline_feature}"'
        bits = 32 * self.lanes
        return f'"tune-cpu"="{self.cpu}" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'

    @abstractmethod
    def get_fp_control(self, flush_subnormals: bool) -> int:
        """Return the floating-point control word for rounding to nearest without traps, with `flush_subnormals`."""

    @abstractmethod
    def emit_read_fp_control(self, code: Function) -> Val:
        """Emit into `code` a read of the floating-point control register, as an int64."""

    @abstractmethod
    def emit_write_fp_control(self, control: Val) -> None:
        """Write the int64 `control` to the floating-point control register."""

    @abstractmethod
    def emit_feature_test(self, code: Function, name: str) -> Val:
        """Emit into `code` a test of whether the executing CPU has the feature `name`."""

    @abstractmethod
    def emit_vector_state_test(self, code: Function) -> Val:
        """Emit into `code` a test of whether the operating system saves this target's vector registers."""

    @abstractmethod
    def emit_spin_hint(self, code: Function) -> None:
        """Emit into `code` the hint that the thread is in a spin-wait loop, if the architecture gains from one."""

    def emit_permute(self, low: Val, high: Val, indices: Val) -> Val:
        """Return the int32 lanes `indices` of the concatenation of the registers `low` and `high`."""
        raise NotImplementedError

    def try_emit_ldexp(self, x: Val, exponent: Val) -> Val | None:
        """Return `x` times 2 to the power `exponent`, in float32, or None if there is no instruction for it."""
        return None

    def try_emit_saturating_round(self, x: Val, dtype: DType) -> Val | None:
        """Return `x` rounded to the nearest integer of `dtype`, or None if there is no instruction for it."""
        return None


def get_target(code: Function) -> Target:
    """Return the target of the module that `code` belongs to."""
    assert isinstance(code.module.target, Target)
    return code.module.target
