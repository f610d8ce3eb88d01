"""Duplicate suppression before tracking, and smoothing and interpolation after it."""

import numpy as np
import torch
from jaxtyping import Bool, Float64, Int64
from scipy.spatial import KDTree
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import rotate_vectors, yaw_to_rotation

_SMOOTHING_STD_S = 0.5  # of the Gaussian window over height and heading
_SMOOTHING_CUTOFF_STDS = 2.5


def find_duplicate_boxes(boxes: Boxes, frame_indices: Int64[Tensor, "n"]) -> Bool[Tensor, "n"]:
    """Return whether each centre lies in the footprint of an earlier box of the same frame and class."""
    is_duplicate = torch.zeros(len(frame_indices), dtype=torch.bool)
    if not len(frame_indices):
        return is_duplicate
    search_radius = float(boxes.size[:, :2].norm(dim=-1).max()) / 2
    # Frame and class are two more axes, on which different values lie beyond the search radius.
    group_coordinates = 2 * search_radius * torch.stack([frame_indices, boxes.label], 1)
    tree = KDTree(torch.cat([boxes.centre[:, :2], group_coordinates], 1).numpy())
    earlier, later = torch.from_numpy(tree.query_pairs(search_radius, output_type="ndarray")).T
    offset = rotate_vectors(yaw_to_rotation(-boxes.yaw[earlier]), boxes.centre[later] - boxes.centre[earlier])
    is_inside = (offset.abs() <= boxes.size[earlier] / 2)[:, :2].all(1)
    is_duplicate[later[is_inside]] = True
    return is_duplicate


def smooth_tracks(boxes: Boxes, times: Float64[np.ndarray, "n"]) -> Boxes:
    """Give each track its median size, and smooth its height and heading.

    Args:
        boxes: [n], sorted by track and then by time.
        times: Of each box, in seconds.
    """
    track_ids = boxes.track.numpy()
    yaw = boxes.yaw.numpy()
    signals = [np.ones(len(yaw)), boxes.centre[:, 2].numpy()]
    signals += [np.cos(yaw), np.sin(yaw), np.cos(2 * yaw), np.sin(2 * yaw)]
    weight, height, cos, sin, cos_doubled, sin_doubled = _convolve_within_tracks(np.stack(signals), track_ids, times)
    # The doubled angle gives the axis, which a flip by 180 degrees leaves unchanged. The majority gives its direction.
    axis_angle = np.arctan2(sin_doubled, cos_doubled) / 2
    direction = np.sign(np.cos(axis_angle) * cos + np.sin(axis_angle) * sin + 1e-12)
    return boxes.replace(
        centre=torch.cat([boxes.centre[:, :2], torch.from_numpy(height / weight)[:, None]], 1),
        size=torch.from_numpy(_compute_track_medians(boxes.size.numpy(), track_ids)),
        yaw=torch.from_numpy(np.arctan2(direction * np.sin(axis_angle), direction * np.cos(axis_angle))),
    )


def fill_gaps(
    boxes: Boxes, frame_indices: Int64[Tensor, "n"], frame_times: Float64[Tensor, "frames"]
) -> tuple[Boxes, Int64[Tensor, "m"]]:
    """Append an interpolated box for each frame that a track skips, and return all boxes and their frame indices.

    `boxes` [n] are sorted by track and then by frame.
    """
    gap_lengths = (frame_indices.diff() - 1) * (boxes.track.diff() == 0)
    start_rows = torch.repeat_interleave(gap_lengths)
    offset_in_gap = torch.arange(len(start_rows)) - (gap_lengths.cumsum(0) - gap_lengths)[start_rows]
    new_frame_indices = frame_indices[start_rows] + 1 + offset_in_gap
    start_times = frame_times[frame_indices[start_rows]]
    end_times = frame_times[frame_indices[start_rows + 1]]
    alpha = (frame_times[new_frame_indices] - start_times) / (end_times - start_times)
    new_boxes = interpolate_boxes(boxes[start_rows], boxes[start_rows + 1], alpha)
    return Boxes.cat([boxes, new_boxes]), torch.cat([frame_indices, new_frame_indices])


def interpolate_boxes(start: Boxes, end: Boxes, alpha: Float64[Tensor, "n"]) -> Boxes:
    """Interpolate linearly from `start` (alpha 0) to `end` (alpha 1). The yaw takes the shorter arc."""
    alpha = alpha.to(start.yaw.dtype)
    yaw_difference = (end.yaw - start.yaw + torch.pi) % (2 * torch.pi) - torch.pi
    return start.replace(
        centre=start.centre.lerp(end.centre, alpha[:, None]),
        size=start.size.lerp(end.size, alpha[:, None]),
        velocity=start.velocity.lerp(end.velocity, alpha[:, None]),
        yaw=start.yaw + alpha * yaw_difference,
        score=start.score.lerp(end.score, alpha),
    )


def _compute_track_medians(
    values: Float64[np.ndarray, "n k"], track_ids: Int64[np.ndarray, "n"]
) -> Float64[np.ndarray, "n k"]:
    _, starts, track_indices, lengths = np.unique(track_ids, return_index=True, return_inverse=True, return_counts=True)
    sorted_values = np.stack([column[np.lexsort((column, track_indices))] for column in values.T], -1)
    medians = (sorted_values[starts + (lengths - 1) // 2] + sorted_values[starts + lengths // 2]) / 2
    return medians[track_indices]


def _convolve_within_tracks(
    signals: Float64[np.ndarray, "k n"], track_ids: Int64[np.ndarray, "n"], times: Float64[np.ndarray, "n"]
) -> Float64[np.ndarray, "k n"]:
    """Return the unnormalised sums of `signals` under a Gaussian window in time."""
    sums = signals.copy()
    for lag in range(1, len(times)):
        distance = (times[lag:] - times[:-lag]) / _SMOOTHING_STD_S
        is_in_window = (track_ids[lag:] == track_ids[:-lag]) & (distance < _SMOOTHING_CUTOFF_STDS)
        weight = np.exp(-(distance**2) / 2) * is_in_window
        if not weight.any():
            break
        sums[:, lag:] += weight * signals[:, :-lag]
        sums[:, :-lag] += weight * signals[:, lag:]
    return sums
