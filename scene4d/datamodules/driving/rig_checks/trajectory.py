"""Checks of the poses against a vehicle's motion, and against the overlap of two LiDAR scans."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Float64
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.rig_checks.probes import ClipProbe, fit_ground_plane, read_subsampled_scan
from scene4d.geometry.se3 import transform_points
from scene4d.utils.errors import UserError

Poses = Float64[np.ndarray, "n 4 4"]

_MAX_SPEED = 100.0  # m/s
_MIN_DRIVING_SPEED = 5.0  # m/s; a faster vehicle is assumed neither to reverse nor to move sideways throughout
_MAX_IMPLAUSIBLE_FORWARD_RATIO = 0.7
_MIN_PLAUSIBLE_FORWARD_RATIO = 0.97
_MIN_VERTICAL_SPEED = 0.3  # m/s

_MIN_SCAN_BASELINE_M = 1.5
_MAX_SCAN_INTERVAL_US = 3_000_000
_MIN_OBSTACLE_HEIGHT_M = 0.3
_MAX_OBSTACLE_RANGE_M = 40.0
_MIN_OBSTACLE_POINT_COUNT = 200
_MAX_QUERY_POINT_COUNT = 2000
_OVERLAP_DISTANCE_M = 0.3
_MIN_OVERLAP_RATIO = 2.0  # of an alternative convention over the given one
_MIN_OVERLAP_MARGIN = 0.25


def _reread_quaternions_as_wxyz(poses: Poses) -> Poses:
    """Undo reading (qw, qx, qy, qz) as (qx, qy, qz, qw)."""
    corrected = poses.copy()
    quaternions = Rotation.from_matrix(poses[:, :3, :3]).as_quat()
    corrected[:, :3, :3] = Rotation.from_quat(np.roll(quaternions, -1, 1)).as_matrix()
    return corrected


_POSE_CONVENTIONS: dict[str, Callable[[Poses], Poses]] = {
    "the poses are inverted (they must be world_from_vehicle)": np.linalg.inv,
    "the quaternions are in the order qw qx qy qz (they must be qx qy qz qw)": _reread_quaternions_as_wxyz,
}


def validate_trajectory(probe: ClipProbe) -> None:
    """Raise a `UserError` if the poses have a wrong unit, direction, frame or quaternion order."""
    if not len(probe.pair_durations):
        return
    _validate_direction_of_motion(probe)
    if (speed := float(np.median(probe.compute_speeds()))) > _MAX_SPEED:
        raise UserError(
            f"The poses move at {speed:.4g} per second, which implies millimetres, centimetres or a wrong time_unit. "
            "Positions must be in metres."
        )
    _validate_scans_overlap(probe)


def _compute_local_velocity(probe: ClipProbe, convert: Callable[[Poses], Poses]) -> Float64[np.ndarray, "pairs 3"]:
    start_from_end = np.linalg.inv(convert(probe.start_poses)) @ convert(probe.end_poses)
    return start_from_end[:, :3, 3] / probe.pair_durations[:, None]


def _compute_axis_ratio(velocity: Float64[np.ndarray, "pairs 3"], axis: int) -> float:
    """Return the signed fraction of the distance that is travelled along a vehicle axis."""
    return float(velocity[:, axis].sum() / max(np.linalg.norm(velocity, axis=1).sum(), 1e-9))


def _validate_direction_of_motion(probe: ClipProbe) -> None:
    velocity = _compute_local_velocity(probe, lambda poses: poses)
    speed = np.median(np.linalg.norm(velocity, axis=1))
    forward_ratio = _compute_axis_ratio(velocity, 0)
    if forward_ratio > _MAX_IMPLAUSIBLE_FORWARD_RATIO and speed <= _MAX_SPEED:
        return
    if speed > _MIN_VERTICAL_SPEED and _compute_axis_ratio(velocity, 2) > _MIN_PLAUSIBLE_FORWARD_RATIO:
        raise UserError(
            "The poses move along their own z axis, as a camera's do. They must be world_from_vehicle, with the "
            "vehicle's axes forward, left and up: multiply world_from_camera by the inverse of vehicle_from_camera."
        )
    if speed < _MIN_DRIVING_SPEED:
        return
    causes = []
    for cause, convert in _POSE_CONVENTIONS.items():
        converted_velocity = _compute_local_velocity(probe, convert)
        is_forward = _compute_axis_ratio(converted_velocity, 0) > _MIN_PLAUSIBLE_FORWARD_RATIO
        if is_forward and np.median(converted_velocity[:, 0]) <= _MAX_SPEED:
            causes.append(cause)
    if causes:
        raise UserError(
            f"With the poses as given, the vehicle moves at {speed:.3g} m/s, and {forward_ratio:.0%} of that is "
            f"forward. It drives forward at a plausible speed if {', or if '.join(causes)}."
        )


def _validate_scans_overlap(probe: ClipProbe) -> None:
    """Refuse the given conventions only if another one registers two scans far better."""
    scans = _read_scan_pair(probe)
    if scans is None:
        return
    source_points, target_points = (_select_obstacle_points(scan) for scan in scans)
    if min(len(source_points), len(target_points)) < _MIN_OBSTACLE_POINT_COUNT:
        return
    source_points = source_points[:: -(-len(source_points) // _MAX_QUERY_POINT_COUNT)]
    tree = KDTree(target_points)
    poses = np.stack([scan.global_from_vehicle.double().numpy() for scan in scans])

    def compute_overlap(global_from_scan: Poses) -> float:
        points = transform_points(np.linalg.inv(global_from_scan[1]) @ global_from_scan[0], source_points)
        return float(np.isfinite(tree.query(points, distance_upper_bound=_OVERLAP_DISTANCE_M)[0]).mean())

    overlap = compute_overlap(poses)
    min_overlap = max(_MIN_OVERLAP_RATIO * overlap, overlap + _MIN_OVERLAP_MARGIN)
    if min_overlap > 1:
        return
    alternatives = {cause: convert(poses) for cause, convert in _POSE_CONVENTIONS.items()}
    for cause, corrected_from_vehicle in _list_lidar_corrections(probe, scans[0]).items():
        alternatives[cause] = poses @ corrected_from_vehicle
    overlaps = {cause: compute_overlap(alternative) for cause, alternative in alternatives.items()}
    best_overlap = max(overlaps.values())
    if best_overlap >= min_overlap:
        causes = [cause for cause, value in overlaps.items() if value >= 0.9 * best_overlap]
        raise UserError(
            f"With the poses and vehicle_from_lidar as given, {overlap:.0%} of a LiDAR scan overlaps a later one. "
            f"{best_overlap:.0%} does if {', or if '.join(causes)}."
        )


def _list_lidar_corrections(probe: ClipProbe, scan: Scan) -> dict[str, Float64[np.ndarray, "4 4"]]:
    """Return, by cause, the transform that corrects the points of a scan."""
    corrections = {}
    if probe.rig.vehicle_from_lidar is not None:
        lidar_from_vehicle = np.linalg.inv(probe.rig.vehicle_from_lidar.double().numpy())
        corrections["vehicle_from_lidar is inverted"] = lidar_from_vehicle @ lidar_from_vehicle
    origin = scan.origin.double().numpy()
    for degrees in (90, 180, -90):
        correction = np.eye(4)
        correction[:3, :3] = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
        correction[:3, 3] = origin - correction[:3, :3] @ origin
        corrections[f"vehicle_from_lidar lacks a yaw of {degrees} degrees"] = correction
    return corrections


def _read_scan_pair(probe: ClipProbe) -> tuple[Scan, Scan] | None:
    """Return two scans about `_MIN_SCAN_BASELINE_M` apart, from where the vehicle is fastest."""
    speeds = probe.compute_speeds()
    if speeds.max() * _MAX_SCAN_INTERVAL_US / 1e6 < _MIN_SCAN_BASELINE_M:
        return None
    times_us = probe.source.clips[probe.clip].times_us
    interval_us = 1e6 * _MIN_SCAN_BASELINE_M / speeds.max()
    start_us = min(times_us[probe.pair_start_frames[speeds.argmax()]], times_us[-1] - interval_us)
    first_frame = max(int(np.searchsorted(times_us, start_us, "right")) - 1, 0)
    second_frame = min(int(np.searchsorted(times_us, times_us[first_frame] + interval_us)), len(times_us) - 1)
    try:
        first_scan = read_subsampled_scan(probe.source, probe.clip, first_frame)
        second_scan = read_subsampled_scan(probe.source, probe.clip, second_frame)
    except UserError:  # a corrupt file is reported when it is loaded
        return None
    if first_scan is None or second_scan is None or first_scan.time_us == second_scan.time_us:
        return None
    return first_scan, second_scan


def _select_obstacle_points(scan: Scan) -> Float[np.ndarray, "n 3"]:
    """Drop the road, which overlaps under any planar motion, and distant points, which are sparse."""
    points = scan.points.numpy()
    origin = scan.origin.numpy()
    points = points[np.linalg.norm(points - origin, axis=1) < _MAX_OBSTACLE_RANGE_M]
    plane = fit_ground_plane(points, origin)
    return points if plane is None else points[plane.compute_heights(points) > _MIN_OBSTACLE_HEIGHT_M]
