import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pypcd4 import PointCloud

from scene4d.datamodules.driving.folder.arrays import validate_column_count
from scene4d.datamodules.driving.folder.rig import read_rig
from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.timeline import PoseTimeline
from scene4d.io.driving import IGNORE_LABEL, SKY_CLASS
from scene4d.io.trajectory import read_trajectory, write_trajectory
from scene4d.utils.errors import UserError
from tests.support import courtyard, rig_files
from tests.support.rig_files import CLIP_PATH, replace_text, update_rig, write_rig


@pytest.fixture
def root(tmp_path):
    return write_rig(tmp_path)


def rename_files(directory, convert_time):
    paths = list(directory.iterdir())
    renamed_directory = directory.with_name("renamed")
    renamed_directory.mkdir()
    for path in paths:
        path.rename(renamed_directory / f"{convert_time(float(path.stem))}{path.suffix}")
    directory.rmdir()
    renamed_directory.rename(directory)


def convert_scans_to_bin(root, column_count):
    rng = np.random.default_rng(0)
    for path in list((root / CLIP_PATH / "lidar").iterdir()):
        points = np.load(path)
        extra_columns = np.c_[rng.uniform(0, 255, len(points)), np.arange(len(points)) % 16, np.zeros(len(points))]
        np.c_[points, extra_columns][:, :column_count].astype(np.float32).tofile(path.with_suffix(".bin"))
        path.unlink()


def test_window_matches_ground_truth(root):
    source = RigFolder(root, "val")
    assert source.clips[0].is_keyframe.tolist() == [True, False, True, False]
    sample = source.load(0, [1, 2], (480, 640))
    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[20, 25, 30], [40, 45, 50]], atol=2)
    assert sample.has_boxes.tolist() == [False, True]
    assert sample.semantics is None
    courtyard.assert_poses_match(sample)
    courtyard.assert_pedestrian_matches(sample, 1)
    assert np.median(courtyard.compute_depth_errors(sample, 0)) < 0.003


def test_one_camera_without_labels_loads(tmp_path):
    clip_directory = write_rig(tmp_path, cameras=1) / CLIP_PATH
    shutil.rmtree(clip_directory / "lidar")
    (clip_directory / "poses.txt").unlink()
    assert RigFolder(tmp_path, "val").boxes(0, 0).velocity.isnan().tolist() == [[True, True]]
    (clip_directory / "boxes.csv").unlink()
    sample = RigFolder(tmp_path, "val").load(0, [0, 3], (24, 32))
    assert sample.images.shape == (2, 1, 3, 24, 32)
    assert sample.world_from_camera is sample.depth is sample.boxes is None


def test_lidar_depth_needs_no_poses(tmp_path):
    clip_directory = write_rig(tmp_path, cameras=1) / CLIP_PATH
    (clip_directory / "poses.txt").unlink()
    shutil.rmtree(clip_directory / "lidar")
    (clip_directory / "lidar").mkdir()
    points = courtyard.simulate_scan(rig_files.VEHICLE_FROM_LIDAR, 0.1, 720).astype(np.float32)
    PointCloud.from_xyz_points(points).save(clip_directory / "lidar/0.1.pcd")
    source = RigFolder(tmp_path, "val")
    assert np.median(courtyard.compute_depth_errors(source.load(0, [1], (480, 640)), 0)) < 0.003
    assert "without motion compensation" in source.protocol["depth"]
    with pytest.raises(UserError, match=r"needs poses\.txt"):
        source.scan(0, 0)


def test_single_frame_needs_one_pose(tmp_path):
    root = write_rig(tmp_path, cameras=1, frames=1)
    write_trajectory(root / CLIP_PATH / "poses.txt", [0], [courtyard.get_vehicle_pose(0)])
    courtyard.assert_poses_match(RigFolder(root, "val").load(0, [0], (8, 8)))


def test_files_may_be_named_by_frame_number(tmp_path):
    clip_directory = write_rig(tmp_path, cameras=1) / CLIP_PATH
    for name in ("poses.txt", "boxes.csv"):
        (clip_directory / name).unlink()
    for name in ("images/cam0", "lidar"):
        rename_files(clip_directory / name, lambda time: f"{int(time * 10 + 0.1):06d}")
    update_rig(tmp_path, frame_rate=4)
    source = RigFolder(tmp_path, "val")
    assert source.clips[0].times_us.tolist() == source.scan_times(0).tolist() == [0, 250_000, 500_000, 750_000]


