"""The index that both file formats are read into, and the decoding of range images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float, Float32, Int64
from scipy.spatial.transform import Rotation

from scene4d.geometry.se3 import transform_points

CAMERAS = ("FRONT", "FRONT_LEFT", "FRONT_RIGHT", "SIDE_LEFT", "SIDE_RIGHT")  # numbered from 1 in the files
TOP_LASER = 1

# The row types of a segment's index. Its array `inclinations` holds the beams' angles, laser after laser.
CAMERA_DTYPE = np.dtype([("intrinsic", "f8", 9), ("extrinsic", "f8", (4, 4)), ("size", "i8", 2), ("direction", "i8")])
LASER_DTYPE = np.dtype(
    [("name", "i8"), ("extrinsic", "f8", (4, 4)), ("inclination_range", "f8", 2), ("beam_count", "i8")]
)
FRAME_DTYPE = np.dtype([("time", "i8"), ("pose", "f8", (4, 4))])
IMAGE_DTYPE = np.dtype(
    [
        ("pose", "f8", (4, 4)),  # global_from_vehicle at `pose_time`
        ("velocity", "f8", (2, 3)),  # linear and angular, in the global frame
        ("pose_time", "f8"),  # seconds, as are the next three
        ("shutter", "f8"),
        ("trigger_time", "f8"),
        ("readout_done_time", "f8"),
        ("locator", "i8"),  # the argument of `Segment.read_jpegs`
    ]
)
BOX_DTYPE = np.dtype(
    [
        ("frame", "i8"),
        ("box", "f8", 7),
        ("speed", "f8", 3),
        ("type", "i8"),
        ("point_count", "i8"),
        ("id", "S64"),
        # The ground truth of the camera-only benchmark. For a box that it lacks, these are NaN, 0 and 0.
        ("synced_box", "f8", 7),  # at the exposure time of `synced_camera`
        ("synced_camera", "i8"),  # the number of the camera that sees most of the box
        ("top_point_count", "i8"),
    ]
)


class Segment(Protocol):
    """One 20 s recording. Its index is built from `files`."""

    name: str
    files: list[Path]

    def build_index(self) -> dict[str, np.ndarray]:
        """Return context_name [1], cameras [5], lasers, inclinations, frames [t], images [t, 5], boxes, scans [t]."""

    def read_jpegs(self, locators: Int64[np.ndarray, "n"]) -> Sequence[bytes]:
        """Return the encoded image for each `locator` of the index's `images`."""

    def read_range_images(
        self, locators: np.ndarray
    ) -> tuple[dict[int, Float32[np.ndarray, "h w 4"]], Float32[np.ndarray, "h w 6"] | None]:
        """Return each laser's first return and the top laser's pixel poses, for one row of the index's `scans`."""


def decode_range_image(
    ranges: Float[np.ndarray, "h w"],
    laser: np.ndarray,
    inclinations: Float[np.ndarray, "beams"],
    pixel_poses: Float[np.ndarray, "h w 6"] | None,
    global_from_vehicle: Float[np.ndarray, "4 4"],
) -> tuple[Float32[np.ndarray, "n 3"], Float32[np.ndarray, "n"]]:
    """Convert a range image to points.

    Args:
        ranges: In metres; a pixel without a return is not positive. Row 0 is the highest beam.
        laser: A row of `LASER_DTYPE`.
        inclinations: Increasing beam angles in radians, or empty if they are uniform over the laser's range.
        pixel_poses: `global_from_vehicle` at each pixel's time, as roll, pitch, yaw, x, y and z.
        global_from_vehicle: The frame's pose.

    Returns:
        points: In the frame's vehicle frame.
        scan_fractions: The fraction of the revolution, 0 to 1, at which each point was measured.
    """
    height, width = ranges.shape
    vehicle_from_laser = laser["extrinsic"]
    if not len(inclinations):
        min_inclination, max_inclination = laser["inclination_range"]
        inclinations = min_inclination + (np.arange(height) + 0.5) / height * (max_inclination - min_inclination)
    rows, columns = np.nonzero(ranges > 0)
    column_fractions = (np.arange(width) + 0.5) / width
    azimuth = np.pi * (1 - 2 * column_fractions) - np.arctan2(vehicle_from_laser[1, 0], vehicle_from_laser[0, 0])
    pitch = inclinations[::-1]
    cos_pitch = np.cos(pitch)[rows]
    ray_x = cos_pitch * np.cos(azimuth)[columns]
    ray_y = cos_pitch * np.sin(azimuth)[columns]
    rays = np.stack([ray_x, ray_y, np.sin(pitch)[rows]], -1)
    points = transform_points(vehicle_from_laser, ranges[rows, columns, None] * rays)
    if pixel_poses is not None and len(points):
        point_poses = pixel_poses[rows, columns].astype(np.float64)
        # R = Rz(yaw) Ry(pitch) Rx(roll), applied as three plane rotations to avoid a matrix per point.
        for axis, (first_axis, second_axis) in enumerate([(1, 2), (2, 0), (0, 1)]):
            cos = np.cos(point_poses[:, axis])
            sin = np.sin(point_poses[:, axis])
            rotated_first = cos * points[:, first_axis] - sin * points[:, second_axis]
            points[:, second_axis] = sin * points[:, first_axis] + cos * points[:, second_axis]
            points[:, first_axis] = rotated_first
        points = (points + point_poses[:, 3:] - global_from_vehicle[:3, 3]) @ global_from_vehicle[:3, :3]
    return points.astype(np.float32), column_fractions[columns].astype(np.float32)


def compute_exposure_times(images: np.ndarray) -> np.ndarray:
    """Return the time in seconds at which each image's centre was exposed, for rows of `IMAGE_DTYPE`."""
    return (images["trigger_time"] + images["readout_done_time"]) / 2


def compute_exposure_poses(images: np.ndarray) -> Float[np.ndarray, "c 4 4"]:
    """Return `global_from_vehicle` at the exposure times, extrapolated from each image's own pose and velocity."""
    delays = (compute_exposure_times(images) - images["pose_time"])[:, None]
    poses = images["pose"].copy()
    poses[:, :3, 3] += delays * images["velocity"][:, 0]
    poses[:, :3, :3] = Rotation.from_rotvec(delays * images["velocity"][:, 1]).as_matrix() @ poses[:, :3, :3]
    return poses
