"""AMOTA and AMOTP (Weng and Kitani, 2019), computed as in the nuScenes devkit."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64, Int64
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from scene4d.geometry.boxes import Boxes
from scene4d.metrics.accumulator import Metric, average_metrics
from scene4d.metrics.box_rows import LABEL, SCORE, TRACK, XY, BoxRows, convert_boxes_to_rows

MATCH_DISTANCE_M = 2.0  # between centres, in the ground plane; also the AMOTP of a recall level that is not reached
_RECALL_LEVELS = np.linspace(0.1, 1, 40).round(12)


class _Pair(NamedTuple):
    """A true and a predicted box of one frame and class that are within `MATCH_DISTANCE_M`."""

    truth_track: int
    predicted_track: int
    distance: float
    score: float


_ClipPairs = list[list[_Pair]]  # by frame, in the order of the ground truth boxes


class AmotaMetric(Metric):
    """Pools clips within a class, and averages equally over the classes that have ground truth.

    Each predicted box takes the mean score of its track, and the gaps in both sides' tracks are interpolated.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)

    def update(self, key: tuple[int, int], predicted: Boxes, truth: Boxes) -> None:
        """Add the timestamp `key` = (clip, microseconds). Boxes are in a frame that is fixed throughout the clip."""
        self.state[key] = tuple(rows[rows[:, TRACK] >= 0] for rows in map(convert_boxes_to_rows, (predicted, truth)))

    def compute(self) -> dict[str, float]:
        """Return AMOTA and AMOTP, also per class, and MOTA and the identity switches at each class's best threshold."""
        class_pairs: list[list[_ClipPairs]] = [[] for _ in self.classes]
        predicted_rows = []
        truth_rows = []
        for _, clip_keys in itertools.groupby(sorted(self.state), lambda key: key[0]):
            keys = list(clip_keys)
            times_us = np.array([time_us for _, time_us in keys])
            predicted = _interpolate_tracks(_average_track_scores([self.state[key][0] for key in keys]), times_us)
            truth = _interpolate_tracks([self.state[key][1] for key in keys], times_us)
            for pairs, clip_pairs in zip(class_pairs, _find_pairs(predicted, truth, len(self.classes)), strict=True):
                pairs.append(clip_pairs)
            predicted_rows += predicted
            truth_rows += truth
        if not truth_rows:
            return {}
        all_predicted = np.concatenate(predicted_rows)
        truth_counts = np.bincount(np.concatenate(truth_rows)[:, LABEL].astype(int), minlength=len(self.classes))
        class_metrics = {
            name: _compute_class_metrics(pairs, all_predicted[all_predicted[:, LABEL] == label, SCORE], truth_count)
            for label, (name, pairs, truth_count) in enumerate(
                zip(self.classes, class_pairs, truth_counts.tolist(), strict=True)
            )
            if truth_count
        }
        metrics = average_metrics(class_metrics.values())
        if metrics:
            metrics["IDS"] = sum(values["IDS"] for values in class_metrics.values())
        for class_name, values in class_metrics.items():
            metrics |= {f"{name}/{class_name}": values[name] for name in ("AMOTA", "AMOTP")}
        return {f"tracking/{name}": float(value) for name, value in metrics.items()}


def _average_track_scores(frames: list[BoxRows]) -> list[BoxRows]:
    """Each mean is one `np.mean` call, as in the devkit: its last bit decides on which side of a threshold it falls."""
    rows = np.concatenate(frames)
    order = rows[:, TRACK].argsort(kind="stable")
    for track_rows in np.split(order, np.flatnonzero(np.diff(rows[order, TRACK])) + 1):
        if len(track_rows) > 1:
            rows[track_rows, SCORE] = np.mean(rows[track_rows, SCORE])
    return np.split(rows, np.cumsum([len(frame) for frame in frames])[:-1])


def _interpolate_tracks(frames: list[BoxRows], times_us: Int64[np.ndarray, " frames"]) -> list[BoxRows]:
    """Append to each frame a box for every track that skips it, in the order of the tracks' first boxes."""
    rows = np.concatenate(frames)
    frame_indices = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames])
    _, first_rows, track_indices = np.unique(rows[:, TRACK], return_index=True, return_inverse=True)
    order = first_rows[track_indices].argsort(kind="stable")
    gap_lengths = np.where(np.diff(track_indices[order]) == 0, np.diff(frame_indices[order]) - 1, 0)
    earlier = order[:-1].repeat(gap_lengths)
    later = order[1:].repeat(gap_lengths)
    gap_starts = (np.cumsum(gap_lengths) - gap_lengths).repeat(gap_lengths)
    new_frames = frame_indices[earlier] + 1 + np.arange(len(earlier)) - gap_starts
    # The devkit weights the later box by the time that remains until it, which mirrors the positions within a gap.
    later_times = times_us[frame_indices[later]]
    alpha = ((later_times - times_us[new_frames]) / (later_times - times_us[frame_indices[earlier]]))[:, None]
    new_rows = (1 - alpha) * rows[earlier] + alpha * rows[later]
    new_rows[:, [LABEL, TRACK]] = rows[later][:, [LABEL, TRACK]]
    frame_indices = np.concatenate([frame_indices, new_frames])
    sorted_rows = np.concatenate([rows, new_rows])[frame_indices.argsort(kind="stable")]
    return np.split(sorted_rows, np.bincount(frame_indices, minlength=len(frames)).cumsum()[:-1])


