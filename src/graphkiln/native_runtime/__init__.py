"""Generators for the native runtime, which a model's code links against: the thread pool, allocators and bindings."""
