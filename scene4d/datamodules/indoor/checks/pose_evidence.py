"""How well relative poses explain a set of frame pairs, as one cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Float64

from scene4d.datamodules.indoor.checks.frame_pairs import FramePair, ObservedMotion

NOISE_FLOOR = 0.004  # radians; about the error of the observed motion on sensor data
_MIN_MATCHED_PAIR_COUNT = 2
_MIN_UNMATCHED_PAIR_COUNT = 3  # depth alone fits a wrong pose more easily than features do
_MIN_OVERLAP = 0.1
_MIN_SCENE_AGREEMENT = 0.7  # of the depth, under a motion that is the camera's and not an object's


class PoseEvidence:
    """The pairs that can test the given poses: by their feature matches or, on blank surfaces, by depth alone.

    Attributes:
        pairs: Empty if the frames allow no test.
        motions: The observed motion of each pair; empty if depth alone is used.
    """

    def __init__(self, pairs: Sequence[FramePair], poses: Mapping[int, np.ndarray]) -> None:
        posed_pairs = [pair for pair in pairs if pair.source_index in poses and pair.target_index in poses]
        matched_pairs = [pair for pair in posed_pairs if _shows_camera_motion(pair, pair.get_relative_pose(poses))]
        depth_pairs = [pair for pair in posed_pairs if pair.has_depth]
        self.pairs: list[FramePair] = []
        self.motions: list[ObservedMotion] = []
        if len(matched_pairs) >= max(_MIN_MATCHED_PAIR_COUNT, 0.4 * len(depth_pairs)):
            self.pairs = matched_pairs
            self.motions = [pair.motion for pair in matched_pairs if pair.motion is not None]
        elif len(depth_pairs) >= _MIN_UNMATCHED_PAIR_COUNT:
            self.pairs = depth_pairs
        self.frame_indices = [index for pair in self.pairs for index in (pair.source_index, pair.target_index)]

    @property
    def has_depth(self) -> bool:
        return all(pair.source.depth is not None for pair in self.pairs)

    def compute_errors(self, relative_poses: Float[np.ndarray, "m pairs 4 4"]) -> Float64[np.ndarray, "m pairs"]:
        """Return the error of each of m hypotheses on each pair, in radians or on a comparable scale."""
        if self.motions:
            errors = [motion.compute_errors(relative_poses[:, index]) for index, motion in enumerate(self.motions)]
            return np.stack(errors, axis=1)
        errors = []
        for index, pair in enumerate(self.pairs):
            agreement, overlap = pair.compute_depth_agreement(relative_poses[:, index])
            errors.append(0.1 * np.where(overlap >= _MIN_OVERLAP, 1 - agreement, 0.6))  # no overlap proves little
        return np.stack(errors, axis=1)

    def compute_costs(self, relative_poses: Float[np.ndarray, "m pairs 4 4"]) -> Float64[np.ndarray, " m"]:
        return pool_errors(self.compute_errors(relative_poses))

    def compute_agreement(self, relative_poses: Float[np.ndarray, "pairs 4 4"]) -> float | None:
        """Return the median depth agreement of the pairs that overlap; 0 if none does, and None without depth."""
        results = [
            pair.compute_depth_agreement(relative_pose[None])
            for pair, relative_pose in zip(self.pairs, relative_poses, strict=True)
            if pair.has_depth
        ]
        agreements = [agreement[0] for agreement, overlap in results if overlap[0] >= _MIN_OVERLAP]
        return float(np.median(agreements or 0)) if results else None


def pool_errors(errors: Float[np.ndarray, "*batch pairs"]) -> Float64[np.ndarray, "*batch"]:
    """Return the geometric mean above the noise floor, which neither one outlier nor one lucky pair dominates."""
    return np.exp(np.log(errors + NOISE_FLOOR).mean(-1))


def compute_relative_poses(poses: Float[np.ndarray, "*batch frames 4 4"]) -> Float64[np.ndarray, "*batch pairs 4 4"]:
    """Return each pair's `target_from_source`, from `world_from_camera` at `PoseEvidence.frame_indices`."""
    return np.linalg.inv(poses[..., 1::2, :, :]) @ poses[..., ::2, :, :]


def scale_translations(
    relative_poses: Float[np.ndarray, "pairs 4 4"], factors: Sequence[float]
) -> Float64[np.ndarray, "factors pairs 4 4"]:
    scaled = np.tile(relative_poses, (len(factors), 1, 1, 1))
    scaled[..., :3, 3] *= np.reshape(factors, (-1, 1, 1))
    return scaled


def _shows_camera_motion(pair: FramePair, given_target_from_source: np.ndarray) -> bool:
    """Return False without matches, and where the depth suggests that they lie on a moving object."""
    observed_agreement = pair.observed_agreement
    if observed_agreement is None:
        return pair.motion is not None
    given_agreement, given_overlap = pair.compute_depth_agreement(given_target_from_source[None])
    baseline = given_agreement[0] if given_overlap[0] >= _MIN_OVERLAP else 0
    return observed_agreement >= max(_MIN_SCENE_AGREEMENT, baseline - 0.1)