def test_depth_maps_and_masks_may_cover_some_images(root):
    for kind in ("depth", "semantics"):
        (root / CLIP_PATH / kind / "cam1").mkdir(parents=True)
    np.save(root / CLIP_PATH / "depth/cam1/0.11.npy", np.array([[7.0, np.nan]]))
    mask_path = root / CLIP_PATH / "semantics/cam1/0.11.png"
    Image.new("L", (64, 48), SKY_CLASS).save(mask_path)
    sample = RigFolder(root, "val").load(0, [0, 1], (8, 8))
    assert sample.depth[1, 1, 0].tolist() == [7, 7, 0, 0]
    assert sample.semantics[:, :, 0, 0].tolist() == [[IGNORE_LABEL] * 3, [IGNORE_LABEL, SKY_CLASS, IGNORE_LABEL]]
    Image.new("RGB", (64, 48)).save(mask_path)
    with pytest.raises(UserError, match="one channel"):
        RigFolder(root, "val").load(0, [1], (8, 8))
    mask_path.rename(mask_path.with_name("0.15.png"))
    with pytest.raises(UserError, match=r"No file in .*semantics/cam1 has the time of an image"):
        RigFolder(root, "val")


@pytest.mark.parametrize("name", ["depth/cam0/0.00.png", "depth/0.00.npy", "lidar/0.02.las"])
def test_labels_in_an_unsupported_format_are_not_ignored(root, name):
    shutil.rmtree(root / CLIP_PATH / "lidar")
    (root / CLIP_PATH / name).parent.mkdir(parents=True)
    (root / CLIP_PATH / name).touch()
    with pytest.raises(UserError, match=f"{name} would be ignored"):
        RigFolder(root, "val")


def test_file_variants_give_same_sample(root):
    expected = RigFolder(root, "val").load(0, [0, 2], (48, 64))
    clip_directory = root / CLIP_PATH
    text = (clip_directory / "boxes.csv").read_text()
    header, *rows = text.replace(",", " ; ").replace("person", "Person").splitlines()
    lines = ["\ufeff# boxes", header.upper(), "", *rows[::-1], rows[0], "# 0.22;b;car;9;0;1;4;2;2;0", ";;;", "0.32"]
    (clip_directory / "boxes.csv").write_bytes("\r\n".join(lines).encode())
    (clip_directory / "images/cam0/0.20.jpg").rename(clip_directory / "images/cam0/000.2.JPG")
    (clip_directory / "images/cam0/._0.10.jpg").touch()
    (clip_directory / "images/cam0/Thumbs.db").touch()
    points = np.vstack([np.load(clip_directory / "lidar/0.02.npy"), [np.nan] * 3, [0] * 3])
    np.pad(points, ((0, 0), (0, 1))).astype(np.float32).tofile(clip_directory / "lidar/0.02.bin")
    (clip_directory / "lidar/0.02.npy").unlink()

    source = RigFolder(root, "val")
    actual = source.load(0, [0, 2], (48, 64))

    assert torch.equal(actual.images, expected.images)
    assert torch.equal(actual.depth, expected.depth)
    assert torch.equal(actual.boxes.centre, expected.boxes.centre)
    assert len(source.boxes(0, 3).label) == 0  # annotated, and empty


@pytest.mark.parametrize("name", ["walker #1", "#1", "50% // left", '"walker, #1"'])
def test_track_name_may_contain_comment_characters(root, name):
    replace_text(root / CLIP_PATH / "boxes.csv", ",a,", f",{name},")
    courtyard.assert_pedestrian_matches(RigFolder(root, "val").load(0, [0], (8, 8)), 0)


def test_yaml_scalars_keep_their_text_and_anchors_merge(tmp_path):
    (tmp_path / "rig.yaml").write_text(
        "classes: [on, 007]\ncameras:\n"
        "  010: &lens\n    size: [64, 48.0]\n    intrinsics: [5e1, 50, 31.5, 23.5]\n    distortion: [1e-3]\n"
        "    vehicle_from_camera: [0, 0, 1, 0, -1, 0, 0, 0, 0, -1, 0, 1.6]\n"
        "  rear:\n    <<: *lens\n    size: [32, 24]\n"
    )
    rig = read_rig(tmp_path / "rig.yaml")
    assert rig.classes == ("on", "007")
    assert [(name, camera.width) for name, camera in rig.cameras.items()] == [("010", 64), ("rear", 32)]
    np.testing.assert_allclose(rig.cameras["rear"].distortion, [1e-3, 0, 0, 0, 0])


def test_boxes_outside_every_image_are_left_out(tmp_path):
    root = write_rig(tmp_path, cameras=1)
    with (root / CLIP_PATH / "boxes.csv").open("a") as file:
        file.write("0.02,behind,car,-15,0,0.8,4,2,1.6,0\n0.02,beside,car,0,12,0.8,4,2,1.6,0\n")
    source = RigFolder(root, "val")
    courtyard.assert_pedestrian_matches(source.load(0, [0], (8, 8)), 0)
    assert len(source.scan(0, 0).boxes.label) == 3  # labelling still needs them
    assert "in view" in source.protocol["boxes"]


