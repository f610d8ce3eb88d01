import shutil

import numpy as np
import pytest

from scene4d.datamodules.driving.argoverse.source import Argoverse2
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.dataset_files import ARGOVERSE_START_US, write_argoverse


@pytest.fixture
def root(tmp_path):
    return write_argoverse(tmp_path / "sensor").parent


def test_window_matches_ground_truth(root):
    source = Argoverse2(root, "val")
    validate_sources([source], ["geo", "det"])
    assert source.clips[0].is_keyframe.tolist() == [True, False, True, False]
    assert source.get_image_sizes(0)[:2] == [(64, 48), (48, 64)]

    sample = source.load(0, [1, 2], (480, 640))

    np.testing.assert_allclose(courtyard.compute_mean_red(sample)[:, :2], [[40, 45], [80, 85]], atol=2)
    assert sample.has_boxes.tolist() == [False, True]
    assert sample.label_times[1] == pytest.approx(0.06)  # the sweep's time
    assert not sample.camera.distortion.any()
    courtyard.assert_poses_match(sample, ARGOVERSE_START_US)
    courtyard.assert_pedestrian_matches(sample, 1, ARGOVERSE_START_US)
    assert np.median(courtyard.compute_depth_errors(sample, 1, ARGOVERSE_START_US)) < 0.003
    scan = source.scan(0, 1)
    assert courtyard.compute_scan_error(scan) < 0.03  # the points are float16
    assert len(scan.boxes.label) == 3 and scan.offsets.max() == pytest.approx(0.1)


def test_boxes_need_no_sweeps(root):
    shutil.rmtree(root / "sensor/val/log/sensors/lidar")
    source = Argoverse2(root, "val")
    assert source.offers == ["boxes"]
    courtyard.assert_pedestrian_matches(source.load(0, [2], (8, 8)), 0, ARGOVERSE_START_US)


def test_log_without_a_camera_is_named_or_skipped(root):
    shutil.copytree(root / "sensor/val/log", root / "sensor/val/partial", ignore=shutil.ignore_patterns("ring_side*"))
    with pytest.raises(
        UserError, match=r"1 of 2 logs are incomplete: .*partial/sensors/cameras/ring_side_right has no"
    ):
        Argoverse2(root, "val")
    source = Argoverse2(root, "val", skip_missing=True)
    assert [clip.name for clip in source.clips] == ["log"] and source.protocol["subset"].startswith("1 of 2")
    assert len(Argoverse2(root, "val", cameras=["ring_front_center"]).clips) == 2
