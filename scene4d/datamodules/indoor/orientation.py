"""Rotation of a recording by quarter turns, for a phone held in portrait or a camera mounted on its side."""

import numpy as np
from jaxtyping import Float, Float64

from scene4d.geometry.cameras import Camera

_MIN_UP_COMPONENT = 0.5  # of the mean up direction; a camera that looks down at the floor has less along every edge
_ROTATED_FROM_CAMERA = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])  # as `np.rot90` does


def count_upright_turns(up_directions: Float[np.ndarray, "n 3"]) -> int:
    """Return the `k` of `np.rot90` that puts up at the top of the images, given up in each frame's camera axes."""
    lengths = np.linalg.norm(up_directions, axis=1, keepdims=True)
    x, y, _ = (up_directions / np.maximum(lengths, 1e-9)).mean(0)
    components = [-y, x, y, -x]  # towards the top, right, bottom and left edge
    return int(np.argmax(components)) if max(components) > _MIN_UP_COMPONENT else 0


def make_roll_pose(quarter_turns: int) -> Float64[np.ndarray, "4 4"]:
    """Return `camera_from_rotated`."""
    return np.linalg.matrix_power(_ROTATED_FROM_CAMERA.T, quarter_turns)


def rotate_camera(camera: Camera, quarter_turns: int) -> Camera:
    """Return the pinhole camera of `np.rot90(image, quarter_turns)`."""
    for _ in range(quarter_turns):
        fx, fy, cx, cy = camera.intrinsics.tolist()
        camera = Camera.pinhole(fy, fx, cy, camera.width - 1 - cx, camera.height, camera.width)
    return camera
