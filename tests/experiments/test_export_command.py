import dataclasses
import json

import cv2
import numpy as np
import pytest
import yaml

from scene4d.cli import main
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.freeocc.storage import load_map, save_map
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from scene4d.io.ply import read_vertices
from scene4d.io.trajectory import read_trajectory
from tests.support.in_process import get_error_message, run_command
from tests.support.rooms import write_sequence
from tests.support.shapes import make_box, make_look_at_pose, render_frames

ROOM = Room(seed=3, frames=4, width=96)
FLOOR_Z = float(ROOM.scene[0, 2] + ROOM.scene[0, 5])
MAP_ARGUMENTS = (
    "map",
    "input=room",
    "room={seed:3,frames:4,width:96}",
    "slam=given",
    "mapper.spacing=0.05",
    "mapper.update.steps=0",
)


@pytest.fixture(scope="module")
def map_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("map")
    run_command(*MAP_ARGUMENTS, "voxel_size=0.1", out=directory)
    return directory


def get_floor_heights(export_directory):
    vertices = read_vertices(export_directory / "mesh.ply")
    return vertices["z"][vertices["label"] == CLASSES.index("floor") + 1]


def test_export_writes_each_format_on_the_grid_and_in_the_frame_of_the_map(map_directory, tmp_path):
    run_command("export", f"map={map_directory}", "formats=[mesh,esdf,objects]", out=tmp_path)

    field = np.load(tmp_path / "esdf.npz")
    occupancy = np.load(map_directory / "occupancy.npz")
    assert (field["voxel_size"], field["origin"].tolist()) == (0.1, occupancy["origin"].tolist())
    distance = field["distance"]
    assert np.array_equal(np.select([distance > 0, distance < 0], [FREE, OCCUPIED], UNKNOWN), occupancy["state"])
    assert np.median(get_floor_heights(tmp_path)) == pytest.approx(FLOOR_Z, abs=0.002)
    objects = json.loads((tmp_path / "objects.json").read_text())["objects"]
    assert all({"id", "label", "score", "position", "extent", "yaw"} <= row.keys() for row in objects)
    assert "table" in {row["label"] for row in objects}


def test_floor_frame_of_map_and_of_export_agree_and_put_the_floor_at_0(map_directory, tmp_path):
    metrics = run_command(*MAP_ARGUMENTS, "frame=floor", out=tmp_path / "map")["metrics"]
    run_command("export", f"map={tmp_path / 'map'}", out=tmp_path / "first")
    run_command("export", f"map={map_directory}", "frame=floor", "voxel_size=0.08", out=tmp_path / "second")

    expected_poses = np.array(list(ROOM.poses.values()))
    expected_poses[:, 2, 3] -= FLOOR_Z
    np.testing.assert_allclose(read_trajectory(tmp_path / "map/trajectory.txt")[1], expected_poses, atol=0.005)
    map_from_world = yaml.safe_load((tmp_path / "map/nav2.yaml").read_text())["scene4d"]["map_from_world"]
    assert np.array_equal(map_from_world, np.eye(4))
    assert np.quantile(read_vertices(tmp_path / "map/gaussians.ply")["z"], 0.01) == pytest.approx(0, abs=0.005)
    assert not [name for name in metrics if name.startswith("trajectory/ate")]  # the poses were given
    for name in ("first", "second"):
        assert np.median(get_floor_heights(tmp_path / name)) == pytest.approx(0, abs=0.002)
    origins = [
        np.load(tmp_path / path)["origin"] for path in ("map/occupancy.npz", "first/esdf.npz", "second/esdf.npz")
    ]
    np.testing.assert_allclose(origins, [origins[0]] * 3)


def test_map_without_a_floor_is_kept_when_the_floor_frame_is_refused(tmp_path):
    poses = [make_look_at_pose((0, y, 1), (2, y, 1)) for y in (0, 0.1)]
    frames = render_frames([make_box((2, 0, 1), (0.1, 9, 9))], poses, width=64)
    write_sequence(tmp_path / "wall", [dataclasses.replace(frame, labels=frame.image[..., 0]) for frame in frames])
    arguments = (f"input={tmp_path / 'wall'}", "slam=given", "semantics=none", "skip_checks=true", "frame=floor")
    assert "frame=floor is not possible" in get_error_message("map", *arguments, f"out={tmp_path / 'map'}")
    assert len(load_map(tmp_path / "map", "cpu").gaussians) > 1000


def test_formats_that_a_map_cannot_give_are_skipped_by_default_and_refused_on_request(map_directory, tmp_path):
    path = tmp_path / "plain.safetensors"
    save_map(path, dataclasses.replace(load_map(map_directory, "cpu"), language=None, metric=False))
    assert run_command("export", f"map={path}", out=tmp_path / "out")["protocol"]["formats"] == ["mesh"]
    for argument, message in (
        ("formats=[objects]", "no semantics"),
        ("formats=[esdf]", "scale is arbitrary"),
        ("formats=[stl]", "formats"),
        ("up=[0,0,1]", "frame=floor"),
    ):
        assert message in get_error_message("export", f"map={path}", argument, f"out={tmp_path / argument[-6:-1]}")


def test_nav2_lists_frontiers_with_goals_on_free_cells(map_directory, tmp_path):
    main(["nav2", f"map={map_directory}", "robot_radius=0.1", f"out={tmp_path}"])
    frontiers = json.loads((tmp_path / "frontiers.json").read_text())["frontiers"]
    metadata = yaml.safe_load((tmp_path / "nav2.yaml").read_text())
    image = cv2.imread(str(tmp_path / "nav2.pgm"), cv2.IMREAD_UNCHANGED)[::-1]
    assert frontiers
    for frontier in frontiers:
        column, row = (np.subtract(frontier["nav2_pose"], metadata["origin"])[:2] / metadata["resolution"]).astype(int)
        assert (image[row - 1 : row + 2, column - 1 : column + 2] == 254).all()
