"""The ground's height above the floor plane, which follows ramps and the drift of a long trajectory but no step."""

import numpy as np
from jaxtyping import Float64
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from scene4d.freeocc.mapping.bounding_boxes import compute_aabb

_TILE_SIZE_M = 0.4
_MAX_RISE_M = 0.04  # between adjacent tiles: a slope of 10%
_MAX_OFFSET_M = 1.0
_BIN_SIZE_M = 0.01
_LAYER_BIN_COUNT = 7  # the thickness of a tile's ground, with its slope and the sensor's noise
_MIN_COVERAGE = 0.3  # of a tile, by the Gaussians of its ground
_PLANE_TOLERANCE_M = 0.03  # a smaller offset is noise


class Ground:
    """The lowest horizontal layer of each tile, where such tiles connect to the floor plane by gentle slopes.

    Every other tile takes the height of the nearest that does.

    Args:
        points: The centres of Gaussians, in the frame whose z is 0 on the floor plane.
        spacing: The map's.
    """

    def __init__(self, points: Float64[np.ndarray, "n 3"], spacing: float) -> None:
        self._origin = compute_aabb(points, np.eye(4))[0, :2]
        points = points.compress(np.abs(points[:, 2]) < _MAX_OFFSET_M, 0)
        tiles = ((points[:, :2] - self._origin) / _TILE_SIZE_M).astype(np.int64)
        heights = _measure_lowest_layers(tiles, points[:, 2], _MIN_COVERAGE * (_TILE_SIZE_M / spacing) ** 2)
        labels = _label_gentle_regions(heights)
        is_ground = np.isin(labels, labels[np.abs(heights) < _PLANE_TOLERANCE_M])
        self._offsets = np.zeros(heights.shape)
        if is_ground.any():
            nearest = ndimage.distance_transform_edt(~is_ground, return_distances=False, return_indices=True)
            self._offsets = heights[*nearest] - heights[*nearest].clip(-_PLANE_TOLERANCE_M, _PLANE_TOLERANCE_M)

    def get_offsets(self, positions: Float64[np.ndarray, "*batch axes"]) -> Float64[np.ndarray, "*batch"]:
        """Return the ground's z at each x and y."""
        indices = (((positions[..., axis] - self._origin[axis]) / _TILE_SIZE_M).astype(np.int64) for axis in (0, 1))
        return self._offsets.take(np.ravel_multi_index(tuple(indices), self._offsets.shape, "clip"))


def _measure_lowest_layers(tiles: np.ndarray, heights: np.ndarray, min_count: float) -> np.ndarray:
    """Return each tile's mean height in the densest layer near its lowest one with `min_count` points; NaN if none."""
    shape = tuple(tiles[:, axis].max(initial=0) + 1 for axis in (0, 1))
    flat_tiles = np.ravel_multi_index(tuple(tiles.T), shape)
    used_tiles = np.bincount(flat_tiles, minlength=1).nonzero()[0]
    bin_count = round(2 * _MAX_OFFSET_M / _BIN_SIZE_M) + 1
    keys = np.searchsorted(used_tiles, flat_tiles) * bin_count + ((heights + _MAX_OFFSET_M) / _BIN_SIZE_M).astype(int)
    counts, sums = (
        ndimage.convolve1d(
            np.bincount(keys, weights, len(used_tiles) * bin_count).reshape(-1, bin_count).astype(float),
            np.ones(_LAYER_BIN_COUNT),
            mode="constant",
        )
        for weights in (None, heights)
    )
    is_dense = counts >= min_count
    is_near_lowest = np.arange(bin_count) < is_dense.argmax(1)[:, None] + _LAYER_BIN_COUNT
    rows = is_dense.any(1).nonzero()[0]
    bins = (counts * is_near_lowest).argmax(1)[rows]
    layers = np.full(shape, np.nan)
    layers.flat[used_tiles[rows]] = sums[rows, bins] / counts[rows, bins]
    return layers


def _label_gentle_regions(heights: np.ndarray) -> np.ndarray:
    """Label the components of the tiles whose heights differ from a 4-neighbour's by at most `_MAX_RISE_M`."""
    indices = np.arange(heights.size).reshape(heights.shape)
    edges = np.hstack([[grid[:-1].ravel(), grid[1:].ravel()] for grid in (indices, indices.T)])
    edges = edges[:, np.abs(heights.flat[edges[0]] - heights.flat[edges[1]]) <= _MAX_RISE_M]
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(heights.size,) * 2)
    return connected_components(graph, directed=False)[1].reshape(heights.shape)
