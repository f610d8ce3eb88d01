"""KITTI's depth metrics under the protocol of Eigen et al. (2014), computed as in Monodepth2."""

import numpy as np
from jaxtyping import Float, Float64
from scipy.ndimage import map_coordinates
from torch import Tensor

from scene4d.geometry.cameras import Camera
from scene4d.metrics.accumulator import SummedMetric

MIN_DEPTH_M = 1e-3
MAX_DEPTH_M = 80.0
# Top, bottom, left and right, as fractions of the image. Results on the Eigen split are usually published with Garg's
# crop, which reproduces Eigen's figures. BTS and the code derived from it offer the other as `eigen_crop`.
_GARG_CROP = (0.40810811, 0.99189189, 0.03594771, 0.96405229)
_EIGEN_CROP = (0.3324324, 0.91351351, 0.0359477, 0.96405229)
_METRIC_NAMES = ("abs_rel", "sq_rel", "rmse", "rmse_log", "delta_1.25", "delta_1.25_2", "delta_1.25_3")


class EigenDepthMetric(SummedMetric):
    """Averages images equally. The variants are `/median_scaled`, per image, and `/eigen_crop`."""

    @property
    def image_count(self) -> int:
        """The number of images that have ground truth within the crop."""
        return int(self.state[""][0]) if "" in self.state else 0

    def update(
        self,
        predicted: Float[Tensor, "h w"],
        truth: Float[Tensor, "height width"],
        cameras: tuple[Camera, Camera] | None = None,
    ) -> None:
        """Add one image. The inverse of the prediction is interpolated bilinearly, and extended beyond its border.

        Args:
            predicted: Depth in metres, at any size.
            truth: Depth in metres, 0 where it is missing.
            cameras: Those of `predicted` and `truth`, if one may be cropped or padded. None means the same view.
        """
        true_depth = truth.cpu().numpy()
        pixel_indices = np.flatnonzero((true_depth > MIN_DEPTH_M) & (true_depth < MAX_DEPTH_M))
        rows, columns = np.divmod(pixel_indices, true_depth.shape[1])
        true_values = true_depth.ravel()[pixel_indices].astype(np.float64)
        scale = np.divide(predicted.shape, truth.shape)  # for (row, column)
        offset = (scale - 1) / 2
        if cameras is not None:
            source, target = (camera.intrinsics.cpu().double().numpy()[[1, 0, 3, 2]] for camera in cameras)
            scale = source[:2] / target[:2]
            offset = source[2:] - scale * target[2:]
        disparity = predicted.detach().float().reciprocal().cpu().numpy()
        coordinates = scale[:, None] * (rows, columns) + offset[:, None]
        with np.errstate(divide="ignore"):
            values = 1 / map_coordinates(disparity, coordinates, np.float64, order=1, mode="nearest")
        for suffix, crop in ("", _GARG_CROP), ("/eigen_crop", _EIGEN_CROP):
            top, bottom, left, right = (np.repeat(true_depth.shape, 2) * crop).astype(int)
            is_scored = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
            if not is_scored.any():
                continue
            self.add(suffix, _compute_image_sums(values[is_scored], true_values[is_scored]))
            if not suffix:
                ratio = np.median(true_values[is_scored]) / np.median(values[is_scored])
                self.add("/median_scaled", _compute_image_sums(ratio * values[is_scored], true_values[is_scored]))

    def compute(self) -> dict[str, float]:
        """Return the `eigen/` metrics."""
        return {
            f"eigen/{name}{suffix}": float(total / image_count)
            for suffix, (image_count, *totals) in self.state.items()
            for name, total in zip(_METRIC_NAMES, totals, strict=True)
        }


def _compute_image_sums(predicted: Float64[np.ndarray, " n"], truth: Float64[np.ndarray, " n"]) -> np.ndarray:
    """Return 1, which counts the image, and then its value of each of `_METRIC_NAMES`."""
    predicted = predicted.clip(MIN_DEPTH_M, MAX_DEPTH_M)
    errors = np.abs(predicted - truth)
    relative_errors = errors / truth
    log_errors = np.abs(np.log(predicted / truth))
    sums = [relative_errors.sum(), errors @ relative_errors, errors @ errors, log_errors @ log_errors]
    sums += [np.count_nonzero(log_errors < power * np.log(1.25)) for power in (1, 2, 3)]
    means = np.array(sums) / len(truth)
    means[2:4] **= 0.5  # the two RMSEs
    return np.r_[1, means]
