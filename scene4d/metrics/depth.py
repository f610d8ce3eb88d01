"""Depth metrics: absolute relative error (AbsRel) and the inlier fraction delta < 1.25."""

import math
from collections.abc import Hashable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from scene4d.metrics.accumulator import SummedMetric, average_metrics, check_same_shape, format_range_suffixes

_METRIC_NAMES = ("abs_rel", "delta_1.25", "abs_rel_aligned", "delta_1.25_aligned")


class DepthMetric(SummedMetric):
    """Pools pixels within a clip, and averages clips equally. `ranges` are band edges in metres of true depth."""

    def __init__(self, ranges: Sequence[float] = (0, 20, 40, 60, math.inf)) -> None:
        super().__init__()
        self.ranges = tuple(ranges)

    def update(self, clip: Hashable, predicted: Float[Tensor, "*pixels"], truth: Float[Tensor, "*pixels"]) -> None:
        """Add the z-depth of one window, in metres. Pixels whose `truth` is 0 or not finite are skipped.

        The aligned metrics divide the whole window by its median ratio to the ground truth.
        """
        check_same_shape(predicted.shape, truth.shape)
        valid_mask = (truth > 0) & truth.isfinite()
        truth = truth[valid_mask].float()
        if not len(truth):
            return
        ratio = predicted.detach()[valid_mask].float() / truth
        terms = [torch.ones_like(ratio)]  # the pixel count, then one term for each of `_METRIC_NAMES`
        for scaled_ratio in (ratio, ratio / ratio.median()):
            terms.append((scaled_ratio - 1).abs())
            terms.append(((scaled_ratio < 1.25) & (scaled_ratio > 1 / 1.25)).float())
        values = torch.stack(terms)
        band_indices = torch.bucketize(truth, truth.new_tensor(self.ranges), right=True)
        sums = [values.sum(1, dtype=torch.float64)]
        sums += [
            values.where(band_indices == band, 0).sum(1, dtype=torch.float64) for band in range(1, len(self.ranges))
        ]
        self.add(clip, torch.stack(sums).cpu().numpy())

    def compute(self) -> dict[str, float]:
        """Return the `depth/` metrics, overall and per band."""
        suffixes = ["", *format_range_suffixes(self.ranges)]
        return average_metrics(
            {f"depth/{name}{suffix}": total / pixel_count for name, total in zip(_METRIC_NAMES, totals, strict=True)}
            for clip_sums in self.state.values()
            for suffix, (pixel_count, *totals) in zip(suffixes, clip_sums.tolist(), strict=True)
            if pixel_count
        )
