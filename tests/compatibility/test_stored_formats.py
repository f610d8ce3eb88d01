"""What ccd6fef stored opens whole, resumes and gives the same results. Uses only commands and documented names."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from PIL import Image

from scene4d.f4d.checkpoints import load_model
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.cameras import Camera
from scene4d.io.ply import read_ply
from scene4d.io.trajectory import read_trajectory, write_trajectory
from tests.compatibility import commands
from tests.compatibility.commands import read_json, read_metrics, run_command

MAPS = {"closed_set_map": commands.CLOSED_SET_MAP, "open_vocabulary_map": commands.OPEN_VOCABULARY_MAP}


def assert_same_metrics(actual, expected, prefixes=""):
    """Later releases may add metrics. The tolerance covers a few pixels or voxels that rounding moves."""
    expected = {name: value for name, value in expected.items() if name.startswith(prefixes)}
    assert expected
    assert {name: actual.get(name) for name in expected} == pytest.approx(expected, rel=5e-3, abs=2e-3)


def compute_agreement(first, second):
    assert first.shape == second.shape
    return (first == second).mean()


def read_image(path):
    with Image.open(path) as image:
        return np.array(image)


def read_table(directory):
    rows = csv.DictReader(Path(directory, "table.csv").read_text(encoding="utf-8").splitlines())
    return [(row["metric"], float(row["mean"]), float(row["spread"]), row["status"]) for row in rows]


def test_checkpoint_loads_every_tensor(fixtures):
    stored = torch.load("every_head.ckpt", weights_only=True)["state_dict"]
    expected = {name.removeprefix("model."): tensor for name, tensor in stored.items() if name.startswith("model.")}

    model = load_model("every_head.ckpt")

    assert model.architecture.image_size == (28, 56)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_checkpoint_gives_same_metrics(fixtures):
    run_command(*commands.EVALUATE, "out=new")
    assert_same_metrics(read_metrics("new"), read_metrics("evaluation"))


def test_half_trained_run_resumes_to_result_of_uninterrupted_run(fixtures):
    expected = read_json("expected/uninterrupted.json")
    assert len(commands.read_loss_curves("half_trained")["loss/total"]) == 2

    run_command(*commands.HALF_TRAINED, "out=half_trained")

    curves = commands.read_loss_curves("half_trained")  # a restart from step 0 would give six values, not four
    for term, values in expected["curves"].items():
        np.testing.assert_allclose(curves[term], values, rtol=1e-3, atol=1e-6, err_msg=term)
    assert_same_metrics(read_metrics("half_trained"), expected["metrics"])
    assert Path("half_trained/done").exists()


def test_sweep_gives_same_table_and_takes_another_seed(fixtures):
    columns = "metrics=[depth/abs_rel,trajectory/ate_cm]"
    run_command("table", "sweep=sweep", columns, "out=same_table")
    assert read_table("same_table") == read_table("table")
    finished = {path: path.stat().st_mtime_ns for path in Path("sweep").glob("*/metrics.json")}
    assert len(finished) == 2

    run_command(*commands.SWEEP, "seed=0,1,2", "out=sweep")
    run_command("table", "sweep=sweep", columns, "out=longer_table")

    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    depth_row, _ = read_table("longer_table")  # one row for each metric: the new seed joins the old ones
    mean = np.mean([read_metrics(f"sweep/seed={seed}")["depth/abs_rel"] for seed in range(3)])
    assert depth_row[1] == pytest.approx(mean)


def test_clip_opens_and_renders_same_image(fixtures):
    clip = PredictedClip.open("prediction")
    camera = Camera.pinhole(20, 20, 15.5, 8.5, 32, 18)[None]

    image = GaussianScene(clip).render(0.45, camera, clip.camera_at(0, 0.45)[None])

    np.testing.assert_allclose(image.cpu(), np.load("expected/render.npy"), atol=5e-3)
    times, poses = read_trajectory(Path("prediction/trajectory.txt"))
    np.testing.assert_allclose([clip.camera_at(0, time - times[0]).numpy() for time in times], poses, atol=1e-5)


@pytest.mark.parametrize("mode", ["windows_dir", "resume"])
def test_stored_windows_give_same_clip(fixtures, mode):
    stored_windows = {path: path.read_bytes() for path in Path("prediction/windows").glob("*/*.safetensors")}
    shutil.copytree("prediction", "released")
    if mode == "resume":
        output = Path("prediction")
        for name in ("done", "metrics.json", "clip.safetensors", "points.ply", "gaussians.ply", "actors.json"):
            (output / name).unlink()
        run_command(*commands.PREDICT, "stream=true", "out=prediction")
    else:
        output = Path("new")
        run_command(*commands.PREDICT, "windows_dir=prediction/windows", "out=new")

    assert {path: path.read_bytes() for path in stored_windows} == stored_windows
    assert_same_metrics(read_metrics(output), read_metrics("released"))
    np.testing.assert_allclose(np.loadtxt(output / "trajectory.txt"), np.loadtxt("released/trajectory.txt"), atol=1e-5)
    expected_tensors = safetensors.torch.load_file("released/clip.safetensors")
    tensors = safetensors.torch.load_file(output / "clip.safetensors")
    torch.testing.assert_close({name: tensors[name] for name in expected_tensors}, expected_tensors, atol=1e-4, rtol=0)
    for path in Path("released/depth").glob("*/*.png"):
        assert compute_agreement(read_image(output / path.relative_to("released")), read_image(path)) == 1
    with np.load(output / "occupancy.npz") as actual, np.load("released/occupancy.npz") as expected:
        assert compute_agreement(actual["label"], expected["label"]) > 0.999
    actual, expected = (read_ply(directory / "gaussians.ply") for directory in (output, Path("released")))
    for name in ("means", "scales", "opacities", "colours"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), atol=1e-3, rtol=1e-4)


def test_checkpoint_predicts_same_clip(fixtures):
    run_command(*commands.PREDICT, "out=new")
    assert_same_metrics(read_metrics("new"), read_metrics("prediction"), ("depth", "trajectory", "occupancy", "render"))


@pytest.mark.parametrize("name", ["detections", "tracks"])
def test_submission_gives_same_metrics(fixtures, name):
    run_command("score", *commands.SMALL_STREET, f"results=prediction/{name}.json", "out=new")
    assert_same_metrics(read_metrics("new"), read_json(f"expected/{name}.json"))


def test_trajectory_survives_round_trip(fixtures):
    write_trajectory(Path("copy.txt"), *read_trajectory(Path("closed_set_map/trajectory.txt")))
    np.testing.assert_allclose(np.loadtxt("copy.txt"), np.loadtxt("closed_set_map/trajectory.txt"), atol=1e-6)


def test_interrupted_labelling_of_rig_resumes_to_same_labels(fixtures):
    shutil.copytree("labels", "released")
    for path in [Path("labels/done"), *Path("labels/clips").rglob("*.*")]:
        path.unlink()

    run_command(*commands.LABEL, "out=labels")

    released_files = sorted(Path("released/clips").rglob("*.*.*"))
    assert len(released_files) == 15  # depth, semantics and occupancy of five frames
    for released in released_files:
        path = "labels" / released.relative_to("released")
        if path.suffix == ".png":
            assert np.isclose(read_image(path).astype(int), read_image(released).astype(int), rtol=2e-3).mean() > 0.99
        else:
            with np.load(path) as actual, np.load(released) as expected:
                assert compute_agreement(actual["state"], expected["state"]) > 0.99
                assert compute_agreement(actual["label"], expected["label"]) > 0.99


@pytest.mark.parametrize("name", MAPS)
def test_map_keeps_every_tensor_when_saved_again(fixtures, name):
    save_map(Path("copy.safetensors"), load_map(f"{name}/map.safetensors"))

    expected = safetensors.torch.load_file(f"{name}/map.safetensors")
    actual = safetensors.torch.load_file("copy.safetensors")
    torch.testing.assert_close({key: actual[key] for key in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", MAPS)
def test_map_gives_same_occupancy(fixtures, name):
    scene_map = load_map(f"{name}/map.safetensors")
    with np.load(f"{name}/occupancy.npz") as expected:
        occupancy = project(scene_map, grid_around(scene_map.extent(), 0.08), expected["names"][1:].tolist())

        assert compute_agreement(occupancy.state, expected["state"]) > 0.99
        occupied = expected["state"] == 2
        assert compute_agreement(occupancy.label[occupied], expected["label"][occupied]) > 0.97


def test_map_gives_same_instances(fixtures):
    run_command("query", "map=closed_set_map", "text=sofa", "device=cpu", "out=new")

    expected = read_json("query/instances.json")["instances"]
    actual = read_json("new/instances.json")["instances"]
    assert len(actual) == len(expected) > 0
    for key in ("position", "extent", "score"):
        np.testing.assert_allclose([row[key] for row in actual], [row[key] for row in expected], atol=0.02)


def test_map_gives_same_nav2_map(fixtures):
    run_command("nav2", "map=closed_set_map", "out=new")

    assert compute_agreement(read_image("new/nav2.pgm"), read_image("closed_set_map/nav2.pgm")) > 0.98
    actual, expected = (yaml.safe_load(Path(name, "nav2.yaml").read_text()) for name in ("new", "closed_set_map"))
    assert actual["resolution"] == expected["resolution"]
    np.testing.assert_allclose(actual["origin"], expected["origin"], atol=0.02)
    np.testing.assert_allclose(actual["scene4d"]["map_from_world"], expected["scene4d"]["map_from_world"], atol=0.02)


@pytest.mark.parametrize("name", MAPS)
def test_map_can_be_continued(fixtures, name):
    arguments = [argument for argument in MAPS[name] if not argument.startswith("semantics")]
    run_command(*arguments, "semantics=none", f"map={name}", "out=new")

    for key in ("map/gaussians", "map/occupied_voxels"):  # the same walk again adds and removes next to nothing
        assert read_metrics("new")[key] == pytest.approx(read_metrics(name)[key], rel=0.1)


def test_finished_map_run_is_accepted_by_its_own_command(fixtures):
    expected = read_metrics("closed_set_map")
    run_command(*commands.CLOSED_SET_MAP, "out=closed_set_map")
    assert read_metrics("closed_set_map")["map/gaussians"] == pytest.approx(expected["map/gaussians"], rel=0.1)
