"""Values whose rank or container type is known only at run time.

Every tensor of the IR has a fixed rank, so such a value is a tagged union with one alternative for each rank. An
"item" is a tensor, a container of tensors (see `pytree`), or a `TaggedUnion` of those.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.pytree import flatten_tensors, get_structure, replace_tensors
from graphkiln.ir import Dim, ShapeGuards, Value, constant, dims
from graphkiln.ir.control import DynamicRank
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ops.control import extract_dim, trace_if, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import pad, reshape

#: The next condition, the next state and the scan outputs of one iteration.
LoopBodyResult: TypeAlias = tuple[Any, Sequence[Any], Sequence[Any]]
#: Traces one iteration, given the guards of the body, the iteration number and the state.
LoopBody: TypeAlias = Callable[[ShapeGuards, Value, Sequence[Any]], LoopBodyResult]


@dataclass(frozen=True)
class TaggedUnion:
    """A value that equals ``alternatives[tag]`` at run time. The inactive alternatives hold placeholder tensors."""

    tag: Dim
    alternatives: tuple[Any, ...]


#: A tensor whose rank may be known only at run time.
DynamicTensor: TypeAlias = Value | TaggedUnion


def get_alternatives(item: Any) -> tuple[Any, ...]:
    """Return the alternatives of `item`, or only `item` if it is not a union."""
    return item.alternatives if isinstance(item, TaggedUnion) else (item,)


def map_alternatives(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` to every alternative of `item`. It must be valid for placeholders too."""
    if isinstance(item, TaggedUnion):
        return TaggedUnion(item.tag, tuple(map(function, item.alternatives)))
    return function(item)


def merge_alternatives(function: Callable[[Any], Value], item: Any) -> Value:
    """Return `function` applied to the active alternative of `item`. All results must have one dtype and rank."""

    def select_item(index: int) -> list[Value]:
        if index == len(item.alternatives) - 1:
            return [function(item.alternatives[index])]
        is_active = constant(dims.is_equal(item.tag, index), BOOL)
        return trace_if(is_active, lambda _: [function(item.alternatives[index])], lambda _: select_item(index + 1))

    return select_item(0)[0] if isinstance(item, TaggedUnion) else function(item)


def require_first_alternative(item: Any, guards: ShapeGuards) -> Any:
    """Return the first alternative of `item`, and add to `guards` that it is the active one."""
    if isinstance(item, TaggedUnion):
        guards.require_equal(item.tag, 0, "subgraph output has rank variant {}, but only variant {} was compiled")
    return get_alternatives(item)[0]


def convert_to_output(item: Any, name: str) -> Any:
    """Return `item`, the output `name`, as a `DynamicRank` node if it is a union of tensors, or else unchanged.

    The tensors must have one dtype.
    """
    if not isinstance(item, TaggedUnion) or not all(isinstance(x, Value) for x in item.alternatives):
        return item
    if len(types := {x.dtype.name for x in item.alternatives}) > 1:
        raise GraphkilnError(f"output {name!r} has branch-dependent dtypes {sorted(types)}")
    max_rank = max(x.rank for x in item.alternatives)
    padded = merge_alternatives(lambda x: reshape(x, (*x.shape, *[1] * (max_rank - x.rank))), item)
    return DynamicRank(_look_up_tag(item, [x.rank for x in item.alternatives]))(padded)


def _look_up_tag(item: Any, table: Sequence[int]) -> Dim:
    """Return the entry of `table` for the active alternative of `item`."""
    tag = item.tag if isinstance(item, TaggedUnion) else 0
    return table[0] + dims.sum_dims(dims.is_equal(tag, index) * (entry - table[0]) for index, entry in enumerate(table))


class UnionLayout:
    """An encoding of items with several structures as tensor lists of fixed dtypes and ranks, as If and Loop require.

    The list holds the tensors of every alternative, preceded by the tag if there is more than one alternative.
    """

    def __init__(self, items: Iterable[Any]) -> None:
        self._examples: dict[Hashable, list[Any]] = {}
        for item in items:
            self.add_item(item)

    def __len__(self) -> int:
        return len(self._examples)

    def add_item(self, item: Any) -> None:
        for alternative in get_alternatives(item):
            self._examples.setdefault(get_structure(alternative), []).append(alternative)

    def flag_new_structure(self, item: Any) -> Dim:
        """Return 1 where the active alternative of `item` has a structure that was not added, else 0."""
        return _look_up_tag(item, [int(get_structure(x) not in self._examples) for x in get_alternatives(item)])

    def encode_item(self, item: Any) -> list[Value]:
        """Return the tensor list for `item`, with placeholders for the structures that it does not have."""
        present = {get_structure(alternative): alternative for alternative in get_alternatives(item)}
        tensors = []
        if len(self) > 1:
            tags = {structure: tag for tag, structure in enumerate(self._examples)}
            table = [tags.get(get_structure(x), 0) for x in get_alternatives(item)]
            tensors.append(constant(_look_up_tag(item, table), INT64))
        for structure, examples in self._examples.items():
            if structure in present:
                tensors += flatten_tensors(present[structure])
            else:
                tensors += map(_create_placeholder, zip(*map(flatten_tensors, examples), strict=True))
        return tensors

    def decode_item(self, tensors: Iterator[Value], read_tag: Callable[[Value], Value] = lambda tag: tag) -> Any:
        """Return the item encoded by the next `tensors`. `read_tag` maps the tag tensor to a scalar."""
        tag = extract_dim(read_tag(next(tensors)), "tag", 0, len(self) - 1) if len(self) > 1 else 0
        alternatives = tuple(replace_tensors(examples[0], tensors) for examples in self._examples.values())
        return alternatives[tag] if isinstance(tag, int) else TaggedUnion(tag, alternatives)


