"""The ONNX operator functions, with one module per operator category. Importing this package registers them all."""

from graphkiln.frontends.common.registry import import_submodules

import_submodules(__name__)
