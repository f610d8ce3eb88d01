"""`scene4d ros2`: run the node until it is stopped, and save its map."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scene4d.experiments.indoor.factory import build_mapper, build_semantics, build_slam, load_continued_map
from scene4d.experiments.specs.map import TRAJECTORY_FILE
from scene4d.experiments.specs.ros2 import Ros2Config
from scene4d.freeocc import storage
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import close_slam
from scene4d.io import nav2
from scene4d.io.files import write_metrics
from scene4d.io.trajectory import write_trajectory
from scene4d.report.console import print_metrics
from scene4d.report.floor_plans import draw_floor_plan_figures
from scene4d.report.page import write_report
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError, import_extra
from scene4d.utils.signals import defer_stop

if TYPE_CHECKING:
    from scene4d.ros.node import MappingNode

logger = logging.getLogger(__name__)


def run(config: Ros2Config, output_directory: Path) -> None:
    """A stop signal is the normal end of this command, so the run then counts as finished."""
    for module in ("cyclonedds", "rosbags"):
        import_extra(module, "ros2")
    from scene4d.ros.dds import Participant
    from scene4d.ros.node import MappingNode
    from scene4d.ros.sensors import SensorSettings

    map_path = output_directory / storage.FILE_NAME
    if map_path.exists():
        raise UserError(
            f"{output_directory} holds a map from a live camera, which cannot be resumed. To continue that map, "
            f"set map={output_directory} and choose another out=."
        )
    settings = SensorSettings(
        colour_topic=config.topics.colour,
        depth_topic=config.topics.depth,
        colour_info_topic=config.topics.colour_info,
        depth_info_topic=config.topics.depth_info,
        depth_scale=config.depth_scale,
        is_depth_registered=config.depth_registered,
        map_frame=config.frames.map,
        odom_frame=config.frames.odom,
    )
    next_save_time = time.monotonic() + config.save_interval

    def save_map_if_due(scene_map: SceneMap) -> None:
        nonlocal next_save_time
        if not config.is_read_only and time.monotonic() >= next_save_time:
            storage.save_map(map_path, scene_map)
            next_save_time = time.monotonic() + config.save_interval

    device = resolve_device(config.device)
    with ExitStack() as exit_stack:
        slam = build_slam(config.slam | ({"lag": 0} if "lag" in config.slam else {}), config.mode, device)
        exit_stack.callback(close_slam, slam)
        saved_map = load_continued_map(config.map, config.mapper, device)
        semantics = None if config.is_read_only else build_semantics(config.semantics, device, generated=False)
        mapper = build_mapper(config, semantics, device, slam, scene_map=saved_map)
        exit_stack.enter_context(mapper)
        participant = Participant(
            config.node_name, config.namespace, config.domain_id, config.discovery, config.distribution
        )
        node = MappingNode(
            exit_stack.enter_context(participant),
            mapper,
            settings,
            uses_odometry_poses=isinstance(slam, GivenPoses),
            publish_interval=config.publish_interval,
            robot_radius=config.robot_radius,
            camera_height=config.camera_height,
            plan_settings=config.get_plan_settings(),
            after_publishing=save_map_if_due,
        )
        logger.info(
            "Listening to %s in domain %d (%s). Ctrl-C stops.",
            settings.colour_topic,
            config.domain_id,
            config.discovery,
        )
        with defer_stop() as stop_event:
            try:
                node.run(stop_event, config.duration)
            finally:  # an error, such as a limit of the map's size, must not lose the map
                _save_results(config, output_directory, node, mapper)


def _save_results(config: Ros2Config, output_directory: Path, node: "MappingNode", mapper: Mapper) -> None:
    if not node.stamps:
        raise UserError(f"No frame was received. {node.last_warning or node.sensors.describe_missing_input()}")
    figures = {}
    if not config.is_read_only:
        logger.info("Finishing and saving the map.")
        scene_map = mapper.map
        try:
            mapper.finish()
            scene_map = node.publish_map(mapper.map)
        finally:  # after an error, the map is saved in the tracker's frame
            if scene_map.keyframes:
                storage.save_map(output_directory / storage.FILE_NAME, scene_map)
        if plan := node.map_publisher.plan:
            nav2.write_nav2(output_directory / nav2.FILE_NAME, plan)
            figures = draw_floor_plan_figures(plan)
    map_from_world = compute_floor_from_world(node.floor) if node.floor else np.eye(4)
    poses = dict(sorted(mapper.trajectory().items()))
    stamps = [node.stamps[index] for index in poses]
    write_trajectory(output_directory / TRAJECTORY_FILE, stamps, [map_from_world @ pose for pose in poses.values()])
    metrics = {
        "ros/received_frames": node.sensors.received_count,
        "ros/mapped_frames": len(node.stamps),
        "ros/dropped_frames": node.sensors.received_count - len(node.stamps),
        "ros/queries": node.query_count,
        "trajectory/tracked": len(poses) / len(node.stamps),
        "map/keyframes": len(mapper.map.keyframes),
        "map/gaussians": len(mapper.map.gaussians),
    }
    protocol = {
        **mapper.slam.protocol,
        "topics": config.topics.model_dump(),
        "frame": "floor" if node.floor else "trajectory",
    }
    write_metrics(output_directory, metrics, protocol)
    write_report(output_directory, f"ROS 2 node on {config.topics.colour}", metrics, protocol, figures)
    print_metrics(output_directory, metrics)
