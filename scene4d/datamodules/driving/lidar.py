"""LiDAR scans, and the interface through which `scene4d label` reads them."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float32, Float64, Int64, UInt8
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.tensors import TensorFields


@dataclass
class Scan(TensorFields):
    """One revolution of the LiDAR in metres, motion-compensated to the vehicle frame of `time_us`."""

    time_us: int
    global_from_vehicle: Float64[Tensor, "4 4"]  # the identity in a recording without poses
    origin: Float32[Tensor, "3"]  # the sensor's position
    points: Float32[Tensor, "n 3"]  # without returns from the ego vehicle
    offsets: Float32[Tensor, "n"] | None = None  # capture time in seconds after `time_us`; None if simultaneous
    classes: UInt8[Tensor, "n"] | None = None  # indices into the source's `point_classes`, or IGNORE_LABEL
    # Every annotated object with its track, aligned with this scan's points; None if the scan is not annotated.
    # A label past the end of `spec.box_classes` marks an object of another class.
    boxes: Boxes | None = None


@runtime_checkable
class LidarSource(Protocol):
    """A `DrivingSource` that `scene4d label` can read."""

    point_classes: tuple[str, ...]  # empty if points carry no class

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """Return the increasing `time_us` of a clip's scans. There may be more or fewer scans than frames."""

    def scan(self, clip: int, index: int) -> Scan:
        """Read the scan at `index` of `scan_times(clip)`."""

    def readout(self, clip: int) -> Float32[Tensor, "c 2"]:
        """Return the rolling shutter: seconds from each image's left edge to its right, and from top to bottom."""


def select_valid_points(points: Float32[np.ndarray, "n 3"]) -> Float32[np.ndarray, "m 3"]:
    """Drop the points that are zero or not finite, which is how drivers store a beam without a return."""
    return points[np.isfinite(points).all(1) & points.any(1)]
