"""A reader and a writer for named tensors in `.npz` files, neither of which uses pickle."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.tools.common import atomic


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Return the arrays of the `.npz` file `path` by name."""
    with zipfile.ZipFile(path) as archive:
        arrays = {x: np.lib.format.read_array(archive.open(x), allow_pickle=False) for x in archive.namelist()}
        return {member.removesuffix(".npy"): array for member, array in arrays.items()}


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write `arrays` to the `.npz` file `path` atomically, so that a failure preserves an existing file."""
    # `np.savez` takes names as keyword arguments, so a tensor named "file" would conflict with its own parameter.
    with atomic.replace_file(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, array in arrays.items():
            member = name.replace("\0", r"\x00") + ".npy"  # zipfile would truncate the name at a NUL
            # float32 represents every value of the types that NumPy lacks: bfloat16, and those of 8 bits or fewer.
            stored = array if is_storable(array.dtype) else array.astype(np.float32)
            with archive.open(member, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, stored, allow_pickle=False)


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Return whether NumPy's file formats support `dtype`."""
    return dtype.type.__module__ == "numpy"
