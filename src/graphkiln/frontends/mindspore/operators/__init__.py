"""The operators, one module a family. Importing this package registers them."""

from graphkiln.frontends.mindspore.operators import (  # noqa: F401 - registers the operators
    activations,
    arithmetic,
    generators,
    indexing,
    linear,
    normalization,
    pooling,
    python_builtins,
    recurrent,
    reductions,
    resize,
    shapes,
    slicing,
)
