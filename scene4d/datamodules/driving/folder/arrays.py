"""Depth maps and LiDAR scans in `.npy`, `.pcd` and raw `.bin` files."""

from pathlib import Path

import numpy as np
from jaxtyping import Float32

from scene4d.datamodules.driving.folder.rig import RigFile
from scene4d.datamodules.driving.lidar import select_valid_points
from scene4d.io.files import wrap_read_errors
from scene4d.io.pcd import read_pcd_points
from scene4d.utils.errors import UserError

_COLUMN_COUNTS = (3, 4, 5, 6, 7, 8)
_BLOCK_LENGTH = 840  # the least common multiple of `_COLUMN_COUNTS`
_MIN_BLOCK_COUNT = 2
_MAX_BLOCK_COUNT = 16
_MIN_SCORE_RATIO = 2.0
_MIN_SCORE_MARGIN = 0.05


def read_array(path: Path) -> Float32[np.ndarray, "rows columns"]:
    """Read a two-dimensional `.npy` file."""
    with wrap_read_errors(path, "an array of numbers"):
        array = np.load(path)
        if array.ndim != 2:
            raise UserError(f"{path} must hold a two-dimensional array, got the shape {array.shape}.")
        return array.astype(np.float32)


def read_scan_points(path: Path, rig: RigFile) -> Float32[np.ndarray, "n 3"]:
    """Read the points of a scan in the LiDAR frame, without those that are zero or not finite."""
    if path.suffix.lower() == ".npy":
        rows = read_array(path)
        is_transposed = rows.shape[0] <= max(_COLUMN_COUNTS) and rows.shape[1] > _BLOCK_LENGTH // 8
        if rows.shape[1] < 3 or is_transposed:
            raise UserError(f"{path} must have one row of x, y and z for each point, got the shape {rows.shape}.")
    elif path.suffix.lower() == ".pcd":
        rows = read_pcd_points(path)
    else:
        values = _read_float32_values(path)
        if len(values) % rig.lidar_column_count:
            raise UserError(
                f"{path} holds {len(values)} float32 values, which is no multiple of lidar.columns: "
                f"{rig.lidar_column_count} ({rig.path}). It is truncated, or has another number of columns."
            )
        rows = values.reshape(-1, rig.lidar_column_count)
    return select_valid_points(rows[:, :3])


def validate_column_count(path: Path, rig: RigFile) -> None:
    """Check `lidar.columns` against the period of the values in a raw `.bin` scan.

    With the true count, the columns (x, y, z, intensity, ring, ...) have different distributions. With another,
    each column is a mixture of them.
    """
    if path.suffix.lower() != ".bin" or rig.lidar_column_count not in _COLUMN_COUNTS:
        return
    values = _read_float32_values(path)
    block_count = len(values) // _BLOCK_LENGTH
    if block_count < _MIN_BLOCK_COUNT:
        return
    blocks = values[: block_count * _BLOCK_LENGTH].reshape(block_count, _BLOCK_LENGTH)
    sampled_values = np.nan_to_num(blocks[:: -(-block_count // _MAX_BLOCK_COUNT)].ravel())
    scores = {count: _compute_column_separation(sampled_values, count) for count in _COLUMN_COUNTS}
    # A multiple of the true count separates the columns equally well.
    best_count = min(count for count, score in scores.items() if score >= 0.9 * max(scores.values()))
    if scores[best_count] > _MIN_SCORE_RATIO * scores[rig.lidar_column_count] + _MIN_SCORE_MARGIN:
        raise UserError(
            f"The values in {path} repeat every {best_count} float32 numbers, but lidar.columns is "
            f"{rig.lidar_column_count}. Set columns: {best_count} under lidar in {rig.path}."
        )


def _compute_column_separation(values: Float32[np.ndarray, "n"], column_count: int) -> float:
    """Return the correlation ratio (eta squared) of the column index with the values' ranks and magnitudes' ranks."""
    ratios = []
    for feature in (values, np.abs(values)):
        ranks = np.searchsorted(np.sort(feature), feature).astype(np.float64)
        ratios.append(ranks.reshape(-1, column_count).mean(0).var() / max(ranks.var(), 1.0))
    return float(np.mean(ratios))


def _read_float32_values(path: Path) -> Float32[np.ndarray, "n"]:
    with wrap_read_errors(path, "raw float32 values"):
        return np.fromfile(path, np.float32)
