"""Annotated boxes as poses over time, and the assignment of points to them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Float64, Int64

from scene4d.datamodules.driving.lidar import Scan
from scene4d.labelling.surfels import Points
from scene4d.utils.jit import jit

_BOX_PADDING_M = 0.25  # points this far outside a box still belong to its object
_MAX_EXTRAPOLATION_S = 0.3  # before a track's first box and after its last
# A static object stays within this distance of one position, for at least this duration.
_MAX_STATIC_DISPLACEMENT_M = 0.25
_MIN_STATIC_DURATION_S = 1.0
_AZIMUTH_POINT_STRIDE = 16


@dataclass
class BoxTrack:
    """One object's boxes, in the scene's frame and on its clock."""

    label: int  # box class
    size: Float[np.ndarray, "3"]
    times: Float64[np.ndarray, "k"]
    scene_from_box: Float64[np.ndarray, "k 4 4"]
    is_moving: bool
    scan_points: list[tuple[float, Points]] = field(default_factory=list)  # per scan: its time, and box-frame points

    def exists_at(self, time: float) -> bool:
        """Return whether the object is present. A static one always is."""
        return (
            not self.is_moving or self.times[0] - _MAX_EXTRAPOLATION_S <= time <= self.times[-1] + _MAX_EXTRAPOLATION_S
        )

    def interpolate_pose(self, time: float) -> Float64[np.ndarray, "4 4"]:
        """Return `scene_from_box` at `time`: the linear blend of two poses, projected onto SO(3) by SVD."""
        if len(self.times) == 1:
            return self.scene_from_box[0]
        time = min(max(time, self.times[0] - _MAX_EXTRAPOLATION_S), self.times[-1] + _MAX_EXTRAPOLATION_S)
        end = min(max(int(np.searchsorted(self.times, time)), 1), len(self.times) - 1)
        alpha = (time - self.times[end - 1]) / (self.times[end] - self.times[end - 1])
        pose = (1 - alpha) * self.scene_from_box[end - 1] + alpha * self.scene_from_box[end]
        u, _, v_transposed = np.linalg.svd(pose[:3, :3])
        pose[:3, :3] = u @ v_transposed
        return pose


def build_tracks(
    scans: Sequence[Scan], scan_times: Sequence[float], scene_from_scans: Sequence[np.ndarray]
) -> list[BoxTrack]:
    """Group the scans' boxes by track. A box's time is that at which the LiDAR swept it, in seconds."""
    observations = defaultdict(list)
    for scan_index, (scan, time, scene_from_scan) in enumerate(zip(scans, scan_times, scene_from_scans, strict=True)):
        if scan.boxes is None:
            continue
        boxes = scan.boxes[scan.boxes.valid]
        scan_from_boxes = boxes.compute_frame_from_box().double().numpy()
        sizes = boxes.size.numpy()
        delays = compute_sweep_delays(scan, scan_from_boxes)
        for index, (track_id, label) in enumerate(zip(boxes.track.tolist(), boxes.label.tolist(), strict=True)):
            key = track_id if track_id >= 0 else (scan_index, index)
            scene_from_box = scene_from_scan @ scan_from_boxes[index]
            observations[key].append((time + delays[index], scene_from_box, sizes[index], label))
    tracks = []
    for rows in observations.values():
        times, poses, sizes, labels = (np.array(column) for column in zip(*rows, strict=True))
        times, first_indices = np.unique(times, return_index=True)
        centres = poses[:, :2, 3]
        max_displacement = np.linalg.norm(centres - np.median(centres, 0), axis=1).max()
        is_moving = max_displacement > _MAX_STATIC_DISPLACEMENT_M or np.ptp(times) < _MIN_STATIC_DURATION_S
        tracks.append(BoxTrack(int(labels[0]), sizes.max(0), times, poses[first_indices], bool(is_moving)))
    return tracks


def compute_sweep_delays(scan: Scan, scan_from_boxes: Float[np.ndarray, "b 4 4"]) -> Float[np.ndarray, "b"]:
    """Return the seconds after `scan.time_us` at which the beams swept each box."""
    if scan.offsets is None or not len(scan.points):
        return np.zeros(len(scan_from_boxes))
    # The beams sweep by azimuth, so any point in a box's direction gives the time.
    rays = (scan.points[::_AZIMUTH_POINT_STRIDE] - scan.origin).numpy()
    directions = rays[:, :2] / (np.linalg.norm(rays[:, :2], axis=1, keepdims=True) + 1e-6)
    box_rays = scan_from_boxes[:, :3, 3] - scan.origin.numpy()
    return scan.offsets[::_AZIMUTH_POINT_STRIDE].numpy()[(box_rays[:, :2] @ directions.T).argmax(1)]


def find_enclosing_boxes(
    points: Points, frame_from_boxes: Float[np.ndarray, "b 4 4"], sizes: Float[np.ndarray, "b 3"]
) -> Int64[np.ndarray, "n"]:
    """Return the index of the padded box that each point lies deepest in, or -1."""
    half_sizes = sizes.astype(np.float64) / 2
    return _find_enclosing_boxes(np.ascontiguousarray(points), np.linalg.inv(frame_from_boxes), half_sizes)


@jit
def _find_enclosing_boxes(points: np.ndarray, boxes_from_frame: np.ndarray, half_sizes: np.ndarray) -> np.ndarray:
    box_indices = np.full(len(points), -1)
    for index in range(len(points)):
        x, y, z = points[index]
        min_distance = _BOX_PADDING_M
        for box in range(len(half_sizes)):
            distance = -np.inf  # the signed Chebyshev distance from the box's surface
            for axis in range(3):
                row = boxes_from_frame[box, axis]
                distance = max(distance, abs(row[0] * x + row[1] * y + row[2] * z + row[3]) - half_sizes[box, axis])
                if distance >= min_distance:
                    break
            if distance < min_distance:
                box_indices[index] = box
                min_distance = distance
    return box_indices
