import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
from waymo_open_dataset import dataset_pb2

from scene4d.datamodules.driving.validation import validate_sources
from scene4d.datamodules.driving.waymo.parquet import ParquetSegment
from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.io.provenance import Provenance
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.waymo_files import GLOBAL_FROM_COURTYARD, READOUT_S, START_US, make_frame, write_v1, write_v2

COURTYARD_FROM_GLOBAL = torch.from_numpy(np.linalg.inv(GLOBAL_FROM_COURTYARD))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("waymo")
    frames = [make_frame(index) for index in range(3)]
    write_v1(root / "v1", frames)
    write_v2(root / "v2", frames)
    return root


@pytest.fixture
def real_frame(real_data):
    return dataset_pb2.Frame.FromString((real_data / "driving/waymo/one_frame.tfrecord").read_bytes()[12:-4])


@pytest.mark.parametrize("split", ["v1", "v2"])
def test_window_matches_ground_truth(root, split):
    source = pickle.loads(pickle.dumps(Waymo(root, split)))
    assert [clip.name for clip in source.clips] == ["123_000"]
    validate_sources([source], ["geo", "det"])
    sample = source.load(0, [2, 0], (960, 1280))
    sample.global_from_world = COURTYARD_FROM_GLOBAL @ sample.global_from_world
    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[100], [0]] + 8 * np.arange(1, 6)[None], atol=2)
    courtyard.assert_poses_match(sample, START_US)
    courtyard.assert_pedestrian_matches(sample, 1, START_US)  # not the sign, the box without points, or the one behind
    assert sample.boxes.label.tolist() == [[1], [1]]
    assert sample.boxes.track[0] == sample.boxes.track[1]
    rolling_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0, START_US, (READOUT_S, 0)))
    global_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0, START_US))
    assert rolling_shutter_error < min(0.001, global_shutter_error / 2)


@pytest.mark.parametrize("split", ["v1", "v2"])
def test_range_images_decode_onto_the_true_surfaces(root, split):
    source = Waymo(root, split)
    top_scan = source.scan(0, 1)
    merged_scan = source.frame_scan(0, 1)
    assert len(merged_scan.points) == 2 * len(top_scan.points) == 2 * (16 * 240 - 4 * 35)
    merged_scan.global_from_vehicle = COURTYARD_FROM_GLOBAL @ merged_scan.global_from_vehicle
    assert courtyard.compute_scan_error(merged_scan) < 2e-3
    assert top_scan.time_us == source.scan_times(0)[1] == START_US + 150_000
    assert top_scan.offsets[top_scan.points[:, 1].argmax()] < 0 < top_scan.offsets[top_scan.points[:, 1].argmin()]
    assert len(top_scan.boxes.label) == 4


def test_both_formats_have_the_same_fingerprint(root):
    first, second = (Provenance.create({}, Waymo(root, name).compute_clip_fingerprint(0)) for name in ("v1", "v2"))
    assert first.inputs.keys() == second.inputs.keys() and not first.find_changes(second)


def test_real_frame_is_equal_in_both_formats(real_data, real_frame, tmp_path):
    v1_sample = Waymo(real_data / "driving", "waymo").load(0, [0], (64, 96))
    write_v2(tmp_path / "v2", [real_frame])
    v2_sample = Waymo(tmp_path, "v2").load(0, [0], (64, 96))
    assert v1_sample.depth is v2_sample.depth is None
    assert torch.equal(v1_sample.images, v2_sample.images)
    assert torch.equal(v1_sample.world_from_camera, v2_sample.world_from_camera)
    assert torch.equal(v1_sample.boxes.centre.sort(1).values, v2_sample.boxes.centre.sort(1).values)
    moving_boxes = v1_sample.boxes[0][v1_sample.boxes.velocity[0].norm(dim=1) > 1]
    assert len(moving_boxes.yaw) > 5
    assert (torch.atan2(*moving_boxes.velocity.flip(1).T) - moving_boxes.yaw).cos().min() > 0.99


def test_flipped_bit_in_a_real_record_fails_the_checksum(real_data, real_frame, tmp_path):
    content = bytearray((real_data / "driving/waymo/one_frame.tfrecord").read_bytes())
    focal_length_offset = content.index(struct.pack("<d", real_frame.context.camera_calibrations[0].intrinsic[0]))
    content[focal_length_offset + 6] ^= 0x02
    (tmp_path / "training").mkdir()
    (tmp_path / "training/flipped.tfrecord").write_bytes(content)
    with pytest.raises(UserError, match=r"flipped\.tfrecord is corrupt: the record at byte 0 fails its checksum"):
        Waymo(tmp_path, "training")


def test_real_boxes_project_where_waymo_projects_them(real_data, real_frame):
    source = Waymo(real_data / "driving", "waymo")
    record = source.frame(0, 0)
    corners = source.boxes(0, 0).compute_corners()
    errors = []
    for camera_labels in real_frame.projected_lidar_labels:
        camera_index = camera_labels.name - 1
        camera_from_vehicle = (record.global_from_camera[camera_index].inverse() @ record.global_from_vehicle).float()
        camera_corners = corners @ camera_from_vehicle[:3, :3].T + camera_from_vehicle[:3, 3]
        pixels, is_visible = source.rig(0).cameras[camera_index].project(camera_corners)
        centres = (pixels.amin(1) + pixels.amax(1))[is_visible.all(1)] / 2
        expected_centres = torch.tensor([[label.box.center_x, label.box.center_y] for label in camera_labels.labels])
        errors += torch.cdist(centres, expected_centres).amin(1).tolist() if len(centres) else []
    assert len(errors) > 15
    assert np.median(errors) < 3  # of 1920 pixels


def test_real_v2_poses_are_row_major_and_drive_along_x(real_data):
    (path,) = (real_data / "driving/waymo/vehicle_pose").iterdir()
    (poses,) = ParquetSegment(path.parents[1], path.stem).read_columns("vehicle_pose", "world_from_vehicle.transform")
    poses = np.reshape(poses, (199, 4, 4))
    local_displacement = (np.linalg.inv(poses[:-1]) @ poses[1:])[:, :3, 3].sum(0)
    assert local_displacement[0] > 10 * np.abs(local_displacement[1:]).max()


def test_partial_download_names_the_missing_files(root, tmp_path):
    root_copy = shutil.copytree(root, tmp_path / "waymo")
    shutil.copy(root_copy / "v2/camera_image/123_000.parquet", root_copy / "v2/camera_image/456.parquet")
    with pytest.raises(UserError, match=r"1 of 2 segments lack camera_calibration, lidar, .*456\.parquet"):
        Waymo(root_copy, "v2")
    assert Waymo(root_copy, "v2", skip_missing=True).protocol["subset"].startswith("1 of 2")
    for split, path in (("v1", next(root_copy.glob("v1/*"))), ("v2", root_copy / "v2/lidar/123_000.parquet")):
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(UserError, match=path.name):
            Waymo(root_copy, split, skip_missing=True)
    with pytest.raises(UserError, match="Its directories: v1, v2"):
        Waymo(root_copy, "training")
