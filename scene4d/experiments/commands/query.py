"""`scene4d query`."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.experiments.specs.query import QueryConfig
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.answers import answer_query
from scene4d.freeocc.storage import load_map
from scene4d.io.files import write_text
from scene4d.io.occupancy import write_occupancy
from scene4d.report.queries import write_query_report
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


def run(config: QueryConfig, output_directory: Path) -> None:
    """Print the instances of a text in a saved map with their goal poses, and write them with a report."""
    device = resolve_device(config.device)
    index = MapIndex(load_map(config.map, device), config.voxel_size)
    answer = answer_query(index, config.text, _build_navigator(index.map, config), config.min_score)
    result = json.dumps(answer.content, ensure_ascii=False)
    print(result if config.format == "json" else _format_table(answer.content), flush=True)

    write_text(output_directory / "instances.json", result + "\n")
    if answer.instances:
        occupancy = index.project_instance(answer.instances[0], config.text, device)
        write_occupancy(output_directory / "occupancy.npz", occupancy)
    write_query_report(output_directory, index.map, answer)
    if config.format == "text":
        print(f"Report: {output_directory / 'report.html'}")


def _build_navigator(scene_map: SceneMap, config: QueryConfig) -> Navigator | None:
    """Return None for a map that has no floor plan, unless `start` was given."""
    try:
        plan = build_floor_plan(scene_map)
    except UserError as error:
        if config.start is not None:
            raise
        logger.warning("There are no goal poses. %s", error)
        return None
    navigator = Navigator(plan, config.robot_radius, None if config.start is None else np.array(config.start))
    if config.start is not None and not navigator.is_reachable.any():
        raise UserError(f"start={config.start} is not on free floor for robot_radius={config.robot_radius:g}.")
    return navigator


def _format_table(content: dict[str, Any]) -> str:
    rows = content["instances"]
    if not rows:
        return f"'{content['text']}' was not found in this map."
    lines = [
        f"'{content['text']}': {len(rows)} instance{'s' * (len(rows) > 1)} (unit: {content['unit']})",
        f"{'':>3}  {'position x y z':>23}  {'extent x y z':>23}  score  voxels  {'Nav2 goal x y yaw':>23}  object",
    ]
    for rank, row in enumerate(rows, 1):
        goal = _format_vector(row["goal"]["nav2_pose"]) if row["goal"] else "none"
        name = f"{row['object_id']} {row['label']}" if row["object_id"] else "none"
        geometry = f"{_format_vector(row['position'])}  {_format_vector(row['extent'])}"
        lines.append(f"{rank:>3}  {geometry}  {row['score']:5.2f}  {row['voxels']:6}  {goal:>23}  {name}")
    return "\n".join(lines)


def _format_vector(values: list[float]) -> str:
    return " ".join(f"{value:7.3f}" for value in values)
