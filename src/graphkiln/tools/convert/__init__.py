"""The `convert` tool: conversion of a model to an optimized .kiln file."""

from graphkiln.tools.convert.conversion import Conversion, convert

__all__ = ["Conversion", "convert"]
