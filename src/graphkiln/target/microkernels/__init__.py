"""The GEMM microkernels. Each module is imported here, so that a new subclass of `Microkernel` needs no other edit."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
