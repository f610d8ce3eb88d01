"""A map that no longer changes, with what its viewer derives from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float, Float64

from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.mesh import build_mesh
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.projection.projector import compute_class_scores, grid_around, project_gaussians
from scene4d.freeocc.query import COARSE_VOXEL_SIZE
from scene4d.freeocc.storage import load_map
from scene4d.io.mesh import Mesh
from scene4d.io.occupancy import Occupancy, read_occupancy
from scene4d.io.trajectory import read_trajectory
from scene4d.report.top_view import estimate_level_axes
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError


@dataclass(eq=False)
class MapSnapshot:
    """Everything that is derived from the map is computed when it is first needed, and kept."""

    map: SceneMap
    camera_positions: Float64[np.ndarray, "frames 3"]
    load_occupancy: Callable[[], Occupancy]
    is_live: bool = False
    _meshes: dict[int, Mesh] = field(default_factory=dict, init=False)  # by budget
    _navigators: dict[float, Navigator] = field(default_factory=dict, init=False)  # by radius

    @classmethod
    def open(cls, path: Path, device: Device) -> Self:
        """Open a run directory, with the trajectory and occupancy that it saved, or a map file alone."""
        scene_map = load_map(path, device)
        if not scene_map.keyframes:
            raise UserError(f"The map {path} is empty.")
        trajectory_path = path / "trajectory.txt"
        poses = read_trajectory(trajectory_path)[1] if trajectory_path.exists() else scene_map.world_from_cameras
        if (occupancy_path := path / "occupancy.npz").exists():
            return cls(scene_map, poses[:, :3, 3], lambda: read_occupancy(occupancy_path))
        return cls(scene_map, poses[:, :3, 3], lambda: project_surfaces(scene_map, COARSE_VOXEL_SIZE, None, device))

    @cached_property
    def occupancy(self) -> Occupancy:
        """Loaded when the voxels are first shown."""
        return self.load_occupancy()

    @cached_property
    def gaussian_centres(self) -> Float64[np.ndarray, "n 3"]:
        """In the world frame."""
        return self.map.gaussians.compute_centres(self.map.world_from_cameras)

    @cached_property
    def level_from_world(self) -> Float64[np.ndarray, "3 3"]:
        """The rotation into a frame with z up."""
        return estimate_level_axes(self.map.world_from_cameras)

    @property
    def origin(self) -> Float64[np.ndarray, "3"]:
        """Subtracted from all positions, since the browser has float32 and a map may be georeferenced."""
        return self.map.world_from_cameras[0, :3, 3]

    def build_mesh(self, budget: int) -> Mesh:
        """Return a mesh of at most `budget` triangles, labelled with the classes of the occupancy."""
        if budget not in self._meshes:
            # A surface has one Gaussian per cell of the map's spacing, and about two triangles per mesh voxel.
            voxel_size = self.map.spacing * max(2 * len(self.map.gaussians) / budget, 1) ** 0.5
            while len((mesh := build_mesh(self.map, voxel_size, self.occupancy.names or None)).faces) > budget:
                voxel_size *= 1.1 * (len(mesh.faces) / budget) ** 0.5
            self._meshes[budget] = mesh
        return self._meshes[budget]

    def build_navigator(self, robot_radius: float) -> Navigator:
        """Return the planner on the map's floor plan, or raise `UserError` if the map has none."""
        if robot_radius not in self._navigators:
            self._navigators[robot_radius] = Navigator(build_floor_plan(self.map), robot_radius)
        return self._navigators[robot_radius]

    def compute_heights(self, points: Float[np.ndarray, "n 3"]) -> Float64[np.ndarray, "n"]:
        """Return the heights of world points above the highest camera."""
        up = self.level_from_world[2]
        return points @ up - (self.map.world_from_cameras[:, :3, 3] @ up).max()


def project_surfaces(scene_map: SceneMap, voxel_size: float, classes: list[str] | None, device: Device) -> Occupancy:
    """Return the labelled occupied voxels. Free space is not drawn, so it is not computed."""
    grid = grid_around(scene_map.extent(), voxel_size)
    names, scores = compute_class_scores(scene_map, classes)
    return project_gaussians(scene_map.get_world_gaussians(np.array(grid.origin)), scores, grid, names, device=device)
