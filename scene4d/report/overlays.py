"""Depth drawn over the image that it belongs to, which shows errors of calibration, timing and pose."""

import numpy as np
import torch
from jaxtyping import Float
from scipy.ndimage import minimum_filter

from scene4d.report.colours import colourise_depth
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_depth_colour_bar

_DENSE_ALPHA = 0.45
_MAX_SPARSE_FRACTION = 0.1  # of the pixels; fewer depths are drawn as opaque dots
_DOT_SIZE_RATIO = 1 / 320  # of the image width


def draw_depth_overlay(
    image: FigureImage, depth: Float[np.ndarray, "height width"], depth_range: tuple[float, float]
) -> FigureImage:
    """Return `blend_depth` with a colour bar below it."""
    return append_depth_colour_bar(blend_depth(image, depth, depth_range), *depth_range)


def blend_depth(
    image: FigureImage, depth: Float[np.ndarray, "height width"], depth_range: tuple[float, float]
) -> FigureImage:
    """Return `image` under dense or sparse z-depth in metres (0 is missing), coloured over `depth_range`."""
    alpha = _DENSE_ALPHA
    if np.count_nonzero(depth) < _MAX_SPARSE_FRACTION * depth.size:
        alpha = 1.0
        dot_size = max(round(_DOT_SIZE_RATIO * image.shape[1]), 2)
        nearest_depth = minimum_filter(np.where(depth > 0, depth, np.inf), dot_size)
        depth = np.where(np.isfinite(nearest_depth), nearest_depth, 0)
    colours = colourise_depth(torch.from_numpy(np.ascontiguousarray(depth)), *depth_range)
    grey = image.mean(2, keepdims=True)  # the image's own hue would falsify the depth's
    return np.where(depth[..., None] > 0, (1 - alpha) * grey + alpha * colours, image).astype(np.uint8)
