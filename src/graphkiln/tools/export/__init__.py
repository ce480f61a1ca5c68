"""Export of a model as an object file for C programs."""

from graphkiln.tools.export.exporter import Export, export

__all__ = ["Export", "export"]
