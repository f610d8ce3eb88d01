"""Rigid motion of the Gaussians that belong to detected or labelled objects (actors)."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.se3_torch import compose_poses, invert_pose

MIN_ACTOR_SCORE = 0.3  # a detection with a lower score moves no Gaussians
_BOX_MARGIN_M = 0.4
_GROUND_CLEARANCE_M = 0.1


@torch.no_grad()
def assign_points_to_boxes(points: Float[Tensor, "*batch p 3"], boxes: Boxes) -> Int64[Tensor, "*batch p"]:
    """Return the index of the first box that contains each point, or -1.

    Each box is enlarged by a margin and raised, so that it excludes the road beneath it.
    """
    vertical_offset = F.pad(boxes.size.new_full((1,), _BOX_MARGIN_M + _GROUND_CLEARANCE_M), (2, 0))
    is_inside = boxes.replace(centre=boxes.centre + vertical_offset).contains(points, _BOX_MARGIN_M)
    return F.pad(is_inside.byte(), (1, 0)).argmax(-1) - 1


def extrapolate_boxes(boxes: Boxes, seconds: Tensor) -> Boxes:
    """Move boxes at their velocity, or not at all where it is NaN. `seconds` broadcasts against `boxes.score`."""
    return boxes.replace(centre=boxes.centre + F.pad(boxes.velocity.nan_to_num(), (0, 1)) * seconds[..., None])


def match_tracks(boxes: Boxes, tracked_boxes: Boxes) -> Boxes:
    """Give each of `boxes` the centre and yaw of the box in the [k] `tracked_boxes` with its track id, if any."""
    tracked_boxes = tracked_boxes.pad(len(tracked_boxes.label) + 1)  # max() needs at least one
    is_same_track = (boxes.track[..., None] == tracked_boxes.track) & (tracked_boxes.track >= 0)
    is_matched, indices = is_same_track.max(-1)
    return boxes.replace(
        centre=tracked_boxes.centre[indices].where(is_matched[..., None], boxes.centre),
        yaw=tracked_boxes.yaw[indices].where(is_matched, boxes.yaw),
    )


def move_actors(
    gaussians: Gaussians, actor_indices: Int64[Tensor, " n"], source_boxes: Boxes, target_boxes: Boxes
) -> Gaussians:
    """Apply to each Gaussian the rigid motion from its source box to its target box.

    Args:
        gaussians: [n] Gaussians, in the boxes' frame.
        actor_indices: Indices into the flattened boxes, or -1 for a static Gaussian.
        source_boxes: The actors at the time of the Gaussians. They may be float64, and on another device.
        target_boxes: The same actors at the new time. Their shape broadcasts against that of `source_boxes`.
    """
    box_from_source = invert_pose(source_boxes.compute_frame_from_box())
    target_from_source = compose_poses(target_boxes.compute_frame_from_box(), box_from_source)
    target_from_source = target_from_source.reshape(-1, 4, 4).to(gaussians.means)
    identity = torch.eye(4, device=target_from_source.device)[None]
    return gaussians.transform(torch.cat([identity, target_from_source]), actor_indices + 1)
