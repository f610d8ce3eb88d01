"""Geometric transforms of an unbatched window. Each result is a consistent recording of a transformed world."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.datamodules.driving.camera_order import select_cameras
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import invert_pose, make_pose, transform_points, yaw_to_rotation
from scene4d.io.driving import IGNORE_LABEL, DrivingSample

_MIRROR_VEHICLE = torch.diag(torch.tensor([1.0, -1, 1, 1]))  # left and right are y in the vehicle frame
_MIRROR_CAMERA = torch.diag(torch.tensor([-1.0, 1, 1, 1]))  # and x in a camera's
_TANGENTIAL_X_INDEX = 3  # p2 in OpenCV's distortion vector, the one coefficient that is odd in x


def keep_cameras(window: DrivingSample, camera_indices: list[int]) -> DrivingSample:
    """Drop all other cameras. The first one kept becomes the reference camera."""
    result = select_cameras(window, camera_indices)
    if window.held_out is None:
        return result
    held_out = select_cameras(window.held_out, camera_indices)
    time_zero = window.times[0, camera_indices[0]]
    held_out.times = window.held_out.times[:, camera_indices] - time_zero
    held_out.label_times = window.held_out.label_times - time_zero
    held_out.start_us = result.start_us
    return result.replace(held_out=held_out)


def mirror_window(window: DrivingSample, grid: VoxelGrid | None) -> DrivingSample:
    """Flip every image horizontally, and mirror the rig and the scene in the vehicle's x-z plane."""
    camera = window.camera
    intrinsics = camera.intrinsics.clone()
    intrinsics[:, 2] = camera.width - 1 - intrinsics[:, 2]
    distortion = camera.distortion.clone()
    if camera.lens == "radtan":
        distortion[:, _TANGENTIAL_X_INDEX] *= -1
    result = _transform_scene(window, grid, _MIRROR_VEHICLE, _MIRROR_CAMERA)
    return result.replace(
        images=window.images.flip(-1),
        camera=camera.replace(intrinsics=intrinsics, distortion=distortion),
        depth=None if window.depth is None else window.depth.flip(-1),
        semantics=None if window.semantics is None else window.semantics.flip(-1),
        is_padding=None if window.is_padding is None else window.is_padding.flip(-1),
        held_out=window.held_out and mirror_window(window.held_out, grid),
    )


def rotate_and_scale_scene(window: DrivingSample, grid: VoxelGrid | None, yaw: float, scale: float) -> DrivingSample:
    """Rotate rig and scene about the vehicle's z axis by `yaw` radians, and scale them. The images are unchanged."""
    new_from_old = make_pose(scale * yaw_to_rotation(torch.tensor(yaw)), torch.zeros(3))
    old_from_new_camera = torch.diag(torch.tensor([1 / scale, 1 / scale, 1 / scale, 1]))
    result = _transform_scene(window, grid, new_from_old, old_from_new_camera)
    if result.boxes is not None:
        result.boxes = result.boxes.replace(size=result.boxes.size * scale)
    return result.replace(
        depth=None if window.depth is None else window.depth * scale,
        held_out=window.held_out and rotate_and_scale_scene(window.held_out, grid, yaw, scale),
    )


def reverse_time(window: DrivingSample) -> DrivingSample:
    """Play the window backwards. The world frame and time zero move to its new first timestamp."""
    end_time = window.times[-1, 0]
    world_from_new_world = None if window.world_from_vehicle is None else window.world_from_vehicle[-1]

    def reverse_part(part: DrivingSample) -> DrivingSample:
        part = part.select_timestamps(list(reversed(range(len(part.times)))))
        part.times = end_time - part.times
        part.label_times = end_time - part.label_times
        if part.boxes is not None:
            part.boxes = part.boxes.replace(velocity=-part.boxes.velocity)
        if world_from_new_world is not None:
            assert part.world_from_camera is not None and part.world_from_vehicle is not None
            part.world_from_camera = invert_pose(world_from_new_world) @ part.world_from_camera
            part.world_from_vehicle = invert_pose(world_from_new_world) @ part.world_from_vehicle
            if part.global_from_world is not None:
                part.global_from_world = part.global_from_world @ world_from_new_world.double()
        return part

    return reverse_part(window).replace(held_out=window.held_out and reverse_part(window.held_out))


def mask_unseen_labels(window: DrivingSample, grid: VoxelGrid | None) -> DrivingSample:
    """Turn boxes and voxels that lie outside every camera's image into padding and `IGNORE_LABEL`."""
    boxes = window.boxes
    if boxes is not None:
        keypoints = torch.cat([boxes.compute_corners(), boxes.centre[..., None, :]], -2)
        boxes = boxes.replace(label=boxes.label.where(_find_points_in_view(window, keypoints).any(-1), -1))
    occupancy = window.occupancy
    if occupancy is not None and grid is not None:
        centres = transform_points(_get_vehicle_from_grid(window), grid.compute_centres())
        occupancy = occupancy.where(_find_points_in_view(window, centres), IGNORE_LABEL)
    return window.replace(boxes=boxes, occupancy=occupancy)


def _transform_scene(
    window: DrivingSample, grid: VoxelGrid | None, new_from_old: Tensor, old_from_new_camera: Tensor
) -> DrivingSample:
    """Apply a similarity or reflection to the vehicle and world frames, and its counterpart to the camera frames.

    Together they leave every pose rigid and right-handed.
    """
    old_from_new = new_from_old.inverse()
    result = window.replace(vehicle_from_camera=new_from_old @ window.vehicle_from_camera @ old_from_new_camera)
    if window.world_from_camera is not None and window.world_from_vehicle is not None:
        result.world_from_camera = new_from_old @ window.world_from_camera @ old_from_new_camera
        result.world_from_vehicle = new_from_old @ window.world_from_vehicle @ old_from_new
    if window.boxes is not None:
        result.boxes = window.boxes.transform(new_from_old)
    if window.occupancy is not None and grid is not None:  # nearest-neighbour resampling on the unchanged grid
        vehicle_from_grid = _get_vehicle_from_grid(window)
        old_from_new_grid = invert_pose(vehicle_from_grid) @ old_from_new @ vehicle_from_grid
        cells, is_inside = grid.locate_points(transform_points(old_from_new_grid, grid.compute_centres()))
        voxel_indices = (cells[..., 0] * grid.shape[1] + cells[..., 1]) * grid.shape[2] + cells[..., 2]
        result.occupancy = window.occupancy.flatten(1)[:, voxel_indices * is_inside].where(is_inside, IGNORE_LABEL)
    return result


def _get_vehicle_from_grid(window: DrivingSample) -> Float[Tensor, "4 4"]:
    return torch.eye(4) if window.vehicle_from_grid is None else window.vehicle_from_grid


def _find_points_in_view(window: DrivingSample, points: Float[Tensor, "*n 3"]) -> Bool[Tensor, "*n"]:
    camera_points = transform_points(invert_pose(window.vehicle_from_camera)[:, None], points.reshape(-1, 3))
    return window.camera.project(camera_points)[1].any(0).view(points.shape[:-1])