def test_box_table_without_rows_is_refused_as_ambiguous(root):
    (root / CLIP_PATH / "boxes.csv").write_text(rig_files.BOX_HEADER)
    with pytest.raises(UserError, match=r"boxes\.csv has no rows\. Delete it"):
        RigFolder(root, "val")


def test_frame_without_an_image_is_left_out(root):
    (root / CLIP_PATH / "images/cam1/0.11.jpg").unlink()
    source = RigFolder(root, "val")
    assert source.clips[0].times_us.tolist() == [0, 200_000, 300_000]
    assert source.protocol["frames_left_out"] == "1 without an image from every camera"


def test_frames_scans_and_boxes_in_a_pose_gap_are_left_out(tmp_path):
    root = write_rig(tmp_path, cameras=1, frames=12)
    times, poses = read_trajectory(root / CLIP_PATH / "poses.txt")
    is_kept = (times < 0.125) | (times > 0.995)
    write_trajectory(root / CLIP_PATH / "poses.txt", times[is_kept], poses[is_kept])
    source = RigFolder(root, "val")
    assert source.clips[0].times_us.tolist() == [0, 100_000, 1_000_000, 1_100_000]
    assert source.scan_times(0).tolist() == [20_000, 120_000, 1_020_000, 1_120_000]
    assert source.protocol["frames_left_out"] == "8 in a gap of poses.txt"
    sample = source.load(0, range(4), (8, 8))
    courtyard.assert_poses_match(sample)
    courtyard.assert_pedestrian_matches(sample, 0)


@given(st.floats(0.01, 3), st.booleans())
def test_regular_or_stationary_poses_have_no_gap(period, is_parked):
    times = np.arange(8) * period
    poses = np.array([courtyard.get_vehicle_pose(time) for time in times])
    if is_parked:  # a logger that writes only on motion
        times[4:] += 60
        poses[4] = poses[3]
    times_us = (times * 1e6).astype(np.int64)
    queries_us = np.linspace(times_us[0], times_us[-1], 50).astype(np.int64)
    assert PoseTimeline(times_us, poses).covers_times(queries_us).all()


@pytest.mark.parametrize(
    ("directory", "convert_time", "message"),
    [
        ("lidar", lambda time: round(time * 1e3), "lidar match the images only if read as ms"),
        ("lidar", lambda time: round((time - 0.02) * 1e9), "lidar match the images only if read as ns"),
        ("lidar", lambda time: time + 3600, r"lidar span 3600\.020 to 3600\.320 s"),
        ("images/cam1", lambda time: round(time * 1e6), "cam1 match the images only if read as us"),
        ("images/cam0", lambda time: round(time * 333), "time_unit: ms gives 0.033 s"),
    ],
)
def test_times_in_another_unit_are_refused(root, directory, convert_time, message):
    rename_files(root / CLIP_PATH / directory, convert_time)
    with pytest.raises(UserError, match=message):
        RigFolder(root, "val")


def test_sparse_poses_of_a_long_log_are_accepted(root):
    times = np.arange(2000.0)
    write_trajectory(root / CLIP_PATH / "poses.txt", times, [courtyard.make_pose(0, [time, 0, 0]) for time in times])
    assert len(RigFolder(root, "val").clips[0].times_us) == 4


@pytest.mark.parametrize("column_count", [3, 5, 6])
def test_wrong_column_count_is_refused_with_the_right_one(root, column_count):
    expected = RigFolder(root, "val").scan(0, 1).points
    convert_scans_to_bin(root, column_count)
    with pytest.raises(UserError, match=f"Set columns: {column_count} "):
        RigFolder(root, "val")
    update_rig(root, lidar={"vehicle_from_lidar": rig_files.VEHICLE_FROM_LIDAR.tolist(), "columns": column_count})
    assert torch.equal(RigFolder(root, "val").scan(0, 1).points, expected)


def test_column_count_of_real_scans_is_recognised(root, real_data):
    scans = {
        5: sorted((real_data / "driving/nuscenes/samples/LIDAR_TOP").iterdir()),
        4: sorted((real_data / "driving/kitti_raw").rglob("*.bin"))[::70],
    }
    for true_count, paths in scans.items():
        assert len(paths) >= 10
        for count in (3, 4, 5, 6):
            update_rig(root, lidar={"vehicle_from_lidar": np.eye(4).tolist(), "columns": count})
            rig = read_rig(root / "rig.yaml")
            for path in paths:
                if count == true_count:
                    validate_column_count(path, rig)
                    continue
                with pytest.raises(UserError, match=f"Set columns: {true_count} "):
                    validate_column_count(path, rig)


