from dataclasses import replace
from functools import reduce

import cv2
import numpy as np
import pytest

from scene4d.freeocc.slam.feed_forward import FeedForwardSlam
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import ResumableSlam, SlamUpdate, close_slam, flush_slam
from scene4d.freeocc.slam.saved import DroidRun, Mast3rRun
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist, scale_translation
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import write_trajectory
from scene4d.utils.errors import UserError
from tests.support.saved_runs import write_droid_run, write_mast3r_run
from tests.support.slam import (
    add_occluder,
    compute_ate_cm,
    compute_depth_ratios,
    get_room_lap,
    reindex_frames,
    run_slam,
)

BACK_END_NAMES = ["default", "given", "feed_forward", "droid", "mast3r"]


@pytest.fixture(scope="module")
def frames():
    return reindex_frames(get_room_lap()[:18])


def remove_poses(frames):
    return [replace(frame, world_from_camera=None) for frame in frames]


def assert_poses_and_depth_share_a_scale(slam, update, frames, tolerance):
    """The scale must be 1 if the back end is metric."""
    ratios = compute_depth_ratios(update.keyframes, frames)
    scale = 1 if slam.metric else np.median(ratios)
    assert np.median(np.abs(ratios / scale - 1)) < tolerance
    first = update.keyframes[0]
    for frame in update.keyframes + update.observations:
        actual = np.linalg.inv(first.world_from_camera) @ frame.world_from_camera
        expected = np.linalg.inv(frames[first.index].world_from_camera) @ frames[frame.index].world_from_camera
        np.testing.assert_allclose(actual, scale_translation(expected, scale), atol=2 * tolerance)


def make_noisy_predictor(frames):
    """Return ground truth with 10% depth outliers, in a random world frame and scale per window."""

    def predict_window(window):
        assert all(frame.depth is None and frame.world_from_camera is None for frame in window)
        assert all(np.array_equal(frame.image, frames[frame.index].image) for frame in window)
        rng = np.random.default_rng(window[-1].index)
        window_from_world = make_pose_from_twist(rng.normal(size=6))
        scale = rng.uniform(0.2, 5)
        ground_truth = [frames[frame.index] for frame in window]
        depth = np.stack([scale * cv2.resize(frame.depth, (112, 84)) for frame in ground_truth])
        depth[rng.random(depth.shape) < 0.1] *= 3
        depth[:, :5] = np.nan
        poses = [window_from_world @ scale_translation(frame.world_from_camera, scale) for frame in ground_truth]
        return depth, np.ones_like(depth), np.stack(poses)

    return predict_window


def make_back_end_factory(name, frames, directory, mode="rgbd"):
    """A saved run has frames 0, 4 and 8 as keyframes."""
    if name == "droid":
        path = write_droid_run(directory / "run.pth", frames[:9:4], [0, 4, 8])
        return lambda: DroidRun(path, stride=1, mode=mode)
    if name == "mast3r":
        path = write_mast3r_run(directory, frames[:9:4], np.float32([0, 4, 8]) / 30)
        return lambda: Mast3rRun(path, mode)
    if name == "feed_forward":
        return lambda: FeedForwardSlam(make_noisy_predictor(frames), mode, window=6, flow=0.01)
    return lambda: {"default": KeyframeSlam, "given": GivenPoses}[name](mode)


def assert_updates_equal(actual, expected):
    for actual_frames, expected_frames in (
        (actual.keyframes, expected.keyframes),
        (actual.observations, expected.observations),
    ):
        assert [frame.index for frame in actual_frames] == [frame.index for frame in expected_frames]
        for actual_frame, expected_frame in zip(actual_frames, expected_frames, strict=True):
            np.testing.assert_array_equal(actual_frame.image, expected_frame.image)
            np.testing.assert_array_equal(actual_frame.depth, expected_frame.depth)
            np.testing.assert_array_equal(actual_frame.world_from_camera, expected_frame.world_from_camera)
    np.testing.assert_equal(actual.moved, expected.moved)


@pytest.mark.parametrize("name", BACK_END_NAMES)
@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_reused_buffers_give_the_same_result_as_fresh_arrays(frames, tmp_path, name, mode):
    frames = frames[:12]
    make_slam = make_back_end_factory(name, frames, tmp_path, mode)
    buffers = {field: getattr(frames[0], field).copy() for field in ("image", "depth", "world_from_camera")}

    def stream_through_buffers():
        for frame in frames:
            for field, buffer in buffers.items():
                buffer[:] = getattr(frame, field)
            yield replace(frame, **buffers)
        for buffer in buffers.values():
            buffer[:] = 0

    expected_slam = make_slam()
    actual_slam = make_slam()
    assert_updates_equal(run_slam(actual_slam, stream_through_buffers()), run_slam(expected_slam, frames))
    np.testing.assert_equal(actual_slam.trajectory(), expected_slam.trajectory())


