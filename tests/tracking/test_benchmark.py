import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.box_data import (
    compute_devkit_metrics,
    compute_devkit_tracking_metrics,
    make_devkit_evaluation,
    make_devkit_tracking_evaluation,
)
from benchmarks.score_data import perturb_tracks
from scene4d.datamodules.driving.camera_order import SourceWrapper
from scene4d.datamodules.driving.nuscenes.classes import ATTRIBUTES, BOX_CLASSES
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.generated.street import Streets
from scene4d.geometry.boxes import Boxes
from scene4d.io.submission import read_submission
from scene4d.tracking.annotations import map_tokens_to_keyframes
from scene4d.tracking.benchmark import BoxBenchmark, match_submission, score_predictions
from scene4d.tracking.tracker import MultiObjectTracker
from scene4d.utils.errors import UserError
from tests.support.in_process import run_command


@pytest.fixture(scope="module")
def root(real_data):
    return real_data / "driving/nuscenes_mini_val"


def compute_submission_metrics(root, results, subset=False):
    source = NuScenes(root, "mini_val")
    submission = read_submission(results, source.spec)
    benchmark, boxes = match_submission(submission, source, subset)
    return benchmark.compute_metrics(submission.kind, boxes)


def assert_metrics_equal_devkit(root, results, output_directory):
    """Return our metrics."""
    expected = compute_devkit_metrics(make_devkit_evaluation(root, results, output_directory))
    actual = compute_submission_metrics(root, results)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    return actual


def run_on_mini_val(command, root, results, output_directory):
    return run_command(command, f"data.root={root}", "data.split=mini_val", f"results={results}", out=output_directory)


def perturb_detections(content, rng, score_digits):
    for token, all_boxes in content["results"].items():
        boxes = [box for box in all_boxes if rng.random() < 0.4]
        content["results"][token] = boxes
        for box in boxes:
            box["translation"] = rng.normal(box["translation"], 0.3).tolist()
            box["velocity"] = rng.normal(size=2).tolist() if rng.random() < 0.9 else [np.nan] * 2
            box["rotation"] = rng.normal(box["rotation"], 0.2).tolist()  # tilted, and not of unit length
            box["detection_score"] = round(rng.random(), score_digits)
            box["attribute_name"] = rng.choice(["", *ATTRIBUTES])
            box["detection_name"] = rng.choice(BOX_CLASSES) if rng.random() < 0.1 else box["detection_name"]


def add_racks_and_barriers(table_directory, rng, first_instance):
    """The real tables have neither, so some bicycles get a rack, and every second cone becomes a barrier."""
    table_names = ("category", "instance", "sample_annotation")
    tables = {name: json.loads((table_directory / f"{name}.json").read_text()) for name in table_names}
    categories = {row["name"]: row["token"] for row in tables["category"]}
    instances = tables["instance"]
    bicycles = {row["token"] for row in instances if row["category_token"] == categories["vehicle.bicycle"]}
    for row in instances[first_instance::2]:
        if row["category_token"] == categories["movable_object.trafficcone"]:
            row["category_token"] = categories["movable_object.barrier"]
    instances.append(instances[0] | {"token": "rack", "category_token": categories["static_object.bicycle_rack"]})
    for row in [row for row in tables["sample_annotation"] if row["instance_token"] in bicycles][::5]:
        rotation = np.roll(Rotation.from_rotvec(rng.normal(size=3) * [0.1, 0.1, 2]).as_quat(), 1).tolist()
        rack = {"token": f"r{row['token'][1:]}", "instance_token": "rack", "size": [1, 5, 2], "rotation": rotation}
        tables["sample_annotation"].append(row | rack | {"prev": "", "next": ""})
    for name, rows in tables.items():
        (table_directory / f"{name}.json").write_text(json.dumps(rows))


def test_score_gives_stored_devkit_metrics_and_figures(root, tmp_path):
    metrics = run_on_mini_val("score", root, root / "detections.json", tmp_path)["metrics"]

    devkit = json.loads((root / "devkit_metrics.json").read_text())
    names = ("mAP", "NDS", "mATE", "mASE", "mAOE", "mAVE", "mAAE")
    expected = [devkit["mean_ap"], devkit["nd_score"], *devkit["tp_errors"].values()]
    assert [metrics[f"detection/{name}"] for name in names] == pytest.approx(expected, abs=1e-9)
    assert (tmp_path / "report.html").read_text().count("<img") == 2  # a top view of each scene, which has no images


@pytest.mark.parametrize(("seed", "score_digits"), [(0, 1), (1, 6)], ids=["tied scores", "distinct scores"])
def test_perturbed_detections_and_tables_score_as_in_devkit(root, tmp_path, seed, score_digits):
    rng = np.random.default_rng(seed)
    content = json.loads((root / "detections.json").read_text())
    perturb_detections(content, rng, score_digits)
    results = tmp_path / "perturbed.json"
    results.write_text(json.dumps(content).replace("traffic_cone", "barrier", 150))
    shutil.copytree(root / "v1.0-mini", tmp_path / "v1.0-mini", copy_function=shutil.copyfile)
    (tmp_path / "maps").symlink_to(root / "maps")
    add_racks_and_barriers(tmp_path / "v1.0-mini", rng, first_instance=seed)

    assert assert_metrics_equal_devkit(tmp_path, results, tmp_path)["detection/AP/barrier"] > 0


