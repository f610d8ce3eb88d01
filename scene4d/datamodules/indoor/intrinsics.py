"""Validation and rescaling of the intrinsics that a recording states."""

from dataclasses import replace

import numpy as np

from scene4d.datamodules.indoor.manifest import Calibration, Intrinsics
from scene4d.geometry.cameras import Camera
from scene4d.utils.errors import UserError


def get_matrix_intrinsics(matrix: np.ndarray) -> Intrinsics:
    """Return (fx, fy, cx, cy) of a 3x3, 3x4 or 4x4 camera matrix."""
    return tuple(matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist())


def make_pinhole_camera(calibration: Calibration) -> Camera:
    """Return the camera without its distortion. `calibration.size` must be set."""
    assert calibration.size is not None
    fx, fy, cx, cy = calibration.intrinsics[:4]
    return Camera.pinhole(fx, fy, cx, cy, *calibration.size)


def fit_calibration(calibration: Calibration, size: tuple[int, int], source: object) -> Calibration:
    """Validate `calibration`, and return it for images that were resized to `size` (width, height)."""
    stated_size = calibration.size or size
    validate_intrinsics("intrinsics", calibration.intrinsics, stated_size, source)
    if calibration.is_fisheye and len(calibration.intrinsics) != 8:
        raise UserError(f"The fisheye lens of {source} needs 4 coefficients, got {len(calibration.intrinsics) - 4}.")
    camera = make_pinhole_camera(replace(calibration, size=stated_size)).resize(*size)
    return replace(calibration, intrinsics=(*camera.intrinsics.tolist(), *calibration.intrinsics[4:]), size=size)


def are_intrinsics_plausible(intrinsics: Intrinsics, size: tuple[int, ...], max_offset: float = 0.25) -> bool:
    """Return whether they fit images of `size`, with the principal point within `max_offset` of the centre."""
    if min(size) <= 0 or not np.isfinite(intrinsics).all():
        return False
    fx, fy, cx, cy = intrinsics[:4]
    is_centred = all(abs(centre / side - 0.5) < max_offset for centre, side in zip((cx, cy), size, strict=True))
    return is_centred and 0.1 * size[0] <= min(fx, fy) <= max(fx, fy) < 100 * size[0]


def validate_intrinsics_length(key: str, intrinsics: Intrinsics) -> None:
    if len(intrinsics) not in (4, 8, 9, 12):
        raise UserError(f"{key} must be [fx,fy,cx,cy] or [fx,fy,cx,cy,k1,k2,p1,p2,k3], got {list(intrinsics)}.")


def validate_intrinsics(key: str, intrinsics: Intrinsics, size: tuple[int, ...], source: object) -> None:
    validate_intrinsics_length(key, intrinsics)
    if not are_intrinsics_plausible(intrinsics, size):
        fx, fy, cx, cy = intrinsics[:4]
        raise UserError(
            f"The {key} fx={fx:g}, fy={fy:g}, cx={cx:g}, cy={cy:g} do not fit the {size[0]}x{size[1]} images of "
            f"{source}. Set {key}=[fx,fy,cx,cy] in pixels."
        )
