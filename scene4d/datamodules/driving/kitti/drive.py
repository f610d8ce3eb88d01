"""The files of one KITTI drive."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float32, Float64, Int64

from scene4d.datamodules.driving.kitti.oxts import read_vehicle_poses
from scene4d.datamodules.driving.kitti.tracklets import read_tracklets
from scene4d.datamodules.driving.recorded import Rig
from scene4d.datamodules.driving.timeline import BoxTimeline, PoseTimeline
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")  # where a frame has several, the last counts


class KittiDrive:
    """The frames of a `*_sync` directory that have an image from every camera and an OXTS record.

    As in the devkit, all files with one frame number count as simultaneous. Their time is the first camera's.
    """

    def __init__(
        self, path: Path, rig: Rig, camera_names: Sequence[str], labels_by_type: Mapping[str, int], other_label: int
    ) -> None:
        self.path = path
        self.rig = rig
        self.tracklet_path = path / "tracklet_labels.xml"
        self._labels_by_type = labels_by_type
        self._other_label = other_label
        images = [_list_frame_files(path / name, _IMAGE_SUFFIXES) for name in camera_names]
        oxts = _list_frame_files(path / "oxts", (".txt",))
        for name, files in zip((*camera_names, "oxts"), (*images, oxts), strict=True):
            if not files:
                raise UserError(f"{path / name / 'data'} holds no numbered frame files. Check data.cameras.")
        frame_numbers = sorted(set(oxts).intersection(*images))
        if len(frame_numbers) < 2:
            raise UserError(f"{path} has {len(frame_numbers)} frames with every camera and OXTS; 2 are needed.")
        self.frame_numbers = np.array(frame_numbers)
        self.left_out_count = len(set().union(*images)) - len(frame_numbers)
        self.image_names = [np.array([files[number] for number in frame_numbers], "S") for files in images]
        self.image_directories = [path / name / "data" for name in camera_names]
        self.oxts_paths = [path / "oxts" / "data" / oxts[number] for number in frame_numbers]
        self.times_us = _read_timestamps(path / camera_names[0] / "timestamps.txt", frame_numbers)
        self.has_scan = np.isin(frame_numbers, list(_list_frame_files(path / "velodyne_points", (".bin",))))

    @cached_property
    def global_from_vehicle(self) -> Float64[np.ndarray, "frames 4 4"]:
        return read_vehicle_poses(self.oxts_paths)

    @cached_property
    def pose_timeline(self) -> PoseTimeline:
        return PoseTimeline(self.times_us, self.global_from_vehicle)

    @cached_property
    def box_timeline(self) -> BoxTimeline | None:
        """The boxes in the global frame; None for a drive without tracklets."""
        if not self.tracklet_path.is_file():
            return None
        tracklets = read_tracklets(self.tracklet_path, self._labels_by_type, self._other_label)
        rows = np.isin(tracklets.frame_numbers, self.frame_numbers)
        frames = np.searchsorted(self.frame_numbers, tracklets.frame_numbers[rows])
        global_from_lidar = self.global_from_vehicle[frames] @ np.asarray(self.rig.vehicle_from_lidar)
        global_from_box = global_from_lidar @ tracklets.lidar_from_box[rows]
        return BoxTimeline(
            self.times_us[frames], global_from_box, tracklets.size[rows], tracklets.label[rows], tracklets.track[rows]
        )

    def get_image_path(self, camera: int, frame: int) -> Path:
        return self.image_directories[camera] / self.image_names[camera][frame].decode()

    def get_scan_path(self, frame: int) -> Path:
        return self.path / "velodyne_points" / "data" / f"{self.frame_numbers[frame]:010d}.bin"

    def read_scan_points(self, frame: int) -> Float32[np.ndarray, "n 3"]:
        """Return the points in the Velodyne's frame, without their reflectance."""
        path = self.get_scan_path(frame)
        with wrap_read_errors(path, "a Velodyne scan of four float32 values per point"):
            points = np.frombuffer(path.read_bytes(), "<f4").reshape(-1, 4)[:, :3]
        return points[np.isfinite(points).all(1)]


def _list_frame_files(sensor_directory: Path, suffixes: Sequence[str]) -> dict[int, str]:
    """Return the file names in the sensor's `data` directory by frame number."""
    paths = [path for path in sensor_directory.glob("data/*") if path.stem.isascii() and path.stem.isdecimal()]
    return {int(path.stem): path.name for suffix in suffixes for path in paths if path.suffix.lower() == suffix}


def _read_timestamps(path: Path, frame_numbers: list[int]) -> Int64[np.ndarray, "frames"]:
    """Return the microseconds of the given frames. Line n of the file belongs to frame n."""
    with wrap_read_errors(path, "a list of timestamps"):
        lines = path.read_text(encoding="utf-8-sig").strip().splitlines()
        times = np.array([line.strip() for line in lines], "datetime64[ns]")
    if len(times) <= frame_numbers[-1]:
        raise UserError(f"{path} has {len(times)} lines, but the drive has a frame {frame_numbers[-1]}.")
    times_us = times[frame_numbers].astype("datetime64[us]").astype(np.int64)
    is_invalid = np.isnat(times[frame_numbers]) | np.r_[False, times_us[1:] <= times_us[:-1]]
    if is_invalid.any():
        number = frame_numbers[is_invalid.argmax()]
        raise UserError(f"{path}, line {number + 1}: expected a time after the previous one, got {lines[number]!r}.")
    return times_us
