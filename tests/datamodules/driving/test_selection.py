"""Clip lists, camera subsets and class maps, on every reader."""

import shutil

import numpy as np
import pytest
import torch

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.camera_order import reorder_cameras
from scene4d.datamodules.driving.detection import detect_dataset
from scene4d.datamodules.driving.selection import read_clip_list
from scene4d.datamodules.driving.window_datasets import TrainingBatchDataset, WindowConfig
from scene4d.experiments.builders import build_splits, build_stages, compose_train_config, shorten_default_window
from scene4d.experiments.sources import make_source, make_sources_by_rig
from scene4d.f4d.training_data import TrainingData
from scene4d.tracking.annotations import read_annotated_frames
from scene4d.utils.errors import UserError
from tests.support import dataset_files, rig_files
from tests.support.nuscenes_files import write_nuscenes
from tests.support.pai_files import CAMERAS as PAI_CAMERAS
from tests.support.pai_files import write_pai
from tests.support.waymo_files import make_frame, write_v1

# By option of `data=`: the function that writes the dataset, and its overrides.
_DATASETS = {
    "street": (None, {"split": "val", "val_scenes": 1, "frames": 2}),
    "folder": (rig_files.write_rig, {"split": "val"}),
    "nuscenes": (lambda root: write_nuscenes(root, ["scene-0103"], samples=2), {"split": "mini_val"}),
    "lyft": (lambda root: dataset_files.write_lyft(root, ["host-a"]), {"split": "trainval"}),
    "waymo": (lambda root: write_v1(root / "val", [make_frame(0)]), {"split": "val"}),
    "pai": (write_pai, {"split": "test", "cameras": list(PAI_CAMERAS)}),
    "argoverse2": (dataset_files.write_argoverse, {"split": "val"}),
    "ddad": (lambda root: dataset_files.write_ddad(root, {"000001": [0, 1, 2]}), {"split": "val"}),
    "supervisely": (dataset_files.write_supervisely, {"split": "all"}),
}


@pytest.fixture(scope="module")
def write_dataset(tmp_path_factory):
    """Return a function that writes a dataset once, and returns its `data` config."""
    configs = {}

    def write(name):
        if name not in configs:
            write_files, options = _DATASETS[name]
            overrides = [f"data={name}"]
            if write_files:
                root = tmp_path_factory.mktemp(name)
                write_files(root)
                assert detect_dataset(root) == name
                overrides.append(f"data.root={root}")
            configs[name] = compose_train_config(*overrides).data | options
        return configs[name]

    return write


@pytest.mark.parametrize("name", _DATASETS)
def test_listed_clip_with_one_camera_has_that_cameras_data(write_dataset, name, tmp_path):
    data = write_dataset(name)
    full_source = make_source(data)
    camera = len(full_source.camera_names) // 2
    (tmp_path / "clips.txt").write_text(full_source.clips[0].name)
    expected = full_source.load(0, [0], (24, 32))

    source = make_source(data | {"split": str(tmp_path / "clips.txt"), "cameras": [full_source.camera_names[camera]]})

    exposure_us = int(expected.start_us) + round(float(expected.times[0, camera]) * 1e6)
    actual = source.load(0, [int(np.abs(source.clips[0].times_us - exposure_us).argmin())], (24, 32))
    assert int(actual.start_us) == pytest.approx(exposure_us, abs=1)
    assert actual.images.equal(expected.images[:, [camera]])
    assert actual.camera.intrinsics.equal(expected.camera.intrinsics[[camera]])
    assert actual.vehicle_from_camera.equal(expected.vehicle_from_camera[[camera]])
    torch.testing.assert_close(actual.depth, expected.depth[:, [camera]])
    assert source.protocol["cameras"] == list(source.camera_names) and "custom list" in source.protocol["subset"]
    assert TrainingData().add_sources([full_source]).count_training_clips(source, [0]) == 1
    with pytest.raises(UserError, match="no-such-clip"):
        make_source(data | {"split": ["no-such-clip"]})
    with pytest.raises(UserError, match=r"Unknown camera in data\.cameras 'roof'"):
        make_source(data | {"cameras": ["roof"]})