def _create_placeholder(examples: Sequence[Value]) -> Value:
    """Return zeros that keep the static dimensions on which `examples` agree, and are empty along the other axes."""
    columns = zip(*(x.shape for x in examples), strict=True)
    shape = [sizes[0] if isinstance(sizes[0], int) and len(set(sizes)) == 1 else 0 for sizes in columns]
    return full(shape, 0, examples[0].dtype)


def encode_items(layouts: Sequence[UnionLayout], items: Iterable[Any]) -> list[Value]:
    """Encode each of `items` with its entry of `layouts`, and concatenate the tensor lists."""
    return [tensor for layout, item in zip(layouts, items, strict=True) for tensor in layout.encode_item(item)]


class _StateLayoutError(Exception):
    """A request to trace a loop again, because its body returned a state with a new structure."""


def build_loop(
    max_iterations: Value | Dim, condition: Any, state: Sequence[Any], body: LoopBody, guards: ShapeGuards
) -> tuple[list[Any], list[Any]]:
    """Trace a loop of `body` on `state`, bounded by `max_iterations` and `condition`, adding its guards to `guards`.

    Return the final state, which consists of items, and the scan outputs. The state may change its rank between
    iterations. A scan output must have one rank in all iterations of a run.
    """
    state_layouts = [UnionLayout([item]) for item in state]
    scan_layouts: list[UnionLayout] = []

    def trace_body(body_guards: ShapeGuards, iteration: Value, tensors: Sequence[Value]) -> LoopBodyResult:
        remaining = iter(tensors)
        arguments = [layout.decode_item(remaining) for layout in state_layouts]
        next_condition, next_state, scan_outputs = body(body_guards, iteration, arguments)
        alternative_count = sum(map(len, state_layouts))
        for layout, initial, item in zip(state_layouts, state, next_state, strict=True):
            _check_state_types(initial, item)
            if len(layout) <= limits.MAX_DYNAMIC_RANK:
                layout.add_item(item)
            elif (is_new := layout.flag_new_structure(item)) != 0:
                body_guards.require_equal(is_new, 0, f"loop state has more than {len(layout)} different ranks")
        if sum(map(len, state_layouts)) > alternative_count:
            raise _StateLayoutError
        scan_layouts[:] = (UnionLayout([item]) for item in scan_outputs)
        encoded_state = encode_items(state_layouts, next_state)
        return _convert_condition(next_condition), encoded_state, encode_items(scan_layouts, scan_outputs)

    def read_common_tag(tags: Value) -> Value:
        tag = reduce(pad(tags, [1], [0]), "max", [0])
        tag_difference = extract_dim(reduce(tag - tags, "add", [0]), "tag_spread")
        guards.require_equal(tag_difference, 0, "scan output rank variants differ by {}, expected {}")
        return tag

    while True:
        try:
            initial_state = encode_items(state_layouts, state)
            results = iter(trace_loop(max_iterations, _convert_condition(condition), initial_state, trace_body))
        except _StateLayoutError:
            continue
        final_state = [layout.decode_item(results) for layout in state_layouts]
        return final_state, [layout.decode_item(results, read_common_tag) for layout in scan_layouts]


def _convert_condition(condition: Any) -> Value | bool:
    return condition if isinstance(condition, bool) else merge_alternatives(lambda x: reshape(x, ()), condition)


def _check_state_types(before: Any, after: Any) -> None:
    """Raise ShapeError unless the loop states `before` and `after` have the same container type and dtype."""
    types = {
        (type(x), *dict.fromkeys(tensor.dtype for tensor in flatten_tensors(x)))
        for x in (*get_alternatives(before), *get_alternatives(after))
    }
    if len(types) > 1:
        raise ShapeError(f"loop state changes its type from {before} to {after}")
