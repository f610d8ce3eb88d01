"""3D Gaussians: the container that every package uses, and their covariance."""

from dataclasses import dataclass
from typing import Self

from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.geometry.se3_torch import (
    multiply_quaternions,
    quaternion_to_rotation,
    rotate_vectors,
    rotation_to_quaternion,
    transform_points,
)
from scene4d.geometry.tensors import TensorFields


@dataclass(kw_only=True)
class GaussianAttributes(TensorFields):
    """Everything of a Gaussian except its mean, as activated values (not logarithms or logits)."""

    scales: Float[Tensor, "*n 3"]  # standard deviations along the Gaussian's own axes, in metres
    rotations: Float[Tensor, "*n 4"]  # wxyz quaternions
    opacities: Float[Tensor, "*n"]  # 0..1
    colours: Float[Tensor, "*n 3"]  # RGB, 0..1
    normals: Float[Tensor, "*n 3"] | None = None  # unit surface normals, in the same frame as `rotations`


@dataclass(kw_only=True)
class Gaussians(GaussianAttributes):
    """A batch of Gaussians. Fields are keyword-only, so that no caller depends on their order."""

    means: Float[Tensor, "*n 3"]  # metres

    def __len__(self) -> int:
        return len(self.means)

    def transform(
        self, target_from_source: Float[Tensor, "*k 4 4"], pose_indices: Int64[Tensor, "*n"] | None = None
    ) -> Self:
        """Apply rigid poses that broadcast against the Gaussians, or `target_from_source[pose_indices]`."""
        quaternions = rotation_to_quaternion(target_from_source[..., :3, :3])
        if pose_indices is not None:
            target_from_source = target_from_source[pose_indices]
            quaternions = quaternions[pose_indices]
        return self.replace(
            means=transform_points(target_from_source, self.means),
            rotations=multiply_quaternions(quaternions, self.rotations),
            normals=None if self.normals is None else rotate_vectors(target_from_source[..., :3, :3], self.normals),
        )


def compute_covariance(
    scales: Float[Tensor, "*batch 3"], wxyz: Float[Tensor, "*batch 4"]
) -> Float[Tensor, "*batch 3 3"]:
    """Return R diag(scales^2) R^T, without a matmul, which autocast and TF32 would round."""
    axes = quaternion_to_rotation(wxyz) * scales[..., None, :]
    # A sum of three outer products is faster than a reduction over a dimension of length 3.
    first, second, third = (axis[..., :, None] * axis[..., None, :] for axis in axes.unbind(-1))
    return first + second + third
