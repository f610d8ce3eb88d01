"""Checks of the intrinsics and extrinsics that need no data."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float32, Float64
from torch import Tensor

from scene4d.datamodules.driving.recorded import Rig
from scene4d.geometry.cameras import Camera
from scene4d.utils.errors import UserError

_MIN_FOCAL_LENGTH_WIDTHS = 0.05  # a 170 degree pinhole; a 360 degree f-theta lens has 0.16
_MAX_NORMALISED_COORDINATE = 1.0
_MIN_SCALED_CENTRE_OFFSET = 0.15  # of the principal point from the image centre, as a fraction of the size
_MAX_SCALED_CENTRE_MISMATCH = 0.03
_MAX_SENSOR_DISTANCE_M = 40.0
_MAX_READOUT_S = 0.5
_MAX_ROLL_SINE = 0.35
_MIN_VERTICAL_COSINE = 0.5
_HEIGHT_TOLERANCE_M = 0.05

# Columns: the right, down and forward axes of the image, in a camera frame with forward, left and up axes.
_BODY_FROM_OPENCV = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_OPENGL_FROM_OPENCV = np.diag([1.0, -1, -1])


def validate_calibration(rig: Rig, camera_names: Sequence[str], readout: Float32[Tensor, "c 2"]) -> None:
    """Raise a `UserError` for a wrong unit, direction or axis convention. `readout` is in seconds."""
    for name, camera, camera_readout in zip(camera_names, rig.cameras, readout, strict=True):
        _validate_intrinsics(name, camera)
        if camera_readout.abs().max() > _MAX_READOUT_S:
            raise UserError(f"readout of camera {name} is {camera_readout.tolist()}, but it must be in seconds.")
    vehicle_from_camera = rig.vehicle_from_camera.double().numpy()
    for name, pose in zip(camera_names, vehicle_from_camera, strict=True):
        _validate_translation(f"vehicle_from_camera of camera {name}", pose)
    if rig.vehicle_from_lidar is not None:
        _validate_translation("vehicle_from_lidar", rig.vehicle_from_lidar.numpy())
    _validate_camera_axes(vehicle_from_camera)
    _validate_extrinsics_direction(vehicle_from_camera, camera_names)


def _validate_intrinsics(name: str, camera: Camera) -> None:
    fx, fy, cx, cy = camera.intrinsics.tolist()
    width = camera.width
    height = camera.height
    subject = f"intrinsics of camera {name} are [{fx:g}, {fy:g}, {cx:g}, {cy:g}] for size [{width}, {height}]"
    is_focal_length_short = min(fx, fy) < _MIN_FOCAL_LENGTH_WIDTHS * min(width, height)
    is_centre_normalised = max(abs(cx), abs(cy)) <= _MAX_NORMALISED_COORDINATE < min(width, height) / 8
    if is_centre_normalised and min(cx, cy) > 0 and max(fx, fy) < min(width, height) / 4:
        raise UserError(
            f"{subject}: they are normalised by the image size. In pixels they are "
            f"[{fx * width:g}, {fy * height:g}, {cx * width - 0.5:g}, {cy * height - 0.5:g}]."
        )
    if is_focal_length_short:
        raise UserError(f"{subject}: fx and fy must be in pixels. Divide a focal length in mm by the pixel size in mm.")
    if is_centre_normalised:
        raise UserError(f"{subject}: cx and cy must be in pixels from the image's top left corner.")
    # A crop moves the principal point by unrelated amounts on the two axes; a resize scales both alike.
    relative_x = (cx + 0.5) / width
    relative_y = (cy + 0.5) / height
    is_scaled = abs(relative_x - relative_y) < _MAX_SCALED_CENTRE_MISMATCH * max(relative_x, 0.5)
    if is_scaled and abs(relative_x - 0.5) > _MIN_SCALED_CENTRE_OFFSET:
        raise UserError(
            f"{subject}: the principal point fits a size of about [{2 * cx + 1:.0f}, {2 * cy + 1:.0f}]. "
            "Give the size at which the camera was calibrated."
        )


def _validate_translation(subject: str, pose: Float64[np.ndarray, "4 4"]) -> None:
    if np.linalg.norm(pose[:3, 3]) > _MAX_SENSOR_DISTANCE_M:
        translation = ", ".join(f"{value:g}" for value in pose[:3, 3])
        raise UserError(
            f"{subject} has the translation [{translation}], which implies millimetres or centimetres. "
            "Lengths must be in metres."
        )


def _find_upright_cameras(rotations: Float64[np.ndarray, "c 3 3"]) -> Bool[np.ndarray, "c"]:
    """Return whether each image's rows are about level and its y axis points down, given `vehicle_from_camera`."""
    return (np.abs(rotations[:, 2, 0]) < _MAX_ROLL_SINE) & (rotations[:, 2, 1] < -_MIN_VERTICAL_COSINE)


def _validate_camera_axes(vehicle_from_camera: Float64[np.ndarray, "c 4 4"]) -> None:
    """One camera may be mounted in any orientation; these cases need all of them to be implausible."""
    rotations = vehicle_from_camera[:, :3, :3]
    required_axes = "A camera's axes must be right, down and forward"
    if _find_upright_cameras(rotations @ _BODY_FROM_OPENCV).all():
        raise UserError(
            "With vehicle_from_camera as given, every camera looks at the sky. It fits camera axes that are forward, "
            f"left and up (a ROS camera_link). {required_axes}: multiply it from the right by "
            "[[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]]."
        )
    if not _find_upright_cameras(rotations @ _OPENGL_FROM_OPENCV).all():
        return
    if (vehicle_from_camera[:, 2, 3] < -_HEIGHT_TOLERANCE_M).all():
        raise UserError(
            "With vehicle_from_camera as given, every camera is upside down and below the road. It fits a vehicle "
            "frame whose z axis points down. The vehicle's axes must be forward, left and up."
        )
    if rotations[0, 0, 2] < -_MIN_VERTICAL_COSINE:
        raise UserError(
            "With vehicle_from_camera as given, every camera is upside down and the reference camera looks backwards. "
            f"It fits OpenGL's camera axes. {required_axes}: negate its second and third columns."
        )


def _validate_extrinsics_direction(vehicle_from_camera: Float64[np.ndarray, "c 4 4"], names: Sequence[str]) -> None:
    """The inverse of an upright camera's extrinsics looks along the vehicle's -y axis, and is rolled by its yaw."""
    inverses = np.linalg.inv(vehicle_from_camera)
    heights = vehicle_from_camera[:, 2, 3]
    inverse_heights = inverses[:, 2, 3]
    is_upright = _find_upright_cameras(vehicle_from_camera[:, :3, :3])
    is_inverse_upright = _find_upright_cameras(inverses[:, :3, :3])
    # A camera that is truly rolled and looks to the right has a lower inverse.
    is_inverted = is_inverse_upright & ~is_upright & (inverse_heights >= heights - _HEIGHT_TOLERANCE_M)
    if is_inverted.any():
        index = int(is_inverted.argmax())
        raise UserError(
            f"vehicle_from_camera of camera {names[index]} is inverted. As given, the camera lies on its side or "
            f"upside down at z = {heights[index]:.2f} m; its inverse is upright at z = {inverse_heights[index]:.2f} m. "
            "Give the matrix that maps camera coordinates to vehicle coordinates, not camera_from_vehicle."
        )
