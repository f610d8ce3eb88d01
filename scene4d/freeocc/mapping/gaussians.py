"""Gaussians that are stored in the camera frames of their keyframes, so that they follow pose corrections."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from jaxtyping import Float32, Float64, Int32, Integer
from torch import Tensor

from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.se3 import rotate_quaternions_by_index, transform_points_by_index

VIEW_COUNT = 3  # a Gaussian keeps the embeddings of this many views, the most confident ones


@dataclass(kw_only=True)
class AnchoredGaussians(Gaussians):
    """`means` and `rotations` are in the camera frame of each one's anchor keyframe until `transform_from_anchors`."""

    keyframe_indices: Int32[Tensor, " n"]  # of the anchors, into the map's keyframes
    embedding_indices: Int32[Tensor, "n views"]  # into the map's embeddings
    weights: Float32[Tensor, "n views"]  # the confidence in each embedding; 0 is an unused slot
    object_ids: Int32[Tensor, " n"]  # of the object that each belongs to; 0 is none

    @classmethod
    def from_unlabelled(cls, gaussians: Gaussians) -> Self:
        """Anchor `gaussians` to keyframe 0, with no embeddings."""
        count = len(gaussians)
        return cls(
            means=gaussians.means,
            scales=gaussians.scales,
            rotations=gaussians.rotations,
            opacities=gaussians.opacities,
            colours=gaussians.colours,
            keyframe_indices=torch.zeros(count, dtype=torch.int32),
            embedding_indices=torch.zeros(count, VIEW_COUNT, dtype=torch.int32),
            weights=torch.zeros(count, VIEW_COUNT),
            object_ids=torch.zeros(count, dtype=torch.int32),
        )

    @classmethod
    def empty(cls) -> Self:
        """Return zero Gaussians."""
        gaussians = Gaussians(
            means=torch.zeros(0, 3),
            scales=torch.zeros(0, 3),
            rotations=torch.zeros(0, 4),
            opacities=torch.zeros(0),
            colours=torch.zeros(0, 3),
        )
        return cls.from_unlabelled(gaussians)

    def take(self, indices: Integer[Tensor, " m"]) -> Self:
        """Return `self[indices]`; on the CPU through NumPy, which is faster for short rows."""
        if not indices.is_cpu:
            return self[indices]
        return self.map(lambda field: torch.from_numpy(field.numpy().take(indices.numpy(), 0)))

    def compute_centres(self, target_from_anchors: Float64[np.ndarray, "keyframes 4 4"]) -> Float64[np.ndarray, "n 3"]:
        """Return the means in the target frame, in float64."""
        output = np.empty((len(self), 3))
        return transform_points_by_index(target_from_anchors, self.keyframe_indices.numpy(), self.means.numpy(), output)

    def transform_from_anchors(self, target_from_anchors: Float64[np.ndarray, "keyframes 4 4"]) -> Self:
        """Return the Gaussians with their means and rotations in the target frame."""
        keyframe_indices = self.keyframe_indices.numpy()
        means = np.empty((len(self), 3), np.float32)
        transform_points_by_index(target_from_anchors, keyframe_indices, self.means.numpy(), means)
        rotations = rotate_quaternions_by_index(target_from_anchors, keyframe_indices, self.rotations.numpy())
        return self.replace(means=torch.from_numpy(means), rotations=torch.from_numpy(rotations))
