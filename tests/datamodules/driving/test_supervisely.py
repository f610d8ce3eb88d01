import numpy as np
import pytest

from scene4d.datamodules.driving.supervisely.source import SuperviselyEpisodes
from scene4d.datamodules.driving.validation import validate_sources
from tests.support import courtyard
from tests.support.dataset_files import get_vehicle_from_pedestrian, write_supervisely
from tests.support.rig_files import replace_text

_LIDAR_OFFSET = np.array([1.2, 0, 0])  # the derived vehicle frame lies on the road below the LiDAR


@pytest.fixture
def root(tmp_path):
    return write_supervisely(tmp_path)


def test_window_matches_ground_truth(root):
    source = SuperviselyEpisodes(root, "all")
    validate_sources([source], ["geo", "det"])
    assert source.camera_names == ("CAM_FRONT", "CAM_BACK")
    assert source.clips[0].is_keyframe.tolist() == [True, True, False]

    sample = source.load(0, [1, 2], (480, 640))

    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[20, 25], [40, 45]], atol=2)
    assert sample.world_from_camera is None and sample.has_boxes.tolist() == [True, False]
    vehicle_from_box = get_vehicle_from_pedestrian(0.2)
    box = sample.boxes[0, 0]
    np.testing.assert_allclose(box.centre + _LIDAR_OFFSET, vehicle_from_box[:3, 3], atol=0.01)
    np.testing.assert_allclose([box.yaw.cos(), box.yaw.sin()], vehicle_from_box[:2, 0], atol=1e-4)
    np.testing.assert_allclose(box.size, courtyard.PEDESTRIAN_SIZE, atol=1e-6)
    assert box.velocity.isnan().all()
    sample.vehicle_from_camera[:, :3, 3] += _LIDAR_OFFSET.astype(np.float32)
    assert np.median(courtyard.compute_depth_errors(sample, 0)) < 0.003


def test_frame_rate_replaces_missing_timestamps(root):
    replace_text(root / "episode/related_images/scan1_pcd/CAM_BACK.jpg.json", '"timestamp"', '"other"')
    assert "10 Hz assumed" in SuperviselyEpisodes(root, "all").protocol["times"]
    assert SuperviselyEpisodes(root, "episode", frame_rate=2).clips[0].times_us.tolist() == [0, 500_000, 1_000_000]
