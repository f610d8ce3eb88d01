import numpy as np
import pytest

from benchmarks.nuscenes_tables import START_US
from scene4d.datamodules.driving.lyft import Lyft
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.dataset_files import write_lyft
from tests.support.rig_files import replace_text


@pytest.fixture
def root(tmp_path):
    return write_lyft(tmp_path, ["host-a"])


def test_window_matches_ground_truth_in_both_layouts(root):
    sample = Lyft(root, "trainval").load(0, [0, 1], (480, 640))
    courtyard.assert_poses_match(sample, START_US)
    courtyard.assert_pedestrian_matches(sample, 1, START_US)
    assert np.median(courtyard.compute_depth_errors(sample, 0, START_US)) < 0.003

    (root / "v1.01-train").mkdir()
    for old_name, new_name in {"train_data": "v1.01-train", "train_images": "images", "train_lidar": "lidar"}.items():
        (root / old_name).rename(root / "v1.01-train" / new_name)
    assert Lyft(root, ["host-a"]).load(0, [0, 1], (480, 640)).depth.equal(sample.depth)


def test_validation_split_is_every_sixth_scene(tmp_path):
    write_lyft(tmp_path, [f"host-{index}" for index in range(7)], samples=1)
    assert [clip.name for clip in Lyft(tmp_path, "val").clips] == ["host-5"]
    assert [clip.name[-1] for clip in Lyft(tmp_path, "train").clips] == list("012346")


def test_test_split_has_no_annotation_tables(root):
    for name in ("data", "images", "lidar"):
        (root / f"train_{name}").rename(root / f"test_{name}")
    (root / "test_data/instance.json").unlink()
    (root / "test_data/sample_annotation.json").unlink()
    sample = Lyft(root, "test").load(0, [0], (48, 64))
    assert sample.boxes is None and sample.depth.any()
    with pytest.raises(UserError, match="neither train_data"):
        Lyft(root, "train")


def test_only_the_scan_that_was_published_truncated_is_read_in_part(root):
    expected = Lyft(root, "trainval").scan(0, 0).points
    path = min((root / "train_lidar").iterdir())
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match="truncated"):
        Lyft(root, "trainval").scan(0, 0)
    published_name = "host-a011_lidar1_1233090652702363606.bin"
    path.rename(path.with_name(published_name))
    replace_text(root / "train_data/sample_data.json", path.name, published_name)
    assert Lyft(root, "trainval").scan(0, 0).points.equal(expected)  # the lost point lay on the roof
