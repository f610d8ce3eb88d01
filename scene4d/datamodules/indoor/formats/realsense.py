"""A live RealSense camera, named `realsense` or `realsense:FRAMES`, through its SDK."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.indoor.formats.stream_cursor import Stream, StreamCursor
from scene4d.datamodules.indoor.manifest import (
    Calibration,
    DepthCamera,
    FrameRecord,
    Intrinsics,
    Manifest,
    ReaderOptions,
)
from scene4d.utils.errors import UserError, import_extra

_NAME = re.compile(r"realsense(?::([0-9]+))?")
_DEFAULT_FRAME_COUNT = 1800  # a minute
_MAX_FRAME_COUNT = 108_000  # an hour
_WARM_UP_FRAME_COUNT = 30  # skipped while the auto-exposure converges
_SOURCE = "The RealSense camera"


def matches_path(path: Path) -> bool:
    return _NAME.fullmatch(str(path)) is not None and not path.exists()


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    return start_camera(int(str(path).partition(":")[2] or _DEFAULT_FRAME_COUNT))


def start_camera(frame_count: int, playback_path: Path | None = None) -> Manifest:
    """Start streaming and list the next `frame_count` frames. The SDK drops those that arrive while none is awaited.

    `playback_path` is a bag that the SDK plays in a loop instead of opening a camera.
    """
    if not 0 < frame_count <= _MAX_FRAME_COUNT:
        raise UserError(f"realsense:FRAMES must be from 1 to {_MAX_FRAME_COUNT} frames, got {frame_count}.")
    sdk = import_extra("pyrealsense2", "realsense")
    manifest = Manifest("live RealSense", [], depth_scale_source="file", is_sequential=True, is_live=True)

    def open_stream(first_index: int) -> Stream:
        if first_index:
            raise UserError(f"{_SOURCE} can only be read in order, but frame {first_index} was requested.")
        pipeline = sdk.pipeline()
        try:
            profile = pipeline.start(_make_stream_config(sdk, playback_path))
            try:
                if playback_path:  # in real time, a busy machine can keep the SDK from ever matching a pair
                    profile.get_device().as_playback().set_real_time(False)
                _read_calibration(sdk, profile, manifest)
                for index in range(-_WARM_UP_FRAME_COUNT, frame_count):
                    frameset = pipeline.wait_for_frames()
                    if index >= 0:
                        colour = frameset.get_color_frame()
                        manifest.records[index].time = colour.get_timestamp() / 1000
                        yield index, (np.array(colour.get_data()), np.array(frameset.get_depth_frame().get_data()))
            finally:
                pipeline.stop()
        except RuntimeError as error:
            raise UserError(f"{_SOURCE} cannot be read: {error}.") from error

    cursor = StreamCursor(_SOURCE, range(frame_count), open_stream)

    def read_image(index: int, stream_index: int) -> np.ndarray:
        return cursor[index][stream_index]

    for index in range(frame_count):
        read_colour = partial(read_image, index, 0)
        read_depth = partial(read_image, index, 1)
        manifest.records.append(FrameRecord(f"frame {index}", str(index), float(index), read_colour, read_depth))
    manifest.records[0].read_colour()  # starts the pipeline, which fills in the calibration
    return manifest


def _make_stream_config(sdk: Any, playback_path: Path | None) -> Any:
    config = sdk.config()
    frame_rate = 0 if playback_path else 30  # 0 accepts any
    if playback_path:
        config.enable_device_from_file(str(playback_path))
    config.enable_stream(sdk.stream.color, 640, 480, sdk.format.rgb8, frame_rate)
    config.enable_stream(sdk.stream.depth, sdk.format.z16, frame_rate)
    return config


def _read_calibration(sdk: Any, profile: Any, manifest: Manifest) -> None:
    colour_stream = profile.get_stream(sdk.stream.color).as_video_stream_profile()
    depth_stream = profile.get_stream(sdk.stream.depth).as_video_stream_profile()
    extrinsics = depth_stream.get_extrinsics_to(colour_stream)
    colour_from_depth = np.eye(4)
    colour_from_depth[:3, :3] = np.reshape(extrinsics.rotation, (3, 3)).T  # the SDK's is column-major
    colour_from_depth[:3, 3] = extrinsics.translation
    manifest.calibration = Calibration(_convert_intrinsics(colour_stream.intrinsics))
    manifest.depth_camera = DepthCamera(_convert_intrinsics(depth_stream.intrinsics), colour_from_depth)
    manifest.depth_scale = 1 / profile.get_device().first_depth_sensor().get_depth_scale()


def _convert_intrinsics(intrinsics: Any) -> Intrinsics:
    return (intrinsics.fx, intrinsics.fy, intrinsics.ppx, intrinsics.ppy, *intrinsics.coeffs)
