"""Specialization of a list of translation tasks on the run-time values that determine a rank or a branch.

An operator calls `resolve_condition` or `resolve_dim`. If the result is known only at run time, the task is translated
once for each possible result, and so are the following tasks until the ranks of their results agree again. That region
becomes a tree of If nodes. Results whose ranks still differ at its end leave it as a `TaggedUnion`.

A case that cannot be translated becomes an error for the runs that select it.
"""

from __future__ import annotations

from collections import ChainMap, Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.dim_simplifier import DimSimplifier
from graphkiln.frontends.common.nodes import record_provenance
from graphkiln.frontends.common.pytree import get_structure
from graphkiln.frontends.common.tagged_unions import TaggedUnion, UnionLayout, encode_items, get_alternatives
from graphkiln.ir import Dim, ShapeGuards, Value, constant, dims, dtypes, try_fold_symbolic
from graphkiln.ir.value import allocate_serial, assign_origins
from graphkiln.ops.control import forbid_branch, join_branches
from graphkiln.ops.views import reshape

#: A region ends once it exceeds this many cases, so that independent decisions do not multiply.
_TARGET_CASE_COUNT = 8
#: Beyond this many cases in one region, a size is required to have one of its possible values.
_MAX_CASE_COUNT = 64
#: Integer tensors of up to this many elements may be shapes, axes or ranks.
_MAX_SHAPE_TENSOR_SIZE = 2 * limits.MAX_RANK

#: A boolean tensor of one element, or a dimension.
Selector: TypeAlias = Value | Dim
Bindings: TypeAlias = ChainMap[Any, Any]


class PathCondition:
    """The facts that hold where a task is translated: the guards so far, and the value of each resolved selector."""

    def __init__(self, guards: ShapeGuards, decisions: dict[Selector, int] | None = None) -> None:
        """Create a path with `guards` and `decisions`, by default those of the active task, as a loop body requires."""
        if decisions is None:
            decisions = dict(active.path.decisions) if (active := _active_task.get()) else {}
        self.guards = guards
        self.decisions: dict[Selector, int] = decisions
        self.simplify = DimSimplifier(guards)


class Task(NamedTuple):
    """The translation of one model node. `translate` looks up `reads` in the bindings and binds `writes`."""

    name: str
    reads: Collection[Hashable]
    writes: Collection[Hashable]
    translate: Callable[[Bindings, PathCondition], None]


class _ActiveTask(NamedTuple):
    path: PathCondition
    first_serial: int


_active_task: ContextVar[_ActiveTask | None] = ContextVar("active_task", default=None)


class _UnresolvedError(Exception):
    """A request to translate the active task once for each of the `candidates` for `selector`."""

    def __init__(self, selector: Selector, candidates: Sequence[int], is_speculative: bool) -> None:
        super().__init__()
        self.selector, self.candidates = selector, candidates
        #: The cases are not branches of the model, so any error in one of them only excludes that case.
        self.is_speculative = is_speculative


def resolve_condition(condition: Value) -> bool:
    """Return the value of the one-element tensor `condition` in the case that is being translated."""
    selector = condition if (array := try_fold_symbolic(condition)) is None else array.item()
    return bool(selector if isinstance(selector, int) else _get_decision(selector, (1, 0), is_speculative=False))


def resolve_dim(size: Dim, max_size: int) -> int:
    """Return the value of the dimension `size` in the active case. A run fails if it exceeds `max_size`."""
    if isinstance(size, int):
        return size
    candidates = [candidate for candidate in range(max_size + 1) if not dims.is_never_equal(size, candidate)]
    active = _active_task.get()
    # A symbol that the task itself defines would be a new symbol in each attempt.
    if not (active and candidates) or any(s.definer and s.definer.serial > active.first_serial for s in size.symbols):
        raise GraphkilnError(f"a rank depends on dimension {size}, which is not known at compile time")
    return _get_decision(size, candidates, is_speculative=True)


def _get_decision(selector: Selector, candidates: Sequence[int], is_speculative: bool) -> int:
    """Return the active value of `selector`, or request a case for each of `candidates`, flagged `is_speculative`."""
    active = _active_task.get()
    assert active is not None
    if selector not in active.path.decisions:
        raise _UnresolvedError(selector, candidates, is_speculative)
    return active.path.decisions[selector]


def specialize_item(item: Any, path: PathCondition) -> Any:
    """Return the alternative of `item` that is active on `path`, with the resolved dimensions made static."""
    if isinstance(item, TaggedUnion):
        item = item.alternatives[resolve_dim(item.tag, len(item.alternatives) - 1)]
    if path.decisions and isinstance(item, Value):
        return reshape(item, [path.decisions.get(size, size) for size in item.shape])
    return item


