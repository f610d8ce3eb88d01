"""`frontiers.json`. docs/reference/map-formats.md describes the format; every string key here is part of it."""

import json
from collections.abc import Sequence
from pathlib import Path

from scene4d.freeocc.exports.navigation import Frontier
from scene4d.io.files import write_text

FRONTIERS_FILE_NAME = "frontiers.json"
VERSION = 1


def write_frontiers(path: Path, frontiers: Sequence[Frontier], robot_radius: float) -> None:
    """Write `frontiers` atomically, in the frame of their floor plan."""
    rows = [
        {
            "nav2_pose": [round(value, 4) for value in (*frontier.goal.position, frontier.goal.yaw)],
            "path_length": round(frontier.goal.path_length, 4),
            "length": round(frontier.length, 4),
            "positions": frontier.positions.round(4).tolist(),
        }
        for frontier in frontiers
    ]
    write_text(path, json.dumps({"version": VERSION, "robot_radius": robot_radius, "frontiers": rows}) + "\n")
