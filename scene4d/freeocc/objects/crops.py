"""The caption-level embedding of a surface, from upright crops of the keyframes that show it best."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float32, Float64, UInt8
from torch import Tensor

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.views import View, find_views
from scene4d.freeocc.semantics.encoders import PatchEncoder

_VIEW_COUNT = 2
_MIN_RELATIVE_QUALITY = 0.3  # of the best view's
_MIN_VIEW_ANGLE = np.radians(15)  # between the directions from which two crops show the surface
_CONTEXT_SCALE = 1.4  # of a crop's side to the surface's
_MIN_CROP_FRACTION = 0.25  # of the image's shorter side
_BLUR_SCALE = 0.03  # radians that the camera turns during an exposure, at which a view's quality halves
_MIN_ROLL = np.radians(15)  # a smaller one is left as it is
_BACKGROUND_WEIGHT = 0.05  # of the attention to patches outside the surface


def embed_crops(
    scene_map: SceneMap, encoder: PatchEncoder, points: Float64[np.ndarray, "n 3"], up: Float64[np.ndarray, "3"]
) -> Float32[Tensor, " channels"] | None:
    """Return the unit mean embedding of the best views of world-frame `points`, or None if no keyframe shows them."""
    views = _select_views(find_views(scene_map, points), points.mean(0))
    if not views:
        return None
    size = encoder.tile_size * encoder.patch_size
    crops = (_crop_view(view, up, size, encoder.tile_size) for view in views)
    embeddings = [encoder.embed_region(image, torch.from_numpy(mask)) for image, mask in crops]
    return F.normalize(torch.stack(embeddings).sum(0), dim=0)


def _select_views(views: list[View], centre: Float64[np.ndarray, "3"]) -> list[View]:
    """Return the views that show the most of the surface, large and sharp, from distinct directions."""
    qualities = np.array([_compute_view_quality(view) for view in views])
    directions = np.reshape([view.keyframe.world_from_camera[:3, 3] - centre for view in views], (-1, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-9)
    is_available = qualities >= _MIN_RELATIVE_QUALITY * qualities.max(initial=0)
    selected: list[View] = []
    while is_available.any() and len(selected) < _VIEW_COUNT:
        best = np.where(is_available, qualities, -1).argmax()
        selected.append(views[best])
        is_available &= directions @ directions[best] < np.cos(_MIN_VIEW_ANGLE)
        is_available[best] = False
    return selected


def _compute_view_quality(view: View) -> float:
    camera = view.keyframe.camera
    size = np.array([camera.width, camera.height])
    relative_size = min((np.ptp(view.pixels, axis=0).max() + 1) / size.min(), 0.6)  # a crop has no more pixels
    centrality = 1 - np.square(view.pixels.mean(0) / size - 0.5).sum()
    sharpness = 1 / (1 + view.keyframe.rotation_error / _BLUR_SCALE)
    return float(view.visible_fraction**2 * relative_size * centrality * sharpness)


def _crop_view(
    view: View, up: Float64[np.ndarray, "3"], size: int, grid_size: int
) -> tuple[UInt8[np.ndarray, "size size 3"], Float32[np.ndarray, "grid grid"]]:
    """Return an upright crop around the view's pixels, and the weight of each of its patches."""
    image = view.keyframe.decode_image()
    image_size = np.array(image.shape[1::-1])
    pixels = (view.pixels + 0.5) * image.shape[1] / view.keyframe.camera.width
    low, high = np.quantile(pixels, [0.01, 0.99], axis=0)
    side = max(_CONTEXT_SCALE * (high - low).max(), _MIN_CROP_FRACTION * image_size.min())
    sides = np.minimum(side, image_size)
    centre = np.clip((low + high) / 2, sides / 2, image_size - sides / 2)

    up_x, up_y, _ = up @ view.keyframe.world_from_camera[:3, :3]
    roll = np.arctan2(up_x, -up_y) if np.hypot(up_x, up_y) > 0.3 else 0.0  # undefined when looking straight down
    roll = roll if abs(roll) > _MIN_ROLL else 0.0
    rotation = np.array([[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]])
    unit_from_image = rotation / sides  # the crop spans -0.5 to 0.5
    oversampling = int(np.ceil(sides.max() / size))  # warpAffine does not antialias
    matrix = oversampling * size * np.column_stack([unit_from_image, 0.5 - unit_from_image @ centre])
    crop = cv2.warpAffine(image, matrix, (oversampling * size,) * 2, borderMode=cv2.BORDER_REPLICATE)

    columns, rows = (((pixels - centre) @ unit_from_image.T + 0.5) * grid_size).clip(0, grid_size - 1).astype(int).T
    mask = np.zeros((grid_size, grid_size), np.float32)
    mask[rows, columns] = 1
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))  # the samples are sparse
    return cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA), mask.clip(min=_BACKGROUND_WEIGHT)
