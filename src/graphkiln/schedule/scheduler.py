"""The scheduler, which orders a graph's kernels, shape guards and control flow into an execution plan."""

from collections.abc import Sequence

from graphkiln import ir
from graphkiln.ir import Graph, ShapeGuard, Symbol, Value, dims
from graphkiln.loop_ir.indexing import get_view_base
from graphkiln.lowering.layout import Layouts
from graphkiln.lowering.loop_state import AppendingLoop
from graphkiln.lowering.pipeline import LoweredGraph
from graphkiln.schedule import plan
from graphkiln.schedule.deduplication import deduplicate_kernels
from graphkiln.schedule.fusion import Fusion, FusionGroup
from graphkiln.schedule.kernel_builder import build_kernels
from graphkiln.schedule.kernel_cost import estimate_kernel_cost
from graphkiln.schedule.memory_planner import find_reusable_buffers, plan_memory
from graphkiln.schedule.plan import Buffer, BufferView, Step
from graphkiln.schedule.storage import Storage, compute_row_major_strides
from graphkiln.target.target import Target


def _get_node_name(node: Value) -> str:
    return next(iter(node.origins), node.op.kind)


def _create_buffers(values: Sequence[Value]) -> list[Buffer]:
    return [Buffer(x.dtype, x.shape) for x in values]


def _create_dense_views(buffers: Sequence[Buffer]) -> list[BufferView]:
    return [BufferView(buffer, 0, compute_row_major_strides(buffer.shape)) for buffer in buffers]


