"""Occupancy IoU and mIoU, from one confusion matrix over all samples."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Integer
from torch import Tensor

from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IGNORE_LABEL
from scene4d.metrics.accumulator import SummedMetric, check_same_shape, format_range_suffixes


class OccupancyMetric(SummedMetric):
    """Geometric IoU, precision and recall, and semantic mIoU.

    A label is 0 for free or the class index + 1. Voxels whose ground truth is `IGNORE_LABEL` are skipped. Any other
    label beyond the classes is occupied, with no class.

    Args:
        classes: The class names, in label order.
        grid: If given, IoU and mIoU are also reported in bands of planar distance from the origin of its frame.
        ranges: The edges of those bands, in metres.
    """

    def __init__(
        self, classes: Sequence[str], grid: VoxelGrid | None = None, ranges: Sequence[float] = (0, 25, 50, math.inf)
    ) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.grid = grid
        self.ranges = tuple(ranges) if grid else ()

    def update(self, predicted: Integer[Tensor, "*voxels"], truth: Integer[Tensor, "*voxels"]) -> None:
        """Add the labels of any number of samples. With a grid, the last three dimensions are its x, y and z."""
        check_same_shape(predicted.shape, truth.shape)
        label_count = len(self.classes) + 2  # with free, and occupied without a class
        band_count = len(self.ranges) + 1  # with one band below the first edge and one above the last
        bins = truth.int().clamp(max=label_count - 1) * label_count + predicted.int().clamp(max=label_count - 1)
        if self.grid:
            bottom_layer = VoxelGrid(self.grid.origin, self.grid.voxel_size, (*self.grid.shape[:2], 1))
            distances = bottom_layer.compute_centres(truth.device)[..., :2].norm(dim=-1)
            band_indices = torch.bucketize(distances, distances.new_tensor(self.ranges), right=True, out_int32=True)
            bins += band_indices * label_count**2
        bin_count = band_count * label_count**2
        bins.masked_fill_(truth == IGNORE_LABEL, bin_count)
        counts = bins.flatten().bincount(minlength=bin_count + 1)[:bin_count]
        self.add("confusion", counts.view(band_count, label_count, label_count).cpu().numpy())

    def compute(self) -> dict[str, float]:
        """Return the `occupancy/` metrics that are defined: overall, per band and per class."""
        if not self.state:
            return {}
        confusion = self.state["confusion"]
        metrics, class_ious = _compute_ious(confusion.sum(0))
        for suffix, band_confusion in zip(format_range_suffixes(self.ranges), confusion[1:-1], strict=True):
            band_metrics, _ = _compute_ious(band_confusion)
            metrics |= {name + suffix: band_metrics[name] for name in ("iou", "miou")}
        metrics |= {f"iou/{name}": iou for name, iou in zip(self.classes, class_ious, strict=True)}
        return {f"occupancy/{name}": float(value) for name, value in metrics.items() if not math.isnan(value)}


def _compute_ious(confusion: np.ndarray) -> tuple[dict[str, float], Float[np.ndarray, "classes"]]:
    """Return the summary metrics of a [truth, predicted] matrix, and the IoU of each class. Undefined ones are NaN."""
    both_occupied = confusion[1:, 1:].sum()
    truth_occupied = confusion[1:].sum()
    predicted_occupied = confusion[:, 1:].sum()
    intersections = confusion.diagonal()[1:-1]
    truth_counts = confusion.sum(1)[1:-1]
    unions = truth_counts + confusion.sum(0)[1:-1] - intersections
    with np.errstate(invalid="ignore"):
        class_ious = intersections / unions
        metrics = {
            "iou": both_occupied / (truth_occupied + predicted_occupied - both_occupied),
            "precision": both_occupied / predicted_occupied,
            "recall": both_occupied / truth_occupied,
            "miou": class_ious[unions > 0].sum() / (unions > 0).sum(),
            "miou_present": class_ious[truth_counts > 0].sum() / (truth_counts > 0).sum(),
        }
    return metrics, class_ious
