"""Orthographic views of an indoor map from above, whichever axis of its world is up."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Bool, Float, Float64, Int32

from scene4d.freeocc.floor import FloorPlane
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN, Occupancy
from scene4d.report.colours import STATE_COLOURS, TRAJECTORY_COLOUR
from scene4d.report.page import FigureImage
from scene4d.report.plots import draw_scale_bar, get_length_unit

TRAJECTORY_LEGEND = ("camera path", TRAJECTORY_COLOUR)
STATE_LEGEND = [
    ("free", STATE_COLOURS[FREE]),
    ("occupied", STATE_COLOURS[OCCUPIED]),
    ("unknown", STATE_COLOURS[UNKNOWN]),
]
_LONGER_SIDE_PX = 900
_OUTLIER_FRACTION = 0.001
_MARGIN_FRACTION = 0.05
_AXIS_SNAP_COSINE = 0.99


class TopView:
    """The projection that fits `points` [m, 3] and the cameras, all in the world frame, into one image."""

    def __init__(
        self, world_from_cameras: Float64[np.ndarray, "n 4 4"], points: Float[np.ndarray, "m 3"], is_metric: bool = True
    ) -> None:
        self.is_metric = is_metric
        self.level_from_world = estimate_level_axes(world_from_cameras)
        self.camera_positions = world_from_cameras[:, :3, 3]
        self.max_camera_height = self.compute_heights(self.camera_positions).max()
        planar_points = self.camera_positions @ self.level_from_world[:2].T
        if len(points):  # a few outliers would shrink everything else
            bounds = np.quantile(
                points @ self.level_from_world[:2].T, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=0
            )
            planar_points = np.concatenate([planar_points, bounds])
        margin = _MARGIN_FRACTION * np.ptp(planar_points, axis=0).max() + 1e-6
        extent = np.ptp(planar_points, axis=0) + 2 * margin
        self.origin = planar_points.min(0) - margin
        self.pixels_per_metre = (_LONGER_SIDE_PX - 1) / extent.max()
        self.image_size = (extent * self.pixels_per_metre).astype(int) + 2  # width, height

    def compute_heights(self, points: Float[np.ndarray, "m 3"]) -> Float[np.ndarray, "m"]:
        """Return each point's coordinate along the up axis."""
        return points @ self.level_from_world[2]

    def is_below_cameras(self, points: Float[np.ndarray, "m 3"]) -> Bool[np.ndarray, "m"]:
        """Return whether each point is lower than the highest camera, which leaves out the ceiling."""
        return self.compute_heights(points) < self.max_camera_height

    def project_points(self, points: Float[np.ndarray, "m 3"]) -> Int32[np.ndarray, "m 2"]:
        """Return the (column, row) of each point, clipped to the image."""
        planar_points = points @ self.level_from_world[:2].T - self.origin
        x, y = (planar_points * self.pixels_per_metre).astype(np.int32).clip(0, self.image_size - 1).T
        return np.stack([x, self.image_size[1] - 1 - y], 1).astype(np.int32)

    def draw_points(
        self, points: Float[np.ndarray, "m 3"], colours: np.ndarray, size: float, background: FigureImage | None = None
    ) -> FigureImage:
        """Draw squares of `size` metres, the highest on top. `colours` broadcasts against [m, 3]."""
        image = np.full((*self.image_size[::-1], 3), 255, np.uint8) if background is None else background.copy()
        pixels = self.project_points(points)
        inside_indices = np.flatnonzero(((pixels > 0) & (pixels < self.image_size - 1)).all(1))
        order = inside_indices[self.compute_heights(points[inside_indices]).argsort()]
        # A z-buffer of height ranks from 1, which dilation spreads over each square.
        ranks = np.zeros(image.shape[:2], np.float32)
        columns, rows = pixels[order].T
        ranks[rows, columns] = np.arange(1, len(order) + 1)
        side = int(np.ceil(size * self.pixels_per_metre * 1.2))
        top_ranks = cv2.dilate(ranks, np.ones((side, side), np.uint8)).astype(int).clip(max=len(order))
        is_covered = top_ranks > 0
        image[is_covered] = np.broadcast_to(colours, points.shape)[order[top_ranks[is_covered] - 1]]
        return image

    def draw_trajectory(self, background: FigureImage) -> FigureImage:
        """Return a copy of `background` with the cameras' path."""
        image = background.copy()
        self.draw_polyline(image, self.camera_positions, TRAJECTORY_COLOUR)
        return image

    def make_trajectory_labels(self) -> list[tuple[str, np.ndarray]]:
        """Return the labels of the path's ends, for `draw_labels`."""
        return list(zip(("start", "end"), self.project_points(self.camera_positions[[0, -1]]), strict=True))

    def locate_label(self, points: Float[np.ndarray, "m 3"], min_offset_px: int = 0) -> tuple[float, float]:
        """Return the (column, row) above `points` at which a label does not cover them."""
        pixels = self.project_points(points)
        column, row = pixels.mean(0)
        return column, min(pixels[:, 1].min(), row - min_offset_px)

    def draw_polyline(
        self, image: FigureImage, points: Float[np.ndarray, "m 3"], colour: Sequence[int], width_px: int = 1
    ) -> None:
        """Draw a line through `points` into `image`."""
        cv2.polylines(image, [self.project_points(points)], False, colour, width_px, cv2.LINE_AA)

    def draw_footprint(self, image: FigureImage, corners: Float[np.ndarray, "8 3"], colour: Sequence[int]) -> None:
        """Draw the outline of an upright box into `image`."""
        self.draw_polyline(image, corners[[0, 2, 6, 4, 0]], colour, 2)

    def append_scale_bar(self, image: FigureImage) -> FigureImage:
        """Return `image` with a scale bar below it."""
        return draw_scale_bar(image, self.pixels_per_metre, get_length_unit(self.is_metric))


def estimate_level_axes(world_from_cameras: Float64[np.ndarray, "n 4 4"]) -> Float64[np.ndarray, "3 3"]:
    """Return the rotation from the world into the axes of the Nav2 map, for cameras that are held about upright."""
    # Up is the direction most nearly perpendicular to the cameras' x axes, regularised towards their mean -y axis.
    x_axes = world_from_cameras[:, :3, 0]
    mean_up = -world_from_cameras[:, :3, 1].mean(0)
    up = np.linalg.solve(x_axes.T @ x_axes / len(x_axes) + 0.01 * np.eye(3), mean_up + 1e-6)
    up /= np.linalg.norm(up)
    dominant_axis = np.abs(up).argmax()
    if abs(up[dominant_axis]) > _AXIS_SNAP_COSINE:
        up = np.eye(3)[dominant_axis] * np.sign(up[dominant_axis])
    return compute_floor_from_world(FloorPlane(up, 0.0))[:3, :3]


def compute_voxel_centres(
    occupancy: Occupancy, mask: Bool[np.ndarray, "x y z"], stride: int = 1
) -> Float64[np.ndarray, "m 3"]:
    """Return the world positions of the voxels in `mask`, taking every `stride`-th along each axis."""
    voxel_indices = np.argwhere(mask[::stride, ::stride, ::stride]) * stride
    return occupancy.grid.origin + (voxel_indices + 0.5) * occupancy.grid.voxel_size
