import dataclasses
from functools import cache

import cv2
import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import binary_dilation
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.mapping.floor_detection import estimate_camera_height, find_floor, fit_labelled_floor
from scene4d.geometry.alignment import Similarity
from scene4d.geometry.cameras import Camera
from scene4d.io.nav2 import write_nav2
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper, get_room_map, get_small_room

FLOOR_Z = float(get_small_room().scene[0, 2] + get_small_room().scene[0, 5])
TABLE_CENTRE = get_small_room().scene[-19, :3]


def read_as_map_server(path):
    """Return 100, 0 or -1 for each pixel by nav2_map_server's rules, and its centre in the trajectory's frame."""
    metadata = yaml.safe_load(path.read_text())
    image_path = path.parent / metadata["image"]
    assert (metadata["mode"], metadata["negate"], metadata["origin"][2]) == ("trinary", 0, 0)
    assert image_path.read_bytes().startswith(b"P5")
    probability = 1 - cv2.imread(str(image_path), cv2.IMREAD_UNCHANGED)[::-1] / 255
    cells = np.select([probability > metadata["occupied_thresh"], probability < metadata["free_thresh"]], [100, 0], -1)
    y, x = (np.indices(cells.shape) + 0.5) * metadata["resolution"]
    centres = np.stack([x + metadata["origin"][0], y + metadata["origin"][1], 0 * x, 1 + 0 * x], -1)
    return cells, (centres @ np.linalg.inv(metadata["scene4d"]["map_from_world"]).T)[..., :3]


@cache
def compute_obstacle_mask(max_height):
    """Return the room's true obstacles from above, at 2 cm from (-0.2, -0.2)."""
    shape = (350, 350, round((max_height - 0.1) / 0.02))
    origin = (-0.2, -0.2, FLOOR_Z + 0.1)
    return (raycast.voxelise_scene(get_small_room().scene, np.eye(4), origin, 0.02, shape) >= 0).any(2)


def sample_mask(mask, points):
    return mask[*((points[..., :2] + 0.2) / 0.02).astype(int).clip(0, 349).transpose(2, 0, 1)]


def roll_camera(frame, quarter_turn_count):
    """Return the frame of a camera that is rotated about its optical axis."""
    for _ in range(quarter_turn_count):
        fx, fy, cx, cy = frame.camera.intrinsics.tolist()
        pose = frame.world_from_camera.copy()
        pose[:3, :3] = pose[:3, :3] @ [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
        names = [name for name in ("image", "depth", "labels") if getattr(frame, name) is not None]
        arrays = {name: np.rot90(getattr(frame, name)).copy() for name in names}
        camera = Camera.pinhole(fy, fx, cy, frame.camera.width - 1 - cx, frame.camera.height, frame.camera.width)
        frame = dataclasses.replace(frame, camera=camera, world_from_camera=pose, **arrays)
    return frame


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0.36, 1.5]), st.booleans())
def test_floor_plan_matches_the_room_in_any_world_frame(tmp_path_factory, seed, max_height, has_labels):
    room = get_small_room()
    rotation = Rotation.random(random_state=seed).as_matrix()
    translation = np.random.default_rng(seed).normal(0, 30, 3)
    scene_map = get_room_map().transform(Similarity(torch.from_numpy(rotation), torch.from_numpy(translation)))
    scene_map = scene_map if has_labels else dataclasses.replace(scene_map, language=None)
    path = tmp_path_factory.mktemp("nav2") / "nav2.yaml"

    write_nav2(path, build_floor_plan(scene_map, max_height=max_height))

    cells, centres = read_as_map_server(path)
    centres = (centres - translation) @ rotation
    obstacles = compute_obstacle_mask(max_height)
    is_near_obstacle = sample_mask(binary_dilation(obstacles, iterations=3), centres)
    is_inside_obstacle = sample_mask(~binary_dilation(~obstacles, iterations=2), centres)
    is_in_room = (np.abs(centres[..., :2] - room.scene[0, :2]) < room.size[:2] / 2 + 0.08).all(-1)
    is_under_table = np.linalg.norm(centres[..., :2] - TABLE_CENTRE[:2], axis=-1) < 0.15
    assert np.abs(centres[..., 2] - FLOOR_Z).max() < 0.005
    assert is_near_obstacle[cells == 100].mean() > 0.995
    assert is_inside_obstacle[cells == 0].mean() < 0.005
    assert (cells[~is_in_room] == -1).all()
    assert (cells[is_in_room & ~is_near_obstacle] == 0).mean() > 0.45  # twelve views leave much of the floor unobserved
    assert (cells[is_under_table] == 100).mean() == (max_height > 0.75)


def test_space_outside_a_single_view_stays_unknown(tmp_path):
    frame = get_small_room()[0]
    write_nav2(tmp_path / "a.yaml", build_floor_plan(build_mapper([frame], semantics=None).map))
    cells, centres = read_as_map_server(tmp_path / "a.yaml")
    x, _, z = np.moveaxis((centres - frame.world_from_camera[:3, 3]) @ frame.world_from_camera[:3, :3], -1, 0)
    is_out_of_view = np.abs(x) > 0.63 * z + 0.25
    assert is_out_of_view.any()
    assert (cells == 0).any()
    assert (cells[is_out_of_view] == -1).all()
    assert not sample_mask(~binary_dilation(~compute_obstacle_mask(1.5), iterations=2), centres)[cells == 0].any()