def write_perturbed_tracks(root, path, seed, score_digits):
    source = NuScenes(root, "mini_val")
    benchmark = BoxBenchmark(source, map_tokens_to_keyframes(source).values())
    benchmark.write_submission(path, "tracking", perturb_tracks(benchmark.keyframes, seed, score_digits))
    return path


def test_amota_with_tied_scores_equals_the_devkits(real_data, tmp_path):
    root = real_data / "driving/nuscenes"
    results = write_perturbed_tracks(root, tmp_path / "tracks.json", seed=0, score_digits=1)

    actual = compute_submission_metrics(root, results)

    expected = compute_devkit_tracking_metrics(make_devkit_tracking_evaluation(root, results, tmp_path))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert expected["tracking/IDS"] > 10


def test_amota_of_a_split_equals_the_devkits_recorded_result(root, tmp_path):
    """The devkit takes 40 s on this file."""
    results = write_perturbed_tracks(root, tmp_path / "tracks.json", seed=1, score_digits=6)

    actual = compute_submission_metrics(root, results)

    expected = json.loads((Path(__file__).parents[1] / "metrics/official_scores.json").read_text())["amota"]
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_ground_truth_in_vehicle_frame_becomes_perfect_submission(real_data, tmp_path):
    root = real_data / "driving/nuscenes"
    source = NuScenes(root, "mini_val")
    predicted = {(0, frame): source.boxes(0, frame).pad(600) for frame in range(11)}

    metrics, protocol = score_predictions(predicted, source, tmp_path)

    assert assert_metrics_equal_devkit(root, tmp_path / "detections.json", tmp_path) == pytest.approx(metrics, abs=1e-6)
    assert metrics["detection/mAP_present"] > 0.999
    assert "box_subset" not in protocol
    assert score_predictions(predicted, SourceWrapper(source, source.camera_names[::-1]))[1] == protocol
    del predicted[0, 0]
    assert "10 of 11" in score_predictions(predicted, source)[1]["box_subset"]


def test_submission_must_cover_split_unless_subset_is_set(root, real_data):
    results = root / "detections.json"
    partial_root = real_data / "driving/nuscenes"
    with pytest.raises(UserError, match=r"lacks 0 of the split's 11 samples and has 70 others.*subset=true"):
        compute_submission_metrics(partial_root, results)
    assert compute_submission_metrics(partial_root, results, subset=True)["detection/mAP"] > 0.05


def test_more_boxes_than_nuscenes_allows_are_refused(root, tmp_path):
    content = json.loads((root / "detections.json").read_text())
    token, boxes = next(iter(content["results"].items()))
    content["results"][token] = [boxes[0]] * 501
    (tmp_path / "crowded.json").write_text(json.dumps(content))

    with pytest.raises(SystemExit, match=f"{token} has 501 boxes"):
        run_on_mini_val("score", root, tmp_path / "crowded.json", tmp_path / "run")


def test_other_datasets_are_scored_and_tracked_by_their_own_classes(tmp_path):
    source = Streets("val", val_scenes=1, frames=12)
    boxes = source.load(0, range(12), (2, 2), ["boxes"]).boxes
    metrics, _ = score_predictions({(0, frame): boxes[frame] for frame in range(12)}, source, tmp_path)
    overrides = "data=street", "data.val_scenes=1", "data.frames=12", "tracker.min_boxes=1"

    tracked = run_command("track", *overrides, f"results={tmp_path}/detections.json", out=tmp_path / "track")

    assert metrics["detection/NDS_present"] > 0.999
    assert tracked["metrics"]["tracking/HOTA"] > 0.9
    tokens = list(read_submission(tmp_path / "track/tracks.json", source.spec).boxes)
    assert tokens == [f"val-000000/{frame}" for frame in (0, 2, 4, 6)]
    assert score_predictions({(0, 0): Boxes.empty()}, source)[0]["detection/mAP"] == 0


def test_full_tracker_beats_greedy_matching_on_each_real_scene(root):
    source = NuScenes(root, "mini_val")
    benchmark, detections = match_submission(read_submission(root / "detections.json", source.spec), source)
    greedy_tracker = MultiObjectTracker(kalman=False, hungarian=False, reconnect=False, interpolate=False, smooth=False)
    for keys in benchmark.group_keys_by_clip().values():
        scene = BoxBenchmark(source, keys)
        full = scene.compute_metrics("tracking", scene.track_detections(detections, MultiObjectTracker()))
        greedy = scene.compute_metrics("tracking", scene.track_detections(detections, greedy_tracker))
        assert full["tracking/HOTA"] > greedy["tracking/HOTA"] + 0.02


def test_track_writes_what_score_and_devkit_read(root, tmp_path):
    metrics = run_on_mini_val("track", root, root / "detections.json", tmp_path / "track")["metrics"]

    tracks = tmp_path / "track/tracks.json"
    assert compute_submission_metrics(root, tracks)["tracking/HOTA"] == pytest.approx(metrics["tracking/HOTA"])
    evaluation = make_devkit_tracking_evaluation(root, tracks, tmp_path)
    assert sum(len(boxes) for scene in evaluation.tracks_pred.values() for boxes in scene.values()) > 3000
    with pytest.raises(SystemExit, match="already holds tracks"):
        run_on_mini_val("track", root, tracks, tmp_path / "again")
