"""Generated boxes for benchmarks and tests, and the official nuScenes evaluation to compare with."""

import json

import numpy as np
import torch
import torch.nn.functional as F

from scene4d.geometry.boxes import Boxes

_LANE_COUNT = 20
_DEVKIT_ERROR_NAMES = {"mATE": "trans", "mASE": "scale", "mAOE": "orient", "mAVE": "vel", "mAAE": "attr"}


def make_boxes(xy, velocity=None, label=0, track=-1, score=0.9, yaw=0.0):
    """Make car-sized float64 boxes at `xy` [n, 2]. The other arguments broadcast; the velocity is NaN by default."""
    xy = torch.as_tensor(np.array(xy, np.float64)).reshape(-1, 2)

    def broadcast_field(value, *trailing_shape, dtype=torch.float64):
        return torch.as_tensor(value, dtype=dtype).expand(len(xy), *trailing_shape).clone()

    return Boxes(
        centre=F.pad(xy, (0, 1), value=0.8),
        size=broadcast_field([4.5, 1.9, 1.6], 3),
        yaw=broadcast_field(yaw),
        velocity=broadcast_field(float("nan") if velocity is None else velocity, 2),
        label=broadcast_field(label, dtype=torch.int64),
        attribute=broadcast_field(-1, dtype=torch.int64),
        track=broadcast_field(track, dtype=torch.int64),
        score=broadcast_field(score),
    )


def generate_traffic(frames, count, rate=10.0, noise=0.2, missed=0.05, seed=0):
    """Return the times, detections and ground truth of `count` cars that drive along straight lanes.

    `rate` is in Hz, `noise` is the position noise in metres, and `missed` is the probability of a missed detection.
    """
    rng = np.random.default_rng(seed)
    times = np.arange(frames) / rate
    lanes = np.arange(count) % _LANE_COUNT
    start_positions = np.c_[np.arange(count) // _LANE_COUNT * 15.0, lanes * 4.0]
    velocities = np.c_[rng.uniform(-12, 12, _LANE_COUNT)[lanes], np.zeros(count)]
    ground_truth = []
    detections = []
    for time in times:
        positions = start_positions + velocities * time
        ground_truth.append(make_boxes(positions, velocities, track=np.arange(count)))
        noisy_boxes = make_boxes(positions + rng.normal(0, noise, positions.shape), rng.normal(velocities, 0.5))
        detections.append(noisy_boxes[torch.from_numpy(rng.random(count) >= missed)])
    return times, detections, ground_truth


def make_devkit_evaluation(root, results_path, output_directory):
    """Make the devkit's detection evaluation of a submission on `mini_val`."""
    from nuscenes import NuScenes
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.detection.evaluate import DetectionEval

    dataset = NuScenes("v1.0-mini", str(root), verbose=False)
    config = config_factory("detection_cvpr_2019")
    return DetectionEval(dataset, config, str(results_path), "mini_val", str(output_directory), verbose=False)


def compute_devkit_metrics(evaluation):
    """Run a devkit evaluation, and return its results under scene4d's metric names."""
    summary = json.loads(json.dumps(evaluation.evaluate()[0].serialize()))
    metrics = {"mAP": summary["mean_ap"], "NDS": summary["nd_score"]}
    metrics |= {name: summary["tp_errors"][f"{prefix}_err"] for name, prefix in _DEVKIT_ERROR_NAMES.items()}
    metrics |= {f"AP/{name}": value for name, value in summary["mean_dist_aps"].items()}
    return {f"detection/{name}": value for name, value in metrics.items()}


def make_devkit_tracking_evaluation(root, results_path, output_directory):
    """Make the devkit's tracking evaluation of a submission on `mini_val`."""
    from nuscenes.eval.common.config import config_factory
    from nuscenes.eval.tracking.evaluate import TrackingEval

    config = config_factory("tracking_nips_2019")
    return TrackingEval(config, str(results_path), "mini_val", str(output_directory), "v1.0-mini", str(root), False)


def compute_devkit_tracking_metrics(evaluation):
    """Run a devkit tracking evaluation, and return the results that are defined under scene4d's metric names."""
    summary = evaluation.evaluate()[0].serialize()
    metrics = {name.upper(): summary[name] for name in ("amota", "amotp", "mota", "ids")}
    for name in "amota", "amotp":
        metrics |= {f"{name.upper()}/{label}": value for label, value in summary["label_metrics"][name].items()}
    return {f"tracking/{name}": float(value) for name, value in metrics.items() if not np.isnan(value)}
