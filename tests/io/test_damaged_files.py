"""However a file is corrupted, its reader returns a result or raises a `UserError`, and never another exception."""

import json
import pickle
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.box_data import make_boxes
from scene4d.datamodules.driving.folder.arrays import read_array
from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D, OpenOccupancy
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.pai.labels import Foundation4DLabels
from scene4d.datamodules.driving.pai.snapshot import DatasetSnapshot
from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.datamodules.indoor.benchmarks import read_truth
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.f4d.checkpoints import read_tensors
from scene4d.f4d.clips.factors import make_clip_factors, read_factors
from scene4d.f4d.clips.store import TensorFile
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.semantics.saved import LabelImages, SavedFeatures
from scene4d.freeocc.slam.saved import DroidRun
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import LabelSpec
from scene4d.io.files import write_text
from scene4d.io.labels import LabelDirectory
from scene4d.io.occupancy import Occupancy, read_occupancy, write_occupancy
from scene4d.io.ply import read_ply, write_ply
from scene4d.io.submission import read_submission, write_submission
from scene4d.io.trajectory import read_trajectory, write_trajectory
from scene4d.utils.errors import UserError
from tests.support.damage import corrupt_bytes, mutate_tree
from tests.support.nuscenes_files import write_nuscenes
from tests.support.pai_files import CLIP, write_pai
from tests.support.rig_files import write_rig
from tests.support.rooms import build_mapper, get_small_room, write_sequence
from tests.support.waymo_files import make_frame, write_v1, write_v2

