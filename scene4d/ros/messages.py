"""The messages that the node publishes. Each is in the map frame, whose z is up and 0 on the floor."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64
from scipy.spatial.transform import Rotation

from scene4d.freeocc.objects.map_object import MapObject
from scene4d.io.nav2 import FloorPlan
from scene4d.report.colours import get_class_colours
from scene4d.ros.dds import Participant

Pose = Float64[np.ndarray, "4 4"]
_CELL_VALUES = np.array([-1, 0, 100], np.int8)  # of unknown, free and occupied
_BOX_OPACITY = 0.4
_TEXT_HEIGHT_M = 0.12


class MessageFactory:
    """Makes messages in the frame `map_frame`. A `stamp` is in seconds."""

    def __init__(self, participant: Participant, map_frame: str) -> None:
        self._make = participant.make_message
        self._marker_type = participant.typestore.types["visualization_msgs/msg/Marker"]
        self._map_frame = map_frame

    def make_json(self, content: Any) -> Any:
        return self._make("std_msgs/msg/String", data=json.dumps(content, ensure_ascii=False))

    def make_transform(self, stamp: float, child_frame: str, map_from_child: Pose) -> Any:
        translation = self._make_vector(map_from_child[:3, 3])
        rotation = self._make_quaternion(map_from_child)
        stamped = self._make(
            "geometry_msgs/msg/TransformStamped",
            header=self._make_header(stamp),
            child_frame_id=child_frame,
            transform=self._make("geometry_msgs/msg/Transform", translation=translation, rotation=rotation),
        )
        return self._make("tf2_msgs/msg/TFMessage", transforms=[stamped])

    def make_occupancy_grid(self, stamp: float, plan: FloorPlan) -> Any:
        header = self._make_header(stamp)
        info = self._make(
            "nav_msgs/msg/MapMetaData",
            map_load_time=header.stamp,
            resolution=plan.resolution,
            width=plan.state.shape[0],
            height=plan.state.shape[1],
            origin=self._make_pose(np.eye(3), np.array([*plan.origin, 0])),
        )
        cells = _CELL_VALUES[plan.state.T].ravel()  # row-major from the origin, so x varies fastest
        return self._make("nav_msgs/msg/OccupancyGrid", header=header, info=info, data=cells)

    def make_stamped_pose(self, stamp: float, pose: Pose) -> Any:
        return self._make(
            "geometry_msgs/msg/PoseStamped", header=self._make_header(stamp), pose=self._make_pose(pose, pose[:3, 3])
        )

    def make_pose_array(self, stamp: float, poses: Sequence[Pose]) -> Any:
        messages = [self._make_pose(pose, pose[:3, 3]) for pose in poses]
        return self._make("geometry_msgs/msg/PoseArray", header=self._make_header(stamp), poses=messages)

    def make_markers(self, stamp: float, objects: Sequence[MapObject]) -> Any:
        """Return a box and a caption for each object, which replace all earlier markers in RViz."""
        kinds: Any = self._marker_type
        header = self._make_header(stamp)
        markers = [self._make("visualization_msgs/msg/Marker", header=header, action=kinds.DELETEALL)]
        for each, rgb in zip(objects, get_class_colours([each.label for each in objects]) / 255, strict=True):
            top = each.box.centre + np.array([0, 0, each.box.extent[2] / 2 + _TEXT_HEIGHT_M])
            for namespace, kind, centre, scale, opacity in (
                ("boxes", kinds.CUBE, each.box.centre, each.box.extent, _BOX_OPACITY),
                ("labels", kinds.TEXT_VIEW_FACING, top, np.array([0, 0, _TEXT_HEIGHT_M]), 1.0),
            ):
                marker = self._make(
                    "visualization_msgs/msg/Marker",
                    header=header,
                    ns=namespace,
                    id=each.id,
                    type=kind,
                    pose=self._make_pose(each.box.rotation, centre),
                    scale=self._make_vector(scale),
                    color=self._make("std_msgs/msg/ColorRGBA", r=rgb[0], g=rgb[1], b=rgb[2], a=opacity),
                    text=f"{each.label} {each.id}" if kind == kinds.TEXT_VIEW_FACING else "",
                )
                markers.append(marker)
        return self._make("visualization_msgs/msg/MarkerArray", markers=markers)

    def _make_header(self, stamp: float) -> Any:
        seconds, nanoseconds = divmod(round(stamp * 1e6) * 1000, 10**9)  # float64 holds Unix time to the microsecond
        time = self._make("builtin_interfaces/msg/Time", sec=seconds, nanosec=nanoseconds)
        return self._make("std_msgs/msg/Header", stamp=time, frame_id=self._map_frame)

    def _make_pose(self, rotation: np.ndarray, position: np.ndarray) -> Any:
        point = self._make_vector(position, "geometry_msgs/msg/Point")
        return self._make("geometry_msgs/msg/Pose", position=point, orientation=self._make_quaternion(rotation))

    def _make_vector(self, vector: np.ndarray, type_name: str = "geometry_msgs/msg/Vector3") -> Any:
        return self._make(type_name, **dict(zip("xyz", vector.tolist(), strict=True)))

    def _make_quaternion(self, rotation: np.ndarray) -> Any:
        """`rotation` is [3, 3], or a pose."""
        values = Rotation.from_matrix(rotation[:3, :3]).as_quat().tolist()
        return self._make("geometry_msgs/msg/Quaternion", **dict(zip("xyzw", values, strict=True)))
