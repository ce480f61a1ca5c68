"""The fixture that runs the loop IR verifier on every kernel that a test compiles in its own process."""

import pytest

from graphkiln.loop_ir.verifier import verify_kernel
from graphkiln.schedule import scheduler
from graphkiln.schedule.memory_planner import plan_memory
from graphkiln.schedule.plan import Launch, walk_steps


def list_launches(steps):
    return [step for step in walk_steps(steps) if isinstance(step, Launch)]


@pytest.fixture(scope="session", autouse=True)
def kernel_verification():
    """Verify the kernels just before memory planning, at which point they are final."""

    def verify_and_plan_memory(steps, outputs):
        for kernel, dtypes in {(x.kernel, tuple(buffer.dtype for buffer in x.arguments)) for x in list_launches(steps)}:
            verify_kernel(kernel, dtypes)
        return plan_memory(steps, outputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "plan_memory", verify_and_plan_memory)
        yield
