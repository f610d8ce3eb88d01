"""The courtyard in the formats of Argoverse 2, DGP, Lyft and Supervisely."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.feather
from pypcd4 import PointCloud
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.argoverse.source import RING_CAMERAS
from tests.support import courtyard
from tests.support.nuscenes_files import write_nuscenes

ARGOVERSE_START_US = 315_966_253_000_000
DDAD_START_US = 1_556_919_593_000_000
VEHICLE_FROM_LIDAR = courtyard.make_pose(np.pi, [1.2, 0, 1.8])  # it faces backwards, as Lyft's does
_INTRINSICS = (50.0, 50.0, 31.5, 23.5)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_image(path, red, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(courtyard.encode_jpeg(red, size))


def get_vehicle_from_pedestrian(seconds):
    return np.linalg.inv(courtyard.get_vehicle_pose(seconds)) @ courtyard.get_pedestrian_pose(seconds)


def _get_pose_values(pose):
    """Return qw, qx, qy, qz, x, y, z."""
    return [*np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1).tolist(), *pose[:3, 3].tolist()]


def write_argoverse(root, name="log", split="val", sweeps=2):
    """The front camera is upright, as in the dataset. Each sweep has three cuboids, of which the first is scored."""
    log = root / split / name

    def convert_time(seconds):
        return 1000 * (ARGOVERSE_START_US + round(seconds * 1e6)) + 216

    def make_pose_columns(pose):
        return dict(zip(("qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m"), _get_pose_values(pose), strict=True))

    def write_table(relative_path, table):
        (log / relative_path).parent.mkdir(parents=True, exist_ok=True)
        table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
        pyarrow.feather.write_feather(table, log / relative_path)

    extrinsics = [{"sensor_name": "up_lidar"} | make_pose_columns(VEHICLE_FROM_LIDAR)]
    intrinsics = []
    for index, camera in enumerate(RING_CAMERAS):
        width, height = (64, 48) if index else (48, 64)
        extrinsics.append({"sensor_name": camera} | make_pose_columns(courtyard.make_vehicle_from_camera(index, 7)))
        lens = {"fx_px": 50.0, "fy_px": 50.0, "cx_px": (width - 1) / 2, "cy_px": (height - 1) / 2, "k1": -0.28}
        intrinsics.append({"sensor_name": camera, "width_px": width, "height_px": height} | lens)
        for frame in range(2 * sweeps):
            path = log / f"sensors/cameras/{camera}/{convert_time(frame / 20 + index / 400)}.jpg"
            write_image(path, (40 * frame + 5 * index) % 256, (width, height))
    write_table("calibration/egovehicle_SE3_sensor.feather", extrinsics)
    write_table("calibration/intrinsics.feather", intrinsics)
    pose_times = np.arange(-4, 20 * sweeps + 4) / 200
    poses = [{"timestamp_ns": convert_time(t)} | make_pose_columns(courtyard.get_vehicle_pose(t)) for t in pose_times]
    write_table("city_SE3_egovehicle.feather", poses)

    cuboids = []
    for time in np.arange(sweeps) / 10 + 0.01:
        points = courtyard.simulate_scan(VEHICLE_FROM_LIDAR, time, 720) @ VEHICLE_FROM_LIDAR[:3, :3].T
        columns = dict(zip("xyz", (points + VEHICLE_FROM_LIDAR[:3, 3]).astype(np.float16).T, strict=True))
        columns["offset_ns"] = np.linspace(0, 1e8, len(points)).astype(np.int32)
        write_table(f"sensors/lidar/{convert_time(time)}.feather", columns)
        cuboid = {"timestamp_ns": convert_time(time)} | make_pose_columns(get_vehicle_from_pedestrian(time))
        cuboid |= dict(zip(("length_m", "width_m", "height_m"), courtyard.PEDESTRIAN_SIZE, strict=True))
        for track, (category, point_count) in enumerate((("PEDESTRIAN", 9), ("PEDESTRIAN", 0), ("ANIMAL", 9))):
            cuboids.append(cuboid | {"track_uuid": f"id{track}", "category": category, "num_interior_pts": point_count})
    write_table("annotations.feather", cuboids)
    return root


def write_ddad(root, cameras_by_scene, samples=3):
    """Every scene is in both splits. As in DDAD, the timestamps count 100 ns as if they were microseconds."""

    def make_pose_message(pose):
        qw, qx, qy, qz, x, y, z = _get_pose_values(pose)
        return {"rotation": {"qw": qw, "qx": qx, "qy": qy, "qz": qz}, "translation": {"x": x, "y": y, "z": z}}

    def make_datum(name, seconds, kind, vehicle_from_sensor, fields):
        timestamp = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(
            microseconds=10 * (DDAD_START_US + round(seconds * 1e6))
        )
        fields["pose"] = make_pose_message(courtyard.get_vehicle_pose(seconds) @ vehicle_from_sensor)
        identifier = {"name": name, "timestamp": timestamp.isoformat().replace("+00:00", "Z")}
        return {"key": f"{name}{seconds}", "id": identifier, "datum": {kind: fields}}

    for scene_name, camera_numbers in cameras_by_scene.items():
        directory = root / scene_name
        cameras = {f"CAMERA_0{number}": courtyard.make_vehicle_from_camera(number, 3) for number in camera_numbers}
        calibration = {
            "names": ["LIDAR", *cameras],
            "extrinsics": [make_pose_message(pose) for pose in (VEHICLE_FROM_LIDAR, *cameras.values())],
            "intrinsics": [{}]
            + [dict(zip(("fx", "fy", "cx", "cy"), _INTRINSICS, strict=True), skew=0.0)] * len(cameras),
        }
        write_json(directory / "calibration/c.json", calibration)
        write_json(directory / "ontology/o.json", {"items": [{"id": 1, "name": "Car"}, {"name": "Person"}]})
        scene = {"samples": [], "data": [], "ontologies": {"1": "o"}}
        for sample in range(samples):
            time = sample / 10 + 0.02
            box = dict(zip(("length", "width", "height"), courtyard.PEDESTRIAN_SIZE, strict=True))
            box["pose"] = make_pose_message(np.linalg.inv(VEHICLE_FROM_LIDAR) @ get_vehicle_from_pedestrian(time))
            write_json(directory / f"boxes/{sample}.json", {"annotations": [{"box": box, "instance_id": 3934200682}]})
            points = courtyard.simulate_scan(VEHICLE_FROM_LIDAR, time, 720)
            np.savez(directory / f"{sample}.npz", data=np.pad(points, ((0, 0), (0, 1))))
            fields = {"filename": f"{sample}.npz", "annotations": {"1": f"boxes/{sample}.json"}}
            data = [make_datum("LIDAR", time, "point_cloud", VEHICLE_FROM_LIDAR, fields)]
            for number, (name, pose) in zip(camera_numbers, cameras.items(), strict=True):
                fields = {"filename": f"rgb/{name}/{sample}.jpg", "width": 64, "height": 48}
                write_image(directory / fields["filename"], (20 * sample + 5 * number) % 256)
                data.append(make_datum(name, sample / 10, "image", pose, fields))
            scene["data"] += data
            scene["samples"].append({"calibration_key": "c", "datum_keys": [datum["key"] for datum in data]})
        write_json(directory / "scene.json", scene)
    write_ddad_splits(root, cameras_by_scene)
    return root


def write_ddad_splits(root, scene_names):
    files = {"filenames": [f"{name}/scene.json" for name in scene_names]}
    write_json(root / "ddad.json", {"scene_splits": {"0": files, "1": files}})


def write_lyft(root, scenes, samples=2):
    """Kaggle's layout. As in Lyft's tables, times are floats, scans have no size, and point counts are -1."""
    write_nuscenes(root, scenes, "train_data", samples, objects=2)
    directory = root / "train_data"
    (directory / "lidarseg.json").unlink()

    def convert_table(name, convert_row):
        rows = map(convert_row, json.loads((directory / f"{name}.json").read_text()))
        write_json(directory / f"{name}.json", [row for row in rows if row])

    def convert_record(row):
        path = root / row["filename"]
        if not row["is_key_frame"] or "RADAR" in path.name:
            return None
        kind = "lidar" if "LIDAR" in path.name else "images"
        (root / f"train_{kind}").mkdir(exist_ok=True)
        path.rename(root / f"train_{kind}" / path.name)
        row = {key: value for key, value in row.items() if kind == "images" or key not in ("width", "height")}
        return row | {"filename": f"{kind}/{path.name}", "timestamp": row["timestamp"] + 0.2}

    convert_table("sample_data", convert_record)
    convert_table("sample_annotation", lambda row: row | {"num_lidar_pts": -1})
    convert_table("category", lambda row: row | {"name": "pedestrian" if "pedestrian" in row["name"] else "unknown"})
    return root


def write_supervisely(root, name="episode", frames=3):
    """The last frame has no cuboids. The rear camera's name sorts before the forward camera's."""
    write_json(root / "meta.json", {"classes": [{"title": "person", "shape": "cuboid_3d"}]})
    directory = root / name
    (directory / "pointcloud").mkdir(parents=True)
    write_json(directory / "frame_pointcloud_map.json", {frame: f"scan{frame}.pcd" for frame in range(frames)})
    annotated_frames = []
    for frame in range(frames):
        time = frame / 5
        points = courtyard.simulate_scan(VEHICLE_FROM_LIDAR, time, 720)
        PointCloud.from_xyz_points(points.astype(np.float32)).save(directory / f"pointcloud/scan{frame}.pcd")
        for index, camera in enumerate(("CAM_FRONT", "CAM_BACK")):
            camera_from_cloud = np.linalg.inv(courtyard.make_vehicle_from_camera(index, 2)) @ VEHICLE_FROM_LIDAR
            fx, fy, cx, cy = _INTRINSICS
            calibration = {"extrinsicMatrix": camera_from_cloud[:3].ravel().tolist()}
            calibration["intrinsicMatrix"] = [fx, 0, cx, 0, fy, cy, 0, 0, 1]
            timestamp = datetime.fromtimestamp(time, UTC).isoformat()
            path = directory / f"related_images/scan{frame}_pcd/{camera}.jpg"
            write_image(path, (20 * frame + 5 * index) % 256)
            meta = {"deviceId": camera, "timestamp": timestamp, "sensorsData": calibration}
            write_json(path.with_name(f"{path.name}.json"), {"name": path.name, "meta": meta})
        cloud_from_box = np.linalg.inv(VEHICLE_FROM_LIDAR) @ get_vehicle_from_pedestrian(time)
        length, width, height = courtyard.PEDESTRIAN_SIZE
        geometry = {
            "position": dict(zip("xyz", cloud_from_box[:3, 3].tolist(), strict=True)),
            "rotation": {"x": 0, "y": 0, "z": np.arctan2(cloud_from_box[1, 0], cloud_from_box[0, 0]) - np.pi / 2},
            "dimensions": {"x": width, "y": length, "z": height},
        }
        figure = {"objectKey": "a", "geometryType": "cuboid_3d", "geometry": geometry}
        annotated_frames.append({"index": frame, "figures": [figure]})
    objects = [{"key": "a", "classTitle": "person"}]
    write_json(directory / "annotation.json", {"objects": objects, "frames": annotated_frames[:-1]})
    return root
