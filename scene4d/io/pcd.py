"""The Point Cloud Library's `.pcd` files."""

from pathlib import Path

import numpy as np
from jaxtyping import Float32

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, import_extra


def read_pcd_points(path: Path) -> Float32[np.ndarray, "n 3"]:
    """Read the fields x, y and z of an ASCII, binary or compressed file."""
    pypcd4 = import_extra("pypcd4", "pcd")
    with wrap_read_errors(path, "a PCD file with the fields x, y and z"):
        cloud = pypcd4.PointCloud.from_path(path)
        points = cloud.numpy(("x", "y", "z")).astype(np.float32)
    if len(points) != cloud.metadata.points:
        raise UserError(f"{path} holds {len(points)} points, but its header has POINTS {cloud.metadata.points}.")
    return points
