"""The courtyard as Waymo frames, written by Waymo's own messages and its own v1-to-v2 converters."""

import importlib
import sys
import zlib
from collections import defaultdict
from unittest import mock

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.spatial.transform import Rotation
from waymo_open_dataset import dataset_pb2

from tests.support import courtyard

START_US = 1_550_000_000_000_000
READOUT_S = 0.044
SYNCED_BOX_OFFSET_M = 1.5  # upwards, so that the two boxes of a label do not match
GLOBAL_FROM_COURTYARD = np.eye(4)  # tilted, so that roll and pitch are not zero
GLOBAL_FROM_COURTYARD[:3, :3] = Rotation.from_euler("xy", [0.2, -0.1]).as_matrix()
_CAMERA_YAWS = {1: 0, 2: 0.8, 3: -0.8, 4: 1.57, 5: -1.57}
_TOP_LASER = 1


def make_frame(index, has_synced_boxes=False):
    start_time = index / 10
    vehicle_pose = courtyard.get_vehicle_pose(start_time + 0.05)
    frame = dataset_pb2.Frame(
        timestamp_micros=START_US + 100_000 * index, pose=_serialise_pose(GLOBAL_FROM_COURTYARD @ vehicle_pose)
    )
    frame.context.name = "123_000"
    for name in (4, 2, 1, 5, 3):  # a reader must not rely on the order
        _add_camera(frame, name, start_time, red=50 * index + 8 * name)
    for name in (2, _TOP_LASER):
        _add_laser(frame, name, start_time)

    x, y, z = (np.linalg.inv(vehicle_pose) @ courtyard.get_pedestrian_pose(start_time + 0.05))[:3, 3]
    box = {"center_x": x, "center_y": y, "center_z": z, "length": 0.8, "width": 0.6, "height": 1.8}
    box["heading"] = courtyard.PEDESTRIAN_YAW - np.arctan2(vehicle_pose[1, 0], vehicle_pose[0, 0])
    metadata = dict.fromkeys(["speed_x", "speed_y", "accel_x", "accel_y"], 0)
    labels = [
        ("pedestrian", box, 2, 9),
        ("sign", box, 3, 9),
        ("without points", box, 1, 0),
        ("behind", box | {"center_x": -20, "center_y": 0}, 1, 9),
    ]
    for name, geometry, box_type, point_count in labels:
        label = frame.laser_labels.add(
            id=name, box=geometry, type=box_type, num_lidar_points_in_box=point_count, metadata=metadata
        )
        if has_synced_boxes and name != "behind":
            label.MergeFrom(type(label)(camera_synced_box=geometry | {"center_z": z + SYNCED_BOX_OFFSET_M}))
            label.most_visible_camera_name = "FRONT"
            label.num_top_lidar_points_in_box = point_count
    return frame


def write_v1(directory, frames):
    directory.mkdir(parents=True)
    with (directory / "segment-123_000_with_camera_labels.tfrecord").open("wb") as file:
        for frame in frames:
            record = frame.SerializeToString()
            for data in (len(record).to_bytes(8, "little"), record):
                crc = google_crc32c.value(data)
                masked_crc = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
                file.write(data + masked_crc.to_bytes(4, "little"))


def write_v2(directory, frames):
    """Rows are shuffled, and in several row groups."""
    sources, box, camera_image, context, lidar, pose = _import_converters()
    rows = defaultdict(list)
    for frame in frames:
        rows["vehicle_pose"] += pose.VehiclePoseFrameExtractor()(sources.FrameComponentSrc(frame))
        for image in frame.images:
            source = sources.CameraImageComponentSrc(frame, image)
            rows["camera_image"] += camera_image.CameraImageComponentExtractor()(source)
        for laser in frame.lasers:
            rows["lidar"] += lidar.LiDARComponentExtractor()(sources.LiDARComponentSrc(frame, laser))
            rows["lidar_pose"] += lidar.LiDARPoseComponentExtractor()(sources.LiDARComponentSrc(frame, laser))
        for label in frame.laser_labels:
            source = sources.LiDARLabelComponentSrc(frame, label)
            rows["lidar_box"] += box.LiDARBoxComponentExtractor()(source)
            rows["lidar_camera_synced_box"] += box.LiDARCameraSyncedBoxComponentExtractor()(source)
    for calibration in frame.context.camera_calibrations:
        source = sources.CameraCalibrationComponentSrc(frame, calibration)
        rows["camera_calibration"] += context.CameraCalibrationComponentExtractor()(source)
    for calibration in frame.context.laser_calibrations:
        source = sources.LiDARCalibrationComponentSrc(frame, calibration)
        rows["lidar_calibration"] += context.LiDARCalibrationComponentExtractor()(source)
    for name, components in rows.items():
        if components:
            table = pa.Table.from_pylist([row.to_flatten_dict() for row in components], components[0].schema())
            table = table.take(np.random.default_rng(0).permutation(len(table)))
            (directory / name).mkdir(parents=True)
            pq.write_table(table, directory / name / f"{frame.context.name}.parquet", row_group_size=4)


