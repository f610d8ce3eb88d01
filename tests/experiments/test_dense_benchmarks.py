"""RayIoU and the Eigen metrics through `score`, and through the evaluators of `eval` and `predict`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import score_data
from benchmarks.official_scores import compute_eigen_metrics
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.f4d.clips.evaluation import ClipEvaluator
from scene4d.f4d.clips.pipeline import predict_clip
from scene4d.f4d.clips.predictor import ClipPredictor, WindowOptions
from scene4d.f4d.evaluation import EvaluationConfig, Evaluator
from scene4d.f4d.model import Foundation4D
from scene4d.metrics.ray_iou import RayIouMetric, select_ray_origins
from scene4d.tracking.annotations import map_tokens_to_keyframes
from scene4d.tracking.tracker import MultiObjectTracker
from tests.support import models
from tests.support.in_process import get_error_message, run_command

DRIVE = "2011_09_26_drive_0002_sync"


@pytest.fixture(scope="module")
def kitti_options(real_data, tmp_path_factory):
    """Two keyframes of a real drive."""
    directory = tmp_path_factory.mktemp("splits")
    (directory / "test_files.txt").write_text(f"2011_09_26/{DRIVE} 3 l\n2011_09_26/{DRIVE} 4 l\n")
    return {"root": real_data / "driving/kitti_raw", "split": "test", "splits_dir": directory}


@pytest.fixture(scope="module")
def occ3d_options(real_data, tmp_path_factory):
    """Real keyframes, each with the same real label file."""
    options = {"root": real_data / "driving/nuscenes", "split": "mini_val", "occupancy": "occ3d"}
    options["occupancy_dir"] = tmp_path_factory.mktemp("gts")
    for token in map_tokens_to_keyframes(NuScenes(**options)):
        directory = options["occupancy_dir"] / "scene-0103" / token
        directory.mkdir(parents=True)
        shutil.copyfile(real_data / "driving/occ3d_labels.npz", directory / "labels.npz")
    return options


def get_score_arguments(dataset, options, directory):
    return (
        "score",
        f"data={dataset}",
        *(f"data.{key}={value}" for key, value in options.items()),
        f"results={directory}",
    )


def test_score_reads_depth_maps_and_refuses_missing_or_invalid_ones(kitti_options, tmp_path):
    predictions = {frame: (256 * score_data.generate_depth_prediction(frame)).round() / 256 for frame in (3, 4)}
    directory = tmp_path / "depth"
    (directory / DRIVE).mkdir(parents=True)
    arguments = get_score_arguments("kitti", kitti_options, directory)
    Image.fromarray((256 * predictions[3].numpy()).astype(np.uint16)).save(directory / f"{DRIVE}_0000000003.png")
    assert "drive_0002/0000000004" in get_error_message(*arguments, f"out={tmp_path}/missing")
    np.save(directory / DRIVE / "0000000004.npy", np.full((4, 4), np.nan))
    assert "16 pixels" in get_error_message(*arguments, f"out={tmp_path}/invalid")
    np.save(directory / DRIVE / "0000000004.npy", predictions[4][None])

    result = run_command(*arguments, out=tmp_path / "run")

    assert result["metrics"] == pytest.approx(compute_eigen_metrics(Kitti(**kitti_options), predictions))
    assert result["protocol"]["eigen_images"] == "2, not the 697 of the Eigen test list"


def test_score_reads_occupancy_and_casts_rays_without_the_mask(occ3d_options, real_data, tmp_path):
    source = NuScenes(**occ3d_options)
    stored = np.load(real_data / "driving/occ3d_labels.npz")
    path = tmp_path / "occupancy" / f"{list(map_tokens_to_keyframes(source))[5]}.npz"
    path.parent.mkdir()
    arguments = *get_score_arguments("nuscenes", occ3d_options, path.parent), "subset=true"
    np.savez(path, np.full(Occ3D.grid.shape, 255, np.uint8))
    assert "17 for free, got 255" in get_error_message(*arguments, f"out={tmp_path}/invalid")
    np.savez(path, pred=np.where(stored["mask_camera"], stored["semantics"], 17))

    result = run_command(*arguments, out=tmp_path / "run")

    truth = torch.from_numpy((stored["semantics"] + 1) % 18)
    expected = RayIouMetric(Occ3D.classes, Occ3D.grid)
    poses = source.read_annotations().global_from_vehicle, source.rig(0).vehicle_from_lidar.numpy()
    expected.update(truth * torch.from_numpy(stored["mask_camera"]), truth, select_ray_origins(*poses, 5))
    assert result["metrics"]["occupancy/miou"] == 1
    assert result["metrics"]["occupancy/ray_iou"] == pytest.approx(expected.compute()["occupancy/ray_iou"])
    assert result["metrics"]["occupancy/ray_iou"] < 1
    assert result["protocol"]["subset"] == "1 of 11 keyframes"


@pytest.mark.parametrize(("task", "name"), [("geo", "eigen/abs_rel"), ("occ", "occupancy/ray_iou")])
def test_eval_and_predict_give_the_same_official_metric(task, name, kitti_options, occ3d_options, tmp_path):
    source = Kitti(**kitti_options) if task == "geo" else NuScenes(**occ3d_options)
    model = Foundation4D(models.make_model(("det",)).architecture, source.spec, (task,)).eval()
    options = WindowOptions(frames="keyframes", stride=1 if task == "geo" else 11, poses="reference")
    predictor = ClipPredictor(model, source, options)
    frames = np.flatnonzero(source.clips[0].is_keyframe)[:: options.stride]
    window = source.load(0, frames, model.architecture.image_size)
    window.scored = torch.ones(len(window.frames), dtype=torch.bool)
    evaluator = Evaluator(source, EvaluationConfig(poses="reference"))
    clip_evaluator = ClipEvaluator(source, model.spec, has_predicted_poses=False)

    with torch.inference_mode():
        evaluator.evaluate_batch(model, window[None])
    clip_evaluator.update(predict_clip(predictor, 0, tmp_path / "windows", MultiObjectTracker()), 0, None)

    metrics, protocol = clip_evaluator.compute(tmp_path)
    assert evaluator.compute_metrics()[name] == pytest.approx(metrics[name], rel=2e-3)  # stored depth is float16
    protocol_key = "eigen" if task == "geo" else "ray_iou"
    assert evaluator.protocol[protocol_key] == protocol[protocol_key]
