"""A query's instances with their goal poses, and the JSON in which the command and the ROS 2 node report them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from scene4d.freeocc.exports.navigation import GoalPose, Navigator
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.boxes import UprightBox
from scene4d.freeocc.objects.json_file import serialise_box
from scene4d.freeocc.objects.views import find_views
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.instances import Instance
from scene4d.geometry.se3 import invert_pose, transform_points

VERSION = 1  # of instances.json
_MIN_RELATIVE_VISIBILITY = 0.5  # of the best view's, for a camera position to count as a viewpoint


@dataclass
class Answer:
    """The result of `answer_query`. `goals` and `paths` have one entry per instance, which is None without a goal."""

    instances: list[Instance]
    goals: list[GoalPose | None]
    paths: list[np.ndarray | None]  # [n, 3] from the robot's start to the goal, on the floor in the world frame
    content: dict[str, Any]  # of instances.json


def answer_query(index: MapIndex, text: str, navigator: Navigator | None = None, min_score: float = 0.5) -> Answer:
    """Find `text`, and with a `navigator` on the map's floor plan, a reachable pose beside each instance."""
    instances = index.find(text, min_score)
    goals = [find_goal(index.map, instance, navigator) if navigator else None for instance in instances]
    paths = [_compute_world_path(goal, navigator) if goal and navigator else None for goal in goals]
    content = {
        "version": VERSION,
        "text": text,
        "unit": "m" if index.map.metric else "arbitrary",
        "voxel_size": index.voxel_size,
        "robot_radius": navigator.robot_radius if navigator else None,
        "found": bool(instances),
        "instances": [_serialise_instance(instance, goal) for instance, goal in zip(instances, goals, strict=True)],
    }
    return Answer(instances, goals, paths, content)


def find_goal(scene_map: SceneMap, instance: Instance, navigator: Navigator) -> GoalPose | None:
    """Return a reachable pose that faces `instance` from a side on which it was seen, or None if there is none."""
    map_from_world = navigator.plan.map_from_world
    box = UprightBox.fit(transform_points(map_from_world, instance.points), np.eye(3), instance.voxel_size / 2)
    views = find_views(scene_map, instance.points)
    min_fraction = _MIN_RELATIVE_VISIBILITY * max((view.visible_fraction for view in views), default=0)
    positions = [view.keyframe.world_from_camera[:3, 3] for view in views if view.visible_fraction >= min_fraction]
    viewpoints = transform_points(map_from_world, np.reshape(positions, (-1, 3)))
    return navigator.find_goal_pose(box.centre, box.extent, box.yaw, viewpoints)


def _compute_world_path(goal: GoalPose, navigator: Navigator) -> np.ndarray:
    return transform_points(invert_pose(navigator.plan.map_from_world), np.pad(goal.path, ((0, 0), (0, 1))))


def _serialise_instance(instance: Instance, goal: GoalPose | None) -> dict[str, Any]:
    return {
        "object_id": instance.object_id,
        "label": instance.label,
        "position": instance.position.round(4).tolist(),
        "extent": instance.extent.round(4).tolist(),
        "box": instance.box.round(4).tolist(),
        "upright_box": serialise_box(instance.upright_box),
        "score": round(instance.score, 4),
        "voxels": len(instance.points),
        "goal": goal and _serialise_goal(goal),
    }


def _serialise_goal(goal: GoalPose) -> dict[str, Any]:
    return {
        "position": goal.world_from_robot[:3, 3].round(4).tolist(),
        "world_from_robot": goal.world_from_robot.round(6).tolist(),
        "nav2_pose": [round(value, 4) for value in (*goal.position, goal.yaw)],
        "distance": round(goal.distance, 4),
        "path_length": round(goal.path_length, 4),
    }
