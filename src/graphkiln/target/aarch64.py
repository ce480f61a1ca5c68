"""The AArch64 target: NEON."""

from typing import Self

from graphkiln.ir.dtypes import BOOL
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.target.features import AARCH64_FEATURES
from graphkiln.target.target import Target

_V8_0 = ("fp-armv8", "neon")
_V8_2 = (*_V8_0, "lse", "fullfp16", "dotprod")
_CPUS_BY_FEATURES = {
    _V8_0: "generic cortex-a53 cortex-a57 cortex-a72 cortex-a73",
    _V8_2: "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-x1 neoverse-n1",
    (*_V8_2, "fp16fml", "i8mm"): "neoverse-n2 neoverse-v1 neoverse-v2",
}
#: Flushes subnormal float32 and float64 to zero, but not float16.
_FPCR_FZ = 1 << 24


class AArch64Target(Target):
    feature_table = AARCH64_FEATURES
    features_by_cpu = {cpu: key for key, cpus in _CPUS_BY_FEATURES.items() for cpu in cpus.split()}  # noqa: RUF012
    baseline_cpu, baseline_feature, default_cpu = "generic", "neon", "generic"

    @classmethod
    def from_features(cls, triple: str, cpu: str, features: frozenset[str]) -> Self:
        return cls(triple, cpu, features, 4, 32, ((6, 4), (8, 2), (8, 1)), has_f16_conversion=True)

    def get_fp_control(self, flush_subnormals: bool) -> int:
        return _FPCR_FZ * flush_subnormals

    def emit_read_fp_control(self, code: Function) -> Val:
        return code.call("llvm.aarch64.get.fpcr", [])

    def emit_write_fp_control(self, control: Val) -> None:
        control.code.call_void("llvm.aarch64.set.fpcr", [control])

    def emit_feature_test(self, code: Function, name: str) -> Val:
        feature = AARCH64_FEATURES[name]
        return (code.call("getauxval", [feature.leaf]) >> feature.bit & 1).not_equals(0)

    def emit_vector_state_test(self, code: Function) -> Val:
        return code.constant(1, BOOL)

    def emit_spin_hint(self, code: Function) -> None:
        """Emit nothing into `code`: YIELD has an effect only on cores with simultaneous multithreading."""
