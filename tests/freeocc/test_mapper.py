import dataclasses
import itertools
import threading

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.projection.projector import project
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.semantics.interface import Segments
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import SlamUpdate
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.geometry.se3_torch import quaternion_to_rotation
from scene4d.io.occupancy import OCCUPIED
from scene4d.report.maps import render_keyframe
from scene4d.utils.errors import UserError
from tests.support.rooms import (
    FakeSlam,
    build_mapper,
    compute_world_points,
    create_mapper,
    get_room_map,
    get_small_room,
    renumber_frames,
)

DRIFT = make_pose_from_twist(np.array([0.3, -0.2, 0.1, 0.05, 0.1, 0.2]))


def compute_nearest_distances(points, targets):
    return KDTree(targets).query(points)[0]


def test_gaussians_lie_on_the_surface_and_along_their_rays():
    scene_map = get_room_map()
    gaussians = scene_map.get_world_gaussians()
    surface = np.concatenate([compute_world_points(frame) for frame in get_small_room()])
    assert compute_nearest_distances(gaussians.means[::20], surface).max() < 0.02
    rays = gaussians.means.numpy() - scene_map.world_from_cameras[gaussians.keyframe_indices, :3, 3]
    long_axes = quaternion_to_rotation(gaussians.rotations)[..., 2]
    np.testing.assert_allclose(long_axes, rays / np.linalg.norm(rays, axis=1, keepdims=True), atol=1e-4)
    torch.testing.assert_close(gaussians.scales[:, 2], 3 * gaussians.scales[:, 0])


def test_map_size_is_bounded_when_trajectory_repeats_with_pose_noise():
    rng = np.random.default_rng(0)

    def add_translation_noise(frame):
        world_from_camera = frame.world_from_camera.copy()
        world_from_camera[:3, 3] += rng.normal(0, 0.002, 3)  # metres
        return world_from_camera

    frames = renumber_frames(itertools.islice(itertools.cycle(get_small_room()), 120))

    repeated_map = build_mapper(frames, FakeSlam(add_translation_noise)).map

    assert len(repeated_map.gaussians) <= 1.3 * len(get_room_map().gaussians)
    assert len(repeated_map.keyframes) <= 1.3 * len(get_room_map().keyframes)


def test_gaussians_follow_a_loop_closure_and_merge():
    room = get_small_room()

    def add_drift(frame):
        return (DRIFT if frame.index > 5 else np.eye(4)) @ frame.world_from_camera

    mapper = create_mapper(FakeSlam(add_drift, SlamUpdate(moved=room.poses)))
    for frame in room:
        mapper.add(frame)
    mapper.occupancy()  # fills the cache
    mapper.finish()

    actual = mapper.occupancy()
    expected = project(get_room_map(), actual.grid, device="cpu")
    assert len(mapper.map.gaussians) == pytest.approx(len(get_room_map().gaussians), rel=0.01)
    assert (actual.label != expected.label).sum() < 0.02 * (expected.label > 0).sum()


def test_lookups_never_remove_gaussians():
    scene_map = get_room_map().copy()
    scene_map.move_keyframes({0: DRIFT @ scene_map.world_from_cameras[0]})
    gaussian_count = len(scene_map.gaussians)
    points = scene_map.keyframes[0].sample_points()

    with pytest.raises(RuntimeError, match="merge_duplicates"):
        scene_map.count_unlabelled_points(0, points, 0)

    assert len(scene_map.gaussians) == gaussian_count
    scene_map.merge_duplicates()
    voxels = np.floor(scene_map.gaussians.compute_centres(scene_map.world_from_cameras) / scene_map.spacing)
    assert len(np.unique(voxels, axis=0)) == len(scene_map.gaussians) < gaussian_count


def test_restart_discards_earlier_keyframes():
    first_frame = get_small_room()[0]
    last_frame = get_small_room()[6]
    actual = build_mapper([first_frame], FakeSlam(lambda frame: DRIFT, SlamUpdate([last_frame], restart=True))).map
    expected = build_mapper([last_frame]).map
    torch.testing.assert_close(vars(actual.gaussians), vars(expected.gaussians))
    torch.testing.assert_close(actual.embeddings, expected.embeddings)


def test_outlier_pose_is_refused_at_its_frame():
    slam = FakeSlam(lambda frame: frame.world_from_camera + np.pad([[900.0]] * 3, ((0, 1), (3, 0))) * frame.index)
    with pytest.raises(UserError, match=r"At frame 1.*outlier pose"):
        build_mapper(get_small_room(), slam)


@pytest.mark.parametrize("anchored", [True, False])
def test_update_reduces_render_error_and_moves_centres_only_if_unanchored(anchored):
    frame = get_small_room()[0]
    before, after = (
        build_mapper([frame], update=AnchoredUpdate(steps, 1, 1, anchored=anchored)).map for steps in (0, 3)
    )
    errors = [np.mean((render_keyframe(each, 0, "cpu") - frame.image.astype(float)) ** 2) for each in (before, after)]
    assert errors[1] < 0.8 * errors[0]
    assert torch.equal(before.gaussians.means, after.gaussians.means) == anchored


