"""Validation of a benchmarked map against the recording's own poses and depth."""

import numpy as np
import torch

from scene4d.freeocc.evaluation import compute_tracking_metrics
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import OCCUPIED

_MAX_ATE_CM = 6.0
_MAX_CHECKED_DEPTH_M = 4.0


def require(condition, failure_message):
    if not condition:
        raise SystemExit(f"Wrong result: {failure_message}")


def validate_map(recording, mapper, occupancy):
    """Return one line of metrics, or exit if they show a wrong result."""
    poses = mapper.trajectory()
    is_metric = mapper.map.metric
    require(len(poses) >= 0.98 * len(recording), f"only {len(poses)} of {len(recording)} frames were tracked")
    summary = f"{len(poses)} of {len(recording)} frames tracked"
    scale = 1.0
    if recording.poses:
        metrics = compute_tracking_metrics(poses, recording.poses, len(recording))
        ate_cm = metrics["trajectory/ate_rigid_cm" if is_metric else "trajectory/ate_cm"]
        scale = 1.0 if is_metric else metrics["trajectory/scale"]
        stationary_ate_cm = 100 * np.linalg.norm(np.std([pose[:3, 3] for pose in recording.poses.values()], 0))
        require(ate_cm < min(_MAX_ATE_CM, 0.6 * stationary_ate_cm), f"the ATE is {ate_cm:.1f} cm")
        summary += f", ATE {ate_cm:.2f} cm after a {'rigid' if is_metric else 'Sim(3)'} fit"
    coverage = _measure_depth_coverage(recording, poses, scale, occupancy)
    if coverage is not None:
        require(coverage > (0.95 if is_metric else 0.7), f"only {coverage:.0%} of the depth is in occupied voxels")
        summary += f", {coverage:.1%} of the depth in occupied voxels"
    if mapper.semantics:
        labelled_fraction = (occupancy.label[occupancy.state == OCCUPIED] > 0).mean()
        require(labelled_fraction > 0.6, f"only {labelled_fraction:.0%} of the occupied voxels have a label")
        summary += f", {labelled_fraction:.0%} of them labelled"
    return summary


def _measure_depth_coverage(recording, poses, scale, occupancy):
    """Return the fraction of about ten frames' depth points that lie in occupied voxels, or None without depth."""
    occupied_count = 0
    point_count = 0
    for index in list(poses)[:: len(poses) // 10 + 1]:
        frame = recording[index]
        if frame.depth is None:
            continue
        is_valid = (frame.depth > 0) & (frame.depth < _MAX_CHECKED_DEPTH_M)
        points = (frame.camera.compute_rays().numpy() * frame.depth[..., None])[is_valid][::50] / scale
        voxels, is_inside = occupancy.grid.locate_points(torch.from_numpy(transform_points(poses[index], points)))
        occupied_count += (occupancy.state[tuple(voxels[is_inside].numpy().T)] == OCCUPIED).sum()
        point_count += len(points)
    return occupied_count / point_count if point_count else None
