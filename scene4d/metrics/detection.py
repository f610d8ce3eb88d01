"""Centre-distance mAP and the nuScenes detection score (NDS), by the nuScenes rules, for any list of classes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from scene4d.geometry.boxes import Boxes
from scene4d.metrics.accumulator import Metric, average_metrics, format_range_suffixes
from scene4d.metrics.box_rows import ATTRIBUTE, LABEL, SCORE, SIZE, VELOCITY, XY, YAW, BoxRows, convert_boxes_to_rows
from scene4d.utils.jit import jit

DISTANCE_THRESHOLDS_M = (0.5, 1.0, 2.0, 4.0)  # between centres, in the ground plane
RANGE_EDGES_M = (0, 16, 32, 64, 108, 200)
# The true-positive errors: translation, scale, orientation, velocity and attribute.
_TP_ERROR_NAMES = ("mATE", "mASE", "mAOE", "mAVE", "mAAE")
_TP_THRESHOLD_INDEX = DISTANCE_THRESHOLDS_M.index(2.0)
_UNDEFINED_TP_ERRORS = {"traffic_cone": ("mAOE", "mAVE", "mAAE"), "barrier": ("mAVE", "mAAE")}
_RECALL_LEVELS = np.linspace(0, 1, 101)[11:]  # those above 0.1
_MIN_PRECISION = 0.1
_MAP_WEIGHT = 5  # in NDS, where each true-positive error has a weight of 1


class _BoxTable(NamedTuple):
    """The boxes of many samples."""

    rows: BoxRows
    sample_indices: Int64[np.ndarray, " n"]

    @classmethod
    def from_samples(cls, samples: Sequence[BoxRows]) -> "_BoxTable":
        return cls(np.concatenate(samples), np.repeat(np.arange(len(samples)), [len(rows) for rows in samples]))

    def select_rows(self, selection: Bool[np.ndarray, " n"] | Int64[np.ndarray, " m"]) -> "_BoxTable":
        return _BoxTable(self.rows[selection], self.sample_indices[selection])

    def select_range(self, near: float, far: float) -> "_BoxTable":
        distances = np.hypot(*self.rows[:, XY].T)
        return self.select_rows((near <= distances) & (distances < far))


class DetectionMetric(Metric):
    """mAP, NDS and the true-positive errors.

    The official metrics count a class with no ground truth as a total miss; `_present` and per-range ones omit it.

    Args:
        classes: The class names, in label order.
        attributes: Whether the dataset has attributes. Without them, NDS is the mean of its other nine terms.
        ranges: Band edges of the planar distance from the vehicle, in metres.
    """

    def __init__(
        self, classes: Sequence[str], attributes: bool = True, ranges: Sequence[float] = RANGE_EDGES_M
    ) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.ranges = tuple(ranges)
        self._error_names = _TP_ERROR_NAMES if attributes else _TP_ERROR_NAMES[:-1]

    def update(self, key: Any, predicted: Boxes, truth: Boxes) -> None:
        """Add one timestamp's boxes, in the vehicle frame. `key`, such as (clip, frame), breaks ties in score."""
        self.state[key] = (convert_boxes_to_rows(predicted), convert_boxes_to_rows(truth))

    def compute(self) -> dict[str, float]:
        """Return the `detection/` metrics."""
        if not self.state:
            return {}
        predicted_samples, truth_samples = zip(*(self.state[key] for key in sorted(self.state)), strict=True)
        all_truth = _BoxTable.from_samples(truth_samples)
        all_predicted = _BoxTable.from_samples(predicted_samples)
        # As in the devkit, the later of two equal scores comes first.
        all_predicted = all_predicted.select_rows(np.argsort(all_predicted.rows[:, SCORE], kind="stable")[::-1])
        class_metrics = []
        present_class_metrics = []
        band_aps: dict[str, list[float]] = {suffix: [] for suffix in format_range_suffixes(self.ranges)}
        for label, class_name in enumerate(self.classes):
            predicted = all_predicted.select_rows(all_predicted.rows[:, LABEL] == label)
            truth = all_truth.select_rows(all_truth.rows[:, LABEL] == label)
            class_metrics.append(self._compute_class_metrics(class_name, predicted, truth))
            if len(truth.rows):
                present_class_metrics.append(class_metrics[-1])
            for aps, (near, far) in zip(band_aps.values(), itertools.pairwise(self.ranges), strict=True):
                band_truth = truth.select_range(near, far)
                if len(band_truth.rows):
                    matches = _match_boxes(predicted.select_range(near, far), band_truth)
                    aps.append(_compute_average_precision(matches, len(band_truth.rows)))
        metrics = _summarise_classes(class_metrics)
        if present_class_metrics:
            summary = _summarise_classes(present_class_metrics)
            metrics |= {"mAP_present": summary["mAP"], "NDS_present": summary["NDS"]}
        metrics |= {f"mAP{suffix}": float(np.mean(aps)) for suffix, aps in band_aps.items() if aps}
        metrics |= {f"AP/{name}": values["mAP"] for name, values in zip(self.classes, class_metrics, strict=True)}
        return {f"detection/{name}": value for name, value in metrics.items()}

    def _compute_class_metrics(self, class_name: str, predicted: _BoxTable, truth: _BoxTable) -> dict[str, float]:
        matches = _match_boxes(predicted, truth)
        yaw_period = np.pi if class_name == "barrier" else 2 * np.pi
        errors = _compute_tp_errors(predicted.rows, truth.rows, matches[_TP_THRESHOLD_INDEX], yaw_period)
        undefined_names = _UNDEFINED_TP_ERRORS.get(class_name, ())
        defined_errors = {name: errors[name] for name in self._error_names if name not in undefined_names}
        return {"mAP": _compute_average_precision(matches, len(truth.rows)), **defined_errors}


