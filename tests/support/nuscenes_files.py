"""The courtyard in nuScenes' layout, with sweeps, radar records and lidarseg."""

import numpy as np

from benchmarks.nuscenes_tables import CATEGORIES, START_US, TableWriter
from scene4d.datamodules.driving.nuscenes.classes import CAMERAS
from tests.support import courtyard

VEHICLE_FROM_LIDAR = courtyard.make_pose(-np.pi / 2, [0.9, 0, 1.8])
_EGO_ROOF_POINT = [0.1, 0.1, -0.2]


def write_nuscenes(root, scenes, version="v1.0-mini", samples=3, objects=3):
    """Object 0 is the courtyard's pedestrian, object 1 an animal, and the others are pedestrians that no sensor hit."""
    _CourtyardWriter(root, version, samples, objects).write_tables(scenes)
    return root


class _CourtyardWriter(TableWriter):
    table_names = (*TableWriter.table_names, "lidarseg")

    def get_vehicle_from_sensor(self, channel):
        if channel in CAMERAS:
            return courtyard.make_vehicle_from_camera(CAMERAS.index(channel), len(CAMERAS))
        return VEHICLE_FROM_LIDAR if channel == "LIDAR_TOP" else np.eye(4)

    def get_vehicle_pose(self, seconds):
        return courtyard.get_vehicle_pose(seconds)

    def get_box_pose(self, seconds):
        return courtyard.get_pedestrian_pose(seconds)

    def write_sensor_file(self, record, index):
        path = self.root / record["filename"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".jpg":
            path.write_bytes(courtyard.encode_jpeg(10 * index))
            return []
        points = courtyard.simulate_scan(VEHICLE_FROM_LIDAR, (record["timestamp"] - START_US) / 1e6)
        points = np.vstack([points, _EGO_ROOF_POINT])
        np.pad(points, ((0, 0), (0, 2))).astype(np.float32).tofile(path)
        if not record["is_key_frame"]:
            return []
        file_name = f"lidarseg/{self.version}/{record['token']}_lidarseg.bin"
        (self.root / file_name).parent.mkdir(parents=True, exist_ok=True)
        is_ground = points[:, 2] < -1.799
        classes = np.where(is_ground, CATEGORIES.index("flat.driveable_surface"), CATEGORIES.index("static.manmade"))
        classes.astype(np.uint8).tofile(self.root / file_name)
        return [("lidarseg", {"token": record["token"], "sample_data_token": record["token"], "filename": file_name})]
