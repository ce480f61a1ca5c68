"""The HTML report of `inspect --html`."""

from graphkiln.tools.page.report import write_page

__all__ = ["write_page"]
