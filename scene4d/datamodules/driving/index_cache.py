"""Dataset indexes: built once, cached outside the dataset, and memory-mapped so that workers share them."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from scene4d.io.files import get_cache_directory
from scene4d.utils.errors import UserError


class ArrayIndex:
    """Named, memory-mapped arrays. Pickling passes the directory, not the data."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in directory.glob("*.npy")}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ArrayIndex, (self.directory,)


open_index = lru_cache(maxsize=8)(ArrayIndex)  # for datasets with too many indexes to keep them all mapped


def load_or_build_index(
    name: str, files: Iterable[Path], build: Callable[[], Mapping[str, np.ndarray]], options: object = None
) -> ArrayIndex:
    """Open the cached index, after building it if necessary.

    Args:
        name: Part of the cache key. It should end in the version of the index's layout.
        files: The inputs of `build`. Their paths, sizes and modification times are part of the cache key.
        build: Returns the arrays.
        options: Further inputs of `build`. Their `repr` is part of the cache key.
    """
    digest = hashlib.sha256(repr(options).encode())
    for path in files:
        status = path.stat()
        digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
    directory = get_cache_directory() / "indexes" / f"{name}-{digest.hexdigest()[:20]}"
    if not directory.is_dir():
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{directory}.lock"):  # one rank builds while the others wait
                if not directory.is_dir():
                    _write_arrays(directory, build())
        except OSError as error:
            raise UserError(f"Cannot build the index {directory}: {error}. XDG_CACHE_HOME moves the cache.") from error
    return ArrayIndex(directory)


def _write_arrays(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    partial_directory = Path(f"{directory}.partial")
    shutil.rmtree(partial_directory, ignore_errors=True)
    partial_directory.mkdir()
    for name, array in arrays.items():
        np.save(partial_directory / f"{name}.npy", array, allow_pickle=False)
    partial_directory.rename(directory)
