"""The checks of a recording against its frames. Faults are made here, independently of `PoseConvention`."""

import itertools
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation

from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.io.pose_convention import PoseConvention
from scene4d.utils.errors import UserError
from tests.support.recordings import (
    BODY_FROM_OPTICAL,
    get_walk,
    make_recording,
    map_poses,
    render_path,
    write_sequence_directory,
    write_tum_directory,
)

TIMES = 1000 + np.arange(16) / 10


def check_frames(frames, units_per_metre=1000, **options):
    return check_recording(make_recording(frames, units_per_metre), **{"requires_poses": True} | options)


def get_error_message(frames, **options):
    with pytest.raises(UserError) as error:
        check_frames(frames, **options)
    return str(error.value)


def parse_numbers(message, key):
    return np.array(re.search(rf"{key}=\[(.*?)\]", message)[1].split(","), float)


def scale_translation(pose, factor):
    return np.vstack([pose[:3] * (1, 1, 1, factor), pose[3]])


def convert_to_opengl(pose):
    return pose @ np.diag([1, -1, -1, 1])


def remove_poses(frames):
    return map_poses(frames, lambda pose: None)


def remove_texture(frames):
    return [replace(frame, image=np.full_like(frame.image, 128)) for frame in frames]


def add_odometry_drift(frames):
    """Make each step 10% too long, with noise and a bias of 0.2 degrees in yaw."""
    rng = np.random.default_rng(0)
    drifted = [frames[0]]
    for previous, frame in itertools.pairwise(frames):
        step = scale_translation(np.linalg.inv(previous.world_from_camera) @ frame.world_from_camera, 1.1)
        step[:3, 3] += rng.normal(0, 0.005, 3)
        step[:3, :3] = step[:3, :3] @ Rotation.from_rotvec(rng.normal((0, 0.2, 0), 0.1), degrees=True).as_matrix()
        drifted.append(replace(frame, world_from_camera=drifted[-1].world_from_camera @ step))
    return drifted


