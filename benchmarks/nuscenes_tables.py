"""Generated nuScenes tables of any size, with sweeps and radar records. The tests add sensor files to them."""

import hashlib
import json
from contextlib import ExitStack

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.nuscenes.classes import CAMERAS

START_US = 1_533_151_603_000_000
CATEGORIES = ("noise", "human.pedestrian.adult", "animal", "flat.driveable_surface", "static.manmade")
_KEYFRAME_PERIOD_US = 500_000
_RADARS = ("RADAR_FRONT", "RADAR_FRONT_LEFT", "RADAR_FRONT_RIGHT", "RADAR_BACK_LEFT", "RADAR_BACK_RIGHT")
_TABLE_NAMES = (
    *("scene", "sample", "sample_data", "sample_annotation", "instance", "category", "attribute", "visibility"),
    *("ego_pose", "calibrated_sensor", "sensor", "log", "map"),
)
# By the first three letters of the channel: modality, file suffix, and records per keyframe.
_MODALITIES = {"CAM": ("camera", "jpg", 6), "LID": ("lidar", "pcd.bin", 10), "RAD": ("radar", "pcd", 7)}
# Its numbers have all their digits, so that the JSON files are as large as real ones.
_DEFAULT_POSE = np.eye(4)
_DEFAULT_POSE[:3] = np.c_[Rotation.from_euler("z", 1).as_matrix(), [1000 / 3, 2000 / 3, 0]]


def make_token(*parts):
    return hashlib.md5(repr(parts).encode()).hexdigest()


