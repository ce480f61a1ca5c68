"""The TFLite operator registry. An operator importer is one function::

    @operator("LEAKY_RELU")
    def leaky_relu(x: Value, *, alpha: float = 0.0) -> Value:
        return apply_leaky_relu(x, alpha)

Inputs are passed by position, with None for an omitted one. Each option that the function declares is passed by
keyword under its schema name, and the `Node` as ``node``. The fused activation is applied to the result unless the
function declares ``fused_activation_function``. The function returns a value, or a list with one value per output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from graphkiln.frontends.common.registry import NodeContext, Operator, OperatorRegistry
from graphkiln.frontends.common.tagged_unions import DynamicTensor
from graphkiln.frontends.tflite.tensors import Tensor
from graphkiln.ir import DType, ShapeGuards, Value

#: The registry domain of custom operators. Builtin operators are in the default domain.
CUSTOM = "custom"


class Complex(NamedTuple):
    """A complex tensor. Only data movement operators and those registered with `accepts_complex` receive one."""

    real: Value
    imaginary: Value


class QuantMode(Enum):
    """The form in which an operator importer receives quantized operands."""

    #: Dequantized. The results are requantized.
    FLOAT = auto()
    #: As FLOAT, but with float activations, uint8 weights are reinterpreted as int8, as early converters wrote them.
    HYBRID = auto()
    #: Dequantized with the output's scale and zero point, because LiteRT's kernel computes on the quantized values.
    OUTPUT_SCALE = auto()
    #: Quantized values for a data movement operator, unless it has a fused activation.
    MOVEMENT = auto()
    #: Always the quantized values.
    RAW = auto()


class StateMode(Enum):
    """The lifetime of a recurrent operator's variable tensors."""

    #: The operator processes an entire sequence, so each run starts from zeros.
    RESET = auto()
    #: The operator computes one time step per run, so its state is an input and an output of the model.
    EXPOSED = auto()


@dataclass(frozen=True)
class Node(NodeContext):
    """The context of a TFLite node, which an operator importer receives as ``node``."""

    name: str
    #: The tensors as the file declares them.
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    intermediates: Sequence[Tensor | None]
    #: Inlines a subgraph, given its index, its arguments and the list that receives its shape guards.
    call_subgraph: Callable[[int, Sequence[DynamicTensor], ShapeGuards], list[DynamicTensor]]
    #: Returns whether a subgraph outputs an input unchanged, given the subgraph index and the input index.
    is_passthrough: Callable[[int, int], bool]
    #: Receives the new values of variable tensors, by input index.
    state_updates: dict[int, Value] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        """The declared dtype of the first output."""
        return self.outputs[0].dtype


@dataclass(frozen=True)
class TfliteOperator(Operator):
    mode: QuantMode = QuantMode.FLOAT
    state: StateMode | None = None
    accepts_complex: bool = False


OPERATORS = OperatorRegistry(TfliteOperator)
operator = OPERATORS.register_operator
