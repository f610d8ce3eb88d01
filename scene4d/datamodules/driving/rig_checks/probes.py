"""The few frames of a clip that the rig checks read, and the road plane in their scans."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Float32, Float64
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.recorded import RecordedSource, Rig
from scene4d.datamodules.driving.source import select_evenly_spaced
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.voxel_hash import compute_voxel_keys
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_PROBE_FRAME_COUNT = 3
_POSE_PAIR_COUNT = 12
_DEPTH_SIZE = (48, 64)
_MAX_POINT_COUNT = 40_000

_GROUND_RANGE_M = 20.0
_GROUND_CELL_M = 1.0
_GROUND_INLIER_DISTANCE_M = 0.1
_MIN_GROUND_INLIER_COUNT = 30
_MIN_GROUND_INLIER_RATIO = 0.3
_MAX_GROUND_SLOPE = 0.25
_RANSAC_ITERATIONS = 64


@dataclass(frozen=True)
class GroundPlane:
    """z = slope_x * x + slope_y * y + offset, in the vehicle frame."""

    slope_x: float
    slope_y: float
    offset: float

    def compute_heights(self, points: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
        """Return each point's height above the plane."""
        return points[..., 2] - (self.slope_x * points[..., 0] + self.slope_y * points[..., 1] + self.offset)


@dataclass
class FrameProbe:
    """One frame's labels. A label that the frame lacks is None."""

    scan: Scan | None
    lidar_depth: Float32[Tensor, "c h w"] | None  # `scan` projected into the cameras
    depth: Float32[Tensor, "c h w"] | None  # what training would read
    boxes: Boxes | None

    @cached_property
    def ground_plane(self) -> GroundPlane | None:
        """The road in `scan`, if it shows one."""
        return None if self.scan is None else fit_ground_plane(self.scan.points.numpy(), self.scan.origin.numpy())


@dataclass
class ClipProbe:
    """A clip's calibration, evenly spaced frames, and evenly spaced pairs of consecutive poses."""

    source: RecordedSource
    clip: int
    rig: Rig
    frames: list[FrameProbe]
    start_poses: Float64[np.ndarray, "pairs 4 4"]  # global_from_vehicle
    end_poses: Float64[np.ndarray, "pairs 4 4"]
    pair_start_frames: list[int]
    pair_durations: Float64[np.ndarray, "pairs"]  # seconds

    @property
    def camera_names(self) -> tuple[str, ...]:
        return self.source.get_camera_names(self.clip)

    def compute_speeds(self) -> Float64[np.ndarray, "pairs"]:
        """Return the vehicle's speed over each pose pair, in metres per second."""
        return np.linalg.norm(self.end_poses[:, :3, 3] - self.start_poses[:, :3, 3], axis=1) / self.pair_durations

    def compute_camera_heights(self) -> Float64[np.ndarray, "planes c"] | None:
        """Return the cameras' heights above the road in each frame that shows it, or None if none does."""
        positions = self.rig.vehicle_from_camera[:, :3, 3].numpy()
        heights = [frame.ground_plane.compute_heights(positions) for frame in self.frames if frame.ground_plane]
        return np.array(heights) if heights else None

    def compute_median_depth(self) -> float | None:
        """Return the median of the depth labels, or None if there are none."""
        values = [frame.depth[frame.depth > 0] for frame in self.frames if frame.depth is not None]
        return float(torch.cat(values).median()) if sum(map(len, values)) else None


