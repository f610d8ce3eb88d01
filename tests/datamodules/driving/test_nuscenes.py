import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.eval.lidarseg.utils import LidarsegClassMapper
from nuscenes.nuscenes import NuScenes as Devkit
from nuscenes.utils.splits import create_splits_scenes

from benchmarks.nuscenes_tables import START_US, make_token
from scene4d.datamodules.driving.nuscenes import classes, tables
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.io.provenance import Provenance
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.nuscenes_files import VEHICLE_FROM_LIDAR, write_nuscenes

SCENES = ["scene-0916", "scene-0103"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_nuscenes(tmp_path_factory.mktemp("nuscenes"), SCENES)


@pytest.fixture
def root_copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "nuscenes")


def test_splits_and_classes_match_the_devkit():
    for split, scene_names in create_splits_scenes().items():
        assert classes.get_split_scene_names(split) == sorted(scene_names)
    mapper = LidarsegClassMapper.__new__(LidarsegClassMapper)
    mapper.ignore_class = {"name": None, "index": 0}
    merged_classes = mapper.get_fine2coarse()
    assert {category: name for category, name in merged_classes.items() if name} == classes.MERGED_CLASS_BY_CATEGORY
    assert tuple(mapper.get_coarse2idx())[1:] == classes.POINT_CLASSES
    for category, name in merged_classes.items():
        assert category_to_detection_name(category) == (name if name in classes.BOX_CLASSES else None)


def test_real_depth_and_boxes_match_the_devkit(real_data):
    source = NuScenes(real_data / "driving/nuscenes", "mini_val")
    devkit = Devkit("v1.0-mini", str(real_data / "driving/nuscenes"), verbose=False)
    assert source.protocol["subset"].startswith("1 of 2 scenes")
    record_tokens = devkit.get("sample", source.read_annotations().tokens[5])["data"]
    depth = source.depth(0, 5, (900, 1600))
    for camera, name in enumerate(source.camera_names):
        pixels, expected, _ = devkit.explorer.map_pointcloud_to_image(record_tokens["LIDAR_TOP"], record_tokens[name])
        actual = depth[camera].numpy()[pixels[1].round().astype(int), pixels[0].round().astype(int)]
        assert np.isclose(actual, expected, atol=2e-3).mean() > 0.95  # the devkit rounds to float32 in the global frame

    def is_scored(box):
        row = devkit.get("sample_annotation", box.token)
        return category_to_detection_name(row["category_name"]) and row["num_lidar_pts"] + row["num_radar_pts"]

    _, devkit_boxes, _ = devkit.get_sample_data(record_tokens["CAM_FRONT"], box_vis_level=2)
    expected_corners = torch.tensor(np.array([box.corners().T for box in devkit_boxes if is_scored(box)]))
    sample = source.load(0, [5], (90, 160))
    camera_from_world = sample.world_from_camera[0, 0].inverse()
    corners = (sample.boxes[0].compute_corners() @ camera_from_world[:3, :3].T + camera_from_world[:3, 3]).double()
    torch.testing.assert_close(corners.mean(1), expected_corners.mean(1), atol=1e-3, rtol=0)
    tilt = torch.cdist(corners, expected_corners).amin(-1).amax(-1) / sample.boxes.size[0].norm(dim=-1)
    assert tilt.max() < 0.03  # `Boxes` are upright in the vehicle frame


def test_real_annotations_match_the_devkit_without_sensor_files(real_data):
    source = NuScenes(real_data / "driving/nuscenes_mini_val", "mini_val")
    devkit = Devkit("v1.0-mini", str(real_data / "driving/nuscenes_mini_val"), verbose=False)
    annotations = source.read_annotations()
    tokens = [token for sample_token in annotations.tokens for token in devkit.get("sample", sample_token)["anns"]]
    rows = [devkit.get("sample_annotation", token) for token in tokens]
    rows = [row for row in rows if category_to_detection_name(row["category_name"]) or "rack" in row["category_name"]]
    assert len(annotations.tokens) == 81
    assert "subset" not in source.protocol
    np.testing.assert_array_equal(annotations.centre, [row["translation"] for row in rows])
    np.testing.assert_array_equal(annotations.size, [row["size"] for row in rows])
    np.testing.assert_array_equal(annotations.rotation, [row["rotation"] for row in rows])
    np.testing.assert_array_equal(annotations.velocity, [devkit.box_velocity(row["token"])[:2] for row in rows])
    with pytest.raises(UserError, match="2 of the 2 scenes"):
        source.load(0, [0], (8, 8))