class _Scheduler:
    def __init__(self, target: Target, layouts: Layouts) -> None:
        self._target, self._layouts = target, layouts
        self._constants: dict[ir.Constant, Buffer] = {}
        self._allocated: set[Buffer] = set()

    def build_steps(
        self, graph: Graph, inputs: Sequence[BufferView], outputs: Sequence[Buffer], guards: Sequence[ShapeGuard]
    ) -> list[Step]:
        """Return the steps that compute the `outputs` of `graph` from `inputs` and check `guards`.

        Each guard runs as soon as its symbols are defined.
        """
        storage = Storage(graph, self._layouts, self._constants)
        groups = Fusion(graph, self._layouts, self._target.lanes).groups
        storage.views.update(zip(graph.inputs, inputs, strict=True))
        for x, buffer in zip(graph.outputs, outputs, strict=True):
            storage.bind_buffer(get_view_base(x), buffer)
        positions = {node: position for position, node in enumerate(graph.nodes)}
        undefined = set(graph.definers)
        steps: list[Step] = [guard for guard in guards if not guard.symbols & undefined]
        results: dict[Value, list[Buffer]] = {}
        for node in graph.nodes:
            op = node.op
            if node in groups:
                steps += self._build_launches(groups[node], storage, positions)
            elif isinstance(op, ir.BindSymbol):
                storage.views[node] = storage.get_dense_view(node.inputs[0])
                steps.append(plan.ReadDim(op.symbol, storage.views[node], _get_node_name(node)))
            elif isinstance(op, ir.ControlFlow):
                results[node] = [Buffer(*result_type) for result_type in op.result_types]
                operands = list(map(storage.get_dense_view, node.inputs))
                steps.append(self._build_control_flow(node, operands, results[node]))
            elif isinstance(op, ir.Result):
                storage.bind_buffer(node, results[node.inputs[0]][op.position])
            if op.get_defined_symbols():
                pending = [guard for guard in guards if guard.symbols & undefined]
                undefined.difference_update(op.get_defined_symbols())
                steps += (guard for guard in pending if not guard.symbols & undefined)
        return steps

    def _build_launches(self, group: FusionGroup, storage: Storage, positions: dict[Value, int]) -> list[Step]:
        """Return the steps that allocate in `storage` and launch `group`, with its nodes ordered by `positions`."""
        buffers = dict.fromkeys(storage.get_view(x).buffer for x in (group.root, *group.extra_outputs))
        allocations = [plan.Allocate(x) for x in buffers if x not in self._allocated and not x.is_external]
        self._allocated.update(buffers)
        members, shape = sorted(group.members, key=positions.__getitem__), (group.anchor or group.root).shape
        operations = tuple(node.op.kind for node in members)
        origins = tuple(dict.fromkeys(origin for node in members for origin in node.origins))
        steps: list[Step] = [*allocations]
        for kernel, inliner in build_kernels(group, storage, self._target):
            arguments, indexing_nodes = list(inliner.arguments), list(map(_get_node_name, inliner.error_ids))
            cost = estimate_kernel_cost(kernel, arguments, group.anchor)
            for allocation in allocations:
                if allocation.buffer in arguments:
                    allocation.reusable_buffers = find_reusable_buffers(kernel, arguments, allocation.buffer)
            steps.append(plan.Launch(kernel, cost, arguments, indexing_nodes, shape, operations, origins))
        return steps

    def _build_control_flow(self, node: Value, operands: list[BufferView], results: list[Buffer]) -> Step:
        op = node.op
        if isinstance(op, ir.If):
            then_steps, else_steps = (self._build_branch(x, operands[1:], results, op.fresh_symbols) for x in op.graphs)
            return plan.Branch(operands[0], then_steps, else_steps, results)
        assert isinstance(op, ir.Loop)
        (body,), count, (max_iterations, condition, *values) = op.graphs, op.state_count, operands
        iteration, (next_condition, *outputs) = Buffer(ir.dtypes.INT64, ()), _create_buffers(body.outputs)
        is_appended = [isinstance(op, AppendingLoop) and index in op.appended_axes for index in range(count)]
        for index, (state, updated) in enumerate(zip(body.inputs[1 : 1 + count], body.outputs[1:], strict=False)):
            is_scattered = isinstance(updated.op, ir.Scatter) and updated.inputs[0] is state
            if is_scattered and body.use_counts[state] == 1 and not is_appended[index]:
                outputs[index] = results[index]  # updated in place
                self._allocated.add(results[index])
        inputs = [*_create_dense_views([iteration, *results[:count]]), *values[count:]]
        steps = self.build_steps(body, inputs, [next_condition, *outputs], body.guards)
        shapes = (x.shape for x in node.inputs[2:])
        states = list(map(plan.LoopState, values[:count], shapes, results, outputs, is_appended))
        scan_outputs = list(map(plan.ScanOutput, outputs[count:], results[count:]))
        control = (max_iterations, condition, iteration, next_condition)
        return plan.WhileLoop(*control, states, scan_outputs, steps, op.fresh_symbols, _get_node_name(node))

    def _build_branch(
        self, graph: Graph, inputs: list[BufferView], results: list[Buffer], unbacked_symbols: Sequence[Symbol]
    ) -> list[Step]:
        """Return the steps in which `graph` computes `results` from `inputs` and defines their `unbacked_symbols`."""
        outputs = [Buffer(x.dtype, x.shape, alias_of=result) for x, result in zip(graph.outputs, results, strict=True)]
        sizes = (pair for x, y in zip(results, outputs, strict=True) for pair in zip(x.shape, y.shape, strict=True))
        values = {dim: size for dim, size in sizes if isinstance(dim, Symbol) and dim in unbacked_symbols}
        return [*self.build_steps(graph, inputs, outputs, graph.guards), plan.AssignDims(values)]


def schedule_graph(lowered: LoweredGraph, target: Target) -> plan.ExecutionPlan:
    """Fuse the graph `lowered` into kernels for `target`, and plan its memory."""
    graph, layouts, ranks = lowered
    inputs, outputs, unbacked = _create_buffers(graph.inputs), _create_buffers(graph.outputs), graph.definers.keys()
    for buffer in (*inputs, *outputs):
        buffer.is_external = not dims.collect_symbols(*buffer.shape) & unbacked
    for index in ranks:
        outputs[index].is_external = False
    input_guards = [guard for guard in graph.guards if not guard.symbols & unbacked]
    data_guards = [guard for guard in graph.guards if guard.symbols & unbacked]
    steps = _Scheduler(target, layouts).build_steps(graph, _create_dense_views(inputs), outputs, data_guards)
    deduplicate_kernels(steps)
    rank_symbols = {index: Symbol("rank") for index in ranks}
    if ranks:
        steps.append(plan.AssignDims({rank_symbols[index]: rank for index, rank in ranks.items()}))
    return plan.ExecutionPlan(steps, inputs, outputs, input_guards, plan_memory(steps, outputs), rank_symbols)
