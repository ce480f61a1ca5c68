"""Test support that schedules small graphs without generating code."""

import numpy as np
from loop_ir.kernel_verification import list_launches

from graphkiln.ir import Graph, Input, dims
from graphkiln.lowering.pipeline import lower_graph
from graphkiln.schedule.scheduler import schedule_graph
from graphkiln.target.registry import get_cross_target


def schedule_function(function, *input_types, cpu="haswell"):
    """Return the launches that compute `function` for `cpu` on inputs of `input_types`, given as (dtype, shape)."""
    inputs = [Input(f"x{index}", np.dtype(dtype), shape)() for index, (dtype, shape) in enumerate(input_types)]
    outputs = function(*inputs)
    graph = Graph(inputs, outputs if isinstance(outputs, list) else [outputs])
    target = get_cross_target("x86_64", cpu)
    with dims.open_symbol_scope():
        return list_launches(schedule_graph(lower_graph(graph, target), target).steps)
