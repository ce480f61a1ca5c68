"""The tensor library that all frontends and rewrite rules share, with one module per family of operations."""
