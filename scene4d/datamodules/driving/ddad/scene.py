"""One DGP scene: a JSON file that lists samples of synchronised images and point clouds."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Bool, Float32, Float64, Int64

from scene4d.datamodules.driving.ddad import schema
from scene4d.datamodules.driving.ddad.schema import BOX_ANNOTATION_KEY, convert_poses, read_message
from scene4d.datamodules.driving.lidar import select_valid_points
from scene4d.datamodules.driving.recorded import Rig
from scene4d.datamodules.driving.timeline import BoxTimeline
from scene4d.geometry.cameras import Camera
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# DDAD stores counts of 100 ns as if they were microseconds, so its dates lie in the 2460s and 10 Hz reads as 1 Hz.
_MIN_TENFOLD_YEAR = 2400


@dataclass(frozen=True)
class SensorTrack:
    """One sensor's file in each sample of a scene. In a sample that lacks it, `is_present` is False."""

    is_present: Bool[np.ndarray, "samples"]
    times_us: Int64[np.ndarray, "samples"]
    global_from_sensor: Float64[np.ndarray, "samples 4 4"]
    file_names: np.ndarray  # [samples] of text, relative to the scene's directory
    box_file_names: np.ndarray  # likewise; empty without 3D boxes
    vehicle_from_sensor: Float64[np.ndarray, "4 4"]
    camera: Camera | None  # None for a LiDAR


class DgpScene:
    """The sensors and classes of the scene whose JSON file is `path`.

    Attributes:
        cameras: By name, in the order of the calibration file.
        lidar: The first sensor with point clouds, which also holds the boxes.
        class_names: By class id; empty in a scene without 3D boxes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.parent.name
        scene = read_message(path, schema.Scene)
        calibration_keys = sorted({sample.calibration_key for sample in scene.samples})
        calibration_path = self._get_path(f"calibration/{calibration_keys[0]}.json")
        calibration = read_message(calibration_path, schema.Calibration)
        for key in calibration_keys[1:]:
            if read_message(self._get_path(f"calibration/{key}.json"), schema.Calibration) != calibration:
                raise UserError(f"{path} changes its calibration within the scene: {calibration_keys}.")

        data_by_sensor = _group_data_by_sensor(scene, path)
        calibrated_names = [name.casefold() for name in calibration.names]
        if uncalibrated_names := sorted(set(data_by_sensor) - set(calibrated_names)):
            raise UserError(f"{calibration_path} lacks the sensor {uncalibrated_names[0]} of {path.name}.")
        tracks = {
            name: _make_track(data_by_sensor[name.casefold()], len(scene.samples), calibration, index, calibration_path)
            for index, name in enumerate(calibration.names)
            if name.casefold() in data_by_sensor
        }
        self.cameras = {name: track for name, track in tracks.items() if track.camera is not None}
        self.lidar = next((track for track in tracks.values() if track.camera is None), None)
        self.class_names: dict[int, str] = {}
        if self.lidar is not None and any(self.lidar.box_file_names):
            ontology_path = self._get_path(f"ontology/{scene.ontologies.get(BOX_ANNOTATION_KEY)}.json")
            self.class_names = {item.id: item.name for item in read_message(ontology_path, schema.Ontology).items}

    def get_rig(self, camera_names: Sequence[str]) -> Rig:
        """Return the calibration of those cameras. If any has distortion, all have the lens "radtan"."""
        tracks = [self.cameras[name] for name in camera_names]
        cameras = [track.camera for track in tracks if track.camera is not None]
        if any(camera.distortion.any() for camera in cameras):
            cameras = [camera.replace(lens="radtan") for camera in cameras]
        vehicle_from_camera = torch.from_numpy(np.array([track.vehicle_from_sensor for track in tracks]))
        vehicle_from_lidar = None if self.lidar is None else torch.from_numpy(self.lidar.vehicle_from_sensor)
        return Rig(cameras, vehicle_from_camera, vehicle_from_lidar=vehicle_from_lidar)

    def list_paths(self, file_names: Sequence[str] | np.ndarray) -> list[Path]:
        """Return the paths of those of a track's `file_names` that are not empty."""
        return [self._get_path(name) for name in file_names if name]

    def read_points(self, sample: int) -> Float32[np.ndarray, "n 3"]:
        """Read a sample's point cloud, in the LiDAR frame."""
        assert self.lidar is not None
        path = self._get_path(self.lidar.file_names[sample])
        with wrap_read_errors(path, "a point cloud with the array 'data'"), np.load(path) as stored:
            return select_valid_points(stored["data"][:, [0, 1, 2]].astype(np.float32))

    def read_boxes_around(self, sample: int, box_classes: Sequence[str]) -> BoxTimeline | None:
        """Read the boxes of a sample and, for their velocity, of its neighbours. None if it is not annotated."""
        lidar = self.lidar
        if lidar is None or not lidar.box_file_names[sample]:
            return None
        annotations = []
        samples = []
        labels = []
        for neighbour in range(max(sample - 1, 0), min(sample + 2, len(lidar.times_us))):
            for path in self.list_paths(lidar.box_file_names[[neighbour]]):
                for annotation in read_message(path, schema.BoxAnnotations).annotations:
                    if annotation.class_id not in self.class_names:
                        raise UserError(f"{path} has the class_id {annotation.class_id}, which the ontology lacks.")
                    annotations.append(annotation)
                    samples.append(neighbour)
                    labels.append(box_classes.index(self.class_names[annotation.class_id]))
        lidar_from_box = convert_poses([annotation.box.pose for annotation in annotations])
        sizes = [(annotation.box.length, annotation.box.width, annotation.box.height) for annotation in annotations]
        tracks = np.array([annotation.instance_id for annotation in annotations], np.int64)
        # An id that occurs twice in a sample, as when a dataset leaves them all at 0, identifies no track.
        _, pair_indices, pair_counts = np.unique(
            np.c_[samples, tracks], axis=0, return_inverse=True, return_counts=True
        )
        tracks[pair_counts[pair_indices.ravel()] > 1] = -1
        return BoxTimeline(
            times_us=lidar.times_us[samples],
            global_from_box=lidar.global_from_sensor[samples] @ lidar_from_box,
            size=np.array(sizes).reshape(-1, 3),
            label=np.array(labels, np.int64),
            track=tracks,
        )

    def _get_path(self, relative_path: str) -> Path:
        return self.path.parent / relative_path


