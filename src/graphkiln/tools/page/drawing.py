"""The drawing of a graph for the HTML report, partitioned so that layout takes linear time and edges stay short."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from graphkiln.ir import Constant, Graph, Input, Loop, Value, dims
from graphkiln.ir.printer import format_attributes
from graphkiln.program import KernelInfo
from graphkiln.tools.common.launches import Launch
from graphkiln.tools.page.layout import Box, compute_layout

_NODES_PER_PARTITION = 80
_MAX_LABEL_LENGTH = 34
_COPY_OPERATIONS = frozenset({"copy", "piece"})


def _flatten_graph(graph: Graph) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Yield each node of `graph` with its operands. A subgraph precedes its branch or loop and reads its operands."""
    for node in graph.nodes:
        subgraphs = node.op.get_subgraphs()
        control_count = 2 if isinstance(node.op, Loop) else 1
        for subgraph in subgraphs:
            arguments = dict(zip(subgraph.inputs[control_count - 1 :], node.inputs[control_count:], strict=True))
            yield from ((x, [arguments[x]] if x in arguments else inputs) for x, inputs in _flatten_graph(subgraph))
        results = [x for subgraph in subgraphs for x in subgraph.outputs]
        yield node, [*node.inputs[:control_count], *results] if subgraphs else node.inputs


def _format_type(value: Value) -> str:
    return f"{value.dtype}{dims.format_shape(value.shape)}"


def _format_constant(value: Value) -> str:
    assert isinstance(value.op, Constant)
    return f"{float(value.op.array.item()):.4g}" if value.size == 1 else "x".join(map(str, value.shape))


def _truncate_label(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


class Drawing:
    """The boxes, edges and per-launch clusters of a graph. A constant has no box, and appears in its users' labels."""

    def __init__(self, graph: Graph, launches: Sequence[Launch] = ()) -> None:
        self._graph = graph
        self._inputs = {x: y for x, y in _flatten_graph(graph) if not isinstance(x.op, Constant) or x in graph.outputs}
        self._indices = {node: index for index, node in enumerate(self._inputs)}
        #: The inputs of each node that have a box, without duplicates.
        self._operands = {x: [y for y in dict.fromkeys(self._inputs[x]) if y in self._indices] for x in self._inputs}
        self._launches: dict[Value, list[int]] = {node: [] for node in self._inputs}
        for launch_index, (_, nodes) in enumerate(launches):
            for node in filter(self._indices.__contains__, nodes):
                self._launches[node].append(launch_index)
        self._users: dict[Value, list[Value]] = {node: [] for node in self._inputs}
        for node, operands in self._operands.items():
            for operand in operands:
                self._users[operand].append(node)
        self._clusters = self._assign_clusters([launch.kernel for launch in launches])
        self._partitions = self._partition_nodes()
        self._partition_indices = {node: index for index, nodes in enumerate(self._partitions) for node in nodes}

    def convert_to_json(self) -> dict[str, Any]:
        """Return the nodes and the laid-out partitions in the form that page.js reads."""
        partitions = list(map(self._draw_partition, self._partitions))
        return {"nodes": list(map(self._describe_node, self._inputs)), "partitions": partitions}

    def _assign_clusters(self, kernels: Sequence[KernelInfo]) -> dict[Value, int]:
        """Map each node to its last launch in `kernels` that is not a plain copy, and a view to its users' launch."""
        clusters: dict[Value, int] = {}
        for node in reversed(self._inputs):
            if isinstance(node.op, Input):
                continue
            if indices := self._launches[node]:
                clusters[node] = max(indices, key=lambda i: (not _COPY_OPERATIONS.issuperset(kernels[i].operations), i))
            elif len(candidates := {clusters.get(user) for user in self._users[node]}) == 1 and None not in candidates:
                clusters[node] = clusters[self._users[node][0]]
        return clusters

    def _partition_nodes(self) -> list[list[Value]]:
        """Partition the nodes, keeping each cluster together and each node without operands with its first user."""
        last_indices = {self._clusters.get(node): index for node, index in self._indices.items()}
        sort_keys: dict[Value, int] = {}
        for node in reversed(self._inputs):
            if (cluster := self._clusters.get(node)) is not None:
                sort_keys[node] = last_indices[cluster]
            elif not self._operands[node] and self._users[node]:
                sort_keys[node] = min(sort_keys.get(user, self._indices[user]) for user in self._users[node])
            else:
                sort_keys[node] = self._indices[node]
        partitions: list[list[Value]] = []
        for _, group in itertools.groupby(sorted(self._inputs, key=sort_keys.__getitem__), sort_keys.__getitem__):
            if not partitions or len(partitions[-1]) >= _NODES_PER_PARTITION:
                partitions.append([])
            partitions[-1] += group
        return partitions

    def _get_io_names(self, node: Value) -> tuple[list[str], list[str]]:
        """Return the names under which `node` is a graph input, and those under which it is a graph output."""
        inputs = [node.op.name] if isinstance(node.op, Input) and node in self._graph.inputs else []
        outputs = zip(self._graph.output_names, self._graph.outputs, strict=True)
        return inputs, [name for name, x in outputs if x is node]

    def _describe_node(self, node: Value) -> dict[str, Any]:
        inputs, outputs = self._get_io_names(node)
        return {
            "kind": node.op.kind,
            "type": _format_type(node),
            "attributes": format_attributes(node.op),
            "constants": [_format_type(x) for x in self._inputs[node] if x not in self._indices],
            "sources": node.origins,
            "inputs": inputs,
            "outputs": outputs,
            "operands": [self._indices[x] for x in self._operands[node]],
            "users": [self._indices[x] for x in self._users[node]],
            "launches": self._launches[node],
            "partition": self._partition_indices[node],
        }

    def _format_label(self, node: Value) -> list[str]:
        inputs, outputs = self._get_io_names(node)
        constants = (_format_constant(x) for x in self._inputs[node] if x not in self._indices)
        title = " ".join([node.op.kind, *inputs, *constants])
        origin = [_truncate_label(name[::-1])[::-1] for name in node.origins[-1:]]  # a path's suffix identifies it best
        return list(map(_truncate_label, [title, _format_type(node), *origin, *(f"output {name}" for name in outputs)]))

    def _draw_partition(self, nodes: Sequence[Value]) -> dict[str, Any]:
        """Lay out `nodes`, adding a link box for each operand, and for the first user, in another partition."""
        boxes = [Box(self._indices[node], self._format_label(node), self._clusters.get(node)) for node in nodes]
        box_indices = {node: index for index, node in enumerate(nodes)}
        members, edges = set(nodes), []

        def add_link_box(node: Value, prefix: str) -> int:
            boxes.append(Box(self._indices[node], [f"{prefix} {node.op.kind} %{self._indices[node]}"], is_link=True))
            return len(boxes) - 1

        for node in nodes:
            for operand in self._operands[node]:
                if operand not in box_indices:
                    box_indices[operand] = add_link_box(operand, "from")
                edges.append((box_indices[operand], box_indices[node]))
            if external_users := [user for user in self._users[node] if user not in members]:
                edges.append((box_indices[node], add_link_box(external_users[0], "to")))
        return compute_layout(boxes, edges)
