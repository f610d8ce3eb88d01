import shutil

import numpy as np
import pykitti
import pytest
import torch
from PIL import Image

from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.kitti.splits import EIGEN_TEST_DRIVES
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.utils.errors import UserError

DATE = "2011_09_26"
DRIVE = f"{DATE}_drive_0001_sync"
BOTH_CAMERAS = ("image_02", "image_03")


@pytest.fixture(scope="module")
def root(real_data):
    return real_data / "driving/kitti_raw"


@pytest.fixture
def short_root(root, tmp_path):
    """A writable copy of the first six frames of one drive."""

    def ignore_later_frames(_, names):
        return [
            name
            for name in names
            if (name[:10].isdigit() and int(name[:10]) > 5) or ("drive" in name and name != DRIVE)
        ]

    shutil.copytree(root / DATE, tmp_path / DATE, ignore=ignore_later_frames, copy_function=shutil.copyfile)
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    return tmp_path


def test_calibration_poses_times_and_scans_equal_pykitti(root):
    source = Kitti(root, ["0005"], BOTH_CAMERAS)
    expected = pykitti.raw(str(root), DATE, "0005", imtype="jpg")
    rig = source.rig(0)

    camera_from_lidar = (invert_pose(rig.vehicle_from_camera) @ rig.vehicle_from_lidar).numpy()
    # pykitti drops the y and z offsets of the projection matrices, which are under 4 mm.
    np.testing.assert_allclose(camera_from_lidar, [expected.calib.T_cam2_velo, expected.calib.T_cam3_velo], atol=4e-3)
    np.testing.assert_allclose(rig.cameras[1].compute_matrix(), expected.calib.K_cam3, atol=1e-4)
    for frame in (0, 70, 153):
        global_from_camera = expected.oxts[frame].T_w_imu @ np.linalg.inv(expected.calib.T_cam2_imu)
        np.testing.assert_allclose(source.frame(0, frame).global_from_camera[0], global_from_camera, atol=4e-3)
    seconds = [(time - expected.timestamps[0]).total_seconds() for time in expected.timestamps]
    np.testing.assert_allclose((source.clips[0].times_us - source.clips[0].times_us[0]) / 1e6, seconds, atol=0.012)


def test_depth_equals_the_devkit_projection(root):
    expected = pykitti.raw(str(root), DATE, "0005", imtype="jpg")
    points = np.c_[expected.get_velo(70)[:, :3], np.ones(3000)]
    projected = points @ (expected.calib.P_rect_30 @ expected.calib.R_rect_00 @ expected.calib.T_cam0_velo_unrect).T
    columns, rows = np.round(projected[:, :2] / projected[:, 2:]).astype(int).T
    is_inside = (columns >= 0) & (columns < 621) & (rows >= 0) & (rows < 188)

    depth = Kitti(root, ["0005"], BOTH_CAMERAS).depth(0, 70, (188, 621))[1].numpy()

    assert is_inside.sum() > 1000
    assert np.isclose(depth[rows[is_inside], columns[is_inside]], projected[is_inside, 2], atol=1e-3).mean() > 0.97


def test_boxes_hold_their_lidar_points_and_parked_cars_stand_still(root):
    source = Kitti(root, ["0001"])
    boxes = source.boxes(0, 0)
    # The first tracklet, a parked car, has its bottom at (25.21, 8.60, -1.79) in the Velodyne's frame.
    lidar_centre = transform_points(invert_pose(source.rig(0).vehicle_from_lidar).float(), boxes.centre[0])
    assert lidar_centre.tolist() == pytest.approx([25.2125, 8.6034, -1.7922 + 2.1672 / 2], abs=1e-3)
    assert boxes.size[0].tolist() == pytest.approx([4.3294, 1.7057, 2.1672], abs=1e-3)
    boxes = source.boxes(0, 8)
    assert boxes.velocity[0].norm() < 1  # while the vehicle drives at 13 m/s
    points = source.frame_scan(0, 8).points
    sideways = boxes.replace(centre=boxes.centre - torch.tensor([0, 2.5, -0.2]))
    assert boxes.contains(points).sum() > 3 * sideways.contains(points).sum() + 20


