"""The courtyard as a download of PhysicalAI-AV and of its Foundation4D labels."""

import io
import json
import tarfile
import zipfile

import av
import DracoPy
import numpy as np
import pandas as pd
import zarr
from scipy.spatial.transform import Rotation

from tests.support import courtyard

CAMERAS = ("camera_front_wide_120fov", "camera_rear_left_70fov")
LIDAR = "lidar_top_360fov"
CLIP = "00000000-0000-4000-8000-000000000000"
CLIP_IN_ABSENT_CHUNK = "00000001-0000-4000-8000-000000000000"
CLIP_WITHOUT_CAMERAS = "00000002-0000-4000-8000-000000000000"
CHUNK = 3
WIDTH = 96
HEIGHT = 64
FRAME_COUNT = 9
SHUTTER_DELAY_US = 30_000
PRINCIPAL_POINT = (47.0, 32.5)
RADIUS_FROM_ANGLE = np.polynomial.Polynomial([0, 50, 0.5, -2, 0.1])
OCCUPANCY_CLASSES = ["road", "car"]
VEHICLE_FROM_SENSORS = {name: courtyard.make_vehicle_from_camera(index, 2) for index, name in enumerate(CAMERAS)}
VEHICLE_FROM_SENSORS[LIDAR] = courtyard.make_pose(0.3, [1.2, 0, 1.9])
_SPIN_STARTS_US = (0, 100_000, 200_000)
_SPIN_DURATION_US = 100_000


def get_frame_timestamps(camera_index):
    return -20_000 + 33_333 * np.arange(FRAME_COUNT) + 5_000 * camera_index


def make_offline_lens(radius_from_angle=RADIUS_FROM_ANGLE, size=(WIDTH, HEIGHT), max_angle=1.4, **overrides):
    """Return `model_parameters` of an NCore f-theta camera."""
    angles = np.linspace(0, max_angle)
    radii = radius_from_angle(angles)
    backward_coefficients = np.polynomial.polynomial.polyfit(radii, angles, range(1, 6))
    return {
        "resolution": list(size),
        "shutter_type": "ROLLING_TOP_TO_BOTTOM",
        "shutter_delay_us": SHUTTER_DELAY_US,
        "principal_point": [size[0] / 2 - 1, size[1] / 2 + 0.5],
        "reference_poly": "ANGLE_TO_PIXELDIST",
        "angle_to_pixeldist_poly": np.pad(radius_from_angle.coef, (0, 6 - len(radius_from_angle.coef))).tolist(),
        "pixeldist_to_angle_poly": backward_coefficients.tolist(),
        "max_angle": max_angle,
    } | overrides


def write_pai(root, raw_error=0.0, has_reference_timestamp=False):
    """Write a snapshot with one usable clip.

    Args:
        root: The snapshot's directory.
        raw_error: Added to the raw variants' x positions (metres) and cx (pixels); the offline ones are exact.
        has_reference_timestamp: Give the LiDAR table `reference_timestamp` instead of each spin's start and end.
    """
    features = []

    def add_feature(directory, name, suffix, member_names=None):
        path = f"{directory}/{name}/{name}.chunk_{{chunk_id:04d}}.{suffix}"
        features.append(
            {"feature": name, "directory": directory, "chunk_path": path, "clip_files_in_zip": member_names}
        )
        (root / directory / name).mkdir(parents=True)
        return root / path.format(chunk_id=CHUNK)

    for name, table in _make_calibration_tables(raw_error).items():
        table.to_parquet(add_feature("calibration", name, "parquet"))
    for (directory, name), members in _make_archives(raw_error, has_reference_timestamp).items():
        member_names = {alias: f"{{clip_id}}.{name}.{suffix}" for alias, (suffix, _) in members.items()}
        with zipfile.ZipFile(add_feature(directory, name, "zip", json.dumps(member_names)), "w") as archive:
            for alias, (_, content) in members.items():
                archive.writestr(member_names[alias].format(clip_id=CLIP), content)
    pd.DataFrame(features).to_csv(root / "features.csv", index=False)
    clip_ids = pd.Index([CLIP, CLIP_IN_ABSENT_CHUNK, CLIP_WITHOUT_CAMERAS], name="clip_id")
    clip_table = pd.DataFrame({"chunk": [CHUNK, CHUNK + 1, CHUNK], "split": "test"}, clip_ids)
    clip_table.to_parquet(root / "clip_index.parquet")
    (root / "metadata").mkdir()
    for name in ("feature_presence", "data_collection"):
        pd.DataFrame({"egomotion": True}, clip_ids).to_parquet(root / f"metadata/{name}.parquet")
    return root


