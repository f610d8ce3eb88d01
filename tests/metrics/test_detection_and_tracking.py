import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from trackeval.metrics import HOTA

from benchmarks.box_data import make_boxes
from scene4d.geometry.boxes import Boxes
from scene4d.metrics.detection import DetectionMetric
from scene4d.metrics.tracking import TrackingMetric


def generate_clip(rng, frame_count=12, object_count=6):
    """Yield (predicted, truth) of nearby objects, with misses, false positives and identity switches."""
    positions = rng.uniform(0, 6, (object_count, 2)) + rng.normal(0, 0.3, (frame_count, object_count, 2)).cumsum(0)
    track_ids = np.arange(object_count)

    def drop_random_boxes(boxes):
        return boxes[torch.from_numpy(rng.random(object_count) < rng.choice([0, 0.8, 0.8, 1]))]

    for xy in positions:
        if rng.random() < 0.2:
            track_ids = rng.permutation(object_count + 3)[:object_count]
        predicted = make_boxes(xy + rng.normal(0, 0.5, xy.shape), track=track_ids)
        truth = make_boxes(xy, track=np.arange(object_count))
        yield drop_random_boxes(predicted), drop_random_boxes(truth)


def evaluate_with_trackeval(frames):
    similarities = [(1 - cdist(truth.centre, predicted.centre) / 2).clip(0) for predicted, truth in frames]
    data = {"similarity_scores": similarities}
    for name, frame_boxes in zip(("tracker", "gt"), zip(*frames, strict=True), strict=True):
        track_ids = [boxes.track.numpy() for boxes in frame_boxes]
        data |= {f"{name}_ids": track_ids, f"num_{name}_ids": 9, f"num_{name}_dets": sum(map(len, track_ids))}
    return HOTA().eval_sequence(data)


@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")  # TrackEval's, for unused track ids
@given(st.integers(0, 999))
def test_hota_equals_trackeval(seed):
    rng = np.random.default_rng(seed)
    clips = [list(generate_clip(rng)) for _ in range(2)]
    metric = TrackingMetric(["car", "absent"])
    for clip, frames in enumerate(clips):
        for frame, (predicted, truth) in enumerate(frames):
            metric.update((clip, frame), predicted, truth)

    actual = metric.compute()

    expected = HOTA().combine_sequences(dict(enumerate(map(evaluate_with_trackeval, clips))))
    for name in ("HOTA", "DetA", "AssA", "LocA"):
        assert actual[f"tracking/{name}"] == pytest.approx(expected[name].mean(), abs=1e-9)


def test_absent_classes_count_only_in_the_official_metrics():
    truth = make_boxes([[5, 0], [40, 0]], velocity=[1, 0])
    metric = DetectionMetric(["car", "tram"], attributes=False)
    metric.update(0, truth.pad(5), truth)
    metric.update(1, Boxes.empty(), Boxes.empty())

    metrics = metric.compute()

    actual = [metrics[f"detection/{name}"] for name in ("mAP", "NDS", "mAP_present", "NDS_present")]
    assert actual == pytest.approx([0.5, 0.5, 1, 1])
    assert "detection/mAAE" not in metrics


def test_each_range_band_evaluates_its_own_boxes():
    metric = DetectionMetric(["car"], ranges=(0, 30, 60, 90))
    metric.update(0, make_boxes([[5, 0], [41.5, 0]]), make_boxes([[5, 0], [40, 0]]))
    band_metrics = {name: value for name, value in metric.compute().items() if name.startswith("detection/mAP/")}
    assert band_metrics == pytest.approx({"detection/mAP/0-30m": 1, "detection/mAP/30-60m": 0.5})
