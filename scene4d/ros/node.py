"""The node's event loop. It only moves messages; tracking and the map's exports each run on a thread of their own."""

import dataclasses
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from scene4d.freeocc.exports.floor_frame import transform_to_floor_frame
from scene4d.freeocc.floor import FloorPlane
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world, find_floor
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.se3 import invert_pose
from scene4d.ros.dds import Participant, QosProfile
from scene4d.ros.map_publisher import MapPublisher
from scene4d.ros.messages import MessageFactory, Pose
from scene4d.ros.sensors import TRANSFORMS_TYPE, Capture, FrameDecoder, SensorReader, SensorSettings, get_frame_id
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.01
_TRANSFORM_INTERVAL_S = 0.05
_TRANSFORM_LEAD_S = 0.2  # map to odom is stamped ahead, as AMCL's is, so that lookups at the latest odometry succeed
_MAX_EXPORT_TIME_FRACTION = 0.3  # the interval between two maps grows so that exporting takes no more than this
_WARNING_DELAY_S = 5.0  # without a frame or a pose, before the reason is logged
_WARNING_INTERVAL_S = 60.0  # between two warnings of one kind
_MAX_FRAMES_IN_FLIGHT = 256


class _FrameTransform(NamedTuple):
    """What /tf said about a frame that was given to the mapper."""

    stamp: float
    camera_frame: str
    root_frame: str
    root_from_camera: Pose | None


class _Localisation(NamedTuple):
    """The latest frame that was tracked and that /tf covers. The world frame is the mapper's."""

    frame: _FrameTransform
    world_from_camera: Pose
    world_from_root: Pose


