"""Importers that translate model files to graphs, with one package per format."""

from graphkiln.frontends.common.interface import ImportedModel
from graphkiln.frontends.formats import import_model

__all__ = ["ImportedModel", "import_model"]
