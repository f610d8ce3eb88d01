"""Checks of LiDAR, depth and boxes against physical limits, the cameras and the road."""

import numpy as np
import torch

from scene4d.datamodules.driving.rig_checks.probes import ClipProbe, fit_ground_plane
from scene4d.geometry.se3 import transform_points
from scene4d.utils.errors import UserError

_MAX_MEDIAN_RANGE_M = 150.0
_MAX_MEDIAN_BOX_HEIGHT_M = 12.0
_MAX_MEDIAN_BOX_DISTANCE_M = 400.0
_MAX_DEPTH_RATIO = 1.6  # between depth maps and LiDAR, in either direction
_MIN_COMPARED_PIXEL_COUNT = 50
_MIN_VISIBLE_POINT_COUNT = 500  # of a scan that is expected to reach some image
_ROAD_TOLERANCE_M = 0.3
_MAX_CAMERA_DEPTH_BELOW_ROAD_M = 0.5
_MAX_BOX_DISTANCE_M = 25.0  # up to which the road plane is extrapolated
_MIN_BOX_COUNT = 2
_MIN_BOX_HEIGHT_M = 1.0
_MAX_SUNKEN_CENTRE_RATIO = 0.15  # height of a box's centre above the road, over its height; 0.5 if it stands on it


def validate_measurements(probe: ClipProbe) -> None:
    """Raise a `UserError` if the labels have a wrong unit or frame, or contradict the extrinsics."""
    _validate_lidar_range(probe)
    _validate_lidar_direction(probe)
    _validate_cameras_are_above_road(probe)
    _validate_lidar_is_in_images(probe)
    _validate_depth(probe)
    _validate_box_units(probe)
    _validate_boxes_stand_on_road(probe)


def _validate_lidar_range(probe: ClipProbe) -> None:
    ranges = [(frame.scan.points - frame.scan.origin).double().norm(dim=1) for frame in probe.frames if frame.scan]
    if ranges and not (median_range := float(torch.cat(ranges).median())) <= _MAX_MEDIAN_RANGE_M:
        raise UserError(
            f"The median range of the LiDAR points is {median_range:.4g}, which implies millimetres, centimetres or "
            "world coordinates. Points must be in metres in the LiDAR's frame, and float32 in a .bin file."
        )


def _validate_lidar_direction(probe: ClipProbe) -> None:
    """An inverted `vehicle_from_lidar` puts the road at minus twice the sensor's height; its inverse puts it at 0."""
    if probe.rig.vehicle_from_lidar is None:
        return
    vehicle_from_lidar = probe.rig.vehicle_from_lidar.double().numpy()
    lidar_from_vehicle = np.linalg.inv(vehicle_from_lidar)
    are_cameras_above_origin = bool((probe.rig.vehicle_from_camera[:, 2, 3] > 0).all())
    if not (are_cameras_above_origin and vehicle_from_lidar[2, 3] < 0 < lidar_from_vehicle[2, 3]):
        return
    road_heights = []
    inverse_road_heights = []
    for frame in probe.frames:
        if frame.scan is None or frame.ground_plane is None:
            continue
        points = transform_points(lidar_from_vehicle @ lidar_from_vehicle, frame.scan.points.numpy())
        if inverse_plane := fit_ground_plane(points, lidar_from_vehicle[:3, 3]):
            road_heights.append(frame.ground_plane.offset)
            inverse_road_heights.append(inverse_plane.offset)
    if not road_heights:
        return
    road_height = np.median(road_heights)
    inverse_road_height = np.median(inverse_road_heights)
    if abs(inverse_road_height) < min(_ROAD_TOLERANCE_M, abs(road_height) / 4):
        raise UserError(
            f"vehicle_from_lidar is inverted. As given, it puts the road at z = {road_height:.2f} m; its inverse puts "
            f"it at z = {inverse_road_height:.2f} m. Give the matrix that maps LiDAR coordinates to vehicle "
            "coordinates, not lidar_from_vehicle."
        )


def _validate_cameras_are_above_road(probe: ClipProbe) -> None:
    heights = probe.compute_camera_heights()
    if heights is None:
        return
    for name, height in zip(probe.camera_names, heights.max(0), strict=True):
        if height < -_MAX_CAMERA_DEPTH_BELOW_ROAD_M:
            raise UserError(
                f"Camera {name} is {-height:.2f} m below the road that the LiDAR measures. vehicle_from_camera and "
                "vehicle_from_lidar must map into one vehicle frame, with z up; check both for an inverse or a sign."
            )


