"""Sequential alignment of overlapping windows, each of which was predicted in its own coordinate frame."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float, Float64
from torch import Tensor

from scene4d.geometry.alignment import Similarity, align_poses, fit_umeyama
from scene4d.geometry.se3_torch import Rotation

_IRLS_ITERATIONS = 10
_HUBER_THRESHOLD = 1.5  # in median residuals, so that it is independent of the scene's scale


def align_point_maps(
    source: Float[Tensor, "*points 3"],
    target: Float[Tensor, "*points 3"],
    source_confidence: Float[Tensor, "*points"] | None = None,
    target_confidence: Float[Tensor, "*points"] | None = None,
    with_scale: bool = True,
    fallback_rotation: Rotation | None = None,
) -> Similarity | None:
    """Fit `target_from_source` between two point maps of the same pixels, with a Huber loss, by IRLS.

    A point's weight is the geometric mean of its two confidences; pass 0 for sky. The last two arguments are those of
    `fit_umeyama`. The result is None if fewer than three points are finite and have a positive weight.
    """
    source = source.reshape(-1, 3).double()
    target = target.reshape(-1, 3).double()
    weights = source.new_ones(len(source))
    for confidence in (source_confidence, target_confidence):
        if confidence is not None:
            weights = weights * confidence.flatten().double().sqrt()
    is_valid = (weights > 0) & (source.sum(-1) + target.sum(-1) + weights).isfinite()
    source = source[is_valid]
    target = target[is_valid]
    weights = weights[is_valid]
    if len(weights) < 3:
        return None
    target_from_source = fit_umeyama(source, target, weights, with_scale, fallback_rotation)
    for _ in range(_IRLS_ITERATIONS):
        residuals = (target_from_source.transform_points(source) - target).norm(dim=-1).clamp(min=1e-12)
        huber_weights = (_HUBER_THRESHOLD * residuals.median() / residuals).clamp(max=1)
        target_from_source = fit_umeyama(source, target, weights * huber_weights, with_scale, fallback_rotation)
    return target_from_source


def chain_windows(
    windows: Iterable[tuple[Sequence[int], Float[Tensor, "t *cameras 4 4"]]],
) -> list[tuple[list[int], Float64[Tensor, "frames *cameras 4 4"]]]:
    """Join windows rigidly, by the poses of the frames that they share.

    Args:
        windows: (frame indices, `world_from_camera`) of each window, in any order.

    Returns:
        (frame indices, `world_from_camera`) of each connected segment, in the world of its first window. A window that
        shares no frame with an earlier one starts a new segment. A shared frame keeps the earlier window's pose.
    """
    segments: list[dict[int, Tensor]] = []
    for frames, poses in sorted(windows, key=lambda window: list(window[0])):
        segment = next((earlier for earlier in reversed(segments) if any(frame in earlier for frame in frames)), None)
        if segment is None:
            segment = {}
            segments.append(segment)
        else:
            shared_indices = [index for index, frame in enumerate(frames) if frame in segment]
            segment_poses = torch.stack([segment[frames[index]] for index in shared_indices])
            poses = align_poses(poses[shared_indices], segment_poses).transform_poses(poses)
        for frame, pose in zip(frames, poses.double(), strict=True):
            segment.setdefault(frame, pose)
    return [(sorted(segment), torch.stack([segment[frame] for frame in sorted(segment)])) for segment in segments]
