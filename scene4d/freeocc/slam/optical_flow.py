"""Sparse optical flow without a pose prior, and its segmentation into smoothly moving regions."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Bool, Float32, Float64, Int, UInt8
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from scene4d.freeocc.slam.frame_pyramid import FramePyramid

_WINDOW_SIZE = 9  # pixels of the corners' pyramid level
_MAX_FORWARD_BACKWARD_ERROR = 0.4  # in the same pixels
_MIN_TRACK_COUNT = 20
_NEIGHBOUR_COUNT = 6
_MIN_COHERENT_NEIGHBOUR_COUNT = 3
# Two tracks are coherent if their flows differ by less than the tolerance plus the gradient times their distance.
_FLOW_TOLERANCE = 0.75  # pixels of the corners' level
_MAX_FLOW_GRADIENT = 0.1
_MAX_NEIGHBOUR_DISTANCE = 30.0  # pixels of the corners' level; a larger distance allows no larger difference


@dataclass
class FlowField:
    """Corners that were tracked from one frame to the next. Pixels are those of pyramid level 0."""

    sources: Float64[np.ndarray, "n 2"]
    targets: Float64[np.ndarray, "n 2"]
    regions: Int[np.ndarray, " n"]  # connected components of the graph of coherent neighbours, numbered from 0

    def compute_region_means(self, values: np.ndarray) -> Float64[np.ndarray, " n"]:
        """Return, for each track, the mean of [N] `values` over its region."""
        return (np.bincount(self.regions, values) / np.bincount(self.regions))[self.regions]


def track_pixels(
    source: UInt8[np.ndarray, "height width"],
    target: UInt8[np.ndarray, "height width"],
    pixels: Float32[np.ndarray, "n 2"],
    *,
    window_size: int,
    coarsest_level: int,
    max_forward_backward_error: float,
    max_photometric_error: float = np.inf,
    initial_flow: Float32[np.ndarray, "n 2"] | None = None,
) -> tuple[Float32[np.ndarray, "n 2"], Bool[np.ndarray, " n"]]:
    """Run pyramidal KLT. Return the pixels in `target`, and which of them track back to their start.

    `max_photometric_error` bounds the mean absolute difference in a window, in grey levels.
    """
    options = {"winSize": (window_size, window_size), "maxLevel": coarsest_level, "flags": cv2.OPTFLOW_USE_INITIAL_FLOW}
    flow = np.zeros_like(pixels) if initial_flow is None else initial_flow
    ends, status, errors = cv2.calcOpticalFlowPyrLK(source, target, pixels, pixels + flow, **options)
    is_valid = status.ravel().astype(bool) & (errors.ravel() < max_photometric_error)
    if is_valid.any():
        starts, status, _ = cv2.calcOpticalFlowPyrLK(target, source, ends[is_valid], (ends - flow)[is_valid], **options)
        has_returned = np.linalg.norm(starts - pixels[is_valid], axis=1) < max_forward_backward_error
        is_valid[is_valid] = status.ravel().astype(bool) & has_returned
    return ends, is_valid


def compute_flow_field(source: FramePyramid, target: FramePyramid, previous: FlowField | None) -> FlowField | None:
    """Track the corners of `source`, which lie on a grid. Return None if too few can be tracked.

    At coarse levels a window covers both an object and its background, and follows only one. So the corners that fail
    are tracked again from other initial flows: that of `previous`, which ends in `source`, zero, and their neighbours'.
    """
    level = source.corner_level
    scale = 2**level
    corners = (source.detect_corners() / scale).astype(np.float32)
    flow = np.zeros_like(corners)
    is_tracked = np.zeros(len(corners), bool)

    def track_remaining_corners(initial_flow: np.ndarray, coarsest_level: int) -> None:
        indices = np.flatnonzero(~is_tracked)
        if len(indices) < _MIN_TRACK_COUNT:
            return
        ends, is_valid = track_pixels(
            source.images[level],
            target.images[level],
            corners[indices],
            window_size=_WINDOW_SIZE,
            coarsest_level=coarsest_level,
            max_forward_backward_error=_MAX_FORWARD_BACKWARD_ERROR,
            initial_flow=initial_flow[indices].astype(np.float32),
        )
        flow[indices] = ends - corners[indices]
        candidates = np.union1d(np.flatnonzero(is_tracked), indices[is_valid])
        if len(candidates) > _NEIGHBOUR_COUNT:
            _, is_coherent = _find_coherent_neighbours(corners[candidates], flow[candidates])
            is_tracked[candidates[is_coherent.sum(1) >= _MIN_COHERENT_NEIGHBOUR_COUNT]] = True

    if previous is not None:
        nearest = KDTree(previous.targets / scale).query(corners)[1]
        track_remaining_corners((previous.targets - previous.sources)[nearest] / scale, coarsest_level=2)
    track_remaining_corners(np.zeros_like(corners), coarsest_level=3)
    if is_tracked.any():
        nearest = KDTree(corners[is_tracked]).query(corners)[1]
        track_remaining_corners(flow[is_tracked][nearest], coarsest_level=1)
    if is_tracked.sum() < _MIN_TRACK_COUNT:
        return None
    sources = corners[is_tracked].astype(float)
    regions = segment_flow(sources, flow[is_tracked])
    return FlowField(scale * sources, scale * (sources + flow[is_tracked]), regions)


def segment_flow(pixels: Float64[np.ndarray, "n 2"], flow: Float64[np.ndarray, "n 2"]) -> Int[np.ndarray, " n"]:
    """Return the index of each track's region of smooth flow. Both arguments are in pixels of the corners' level."""
    neighbours, is_coherent = _find_coherent_neighbours(pixels, flow)
    rows, columns = np.nonzero(is_coherent)
    graph = coo_array((np.ones(len(rows)), (rows, neighbours[rows, columns])), (len(pixels), len(pixels)))
    return connected_components(graph, directed=False)[1]


def compute_extent(points: Float64[np.ndarray, "n 2"]) -> float:
    """Return the square root of the covariance's determinant, which is proportional to the area that `points` span."""
    return float(np.sqrt(max(np.linalg.det(np.cov(points.T)), 0))) if len(points) > 3 else 0.0


def _find_coherent_neighbours(pixels: np.ndarray, flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [N, K] indices of each track's nearest neighbours, and whether their flows agree with its own."""
    distances, neighbours = KDTree(pixels).query(pixels, range(2, _NEIGHBOUR_COUNT + 2))
    tolerance = _FLOW_TOLERANCE + _MAX_FLOW_GRADIENT * distances.clip(max=_MAX_NEIGHBOUR_DISTANCE)
    return neighbours, np.linalg.norm(flow[neighbours] - flow[:, None], axis=2) < tolerance
