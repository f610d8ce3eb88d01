import dataclasses
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.freeocc import storage
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.semantics.saved import LabelImages
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.freeocc.storage import load_map, read_snapshot_metadata, save_map
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.io.occupancy import OCCUPIED, read_occupancy
from scene4d.utils.errors import UserError
from tests.support.rooms import FakeSlam, build_mapper, create_mapper, get_room_map, get_small_room

OTHER_FROM_WORLD = make_pose_from_twist(np.array([0.3, -0.2, 0.1, 0.05, 0.1, 0.2]))
# A wheeled robot's odometry after a restart: the floor stays where it was.
RESTARTED_FROM_WORLD = make_pose_from_twist(np.array([1.0, -0.6, 0, 0, 0, 0.5]))


@cache
def get_textured_room():
    return Room(seed=3, frames=60, width=320)


def change_world_frame(frames, new_from_world):
    return [dataclasses.replace(frame, world_from_camera=new_from_world @ frame.world_from_camera) for frame in frames]


def test_saved_map_gives_the_same_occupancy(tmp_path):
    save_map(tmp_path / "map.safetensors", get_room_map())
    grid = grid_around(get_room_map().extent(), 0.16)
    expected, actual = (project(each, grid, device="cpu") for each in (get_room_map(), load_map(tmp_path)))
    assert (expected.state != actual.state).sum() + (expected.label != actual.label).sum() <= 2
    assert actual.names == CLASSES
    assert read_snapshot_metadata(tmp_path) is None


def test_compressed_map_holds_the_same_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MIN_COMPRESSED_BYTES", 0)
    expected, _ = storage.serialise_map(get_room_map())
    save_map(tmp_path / "map.safetensors", get_room_map())
    np.testing.assert_equal(storage.serialise_map(load_map(tmp_path))[0], expected)
    assert (tmp_path / "map.safetensors").stat().st_size < 0.6 * sum(array.nbytes for array in expected.values())


def test_camera_path_object_ids_and_floor_frame_are_saved(tmp_path):
    room = get_small_room()
    frames = change_world_frame(room, OTHER_FROM_WORLD)
    mapper = build_mapper(frames, novelty=0.6)
    mapper.map.buffer.columns.object_ids[:5] = 7
    mapper.map.object_arrays = {"next_id": np.array([8])}
    assert len(mapper.map.keyframes) < len(frames)

    floor_from_world = mapper.move_to_floor_frame()
    save_map(tmp_path / "map.safetensors", mapper.map)

    scene_map = load_map(tmp_path)
    expected_poses = np.array([floor_from_world @ frame.world_from_camera for frame in frames])
    np.testing.assert_allclose(scene_map.get_camera_path(), expected_poses[:, :3, 3], atol=1e-5)
    np.testing.assert_allclose(list(mapper.trajectory().values()), expected_poses, atol=1e-9)
    np.testing.assert_allclose(mapper.get_latest_pose()[1], expected_poses[-1], atol=1e-9)
    floor_height = room.scene[0, 2] + room.scene[0, raycast.HALF_Z]
    np.testing.assert_allclose(
        expected_poses[:, 2, 3], [room.poses[i][2, 3] - floor_height for i in range(12)], atol=0.01
    )
    assert scene_map.is_floor_aligned
    assert scene_map.gaussians.object_ids[:6].tolist() == [7] * 5 + [0]
    assert scene_map.object_arrays["next_id"].tolist() == [8]

    scene_map.remove_keyframes(np.arange(len(scene_map.keyframes)) % 2 == 0)
    np.testing.assert_allclose(scene_map.get_camera_path(), expected_poses[:, :3, 3], atol=1e-5)


def test_foreign_newer_and_truncated_files_are_refused(tmp_path):
    path = tmp_path / "map.safetensors"
    newer_metadata = {"format": "scene4d.freeocc.map", "version": "9"}
    for metadata, message in ((None, "not a scene4d map"), (newer_metadata, "Update")):
        save_file({"a": np.zeros(1)}, path, metadata)
        with pytest.raises(UserError, match=message):
            load_map(path)
    save_map(path, get_room_map())
    with pytest.raises(UserError, match="continued but not resumed"):
        create_mapper().load_snapshot(path, [])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut short"):
        load_map(path)


def test_occupancy_label_file_is_not_read_as_a_map(tmp_path):
    np.savez(tmp_path / "occupancy.npz", version=1, velocity=np.zeros((0, 3)))
    with pytest.raises(UserError, match="occupancy label"):
        read_occupancy(tmp_path / "occupancy.npz")


def test_continued_map_equals_uninterrupted_map(tmp_path):
    frames = list(get_small_room())
    save_map(tmp_path / "map.safetensors", build_mapper(frames[:6]).map)
    continued_map = build_mapper(frames[6:], scene_map=load_map(tmp_path)).map
    assert len(continued_map.gaussians) == pytest.approx(len(get_room_map().gaussians), abs=20)
    with pytest.raises(UserError, match="other semantics"):
        create_mapper(semantics=LabelImages(names=["a"]), scene_map=continued_map)


