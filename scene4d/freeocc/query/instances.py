"""The result of a query."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Float64

from scene4d.freeocc.mapping.bounding_boxes import Box
from scene4d.freeocc.objects.boxes import UprightBox


@dataclass
class Instance:
    """The surface of one thing that matches a query, in the map's world frame."""

    points: Float64[np.ndarray, "voxels 3"]  # the mean of the Gaussians in each voxel
    score: float  # the probability of the text against the best other known word, 0..1
    voxel_size: float
    object_id: int | None = None  # of the map's object that this is, or is part of; None for a wall or the floor
    label: str | None = None  # of that object
    level_from_world: Float64[np.ndarray, "3 3"] = field(default_factory=lambda: np.eye(3))  # into a frame with z up

    @cached_property
    def upright_box(self) -> UprightBox:
        """The gravity-aligned box around the voxels."""
        return UprightBox.fit(self.points, self.level_from_world, self.voxel_size / 2)

    @property
    def position(self) -> Float64[np.ndarray, "3"]:
        """The centroid of `points`."""
        return self.points.mean(0)

    @property
    def box(self) -> Box:
        """The minimum and maximum corner of the axis-aligned box around the voxels."""
        return np.stack([self.points.min(0) - self.voxel_size / 2, self.points.max(0) + self.voxel_size / 2])

    @property
    def extent(self) -> Float64[np.ndarray, "3"]:
        """The side lengths of `box`."""
        return self.box[1] - self.box[0]
