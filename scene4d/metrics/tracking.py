"""HOTA (Luiten et al., 2021) with a centre-distance similarity, computed as in TrackEval."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float64
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from scene4d.geometry.boxes import Boxes
from scene4d.metrics.accumulator import Metric, average_metrics
from scene4d.metrics.box_rows import LABEL, TRACK, XY, BoxRows, convert_boxes_to_rows

ZERO_SIMILARITY_DISTANCE_M = 2.0  # the distance between centres at which the similarity reaches 0
_EPSILON = np.finfo(float).eps
_ALPHAS = np.arange(0.05, 0.99, 0.05)  # the similarity thresholds that HOTA averages over


class TrackingMetric(Metric):
    """Pools clips within a class, and averages equally over the classes that have ground truth."""

    def __init__(self, classes: Sequence[str], zero_distance: float = ZERO_SIMILARITY_DISTANCE_M) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.zero_distance = zero_distance

    def update(self, key: tuple[int, int], predicted: Boxes, truth: Boxes) -> None:
        """Add the timestamp `key` = (clip, frame). Track ids are per clip, and boxes with no track are skipped."""
        self.state[key] = tuple(rows[rows[:, TRACK] >= 0] for rows in map(convert_boxes_to_rows, (predicted, truth)))

    def compute(self) -> dict[str, float]:
        """Return the `tracking/` metrics, and HOTA per class."""
        class_sums = np.zeros((len(self.classes), 5, len(_ALPHAS)))
        for _, clip_keys in itertools.groupby(sorted(self.state), lambda key: key[0]):
            frames = [self.state[key] for key in clip_keys]
            for label in range(len(self.classes)):
                predicted = [rows[rows[:, LABEL] == label] for rows, _ in frames]
                truth = [rows[rows[:, LABEL] == label] for _, rows in frames]
                class_sums[label] += _compute_clip_sums(predicted, truth, self.zero_distance)
        class_metrics = {}
        for class_name, sums in zip(self.classes, class_sums, strict=True):
            tp_count, association_sum, similarity_sum, predicted_count, truth_count = sums
            if not truth_count[0]:
                continue
            detection_accuracy = tp_count / (predicted_count + truth_count - tp_count)
            association_accuracy = association_sum / tp_count.clip(min=1)
            curves = {
                "HOTA": np.sqrt(detection_accuracy * association_accuracy),
                "DetA": detection_accuracy,
                "AssA": association_accuracy,
                "LocA": similarity_sum.clip(min=1e-10) / tp_count.clip(min=1e-10),
            }
            class_metrics[class_name] = {f"tracking/{name}": float(curve.mean()) for name, curve in curves.items()}
        class_hota = {f"tracking/HOTA/{name}": metrics["tracking/HOTA"] for name, metrics in class_metrics.items()}
        return average_metrics(class_metrics.values()) | class_hota


def _compute_clip_sums(
    predicted: list[BoxRows], truth: list[BoxRows], zero_distance: float
) -> Float64[np.ndarray, "5 alphas"]:
    """Evaluate one class in one clip, given its boxes per frame.

    Returns:
        At each alpha: the number of true positives, the sums of their association accuracy and of their similarity,
        and the numbers of predicted and of ground truth boxes.
    """
    predicted_ids, predicted_lengths = _renumber_tracks(predicted)
    truth_ids, truth_lengths = _renumber_tracks(truth)
    sums = np.zeros((5, len(_ALPHAS)))
    sums[3] = predicted_lengths.sum()
    sums[4] = truth_lengths.sum()
    # In every matrix below, rows are ground truth and columns are predictions.
    frames = [
        (rows, columns, (1 - cdist(truth_boxes[:, XY], predicted_boxes[:, XY]) / zero_distance).clip(min=0))
        for predicted_boxes, truth_boxes, rows, columns in zip(predicted, truth, truth_ids, predicted_ids, strict=True)
        if len(predicted_boxes) and len(truth_boxes)
    ]
    if not frames:
        return sums
    length_sums = truth_lengths[:, None] + predicted_lengths
    potential_matches = np.zeros(length_sums.shape)
    for rows, columns, similarity in frames:
        union = similarity.sum(0) + similarity.sum(1, keepdims=True) - similarity
        potential_matches[rows[:, None], columns] += similarity / union.clip(min=_EPSILON)
    alignment_scores = potential_matches / (length_sums - potential_matches)
    frame_pairs = []
    frame_similarities = []
    for rows, columns, similarity in frames:  # the Hungarian algorithm, weighted by the global alignment of the tracks
        match_rows, match_columns = linear_sum_assignment(-alignment_scores[rows[:, None], columns] * similarity)
        frame_pairs.append(rows[match_rows] * len(predicted_lengths) + columns[match_columns])
        frame_similarities.append(similarity[match_rows, match_columns])
    track_pairs = np.concatenate(frame_pairs)
    similarities = np.concatenate(frame_similarities)
    for level, alpha in enumerate(_ALPHAS):
        is_tp = similarities >= alpha - _EPSILON
        unique_pairs, match_counts = np.unique(track_pairs[is_tp], return_counts=True)
        sums[0, level] = is_tp.sum()
        sums[1, level] = (match_counts * match_counts / (length_sums.flat[unique_pairs] - match_counts)).sum()
        sums[2, level] = similarities[is_tp].sum()
    return sums


def _renumber_tracks(frames: list[BoxRows]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each frame's track ids, renumbered consecutively from 0, and the number of boxes in each track."""
    track_ids = np.concatenate([rows[:, TRACK] for rows in frames])
    _, consecutive_ids, lengths = np.unique(track_ids, return_inverse=True, return_counts=True)
    return np.split(consecutive_ids, np.cumsum([len(rows) for rows in frames])[:-1]), lengths
