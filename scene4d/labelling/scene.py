"""A segment of a drive as one static surfel cloud and the actors that move through it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Float64, UInt8
from scipy.spatial.transform import Rotation
from torch import Tensor

from scene4d.datamodules.driving.lidar import Scan
from scene4d.geometry.se3 import transform_points_float32
from scene4d.geometry.voxel_hash import compute_voxel_keys
from scene4d.io.driving import IGNORE_LABEL
from scene4d.labelling.classes import OccupancyClasses
from scene4d.labelling.elevation import ElevationProfile
from scene4d.labelling.surfels import Points, SurfelCloud, fit_surfels
from scene4d.labelling.tracks import BoxTrack, build_tracks, compute_sweep_delays, find_enclosing_boxes
from scene4d.labelling.visibility_filter import find_free_space_violations

_DOWNSAMPLING_VOXEL_M = 0.05  # one static point is kept per voxel
_GROUND_CLEARANCE_M = 0.15  # this close to a box's bottom, its object cannot be distinguished from the ground
_FINITE_DIFFERENCE_STEP_S = 0.02


@dataclass
class ActorSnapshot:
    """The moving objects' surfels, and all boxes, at one time in the scene's frame."""

    time: float
    surfels: SurfelCloud
    scene_from_boxes: Float64[np.ndarray, "b 4 4"]
    box_sizes: Float[np.ndarray, "b 3"]
    box_velocities: Float64[np.ndarray, "b 3"]  # zero for a static object

    def extrapolate_boxes(self, time: float) -> Float64[np.ndarray, "b 4 4"]:
        """Return `scene_from_boxes` at a camera's exposure time, a few hundredths of a second away."""
        poses = self.scene_from_boxes.copy()
        poses[:, :3, 3] += (time - self.time) * self.box_velocities
        return poses