def test_recording_in_another_world_frame_is_registered_to_the_saved_map():
    room = get_textured_room()
    scene_map = build_mapper([room[0], room[4]]).map
    other_room_frame = Room(seed=4, frames=60, width=320)[0]
    with pytest.raises(UserError, match="no place that the saved map knows"):
        build_mapper([other_room_frame], FakeSlam(lambda frame: OTHER_FROM_WORLD), scene_map=scene_map)

    frames = change_world_frame([room[30], room[2], room[10]], OTHER_FROM_WORLD)
    mapper = build_mapper(frames, FakeSlam(), scene_map=scene_map)

    assert {30, 10} <= {keyframe.index for keyframe in scene_map.keyframes}
    for keyframe in scene_map.keyframes:
        np.testing.assert_allclose(keyframe.world_from_camera, room.poses[keyframe.index], atol=0.02)
    np.testing.assert_allclose(mapper.trajectory()[30], room.poses[30], atol=0.02)


@pytest.mark.parametrize("translation", [0, 50], ids=["overlapping", "disjoint"])
def test_restarted_odometry_is_registered_to_the_saved_map(translation):
    room = get_textured_room()
    scene_map = build_mapper([room[0], room[4]]).map
    restarted_from_world = make_pose_from_twist(np.array([translation, 0.0, 0, 0, 0, 0])) @ RESTARTED_FROM_WORLD
    frames = change_world_frame([room[30], room[2], room[10]], restarted_from_world)

    mapper = build_mapper(frames, GivenPoses(), scene_map=scene_map)

    for keyframe in scene_map.keyframes:
        np.testing.assert_allclose(keyframe.world_from_camera, room.poses[keyframe.index], atol=0.02)
    np.testing.assert_allclose(mapper.trajectory()[10], room.poses[10], atol=0.02)


def test_restarted_odometry_without_texture_is_refused_and_changes_nothing():
    room = get_textured_room()
    scene_map = build_mapper([room[0], room[4]]).map
    gaussian_count = len(scene_map.gaussians)
    blank_frames = [dataclasses.replace(room[index], image=room[index].image * 0) for index in range(1, 5)]
    displaced_from_world = make_pose_from_twist(np.array([0.5, 0.5, 0, 0, 0, 0]))

    with pytest.raises(UserError, match="not in the saved map's world frame"):
        build_mapper(change_world_frame(blank_frames, displaced_from_world), scene_map=scene_map)

    assert len(scene_map.gaussians) == gaussian_count


def test_given_poses_in_the_same_world_are_kept_exactly_even_without_overlap():
    room = get_textured_room()
    mapper = build_mapper([room[30], room[31]], scene_map=build_mapper([room[0]]).map)
    np.testing.assert_array_equal(mapper.map.world_from_cameras, [room.poses[index] for index in (0, 30, 31)])


@pytest.mark.parametrize(
    ("make_slam", "continues_map", "stop_index"),
    [
        (GivenPoses, False, 7),
        (GivenPoses, True, 7),
        (FakeSlam, False, 7),
        (KeyframeSlam, False, 3),  # before SLAM has published a keyframe
        (KeyframeSlam, True, 12),
    ],
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, make_slam, continues_map, stop_index):
    room = Room(seed=3, frames=150, width=200)
    frames = [room[index] for index in range(15)]
    path = tmp_path / "snapshot.safetensors"

    def create_run():
        return create_mapper(make_slam(), scene_map=build_mapper([room[1]]).map if continues_map else None)

    with create_run() as uninterrupted:
        for frame in frames:
            if frame.index == stop_index:
                uninterrupted.save_snapshot(path, {"note": "kept"})
                keyframe_count = len(uninterrupted.map.keyframes)
            uninterrupted.add(frame)
        uninterrupted.finish()

    with create_run() as resumed:
        assert resumed.load_snapshot(path, frames) == read_snapshot_metadata(path) == {"note": "kept"}
        assert resumed.next_frame_index == stop_index
        for frame in frames[stop_index:]:
            resumed.add(frame)
        resumed.finish()

    assert len(load_map(path).keyframes) == keyframe_count
    assert list(resumed.trajectory()) == list(range(15))
    np.testing.assert_allclose(
        list(resumed.trajectory().values()), list(uninterrupted.trajectory().values()), atol=1e-9
    )
    np.testing.assert_allclose(resumed.map.world_from_cameras, uninterrupted.map.world_from_cameras, atol=1e-9)
    expected = uninterrupted.occupancy()
    actual = project(resumed.map, expected.grid, device="cpu")
    assert (actual.label != expected.label).sum() < 0.005 * (expected.state == OCCUPIED).sum()
