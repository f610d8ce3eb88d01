"""Registration of two RGB-D keyframes with little overlap, from SIFT matches between 3D points.

Under a wide baseline as few as 3% of the matches are right, too few for RANSAC with Lowe's ratio test. But right
matches preserve their mutual distances, so they form a clique in the graph of compatible matches.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float32, Float64
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.place_recognition import SiftFeatures
from scene4d.geometry.se3 import transform_points

_MAX_MATCH_COUNT = 200
_SEED_COUNT = 3
_MIN_CLIQUE_SIZE = 4
_MIN_POINT_DISTANCE = 0.03  # metres; SIFT gives one point several orientations
# The error of a point is a constant plus a fraction of its depth.
_POINT_TOLERANCE = 0.005  # metres
_RELATIVE_POINT_TOLERANCE = 0.006
_INLIER_TOLERANCE_RATIO = 2.5


@dataclass
class FeaturePoints:
    positions: Float64[np.ndarray, "n 3"]  # in the camera frame
    descriptors: Float32[np.ndarray, "n 128"]

    @classmethod
    def from_features(cls, features: SiftFeatures, pyramid: FramePyramid) -> "FeaturePoints":
        """Keep the features that have depth and are not on a moving object."""
        assert pyramid.surfel_map is not None
        rays = pyramid.unproject_pixels(features.pixels)
        inverse_depth = pyramid.surfel_map.inverse_depth[pyramid.surfel_map.find_pixels(rays)]
        is_valid = (inverse_depth > 0) & pyramid.compute_static_mask(rays)
        directions = np.column_stack([rays, np.ones(len(rays))])
        return cls(directions[is_valid] / inverse_depth[is_valid, None], features.descriptors[is_valid])


@dataclass
class PointMatches:
    sources: Float64[np.ndarray, "n 3"]
    targets: Float64[np.ndarray, "n 3"]

    @classmethod
    def from_points(cls, source: FeaturePoints, target: FeaturePoints) -> "PointMatches":
        """Return the most similar of the mutual nearest neighbours."""
        if not len(source.positions) or not len(target.positions):
            return cls(np.zeros((0, 3)), np.zeros((0, 3)))
        similarity = source.descriptors @ target.descriptors.T
        nearest = similarity.argmax(1)
        mutual = np.flatnonzero(similarity.argmax(0)[nearest] == np.arange(len(nearest)))
        best = mutual[np.argsort(-similarity[mutual, nearest[mutual]], kind="stable")[:_MAX_MATCH_COUNT]]
        return cls(source.positions[best], target.positions[nearest[best]])

    @property
    def tolerances(self) -> Float64[np.ndarray, " n"]:
        return _POINT_TOLERANCE + _RELATIVE_POINT_TOLERANCE * np.maximum(self.sources[:, 2], self.targets[:, 2])

    def find_inliers(self, target_from_source: np.ndarray) -> Bool[np.ndarray, " n"]:
        errors = np.linalg.norm(transform_points(target_from_source, self.sources) - self.targets, axis=1)
        return errors < _INLIER_TOLERANCE_RATIO * self.tolerances

    def estimate_pose(self) -> Float64[np.ndarray, "4 4"] | None:
        """Return `target_from_source` of the best greedy clique, or None if there is none."""
        distances = cdist(self.sources, self.sources)
        errors = np.abs(distances - cdist(self.targets, self.targets))
        is_compatible = (errors < self.tolerances[:, None] + self.tolerances) & (distances > _MIN_POINT_DISTANCE)
        adjacency = is_compatible.astype(np.float32)
        # Second-order compatibility (Chen et al., SC2-PCR, 2022): the matches that are compatible with both.
        common_counts = adjacency * (adjacency @ adjacency)
        poses = []
        for seed in np.argsort(-common_counts.sum(1), kind="stable")[:_SEED_COUNT]:
            clique = [seed]
            is_candidate = is_compatible[seed].copy()
            while is_candidate.any():
                clique.append(np.where(is_candidate, common_counts[clique].sum(0), -1).argmax())
                is_candidate &= is_compatible[clique[-1]]
            if len(clique) >= _MIN_CLIQUE_SIZE:
                poses.append(_fit_rigid_pose(self.sources[clique], self.targets[clique]))
        return max(poses, key=lambda pose: self.find_inliers(pose).sum(), default=None)


def _fit_rigid_pose(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, :3] = Rotation.align_vectors(targets - targets.mean(0), sources - sources.mean(0))[0].as_matrix()
    pose[:3, 3] = targets.mean(0) - pose[:3, :3] @ sources.mean(0)
    return pose
