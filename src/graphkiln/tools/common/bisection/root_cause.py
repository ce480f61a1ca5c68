"""The root cause of a mismatch, in terms of the model's node and tensor names."""

from dataclasses import dataclass

from graphkiln.frontends import ImportedModel
from graphkiln.ir import Value
from graphkiln.tools.common.comparison import Difference


@dataclass(frozen=True)
class RootCause:
    """The cause of a mismatch, and the first tensor that diverges because of it."""

    #: "pass"; "kernel"; "rounding", named after the kernel with the largest error; "node", which a baseline runtime
    #: computes differently; or "random", a node that generates random numbers.
    kind: str
    name: str
    #: The rule of a pass, the operations of a kernel, or the relative rounding error.
    detail: str | None
    #: The model's node that produces the first tensor to diverge.
    node: str | None
    #: The comparison result of that tensor.
    difference: Difference

    def __str__(self) -> str:
        producer = f", from node {self.node!r}," if self.node else ""
        effect = f"the first tensor to diverge, {self.difference.name!r}{producer} {self.difference}"
        if self.kind == "random":
            reason = "each runtime has its own random number generator"
            return f"output {self.difference.name!r} depends on the random operator {self.name!r}, and {reason}"
        if self.kind == "rounding":
            cause = f"the largest kernel error is {self.detail} ({self.name!r}), but the model amplifies it"
        else:
            cause = f"{self.kind} {self.name!r}{f' ({self.detail})' if self.detail else ''} changed the result"
        return f"{cause}: {effect}"


def get_original_names(imported: ImportedModel, value: Value) -> tuple[str | None, str]:
    """Return the names in the model `imported` of the node that `value` originates from, and of that node's output."""
    node = next(iter(value.origins), None)
    return node, imported.node_outputs.get(node, node) if node else str(value)
