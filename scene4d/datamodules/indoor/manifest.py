"""What a format's reader knows about a recording before any image is decoded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from scene4d.io.indoor import ImuSamples
from scene4d.io.pose_convention import PoseConvention
from scene4d.utils.errors import UserError

MAX_IMAGE_SIDE = 8192  # pixels

Intrinsics = tuple[float, ...]
"""fx, fy, cx, cy in pixels, optionally followed by OpenCV's distortion coefficients."""


@dataclass(frozen=True)
class ReaderOptions:
    """The user's settings that a format's reader needs. `open_recording` describes them."""

    intrinsics: Intrinsics | None = None
    depth_intrinsics: Intrinsics | None = None
    topics: Mapping[str, str | None] = field(default_factory=dict)
    pose_convention: PoseConvention = field(default_factory=PoseConvention)


@dataclass(frozen=True)
class Calibration:
    """A colour camera. Integer coordinates are pixel centres."""

    intrinsics: Intrinsics
    size: tuple[int, int] | None = None  # the width and height that `intrinsics` are for; by default the images'
    is_fisheye: bool = False  # the coefficients are k1 to k4 of the equidistant (Kannala-Brandt) model


@dataclass
class FrameRecord:
    """One frame, with functions that decode its images."""

    source: str  # the file or message, for error messages
    name: str  # pairs the frame with files that other models saved
    time: float  # seconds, or the index if the recording has no clock
    read_colour: Callable[[], np.ndarray]  # RGB
    read_depth: Callable[[], np.ndarray] | None = None  # in the recording's units
    world_from_camera: np.ndarray | None = None  # converted by the options' `pose_convention`
    read_right: Callable[[], np.ndarray] | None = None  # RGB from `Manifest.right_camera`
    odometry_from_camera: np.ndarray | None = None
    calibration: Calibration | None = None  # replaces the manifest's for this frame, as with autofocus


@dataclass
class DepthCamera:
    """A depth sensor whose images are not registered to the colour camera."""

    intrinsics: Intrinsics
    colour_from_depth: np.ndarray = field(default_factory=lambda: np.eye(4))
    may_be_applied: bool = False  # whether exporters also write this calibration beside depth that they registered


@dataclass
class RightCamera:
    """The second camera of a stereo pair, whose images need not be rectified."""

    calibration: Calibration
    left_from_right: np.ndarray

    @classmethod
    def from_baseline(cls, calibration: Calibration, baseline: float) -> "RightCamera":
        """Return the camera of a rectified pair, `baseline` metres to the right."""
        left_from_right = np.eye(4)
        left_from_right[0, 3] = baseline
        return cls(calibration, left_from_right)


@dataclass
class Manifest:
    """A recording's frames and calibration."""

    layout: str  # the format's name in reports
    records: list[FrameRecord]
    calibration: Calibration | None = None
    depth_scale: float | None = None  # stored units per metre; by default 1000 for integers and 1 for floats
    depth_scale_source: Literal["layout", "file", "setting"] = "layout"  # "layout": only what is usual in the format
    depth_offset: int = 0  # the frames by which the depth was shifted against the colour
    stride: int = 1  # the stored frames from one record to the next
    depth_camera: DepthCamera | None = None
    right_camera: RightCamera | None = None
    imu: ImuSamples | None = None  # of the whole recording
    world_up: tuple[float, float, float] | None = None  # in the frame of the poses, if the format aligns it to gravity
    left_out: list[str] = field(default_factory=list)  # sentences on what is present but not used
    unused_topics: list[str] = field(default_factory=list)  # a bag's other topics of images
    pose_convention: PoseConvention = field(default_factory=PoseConvention)  # by which the poses were converted
    has_pose_quaternions: bool = False  # whether the poses were decoded from columns of quaternions in any order
    has_metric_poses: bool = True  # False for structure from motion, whose scale is arbitrary
    has_topics: bool = False  # whether `ReaderOptions.topics` applies
    is_colour_only: bool = False  # it has no depth by its nature, so it is mapped with mode=mono
    is_sequential: bool = False  # the frames come from one stream, which is fastest to read in order
    is_live: bool = False  # the stream can be read only once, and each record's time is set as it is read


def validate_image_size(width: int, height: int, source: object) -> None:
    if max(width, height) > MAX_IMAGE_SIDE:
        raise UserError(
            f"The images of {source} are {width}x{height}; the limit is {MAX_IMAGE_SIDE} pixels a side. "
            "Downscale them: no more than 1280 columns are used."
        )
