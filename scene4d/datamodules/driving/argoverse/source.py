"""The reader of `data=argoverse2`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int64, UInt8
from torch import Tensor
from tqdm import tqdm

from scene4d.datamodules.driving.argoverse.log import (
    ANNOTATIONS_FILE,
    BOX_CLASSES,
    POSES_FILE,
    ArgoverseLog,
    convert_to_microseconds,
)
from scene4d.datamodules.driving.frame_association import (
    MAX_FRAME_OFFSET_US,
    associate_images,
    describe_left_out_frames,
)
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import read_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import (
    Split,
    describe_selection,
    describe_split,
    find_split_clips,
    log_left_out,
    select_camera_names,
    validate_box_range,
)
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip, LabelKind
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import LabelSpec
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError

RING_CAMERAS = (
    *("ring_front_center", "ring_front_right", "ring_side_right", "ring_rear_right"),
    *("ring_rear_left", "ring_side_left", "ring_front_left"),
)
_STEREO_CAMERAS = ("stereo_front_left", "stereo_front_right")
_MAX_KEYFRAME_OFFSET_US = 30_000  # half a frame period, and a margin


@dataclass(frozen=True, eq=False)
class _LogFrames:
    """A log's files, associated into frames."""

    path: Path
    image_times_ns: Int64[np.ndarray, "frames c"]
    scan_times_ns: Int64[np.ndarray, "scans"]
    label_times_us: Int64[np.ndarray, "frames"]  # the annotated time of a keyframe; otherwise the reference exposure
    clip: Clip
    left_out_counts: dict[str, int]


