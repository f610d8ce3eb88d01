import json
import shutil
import signal
import sys

import numpy as np
import PIL.Image
import pytest

from scene4d.cli import main
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc import Mapper
from scene4d.freeocc.storage import load_map
from scene4d.io.ply import read_ply
from scene4d.io.trajectory import read_trajectory, write_trajectory
from tests.support.commands import read_metrics, start_process, wait_for_exit
from tests.support.in_process import get_error_message, run_command
from tests.support.recordings import get_walk, map_poses, write_sequence_directory
from tests.support.rooms import get_small_room, write_sequence

QUICK_OVERRIDES = ["slam=given", "mapper.update.steps=0", "device=cpu"]
KILL_AT_FRAME_5 = """
import os, signal, sys
from scene4d.cli import main
from scene4d.freeocc import Mapper

add = Mapper.add
Mapper.add = lambda self, frame: os.kill(os.getpid(), signal.SIGKILL) if frame.index == 5 else add(self, frame)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    return write_sequence(tmp_path_factory.mktemp("input") / "salle à manger", list(get_small_room())[:6])


@pytest.fixture(scope="module")
def run_directory(sequence, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    semantics = ["semantics=labels", f"semantics.labels_dir={sequence}/labels"]
    run_command("map", f"input={sequence}", *QUICK_OVERRIDES, *semantics, out=directory)
    return directory


@pytest.fixture(scope="module")
def walk_command(tmp_path_factory):
    directory = write_sequence_directory(tmp_path_factory.mktemp("walk"), get_walk()[:8])
    return ["map", f"input={directory}", *QUICK_OVERRIDES, "semantics=none"]


@pytest.fixture(scope="module")
def uninterrupted_directory(walk_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_command(*walk_command, out=directory)
    return directory


class FrameSpy:
    """Lists the frames that `Mapper.add` gets, and raises `signal_number` once, at the frame `signal_index`."""

    def __init__(self, monkeypatch):
        self.indices = []
        self.signal_index = None
        self.signal_number = signal.SIGTERM
        original_add = Mapper.add

        def add(mapper, frame):
            self.indices.append(frame.index)
            if frame.index == self.signal_index:
                self.signal_index = None
                signal.raise_signal(self.signal_number)
            original_add(mapper, frame)

        monkeypatch.setattr(Mapper, "add", add)


def count_saved_poses(directory):
    return len(read_trajectory(directory / "trajectory.txt")[0])


def assert_same_result(actual_directory, expected_directory):
    assert (actual_directory / "trajectory.txt").read_text() == (expected_directory / "trajectory.txt").read_text()
    with (
        np.load(actual_directory / "occupancy.npz") as actual,
        np.load(expected_directory / "occupancy.npz") as expected,
    ):
        np.testing.assert_array_equal(actual["state"], expected["state"])
    assert not (actual_directory / "snapshot.safetensors").exists()


def test_map_writes_the_documented_files(run_directory):
    with np.load(run_directory / "occupancy.npz") as stored:
        assert stored["state"].dtype == np.uint8
        floor_voxels = np.argwhere(stored["names"][stored["label"]] == "floor")
        heights = stored["origin"][2] + (floor_voxels[:, 2] + 0.5) * stored["voxel_size"]
    floor_height = get_small_room().scene[0, 2] + get_small_room().scene[0, 5]
    assert np.abs(heights - floor_height).max() < 0.13

    times, poses = read_trajectory(run_directory / "trajectory.txt")
    assert times.tolist() == list(range(6))
    np.testing.assert_allclose(poses[5], get_small_room().poses[5], atol=1e-6)

    result = read_metrics(run_directory)
    assert len(read_ply(run_directory / "gaussians.ply")) == result["metrics"]["map/gaussians"]
    assert result["protocol"]["camera height"] == pytest.approx(np.median(poses[:, 2, 3]) - floor_height, abs=0.05)
    assert (run_directory / "report.html").read_text().count("<img") == 6


def test_run_prints_its_depth_scale_agreement_and_camera_height(tmp_path, capsys):
    directory = write_sequence_directory(tmp_path / "input", get_walk()[:8], units_per_metre=5000)

    protocol = run_command("map", f"input={directory}", *QUICK_OVERRIDES, "semantics=none", out=tmp_path / "out")[
        "protocol"
    ]

    log = capsys.readouterr().err
    assert "Depth scale: 5000 units per metre (determined from the poses). Depth agreement: " in log
    assert "Camera height: " in log
    assert protocol["depth scale"] == 5000
    assert protocol["depth agreement"] > 0.9


def test_query_prints_json_and_writes_the_fine_voxels(run_directory, tmp_path, capsys):
    main(["query", f"map={run_directory}", "text=red cup", "voxel_size=0.005", "format=json", f"out={tmp_path}"])

    (cup,) = json.loads(capsys.readouterr().out)["instances"]
    scene = get_small_room().scene
    assert np.abs(cup["position"] - scene[scene[:, raycast.LABEL] == CLASSES.index("red cup")][0, :3]).max() < 0.04
    with np.load(tmp_path / "occupancy.npz") as stored:
        assert (stored["names"][stored["label"]] == "red cup").sum() >= 0.9 * cup["voxels"]


def test_map_and_nav2_write_the_same_floor_plan(run_directory, tmp_path):
    main(["nav2", f"map={run_directory}", f"out={tmp_path}"])

    assert (tmp_path / "nav2.pgm").read_bytes() == (run_directory / "nav2.pgm").read_bytes()
    assert set(np.unique(PIL.Image.open(run_directory / "nav2.pgm"))) == {0, 205, 254}


def test_room_is_scored_against_its_ground_truth(tmp_path):
    metrics = run_command("map", "input=room", "room.frames=4", "room.width=120", *QUICK_OVERRIDES, out=tmp_path)[
        "metrics"
    ]

    assert metrics["occupancy/iou"] > 0.6
    assert metrics["occupancy/miou"] > 0.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["input=nowhere"], "nowhere does not exist"),
        (["input=room", "voxel_size=0.001"], "voxel_size must be"),
        (["input=room", "classes=[sofa,sfoa]"], "Unknown class 'sfoa'"),
        (["input=room", "mode=stereo"], "mode must be 'rgbd' or 'mono', got 'stereo'"),
        (["input=room", "device=gpu"], "device 'gpu'"),
        (["input=room", "vlm=any"], "semantics that answer any text"),
        (["input=room", "depth_scale=5000"], "depth_scale.* no effect with input=room"),
        (["input={sequence}", "room.seed=2"], "room.seed.* no effect"),
        (["input={sequence}", "topics.depth=/depth"], "topics.depth=/depth has no effect"),
        (["input={sequence}", "poses.quaternion_order=wxyz"], "has no columns of quaternions"),
        (["input={sequence}", "poses.axes=open_gl"], "Did you mean opengl"),
    ],
)
def test_invalid_or_ineffective_setting_is_refused(sequence, arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["map", *(argument.format(sequence=sequence) for argument in arguments), f"out={tmp_path}"])


def test_continued_map_refuses_another_spacing(walk_command, uninterrupted_directory, tmp_path):
    arguments = [f"map={uninterrupted_directory}", "mapper.spacing=0.05", f"out={tmp_path}"]
    assert "mapper.spacing=0.05 has no effect" in get_error_message(*walk_command, *arguments)


def test_wrong_poses_are_refused_and_the_named_setting_gives_the_right_trajectory(tmp_path):
    opengl_frames = map_poses(get_walk()[:8], lambda pose: pose @ np.diag([1, -1, -1, 1]))
    directory = write_sequence_directory(tmp_path / "input", opengl_frames)
    arguments = ["map", f"input={directory}", *QUICK_OVERRIDES, "semantics=none"]

    assert "Set poses.axes=opengl," in get_error_message(*arguments, f"out={tmp_path / 'out'}")

    run_command(*arguments, "poses.axes=opengl", out=tmp_path / "out")
    poses = read_trajectory(tmp_path / "out/trajectory.txt")[1]
    np.testing.assert_allclose(poses[4], get_walk()[4].world_from_camera, atol=1e-6)


def test_trajectory_file_is_checked_and_converted(walk_command, tmp_path):
    write_trajectory(
        tmp_path / "poses.txt", range(8), np.linalg.inv([frame.world_from_camera for frame in get_walk()[:8]])
    )
    arguments = [*walk_command, f"slam.trajectory_file={tmp_path / 'poses.txt'}"]

    assert "Set poses.direction=camera_from_world," in get_error_message(*arguments, f"out={tmp_path / 'out'}")

    run_command(*arguments, "poses.direction=camera_from_world", out=tmp_path / "out")
    expected = [frame.world_from_camera for frame in get_walk()[:8]]
    np.testing.assert_allclose(read_trajectory(tmp_path / "out/trajectory.txt")[1], expected, atol=1e-6)


def test_unreadable_image_is_named_and_the_map_so_far_is_kept(sequence, tmp_path):
    damaged = shutil.copytree(sequence, tmp_path / "damaged")
    (damaged / "color/2.jpg").write_bytes(b"")

    message = get_error_message(
        "map", f"input={damaged}", *QUICK_OVERRIDES, "semantics=none", f"out={tmp_path / 'out'}"
    )

    assert "2.jpg" in message
    assert len(load_map(tmp_path / "out").keyframes) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_saves_the_map_and_the_same_command_resumes(
    walk_command, uninterrupted_directory, tmp_path, monkeypatch, signal_number
):
    spy = FrameSpy(monkeypatch)
    spy.signal_index = 3
    spy.signal_number = signal_number

    with pytest.raises(SystemExit, match="130" if signal_number == signal.SIGINT else "resumes"):
        main([*walk_command, f"out={tmp_path}"])
    assert count_saved_poses(tmp_path) == 4
    assert load_map(tmp_path).keyframes
    assert (tmp_path / "report.html").exists()
    assert not (tmp_path / "done").exists()

    run_command(*walk_command, out=tmp_path)
    assert spy.indices == list(range(8))
    assert_same_result(tmp_path, uninterrupted_directory)


def test_killed_run_leaves_a_map_and_resumes(walk_command, uninterrupted_directory, tmp_path, monkeypatch):
    process = start_process(sys.executable, "-c", KILL_AT_FRAME_5, *walk_command, "save_interval=0", f"out={tmp_path}")
    wait_for_exit(process, -signal.SIGKILL)
    assert count_saved_poses(tmp_path) == 5
    assert load_map(tmp_path).keyframes

    spy = FrameSpy(monkeypatch)
    run_command(*walk_command, out=tmp_path)

    assert spy.indices == [5, 6, 7]
    assert_same_result(tmp_path, uninterrupted_directory)


def test_longer_map_is_never_replaced(walk_command, tmp_path, monkeypatch):
    spy = FrameSpy(monkeypatch)
    spy.signal_index = 5
    get_error_message(*walk_command, f"out={tmp_path}")
    longer_map = (tmp_path / "map.safetensors").read_bytes()
    (tmp_path / "snapshot.safetensors").unlink()  # as in a run of the first release

    spy.signal_index = 2
    get_error_message(*walk_command, "save_interval=0", f"out={tmp_path}")

    assert (tmp_path / "map.safetensors").read_bytes() == longer_map
    assert count_saved_poses(tmp_path) == 6


def test_finished_run_is_not_reused_after_its_input_changed(tmp_path):
    directory = write_sequence_directory(tmp_path / "input", get_walk()[:2])
    arguments = ["map", f"input={directory}", *QUICK_OVERRIDES, "semantics=none"]
    run_command(*arguments, out=tmp_path / "out")
    shutil.copyfile(directory / "depth/0.png", directory / "depth/1.png")

    assert "the content of input has changed" in get_error_message(*arguments, f"out={tmp_path / 'out'}")
