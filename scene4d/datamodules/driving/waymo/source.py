"""The reader of `data=waymo`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float32, Int64, UInt8
from torch import Tensor
from tqdm import tqdm

from scene4d.datamodules.driving.fingerprints import append_modification_times
from scene4d.datamodules.driving.index_cache import ArrayIndex, load_or_build_index, open_index
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import read_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import (
    Split,
    describe_selection,
    describe_split,
    find_split_clips,
    select_camera_names,
)
from scene4d.datamodules.driving.source import CameraSelectingSource, Clip, LabelKind
from scene4d.datamodules.driving.timeline import compute_track_velocity
from scene4d.datamodules.driving.waymo.parquet import ParquetSegment
from scene4d.datamodules.driving.waymo.segment import (
    CAMERAS,
    TOP_LASER,
    Segment,
    compute_exposure_poses,
    compute_exposure_times,
    decode_range_image,
)
from scene4d.datamodules.driving.waymo.tfrecord import RecordSegment
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.io.driving import LabelSpec
from scene4d.io.provenance import fingerprint_values
from scene4d.utils.errors import UserError

_SPEC = LabelSpec(("vehicle", "pedestrian", "cyclist"), (-75.2, -75.2, -2.0, 75.2, 75.2, 4.0))
_LABEL_BY_TYPE = np.array([3, 0, 1, 3, 2])  # unknown, vehicle, pedestrian, sign, cyclist; label 3 is not scored
_WAYMO_FROM_OPENCV = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
_READOUT_AXES = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0], [0, 0]])  # by `rolling_shutter_direction`
_SCAN_DURATION_US = 100_000  # a frame is stamped at the start of the scan; its pose and boxes hold in the middle


class Waymo(RecordedSource, CameraSelectingSource):
    """The Waymo Open Dataset in the layout of its download.

    Args:
        root: Holds a directory for each split, with v2's component directories or v1's TFRecords.
        split: The name of one of those directories, or a list of segment names.
        skip_missing: Leave out the v2 segments that lack a component.
        cameras: The cameras to read, the reference camera first; None reads all five.
    """

    point_classes: tuple[str, ...] = ()

    def __init__(
        self, root: str | Path, split: Split, skip_missing: bool = False, cameras: Sequence[str] | None = None
    ) -> None:
        select_camera_names(cameras, CAMERAS)  # before the indexing, which may take hours
        root = Path(root).expanduser().resolve()
        found_segments = find_split_clips(root, split, _find_segments)
        if not found_segments:
            raise UserError(f"{root}/{split} holds neither *.tfrecord (v1) nor camera_image/*.parquet (v2).")
        self.segments = _select_complete_segments(found_segments, skip_missing)
        self._index_directories = []
        self._has_boxes = []
        has_lidar = False
        for segment in tqdm(self.segments, "Indexing Waymo", unit="segment", delay=3):
            index = load_or_build_index("waymo-3", segment.files, partial(_build_index, segment))
            self._index_directories.append(index.directory)
            self._has_boxes.append(len(index["boxes"]) > 0)
            has_lidar |= bool((index["scans"] >= 0).any())
        is_present: dict[LabelKind, bool] = {"depth": has_lidar, "boxes": any(self._has_boxes)}
        self.offers = [kind for kind, is_kind_present in is_present.items() if is_kind_present]
        self.spec = _SPEC
        self._split_protocol = {
            "dataset": "waymo",
            **describe_split(split),
            "segments": len(self.segments),
            "depth": "first returns of the five LiDARs",
            "boxes": "those with LiDAR points and in view of a camera",
        }
        if len(self.segments) < len(found_segments):
            self._split_protocol["subset"] = f"{len(self.segments)} of {len(found_segments)} downloaded segments"
        self.open_clips(cameras)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        self.camera_names = select_camera_names(cameras, CAMERAS)
        self._camera_indices = [CAMERAS.index(name) for name in self.camera_names]
        clips = []
        for clip, segment in enumerate(self.segments):
            reference_images = self.get_index(clip)["images"][:, self._camera_indices[0]]
            times_us = _convert_to_microseconds(compute_exposure_times(reference_images))
            clips.append(Clip(segment.name, times_us, np.ones(len(times_us), bool)))
        self.clips = clips
        self.protocol = self._split_protocol | describe_selection(self.camera_names, [CAMERAS])

    def get_index(self, clip: int) -> ArrayIndex:
        """Return a segment's tables. They hold all five cameras, whichever are selected."""
        return open_index(self._index_directories[clip])

    def rig(self, clip: int) -> Rig:
        rows = self.get_index(clip)["cameras"][self._camera_indices]
        parameters = torch.from_numpy(rows["intrinsic"].astype(np.float32))
        cameras = [
            Camera(camera_parameters[:4], camera_parameters[4:], width, height, "radtan")
            for camera_parameters, (width, height) in zip(parameters, rows["size"].tolist(), strict=True)
        ]
        return Rig(cameras, torch.from_numpy(rows["extrinsic"] @ _WAYMO_FROM_OPENCV))

    def readout(self, clip: int) -> Float32[Tensor, "c 2"]:
        images = self._get_image_rows(clip, 0)
        directions = self.get_index(clip)["cameras"]["direction"][self._camera_indices]
        durations = images["readout_done_time"] - images["trigger_time"] - images["shutter"]
        return torch.from_numpy(durations[:, None] * _READOUT_AXES[directions]).float()

    def frame(self, clip: int, frame: int) -> Frame:
        images = self._get_image_rows(clip, frame)
        frame_row = self.get_index(clip)["frames"][frame]
        return Frame(
            exposures_us=torch.from_numpy(_convert_to_microseconds(compute_exposure_times(images))),
            label_us=int(frame_row["time"]) + _SCAN_DURATION_US // 2,
            global_from_camera=torch.from_numpy(compute_exposure_poses(images)) @ self.rig(clip).vehicle_from_camera,
            global_from_vehicle=torch.from_numpy(frame_row["pose"].copy()),
            motion=torch.from_numpy(images["velocity"][0] @ images["pose"][0, :3, :3]).float(),
        )

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        segment = self.segments[clip]
        locators = self._get_image_rows(clip, list(frames))["locator"]
        names = [
            f"The {name} image of frame {frame} in {segment.files[0]}" for frame in frames for name in self.camera_names
        ]
        jpegs = segment.read_jpegs(locators.ravel())
        images = [read_image(jpeg, size, name) for jpeg, name in zip(jpegs, names, strict=True)]
        return torch.stack(images).unflatten(0, locators.shape)

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        """No camera looks backwards, so the boxes there are left out, as in Waymo's camera-only benchmark."""
        if not self._has_boxes[clip]:
            return None
        boxes, point_counts = self._get_all_boxes(clip, frame)
        is_scored_class = boxes.label < len(self.spec.box_classes)
        return boxes[find_boxes_in_view(boxes, self.rig(clip)) & (point_counts > 0) & is_scored_class]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        has_scan = self.get_index(clip)["scans"][frame, 0] >= 0
        return self._read_scan(clip, frame, top_only=False) if has_scan else None

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        index = self.get_index(clip)
        return index["frames"]["time"][index["scans"][:, 0] >= 0] + _SCAN_DURATION_US // 2

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`. Only the top LiDAR is read, since a scan's beams share one origin."""
        frame = int(np.flatnonzero(self.get_index(clip)["scans"][:, 0] >= 0)[index])
        scan = self._read_scan(clip, frame, top_only=True)
        if self._has_boxes[clip]:
            scan.boxes, _ = self._get_all_boxes(clip, frame)
        return scan

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        """The result matches between v1 and v2."""
        index = self.get_index(clip)
        first_jpegs = self.segments[clip].read_jpegs(index["images"]["locator"][0])
        lasers = index["lasers"][index["lasers"]["name"].argsort()]
        return {
            "images": append_modification_times(fingerprint_values(list(first_jpegs)), self.segments[clip].files),
            "timestamps": fingerprint_values(self.clips[clip].times_us),
            "calibration": self.fingerprint_rig(clip),
            "lidar": fingerprint_values(lasers["extrinsic"], self.scan_times(clip)),
            "poses": fingerprint_values(index["frames"]["pose"]),
            "boxes": fingerprint_values(np.sort(index["boxes"]["box"], axis=0)),
        }

    def _read_scan(self, clip: int, frame: int, top_only: bool) -> Scan:
        index = self.get_index(clip)
        lasers = index["lasers"]
        frame_row = index["frames"][frame]
        range_images, top_pixel_poses = self.segments[clip].read_range_images(index["scans"][frame])
        laser_inclinations = np.split(index["inclinations"], lasers["beam_count"].cumsum())
        points = []
        scan_fractions = []
        for laser, inclinations in zip(lasers, laser_inclinations, strict=False):
            is_top = laser["name"] == TOP_LASER
            if laser["name"] in range_images and (is_top or not top_only):
                ranges = range_images[laser["name"]][..., 0]
                pixel_poses = top_pixel_poses if is_top else None
                laser_points, fractions = decode_range_image(
                    ranges, laser, inclinations, pixel_poses, frame_row["pose"]
                )
                points.append(laser_points)
                scan_fractions.append(fractions)
        return Scan(
            time_us=int(frame_row["time"]) + _SCAN_DURATION_US // 2,
            global_from_vehicle=torch.from_numpy(frame_row["pose"].copy()),
            origin=torch.from_numpy(lasers["extrinsic"][lasers["name"] == TOP_LASER][0, :3, 3]).float(),
            points=torch.from_numpy(np.concatenate(points)),
            offsets=(torch.from_numpy(np.concatenate(scan_fractions)) - 0.5) * (_SCAN_DURATION_US / 1e6),
        )

    def _get_all_boxes(self, clip: int, frame: int) -> tuple[Boxes, Int64[Tensor, "n"]]:
        """Return the frame's boxes of every type, and the number of LiDAR points in each."""
        index = self.get_index(clip)
        row_range = slice(*np.searchsorted(index["boxes"]["frame"], [frame, frame + 1]))
        rows = index["boxes"][row_range]
        geometry = torch.from_numpy(rows["box"].astype(np.float32))
        velocity = rows["speed"] @ index["frames"]["pose"][frame, :3, :3]  # from the global frame to the vehicle's
        boxes = Boxes(
            centre=geometry[:, :3],
            size=geometry[:, 3:6],
            yaw=geometry[:, 6],
            velocity=torch.from_numpy(velocity[:, :2]).float(),
            label=torch.from_numpy(_LABEL_BY_TYPE[rows["type"]]),
            attribute=torch.full((len(rows),), -1),
            track=torch.from_numpy(index["tracks"][row_range].copy()),
            score=torch.ones(len(rows)),
        )
        return boxes, torch.from_numpy(rows["point_count"].copy())

    def _get_image_rows(self, clip: int, frames: int | list[int]) -> np.ndarray:
        """Return the index's rows of the selected cameras, which are the last axis."""
        return self.get_index(clip)["images"][frames][..., self._camera_indices]


def _find_segments(directory: Path) -> dict[str, Segment]:
    segments: list[Segment] = [RecordSegment(path) for path in sorted(directory.glob("[!.]*.tfrecord"))]
    if not segments:
        segments = [
            ParquetSegment(directory, path.stem) for path in sorted(directory.glob("camera_image/[!.]*.parquet"))
        ]
    return {segment.name: segment for segment in segments}


def _select_complete_segments(segments: Sequence[Segment], skip_missing: bool) -> list[Segment]:
    complete_segments = [segment for segment in segments if all(map(Path.is_file, segment.files))]
    if len(complete_segments) < len(segments) and not (skip_missing and complete_segments):
        missing_paths = [path for segment in segments for path in segment.files if not path.is_file()]
        components = ", ".join(sorted({path.parent.name for path in missing_paths}))
        raise UserError(
            f"{len(segments) - len(complete_segments)} of {len(segments)} segments lack {components}, such as "
            f"{missing_paths[0]}. Download those, or set data.skip_missing=true to use the complete segments."
        )
    return complete_segments


def _build_index(segment: Segment) -> dict[str, np.ndarray]:
    index = segment.build_index()
    boxes = index["boxes"]
    box_frames = index["frames"][boxes["frame"]]
    tracks = np.unique(boxes["id"], return_inverse=True)[1]
    global_from_vehicle = box_frames["pose"]
    centres = np.einsum("nij,nj->ni", global_from_vehicle[:, :3, :3], boxes["box"][:, :3])
    centres += global_from_vehicle[:, :3, 3]
    # Waymo's schema does not give the frame of `speed`, so it is used only for a box without neighbours in its track.
    track_velocity = compute_track_velocity(box_frames["time"], centres, tracks)
    boxes["speed"] = np.where(np.isnan(track_velocity), boxes["speed"], track_velocity)
    return index | {"tracks": tracks}


def _convert_to_microseconds(seconds: np.ndarray) -> np.ndarray:
    return np.round(seconds * 1e6).astype(np.int64)
