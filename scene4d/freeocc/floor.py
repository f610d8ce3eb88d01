"""The floor-plane fit, in a world frame whose axes may point anywhere."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Float64

from scene4d.freeocc.surfels import SurfelMap
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import transform_points

_MIN_SUPPORT_FRACTION = 0.01  # of all samples
_RELATIVE_INLIER_DISTANCE = 0.03  # from a horizontal surface's plane, as a fraction of the median depth
_SHRINKING_BANDS = (4, 3, 2, 2, 1, 1)  # in inlier distances
_MAX_NORMAL_ERROR = np.radians(1.5)  # between the mean normal and the fitted plane
_MAX_FRACTION_BELOW = 0.05  # a horizontal surface with this fraction of all samples below it is not the floor


class PosedDepth(Protocol):
    """A z-depth map with its camera and pose, such as a `Frame` or a `MapKeyframe`."""

    @property
    def depth(self) -> np.ndarray | None: ...

    @property
    def camera(self) -> Camera: ...

    @property
    def world_from_camera(self) -> np.ndarray | None: ...


class SurfaceSamples(NamedTuple):
    """Oriented points in the world frame."""

    points: Float64[np.ndarray, "n 3"]
    normals: Float64[np.ndarray, "n 3"]  # unit vectors that face the camera
    depths: Float64[np.ndarray, " n"]  # in the camera that measured them


class FloorPlane(NamedTuple):
    """The points x of the world frame with `x @ up == level`."""

    up: Float64[np.ndarray, "3"]  # a unit vector
    level: float

    def compute_heights(self, points: Float[np.ndarray, "n 3"]) -> Float64[np.ndarray, " n"]:
        """Return the signed distance of each world-frame point above the plane."""
        return points @ self.up - self.level


def sample_surfaces(views: Iterable[PosedDepth]) -> SurfaceSamples:
    """Return a few hundred oriented points of each view, which needs depth and a pose."""
    rows = [np.zeros((0, 7))]
    for view in views:
        world_from_camera = np.asarray(view.world_from_camera)
        if surfel_map := SurfelMap.from_depth(np.asarray(view.depth), view.camera.intrinsics.numpy().astype(float)):
            points = surfel_map.samples[:, :3]
            normals = -surfel_map.samples[:, 3:] @ world_from_camera[:3, :3].T
            rows.append(np.column_stack([transform_points(world_from_camera, points), normals, points[:, 2]]))
    table = np.concatenate(rows)
    return SurfaceSamples(table[:, :3], table[:, 3:6], table[:, 6])


def estimate_up_direction(world_from_cameras: Float[np.ndarray, "n 4 4"]) -> Float64[np.ndarray, "3"] | None:
    """Return an approximate, unnormalised up vector, assuming that the images are upright.

    Returns None if the images' y axes point in all directions, as those of a camera on its side do.
    """
    x_axes, y_axes, z_axes = np.moveaxis(world_from_cameras[:, :3, :3], 2, 0)
    # Ridge regression for the direction that is orthogonal to every x axis. Where the camera never turned, that leaves
    # the pitch open, and the prior assumes that it looks slightly down.
    prior = (y_axes + 0.3 * z_axes).mean(0)
    down = np.linalg.solve(x_axes.T @ x_axes / len(x_axes) + 0.02 * np.eye(3), prior)
    return -down if np.linalg.norm(down) > 1 else None


def fit_floor_plane(
    samples: SurfaceSamples, camera_positions: Float[np.ndarray, "n 3"], up: Float[np.ndarray, "3"] | None
) -> FloorPlane | None:
    """Fit a plane to the lowest large surface that faces `up`, which may be 30 degrees off.

    Returns None if there is no such surface, if much of the scene lies below it, or if the cameras do.
    """
    if up is None or not len(samples.points):
        return None
    inlier_distance = _RELATIVE_INLIER_DISTANCE * np.median(samples.depths)
    for cone_degrees in (40, 30, 20, 20):  # mean shift on the sphere of normals
        is_horizontal = samples.normals @ up > np.cos(np.radians(cone_degrees)) * np.linalg.norm(up)
        up = samples.normals[is_horizontal].sum(0) + 1e-9 * up
    up = up / np.linalg.norm(up)
    horizontal_points = samples.points[is_horizontal]

    levels = np.sort(horizontal_points @ up)
    support = np.searchsorted(levels, levels + inlier_distance) - np.searchsorted(levels, levels - inlier_distance)
    is_large = support >= max(_MIN_SUPPORT_FRACTION * len(samples.points), 0.1 * support.max(initial=0), 10)
    if not is_large.any():
        return None
    initial_plane = FloorPlane(up, levels[is_large][0])
    floor = _refine_plane(initial_plane, horizontal_points, inlier_distance * np.array(_SHRINKING_BANDS))
    if floor is None:
        return None
    if floor.up @ up < np.cos(_MAX_NORMAL_ERROR):  # the wide band has spanned a step, and the plane slopes across it
        floor = (
            _refine_plane(initial_plane, horizontal_points, np.full(len(_SHRINKING_BANDS), inlier_distance)) or floor
        )

    is_lowest = (floor.compute_heights(samples.points) < -3 * inlier_distance).mean() < _MAX_FRACTION_BELOW
    return floor if is_lowest and np.median(floor.compute_heights(camera_positions)) > inlier_distance else None


def _refine_plane(plane: FloorPlane, points: np.ndarray, band_widths: np.ndarray) -> FloorPlane | None:
    """Fit by total least squares to the points within each band in turn, which is far more exact than the normals."""
    for band_width in band_widths:
        inliers = points[np.abs(plane.compute_heights(points)) < band_width]
        if len(inliers) < 3:
            return None
        normal = np.linalg.eigh(np.cov(inliers.T))[1][:, 0]
        up = normal * np.sign(normal @ plane.up)
        plane = FloorPlane(up, float(np.median(inliers @ up)))
    return plane