def _summarise_classes(class_metrics: list[dict[str, float]]) -> dict[str, float]:
    """Average over classes, and add NDS = (5 mAP + sum of max(0, 1 - error)) / (5 + number of errors)."""
    means = average_metrics(class_metrics)
    tp_scores = [max(0.0, 1 - means[name]) for name in _TP_ERROR_NAMES if name in means]
    return {**means, "NDS": (_MAP_WEIGHT * means["mAP"] + sum(tp_scores)) / (_MAP_WEIGHT + len(tp_scores))}


def _match_boxes(predicted: _BoxTable, truth: _BoxTable) -> Int64[np.ndarray, "thresholds predictions"]:
    """Return the index in `truth` that each prediction matches, or -1. `predicted` is sorted by descending score."""
    truth_starts = np.searchsorted(truth.sample_indices, predicted.sample_indices, "left")
    truth_stops = np.searchsorted(truth.sample_indices, predicted.sample_indices, "right")
    return _match_greedily(predicted.rows[:, XY].copy(), truth.rows[:, XY].copy(), truth_starts, truth_stops)


@jit
def _match_greedily(
    predicted_xy: np.ndarray, truth_xy: np.ndarray, truth_starts: np.ndarray, truth_stops: np.ndarray
) -> np.ndarray:
    """At each threshold, each prediction in turn takes the nearest unmatched ground truth box of its sample."""
    matches = np.full((len(DISTANCE_THRESHOLDS_M), len(predicted_xy)), -1)
    for level, threshold in enumerate(DISTANCE_THRESHOLDS_M):
        is_matched = np.zeros(len(truth_xy), np.bool_)
        for prediction in range(len(predicted_xy)):
            min_squared_distance = threshold**2
            for candidate in range(truth_starts[prediction], truth_stops[prediction]):
                dx = predicted_xy[prediction, 0] - truth_xy[candidate, 0]
                dy = predicted_xy[prediction, 1] - truth_xy[candidate, 1]
                squared_distance = dx**2 + dy**2
                if squared_distance < min_squared_distance and not is_matched[candidate]:
                    min_squared_distance = squared_distance
                    matches[level, prediction] = candidate
            if matches[level, prediction] >= 0:
                is_matched[matches[level, prediction]] = True
    return matches


def _compute_average_precision(matches: Int64[np.ndarray, "thresholds predictions"], truth_count: int) -> float:
    """Return the normalised area of the precision-recall curve above 0.1 in both, averaged over the thresholds."""
    if not matches.size or not truth_count:
        return 0.0
    prediction_counts = np.arange(1, matches.shape[1] + 1)
    precisions = [
        np.interp(_RECALL_LEVELS, tp_counts / truth_count, tp_counts / prediction_counts, right=0)
        for tp_counts in (matches >= 0).cumsum(1)
    ]
    return float((np.array(precisions) - _MIN_PRECISION).clip(min=0).mean() / (1 - _MIN_PRECISION))


def _compute_tp_errors(predicted: BoxRows, truth: BoxRows, matches: np.ndarray, yaw_period: float) -> dict[str, float]:
    """Return each error's cumulative mean over the matches, averaged over the recall levels reached; 1 if none is."""
    mean_errors = dict.fromkeys(_TP_ERROR_NAMES, 1.0)
    is_tp = matches >= 0
    if not is_tp.any():
        return mean_errors
    recalls = is_tp.cumsum() / len(truth)
    score_thresholds = np.trim_zeros(np.interp(_RECALL_LEVELS, recalls, predicted[:, SCORE], right=0), "b")
    predicted = predicted[is_tp]
    truth = truth[matches[is_tp]]
    intersection = np.minimum(predicted[:, SIZE], truth[:, SIZE]).prod(1)  # after aligning centres and headings
    match_errors = (
        np.hypot(*(predicted[:, XY] - truth[:, XY]).T),
        1 - intersection / (predicted[:, SIZE].prod(1) + truth[:, SIZE].prod(1) - intersection),
        np.abs((truth[:, YAW] - predicted[:, YAW] + yaw_period / 2) % yaw_period - yaw_period / 2),
        np.linalg.norm(predicted[:, VELOCITY] - truth[:, VELOCITY], axis=1),
        np.where(truth[:, ATTRIBUTE] < 0, np.nan, predicted[:, ATTRIBUTE] != truth[:, ATTRIBUTE]),
    )
    for name, errors in zip(_TP_ERROR_NAMES, match_errors, strict=True):
        defined_counts = (~np.isnan(errors)).cumsum()
        if defined_counts[-1] and len(score_thresholds):
            cumulative_means = np.nancumsum(errors) / defined_counts.clip(min=1)
            mean_errors[name] = float(
                np.interp(score_thresholds, predicted[::-1, SCORE], cumulative_means[::-1]).mean()
            )
    return mean_errors
