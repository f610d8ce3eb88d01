"""Assignment of a keyframe's segment embeddings to the Gaussians that it observes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float32, Float64

from scene4d.freeocc.mapping.gaussian_buffer import GaussianColumns
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.visibility import Intrinsics, find_visible_points
from scene4d.utils.jit import jit

_MIN_COUNT_TO_RELEASE_GIL = 4096  # fewer Gaussians take less time than reacquiring the GIL


def assign_embeddings(
    gaussians: GaussianColumns,
    keyframes: Iterable[MapKeyframe],
    world_from_cameras: Float64[np.ndarray, "keyframes 4 4"],
    frustum_boxes: Float64[np.ndarray, "keyframes 2 3"],
    confidence: Float32[np.ndarray, " embeddings"],
) -> None:
    """Offer `gaussians` the segment in which each of the segmented `keyframes` observes them; they keep the best.

    `world_from_cameras` and `frustum_boxes` are those of all keyframes of the map.
    """
    is_small = len(gaussians.means) < _MIN_COUNT_TO_RELEASE_GIL
    kernel = _assign_segments_holding_gil if is_small else _assign_segments
    for keyframe in keyframes:
        kernel(
            gaussians.means,
            gaussians.keyframe_indices,
            gaussians.embedding_indices,
            gaussians.weights,
            confidence,
            world_from_cameras,
            frustum_boxes,
            np.linalg.inv(keyframe.world_from_camera),
            keyframe.compute_frustum_box(),
            keyframe.intrinsics,
            keyframe.depth_uint16,
            keyframe.depth_scale,
            keyframe.segments,
            keyframe.embedding_offset,
        )


@jit
def count_weakly_labelled_points(
    weights: np.ndarray, gaussian_indices: np.ndarray, points: np.ndarray, min_quality: float
) -> int:
    """Count the camera-frame `points` that have no Gaussian (-1), or whose best weight x depth <= `min_quality`."""
    count = 0
    for index in range(len(gaussian_indices)):
        best_weight = np.float32(0)
        for slot in range(weights.shape[1] if gaussian_indices[index] >= 0 else 0):
            best_weight = max(best_weight, weights[gaussian_indices[index], slot])
        count += best_weight * points[index, 2] <= min_quality
    return count


@jit(nogil=True, error_model="numpy")
def _assign_segments(
    means: np.ndarray,
    keyframe_indices: np.ndarray,
    embedding_indices: np.ndarray,
    weights: np.ndarray,
    confidence: np.ndarray,
    world_from_cameras: np.ndarray,
    frustum_boxes: np.ndarray,
    camera_from_world: np.ndarray,
    box: np.ndarray,
    intrinsics: Intrinsics,
    depth_uint16: np.ndarray,
    depth_scale: float,
    segments: np.ndarray,
    embedding_offset: int,
) -> None:
    height, width = depth_uint16.shape
    flat_segments = segments.ravel()
    camera_from_anchor = np.empty((3, 4))
    run_stop = 0
    while run_stop < len(keyframe_indices):
        run_start = run_stop
        anchor = keyframe_indices[run_start]
        while run_stop < len(keyframe_indices) and keyframe_indices[run_stop] == anchor:
            run_stop += 1
        is_nearby = True
        for i in range(3):
            is_nearby &= frustum_boxes[anchor, 0, i] <= box[1, i] and frustum_boxes[anchor, 1, i] >= box[0, i]
            for j in range(4):
                camera_from_anchor[i, j] = 0
                for k in range(4):
                    camera_from_anchor[i, j] += camera_from_world[i, k] * world_from_cameras[anchor, k, j]
        if not is_nearby:
            continue
        visible_indices, pixel_indices, point_depths = find_visible_points(
            means[run_start:run_stop], camera_from_anchor, intrinsics, depth_uint16, depth_scale
        )
        for offset in visible_indices:
            segment = flat_segments[pixel_indices[offset]]
            if segment < 0:
                continue
            embedding_index = embedding_offset + segment
            row, column = divmod(np.uint32(pixel_indices[offset]), np.uint32(width))
            # weight = confidence * centrality / depth. Centrality is 1/2 at the corners, where objects are cut off.
            centrality = 1 - (column / width - 0.5) ** 2 - (row / height - 0.5) ** 2
            weight = confidence[embedding_index] * centrality / point_depths[offset]
            index = run_start + offset
            weakest_slot = 0
            for slot in range(1, weights.shape[1]):
                weakest_slot = slot if weights[index, slot] < weights[index, weakest_slot] else weakest_slot
            if weight > weights[index, weakest_slot]:
                embedding_indices[index, weakest_slot] = embedding_index
                weights[index, weakest_slot] = weight


@jit
def _assign_segments_holding_gil(*arguments: Any) -> None:
    _assign_segments(*arguments)