def test_devkit_opens_the_fixture(root):
    devkit = Devkit("v1.0-mini", str(root), verbose=False)
    assert len(devkit.lidarseg) == len(devkit.sample) == 6


def test_keyframes_match_ground_truth(root):
    source = NuScenes(root, "mini_val")
    assert [clip.name for clip in source.clips] == sorted(SCENES)
    validate_sources([source], ["geo", "det"])
    sample = source.load(1, [1, 2], (480, 640))
    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[60] * 6, [120] * 6], atol=2)
    np.testing.assert_allclose(sample.label_times, [0.036, 0.536])
    courtyard.assert_poses_match(sample, START_US)
    courtyard.assert_pedestrian_matches(sample, 0, START_US)  # neither the animal nor the box without points
    assert source.spec.attributes[sample.boxes.attribute[0, 0]] == "pedestrian.moving"
    assert np.median(courtyard.compute_depth_errors(sample, 0, START_US)) < 0.003


def test_sweeps_add_unlabelled_frames_and_scans(root):
    source = NuScenes(root, "mini_val", sweeps=True)
    assert source.clips[0].is_keyframe.nonzero()[0].tolist() == [0, 6, 12]
    sample = source.load(0, [5, 6, 7], (480, 640))
    assert sample.has_boxes.tolist() == [False, True, False]
    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[50] * 6, [60] * 6, [70] * 6], atol=2)
    courtyard.assert_poses_match(sample, START_US)
    assert np.median(courtyard.compute_depth_errors(sample, 2, START_US)) < 0.003

    assert len(source.scan_times(0)) == 21
    keyframe_scan = source.scan(0, 10)
    sweep_scan = source.scan(0, 11)
    assert courtyard.compute_scan_error(keyframe_scan) < 1e-3  # so the return from the ego vehicle's roof is gone
    assert courtyard.compute_scan_error(sweep_scan) < 1e-3
    assert sweep_scan.boxes is sweep_scan.classes is None
    assert keyframe_scan.boxes.label.tolist() == [5, 10, 5]
    is_ground = keyframe_scan.classes == source.point_classes.index("driveable_surface")
    assert is_ground.any()
    assert torch.equal(is_ground, keyframe_scan.points[:, 2] < 1e-3)


def test_fingerprint_follows_content_but_not_location_or_sweeps(root, root_copy):
    def fingerprint_clip(root, **options):
        return Provenance.create({}, NuScenes(root, "mini_val", **options).compute_clip_fingerprint(0))

    def find_changed_kinds(stored):
        return {change.key for change in stored.find_changes(fingerprint_clip(root_copy))}

    expected = fingerprint_clip(root)
    copied = fingerprint_clip(root_copy, sweeps=True)
    assert copied.inputs.keys() == expected.inputs.keys() and not expected.find_changes(copied)
    with next(root_copy.glob("samples/LIDAR_TOP/*scene-0103*")).open("r+b") as file:
        file.seek(10_000)  # between the sampled blocks
        file.write(bytes(4))
    assert find_changed_kinds(copied) == {"lidar"}
    path = root_copy / "v1.0-mini/calibrated_sensor.json"
    path.write_text(path.read_text().replace("31.5", "32.5"))
    next(root_copy.glob("samples/CAM_BACK/*scene-0103*")).write_bytes(courtyard.encode_jpeg(0, (128, 96)))
    assert find_changed_kinds(expected) == {"calibration", "images"}


