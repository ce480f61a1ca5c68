"""Box placement and edge routing with Graphviz, which receives only box dimensions and no name from a model."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pygraphviz

_POINTS_PER_INCH = 72
#: The metrics of the fonts in page.css.
_CHAR_WIDTH_PX, _LINE_HEIGHT_PX, _PADDING_PX = 6.7, 14, 10


class Box(NamedTuple):
    """A labelled rectangle for one node."""

    node_index: int
    lines: Sequence[str]
    #: The launch whose cluster contains the box.
    launch_index: int | None = None
    #: Whether the box refers to a node in another partition.
    is_link: bool = False


def compute_layout(boxes: Sequence[Box], edges: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """Lay out `boxes` and the `edges` between their indices. A rectangle in the result is left, top, width, height."""
    graph = pygraphviz.AGraph(directed=True, newrank="true", ranksep=0.28, nodesep=0.2)
    graph.node_attr.update(shape="box", label="", fixedsize="true")
    graph.edge_attr.update(arrowsize=0.6)
    members: dict[int, list[int]] = {}
    sizes = []
    for index, (_, lines, launch_index, _) in enumerate(boxes):
        width, height = round(_CHAR_WIDTH_PX * max(map(len, lines)) + _PADDING_PX), _LINE_HEIGHT_PX * len(lines) + 6
        sizes.append((width, height))
        graph.add_node(index, width=width / _POINTS_PER_INCH, height=height / _POINTS_PER_INCH)
        if launch_index is not None:
            members.setdefault(launch_index, []).append(index)
    graph.add_edges_from(edges)
    clusters = {i: graph.add_subgraph(members[i], f"cluster{i}", margin=_LINE_HEIGHT_PX + 4) for i in members}
    graph.layout("dot")

    *_, width, height = _parse_coordinates(graph.graph_attr["bb"])

    def get_box_rectangle(index: int) -> list[int]:
        (x, y), (w, h) = _parse_coordinates(graph.get_node(index).attr["pos"]), sizes[index]
        return [x - w // 2, height - y - h // 2, w, h]

    def parse_bounding_box(corners: str) -> list[int]:
        left, bottom, right, top = _parse_coordinates(corners)
        return [left, height - top, right - left, top - bottom]

    def format_svg_path(spline: str) -> str:
        """Convert the Graphviz `spline`, "e,TIP" followed by Bézier control points, to SVG path data."""
        tip, start, *rest = (f"{x},{height - y}" for x, y in map(_parse_coordinates, spline.removeprefix("e,").split()))
        return f"M{start}C{' '.join(rest)}L{tip}"

    return {
        "width": width,
        "height": height,
        "boxes": [[box.node_index, box.is_link, box.lines, get_box_rectangle(i)] for i, box in enumerate(boxes)],
        "clusters": [[i, parse_bounding_box(cluster.graph_attr["bb"])] for i, cluster in clusters.items()],
        "edges": [format_svg_path(spline) for edge in graph.edges_iter() if (spline := edge.attr["pos"])],
    }


def _parse_coordinates(text: str) -> list[int]:
    return [round(float(number)) for number in text.split(",")]
