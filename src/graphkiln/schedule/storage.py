"""The assignment of a graph's materialized tensors to buffers."""

from graphkiln.ir import Constant, Dim, Graph, Shape, Value
from graphkiln.loop_ir.indexing import MultiIndex, compute_offset, resolve_views
from graphkiln.lowering.layout import Layouts, compute_dense_strides
from graphkiln.lowering.lowered_ops import InPlaceConcat, map_slices_to_concats
from graphkiln.schedule.plan import Buffer, BufferView


def compute_row_major_strides(shape: Shape) -> Shape:
    return compute_dense_strides(shape, tuple(range(len(shape))))


class Storage:
    """The buffer views of the tensors of `graph`. The buffers in `constants` are shared with other graphs."""

    def __init__(self, graph: Graph, layouts: Layouts, constants: dict[Constant, Buffer]) -> None:
        self.graph, self.layouts, self._constants = graph, layouts, constants
        self.views: dict[Value, BufferView] = {}
        self._concats = map_slices_to_concats(graph)

    def bind_buffer(self, value: Value, buffer: Buffer) -> None:
        """Bind `value` to offset 0 of `buffer`, in the layout chosen for it."""
        self.views[value] = BufferView(buffer, 0, self.layouts.get_strides(value))

    def get_view(self, value: Value) -> BufferView:
        """Return the location of `value`, which must not be a view. Its buffer is created on the first call."""
        if value in self.views:
            return self.views[value]
        if concat := self._concats.get(value):
            assert isinstance(concat.op, InPlaceConcat)
            buffer, offset, strides = self.get_view(concat)
            for part in concat.inputs:
                self.views[part] = BufferView(buffer, offset, strides)
                offset += part.shape[concat.op.axis] * strides[concat.op.axis]
        elif isinstance(op := value.op, Constant):
            self.bind_buffer(value, self._constants.setdefault(op, Buffer(value.dtype, value.shape, op.array)))
        else:
            self.bind_buffer(value, Buffer(value.dtype, value.shape))
        return self.views[value]

    def locate_element(self, value: Value, index: MultiIndex) -> tuple[Buffer, Dim]:
        """Return the buffer and the address of the element `index` of `value`."""
        base, index = resolve_views(value, index)
        buffer, offset, strides = self.get_view(base)
        return buffer, offset + compute_offset(index, strides)

    def get_dense_view(self, value: Value) -> BufferView:
        """Return the location of `value`, which lowering has made dense and row-major."""
        return BufferView(*self.locate_element(value, (0,) * value.rank), compute_row_major_strides(value.shape))