def test_yaw_in_degrees_is_refused_until_declared(root):
    rig_files.convert_boxes(root, lambda box: [*box[:6], np.degrees(box[6])])
    with pytest.raises(UserError, match="Set yaw_unit: deg"):
        RigFolder(root, "val")
    update_rig(root, yaw_unit="deg")
    courtyard.assert_pedestrian_matches(RigFolder(root, "val").load(0, [0], (8, 8)), 0)


def test_small_yaw_in_degrees_is_refused_from_the_direction_of_motion(root):
    rows = [rig_files.BOX_HEADER]
    for time in (0.0, 0.1, 0.2, 0.3):  # a car 0.3 s ahead on the same circle, at a yaw of 8.6 degrees
        vehicle_from_box = np.linalg.inv(courtyard.get_vehicle_pose(time)) @ courtyard.get_vehicle_pose(time + 0.3)
        rows.append(f"{time},1,car,{vehicle_from_box[0, 3]},{vehicle_from_box[1, 3]},0.8,4,2,1.6,0.15")
    (root / CLIP_PATH / "boxes.csv").write_text("\n".join(rows))
    np.testing.assert_allclose(RigFolder(root, "val").boxes(0, 1).yaw, [0.15], atol=1e-6)
    rig_files.convert_boxes(root, lambda box: [*box[:6], np.degrees(box[6])])
    with pytest.raises(UserError, match="only if yaw is read as degrees"):
        RigFolder(root, "val")


def test_pedestrian_need_not_face_the_direction_of_motion(tmp_path):
    sample = RigFolder(write_rig(tmp_path, cameras=2, frames=5), "val").load(0, [2], (8, 8))
    courtyard.assert_pedestrian_matches(sample, 0)


def test_corrupt_image_is_named_and_blocks_only_its_frame(root):
    (root / CLIP_PATH / "images/cam0/0.00.jpg").write_bytes(b"not a JPEG")
    source = RigFolder(root, "val")
    with pytest.raises(UserError, match=r"cam0/0\.00\.jpg"):
        source.load(0, [0], (8, 8))
    np.testing.assert_allclose(courtyard.compute_mean_red(source.load(0, [1], (8, 8))), [[20, 25, 30]], atol=2)


def test_clips_may_list_their_cameras_in_different_orders(root):
    shutil.copytree(root / CLIP_PATH, root / "val/second")
    shutil.copy(root / "rig.yaml", root / "val/second")
    rig_files.select_cameras(root / "val/second", ["cam2", "cam0", "cam1"])
    source = RigFolder(root, "val")
    assert torch.equal(source.load(0, [1], (8, 8)).images, source.load(1, [1], (8, 8)).images)
    update_rig(root / "val/second", classes=["person"])
    with pytest.raises(UserError, match=r"differ in classes: \['person'\] in .*second"):
        RigFolder(root, "val")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("rig.yaml", "intrinsics", "intrinsic", r"Did you mean cameras\.cam0\.intrinsics"),
        ("rig.yaml", "version: 1", "version: 2", "version 2"),
        ("rig.yaml", "version: 1", "time_unit: ms", "time_unit"),
        ("rig.yaml", "- 64", "- 40", "64x48"),
        ("rig.yaml", "- 31.5", "- wide", r"intrinsics\[2\] must be a number, got 'wide'"),
        ("rig.yaml", "cam2", "cam9", "cam9 has no images"),
        ("rig.yaml", "cam2", "cam1", "repeats the key 'cam1'"),
        ("rig.yaml", "- car", "- Person", "classes must be distinct"),
        ("rig.yaml", "    distortion:", "    lens: ftheta\n    distortion:", "cannot share"),
        ("rig.yaml", "    distortion:", "    lens: pinhole\n    distortion:", "Did you mean lens: radtan"),
        ("val/drive/boxes.csv", "person", "persn", "line 2.*Did you mean person"),
        ("val/drive/boxes.csv", "yaw", "heading", "lacks yaw"),
        ("val/drive/boxes.csv", "track", "track_id", "Name it track"),
        ("val/drive/boxes.csv", "0.6,", "0,6,", "line 2: more cells"),
        ("val/drive/boxes.csv", "0.6,", "-0.6,", "line 2: width must be a positive number"),
        ("val/drive/boxes.csv", "\n0.", "\n90.", "clocks"),
        ("val/drive/boxes.csv", "\n0.22,", "\n#VALUE!,", "line 3 starts with '#VALUE!'"),
        ("val/drive/boxes.csv", "\n0.22,", "\n0.02,", "line 3: track 'a' has another box"),
        ("val/drive/boxes.csv", "\n0.22,", "\n0.12,a\n0.22,", "line 3: Unknown class ''"),
    ],
)
def test_invalid_file_is_refused_with_the_cause(root, file, old, new, message):
    replace_text(root / file, old, new)
    with pytest.raises(UserError, match=message):
        RigFolder(root, "val")
