"""The positions that the camera has passed through, anchored to keyframes so that they follow pose corrections."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float32, Float64, Int32
from scipy.spatial import KDTree

from scene4d.geometry.se3 import transform_points_by_index

MIN_STEP_M = 0.05

Poses = Float64[np.ndarray, "keyframes 4 4"]  # `world_from_camera` of every keyframe of a map


@dataclass(frozen=True)
class CameraPath:
    """Positions in order of time. The arrays are replaced, never modified, so copies of a map can share them."""

    keyframe_indices: Int32[np.ndarray, " n"]  # of the anchors
    points: Float32[np.ndarray, "n 3"]  # in the anchor's camera frame

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros((0, 3), np.float32))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.keyframe_indices[rows], self.points[rows])

    def compute_positions(self, world_from_cameras: Poses) -> Float64[np.ndarray, "n 3"]:
        """Return the positions in the world frame."""
        output = np.empty(self.points.shape)
        return transform_points_by_index(world_from_cameras, self.keyframe_indices, self.points, output)

    def append_position(self, position: Float64[np.ndarray, "3"], world_from_cameras: Poses) -> Self:
        """Return the path extended by the world-frame `position`, unless that is within `MIN_STEP_M` of its end."""
        if not len(world_from_cameras):
            return self
        if len(self) and np.linalg.norm(self[-1:].compute_positions(world_from_cameras) - position) < MIN_STEP_M:
            return self
        offsets = position - world_from_cameras[:, :3, 3]
        anchor = np.square(offsets).sum(1).argmin()
        point = offsets[anchor] @ world_from_cameras[anchor, :3, :3]
        return type(self)(
            np.append(self.keyframe_indices, np.int32(anchor)), np.vstack([self.points, point], dtype=np.float32)
        )

    def keep_keyframes(self, keep_mask: Bool[np.ndarray, " keyframes"], world_from_cameras: Poses) -> Self:
        """Return the path for a map of the kept keyframes. Positions that lose their anchor take the nearest one."""
        if not keep_mask.any():
            return self[:0]
        kept_poses = world_from_cameras[keep_mask]
        keyframe_indices = (keep_mask.cumsum(dtype=np.int32) - 1)[self.keyframe_indices]
        points = self.points.copy()
        is_orphan = ~keep_mask[self.keyframe_indices]
        if is_orphan.any():
            positions = self.compute_positions(world_from_cameras)[is_orphan]
            anchors = KDTree(kept_poses[:, :3, 3]).query(positions)[1]
            keyframe_indices[is_orphan] = anchors
            offsets = positions - kept_poses[anchors, :3, 3]
            points[is_orphan] = np.einsum("ni,nij->nj", offsets, kept_poses[anchors, :3, :3])
        return type(self)(keyframe_indices, points)
