"""Scheduling of a lowered graph: operator fusion, kernel descriptions, deduplication and memory planning."""
