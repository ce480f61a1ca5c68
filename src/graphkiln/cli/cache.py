"""The `cache` command."""

from typing import Annotated

import typer

from graphkiln.cli.common.options import Json
from graphkiln.cli.common.terminal import print_json, print_table, print_text
from graphkiln.tools.cache import cache


def manage_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete all cache entries.")] = False, as_json: Json = False
) -> None:
    """List the cache of compiled models, or delete its entries with --clear."""
    result = cache(clear)
    if as_json:
        print_json(result)
    elif result.folder is None:
        print_text("no cache: there is no home directory, and GRAPHKILN_CACHE is not set")
    else:
        if rows := [(x.model, x.precision, f"{x.bytes / 2**20:.1f}", x.last_used) for x in result.entries]:
            print_table(("model", "precision", "MiB", "last used"), rows, ["MiB"])
        cleared = f", {result.cleared_bytes / 2**20:.1f} MiB deleted" if result.cleared_bytes else ""
        print_text(f"{result.folder}: {result.bytes / 2**20:.1f} of at most {result.most_bytes >> 20} MiB{cleared}")