def test_vehicle_origin_is_on_the_road_and_the_rig_passes_validation(root):
    source = Kitti(root, "all", BOTH_CAMERAS)
    points = source.scan(0, 10).points
    road = points[(points[:, 0] < 12) & (points[:, 1].abs() < 1.5)]
    assert abs(road[:, 2].median()) < 0.15
    assert source.boxes([clip.name[-4:] for clip in source.clips].index("0020"), 0) is None
    validate_sources([source], ["geo", "det"])


def test_named_splits_follow_the_eigen_test_drives(root):
    assert len(EIGEN_TEST_DRIVES) == 28
    assert [clip.name[-4:] for clip in Kitti(root, "train").clips] == ["0001", "0005"]
    assert [clip.name[-4:] for clip in Kitti(root, "val").clips] == ["0002", "0020", "0027", "0052"]


def test_frame_list_selects_keyframes(short_root):
    lines = f"{DATE}/{DRIVE} 0000000003 l\r\n\r\n{DATE}/{DRIVE}/image_02/data/0000000001.png\r\n"
    (short_root / "test_files.txt").write_text(lines)
    source = Kitti(short_root, "test", splits_dir=short_root)
    assert np.flatnonzero(source.clips[0].is_keyframe).tolist() == [1, 3]


def test_png_images_missing_files_and_benchmark_depth(short_root):
    drive = short_root / DATE / DRIVE
    expected = Kitti(short_root, "all").load(0, [3, 4], (56, 168))
    for path in (drive / "image_02/data").glob("*.jpg"):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    (drive / "oxts/data/0000000001.txt").unlink()
    (drive / "velodyne_points/data/0000000004.bin").unlink()
    depth_directory = short_root / "depth/val" / DRIVE / "proj_depth/groundtruth/image_02"
    depth_directory.mkdir(parents=True)
    depth_map = np.zeros((375, 1242), np.uint16)
    depth_map[300, 621] = 12.5 * 256
    Image.fromarray(depth_map).save(depth_directory / "0000000003.png")

    source = Kitti(short_root, "all")
    sample = source.load(0, [2, 3], (56, 168))
    benchmark_depth = Kitti(short_root, "all", depth_dir=short_root / "depth").load(0, [2, 3], (56, 168)).depth

    assert source.protocol["frames_left_out"].startswith("1 ")
    assert torch.equal(sample.images, expected.images)
    torch.testing.assert_close(sample.world_from_camera, expected.world_from_camera)
    assert torch.equal(sample.depth[0], expected.depth[0]) and not sample.depth[1].any()
    assert benchmark_depth.nonzero().tolist() == [[0, 0, 22, 42]] and benchmark_depth.max() == 12.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": [42]}, "as text"),
        ({"split": ["0003"]}, "0003"),
        ({"split": "val"}, "has no drive"),
        ({"cameras": ["left"]}, "image_02"),
        ({"classes": {"car": ["car"]}}, "Car"),
        ({"depth_dir": "missing"}, "proj_depth"),
    ],
)
def test_invalid_option_is_named(short_root, options, message):
    with pytest.raises(UserError, match=message):
        Kitti(short_root, **{"split": "all"} | options)


@pytest.mark.parametrize(
    "name",
    [
        "calib_velo_to_cam.txt",
        "calib_cam_to_cam.txt",
        f"{DRIVE}/image_02/timestamps.txt",
        f"{DRIVE}/oxts/data/0000000002.txt",
        f"{DRIVE}/tracklet_labels.xml",
        f"{DRIVE}/velodyne_points/data/0000000002.bin",
    ],
)
def test_truncated_file_is_named(short_root, name):
    path = short_root / DATE / name
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(UserError, match=path.name):
        Kitti(short_root, "all").load(0, [2], (56, 168))
