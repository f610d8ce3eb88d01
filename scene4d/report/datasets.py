"""Figures of a driving dataset's own labels on its images."""

from collections.abc import Sequence

import numpy as np

from scene4d.geometry.se3_torch import compose_poses, invert_pose
from scene4d.io.driving import DrivingSample
from scene4d.report.boxes import draw_box_edges
from scene4d.report.colours import DRIVING_DEPTH_RANGE_M, get_class_colours
from scene4d.report.overlays import blend_depth
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_depth_colour_bar, append_legend, draw_labels, make_legend, tile_images

_MAX_COLUMNS = 2
_MAX_SPARSE_FRACTION = 0.4  # of the pixels


def draw_frame_labels(sample: DrivingSample, camera_names: Sequence[str], box_classes: Sequence[str]) -> FigureImage:
    """Draw the depth and the boxes of the first timestamp of `sample` on each of its images."""
    tiles = [image.movedim(0, -1).numpy().copy() for image in sample.images[0]]
    if sample.depth is not None:
        depths = map(_upsample_depth, sample.depth[0].numpy())
        tiles = [blend_depth(tile, depth, DRIVING_DEPTH_RANGE_M) for tile, depth in zip(tiles, depths, strict=True)]
    legend = []
    if sample.boxes is not None:
        vehicle_from_camera = sample.vehicle_from_camera
        if sample.world_from_camera is not None and sample.world_from_vehicle is not None:  # at the exposure times
            vehicle_from_camera = compose_poses(invert_pose(sample.world_from_vehicle[0]), sample.world_from_camera[0])
        boxes = sample.boxes[0][sample.boxes.valid[0]]
        colours = get_class_colours(box_classes)
        camera_from_vehicle = invert_pose(vehicle_from_camera.double())
        for corners, label in zip(boxes.compute_corners(), boxes.label.tolist(), strict=True):
            draw_box_edges(tiles, sample.camera, camera_from_vehicle, corners, colours[label].tolist())
        legend = make_legend(boxes.label.numpy(), box_classes, colours)
    tiles = [draw_labels(tile, [(name, (0, 0))]) for tile, name in zip(tiles, camera_names, strict=True)]
    figure = tile_images(tiles, min(len(tiles), _MAX_COLUMNS))
    if sample.depth is not None:
        figure = append_depth_colour_bar(figure)
    return append_legend(figure, legend) if legend else figure


def _upsample_depth(depth: np.ndarray) -> np.ndarray:
    """Double the size. A LiDAR point stays one pixel, so that it is drawn as a dot."""
    is_sparse = np.count_nonzero(depth) < _MAX_SPARSE_FRACTION * depth.size
    return np.kron(depth, [[1, 0], [0, 0]] if is_sparse else np.ones((2, 2)))