class Argoverse2(RecordedSource, CameraSelectingSource):
    """The Argoverse 2 Sensor Dataset in the layout of its download.

    Frames are the reference camera's images, at 20 Hz. The keyframes are those nearest to the sweeps, at 10 Hz.

    Args:
        root: Holds a directory of logs for each split, itself or in `sensor/`.
        split: The name of one of those directories, or a list of log ids.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        skip_missing: Leave out the logs that lack the images of a camera.
        cameras: The cameras to read, the reference camera first; None reads the seven ring cameras.
    """

    point_classes: tuple[str, ...] = ()

    def __init__(
        self,
        root: str | Path,
        split: Split,
        box_range: Sequence[float] = (-75.0, -75.0, -5.0, 75.0, 75.0, 5.0),
        skip_missing: bool = False,
        cameras: Sequence[str] | None = None,
    ) -> None:
        self.spec = LabelSpec(BOX_CLASSES, validate_box_range(box_range))
        root = Path(root).expanduser().resolve()
        root = root / "sensor" if (root / "sensor").is_dir() else root
        self.log_paths = find_split_clips(root, split, _find_log_paths)
        if not self.log_paths:
            raise UserError(f"{root}/{split} holds no log: a directory with {POSES_FILE} and sensors/.")
        self.split = split
        self.skip_missing = skip_missing
        self.open_clips(cameras)
        log_left_out(self.protocol)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        requested_names = RING_CAMERAS if cameras is None else cameras
        self.camera_names = select_camera_names(requested_names, (*RING_CAMERAS, *_STEREO_CAMERAS))
        paths = tqdm(self.log_paths, "Indexing Argoverse 2", unit="log", delay=3)
        results = [_associate_frames(ArgoverseLog(path), self.camera_names) for path in paths]
        self._logs = [result for result in results if isinstance(result, _LogFrames)]
        causes = [result for result in results if isinstance(result, str)]
        if causes and not (self.skip_missing and self._logs):
            raise UserError(
                f"{len(causes)} of {len(results)} logs are incomplete: {causes[0]}. Download the rest, choose other "
                f"data.cameras{', or set data.skip_missing=true to use the complete logs' * bool(self._logs)}."
            )
        self.clips = [log.clip for log in self._logs]
        is_present: dict[LabelKind, bool] = {
            "depth": any(len(log.scan_times_ns) for log in self._logs),
            "boxes": any((log.path / ANNOTATIONS_FILE).is_file() for log in self._logs),
        }
        self.offers = [kind for kind, is_kind_present in is_present.items() if is_kind_present]
        self.protocol = {
            "dataset": "argoverse2",
            **describe_split(self.split),
            "logs": len(self._logs),
            "depth": "one sweep of both LiDARs",
            "boxes": "the 26 benchmark categories, with LiDAR points and in view of a camera",
            **describe_selection(self.camera_names, [RING_CAMERAS]),
        }
        if causes:
            self.protocol["subset"] = f"{len(self._logs)} of {len(results)} downloaded logs"
            self.protocol["clips_left_out"] = f"{len(causes)} incomplete logs, such as one where {causes[0]}"
        if left_out_counts := sum((Counter(log.left_out_counts) for log in self._logs), Counter()):
            self.protocol["frames_left_out"] = describe_left_out_frames(left_out_counts)

    def rig(self, clip: int) -> Rig:
        return self._get_log(clip).get_rig(self.camera_names)

    def frame(self, clip: int, frame: int) -> Frame:
        log = self._logs[clip]
        exposures_us = convert_to_microseconds(log.image_times_ns[frame])
        label_us = int(log.label_times_us[frame])
        return Frame.from_pose_timeline(self._get_log(clip).poses, exposures_us, self.rig(clip), label_us)

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        images = [read_image(path, size) for path in self._list_image_paths(clip, list(frames))]
        return torch.stack(images).unflatten(0, (len(frames), -1))

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        if not self.clips[clip].is_keyframe[frame]:
            return None
        boxes = self._get_all_boxes(clip, int(self._logs[clip].label_times_us[frame]))
        if boxes is None:
            return None
        return boxes[(boxes.label < len(BOX_CLASSES)) & find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        log = self._logs[clip]
        (index,) = find_nearest_times(self.scan_times(clip), log.label_times_us[[frame]], MAX_FRAME_OFFSET_US)
        return self._get_log(clip).read_scan(int(log.scan_times_ns[index])) if index >= 0 else None

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        return convert_to_microseconds(self._logs[clip].scan_times_ns)

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`."""
        scan = self._get_log(clip).read_scan(int(self._logs[clip].scan_times_ns[index]))
        return scan.replace(boxes=self._get_all_boxes(clip, scan.time_us))

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        log = self._get_log(clip)
        return {
            "images": self._list_image_paths(clip, slice(None)),
            "lidar": [log.get_scan_path(time_ns) for time_ns in self._logs[clip].scan_times_ns],
            "poses": [log.path / POSES_FILE],
            "boxes": [log.path / ANNOTATIONS_FILE],
        }

    def _get_log(self, clip: int) -> ArgoverseLog:
        return _open_log(self._logs[clip])

    def _list_image_paths(self, clip: int, frames: list[int] | slice) -> list[Path]:
        log = self._get_log(clip)
        return [
            log.get_image_path(name, time_ns)
            for times_ns in self._logs[clip].image_times_ns[frames]
            for name, time_ns in zip(self.camera_names, times_ns, strict=True)
        ]

    def _get_all_boxes(self, clip: int, time_us: int) -> Boxes | None:
        log = self._get_log(clip)
        if log.boxes is None:
            return None
        return log.boxes.get_boxes_at(time_us, 0, log.poses([time_us])[0], extrapolate=False)


@lru_cache(maxsize=2)
def _open_log(frames: _LogFrames) -> ArgoverseLog:
    """The tables of all logs together would take gigabytes in every worker."""
    return ArgoverseLog(frames.path)


def _find_log_paths(directory: Path) -> dict[str, Path]:
    paths = sorted(directory.glob("[!.]*"))
    return {path.name: path for path in paths if (path / POSES_FILE).is_file() or (path / "sensors").is_dir()}


def _associate_frames(log: ArgoverseLog, camera_names: Sequence[str]) -> _LogFrames | str:
    """Return the log's frames, or the reason why it has none."""
    camera_times_ns = [log.list_image_times(name) for name in camera_names]
    for name, times_ns in zip(camera_names, camera_times_ns, strict=True):
        if not len(times_ns):
            return f"{log.get_image_path(name, 0).parent} has no images"
    if not (log.path / POSES_FILE).is_file():
        return f"{log.path / POSES_FILE} is missing"
    camera_times_us = [convert_to_microseconds(times_ns) for times_ns in camera_times_ns]
    image_indices, left_out_counts = associate_images(camera_times_us, log.poses, POSES_FILE)
    if not len(image_indices):
        return f"{log.path} has no usable frame ({describe_left_out_frames(left_out_counts)})"
    columns = zip(camera_times_ns, image_indices.T, strict=True)
    image_times_ns = np.stack([times_ns[indices] for times_ns, indices in columns], 1)
    times_us = convert_to_microseconds(image_times_ns[:, 0])

    scan_times_ns = log.list_scan_times()
    scan_times_ns = scan_times_ns[log.poses.covers_times(convert_to_microseconds(scan_times_ns))]
    annotated_times_us = convert_to_microseconds(scan_times_ns)
    if (log.path / ANNOTATIONS_FILE).is_file():  # the sweeps may not have been downloaded
        annotated_times_us = np.union1d(annotated_times_us, log.read_annotated_times())
    keyframes = find_nearest_times(times_us, annotated_times_us, _MAX_KEYFRAME_OFFSET_US)
    label_times_us = times_us.copy()
    label_times_us[keyframes[keyframes >= 0]] = annotated_times_us[keyframes >= 0]
    is_keyframe = np.isin(np.arange(len(times_us)), keyframes) | (not len(annotated_times_us))
    clip = Clip(log.path.name, times_us, is_keyframe)
    return _LogFrames(log.path, image_times_ns, scan_times_ns, label_times_us, clip, left_out_counts)