class AccumulatedScene:
    """Merged scans. The scene's frame is the first scan's vehicle frame, and its times are seconds after that scan.

    Args:
        scans: In order of time.
        classes: Maps box labels to occupancy classes.
        elevation: Corrects the dataset's poses.
        actor_scan_count: The number of scans that are merged for each moving object.
    """

    def __init__(
        self, scans: Sequence[Scan], classes: OccupancyClasses, elevation: ElevationProfile, actor_scan_count: int = 10
    ) -> None:
        self.scans = scans
        self.classes = classes
        self.elevation = elevation
        self.actor_scan_count = actor_scan_count
        self.start_us = scans[0].time_us
        self._scene_from_global = np.linalg.inv(scans[0].global_from_vehicle.numpy())
        self.scan_times = [self.convert_time(scan.time_us) for scan in scans]
        self.scene_from_scans = [
            self.convert_pose(scan.global_from_vehicle, time) for scan, time in zip(scans, self.scan_times, strict=True)
        ]
        self.tracks = build_tracks(scans, self.scan_times, self.scene_from_scans)

        scan_points, scan_labels = zip(*map(self._split_scan, range(len(scans))), strict=True)
        points = np.concatenate(scan_points)
        labels = np.concatenate(scan_labels)
        order = np.argsort(labels == IGNORE_LABEL, kind="stable")  # so that a voxel keeps a point that has a class
        voxel_keys = compute_voxel_keys(points, _DOWNSAMPLING_VOXEL_M)
        indices = order[np.unique(voxel_keys[order], return_index=True)[1]]
        indices = indices[~find_free_space_violations(points[indices], scans, self.scene_from_scans)]
        self.static_surfels = fit_surfels(points[indices], labels[indices])

    def convert_time(self, time_us: int) -> float:
        """Convert from the dataset's clock to the scene's."""
        return (time_us - self.start_us) / 1e6

    def convert_pose(self, global_from_local: Float64[Tensor, "4 4"], time: float) -> Float64[np.ndarray, "4 4"]:
        """Return `scene_from_local` for a pose that the dataset recorded at `time`."""
        corrected_pose = self.elevation.correct_pose(global_from_local, self.start_us + 1e6 * time)
        return self._scene_from_global @ corrected_pose.numpy()

    def compute_vehicle_twist(self, time: float) -> Float64[np.ndarray, "2 3"]:
        """Return the linear and angular velocity in the vehicle frame, from the two scans around `time`."""
        if len(self.scan_times) == 1:
            return np.zeros((2, 3))
        end = min(max(int(np.searchsorted(self.scan_times, time)), 1), len(self.scan_times) - 1)
        start_from_end = np.linalg.inv(self.scene_from_scans[end - 1]) @ self.scene_from_scans[end]
        displacement = np.stack([start_from_end[:3, 3], Rotation.from_matrix(start_from_end[:3, :3]).as_rotvec()])
        return displacement / (self.scan_times[end] - self.scan_times[end - 1])

    def build_actor_snapshot(self, time: float) -> ActorSnapshot:
        """Merge each actor's points from the scans nearest to `time`, at the actor's pose at `time`."""
        tracks = [track for track in self.tracks if track.exists_at(time)]
        scene_from_boxes = _interpolate_box_poses(tracks, time)
        later_poses = _interpolate_box_poses(tracks, time + _FINITE_DIFFERENCE_STEP_S)
        earlier_poses = _interpolate_box_poses(tracks, time - _FINITE_DIFFERENCE_STEP_S)
        # The time derivative of a pose maps a box-frame point to its velocity.
        pose_derivatives = (later_poses - earlier_poses) / (2 * _FINITE_DIFFERENCE_STEP_S)
        pose_derivatives *= np.array([track.is_moving for track in tracks])[:, None, None]

        points = [np.zeros((0, 3), np.float32)]
        velocities = [np.zeros((0, 3), np.float32)]
        labels = [np.zeros(0, np.uint8)]
        for track, scene_from_box, pose_derivative in zip(tracks, scene_from_boxes, pose_derivatives, strict=True):
            nearest_scans = sorted(track.scan_points, key=lambda item: abs(item[0] - time))[: self.actor_scan_count]
            for _, box_points in nearest_scans:
                points.append(transform_points_float32(scene_from_box, box_points))
                velocities.append(transform_points_float32(pose_derivative, box_points))
                labels.append(np.full(len(box_points), self.classes.by_box_label[track.label]))
        surfels = fit_surfels(np.concatenate(points), np.concatenate(labels), np.concatenate(velocities))
        return ActorSnapshot(time, surfels, scene_from_boxes, _stack_box_sizes(tracks), pose_derivatives[:, :3, 3])

    def _split_scan(self, index: int) -> tuple[Points, UInt8[np.ndarray, "n"]]:
        """Add a scan's moving points to their tracks, and return the static points with their classes."""
        scan = self.scans[index]
        time = self.scan_times[index]
        scene_from_scan = self.scene_from_scans[index]
        points = transform_points_float32(scene_from_scan, scan.points.numpy())
        labels = np.full(len(points), IGNORE_LABEL, np.uint8) if scan.classes is None else scan.classes.numpy().copy()
        tracks = [track for track in self.tracks if track.exists_at(time)]
        delays = compute_sweep_delays(scan, np.linalg.inv(scene_from_scan) @ _interpolate_box_poses(tracks, time))
        scene_from_boxes = _interpolate_box_poses(tracks, time + delays)
        box_indices = find_enclosing_boxes(points, scene_from_boxes, _stack_box_sizes(tracks))
        (enclosed_indices,) = np.nonzero(box_indices >= 0)
        is_static = np.ones(len(points), bool)
        for box_index in np.unique(box_indices[enclosed_indices]):
            track = tracks[box_index]
            point_indices = enclosed_indices[box_indices[enclosed_indices] == box_index]
            box_points = transform_points_float32(np.linalg.inv(scene_from_boxes[box_index]), points[point_indices])
            is_above_ground = box_points[:, 2] > _GROUND_CLEARANCE_M - track.size[2] / 2
            if track.is_moving:
                is_static[point_indices] = False
                if is_above_ground.any():
                    track.scan_points.append((time, box_points[is_above_ground]))
            else:
                needs_label = is_above_ground & (labels[point_indices] == IGNORE_LABEL)
                labels[point_indices[needs_label]] = self.classes.by_box_label[track.label]
        return points[is_static], labels[is_static]


def _interpolate_box_poses(tracks: Sequence[BoxTrack], times: float | np.ndarray) -> Float64[np.ndarray, "b 4 4"]:
    """`times` is one time, or one per track."""
    track_times = times if isinstance(times, np.ndarray) else [times] * len(tracks)
    poses = [track.interpolate_pose(time) for track, time in zip(tracks, track_times, strict=True)]
    return np.array(poses).reshape(-1, 4, 4)


def _stack_box_sizes(tracks: Sequence[BoxTrack]) -> Float[np.ndarray, "b 3"]:
    return np.array([track.size for track in tracks]).reshape(-1, 3)
