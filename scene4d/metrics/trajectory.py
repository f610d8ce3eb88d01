"""The absolute trajectory error (ATE), and the error of a camera rig's extrinsics."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from scene4d.geometry.alignment import align_poses, fit_umeyama
from scene4d.geometry.se3_torch import compose_poses, invert_pose
from scene4d.geometry.stitching import chain_windows
from scene4d.metrics.accumulator import Metric, SummedMetric, average_metrics, check_same_shape

Poses = Float[Tensor, "*poses 4 4"] | Float[np.ndarray, "*poses 4 4"]
_MAA_MAX_DEGREES = 15
_MIN_BASELINE_M = 1e-6  # cameras that are closer have no direction between them


def trajectory_scores(predicted: Poses, truth: Poses) -> dict[str, float]:
    """Return the RMS distance between the centres of paired `world_from_camera` poses. The two worlds may differ.

    `ate_cm` is measured after a Sim(3) alignment, whose `scale` is reported too; `ate_rigid_cm` after an SE(3)
    alignment; and `ate_unaligned_cm` with only the first poses aligned. The result is empty if there are no poses.
    """
    predicted_poses = _to_cpu_float64(predicted).reshape(-1, 4, 4)
    truth_poses = _to_cpu_float64(truth).reshape(-1, 4, 4)
    if not len(predicted_poses):
        return {}
    check_same_shape(predicted_poses.shape, truth_poses.shape)
    if not predicted_poses.isfinite().all():  # a diverged model gives NaN, not an error inside the SVD
        return {"trajectory/ate_cm": float("nan")}
    source = predicted_poses[:, :3, 3]
    target = truth_poses[:, :3, 3]
    alignments = {
        "ate_cm": fit_umeyama(source, target),
        "ate_rigid_cm": fit_umeyama(source, target, with_scale=False),
        "ate_unaligned_cm": align_poses(predicted_poses[0], truth_poses[0]),
    }
    metrics = {
        f"trajectory/{name}": 100 * float((alignment.transform_points(source) - target).square().sum(-1).mean().sqrt())
        for name, alignment in alignments.items()
    }
    return {**metrics, "trajectory/scale": alignments["ate_cm"].scale}


class TrajectoryMetric(Metric):
    """Chains each clip's windows by their shared frames, aligns once per clip, and averages clips equally.

    Windows that share no frame cannot be chained. They are aligned separately, and `trajectory/stretches` exceeds 1.
    """

    def update(
        self,
        clip: Hashable,
        frames: Sequence[int],
        predicted: Float[Tensor, "t *cameras 4 4"],
        truth: Float[Tensor, "t *cameras 4 4"],
    ) -> None:
        """Add every `world_from_camera` of a window, shared frames included. Each window may have its own world."""
        key = (clip, tuple(int(frame) for frame in frames))
        self.state[key] = np.stack([_to_cpu_float64(poses).numpy() for poses in (predicted, truth)])

    def compute(self) -> dict[str, float]:
        """Return the `trajectory/` metrics."""
        windows_by_clip = defaultdict(list)
        for (clip, frames), poses in self.state.items():
            if not np.isfinite(poses).all():
                return {"trajectory/ate_cm": float("nan")}
            predicted, truth = torch.from_numpy(poses)
            windows_by_clip[clip].append((frames, predicted, truth))
        return average_metrics(map(_compute_clip_metrics, windows_by_clip.values()))


def _compute_clip_metrics(windows: list[tuple[Sequence[int], Tensor, Tensor]]) -> dict[str, float]:
    predicted_segments = chain_windows((frames, predicted) for frames, predicted, _ in windows)
    truth_segments = chain_windows((frames, truth) for frames, _, truth in windows)
    segment_metrics = average_metrics(
        trajectory_scores(predicted, truth)
        for (_, predicted), (_, truth) in zip(predicted_segments, truth_segments, strict=True)
    )
    window_metrics = average_metrics(trajectory_scores(predicted, truth) for _, predicted, truth in windows)
    return segment_metrics | {
        "trajectory/window_ate_cm": window_metrics["trajectory/ate_cm"],
        "trajectory/stretches": len(predicted_segments),
    }


class RigMetric(SummedMetric):
    """The error of each camera relative to camera 0, and mAA@15 over all camera pairs. Clips are averaged equally."""

    def update(self, clip: Hashable, predicted: Float[Tensor, "c 4 4"], truth: Float[Tensor, "c 4 4"]) -> None:
        """Add one window's `frame_from_camera` poses. The two frames may differ. A single camera is skipped."""
        check_same_shape(predicted.shape, truth.shape)
        if len(truth) < 2:
            return
        first, second = torch.triu_indices(len(truth), len(truth), 1)
        predicted_pairs, truth_pairs = (
            compose_poses(invert_pose(poses[first]), poses[second])
            for poses in map(_to_cpu_float64, (predicted, truth))
        )
        predicted_baselines = predicted_pairs[:, :3, 3]
        truth_baselines = truth_pairs[:, :3, 3]
        rotation_errors = roma.rotmat_geodesic_distance(predicted_pairs[:, :3, :3], truth_pairs[:, :3, :3]).rad2deg()
        translation_errors = (predicted_baselines - truth_baselines).norm(dim=-1)
        direction_errors = F.cosine_similarity(predicted_baselines, truth_baselines).abs().clamp(max=1).acos().rad2deg()
        direction_errors = direction_errors.where(truth_baselines.norm(dim=-1) > _MIN_BASELINE_M, 0)
        thresholds = torch.arange(1, _MAA_MAX_DEGREES + 1)
        mean_accuracy = (rotation_errors.maximum(direction_errors)[:, None] < thresholds).double().mean()
        translation_cm = 100 * translation_errors[first == 0].mean()
        self.add(clip, np.array([1, translation_cm, rotation_errors[first == 0].mean(), mean_accuracy]))

    def compute(self) -> dict[str, float]:
        """Return the `rig/` metrics."""
        names = ("rig/translation_cm", "rig/rotation_deg", "rig/mAA@15")
        return average_metrics(dict(zip(names, sums[1:] / sums[0], strict=True)) for sums in self.state.values())


def _to_cpu_float64(poses: Poses) -> Tensor:
    return torch.as_tensor(poses).detach().cpu().double()
