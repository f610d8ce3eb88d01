"""Figures of one frame's labels."""

import numpy as np
import torch
from jaxtyping import Bool, UInt8
from torch import Tensor

from scene4d.io.driving import IGNORE_LABEL
from scene4d.io.labels import LabelDirectory
from scene4d.report.colours import colourise_depth
from scene4d.report.driving import IMAGE_CLASS_COLOURS, draw_occupancy_top_views, make_image_class_legend
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_depth_colour_bar, append_legend

_OVERLAY_ALPHA = 0.6
_UNOBSERVED_GREY_LEVEL = 0


def draw_label_figures(
    images: UInt8[Tensor, "c 3 height width"], directory: LabelDirectory, clip_name: str, time_us: int
) -> dict[str, FigureImage]:
    """Return a figure for each kind of label, by caption. `images` have twice the size of the labels."""
    backgrounds = images.permute(0, 2, 3, 1).numpy()[:, ::2, ::2]
    depth = directory.read_depth(clip_name, time_us)
    depth_overlay = _tile_overlays(backgrounds, colourise_depth(torch.as_tensor(depth)), depth > 0)
    figures = {f"Depth labels of {clip_name}": append_depth_colour_bar(depth_overlay)}
    if directory.has_semantics:
        semantics = directory.read_semantics(clip_name, time_us)
        overlay = _tile_overlays(backgrounds, IMAGE_CLASS_COLOURS[semantics], semantics != IGNORE_LABEL)
        caption = f"Semantics ({directory.origin['semantics']})"
        figures[caption] = append_legend(overlay, make_image_class_legend(semantics))
    if directory.grid:
        occupancy = directory.read_occupancy(clip_name, time_us)
        top_view = draw_occupancy_top_views(
            [occupancy], directory.occupancy_classes, directory.grid, _UNOBSERVED_GREY_LEVEL
        )
        figures["Occupancy from above, driving upwards; white is free, black unobserved"] = top_view
    return figures


def _tile_overlays(
    images: UInt8[np.ndarray, "c h w 3"], colours: UInt8[np.ndarray, "c h w 3"], mask: Bool[np.ndarray, "c h w"]
) -> FigureImage:
    """Blend `colours` over `images` where `mask` is set, and arrange the cameras in two columns."""
    blended = (1 - _OVERLAY_ALPHA) * images + _OVERLAY_ALPHA * colours
    tiles = list(np.where(mask[..., None], blended, images).astype(np.uint8))
    if len(tiles) % 2:
        tiles.append(np.zeros_like(tiles[0]))
    return np.vstack([np.hstack(tiles[start : start + 2]) for start in range(0, len(tiles), 2)])
