"""A finer copy of part of a map, rebuilt from the keyframes' depth and segments."""

import dataclasses

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.mapping.bounding_boxes import Box, find_points_in_aabb
from scene4d.freeocc.mapping.depth_maps import resample_depth, unproject_depth
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.se3 import transform_points
from scene4d.utils.errors import UserError

MAX_REFINED_GAUSSIANS = 10_000_000
_MAX_UPSAMPLING = 4  # of a keyframe's depth, along each axis
_SAMPLES_PER_VOXEL = 1.5  # along each axis


def refine_map(scene_map: SceneMap, spacing: float, boxes: Float64[np.ndarray, "n 2 3"]) -> SceneMap:
    """Return a map of what lies within the world-frame `boxes`, with new Gaussians at the finer `spacing`."""
    centres = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
    coarse_count = sum(int(find_points_in_aabb(centres, box).sum()) for box in boxes)
    expected_count = coarse_count * (scene_map.spacing / spacing) ** 2
    if expected_count > MAX_REFINED_GAUSSIANS:
        raise UserError(
            f"voxel_size={spacing:g} would need about {expected_count / 1e6:.0f} million Gaussians in that region; the "
            f"limit is {MAX_REFINED_GAUSSIANS / 1e6:.0f} million. Choose a larger voxel_size, or a smaller region."
        )
    refined_map = dataclasses.replace(scene_map, spacing=spacing, gaussians=AnchoredGaussians.empty())
    for box in boxes:
        for keyframe_index in scene_map.find_keyframes_near(box).tolist():
            _insert_keyframe_points(refined_map, keyframe_index, box)
    refined_map.assign_embeddings(0, range(len(scene_map.keyframes)))
    return refined_map


def _insert_keyframe_points(scene_map: SceneMap, keyframe_index: int, box: Box) -> None:
    """Insert a keyframe's points within `box`, upsampling its depth if its pixels are coarser than the voxels."""
    keyframe = scene_map.keyframes[keyframe_index]
    points, pixel_indices = keyframe.unproject()
    is_inside = find_points_in_aabb(transform_points(keyframe.world_from_camera, points), box)
    if not is_inside.any():
        return
    pixel_footprint = float(np.median(points[is_inside, 2])) / keyframe.intrinsics[0]
    factor = min(int(np.ceil(_SAMPLES_PER_VOXEL * pixel_footprint / scene_map.spacing)), _MAX_UPSAMPLING)
    camera = keyframe.camera.resize(keyframe.camera.width * factor, keyframe.camera.height * factor)
    rows, columns = np.divmod(pixel_indices[is_inside], keyframe.camera.width)
    edges = (rows.min(), rows.max() + 1, columns.min(), columns.max() + 1)
    top, bottom, left, right = (int(edge) * factor for edge in edges)
    depth = resample_depth(keyframe.depth, camera.height, camera.width, top, bottom, left, right)
    fx, fy, cx, cy = camera.intrinsics.tolist()
    points, _ = unproject_depth(depth, (fx, fy, cx - left, cy - top))
    points = points[find_points_in_aabb(transform_points(keyframe.world_from_camera, points), box)]
    scene_map.insert_points(keyframe_index, points, keyframe.decode_image(), focal_length=fx)
