"""AMOTA, LET-3D-AP, RayIoU and the Eigen metrics: CPU time, and the difference from the reference implementations.

python -m benchmarks.official_scores DRIVING_DATA [--waymo-python PYTHON] [--monodepth2 CHECKOUT]

The nuScenes devkit is one of the test dependencies. The other references run only if their option is given, and
SparseOcc's, which is a CUDA extension, never does.
"""

import argparse
import contextlib
import importlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from benchmarks import score_data
from benchmarks.box_data import compute_devkit_tracking_metrics, make_devkit_tracking_evaluation
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.f4d.dense_benchmarks import DenseBenchmarks
from scene4d.io.submission import read_submission
from scene4d.metrics.let import LetDetectionMetric
from scene4d.metrics.ray_iou import RayIouMetric, select_ray_origins
from scene4d.tracking.benchmark import match_submission
from scene4d.tracking.tracker import MultiObjectTracker

MONODEPTH2_NAMES = ("abs_rel", "sq_rel", "rmse", "rmse_log", "delta_1.25", "delta_1.25_2", "delta_1.25_3")


def measure_cpu_time(function, run_count=1):
    """Return the result of `function`, and its least CPU seconds."""
    durations = []
    for _ in range(run_count):
        start_time = time.process_time()
        result = function()
        durations.append(time.process_time() - start_time)
    return result, min(durations)


def print_comparison(name, function, reference=None):
    """Time `function`. `reference` is the expected metrics and the seconds that they took."""
    actual, seconds = measure_cpu_time(function, run_count=2)
    line = f"{name}: {seconds:.3f} s"
    if reference is not None:
        expected, reference_seconds = reference
        difference = max(abs(actual[key] - value) for key, value in expected.items())
        line += f"; reference {reference_seconds:.2f} s, {reference_seconds / seconds:.1f} times as long"
        line += f"; largest difference {difference:.1e} in {len(expected)} metrics"
        assert difference < 1e-5, line
    print(line, flush=True)


def compute_let_metrics(frames):
    metric = LetDetectionMetric()
    for predicted, truth in frames:
        metric.update(predicted, truth)
    return metric.compute()


def compute_ray_metrics(truth, seed, keyframe_indices):
    """Score a perturbed copy of `truth` at each of the given keyframes of a generated drive."""
    poses = score_data.generate_keyframe_poses(seed, 30)
    predicted = score_data.perturb_occupancy(truth, seed)
    metric = RayIouMetric(Occ3D.classes, Occ3D.grid)
    for index in keyframe_indices:
        metric.update(predicted, truth, select_ray_origins(*poses, index))
    return metric.compute()


def compute_eigen_metrics(source, predictions):
    """Score the `predictions` of the first clip, by frame."""
    benchmarks = DenseBenchmarks(source)
    for frame, depth in predictions.items():
        benchmarks.add_depth(0, frame, depth[None].clone)
    return benchmarks.compute()[0]


def run_waymo_reference(python, frames):
    def make_rows(frame, boxes):
        columns = boxes.centre, boxes.size, boxes.yaw, boxes.label, boxes.score, torch.full_like(boxes.yaw, frame)
        return np.column_stack([column.numpy() for column in columns])

    predicted, truth = (
        np.concatenate([make_rows(*item) for item in enumerate(side)]) for side in zip(*frames, strict=True)
    )
    with tempfile.TemporaryDirectory() as directory:
        np.savez(f"{directory}/boxes.npz", predicted=predicted, truth=truth)
        command = [python, str(Path(__file__).with_name("waymo_reference.py")), f"{directory}/boxes.npz"]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["metrics"], result["seconds"]


def run_monodepth2(checkout, source, predictions):
    """Export the ground truth once, and evaluate without and with median scaling. Writing its file is not timed."""
    sys.path.insert(0, str(checkout))
    unused_modules = dict.fromkeys(["layers", "utils", "options", "datasets", "networks"], mock.MagicMock())
    with mock.patch.dict(sys.modules, unused_modules):
        evaluation, kitti_utils = map(importlib.import_module, ("evaluate_depth", "kitti_utils"))
    drive = source.drives[0]
    errors = []
    compute_errors = evaluation.compute_errors

    def record_errors(*arguments):
        errors.append(compute_errors(*arguments))
        return errors[-1]

    def export_ground_truth():
        paths = map(drive.get_scan_path, predictions)
        return [kitti_utils.generate_depth_map(drive.path.parent, path, 2, True).astype(np.float32) for path in paths]

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(np, "int", int, create=True),
        mock.patch.multiple(evaluation, splits_dir=directory, compute_errors=record_errors),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        depths, seconds = measure_cpu_time(export_ground_truth)
        Path(directory, "eigen").mkdir()
        np.savez(f"{directory}/eigen/gt_depths.npz", data=depths)
        np.save(f"{directory}/disparities.npy", torch.stack(list(predictions.values())).reciprocal().numpy())
        options = SimpleNamespace(
            **dict.fromkeys(["eval_stereo", "eval_eigen_to_benchmark", "save_pred_disps", "no_eval"], False),
            eval_mono=True,
            eval_split="eigen",
            ext_disp_to_eval=f"{directory}/disparities.npy",
            pred_depth_scale_factor=1,
        )
        metrics = {}
        for suffix in "", "/median_scaled":
            options.disable_median_scaling = not suffix
            errors.clear()
            seconds += measure_cpu_time(lambda: evaluation.evaluate(options))[1]
            means = np.mean(errors, 0, dtype=np.float64).tolist()
            metrics |= {f"eigen/{name}{suffix}": mean for name, mean in zip(MONODEPTH2_NAMES, means, strict=True)}
    return metrics, seconds


def compare_amota(root):
    source = NuScenes(root, "mini_val")
    benchmark, detections = match_submission(read_submission(root / "detections.json", source.spec), source)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "tracks.json")
        benchmark.write_submission(path, "tracking", benchmark.track_detections(detections, MultiObjectTracker()))
        _, tracks = match_submission(read_submission(path, source.spec), source)
        evaluation = make_devkit_tracking_evaluation(root, path, directory)
        reference = measure_cpu_time(lambda: compute_devkit_tracking_metrics(evaluation))
    print_comparison("AMOTA with HOTA, 81 keyframes", lambda: benchmark.compute_metrics("tracking", tracks), reference)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, help="the directory `driving` of the test data")
    parser.add_argument("--waymo-python", help="the Python of an environment with waymo-open-dataset-tf-2-12-0")
    parser.add_argument("--monodepth2", type=Path, help="a checkout of nianticlabs/monodepth2")
    options = parser.parse_args()

    compare_amota(options.root / "nuscenes_mini_val")

    frames = score_data.generate_waymo_frames(1, frame_count=100, object_count=60)
    reference = options.waymo_python and run_waymo_reference(options.waymo_python, frames)
    print_comparison("LET-3D-AP, 100 frames of 180 predictions", lambda: compute_let_metrics(frames), reference)

    truth = torch.from_numpy(Occ3D().read(options.root / "occ3d_labels.npz", masked=False))
    print_comparison("RayIoU, 10 samples", lambda: compute_ray_metrics(truth, 0, range(0, 30, 3)))

    source = Kitti(options.root / "kitti_raw", ["0002"])
    predictions = {frame: score_data.generate_depth_prediction(frame) for frame in range(70)}
    reference = options.monodepth2 and run_monodepth2(options.monodepth2, source, predictions)
    print_comparison("Eigen metrics, 70 images", lambda: compute_eigen_metrics(source, predictions), reference)


if __name__ == "__main__":
    main()
