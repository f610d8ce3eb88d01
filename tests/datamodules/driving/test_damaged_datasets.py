"""However one file of a dataset is corrupted, its reader returns a window or raises a `UserError`."""

import json
import shutil
from contextlib import suppress

import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scene4d.datamodules.driving.argoverse.source import Argoverse2
from scene4d.datamodules.driving.ddad.source import Ddad
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.lyft import Lyft
from scene4d.datamodules.driving.selection import read_clip_list
from scene4d.datamodules.driving.supervisely.source import SuperviselyEpisodes
from scene4d.utils.errors import UserError
from tests.support import dataset_files
from tests.support.damage import corrupt_bytes, mutate_tree

_DRIVE = "2011_09_26_drive_0052_sync"
_OPENERS = {
    "argoverse": lambda root: Argoverse2(root, "val", cameras=["ring_front_center"]),
    "ddad": lambda root: Ddad(root, read_clip_list(root / "clips.txt")),
    "lyft": lambda root: Lyft(root, "trainval", cameras=["CAM_FRONT"]),
    "supervisely": lambda root: SuperviselyEpisodes(root, "all"),
}
_FILES = {
    "argoverse": ("city*", "annotations*", "calibration/intr*", "calibration/ego*", "sensors/lidar/*"),
    "ddad": ("ddad.json", "clips.txt", "scene.json", "c.json", "o.json", "boxes/0.json", "0.npz", "0.jpg"),
    "lyft": (
        "scene.json",
        "sample.json",
        "sample_data.json",
        "sample_annotation.json",
        "ego_pose.json",
        "train_lidar/*",
    ),
    "supervisely": ("meta.json", "annotation.json", "frame_pointcloud_map.json", "*.jpg.json", "*.pcd"),
}
_KITTI_FILES = ("calib_cam_to_cam.txt", "calib_imu*", "oxts/data/*", "image_02/timestamps.txt", "*.xml", "*.bin")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    dataset_files.write_argoverse(root / "argoverse", sweeps=1)
    dataset_files.write_ddad(root / "ddad", {"000001": [0]}, samples=2)
    (root / "ddad/clips.txt").write_text("000001\n")
    dataset_files.write_lyft(root / "lyft", ["host-a"], samples=1)
    dataset_files.write_supervisely(root / "supervisely", frames=2)
    return root


@pytest.fixture(scope="module")
def kitti_root(real_data, tmp_path_factory):
    """The first two frames of a real drive, with all its tracklets."""
    source = real_data / "driving/kitti_raw/2011_09_26"
    root = tmp_path_factory.mktemp("kitti")

    def list_ignored_names(directory, names):
        return [name for name in names if name.endswith("_sync") or name[:10].isdigit() and int(name[:10]) > 1]  # noqa: RUF021

    shutil.copytree(source, root / source.name, ignore=list_ignored_names, copy_function=shutil.copyfile)
    shutil.copytree(
        source / _DRIVE, root / source.name / _DRIVE, ignore=list_ignored_names, copy_function=shutil.copyfile
    )
    return root


def encode_feather(rows):
    """Rows that Arrow cannot hold give an empty file."""
    sink = pa.BufferOutputStream()
    with suppress(pa.ArrowException, AttributeError, OverflowError, TypeError, KeyError):
        pyarrow.feather.write_feather(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def check_corruptions(path, open_source):
    original = path.read_bytes()
    assert open_source().load(0, [0], (8, 8)).depth.any()
    corruptions = corrupt_bytes(original)
    if path.suffix == ".json":
        corruptions |= mutate_tree(json.loads(original)).map(lambda tree: json.dumps(tree).encode())
    elif path.suffix == ".feather":
        corruptions |= mutate_tree(pyarrow.feather.read_table(path)[:30].to_pylist()).map(encode_feather)

    @settings(max_examples=12)
    @given(st.data())
    def check_corruption(data):
        path.write_bytes(data.draw(corruptions))
        with suppress(UserError):
            open_source().load(0, [0], (8, 8))

    try:
        check_corruption()
    finally:
        path.write_bytes(original)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "pattern"), [(name, pattern) for name in _FILES for pattern in _FILES[name]])
def test_corrupted_file_is_read_or_refused(root, name, pattern):
    check_corruptions(min((root / name).rglob(pattern)), lambda: _OPENERS[name](root / name))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("pattern", _KITTI_FILES)
def test_corrupted_kitti_file_is_read_or_refused(kitti_root, pattern):
    check_corruptions(min(kitti_root.rglob(pattern)), lambda: Kitti(kitti_root, "all"))
