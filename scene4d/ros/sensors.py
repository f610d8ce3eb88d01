"""A depth camera's topics and /tf, paired by their stamps and converted to frames."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float64

from scene4d.datamodules.indoor.formats import ros_messages
from scene4d.datamodules.indoor.formats.pairing import PAIRING_TOLERANCE
from scene4d.datamodules.indoor.formats.transform_tree import TransformTree
from scene4d.datamodules.indoor.images import convert_depth_to_metres
from scene4d.datamodules.indoor.intrinsics import fit_calibration
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera, validate_image_size
from scene4d.datamodules.indoor.rectification import Rectifier
from scene4d.io.indoor import Frame
from scene4d.ros.dds import Participant, QosProfile
from scene4d.utils.errors import UserError

TRANSFORMS_TYPE = "tf2_msgs/msg/TFMessage"
_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_COMPRESSED_SUFFIXES = ("/compressed", "/compressedDepth")  # of image_transport
_QUEUE_LENGTH = 10  # images of each stream, which bounds the delay between colour and depth
_TRANSFORM_QUEUE_LENGTH = 100  # as in tf2's listener
_TRANSFORM_HISTORY_S = 3.0
_MAX_WAIT_S = 0.15  # for the transforms at an image's stamp, or for a depth image that is nearer in time
_SAME_STAMP_TOLERANCE_S = 0.005
_MAX_REORDERING_S = 1.0  # a stamp that is farther in the past means that the clock was reset
_MAX_WIDTH = 640  # pixels


@dataclass(frozen=True)
class SensorSettings:
    """Where a camera's data is. docs/guides/ros2.md describes the defaults of those that are None."""

    colour_topic: str
    depth_topic: str
    colour_info_topic: str | None = None
    depth_info_topic: str | None = None
    depth_scale: float | None = None  # stored units per metre
    is_depth_registered: bool | None = None
    map_frame: str = "map"
    odom_frame: str = "odom"


class Capture(NamedTuple):
    """A colour and a depth message of one instant, with all that is needed to decode them."""

    stamp: float  # of the colour message, in seconds
    colour: Any
    depth: Any
    calibration: Calibration
    depth_camera: tuple[Calibration, Float64[np.ndarray, "4 4"]] | None  # with `colour_from_depth`; None if registered
    root_frame: str  # the odometry's frame, or else the camera's farthest ancestor in /tf
    root_from_camera: Float64[np.ndarray, "4 4"] | None  # None if /tf does not cover `stamp`


class _QueuedImage(NamedTuple):
    stamp: float
    arrival_time: float  # on the monotonic clock
    message: Any


