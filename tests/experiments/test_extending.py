"""The examples of docs/guides/extending.md, copied from that page into a user's config directory."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from scene4d.cli import main
from scene4d.datamodules.generated.room import Room
from scene4d.io.trajectory import read_trajectory
from tests.support import courtyard
from tests.support.commands import start_process, wait_for_exit
from tests.support.in_process import get_error_message, run_command
from tests.support.rooms import write_sequence
from tests.support.training import MICRO_MODEL

PAGE = Path(__file__).parents[2] / "docs/guides/extending.md"
FILE_BLOCK = re.compile(r"```\w+\n((?:# @package \w+\n)?# mine/(\S+)\n.*?)```", re.DOTALL)


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    directory = tmp_path / "Zoë's configs, v2"
    for content, name in FILE_BLOCK.findall(PAGE.read_text(encoding="utf-8")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content, encoding="utf-8")
    return directory


def test_own_dataset_and_head_train_and_evaluate(config_directory, tmp_path):
    clip_directory = tmp_path / "data/val/drive"
    clip_directory.mkdir(parents=True)
    poses = [courtyard.get_vehicle_pose(frame / 10)[:3].ravel() for frame in range(3)]
    np.savetxt(clip_directory / "poses.txt", poses)
    for frame in range(3):
        (clip_directory / f"{frame}.jpg").write_bytes(courtyard.encode_jpeg(20 * frame))
    common = ["--config-dir", config_directory, "data=dashcam", f"data.root={tmp_path / 'data'}", "data.split=val"]
    common += ["trainer.accelerator=cpu"]
    training = [*MICRO_MODEL, "stage.window=2", "trainer.max_steps=2", "monitor=speed/error", "monitor_mode=min"]
    evaluation = ["eval", *common, f"checkpoint={tmp_path / 'run'}"]

    trained = run_command("train", *common, "experiment=speed", *training, out=tmp_path / "run")
    with_head = run_command(*evaluation, "experiment=speed", out=tmp_path / "with_head")
    without_head = run_command(*evaluation, out=tmp_path / "without_head")

    assert trained["protocol"]["dataset"] == "dashcam" and trained["metrics"]["trajectory/ate_rigid_cm"] > 0
    assert (tmp_path / "run/checkpoints/best.ckpt").exists()
    assert with_head["metrics"]["speed/error"] == pytest.approx(trained["metrics"]["speed/error"])
    assert "speed/error" not in without_head["metrics"]


def test_own_slam_back_end_maps(config_directory, tmp_path):
    odometry_file = tmp_path / "odometry.txt"
    np.savetxt(odometry_file, [[2, 2, 0], [2.5, 2, np.pi / 2]])
    recording = write_sequence(tmp_path / "walk", Room(frames=2, width=64))
    options = [f"input={recording}", "semantics=none", "mapper.update.steps=0"]
    options += ["slam=odometry", f"slam.odometry_file={odometry_file}"]

    result = run_command("map", "--config-dir", config_directory, *options, out=tmp_path / "map")

    assert result["protocol"]["slam"] == "wheel odometry" and result["metrics"]["map/keyframes"] == 2
    _, poses = read_trajectory(tmp_path / "map/trajectory.txt")
    np.testing.assert_allclose(poses[1, :3, 2:], [[0, 2.5], [1, 2], [0, 1]], atol=1e-6)


def test_config_directory_is_listed_in_help_and_importable_in_child_processes(config_directory, capsys):
    (config_directory / "marker.py").touch()
    main(["map", "--help", "--config-dir", str(config_directory)])
    assert "odometry" in capsys.readouterr().out
    wait_for_exit(start_process(sys.executable, "-c", "import marker"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("given", "_target_: odometry.Odometry", "name of a built-in config"),
        ("typo", "_target_: odometry.Odomtery", "Cannot import odometry.Odomtery"),
        ("surplus", "_target_: scene4d.freeocc.slam.given.GivenPoses\nspeed: 1", "'speed'"),
        ("broken", "a: [1", "not valid YAML"),
    ],
)
def test_mistake_in_the_config_directory_is_named(config_directory, tmp_path, name, content, message):
    (config_directory / f"slam/{name}.yaml").write_text(content)
    options = "input=room", "room.frames=1", f"slam={name}", f"out={tmp_path / 'out'}"
    assert message in get_error_message("map", "--config-dir", config_directory, *options)
