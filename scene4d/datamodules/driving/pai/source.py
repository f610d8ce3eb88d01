"""The reader of `data=pai`."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float32, Int64, UInt8
from torch import Tensor
from tqdm import tqdm

from scene4d.datamodules.driving.frame_association import MAX_FRAME_OFFSET_US
from scene4d.datamodules.driving.index_cache import ArrayIndex, load_or_build_index, open_index
from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pai.clip import (
    BOX_CLASSES,
    LIDAR_FEATURE,
    OBSTACLE_FEATURE,
    OFFLINE_CALIBRATION_FEATURES,
    RAW_CALIBRATION_FEATURES,
    PaiClip,
)
from scene4d.datamodules.driving.pai.labels import GRID, HALF_FRAME_PERIOD_US, Foundation4DLabels
from scene4d.datamodules.driving.pai.snapshot import DatasetSnapshot, import_devkit_module
from scene4d.datamodules.driving.pixels import resize_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig, find_boxes_in_view
from scene4d.datamodules.driving.selection import Split, describe_split, select_camera_names, select_listed_clips
from scene4d.datamodules.driving.source import Clip, LabelKind
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import LabelSpec
from scene4d.io.files import wrap_read_errors
from scene4d.io.provenance import fingerprint_path, fingerprint_values
from scene4d.io.trajectory import find_nearest_times
from scene4d.utils.errors import UserError, make_unknown_choice_error

logger = logging.getLogger(__name__)

# The paper does not say which six of the seven cameras it uses. These leave out the rear telephoto.
CAMERAS = (
    *("camera_front_wide_120fov", "camera_cross_right_120fov", "camera_rear_right_70fov"),
    *("camera_rear_left_70fov", "camera_cross_left_120fov", "camera_front_tele_30fov"),
)
_BOX_RANGE = (-108.0, -108.0, -3.0, 150.0, 108.0, 5.0)
_KEYFRAME_STRIDE = 3  # without depth labels: the LiDAR's 10 Hz
_MAX_LISTED_FILES = 8

# The last axis of the index's `frames`.
_VIDEO_INDEX = 0
_TIMESTAMP = 1  # the end of the readout
_EXPOSURE = 2  # of the image's centre

_open_clip = lru_cache(maxsize=2)(PaiClip)


class PhysicalAI(RecordedSource):
    """The downloaded clips of PhysicalAI-Autonomous-Vehicles.

    Args:
        root: A copy of the dataset's repository, with any of its chunks.
        split: The dataset's "train", "val" or "test", "f4d" for the PAI-Foundation4D benchmark, or a list of clip ids.
        f4d_root: A copy of the PAI-Foundation4D repository, for the split "f4d".
        cameras: The cameras to read, the reference camera first.
    """

    point_classes: tuple[str, ...] = ()

    def __init__(
        self,
        root: str | Path,
        split: Split,
        f4d_root: str | Path | None = None,
        cameras: Sequence[str] | None = CAMERAS,
    ) -> None:
        self.snapshot = DatasetSnapshot(Path(root).expanduser().resolve())
        self.split = split
        known_cameras = [str(feature) for feature in self.snapshot.features if str(feature).endswith("fov")]
        self.camera_names = select_camera_names(CAMERAS if cameras is None else cameras, known_cameras)
        self.labels = None
        if split == "f4d":
            if not f4d_root:
                raise UserError("The split f4d needs data.f4d_root, a copy of the PAI-Foundation4D repository.")
            self.labels = Foundation4DLabels(Path(f4d_root).expanduser().resolve())

        clip_ids_by_chunk, split_clip_count = self._find_downloaded_clips()
        self._index_clips(clip_ids_by_chunk)
        if not self.clips:
            raise UserError(
                f"{root} holds none of the {split_clip_count} clips of '{describe_split(split)['split']}' "
                f"with the cameras {', '.join(self.camera_names)}."
            )
        if not isinstance(split, str):
            select_listed_clips(split, {clip.name for clip in self.clips}, f"The download in {root}")
        occupancy_classes = self._read_occupancy_classes()
        has_lidar = any(self.snapshot.has_chunk(LIDAR_FEATURE, chunk) for chunk in clip_ids_by_chunk)
        is_present: dict[LabelKind, bool] = {
            "depth": self.labels is not None or has_lidar,
            "boxes": any(self.snapshot.has_chunk(OBSTACLE_FEATURE, chunk) for chunk in clip_ids_by_chunk),
            "occupancy": bool(occupancy_classes),
        }
        self.offers = [kind for kind, is_kind_present in is_present.items() if is_kind_present]
        grid = GRID if occupancy_classes else None
        self.spec = LabelSpec(BOX_CLASSES, _BOX_RANGE, occupancy_classes=occupancy_classes, grid=grid)
        self.protocol = self._describe_protocol(split_clip_count)
        self._chunk_fingerprints: dict[Path, str | None] = {}

    def rebuild_with_cameras(self, camera_names: tuple[str, ...]) -> "PhysicalAI":
        return PhysicalAI(self.snapshot.root, self.split, self.labels.root if self.labels else None, camera_names)

    def rig(self, clip: int) -> Rig:
        pai_clip = self._get_clip(clip)
        return Rig(
            cameras=[pai_clip.get_camera(name) for name in self.camera_names],
            vehicle_from_camera=torch.stack([pai_clip.vehicle_from_sensors[name] for name in self.camera_names]),
        )

    def readout(self, clip: int) -> Float32[Tensor, "c 2"]:
        readouts_us = self._get_clip(clip).readouts_us
        return torch.tensor(np.array([readouts_us.get(name, (0, 0)) for name in self.camera_names]) / 1e6).float()

    def frame(self, clip: int, frame: int) -> Frame:
        exposures_us = self._get_frames(clip)[frame, :, _EXPOSURE]
        return Frame.from_pose_timeline(self._get_clip(clip).poses, exposures_us, self.rig(clip))

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        chunk = self._chunks[clip]
        clip_id = self.clips[clip].name
        video_indices = self._get_frames(clip)[list(frames), :, _VIDEO_INDEX]
        camera_images = []
        for name, indices in zip(self.camera_names, video_indices.T, strict=True):
            video = self.snapshot.read_member(name, chunk, clip_id, "video")
            with wrap_read_errors(f"Clip {clip_id} in {self.snapshot.get_chunk_path(name, chunk)}", "a video"):
                reader = import_devkit_module("video").SeekVideoReader(video)
                images = reader.decode_images_from_frame_indices(np.ascontiguousarray(indices))
                reader.close()
            camera_images.append(torch.stack([resize_image(image, size) for image in images]))
        return torch.stack(camera_images, 1)

    def depth(self, clip: int, frame: int, size: tuple[int, int]) -> Float32[Tensor, "c h w"]:
        if self.labels is None:
            return super().depth(clip, frame, size)
        cameras = self.rig(clip).resize_cameras(size)
        timestamps_us = self._get_frames(clip)[frame, :, _TIMESTAMP]
        depth_maps = [
            self.labels.read_depth(self.clips[clip].name, name, timestamps_us[index], cameras[index])
            for index, name in enumerate(self.camera_names)
        ]
        return torch.stack(depth_maps)

    def occupancy(self, clip: int, frame: int) -> UInt8[Tensor, "x y z"]:
        assert self.labels is not None
        time_us = int(self.clips[clip].times_us[frame])
        return self.labels.read_occupancy(self._get_clip(clip), time_us, self.spec.occupancy_classes)

    def boxes(self, clip: int, frame: int) -> Boxes | None:
        """Boxes outside the images of `cameras` are left out, since no prediction could find them."""
        pai_clip = self._get_clip(clip)
        if pai_clip.boxes is None:
            return None
        time_us = int(self.clips[clip].times_us[frame])
        global_from_vehicle = pai_clip.poses([time_us])[0]
        boxes = pai_clip.boxes.get_boxes_at(time_us, MAX_FRAME_OFFSET_US, global_from_vehicle, extrapolate=True)
        return boxes[(boxes.label < len(BOX_CLASSES)) & find_boxes_in_view(boxes, self.rig(clip))]

    def frame_scan(self, clip: int, frame: int) -> Scan | None:
        (index,) = find_nearest_times(self.scan_times(clip), self.clips[clip].times_us[[frame]], MAX_FRAME_OFFSET_US)
        return self.scan(clip, int(index)) if index >= 0 else None

    def scan_times(self, clip: int) -> Int64[np.ndarray, "scans"]:
        """See `LidarSource`."""
        return self._get_clip(clip).scan_times_us

    def scan(self, clip: int, index: int) -> Scan:
        """See `LidarSource`."""
        return self._get_clip(clip).read_scan(index)

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        """The LiDAR archives are left out, since they may be deleted once the clip is labelled."""
        chunk = self._chunks[clip]

        def fingerprint_features(*features: str) -> str:
            checksums = [self.snapshot.read_member_checksums(name, chunk, self.clips[clip].name) for name in features]
            return fingerprint_values(features, checksums)

        egomotion, *calibration = OFFLINE_CALIBRATION_FEATURES if self._is_offline[clip] else RAW_CALIBRATION_FEATURES
        calibration_paths = [self.snapshot.get_chunk_path(feature, chunk) for feature in calibration]
        for path in set(calibration_paths) - set(self._chunk_fingerprints):
            self._chunk_fingerprints[path] = fingerprint_path(path)
        return {
            "images": fingerprint_features(*self.camera_names),
            "timestamps": fingerprint_values(self.clips[clip].times_us),
            "calibration": fingerprint_values([self._chunk_fingerprints[path] for path in calibration_paths]),
            "poses": fingerprint_features(egomotion),
            "boxes": fingerprint_features(OBSTACLE_FEATURE),
        }

    def _get_clip(self, clip: int) -> PaiClip:
        return _open_clip(self.snapshot, self._chunks[clip], self.clips[clip].name)

    def _get_frames(self, clip: int) -> Int64[np.ndarray, "frames c 3"]:
        directory, row_range = self._index_locations[clip]
        return open_index(directory)["frames"][row_range]

    def _read_occupancy_classes(self) -> tuple[str, ...]:
        for clip in self.clips:
            if self.labels and (reader := self.labels.open_reader(clip.name, "occupancy")):
                return tuple(reader.semantic_class_names or ())
        return ()

    def _describe_protocol(self, split_clip_count: int) -> dict[str, Any]:
        protocol = {
            "dataset": "physical-ai-av",
            **describe_split(self.split),
            "clips": len(self.clips),
            "cameras": list(self.camera_names),
            "calibration": "offline",
            "depth": "PAI-Foundation4D, as z-depth" if self.labels else "one LiDAR scan",
            "boxes": "model-labelled obstacles in view of a camera",
        }
        if raw_count := self._is_offline.count(False):
            protocol["calibration"] = f"raw in {raw_count} of {len(self.clips)} clips"
            features = ", ".join(OFFLINE_CALIBRATION_FEATURES)
            logger.warning("%d clips lack one of %s, and use the raw egomotion and calibration.", raw_count, features)
        if self.spec.grid:
            protocol["occupancy_mask"] = "none; unlisted voxels count as free"
        if len(self.clips) < split_clip_count:
            protocol["subset"] = f"{len(self.clips)} of {split_clip_count} clips: not comparable with published scores"
        return protocol

    def _find_downloaded_clips(self) -> tuple[dict[int, list[str]], int]:
        """Return the split's clip ids in each chunk that has the reference camera, and the size of the whole split."""
        table = self.snapshot.read_clip_table()
        if self.labels:
            split_clip_count = len(self.labels.clip_ids)
            table = table[table.index.isin(self.labels.clip_ids)]
            table = table.loc[[name for name in table.index if self.labels.get_archive_path(name, "depth").exists()]]
        elif not isinstance(self.split, str):
            table = table.loc[select_listed_clips(self.split, table.index, self.snapshot.root)]
            split_clip_count = len(table)
        else:
            splits = set(table["split"].dropna())
            if self.split not in splits:
                raise make_unknown_choice_error("PhysicalAI-AV split", self.split, [*splits, "f4d"])
            table = table[table["split"] == self.split]
            split_clip_count = len(table)
        clip_ids_by_chunk = {
            int(chunk): sorted(clip_ids)
            for chunk, clip_ids in table.groupby("chunk").groups.items()
            if self.snapshot.has_chunk(self.camera_names[0], int(chunk))
        }
        missing_paths = [str(path) for chunk in clip_ids_by_chunk for path in self._find_missing_paths(chunk)]
        if missing_paths:
            listed_paths = ", ".join(missing_paths[:_MAX_LISTED_FILES])
            raise UserError(f"The downloaded chunks lack {len(missing_paths)} files: {listed_paths}.")
        return clip_ids_by_chunk, split_clip_count

    def _find_missing_paths(self, chunk: int) -> list[Path]:
        """A chunk needs its cameras, and either all raw or all offline calibration features."""
        has_raw = all(self.snapshot.has_chunk(feature, chunk) for feature in RAW_CALIBRATION_FEATURES)
        revision_has_offline = all(feature in self.snapshot.features for feature in OFFLINE_CALIBRATION_FEATURES)
        calibration = OFFLINE_CALIBRATION_FEATURES if revision_has_offline and not has_raw else RAW_CALIBRATION_FEATURES
        paths = [self.snapshot.get_chunk_path(feature, chunk) for feature in (*self.camera_names, *calibration)]
        return [path for path in paths if not path.is_file()]

    def _index_clips(self, clip_ids_by_chunk: dict[int, list[str]]) -> None:
        clips = []
        self._chunks = []
        self._index_locations = []
        self._is_offline = []
        for chunk, clip_ids in tqdm(clip_ids_by_chunk.items(), "Indexing PhysicalAI-AV", unit="chunk", delay=3):
            index = self._load_chunk_index(chunk, clip_ids)
            for clip_id, (start, end), is_offline in zip(clip_ids, index["ranges"], index["is_offline"], strict=True):
                if end > start:
                    times_us = index["frames"][start:end, 0, _EXPOSURE].copy()
                    clips.append(Clip(clip_id, times_us, index["is_keyframe"][start:end].copy()))
                    self._chunks.append(chunk)
                    self._index_locations.append((index.directory, slice(start, end)))
                    self._is_offline.append(bool(is_offline))
        self.clips = clips

    def _load_chunk_index(self, chunk: int, clip_ids: list[str]) -> ArrayIndex:
        features = (*self.camera_names, *RAW_CALIBRATION_FEATURES, *OFFLINE_CALIBRATION_FEATURES)
        paths = [self.snapshot.get_chunk_path(name, chunk) for name in features if self.snapshot.has_chunk(name, chunk)]
        if self.labels:
            paths += [self.labels.get_archive_path(clip_id, "depth") for clip_id in clip_ids]

        def build_arrays() -> dict[str, np.ndarray]:
            pai_clips = [PaiClip(self.snapshot, chunk, clip_id) for clip_id in clip_ids]
            frames, keyframe_masks = zip(*map(self._associate_frames, pai_clips), strict=True)
            ends = np.cumsum([len(mask) for mask in keyframe_masks])
            return {
                "frames": np.concatenate(frames),
                "is_keyframe": np.concatenate(keyframe_masks),
                "ranges": np.stack([np.r_[0, ends[:-1]], ends], -1),
                "is_offline": np.array([pai_clip.has_offline_calibration for pai_clip in pai_clips]),
            }

        return load_or_build_index("pai-2", paths, build_arrays, clip_ids)

    def _associate_frames(self, clip: PaiClip) -> tuple[Int64[np.ndarray, "frames c 3"], Bool[np.ndarray, "frames"]]:
        """Pair each reference image with the nearest of every camera, and mark the keyframes.

        A clip that lacks a camera, or both kinds of calibration, has no frames.
        """
        tables = [clip.read_table(name, "frame_timestamps") for name in self.camera_names]
        has_raw = all(self.snapshot.has_chunk(feature, clip.chunk) for feature in RAW_CALIBRATION_FEATURES)
        if any(table is None for table in tables) or not (has_raw or clip.has_offline_calibration):
            return np.zeros((0, len(tables), 3), np.int64), np.zeros(0, bool)
        reference_times_us = tables[0]["timestamp"].to_numpy(np.int64)
        camera_columns = []
        for name, table in zip(self.camera_names, tables, strict=True):
            timestamps_us = table["timestamp"].to_numpy(np.int64)
            indices = find_nearest_times(timestamps_us, reference_times_us, 2 * HALF_FRAME_PERIOD_US)
            exposures_us = timestamps_us[indices] - np.abs(clip.readouts_us.get(name, 0)).sum() // 2
            camera_columns.append(np.stack([indices, timestamps_us[indices], exposures_us], -1))
        frames = np.stack(camera_columns, 1)
        frames = frames[((frames[..., _VIDEO_INDEX] >= 0) & clip.poses.covers_times(frames[..., _EXPOSURE], 0)).all(1)]
        if self.labels is None:
            return frames, frames[:, 0, _VIDEO_INDEX] % _KEYFRAME_STRIDE == 0
        depth_reader = self.labels.open_reader(clip.clip_id, "depth")
        label_times_us = depth_reader.timestamps.get(self.camera_names[0], np.zeros(0))
        return frames, find_nearest_times(label_times_us, frames[:, 0, _TIMESTAMP], HALF_FRAME_PERIOD_US) >= 0
