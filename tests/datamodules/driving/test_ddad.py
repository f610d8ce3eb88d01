import json

import numpy as np
import pytest

from scene4d.datamodules.driving.ddad.source import Ddad
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.dataset_files import DDAD_START_US, write_ddad, write_json
from tests.support.rig_files import replace_text


@pytest.fixture
def root(tmp_path):
    return write_ddad(tmp_path, {"000001": [0, 2], "000002": [0, 1, 2]})


def test_window_matches_ground_truth(root):
    source = Ddad(root, "val")
    validate_sources([source], ["geo", "det"])
    assert np.diff(source.clips[1].times_us).tolist() == [100_000, 100_000]
    assert source.spec.box_classes == ("Person", "Car")

    sample = source.load(1, [1, 2], (480, 640))

    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[20, 25, 30], [40, 45, 50]], atol=2)
    courtyard.assert_poses_match(sample, DDAD_START_US)
    courtyard.assert_pedestrian_matches(sample, 0, DDAD_START_US)
    assert np.median(courtyard.compute_depth_errors(sample, 0, DDAD_START_US)) < 0.003
    assert courtyard.compute_scan_error(source.scan(1, 2)) < 1e-3


def test_each_scene_keeps_its_own_cameras(root):
    source = Ddad(root / "ddad.json", "train")
    assert source.camera_names == ("CAMERA_00", "CAMERA_01", "CAMERA_02")
    np.testing.assert_allclose(courtyard.compute_mean_red(source.load(0, [1], (8, 8))), [[20, 30]], atol=2)
    subset = Ddad(root, "train", cameras=["camera_01"])
    assert [clip.name for clip in subset.clips] == ["000002"]
    assert subset.protocol["clips_left_out"] == "1 without any of data.cameras"


def test_sample_without_an_image_is_left_out(root):
    scene = json.loads((root / "000001/scene.json").read_text())
    scene["samples"][1]["datum_keys"].pop()
    write_json(root / "000001/scene.json", scene)
    replace_text(root / "000001/scene.json", '"datum_keys"', '"datumKeys"')  # protobuf's other spelling
    source = Ddad(root, ["000001"])
    assert source.protocol["frames_left_out"] == "1 without an image from every camera"
    courtyard.assert_pedestrian_matches(source.load(0, [1], (8, 8)), 0, DDAD_START_US)
    assert len(source.scan_times(0)) == 3


def test_other_lens_model_is_refused(root):
    replace_text(root / "000001/calibration/c.json", '"skew": 0.0', '"fisheye": 1')
    with pytest.raises(UserError, match=r"c\.json: CAMERA_00 has \{'fisheye': 1\}"):
        Ddad(root, "val")