def _group_data_by_sensor(scene: schema.Scene, path: Path) -> dict[str, dict[int, schema.Datum]]:
    """Return the images and point clouds by the sensor's name in lower case, and then by sample."""
    data_by_key = {datum.key: datum for datum in scene.data}
    data_by_sensor: dict[str, dict[int, schema.Datum]] = {}
    for index, sample in enumerate(scene.samples):
        for key in sample.datum_keys:
            if key not in data_by_key:
                raise UserError(f"{path}: sample {index} lists the datum '{key}', which `data` lacks.")
            datum = data_by_key[key]
            if datum.datum.image or datum.datum.point_cloud:
                data_by_sensor.setdefault(datum.id.name.casefold(), {})[index] = datum
    for name, data in data_by_sensor.items():
        if (np.diff([_convert_time(datum.id.timestamp) for datum in data.values()]) <= 0).any():
            raise UserError(f"{path}: the timestamps of {name} do not increase from sample to sample.")
    return data_by_sensor


def _make_track(
    data: dict[int, schema.Datum], sample_count: int, calibration: schema.Calibration, sensor: int, location: Path
) -> SensorTrack:
    """`data` is by sample, and `sensor` indexes `calibration`, which was read from `location`."""
    first_datum = next(iter(data.values()))
    rows = [data.get(sample, first_datum) for sample in range(sample_count)]
    files = [file for datum in rows if (file := datum.datum.image or datum.datum.point_cloud)]
    is_present = np.isin(np.arange(sample_count), list(data))
    camera = None
    if image := first_datum.datum.image:
        camera = _make_camera(calibration.intrinsics[sensor], image, f"{location}: {calibration.names[sensor]}")
    return SensorTrack(
        is_present=is_present,
        times_us=np.array([_convert_time(datum.id.timestamp) for datum in rows], np.int64),
        global_from_sensor=convert_poses([file.pose for file in files]),
        file_names=np.where(is_present, [file.filename for file in files], ""),
        box_file_names=np.where(is_present, [file.annotations.get(BOX_ANNOTATION_KEY, "") for file in files], ""),
        vehicle_from_sensor=convert_poses([calibration.extrinsics[sensor]])[0],
        camera=camera,
    )


def _make_camera(intrinsics: schema.Intrinsics, image: schema.ImageFile, subject: str) -> Camera:
    if other_parameters := {name: value for name, value in (intrinsics.model_extra or {}).items() if value}:
        raise UserError(f"{subject} has {other_parameters}, but only pinhole lenses with k1, k2, p1, p2, k3 are read.")
    if min(intrinsics.fx, intrinsics.fy) <= 0:
        raise UserError(f"{subject} must have positive focal lengths, got fx={intrinsics.fx} and fy={intrinsics.fy}.")
    camera = Camera.pinhole(intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy, image.width, image.height)
    distortion = [intrinsics.k1, intrinsics.k2, intrinsics.p1, intrinsics.p2, intrinsics.k3]
    return camera.replace(distortion=torch.tensor(distortion, dtype=torch.float32))


def _convert_time(timestamp: datetime) -> int:
    """Return microseconds since 1970."""
    tick_count = (timestamp - _EPOCH) // timedelta(microseconds=1)
    return tick_count // 10 if timestamp.year >= _MIN_TENFOLD_YEAR else tick_count
