"""Each format gives back the frames that were written in it, and a damaged file gives frames or a `UserError`."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pykitti
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.geometry.cameras import Camera
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import write_trajectory
from scene4d.utils.errors import UserError
from tests.support import recording_formats as writers
from tests.support.damage import corrupt_bytes, mutate_tree
from tests.support.recordings import BODY_FROM_OPTICAL, get_walk, render_frames, renumber_frames, write_image

IMAGE_SUFFIXES = (".png", ".jpg")
Y_UP_FROM_Z_UP = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


@cache
def get_small_frames():
    """Return 3 frames of 64x48, whose four intrinsics all differ."""
    return render_frames(
        Camera.pinhole(50, 52, 33, 22, 64, 48), [frame.world_from_camera for frame in get_walk()[:6:2]]
    )


def open_unchecked(path, **options):
    return open_recording(path, check=False, **options)


def compute_depth_match(actual, expected, tolerance=0.03):
    return (np.abs(actual / expected - 1) < tolerance).mean()


def compute_image_error(actual, expected):
    """Return the mean difference in grey levels, after a blur that hides the aliasing of the renderer."""
    return np.abs(cv2.GaussianBlur(np.float32(actual) - expected, (0, 0), 1.5)).mean()


def render_again(frame):
    """Return the ground truth for the camera and the pose that a reader gave."""
    return render_frames(frame.camera, [frame.world_from_camera])[0]


@pytest.mark.parametrize("write", writers.WRITERS)
def test_format_gives_its_own_camera_poses_and_depth(tmp_path, write):
    frames = get_small_frames()

    recording = open_unchecked(write(tmp_path, frames))

    assert not recording.manifest.left_out
    assert np.diff(recording.times).round(4).tolist() in ([1, 1], [0.1, 0.1])
    assert recording.manifest.is_colour_only == (write not in writers.DEPTH_WRITERS)
    for actual, expected in zip(recording, frames, strict=True):
        np.testing.assert_allclose(actual.camera.intrinsics, [50, 52, 33, 22], atol=1e-4)
        np.testing.assert_allclose(actual.world_from_camera, expected.world_from_camera, atol=1e-5)
        assert np.abs(actual.image.astype(int) - expected.image).mean() < 5
        if write in writers.DEPTH_WRITERS:
            np.testing.assert_allclose(actual.depth, expected.depth, atol=1e-3)


@pytest.mark.parametrize("write", writers.WRITERS)
def test_damaged_file_gives_valid_frames_or_a_user_error(tmp_path, write):
    path = write(tmp_path, get_small_frames())
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file() and file.suffix not in IMAGE_SUFFIXES)

    @settings(max_examples=20)
    @given(st.sampled_from(files), st.data())
    def read_damaged_recording(file, data):
        content = file.read_bytes()
        strategies = [st.none(), corrupt_bytes(content or b"0")]
        if content.startswith(b"{"):
            strategies.append(mutate_tree(json.loads(content)).map(lambda tree: json.dumps(tree).encode()))
        damaged_content = data.draw(st.one_of(strategies[::-1]))
        file.unlink()
        try:
            if damaged_content is not None:
                file.write_bytes(damaged_content)
            with suppress(UserError):
                recording = open_unchecked(path)
                for frame in map(recording.__getitem__, range(len(recording))):
                    assert frame.image.shape == (frame.camera.height, frame.camera.width, 3)
                    assert np.isfinite(frame.camera.intrinsics).all() and np.isfinite(frame.time)
                    assert frame.depth is None or np.isfinite(frame.depth).all()
                    assert frame.world_from_camera is None or np.isfinite(frame.world_from_camera).all()
        finally:
            file.write_bytes(content)

    read_damaged_recording()


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda index, pose: [pose[:3].ravel()],
        lambda index, pose: pose,
        lambda index, pose: pose[:3],
        lambda index, pose: [writers.to_vector(pose)],
        lambda index, pose: [[1000.5 + index / 30, *writers.to_vector(pose)]],
    ],
)
def test_poses_txt_is_read_in_each_arrangement(tmp_path, make_rows):
    frames = get_small_frames()
    writers.write_matrix_table(tmp_path, frames)
    rows = [row for frame in frames for row in make_rows(frame.index, frame.world_from_camera)]
    writers.write_rows(tmp_path / "poses.txt", rows)
    np.testing.assert_allclose(open_unchecked(tmp_path).poses[2], frames[2].world_from_camera, atol=1e-9)

    (tmp_path / "images/00001.png").unlink()
    np.testing.assert_allclose(open_unchecked(tmp_path).poses[1], frames[2].world_from_camera, atol=1e-9)


def test_poses_txt_of_another_length_is_left_out_with_the_reason(tmp_path):
    writers.write_matrix_table(tmp_path, get_small_frames())
    writers.write_rows(tmp_path / "poses.txt", [np.eye(4).ravel()] * 2)

    recording = open_unchecked(tmp_path)

    assert not recording.poses
    assert "holds 2 poses, but there are 3 colour images" in recording.manifest.left_out[0]


def test_rtabmap_prefers_camera_poses_and_may_have_one_calibration(tmp_path):
    frames = get_small_frames()
    writers.write_rtabmap(tmp_path, frames, prefix="")
    next((tmp_path / "calib").iterdir()).rename(tmp_path / "camera.yaml")
    shutil.rmtree(tmp_path / "calib")
    rows = [[writers.START_TIME + 0.1, *writers.to_vector(frames[0].world_from_camera)]]
    writers.write_rows(tmp_path / "office_camera_poses.txt", rows)

    recording = open_unchecked(tmp_path)

    assert recording.times == pytest.approx(writers.START_TIME + np.arange(3) / 10, abs=1e-6)
    assert list(recording.poses) == [1]
    np.testing.assert_allclose(recording.poses[1], frames[0].world_from_camera, atol=1e-9)


def test_rtabmap_stereo_takes_its_baseline_from_the_right_projection(tmp_path):
    frames = get_small_frames()
    matrix = writers.get_matrix(frames[0])
    for side, offset in (("left", 0), ("right", -0.12)):
        writers.write_images(frames, tmp_path, f"map_{side}/{{}}.jpg")
        content = {"camera_matrix": matrix, "projection_matrix": matrix @ np.c_[np.eye(3), [offset, 0, 0]]}
        content = {key: {"data": value.ravel().tolist()} for key, value in content.items()}
        for frame in frames:
            writers.write_opencv_yaml(tmp_path / f"map_calib/{frame.index}_{side}.yaml", content)
    assert open_unchecked(tmp_path)[2].stereo.baseline == pytest.approx(0.12)


def test_cut_off_sens_file_gives_its_whole_frames(tmp_path):
    path = writers.write_sens(tmp_path, get_small_frames())
    path.write_bytes(path.read_bytes()[:-100])

    recording = open_unchecked(tmp_path)

    assert len(list(recording)) == 2
    assert "2 of its 3 frames are whole" in recording.manifest.left_out[0]


def test_seven_scenes_depth_and_poses_are_moved_into_the_colour_camera(tmp_path):
    colour_from_depth = np.eye(4)  # the LIRIS calibration of the Kinect
    colour_from_depth[:3] = [
        [1, 0.00268, -0.0079, -0.02556],
        [-0.00274, 1, -0.00815, 0.0001],
        [0.00788, 0.00817, 1, 0.002],
    ]
    pose = get_walk()[0].world_from_camera
    (colour,) = render_frames(Camera.pinhole(525, 525, 320, 240, 640, 480), [pose])
    (depth,) = render_frames(Camera.pinhole(585, 585, 320, 240, 640, 480), [pose @ colour_from_depth])
    writers.write_3dmatch(tmp_path, [replace(depth, image=colour.image)])
    (tmp_path / "camera-intrinsics.txt").unlink()

    (frame,) = open_recording(tmp_path / "seq-01")

    np.testing.assert_allclose(frame.world_from_camera, pose, atol=2e-4)
    assert compute_depth_match(frame.depth[frame.depth > 0], colour.depth[frame.depth > 0], 0.01) > 0.97


def test_autofocus_is_resampled_into_one_camera_without_unconfident_depth(tmp_path):
    first, second, _ = get_small_frames()
    (zoomed,) = render_frames(Camera.pinhole(45, 47, 31, 24, 64, 48), [second.world_from_camera])
    writers.write_stray_scanner(tmp_path, [first, replace(zoomed, index=1)])
    write_image(tmp_path / "confidence/000000.png", np.uint8(np.arange(64) % 3 * np.ones((48, 1))))

    frames = list(open_unchecked(tmp_path))

    assert not frames[0].depth[:, ::3].any() and frames[0].depth[:, 1::3].all()
    assert compute_depth_match(frames[1].depth, second.depth) > 0.9 > compute_depth_match(zoomed.depth, second.depth)


@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3])
def test_phone_held_on_its_side_is_rotated_upright(tmp_path, quarter_turns):
    roll = np.eye(4)
    roll[:3, :3] = Rotation.from_euler("z", 90 * quarter_turns, degrees=True).as_matrix()
    upright = get_small_frames()[0]
    frames = render_frames(upright.camera, [upright.world_from_camera @ roll])
    frames = [replace(frame, world_from_camera=Y_UP_FROM_Z_UP @ frame.world_from_camera) for frame in frames]

    (frame,) = open_recording(writers.write_stray_scanner(tmp_path, frames))

    np.testing.assert_allclose(frame.world_from_camera, Y_UP_FROM_Z_UP @ upright.world_from_camera, atol=1e-6)
    expected = render_again(replace(frame, world_from_camera=upright.world_from_camera))
    assert compute_depth_match(frame.depth, expected.depth, 0.001) > 0.99


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("SIMPLE_RADIAL", [110, 66, 46, -0.2]),
        ("OPENCV", [110, 112, 66, 46, 0.2, -0.1, 0.01, -0.02]),
        ("OPENCV_FISHEYE", [50, 51, 66, 46, 0.1, -0.05, 0.01, 0]),
        ("RADIAL_FISHEYE", [70, 66, 46, 0.1, -0.05]),
    ],
)
def test_colmap_lens_is_undistorted(tmp_path, model, parameters):
    lens = writers.pycolmap.Camera(model=model, width=128, height=96, params=parameters)
    pixels = np.indices((96, 128))[::-1].reshape(2, -1).T + 0.5
    rays = np.nan_to_num(np.c_[lens.cam_from_img(pixels), np.ones(len(pixels))]).reshape(96, 128, 3)
    stored = render_frames(Camera.pinhole(1, 1, 1, 1, 128, 96), [get_walk()[0].world_from_camera], np.float32(rays))

    (frame,) = open_unchecked(writers.write_colmap(tmp_path, stored, model=model, parameters=parameters))

    expected = render_again(frame).image
    assert compute_image_error(frame.image, expected) < min(2, compute_image_error(stored[0].image, expected) / 2)


def test_images_with_their_own_cameras_are_resampled_into_one(tmp_path):
    first, second, third = get_small_frames()
    cameras = [
        Camera.pinhole(80, 82, 55, 44, 110, 90),
        first.camera,
        first.camera,
        Camera.pinhole(50, 50, 24, 32, 48, 64),
    ]
    frames = [
        render_frames(camera, [frame.world_from_camera])[0]
        for camera, frame in zip(cameras, [first, second, third, third], strict=True)
    ]
    path = writers.write_nerfstudio(tmp_path, renumber_frames(frames)) / "transforms.json"
    entries = json.loads(path.read_text())["frames"]
    for entry, camera in zip(reversed(entries), cameras, strict=True):
        fx, fy, cx, cy = camera.intrinsics.tolist()
        entry |= {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "w": camera.width, "h": camera.height}
    path.write_text(json.dumps({"frames": entries}))

    recording = open_unchecked(path)

    assert len(recording) == 3 and "1 images" in recording.manifest.left_out[0]
    assert compute_depth_match(recording[0].depth, first.depth) > 0.9
    assert compute_image_error(recording[0].image, first.image) < 3


def test_reconstruction_does_not_hide_the_depth_beside_it(tmp_path):
    writers.write_colmap(tmp_path, get_small_frames())
    shutil.rmtree(tmp_path / "images")
    assert open_unchecked(writers.write_matrix_table(tmp_path, get_small_frames())).has_depth


def test_unrectified_stereo_pair_gives_depth_poses_and_imu_samples(tmp_path):
    left_from_right = np.eye(4)
    left_from_right[:3, :3] = Rotation.from_rotvec([0.02, -0.03, 0.02]).as_matrix()
    left_from_right[:3, 3] = (0.2, 0.01, -0.01)
    frames = get_walk()[:3]
    right_camera = Camera.pinhole(205, 206, 131, 93, frames[0].camera.width, frames[0].camera.height)
    right_frames = render_frames(right_camera, [frame.world_from_camera @ left_from_right for frame in frames])

    recording = open_unchecked(
        writers.write_euroc(tmp_path, frames, right_frames, left_from_right), frames=slice(0, 3, 2)
    )

    frame = recording[1]
    expected = render_again(frame)
    assert np.median(frame.depth / expected.depth) == pytest.approx(1, abs=0.02)
    world_from_right = frame.world_from_camera.copy()
    world_from_right[:3, 3] = (frames[2].world_from_camera @ left_from_right)[:3, 3]
    assert compute_image_error(frame.image, expected.image) < 1
    assert compute_image_error(frame.stereo.image, render_frames(frame.camera, [world_from_right])[0].image) < 1
    assert frame.stereo.baseline == pytest.approx(0.2005, abs=1e-4)
    assert frame.imu.angular_velocity[:, 0].tolist() == list(range(9))  # also those of the skipped frame
    world_from_body = frames[2].world_from_camera @ BODY_FROM_OPTICAL.T
    np.testing.assert_allclose(
        (frame.world_from_camera @ frame.imu.camera_from_imu)[:3, :3], world_from_body[:3, :3], atol=1e-5
    )


def test_rectified_stereo_pair_is_not_resampled_and_must_be_in_order(tmp_path):
    frames = get_small_frames()
    recording = open_unchecked(writers.write_kitti_odometry(tmp_path, frames, frames[::-1]))
    assert recording.baseline == pytest.approx(0.2)
    np.testing.assert_array_equal(recording[0].stereo.image, frames[2].image)

    with pytest.raises(UserError, match="must be to the right of the first"):
        open_unchecked(writers.write_kitti_odometry(tmp_path, frames, frames, baseline=-0.2))


def test_frame_range_keeps_times_and_never_reads_the_other_frames(tmp_path):
    writers.write_matrix_table(tmp_path, get_small_frames())
    (tmp_path / "images/00000.png").write_bytes(b"damaged")

    recording = open_unchecked(tmp_path, frames=slice(1, None, 1))

    assert [(frame.index, frame.time) for frame in recording] == [(0, 1), (1, 2)]
    with pytest.raises(UserError, match=r"frames\.start=3 selects none of the 3 frames"):
        open_unchecked(tmp_path, frames=slice(3, None))


def test_pose_convention_describes_the_odometry_file(tmp_path):
    frames = get_small_frames()
    writers.write_matrix_table(tmp_path, frames)
    write_trajectory(
        tmp_path / "odom.txt", [0, 1], [frame.world_from_camera @ BODY_FROM_OPTICAL.T for frame in frames[:2]]
    )

    recording = open_unchecked(tmp_path, odometry_file=tmp_path / "odom.txt", poses=PoseConvention(axes="ros"))

    np.testing.assert_allclose(recording[1].odometry_from_camera, frames[1].world_from_camera, atol=1e-6)
    np.testing.assert_allclose(recording[1].world_from_camera, frames[1].world_from_camera, atol=1e-6)
    assert recording[2].odometry_from_camera is None


@pytest.mark.parametrize(
    ("write", "removed_name", "expected"),
    [
        (writers.write_matrix_table, "images", r"Found: depth/ \(00000.png, .*\), K.txt, poses.txt\. Missing: colour"),
        (writers.write_euroc, "mav0/cam0/data.csv", "For EuRoC, cam0/data.csv is missing"),
        (writers.write_euroc, "mav0/cam0/sensor.yaml", "has the layout of EuRoC, but sensor.yaml is missing"),
        (writers.write_stray_scanner, "rgb.mp4", "has the layout of Stray Scanner, but rgb.mp4 is missing"),
        (writers.write_unpacked_r3d, "metadata", "For Record3D, the file metadata is missing"),
        (writers.write_colmap, "images", "has no images/ directory"),
        (writers.write_kitti_odometry, "poses", r"Set input= to a recording in it: .*sequences/04\."),
    ],
)
def test_incomplete_directory_is_described(tmp_path, write, removed_name, expected):
    write(tmp_path, get_small_frames())
    (tmp_path / removed_name).rename(tmp_path / ".hidden")
    with pytest.raises(UserError, match=expected):
        open_unchecked(tmp_path)


@pytest.mark.parametrize(
    ("name", "focal_length", "depth_scale"),
    [("3dmatch", 570.34, 1000), ("open3d_livingroom", 525, 1000), ("icl_nuim", 481.2, 5000)],
)
def test_real_sample_agrees_with_its_own_poses(real_data, name, focal_length, depth_scale):
    recording = open_recording(real_data / "indoor/formats" / name)

    assert (recording.camera.intrinsics[0], recording.depth_scale) == (
        pytest.approx(focal_length, abs=0.01),
        depth_scale,
    )
    assert len(recording.poses) == len(recording)
    assert recording.check_report.are_poses_tested and recording.check_report.depth_agreement > 0.9


def test_real_kitti_stereo_depth_agrees_with_its_lidar(real_data):
    root = real_data / "driving/kitti_raw"
    reference = pykitti.raw(str(root), "2011_09_26", "0005", frames=[0, 10], imtype="jpg")

    recording = open_unchecked(root / "2011_09_26/2011_09_26_drive_0005_sync", frames=slice(0, 11, 10))

    assert recording.baseline == pytest.approx(reference.calib.b_rgb, abs=1e-3)
    first, second = (oxts.T_w_imu @ np.linalg.inv(reference.calib.T_cam2_imu) for oxts in reference.oxts)
    actual_motion = np.linalg.inv(recording.poses[0]) @ recording.poses[1]
    np.testing.assert_allclose(actual_motion, np.linalg.inv(first) @ second, atol=2e-3)
    points = (np.c_[reference.get_velo(0)[:, :3], np.ones(len(reference.get_velo(0)))] @ reference.calib.T_cam2_velo.T)[
        :, :3
    ]
    columns, rows = np.rint(points @ reference.calib.K_cam2[:2].T / points[:, 2:]).astype(int).T
    is_inside = (columns >= 0) & (columns < 621) & (rows >= 0) & (rows < 188) & (points[:, 2] < 25)
    ratios = recording[0].depth[rows[is_inside], columns[is_inside]] / points[is_inside, 2]
    assert np.median(ratios[ratios > 0]) == pytest.approx(1, abs=0.03)
