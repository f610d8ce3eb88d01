from dataclasses import replace

import cv2
import numpy as np
import pytest

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.slam import keyframe_graph
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.utils.errors import UserError
from tests.support.slam import compute_ate_cm, compute_depth_ratios, get_room_lap, reindex_frames, run_slam


def cover_lens(frame):
    noise = np.random.default_rng(frame.index).integers(0, 6, frame.image.shape, np.uint8)
    return replace(frame, image=noise, depth=np.zeros_like(frame.depth))


def stack_poses(slam):
    return np.array(list(slam.trajectory().values()))


def test_second_lap_closes_a_loop_and_adds_few_keyframes():
    frames = reindex_frames(get_room_lap() + get_room_lap()[:30])
    slam = KeyframeSlam()

    update = run_slam(slam, frames)

    trajectory = slam.trajectory()
    assert len(trajectory) == len(frames)
    assert compute_ate_cm(slam, frames) < 1
    assert slam.protocol["loops"] > 0
    assert sum(keyframe.pyramid.index >= 85 for keyframe in slam.graph.keyframes) <= 2
    for keyframe in update.keyframes:  # the mapper receives the final poses
        np.testing.assert_allclose(keyframe.world_from_camera, trajectory[keyframe.index], atol=1e-12)


def test_poses_are_independent_of_reference_poses_and_lag():
    frames = get_room_lap()[:14]
    synchronous_slam = KeyframeSlam(lag=0)
    lagging_slam = KeyframeSlam(lag=8)

    run_slam(synchronous_slam, frames)
    run_slam(lagging_slam, [replace(frame, world_from_camera=np.eye(4)) for frame in frames])

    np.testing.assert_array_equal(stack_poses(synchronous_slam), stack_poses(lagging_slam))


def test_poses_are_bit_identical_with_spare_cores(monkeypatch):
    frames = reindex_frames(get_room_lap()[:12] + get_room_lap()[30:6:-1])
    results = []
    for has_spare_cores in (False, True):
        monkeypatch.setattr(keyframe_graph, "HAS_SPARE_CORES", has_spare_cores)
        slam = KeyframeSlam()
        run_slam(slam, frames)
        assert slam.protocol["loops"] > 0
        results.append(stack_poses(slam))
    np.testing.assert_array_equal(*results)


def test_icp_tracks_frames_without_texture():
    room = Room(3, frames=240, width=224)
    frames = [room[index] for index in range(24)]
    frames[6:18] = [replace(frame, image=np.full_like(frame.image, 128)) for frame in frames[6:18]]
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 1.5


def test_camera_is_relocalised_after_a_covered_lens():
    lap = get_room_lap()
    frames = reindex_frames(lap[:22] + [cover_lens(frame) for frame in lap[:4]] + lap[2:8])
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert set(range(len(frames))) - set(slam.trajectory()) == {22, 23, 24, 25}
    assert compute_ate_cm(slam, frames) < 1


def test_submaps_merge_when_they_overlap():
    frames = reindex_frames(get_room_lap()[:12] + get_room_lap()[36:6:-1])
    slam = KeyframeSlam()

    update = run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 1
    assert not update.restart
    np.testing.assert_array_equal(slam.trajectory()[0], np.eye(4))


@pytest.mark.parametrize(("second_length", "expected_indices"), [(8, range(12)), (20, range(12, 32))])
def test_only_the_larger_of_two_disjoint_submaps_is_published(second_length, expected_indices):
    frames = reindex_frames(get_room_lap()[:12] + get_room_lap(4)[:second_length])
    slam = KeyframeSlam()

    update = run_slam(slam, frames)

    assert list(slam.trajectory()) == list(expected_indices)
    assert {keyframe.index for keyframe in update.keyframes} <= set(expected_indices)
    assert update.restart == (expected_indices[0] > 0)


def test_repeated_texture_closes_no_loop():
    template = get_room_lap()[0]
    noise = np.random.default_rng(0).normal(size=(168, 1224)).astype(np.float32)
    wall = (128 + 300 * cv2.GaussianBlur(noise, (0, 0), 2)).clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)
    wall[:, -224:] = wall[:, :224]
    frames = []
    for left in range(0, 1001, 10):
        pose = np.eye(4)
        pose[0, 3] = 2 * left / float(template.camera.intrinsics[0])
        image = wall[:, left : left + 224].copy()
        frames.append(replace(template, image=image, depth=np.full_like(template.depth, 2), world_from_camera=pose))
    frames = reindex_frames(frames)
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 3


def test_monocular_poses_and_depth_are_metric_with_camera_height():
    frames = get_room_lap()[:45]
    slam = KeyframeSlam("mono", camera_height=1.4)

    update = run_slam(slam, [replace(frame, depth=np.full_like(frame.depth, 7)) for frame in frames])

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames, "ate_cm") < 3
    assert np.mean([keyframe.depth > 0 for keyframe in update.keyframes]) > 0.6
    assert np.abs(compute_depth_ratios(update.keyframes, frames) - 1).mean() < 0.08


def test_monocular_scale_is_arbitrary_without_a_known_distance():
    frames = get_room_lap()[:14]
    distance = np.linalg.norm(frames[0].world_from_camera[:3, 3] - frames[13].world_from_camera[:3, 3])
    slam = KeyframeSlam("mono", known_distance=[0, 13, float(distance)])

    update = run_slam(slam, frames)

    assert np.median(compute_depth_ratios(update.keyframes, frames)) == pytest.approx(1, abs=0.04)
    assert slam.metric
    assert KeyframeSlam("mono").protocol["scale"] == "arbitrary"


def test_monocular_pure_rotation_is_rejected():
    template = get_room_lap()[0]
    camera_matrix = template.camera.compute_matrix().numpy()
    frames = []
    for index in range(15):
        rotation = cv2.Rodrigues(np.array([0.003, 0.015, 0.005]) * index)[0]
        homography = camera_matrix @ rotation @ np.linalg.inv(camera_matrix)
        frames.append(replace(template, index=index, image=cv2.warpPerspective(template.image, homography, (224, 168))))

    with pytest.raises(UserError, match="gives no depth"):
        run_slam(KeyframeSlam("mono"), frames)


def test_rgbd_without_depth_suggests_mono():
    with pytest.raises(UserError, match="mode=mono"):
        run_slam(KeyframeSlam(), [replace(frame, depth=None) for frame in get_room_lap()[:3]])


@pytest.mark.parametrize(
    ("name", "frame_slice", "max_ate_cm"),
    [("hololens", slice(150, 200, 2), 4), ("rgbd_dataset_freiburg1_rpy", slice(None, None, 4), 2)],
)
def test_real_recordings_with_wide_baselines_and_motion_blur(real_data, name, frame_slice, max_ate_cm):
    frames = list(open_recording(real_data / "indoor" / name)[frame_slice])
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < max_ate_cm


def test_new_views_of_a_densely_covered_location_add_few_keyframes(monkeypatch):
    monkeypatch.setattr("scene4d.freeocc.slam.keyframe_selection._RECENT_KEYFRAME_COUNT", 4)
    room = Room(3, frames=50, width=224)
    for index in range(50):  # a Lissajous curve, which never repeats a view
        twist = np.array([0.3, 0.2, 0.2, 0, 0.1, 0]) * np.sin(index * np.array([0.37, 0.53, 0.29, 0, 0.43, 0]))
        room.poses[index] = get_room_lap()[20].world_from_camera @ make_pose_from_twist(twist)
    frames = list(room)
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 0.6
    assert sum(keyframe.pyramid.index >= 25 for keyframe in slam.graph.keyframes) <= 2
