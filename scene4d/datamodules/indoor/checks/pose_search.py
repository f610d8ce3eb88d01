"""The search for the pose convention and the depth scale under which given poses explain the frames."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float64
from scipy.spatial.transform import Rotation, Slerp

from scene4d.datamodules.indoor.checks.depth_scale import DepthStatistics
from scene4d.datamodules.indoor.checks.hand_eye import fit_mount
from scene4d.datamodules.indoor.checks.pose_evidence import (
    NOISE_FLOOR,
    PoseEvidence,
    compute_relative_poses,
    pool_errors,
    scale_translations,
)
from scene4d.io.pose_convention import BODY_FROM_CAMERA_ROTATIONS, DIRECTIONS, PoseConvention

MIN_COST_RATIO = 2.5  # an alternative must lower the cost by this factor
_GOOD_COST = MIN_COST_RATIO * 1.5 * NOISE_FLOOR  # no alternative can be far better than this
_MAX_FITTING_COST = 0.04  # an alternative with a higher cost does not fit either
_MAX_MISMATCH_AGREEMENT = 0.7  # without features, wrong poses must leave less of the overlapping depth in agreement
_TIE_RATIO = 1.25  # among alternatives this close to the lowest cost, the simplest is reported
_ORIENTATION_KEYS = ("axes", "direction", "quaternion_order")
_METRIC_UNITS = ("m", "cm", "mm")
_IMPERIAL_UNITS = ("ft", "in")  # only depth tells these from the metric ones
_MIN_SCALE_CHANGE = 1.3  # valid odometry can be wrong by a smaller factor
_MIN_FREE_SCALE_CHANGE = 1.45  # a fitted factor also absorbs noise
_MIN_UNSUPPORTED_BASELINE = 0.25  # translation over depth that drift cannot explain if the camera only rotated
_MIN_MOUNT_ANGLE = math.radians(8)
_MIN_MOUNT_DISTANCE = 0.12  # metres
_MIN_MOUNT_PAIR_COUNT = 5
_MIN_TIME_OFFSET_PAIR_COUNT = 4
_FRAME_OFFSETS = np.concatenate([np.arange(0.5, 10, 0.5), np.arange(10, 61)])


@dataclass(frozen=True)
class GivenTrajectory:
    """Poses to check, and how they were read."""

    poses: Mapping[int, np.ndarray]  # `world_from_camera` by frame index, as converted by `convention`
    times: Sequence[float]  # of all frames
    convention: PoseConvention
    has_quaternions: bool  # whether `convention.quaternion_order` applies to their file
    source: str  # the file or the recording, for error messages


@dataclass(frozen=True)
class Hypothesis:
    """An interpretation of the recording, and its cost on the evidence."""

    convention: PoseConvention
    depth_scale: float | None  # None keeps the current one
    relative_poses: Float64[np.ndarray, "pairs 4 4"]  # in the unit of the depth as it is currently read
    cost: float
    free_scale: float | None = None  # set if no usual unit or depth scale fits: the factor that translations need


def search_interpretations(
    evidence: PoseEvidence, trajectory: GivenTrajectory, depth: DepthStatistics | None
) -> tuple[Hypothesis, Hypothesis | None]:
    """Return the given interpretation, and the one that fits the frames far better, if there is one."""
    poses = np.array([trajectory.poses[index] for index in evidence.frame_indices])
    relative_poses = compute_relative_poses(poses)
    given_cost = float(evidence.compute_costs(relative_poses[None])[0])
    given = Hypothesis(trajectory.convention, None, relative_poses, given_cost)
    if given.cost < _GOOD_COST:
        return given, None

    stored_poses = trajectory.convention.restore_poses(poses)
    best = _search_usual_conventions(evidence, trajectory, stored_poses, depth)
    if MIN_COST_RATIO * best.cost > given.cost:
        best = given
    best = _fit_free_scale(evidence, best)
    if len(evidence.motions) >= _MIN_TIME_OFFSET_PAIR_COUNT and best.cost > 0.8 * _GOOD_COST:
        alternatives = [_search_time_offset(evidence, trajectory, given), *_fit_mounts(evidence, stored_poses, best)]
        alternative = min(filter(None, alternatives), key=lambda hypothesis: hypothesis.cost, default=None)
        if alternative and MIN_COST_RATIO * alternative.cost < given.cost and 1.8 * alternative.cost < best.cost:
            best = alternative
    is_fit = best is not given and best.cost <= _MAX_FITTING_COST and not _may_be_spurious(evidence, given, best)
    return given, best if is_fit else None


def _may_be_spurious(evidence: PoseEvidence, given: Hypothesis, alternative: Hypothesis) -> bool:
    """Return whether `alternative` may only cancel the drift of valid odometry, or motion along a blank plane."""
    if evidence.motions and replace(alternative.convention, units=given.convention.units) == given.convention:
        return False  # features measure the length of translations
    if not evidence.motions and (evidence.compute_agreement(given.relative_poses) or 0) > _MAX_MISMATCH_AGREEMENT:
        return True  # only pairs without overlap count against the given poses
    stationary_cost = evidence.compute_costs(np.broadcast_to(np.eye(4), (1, len(evidence.pairs), 4, 4)))[0]
    explains_motion = MIN_COST_RATIO * alternative.cost < stationary_cost
    # Wrong axes or a wrong direction cause errors as large as the motion. A lever arm or a delay causes smaller ones.
    is_reoriented = any(
        getattr(alternative.convention, key) != getattr(given.convention, key) for key in _ORIENTATION_KEYS
    )
    return not explains_motion or given.cost < (0.25 if is_reoriented else 0.1) * stationary_cost


def is_scale_observable(evidence: PoseEvidence, hypothesis: Hypothesis) -> bool:
    """Return whether the frames rule out translations half or twice as long."""
    costs = evidence.compute_costs(scale_translations(hypothesis.relative_poses, [0.5, 2]))
    return evidence.has_depth and bool(costs.min() > 1.4 * hypothesis.cost)


def _search_usual_conventions(
    evidence: PoseEvidence, trajectory: GivenTrajectory, stored_poses: np.ndarray, depth: DepthStatistics | None
) -> Hypothesis:
    """Try each combination of axes, direction, quaternion order, unit and depth scale."""
    current = trajectory.convention
    scalings = list(_list_scalings(current, depth if evidence.has_depth else None))
    factors = [factor for factor, _, _ in scalings]
    typical_depth = depth.median if depth else 2.0
    hypotheses = []
    for convention, poses in _list_orientations(trajectory, stored_poses):
        relative_poses = compute_relative_poses(convention.convert_poses(poses))
        scaled_poses = scale_translations(relative_poses, [0.0, *factors])
        rotation_cost, *costs = evidence.compute_costs(scaled_poses).tolist()
        baseline = np.median(np.linalg.norm(relative_poses[:, :3, 3], axis=1)) / typical_depth
        for (factor, units, depth_scale), scaled, cost in zip(scalings, scaled_poses[1:], costs, strict=True):
            # Shrinking any translation helps if the camera only rotated, so that alone does not show a wrong scale.
            is_supported = rotation_cost > 1.5 * cost or (depth_scale is None and baseline > _MIN_UNSUPPORTED_BASELINE)
            if factor == 1 or is_supported:
                hypotheses.append(Hypothesis(replace(convention, units=units), depth_scale, scaled, cost))

    def rank_simplicity(hypothesis: Hypothesis) -> tuple[int, float]:
        change_count = len(hypothesis.convention.format_overrides(current)) + (hypothesis.depth_scale is not None)
        if evidence.has_depth:
            return change_count, hypothesis.cost
        # Without depth, several units fit. Prefer the one that triangulates a room of typical size.
        motions = zip(evidence.motions, hypothesis.relative_poses, strict=True)
        depths = np.concatenate([motion.triangulate_depths(pose[None])[0] for motion, pose in motions])
        return change_count, abs(math.log(np.median(depths) / typical_depth))

    lowest_cost = min(hypothesis.cost for hypothesis in hypotheses)
    return min((each for each in hypotheses if each.cost <= _TIE_RATIO * lowest_cost), key=rank_simplicity)


def _list_scalings(
    current: PoseConvention, depth: DepthStatistics | None
) -> Iterator[tuple[float, str | float, float | None]]:
    """Yield the factor on translations (relative to the depth), the pose unit and the depth scale of each option."""
    yield 1.0, current.units, None
    depth_scales = depth.list_alternative_scales() if depth else []
    for units in dict.fromkeys((current.units, *_METRIC_UNITS, *(_IMPERIAL_UNITS if depth else ()))):
        unit_factor = replace(current, units=units).metres_per_unit / current.metres_per_unit
        for depth_scale in (None, *(depth_scales if units == current.units else [])):
            factor = unit_factor * (depth_scale / depth.scale if depth and depth_scale else 1)
            if abs(math.log(factor)) > math.log(_MIN_SCALE_CHANGE):
                yield factor, units, depth_scale


def _list_orientations(
    trajectory: GivenTrajectory, stored_poses: np.ndarray
) -> Iterator[tuple[PoseConvention, np.ndarray]]:
    """Yield each choice of axes, direction and quaternion order, with the stored poses as that order reads them."""
    current = trajectory.convention
    readings = [(current.quaternion_order, stored_poses)]
    if trajectory.has_quaternions:
        quaternions = Rotation.from_matrix(stored_poses[:, :3, :3]).as_quat()
        for order, shift in (("wxyz", -1), ("xyzw", 1)):  # with no setting, a header may have chosen either order
            if order != current.quaternion_order:
                poses = stored_poses.copy()
                poses[:, :3, :3] = Rotation.from_quat(np.roll(quaternions, shift, axis=1)).as_matrix()
                readings.append((order, poses))
    for (order, poses), direction, axes in itertools.product(readings, DIRECTIONS, BODY_FROM_CAMERA_ROTATIONS):
        yield replace(current, quaternion_order=order, direction=direction, axes=axes), poses


def _fit_free_scale(evidence: PoseEvidence, hypothesis: Hypothesis) -> Hypothesis:
    """Return `hypothesis`, unless its translations clearly need a factor that no usual unit or depth scale gives."""
    if not evidence.has_depth:
        return hypothesis
    factors = np.geomspace(1 / 16, 16, 141).tolist()
    scaled_poses = scale_translations(hypothesis.relative_poses, [0.0, *factors])
    rotation_cost, *costs = evidence.compute_costs(scaled_poses).tolist()
    index = int(np.argmin(costs))
    is_rescaled = hypothesis.depth_scale is not None  # then the poses must confirm that scale closely
    min_change, min_cost_ratio = (1.12, 1.15) if is_rescaled else (_MIN_FREE_SCALE_CHANGE, MIN_COST_RATIO)
    is_better = min_cost_ratio * costs[index] < hypothesis.cost and rotation_cost > 1.5 * costs[index]
    if not is_better or abs(math.log(factors[index])) < math.log(min_change):
        return hypothesis
    return replace(hypothesis, relative_poses=scaled_poses[1 + index], cost=costs[index], free_scale=factors[index])


def _search_time_offset(evidence: PoseEvidence, trajectory: GivenTrajectory, given: Hypothesis) -> Hypothesis | None:
    frame_indices = sorted(trajectory.poses)
    pose_times, positions = np.unique([trajectory.times[index] for index in frame_indices], return_index=True)
    poses = np.array([trajectory.poses[frame_indices[position]] for position in positions])
    if len(poses) < 2:
        return None
    period = float(np.median(np.diff(pose_times)))
    delays = period * np.concatenate([_FRAME_OFFSETS, -_FRAME_OFFSETS])
    query_times = np.array([trajectory.times[index] for index in evidence.frame_indices]) + delays[:, None]
    is_inside = (query_times >= pose_times[0]) & (query_times <= pose_times[-1])
    is_usable = is_inside[:, ::2] & is_inside[:, 1::2]
    kept = is_usable.sum(1) >= max(_MIN_TIME_OFFSET_PAIR_COUNT, 0.6 * len(evidence.pairs))
    if not kept.any():
        return None
    clipped_times = query_times[kept].ravel().clip(pose_times[0], pose_times[-1])
    delayed_poses = np.tile(np.eye(4), (len(clipped_times), 1, 1))
    delayed_poses[:, :3, :3] = Slerp(pose_times, Rotation.from_matrix(poses[:, :3, :3]))(clipped_times).as_matrix()
    for axis in range(3):
        delayed_poses[:, axis, 3] = np.interp(clipped_times, pose_times, poses[:, axis, 3])
    relative_poses = compute_relative_poses(delayed_poses.reshape(kept.sum(), -1, 4, 4))
    given_errors = evidence.compute_errors(given.relative_poses[None])[0]
    # Each delay is compared with the given timing on the pairs that it leaves inside the trajectory.
    cost_ratios = [
        pool_errors(errors[usable]) / pool_errors(given_errors[usable])
        for errors, usable in zip(evidence.compute_errors(relative_poses), is_usable[kept], strict=True)
    ]
    index = int(np.argmin(cost_ratios))
    time_offset = round(float(trajectory.convention.time_offset - delays[kept][index]), 3)
    convention = replace(trajectory.convention, time_offset=time_offset)
    return Hypothesis(convention, None, relative_poses[index], float(cost_ratios[index] * given.cost))


def _fit_mounts(evidence: PoseEvidence, stored_poses: np.ndarray, best: Hypothesis) -> Iterator[Hypothesis]:
    """Yield the mount that fits in each direction, if it differs clearly from that of `best`."""
    if len(evidence.motions) < _MIN_MOUNT_PAIR_COUNT or not evidence.has_depth or best.convention.axes == "unity":
        return
    # A lever arm can imitate the scale error of odometry on a curve, so it must beat a corrected scale too.
    rescaled_poses = scale_translations(best.relative_poses, np.linspace(0.75, 1.3, 12).tolist())
    rescaled_cost = evidence.compute_costs(rescaled_poses).min()
    best_mount = replace(best.convention, direction=DIRECTIONS[0]).convert_poses(np.eye(4))[0]
    for direction in DIRECTIONS:
        body_convention = replace(best.convention, direction=direction, axes="opencv", mount=None)
        world_from_body = body_convention.convert_poses(stored_poses)
        body_from_camera = fit_mount(compute_relative_poses(world_from_body), evidence.motions)
        change = np.linalg.inv(best_mount) @ body_from_camera
        angle = Rotation.from_matrix(change[:3, :3]).magnitude()
        if angle < _MIN_MOUNT_ANGLE and np.linalg.norm(change[:3, 3]) < _MIN_MOUNT_DISTANCE:
            continue
        convention = _express_mount(body_convention, body_from_camera)
        relative_poses = compute_relative_poses(convention.convert_poses(stored_poses))
        cost = float(evidence.compute_costs(relative_poses[None])[0])
        if 1.8 * cost < rescaled_cost:
            yield Hypothesis(convention, None, relative_poses, cost)


def _express_mount(convention: PoseConvention, body_from_camera: np.ndarray) -> PoseConvention:
    """Split a mount into the nearest set of axes and the remaining rotation and translation."""
    remainders = {
        axes: Rotation.from_matrix(body_from_camera[:3, :3] @ np.transpose(rotation))
        for axes, rotation in BODY_FROM_CAMERA_ROTATIONS.items()
        if axes != "unity"
    }
    axes = min(remainders, key=lambda name: remainders[name].magnitude())
    mount = body_from_camera[:3, 3].round(2).tolist()
    if remainders[axes].magnitude() > math.radians(1):
        mount += remainders[axes].as_quat(canonical=True).round(3).tolist()
    return replace(convention, axes=axes, mount=tuple(mount))
