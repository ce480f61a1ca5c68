"""Construction of a `Program`, apart from its object files, from what the driver has recorded."""

import numpy as np

from graphkiln.codegen.driver import Driver
from graphkiln.ir import Graph, Input, Symbol, Value, dims
from graphkiln.ir.control import DynamicRank
from graphkiln.memory import allocate_constants
from graphkiln.program import DYNAMIC_RANK_SHAPE, IoBinding, Program, TensorInfo
from graphkiln.target.target import Target


def create_tensor_info(name: str, value: Value) -> TensorInfo:
    """Return the `TensorInfo` of the input or output `value` named `name`."""
    shape = DYNAMIC_RANK_SHAPE if isinstance(value.op, DynamicRank) else dims.get_display_shape(value.shape)
    return TensorInfo(name, value.dtype, shape)


def build_program(graph: Graph, driver: Driver, target: Target) -> Program:
    """Return the program for `graph`, which `driver` has emitted for `target`, with empty object files."""
    plan, layout, inputs, outputs = driver.plan, driver.layout, [], []
    for value, buffer in zip(graph.inputs, plan.inputs, strict=True):
        assert isinstance(value.op, Input)
        dim_indices = tuple(layout.get_symbol_word(dim) if isinstance(dim, Symbol) else None for dim in value.shape)
        inputs.append(IoBinding(create_tensor_info(value.op.name, value), driver.locate_buffer(buffer)[0], dim_indices))
    for index, (value, buffer) in enumerate(zip(graph.outputs, plan.outputs, strict=True)):
        info = create_tensor_info(graph.output_names[index] if graph.output_names else f"output_{index}", value)
        dim_indices = tuple(driver.output_shape_indices[index] + axis for axis in range(value.rank))
        rank_index = layout.get_symbol_word(plan.rank_symbols[index]) if index in plan.rank_symbols else 0
        address_index, _ = driver.locate_buffer(buffer)
        outputs.append(IoBinding(info, address_index, dim_indices, not buffer.is_external, rank_index))
    constants = allocate_constants(driver.constant_bytes)
    for buffer, offset in driver.constant_offsets.items():
        assert buffer.data is not None
        np.ndarray(buffer.data.shape, buffer.dtype, constants, offset)[...] = buffer.data
    return Program(
        constants=constants,
        cpu=target.cpu,
        features=tuple(sorted(target.features)),
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        context_words=layout.word_count,
        slot_count=1 + plan.slot_count,
        error_messages=tuple(driver.error_messages),
        kernels=tuple(driver.kernels),
    )
