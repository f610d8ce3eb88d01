"""Self-calibration: the focal length of a camera that states none, from KLT tracks through its images."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from jaxtyping import Float64
from scipy.optimize import least_squares

_MAX_SIDE = 640  # pixels
_MAX_SEGMENT_COUNT = 12  # runs of consecutive frames that are tracked
_SEGMENT_LENGTH = 40  # frames
_MIN_TRACK_COUNT = 60
_MIN_FLOW = 0.15  # between the two images of a pair, in image widths
_FOCAL_RANGE = (0.35, 2.5)  # in lengths of the image's longer side
_CANDIDATE_COUNT = 13
_BOOTSTRAP_COUNT = 50
_MAX_RELATIVE_UNCERTAINTY = 0.05

ImageReader = Callable[[], np.ndarray]


def estimate_focal_length(image_readers: Sequence[ImageReader]) -> float | None:
    """Return the focal length in pixels, for square pixels and a central principal point; None if it is uncertain.

    A rigid motion is fitted to each pair of views under each candidate, and the lowest total cost wins.
    """
    height, width = image_readers[0]().shape[:2]
    factor = min(_MAX_SIDE / max(height, width), 1)
    size = (round(width * factor), round(height * factor))
    segment_count = min(-(-len(image_readers) // _SEGMENT_LENGTH), _MAX_SEGMENT_COUNT)
    starts = np.linspace(0, max(len(image_readers) - _SEGMENT_LENGTH, 0), segment_count).astype(int)
    candidates = np.geomspace(*_FOCAL_RANGE, _CANDIDATE_COUNT) * max(size)
    pair_costs = [
        _compute_candidate_costs(matches - np.subtract(size, 1) / 2, candidates)
        for start in starts
        for matches in _track_corners(image_readers[start : start + _SEGMENT_LENGTH], size)
    ]
    costs = np.array([row for row in pair_costs if row is not None]).reshape(-1, len(candidates))
    if len(costs) < 3:
        return None
    focal_length = _interpolate_minimum(costs.sum(0), candidates)
    if not np.isfinite(focal_length):
        return None
    draws = np.random.default_rng(0).integers(len(costs), size=(_BOOTSTRAP_COUNT, len(costs)))
    bootstrap_estimates = [_interpolate_minimum(sample.sum(0), candidates) for sample in costs[draws]]
    deviations = np.nan_to_num(np.abs(np.log(np.divide(bootstrap_estimates, focal_length))), nan=1)
    return None if np.median(deviations) > _MAX_RELATIVE_UNCERTAINTY else float(focal_length / factor)


def _track_corners(
    image_readers: Sequence[ImageReader], size: tuple[int, int]
) -> Iterator[Float64[np.ndarray, "2 n 2"]]:
    """Yield the first and last pixels of KLT tracks whenever their median flow exceeds `_MIN_FLOW`."""
    tracks = np.zeros((2, 0, 2), np.float32)
    previous_grey = np.zeros(0)
    for read_image in image_readers:
        grey = cv2.resize(cv2.cvtColor(read_image(), cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
        if tracks.shape[1] >= _MIN_TRACK_COUNT:
            start = np.ascontiguousarray(tracks[1])
            end, status, _ = cv2.calcOpticalFlowPyrLK(previous_grey, grey, start, None, winSize=(15, 15), maxLevel=4)
            backward = cv2.calcOpticalFlowPyrLK(grey, previous_grey, end, None, winSize=(15, 15), maxLevel=4)[0]
            is_consistent = (status.ravel() > 0) & (np.linalg.norm(backward - start, axis=1) < 0.5)
            tracks = np.stack([tracks[0], end])[:, is_consistent]
        flows = np.linalg.norm(tracks[1] - tracks[0], axis=1)
        if len(flows) >= _MIN_TRACK_COUNT and np.median(flows) > _MIN_FLOW * size[0]:
            yield tracks.astype(float)
            tracks = tracks[:, :0]
        if tracks.shape[1] < _MIN_TRACK_COUNT:
            corners = cv2.goodFeaturesToTrack(grey, 400, 0.003, max(size[0] // 50, 3), blockSize=5)
            tracks = np.tile(np.reshape([] if corners is None else corners, (1, -1, 2)), (2, 1, 1))
        previous_grey = grey


def _compute_candidate_costs(matches: Float64[np.ndarray, "2 n 2"], candidates: np.ndarray) -> np.ndarray | None:
    """Return the logarithm of the robust Sampson error under each focal length, so that no pair dominates."""
    middle = len(candidates) // 2
    normalised = matches / candidates[middle]
    essential, inlier_mask = cv2.findEssentialMat(*normalised, np.eye(3), cv2.RANSAC, 0.99, 2 / candidates[middle])
    if essential is None or inlier_mask.sum() < _MIN_TRACK_COUNT / 2:
        return None
    rotation, direction = cv2.recoverPose(essential[:3], *normalised, np.eye(3), mask=inlier_mask)[1:3]
    costs = np.zeros(len(candidates))
    motions = {middle: np.append(cv2.Rodrigues(rotation)[0], direction)}
    for index in (*range(middle, len(candidates)), *range(middle - 1, -1, -1)):  # each starts from its neighbour's fit
        rays = np.concatenate([matches / candidates[index], np.ones((*matches.shape[:2], 1))], 2)
        initial_motion = motions[index - int(np.sign(index - middle))]
        arguments = (rays, candidates[index])
        fit = least_squares(
            _compute_sampson_errors, initial_motion, loss="cauchy", f_scale=0.5, max_nfev=15, args=arguments
        )
        costs[index] = np.log(fit.cost)
        motions[index] = fit.x
    return costs


def _compute_sampson_errors(motion: np.ndarray, rays: np.ndarray, focal_length: float) -> np.ndarray:
    """Return each match's Sampson distance in pixels. `motion` is a rotation vector and a translation."""
    x, y, z = motion[3:]
    essential = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]) @ cv2.Rodrigues(motion[:3])[0]
    target_lines = rays[0] @ essential.T
    source_lines = rays[1] @ essential
    gradient_norms = np.sqrt((target_lines[:, :2] ** 2 + source_lines[:, :2] ** 2).sum(1) + 1e-18)
    return focal_length * (target_lines * rays[1]).sum(1) / gradient_norms


def _interpolate_minimum(costs: np.ndarray, candidates: np.ndarray) -> float:
    """Return the vertex of a parabola in log focal length around the lowest cost; NaN at either end of the range."""
    index = int(costs.argmin())
    if index in (0, len(costs) - 1):
        return np.nan
    a, b, _ = np.polyfit(np.log(candidates[index - 1 : index + 2]), costs[index - 1 : index + 2], 2)
    return np.exp(-b / (2 * a))
