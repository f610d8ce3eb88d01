"""The conventions in which recordings store camera poses, and the conversion to scene4d's own."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Float64
from scipy.spatial.transform import Rotation

from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import validate_data

# The rotation body_from_camera for each set of axes. Its columns are OpenCV's x (right), y (down) and z (forward).
BODY_FROM_CAMERA_ROTATIONS = {
    "opencv": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "opengl": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),  # x right, y up, z backward
    "ros": ((0, 0, 1), (-1, 0, 0), (0, -1, 0)),  # x forward, y left, z up (REP 103)
    "ned": ((0, 0, 1), (1, 0, 0), (0, 1, 0)),  # x forward, y right, z down
    "pytorch3d": ((-1, 0, 0), (0, -1, 0), (0, 0, 1)),  # x left, y up, z forward
    "unity": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),  # left-handed (x right, y up, z forward): OpenCV's with y mirrored
}
DIRECTIONS = ("world_from_camera", "camera_from_world")
METRES_PER_UNIT = {"m": 1.0, "dm": 0.1, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "in": 0.0254}
QUATERNION_ORDERS = ("xyzw", "wxyz")
_MIRROR_Y = np.diag([1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class PoseConvention:
    """How to interpret stored poses. The defaults are scene4d's convention, which needs no conversion.

    Attributes:
        axes: The axes of the body whose poses are stored; a key of `BODY_FROM_CAMERA_ROTATIONS`.
        direction: Whether a stored pose maps the body to the world or the world to the body.
        units: The unit of the stored translations: a key of `METRES_PER_UNIT`, or metres per unit.
        quaternion_order: The order of stored quaternions. None takes the file's header, or else xyzw.
        mount: The camera's pose on the body, as (x, y, z) in metres or (x, y, z, qx, qy, qz, qw). It is given in
            `axes`, so that the identity is a camera that looks along the body's forward axis.
        time_offset: Added to the time of each pose; in seconds, or in frames if the recording has no clock.
    """

    axes: str = "opencv"
    direction: str = "world_from_camera"
    units: str | float = "m"
    quaternion_order: str | None = None
    mount: Sequence[float] | None = None
    time_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.axes not in BODY_FROM_CAMERA_ROTATIONS:
            raise make_unknown_choice_error("poses.axes", self.axes, BODY_FROM_CAMERA_ROTATIONS)
        if self.direction not in DIRECTIONS:
            raise make_unknown_choice_error("poses.direction", self.direction, DIRECTIONS)
        if self.quaternion_order not in (None, *QUATERNION_ORDERS):
            raise make_unknown_choice_error("poses.quaternion_order", self.quaternion_order, QUATERNION_ORDERS)
        if isinstance(self.units, str):
            if self.units not in METRES_PER_UNIT:
                raise make_unknown_choice_error("poses.units", self.units, METRES_PER_UNIT)
        elif not 0 < self.units < math.inf:
            raise UserError(f"poses.units must be a unit's name or metres per unit (> 0), got {self.units!r}.")
        if not math.isfinite(self.time_offset):
            raise UserError(f"poses.time_offset must be finite, got {self.time_offset!r}.")
        if self.mount is not None:
            object.__setattr__(self, "mount", _validate_mount(self.mount))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "PoseConvention":
        """Build it from the `poses` keys of a config, in which None stands for the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in settings:
            if name not in names:
                raise make_unknown_choice_error("key under poses", name, names)
        return validate_data(
            cls, {name: value for name, value in settings.items() if value is not None}, prefix="poses"
        )

    @property
    def metres_per_unit(self) -> float:
        return METRES_PER_UNIT[self.units] if isinstance(self.units, str) else float(self.units)

    def convert_poses(self, stored_poses: Float[np.ndarray, "n 4 4"]) -> Float64[np.ndarray, "n 4 4"]:
        """Convert stored poses to `world_from_camera` in metres with OpenCV's axes.

        `quaternion_order` and `time_offset` are applied by the reader that decodes the poses.
        """
        poses: np.ndarray = np.array(stored_poses, np.float64).reshape(-1, 4, 4)
        poses[:, :3, 3] *= self.metres_per_unit
        if self.direction == "camera_from_world":
            poses = np.linalg.inv(poses)
        if self.mount is not None:
            poses = poses @ self._make_mount_matrix()
        if self.axes == "unity":
            poses = _MIRROR_Y @ poses @ _MIRROR_Y
        poses[:, :3, :3] = poses[:, :3, :3] @ np.array(BODY_FROM_CAMERA_ROTATIONS[self.axes])
        return poses

    def restore_poses(self, world_from_camera: Float[np.ndarray, "n 4 4"]) -> Float64[np.ndarray, "n 4 4"]:
        """Invert `convert_poses`: return the poses as a file in this convention stores them."""
        poses: np.ndarray = np.array(world_from_camera, np.float64).reshape(-1, 4, 4)
        poses[:, :3, :3] = poses[:, :3, :3] @ np.transpose(BODY_FROM_CAMERA_ROTATIONS[self.axes])
        if self.axes == "unity":
            poses = _MIRROR_Y @ poses @ _MIRROR_Y
        if self.mount is not None:
            poses = poses @ np.linalg.inv(self._make_mount_matrix())
        if self.direction == "camera_from_world":
            poses = np.linalg.inv(poses)
        poses[:, :3, 3] /= self.metres_per_unit
        return poses

    def format_overrides(self, baseline: "PoseConvention | None" = None) -> list[str]:
        """Return the command-line overrides that turn `baseline` (by default, the defaults) into this convention."""
        baseline = baseline or PoseConvention()
        overrides = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != getattr(baseline, field.name):
                overrides.append(f"poses.{field.name}={_format_value(value)}")
        return overrides

    def _make_mount_matrix(self) -> Float64[np.ndarray, "4 4"]:
        assert self.mount is not None
        body_from_camera = np.eye(4)
        body_from_camera[:3, 3] = self.mount[:3]
        if len(self.mount) == 7:
            body_from_camera[:3, :3] = Rotation.from_quat(self.mount[3:]).as_matrix()
        return body_from_camera


def _validate_mount(mount: Sequence[float]) -> tuple[float, ...]:
    values = tuple(float(value) for value in mount)
    if len(values) not in (3, 7) or not np.isfinite(values).all():
        raise UserError(f"poses.mount must be [x,y,z] or [x,y,z,qx,qy,qz,qw], got {list(mount)}.")
    if len(values) == 7 and abs(math.hypot(*values[3:]) - 1) > 0.02:
        raise UserError(f"The last four values of poses.mount must be a unit quaternion, got {list(values[3:])}.")
    return values


def _format_value(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, tuple):
        return "[" + ",".join(_format_value(item) for item in value) + "]"
    return f"{value + 0.0:g}" if isinstance(value, float) else str(value)