class SensorReader:
    """Keeps the latest messages of each topic, in bounded memory, and hands out the newest complete pair.

    Attributes:
        received_count: The colour images so far.
    """

    def __init__(self, participant: Participant, settings: SensorSettings) -> None:
        self.settings = settings
        self.received_count = 0
        self._participant = participant
        self._colour = _ImageStream(participant, settings.colour_topic, settings.colour_info_topic)
        self._depth = _ImageStream(participant, settings.depth_topic, settings.depth_info_topic)
        self._transform_subscriptions = {
            is_static: participant.create_subscription(
                topic, TRANSFORMS_TYPE, QosProfile(_TRANSFORM_QUEUE_LENGTH, is_latched=is_static)
            )
            for is_static, topic in ((False, "/tf"), (True, "/tf_static"))
        }
        self._tree = TransformTree()
        self._next_pruning_time = 0.0
        self._last_stamp = -np.inf

    def receive_messages(self) -> None:
        """Move the messages that have arrived into the queues, without waiting."""
        self.received_count += self._colour.receive_messages()
        self._depth.receive_messages()
        for is_static, subscription in self._transform_subscriptions.items():
            for transform in (each for message in subscription.take_messages() for each in message.transforms):
                if transform.header.frame_id.lstrip("/") != self.settings.map_frame:  # which is this node's output
                    self._tree.add_transform(transform, is_static)
        if time.monotonic() >= self._next_pruning_time:
            self._tree.limit_history(_TRANSFORM_HISTORY_S)
            self._next_pruning_time = time.monotonic() + 1

    def get_latest_transform_time(self, frame_id: str) -> float:
        """Return the stamp up to which /tf has the pose of `frame_id`; inf if that is static."""
        return self._tree.get_latest_time(frame_id)

    def take_capture(self) -> Capture | None:
        """Return the newest pair that is complete, and drop all older images; None if there is none yet.

        Raises `UserError` if the pair cannot be used, which drops it too.
        """
        colours = self._colour.queue
        if not (self._depth.queue and self._colour.info):
            return None
        for position, colour in reversed(list(enumerate(colours))):
            depth = min(reversed(self._depth.queue), key=lambda image: abs(image.stamp - colour.stamp))
            nearest_colour = min(reversed(colours), key=lambda image: abs(image.stamp - depth.stamp))
            if nearest_colour is colour and self._is_complete(colour, depth):
                for _ in range(position + 1):
                    colours.popleft()
                self._depth.remove_until(depth)
                if self._last_stamp - _MAX_REORDERING_S < colour.stamp < self._last_stamp:
                    return None
                self._last_stamp = colour.stamp
                return self._make_capture(colour, depth)
        return None

    def describe_missing_input(self) -> str:
        """Return a sentence on why `take_capture` returns nothing."""
        for key, stream in (("topics.colour", self._colour), ("topics.depth", self._depth)):
            if stream.latest_stamp is None:
                topics = ", ".join(self._participant.list_published_topics(_IMAGE_TYPES))
                advice = f"Set {key}= to one of: {topics}." if topics else "Check domain_id= and discovery=."
                return f"No image has arrived on {stream.topic}. {advice}"
        if self._colour.info is None:
            return f"No calibration has arrived on {self._colour.info_topic}. Set topics.colour_info=."
        offset = (self._colour.latest_stamp or 0) - (self._depth.latest_stamp or 0)
        if abs(offset) > PAIRING_TOLERANCE:
            return (
                f"The stamps of {self._colour.topic} and {self._depth.topic} differ by more than "
                f"{PAIRING_TOLERANCE:g} s. Both must be running, and use one clock."
            )
        return f"No new image is arriving on {self._colour.topic}."

    def _is_complete(self, colour: _QueuedImage, depth: _QueuedImage) -> bool:
        offset = colour.stamp - depth.stamp
        if abs(offset) > PAIRING_TOLERANCE:
            return False
        if time.monotonic() - colour.arrival_time > _MAX_WAIT_S:
            return True
        has_nearest_depth = offset < _SAME_STAMP_TOLERANCE_S or self._depth.queue[-1].stamp > colour.stamp
        return has_nearest_depth and self._tree.get_latest_time(get_frame_id(colour.message)) >= colour.stamp

    def _make_capture(self, colour: _QueuedImage, depth: _QueuedImage) -> Capture:
        camera_frame = get_frame_id(colour.message)
        if not camera_frame:
            raise UserError(f"The images of {self._colour.topic} have no header.frame_id, which /tf needs.")
        ancestors = self._tree.list_ancestors(camera_frame)
        root_frame = self.settings.odom_frame if self.settings.odom_frame in ancestors else ancestors[-1]
        return Capture(
            colour.stamp,
            colour.message,
            depth.message,
            self._colour.parse_calibration(),
            self._find_depth_camera(camera_frame, depth),
            root_frame,
            self._look_up_transform(root_frame, camera_frame, colour.stamp),
        )

    def _find_depth_camera(self, camera_frame: str, depth: _QueuedImage) -> tuple[Calibration, np.ndarray] | None:
        depth_frame = get_frame_id(depth.message) or camera_frame
        is_registered = self.settings.is_depth_registered
        if is_registered or (is_registered is None and depth_frame == camera_frame):
            return None
        colour_from_depth = self._look_up_transform(camera_frame, depth_frame, depth.stamp)
        if colour_from_depth is None or self._depth.info is None:
            missing = "the transform between them" if colour_from_depth is None else self._depth.info_topic
            raise UserError(
                f"Depth is in the frame '{depth_frame}' and colour in '{camera_frame}', and {missing} has not arrived. "
                "If the depth is registered to the colour images, set depth_registered=true."
            )
        return self._depth.parse_calibration(), colour_from_depth

    def _look_up_transform(self, target: str, source: str, stamp: float) -> np.ndarray | None:
        poses = self._tree.look_up_transforms(target, source, [stamp])
        return poses[0] if poses is not None and np.isfinite(poses).all() else None


