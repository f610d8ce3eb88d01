"""Where a round robot can go on a floor plan: reachable cells, goal poses beside objects, and frontiers."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Bool, Float, Float64, Int64
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.graph import MCP_Geometric

from scene4d.geometry.se3 import invert_pose
from scene4d.io.nav2 import FloorPlan
from scene4d.io.occupancy import FREE, UNKNOWN
from scene4d.utils.errors import UserError

_MAX_START_DISTANCE_M = 0.5  # beyond the robot's radius, from its position to a cell where it fits
_MAX_GOAL_DISTANCE_M = 2.0  # beyond the robot's radius, from a goal to its object
_GOAL_MARGIN_M = 0.1  # between the robot and the object, where there is space for it
_DETOUR_WEIGHT = 0.3  # the cost of a metre of path from a viewpoint, against that of a metre from the object
_MIN_UNKNOWN_AREA_M2 = 0.5
_MIN_FRONTIER_LENGTH_M = 0.3
_MAX_FRONTIER_DISTANCE_M = 0.3  # beyond the robot's radius, from a reachable cell


@dataclass(frozen=True)
class GoalPose:
    """A pose on the floor, in the floor plan's frame."""

    position: tuple[float, float]  # of the robot's centre, in metres
    yaw: float  # radians anticlockwise from the x axis; it faces the target
    distance: float  # from `position` to the object's footprint or to the frontier, in metres
    world_from_robot: Float64[np.ndarray, "4 4"]  # the same pose in the trajectory's frame: x forward, y left, z up
    path: Float64[np.ndarray, "n 2"]  # the cell centres of a shortest collision-free path from the start
    path_length: float  # in metres


@dataclass(frozen=True)
class Frontier:
    """A stretch of the boundary between free and unknown floor."""

    positions: Float64[np.ndarray, "n 2"]  # the centres of its free cells
    length: float  # approximately, in metres
    goal: GoalPose  # it faces the unknown space at the frontier's middle


