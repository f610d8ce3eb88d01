"""Metric scale for a monocular map, from the camera's height above the floor or from one known distance."""

from collections.abc import Sequence

import numpy as np

from scene4d.freeocc.floor import estimate_up_direction, fit_floor_plane, sample_surfaces
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

_MIN_RELATIVE_BASELINE = 0.05  # of the trajectory's extent


def estimate_scale_from_height(keyframes: Sequence[Frame], camera_height: float) -> float:
    """Return metres per world unit, given the camera's median height in metres. The camera must be roughly upright."""
    world_from_cameras = np.array([frame.world_from_camera for frame in keyframes])
    centres = world_from_cameras[:, :3, 3]
    floor = fit_floor_plane(sample_surfaces(keyframes), centres, estimate_up_direction(world_from_cameras))
    if floor is None:
        raise UserError(
            f"slam.camera_height={camera_height} needs a view of the floor, and no floor plane was found. "
            "Use slam.known_distance."
        )
    return camera_height / float(np.median(floor.compute_heights(centres)))


def estimate_scale_from_distance(
    trajectory: dict[int, np.ndarray], first_index: float, second_index: float, distance: float
) -> float:
    """Return metres per world unit, given the `distance` in metres between the cameras of two frames."""
    for index in (first_index, second_index):
        if index not in trajectory:
            raise UserError(f"slam.known_distance names frame {index}, which is not among the tracked frames.")
    centres = np.array([world_from_camera[:3, 3] for world_from_camera in trajectory.values()])
    baseline = float(np.linalg.norm(trajectory[int(first_index)][:3, 3] - trajectory[int(second_index)][:3, 3]))
    if baseline < _MIN_RELATIVE_BASELINE * np.linalg.norm(np.ptp(centres, axis=0)):
        raise UserError(
            f"slam.known_distance: the camera has nearly the same position in frames {first_index} and "
            f"{second_index}. Choose two frames that are far apart."
        )
    return distance / baseline
