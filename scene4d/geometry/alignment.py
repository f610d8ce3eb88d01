"""Least-squares rigid and similarity alignment, solved in float64."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Float64
from torch import Tensor

from scene4d.geometry.se3_torch import Pose, Rotation, make_pose, rotate_vectors

_FALLBACK_WEIGHT = 1e-12  # of the fallback rotation, relative to the norm of the cross-covariance
_MIN_VARIANCE = 1e-14  # square metres; below it, the scale is unobservable


@dataclass(frozen=True)
class Similarity:
    """The Sim(3) transform x -> scale * rotation @ x + translation, from a source frame to a target frame."""

    rotation: Float64[Tensor, "3 3"]
    translation: Float64[Tensor, "3"]
    scale: float = 1.0

    @classmethod
    def from_pose(cls, pose: Float[Tensor, "4 4"], scale: float = 1.0) -> Self:
        """Make the similarity that scales by `scale` and then applies the rigid `pose`."""
        return cls(pose[:3, :3].double(), pose[:3, 3].double(), scale)

    @classmethod
    def identity(cls) -> Self:
        """Make the identity transform."""
        return cls.from_pose(torch.eye(4))

    def transform_points(self, points: Float[Tensor, "*batch 3"]) -> Float64[Tensor, "*batch 3"]:
        """Return source-frame `points` in the target frame."""
        return points.double() @ (self.scale * self.rotation.T.to(points.device)) + self.translation.to(points.device)

    def transform_poses(self, source_from_camera: Pose) -> Pose:
        """Return rigid `target_from_camera` poses. `scale` moves the cameras; the caller scales their depth by it."""
        rotation = self.rotation.to(source_from_camera.device) @ source_from_camera[..., :3, :3].double()
        return make_pose(rotation, self.transform_points(source_from_camera[..., :3, 3]))

    def __matmul__(self, inner: "Similarity") -> "Similarity":
        """Compose: apply `inner`, then this transform."""
        rotation = self.rotation @ inner.rotation.to(self.rotation.device)
        translation = self.transform_points(inner.translation).to(rotation.device)
        return Similarity(rotation, translation, self.scale * inner.scale)


def fit_umeyama(
    source: Float[Tensor, "n 3"],
    target: Float[Tensor, "n 3"],
    weights: Float[Tensor, "n"] | None = None,
    with_scale: bool = True,
    fallback_rotation: Rotation | None = None,
) -> Similarity:
    """Return the `target_from_source` with the least weighted squared error (Umeyama, 1991).

    Degenerate inputs have a defined result. Collinear or coincident points give the optimal rotation that is nearest to
    `fallback_rotation` (the identity by default), and coincident source points give a scale of 1.
    """
    source = source.double()
    target = target.double()
    weights = source.new_ones(len(source)) if weights is None else weights.double()
    if not weights.sum() > 0:
        raise ValueError(f"weights must have a positive sum, got {float(weights.sum())} over {len(weights)} points.")
    weights = weights / weights.sum()
    source_mean = weights @ source
    target_mean = weights @ target
    source = source - source_mean
    target = target - target_mean
    covariance = (target * weights[:, None]).T @ source
    fallback_rotation = (torch.eye(3) if fallback_rotation is None else fallback_rotation).to(source)
    fallback_weight = _FALLBACK_WEIGHT * covariance.norm() + _MIN_VARIANCE**1.5
    rotation = _project_to_rotation(covariance + fallback_rotation * fallback_weight)
    variance = float(weights @ source.square().sum(-1))
    scale = float((rotation * covariance).sum()) / variance if with_scale and variance > _MIN_VARIANCE else 1.0
    return Similarity(rotation, target_mean - scale * rotation @ source_mean, scale)


def align_poses(source_from_camera: Pose, target_from_camera: Pose) -> Similarity:
    """Return the rigid `target_from_source` between two estimates of the same poses. One pose is enough.

    The rotation is the chordal mean of the orientations' differences, so a straight or stationary trajectory is not
    degenerate.
    """
    source = source_from_camera.double().reshape(-1, 4, 4)
    target = target_from_camera.double().reshape(-1, 4, 4)
    rotation = _project_to_rotation((target[:, :3, :3] @ source[:, :3, :3].mT).sum(0))
    return Similarity(rotation, target[:, :3, 3].mean(0) - rotate_vectors(rotation, source[:, :3, 3].mean(0)))


def _project_to_rotation(matrix: Float64[Tensor, "3 3"]) -> Float64[Tensor, "3 3"]:
    """Solve the orthogonal Procrustes problem by SVD. RoMa's solver loses the fallback term if the rank is one."""
    u, _, vh = torch.linalg.svd(matrix)
    u[:, 2] *= torch.det(u @ vh).sign()
    return u @ vh
