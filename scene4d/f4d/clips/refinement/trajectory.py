"""A clip's trajectory, refined on the feature tracks of its reference camera."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from jaxtyping import Float32

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.clips.assembly import RigTrajectory
from scene4d.f4d.clips.refinement.bundle_adjustment import run_bundle_adjustment
from scene4d.f4d.clips.refinement.feature_tracks import FeatureTracker
from scene4d.f4d.clips.store import StoredWindow
from scene4d.geometry.se3_torch import invert_pose

_FRAMES_PER_READ = 8


def refine_trajectory(
    trajectory: RigTrajectory,
    windows: Sequence[StoredWindow],
    source: DrivingSource,
    clip_index: int,
    image_size: tuple[int, int],
) -> RigTrajectory:
    """Bundle-adjust the reference camera's poses. The other cameras keep their poses relative to it.

    Args:
        trajectory: The assembled poses, at the windows' own scale.
        windows: The clip's windows, whose depth is the metric prior.
        source: The dataset, from which the images are read again.
        clip_index: Index into the source's clips.
        image_size: Height and width at which features are tracked.
    """
    frames = torch.cat([window.read_new_rows("frames") for window in windows]).tolist()
    world_from_reference = trajectory.world_from_camera[:, 0]
    previous_poses = torch.cat([world_from_reference[:1], world_from_reference[:-1]])
    relative_poses = (invert_pose(world_from_reference) @ previous_poses).numpy()
    camera = windows[0].camera[0].resize(image_size[1], image_size[0])
    tracker = FeatureTracker(camera)
    images = _read_grey_images(source, clip_index, frames, image_size)
    for image, depth, current_from_previous in zip(images, _read_depth_maps(windows), relative_poses, strict=True):
        tracker.add_image(image, depth, current_from_previous)

    times = trajectory.times[:, 0].numpy()
    focal_length = float(camera.intrinsics[:2].mean())
    refined = run_bundle_adjustment(world_from_reference.numpy(), times, tracker.get_observations(), focal_length)
    corrections = torch.from_numpy(refined) @ invert_pose(world_from_reference)
    return trajectory.replace(world_from_camera=corrections[:, None] @ trajectory.world_from_camera)


def _read_grey_images(
    source: DrivingSource, clip_index: int, frames: list[int], image_size: tuple[int, int]
) -> Iterator[np.ndarray]:
    for start in range(0, len(frames), _FRAMES_PER_READ):
        sample = source.load(clip_index, frames[start : start + _FRAMES_PER_READ], image_size, ())
        for image in sample.images[:, 0].movedim(1, -1).contiguous().numpy():
            yield cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _read_depth_maps(windows: Sequence[StoredWindow]) -> Iterator[Float32[np.ndarray, "h w"]]:
    """Yield the reference camera's depth at each timestamp, with 0 on the sky and the ego vehicle."""
    for window in windows:
        for row in range(window.first_new_row, len(window.read("frames"))):
            depth_maps = window.read_depth_maps(slice(row, row + 1))
            yield (depth_maps.depth * depth_maps.compute_foreground_mask())[0, 0].numpy()
