"""The reader of `scene4d predict input=`."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float64, Int64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.dashcam.self_calibration import LensEstimate, estimate_lens
from scene4d.datamodules.driving.dashcam.tracks import track_segments
from scene4d.datamodules.driving.index_cache import load_or_build_index
from scene4d.datamodules.driving.pixels import resize_image
from scene4d.datamodules.driving.recorded import Frame, RecordedSource, Rig
from scene4d.datamodules.driving.source import Clip
from scene4d.datamodules.indoor.formats.directories import COLOUR_SUFFIXES, list_names, parse_frame_number
from scene4d.datamodules.indoor.formats.video import list_video_frames
from scene4d.datamodules.indoor.images import read_colour
from scene4d.geometry.cameras import Camera
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_DEFAULT_FRAME_RATE = 10.0  # Hz, of images whose names give no times
_LAST_NUMBER = re.compile(r"(\d+(?:\.\d+)?)\D*$")
_CLOCK_RANGE_S = (10**8, 4 * 10**9)  # of a number that is taken as a Unix or GPS time
_MAX_RELIABLE_STD = 0.1  # relative, of the focal length
_MIN_DIRECTION_COUNT = 3
_MAX_DIRECTION_SPREAD = math.radians(5)
_MAX_MOUNTING_ANGLE = math.radians(25)


class Dashcam(RecordedSource):
    """One forward camera without a calibration, poses or labels, as one clip.

    Args:
        root: A video, a directory of images, or one image.
        camera_height: Above the road, in metres. The vehicle frame's origin is on the road below the camera.
        field_of_view: Horizontal, of a pinhole camera, in degrees. None estimates the lens from the motion.
        frame_rate: Frames per second. None takes a video's own times, the times in the images' names, or else 10.
        split: Only names the clip's split in the protocol.
    """

    camera_names = ("front",)
    spec = LabelSpec()

    def __init__(
        self,
        root: str | Path,
        camera_height: float = 1.4,
        field_of_view: float | None = None,
        frame_rate: float | None = None,
        split: str = "all",
    ) -> None:
        self.root = Path(root).expanduser().resolve()
        self.protocol = {"dataset": "dashcam", "split": split, "camera_height_m": camera_height}
        times_us = self._list_frames()
        if times_us is None and frame_rate is None and len(self._readers) > 1:
            self.protocol["times"] = f"{_DEFAULT_FRAME_RATE:g} Hz assumed"
            logger.warning("The images' names give no times, so %s. input_fps= sets the rate.", self.protocol["times"])
        if times_us is None or frame_rate is not None:
            times_us = np.round(np.arange(len(self._readers)) * 1e6 / (frame_rate or _DEFAULT_FRAME_RATE)).astype(
                np.int64
            )
        name = self.root.name if self.root.is_dir() else self.root.stem
        self.clips = [Clip(name, times_us, np.ones(len(times_us), bool))]
        self._size = self._readers[0]().shape[:2]

        lens = self._calibrate(None if field_of_view is None else 0.5 / math.tan(math.radians(field_of_view) / 2))
        vehicle_from_camera = _make_vehicle_from_camera(lens.travel_directions, camera_height)
        self._rig = Rig([make_camera(lens, self._size)], torch.from_numpy(vehicle_from_camera)[None])
        self._report_calibration(lens, is_estimated=field_of_view is None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_readers"}  # they hold an open decoder

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._list_frames()

    def rig(self, clip: int) -> Rig:
        return self._rig

    def frame(self, clip: int, frame: int) -> Frame:
        return Frame.from_pose_timeline(None, self.clips[clip].times_us[[frame]], self._rig)

    def images(self, clip: int, frames: Sequence[int], size: tuple[int, int]) -> UInt8[Tensor, "t c 3 height width"]:
        return torch.stack([resize_image(self._read_image(frame), size) for frame in frames])[:, None]

    def list_clip_files(self, clip: int) -> dict[str, list[Path]]:
        return {"images": self._paths}

    def _list_frames(self) -> Int64[np.ndarray, "frames"] | None:
        """Set `_paths` and `_readers`, and return the frames' times if the input has any."""
        self._readers: list[Callable[[], np.ndarray]]
        if not self.root.exists():
            raise UserError(f"input={self.root} does not exist.")
        if self.root.is_dir() or self.root.suffix.lower() in COLOUR_SUFFIXES:
            self._paths = _list_images(self.root) if self.root.is_dir() else [self.root]
            self._readers = [partial(read_colour, path) for path in self._paths]
            return _parse_times(self._paths)
        records = list_video_frames(self.root)
        if not records:
            raise UserError(f"The video {self.root} has no frames with timestamps.")
        self._paths = [self.root]
        self._readers = [record.read_colour for record in records]
        return np.round([record.time * 1e6 for record in records]).astype(np.int64)

    def _read_image(self, frame: int) -> UInt8[np.ndarray, "height width 3"]:
        image = self._readers[frame]()
        if image.shape[:2] != self._size:
            name = self._paths[frame] if self.root.is_dir() else f"Frame {frame} of {self.root}"
            raise UserError(
                f"{name} is {image.shape[1]}x{image.shape[0]}, but the first frame is {self._size[1]}x{self._size[0]}. "
                "input= takes the frames of one camera."
            )
        return image

    def _calibrate(self, known_focal_length: float | None) -> LensEstimate:
        """The result is cached, so that every process of a job, and a resumed job, has the same lens."""
        times_us = self.clips[0].times_us

        def estimate_arrays() -> dict[str, np.ndarray]:
            lens = estimate_lens(track_segments(self._read_image, times_us), known_focal_length)
            numbers = [lens.focal_length, lens.distortion, lens.relative_std]
            return {"numbers": np.array(numbers), "directions": lens.travel_directions}

        index = load_or_build_index("dashcam-1", self._paths, estimate_arrays, (known_focal_length, int(times_us[-1])))
        focal_length, distortion, relative_std = index["numbers"].tolist()
        return LensEstimate(focal_length, distortion, relative_std, np.array(index["directions"]))

    def _report_calibration(self, lens: LensEstimate, is_estimated: bool) -> None:
        camera = self._rig.cameras[0]
        edge_ray = camera.unproject(torch.tensor([[camera.width - 0.5, (camera.height - 1) / 2]]))[0]
        pitch = math.degrees(math.asin(-float(self._rig.vehicle_from_camera[0, 2, 2])))
        focal_length = f"{float(camera.intrinsics[0]):.0f} px"
        if is_estimated:
            focal_length += f" \N{PLUS-MINUS SIGN} {lens.relative_std:.0%}, estimated"
        self.protocol["camera"] = (
            f"focal length {focal_length}; {2 * math.degrees(math.atan(edge_ray[0])):.0f} degrees wide, "
            f"{'with' if lens.distortion else 'without'} barrel distortion; pitched {pitch:.1f} degrees down"
        )
        logger.info("The camera of %s: %s.", self.root.name, self.protocol["camera"])
        if lens.relative_std > _MAX_RELIABLE_STD:
            logger.warning(
                "The camera hardly turns, which leaves its focal length, and so the depth, uncertain by %.0f%%. "
                "Give field_of_view= in degrees if you know it.",
                100 * lens.relative_std,
            )


