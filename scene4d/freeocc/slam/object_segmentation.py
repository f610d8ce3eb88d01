"""Segmentation of objects in a depth map: those in another view's free space, and those in the foreground."""

import cv2
import numpy as np
from jaxtyping import Bool

from scene4d.freeocc.jit_options import kernel, transform_point
from scene4d.freeocc.surfels import SurfelMap, compute_inverse_depth_std

_CONSISTENT = 1  # bits of a pixel's label
_VIOLATING = 2
_MIN_DEPTH_RATIO = 1.15  # between the other view's surface and a violating point in front of it
_MIN_SEED_AREA = 0.01  # fraction of the image
_PRETEST_STRIDE = 4
_MAX_MASK_AREA = 0.85  # fraction of the valid depth; a larger region suggests a wrong pose
_OBJECT_HALF_DEPTH = 0.25  # metres by which a region may extend in front of and behind its seed
_MIN_SEED_RATIO = 0.15  # violating / tested pixels, for a region that includes consistent pixels
MIN_OBJECT_POINT_COUNT = 12  # tracked points; an object with fewer cannot outweigh the rest of the view
_MAX_OBJECT_POINT_RATIO = 0.7  # the farthest points are always background
_MIN_TEXTURELESS_AREA = 0.1  # fraction of the image; such an object biases the pose through ICP
_DEPTH_LAYER_COUNT = 2
_MIN_OCCLUDING_OUTLINE_RATIO = 0.3
_NOISE_KERNEL = np.ones((3, 3), np.uint8)
_RIM_WIDTH = 3  # surfels
_MARGIN_WIDTH = 2


def segment_free_space_violations(
    surfel_map: SurfelMap, views: list[tuple[SurfelMap, np.ndarray]]
) -> Bool[np.ndarray, "height width"] | None:
    """Return the mask of the objects in `surfel_map` that are absent from some view, or None if there are none.

    A surface that lies where another view measured free space has moved between the two views. Such pixels seed a
    region that grows over the whole object.

    Args:
        surfel_map: The frame to segment. The mask has its resolution. Its `dynamic_mask` holds no seeds.
        views: For each other view, its surfel map and [4, 4] `view_from_camera`.
    """
    inverse_depth = surfel_map.inverse_depth
    min_seed_area = _MIN_SEED_AREA * inverse_depth.size
    for stride in (_PRETEST_STRIDE, 1):  # most frames end at the subsampled pass
        labels = np.zeros(inverse_depth.shape, np.uint8)
        for view, view_from_camera in views:
            view_arrays = (view.inverse_depth, view.intrinsics, view_from_camera)
            _label_pixels(inverse_depth, surfel_map.intrinsics, *view_arrays, stride, labels)
        is_violating = labels >= _VIOLATING
        if surfel_map.dynamic_mask is not None:
            is_violating &= ~surfel_map.dynamic_mask
        if np.count_nonzero(is_violating) * stride**2 < min_seed_area:
            return None
    seeds = cv2.morphologyEx(is_violating.astype(np.uint8), cv2.MORPH_OPEN, _NOISE_KERNEL)
    _, seed_ids, statistics, _ = cv2.connectedComponentsWithStats(seeds)
    mask = np.zeros(labels.shape, bool)
    for seed_id in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= min_seed_area) + 1:
        mask |= _grow_region(seed_ids == seed_id, surfel_map, labels)
    if not mask.any():
        return None
    return mask if mask[inverse_depth > 0].mean() <= _MAX_MASK_AREA else None