def test_labelled_floor_and_camera_height_match_the_room():
    floor = fit_labelled_floor(get_room_map())
    np.testing.assert_allclose([*floor.up, floor.level], [0, 0, 1, FLOOR_Z], atol=0.005)
    expected_height = np.median(get_room_map().world_from_cameras[:, 2, 3]) - FLOOR_Z
    assert estimate_camera_height(get_room_map()) == pytest.approx(expected_height, abs=0.005)


def test_camera_on_its_side_needs_labels_or_up():
    scene_map = build_mapper(roll_camera(frame, 1) for frame in get_small_room()).map
    unlabelled_map = dataclasses.replace(scene_map, language=None)
    for plan in (build_floor_plan(scene_map), build_floor_plan(unlabelled_map, up=[0.3, 0, 1])):
        np.testing.assert_allclose(plan.map_from_world[2], [0, 0, 1, -FLOOR_Z], atol=0.005)
    with pytest.raises(UserError, match="up="):
        build_floor_plan(unlabelled_map)


@pytest.mark.parametrize("given_frame", [True, False])
def test_upside_down_camera_finds_the_floor(given_frame):
    scene_map = build_mapper((roll_camera(frame, 2) for frame in get_small_room()), semantics=None).map
    plan = build_floor_plan(dataclasses.replace(scene_map, given_frame=given_frame))
    np.testing.assert_allclose(plan.map_from_world[2], [0, 0, 1, -FLOOR_Z], atol=0.005)


@pytest.mark.parametrize("quarter_turns", [0, 2])
def test_level_camera_in_an_empty_room_never_takes_the_lighter_ceiling_for_the_floor(quarter_turns):
    room = Room(seed=3, frames=8, width=96)
    room.scene = room.scene[
        np.isin(room.scene[:, raycast.LABEL], [CLASSES.index(name) for name in ("ceiling", "floor", "wall")])
    ]
    room._labels = np.append(room.scene[:, raycast.LABEL], 255).astype(np.uint8)
    for pose in room.poses.values():
        heading = Rotation.from_euler("Z", np.arctan2(pose[1, 2], pose[0, 2])).as_matrix()
        pose[:3, :3] = heading @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
        pose[:3, 3] = [*(room.scene[0, :2] - 1.4 * heading[:2, 0]), FLOOR_Z + 1.3]
    frames = []
    for frame in room:
        brightness = np.where(frame.labels == CLASSES.index("floor"), 90, 200).astype(np.uint8)
        frames.append(roll_camera(dataclasses.replace(frame, image=np.dstack([brightness] * 3)), quarter_turns))
    scene_map = dataclasses.replace(build_mapper(frames, semantics=None).map, given_frame=False)

    if quarter_turns:
        with pytest.raises(UserError, match="may be upside down"):
            find_floor(scene_map)
    else:
        assert find_floor(scene_map).up[2] > 0.999


def test_upside_down_camera_finds_the_floor_of_a_real_recording(real_data):
    recording = open_recording(real_data / "indoor/hololens")
    frames = [roll_camera(recording[index], 2) for index in range(0, 120, 4)]
    scene_map = build_mapper(frames, semantics=None).map
    assert find_floor(scene_map).up[1] > 0.999  # the device's y axis is up
    assert 1.5 < estimate_camera_height(scene_map) < 1.75  # it was worn on the head


@pytest.mark.parametrize(("camera_height", "pitch_degrees"), [(0.2, 0), (0.2, 10), (2.2, -7), (2.2, -35)])
def test_robot_and_drone_cameras_find_the_floor(camera_height, pitch_degrees):
    room = Room(seed=3, frames=12, width=160)
    for pose in room.poses.values():
        yaw = np.arctan2(pose[1, 2], pose[0, 2])
        heading = Rotation.from_euler("ZY", [yaw, -np.radians(pitch_degrees)]).as_matrix()
        pose[:3, :3] = heading @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
        pose[2, 3] = FLOOR_Z + camera_height
    scene_map = dataclasses.replace(build_mapper(room, semantics=None).map, given_frame=False)
    assert estimate_camera_height(scene_map) == pytest.approx(camera_height, abs=0.01)


def test_table_is_not_the_floor_when_floor_depth_is_missing():
    floor_label = CLASSES.index("floor")
    frames = [
        dataclasses.replace(frame, depth=frame.depth * (frame.labels != floor_label)) for frame in get_small_room()
    ]
    with pytest.raises(UserError, match="No floor"):
        build_floor_plan(build_mapper(frames).map)


def test_desk_without_floor_in_view_needs_camera_height(real_data):
    frames = list(open_recording(real_data / "indoor/rgbd_dataset_freiburg1_rpy")[:20])
    scene_map = build_mapper(frames, semantics=None).map
    for up in (None, [0, 0, 1]):
        with pytest.raises(UserError, match=r"may be a table.*camera_height="):
            build_floor_plan(scene_map, up=up)
    mocap_height = float(np.median(scene_map.world_from_cameras[:, 2, 3]))
    plan = build_floor_plan(scene_map, camera_height=mocap_height)
    np.testing.assert_allclose(plan.map_from_world[2], [0, 0, 1, 0], atol=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resolution": 0.001}, "resolution must be"),
        ({"min_height": 2}, "min_height must"),
        ({"up": "z"}, "must be a direction"),
        ({"up": [0, 0, 0]}, "must be a direction"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        build_floor_plan(get_room_map(), **arguments)


def test_map_without_metric_scale_is_refused():
    with pytest.raises(UserError, match="camera_height"):
        build_floor_plan(dataclasses.replace(get_room_map(), metric=False))
