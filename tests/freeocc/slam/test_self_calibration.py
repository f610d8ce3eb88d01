from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.freeocc.slam.self_calibration import SelfCalibration
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_twist_from_pose
from tests.support.slam import compute_ate_cm, get_room_lap, reindex_frames, run_slam


def distort_colour(frame, velocity, focal_scale, offset_x, row_delay):
    """Resample the image as a camera with another focal length, an offset and a rolling shutter records it."""
    rays = frame.camera.compute_rays().numpy().astype(float)
    delays = row_delay * rays[..., 1].reshape(-1, 1)
    rays[..., :2] = rays[..., :2] * (1 + focal_scale) + [offset_x, 0]
    points = (rays * frame.depth[..., None]).reshape(-1, 3)
    points = Rotation.from_rotvec(-delays * velocity[3:]).apply(points - delays * velocity[:3])
    intrinsics = frame.camera.intrinsics.numpy()
    pixels = (points[:, :2] / points[:, 2:] * intrinsics[:2] + intrinsics[2:]).reshape(*frame.depth.shape, 2)
    image = cv2.remap(frame.image, pixels.astype(np.float32), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return replace(frame, image=image)


def test_focal_length_offset_and_rolling_shutter_are_recovered():
    lap = get_room_lap()
    velocities = {
        index: make_twist_from_pose(np.linalg.inv(following.world_from_camera) @ previous.world_from_camera) / 2
        for index, (previous, following) in enumerate(zip(lap[17:41], lap[19:43], strict=True))
    }
    frames = [distort_colour(lap[18 + index], velocity, 0.015, 0.008, 0.3) for index, velocity in velocities.items()]
    slam = KeyframeSlam(final_iterations=0)
    run_slam(slam, reindex_frames(frames))
    uncalibrated_ate_cm = compute_ate_cm(slam, frames)
    calibration = SelfCalibration(velocities)

    run_bundle_adjustment(slam.graph.keyframes, 4, slam.graph.keyframes[0], calibration=calibration)

    errors = calibration.parameters - [0.015, 0, 0.008, 0, 0, 0.3, 0, 0]
    np.testing.assert_array_less(np.abs(errors), [0.005, 0.004, 0.004, 0.003, 0.01, 0.06, 0.06, 1e-6])
    assert compute_ate_cm(slam, frames) < 0.6 * uncalibrated_ate_cm


def test_rolling_shutter_of_a_real_kinect_is_compensated(real_data):
    frames = reindex_frames(open_recording(real_data / "indoor/rgbd_dataset_freiburg1_rpy")[::2])
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert compute_ate_cm(slam, frames) < 1.3


def test_disparity_offset_of_a_real_stereo_rig_does_not_lengthen_the_drive(real_data):
    frames = list(open_recording(real_data / "driving/kitti_raw/2011_09_26/2011_09_26_drive_0002_sync")[:25])
    slam = KeyframeSlam()

    run_slam(slam, frames)

    path_length_m = np.linalg.norm((frames[-1].world_from_camera - frames[0].world_from_camera)[:3, 3])
    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) / 100 < 0.005 * path_length_m