def _validate_lidar_is_in_images(probe: ClipProbe) -> None:
    point_count = sum(len(frame.scan.points) for frame in probe.frames if frame.scan)
    depth_maps = [depth for frame in probe.frames for depth in (frame.lidar_depth, frame.depth) if depth is not None]
    if point_count >= _MIN_VISIBLE_POINT_COUNT and not any(depth.any() for depth in depth_maps):
        raise UserError(
            f"None of {point_count} LiDAR points falls in any image. Check the rotations of vehicle_from_lidar and "
            "vehicle_from_camera: the vehicle's axes are forward, left and up, and a camera's right, down and forward."
        )


def _validate_depth(probe: ClipProbe) -> None:
    ratios = []
    for frame in probe.frames:
        if frame.depth is not None and frame.lidar_depth is not None:
            # Where a camera has no depth map of its own, `depth` is the projected scan.
            has_both = (frame.depth > 0) & (frame.lidar_depth > 0) & (frame.depth != frame.lidar_depth)
            ratios.append(frame.depth[has_both] / frame.lidar_depth[has_both])
    if sum(map(len, ratios)) >= _MIN_COMPARED_PIXEL_COUNT:
        ratio = float(torch.cat(ratios).median())
        if not 1 / _MAX_DEPTH_RATIO <= ratio <= _MAX_DEPTH_RATIO:
            raise UserError(
                f"The depth maps are {ratio:.3g} times the LiDAR's depth. They must be z-depth in metres, "
                "not millimetres, disparity or relative depth."
            )
    for frame in probe.frames:
        for name, depth in zip(probe.camera_names, () if frame.depth is None else frame.depth, strict=False):
            # The lower quartile, because sky may be stored as a large finite depth.
            if depth.any() and (quartile := float(depth[depth > 0].quantile(0.25))) > 3 * _MAX_MEDIAN_RANGE_M:
                raise UserError(
                    f"Three quarters of the depth of camera {name} exceed {quartile:.4g}, which implies millimetres, "
                    "centimetres or the 1/256 m of a 16-bit PNG. Depth must be in metres."
                )


def _validate_box_units(probe: ClipProbe) -> None:
    frame_boxes = [frame.boxes for frame in probe.frames if frame.boxes is not None and len(frame.boxes.label)]
    if not frame_boxes:
        return
    median_height = float(torch.cat([boxes.size[:, 2] for boxes in frame_boxes]).median())
    if median_height > _MAX_MEDIAN_BOX_HEIGHT_M:
        raise UserError(
            f"The median height of the boxes is {median_height:.4g}, which implies millimetres or centimetres. "
            "Box centres and sizes must be in metres."
        )
    median_distance = float(torch.cat([boxes.centre.norm(dim=1) for boxes in frame_boxes]).median())
    if median_distance > _MAX_MEDIAN_BOX_DISTANCE_M:
        raise UserError(
            f"The median distance of the boxes is {median_distance:.4g}, which implies world coordinates or "
            "millimetres. Box centres must be in metres, in the vehicle frame of their own time."
        )


def _validate_boxes_stand_on_road(probe: ClipProbe) -> None:
    """Boxes may float, as traffic lights do, but not sink."""
    centre_heights = []
    box_heights = []
    for frame in probe.frames:
        if frame.boxes is not None and frame.ground_plane is not None:
            is_near = frame.boxes.centre[:, :2].norm(dim=1) < _MAX_BOX_DISTANCE_M
            boxes = frame.boxes[is_near & (frame.boxes.size[:, 2] > _MIN_BOX_HEIGHT_M)]
            centre_heights += frame.ground_plane.compute_heights(boxes.centre.numpy()).tolist()
            box_heights += boxes.size[:, 2].tolist()
    if len(box_heights) < _MIN_BOX_COUNT:
        return
    # The upper quartile, because some boxes lie beyond a crest or on a lower road.
    if np.quantile(np.divide(centre_heights, box_heights), 0.75) < _MAX_SUNKEN_CENTRE_RATIO:
        raise UserError(
            f"The boxes are sunk into the road that the LiDAR measures: their centres are a median of "
            f"{np.median(centre_heights):.2f} m above it, at a height of {np.median(box_heights):.2f} m. "
            "z must be the box's centre, not its bottom, in the vehicle frame and not the LiDAR's or a camera's."
        )
