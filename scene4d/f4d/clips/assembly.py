"""Assembly of windows, each in its own world frame, into one trajectory: by Sim(3) stitching or a pose graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float64
from torch import Tensor

from scene4d.f4d.clips.window import DepthMaps, WindowPoses
from scene4d.geometry.alignment import Similarity, align_poses
from scene4d.geometry.pose_graph import PoseGraphEdges, PositionPriors, estimate_motion_weight, solve_pose_graph
from scene4d.geometry.se3_torch import interpolate_poses, invert_pose
from scene4d.geometry.stitching import align_point_maps
from scene4d.geometry.tensors import TensorFields
from scene4d.utils.errors import make_unknown_choice_error

ASSEMBLY_METHODS = ("stitch", "stitch_masked", "pose_graph", "pose_graph_motion")
_STITCHING_METHODS = ("stitch", "stitch_masked")
_MAX_STITCHING_POINTS = 50_000

DepthReader = Callable[[int, slice], DepthMaps]  # takes a window's index and rows within it


@dataclass
class RigTrajectory(TensorFields):
    """The poses of every camera at n timestamps."""

    times: Float64[Tensor, "n c"]  # exposure times, in seconds from the clip's first
    world_from_camera: Float64[Tensor, "n c 4 4"]
    depth_scale: Float64[Tensor, "n"]  # the factor that stitching applies to the timestamp's lengths


class Assembler:
    """Joins windows as they arrive. A timestamp belongs to the first window that holds it.

    Attributes:
        stitch_fallback_count: The overlaps that stitching aligned by their poses, because depth did not constrain it.
    """

    def __init__(self, method: str, read_depth_maps: DepthReader, motion_weight: float | None = None) -> None:
        """With `motion_weight` None, the motion prior's weight is estimated from the overlaps."""
        if method not in ASSEMBLY_METHODS:
            raise make_unknown_choice_error("assembly", method, ASSEMBLY_METHODS)
        self.method = method
        self.read_depth_maps = read_depth_maps
        self.motion_weight = motion_weight
        self.stitch_fallback_count = 0
        self._windows: list[WindowPoses] = []
        self._segments: list[RigTrajectory] = []  # each window's new timestamps
        self._world_from_window = Similarity.identity()

    def add_window(self, window: WindowPoses) -> RigTrajectory:
        """Return the window's new timestamps, chained to the earlier windows. A pose graph revises them in `finish`."""
        overlap = 0
        if self._windows:
            overlap = self._windows[-1].stop - window.start
            self._world_from_window = self._world_from_window @ self._align_overlap(window, overlap)
        world_from_camera = self._world_from_window.transform_poses(window.world_from_camera[overlap:])
        depth_scale = world_from_camera.new_full((len(world_from_camera),), self._world_from_window.scale)
        segment = RigTrajectory(window.times[overlap:], world_from_camera, depth_scale)
        self._windows.append(window)
        self._segments.append(segment)
        return segment

    def get_chained_trajectory(self) -> RigTrajectory:
        """Return all timestamps so far, without the pose graph."""
        return RigTrajectory.cat(self._segments)

    def finish(
        self, loop_edges: PoseGraphEdges | None = None, position_priors: PositionPriors | None = None
    ) -> RigTrajectory:
        """Return the whole clip. `loop_edges` and `position_priors` constrain the reference camera's pose graph."""
        trajectory = self.get_chained_trajectory()
        if self.method in _STITCHING_METHODS:
            return trajectory
        times = trajectory.times[:, 0]
        edges = PoseGraphEdges.cat([_make_window_edges(window) for window in self._windows])
        motion_weight = self.motion_weight if self.method == "pose_graph_motion" else 0.0
        if motion_weight is None:
            motion_weight = estimate_motion_weight(edges, times)
        initial_poses = trajectory.world_from_camera[:, 0]
        world_from_reference = solve_pose_graph(initial_poses, times, edges, motion_weight, loop_edges, position_priors)

        # Each camera keeps the offset from the reference trajectory, at its own exposure time, that its window gave it.
        # Both trajectories are interpolated within the window, so that exact windows stay exact.
        poses = []
        for window, segment in zip(self._windows, self._segments, strict=True):
            rows = slice(window.start, window.stop)
            window_from_reference = _interpolate_at(window.world_from_camera[:, 0], window.times[:, 0], segment.times)
            reference_from_camera = invert_pose(window_from_reference) @ window.world_from_camera[-len(segment.times) :]
            poses.append(
                _interpolate_at(world_from_reference[rows], times[rows], segment.times) @ reference_from_camera
            )
        return trajectory.replace(world_from_camera=torch.cat(poses))

    def _align_overlap(self, window: WindowPoses, overlap: int) -> Similarity:
        """Return `previous_from_window`, from the `overlap` timestamps that both windows hold."""
        previous = self._windows[-1]
        source_poses = window.world_from_camera[:overlap]
        target_poses = previous.world_from_camera[-overlap:]
        pose_alignment = align_poses(source_poses, target_poses)
        if self.method not in _STITCHING_METHODS:
            return pose_alignment
        window_index = len(self._windows)
        source_points, source_weights = self._sample_points(window_index, 0, source_poses)
        target_points, target_weights = self._sample_points(
            window_index - 1, window.start - previous.start, target_poses
        )
        point_alignment = align_point_maps(
            source_points, target_points, source_weights, target_weights, fallback_rotation=pose_alignment.rotation
        )
        if point_alignment is None:  # for example, the overlap shows only sky
            self.stitch_fallback_count += 1
            return pose_alignment
        return point_alignment

    def _sample_points(self, window_index: int, first_row: int, window_from_camera: Tensor) -> tuple[Tensor, Tensor]:
        """Return a pixel grid's points in the window's world frame, and their weights."""
        depth_maps = self.read_depth_maps(window_index, slice(first_row, first_row + len(window_from_camera)))
        stride = math.ceil(math.sqrt(depth_maps.depth.numel() / _MAX_STITCHING_POINTS))
        weights = depth_maps.confidence[..., ::stride, ::stride]
        if self.method == "stitch_masked":
            weights = weights * depth_maps.compute_foreground_mask()[..., ::stride, ::stride]
        return depth_maps.unproject(window_from_camera, stride), weights


def _make_window_edges(window: WindowPoses) -> PoseGraphEdges:
    return PoseGraphEdges.from_window(torch.arange(window.start, window.stop), window.world_from_camera[:, 0])


def _interpolate_at(poses: Tensor, times: Tensor, query_times: Tensor) -> Tensor:
    return interpolate_poses(poses, times, query_times.flatten()).unflatten(0, query_times.shape)
