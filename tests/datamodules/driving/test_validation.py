import logging
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.recorded import Rig
from scene4d.datamodules.driving.rig_checks.calibration import validate_calibration
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.datamodules.generated.street import Streets
from scene4d.geometry.cameras import Camera
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.rig_files import (
    CLIP_PATH,
    convert_boxes,
    convert_camera_key,
    convert_lidar_extrinsics,
    convert_poses,
    convert_scans,
    export_source,
    select_cameras,
    update_rig,
    write_rig,
)


@pytest.fixture(scope="module")
def street_export(tmp_path_factory):
    return export_source(Streets("val", val_scenes=1), tmp_path_factory.mktemp("street"), [0, 3, 6])


@pytest.fixture(scope="module")
def nuscenes_export(tmp_path_factory, real_data):
    source = NuScenes(real_data / "driving/nuscenes", "mini_val")
    return export_source(source, tmp_path_factory.mktemp("nuscenes"), [0, 1, 2])


@pytest.fixture(params=["street_export", "nuscenes_export"])
def root(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "rig")


def validate_folder(root, tasks=()):
    validate_sources([RigFolder(root, "val")], tasks)


def scale_translation(poses, scale):
    poses = poses.copy()
    poses[..., :3, 3] *= scale
    return poses


def store_quaternions_as_wxyz(poses):
    poses = poses.copy()
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    poses[:, :3, :3] = Rotation.from_quat(np.roll(quaternions, 1, 1)).as_matrix()
    return poses


def convert_extrinsics(root, convert):
    convert_camera_key(root, "vehicle_from_camera", convert)


def move_vehicle_origin(root, position):
    """Describe the same recording in a vehicle frame whose origin is at `position` of the present one."""
    old_from_new = courtyard.make_pose(0, position)
    convert_extrinsics(root, lambda pose: np.linalg.inv(old_from_new) @ pose)
    convert_lidar_extrinsics(root, lambda pose: np.linalg.inv(old_from_new) @ pose)
    convert_poses(root, lambda poses: poses @ old_from_new)
    convert_boxes(root, lambda box: box - [*position, 0, 0, 0, 0])


def write_depth_maps(root, scale):
    source = RigFolder(root, "val")
    directory = root / CLIP_PATH / "depth" / source.camera_names[0]
    directory.mkdir(parents=True)
    for frame, time_us in enumerate(source.clips[0].times_us):
        np.save(directory / f"{time_us / 1e6}.npy", scale * source.depth(0, frame, (48, 80))[0].numpy())


def remove_lidar(root):
    shutil.rmtree(root / CLIP_PATH / "lidar")


def use_world_frame_far_away(root):
    convert_poses(root, lambda poses: courtyard.make_pose(1.0, [500, 900, 0]) @ poses)


