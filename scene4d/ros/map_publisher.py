"""The topics that derive from the map: the occupancy grid, frontiers, objects and the answers to queries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.identity import inherit_objects
from scene4d.freeocc.objects.json_file import serialise_objects
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.answers import answer_query
from scene4d.io.nav2 import FloorPlan
from scene4d.ros.dds import LATCHED, Participant, QosProfile
from scene4d.ros.messages import MessageFactory
from scene4d.utils.errors import UserError

MAX_QUERY_LENGTH = 1000  # characters


class MapPublisher:
    """Publishes one state of the map at a time, and answers queries in it. Its methods must not run concurrently.

    Args:
        participant: The node.
        messages: For the map frame.
        robot_radius: Of goals and frontiers, in metres.
        plan_settings: Arguments of `build_floor_plan`.

    Attributes:
        scene_map: The map that was published last.
        plan: Its floor plan.
    """

    def __init__(
        self, participant: Participant, messages: MessageFactory, robot_radius: float, plan_settings: Mapping[str, Any]
    ) -> None:
        self.scene_map: SceneMap | None = None
        self.plan: FloorPlan | None = None
        self._messages = messages
        self._robot_radius = robot_radius
        self._plan_settings = plan_settings
        self._index: MapIndex | None = None
        self._grid = participant.create_publisher("map", "nav_msgs/msg/OccupancyGrid", LATCHED)
        self._frontiers = participant.create_publisher("~/frontiers", "geometry_msgs/msg/PoseArray", LATCHED)
        self._objects = participant.create_publisher("~/objects", "std_msgs/msg/String", LATCHED)
        self._markers = participant.create_publisher("~/markers", "visualization_msgs/msg/MarkerArray", LATCHED)
        self._answer = participant.create_publisher("~/answer", "std_msgs/msg/String", QosProfile())
        self._goal = participant.create_publisher("~/goal", "geometry_msgs/msg/PoseStamped", QosProfile())

    def publish_map(self, scene_map: SceneMap, stamp: float, position: np.ndarray | None) -> None:
        """Publish a map that is in the floor's frame and that no other thread changes. `position` is the robot's."""
        self.plan = build_floor_plan(scene_map, **self._plan_settings)
        self._grid.publish(self._messages.make_occupancy_grid(stamp, self.plan))
        frontiers = Navigator(self.plan, self._robot_radius, position).find_frontiers()
        self._frontiers.publish(
            self._messages.make_pose_array(stamp, [each.goal.world_from_robot for each in frontiers])
        )
        objects = []
        if scene_map.language is not None:
            if self.scene_map is not None:
                inherit_objects(scene_map, self.scene_map)
            self._index = MapIndex(scene_map)
            objects = self._index.list_objects(verify=False)
        self.scene_map = scene_map
        content = serialise_objects(objects, scene_map.metric)
        for row in content["objects"]:
            del row["embedding"]  # most of the bytes, and of no use without the text encoder
        self._objects.publish(self._messages.make_json(content))
        self._markers.publish(self._messages.make_markers(stamp, objects))

    def answer_query(self, text: str, stamp: float, position: np.ndarray | None) -> None:
        """Publish the instances of `text`, or the reason why there are none, and the goal of the first that has one."""
        try:
            if len(text) > MAX_QUERY_LENGTH:
                raise UserError(f"A query has at most {MAX_QUERY_LENGTH} characters, got {len(text)}.")
            if self.scene_map is None or self.plan is None:
                raise UserError("There is no map yet.")
            index = self._index or MapIndex(self.scene_map)  # which refuses a map without semantics
            answer = answer_query(index, text, Navigator(self.plan, self._robot_radius, position))
        except UserError as error:
            content = {"text": text[:MAX_QUERY_LENGTH], "found": False, "instances": [], "error": str(error)}
            self._answer.publish(self._messages.make_json(content))
            return
        if goal := next(filter(None, answer.goals), None):
            self._goal.publish(self._messages.make_stamped_pose(stamp, goal.world_from_robot))
        self._answer.publish(self._messages.make_json(answer.content))