def add_passer_by(frames):
    """Move a textured board, a third of the image wide and 0.9 m away, across the view."""
    height, width = frames[0].depth.shape
    pattern = np.random.default_rng(0).integers(256, size=(24, 12, 3), dtype=np.uint8)
    board = cv2.resize(pattern, (width // 3, height), interpolation=cv2.INTER_NEAREST)
    occluded = []
    for index, frame in enumerate(frames):
        columns = np.arange(width // 3) + index * (width - width // 3) // len(frames)
        occluded.append(replace(frame, image=frame.image.copy(), depth=frame.depth.copy()))
        occluded[-1].image[:, columns] = board
        occluded[-1].depth[:, columns] = 0.9
    return occluded


def widen_depth_view(frames, factor=1.3):
    """Return the frames with depth from a lens of a shorter focal length, and that lens's camera matrix."""
    matrix = frames[0].camera.compute_matrix().double().numpy()
    depth_matrix = matrix @ np.diag([1 / factor, 1 / factor, 1])
    warp = (depth_matrix @ np.linalg.inv(matrix))[:2]
    size = frames[0].depth.shape[::-1]
    depths = [cv2.warpAffine(frame.depth, warp, size, flags=cv2.INTER_NEAREST) for frame in frames]
    return [replace(frame, depth=depth) for frame, depth in zip(frames, depths, strict=True)], depth_matrix


def displace_poses(frames, indices, metres):
    offset = np.zeros((4, 4))
    offset[0, 3] = metres
    return [
        replace(frame, world_from_camera=frame.world_from_camera + offset * (frame.index in indices))
        for frame in frames
    ]


def compute_depth_match(actual, expected):
    return (np.abs(actual.depth / expected.depth - 1) < 0.03).mean()


VALID_RECORDINGS = {
    "camera 20 cm above the floor": lambda: render_path(lambda t: (1.4 + t, 1.4, 0.35, 0.9 * np.cos(2 * t), 0.3)),
    "sliding over a blank floor": lambda: remove_texture(render_path(lambda t: (1.4 + t / 2, 1.4, 0.35, 0, 1.3))),
    "drone": lambda: render_path(lambda t: (1.6 + 1.5 * t, 1.6 + t, 2.4, t, 1.4)),
    "pure rotation with drift": lambda: add_odometry_drift(render_path(lambda t: (1.6, 1.6, 1.3, t, 0.2))),
    "stationary with drift": lambda: add_odometry_drift([get_walk()[0]] * 12),
    "stationary with a passer-by": lambda: add_passer_by([get_walk()[0]] * 12),
    "blank walls with drift": lambda: remove_texture(add_odometry_drift(get_walk())),
    "passer-by": lambda: add_passer_by(get_walk()),
    "drift": lambda: add_odometry_drift(get_walk()),
    "gap": lambda: get_walk()[:6] + render_path(lambda t: (4.5, 4, 1.3, 2 + t / 2, 0.2), 6),
    "one frame": lambda: get_walk()[:1],
    "far from the origin": lambda: displace_poses(get_walk(), range(16), 5e5),
}


@pytest.mark.parametrize("uses_depth", [True, False])
@pytest.mark.parametrize("name", VALID_RECORDINGS)
def test_valid_recording_is_accepted_unchanged(name, uses_depth):
    frames = VALID_RECORDINGS[name]()

    recording = check_frames(frames, uses_depth=uses_depth)

    assert recording.depth_scale == 1000
    assert len(recording.poses) == len(frames)


def test_report_gives_the_scale_and_the_agreement():
    report = check_frames(get_walk()).check_report

    assert report.depth_agreement > 0.9
    assert "1000 units per metre (usual for this layout, confirmed by the poses)" in report.format_summary()


@pytest.mark.parametrize(
    ("store_pose", "settings"),
    [
        (convert_to_opengl, {"axes": "opengl"}),
        (np.linalg.inv, {"direction": "camera_from_world"}),
        (lambda pose: scale_translation(pose, 100), {"units": "cm"}),
        (lambda pose: np.diag([1, -1, 1, 1]) @ pose @ np.diag([1, -1, 1, 1]), {"axes": "unity"}),
        (
            lambda pose: scale_translation(np.linalg.inv(pose @ BODY_FROM_OPTICAL.T), 1000),
            {"axes": "ros", "direction": "camera_from_world", "units": "mm"},
        ),
    ],
)
def test_wrong_convention_is_refused_with_the_setting_that_fits(tmp_path, store_pose, settings):
    directory = write_sequence_directory(tmp_path, map_poses(get_walk(), store_pose))
    overrides = " ".join(f"poses.{key}={value}" for key, value in settings.items())

    with pytest.raises(UserError, match=re.escape(f"Set {overrides}, which fits")):
        check_recording(open_recording(directory, check=False), requires_poses=True)

    recording = open_recording(directory, poses=PoseConvention(**settings))
    np.testing.assert_allclose(recording.poses[7], get_walk()[7].world_from_camera, atol=1e-6)


def test_wrong_convention_is_found_without_texture_or_without_depth():
    frames = map_poses(get_walk(), convert_to_opengl)
    assert "Set poses.axes=opengl," in get_error_message(remove_texture(frames))
    assert "Set poses.axes=opengl," in get_error_message(frames, uses_depth=False)
    centimetre_frames = map_poses(get_walk(), lambda pose: scale_translation(pose, 100))
    assert "Set poses.units=cm," in get_error_message(centimetre_frames, uses_depth=False)


def test_scalar_first_quaternions_are_refused_with_the_setting_that_fits(tmp_path):
    directory = write_tum_directory(tmp_path, get_walk(), TIMES, quaternion_order="wxyz")

    with pytest.raises(UserError, match=r"Set poses\.quaternion_order=wxyz, which fits"):
        check_recording(open_recording(directory, check=False), requires_poses=True)

    recording = open_recording(directory, poses=PoseConvention(quaternion_order="wxyz"))
    np.testing.assert_allclose(recording.poses[7], get_walk()[7].world_from_camera, atol=1e-5)


def test_poses_of_the_robots_base_are_refused_with_the_cameras_mount():
    base_from_camera = np.eye(4)
    base_from_camera[:3, :3] = Rotation.from_euler("y", 20, degrees=True).as_matrix()
    base_from_camera[:3, 3] = (0.3, 0, 0)
    frames = map_poses(get_walk(), lambda pose: pose @ np.linalg.inv(base_from_camera @ BODY_FROM_OPTICAL))

    message = get_error_message(frames)

    mount = parse_numbers(message, "Set poses.axes=ros poses.mount")
    np.testing.assert_allclose(mount[:2], (0.3, 0), atol=0.08)
    np.testing.assert_allclose(Rotation.from_quat(mount[3:]).as_rotvec(degrees=True), (0, 20, 0), atol=2)


def test_late_poses_are_refused_with_their_time_offset(tmp_path):
    frames = render_path(lambda t: (1.6 + t, 1.6, 1.3, 0.6 + 0.4 * np.sin(9 * t), 0.2), 24)
    stored_frames = [
        replace(frame, world_from_camera=earlier.world_from_camera)
        for earlier, frame in zip(frames, frames[2:], strict=False)
    ]
    assert "Set poses.time_offset=-2," in get_error_message(stored_frames)

    recording = open_recording(write_sequence_directory(tmp_path, stored_frames), poses=PoseConvention(time_offset=-2))
    np.testing.assert_allclose(recording.poses[3], frames[5].world_from_camera, atol=1e-6)


def test_poses_of_another_scale_or_motion_are_refused():
    message = get_error_message(map_poses(get_walk(), lambda pose: scale_translation(pose, 2.2)))
    assert float(re.search(r"poses.units=([\d.]+)", message)[1]) == pytest.approx(1 / 2.2, rel=0.08)
    assert "No usual convention fits" in get_error_message(map_poses(get_walk(), lambda pose: np.eye(4)))


@pytest.mark.parametrize(
    ("indices", "metres", "message"),
    [
        ([6], 50, "frame 6 is an outlier"),
        ([6, 7], 50, "frame 6 and the next 1 are outliers"),
        ([14, 15], 50, "frame 14 and the next 1 are outliers"),
        ([6, 7, 8], 2, "frame 6 is an outlier"),
        (range(9, 16), 2, "frame 9 is an outlier"),
    ],
)
def test_outlier_poses_are_named(indices, metres, message):
    assert message in get_error_message(displace_poses(get_walk(), indices, metres))


def test_wrong_poses_that_are_not_required_are_left_out():
    recording = check_frames(map_poses(get_walk(), convert_to_opengl), requires_poses=False)

    assert not recording.poses
    assert "poses.axes=opengl" in recording.check_report.to_protocol()["reference poses"]


def test_poses_determine_the_depth_scale(tmp_path):
    sequence = open_recording(write_sequence_directory(tmp_path / "a", get_walk(), units_per_metre=5000))
    tum = open_recording(write_tum_directory(tmp_path / "b", get_walk(), TIMES, units_per_metre=1000))

    for recording, expected_scale in ((sequence, 5000), (tum, 1000)):
        assert recording.check_report.depth_scale == expected_scale
        np.testing.assert_allclose(recording[3].depth, get_walk()[3].depth, atol=1e-3)
    with pytest.raises(UserError, match="Set depth_scale=5000"):
        open_recording(tmp_path / "a", depth_scale=1000)


def scale_depth(frames, factor):
    return [replace(frame, depth=factor * frame.depth) for frame in frames]


def invert_depth(frames):
    return [replace(frame, depth=np.where(frame.depth > 0, 4 / frame.depth.clip(0.1), 0)) for frame in frames]


def test_doubtful_depth_scale_without_poses_is_asked_for(tmp_path):
    directory = write_sequence_directory(tmp_path / "a", remove_poses(get_walk()[:4]), units_per_metre=5000)
    with pytest.raises(UserError, match="Set depth_scale=5000 or depth_scale=1000"):
        open_recording(directory)
    np.testing.assert_allclose(open_recording(directory, depth_scale=5000)[0].depth, get_walk()[0].depth, atol=1e-3)

    directory = write_tum_directory(tmp_path / "b", get_walk()[:4], TIMES[:4], units_per_metre=1000)
    (directory / "groundtruth.txt").unlink()
    with pytest.raises(UserError, match="Set depth_scale=1000 or depth_scale=5000"):
        open_recording(directory)


def test_hall_without_poses_opens_once_its_scale_is_confirmed(tmp_path):
    frames = remove_poses(scale_depth(get_walk()[:4], 6))
    hall = open_recording(write_sequence_directory(tmp_path / "a", frames), depth_scale=1000)
    np.testing.assert_allclose(hall[0].depth, frames[0].depth, atol=1e-3)


def test_millimetres_stored_at_5000_units_per_metre_are_refused_without_poses():
    frames = [replace(frame, depth=frame.depth.round(3)) for frame in remove_poses(get_walk()[:4])]
    message = get_error_message(frames, units_per_metre=5000, requires_poses=False)
    assert "Set depth_scale=5000 or depth_scale=1000" in message


@pytest.mark.parametrize("frame_count", [16, 1])
def test_disparity_stored_as_depth_is_refused(frame_count):
    frames = remove_poses(invert_depth(get_walk()[:frame_count]))
    assert "hold disparity or inverse depth" in get_error_message(frames, requires_poses=False)


def test_unregistered_depth_is_registered_by_its_calibration_or_refused(tmp_path):
    frames, depth_matrix = widen_depth_view(get_walk())
    directory = write_sequence_directory(tmp_path, frames)

    with pytest.raises(UserError, match="not registered to its colour") as error:
        open_recording(directory)
    suggested_intrinsics = parse_numbers(str(error.value), "depth_intrinsics")
    np.testing.assert_allclose(suggested_intrinsics, depth_matrix[[0, 1, 0, 1], [0, 1, 2, 2]], rtol=0.03)
    assert (
        compute_depth_match(open_recording(directory, depth_intrinsics=suggested_intrinsics)[4], get_walk()[4]) > 0.85
    )

    np.savetxt(directory / "intrinsic/intrinsic_depth.txt", depth_matrix)
    assert compute_depth_match(open_recording(directory)[4], get_walk()[4]) > 0.9


def test_calibration_beside_registered_depth_is_not_applied_again(tmp_path):
    directory = write_sequence_directory(tmp_path, get_walk()[:4])
    np.savetxt(directory / "intrinsic/intrinsic_depth.txt", widen_depth_view(get_walk()[:1])[1])
    np.testing.assert_allclose(open_recording(directory)[2].depth, get_walk()[2].depth, atol=1e-3)


def test_late_depth_is_refused_with_its_offset(tmp_path):
    frames = [replace(frame, depth=earlier.depth) for earlier, frame in zip(get_walk(), get_walk()[2:], strict=False)]
    directory = write_sequence_directory(tmp_path, frames)

    with pytest.raises(UserError, match="Set depth_offset=2"):
        open_recording(directory)

    np.testing.assert_allclose(open_recording(directory, depth_offset=2)[3].depth, get_walk()[5].depth, atol=1e-3)


def test_real_faults_are_named(real_data):
    frames = list(open_recording(real_data / "indoor/hololens", check=False)[:30])
    assert "Set poses.axes=opengl," in get_error_message(map_poses(frames, convert_to_opengl))
    assert "not registered to its colour" in get_error_message(widen_depth_view(frames)[0])
    assert check_frames(frames, units_per_metre=5000).depth_scale == 5000
    assert "hold disparity or inverse depth" in get_error_message(invert_depth(frames))
    late_frames = [replace(frame, depth=earlier.depth) for earlier, frame in zip(frames, frames[7:], strict=False)]
    assert "Set depth_offset=7." in get_error_message(late_frames)


def test_smooth_depth_of_low_resolution_is_not_taken_for_late_depth(real_data):
    def smooth_depth(frame):
        nearest_pixels = distance_transform_edt(frame.depth == 0, return_distances=False, return_indices=True)
        depth = cv2.resize(frame.depth[tuple(nearest_pixels)], (192, 128), interpolation=cv2.INTER_AREA)
        return replace(frame, depth=cv2.GaussianBlur(depth, (0, 0), 1))

    frames = open_recording(real_data / "indoor/hololens", check=False)[:30]
    assert check_frames(list(map(smooth_depth, frames))).check_report.is_depth_scale_confirmed


def test_renamed_real_sample_gets_its_scale_from_its_poses(real_data, tmp_path):
    for path in (real_data / "indoor/formats/icl_nuim").iterdir():
        (tmp_path / path.name).symlink_to(path)

    for fy, has_poses in ((-480, True), (480, False)):
        recording = open_recording(tmp_path, intrinsics=[481.2, fy, 319.5, 239.5])
        assert recording.depth_scale == 5000
        assert bool(recording.poses) == has_poses
