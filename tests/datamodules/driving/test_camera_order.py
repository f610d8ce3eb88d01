import pickle

import pytest
import torch

from scene4d.datamodules.driving.camera_order import SourceWrapper, reorder_cameras
from scene4d.datamodules.driving.folder.source import RigFolder
from tests.support import courtyard
from tests.support.rig_files import select_cameras, write_rig

_PER_CAMERA_FIELDS = ("images", "vehicle_from_camera", "times", "world_from_camera", "depth")


def test_reordered_rig_gives_the_samples_of_the_original_order(tmp_path):
    original = RigFolder(write_rig(tmp_path), "val")
    expected = original.load(0, [0, 2], (48, 64))
    select_cameras(tmp_path, ["cam2", "cam0", "cam1"])
    shuffled = RigFolder(tmp_path, "val")

    restored = reorder_cameras(shuffled, original.camera_names)

    actual = restored.load(0, [0, 2], (48, 64))
    for name in (*_PER_CAMERA_FIELDS, "start_us"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))
    assert torch.equal(actual.boxes.centre, expected.boxes.centre)
    assert restored.compute_clip_fingerprint(0) == original.compute_clip_fingerprint(0)
    assert shuffled.camera_names == ("cam2", "cam0", "cam1")
    assert reorder_cameras(shuffled, ["left", "right", "cam0"]) is shuffled


def test_source_with_a_fixed_order_is_permuted_and_retimed(tmp_path):
    source = RigFolder(write_rig(tmp_path), "val")
    wrapper = pickle.loads(pickle.dumps(SourceWrapper(source, ["cam2", "cam0", "cam1"])))

    sample = wrapper.load(0, [0, 2], (480, 640))

    assert sample.times[0, 0] == 0
    assert int(sample.start_us) == wrapper.clips[0].times_us[0] == 20_000
    assert courtyard.compute_mean_red(sample)[1] == pytest.approx([50, 40, 45], abs=2)
    courtyard.assert_poses_match(sample)
    courtyard.assert_pedestrian_matches(sample, 1)
    assert torch.equal(sample.depth[:, 1], source.load(0, [0, 2], (480, 640)).depth[:, 0])
    assert wrapper.scan_times(0).tolist() == source.scan_times(0).tolist()
    assert not hasattr(wrapper, "rig")
