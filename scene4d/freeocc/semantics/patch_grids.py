"""Grids of patch features: sliding windows, resampling, and average pooling over regions."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

FeatureGrid = Float[Tensor, "rows columns channels"]
GridShape = tuple[int, int]  # rows and columns
Window = tuple[slice, slice]  # of a grid's rows and columns
_MAX_ASPECT_RATIO = 4


def compute_grid_shape(image_shape: tuple[int, ...], patch_count: int, min_size: int = 1) -> GridShape:
    """Return a grid of about `patch_count` patches with the image's aspect ratio, and at least `min_size` a side."""
    aspect_ratio = float(np.clip(image_shape[1] / image_shape[0], 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO))
    row_count = round((patch_count / aspect_ratio) ** 0.5)
    column_count = round((patch_count * aspect_ratio) ** 0.5)
    return max(row_count, min_size), max(column_count, min_size)


def compute_tiled_grid_shape(image_shape: tuple[int, ...], tile_count: float, tile_size: int) -> GridShape:
    """Return a grid of `tile_count` tiles' area, stretched so that its longer side is a whole number of tiles."""
    rows, columns = compute_grid_shape(image_shape, round(tile_count * tile_size**2), min_size=tile_size)
    long_side = round(max(rows, columns) / tile_size) * tile_size
    short_side = max(round(tile_count * tile_size**2 / long_side), tile_size)
    return (short_side, long_side) if rows <= columns else (long_side, short_side)


def make_sliding_windows(grid_shape: GridShape, window_size: int, stride: int) -> list[Window]:
    """Return evenly spaced square windows that cover the grid, at most `stride` patches apart."""

    def make_slices(length: int) -> list[slice]:
        last_start = max(length - window_size, 0)
        starts = np.linspace(0, last_start, math.ceil(last_start / stride) + 1).round()
        return [slice(int(start), int(start) + window_size) for start in starts]

    return list(itertools.product(make_slices(grid_shape[0]), make_slices(grid_shape[1])))


def merge_windows(
    tiles: Float[Tensor, "windows tile_rows tile_columns channels"], windows: list[Window], grid_shape: GridShape
) -> FeatureGrid:
    """Assemble the features of each window into one grid, averaging where windows overlap."""
    sums = tiles.new_zeros(*grid_shape, tiles.shape[-1])
    counts = tiles.new_zeros(*grid_shape, 1)
    for tile, window in zip(tiles, windows, strict=True):
        sums[window] += tile
        counts[window] += 1
    return sums / counts


def resample_grid(features: FeatureGrid, grid_shape: GridShape) -> FeatureGrid:
    """Resample bilinearly, with antialiasing when downsampling."""
    is_downsampling = grid_shape[0] < len(features)
    resampled = F.interpolate(features.permute(2, 0, 1)[None], grid_shape, mode="bilinear", antialias=is_downsampling)
    return resampled[0].permute(1, 2, 0)


def compute_region_means(
    features: FeatureGrid, region_ids: Int64[np.ndarray, "height width"]
) -> Float[Tensor, "regions channels"]:
    """Return the mean, over each region's pixels, of the feature of the pixel's patch. An empty region gives 0."""
    row_count, column_count = features.shape[:2]
    height, width = region_ids.shape
    patch_rows = np.arange(height) * row_count // height
    patch_columns = np.arange(width) * column_count // width
    patch_indices = patch_rows[:, None] * column_count + patch_columns
    region_count = int(region_ids.max()) + 1
    patch_count = row_count * column_count
    pair_indices = torch.from_numpy((region_ids * patch_count + patch_indices).ravel()).to(features.device)
    pixel_counts = features.new_zeros(region_count * patch_count)
    pixel_counts.index_add_(0, pair_indices, features.new_ones(len(pair_indices)))
    return F.normalize(pixel_counts.view(region_count, patch_count), p=1, dim=1) @ features.flatten(0, 1)
