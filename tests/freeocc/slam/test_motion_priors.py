from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated.room import Room
from scene4d.freeocc.slam.interface import flush_slam
from scene4d.freeocc.slam.motion_priors import integrate_gyroscope
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist, make_twist_from_pose
from scene4d.io.indoor import ImuSamples
from tests.support.slam import compute_ate_cm, get_room_lap, reindex_frames, run_slam

CAMERA_FROM_IMU = make_pose_from_twist(np.array([0.1, 0, 0.05, 1.2, -0.4, 0.7]))


def add_odometry(frames, jump_index=None):
    """Odometry in its own frame, with 2% too much distance, a drift in yaw, and optionally a jump of 1 m."""
    poses = [make_pose_from_twist(np.array([3, -2, 1, 0.3, 0.2, 1.0]))]
    for index in range(1, len(frames)):
        motion = np.linalg.inv(frames[index - 1].world_from_camera) @ frames[index].world_from_camera
        twist = make_twist_from_pose(motion) * [1.02, 1.02, 1.02, 1, 1, 1] + [index == jump_index, 0, 0, 0, 0.002, 0]
        poses.append(poses[-1] @ make_pose_from_twist(twist))
    return [replace(frame, odometry_from_camera=pose) for frame, pose in zip(frames, poses, strict=True)]


def add_gyroscope(frames):
    """Samples at a constant rate of rotation between frames, which are 1 s apart, with a bias of 0.01 rad/s."""
    result = []
    for previous, frame in zip([frames[0], *frames], frames, strict=False):
        rate = make_twist_from_pose(np.linalg.inv(previous.world_from_camera) @ frame.world_from_camera)[3:]
        rates = np.tile(CAMERA_FROM_IMU[:3, :3].T @ rate + 0.01, (51, 1))
        imu = ImuSamples(np.linspace(frame.time - 1, frame.time, 51), rates, np.zeros_like(rates), CAMERA_FROM_IMU)
        result.append(replace(frame, imu=imu))
    return result


def cover_lens(frames, indices):
    return [
        replace(frame, image=np.zeros_like(frame.image), depth=np.zeros_like(frame.depth))
        if frame.index in indices
        else frame
        for frame in frames
    ]


def test_odometry_bridges_frames_without_any_content():
    frames = cover_lens(add_odometry(get_room_lap()[:26]), range(5, 21))
    slam = KeyframeSlam()

    keyframes = run_slam(slam, frames).keyframes

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 3  # the odometry drifts by 3 cm and 2 degrees meanwhile
    assert [frame.index for frame in keyframes] == [*range(5), *range(21, 26)]
    assert slam.protocol["odometry_frames"] in (16, 17)


def test_jump_of_the_odometry_is_outvoted_by_the_images():
    frames = add_odometry(get_room_lap()[:12], jump_index=6)
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 0.3


def test_odometry_that_contradicts_the_images_bridges_nothing():
    frames = [
        replace(frame, odometry_from_camera=np.linalg.inv(frame.world_from_camera)) for frame in get_room_lap()[:8]
    ]
    slam = KeyframeSlam()

    run_slam(slam, cover_lens(frames, range(5, 8)))

    assert list(slam.trajectory()) == [0, 1, 2, 3, 4]


def test_gyroscope_tracks_sudden_rotations_without_texture():
    room = Room(3, frames=6, width=224)
    for index, roll in enumerate([0, 0.7, -0.1, 0.6, -0.2, 0.5]):
        twist = np.array([0.01 * index, 0, 0, 0, 0, roll])
        room.poses[index] = get_room_lap()[20].world_from_camera @ make_pose_from_twist(twist)
    frames = reindex_frames(replace(frame, image=np.full_like(frame.image, 128)) for frame in room)
    with_gyroscope = KeyframeSlam()
    without_gyroscope = KeyframeSlam()

    run_slam(with_gyroscope, add_gyroscope(frames))
    run_slam(without_gyroscope, frames)

    assert len(with_gyroscope.trajectory()) == len(frames) > len(without_gyroscope.trajectory())
    assert compute_ate_cm(with_gyroscope, frames) < 0.5


@pytest.mark.parametrize("add_sensor", [add_odometry, add_gyroscope])
def test_motion_sensors_survive_a_resume(add_sensor):
    frames = cover_lens(add_sensor(get_room_lap()[:8]), [3, 4])
    original = KeyframeSlam()
    for frame in frames[:4]:
        original.track(frame)
    flush_slam(original)
    resumed = KeyframeSlam()
    resumed.set_state(original.get_state(), frames)

    run_slam(original, frames[4:])
    run_slam(resumed, frames[4:])

    np.testing.assert_equal(resumed.trajectory(), original.trajectory())
    assert resumed.protocol == original.protocol


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(0, 0.4), st.floats(0.5, 1), st.floats(-2, 2))
def test_gyroscope_integration_follows_a_known_rotation(start_time, end_time, speed):
    def get_orientation(times):
        return Rotation.from_euler("zyx", np.outer(times, [speed, 0.8, -0.5]))

    times = np.linspace(0, 1, 201)
    rates = (get_orientation(times - 1e-6).inv() * get_orientation(times + 1e-6)).as_rotvec() / 2e-6
    imu = ImuSamples(times, rates @ CAMERA_FROM_IMU[:3, :3], np.zeros_like(rates), CAMERA_FROM_IMU)

    actual = integrate_gyroscope(imu, start_time, end_time)

    expected = (get_orientation([start_time]).inv() * get_orientation([end_time])).as_matrix()[0]
    np.testing.assert_allclose(actual[:3, :3], expected, atol=1e-4)
    assert integrate_gyroscope(imu, start_time, 1.5) is None