@pytest.mark.parametrize("name", BACK_END_NAMES)
@pytest.mark.parametrize("width_fraction", [0.1, 0.6, 0.8])
def test_obstacle_before_a_static_camera_is_published_at_the_camera_pose(frames, tmp_path, name, width_fraction):
    stream = reindex_frames(frames[:11] + [add_occluder(frames[10], 0.1, width_fraction)] * 5)
    slam = make_back_end_factory(name, stream, tmp_path)()

    update = reduce(SlamUpdate.merge_with, [*map(slam.track, stream), *flush_slam(slam)])
    if name in ("droid", "mast3r"):  # their scale, and so every pose, is known only at the end
        update = slam.finish()
    close_slam(slam)

    assert {frame.index for frame in update.keyframes + update.observations} >= set(range(11, 16))
    assert_poses_and_depth_share_a_scale(slam, update, stream, 0.01)


@pytest.mark.parametrize(
    ("name", "mode", "stop_index"),
    [
        ("default", "rgbd", 4),
        ("default", "rgbd", 16),
        ("default", "mono", 1),
        ("default", "mono", 9),
        ("given", "rgbd", 13),
        ("given", "mono", 9),
        ("feed_forward", "rgbd", 14),
        ("feed_forward", "mono", 9),
    ],
)
def test_resumed_back_end_equals_an_uninterrupted_one(frames, tmp_path, name, mode, stop_index):
    black_frame = replace(frames[0], image=0 * frames[0].image, depth=None, world_from_camera=None)
    stream = reindex_frames(frames[:12] + [frames[11]] * 3 + [black_frame] * (name == "default") + frames[12:])
    make_slam = make_back_end_factory(name, stream, tmp_path, mode)
    original = make_slam()
    for frame in stream[:stop_index]:
        original.track(frame)
    flush_slam(original)
    assert isinstance(original, ResumableSlam)
    np.savez(tmp_path / "state.npz", **original.get_state())
    state = dict(np.load(tmp_path / "state.npz"))

    resumed = make_slam()
    resumed.set_state(state, [stream[index] for index in state["frame_indices"]])

    assert_updates_equal(run_slam(resumed, stream[stop_index:]), run_slam(original, stream[stop_index:]))
    np.testing.assert_equal(resumed.trajectory(), original.trajectory())
    assert resumed.protocol == original.protocol


def test_resume_without_a_required_frame_names_it(frames):
    with KeyframeSlam(lag=0) as slam:
        slam.track(frames[0])
        with pytest.raises(UserError, match="frame 0 of the saved state"):
            KeyframeSlam().set_state(slam.get_state(), frames[1:])


def test_given_poses_split_into_keyframes_observations_and_untracked_frames(frames):
    stream = [frames[0], frames[0], *remove_poses(frames[1:2]), replace(frames[2], depth=None), frames[3]]
    slam = GivenPoses()

    update = run_slam(slam, reindex_frames(stream))

    assert [keyframe.index for keyframe in update.keyframes] == [0, 4]
    assert [observation.index for observation in update.observations] == [1]
    assert list(slam.trajectory()) == [0, 1, 3, 4]
    with pytest.raises(UserError, match="has none"):
        run_slam(GivenPoses(), remove_poses(frames))


def test_trajectory_file_gives_metric_stereo_depth(frames, tmp_path):
    poses_in_centimetres = [scale_translation(frame.world_from_camera, 100.0) for frame in frames[:12]]
    write_trajectory(tmp_path / "trajectory.txt", range(12), poses_in_centimetres)
    slam = GivenPoses("mono", trajectory_file=tmp_path / "trajectory.txt")
    slam.set_pose_convention(PoseConvention(units="cm"))

    update = run_slam(slam, [replace(frame, depth=None) for frame in remove_poses(frames)])

    assert_poses_and_depth_share_a_scale(slam, update, frames, 0.03)
    assert list(slam.trajectory()) == list(range(12))


def test_given_spacing_takes_effect_in_mono_mode(frames):
    default_count = len(run_slam(GivenPoses("mono"), frames).keyframes)
    assert len(run_slam(GivenPoses("mono", spacing=0.05, turn_degrees=3), frames).keyframes) > default_count


