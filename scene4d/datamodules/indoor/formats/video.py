"""A video file, rotated upright as a player shows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.indoor.formats.stream_cursor import Stream, StreamCursor
from scene4d.datamodules.indoor.manifest import FrameRecord, Manifest, ReaderOptions
from scene4d.utils.errors import UserError, import_extra

SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")


def matches_path(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    return Manifest("video", list_video_frames(path), is_colour_only=True, is_sequential=True)


def list_video_frames(path: Path, applies_edits: bool = True) -> list[FrameRecord]:
    """Return a record for each frame. Without `applies_edits`, that includes those which an MP4 edit list hides."""
    with _open_video(path, applies_edits) as (container, stream):
        packets = (packet for packet in container.demux(stream) if packet.pts is not None and not packet.is_discard)
        timestamps = sorted({packet.pts for packet in packets})
        seconds_per_tick = stream.time_base

    def open_stream(timestamp: int) -> Stream:
        with _open_video(path, applies_edits) as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            if timestamp > timestamps[0]:
                container.seek(timestamp, stream=stream)
            for frame in container.decode(stream):
                yield frame.pts, frame

    cursor = StreamCursor(str(path), timestamps, open_stream)

    def read_colour(index: int) -> np.ndarray:
        frame = cursor[index]
        return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))

    return [
        FrameRecord(
            source=f"frame {index} of {path}",
            name=str(index),
            time=float((timestamp - timestamps[0]) * seconds_per_tick),
            read_colour=partial(read_colour, index),
        )
        for index, timestamp in enumerate(timestamps)
    ]


@contextmanager
def _open_video(path: Path, applies_edits: bool) -> Iterator[tuple[Any, Any]]:
    """Yield PyAV's container and its first video stream."""
    av = import_extra("av", "video")
    # With no protocol allowed, FFmpeg reads only this file, even if it is a playlist that names others.
    options = {"protocol_whitelist": "none", "ignore_editlist": str(int(not applies_edits))}
    try:
        with path.open("rb") as file, av.open(file, options=options) as container:
            if not container.streams.video:
                raise UserError(f"{path} has no video stream.")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"Cannot read the video {path}: {error.strerror}.") from error