SPEC = LabelSpec(box_classes=("car", "bus"), attributes=("moving", "parked"))
GRID = VoxelGrid((0, 0, 0), 0.5, (2, 3, 2))
VOXEL_LABELS = np.ones(GRID.shape, np.uint8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with one valid file of each format."""
    root = tmp_path_factory.mktemp("files")
    write_indoor_files(root)
    write_saved_model_outputs(root)
    write_driving_datasets(root)
    write_driving_results(root)
    return root


def write_indoor_files(root):
    frames = [get_small_room()[index] for index in range(2)]
    poses = [frame.world_from_camera for frame in frames]
    write_trajectory(root / "trajectory.txt", [0, 1], poses)
    means, scales, colours = torch.rand(3, 2, 3)
    gaussians = Gaussians(
        means=means, scales=scales, rotations=torch.rand(2, 4), opacities=torch.rand(2), colours=colours
    )
    write_ply(root / "a.ply", gaussians)
    save_map(root / "map.safetensors", build_mapper(frames[:1], pixels=200).map)
    for name in ("sequence", "meta", "tum"):
        write_sequence(root / name, frames)
    (root / "meta/intrinsic/intrinsic_color.txt").unlink()
    camera = {"fx": 128, "fy": 128, "cx": 79.5, "cy": 59.5, "w": 160, "h": 120, "scale": 1000}
    (root / "meta/meta.json").write_text(json.dumps({"intrinsics": camera}))
    (root / "tum/rgb.txt").write_text("# time file\n0.0 color/0.jpg\n1.0 color/1.jpg\n")
    (root / "tum/depth.txt").write_text("0.0 depth/0.png\n1.0 depth/1.png\n")
    write_trajectory(root / "tum/groundtruth.txt", [0, 1], poses)
    shutil.copytree(root / "sequence", root / "float", ignore=shutil.ignore_patterns("*.png"))
    np.save(root / "float/depth/0.npy", np.ones((3, 4), np.float32))
    ground_truth = {"global_labels": VOXEL_LABELS, "global_pts": GRID.compute_centres().numpy()}
    (root / "truth.pkl").write_bytes(pickle.dumps(ground_truth))


def write_saved_model_outputs(root):
    (root / "saved").mkdir()
    (root / "saved/classes.txt").write_text("wall\nfloor\n")
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(root / "saved/0.png")
    np.save(root / "saved/0.npy", np.ones((2, 2, 2), np.float32))
    np.savez(root / "saved/text.npz", wall=[1.0, 0], floor=[0, 1.0])
    shapes = {"tstamps": (1,), "images": (1, 3, 2, 2), "disps": (1, 2, 2), "poses": (1, 7), "intrinsics": (1, 4)}
    torch.save({name: torch.ones(shape) for name, shape in shapes.items()}, root / "droid.pth")


def write_driving_datasets(root):
    write_rig(root / "rig", cameras=1)
    write_nuscenes(root / "nuscenes", ["scene-0103"], samples=2, objects=1)
    np.save(root / "scan.npy", np.ones((2, 4), np.float32))
    np.save(root / "openoccupancy.npy", np.ones((2, 4), int))
    occ3d_labels = np.ones((200, 200, 16), np.uint8)
    np.savez_compressed(root / "occ3d.npz", semantics=occ3d_labels, mask_camera=occ3d_labels)
    write_v1(root / "waymo/v1", [make_frame(0)])
    write_v2(root / "waymo/v2", [make_frame(0)])
    write_pai(root / "pai")
    write_text(root / "f4d/splits/test-total.txt", "pai_a\npai_b\n")


def write_driving_results(root):
    boxes = make_boxes([[1, 2], [3, 4]], [1, -2], label=[1, 0], track=[0, 1], yaw=[3, -1])
    for kind in ("detection", "tracking"):
        write_submission(root / f"{kind}.json", kind, [("a", boxes)], SPEC)
    loop = {"first": 0, "second": 1, "rotation": [1, 0, 0, 0], "translation": [1, 0, 0], "weight": 2}
    gnss = [{"time": time, "position": [time, 0, 0], "sigma": 1} for time in (0, 1)]
    (root / "factors.json").write_text(json.dumps({"version": 1, "clips": {"a": {"loops": [loop], "gnss": gnss}}}))
    labels = LabelDirectory(root / "labels", ("front",), ("road",), GRID, True, {})
    labels.create()
    labels.write_depth("a", 0, np.ones((1, 4, 4)))
    labels.write_occupancy("a", 0, VOXEL_LABELS, np.zeros((GRID.voxel_count, 3)))
    write_occupancy(root / "occupancy.npz", Occupancy(GRID, VOXEL_LABELS, VOXEL_LABELS, ("road",)))
    TensorFile.write(root / "clip.safetensors", {"a": torch.ones(2)}, {})
    torch.save({"a": torch.ones(2)}, root / "a.ckpt")


def read_recording(path):
    return list(open_recording(path))


def read_rig(root):
    return RigFolder(root / "rig", "val").load(0, [0], (8, 8))


def read_label_images(root):
    return LabelImages(root / "saved").segment(get_small_room()[0])


def read_saved_features(root):
    return SavedFeatures(root / "saved", root / "saved/text.npz").segment(get_small_room()[0])


def read_clip_factors(root):
    return make_clip_factors(read_factors(root / "factors.json", ["a"]).get("a"), [0, 1], [0, 10**6])


READERS = {
    "trajectory.txt": lambda root: read_trajectory(root / "trajectory.txt"),
    "a.ply": lambda root: read_ply(root / "a.ply"),
    "map.safetensors": lambda root: MapIndex(load_map(root / "map.safetensors")).find("wall"),
    "sequence/pose/1.txt": lambda root: read_recording(root / "sequence"),
    "sequence/intrinsic/intrinsic_color.txt": lambda root: read_recording(root / "sequence"),
    "meta/meta.json": lambda root: read_recording(root / "meta"),
    "tum/rgb.txt": lambda root: read_recording(root / "tum"),
    "tum/groundtruth.txt": lambda root: read_recording(root / "tum"),
    "float/depth/0.npy": lambda root: read_recording(root / "float"),
    "saved/classes.txt": read_label_images,
    "saved/0.png": read_label_images,
    "saved/0.npy": read_saved_features,
    "saved/text.npz": read_saved_features,
    "droid.pth": lambda root: DroidRun(root / "droid.pth"),
    "a.ckpt": lambda root: read_tensors(root / "a.ckpt"),
    "clip.safetensors": lambda root: TensorFile(root / "clip.safetensors"),
    "f4d/splits/test-total.txt": lambda root: Foundation4DLabels(root / "f4d"),
    "occupancy.npz": lambda root: read_occupancy(root / "occupancy.npz"),
    "labels/clips/a/0.depth.png": lambda root: LabelDirectory.open(root / "labels").read_depth("a", 0),
    "labels/clips/a/0.occupancy.npz": lambda root: LabelDirectory.open(root / "labels").read_occupancy("a", 0),
    "openoccupancy.npy": lambda root: OpenOccupancy().read(root / "openoccupancy.npy"),
    "occ3d.npz": lambda root: Occ3D().read(root / "occ3d.npz"),
    "pai/features.csv": lambda root: DatasetSnapshot(root / "pai"),
    "pai/clip_index.parquet": lambda root: DatasetSnapshot(root / "pai").read_clip_table(),
    "pai/labels/egomotion/*.zip": lambda root: DatasetSnapshot(root / "pai").read_table("egomotion", 3, CLIP),
    "waymo/v2/camera_calibration/*.parquet": lambda root: Waymo(root / "waymo", "v2").load(0, [0], (8, 8)),
    "scan.npy": lambda root: read_array(root / "scan.npy"),
    "truth.pkl": lambda root: read_truth(root / "truth.pkl"),
    "detection.json": lambda root: read_submission(root / "detection.json", SPEC),
    "tracking.json": lambda root: read_submission(root / "tracking.json", SPEC),
    "factors.json": read_clip_factors,
    "labels/labels.json": lambda root: LabelDirectory.open(root / "labels"),
    "rig/rig.yaml": read_rig,
    "rig/val/drive/boxes.csv": read_rig,
    "rig/val/drive/poses.txt": read_rig,
    "nuscenes/v1.0-mini/sample_data.json": lambda root: NuScenes(root / "nuscenes", "mini_val"),
    "nuscenes/v1.0-mini/sample_annotation.json": lambda root: NuScenes(root / "nuscenes", "mini_val"),
    "nuscenes/v1.0-mini/calibrated_sensor.json": lambda root: NuScenes(root / "nuscenes", "mini_val"),
    "waymo/v1/*.tfrecord": lambda root: Waymo(root / "waymo", "v1").load(0, [0], (8, 8)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Detected pickle protocol")
@pytest.mark.parametrize("name", READERS)
def test_corrupted_file_is_read_or_refused(root, name):
    [path] = root.glob(name)
    original = path.read_bytes()
    read_file = READERS[name]
    read_file(root)
    corruptions = corrupt_bytes(original)
    if path.suffix in (".json", ".yaml"):
        load, dump = (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, yaml.safe_dump)
        corruptions |= mutate_tree(load(original)).map(lambda tree: dump(tree).encode())

    @given(st.data())
    def check_corruption(data):
        path.write_bytes(data.draw(corruptions))
        with suppress(UserError):
            read_file(root)

    try:
        check_corruption()
    finally:
        path.write_bytes(original)