def _run_task(task: Task, items: Bindings, path: PathCondition) -> None:
    token = _active_task.set(_ActiveTask(path, allocate_serial()))
    try:
        task.translate(items, path)
    finally:
        _active_task.reset(token)


@dataclass
class _Case:
    """A node of a region's decision tree: a leaf, a leaf that has failed, or the parent of further cases."""

    items: Bindings
    path: PathCondition
    is_speculative: bool = False
    error: GraphkilnError | None = None
    split: _Split | None = None

    def get_leaves(self) -> Iterator[_Case]:
        if self.split is None:
            yield self
        else:
            for case in self.split.cases.values():
                yield from case.get_leaves()

    def get_valid_leaves(self) -> list[_Case]:
        return [leaf for leaf in self.get_leaves() if leaf.error is None]

    def join_leaves(self, get_results: Callable[[_Case], list[Value]]) -> list[Value]:
        """Return tensors that hold the `get_results` of the leaf that is selected at run time."""
        if (split := self.split) is None:
            return get_results(self)
        record_provenance((), split.build_guards(), split.node, split.first_serial, self.path.guards)
        *others, (last_value, last) = ((value, case) for value, case in split.cases.items() if case.get_valid_leaves())
        results, branch_guards = last.join_leaves(get_results), last.path.guards
        if not others:
            self.path.decisions |= last.path.decisions | {split.selector: last_value}
        for value, case in reversed(others):
            traces = [(case.join_leaves(get_results), case.path.guards), (results, branch_guards)]
            results = join_branches(split.build_condition(value), traces, split.first_serial)
            branch_guards = ShapeGuards()
            assign_origins(results, (split.node,), split.first_serial)
        self.path.guards += branch_guards
        return results


@dataclass
class _Split:
    """The cases of a decision tree node, one for each value of `selector`."""

    node: str
    selector: Selector
    cases: dict[int, _Case]
    first_serial: int = field(default_factory=allocate_serial)

    def build_condition(self, value: int) -> Value:
        """Return a boolean tensor that is true where the selector equals `value`."""
        if isinstance(self.selector, Value):
            return self.selector if value else ~self.selector
        if dims.is_always_within(self.selector, 0, 1):
            return constant(self.selector if value else 1 - self.selector, dtypes.BOOL)
        return constant(dims.is_equal(self.selector, value), dtypes.BOOL)

    def build_guards(self) -> ShapeGuards:
        """Return guards that fail if the selector has no case, or a case that could not be translated."""
        guards = ShapeGuards()
        if not isinstance(self.selector, Value):
            low, high = min(self.cases), max(self.cases)
            message = f"the dimension that selects a rank is {{}}, outside the compiled range {low} to {high}"
            guards.require_at_least(self.selector, low, message, self.selector)
            guards.require_at_least(high, self.selector, message, self.selector)
        for value, case in self.cases.items():
            if not case.get_valid_leaves():
                error = next(case.get_leaves()).error
                assert error is not None
                forbid_branch(self.build_condition(value), True, error, guards)
        return guards


