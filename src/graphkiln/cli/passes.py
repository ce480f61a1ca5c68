"""The `passes` command."""

from graphkiln.cli.common.options import Json
from graphkiln.cli.common.terminal import print_json, print_table
from graphkiln.tools.passes import passes


def list_passes(as_json: Json = False) -> None:
    """List the optimization passes in execution order."""
    if as_json:
        print_json(passes())
    else:
        print_table(("pass", "summary"), passes().items())
