import numpy as np
import pytest

from benchmarks import nuscenes_tables
from scene4d.datamodules.driving.labelled import LabelledSource
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.pai.source import PhysicalAI
from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.labelling.pipeline import Labeller, LabellingConfig
from tests.support import courtyard, nuscenes_files, pai_files, waymo_files


def make_nuscenes_case(root):
    """Return the source, a keyframe, the courtyard's time zero on the source's clock, and the readout."""
    nuscenes_files.write_nuscenes(root, ["scene-0103"], samples=2)
    return NuScenes(root, "mini_val", sweeps=True), 6, nuscenes_tables.START_US, (0, 0)


def make_waymo_case(root):
    waymo_files.write_v1(root / "training", [waymo_files.make_frame(index) for index in range(2)])
    return Waymo(root, "training"), 1, waymo_files.START_US, (waymo_files.READOUT_S, 0)


def make_pai_case(root):
    source = PhysicalAI(pai_files.write_pai(root), "test", cameras=pai_files.CAMERAS)
    return source, 3, 0, (0, pai_files.SHUTTER_DELAY_US / 1e6)


@pytest.mark.parametrize("make_case", [make_nuscenes_case, make_waymo_case, make_pai_case])
def test_labels_lie_on_the_true_surfaces(make_case, tmp_path):
    source, frame, zero_us, readout = make_case(tmp_path / "data")
    grid = VoxelGrid((-40, -40, -1), 0.8, (100, 100, 6))
    Labeller(source, tmp_path / "labels", LabellingConfig((96, 128), grid)).label_clip(0)

    labelled_source = LabelledSource(source, tmp_path / "labels")
    sample = labelled_source.load(0, [frame], (192, 256))

    assert np.median(courtyard.compute_depth_errors(sample, 0, zero_us, readout)) < 0.01
    pose = courtyard.get_vehicle_pose((int(sample.start_us) - zero_us) / 1e6 + float(sample.label_times[0]))
    labels = sample.occupancy[0]
    occupied_centres = grid.compute_centres()[(labels != FREE_LABEL) & (labels != IGNORE_LABEL)].numpy()
    assert len(occupied_centres) > 1000
    assert courtyard.compute_surface_distances(occupied_centres @ pose[:3, :3].T + pose[:3, 3]).max() < grid.voxel_size
    if source.point_classes:
        names = {labelled_source.spec.occupancy_classes[label - 1] for label in labels.unique().tolist()[1:-1]}
        assert {"driveable_surface", "manmade"} <= names