@pytest.mark.parametrize(("mode", "file_name"), [("rgbd", "run.pth"), ("mono", "directory")])
def test_droid_reconstruction_is_read(frames, tmp_path, mode, file_name):
    indices = [0, 2, 4, 8, 10]
    path = write_droid_run(tmp_path / file_name, [frames[index] for index in indices], np.divide(indices, 2))
    slam = DroidRun(path, stride=2, mode=mode)

    update = run_slam(slam, remove_poses(frames))

    assert_poses_and_depth_share_a_scale(slam, update, frames, 0.01)
    assert list(slam.trajectory()) == indices
    with pytest.raises(UserError, match="stride"):
        run_slam(DroidRun(path, stride=3, mode=mode), frames)


@pytest.mark.parametrize("frame_count", [18, 13], ids=["complete", "stopped_early"])
def test_droid_timestamps_follow_the_lexicographic_order_of_unpadded_names(frames, tmp_path, frame_count):
    frames = [replace(frame, name=str(frame.index)) for frame in frames]
    keyframes = sorted(frames, key=lambda frame: f"{frame.name}.jpg")[::2]
    slam = DroidRun(write_droid_run(tmp_path / "run.pth", keyframes, range(len(keyframes))), stride=2)

    update = run_slam(slam, remove_poses(frames[:frame_count]))

    assert list(slam.trajectory()) == [index for index in (0, 2, 4, 6, 8, 10, 12, 14, 16) if index < frame_count]
    assert_poses_and_depth_share_a_scale(slam, update, frames, 0.01)


def test_file_that_is_no_droid_reconstruction_is_rejected(tmp_path):
    (tmp_path / "run.pth").write_text("some text")
    with pytest.raises(UserError, match="not a DROID-SLAM reconstruction"):
        DroidRun(tmp_path / "run.pth")


@pytest.mark.parametrize(("mode", "frame_rate"), [("rgbd", None), ("mono", None), ("mono", 25)])
def test_mast3r_run_on_an_image_directory_is_read(frames, tmp_path, mode, frame_rate):
    if frame_rate:  # the images were extracted from the video that is mapped
        frames = [replace(frame, name=str(frame.index), time=frame.index / frame_rate) for frame in frames]
    slam = Mast3rRun(write_mast3r_run(tmp_path, frames[::4], np.arange(0, 18, 4, np.float32) / 30), mode)

    update = run_slam(slam, remove_poses(frames))

    assert_poses_and_depth_share_a_scale(slam, update, frames, 0.01)
    assert list(slam.trajectory()) == [0, 4, 8, 12, 16]


@pytest.mark.parametrize(
    ("frame_rate", "subsample", "jitter"), [(30, 1, 0), (30000 / 1001, 2, 0), (5, 1, 0), (24, 1, 0.1)]
)
def test_mast3r_timestamps_of_a_video_are_one_image_early(frames, tmp_path, frame_rate, subsample, jitter):
    frames = [
        replace(frame, name=str(frame.index), time=(frame.index + jitter * np.sin(frame.index)) / frame_rate)
        for frame in frames
    ]
    timestamps = [0.0] + [index / frame_rate for index in range(len(frames) // subsample)]  # frame 0 is read twice
    image_indices = [0, 1, 3, 6, 8]
    keyframes = [frames[index * subsample] for index in image_indices]
    path = write_mast3r_run(tmp_path, keyframes, [timestamps[index] for index in image_indices])
    slam = Mast3rRun(path, "mono", subsample)

    update = run_slam(slam, remove_poses(frames))

    assert list(slam.trajectory()) == [keyframe.index for keyframe in keyframes]
    assert_poses_and_depth_share_a_scale(slam, update, frames, 0.01)
    with pytest.raises(UserError, match=r"set slam\.subsample"):
        run_slam(Mast3rRun(path, "mono", 3 - subsample), remove_poses(frames))


@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_windows_with_different_world_frames_and_scales_are_aligned(frames, mode):
    stream = reindex_frames([frames[0], *frames, frames[-1]])
    slam = FeedForwardSlam(make_noisy_predictor(stream), mode, window=6, flow=0.01)

    update = run_slam(slam, stream)

    assert_poses_and_depth_share_a_scale(slam, update, stream, 0.015)
    assert 1 not in [keyframe.index for keyframe in update.keyframes]  # it has no optical flow
    assert list(slam.trajectory()) == list(range(len(stream)))
    assert slam.protocol["windows"] >= 4
    assert compute_ate_cm(slam, stream, "ate_cm") < 2
