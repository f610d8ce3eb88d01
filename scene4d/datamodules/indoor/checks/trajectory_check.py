"""The test of given poses against the motion that the frames show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scene4d.datamodules.indoor.checks.depth_scale import DepthStatistics
from scene4d.datamodules.indoor.checks.frame_pairs import FramePair, sample_frame_pairs
from scene4d.datamodules.indoor.checks.pose_evidence import PoseEvidence
from scene4d.datamodules.indoor.checks.pose_jumps import find_pose_jump
from scene4d.datamodules.indoor.checks.pose_search import (
    GivenTrajectory,
    Hypothesis,
    is_scale_observable,
    search_interpretations,
)
from scene4d.datamodules.indoor.checks.views import ViewCache

_CONFIRMATION_PAIR_COUNT = 20  # a mismatch is reported only if this many pairs show it too
_MIN_GROSS_ERROR = 0.06  # radians
_MAX_FITTING_ERROR = 0.015  # radians
_MIN_GROSS_ERROR_RATIO = 0.6  # of the observed displacement
_MIN_SCENE_COVERAGE = 0.4  # of the image; matches in a narrower region may all lie on a moving person


@dataclass(frozen=True)
class TrajectoryVerdict:
    pair_count: int = 0  # 0 if the frames allow no test
    depth_agreement: float | None = None
    is_scale_confirmed: bool = False
    depth_scale: float | None = None  # a usual depth scale that the poses need instead of the current one
    error: str | None = None  # why the poses are wrong even with `depth_scale`, and the setting that fits


def assess_trajectory(
    trajectory: GivenTrajectory,
    views: ViewCache,
    pairs: Sequence[FramePair],
    frame_indices: Sequence[int],
    depth: DepthStatistics | None,
    describe_frame: Callable[[int], str],
) -> TrajectoryVerdict:
    """Test `trajectory` on `pairs`, and on more pairs among `frame_indices` if it seems wrong."""
    evidence = PoseEvidence(pairs, trajectory.poses)
    verdict = _assess_evidence(evidence, trajectory, depth)
    if (verdict.error or verdict.depth_scale) and len(frame_indices) > len(pairs) + 1:
        more_pairs = sample_frame_pairs(views, frame_indices, trajectory.poses, _CONFIRMATION_PAIR_COUNT)
        more_evidence = PoseEvidence(more_pairs, trajectory.poses)
        if more_evidence.pairs:
            verdict = _assess_evidence(more_evidence, trajectory, depth)
    if verdict.error or verdict.depth_scale:
        return verdict
    if jump := find_pose_jump(trajectory.poses, views, describe_frame):
        return TrajectoryVerdict(is_scale_confirmed=verdict.is_scale_confirmed, error=f"{jump} Remove or correct it.")
    return verdict


def _assess_evidence(
    evidence: PoseEvidence, trajectory: GivenTrajectory, depth: DepthStatistics | None
) -> TrajectoryVerdict:
    if not evidence.pairs:
        return TrajectoryVerdict()
    given, alternative = search_interpretations(evidence, trajectory, depth)
    best = alternative or given
    summary = f"The poses of {trajectory.source} do not match the frames ({_describe_fit(evidence, given)})."
    if _is_contradicted(evidence, best):
        advice = "No usual convention fits. Check that they belong to this recording and this camera."
        return TrajectoryVerdict(error=f"{summary} {advice}")

    overrides = " ".join(best.convention.format_overrides(trajectory.convention))
    error = None
    if best.free_scale is not None and depth is not None:
        return TrajectoryVerdict(error=f"{summary} {_advise_on_free_scale(best, trajectory, depth)}")
    if overrides:
        error = f"{summary} Set {overrides}, which fits ({_describe_fit(evidence, best)})."
    return TrajectoryVerdict(
        pair_count=len(evidence.pairs),
        depth_agreement=evidence.compute_agreement(best.relative_poses),
        is_scale_confirmed=is_scale_observable(evidence, best),
        depth_scale=best.depth_scale,
        error=error,
    )


def _advise_on_free_scale(hypothesis: Hypothesis, trajectory: GivenTrajectory, depth: DepthStatistics) -> str:
    assert hypothesis.free_scale is not None
    current = trajectory.convention
    factor = hypothesis.free_scale * hypothesis.convention.metres_per_unit / current.metres_per_unit
    factor *= (hypothesis.depth_scale or depth.scale) / depth.scale
    overrides = replace(hypothesis.convention, units=current.units).format_overrides(current)
    pose_settings = " ".join([*overrides, f"poses.units={current.metres_per_unit * factor:.3g}"])
    depth_settings = " ".join([*overrides, f"depth_scale={depth.scale * factor:.4g}"])
    return (
        f"The camera moves {factor:.3g} times as far as they say. Set {pose_settings} if the depth is right, or "
        f"{depth_settings} if the poses are."
    )


def _describe_fit(evidence: PoseEvidence, hypothesis: Hypothesis) -> str:
    descriptions = []
    agreement = evidence.compute_agreement(hypothesis.relative_poses)
    if agreement is not None:
        descriptions.append(f"depth agreement {agreement:.0%}")
    if evidence.motions:
        error = np.median(evidence.compute_errors(hypothesis.relative_poses[None]))
        descriptions.append(f"motion error {error:.1%} of the depth")
    return ", ".join(descriptions)


def _is_contradicted(evidence: PoseEvidence, hypothesis: Hypothesis) -> bool:
    """Return whether the poses are grossly wrong on most pairs: by far more than any valid odometry drifts."""
    if len(evidence.motions) < 3:
        return False
    errors = evidence.compute_errors(hypothesis.relative_poses[None])[0]
    contradiction_count = 0
    for pair, motion, pose, error in zip(
        evidence.pairs, evidence.motions, hypothesis.relative_poses, errors, strict=True
    ):
        min_error = max(_MIN_GROSS_ERROR, _MIN_GROSS_ERROR_RATIO * motion.displacement)
        if motion.displacement < _MIN_GROSS_ERROR / 2:
            min_error *= 4  # the pairs of a stationary camera are far apart in time
        is_scene_motion = motion.image_coverage > _MIN_SCENE_COVERAGE
        if pair.has_depth:
            is_scene_motion |= pair.compute_depth_agreement(pose[None])[0][0] < 1 / 3
        else:  # one epipolar geometry can hold both an object's matches and a few of the scene's
            is_scene_motion &= (motion.compute_match_errors(pose[None]) < _MAX_FITTING_ERROR).mean() < 0.04
        contradiction_count += is_scene_motion and error > min_error
    return contradiction_count >= max(3, len(errors) / 2)
