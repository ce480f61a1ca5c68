"""The `passes` tool: a listing of the optimization passes."""


def passes() -> dict[str, str]:
    """Return the summary of each pass by the name that `disable` accepts, in the order of first execution."""
    from graphkiln.passes import PASSES

    return {optimizer_pass.name: optimizer_pass.summary for optimizer_pass in PASSES}