class TableWriter:
    """Every pose is one constant, unless a subclass overrides the `get_` methods.

    Object 0 of a scene is a pedestrian, object 1 an animal, and the others are pedestrians that no sensor hit.
    """

    table_names = _TABLE_NAMES

    def __init__(self, root, version, sample_count, object_count):
        self.root = root
        self.version = version
        self.sample_count = sample_count
        self.object_count = object_count

    def get_vehicle_from_sensor(self, channel):
        return _DEFAULT_POSE

    def get_vehicle_pose(self, seconds):
        return _DEFAULT_POSE

    def get_box_pose(self, seconds):
        return _DEFAULT_POSE

    def write_sensor_file(self, record, index):
        """Write the file of the `index`-th `sample_data` row of a channel, and return further (table, row) pairs."""
        return []

    def write_tables(self, scene_names):
        """Stream the rows to their files, since the tables may exceed the memory."""
        directory = self.root / self.version
        directory.mkdir(parents=True)
        with ExitStack() as stack:
            files = {name: stack.enter_context((directory / f"{name}.json").open("w")) for name in self.table_names}
            started_tables = set()
            for table, row in self._generate_rows(scene_names):
                files[table].write(("," if table in started_tables else "[") + json.dumps(row))
                started_tables.add(table)
            for table, file in files.items():
                file.write("]" if table in started_tables else "[]")
        Image.new("L", (8, 8)).save(self.root / "map.png")

    def _generate_rows(self, scene_names):
        yield "log", {"token": "log"}
        yield "map", {"token": "map", "filename": "map.png", "log_tokens": ["log"]}
        yield "attribute", {"token": "moving", "name": "pedestrian.moving"}
        for index, name in enumerate(CATEGORIES):
            yield "category", {"token": name, "name": name, "index": index}

        delays_us = {name: -36_000 + 7_000 * index for index, name in enumerate(CAMERAS)}  # after the LiDAR
        delays_us |= dict.fromkeys(("LIDAR_TOP", *_RADARS), 0)
        record_times_us = {}
        for channel, delay_us in delays_us.items():
            modality, _, rate = _MODALITIES[channel[:3]]
            intrinsics = [[50, 0, 31.5], [0, 50, 23.5], [0, 0, 1]] if modality == "camera" else []
            calibration = {"token": make_token(channel), "sensor_token": channel, "camera_intrinsic": intrinsics}
            yield "sensor", {"token": channel, "channel": channel, "modality": modality}
            yield "calibrated_sensor", calibration | _serialise_pose(self.get_vehicle_from_sensor(channel))
            record_indices = range(rate * (self.sample_count - 1) + 1)
            record_times_us[channel] = [delay_us + _KEYFRAME_PERIOD_US * index // rate for index in record_indices]
        all_times_us = {time_us for times_us in record_times_us.values() for time_us in times_us}
        ego_poses = {time_us: _serialise_pose(self.get_vehicle_pose(time_us / 1e6)) for time_us in all_times_us}
        box_poses = [_serialise_pose(self.get_box_pose(index / 2)) for index in range(self.sample_count)]
        for scene_name in scene_names:
            yield from self._generate_samples(scene_name)
            yield from self._generate_annotations(scene_name, box_poses)
            for channel, times_us in record_times_us.items():
                yield from self._generate_records(scene_name, channel, times_us, ego_poses)

    def _generate_samples(self, scene_name):
        scene = {"token": make_token(scene_name), "name": scene_name, "log_token": "log"}
        scene["nbr_samples"] = self.sample_count
        scene["first_sample_token"] = make_token(scene_name, 0)
        scene["last_sample_token"] = make_token(scene_name, self.sample_count - 1)
        yield "scene", scene
        for index in reversed(range(self.sample_count)):  # a reader must not rely on the order of the rows
            sample = {"timestamp": START_US + _KEYFRAME_PERIOD_US * index, "scene_token": scene["token"]}
            yield "sample", _make_links([scene_name], index, self.sample_count) | sample

    def _generate_annotations(self, scene_name, box_poses):
        for object_index in range(self.object_count):
            instance_token = make_token(scene_name, "instance", object_index)
            yield "instance", {"token": instance_token, "category_token": CATEGORIES[1 + (object_index == 1)]}
            for index, box_pose in enumerate(box_poses):
                row = _make_links([scene_name, "box", object_index], index, self.sample_count)
                row |= {"sample_token": make_token(scene_name, index), "instance_token": instance_token}
                row |= {"size": [0.6, 0.8, 1.8], "attribute_tokens": ["moving"], "visibility_token": ""}
                row |= {"num_lidar_pts": 5 * (object_index < 2), "num_radar_pts": 0}
                yield "sample_annotation", row | box_pose

    def _generate_records(self, scene_name, channel, times_us, ego_poses):
        _, suffix, rate = _MODALITIES[channel[:3]]
        for index, time_us in enumerate(times_us):
            is_keyframe = index % rate == 0
            timestamp = START_US + time_us
            file_name = f"n008-2018-08-01-{scene_name}__{channel}__{timestamp}.{suffix}"
            row = _make_links([scene_name, channel], index, len(times_us))
            row |= {"sample_token": make_token(scene_name, -(-index // rate)), "ego_pose_token": row["token"]}
            row |= {"calibrated_sensor_token": make_token(channel), "timestamp": timestamp}
            row |= {"filename": f"{'samples' if is_keyframe else 'sweeps'}/{channel}/{file_name}"}
            row |= {"is_key_frame": is_keyframe, "width": 64, "height": 48, "fileformat": suffix}
            yield "sample_data", row
            yield "ego_pose", {"token": row["token"], "timestamp": timestamp, **ego_poses[time_us]}
            if channel not in _RADARS:
                yield from self.write_sensor_file(row, index)


def _serialise_pose(pose):
    quaternion_wxyz = np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1)
    return {"translation": pose[:3, 3].tolist(), "rotation": quaternion_wxyz.tolist()}


def _make_links(key, index, count):
    """Return `token`, `prev` and `next` of one row of a linked list."""
    return {
        "token": make_token(*key, index),
        "prev": make_token(*key, index - 1) if index > 0 else "",
        "next": make_token(*key, index + 1) if index + 1 < count else "",
    }
