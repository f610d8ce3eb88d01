"""The sample type that every indoor recording yields."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32, Float64, UInt8

from scene4d.geometry.cameras import Camera


@dataclass
class StereoView:
    """The second image of a rectified pair. It shares the frame's camera, and a point's row is the same in both."""

    image: UInt8[np.ndarray, "height width 3"]  # RGB
    baseline: float  # metres along the frame's +x (right); the column here is u - fx * baseline / depth


@dataclass
class ImuSamples:
    """Raw inertial measurements in the IMU's own axes, biases included."""

    times: Float64[np.ndarray, " n"]  # ascending seconds, on the clock of `Frame.time`
    angular_velocity: Float64[np.ndarray, "n 3"]  # rad/s
    acceleration: Float64[np.ndarray, "n 3"]  # specific force in m/s^2: at rest it points up
    camera_from_imu: Float64[np.ndarray, "4 4"]


@dataclass
class Frame:
    """One colour image with its pinhole camera and, where the recording has them, depth, pose and labels."""

    index: int  # 0-based index in the recording
    time: float  # seconds, or the index if the recording has no clock
    image: UInt8[np.ndarray, "height width 3"]  # RGB
    camera: Camera
    depth: Float32[np.ndarray, "height width"] | None = None  # z-depth in metres, registered to `image`; 0 is missing
    world_from_camera: Float64[np.ndarray, "4 4"] | None = None  # the recording's pose: metres, OpenCV's axes
    labels: UInt8[np.ndarray, "height width"] | None = None  # ground-truth class indices; 255 is unlabelled
    name: str = ""  # the colour file's stem, which pairs the frame with files that other models saved
    stereo: StereoView | None = None
    odometry_from_camera: Float64[np.ndarray, "4 4"] | None = None  # a pose that drifts, as a prior for tracking
    # From the last sample at or before the previous frame to the first at or after this one. Frame 0 has those around
    # its own time.
    imu: ImuSamples | None = None
