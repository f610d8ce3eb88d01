"""LET-3D-AP, APL and APH (Hung et al., 2022), with the settings of Waymo's 3D camera-only detection benchmark.

The longitudinal error tolerant (LET) metrics move a prediction along its line of sight before measuring its IoU.
"""

import math

import numpy as np
import torch
from jaxtyping import Float64, Int64
from scipy.optimize import linear_sum_assignment

from scene4d.geometry.boxes import Boxes
from scene4d.metrics.accumulator import SummedMetric, format_range_suffixes

IOU_THRESHOLDS = {"vehicle": 0.5, "pedestrian": 0.3, "cyclist": 0.3}  # in label order
RANGE_TOLERANCE = 0.1  # as a fraction of the true box's range
MIN_RANGE_TOLERANCE_M = 0.5
_SENSOR_POSITION = np.array([1.43, 0, 2.18], np.float32)  # the cameras' mean, in the vehicle frame
_RANGE_EDGES_M = (0, 30, 50, math.inf)
_SCORE_CUTOFFS = (np.arange(101) * 0.01).astype(np.float32)
_MAX_RECALL_STEP = 0.05
_WEIGHT_LEVELS = 1e6  # the reference matches on integer weights
_MIN_BOX_SIDE_M = 0.01  # a thinner box has an IoU of 0
_EPSILON = 1e-6
_METRIC_NAMES = ("LET_AP", "LET_APL", "LET_APH")

_BoxArray = Float64[np.ndarray, "n 9"]
_CENTRE = slice(0, 3)
_SIZE = slice(3, 6)
_YAW, _LABEL, _SCORE = range(6, 9)
# The sums at each score cutoff: true positives counted as 1, by longitudinal affinity and by heading accuracy, then
# predictions and true boxes.
_TP_SUMS = slice(0, 3)
_PREDICTION_COUNT, _TRUTH_COUNT = range(3, 5)


class LetDetectionMetric(SummedMetric):
    """The classes are those of `IOU_THRESHOLDS`. As in the benchmark, one without ground truth has an AP of 0."""

    def update(self, predicted: Boxes, truth: Boxes) -> None:
        """Add one frame's boxes, in the vehicle frame. Scores are in 0..1."""
        predictions = _convert_to_array(predicted)
        predictions = predictions[np.argsort(-predictions[:, _SCORE], kind="stable")]
        targets = _convert_to_array(truth)
        cutoff_counts = np.searchsorted(_SCORE_CUTOFFS, predictions[:, _SCORE].astype(np.float32), "right")
        rows, columns, weights, tp_terms = _find_candidates(predictions, targets)
        predicted_bands = _find_range_bands(predictions)
        truth_bands = _find_range_bands(targets)

        # Band 0 is every range. In the others, boxes match only within their band.
        sums = np.zeros((len(IOU_THRESHOLDS), len(_RANGE_EDGES_M), len(_SCORE_CUTOFFS), 5))
        for label, band in np.ndindex(sums.shape[:2]):
            is_predicted = (predictions[:, _LABEL] == label) & ((predicted_bands == band) | (band == 0))
            is_truth = (targets[:, _LABEL] == label) & ((truth_bands == band) | (band == 0))
            histogram = np.bincount(cutoff_counts[is_predicted], minlength=len(_SCORE_CUTOFFS) + 1)
            sums[label, band, :, _PREDICTION_COUNT] = histogram[::-1].cumsum()[::-1][1:]
            sums[label, band, :, _TRUTH_COUNT] = np.count_nonzero(is_truth)
            if (is_used := is_predicted[rows] & is_truth[columns]).any():
                sums[label, band, :, _TP_SUMS] = _sum_true_positives(
                    rows[is_used], columns[is_used], weights[is_used], tp_terms[is_used], cutoff_counts
                )
        self.add("sums", sums)

    def compute(self) -> dict[str, float]:
        """Return the `detection/LET_` metrics: the mean over the classes, each class, and each class's range bands."""
        if not self.state:
            return {}
        values = np.array([[_compute_precisions(sums) for sums in bands] for bands in self.state["sums"]])
        suffixes = ["", *format_range_suffixes(_RANGE_EDGES_M)]
        metrics = {}
        for name, class_values in zip(_METRIC_NAMES, values.transpose(2, 0, 1), strict=True):
            metrics[f"detection/{name}"] = float(class_values[:, 0].mean())
            for class_name, band_values in zip(IOU_THRESHOLDS, class_values.tolist(), strict=True):
                for suffix, value in zip(suffixes, band_values, strict=True):
                    metrics[f"detection/{name}/{class_name}{suffix}"] = value
        return metrics