class _Region:
    """A sequence of consecutive tasks that are translated once for each case."""

    def __init__(self, items: Bindings, path: PathCondition) -> None:
        self._root = _Case(items, path)
        self._written: dict[Hashable, None] = {}
        self._task_count = 0
        #: The names whose items cannot be merged without a union, or without losing a static shape.
        self.divergent: set[Hashable] = set()

    @property
    def case_count(self) -> int:
        return len(self._root.get_valid_leaves())

    def add_task(self, task: Task, request: _UnresolvedError | None = None) -> None:
        """Translate `task` in every case. The first task comes with the `request` that it raised."""
        if request is not None:
            self._split_case(self._root, task, request)
        for leaf in self._root.get_valid_leaves():
            self._translate_case(leaf, task)
        if not (leaves := self._root.get_valid_leaves()):
            raise next(leaf.error for leaf in self._root.get_leaves() if leaf.error)
        self._task_count += 1
        self._written |= dict.fromkeys(name for name in task.writes if all(name in leaf.items for leaf in leaves))
        # The results of a model's own If are merged immediately if their ranks agree, whatever their values.
        compares_values = self._task_count > 1 or any(leaf.is_speculative for leaf in leaves)
        names = self.divergent.union(self._written.keys() & task.writes)
        self.divergent = {x for x in names if _is_divergent([leaf.items[x] for leaf in leaves], compares_values)}

    def _translate_case(self, case: _Case, task: Task) -> None:
        try:
            _run_task(task, case.items, case.path)
        except _UnresolvedError as request:
            self._split_case(case, task, request)
        except GraphkilnError as error:
            if not (case.is_speculative or isinstance(error, ShapeError)):
                raise
            case.error = error
        for child in case.split.cases.values() if case.split else ():
            self._translate_case(child, task)

    def _split_case(self, case: _Case, task: Task, request: _UnresolvedError) -> None:
        candidates = request.candidates
        if request.is_speculative and sum(1 for _ in self._root.get_leaves()) >= _MAX_CASE_COUNT:
            # The operands of one node tend to have equal ranks, so repeat the previous decision.
            previous = next(reversed(case.path.decisions.values()), None)
            candidates = [value for value in candidates if value == previous] or candidates[:1]
        is_speculative = case.is_speculative or request.is_speculative
        cases = {}
        for value in candidates:
            path = PathCondition(ShapeGuards(), case.path.decisions | {request.selector: value})
            cases[value] = _Case(case.items.new_child(), path, is_speculative)

        case.split = _Split(task.name, request.selector, cases)

    def bind_results(self, is_live: Callable[[Hashable], bool]) -> None:
        """Build the If nodes, and bind the results for which `is_live` holds in the enclosing bindings."""
        names, leaves = list(filter(is_live, self._written)), self._root.get_valid_leaves()
        if len(leaves) == 1:
            self._root.join_leaves(lambda _: [])
            self._root.items.update({name: leaves[0].items[name] for name in names})
            return
        layouts = [UnionLayout(leaf.items[name] for leaf in leaves) for name in names]
        tensors = iter(self._root.join_leaves(lambda leaf: encode_items(layouts, (leaf.items[x] for x in names))))
        for name, layout in zip(names, layouts, strict=True):
            self._root.items[name] = layout.decode_item(tensors)


def _is_divergent(items: Sequence[Any], compares_values: bool) -> bool:
    """Return whether `items` differ in structure or, if `compares_values`, in their values as shape tensors.

    `items` are the values of one name in each case. If they diverge, their consumers belong to the region.
    """
    if len(items) == 1:
        return False
    if len({get_structure(x) for item in items for x in get_alternatives(item)}) > 1:
        return True
    if not compares_values or not all(map(_is_shape_tensor_candidate, items)):
        return False
    return len({(x.shape, None if (array := try_fold_symbolic(x)) is None else tuple(array.flat)) for x in items}) > 1


def _is_shape_tensor_candidate(item: Any) -> bool:
    is_static = isinstance(item, Value) and isinstance(item.size, int)
    return is_static and item.size <= _MAX_SHAPE_TENSOR_SIZE and not dtypes.is_float(item.dtype)


def _defer_task(task: Task, pending: Iterable[Task]) -> deque[Task]:
    """Return the `pending` tasks that are independent of `task`, then `task`, then the tasks that must follow it."""
    independent, dependent, reads, writes = [], [task], set(task.reads), set(task.writes)
    for other in pending:
        if writes.isdisjoint(other.reads) and writes.isdisjoint(other.writes) and reads.isdisjoint(other.writes):
            independent.append(other)
        else:
            dependent.append(other)
            reads.update(other.reads)
            writes.update(other.writes)
    return deque(independent + dependent)


def translate_tasks(tasks: Iterable[Task], outputs: Collection[Hashable], items: Bindings, path: PathCondition) -> None:
    """Translate the topologically sorted `tasks` on `path`, and bind at least `outputs` in `items`."""
    pending, deferred = deque(tasks), set()
    read_counts = Counter(name for task in pending for name in task.reads)

    def has_readers(names: Iterable[Hashable]) -> bool:
        return any(read_counts[name] for name in names)

    while pending:
        task = pending.popleft()
        try:
            _run_task(task, items, path)
        except _UnresolvedError as error:
            request = error
        else:
            read_counts.subtract(task.reads)
            continue
        region = _Region(items, path)
        region.add_task(task, request)
        if has_readers(region.divergent) and task.translate not in deferred:
            # Independent tasks must be translated before the region starts, or every case would get a copy of them.
            deferred.add(task.translate)
            if (pending := _defer_task(task, pending))[0] is not task:
                continue
            pending.popleft()
        read_counts.subtract(task.reads)
        max_case_count = max(region.case_count, _TARGET_CASE_COUNT)
        while has_readers(region.divergent) and region.case_count <= max_case_count:
            task = pending.popleft()
            region.add_task(task)
            read_counts.subtract(task.reads)
            region.divergent = set(filter(read_counts.__getitem__, region.divergent))
        region.bind_results(lambda name: name in outputs or read_counts[name] > 0)
