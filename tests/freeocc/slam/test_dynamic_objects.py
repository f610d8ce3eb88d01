import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.slam.interface import flush_slam
from scene4d.freeocc.slam.mast3r_cloud import split_cloud_by_keyframe
from scene4d.freeocc.slam.object_segmentation import segment_free_space_violations
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.freeocc.surfels import SurfelMap
from scene4d.geometry.se3 import transform_points
from scene4d.utils.errors import UserError
from tests.support.slam import add_occluder, compute_ate_cm, get_room_lap, reindex_frames, run_slam


def add_passer_by(frames, frame_indices, start, end, width_fraction, **options):
    """Move a board from `start` to `end`, which are fractions of the image width."""
    frames = list(frames)
    for index, left_fraction in zip(frame_indices, np.linspace(start, end, len(frame_indices)), strict=True):
        frames[index] = add_occluder(frames[index], left_fraction, width_fraction, **options)
    return frames


def measure_ate_cm(frames, mode="rgbd"):
    slam = KeyframeSlam(mode)
    run_slam(slam, frames)
    assert len(slam.trajectory()) == len(frames)
    return compute_ate_cm(slam, frames, "ate_rigid_cm" if mode == "rgbd" else "ate_cm")


def make_surfel_map(frame):
    return SurfelMap.from_depth(frame.depth, frame.camera.intrinsics.numpy().astype(float))


def test_passer_by_in_a_real_recording_leaves_the_error_as_without_it(real_data):
    frames = list(open_recording(real_data / "indoor/hololens")[:30])

    ate_cm = measure_ate_cm(add_passer_by(frames, range(10, 18), 0, 2 / 3, 1 / 3))

    assert ate_cm < measure_ate_cm(frames) + 0.2


@pytest.mark.parametrize(
    ("frame_indices", "start", "end", "width_fraction", "texture_shape"),
    [
        pytest.param(range(4, 20), -0.3, 0.4, 0.33, (24, 12), id="slow"),
        pytest.param(range(6, 14), 0.5, 0.0, 0.5, (12, 8), id="wide"),
        pytest.param(range(6, 18), 0.3, 0.33, 0.3, (40, 16), id="walking_ahead"),
        pytest.param(range(6, 14), 0.0, 0.6, 0.4, (1, 1), id="textureless"),
        pytest.param(range(12), 0.2, 0.7, 0.3, (24, 12), id="in_the_first_frame"),
    ],
)
@pytest.mark.parametrize(("mode", "first_index", "max_ate_cm"), [("rgbd", 0, 0.6), ("mono", 18, 1.0)])
def test_moving_object_does_not_drag_the_tracker(
    frame_indices, start, end, width_fraction, texture_shape, mode, first_index, max_ate_cm
):
    frames = reindex_frames(get_room_lap()[first_index : first_index + 22])
    frames = add_passer_by(frames, frame_indices, start, end, width_fraction, texture_shape=texture_shape)

    assert measure_ate_cm(frames, mode) < max_ate_cm


def test_passer_by_neither_drags_monocular_tracking_nor_gets_depth(real_data):
    static_frames = reindex_frames(open_recording(real_data / "indoor/hololens")[30:54])
    frames = add_passer_by(static_frames, range(10, 18), 0, 0.5, 0.5)
    slam = KeyframeSlam("mono")

    keyframes = run_slam(slam, frames).keyframes

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames, "ate_cm") < 2.5
    object_depths = [each.depth[frames[each.index].depth != static_frames[each.index].depth] for each in keyframes]
    assert (np.concatenate(object_depths) > 0).mean() < 0.01


def test_passer_by_before_a_static_monocular_camera_is_not_taken_for_parallax():
    frames = add_passer_by(reindex_frames(get_room_lap()[:1] * 12), range(12), 0.05, 0.4, 0.5)

    with pytest.raises(UserError, match="gives no depth"):
        run_slam(KeyframeSlam("mono"), frames)


def test_mast3r_cloud_is_split_by_keyframe_unless_it_was_reordered():
    frames = get_room_lap()[:9:4]
    rays = frames[0].camera.compute_rays().numpy()
    clouds = [
        transform_points(each.world_from_camera, (rays * each.depth[..., None]).reshape(-1, 3)) for each in frames
    ]
    rng = np.random.default_rng(0)
    clouds = [cloud[rng.random(len(cloud)) < 0.6].astype(np.float32) for cloud in clouds]  # the confidence threshold
    poses = np.array([frame.world_from_camera for frame in frames])
    points = np.concatenate(clouds)

    ordered = split_cloud_by_keyframe(points, poses, frames[0].camera)
    shuffled = split_cloud_by_keyframe(rng.permutation(points), poses, frames[0].camera)

    np.testing.assert_allclose(list(map(len, ordered)), list(map(len, clouds)), atol=10)
    assert list(map(len, shuffled)) == [len(points)] * 3


@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_static_scene_has_no_masks(mode):
    slam = KeyframeSlam(mode)

    run_slam(slam, get_room_lap()[:22])

    assert not any(keyframe.pyramid.has_moving_objects for keyframe in slam.graph.keyframes)


@pytest.mark.parametrize("mode", ["rgbd", "mono"])
def test_masks_survive_a_resume(mode):
    frames = add_passer_by(reindex_frames(get_room_lap()[18:34]), range(14), 0.2, 0.7, 0.3)
    original = KeyframeSlam(mode)
    for frame in frames[:9]:
        original.track(frame)
    flush_slam(original)
    assert any(keyframe.pyramid.has_moving_objects for keyframe in original.graph.keyframes)
    resumed = KeyframeSlam(mode)
    resumed.set_state(original.get_state(), frames)

    run_slam(original, frames[9:])
    run_slam(resumed, frames[9:])

    np.testing.assert_equal(resumed.trajectory(), original.trajectory())


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 20), st.floats(0.1, 0.4), st.floats(0.1, 0.4), st.floats(0.3, 0.6))
def test_mask_covers_an_object_in_free_space_and_little_else(index, left_fraction, width_fraction, depth):
    previous, current = get_room_lap()[index : index + 2]
    occluded = add_occluder(current, left_fraction, width_fraction, depth)
    views = [(make_surfel_map(previous), np.linalg.inv(previous.world_from_camera) @ current.world_from_camera)]

    mask = segment_free_space_violations(make_surfel_map(current), views)
    assert mask is None

    mask = segment_free_space_violations(make_surfel_map(occluded), [(make_surfel_map(current), np.eye(4))])
    is_on_object = occluded.depth != current.depth
    assert mask[is_on_object].all()
    assert mask[~is_on_object].mean() < 0.05
