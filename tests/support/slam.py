"""Generated camera trajectories, and helpers that run and evaluate a SLAM back end."""

from dataclasses import replace
from functools import cache, reduce

import cv2
import numpy as np

from scene4d.datamodules.generated.room import Room
from scene4d.freeocc.slam.interface import SlamUpdate
from scene4d.metrics.trajectory import trajectory_scores


@cache
def get_room_lap(seed=3):
    """Return one lap of a generated room in 80 frames: about 12 cm and 5 degrees per frame."""
    return list(Room(seed, frames=80, width=224))


def reindex_frames(frames):
    return [replace(frame, index=index, time=float(index)) for index, frame in enumerate(frames)]


def run_slam(slam, frames):
    """Track all frames, finish, and return the updates merged into one."""
    return reduce(SlamUpdate.merge_with, [*map(slam.track, frames), slam.finish()])


def compute_ate_cm(slam, frames, metric_name="ate_rigid_cm"):
    """Return the absolute trajectory error after a rigid alignment; "ate_cm" aligns by Sim(3)."""
    trajectory = slam.trajectory()
    ground_truth = np.array([frames[index].world_from_camera for index in trajectory])
    return trajectory_scores(np.array(list(trajectory.values())), ground_truth)[f"trajectory/{metric_name}"]


def compute_depth_ratios(keyframes, frames):
    """Return estimated / ground-truth depth at the pixels that have both."""
    estimated = np.stack([keyframe.depth for keyframe in keyframes])
    ground_truth = np.stack([frames[keyframe.index].depth for keyframe in keyframes])
    is_valid = (estimated > 0) & (ground_truth > 0)
    return estimated[is_valid] / ground_truth[is_valid]


def add_occluder(frame, left_fraction, width_fraction, depth=0.9, texture_shape=(24, 12)):
    """Paste a full-height, fronto-parallel board with a random texture into colour and depth.

    `left_fraction` may be outside [0, 1]: the board is then clipped at the image border.
    """
    height, width = frame.depth.shape
    board_width = round(width_fraction * width)
    texture = np.random.default_rng(0).integers(256, size=(*texture_shape, 3), dtype=np.uint8)
    board = cv2.resize(texture, (board_width, height), interpolation=cv2.INTER_NEAREST)
    columns = round(left_fraction * width) + np.arange(board_width)
    is_inside = (columns >= 0) & (columns < width)
    occluded = replace(frame, image=frame.image.copy(), depth=frame.depth.copy())
    occluded.image[:, columns[is_inside]] = board[:, is_inside]
    occluded.depth[:, columns[is_inside]] = depth
    return occluded
