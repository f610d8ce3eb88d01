import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from scene4d.datamodules.driving.camera_order import reorder_cameras
from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.labelled import LabelledSource
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.geometry.grids import VoxelGrid
from scene4d.labelling import pipeline
from scene4d.labelling.pipeline import Labeller, LabellingConfig
from scene4d.utils.errors import UserError
from tests.support import courtyard, rig_files
from tests.support.rig_files import CLIP_PATH, write_rig

CONFIG = LabellingConfig((48, 80), VoxelGrid((-20, -20, -1), 0.8, (50, 50, 6)), "all")


class CountingMasks:
    origin = "test"
    is_exact = False
    call_count = 0

    def __call__(self, sample, clip_name, camera_names):
        self.call_count += 1
        return np.full((len(camera_names), *CONFIG.size), int(sample.frames), np.uint8)


@pytest.fixture(scope="module")
def labelled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    source = RigFolder(write_rig(directory / "rig", cameras=2), "val")
    Labeller(source, directory / "labels", CONFIG, CountingMasks()).label_clip(0)
    return directory


@pytest.fixture
def root(labelled_directory, tmp_path):
    """A copy with new modification times, as after a transfer to another machine."""
    return shutil.copytree(labelled_directory / "rig", tmp_path / "rig", copy_function=shutil.copyfile)


@pytest.fixture
def labels(labelled_directory, tmp_path):
    return shutil.copytree(labelled_directory / "labels", tmp_path / "labels")


def load_all_frames(root, labels):
    return LabelledSource(RigFolder(root, "val"), labels).load(0, range(4), (96, 160))


def assert_labels_equal(actual, expected):
    for name in ("depth", "semantics", "occupancy"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))


def raise_interrupt(*arguments):
    raise KeyboardInterrupt


def test_interrupted_job_resumes_to_the_same_labels(root, labels, tmp_path, monkeypatch):
    source = RigFolder(root, "val")
    masks = CountingMasks()
    for function_name in ("render_depth", "label_occupancy"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(pipeline, function_name, raise_interrupt)
            Labeller(source, tmp_path / "resumed", CONFIG, masks).label_clip(0)
    with pytest.raises(UserError, match="lacks 1 of the 1 clips"):
        LabelledSource(source, tmp_path / "resumed")

    monkeypatch.setattr(pipeline, "render_depth", raise_interrupt)
    Labeller(source, tmp_path / "resumed", CONFIG, masks).label_clip(0)

    assert masks.call_count == 4
    assert_labels_equal(load_all_frames(root, tmp_path / "resumed"), load_all_frames(root, labels))
    with pytest.raises(UserError, match=r"size was \[48, 80\], now \[288, 512\]"):
        Labeller(source, tmp_path / "resumed", LabellingConfig())
    with pytest.raises(UserError, match="semantics was test, now none"):
        Labeller(source, tmp_path / "resumed", CONFIG).label_clip(0)


CHANGES = {
    "images": lambda root: (root / CLIP_PATH / "images/cam1/0.11.jpg").write_bytes(courtyard.encode_jpeg(200)),
    "calibration": lambda root: rig_files.convert_camera_key(root, "intrinsics", lambda values: values + 0.5),
    "lidar": lambda root: rig_files.convert_scans(root, lambda points: points * 1.01),
    "poses": lambda root: rig_files.convert_poses(root, lambda poses: courtyard.make_pose(0.1, [0, 0, 0]) @ poses),
    "boxes": lambda root: rig_files.convert_boxes(root, lambda box: box + 0.1),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_labels_of_changed_data_are_neither_used_nor_continued(root, labels, kind):
    CHANGES[kind](root)
    source = RigFolder(root, "val")
    with pytest.raises(UserError, match=f"content of {kind} has changed"):
        LabelledSource(source, labels)
    (labels / "clips" / CLIP_PATH / "clip.json").unlink()
    with pytest.raises(UserError, match=f"content of {kind} has changed.*delete"):
        Labeller(source, labels, CONFIG, CountingMasks()).label_clip(0)


def test_unfinished_clip_without_fingerprints_is_labelled_again(root, labels):
    expected = load_all_frames(root, labels)
    clip_directory = labels / "clips" / CLIP_PATH
    for name in ("clip.json", "inputs.json"):
        (clip_directory / name).unlink()
    Image.fromarray(np.ones((96, 80), np.uint16)).save(clip_directory / "0.depth.png")
    Labeller(RigFolder(root, "val"), labels, CONFIG, CountingMasks()).label_clip(0)
    assert_labels_equal(load_all_frames(root, labels), expected)


def test_labels_follow_cameras_that_are_listed_in_another_order(root, labels):
    expected = load_all_frames(root, labels)
    rig_files.select_cameras(root, ["cam1", "cam0"])
    actual = load_all_frames(root, labels)
    assert torch.equal(actual.images, expected.images.flip(1))
    assert torch.equal(actual.depth, expected.depth.flip(1))
    courtyard.assert_poses_match(actual)
    restored_source = reorder_cameras(LabelledSource(RigFolder(root, "val"), labels), ["cam0", "cam1"])
    validate_sources([restored_source], ["geo", "occ"])
    assert_labels_equal(restored_source.load(0, range(4), (96, 160)), expected)
    rig_files.select_cameras(root, ["cam0"])
    with pytest.raises(UserError, match="labels for the cameras cam0, cam1, but this split has cam0"):
        load_all_frames(root, labels)


def test_camera_subset_uses_the_labels_of_the_whole_rig(root, labels):
    expected = load_all_frames(root, labels)
    source = LabelledSource(RigFolder(root, "val", cameras=["cam0"]), labels)
    actual = source.load(0, range(4), (96, 160))
    assert actual.depth.equal(expected.depth[:, :1]) and actual.occupancy.equal(expected.occupancy)
    with pytest.raises(UserError, match=r"at the times of cam0\. Add that camera"):
        LabelledSource(RigFolder(root, "val", cameras=["cam1"]), labels)
    rig_files.convert_poses(root, lambda poses: poses[::-1])
    with pytest.raises(UserError, match="poses"):
        LabelledSource(RigFolder(root, "val", cameras=["cam0"]), labels)


def test_grid_that_no_beam_reaches_is_no_label_for_occupancy(root, tmp_path):
    source = RigFolder(root, "val")
    config = LabellingConfig((8, 8), VoxelGrid((200, 200, 0), 1.0, (4, 4, 4)))
    Labeller(source, tmp_path / "empty", config).label_clip(0)
    with pytest.raises(UserError, match=r"Task occ has no label: every voxel .* is unobserved"):
        validate_sources([LabelledSource(source, tmp_path / "empty")], ["occ"])


def test_occupancy_file_of_a_map_is_refused(root, labels):
    path = labels / "clips" / CLIP_PATH / "0.occupancy.npz"
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in ("version", "state", "label", "names", "origin", "voxel_size")}
    np.savez(path, **arrays)
    with pytest.raises(UserError, match=r"0\.occupancy\.npz is the occupancy\.npz of a map"):
        load_all_frames(root, labels)
