"""The TFLite operator importers. Importing this package registers all of them."""

from graphkiln.frontends.common.registry import import_submodules

import_submodules(__name__)
