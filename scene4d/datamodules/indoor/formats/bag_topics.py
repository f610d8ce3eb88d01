"""Access to the topics of a bag, through the rosbags package."""

import itertools
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.indoor.formats import ros_messages
from scene4d.datamodules.indoor.formats.bag_files import list_bag_parts
from scene4d.datamodules.indoor.formats.pairing import has_distinct_times
from scene4d.datamodules.indoor.formats.stream_cursor import Stream, StreamCursor
from scene4d.datamodules.indoor.manifest import Calibration
from scene4d.utils.errors import UserError, import_extra

_MAX_REORDERING = 30  # messages; a stamp that is farther out of order means that the clock was reset
_KEYS_PER_NANOSECOND = 2**20  # messages may share their arrival time, so a key also counts those


class ImageTopic:
    """One topic of images. Message indices are in order of arrival.

    Attributes:
        arrival_times: When each message was recorded, in seconds.
        stamps: The time in each message's header, in seconds.
        has_clock: Whether the stamps are usable: set, distinct, and in order but for delays in transport.
        info: The first message of the `camera_info` topic that is nearest in the namespace, if any.
        calibration: What that states.
    """

    def __init__(self, reader: Any, path: Path, name: str) -> None:
        self.name = name
        self.source = f"{name} in {path}"
        keys = []
        stamps = []
        for key, data in _read_keyed_messages(reader, name):
            message = reader.deserialize(*data)
            keys.append(key)
            stamps.append(ros_messages.get_stamp_seconds(message))
            self.frame_id = message.header.frame_id.lstrip("/")
        self.arrival_times = np.array([key // _KEYS_PER_NANOSECOND * 1e-9 for key in keys])
        self.stamps = np.array(stamps)
        reordering = np.abs(np.argsort(self.stamps, kind="stable") - np.arange(len(stamps))).max()
        self.has_clock = bool(stamps[-1]) and has_distinct_times(self.stamps) and reordering <= _MAX_REORDERING
        self._stream_opener = _StreamOpener(path, name)
        self._cursor = StreamCursor(self.source, keys, self._stream_opener.open_stream, max_skip_count=8)

        self.is_rectified = "rect" in name
        self.info: Any = None
        self.calibration: Calibration | None = None
        infos = read_first_messages(reader, ("sensor_msgs/msg/CameraInfo",))
        infos_by_namespace = {re.sub(r"(/info)?/camera_info$", "/", topic): info for topic, info in infos.items()}
        if namespace := max(filter(name.startswith, infos_by_namespace), key=len, default=None):
            self.info = infos_by_namespace[namespace]
            self.calibration = ros_messages.parse_camera_info(self.info, self.is_rectified)

    @property
    def times(self) -> np.ndarray:
        return self.stamps if self.has_clock else self.arrival_times

    def read_image(self, index: int) -> np.ndarray:
        """Return RGB, or depth as stored."""
        data = self._cursor[index]
        with _wrap_bag_errors(self._stream_opener.path):
            message = self._stream_opener.reader.deserialize(*data)
        return ros_messages.decode_image_message(message, f"message {index} of {self.source}")


class _StreamOpener:
    """Keeps a reader open for one topic, since opening a bag parses its whole index."""

    def __init__(self, path: Path, topic: str) -> None:
        self.path = path
        self.reader: Any = None
        self._topic = topic

    def open_stream(self, key: int) -> Stream:
        if self.reader is None:
            exit_stack = ExitStack()
            self.reader = exit_stack.enter_context(open_bag(self.path))
            weakref.finalize(self, exit_stack.close)
        return self._read_from(key)

    def _read_from(self, key: int) -> Stream:
        with _wrap_bag_errors(self.path):
            yield from _read_keyed_messages(self.reader, self._topic, key // _KEYS_PER_NANOSECOND)


@contextmanager
def open_bag(path: Path) -> Iterator[Any]:
    """Yield rosbags' `AnyReader`. Any error inside the block becomes a `UserError`."""
    highlevel = import_extra("rosbags.highlevel", "ros")
    typesys = import_extra("rosbags.typesys", "ros")
    typestore = typesys.get_typestore(typesys.Stores.LATEST)
    with _wrap_bag_errors(path), highlevel.AnyReader(list_bag_parts(path), default_typestore=typestore) as reader:
        yield reader


def read_messages(reader: Any, topic: str) -> Iterator[Any]:
    for connection, _, data in reader.messages(reader.topics[topic].connections):
        yield reader.deserialize(data, connection.msgtype)


def read_first_messages(reader: Any, message_types: tuple[str, ...]) -> dict[str, Any]:
    """Return the first message of each topic that has one of `message_types`."""
    topics = [topic for topic, info in reader.topics.items() if info.msgtype in message_types and info.msgcount]
    return {topic: next(read_messages(reader, topic)) for topic in topics}


def _read_keyed_messages(reader: Any, topic: str, start_ns: int | None = None) -> Stream:
    """Yield a strictly ascending key, and the arguments of `reader.deserialize`, for each message."""
    messages = reader.messages(reader.topics[topic].connections, start_ns)
    for arrival_ns, group in itertools.groupby(messages, key=lambda message: message[1]):
        for ordinal, (connection, _, data) in enumerate(group):
            yield arrival_ns * _KEYS_PER_NANOSECOND + ordinal, (data, connection.msgtype)


@contextmanager
def _wrap_bag_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each storage format and compression has its own error types
        raise UserError(f"Cannot read the bag {path}: {str(error).rstrip('.')}.") from error
