"""Labels a source clip by clip. Every file is written atomically, so an interrupted job resumes where it stopped."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float32, Float64, Int64, UInt8

from scene4d.datamodules.driving.labelled import compute_labelling_inputs
from scene4d.datamodules.driving.lidar import LidarSource, Scan
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import invert_pose
from scene4d.io.driving import EGO_CLASS, IGNORE_LABEL, SKY_CLASS, DrivingSample, serialise_grid
from scene4d.io.labels import LabelDirectory, LabelFileKind
from scene4d.io.provenance import Provenance, fingerprint_path
from scene4d.labelling.camera_view import CameraView
from scene4d.labelling.classes import OccupancyClasses
from scene4d.labelling.depth import render_depth
from scene4d.labelling.elevation import ElevationProfile, estimate_elevation
from scene4d.labelling.instance_masks import InstanceSegmenter, trim_actor_depth
from scene4d.labelling.label_fusion import LabelHistogram
from scene4d.labelling.occupancy import label_occupancy
from scene4d.labelling.scene import AccumulatedScene
from scene4d.labelling.semantic_masks import DatasetMasks, DirectoryMasks, MaskSource, apply_ego_mask, find_ego_pixels
from scene4d.utils.errors import UserError

# A longer clip is labelled in segments, each with the scans of a margin beyond its ends.
_SEGMENT_DURATION_US = 25_000_000
_SEGMENT_MARGIN_US = 5_000_000
# The ego vehicle is found in frames that are far enough apart for parked cars to have moved in the image.
_MAX_EGO_FRAME_COUNT = 16
_MIN_EGO_FRAME_COUNT = 3
_MIN_EGO_BASELINE_M = 3.0
_POSE_ONLY_IMAGE_SIZE = (2, 2)
_DRAFTS_DIRECTORY = "drafts"  # a clip's masks before refinement


@dataclass(frozen=True)
class LabellingConfig:
    """The keys of `configs/label.yaml` that determine depth and occupancy."""

    size: tuple[int, int] = (288, 512)  # height and width of depth and semantics
    grid: VoxelGrid | None = VoxelGrid((-40.0, -40.0, -1.0), 0.4, (200, 200, 16))  # noqa: RUF009
    frames: Literal["keyframes", "all"] = "keyframes"
    fill: bool = True
    actor_scans: int = 10


@dataclass
class FrameViews:
    """One frame's cameras and vehicle pose, in a scene's frame and on its clock."""

    clip: int
    frame: int
    cameras: list[CameraView]
    label_time: float
    scene_from_vehicle: Float64[np.ndarray, "4 4"]


class Labeller:
    """Writes the labels of one split. In every method `clip` indexes `source.clips`, and `frame` indexes that clip.

    Args:
        source: Must also be a `LidarSource`.
        output_directory: May already hold labels that were made with the same `config`.
        config: The sizes and options.
        masks: Image semantics, for a dataset that has none of its own.
        instance_segmenter: Trims the depth of moving objects.
    """

    def __init__(
        self,
        source: DrivingSource,
        output_directory: Path,
        config: LabellingConfig,
        masks: MaskSource | None = None,
        instance_segmenter: InstanceSegmenter | None = None,
    ) -> None:
        if not isinstance(source, LidarSource):
            raise UserError(f"Labelling needs LiDAR scans with poses, and {source.protocol['dataset']} gives none.")
        if len(source.group_clips_by_rig()) > 1:
            raise UserError("A Labeller takes clips with the same cameras. Open the split as lists of such clips.")
        self.source: DrivingSource = source
        self.lidar: LidarSource = source
        self.config = config
        self.instance_segmenter = instance_segmenter
        has_own_semantics = source.load(0, [0], _POSE_ONLY_IMAGE_SIZE, ["semantics"]).semantics is not None
        self.masks = DatasetMasks() if has_own_semantics else masks
        self.classes = OccupancyClasses(source.point_classes, source.spec.box_classes)
        self.directory = LabelDirectory(
            path=output_directory,
            cameras=tuple(source.camera_names),
            occupancy_classes=self.classes.names,
            grid=config.grid,
            has_semantics=self.masks is not None,
            origin=self._describe_origin(),
        )
        self.directory.create()

    def select_frames(self, clip: int) -> Int64[np.ndarray, "frames"]:
        """Return the frames to label."""
        return np.flatnonzero(self.source.clips[clip].is_keyframe | (self.config.frames == "all"))

    def get_label_key(self, clip: int, frame: int) -> tuple[str, int]:
        """Return the clip name and time under which `directory` stores a frame."""
        return self.source.clips[clip].name, int(self.source.clips[clip].times_us[frame])

    def validate_clip(self, clip: int) -> Provenance:
        """Check that the clip's existing labels, if any, were made from today's inputs, and return those inputs."""
        clip_name = self.source.clips[clip].name
        inputs: dict[str, str | None] = {**compute_labelling_inputs(self.source, clip)}
        if isinstance(self.masks, DirectoryMasks):
            inputs["masks_dir"] = fingerprint_path(self.masks.directory / clip_name)
        current = _make_provenance(self.directory, inputs)
        stored = self.directory.read_clip_provenance(clip_name)
        if stored is None and self.directory.is_clip_finished(clip_name):  # release 0.1.0 stored no fingerprints
            stored = _make_provenance(self.directory.open(self.directory.path).select_clip(clip_name), {})
        if stored is not None and self.directory.list_label_files(clip_name):
            clip_directory = self.directory.get_clip_directory(clip_name)
            advice = f"Choose another out=, or delete {clip_directory} to label that clip again."
            stored.check_unchanged(current, f"The labels of {clip_name} were", advice)
        return current

    def label_clip(self, clip: int) -> None:
        """Write the clip's missing labels, and then its summary."""
        clip_name = self.source.clips[clip].name
        provenance = self.validate_clip(clip)
        if self.directory.is_clip_finished(clip_name):
            return
        scan_count = len(self.lidar.scan_times(clip))
        if not scan_count:
            raise UserError(f"The clip {clip_name} has no LiDAR scans.")
        if self.directory.read_clip_provenance(clip_name) is None:
            for path in self.directory.list_label_files(clip_name):  # of unknown inputs, so they cannot be continued
                path.unlink()
        self.directory.write_clip_provenance(clip_name, provenance)

        frames = self.select_frames(clip)
        elevation = estimate_elevation(self.lidar.scan(clip, index) for index in range(scan_count))
        drafts = replace(self.directory, path=self.directory.get_clip_directory(clip_name) / _DRAFTS_DIRECTORY)
        self._write_draft_masks(clip, frames, drafts)
        is_ego = self._find_ego_pixels(clip, frames, drafts) if self.masks and not self.masks.is_exact else None
        last_kind: LabelFileKind = "occupancy" if self.config.grid else "depth"
        for segment in self.split_into_segments(clip):
            if not all(self.directory.has_label(*self.get_label_key(clip, frame), last_kind) for frame in segment):
                scene = self.build_scene(self.read_scans(clip, segment), elevation)
                self._label_segment(scene, clip, segment, drafts, is_ego)
        times_us = self.source.clips[clip].times_us[frames].tolist()
        self.directory.write_clip_summary(clip_name, times_us, elevation.times_us, elevation.offsets)
        shutil.rmtree(drafts.path, ignore_errors=True)

    def split_into_segments(self, clip: int) -> list[Int64[np.ndarray, "frames"]]:
        """Return the frames to label, in groups that each share one accumulated scene."""
        frames = self.select_frames(clip)
        times_us = self.source.clips[clip].times_us
        segment_indices = (times_us[frames] - times_us[0]) // _SEGMENT_DURATION_US
        return [frames[segment_indices == index] for index in np.unique(segment_indices)]

    def read_scans(self, clip: int, segment: Int64[np.ndarray, "frames"]) -> list[Scan]:
        """Read the scans of a segment and its margins."""
        start_us, end_us = self.source.clips[clip].times_us[segment[[0, -1]]]
        scan_times_us = self.lidar.scan_times(clip)
        is_near = (scan_times_us >= start_us - _SEGMENT_MARGIN_US) & (scan_times_us <= end_us + _SEGMENT_MARGIN_US)
        if not is_near.any():
            raise UserError(
                f"{self.source.clips[clip].name} has no LiDAR scan within {_SEGMENT_MARGIN_US / 1e6:g} s of the frames "
                f"from {start_us} to {end_us} us. All sensors' clocks must agree."
            )
        return [self.lidar.scan(clip, int(index)) for index in np.flatnonzero(is_near)]

    def build_scene(self, scans: Sequence[Scan], elevation: ElevationProfile) -> AccumulatedScene:
        """Accumulate `scans` with this labeller's classes and config."""
        return AccumulatedScene(scans, self.classes, elevation, self.config.actor_scans)

    def make_frame_views(self, clip: int, frame: int, scene: AccumulatedScene) -> FrameViews:
        """Express a frame's cameras, at the size of the labels, in `scene`."""
        sample = self.source.load(clip, [int(frame)], _POSE_ONLY_IMAGE_SIZE, ())
        assert sample.global_from_world is not None and sample.world_from_camera is not None
        height, width = self.config.size
        cameras = sample.camera.resize(width, height)
        global_from_cameras = sample.global_from_world @ sample.world_from_camera[0].double()
        readout = self.lidar.readout(clip)
        start_time = scene.convert_time(int(sample.start_us))
        views = [
            CameraView(
                camera=cameras[index],
                scene_from_camera=scene.convert_pose(global_from_cameras[index], time),
                time=time,
                readout=readout[index],
                camera_from_vehicle=invert_pose(sample.vehicle_from_camera[index]),
                vehicle_twist=torch.from_numpy(scene.compute_vehicle_twist(time)).float(),
            )
            for index, time in enumerate((start_time + sample.times[0].double()).tolist())
        ]
        label_time = start_time + float(sample.label_times[0])
        return FrameViews(clip, frame, views, label_time, scene.convert_pose(sample.global_from_world, label_time))

    def render_frame_depth(self, scene: AccumulatedScene, views: FrameViews) -> Float32[np.ndarray, "c h w"]:
        """Return z-depth in metres, before the sky and the ego vehicle are masked."""
        actors = scene.build_actor_snapshot(views.label_time)
        depth = np.stack([render_depth(scene, actors, view, self.config.fill) for view in views.cameras])
        if self.instance_segmenter:
            images = self.load_frame(views.clip, views.frame).images[0].permute(0, 2, 3, 1).numpy()
            for camera_depth, image, view in zip(depth, images, views.cameras, strict=True):
                trim_actor_depth(camera_depth, image, view, actors, self.instance_segmenter)
        return depth

    def load_frame(self, clip: int, frame: int) -> DrivingSample:
        """Load one timestamp with images of twice `config.size`, so that its dense labels have that size."""
        height, width = self.config.size
        return self.source.load(clip, [int(frame)], (2 * height, 2 * width), ["semantics"])

    def _describe_origin(self) -> dict[str, object]:
        """The keys and values are stored in `labels.json`."""
        static_class_origin = "image masks" if self.masks else "nothing else"
        if self.lidar.point_classes:
            static_class_origin = "the points' labels"
        return {
            "dataset": self.source.protocol["dataset"],
            "depth": "accumulated LiDAR, filled between points" if self.config.fill else "accumulated LiDAR",
            "semantics": self.masks.origin if self.masks else "none",
            "occupancy": f"accumulated LiDAR, with classes from boxes and {static_class_origin}",
            "actors_cut_to_outlines": self.instance_segmenter is not None,
            "settings": {
                "size": self.config.size,
                "grid": serialise_grid(self.config.grid),
                "frames": self.config.frames,
                "fill": self.config.fill,
                "actor_scans": self.config.actor_scans,
            },
        }

    def _label_segment(
        self,
        scene: AccumulatedScene,
        clip: int,
        frames: Int64[np.ndarray, "frames"],
        drafts: LabelDirectory,
        is_ego: Bool[np.ndarray, "c h w"] | None,
    ) -> None:
        """Write depth and semantics for every frame, and then occupancy, whose classes are fused from all of them."""
        histogram = LabelHistogram(scene.static_surfels, self.classes)
        frame_views = [self.make_frame_views(clip, frame, scene) for frame in frames]
        for views in frame_views:
            key = self.get_label_key(clip, views.frame)
            if not self.directory.has_label(*key, "depth"):
                masks = drafts.read_semantics(*key) if self.masks else None
                self._write_image_labels(key, self.render_frame_depth(scene, views), masks, is_ego)
            if self.masks and self.config.grid and not self.lidar.point_classes:
                # From the stored files, so that a resumed job gives the same result.
                depth = self.directory.read_depth(*key)
                semantics = self.directory.read_semantics(*key)
                for index, view in enumerate(views.cameras):
                    histogram.add_view(view, depth[index], semantics[index])
        histogram.assign_labels()
        for views in frame_views:
            key = self.get_label_key(clip, views.frame)
            if self.config.grid and not self.directory.has_label(*key, "occupancy"):
                actors = scene.build_actor_snapshot(views.label_time)
                labels, velocities = label_occupancy(scene, actors, views.scene_from_vehicle, self.config.grid)
                self.directory.write_occupancy(*key, labels, velocities)

    def _write_draft_masks(self, clip: int, frames: Int64[np.ndarray, "frames"], drafts: LabelDirectory) -> None:
        for frame in frames:
            clip_name, time_us = self.get_label_key(clip, frame)
            if self.masks and not drafts.has_label(clip_name, time_us, "semantics"):
                masks = self.masks(self.load_frame(clip, frame), clip_name, self.source.camera_names)
                drafts.write_semantics(clip_name, time_us, masks)

    def _find_ego_pixels(
        self, clip: int, frames: Int64[np.ndarray, "frames"], drafts: LabelDirectory
    ) -> Bool[np.ndarray, "c h w"]:
        masks = []
        last_position = None
        for frame in frames[:: -(-len(frames) // _MAX_EGO_FRAME_COUNT)]:
            global_from_vehicle = self.source.load(clip, [int(frame)], _POSE_ONLY_IMAGE_SIZE, ()).global_from_world
            assert global_from_vehicle is not None
            position = global_from_vehicle[:3, 3]
            if last_position is None or (position - last_position).norm() > _MIN_EGO_BASELINE_M:
                masks.append(drafts.read_semantics(*self.get_label_key(clip, frame)))
                last_position = position
        return find_ego_pixels(np.stack(masks)) & (len(masks) >= _MIN_EGO_FRAME_COUNT)

    def _write_image_labels(
        self,
        key: tuple[str, int],
        depth: Float32[np.ndarray, "c h w"],
        masks: UInt8[np.ndarray, "c h w"] | None,
        is_ego: Bool[np.ndarray, "c h w"] | None,
    ) -> None:
        """`is_ego` is None for exact masks. Depth is written last, since it marks the frame as done."""
        if masks is not None:
            if is_ego is not None:
                masks = apply_ego_mask(masks, is_ego)
            is_sky_with_depth = (masks == SKY_CLASS) & (depth > 0)
            depth[is_sky_with_depth | (masks == EGO_CLASS)] = 0
            if is_ego is not None:  # a segmenter's sky contradicts a LiDAR return, so neither is trusted
                masks[is_sky_with_depth] = IGNORE_LABEL
            self.directory.write_semantics(*key, masks)
        self.directory.write_depth(*key, depth)


def _make_provenance(directory: LabelDirectory, inputs: dict[str, str | None]) -> Provenance:
    return Provenance.create({"cameras": directory.cameras, **directory.origin}, inputs)