@pytest.mark.parametrize("make_slam", [KeyframeSlam, GivenPoses, FakeSlam])
def test_reused_frame_buffers_give_the_same_map(make_slam):
    room = Room(seed=3, frames=200, width=160)
    frames = [room[index] for index in range(14)]

    def iterate_in_shared_buffers():
        buffers = {name: getattr(frames[0], name).copy() for name in ("image", "depth", "world_from_camera", "labels")}
        for frame in frames:
            for name, buffer in buffers.items():
                buffer[:] = getattr(frame, name)
            yield dataclasses.replace(frame, **buffers)
            for buffer in buffers.values():
                buffer[:] = 0

    actual = build_mapper(iterate_in_shared_buffers(), make_slam())

    expected = build_mapper(frames, make_slam())
    np.testing.assert_array_equal(list(actual.trajectory().values()), list(expected.trajectory().values()))
    torch.testing.assert_close(vars(actual.map.gaussians), vars(expected.map.gaussians), rtol=0, atol=0)


def test_close_stops_all_threads_and_leaves_the_map_readable():
    room = Room(seed=3, frames=200, width=160)
    frames = [room[index] for index in range(12)]
    threads_before = set(threading.enumerate())

    with create_mapper(KeyframeSlam()) as mapper:
        for frame in frames:
            mapper.add(frame)

    assert set(threading.enumerate()) <= threads_before
    assert len(mapper.trajectory()) == 12
    assert (mapper.occupancy().state == OCCUPIED).sum() > 1000
    mapper.close()
    with pytest.raises(UserError, match=r"add\(\) was called after close"):
        mapper.add(frames[0])


class DeferredSemantics:
    """Labels every pixel `wall`. Its `novelty` above 1 defers all segmentation to `finish`."""

    language = Language.closed(["floor", "wall"])
    novelty = 1.5

    def segment(self, frame):
        return Segments(np.zeros((4, 4), int), self.language.embed(["wall"]))


def test_query_and_occupancy_are_current_before_and_after_finish():
    mapper = create_mapper(semantics=DeferredSemantics())
    mapper.add(get_small_room()[0])
    user_index = MapIndex(mapper.map)
    assert mapper.query("wall") == user_index.find("wall") == []
    assert not mapper.occupancy().label.any()

    mapper.finish()

    occupancy = mapper.occupancy()
    assert (occupancy.label[occupancy.state == OCCUPIED] == 2).mean() > 0.99
    for instances in (mapper.query("wall"), user_index.find("wall")):
        assert sum(len(instance.points) for instance in instances) > 0.8 * (occupancy.state == OCCUPIED).sum()


def test_near_view_outweighs_distant_view():
    frame = get_small_room()[0]
    retracted_pose = frame.world_from_camera @ make_pose_from_twist(np.array([0.0, 0, -3, 0, 0, 0]))
    frames = [
        dataclasses.replace(
            frame,
            index=label,
            depth=np.full_like(frame.depth, depth),
            labels=np.full_like(frame.labels, label),
            world_from_camera=pose,
        )
        for label, (depth, pose) in enumerate([(4, retracted_pose), (1, frame.world_from_camera)])
    ]
    for ordered_frames in (frames, frames[::-1]):
        (instance,) = build_mapper(ordered_frames).query(CLASSES[1])
        assert compute_nearest_distances(instance.position[None], compute_world_points(frames[1]))[0] < 0.05


def test_each_chair_is_found_while_mapping():
    room = get_small_room()
    mapper = create_mapper()
    assert mapper.query("chair") == []
    for frame in room:
        mapper.add(frame)

    chairs = mapper.query("Chair")

    seats = room.scene[room.scene[:, 8] == CLASSES.index("chair")][::6, :2]
    radii = np.array([[np.linalg.norm(chair.points[:, :2] - seat, axis=1).max() for seat in seats] for chair in chairs])
    assert sorted(radii.argmin(1)) == [0, 1]
    assert radii.min(1).max() < 0.35
    with pytest.raises(UserError, match=r"Unknown class 'chiar'\. Did you mean chair"):
        mapper.query("chiar")


def test_adjacent_cups_are_separated_at_five_millimetres():
    index = MapIndex(get_room_map(), 0.005)
    scene = get_small_room().scene
    for name in ("red cup", "yellow cup"):
        (cup,) = index.find(name)
        assert np.abs(cup.box.mean(0) - scene[scene[:, 8] == CLASSES.index(name)][0, :3]).max() < 0.02
        assert 0.07 < cup.extent.min() < cup.extent.max() < 0.15
        assert len(cup.points) > 1000