def _list_images(directory: Path) -> list[Path]:
    """Sort by the numbers in the names, so that 10.jpg follows 9.jpg."""
    paths = [directory / name for name in list_names(directory) if name.lower().endswith(COLOUR_SUFFIXES)]
    if not paths:
        raise UserError(
            f"input={directory} holds no images ({', '.join(COLOUR_SUFFIXES)}). Give one video, or the directory of "
            "one camera's images; for a dataset, use data= and data.root=."
        )
    return sorted(paths, key=lambda path: (parse_frame_number(path.stem), path.name))


def _parse_times(paths: Sequence[Path]) -> Int64[np.ndarray, "frames"] | None:
    """Return the times with which the names end, if they increase and are a clock's in s, ms, us or ns."""
    matches = [_LAST_NUMBER.search(path.stem) for path in paths]
    numbers = [Decimal(match[1]) for match in matches if match]
    if len(numbers) < len(paths):
        return None
    for units_per_second in (1, 10**3, 10**6, 10**9):
        if all(_CLOCK_RANGE_S[0] <= number / units_per_second < _CLOCK_RANGE_S[1] for number in numbers):
            times_us = np.array([round(number * 10**6 / units_per_second) for number in numbers], np.int64)
            return times_us if (np.diff(times_us) > 0).all() else None
    return None


def make_camera(lens: LensEstimate, size: tuple[int, int]) -> Camera:
    """A distorted lens becomes f-theta, whose polynomial stays monotonic where that of "radtan" would not."""
    height, width = size
    focal_length_px = lens.focal_length * width
    camera = Camera.pinhole(focal_length_px, focal_length_px, (width - 1) / 2, (height - 1) / 2, width, height)
    if not lens.distortion:
        return camera
    radii = np.linspace(0, math.hypot(1, height / width) / 2)
    angles = np.arctan2(radii, lens.focal_length * (1 - lens.distortion * radii**2))
    coefficients = np.linalg.lstsq(angles[:, None] ** np.arange(2, 7), radii / lens.focal_length - angles, rcond=None)[
        0
    ]
    return camera.replace(distortion=torch.tensor(coefficients, dtype=torch.float32), lens="ftheta")


def _make_vehicle_from_camera(directions: Float64[np.ndarray, "n 3"], height: float) -> Float64[np.ndarray, "4 4"]:
    """The vehicle's x axis is the median direction of travel, if that is steady and ahead; else the optical axis."""
    forward = np.array([0.0, 0, 1])
    if len(directions) >= _MIN_DIRECTION_COUNT:
        median = np.median(directions, 0)
        median /= max(np.linalg.norm(median), 1e-9)
        is_steady = np.median(directions @ median) > math.cos(_MAX_DIRECTION_SPREAD)
        forward = median if is_steady and median[2] > math.cos(_MAX_MOUNTING_ANGLE) else forward
    up = np.cross([1.0, 0, 0], forward)  # the image's rows are taken as level
    up /= np.linalg.norm(up)
    pose = np.eye(4)
    pose[:3, :3] = [forward, np.cross(up, forward), up]
    pose[2, 3] = height
    return pose