def _import_converters():
    """The converters need TensorFlow only to decompress and to make an array, so it is mocked."""
    mocked_names = ["tensorflow", "dask", "dask.dataframe"]
    mocked_names += [f"waymo_open_dataset.v2.perception.utils.object_asset_{name}" for name in ("codec", "utils")]
    mocked_names += [f"waymo_open_dataset.utils.{name}_utils" for name in ("range_image", "transform")]
    sys.modules.update({name: mock.MagicMock() for name in mocked_names})
    sys.modules["tensorflow"].io.decode_compressed = lambda data, _: mock.Mock(numpy=lambda: zlib.decompress(data))
    sys.modules["tensorflow"].convert_to_tensor = lambda value: mock.Mock(numpy=lambda: np.array(value))
    try:
        return [
            importlib.import_module(f"waymo_open_dataset.v2.perception.compat_v1.{name}")
            for name in ("interfaces", "box", "camera_image", "context", "lidar", "pose")
        ]
    finally:
        for name in mocked_names:
            del sys.modules[name]


def _serialise_pose(pose):
    return {"transform": pose.ravel().tolist()}


def _compress_matrix(array):
    matrix = dataset_pb2.MatrixFloat(data=array.ravel().tolist(), shape={"dims": array.shape})
    return zlib.compress(matrix.SerializeToString())


def _add_camera(frame, name, start_time, red):
    """The camera is exposed as the LiDAR sweeps past it, and its stored pose is 4 ms later."""
    frame.context.camera_calibrations.add(
        name=name,
        intrinsic=[60, 60, 31.5, 23.5, 0.05, -0.3, 0.001, 0.002, 0],
        extrinsic=_serialise_pose(courtyard.make_pose(_CAMERA_YAWS[name], [1.5, 0, 2.0])),
        width=64,
        height=48,
        rolling_shutter_direction=2,
    )
    exposure_time = start_time + 0.05 - _CAMERA_YAWS[name] / 63
    pose = GLOBAL_FROM_COURTYARD @ courtyard.get_vehicle_pose(exposure_time + 0.004)
    image = frame.images.add(name=name, image=courtyard.encode_jpeg(red), pose=_serialise_pose(pose), shutter=0.002)
    exposure_timestamp = START_US / 1e6 + exposure_time
    image.pose_timestamp = exposure_timestamp + 0.004
    image.camera_trigger_time = exposure_timestamp - 0.023
    image.camera_readout_done_time = exposure_timestamp + 0.023
    velocity = image.velocity
    velocity.v_x, velocity.v_y, velocity.v_z = courtyard.SPEED * pose[:3, 0]
    velocity.w_x, velocity.w_y, velocity.w_z = courtyard.YAW_RATE * pose[:3, 2]


def _add_laser(frame, name, start_time):
    """The top laser lists its beams and has a pose per pixel. The other gives only the range of inclinations."""
    height = 16
    width = 240
    vehicle_from_laser = courtyard.make_pose(2.5 * name, [1.4, 0, 2.0])
    calibration = frame.context.laser_calibrations.add(name=name, beam_inclination_min=-0.3, beam_inclination_max=0.1)
    calibration.extrinsic.transform.extend(vehicle_from_laser.ravel())
    inclinations = np.linspace(-0.3, 0.1, 2 * height + 1)[1::2]
    column_times = np.full(width, start_time + 0.05)
    if name == _TOP_LASER:
        inclinations = inclinations + 0.3 * inclinations**2
        calibration.beam_inclinations.extend(inclinations)
        column_times = start_time + 0.1 * (np.arange(width) + 0.5) / width
    azimuth = np.linspace(np.pi, -np.pi, 2 * width + 1)[1::2]  # in the vehicle frame: from the rear, clockwise
    pitch = inclinations[::-1, None]
    ray_components = (np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch))
    rays = np.stack(np.broadcast_arrays(*ray_components), -1)
    vehicle_poses = np.array([courtyard.get_vehicle_pose(time) for time in column_times])
    directions = np.einsum("wij,hwj->hwi", vehicle_poses[:, :3, :3], rays)
    range_image = np.zeros((height, width, 4))
    range_image[..., 0] = courtyard.cast_rays((vehicle_poses @ vehicle_from_laser)[:, :3, 3], directions)
    range_image[::5, ::7, 0] = -1  # no return
    first_return = frame.lasers.add(name=name).ri_return1
    first_return.range_image_compressed = _compress_matrix(range_image)
    if name == _TOP_LASER:
        global_poses = GLOBAL_FROM_COURTYARD @ vehicle_poses
        pose_vectors = np.c_[Rotation.from_matrix(global_poses[:, :3, :3]).as_euler("xyz"), global_poses[:, :3, 3]]
        first_return.range_image_pose_compressed = _compress_matrix(np.tile(pose_vectors, (height, 1, 1)))
