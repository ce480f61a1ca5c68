"""The memory planner: buffers whose live ranges do not overlap share a slot.

A slot grows at run time to the largest buffer assigned to it, so one plan serves all input shapes and also
data-dependent shapes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from graphkiln.ir import Dim, dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.schedule import plan
from graphkiln.schedule.kernels import Kernel
from graphkiln.schedule.plan import Buffer, Step
from graphkiln.schedule.tuned_kernels import GemmKernel, WinogradKernel


def find_reusable_buffers(kernel: Kernel, arguments: Sequence[Buffer], result: Buffer) -> tuple[Buffer, ...]:
    """Return the `arguments` that `kernel` can overwrite in place with `result`, which reduces memory traffic.

    Such a buffer has the dtype and size of `result`, and is read only at the address that is stored.
    """
    if not isinstance(kernel, (LoopNest, GemmKernel, WinogradKernel)):
        return ()
    read_addresses: dict[expr.BufferRef, set[Dim | None]] = defaultdict(set)
    if not isinstance(kernel, LoopNest):
        read_addresses[kernel.weights.buffer].add(None)
    stored = set()
    for node in expr.walk_exprs(leaf for leaf in expr.list_leaves(kernel) if isinstance(leaf, expr.Store)):
        match node:
            case expr.CacheWrite():  # it writes the result's memory before all elements are read
                return ()
            case expr.Store(expr.MemRef(int(index), address)) if arguments[index] is result:
                stored.add(address)
            case expr.Load(ref):
                read_addresses[ref.buffer].add(ref.address)
            case expr.BufferAddress(_, buffer):
                read_addresses[buffer].add(None)
    in_place = (x for i, x in enumerate(arguments) if len(stored) == 1 and read_addresses[i] == stored)
    return tuple(x for x in in_place if (x.dtype, dims.product(x.shape)) == (result.dtype, dims.product(result.shape)))


def _list_used_buffers(step: Step) -> list[Buffer]:
    """Return the buffers that `step` itself uses, without those of its nested steps."""
    match step:
        case plan.Allocate(buffer) | plan.ReadDim(source=plan.BufferView(buffer)):
            return [buffer]
        case plan.Launch():
            return step.arguments
        case plan.Branch():
            return [step.condition.buffer, *step.results]
        case plan.WhileLoop():
            control = (step.max_iterations.buffer, step.initial_condition.buffer, step.iteration, step.next_condition)
            states = (buffer for x in step.states for buffer in (x.initial.buffer, x.current, x.updated))
            return [*control, *states, *(buffer for output in step.scan_outputs for buffer in output)]
    return []


def _list_temporaries(step: Step) -> list[Buffer]:
    """Return the distinct buffers that need a slot and that `step` or its nested steps use."""
    buffers = dict.fromkeys(buffer.owner for nested in plan.walk_steps([step]) for buffer in _list_used_buffers(nested))
    return [buffer for buffer in buffers if buffer.data is None and not buffer.is_external]


class _SlotAllocator:
    """A linear-scan, best-fit allocator that never frees the slots of `outputs`."""

    def __init__(self, outputs: Iterable[Buffer]) -> None:
        self.slot_bytes: list[int] = []
        self._outputs = set(outputs)
        #: In the order freed. Ties go to the last, which is the most likely to be cached.
        self._free_slots: list[int] = []

    def _allocate_slot(self, buffer: Buffer) -> None:
        byte_count = math.prod(map(get_size_hint, buffer.shape)) * buffer.dtype.itemsize

        def compute_fit_penalty(slot: int) -> float:
            excess_bytes = self.slot_bytes[slot] - byte_count
            return -excess_bytes * 2 if excess_bytes < 0 else excess_bytes / 8

        if not self._free_slots:
            self._free_slots.append(len(self.slot_bytes))
            self.slot_bytes.append(0)
        buffer.slot = slot = min(reversed(self._free_slots), key=compute_fit_penalty)
        self._free_slots.remove(slot)
        self.slot_bytes[slot] = max(self.slot_bytes[slot], byte_count)

    def assign_slots(self, steps: list[Step]) -> None:
        """Assign a slot to each temporary that is first used in `steps`, and free it after its last use."""
        temporaries = list(map(_list_temporaries, steps))
        last_use = {buffer: index for index, buffers in enumerate(temporaries) for buffer in buffers}
        last_use |= dict.fromkeys(self._outputs, len(steps))
        owned: set[Buffer] = set()
        for index, (step, used) in enumerate(zip(steps, temporaries, strict=True)):
            if isinstance(step, plan.Allocate) and used and used[0].slot is None:
                launch_index = next(n for n in range(index, len(steps)) if isinstance(steps[n], plan.Launch))
                if dead := next((x for x in step.reusable_buffers if x in owned and last_use[x] == launch_index), None):
                    used[0].slot = dead.slot
                    owned ^= {dead, used[0]}
            for buffer in (buffer.owner for buffer in _list_used_buffers(step)):
                if buffer in used and buffer.slot is None:
                    self._allocate_slot(buffer)
                    owned.add(buffer)
            for block in plan.list_blocks(step):
                self.assign_slots(block)
            self._free_slots += (x.slot for x in used if x in owned and last_use[x] == index and x.slot is not None)


def plan_memory(steps: list[Step], outputs: Iterable[Buffer]) -> int:
    """Assign a slot to each temporary buffer of `steps`, keeping `outputs` live, and return the slot count."""
    allocator = _SlotAllocator(outputs)
    allocator.assign_slots(steps)
    return len(allocator.slot_bytes)
