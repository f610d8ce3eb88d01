"""`official_scores.json` holds the results of the references that cannot run here, on `benchmarks.score_data`.

"let" is from waymo-open-dataset 1.6.7 (`benchmarks/waymo_reference.py`), "ray_iou" from SparseOcc af4d9df with its ray
kernel run on a CPU, and "eigen" from Monodepth2 19e16e1 (`benchmarks.official_scores.run_monodepth2`). "amota" is from
nuscenes-devkit 1.2.0, for `tests/tracking`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

from benchmarks import score_data
from benchmarks.box_data import make_boxes
from benchmarks.official_scores import compute_eigen_metrics, compute_let_metrics, compute_ray_metrics
from scene4d.datamodules.driving.image_fit import fit_images
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.f4d.dense_benchmarks import DenseBenchmarks
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.grids import VoxelGrid
from scene4d.metrics.amota import AmotaMetric
from scene4d.metrics.eigen_depth import EigenDepthMetric
from scene4d.metrics.let import compute_box_ious
from scene4d.metrics.ray_iou import RayIouMetric

RECORDED = json.loads(Path(__file__).with_name("official_scores.json").read_text())


def assert_metrics_equal(actual, expected, tolerance):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("arguments", RECORDED["let"])
def test_let_metrics_equal_waymos(arguments):
    frames = score_data.generate_waymo_frames(*map(int, arguments.split()))
    assert_metrics_equal(compute_let_metrics(frames), RECORDED["let"][arguments], 1e-6)


def test_range_error_within_the_tolerance_lowers_only_apl():
    truth = make_boxes([[41.43, 0]])
    truth.centre[:, 2] = 2.18  # 40 m straight ahead of the cameras
    frames = {error: [(truth.replace(centre=truth.centre + torch.tensor([error, 0, 0])), truth)] for error in (3, 4.1)}

    near, far = map(compute_let_metrics, frames.values())

    assert [near[f"detection/LET_{name}/vehicle"] for name in ("AP", "APL", "APH")] == pytest.approx([1, 0.25, 1], 1e-6)
    assert near["detection/LET_AP"] == pytest.approx(1 / 3)
    assert far["detection/LET_AP"] == 0
    assert compute_let_metrics([(Boxes.empty(), truth), (truth, Boxes.empty())])["detection/LET_AP"] == 0


def test_box_ious_equal_shapelys_also_with_coincident_edges():
    rng = np.random.default_rng(0)
    first, second = rng.uniform([-1, -1, -1, 0.5, 0.5, 0.5, -4], [1, 1, 1, 4, 4, 4, 4], (2, 300, 7))
    second[:50] = first[:50]
    for boxes in first, second:
        boxes[50:150, :6] = np.ceil(boxes[50:150, :6])
        boxes[50:150, 6] = boxes[50:150, 6].round() * np.pi / 2

    def make_footprint(x, y, _z, length, width, _height, yaw):
        rectangle = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
        return affinity.rotate(rectangle, yaw, use_radians=True)

    footprints = [[make_footprint(*box) for box in boxes] for boxes in (first, second)]
    areas = shapely.area(shapely.intersection(*footprints, grid_size=1e-9))
    tops = np.minimum(*(boxes[:, 2] + boxes[:, 5] / 2 for boxes in (first, second)))
    bottoms = np.maximum(*(boxes[:, 2] - boxes[:, 5] / 2 for boxes in (first, second)))
    volumes = areas * (tops - bottoms).clip(0)
    expected = volumes / (first[:, 3:6].prod(1) + second[:, 3:6].prod(1) - volumes)
    np.testing.assert_allclose(compute_box_ious(first, second), expected, atol=1e-7)


@pytest.mark.parametrize("seed", RECORDED["ray_iou"])
def test_ray_iou_equals_sparseoccs(seed):
    metrics = compute_ray_metrics(score_data.generate_occupancy(int(seed)), int(seed), [0, 14, 29])
    assert metrics == pytest.approx(RECORDED["ray_iou"][seed], abs=1e-9)


def test_ray_iou_ignores_what_is_hidden_and_a_prediction_where_no_ray_hits():
    truth = torch.zeros(40, 40, 8, dtype=torch.uint8)
    truth[:, :, 2] = 1
    predicted = truth.clone()
    predicted[:, :, :2] = 2  # under the ground
    predicted[:, :, 7] = 2  # above the sensor
    metric = RayIouMetric(["road", "car"], VoxelGrid((-8, -8, -1), 0.4, truth.shape))
    assert metric.compute() == {}

    metric.update(predicted, truth, np.array([[0.1, 0.1, 1.2]]))

    assert metric.compute() == {f"occupancy/ray_iou{suffix}": 1 for suffix in ("", "@1", "@2", "@4", "/road")}


def test_eigen_metrics_equal_monodepth2s_on_real_scans(real_data):
    source = Kitti(real_data / "driving/kitti_raw", ["0002"])
    predictions = {frame: score_data.generate_depth_prediction(frame) for frame in range(0, 70, 10)}
    assert_metrics_equal(compute_eigen_metrics(source, predictions), RECORDED["eigen"], 1e-5)


def test_each_crop_has_its_published_pixel_bounds():
    rng = np.random.default_rng(0)
    truth, predicted = rng.uniform(1, 100, (2, 375, 1242)).astype(np.float32)
    metric = EigenDepthMetric()

    metric.update(torch.from_numpy(predicted), torch.from_numpy(truth))
    metric.update(torch.ones(4, 4), torch.zeros(375, 1242))

    errors = np.where(truth < 80, np.abs(predicted.clip(max=80) - truth) / truth, np.nan).astype(np.float64)
    expected = {"eigen/abs_rel": errors[153:371, 44:1197], "eigen/abs_rel/eigen_crop": errors[124:342, 44:1197]}
    assert_metrics_equal(metric.compute(), {name: np.nanmean(values) for name, values in expected.items()}, 1e-6)
    assert metric.image_count == 1


@pytest.mark.parametrize("image_fit", ["stretch", "pad"])
def test_eigen_metrics_of_a_sample_do_not_depend_on_its_padding(real_data, image_fit):
    reader = Kitti(real_data / "driving/kitti_raw", ["0002"])
    camera = fit_images(reader, image_fit, (224, 224)).load(0, [0], (224, 224), []).dense_camera

    def compute_plane_depth(camera):
        return 1 / (camera.compute_rays() @ torch.tensor([0.02, 0.2, 0.1]))

    benchmarks = DenseBenchmarks(reader)
    benchmarks.add_depth(0, 0, compute_plane_depth(camera).clone, camera)

    expected = compute_eigen_metrics(reader, {0: compute_plane_depth(reader.rig(0).cameras[0])})
    assert benchmarks.compute()[0]["eigen/abs_rel"] == pytest.approx(expected["eigen/abs_rel"], rel=1e-3)


def test_amota_of_perfect_missing_and_switched_tracks():
    def compute_metrics(predicted_tracks):
        metric = AmotaMetric(["car", "bus"])
        for frame, track in enumerate(predicted_tracks):
            predicted = Boxes.empty() if track is None else make_boxes([[frame, 0.5]], track=track)
            metric.update((0, 500_000 * frame), predicted, make_boxes([[frame, 0]], track=0))
        return [metric.compute()[f"tracking/{name}"] for name in ("AMOTA", "AMOTP", "MOTA", "IDS")]

    assert compute_metrics([7, None, 7, 7]) == pytest.approx([1, 0.5, 1, 0])  # the gap is interpolated
    assert compute_metrics([None] * 4) == [0, 2, 0, 0]
    # A switch is no true positive, so the recall is 0.75, which reaches 29 of the 40 levels.
    assert compute_metrics([7, 7, 8, 8]) == pytest.approx([29 / 40, (29 * 0.5 + 11 * 2) / 40, 0.75, 1])
    assert AmotaMetric(["car"]).compute() == {}
