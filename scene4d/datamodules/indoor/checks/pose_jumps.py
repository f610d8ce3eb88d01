"""Outliers in a trajectory: jumps that the camera did not make."""

from collections.abc import Callable, Mapping

import numpy as np

from scene4d.datamodules.indoor.checks.frame_pairs import match_frames
from scene4d.datamodules.indoor.checks.views import ViewCache

_MIN_EXCURSION = 10.0  # metres
_EXCURSION_STEP_RATIO = 20  # an excursion also exceeds the usual step by this factor
_MAX_EXCURSION_LENGTH = 10  # poses
_MAX_END_EXCURSION_LENGTH = 2  # poses at either end of the trajectory, where no return shows
_MIN_JUMP_DISTANCE = 0.6  # metres; a loop closure in a valid trajectory can correct by less
_MIN_JUMP_ANGLE = np.radians(30)
_JUMP_STEP_RATIO = 5
_MAX_TESTED_JUMP_COUNT = 3


def find_pose_jump(
    poses: Mapping[int, np.ndarray], views: ViewCache, describe_frame: Callable[[int], str]
) -> str | None:
    """Return a description of the first outlier in `poses` (`world_from_camera` by frame index), or None.

    A jump is valid if the recording has a gap there, so the frames on its two sides must contradict it, or the
    trajectory must return at once from far away.
    """
    frame_indices = sorted(poses)
    if len(frame_indices) < 4:
        return None
    trajectory = np.array([poses[index] for index in frame_indices])
    distances = np.linalg.norm(np.diff(trajectory[:, :3, 3], axis=0), axis=1)
    excursion = _find_excursion(trajectory[:, :3, 3], distances)
    if excursion is not None:
        start, length, distance = excursion
        subject = f"The pose of {describe_frame(frame_indices[start])}"
        subject += " is an outlier" if length == 1 else f" and the next {length - 1} are outliers"
        return f"{subject}, {distance:.3g} m from the neighbouring poses."

    cosines = (np.einsum("nij,nij->n", trajectory[1:, :3, :3], trajectory[:-1, :3, :3]) - 1) / 2
    angles = np.arccos(cosines.clip(-1, 1))
    sizes = np.maximum(
        distances / max(_MIN_JUMP_DISTANCE, _JUMP_STEP_RATIO * np.quantile(distances, 0.6)),
        angles / max(_MIN_JUMP_ANGLE, _JUMP_STEP_RATIO * np.quantile(angles, 0.6)),
    )
    for position in sorted(np.argsort(-sizes, kind="stable")[:_MAX_TESTED_JUMP_COUNT]):
        before, after = frame_indices[position : position + 2]
        if sizes[position] > 1 and _is_jump_contradicted(poses, views, before, after):
            return (
                f"The pose of {describe_frame(after)} is an outlier or follows one: it is {distances[position]:.3g} m "
                f"and {np.degrees(angles[position]):.0f} degrees from the previous pose, but the frames show no such "
                "motion."
            )
    return None


def _find_excursion(positions: np.ndarray, distances: np.ndarray) -> tuple[int, int, float] | None:
    """Return the start, the length and the distance of a short run of positions that lies far from the rest."""
    threshold = max(_MIN_EXCURSION, _EXCURSION_STEP_RATIO * float(np.quantile(distances, 0.25)))
    count = len(positions)
    starts = (np.flatnonzero(distances > threshold) + 1).tolist()
    for start in starts:
        distance = float(distances[start - 1])
        for end in range(start + 1, min(start + _MAX_EXCURSION_LENGTH + 1, count)):
            has_returned = np.linalg.norm(positions[end] - positions[start - 1]) < distance / 2
            if has_returned and distances[end - 1] > threshold:
                return start, end - start, distance
    max_length = _MAX_END_EXCURSION_LENGTH if count >= 10 else 1
    if starts and starts[0] <= max_length:
        return 0, starts[0], float(distances[starts[0] - 1])
    if starts and count - starts[-1] <= max_length:
        return starts[-1], count - starts[-1], float(distances[starts[-1] - 1])
    return None


def _is_jump_contradicted(poses: Mapping[int, np.ndarray], views: ViewCache, before: int, after: int) -> bool:
    pair = match_frames(views, before, after)
    if pair is None or pair.motion is None:
        return False
    given = pair.get_relative_pose(poses)[None]
    if pair.motion.compute_errors(given)[0] < 0.1 + pair.motion.displacement / 2:
        return False
    observed_agreement = pair.observed_agreement
    return observed_agreement is None or observed_agreement > 0.8
