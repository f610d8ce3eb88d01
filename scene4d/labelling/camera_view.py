"""One camera exposure in an accumulated scene, and the projection of points into it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float32, Float64, Int64

from scene4d.datamodules.driving.pixels import compute_apparent_velocity, compute_pixel_indices, project_rolling_shutter
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import transform_point, transform_points_float32
from scene4d.labelling.surfels import Points
from scene4d.utils.jit import jit

MIN_DEPTH_M = 0.5
_MAX_DEPTH_M = 250.0
_FRUSTUM_SCALE = 1.2  # culling is this much wider than the image, since the rolling shutter moves points into it


@dataclass
class CameraView:
    """One exposure, in a scene's frame and on its clock."""

    camera: Camera
    scene_from_camera: Float64[np.ndarray, "4 4"]
    time: float  # of the image's centre
    readout: Float32[torch.Tensor, "2"]  # seconds from left to right, and from top to bottom
    camera_from_vehicle: Float32[torch.Tensor, "4 4"]
    vehicle_twist: Float32[torch.Tensor, "2 3"]

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.camera.height, self.camera.width

    @cached_property
    def camera_from_scene(self) -> Float64[np.ndarray, "4 4"]:
        return np.linalg.inv(self.scene_from_camera)

    @cached_property
    def max_slopes(self) -> Float32[np.ndarray, "3"]:
        """The largest |x| and |y| of any ray, at z = 1."""
        corners = torch.cartesian_prod(torch.tensor([0.0, self.camera.width]), torch.tensor([0.0, self.camera.height]))
        return self.camera.unproject(corners).abs().amax(0).numpy()

    def project_points(
        self, points: Points, velocities: Points | None = None, delay: float = 0.0, margin: float = 0.0
    ) -> tuple[Int64[np.ndarray, "k"], Float32[np.ndarray, "k 2"], Float32[np.ndarray, "k 3"]]:
        """Project scene points with the rolling shutter.

        Args:
            points: In the scene's frame, `delay` seconds before the exposure.
            velocities: In the scene's frame, or None for static points.
            delay: Seconds for which the points move before the exposure.
            margin: Points outside the image by up to this fraction of its size are also returned.

        Returns:
            indices: Of the points in view.
            pixels: Their (x, y).
            camera_points: Their positions in the camera frame at their readout times.
        """
        if velocities is not None:
            points = points + np.float32(delay) * velocities
        max_slopes = (_FRUSTUM_SCALE + 2 * margin) * self.max_slopes
        indices = _find_points_in_frustum(points, self.camera_from_scene, max_slopes)
        camera_points = torch.from_numpy(transform_points_float32(self.camera_from_scene, points[indices]))
        camera_velocities = torch.zeros(1, 3)
        if self.readout.any():
            camera_velocities = compute_apparent_velocity(camera_points, self.vehicle_twist, self.camera_from_vehicle)
            if velocities is not None:
                camera_velocities += torch.from_numpy(velocities[indices] @ self.scene_from_camera[:3, :3]).float()
        pixels, camera_points, is_visible = project_rolling_shutter(
            self.camera, camera_points, camera_velocities, self.readout
        )
        if margin and self.camera.lens != "radtan":  # that lens model is valid only inside the image
            margin_x = round(margin * self.camera.width)
            margin_y = round(margin * self.camera.height)
            padded_size = (self.camera.width + 2 * margin_x, self.camera.height + 2 * margin_y)
            _, is_visible = self.camera.crop(-margin_x, -margin_y, *padded_size).project(camera_points)
        return indices[is_visible.numpy()], pixels[is_visible].numpy(), camera_points[is_visible].numpy()

    def compute_pixel_indices(self, pixels: Float32[np.ndarray, "k 2"]) -> Int64[np.ndarray, "k"]:
        """Return the row-major index of the pixel nearest to each (x, y)."""
        return compute_pixel_indices(torch.from_numpy(pixels), self.size).numpy()


@jit
def _find_points_in_frustum(points: np.ndarray, camera_from_scene: np.ndarray, max_slopes: np.ndarray) -> np.ndarray:
    is_inside = np.empty(len(points), np.bool_)
    for index in range(len(points)):
        x, y, z = transform_point(camera_from_scene, points[index, 0], points[index, 1], points[index, 2], 1.0)
        is_in_range = (z > MIN_DEPTH_M) & (z < _MAX_DEPTH_M)
        is_inside[index] = is_in_range & (abs(x) < max_slopes[0] * z) & (abs(y) < max_slopes[1] * z)
    return np.flatnonzero(is_inside)