def write_f4d(root):
    """Label frames 3 and 6: everything is 20 m along the ray, and one 0.2 m voxel is mostly car."""
    (root / "splits").mkdir(parents=True)
    (root / "splits/test-total.txt").write_text(f"pai_{CLIP}\r\npai_{CLIP_IN_ABSENT_CHUNK}\r\n\r\n")
    stores = {"depth": {}, "occupancy": {}}
    depth_group = zarr.group(stores["depth"]).create_group("annotations/depth")
    occupancy_group = zarr.group(stores["occupancy"]).create_group("annotations/occupancy")
    occupancy_group.attrs["semantic_class_names"] = OCCUPANCY_CLASSES
    occupancy_group.create_group(LIDAR).attrs["coordinate_frame"] = "rig"
    ray_distance = np.full((HEIGHT, WIDTH), 20, np.float32)
    ray_distance[:8] = np.nan
    voxel_arrays = {
        "voxel_coords": [[1600, 1000, 40], [1601, 1001, 41], [1600, 1001, 40], [0, 0, 0]],
        "voxel_size": 0.1,
        "semantic_labels": [0, 1, 1, 0],
        "occupancy_probs": [1] * 4,
        "grid_shape": [3000, 2000, 80],
        "grid_origin": [-150, -100, -3],
    }
    for frame in (3, 6):
        for index, name in enumerate(CAMERAS):
            depth_group[f"{name}/{get_frame_timestamps(index)[frame]}"] = ray_distance
        exposure_us = get_frame_timestamps(0)[frame] - SHUTTER_DELAY_US // 2
        for name, values in voxel_arrays.items():
            occupancy_group[f"{LIDAR}/{exposure_us}/{name}"] = np.array(values)
    directory = root / f"clips/pai_{CLIP}"
    directory.mkdir(parents=True)
    for kind, store in stores.items():
        with tarfile.open(directory / f"pai_{CLIP}.aux.{kind}.zarr.itar", "w") as archive:
            for name, content in store.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return root


def _make_calibration_tables(raw_error):
    def index_by_sensor(rows, level_name):
        return pd.DataFrame(rows.values(), pd.MultiIndex.from_product([[CLIP], rows], names=["clip_id", level_name]))

    def make_extrinsics(error):
        rows = {name: _serialise_pose(pose, error) for name, pose in VEHICLE_FROM_SENSORS.items()}
        return index_by_sensor(rows, "sensor_name")

    angles = np.linspace(0, 1.3)
    backward_coefficients = np.polyfit(RADIUS_FROM_ANGLE(angles), angles, 4)[::-1]
    raw_lens = {"width": WIDTH, "height": HEIGHT, "cx": PRINCIPAL_POINT[0] + raw_error, "cy": PRINCIPAL_POINT[1]}
    raw_lens |= {f"fw_poly_{power}": value for power, value in enumerate(RADIUS_FROM_ANGLE.coef)}
    raw_lens |= {f"bw_poly_{power}": value for power, value in enumerate(backward_coefficients)}
    offline_lens = {"model_type": "ftheta", "model_parameters": json.dumps(make_offline_lens())}
    dimensions = {"length": 4.9, "width": 2.0, "height": 1.5}
    dimensions |= {"rear_axle_to_bbox_center": 1.3, "wheelbase": 3, "track_width": 1.7}
    return {
        "camera_intrinsics": index_by_sensor(dict.fromkeys(CAMERAS, raw_lens), "camera_name"),
        "camera_intrinsics.offline": index_by_sensor(dict.fromkeys(CAMERAS, offline_lens), "camera_name"),
        "sensor_extrinsics": make_extrinsics(raw_error),
        "sensor_extrinsics.offline": make_extrinsics(0.0),
        "vehicle_dimensions": pd.DataFrame([dimensions], pd.Index([CLIP], name="clip_id")),
    }


