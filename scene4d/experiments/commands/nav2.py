"""`scene4d nav2`."""

from pathlib import Path
from typing import Any

import numpy as np

from scene4d.experiments.specs.nav2 import Nav2Config
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.frontiers_file import FRONTIERS_FILE_NAME, write_frontiers
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.storage import load_map
from scene4d.io.nav2 import FILE_NAME, write_nav2
from scene4d.io.occupancy import FREE, OCCUPIED
from scene4d.report.floor_plans import draw_floor_plan_figures
from scene4d.report.page import write_report


def run(config: Nav2Config, output_directory: Path) -> None:
    """Write the Nav2 map of a saved map, its frontiers and its report."""
    scene_map = load_map(config.map, "cpu")
    settings: dict[str, Any] = config.get_plan_settings() | {"up": config.up, "camera_height": config.camera_height}
    plan = build_floor_plan(scene_map, **settings)
    write_nav2(output_directory / FILE_NAME, plan)
    frontiers = Navigator(plan, config.robot_radius).find_frontiers()
    write_frontiers(output_directory / FRONTIERS_FILE_NAME, frontiers, config.robot_radius)

    free_area = float((plan.state == FREE).sum()) * plan.resolution**2
    occupied_area = float((plan.state == OCCUPIED).sum()) * plan.resolution**2
    camera_height = float(np.median((plan.map_from_world @ scene_map.world_from_cameras)[:, 2, 3]))
    metrics = {"nav2/free_m2": free_area, "nav2/occupied_m2": occupied_area, "nav2/camera_height_m": camera_height}
    metrics["nav2/poses_on_free_cells"] = float((plan.state[*plan.locate_cells(plan.path).T] == FREE).mean())
    metrics["nav2/frontiers"] = len(frontiers)
    protocol = settings | {"robot_radius": config.robot_radius}
    figures = draw_floor_plan_figures(plan, frontiers)
    write_report(output_directory, f"Nav2 map of {config.map}", metrics, protocol, figures)
    print(
        f"{free_area:.1f} m² are free and {occupied_area:.1f} m² occupied. "
        f"The camera was {camera_height:.2f} m above the floor. Reachable frontiers: {len(frontiers)}."
    )
    print(f"Map: {output_directory / FILE_NAME}")