def segment_foreground_objects(
    surfel_map: SurfelMap, rays: np.ndarray, point_depths: np.ndarray
) -> list[Bool[np.ndarray, "height width"]]:
    """Return the masks of the connected regions that are large or hold many points, and occlude their surroundings.

    The points have [N, 2] `rays` and [N] `point_depths`. Only the depth layers with the most points are searched.
    """
    rows, columns = surfel_map.find_pixels(rays)
    depths = np.sort(point_depths)
    depths = depths[: round(_MAX_OBJECT_POINT_RATIO * len(depths))]
    inverse_depth = surfel_map.inverse_depth
    has_normal = surfel_map.surfels[..., 0] > 0
    masks = []
    for _ in range(_DEPTH_LAYER_COUNT):
        counts = np.searchsorted(depths, depths + _OBJECT_HALF_DEPTH) - np.arange(len(depths))
        if counts.max(initial=0) < MIN_OBJECT_POINT_COUNT:
            break
        centre = depths[counts.argmax() + counts.max() // 2]
        depths = depths[np.abs(depths - centre) > _OBJECT_HALF_DEPTH]
        is_in_layer = _select_depth_layer(inverse_depth, centre, centre)
        component_count, component_ids = cv2.connectedComponents(
            (is_in_layer & has_normal).astype(np.uint8), connectivity=4
        )
        point_counts = np.bincount(component_ids[rows, columns], minlength=component_count)
        areas = np.bincount(component_ids.ravel(), minlength=component_count) / component_ids.size
        is_influential = (point_counts >= MIN_OBJECT_POINT_COUNT) | (areas >= _MIN_TEXTURELESS_AREA)
        for component_id in np.flatnonzero(is_influential[1:]) + 1:
            mask = _add_outline(component_ids == component_id, is_in_layer)
            surroundings = inverse_depth[_dilate(mask, 1) & ~mask & (inverse_depth > 0)]
            is_behind = surroundings * _MIN_DEPTH_RATIO * (centre + _OBJECT_HALF_DEPTH) < 1
            if len(is_behind) and is_behind.mean() >= _MIN_OCCLUDING_OUTLINE_RATIO:
                masks.append(mask)
    return masks


def _grow_region(seed: np.ndarray, surfel_map: SurfelMap, labels: np.ndarray) -> np.ndarray:
    """Return the smooth surface around `seed`, within its depth layer. Creases have no normal, and so end it.

    An object that moves by less than its width overlaps its earlier self, and is consistent there. So the region
    includes consistent pixels, unless they dominate it: then they are a static surface that the object touches.
    """
    near, far = np.quantile(1 / surfel_map.inverse_depth[seed], [0.05, 0.95])
    is_in_layer = _select_depth_layer(surfel_map.inverse_depth, near, far)
    is_candidate = is_in_layer & (surfel_map.surfels[..., 0] > 0)
    region = _find_connected_pixels(is_candidate, seed)
    if np.count_nonzero(labels[region] >= _VIOLATING) < _MIN_SEED_RATIO * np.count_nonzero(labels[region]):
        region = _find_connected_pixels(is_candidate & (labels != _CONSISTENT), seed)
    return _add_outline(region, is_in_layer)


def _select_depth_layer(inverse_depth: np.ndarray, near: float, far: float) -> np.ndarray:
    """Return the mask of the depths from `near` to `far`, widened by `_OBJECT_HALF_DEPTH`."""
    return (inverse_depth * (far + _OBJECT_HALF_DEPTH) > 1) & (inverse_depth * (near - _OBJECT_HALF_DEPTH) < 1)


def _add_outline(region: np.ndarray, is_in_layer: np.ndarray) -> np.ndarray:
    """Add the object's rim, which has no normals, and a margin for the patches that overlap it."""
    return _dilate(region | (_dilate(region, _RIM_WIDTH) & is_in_layer), _MARGIN_WIDTH)


def _dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).astype(bool)


def _find_connected_pixels(is_candidate: np.ndarray, seed: np.ndarray) -> np.ndarray:
    component_count, component_ids = cv2.connectedComponents((is_candidate | seed).astype(np.uint8), connectivity=4)
    is_seeded = np.zeros(component_count, bool)
    is_seeded[component_ids[seed]] = True
    return is_seeded[component_ids]


@kernel
def _label_pixels(
    inverse_depth: np.ndarray,
    intrinsics: np.ndarray,
    view_inverse_depth: np.ndarray,
    view_intrinsics: np.ndarray,
    view_from_camera: np.ndarray,
    stride: int,
    labels: np.ndarray,
) -> None:
    """Set `_CONSISTENT` in `labels` where a pixel lies on the view's surface, and `_VIOLATING` where it is in front."""
    fx, fy, cx, cy = intrinsics
    view_fx, view_fy, view_cx, view_cy = view_intrinsics
    view_height, view_width = view_inverse_depth.shape
    for row in range(0, inverse_depth.shape[0], stride):
        for column in range(0, inverse_depth.shape[1], stride):
            value = float(inverse_depth[row, column])
            if value == 0:
                continue
            x, y, z = transform_point(view_from_camera, (column - cx) / fx, (row - cy) / fy, 1.0, value)
            if z < 0.1:
                continue
            u = int(view_fx * x / z + view_cx + 0.5)
            v = int(view_fy * y / z + view_cy + 0.5)
            if not (2 <= u < view_width - 2 and 2 <= v < view_height - 2):
                continue
            measured = view_inverse_depth[v, u]
            predicted = value / z
            noise = compute_inverse_depth_std(predicted)
            if abs(predicted - measured) < 3 * noise:
                labels[row, column] |= _CONSISTENT
            elif measured > 0 and predicted > measured:
                # Use the nearest surface of a neighbourhood, so that pose error at a depth edge is no violation.
                for neighbour_v in range(v - 2, v + 3, 2):
                    for neighbour_u in range(u - 2, u + 3, 2):
                        measured = max(measured, view_inverse_depth[neighbour_v, neighbour_u])
                if predicted > max(_MIN_DEPTH_RATIO * measured, measured + 6 * noise):
                    labels[row, column] |= _VIOLATING
