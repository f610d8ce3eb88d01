"""What the distribution of depth says about its scale, where no poses settle it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scene4d.datamodules.indoor.images import convert_depth_to_metres

# Stored units per metre: millimetres, TUM and ICL-NUIM, Replica, RealSense L515 and Matterport3D, RealSense D405,
# SUN RGB-D, KITTI, centimetres and metres.
USUAL_DEPTH_SCALES = (1000.0, 5000.0, 6553.5, 4000.0, 10000.0, 8000.0, 256.0, 100.0, 1.0)
PLAUSIBLE_MEDIAN_RANGE = (0.15, 12.0)  # metres
CONFIRMED_MEDIAN_RANGE = (0.05, 50.0)  # metres, if the user or the poses confirm the scale
_TYPICAL_MEDIAN = 1.6  # metres


@dataclass(frozen=True)
class DepthStatistics:
    """Quantiles of the valid depth, in metres under `scale`."""

    scale: float  # stored units per metre
    nearest: float  # the 1st percentile
    median: float
    farthest: float  # the 95th percentile
    quantisation_step: int  # the greatest common divisor of varied integer values, else 1

    @classmethod
    def from_images(cls, stored_images: Sequence[np.ndarray], scale: float) -> "DepthStatistics | None":
        """Return None if no image holds valid depth."""
        samples = [image[::4, ::4] for image in stored_images]
        depths = [convert_depth_to_metres(sample, scale) for sample in samples]
        if not any(depth.any() for depth in depths):
            return None
        values = np.concatenate([sample[depth > 0] for sample, depth in zip(samples, depths, strict=True)])
        step = 1
        if values.dtype.kind in "ui" and len(distinct_values := np.unique(values)) > 50:
            step = int(np.gcd.reduce(distinct_values))
        nearest, median, farthest = (np.quantile(values, [0.01, 0.5, 0.95]) / scale).tolist()
        return cls(scale, nearest, median, farthest, step)

    def rescale(self, scale: float) -> "DepthStatistics":
        """Return the statistics of the same stored values under another scale."""
        factor = self.scale / scale
        nearest, median, farthest = (factor * depth for depth in (self.nearest, self.median, self.farthest))
        return DepthStatistics(scale, nearest, median, farthest, self.quantisation_step)

    def compute_median(self, scale: float) -> float:
        """Return the median depth in metres under another scale."""
        return self.median * self.scale / scale

    def list_alternative_scales(self) -> list[float]:
        """Return the other usual scales under which the median depth is plausible."""
        lowest, highest = PLAUSIBLE_MEDIAN_RANGE
        scales = [scale for scale in USUAL_DEPTH_SCALES if scale != self.scale]
        return [scale for scale in scales if lowest <= self.compute_median(scale) <= highest]

    def prefers_scale(self, scale: float) -> bool:
        """Return whether the stored values are more typical of a room under `scale` than under the current one."""
        if scale == 1000 * self.quantisation_step != self.scale and self.quantisation_step > 1:
            return True
        distances = [abs(math.log(median / _TYPICAL_MEDIAN)) for median in (self.compute_median(scale), self.median)]
        return distances[0] < distances[1]

    def find_suspected_scale(self) -> float | None:
        """Return the scale that the values suggest instead of the current one, which only their layout implied.

        Millimetres and TUM's 5000 units per metre both come as 16-bit images and differ by a factor of 5.
        """
        is_scaled_from_millimetres = self.quantisation_step == 5
        if self.scale == 1000:
            is_far = self.median > 8 or (self.nearest > 3 and self.median > 5 and self.farthest > 13)
            return 5000.0 if is_far or (is_scaled_from_millimetres and self.median > 2.5) else None
        if self.scale == 5000 and not is_scaled_from_millimetres:
            return 1000.0 if self.nearest < 0.4 and self.median < 0.65 and self.farthest < 1.25 else None
        return None