def compute_box_ious(first: Float64[np.ndarray, "n 7"], second: Float64[np.ndarray, "n 7"]) -> Float64[np.ndarray, "n"]:
    """Return the 3D IoU of paired upright boxes, each as x, y, z, length, width, height and yaw."""
    offsets = first[:, _CENTRE] - second[:, _CENTRE]
    half_first = first[:, _SIZE] / 2
    half_second = second[:, _SIZE] / 2
    top = np.minimum(offsets[:, 2] + half_first[:, 2], half_second[:, 2])
    bottom = np.maximum(offsets[:, 2] - half_first[:, 2], -half_second[:, 2])
    # The first footprint's corners, clockwise and as complex numbers, in the frame of the second box.
    corners = half_first[:, :1] * [1, 1, -1, -1] + 1j * half_first[:, 1:2] * [1, -1, -1, 1]
    corners = corners * np.exp(1j * first[:, _YAW, None]) + offsets[:, :1] + 1j * offsets[:, 1:2]
    corners *= np.exp(-1j * second[:, _YAW, None])
    intersections = _compute_clipped_areas(corners, half_second[:, :1], half_second[:, 1:2]) * (top - bottom).clip(0)
    unions = first[:, _SIZE].prod(1) + second[:, _SIZE].prod(1) - intersections
    return (intersections / unions.clip(_EPSILON)).clip(0, 1)


def _compute_clipped_areas(corners: np.ndarray, half_length: np.ndarray, half_width: np.ndarray) -> np.ndarray:
    """Return the area of clockwise polygons within |x| <= `half_length` and |y| <= `half_width`.

    By Green's theorem it is the integral of clip(y) dx over the parts of the edges that are within the x range. Unlike
    polygon clipping, this has no special case for coincident edges.
    """
    edges = np.roll(corners, -1, 1) - corners
    start_x = corners.real.clip(-half_length, half_length)
    end_x = np.roll(start_x, -1, 1)
    slopes = np.divide(edges.imag, edges.real, out=np.zeros(edges.shape), where=start_x != end_x)
    start_y = corners.imag + slopes * (start_x - corners.real)
    end_y = corners.imag + slopes * (end_x - corners.real)

    def integrate_clip(y: np.ndarray) -> np.ndarray:
        clipped = y.clip(-half_width, half_width)
        return clipped * (y - clipped / 2)

    rise = end_y - start_y
    mean_y = ((start_y + end_y) / 2).clip(-half_width, half_width)  # exact for a level edge
    np.divide(integrate_clip(end_y) - integrate_clip(start_y), rise, out=mean_y, where=np.abs(rise) > _EPSILON)
    return (mean_y * (end_x - start_x)).sum(1)


def _convert_to_array(boxes: Boxes) -> _BoxArray:
    columns = boxes.centre, boxes.size, boxes.yaw[:, None], boxes.label[:, None], boxes.score[:, None]
    array = torch.cat([column.detach().double() for column in columns], 1).cpu().numpy()
    return array[array[:, _LABEL] >= 0]


def _find_range_bands(boxes: _BoxArray) -> Int64[np.ndarray, "n"]:
    return np.searchsorted(_RANGE_EDGES_M, np.linalg.norm(boxes[:, _CENTRE], axis=1), "right")


