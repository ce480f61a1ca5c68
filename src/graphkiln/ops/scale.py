"""A multiplication, an addition and an activation, fused into one operation."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.errors import ShapeError
from graphkiln.ir import Composite, Value
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.views import align_to_axis, normalize_axis


@dataclass(frozen=True)
class Scale(Composite, kind="scale"):
    """The function ``activation(x * factor + offset)``. The offset is optional.

    The axes of the factor and of the offset align with those of x from `axis` on; a dimension of 1 broadcasts.
    A 16-bit float is scaled in float32, so its factor and offset may have either dtype.
    """

    axis: int
    activation: Clamp | None = None

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x, factor, *offset = self.align_operands(list(map(upcast, inputs)))
        result = x * factor + offset[0] if offset else x * factor
        return cast(self.activation(result) if self.activation else result, inputs[0].dtype)

    def align_operands(self, inputs: Sequence[Value]) -> list[Value]:
        """Return the operands `inputs`, reshaped for NumPy broadcasting."""
        x = inputs[0]
        return [x, *(self._align_operand(x, operand) if operand.rank else operand for operand in inputs[1:])]

    def _align_operand(self, x: Value, operand: Value) -> Value:
        covered = x.shape[normalize_axis(self.axis, x.rank) :][: operand.rank]
        if len(covered) < operand.rank:
            raise ShapeError(f"the scale operand {operand} has more axes than {x} from axis={self.axis} on")
        shape = [1 if size == 1 else target for size, target in zip(operand.shape, covered, strict=True)]
        return align_to_axis(broadcast_to(operand, shape), self.axis, x.rank)


def scale(
    x: Value, factor: Value, offset: Value | None = None, axis: int = -1, activation: Clamp | None = None
) -> Value:
    """Return ``activation(x * factor + offset)``, with `factor` and `offset` aligned to `x` from `axis` on."""
    op = Scale(normalize_axis(axis, x.rank) if x.rank else 0, activation)
    return op(x, factor) if offset is None else op(x, factor, offset)