def _make_archives(raw_error, has_reference_timestamp):
    """Return {(directory, feature): {alias: (suffix, content)}}."""

    def make_egomotion(error, **constant_columns):
        return [
            {"timestamp": time_us, **_serialise_pose(courtyard.get_vehicle_pose(time_us / 1e6), error)}
            | constant_columns
            for time_us in range(-100_000, 400_000, 10_000)
        ]

    derivatives = dict.fromkeys(["vx", "vy", "vz", "ax", "ay", "az", "curvature"], 0.0)
    tables = {
        "egomotion": make_egomotion(raw_error, **derivatives),
        "egomotion.offline": make_egomotion(0.0),
        "obstacle.offline": [_make_obstacle(start_us) for start_us in _SPIN_STARTS_US],
    }
    archives = {("labels", name): {name: ("parquet", _encode_parquet(rows))} for name, rows in tables.items()}
    spins = [_make_spin(start_us, has_reference_timestamp) for start_us in _SPIN_STARTS_US]
    archives["lidar", LIDAR] = {"pointclouds": ("parquet", _encode_parquet(spins))}
    for index, name in enumerate(CAMERAS):
        archives["camera", name] = {
            "video": ("mp4", _encode_video(index)),
            "frame_timestamps": ("timestamps.parquet", _encode_parquet({"timestamp": get_frame_timestamps(index)})),
        }
    return archives


def _encode_parquet(table):
    return pd.DataFrame(table).to_parquet()


def _serialise_pose(pose, x_error=0.0, names=("qx", "qy", "qz", "qw", "x", "y", "z")):
    values = [*Rotation.from_matrix(pose[:3, :3]).as_quat(), pose[0, 3] + x_error, *pose[1:3, 3]]
    return dict(zip(names, values, strict=True))


def _encode_video(camera_index):
    encoded = io.BytesIO()
    with av.open(encoded, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 30, {"qmax": "2", "g": "4"}, width=WIDTH, height=HEIGHT)
        for frame in range(FRAME_COUNT):
            image = np.full((HEIGHT, WIDTH, 3), 40 + 20 * frame + 8 * camera_index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return encoded.getvalue()


def _make_spin(start_us, has_reference_timestamp):
    column_times_us = start_us + np.arange(240) * _SPIN_DURATION_US // 240
    points = courtyard.simulate_scan(VEHICLE_FROM_SENSORS[LIDAR], column_times_us / 1e6)
    attributes = {"timestamp": column_times_us.repeat(16)[:, None].astype(np.uint32)}
    cloud = DracoPy.encode(points.astype(np.float32), quantization_bits=20, generic_attributes=attributes)
    times = {"spin_start_timestamp": start_us, "spin_end_timestamp": start_us + _SPIN_DURATION_US}
    return ({"reference_timestamp": start_us} if has_reference_timestamp else times) | {
        "draco_encoded_pointcloud": cloud
    }


def _make_obstacle(spin_start_us):
    """The pedestrian 30 ms into a spin, in the rig frame of the spin's end."""
    time_us = spin_start_us + 30_000
    frame_time_us = spin_start_us + _SPIN_DURATION_US
    global_from_rig = courtyard.get_vehicle_pose(frame_time_us / 1e6)
    rig_from_box = np.linalg.inv(global_from_rig) @ courtyard.get_pedestrian_pose(time_us / 1e6)
    names = [*(f"orientation_{axis}" for axis in "xyzw"), *(f"center_{axis}" for axis in "xyz")]
    row = _serialise_pose(rig_from_box, names=names)
    row |= {"timestamp_us": time_us, "reference_frame_timestamp_us": frame_time_us, "reference_frame": "rig"}
    row |= dict(zip(("size_x", "size_y", "size_z"), courtyard.PEDESTRIAN_SIZE, strict=True))
    return row | {"track_id": "7", "label_class": "person"}