def read_clip_probe(source: RecordedSource, clip: int) -> ClipProbe:
    """Read the labels of a few keyframes. No image is decoded, and a frame with a corrupt file is skipped."""
    clip_info = source.clips[clip]
    keyframes = np.flatnonzero(clip_info.is_keyframe)
    frame_probes = []
    for frame in keyframes[select_evenly_spaced(len(keyframes), _PROBE_FRAME_COUNT)].tolist():
        try:
            frame_probes.append(_read_frame_probe(source, clip, frame))
        except UserError as error:
            logger.warning("The rig checks skip frame %d of %s: %s", frame, clip_info.name, error)

    start_frames = []
    start_poses = []
    end_poses = []
    durations = []
    for frame in select_evenly_spaced(len(clip_info.times_us) - 1, _POSE_PAIR_COUNT):
        start = source.frame(clip, frame)
        end = source.frame(clip, frame + 1)
        if start.global_from_vehicle is None or end.global_from_vehicle is None or end.label_us <= start.label_us:
            continue
        start_frames.append(frame)
        start_poses.append(start.global_from_vehicle.numpy())
        end_poses.append(end.global_from_vehicle.numpy())
        durations.append((end.label_us - start.label_us) / 1e6)
    return ClipProbe(
        source=source,
        clip=clip,
        rig=source.rig(clip),
        frames=frame_probes,
        start_poses=np.array(start_poses, np.float64).reshape(-1, 4, 4),
        end_poses=np.array(end_poses, np.float64).reshape(-1, 4, 4),
        pair_start_frames=start_frames,
        pair_durations=np.array(durations),
    )


def read_subsampled_scan(source: RecordedSource, clip: int, frame: int) -> Scan | None:
    """Return a random subset of a frame's scan, or None if it has no points."""
    scan = source.frame_scan(clip, frame) if "depth" in source.offers else None
    if scan is None or not len(scan.points):
        return None
    points = scan.points
    if len(points) > _MAX_POINT_COUNT:  # a fixed stride could alias with the beam order
        points = points[np.random.default_rng(0).choice(len(points), _MAX_POINT_COUNT, replace=False)]
    return scan.replace(points=points, offsets=None, classes=None)


def fit_ground_plane(points: Float[np.ndarray, "n 3"], origin: Float[np.ndarray, "3"]) -> GroundPlane | None:
    """Fit the road by RANSAC to the lowest point of each cell around the sensor at `origin`.

    Returns:
        A near-horizontal plane below `origin`, or None if too few cells lie on one.
    """
    points = points[np.linalg.norm(points[:, :2] - origin[:2], axis=1) < _GROUND_RANGE_M].astype(np.float64)
    points = points[points[:, 2].argsort()]
    lowest_points = points[np.unique(compute_voxel_keys(points[:, :2], _GROUND_CELL_M), return_index=True)[1]]
    if len(lowest_points) < _MIN_GROUND_INLIER_COUNT:
        return None
    design = np.c_[lowest_points[:, :2], np.ones(len(lowest_points))]
    samples = np.random.default_rng(0).integers(len(lowest_points), size=(_RANSAC_ITERATIONS, 3))
    candidates = (np.linalg.pinv(design[samples]) @ lowest_points[samples, 2, None])[..., 0]
    is_level = np.linalg.norm(candidates[:, :2], axis=1) < _MAX_GROUND_SLOPE
    is_below_sensor = candidates @ [origin[0], origin[1], 1] < origin[2] - _GROUND_INLIER_DISTANCE_M
    inlier_masks = np.abs(candidates @ design.T - lowest_points[:, 2]) < _GROUND_INLIER_DISTANCE_M
    inlier_masks &= (is_level & is_below_sensor)[:, None]
    inlier_mask = inlier_masks[inlier_masks.sum(1).argmax()]
    if inlier_mask.sum() < max(_MIN_GROUND_INLIER_COUNT, _MIN_GROUND_INLIER_RATIO * len(lowest_points)):
        return None
    coefficients = np.linalg.lstsq(design[inlier_mask], lowest_points[inlier_mask, 2], rcond=None)[0]
    return GroundPlane(*coefficients.tolist())


def _read_frame_probe(source: RecordedSource, clip: int, frame: int) -> FrameProbe:
    scan = read_subsampled_scan(source, clip, frame)
    lidar_depth = None if scan is None else source.project_scan(clip, frame, scan, _DEPTH_SIZE)
    depth = lidar_depth
    if "depth" in source.offers and type(source).depth is not RecordedSource.depth:
        depth = source.depth(clip, frame, _DEPTH_SIZE)
    boxes = source.boxes(clip, frame) if "boxes" in source.offers else None
    if scan is not None and scan.boxes is not None:
        boxes = scan.boxes  # also those outside the images
    return FrameProbe(scan, lidar_depth, depth, None if boxes is None else boxes[boxes.valid])