FAULTS = {
    "inverted cameras": ([lambda root: convert_extrinsics(root, np.linalg.inv)], "vehicle_from_camera .* is inverted"),
    "inverted LiDAR": ([lambda root: convert_lidar_extrinsics(root, np.linalg.inv)], "vehicle_from_lidar is inverted"),
    "OpenGL axes": ([lambda root: convert_extrinsics(root, lambda pose: pose * [1, -1, -1, 1])], "OpenGL"),
    "camera_link axes": (
        [lambda root: convert_extrinsics(root, lambda pose: pose @ courtyard.VEHICLE_FROM_FORWARD_CAMERA.T)],
        "camera_link",
    ),
    "z down": (
        [lambda root: convert_extrinsics(root, lambda pose: np.diag([1, -1, -1, 1]) @ pose)],
        "z axis points down",
    ),
    "cameras below the road": (
        [lambda root: convert_extrinsics(root, lambda pose: scale_translation(pose, -1))],
        r"1\.\d\d m below the road",
    ),
    "normalised intrinsics": (
        [lambda root: convert_camera_key(root, "intrinsics", lambda values: values / [40, 24, 40, 24])],
        "normalised by the image size",
    ),
    "intrinsics of another size": (
        [lambda root: convert_camera_key(root, "intrinsics", lambda values: values * 2)],
        "principal point fits a size",
    ),
    "cameras in mm": (
        [lambda root: convert_extrinsics(root, lambda pose: scale_translation(pose, 1000))],
        "vehicle_from_camera .* millimetres",
    ),
    "poses in mm": (
        [lambda root: convert_poses(root, lambda poses: scale_translation(poses, 1000))],
        "poses move .* millimetres",
    ),
    "points in mm": ([lambda root: convert_scans(root, lambda points: 1000 * points)], "LiDAR points .* millimetres"),
    "boxes in mm": (
        [lambda root: convert_boxes(root, lambda box: box * ([1000] * 6 + [1]))],
        "height of the boxes .* millimetres",
    ),
    "depth in mm": ([lambda root: write_depth_maps(root, 1000), remove_lidar], "depth of camera .* millimetres"),
    "depth at another scale": ([lambda root: write_depth_maps(root, 0.3)], r"0\.\d+ times the LiDAR's depth"),
    "boxes by their bottom": (
        [lambda root: convert_boxes(root, lambda box: box - [0, 0, box[5] / 2, 0, 0, 0, 0])],
        "centre, not its bottom",
    ),
    "inverted poses": (
        [use_world_frame_far_away, lambda root: convert_poses(root, np.linalg.inv)],
        "poses are inverted",
    ),
    "wxyz poses": (
        [use_world_frame_far_away, lambda root: convert_poses(root, store_quaternions_as_wxyz)],
        "order qw qx qy qz",
    ),
    "camera poses": (
        [lambda root: convert_poses(root, lambda poses: poses @ courtyard.VEHICLE_FROM_FORWARD_CAMERA)],
        "as a camera's do",
    ),
    "LiDAR yaw": (
        [lambda root: convert_lidar_extrinsics(root, lambda pose: pose @ courtyard.make_pose(np.pi / 2, [0, 0, 0]))],
        "lacks a yaw of -90 degrees",
    ),
}
VALID_RIGS = {
    "as exported": [],
    "origin at the IMU": [lambda root: move_vehicle_origin(root, [0.2, 0.3, 0.93])],
    "origin at the LiDAR": [lambda root: move_vehicle_origin(root, [1.0, 0, 1.9])],
    "origin above every sensor": [lambda root: move_vehicle_origin(root, [0, 0, 3.8])],
    "cameras 10 cm above the road": [lambda root: convert_extrinsics(root, lambda pose: scale_translation(pose, 0.07))],
    "cameras upside down": [lambda root: convert_extrinsics(root, lambda pose: pose * [-1, -1, 1, 1])],
    "without LiDAR": [remove_lidar],
    "with depth maps": [lambda root: write_depth_maps(root, 1)],
    "world with y down": [
        lambda root: convert_poses(root, lambda poses: courtyard.VEHICLE_FROM_FORWARD_CAMERA.T @ poses)
    ],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_rig_is_refused_with_the_cause(root, fault):
    edits, message = FAULTS[fault]
    for edit in edits:
        edit(root)
    with pytest.raises(UserError, match=message):
        validate_folder(root)


@pytest.mark.parametrize("name", VALID_RIGS)
def test_valid_rig_is_accepted(root, name, caplog):
    for edit in VALID_RIGS[name]:
        edit(root)
    with caplog.at_level(logging.INFO, "scene4d"):
        validate_folder(root, ["geo", "det", "gs"])
    assert "Checked the rig of val/drive: 6 cameras" in caplog.text


def test_real_datasets_are_accepted_with_their_camera_height(real_data, caplog):
    nuscenes = NuScenes(real_data / "driving/nuscenes", "mini_val")
    with caplog.at_level(logging.INFO, "scene4d"):
        validate_sources([nuscenes, Waymo(real_data / "driving", "waymo")], ["geo", "det"])
    measured_height = float(caplog.text.split("the reference ")[1].split()[0])
    assert measured_height == pytest.approx(float(nuscenes.rig(0).vehicle_from_camera[0, 2, 3]), abs=0.15)
    assert "5 cameras" in caplog.text


def test_lidar_outside_every_image_is_refused(tmp_path):
    root = write_rig(tmp_path, cameras=1)
    convert_scans(root, lambda points: points[points[:, 0] < -3])
    with pytest.raises(UserError, match="LiDAR points falls in any image"):
        validate_folder(root)
    update_rig(root, check_calibration=False)
    source = RigFolder(root, "val")
    validate_sources([source])
    assert source.protocol["check_calibration"] is False


def test_calibration_of_every_clip_is_checked(tmp_path):
    root = write_rig(tmp_path, cameras=1, frames=2)
    for index in range(7):
        shutil.copytree(root / CLIP_PATH, root / f"val/extra{index}")
    shutil.copy(root / "rig.yaml", root / "val/extra0")
    convert_extrinsics(root / "val/extra0", np.linalg.inv)
    with pytest.raises(UserError, match=r"Clip val/extra0: .* is inverted"):
        validate_folder(root)


def test_corrupt_scan_does_not_block_validation(tmp_path, caplog):
    root = write_rig(tmp_path)
    (root / CLIP_PATH / "lidar/0.02.npy").write_bytes(b"corrupt")
    validate_folder(root, ["geo"])
    assert "0.02.npy" in caplog.text


angles = st.floats(-np.pi, np.pi)


@given(angles, st.floats(-0.9, 0.4), st.floats(-0.2, 0.2), st.tuples(*[st.floats(-4, 4)] * 3))
def test_upright_camera_is_accepted_in_any_vehicle_frame(yaw, pitch, roll, position):
    vehicle_from_camera = courtyard.make_pose(yaw, position) @ courtyard.VEHICLE_FROM_FORWARD_CAMERA
    vehicle_from_camera[:3, :3] = vehicle_from_camera[:3, :3] @ Rotation.from_euler("XZ", [pitch, roll]).as_matrix()
    rig = Rig([Camera.pinhole(500, 500, 319.5, 239.5, 640, 480)], torch.from_numpy(vehicle_from_camera)[None])
    assert validate_calibration(rig, ["front"], torch.zeros(1, 2)) is None


def test_task_without_any_label_is_refused(tmp_path):
    root = write_rig(tmp_path / "bare", cameras=2)
    validate_folder(root, ["geo", "det", "gs"])
    with pytest.raises(UserError, match=r"Task occ has no label.*data\.labels_dir"):
        validate_folder(root, ["occ"])
    with pytest.raises(UserError, match="extra head needs the label 'semantics'"):
        validate_sources([RigFolder(root, "val")], extra_labels=["semantics"])
    with pytest.raises(UserError, match=r"Task det has no label: no box .* within box_range"):
        validate_sources([RigFolder(root, "val", [-5, -5, -5, 5, 5, 5])], ["det"])

    remove_lidar(root)
    for name in ("poses.txt", "boxes.csv"):
        (root / CLIP_PATH / name).unlink()
    select_cameras(root, ["cam0"])
    for task, message in (("geo", "Task geo has no label"), ("det", "has no boxes"), ("gs", "has no poses")):
        with pytest.raises(UserError, match=message):
            validate_folder(root, [task])
    validate_sources([RigFolder(root, "val"), RigFolder(write_rig(tmp_path / "full"), "val")], ["geo", "det"])
