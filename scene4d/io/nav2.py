"""A 2D occupancy grid as Nav2's map_server loads it: a PGM image, and a YAML file that names it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from jaxtyping import Float, Float64, Int64, Integer, UInt8
from PIL import Image

from scene4d.io.files import atomic_write, write_text

FILE_NAME = "nav2.yaml"
VERSION = 1
_PIXEL_VALUES = np.array([205, 254, 0], np.uint8)  # of unknown, free and occupied
# A pixel is free if 1 - value / 255 is below free_thresh, so the common 0.25 would read unknown (0.1961) as free.
_SERVER_SETTINGS = {"mode": "trinary", "negate": 0, "occupied_thresh": 0.65, "free_thresh": 0.196}


@dataclass
class FloorPlan:
    """A 2D occupancy grid in the map frame, whose z is up and 0 on the floor. Lengths are in metres."""

    state: UInt8[np.ndarray, "x y"]  # as in `Occupancy`
    origin: tuple[float, float]  # the minimum corner
    resolution: float  # the side of a cell
    map_from_world: Float64[np.ndarray, "4 4"]  # the world frame is the trajectory's
    heights: tuple[float, float]  # between which a surface is an obstacle
    path: Float64[np.ndarray, "poses 2"]  # the camera's positions, in the order in which they were visited

    def locate_cells(self, positions: Float[np.ndarray, "*batch 2"]) -> Int64[np.ndarray, "*batch 2"]:
        """Return the index into `state` of the cell that contains each position; it may be out of bounds."""
        return np.floor((np.asarray(positions) - self.origin) / self.resolution).astype(np.int64)

    def compute_centres(self, cells: Integer[np.ndarray, "*batch 2"]) -> Float64[np.ndarray, "*batch 2"]:
        """Return the position of the centre of each cell."""
        return (cells + 0.5) * self.resolution + self.origin

    def to_image(self) -> UInt8[np.ndarray, "rows columns"]:
        """Return the greyscale view from above, with x to the right and y up."""
        return _PIXEL_VALUES[self.state.T[::-1]]


def write_nav2(path: Path, plan: FloorPlan) -> None:
    """Write the YAML file `path`, and the PGM image beside it. The server ignores the `scene4d` entry."""
    image_path = path.with_suffix(".pgm")
    with atomic_write(image_path) as temporary_path:
        Image.fromarray(plan.to_image()).save(temporary_path)
    content = {
        "image": image_path.name,
        "resolution": plan.resolution,
        "origin": [round(value, 6) for value in (*plan.origin, 0.0)],
        **_SERVER_SETTINGS,
        "scene4d": {
            "version": VERSION,
            "heights": list(plan.heights),
            "map_from_world": plan.map_from_world.round(9).tolist(),
        },
    }
    write_text(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True))
