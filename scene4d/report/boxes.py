"""Figures of 3D boxes, in a rig's images and from above."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from jaxtyping import Float, UInt8
from matplotlib.collections import LineCollection, PolyCollection
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.report.colours import GROUND_TRUTH_COLOUR, PREDICTION_COLOUR, Colour, get_palette_colours
from scene4d.report.page import FigureImage
from scene4d.report.plots import make_axes, rasterise_axes, tile_images

# Indices into `Boxes.compute_corners`.
BOX_EDGES = np.array([(corner, corner | bit) for corner in range(8) for bit in (1, 2, 4) if not corner & bit])
_FOOTPRINT_CORNERS = [0, 2, 6, 4]

MIN_DRAWN_SCORE = 0.3  # of a detection, or a track's mean
_TILE_WIDTH_PX = 480
_MAX_COLUMNS = 3
_POINTS_PER_EDGE = 17


def filter_tracks(boxes_by_frame: Sequence[Boxes], min_score: float = MIN_DRAWN_SCORE) -> list[Boxes]:
    """Keep the tracks whose mean score is at least `min_score`. Unlike a filter on each box, it does not flicker."""
    boxes = Boxes.cat(list(boxes_by_frame) or [Boxes.empty()])
    _, track_indices, box_counts = boxes.track.unique(return_inverse=True, return_counts=True)
    mean_scores = track_indices.bincount(boxes.score.double()) / box_counts
    masks = (mean_scores[track_indices] >= min_score).split([len(frame.score) for frame in boxes_by_frame])
    return [frame[mask] for frame, mask in zip(boxes_by_frame, masks, strict=True)]


def draw_boxes_on_images(
    images: UInt8[np.ndarray, "c h w 3"],
    camera: Camera,
    frame_from_camera: Float[Tensor, "c 4 4"],
    predicted: Boxes,
    ground_truth: Boxes | None = None,
) -> FigureImage:
    """Draw predicted boxes in pink, or in their tracks' colours, and ground truth in green.

    `camera` is [c], and `frame_from_camera` maps each camera into the frame of the boxes.
    """
    camera = camera.resize(_TILE_WIDTH_PX, round(_TILE_WIDTH_PX * camera.height / camera.width))
    camera_from_frame = invert_pose(frame_from_camera.double())
    tiles = [cv2.resize(image, (camera.width, camera.height)) for image in images]
    predicted = predicted[predicted.valid]
    for corners, track_id in zip(predicted.compute_corners(), predicted.track.numpy(), strict=True):
        colour = PREDICTION_COLOUR if track_id < 0 else get_palette_colours(track_id).tolist()
        draw_box_edges(tiles, camera, camera_from_frame, corners, colour)
    if ground_truth is not None:
        for corners in ground_truth[ground_truth.valid].compute_corners():
            draw_box_edges(tiles, camera, camera_from_frame, corners, GROUND_TRUTH_COLOUR)
    return tile_images(tiles, min(len(tiles), _MAX_COLUMNS))


def draw_box_top_view(predicted: Boxes, ground_truth: Boxes | None) -> FigureImage:
    """Draw the footprints of boxes that are given in the vehicle frame."""
    axes = make_axes("forward (m)", "left (m)", (10, 7))
    groups = ("predicted", predicted, PREDICTION_COLOUR), ("ground truth", ground_truth, GROUND_TRUTH_COLOUR)
    for name, boxes, colour in groups:
        if boxes is not None:
            footprints = _compute_footprints(boxes[boxes.valid])
            edge_colours = [np.divide(colour, 255)]
            axes.add_collection(PolyCollection(footprints, facecolors="none", edgecolors=edge_colours, label=name))
    axes.plot(0, 0, "k>", label="vehicle")
    axes.axis("equal")
    return rasterise_axes(axes)


def draw_tracks(
    boxes_by_frame: Sequence[Boxes],
    vehicle_positions: Float[Tensor, "n 3"],
    reference_positions: Float[Tensor, "n 3"] | None = None,
) -> FigureImage:
    """Draw each track's path and last box from above, with the vehicle's path. All are in one world frame."""
    boxes = Boxes.cat(list(boxes_by_frame) or [Boxes.empty()])
    track_ids, box_counts = boxes.track.unique(return_counts=True)
    rows_by_track = boxes.track.argsort(stable=True).split(box_counts.tolist())
    colours = get_palette_colours(track_ids.numpy()) / 255
    paths = [boxes.centre[rows, :2].numpy() for rows in rows_by_track]
    last_footprints = [_compute_footprints(boxes[rows[-1:]])[0] for rows in rows_by_track]

    axes = make_axes("x (m)", "y (m)", (10, 7))
    axes.add_collection(LineCollection(paths, colors=colours))
    axes.add_collection(PolyCollection(last_footprints, facecolors="none", edgecolors=colours))
    axes.plot(*vehicle_positions[:, :2].T.numpy(), "k", label="vehicle's path")
    if reference_positions is not None:
        axes.plot(*reference_positions[:, :2].T.numpy(), "g--", label="true path")
    axes.axis("equal")
    return rasterise_axes(axes)


def _compute_footprints(boxes: Boxes) -> list[np.ndarray]:
    return list(boxes.compute_corners()[:, _FOOTPRINT_CORNERS, :2].numpy())


def draw_box_edges(
    tiles: list[FigureImage], camera: Camera, camera_from_frame: Tensor, corners: Tensor, colour: Colour
) -> None:
    """Draw each edge as short segments, so that it follows the lens distortion and stops at the image border."""
    endpoints = corners[BOX_EDGES].double()
    alpha = torch.linspace(0, 1, _POINTS_PER_EDGE).double()[:, None]
    points = torch.lerp(endpoints[:, :1], endpoints[:, 1:], alpha).flatten(0, 1)
    pixels, is_visible = camera.project(transform_points(camera_from_frame[:, None], points).float())
    segments = pixels.unflatten(1, (-1, _POINTS_PER_EDGE)).unfold(2, 2, 1).mT
    is_segment_visible = is_visible.unflatten(1, (-1, _POINTS_PER_EDGE)).unfold(2, 2, 1).all(-1)
    for tile, tile_segments, mask in zip(tiles, segments, is_segment_visible, strict=True):
        polylines = list(tile_segments[mask].round().int().contiguous().numpy())
        cv2.polylines(tile, polylines, False, colour, 1, cv2.LINE_AA)