@pytest.mark.parametrize(("camera", "box_count"), [("CAM_FRONT", 1), ("CAM_BACK", 0)])
def test_nuscenes_subset_trains_and_scores_only_the_boxes_in_view(write_dataset, camera, box_count):
    source = make_source(write_dataset("nuscenes") | {"cameras": [camera]})
    assert len(source.boxes(0, 0).label) == box_count
    assert len(read_annotated_frames(source, [(0, 0)])[0, 0].ground_truth.label) == box_count


def test_class_map_applies_to_training_and_to_the_ground_truth_of_scoring(write_dataset):
    data = write_dataset("nuscenes")
    source = make_source(data | {"class_map": {"Pedestrian": "person", "bicycle": "person", "car": None}})
    label = source.spec.box_classes.index("person")
    assert len(source.spec.box_classes) == 8 and source.spec.class_attributes[label] == (3, 4, 5, 6, 7)
    assert source.load(0, [0], (8, 8)).boxes.label.tolist() == [[label]]
    assert read_annotated_frames(source, [(0, 0)])[0, 0].ground_truth.label.tolist() == [label]
    dropping_source = make_source(data | {"class_map": {"pedestrian": None}})
    assert not dropping_source.load(0, [0], (8, 8)).boxes.valid.any()
    assert not len(read_annotated_frames(dropping_source, [(0, 0)])[0, 0].ground_truth.label)
    with pytest.raises(UserError, match="Did you mean pedestrian"):
        make_source(data | {"class_map": {"pedestrain": "person"}})


def test_only_the_default_window_is_shortened_to_a_single_frame(write_dataset):
    overrides = ["data=waymo", f"data.root={write_dataset('waymo')['root']}", "data.split=val"]
    for window_overrides, expected in (([], 1), (["stage.window=3"], 3)):
        config = compose_train_config(*overrides, *window_overrides)
        splits = build_splits(config)
        assert shorten_default_window(config, build_stages(config)[0], splits).window == expected
    with pytest.raises(UserError, match="the longest clip has 1"):
        TrainingBatchDataset(splits.train, WindowConfig((8, 8), 3))


def test_clip_list_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "clips.txt").write_bytes('\ufeff# my list\r\n"scene 1",\r\n\r\n 0052 ;\r\n'.encode())
    assert read_clip_list(tmp_path / "clips.txt") == ["scene 1", "0052"]


def test_ambiguous_clip_name_needs_its_split(write_dataset, tmp_path):
    data = write_dataset("folder") | {"root": str(shutil.copytree(write_dataset("folder")["root"], tmp_path / "rig"))}
    shutil.copytree(tmp_path / "rig/val", tmp_path / "rig/train")
    with pytest.raises(UserError, match="Give one of train/drive, val/drive"):
        make_source(data | {"split": ["drive"]})


def test_clips_with_other_cameras_or_one_frame_train_in_batches_of_their_own(write_dataset, tmp_path):
    root = rig_files.write_rig(tmp_path / "rig")
    single_root = rig_files.write_rig(tmp_path / "single", frames=1)
    rig_files.select_cameras(single_root, ["cam2", "cam1"])
    shutil.copytree(single_root / "val/drive", root / "val/single")
    shutil.copy(single_root / "rig.yaml", root / "val/single")
    data = write_dataset("folder") | {"root": str(root)}
    source = reorder_cameras(make_source(data), ["cam1", "cam0", "cam2"])
    assert [source.get_camera_names(clip) for clip in (0, 1)] == [("cam1", "cam0", "cam2"), ("cam1", "cam2")]

    dataset = TrainingBatchDataset([(source, 1.0)], WindowConfig((8, 8), 3, labels=()), 2, Augmentation(0, 0))

    shapes = [dataset[index].images.shape[:3] for index in range(25)]
    assert set(shapes) == {(2, 3, 3), (2, 1, 2)} and 2 <= shapes.count((2, 1, 2)) <= 9  # one keyframe in three
    assert [item.camera_names for item in make_sources_by_rig(data, "val")] == [
        ("cam0", "cam1", "cam2"),
        ("cam1", "cam2"),
    ]
