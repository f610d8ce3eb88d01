import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.clips.pipeline import predict_clip
from scene4d.f4d.clips.predictor import ClipPredictor, WindowOptions
from scene4d.f4d.clips.refinement.bundle_adjustment import run_bundle_adjustment
from scene4d.f4d.clips.refinement.feature_tracks import FeatureTracker, Observations
from scene4d.geometry.cameras import Camera
from scene4d.tracking.tracker import MultiObjectTracker
from tests.support.oracle import OracleModel

TIMES = np.arange(12) * 0.1


def make_trajectory(speed, yaw_rate):
    """A camera that looks along z and drives on a circle."""
    step = np.eye(4)
    step[:3, :3] = Rotation.from_rotvec([0, 0.1 * yaw_rate, 0]).as_matrix()
    step[2, 3] = 0.1 * speed
    return np.stack([np.linalg.matrix_power(step, index) for index in range(len(TIMES))])


def observe_points(world_from_camera, rng, moving_fraction):
    points = rng.uniform([-12, -3, 15], [12, 1.6, 50], (300, 3))
    velocities = np.outer(rng.random(300) < moving_fraction, [3, 0, 0])
    world_points = points + TIMES[:, None, None] * velocities
    camera_points = (world_points - world_from_camera[:, None, :3, 3]) @ world_from_camera[:, :3, :3]
    timestamp_indices, track_indices = np.indices(camera_points.shape[:2]).reshape(2, -1)
    x, y, z = camera_points.reshape(-1, 3).T
    rays = np.stack([x / z, y / z, np.ones_like(z)], -1)
    return Observations(timestamp_indices, track_indices, rays, z * np.exp(rng.normal(0, 0.1, len(z))))


@pytest.mark.parametrize("moving_fraction", [0, 0.2])
@pytest.mark.parametrize("seed", range(2))
def test_true_poses_are_recovered_from_a_wrong_speed_and_turn(seed, moving_fraction):
    expected = make_trajectory(speed=8, yaw_rate=0.2)
    observations = observe_points(expected, np.random.default_rng(seed), moving_fraction)

    actual = run_bundle_adjustment(make_trajectory(speed=6, yaw_rate=0.1), TIMES, observations, focal_length=400)

    assert np.abs(actual[:, :3, 3] - expected[:, :3, 3]).max() < 0.25  # from 2.2 m
    assert np.abs(actual[:, :3, :3] - expected[:, :3, :3]).max() < 2e-3


def test_featureless_images_leave_the_poses_unchanged():
    tracker = FeatureTracker(Camera.pinhole(50, 50, 32, 24, 64, 48))
    for _ in TIMES:
        tracker.add_image(np.zeros((48, 64), np.uint8), np.ones((24, 32), np.float32), np.eye(4))
    poses = make_trajectory(speed=5, yaw_rate=0.1)

    assert np.array_equal(run_bundle_adjustment(poses, TIMES, tracker.get_observations(), 50), poses)


class SlowOracle(OracleModel):
    """Predicts true depth, but only 70% of each translation."""

    def forward(self, *arguments, **options):
        prediction = super().forward(*arguments, **options)
        displacement = 0.3 * prediction.world_from_vehicle[..., :3, 3]
        prediction.world_from_camera[..., :3, 3] -= displacement[:, :, None]
        prediction.world_from_vehicle[..., :3, 3] -= displacement
        return prediction


def test_predict_clip_recovers_the_scale_from_depth_and_keeps_the_rig(tmp_path):
    street = Streets("val", val_scenes=1, frames=8)
    expected = street.load(0, range(8), (2, 2), ()).world_from_camera.double()
    predictor = ClipPredictor(SlowOracle(street, (112, 196)), street, WindowOptions(window=6, overlap=2, score=False))

    def compute_error(**options):
        clip = predict_clip(predictor, 0, tmp_path, MultiObjectTracker(), **options)
        return (clip.timeline.world_from_camera - expected)[..., :3, 3].norm(dim=-1).mean()

    assert compute_error(bundle_adjustment=True) < 0.3 * compute_error()


def test_real_images_correct_the_rotation(real_data):
    """Drive 0005 turns here. With a constant depth prior and no initial rotation, only the images can show that."""
    sample = Kitti(real_data / "driving/kitti_raw", ["0005"]).load(0, range(12), (196, 616), ())
    expected = (sample.world_from_camera[0, 0].inverse() @ sample.world_from_camera[:, 0]).double().numpy()
    initial = make_trajectory(speed=3, yaw_rate=0)
    tracker = FeatureTracker(sample.camera[0])
    for image in sample.images[:, 0].float().mean(1).to(torch.uint8).numpy():
        tracker.add_image(image, np.full((1, 1), 15, np.float32), np.linalg.inv(initial[1]))

    actual = run_bundle_adjustment(initial, TIMES, tracker.get_observations(), float(sample.camera.intrinsics[0, 0]))

    true_rotation = Rotation.from_matrix(expected[-1, :3, :3])
    assert true_rotation.magnitude() > np.radians(5)
    assert (true_rotation.inv() * Rotation.from_matrix(actual[-1, :3, :3])).magnitude() < np.radians(0.5)
