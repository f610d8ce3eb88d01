import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.generated.street import Streets
from scene4d.experiments.clip_prediction import divide_clips
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.store import StoredWindow
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.training_data import TrainingData
from scene4d.io.trajectory import read_trajectory
from tests.compatibility import commands as released
from tests.support import models
from tests.support.in_process import run_command
from tests.support.predictions import run_predict, write_checkpoint
from tests.support.rig_files import convert_camera_key, select_cameras, write_rig

ONE_TIMESTAMP = ("data.val_scenes=1", "data.frames=1")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model") / "last.ckpt")


@pytest.fixture(scope="module")
def geometry_checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model") / "last.ckpt", ("geo",))


@pytest.fixture
def rig(tmp_path):
    return write_rig(tmp_path / "rig", cameras=2)


def get_rig_overrides(root):
    return "data=folder", f"data.root={root}", "data.split=val"


def replace_image(root):
    path = sorted(root.glob("val/drive/images/cam1/*"))[2]
    Image.new("RGB", (64, 48), "blue").save(path)


def change_focal_length(root):
    convert_camera_key(root, "intrinsics", lambda intrinsics: intrinsics * [1.05, 1.05, 1, 1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stored_windows_are_assembled_again_without_the_model(checkpoint, tmp_path, monkeypatch, device):
    first = run_predict(checkpoint, tmp_path / "first", "stream=true", "tracker.min_score=0", f"device={device}")

    assert {name.partition("/")[0] for name in first["metrics"]} >= {"depth", "trajectory", "tracking", "render"}
    assert first["protocol"]["future_frames"] is True
    assert first["protocol"]["assembly"] == "pose_graph_motion"
    assert "subset" not in first["protocol"]
    clip_directory = tmp_path / "first/clips/val-000001"
    names = {path.name for path in clip_directory.iterdir()}
    assert {"gaussians.ply", "occupancy.npz", "points.ply", "actors.json", "depth"} <= names
    stream_files = sorted((clip_directory / "stream").iterdir())
    timestamps = [entry for path in stream_files for entry in json.loads(path.read_text())["timestamps"]]
    assert [entry["frame"] for entry in timestamps] == list(range(6))
    assert timestamps[5]["boxes"]

    monkeypatch.delattr(Foundation4D, "encode")
    fixes = [{"time": time, "position": [5e5, 4e6 + 0.1 * time, 9], "sigma": [1, 1, 3]} for time in (0, 0.2, 0.5)]
    (tmp_path / "factors.json").write_text(json.dumps({"version": 1, "clips": {"val-000001": {"gnss": fixes}}}))
    reuse = f"windows_dir={tmp_path}/first/windows", "clips=val-000001", "export=[]"
    second = run_predict(checkpoint, tmp_path / "second", *reuse, f"factors_file={tmp_path}/factors.json")

    assert second["protocol"]["gnss_origins"] == {"val-000001": [5e5, 4e6, 9]}
    assert second["protocol"]["gnss_fixes"] == 3
    assert second["protocol"]["subset"] == "2 of 4 keyframes"
    heights = read_trajectory(tmp_path / "second/trajectory.txt")[1][:, 2, 3]
    assert np.abs(heights).max() < 0.5  # the origin is now at the camera, not on the road
    with pytest.raises(SystemExit, match="overlap was 2, now 1"):
        run_predict(checkpoint, tmp_path / "third", *reuse, "overlap=1")


@pytest.mark.parametrize(
    ("change_rig", "input_name"), [(replace_image, "images"), (change_focal_length, "calibration")]
)
def test_windows_are_refused_after_their_data_changed(geometry_checkpoint, rig, tmp_path, change_rig, input_name):
    run_predict(geometry_checkpoint, tmp_path / "first", "export=[]", data=get_rig_overrides(rig))
    change_rig(rig)

    with pytest.raises(SystemExit, match=f"the content of {input_name} has changed"):
        reuse = f"windows_dir={tmp_path}/first/windows"
        run_predict(geometry_checkpoint, tmp_path / "second", reuse, data=get_rig_overrides(rig))


def test_windows_are_refused_after_one_weight_changed_and_accepted_after_the_data_moved(
    geometry_checkpoint, rig, tmp_path, monkeypatch
):
    first = run_predict(geometry_checkpoint, tmp_path / "first", "export=[]", data=get_rig_overrides(rig))
    reuse = f"windows_dir={tmp_path}/first/windows", "export=[]"
    monkeypatch.delattr(Foundation4D, "encode")

    moved_rig = shutil.move(rig, tmp_path / "moved")
    second = run_predict(geometry_checkpoint, tmp_path / "second", *reuse, data=get_rig_overrides(moved_rig))
    assert second["metrics"] == first["metrics"]

    stored = torch.load(geometry_checkpoint, weights_only=True)
    stored["state_dict"]["model.poses.motion.weight"][-1, -1] += 1
    torch.save(stored, tmp_path / "changed.ckpt")
    with pytest.raises(SystemExit, match="the content of weights has changed"):
        run_predict(tmp_path / "changed.ckpt", tmp_path / "third", *reuse, data=get_rig_overrides(moved_rig))


@pytest.mark.parametrize(
    ("tensor_name", "message"), [("colours", "The images changed"), ("intrinsics", "The calibration changed")]
)
def test_windows_without_fingerprints_are_compared_with_the_data(tmp_path, monkeypatch, tensor_name, message):
    with tarfile.open(released.ARCHIVE) as archive:
        members = [member for member in archive if member.name.startswith(("every_head", "prediction/windows"))]
        archive.extractall(tmp_path, members, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(released.DIRECTORY / "user_config")
    monkeypatch.setenv("PYTHONPATH", "")
    window = StoredWindow(tmp_path / "prediction/windows/val-000000/000001.safetensors")
    tensors = {name: window.read(name) for name in window.names}
    tensors[tensor_name] = tensors[tensor_name] + 9  # as if predicted from other data
    StoredWindow.write(window.path, tensors, window.metadata)

    with pytest.raises(SystemExit, match=message):
        released.run_command(*released.PREDICT, "windows_dir=prediction/windows", "out=new")


def test_run_resumes_after_a_corrupt_image_is_repaired(geometry_checkpoint, rig, tmp_path):
    shutil.copytree(rig / "val/drive", rig / "val/later")
    image_path = sorted(rig.glob("val/later/images/cam1/*"))[2]
    image = image_path.read_bytes()
    image_path.write_bytes(image[:100])
    with pytest.raises(SystemExit, match=image_path.name):
        run_predict(geometry_checkpoint, tmp_path / "run", data=get_rig_overrides(rig))
    first_clip = tmp_path / "run/clips/val%2Fdrive/clip.safetensors"
    modification_time = first_clip.stat().st_mtime_ns

    image_path.write_bytes(image)
    result = run_predict(geometry_checkpoint, tmp_path / "run", data=get_rig_overrides(rig))

    assert result["metrics"]["clips/count"] == 2
    assert first_clip.stat().st_mtime_ns == modification_time


def test_deleted_export_and_windows_are_written_again(geometry_checkpoint, tmp_path):
    run_predict(geometry_checkpoint, tmp_path, data=ONE_TIMESTAMP)
    points = (tmp_path / "points.ply").read_bytes()
    (tmp_path / "points.ply").unlink()

    run_predict(geometry_checkpoint, tmp_path, data=ONE_TIMESTAMP)

    assert (tmp_path / "points.ply").read_bytes() == points
    shutil.rmtree(tmp_path / "windows")
    run_predict(geometry_checkpoint, tmp_path, data=ONE_TIMESTAMP)
    assert len(PredictedClip.open(tmp_path)) == 1


def test_run_directory_is_refused_as_windows_directory(geometry_checkpoint, tmp_path):
    run_predict(geometry_checkpoint, tmp_path / "first", "export=[]", data=ONE_TIMESTAMP)
    record = (tmp_path / "first/provenance.json").read_text()

    with pytest.raises(SystemExit, match=r"Did you mean .*first/windows"):
        run_predict(geometry_checkpoint, tmp_path / "second", f"windows_dir={tmp_path}/first", data=ONE_TIMESTAMP)

    assert (tmp_path / "first/provenance.json").read_text() == record


def test_users_file_with_the_name_of_an_export_is_not_overwritten(geometry_checkpoint, tmp_path):
    (tmp_path / "points.ply").write_text("a scan")
    with pytest.raises(SystemExit, match=r"points\.ply"):
        run_predict(geometry_checkpoint, tmp_path, data=ONE_TIMESTAMP)
    assert (tmp_path / "points.ply").read_text() == "a scan"


def test_camera_order_does_not_change_the_result_and_training_clips_are_recorded(rig, tmp_path):
    training_data = TrainingData().add_sources([RigFolder(rig, "val")])
    checkpoint = write_checkpoint(tmp_path / "last.ckpt", ("geo",), training_data)
    expected = run_predict(checkpoint, tmp_path / "expected", data=get_rig_overrides(rig))

    select_cameras(rig, ["cam1", "cam0"])
    actual = run_predict(checkpoint, tmp_path / "actual", data=get_rig_overrides(rig))

    assert actual["metrics"] == expected["metrics"]
    for name in ("trajectory.txt", "cameras/cam1.txt", "depth/cam1/000002.png"):
        assert (tmp_path / "actual" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
    assert "training frames" in actual["protocol"]["trained_on"]


def test_occupancy_lies_in_the_checkpoints_grid_frame_although_the_data_has_none(rig, tmp_path):
    vehicle_from_lidar = np.array([[0, 1, 0, 0.8], [-1, 0, 0, 0], [0, 0, 1, 1.84], [0, 0, 0, 1]])
    training_data = TrainingData(vehicle_from_grid=vehicle_from_lidar.tolist())
    checkpoint = write_checkpoint(tmp_path / "last.ckpt", ("occ",), training_data)
    overrides = "poses=reference", "stride=9", "export=[occupancy,occupancy_frames]"

    run_predict(checkpoint, tmp_path / "run", *overrides, data=get_rig_overrides(rig))

    fused = np.load(tmp_path / "run/occupancy.npz")
    frame_labels = np.load(tmp_path / "run/occupancy/000000.npz")["label"]
    centres = models.SPEC.grid.compute_centres().numpy() @ vehicle_from_lidar[:3, :3].T + vehicle_from_lidar[:3, 3]
    voxel_indices = tuple(np.moveaxis((centres - fused["origin"]) // fused["voxel_size"], -1, 0).astype(int))
    assert fused["label"].shape == (18, 22, 12)
    np.testing.assert_allclose(fused["origin"], [-2.8, -4.4, 1.24], atol=1e-4)
    assert np.array_equal(fused["label"][voxel_indices], frame_labels)


def test_levelled_poses_are_recorded_in_the_protocol(geometry_checkpoint, rig, tmp_path):
    label_overrides = "segmenter=null", "size=[28,56]", "grid=null", "checks=0"
    run_command("label", *get_rig_overrides(rig), *label_overrides, out=tmp_path / "labels")
    overrides = f"data.labels_dir={tmp_path}/labels", "++data.levelled=true", "export=[]"

    result = run_predict(geometry_checkpoint, tmp_path / "run", *overrides, data=get_rig_overrides(rig))

    assert result["protocol"]["levelled"] is True


def test_rig_with_inverted_extrinsics_is_refused(geometry_checkpoint, rig, tmp_path):
    convert_camera_key(rig, "vehicle_from_camera", np.linalg.inv)
    with pytest.raises(SystemExit, match="vehicle_from_camera"):
        run_predict(geometry_checkpoint, tmp_path / "run", data=get_rig_overrides(rig))
    assert not (tmp_path / "run/windows").exists()


def test_colmap_export_of_a_distorted_rig_has_centred_pinholes_and_unique_base_names(
    geometry_checkpoint, rig, tmp_path
):
    assert "distortion" in yaml.safe_load((rig / "rig.yaml").read_text())["cameras"]["cam0"]

    run_predict(geometry_checkpoint, tmp_path / "run", "assembly=stitch", "export=colmap", data=get_rig_overrides(rig))

    cameras = [line.split() for line in (tmp_path / "run/colmap/sparse/0/cameras.txt").read_text().splitlines()]
    assert [(camera[1:4], camera[6:]) for camera in cameras] == [(["PINHOLE", "64", "48"], ["32.0", "24.0"])] * 2
    assert float(cameras[0][4]) < float(cameras[1][4]) == 50  # barrel distortion holds a wider view
    names = [line.split()[9] for line in (tmp_path / "run/colmap/sparse/0/images.txt").read_text().splitlines()[::2]]
    assert sorted(names) == sorted(path.name for path in (tmp_path / "run/colmap/images").iterdir())
    assert len(set(names)) == 8


def test_clip_of_one_timestamp_gets_every_export(checkpoint, tmp_path):
    run_predict(checkpoint, tmp_path, "export=[usual,colmap,ncore,video]", data=ONE_TIMESTAMP)
    assert len(read_trajectory(tmp_path / "trajectory.txt")[0]) == 1
    assert (tmp_path / "render.mp4").stat().st_size > 0


def test_detector_needs_reference_poses_and_protocol_names_the_assembly_that_ran(tmp_path):
    detector = write_checkpoint(tmp_path / "detector.ckpt", ("det",))
    with pytest.raises(SystemExit, match="Set poses=reference"):
        run_predict(detector, tmp_path / "run")

    result = run_predict(
        detector, tmp_path / "run", "poses=reference", "clips=0", "assembly=stitch", "motion_weight=30"
    )

    assert "tracking/HOTA" in result["metrics"]
    assert "trajectory/ate_cm" not in result["metrics"]
    assert (result["protocol"]["assembly"], result["protocol"]["motion_weight"]) == ("pose_graph", None)
    expected_poses = Streets("val", val_scenes=2, frames=6).load(0, range(6), (2, 2), ()).world_from_camera[:, 0]
    np.testing.assert_allclose(read_trajectory(tmp_path / "run/trajectory.txt")[1], expected_poses, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("overlap=4", "0 < overlap < window"),
        ("assembly=pgo", "assembly must be .*pose_graph"),
        ("export=[colmp]", "Unknown export.*Did you mean colmap"),
        ("clips=[7]", "Unknown clip"),
        ("clips=[]", "clips"),
        ("export=[video] render.cameras=[top]", "Unknown camera"),
        ("export=[video] render.shift=[1]", r"render\.shift"),
        ("render.fps=30", r"render\.fps.*without export=\[video\]"),
        ("export_size=[90,160]", r"export_size.*without export=\[colmap\]"),
        ("poses=reference rig=predicted", "rig.*poses=reference"),
        ("assembly=stitch factors_file=a.json", "factors_file needs assembly=pose_graph"),
        ("device=gpu", "gpu"),
        ("image_size=[30,56]", r"error: image_size must be \[height,width\] in multiples of 28"),
        ("causal=true", "overlap has no effect with causal=true"),
    ],
)
def test_invalid_setting_is_named_before_any_work(checkpoint, tmp_path, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_predict(checkpoint, tmp_path, *overrides.split())
    assert not (tmp_path / "windows").exists()


@pytest.mark.parametrize("override", ["tracker=greedy", "render.sources=2"])
def test_setting_of_a_head_that_the_checkpoint_lacks_is_refused(geometry_checkpoint, tmp_path, override):
    with pytest.raises(SystemExit, match="has no effect with a checkpoint that lacks"):
        run_predict(geometry_checkpoint, tmp_path / "run", override)


def test_bundle_adjustment_is_recorded_in_the_protocol(geometry_checkpoint, tmp_path):
    result = run_predict(geometry_checkpoint, tmp_path / "run", "bundle_adjustment=true", "clips=0", "export=[]")
    assert result["protocol"]["bundle_adjustment"] is True
    assert np.isfinite(result["metrics"]["trajectory/ate_cm"])


def test_two_devices_give_the_files_and_metrics_of_one(checkpoint, tmp_path):
    data = "data.val_scenes=3", "data.frames=3", "tracker.min_score=0", "image_size=[28,28]"
    expected = run_predict(checkpoint, tmp_path / "one", data=data)

    actual = run_predict(checkpoint, tmp_path / "two", "device=[cpu,cpu]", data=data)

    assert actual["protocol"] == expected["protocol"]
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=1e-3, abs=1e-4)
    file_names = [{path.relative_to(root) for path in root.rglob("*")} for root in (tmp_path / "one", tmp_path / "two")]
    assert file_names[0] == file_names[1]
    assert Image.open(tmp_path / "two/clips/val-000002/depth/front/000002.png").size == (14, 14)


def test_clips_are_divided_by_their_window_counts():
    assert divide_clips({0: 5, 3: 1, 4: 2, 7: 3, 8: 1}, 2) == [[0, 8], [3, 4, 7]]


def test_causal_results_do_not_change_with_later_frames_or_on_resuming(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("scene4d.f4d.clips.window.CAUSAL_CHUNK_LENGTH", 2)
    settings = f"checkpoint={checkpoint}", "causal=true", "window=3", "device=cpu", "export=[]", "score=false"
    settings += "tracker.min_score=0", "data.val_scenes=1", "data.frames=7"
    result = run_command("predict", *settings, out=tmp_path / "first")
    load = Streets.load

    def load_with_other_images_from_frame_5(*arguments):
        sample = load(*arguments)
        sample.images[sample.frames >= 5] //= 2
        return sample

    monkeypatch.setattr(Streets, "load", load_with_other_images_from_frame_5)
    shutil.copytree(tmp_path / "first/windows", tmp_path / "windows", ignore=shutil.ignore_patterns("00000[12].*"))
    run_command("predict", *settings, f"windows_dir={tmp_path}/windows", out=tmp_path / "second")

    assert (result["protocol"]["future_frames"], result["protocol"]["causal"]) == (False, True)
    assert not any(name.startswith("render") for name in result["metrics"])
    first, second = (PredictedClip.open(tmp_path / name) for name in ("first", "second"))
    torch.testing.assert_close(vars(first.timeline[:5]), vars(second.timeline[:5]), atol=1e-4, rtol=0)
    for index in range(5):
        torch.testing.assert_close(
            first.read_depth_maps(index).depth, second.read_depth_maps(index).depth, atol=0, rtol=2e-3
        )
        first_centres, second_centres = (clip.tracks[index].centre.sort(0).values for clip in (first, second))
        torch.testing.assert_close(first_centres, second_centres, atol=1e-3, rtol=0)
    assert not torch.equal(first.timeline.world_from_camera[5], second.timeline.world_from_camera[5])


def test_causal_eval_at_another_image_size_scores_what_causal_predict_does(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("scene4d.experiments.commands.eval.CAUSAL_CHUNK_LENGTH", 2)
    settings = f"checkpoint={checkpoint}", "causal=true", "image_size=[28,28]", "data.val_scenes=1", "data.frames=16"
    predict_settings = "window=3", "frames=keyframes", "device=cpu", "export=[]"
    expected = run_command("predict", *settings, *predict_settings, out=tmp_path / "predict")["metrics"]

    result = run_command("eval", *settings, "validation.window=3", "trainer.accelerator=cpu", out=tmp_path / "eval")

    expected_protocol = {"future_frames": False, "causal": True, "window": 3, "image_size": [28, 28], "samples": 6}
    assert {key: result["protocol"][key] for key in expected_protocol} == expected_protocol
    for name in ("depth/abs_rel", "trajectory/ate_unaligned_cm", "detection/mAP"):
        assert result["metrics"][name] == pytest.approx(expected[name], rel=1e-3)
    assert "render/psnr/after" in result["metrics"]
    assert "render/psnr/inside" not in result["metrics"]