class Navigator:
    """The cells of a floor plan that a round robot can reach without overlapping an occupied or unknown cell.

    Args:
        plan: The floor plan. All positions are in its frame, whose z is up.
        robot_radius: In metres.
        start: The robot's position. None is the camera's last, within the region that holds most of its path.

    Attributes:
        is_reachable: [X, Y] mask of the cells that the robot's centre can reach. It may be empty.
    """

    def __init__(self, plan: FloorPlan, robot_radius: float, start: Float[np.ndarray, "2"] | None = None) -> None:
        if not isinstance(robot_radius, int | float) or not 0 <= robot_radius < np.inf:
            raise UserError(f"robot_radius must be a number of metres >= 0, got {robot_radius!r}.")
        self.plan = plan
        self.robot_radius = robot_radius
        # The half cell is from the centre of the nearest cell that is not free to its edge.
        is_traversable = compute_clearance(plan.state == FREE) - 0.5 >= robot_radius / plan.resolution
        regions, _ = ndimage.label(is_traversable)
        starts = plan.path if start is None else np.reshape(start, (1, 2))
        start_cells = self._snap_to_cells(starts, is_traversable)
        self.is_reachable = is_traversable & (regions == np.bincount(regions[*start_cells.T], minlength=1).argmax())
        self._start_cells = start_cells[self.is_reachable[*start_cells.T]][-1:]

    @cached_property
    def _path_tree(self) -> MCP_Geometric:
        return self._run_dijkstra(self.is_reachable, self._start_cells)[0]

    def find_goal_pose(
        self,
        centre: Float[np.ndarray, " axes"],
        extent: Float[np.ndarray, " axes"],
        yaw: float = 0.0,
        viewpoints: Float[np.ndarray, "views axes"] | None = None,
    ) -> GoalPose | None:
        """Return a reachable pose beside an upright box that faces it, or None if there is none within 2 m.

        Args:
            centre: Of the box. As in the other arguments, only x and y are used.
            extent: The box's side lengths along its own axes.
            yaw: The box's rotation about z, in radians.
            viewpoints: Positions from which the object was seen. They keep the goal on that side of a wall.
        """
        centre = np.asarray(centre, float)[:2]
        half_extent = np.asarray(extent, float)[:2] / 2
        max_distance = self.robot_radius + _MAX_GOAL_DISTANCE_M
        viewpoints = np.zeros((0, 2)) if viewpoints is None else np.asarray(viewpoints, float)[:, :2]
        window = self._get_window(np.vstack([centre, viewpoints]), np.linalg.norm(half_extent) + max_distance)
        window_start = [axis.start for axis in window]
        cells = np.argwhere(self.is_reachable[window])
        positions = self.plan.compute_centres(cells + window_start)
        box_axes = np.array([[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]])
        distances = np.linalg.norm((np.abs((positions - centre) @ box_axes) - half_extent).clip(0), axis=1)
        costs = np.where(distances <= max_distance, np.abs(distances - self.robot_radius - _GOAL_MARGIN_M), np.inf)
        if len(view_cells := self._snap_to_cells(viewpoints, self.is_reachable)):
            path_lengths = self._run_dijkstra(self.is_reachable[window], view_cells - window_start)[1]
            costs += _DETOUR_WEIGHT * path_lengths[*cells.T]
        if not np.isfinite(costs).any():
            return None
        best = costs.argmin()
        return self._make_goal_pose(cells[best] + window_start, centre, float(distances[best]))

    def find_frontiers(self) -> list[Frontier]:
        """Return the frontiers (Yamauchi, 1997) that the robot can drive up to, the shortest path first.

        Those narrower than the robot are left out, as are those of unknown pockets, such as the shadow of a chair.
        """
        resolution = self.plan.resolution
        is_free = self.plan.state == FREE
        # The padding joins the unknown cells at the border to the unknown space beyond it.
        regions, _ = ndimage.label(np.pad(self.plan.state == UNKNOWN, 1, constant_values=True))
        is_large = np.bincount(regions.ravel()) * resolution**2 >= _MIN_UNKNOWN_AREA_M2
        is_unexplored = (is_large[regions] & (regions > 0))[1:-1, 1:-1]
        step_count = math.ceil((self.robot_radius + _MAX_FRONTIER_DISTANCE_M) / resolution)
        is_approachable = ndimage.binary_dilation(self.is_reachable, iterations=step_count, mask=is_free)
        labels, _ = ndimage.label(is_approachable & ndimage.binary_dilation(is_unexplored), np.ones((3, 3)))
        min_length = max(2 * self.robot_radius, _MIN_FRONTIER_LENGTH_M)
        groups = [
            self.plan.compute_centres(np.transpose(cells))
            for cells in ndimage.value_indices(labels, ignore_value=0).values()
        ]
        groups = [group for group in groups if np.linalg.norm(np.ptp(group, axis=0)) + resolution >= min_length]
        if not groups:
            return []
        middles = np.array([group[np.linalg.norm(group - group.mean(0), axis=1).argmin()] for group in groups])
        goal_cells = self._snap_to_cells(middles, self.is_reachable, np.inf)
        frontiers = []
        for group, middle, cell in zip(groups, middles, goal_cells, strict=True):
            window = self._get_window(middle[None], min_length)
            unknown_cells = np.argwhere(is_unexplored[window]) + [axis.start for axis in window]
            target = self.plan.compute_centres(unknown_cells).mean(0)
            goal = self._make_goal_pose(cell, target, float(np.linalg.norm(self.plan.compute_centres(cell) - middle)))
            frontiers.append(Frontier(group, len(group) * resolution, goal))
        return sorted(frontiers, key=lambda frontier: frontier.goal.path_length)

    def _make_goal_pose(self, cell: np.ndarray, target: np.ndarray, distance: float) -> GoalPose:
        path = self.plan.compute_centres(np.array(self._path_tree.traceback(cell)))
        path_length = float(np.linalg.norm(np.diff(path, axis=0), axis=1).sum())
        position = path[-1]
        offset_x, offset_y = target - position
        yaw = float(np.arctan2(offset_y, offset_x))
        map_from_robot = np.eye(4)
        map_from_robot[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
        map_from_robot[:2, 3] = position
        world_from_robot = invert_pose(self.plan.map_from_world) @ map_from_robot
        return GoalPose((float(position[0]), float(position[1])), yaw, distance, world_from_robot, path, path_length)

    def _run_dijkstra(self, is_passable: np.ndarray, start_cells: np.ndarray) -> tuple[MCP_Geometric, np.ndarray]:
        """Return the shortest-path tree from `start_cells`, and each cell's geodesic distance in metres."""
        tree = MCP_Geometric(np.where(is_passable, self.plan.resolution, -1.0))  # a negative cost is impassable
        return tree, tree.find_costs(start_cells)[0]

    def _get_window(self, positions: np.ndarray, margin: float) -> tuple[slice, ...]:
        """Return the slices of the plan that cover `positions` and `margin` metres around them."""
        starts = self.plan.locate_cells(positions.min(0) - margin).clip(0)
        stops = (self.plan.locate_cells(positions.max(0) + margin) + 1).clip(0)
        return tuple(slice(start, stop) for start, stop in zip(starts, stops, strict=True))

    def _snap_to_cells(
        self, positions: np.ndarray, mask: np.ndarray, margin: float = _MAX_START_DISTANCE_M
    ) -> Int64[np.ndarray, "n 2"]:
        """Return the cell of `mask` nearest to each position, for those with one within the radius plus `margin`."""
        cells = np.argwhere(mask)
        max_distance = self.robot_radius + margin
        tree = KDTree(self.plan.compute_centres(cells), balanced_tree=False)
        distances, indices = tree.query(positions, distance_upper_bound=max_distance)
        return cells[indices[np.isfinite(distances)]]


def compute_clearance(mask: Bool[np.ndarray, "x y"]) -> Float[np.ndarray, "x y"]:
    """Return the distance in cells to the nearest cell that is outside `mask` or outside the array."""
    return cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
