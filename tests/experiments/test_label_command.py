import shutil

import numpy as np
import pytest

from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.labelled import LabelledSource
from tests.support import courtyard, rig_files
from tests.support.in_process import get_error_message, run_command
from tests.support.rig_files import CLIP_PATH, write_rig


@pytest.fixture
def root(tmp_path):
    return write_rig(tmp_path / "rig", cameras=2)


def make_arguments(root, *overrides):
    options = ["segmenter=null", "size=[96,128]", "grid.shape=[60,200,8]", "checks=1"]
    return ["label", "data=folder", f"data.root={root}", *options, *overrides]


def test_label_writes_what_training_reads(root, tmp_path):
    labels = tmp_path / "labels"
    metrics = run_command(*make_arguments(root, "data.split=val"), out=labels)["metrics"]
    assert metrics["labels/frames"] == 2
    assert metrics["left_out/median_error"] < 0.03
    assert (labels / "report.html").read_text().count("<img") == 2
    sample = LabelledSource(RigFolder(root, "val"), labels).load(0, [0], (24, 32))
    assert sample.occupancy.shape == (1, 60, 200, 8)
    assert sample.depth.any()
    assert sample.semantics is None


def test_splits_with_different_cameras_are_labelled_by_two_workers(root, tmp_path):
    training_root = write_rig(tmp_path / "three_cameras", cameras=3)
    shutil.copytree(training_root / CLIP_PATH, root / "train/drive")
    shutil.copy(training_root / "rig.yaml", root / "train/drive")

    metrics = run_command(*make_arguments(root, "workers=2"), out=tmp_path / "labels")["metrics"]

    assert metrics["labels/frames"] == 4
    for split, camera_count in (("train", 3), ("val", 2)):
        sample = LabelledSource(RigFolder(root, split), tmp_path / "labels").load(0, [0], (192, 256))
        assert sample.depth.shape == (1, camera_count, 96, 128)
        assert np.median(courtyard.compute_depth_errors(sample, 0)) < 0.01


def test_job_continues_after_a_repair_but_not_after_a_change_to_a_labelled_clip(root, tmp_path):
    shutil.copytree(root / CLIP_PATH, root / "val/second")
    (root / "val/second/lidar/0.12.npy").write_bytes(b"corrupt")
    arguments = make_arguments(root, "data.split=val")
    labels = tmp_path / "labels"
    assert "second/lidar/0.12.npy" in get_error_message(*arguments, f"out={labels}")

    shutil.copy(root / CLIP_PATH / "lidar/0.12.npy", root / "val/second/lidar")
    original_rig = (root / "rig.yaml").read_text()
    rig_files.convert_camera_key(root, "intrinsics", lambda values: values + 0.5)
    assert "content of calibration has changed" in get_error_message(*arguments, f"out={labels}")

    (root / "rig.yaml").write_text(original_rig)
    assert run_command(*arguments, out=labels)["metrics"]["labels/frames"] == 4


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workers=0", "workers must be greater than 0"),
        ("size=[5000,5000]", "size must be [height, width]"),
        ("grid.origin=[0,0]", "grid.origin"),
        ("frames=every", "frames must be 'keyframes' or 'all'"),
        ("prompts.road=[street]", "segmenter=null"),
        ("data.labels_dir=elsewhere", "remove data.labels_dir"),
        ("masks_dir=absent", "masks_dir="),
    ],
)
def test_invalid_setting_is_refused(root, tmp_path, override, message):
    assert message in get_error_message(*make_arguments(root, "data.split=val", override), f"out={tmp_path / 'labels'}")