def _find_candidates(predictions: _BoxArray, targets: _BoxArray) -> tuple[np.ndarray, ...]:
    """Return the pairs that may match: their indices into both arrays, weights, and [pairs, 3] true-positive terms."""
    predicted_centres = predictions[:, _CENTRE] - _SENSOR_POSITION
    true_centres = targets[:, _CENTRE] - _SENSOR_POSITION
    true_ranges = np.linalg.norm(true_centres, axis=1).clip(_EPSILON)
    dot_products = predicted_centres @ true_centres.T
    range_errors = np.abs(dot_products / true_ranges - true_ranges)
    affinities = 1 - range_errors / (RANGE_TOLERANCE * true_ranges).clip(MIN_RANGE_TOLERANCE_M)
    # Along its line of sight, a prediction is nearest to the true centre at `scales` times its range.
    scales = dot_products / np.square(predicted_centres).sum(1, keepdims=True).clip(_EPSILON)
    squared_distances = true_ranges**2 - scales * dot_products
    predicted_radii, true_radii = (np.linalg.norm(boxes[:, _SIZE], axis=1) / 2 for boxes in (predictions, targets))
    can_overlap = squared_distances < np.square(predicted_radii[:, None] + true_radii)
    rows, columns = np.nonzero((predictions[:, _LABEL, None] == targets[:, _LABEL]) & (affinities > 0) & can_overlap)

    aligned = predictions[rows]
    aligned[:, _CENTRE] = scales[rows, columns, None] * predicted_centres[rows] + _SENSOR_POSITION
    paired = targets[columns]
    ious = compute_box_ious(aligned[:, :_LABEL], paired[:, :_LABEL])
    thresholds = np.array(list(IOU_THRESHOLDS.values()), np.float32)[paired[:, _LABEL].astype(int)]
    is_solid = np.minimum(aligned[:, _SIZE], paired[:, _SIZE]).min(1, initial=np.inf) > _MIN_BOX_SIDE_M
    is_candidate = (ious.astype(np.float32) >= thresholds) & is_solid
    heading_errors = np.abs((aligned[:, _YAW] - paired[:, _YAW] + np.pi) % (2 * np.pi) - np.pi)
    tp_terms = np.stack([np.ones(len(rows)), affinities[rows, columns], 1 - heading_errors / np.pi], 1)
    weights = np.round(ious * affinities[rows, columns] * _WEIGHT_LEVELS)
    return tuple(values[is_candidate] for values in (rows, columns, weights, tp_terms))


def _sum_true_positives(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, tp_terms: np.ndarray, cutoff_counts: np.ndarray
) -> Float64[np.ndarray, "cutoffs 3"]:
    """Sum `tp_terms` over the maximum-weight matching at each cutoff.

    Prediction i passes the first `cutoff_counts[i]` cutoffs, and the predictions are sorted by descending score.
    """
    prediction_indices, rows = np.unique(rows, return_inverse=True)
    _, columns = np.unique(columns, return_inverse=True)
    weight_matrix = np.zeros((rows.max() + 1, columns.max() + 1))
    weight_matrix[rows, columns] = weights
    term_matrix = np.zeros((*weight_matrix.shape, 3))
    term_matrix[rows, columns] = tp_terms
    counts = cutoff_counts[prediction_indices]
    sums = np.zeros((len(_SCORE_CUTOFFS), 3))
    # The matching changes only at the cutoffs that admit another candidate.
    for last_row in np.flatnonzero(np.diff(counts, append=-1)).tolist():
        matching = linear_sum_assignment(weight_matrix[: last_row + 1], maximize=True)
        sums[: counts[last_row]] = term_matrix[matching].sum(0)
    return sums


def _compute_precisions(sums: Float64[np.ndarray, "cutoffs 5"]) -> list[float]:
    """Return the average precision under each weighting of the true positives. Recall is never weighted."""
    recalls = sums[:, 0] / sums[:, _TRUTH_COUNT].clip(1)
    precisions = sums[:, _TP_SUMS] / sums[:, _PREDICTION_COUNT, None].clip(1)
    return [_integrate_precision(curve[recalls > 0], recalls[recalls > 0]) for curve in precisions.T]


def _integrate_precision(precisions: np.ndarray, recalls: np.ndarray) -> float:
    """Return the area under the envelope of a precision-recall curve.

    Between two recalls, precision is constant at the higher recall's, except in the last step of at most
    `_MAX_RECALL_STEP`, where it is linear. From the lowest recall down to 0 it is constant.
    """
    if not len(recalls):
        return 0.0
    distinct_recalls = np.unique(recalls)
    envelope = np.array([precisions[recalls >= recall].max() for recall in distinct_recalls])
    gaps = np.diff(distinct_recalls)
    last_steps = gaps - _MAX_RECALL_STEP * (np.ceil((gaps - _EPSILON) / _MAX_RECALL_STEP) - 1).clip(0)
    return float(distinct_recalls[0] * envelope[0] + gaps @ envelope[1:] - last_steps @ np.diff(envelope) / 2)
