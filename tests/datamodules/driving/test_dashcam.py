import pickle

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.dashcam.self_calibration import PRIOR_FOCAL_LENGTH, estimate_lens
from scene4d.datamodules.driving.dashcam.source import Dashcam, make_camera
from scene4d.io.trajectory import read_trajectory
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.damage import corrupt_bytes
from tests.support.dataset_files import write_image
from tests.support.in_process import get_error_message, run_command
from tests.support.predictions import write_checkpoint

_PITCH = np.radians(6)


def write_video(path, frame_count=6):
    """Frame n is uniformly red at 30 n, and the rate is 25 Hz."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=64, height=48)
        for index in range(frame_count):
            image = np.full((48, 64, 3), (30 * index, 0, 0), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def project_rays(rays, focal_length, distortion):
    """Invert the division model in closed form."""
    pixels = focal_length * rays[..., :2] / rays[..., 2:]
    return 2 * pixels / (1 + np.sqrt(1 + 4 * distortion * (pixels**2).sum(-1, keepdims=True)))


def simulate_tracks(focal_length, distortion, yaw_rates):
    """A camera that is pitched down drives 0.6 m a frame. A tenth of the points move by themselves."""
    rng = np.random.default_rng(0)
    camera_from_level = Rotation.from_euler("x", _PITCH).as_matrix()
    segments = []
    for yaw_rate in yaw_rates:
        points = np.c_[rng.uniform(-0.45, 0.45, (150, 2)) * [1, 0.5] / focal_length, np.ones(150)]
        points *= rng.uniform(10, 50, (150, 1))
        velocities = rng.normal(0, 0.2, (150, 3)) * (np.arange(150) < 15)[:, None]
        headings = Rotation.from_rotvec(np.outer(np.arange(6) * yaw_rate, [0, 1, 0])).as_matrix()
        positions = np.cumsum(0.6 * headings[:, :, 2], 0) - [0, 0, 0.6]
        level_points = (points + np.arange(6)[:, None, None] * velocities - positions[:, None]) @ headings
        segments.append(project_rays(level_points @ camera_from_level.T, focal_length, distortion))
    return np.array(segments) + rng.normal(0, 0.15 / 640, (len(segments), 6, 150, 2))


@pytest.mark.parametrize(("focal_length", "distortion"), [(1.1, 0), (0.42, 0.7)])
def test_lens_and_pitch_are_recovered_from_a_drive_with_turns(focal_length, distortion):
    lens = estimate_lens(simulate_tracks(focal_length, distortion, [0.02, -0.03, 0.025, 0, 0]))

    assert lens.focal_length == pytest.approx(focal_length, rel=0.03) and lens.relative_std < 0.1
    assert lens.distortion == pytest.approx(distortion, rel=0.1)
    assert np.median(lens.travel_directions[:, 1]) == pytest.approx(-np.sin(_PITCH), abs=0.015)
    rays = np.array([[0.3, 0.1, 1], [-0.5 / focal_length, 0.2, 1]])
    expected = 640 * project_rays(rays, lens.focal_length, lens.distortion) + [319.5, 179.5]
    np.testing.assert_allclose(make_camera(lens, (360, 640)).project(torch.tensor(rays).float())[0], expected, atol=0.3)


def test_straight_drive_is_reported_as_uncertain():
    assert estimate_lens(simulate_tracks(1.1, 0, [0, 0, 0])).relative_std > 0.1


def test_focal_length_of_a_real_drive_is_within_three_percent(real_data):
    directory = real_data / "driving/kitti_raw/2011_09_26/2011_09_26_drive_0005_sync/image_02/data"
    rig = Dashcam(directory, camera_height=1.65).rig(0)
    assert float(rig.cameras[0].intrinsics[0]) == pytest.approx(721.5377 / 2, rel=0.03)
    np.testing.assert_allclose(
        rig.vehicle_from_camera[0, :3, :3], courtyard.VEHICLE_FROM_FORWARD_CAMERA[:3, :3], atol=0.06
    )


def test_video_keeps_its_times_and_frames_when_pickled(tmp_path):
    source = pickle.loads(pickle.dumps(Dashcam(write_video(tmp_path / "drive.mp4"))))
    assert source.clips[0].times_us.tolist() == list(range(0, 240_000, 40_000))
    np.testing.assert_allclose(courtyard.compute_mean_red(source.load(0, [4, 1], (8, 8))), [[120], [30]], atol=4)
    assert source.rig(0).cameras[0].intrinsics[0] == pytest.approx(64 * PRIOR_FOCAL_LENGTH)


@pytest.mark.parametrize(
    ("names", "period_us"),
    [
        (["9.jpg", "10.JPG"], 100_000),
        (["a__1533151603512404.jpg", "a__1533151604012404.jpg"], 500_000),
        (["1533151603.95.jpg", "1533151604.jpg"], 50_000),
        (["IMG_20240101_120059.jpg", "IMG_20240101_120100.jpg"], 100_000),
    ],
)
def test_images_are_ordered_and_timed_by_their_names(tmp_path, names, period_us):
    for index, name in enumerate(names):
        write_image(tmp_path / name, 100 * index)
    source = Dashcam(tmp_path, field_of_view=90)
    assert np.diff(source.clips[0].times_us).tolist() == [period_us]
    sample = source.load(0, [0, 1], (48, 64))
    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[0], [100]], atol=2)
    assert sample.camera.intrinsics[0].tolist() == pytest.approx([32, 32, 31.5, 23.5])


def test_images_of_several_cameras_are_refused(tmp_path):
    write_image(tmp_path / "0.jpg", 0)
    write_image(tmp_path / "1.jpg", 0, (48, 64))
    with pytest.raises(UserError, match=r"1\.jpg is 48x64, but the first frame is 64x48"):
        Dashcam(tmp_path)


def test_corrupted_video_is_read_or_refused(tmp_path):
    path = write_video(tmp_path / "drive.mp4", 3)

    @settings(max_examples=15)
    @given(corrupt_bytes(path.read_bytes()))
    def check_corruption(content):
        path.write_bytes(content)
        try:
            assert Dashcam(path).load(0, [0], (8, 8)).images.shape == (1, 1, 3, 8, 8)
        except UserError as error:
            assert "drive.mp4" in str(error)

    check_corruption()


def test_predict_takes_a_video_and_the_cameras_height(tmp_path):
    command = ["predict", f"checkpoint={write_checkpoint(tmp_path / 'a.ckpt', ('geo',))}"]
    command.append(f"input={write_video(tmp_path / 'drive.mp4', 3)}")

    result = run_command(*command, "camera_height=1.25", out=tmp_path / "out")

    assert result["protocol"]["camera_height_m"] == 1.25 and "estimated" in result["protocol"]["camera"]
    times, poses = read_trajectory(tmp_path / "out/cameras/front.txt")
    np.testing.assert_allclose(times, [0, 0.04, 0.08], atol=1e-6)
    np.testing.assert_allclose(poses[0, :3, 3], [0, 0, 1.25], atol=1e-5)
    assert "data" in get_error_message(*command, "data.frames=3")
    assert "without input=" in get_error_message(*command[:2], "camera_height=2")
