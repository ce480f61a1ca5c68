"""An implementation of ``onnx.backend``, the interface through which ONNX's tests and some converters run models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper
from onnx.backend import base

from graphkiln.errors import GraphkilnError
from graphkiln.loader import load


def _create_feed(inputs: Any, names: Sequence[str]) -> dict[str, np.ndarray[Any, Any]]:
    """Convert `inputs`, a dict or one or more tensors in the order of `names`, to a dict of arrays."""
    if not isinstance(inputs, Mapping):
        ordered = inputs if isinstance(inputs, Sequence) else [inputs]
        if len(ordered) != len(names):
            raise GraphkilnError(f"expected {len(names)} inputs, got {len(ordered)}: the input names are {list(names)}")
        inputs = dict(zip(names, ordered, strict=True))
    return {
        name: numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for name, x in inputs.items()
    }


class PreparedModel(base.BackendRep):
    """A compiled model behind ONNX's `BackendRep` interface."""

    def __init__(self, model: ModelProto, **options: Any) -> None:
        self.model = load(model, **options)
        self._output_names = [x.name for x in model.graph.output]
        self._outputs_type = base.namedtupledict("Outputs", self._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, given in order or by name, ignoring `kwargs`.

        The outputs can be indexed by position or by name.
        """
        outputs = self.model.run(_create_feed(inputs, [x.name for x in self.model.inputs]))
        return self._outputs_type(*(outputs[name] for name in self._output_names))


class Backend(base.Backend):
    """The ONNX backend that compiles models for the CPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Compile `model` for `device`, which must be the CPU. `kwargs` are the options of `graphkiln.load`."""
        if not cls.supports_device(device):
            raise GraphkilnError(f"device must be 'CPU', got {device!r}")
        # ONNX's test runner passes its tolerances to every backend.
        return PreparedModel(model, **{name: x for name, x in kwargs.items() if name not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run `node` as a single-node model on `inputs` and `device` with `kwargs`, ignoring `outputs_info`."""
        arrays = _create_feed(inputs, [name for name in node.input if name])
        elem_types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in arrays.items()}
        input_infos = [helper.make_tensor_value_info(name, elem_types[name], x.shape) for name, x in arrays.items()]
        output_infos = [ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, input_infos, output_infos)
        opset = kwargs.pop("opset_version", 1 if node.domain else defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device, **kwargs).run(arrays)


# ONNX's test runner looks these functions up on the module.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
