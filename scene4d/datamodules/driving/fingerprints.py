"""Fingerprints of a clip's files and calibration."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from scene4d.datamodules.driving.source import select_evenly_spaced
from scene4d.io.provenance import fingerprint_values

_BLOCK_BYTES = 4096
_BLOCK_COUNT = 4
_DECIMAL_COUNT = 6


def fingerprint_sensor_files(paths: Sequence[Path], max_read_count: int) -> str:
    """Hash every file's size, and evenly spaced blocks of at most `max_read_count` of the files.

    The files that this does not read in full are covered by `append_modification_times`.
    """
    sizes = [_get_size_and_time(path)[0] for path in paths]
    read_indices = select_evenly_spaced(len(paths), max_read_count)
    fingerprint = fingerprint_values(sizes, [_compute_checksum(paths[index], sizes[index]) for index in read_indices])
    covered_indices = {index for index in read_indices if sizes[index] <= _BLOCK_BYTES * _BLOCK_COUNT}
    uncovered_paths = [path for index, path in enumerate(paths) if index not in covered_indices]
    return append_modification_times(fingerprint, uncovered_paths)


def append_modification_times(fingerprint: str, paths: Sequence[Path]) -> str:
    """Append the files' location and times, which `Provenance` compares only for the same location.

    An edit in place is then detected, while a copy of the dataset still matches.
    """
    if not paths:
        return fingerprint
    stamps = [_get_size_and_time(path) for path in paths]
    return f"{fingerprint}:{fingerprint_values(str(paths[0].absolute()))}:{fingerprint_values(stamps)}"


def fingerprint_rounded(*arrays: np.ndarray | Tensor | Sequence[float] | None) -> str:
    """Hash floating-point arrays without the last digits, which differ between BLAS builds."""
    # Adding 0.0 turns -0.0 into 0.0.
    rounded = [np.asarray(array, np.float64).round(_DECIMAL_COUNT) + 0.0 for array in arrays if array is not None]
    return fingerprint_values(rounded)


def _get_size_and_time(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:  # the reader that needs the file reports it
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _compute_checksum(path: Path, size: int) -> int:
    checksum = 0
    try:
        with path.open("rb", buffering=0) as file:
            for block_index in range(_BLOCK_COUNT):
                file.seek(max(size - _BLOCK_BYTES, 0) * block_index // (_BLOCK_COUNT - 1))
                checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    except OSError:
        return 0
    return checksum
