"""Upright 3D bounding boxes."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from scene4d.geometry.se3_torch import Pose, make_pose, rotate_vectors, transform_points, yaw_to_rotation
from scene4d.geometry.tensors import TensorFields, make_constant_vector


@dataclass
class Boxes(TensorFields):
    """Boxes in a frame with z up. A label of -1 marks padding; `attribute` and `track` are -1 where there is none."""

    centre: Float[Tensor, "*batch n 3"]  # metres
    size: Float[Tensor, "*batch n 3"]  # length (along the heading), width and height, in metres
    yaw: Float[Tensor, "*batch n"]  # radians, from +x towards +y
    velocity: Float[Tensor, "*batch n 2"]  # m/s over the ground, in this frame's axes; NaN where unknown
    label: Int64[Tensor, "*batch n"]
    attribute: Int64[Tensor, "*batch n"]
    track: Int64[Tensor, "*batch n"]
    score: Float[Tensor, "*batch n"]

    @classmethod
    def empty(cls, *batch_shape: int) -> Self:
        """Return zero boxes for each element of `batch_shape`."""
        shape = (*batch_shape, 0)
        return cls(
            centre=torch.zeros(*shape, 3),
            size=torch.zeros(*shape, 3),
            yaw=torch.zeros(shape),
            velocity=torch.zeros(*shape, 2),
            label=torch.zeros(shape, dtype=torch.int64),
            attribute=torch.zeros(shape, dtype=torch.int64),
            track=torch.zeros(shape, dtype=torch.int64),
            score=torch.zeros(shape),
        )

    @classmethod
    def stack(cls, items: list[Self]) -> Self:
        """Stack along a new leading dimension, after padding each item to the largest box count."""
        box_count = max(item.label.shape[-1] for item in items)
        return super().stack([item.pad(box_count) for item in items])

    @property
    def valid(self) -> Bool[Tensor, "*batch n"]:
        """The mask of boxes that are not padding."""
        return self.label >= 0

    def pad(self, box_count: int) -> Self:
        """Append padding up to `box_count` boxes. Its float fields are 1, so that sizes have a finite logarithm."""

        def pad_field(field: Tensor) -> Tensor:
            padding = (0, 0) * (field.ndim - self.label.ndim) + (0, box_count - self.label.shape[-1])
            return F.pad(field, padding, value=1 if field.is_floating_point() else -1)

        return self.map(pad_field)

    def compute_frame_from_box(self) -> Float[Tensor, "*batch n 4 4"]:
        """Return each box's pose. The box frame has its origin at the centre and x along the heading."""
        return make_pose(yaw_to_rotation(self.yaw), self.centre)

    def compute_corners(self) -> Float[Tensor, "*batch n 8 3"]:
        """Return the corners. Corner i is on the positive side of x, y and z if bit 2, 1 and 0 of i is set."""
        unit_corners = torch.cartesian_prod(*[make_constant_vector(self.size, (-0.5, 0.5))] * 3)
        return transform_points(self.compute_frame_from_box()[..., None, :, :], self.size[..., None, :] * unit_corners)

    def contains(self, points: Float[Tensor, "*batch p 3"], margin: float = 0.0) -> Bool[Tensor, "*batch p n"]:
        """Return whether each point is inside each valid box, enlarged by `margin` metres on every side."""
        x, y, z = (points[..., None, :] - self.centre[..., None, :, :]).unbind(-1)
        cos = self.yaw.cos()[..., None, :]
        sin = self.yaw.sin()[..., None, :]
        half_length, half_width, half_height = (self.size[..., None, :, :] / 2 + margin).unbind(-1)
        is_in_footprint = ((x * cos + y * sin).abs() <= half_length) & ((y * cos - x * sin).abs() <= half_width)
        return is_in_footprint & (z.abs() <= half_height) & self.valid[..., None, :]

    def transform(self, target_from_source: Pose) -> Self:
        """Return the boxes in the target frame, in the pose's precision. They stay upright: roll and pitch are lost."""
        pose = target_from_source[..., None, :, :]
        heading = rotate_vectors(pose[..., :3, :3], yaw_to_rotation(self.yaw)[..., 0])
        return self.replace(
            centre=transform_points(pose, self.centre),
            yaw=torch.atan2(heading[..., 1], heading[..., 0]),
            velocity=rotate_vectors(pose[..., :3, :3], F.pad(self.velocity, (0, 1)))[..., :2],
        )