class _ImageStream:
    """The latest images of one topic, and its latest `camera_info`."""

    def __init__(self, participant: Participant, topic: str, info_topic: str | None) -> None:
        self.topic = participant.resolve_topic(topic)
        is_compressed = self.topic.endswith(_COMPRESSED_SUFFIXES)
        # image_transport's convention: camera_info is a sibling of the base topic.
        namespace = self.topic.rsplit("/", 1 + is_compressed)[0]
        self.info_topic = participant.resolve_topic(info_topic or f"{namespace}/camera_info")
        self.queue: deque[_QueuedImage] = deque(maxlen=_QUEUE_LENGTH)
        self.latest_stamp: float | None = None
        self.info: Any = None
        self._images = participant.create_subscription(topic, _IMAGE_TYPES[is_compressed], QosProfile(_QUEUE_LENGTH))
        self._infos = participant.create_subscription(self.info_topic, "sensor_msgs/msg/CameraInfo", QosProfile(1))

    def receive_messages(self) -> int:
        """Return the number of new images."""
        messages = self._images.take_messages()
        for message in messages:
            self.latest_stamp = ros_messages.get_stamp_seconds(message)
            self.queue.append(_QueuedImage(self.latest_stamp, time.monotonic(), message))
        for info in self._infos.take_messages():
            self.info = info
        return len(messages)

    def remove_until(self, image: _QueuedImage) -> None:
        while self.queue.popleft() is not image:
            pass

    def parse_calibration(self) -> Calibration:
        calibration = ros_messages.parse_camera_info(self.info, is_rectified="rect" in self.topic)
        if calibration is None:
            raise UserError(f"The camera of {self.info_topic} is not calibrated: its matrix k is zero.")
        return calibration


class FrameDecoder:
    """Converts captures to frames with consecutive indices, increasing times, and one pinhole camera."""

    def __init__(self, settings: SensorSettings) -> None:
        self._settings = settings
        self._rectifier: Rectifier | None = None
        self._image_shapes: tuple[tuple[int, ...], ...] = ()
        self._frame_count = 0
        self._time_offset = 0.0  # from stamps to frame times; it changes when the clock is reset
        self._last_time = -np.inf

    def decode_capture(self, capture: Capture) -> Frame:
        """Raise `UserError` if a message is invalid. The decoder is then as it was."""
        settings = self._settings
        for key, message, is_depth in (("colour", capture.colour, False), ("depth", capture.depth, True)):
            if ros_messages.is_depth_message(message) != is_depth:
                encoding = getattr(message, "encoding", None) or getattr(message, "format", "")
                raise UserError(f"topics.{key} must carry {key} images, but their encoding is '{encoding}'.")
        image = ros_messages.decode_image_message(capture.colour, f"an image of {settings.colour_topic}")
        stored_depth = ros_messages.decode_image_message(capture.depth, f"an image of {settings.depth_topic}")
        if self._rectifier is None:
            self._rectifier = self._make_rectifier(capture, image.shape, stored_depth.shape)
            self._image_shapes = (image.shape, stored_depth.shape)
        if (image.shape, stored_depth.shape) != self._image_shapes:
            raise UserError(
                f"The images' shapes have changed from {self._image_shapes} to {(image.shape, stored_depth.shape)}. "
                "Restore the camera's resolution, or restart the node."
            )
        depth_scale = settings.depth_scale or (1.0 if stored_depth.dtype.kind == "f" else 1000.0)  # REP 118
        depth = self._rectifier.rectify_depth(convert_depth_to_metres(stored_depth, depth_scale))
        if capture.stamp + self._time_offset <= self._last_time:
            self._time_offset = self._last_time + _MAX_REORDERING_S - capture.stamp
        self._last_time = capture.stamp + self._time_offset
        self._frame_count += 1
        odometry = capture.root_from_camera if capture.root_frame == settings.odom_frame else None
        image = self._rectifier.rectify_colour(image)
        camera = self._rectifier.camera
        return Frame(self._frame_count - 1, self._last_time, image, camera, depth, odometry_from_camera=odometry)

    def _make_rectifier(
        self, capture: Capture, colour_shape: tuple[int, ...], depth_shape: tuple[int, ...]
    ) -> Rectifier:
        height, width = colour_shape[:2]
        validate_image_size(width, height, self._settings.colour_topic)
        depth_camera = None
        if capture.depth_camera:
            depth_calibration, colour_from_depth = capture.depth_camera
            depth_size = (depth_shape[1], depth_shape[0])
            depth_calibration = fit_calibration(depth_calibration, depth_size, self._settings.depth_topic)
            depth_camera = DepthCamera(depth_calibration.intrinsics, colour_from_depth)
        calibration = fit_calibration(capture.calibration, (width, height), self._settings.colour_topic)
        return Rectifier.from_calibration(calibration, min(width, _MAX_WIDTH), depth_camera)


def get_frame_id(message: Any) -> str:
    return message.header.frame_id.lstrip("/")
