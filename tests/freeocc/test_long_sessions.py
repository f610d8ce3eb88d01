"""Keyframe culling, localisation in a saved map, and the correction of a second visit's drift."""

import dataclasses
from functools import cache

import numpy as np
import pytest
from scipy.spatial import KDTree

from scene4d.datamodules.generated.room import Room
from scene4d.freeocc.mapping import map_builder
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.storage import serialise_map
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.io.occupancy import FREE, OCCUPIED
from scene4d.utils.errors import UserError
from tests.support.rooms import FakeSlam, build_mapper, create_mapper, renumber_frames

OTHER_FROM_WORLD = make_pose_from_twist(np.array([0.3, -0.2, 0.1, 0.05, 0.1, 0.2]))


@cache
def get_panning_frames():
    """Return 60 frames of a camera that pans to and fro on one spot."""
    room = Room(seed=3, frames=60, width=96)
    first_pose = room.poses[0]
    for index in room.poses:
        room.poses[index] = first_pose @ make_pose_from_twist(np.array([0, 0, 0, 0, 0.5 * np.sin(index / 5), 0]))
    return renumber_frames(room)


@pytest.mark.parametrize("is_online", [False, True])
def test_culling_keeps_the_gaussians_and_the_occupancy(monkeypatch, is_online):
    options = {"novelty": 0, "semantics": None}
    with monkeypatch.context() as patch:
        patch.setattr(map_builder, "MIN_KEYFRAME_COUNT", 1000)
        full_map = build_mapper(get_panning_frames(), FakeSlam(), **options).map
    if is_online:
        monkeypatch.setattr(map_builder, "MIN_KEYFRAME_COUNT", 1000)
        monkeypatch.setattr(map_builder, "_CULLING_INTERVAL", 15)
        monkeypatch.setattr(map_builder, "_RECENT_KEYFRAME_COUNT", 2)

    culled_map = build_mapper(get_panning_frames(), FakeSlam(), **options).map

    assert len(full_map.keyframes) == 60
    assert len(culled_map.keyframes) <= (36 if is_online else 20)
    expected, actual = (each.get_world_gaussians() for each in (full_map, culled_map))
    distances, nearest = KDTree(expected.means).query(actual.means)
    assert len(actual) == pytest.approx(len(expected), rel=0.002)
    assert np.quantile(distances, 0.998) < 1e-5
    assert np.quantile((expected.rotations[nearest] * actual.rotations).sum(1).abs(), 0.002) > 0.99999
    grid = grid_around(full_map.extent(), 0.08)
    expected, actual = (project(each, grid, device="cpu").state for each in (full_map, culled_map))
    for state, tolerance in ((OCCUPIED, 0.001), (FREE, 0.01)):
        assert ((expected == state) != (actual == state)).sum() <= tolerance * (expected == state).sum()


def test_identical_keyframes_without_gaussians_are_culled():
    frames = renumber_frames(get_panning_frames()[:1] * 33)
    assert len(build_mapper(frames, FakeSlam(), novelty=0, semantics=None).map.keyframes) == 3


def test_culling_keeps_segmented_keyframes_and_labels():
    scene_map = build_mapper(get_panning_frames(), FakeSlam(), novelty=0).map
    assert sum(keyframe.embedding_count for keyframe in scene_map.keyframes) == len(scene_map.embeddings)
    assert (scene_map.gaussians.weights.sum(1) > 0).float().mean() > 0.95


@cache
def get_visit():
    """Return a quarter of a lap, and its map."""
    room = Room(seed=3, frames=80, width=240)
    frames = [room[index] for index in range(24)]
    return frames, build_mapper(frames[::2], semantics=None).map


def add_drift(frame):
    """Return the pose of an odometry that drifts by 1.2 cm and 0.1 degrees in each frame."""
    return make_pose_from_twist(frame.index * np.array([0.012, 0, 0, 0, 0, 0.002])) @ frame.world_from_camera


def compute_position_errors(trajectory, frames):
    return np.array(
        [np.linalg.norm(pose[:3, 3] - frames[index].world_from_camera[:3, 3]) for index, pose in trajectory.items()]
    )


@pytest.mark.parametrize("has_given_poses", [False, True])
def test_drift_of_a_second_visit_is_pulled_onto_the_first(has_given_poses):
    frames, first_map = get_visit()
    if has_given_poses:
        slam = GivenPoses()
        visit = [dataclasses.replace(frame, world_from_camera=add_drift(frame)) for frame in frames]
    else:
        slam = FakeSlam(lambda frame: OTHER_FROM_WORLD @ add_drift(frame))
        visit = frames

    mapper = build_mapper(visit, slam, semantics=None, scene_map=first_map.copy())

    errors = compute_position_errors(mapper.trajectory(), frames)
    assert len(errors) == len(frames)
    assert errors.max() < 0.04  # about 0.3 uncorrected
    assert np.median(errors) < 0.01
    old_count = len(first_map.keyframes)
    np.testing.assert_array_equal(mapper.map.world_from_cameras[:old_count], first_map.world_from_cameras)
    for keyframe in mapper.map.keyframes[old_count:]:
        np.testing.assert_allclose(keyframe.world_from_camera, mapper.trajectory()[keyframe.index], atol=1e-6)


def test_exact_given_poses_of_a_second_visit_stay_as_they_are():
    frames, first_map = get_visit()
    trajectory = build_mapper(frames, semantics=None, scene_map=first_map.copy()).trajectory()
    assert compute_position_errors(trajectory, frames).max() == 0


def test_read_only_mapper_localises_each_frame_and_changes_nothing():
    frames, first_map = get_visit()
    scene_map = first_map.copy()
    expected = {key: array.copy() for key, array in serialise_map(scene_map)[0].items()}
    online_poses = {}
    with create_mapper(
        FakeSlam(lambda frame: OTHER_FROM_WORLD @ add_drift(frame)), scene_map=scene_map, read_only=True
    ) as mapper:
        assert mapper.get_latest_pose() is None
        for frame in frames:
            mapper.add(frame)
            online_poses.update([mapper.get_latest_pose()])
        mapper.finish()

    assert list(online_poses) == list(range(len(frames)))
    assert compute_position_errors(online_poses, frames).max() < 0.04
    np.testing.assert_equal(serialise_map(mapper.map)[0], expected)
    assert mapper.map.language is None
    with pytest.raises(UserError, match="needs a saved map"):
        create_mapper(read_only=True)
