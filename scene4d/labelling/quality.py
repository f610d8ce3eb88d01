"""The density of the labels, and their error against a held-out scan."""

import numpy as np
import torch
from jaxtyping import Float32

from scene4d.datamodules.driving.lidar import Scan
from scene4d.datamodules.driving.pixels import rasterise_nearest_depth
from scene4d.geometry.se3 import transform_points_float32
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.labelling.elevation import estimate_elevation
from scene4d.labelling.pipeline import Labeller


def measure_label_quality(labeller: Labeller, clip: int, frame_count: int) -> dict[str, float]:
    """Return the metrics of `frame_count` evenly spaced frames in the first segment of a labelled clip."""
    segment = labeller.split_into_segments(clip)[0]
    scans = labeller.read_scans(clip, segment)
    frames = [chunk[len(chunk) // 2] for chunk in np.array_split(segment, min(frame_count, len(segment)))]
    keys = [labeller.get_label_key(clip, frame) for frame in frames]
    depth_pairs = [_predict_held_out_scan(labeller, clip, frame, scans) for frame in frames]
    predicted, ground_truth = (np.concatenate(depth_maps) for depth_maps in zip(*depth_pairs, strict=True))

    labelled_pixel_count = sum(int(np.count_nonzero(labeller.directory.read_depth(*key))) for key in keys)
    scan_pixel_count = max(int(np.count_nonzero(ground_truth)), 1)
    metrics = {
        "labels/density": labelled_pixel_count / scan_pixel_count,
        "labels/pixels_with_depth": labelled_pixel_count / ground_truth.size,
    }
    has_both = (ground_truth > 0) & (predicted > 0)
    if has_both.any():
        relative_errors = np.abs(predicted - ground_truth)[has_both] / ground_truth[has_both]
        metrics["left_out/median_error"] = np.median(relative_errors)
        metrics["left_out/mean_error"] = relative_errors.mean()
        metrics["left_out/covered"] = has_both.sum() / scan_pixel_count
    if labeller.config.grid:
        counts = [np.bincount(labeller.directory.read_occupancy(*key).ravel(), minlength=256) for key in keys]
        label_fractions = np.sum(counts, 0) / np.sum(counts)
        metrics["labels/voxels_free"] = label_fractions[FREE_LABEL]
        metrics["labels/voxels_occupied"] = label_fractions[1:IGNORE_LABEL].sum()
    return {name: float(value) for name, value in metrics.items()}


def _predict_held_out_scan(
    labeller: Labeller, clip: int, frame: int, scans: list[Scan]
) -> tuple[Float32[np.ndarray, "c h w"], Float32[np.ndarray, "c h w"]]:
    """Return the depth that is labelled without the points of the frame's own scan, and that scan's depth.

    The held-out scan's boxes stay in the scene.
    """
    _, time_us = labeller.get_label_key(clip, frame)
    held_out_index = int(np.abs(np.array([scan.time_us for scan in scans]) - time_us).argmin())
    held_out = scans[held_out_index]
    remaining_scans = list(scans)
    remaining_scans[held_out_index] = held_out.replace(points=held_out.points[:0], offsets=None, classes=None)
    scene = labeller.build_scene(remaining_scans, estimate_elevation(remaining_scans))
    views = labeller.make_frame_views(clip, frame, scene)
    points = transform_points_float32(scene.scene_from_scans[held_out_index], held_out.points.numpy())
    scan_depth = []
    for view in views.cameras:
        _, pixels, camera_points = view.project_points(points)
        depth = rasterise_nearest_depth(torch.from_numpy(pixels), torch.from_numpy(camera_points[:, 2]), view.size)
        scan_depth.append(depth.numpy())
    return labeller.render_frame_depth(scene, views), np.stack(scan_depth)
