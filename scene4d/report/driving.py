"""Figures of Foundation4D's prediction for one window."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import UInt8

from scene4d.f4d.actors import MIN_ACTOR_SCORE
from scene4d.f4d.evaluation import ValidationOutput
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL, IMAGE_CLASSES
from scene4d.report.boxes import draw_boxes_on_images
from scene4d.report.colours import colourise_depth, make_label_colours
from scene4d.report.page import FigureImage
from scene4d.report.plots import (
    Legend,
    append_depth_colour_bar,
    append_legend,
    draw_line_plot,
    draw_scale_bar,
    make_legend,
)

IMAGE_CLASS_COLOURS = make_label_colours(IMAGE_CLASSES, first_label=0)
_ROW_WIDTH_PX = 1680
_TOP_VIEW_SIZE_PX = 512


def draw_window_figures(output: ValidationOutput, occupancy_classes: Sequence[str]) -> dict[str, FigureImage]:
    """Return figures by caption. Per-timestamp results are shown for the middle timestamp of the window."""
    window = output.window.to("cpu")
    prediction = output.prediction
    index = len(window.frames) // 2
    images = window.images[index].movedim(1, -1).numpy()
    figures = {}
    if dense := prediction.dense:
        depths = [colourise_depth(depth[index]) for depth in (dense.depth, window.depth) if depth is not None]
        caption = "Images and predicted depth" + ", then ground truth (black: none)" * (window.depth is not None)
        figures[caption] = append_depth_colour_bar(tile_camera_rows(images, *depths))
        if dense.semantics is not None and window.semantics is not None:
            labels = np.stack([dense.semantics[index].cpu().numpy(), window.semantics[index].numpy()])
            colours = IMAGE_CLASS_COLOURS[labels] * (labels != IGNORE_LABEL)[..., None]
            figure = append_legend(tile_camera_rows(*colours), make_image_class_legend(labels))
            figures["Image classes: predicted, then ground truth"] = figure
    if prediction.world_from_camera is not None:
        trajectories = {"predicted": prediction.world_from_camera, "ground truth": window.world_from_camera}
        lines = {name: poses[:, 0, :2, 3].T.cpu().numpy() for name, poses in trajectories.items() if poses is not None}
        figures["The reference camera's path"] = draw_line_plot(lines, "forward (m)", "left (m)", equal=True)
    if prediction.boxes:
        boxes = prediction.boxes[index].to("cpu")
        boxes = boxes[boxes.score > MIN_ACTOR_SCORE]
        ground_truth = None if window.boxes is None else window.boxes[index]
        caption = f"Boxes: predicted with a score over {MIN_ACTOR_SCORE} (pink) and ground truth (green)"
        figures[caption] = draw_boxes_on_images(images, window.camera, window.vehicle_from_camera, boxes, ground_truth)
    if prediction.occupancy:
        sequences = prediction.occupancy.labels, window.occupancy
        grids = [sequence[index].cpu().numpy() for sequence in sequences if sequence is not None]
        figure = draw_occupancy_top_views(grids, occupancy_classes, output.grid)
        figures["Occupancy from above, driving upwards: predicted, then ground truth"] = figure
    if output.renders is not None and window.held_out:
        pairs = zip(output.renders.float().cpu(), downsample_colours(window.held_out.images), strict=True)
        rows = [(255 * colours).byte().numpy() for pair in pairs for colours in pair]
        figures["Held-out timestamps: each rendered, then as recorded"] = tile_camera_rows(*rows)
    return figures


def tile_camera_rows(*rows: UInt8[np.ndarray, "cameras h w 3"]) -> FigureImage:
    """Draw each array as one row of images side by side. All rows are resized to the same size."""
    strips = [np.hstack(list(row)) for row in rows]
    size = _ROW_WIDTH_PX, round(_ROW_WIDTH_PX * strips[0].shape[0] / strips[0].shape[1])
    resized_strips = []
    for strip in strips:
        interpolation = cv2.INTER_AREA if strip.shape[1] > _ROW_WIDTH_PX else cv2.INTER_NEAREST
        resized_strips.append(cv2.resize(strip, size, interpolation=interpolation))
    return np.vstack(resized_strips)


def draw_occupancy_top_views(
    label_grids: Sequence[UInt8[np.ndarray, "x y z"]],
    classes: Sequence[str],
    grid: VoxelGrid | None,
    unobserved: int = 255,
) -> FigureImage:
    """Draw driving occupancy labels from above, side by side, with the grid's x axis upwards, a legend and a scale.

    A free column is white, and an unobserved one has the grey level `unobserved`.
    """
    assert grid is not None
    colours = make_label_colours(classes)
    views = [_draw_top_labels(labels, colours, unobserved) for labels in label_grids]
    image = np.hstack([np.pad(view, ((0, 0), (2, 2), (0, 0))) for view in views])
    image = draw_scale_bar(image, len(views[0]) / (grid.shape[0] * grid.voxel_size))
    return append_legend(image, make_legend(np.stack(label_grids), ("", *classes), colours))


def make_image_class_legend(semantics: UInt8[np.ndarray, "*shape"]) -> Legend:
    """Return the legend of the `IMAGE_CLASSES` that occur in `semantics`."""
    return make_legend(semantics, IMAGE_CLASSES, IMAGE_CLASS_COLOURS)


def _draw_top_labels(
    grid: UInt8[np.ndarray, "x y z"], colours: UInt8[np.ndarray, "labels 3"], unobserved: int
) -> FigureImage:
    labels = grid[::-1, ::-1, ::-1]
    is_occupied = (labels != FREE_LABEL) & (labels != IGNORE_LABEL)
    top_labels = np.take_along_axis(labels, is_occupied.argmax(-1)[..., None], -1)[..., 0]
    background = np.where((labels == FREE_LABEL).any(-1, keepdims=True), np.uint8(255), np.uint8(unobserved))
    image = np.where(is_occupied.any(-1, keepdims=True), colours[top_labels], background)
    zoom = max(_TOP_VIEW_SIZE_PX // max(image.shape), 1)
    return image.repeat(zoom, 0).repeat(zoom, 1)
