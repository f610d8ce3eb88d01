"""Whether the depth images hold disparity or inverse depth, under which planes bend and the scene is not rigid."""

from collections.abc import Iterable, Sequence

import numpy as np

from scene4d.datamodules.indoor.checks.frame_pairs import FramePair, ObservedMotion, estimate_motion
from scene4d.datamodules.indoor.checks.views import DownsampledView
from scene4d.geometry.se3 import transform_points

_MIN_RATIO = 2.5  # by which one reading must be better than the other
_MIN_RESIDUAL = 0.02  # relative depth; with less motion, both readings fit
_MIN_OVERLAP_COUNT = 20
_PIXEL_SPACINGS = (16, 32)  # between the three pixels of a triple
_SAMPLE_STRIDE = 4
_MIN_DEPTH_CHANGE = 0.15  # along a triple; on a plane that faces the camera, the two readings do not differ
_MIN_PLANAR_COUNT = 200
_MIN_PLANAR_FRACTION = 0.1


def is_depth_inverted(pairs: Sequence[FramePair], views: Iterable[DownsampledView]) -> bool:
    """Return whether the reciprocal of the depth fits clearly better: between views, or else on planes."""
    counts = [_count_planar_triples(view.depth) for view in views if view.depth is not None]
    given_count, inverse_count, triple_count = np.sum([(0, 0, 0), *counts], axis=0).tolist()
    min_count = max(_MIN_PLANAR_COUNT, _MIN_PLANAR_FRACTION * triple_count)
    if given_count > max(_MIN_RATIO * inverse_count, min_count):
        return False
    are_planes_bent = inverse_count > max(_MIN_RATIO * given_count, min_count)
    votes = [_compare_readings(pair) for pair in pairs if pair.has_depth]
    if not any(votes):
        return are_planes_bent
    return votes.count(1) + are_planes_bent >= 2 and votes.count(1) > 2 * votes.count(-1)


def _count_planar_triples(depth: np.ndarray) -> tuple[int, int, int]:
    """Count the triples of evenly spaced pixels that lie on a plane as depth and as inverse depth, and all triples.

    On a plane, inverse depth is linear in the pixel coordinates. So the middle value is the harmonic mean of the outer
    two if they are depths, and the arithmetic mean if they are inverse depths.
    """
    positions = []
    for image in (depth[::_SAMPLE_STRIDE], depth.T[::_SAMPLE_STRIDE]):
        for spacing in _PIXEL_SPACINGS:
            columns = (slice(None, -2 * spacing), slice(spacing, -spacing), slice(2 * spacing, None))
            triples = np.stack([image[:, part][:, ::_SAMPLE_STRIDE].ravel() for part in columns])
            is_informative = (triples.min(0) > 0) & (np.abs(triples[0] - triples[2]) > _MIN_DEPTH_CHANGE * triples[1])
            first, middle, last = triples[:, is_informative].astype(float)
            harmonic_mean = 2 * first * last / (first + last)
            positions.append((middle - harmonic_mean) / ((first + last) / 2 - harmonic_mean))
    all_positions = np.concatenate(positions)  # 0 at the harmonic mean, and 1 at the arithmetic mean
    return int((np.abs(all_positions) < 0.25).sum()), int((np.abs(all_positions - 1) < 0.25).sum()), len(all_positions)


def _compare_readings(pair: FramePair) -> int:
    """Return 1 if the inverted depth is clearly the more rigid, -1 if the given depth is, and else 0."""
    factor = float(np.median(pair.source.sample_points[:, 2])) ** 2 if len(pair.source.sample_points) else 1.0
    source = _invert_depth(pair.source, factor)
    target = _invert_depth(pair.target, factor)
    given = _compute_residual(pair.source, pair.target, pair.motion)
    inverse = _compute_residual(source, target, estimate_motion(source, target))
    if given > _MIN_RATIO * inverse and given > _MIN_RESIDUAL:
        return 1
    return -1 if inverse > _MIN_RATIO * given and inverse > _MIN_RESIDUAL else 0


def _invert_depth(view: DownsampledView, factor: float) -> DownsampledView:
    assert view.depth is not None
    return view.with_depth(np.divide(factor, view.depth, out=np.zeros_like(view.depth), where=view.depth > 0))


def _compute_residual(source: DownsampledView, target: DownsampledView, motion: ObservedMotion | None) -> float:
    """Return the median relative difference between the warped and the measured depth; NaN if there is none."""
    if motion is None or motion.target_from_source is None:
        return np.nan
    points = transform_points(motion.target_from_source, source.sample_points)
    depths = target.look_up_depth(target.project_points(points))
    is_overlap = depths > 0
    if is_overlap.sum() < _MIN_OVERLAP_COUNT:
        return np.nan
    return float(np.median(np.abs(points[is_overlap, 2] / depths[is_overlap] - 1)))
