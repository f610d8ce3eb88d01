"""Gravity-aligned bounding boxes, in a world frame whose axes may point anywhere."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Float64
from scipy.spatial.transform import Rotation

_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_YAWS = np.radians(np.arange(-90, 90))  # the second half is orthogonal to the first
_AXES = np.stack([np.cos(_YAWS), np.sin(_YAWS)], 1).astype(np.float32)
_MAX_SAMPLE_COUNT = 1000  # of the points that determine the yaw


@dataclass(frozen=True)
class UprightBox:
    """A box whose z axis is up and whose x axis runs along its longer horizontal side."""

    centre: Float64[np.ndarray, "3"]  # in the world frame
    extent: Float64[np.ndarray, "3"]  # length >= width, and height
    yaw: float  # radians about up, from the level frame's x axis to the box's; from -pi/2 to pi/2
    rotation: Float64[np.ndarray, "3 3"]  # world from box

    @classmethod
    def fit(cls, points: Float[np.ndarray, "n 3"], level_from_world: Float64[np.ndarray, "3 3"], margin: float) -> Self:
        """Return the box around world-frame `points`, with `margin` added to each side length.

        `level_from_world` is the rotation into a frame whose z is up.
        """
        origin = points.mean(0)
        yaw = _estimate_yaw((points[:: len(points) // _MAX_SAMPLE_COUNT + 1] - origin) @ level_from_world[:2].T)
        rotation = level_from_world.T @ Rotation.from_euler("z", yaw).as_matrix()
        box_points = (points - origin) @ rotation
        centre = origin + rotation @ (box_points.min(0) + box_points.max(0)) / 2
        return cls(centre, np.ptp(box_points, axis=0) + margin, yaw, rotation)

    def compute_corners(self) -> Float64[np.ndarray, "8 3"]:
        """Return the world-frame corners. Corner i is on the positive side of x, y and z if bit 2, 1 and 0 is set."""
        return self.centre + (_UNIT_CORNERS * self.extent) @ self.rotation.T

    def transform_to_box(self, points: Float[np.ndarray, "n 3"]) -> Float64[np.ndarray, "n 3"]:
        """Return world-frame `points` in the box's frame, whose origin is `centre`."""
        return (points - self.centre) @ self.rotation

    def compute_footprint_distances(self, points: Float[np.ndarray, "n 3"]) -> Float64[np.ndarray, " n"]:
        """Return the horizontal distance from each world-frame point to the box; 0 above, below and inside it."""
        offsets = np.abs(self.transform_to_box(points)[:, :2]) - self.extent[:2] / 2
        return np.linalg.norm(offsets.clip(min=0), axis=1)


def _estimate_yaw(points: Float64[np.ndarray, "n 2"]) -> float:
    """Return the direction of the longer side of the rectangle that is smallest and closest to `points`.

    Area alone is ambiguous for two faces of a box, whose hull is a triangle: its longest side gives the same area.
    """
    coordinates = (_AXES @ points.T.astype(np.float32)).reshape(2, len(_YAWS) // 2, -1)  # [axis, rectangle, point]
    low = coordinates.min(2, keepdims=True)
    high = coordinates.max(2, keepdims=True)
    sides = (high - low)[..., 0]
    edge_distances = np.minimum(coordinates - low, high - coordinates).min(0).mean(1)
    best = (sides.prod(0) + sides.sum(0) * edge_distances).argmin()
    return float(_YAWS.reshape(2, -1)[sides[:, best].argmax(), best])