def test_open_occupancy_rows_are_zyx_in_the_lidar_frame(root_copy):
    directory = root_copy / f"nuScenes-Occupancy/scene_{make_token('scene-0103')}/occupancy"
    directory.mkdir(parents=True)
    rows = [[1, 2, 3, 7], [1, 2, 3, 4], [1, 2, 3, 7], [5, 6, 500, 0]]
    np.save(directory / f"{make_token('scene-0103', 'LIDAR_TOP', 0)}.npy", rows)
    source = NuScenes(root_copy, "mini_val", sweeps=True, occupancy="openoccupancy")
    sample = source.load(0, [0, 1], (8, 8), ["occupancy"])
    assert source.spec.occupancy_classes[sample.occupancy[0, 3, 2, 1] - 1] == "pedestrian"
    assert sample.occupancy[0, 500, 6, 5] == IGNORE_LABEL
    assert (sample.occupancy[0] != FREE_LABEL).sum() == 2
    assert (sample.occupancy[1] == IGNORE_LABEL).all()
    np.testing.assert_allclose(sample.vehicle_from_grid, VEHICLE_FROM_LIDAR, atol=1e-6)
    with pytest.raises(UserError, match=make_token("scene-0103", "LIDAR_TOP", 10)):
        source.load(0, [6], (8, 8))
    with pytest.raises(UserError, match=r"needs data\.occupancy="):
        NuScenes(root_copy, "mini_val", occupancy_dir=directory)


def test_real_occ3d_file_is_masked_and_in_the_vehicle_frame(root, real_data, tmp_path):
    directory = tmp_path / "scene-0103" / make_token("scene-0103", 0)
    directory.mkdir(parents=True)
    stored = np.load(shutil.copy(real_data / "driving/occ3d_labels.npz", directory / "labels.npz"))
    source = NuScenes(root, "mini_val", occupancy="occ3d", occupancy_dir=tmp_path)
    labels = source.load(0, [0], (8, 8), ["occupancy"]).occupancy[0]
    np.testing.assert_array_equal(labels == IGNORE_LABEL, stored["mask_camera"] == 0)
    np.testing.assert_array_equal(labels == FREE_LABEL, (stored["semantics"] == 17) & (stored["mask_camera"] == 1))
    road_label = source.spec.occupancy_classes.index("driveable_surface") + 1
    road_centres = source.spec.grid.compute_centres()[labels == road_label]
    assert road_centres[road_centres.norm(dim=1) < 10, 2].median().abs() < 0.3


def test_index_is_built_once_and_again_when_stale(root_copy, monkeypatch):
    paths_before = sorted(root_copy.rglob("*"))
    source = NuScenes(root_copy, "mini_val")
    assert sorted(root_copy.rglob("*")) == paths_before
    assert len(pickle.dumps(source.index)) < 500
    assert torch.equal(pickle.loads(pickle.dumps(source)).load(0, [0], (8, 8)).depth, source.load(0, [0], (8, 8)).depth)
    with monkeypatch.context() as patch:
        patch.setattr(tables, "_build_index", None)
        NuScenes(root_copy, "mini_val")
    path = root_copy / "v1.0-mini/sample_annotation.json"
    path.write_text(path.read_text().replace('"num_radar_pts": 0', '"num_radar_pts": 1'))
    os.utime(path, (1, 1))
    assert NuScenes(root_copy, "mini_val").boxes(0, 0).label.tolist() == [5, 5]


def test_partial_download_names_the_missing_files(root_copy):
    for path in root_copy.glob("samples/CAM_BACK/*scene-0916*"):
        path.unlink()
    with pytest.raises(UserError, match=r"scene-0916.*CAM_BACK.*skip_missing"):
        validate_sources([NuScenes(root_copy, "mini_val")])
    assert NuScenes(root_copy, "mini_val", skip_missing=True).protocol["subset"].startswith("1 of 2")
    for split, message in (("val", "v1.0-trainval"), ("mini_train", "none of the 8"), ("minival", "mini_val")):
        with pytest.raises(UserError, match=message):
            NuScenes(root_copy, split)
    poses_path = root_copy / "v1.0-mini/ego_pose.json"
    for text, message in ((json.dumps([]), "inconsistent"), ("[{", "truncated")):
        poses_path.write_text(text)
        with pytest.raises(UserError, match=message):
            NuScenes(root_copy, "mini_val")
    poses_path.unlink()
    with pytest.raises(UserError, match=r"lacks ego_pose\.json"):
        NuScenes(root_copy, "mini_val")


def test_test_split_has_no_boxes(tmp_path):
    root = write_nuscenes(tmp_path, classes.get_split_scene_names("test")[:1], "v1.0-test", samples=1, objects=0)
    source = NuScenes(root, "test")
    assert source.load(0, [0], (8, 8)).boxes is None
    assert len(source.read_annotations().centre) == 0
