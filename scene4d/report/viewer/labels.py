"""Which labels of a 3D scene can be read from a viewpoint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float64

from scene4d.geometry.se3 import transform_points

# The client draws labels with a font of 12 CSS pixels, at any distance.
_LABEL_HEIGHT_PX = 19
_CHARACTER_WIDTH_PX = 7
_LABEL_PADDING_PX = 10
_MAX_LABEL_COUNT = 40


class Label(NamedTuple):
    """Text above a point. Where two would overlap, the one with the higher `priority` is shown."""

    text: str
    position: Float[np.ndarray, "3"]
    priority: float


class Viewpoint(NamedTuple):
    """The camera of a page."""

    view_from_camera: Float64[np.ndarray, "4 4"]  # with OpenCV's camera axes
    vertical_fov: float  # radians
    size_px: tuple[int, int]  # width and height


def select_readable_labels(
    labels: Sequence[Label], view_from_world: Float64[np.ndarray, "4 4"], viewpoint: Viewpoint
) -> list[Label]:
    """Return, in their given order, the labels that are on the screen and not overlapped by a more important one."""
    camera_from_world = np.linalg.inv(viewpoint.view_from_camera) @ view_from_world
    points = transform_points(camera_from_world, np.reshape([label.position for label in labels], (-1, 3)))
    focal_length = viewpoint.size_px[1] / 2 / np.tan(viewpoint.vertical_fov / 2)
    pixels = focal_length * points[:, :2] / points[:, 2:].clip(1e-6)  # from the screen's centre
    widths = [_CHARACTER_WIDTH_PX * len(label.text) + _LABEL_PADDING_PX for label in labels]
    half_sizes = np.column_stack([widths, np.full(len(labels), _LABEL_HEIGHT_PX)]) / 2
    is_candidate = (points[:, 2] > 0) & (np.abs(pixels) < np.divide(viewpoint.size_px, 2) + 2 * half_sizes).all(1)
    selected_indices: list[int] = []
    for index in np.argsort([-label.priority for label in labels], kind="stable").tolist():
        if is_candidate[index] and len(selected_indices) < _MAX_LABEL_COUNT:
            selected_indices.append(index)
            is_candidate &= (np.abs(pixels - pixels[index]) >= half_sizes + half_sizes[index]).any(1)
    return [labels[index] for index in sorted(selected_indices)]