class MappingNode:
    """Maps from ROS 2 topics, or localises in the mapper's map if that is read-only. See docs/guides/ros2.md.

    Args:
        participant: The DDS participant, which the caller closes.
        mapper: A new one, which nothing else calls during `run`.
        settings: The input topics and the frames of /tf.
        uses_odometry_poses: Whether the odometry is each frame's pose, as `GivenPoses` needs, and not only a prior.
        publish_interval: The least time between two maps, in seconds.
        robot_radius: Of goals and frontiers, in metres.
        camera_height: As for `find_floor`.
        plan_settings: Arguments of `build_floor_plan`.
        after_publishing: Called on the export thread with each map that was published.

    Attributes:
        floor: The map frame's z = 0 in the mapper's world frame; None until it is known.
        stamps: The stamp of each frame that was given to the mapper, by frame index.
        query_count: The queries so far.
        last_warning: The latest reason why frames were dropped or no pose was published.
    """

    def __init__(
        self,
        participant: Participant,
        mapper: Mapper,
        settings: SensorSettings,
        *,
        uses_odometry_poses: bool = False,
        publish_interval: float = 1.0,
        robot_radius: float = 0.22,
        camera_height: float | None = None,
        plan_settings: Mapping[str, Any] | None = None,
        after_publishing: Callable[[SceneMap], object] = lambda scene_map: None,
    ) -> None:
        self._mapper = mapper
        self._settings = settings
        self._uses_odometry_poses = uses_odometry_poses
        self._publish_interval = publish_interval
        self._camera_height = camera_height
        self._after_publishing = after_publishing
        # A saved map keeps the frame of its Nav2 map, so that goals stay valid from one visit to the next.
        self._has_saved_map = bool(mapper.map.keyframes)
        self.floor = find_floor(mapper.map, None, camera_height) if self._has_saved_map else None
        self.stamps = array("d")
        self.query_count = 0
        self.last_warning = ""

        self._messages = MessageFactory(participant, settings.map_frame)
        self.sensors = SensorReader(participant, settings)
        self.map_publisher = MapPublisher(participant, self._messages, robot_radius, plan_settings or {})
        self._transform_publisher = participant.create_publisher("/tf", TRANSFORMS_TYPE, QosProfile(100))
        self._queries = participant.create_subscription("~/query", "std_msgs/msg/String", QosProfile(100))
        self._decoder = FrameDecoder(settings)

        self._frames_in_flight: deque[_FrameTransform] = deque(maxlen=_MAX_FRAMES_IN_FLIGHT)
        self._localisation: _Localisation | None = None
        self._floor_keyframe_index: int | None = None  # the first keyframe of the map in which `floor` was found
        self._exported_frame_count = -1 if self._has_saved_map else 0
        self._next_export_time = 0.0
        self._next_transform_time = 0.0
        self._transform_stamp = -np.inf
        self._capture_time = 0.0
        self._tracked_time = 0.0
        self._warning_times: dict[str, float] = {}

    def run(self, stop_event: threading.Event, duration: float | None = None) -> None:
        """Run until `stop_event` is set or for `duration` seconds. An error of the mapper ends it, and is raised."""
        self._capture_time = time.monotonic()
        start_time = time.monotonic()
        with (
            ThreadPoolExecutor(1, "scene4d-ros-track") as tracker,
            ThreadPoolExecutor(1, "scene4d-ros-export") as exporter,
        ):
            tracking: Future[None] | None = None
            exporting: Future[None] | None = None
            while not stop_event.is_set() and (duration is None or time.monotonic() - start_time < duration):
                self.sensors.receive_messages()
                if _is_idle(tracking):  # so that the mapper is never called concurrently
                    if _is_idle(exporting):
                        exporting = self._start_export(exporter)
                    capture = self._take_capture()
                    tracking = capture and tracker.submit(self._add_capture, capture)
                self._publish_transform()
                if tracking:
                    wait([tracking], _POLL_INTERVAL_S)
                else:
                    time.sleep(_POLL_INTERVAL_S)
        _is_idle(tracking)
        _is_idle(exporting)

    def publish_map(self, scene_map: SceneMap) -> SceneMap:
        """Publish a state of the mapper's map, and return it in the map frame; as it is if there is no floor yet.

        `run` calls this with copies. After `run`, the caller may pass the finished map.
        """
        if not self._has_saved_map:
            self._update_floor(scene_map)
        if self.floor is None:
            return scene_map
        aligned_map, _ = transform_to_floor_frame(scene_map, self.floor)
        self.map_publisher.publish_map(aligned_map, self._get_stamp(), self._get_position())
        return aligned_map

    def _take_capture(self) -> Capture | None:
        try:
            capture = self.sensors.take_capture()
        except UserError as error:
            self._warn("input", f"Frames are being dropped. {error}")
            self._capture_time = time.monotonic()
            return None
        if capture:
            self._capture_time = time.monotonic()
        elif time.monotonic() - self._capture_time > _WARNING_DELAY_S:
            self._capture_time += 1  # so that the reason is looked up once a second
            reason = self.sensors.describe_missing_input()
            self._warn(reason, reason)
        return capture

    def _add_capture(self, capture: Capture) -> None:
        try:
            frame = self._decoder.decode_capture(capture)
        except UserError as error:
            self._warn("input", f"Frames are being dropped. {error}")
            return
        if self._uses_odometry_poses:
            frame = dataclasses.replace(frame, world_from_camera=frame.odometry_from_camera)
        self.stamps.append(capture.stamp)
        self._frames_in_flight.append(
            _FrameTransform(capture.stamp, get_frame_id(capture.colour), capture.root_frame, capture.root_from_camera)
        )
        self._mapper.add(frame, wait=False)
        if self._update_localisation(frame.index) or not frame.index:
            self._tracked_time = time.monotonic()
        self._warn_if_lost(self._frames_in_flight[-1])

    def _update_localisation(self, last_index: int) -> bool:
        """Return whether the mapper has a new pose, of a frame up to `last_index` that /tf covers."""
        if (latest := self._mapper.get_latest_pose()) is None:
            return False
        index, world_from_camera = latest
        if last_index - index >= len(self._frames_in_flight):
            return False
        frame = self._frames_in_flight[index - last_index - 1]
        if frame.root_from_camera is None or (self._localisation and self._localisation.frame is frame):
            return False
        world_from_root = world_from_camera @ invert_pose(frame.root_from_camera)
        self._localisation = _Localisation(frame, world_from_camera, world_from_root)
        return True

    def _publish_transform(self) -> None:
        """Publish the pose of the root of the camera's tree. With odometry it stays valid while tracking is lost."""
        localisation = self._localisation
        floor = self.floor or self._get_odometry_plane()
        if localisation is None or floor is None or time.monotonic() < self._next_transform_time:
            return
        frame = localisation.frame
        stamp = frame.stamp
        if frame.root_frame == self._settings.odom_frame:
            odometry_stamp = self.sensors.get_latest_transform_time(frame.camera_frame)
            stamp = (odometry_stamp if np.isfinite(odometry_stamp) else stamp) + _TRANSFORM_LEAD_S
        if stamp != self._transform_stamp:  # tf2 warns about a repeated stamp
            map_from_root = compute_floor_from_world(floor) @ localisation.world_from_root
            self._transform_publisher.publish(self._messages.make_transform(stamp, frame.root_frame, map_from_root))
            self._transform_stamp = stamp
            self._next_transform_time = time.monotonic() + _TRANSFORM_INTERVAL_S

    def _start_export(self, exporter: ThreadPoolExecutor) -> Future[None] | None:
        """Publish the map if that is due, and otherwise answer the oldest query."""
        is_outdated = self._exported_frame_count < (0 if self._mapper.read_only else len(self.stamps))
        if is_outdated and time.monotonic() >= self._next_export_time:
            self._exported_frame_count = len(self.stamps)
            return exporter.submit(self._export_map, self._mapper.request_map_copy())
        for query in self._queries.take_messages(1):
            self.query_count += 1
            return exporter.submit(self.map_publisher.answer_query, query.data, self._get_stamp(), self._get_position())
        return None

    def _export_map(self, map_copy: Future[SceneMap]) -> None:
        scene_map = map_copy.result()
        start_time = time.monotonic()
        if not scene_map.keyframes:
            return
        self._after_publishing(self.publish_map(scene_map))
        busy_seconds = time.monotonic() - start_time
        self._next_export_time = start_time + max(self._publish_interval, busy_seconds / _MAX_EXPORT_TIME_FRACTION)

    def _update_floor(self, scene_map: SceneMap) -> None:
        """Fit the floor. If that fails, keep the previous fit, unless SLAM has started over in another world frame."""
        odometry_plane = self._get_odometry_plane()
        first_index = scene_map.keyframes[0].index
        try:
            self.floor = find_floor(scene_map, odometry_plane and odometry_plane.up.tolist(), self._camera_height)
            self._floor_keyframe_index = first_index
        except UserError as error:
            if first_index != self._floor_keyframe_index:
                self.floor = odometry_plane
            if self.floor is None:
                self._warn("floor", f"Nothing is published until the floor is found. {error}")

    def _get_odometry_plane(self) -> FloorPlane | None:
        """Return the odometry's z = 0 in the mapper's world frame, which is the floor by REP 105's convention."""
        localisation = self._localisation
        if localisation is None or localisation.frame.root_frame != self._settings.odom_frame:
            return None
        up = localisation.world_from_root[:3, 2]
        return FloorPlane(up, float(up @ localisation.world_from_root[:3, 3]))

    def _get_position(self) -> np.ndarray | None:
        """Return the camera's latest x and y in the map frame."""
        if self._localisation is None or self.floor is None:
            return None
        return (compute_floor_from_world(self.floor) @ self._localisation.world_from_camera)[:2, 3]

    def _get_stamp(self) -> float:
        """Return the time on the camera's clock, which may be a simulator's or a bag's."""
        return self.stamps[-1] if self.stamps else 0.0

    def _warn_if_lost(self, frame: _FrameTransform) -> None:
        if time.monotonic() - self._tracked_time < _WARNING_DELAY_S:
            return
        odom_frame = self._settings.odom_frame
        if frame.root_from_camera is None or (self._uses_odometry_poses and frame.root_frame != odom_frame):
            reason = f"/tf has no pose of '{frame.camera_frame}' in '{odom_frame}' at the images' stamps."
        elif self._localisation is None and self._has_saved_map:
            reason = "No place of the saved map has been recognised yet."
        else:
            reason = "Tracking is lost. Return to a place that was mapped."
        self._warn("pose", f"There is no current pose. {reason}")

    def _warn(self, kind: str, message: str) -> None:
        self.last_warning = message
        if time.monotonic() >= self._warning_times.get(kind, 0):
            self._warning_times[kind] = time.monotonic() + _WARNING_INTERVAL_S
            logger.warning("%s", message)


def _is_idle(task: Future[None] | None) -> bool:
    """Return whether `task` has ended, and raise its error if it has one."""
    if task is not None and not task.done():
        return False
    if task is not None:
        task.result()
    return True