def _find_pairs(predicted_frames: list[BoxRows], truth_frames: list[BoxRows], class_count: int) -> list[_ClipPairs]:
    """Return the pairs of one clip, by label."""
    class_pairs: list[_ClipPairs] = [[[] for _ in truth_frames] for _ in range(class_count)]
    for frame, (predicted, truth) in enumerate(zip(predicted_frames, truth_frames, strict=True)):
        distances = cdist(truth[:, XY], predicted[:, XY])
        rows, columns = np.nonzero((distances < MATCH_DISTANCE_M) & (truth[:, LABEL, None] == predicted[:, LABEL]))
        integers = np.c_[truth[rows, LABEL], truth[rows, TRACK], predicted[columns, TRACK]].astype(np.int64)
        floats = np.c_[distances[rows, columns], predicted[columns, SCORE]]
        for (label, *tracks), values in zip(integers.tolist(), floats.tolist(), strict=True):
            class_pairs[label][frame].append(_Pair(*tracks, *values))
    return class_pairs


def _compute_class_metrics(
    clips: list[_ClipPairs], predicted_scores: Float64[np.ndarray, " n"], truth_count: int
) -> dict[str, float]:
    matches, _ = _match_tracks(clips, -np.inf)
    match_scores = np.sort([pair.score for pair in matches])[::-1]
    recalls = np.arange(1, len(matches) + 1) / truth_count
    reached_levels = _RECALL_LEVELS[len(matches) / truth_count >= _RECALL_LEVELS]
    if not len(reached_levels):
        return {"AMOTA": 0.0, "AMOTP": MATCH_DISTANCE_M, "MOTA": 0.0, "IDS": 0}
    thresholds, level_counts = np.unique(np.interp(reached_levels, recalls, match_scores), return_counts=True)
    results = []
    for threshold in thresholds.tolist():
        matches, switches = _match_tracks(clips, threshold)
        detected_count = len(matches) + len(switches)
        false_positive_count = np.count_nonzero(predicted_scores >= threshold) - detected_count
        # MOTAR = 1 - (FN + IDS + FP - (1 - recall) P) / (recall P). With recall = TP / P, that is 1 - FP / TP.
        motar = max(1 - false_positive_count / len(matches), 0)
        motp = sum(pair.distance for pair in matches + switches) / detected_count
        mota = max((len(matches) - false_positive_count) / truth_count, 0)
        results.append((motar, motp, mota, len(switches)))
    motars, motps, motas, switch_counts = np.array(results).T
    missed_level_count = len(_RECALL_LEVELS) - len(reached_levels)
    return {
        "AMOTA": level_counts @ motars / len(_RECALL_LEVELS),
        "AMOTP": (level_counts @ motps + missed_level_count * MATCH_DISTANCE_M) / len(_RECALL_LEVELS),
        "MOTA": motas.max(),
        "IDS": switch_counts[motas.argmax()],
    }


def _match_tracks(clips: list[_ClipPairs], min_score: float) -> tuple[list[_Pair], list[_Pair]]:
    """Match by the CLEAR MOT rules. Return the pairs that keep or begin a correspondence, and the identity switches."""
    matches: list[_Pair] = []
    switches: list[_Pair] = []
    for frames in clips:
        last_matches: dict[int, int] = {}  # predicted track by true track
        for pairs in frames:
            kept: dict[int, _Pair] = {}  # by predicted track; if two true tracks claim one, the first keeps it
            candidates = []
            for pair in pairs:
                if pair.score >= min_score:
                    if last_matches.get(pair.truth_track) == pair.predicted_track:
                        kept.setdefault(pair.predicted_track, pair)
                    else:
                        candidates.append(pair)
            matches += kept.values()
            if not candidates:
                continue
            kept_truth = {pair.truth_track for pair in kept.values()}
            candidates = [
                pair for pair in candidates if pair.predicted_track not in kept and pair.truth_track not in kept_truth
            ]
            for pair in _assign_pairs(candidates):
                (switches if pair.truth_track in last_matches else matches).append(pair)
                last_matches[pair.truth_track] = pair.predicted_track
    return matches, switches


def _assign_pairs(pairs: list[_Pair]) -> list[_Pair]:
    """Return the largest one-to-one subset of `pairs`, and of several the one with the least total distance."""
    rows: dict[int, int] = {}
    columns: dict[int, int] = {}
    pairs_by_cell = {
        (rows.setdefault(pair.truth_track, len(rows)), columns.setdefault(pair.predicted_track, len(columns))): pair
        for pair in pairs
    }
    if len(rows) == len(columns) == len(pairs):
        return pairs
    costs = np.full((len(rows), len(columns)), MATCH_DISTANCE_M * len(rows))  # more than any total distance
    for cell, pair in pairs_by_cell.items():
        costs[cell] = pair.distance
    cells = zip(*(indices.tolist() for indices in linear_sum_assignment(costs)), strict=True)
    return [pairs_by_cell[cell] for cell in cells if cell in pairs_by_cell]
