"""Whether depth and colour show the same view at the same time, judged by how their edges coincide."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from jaxtyping import Float32, Float64

from scene4d.datamodules.indoor.checks.views import DownsampledView, ViewCache

_MAX_VIEW_COUNT = 10
_EDGE_STEP = 0.07  # the relative change in depth across an occlusion edge
_MAX_HOLE_WIDTH = 8  # pixels; sensors leave a shadow without depth beside an occlusion edge
_MIN_EDGE_COUNT = 60  # per view
_MAX_EDGE_COUNT = 250
_FRAME_OFFSETS = (-1, 1, -2, 2, -3, 3, -4, 4, -5, 5)
_LONG_FRAME_OFFSETS = tuple(sign * count for count in range(6, 31) for sign in (-1, 1))
_CONFIRMED_OFFSET_COUNT = 3  # the long offsets that are tested on all views, after all were tested on three
# A score is the mean normalised colour gradient at the depth's edges: about 0.1 on registered sensor data, 0 by chance.
_MIN_ALTERNATIVE_SCORE = 0.05
_MIN_SCORE_RATIO = 1.6  # of an alternative to the recording as it is
_MIN_SIGNIFICANCE = 4.3  # standard deviations over all warps
_ZOOM_STEP = 1.04
_SHIFT_STEP = 0.015  # image widths
_MIN_ZOOM_ERROR = 1.1
_MIN_SHIFT_ERROR = 0.045  # image widths; under fast rotation, the skew between two sensors' exposures causes less
MAX_SENSOR_SKEW = 0.045  # seconds


def _make_warps(zoom_steps: Iterable[float], x_steps: Iterable[float], y_steps: Iterable[float]) -> np.ndarray:
    """Return rows of (zoom x, zoom y, shift x, shift y), which move p to centre + zoom (p - centre) + shift width."""
    steps = np.array(list(itertools.product(zoom_steps, x_steps, y_steps)), float)
    return np.column_stack([_ZOOM_STEP ** steps[:, [0, 0]], _SHIFT_STEP * steps[:, 1:]])


_TOLERATED_WARPS = _make_warps(range(-1, 2), range(-1, 2), range(-1, 2))  # the error of a factory registration
_ALL_WARPS = _make_warps(range(-10, 15), range(-4, 5), range(-3, 4))
_PROBE_WARPS = np.concatenate(
    [_make_warps(range(-8, 11), range(-1, 2), [0]), _make_warps([0], range(-4, 5), range(-3, 4))]
)
_REFINEMENT_WARPS = _make_warps(*[(-0.5, -0.25, 0, 0.25, 0.5)] * 3)


@dataclass(frozen=True)
class Misregistration:
    """How depth is displaced from colour. Exactly one of the two fields is set."""

    frame_offset: int | None = None  # the depth of frame i + frame_offset belongs to the colour of frame i
    warp: tuple[float, ...] | None = None  # the row of `_make_warps` that moves the depth onto the colour


def score_registration(views: ViewCache, frame_indices: Sequence[int]) -> float:
    """Return the mean colour gradient at the depth's edges; 0 if there are too few edges."""
    edge_images = _select_edge_images(views, frame_indices).values()
    return float(_score_best_warp([(image, image) for image in edge_images]).mean()) if edge_images else 0.0


def find_misregistration(
    views: ViewCache, frame_indices: Sequence[int], stretch: float, frame_period: float, is_inconsistent: bool
) -> Misregistration | None:
    """Return the correction under which the depth's edges fit the colour's far better than they do, if any.

    Frames with too few occlusion edges, or with no colour edges at them under any correction, give None.
    `stretch` is the aspect ratio of the stored depth over that of the colour, and `frame_period` is in seconds.
    Long delays, which take many frames to decode, are searched only if the depth `is_inconsistent` between views.
    """
    edge_images = _select_edge_images(views, frame_indices)
    if not edge_images:
        return None
    given_scores = _score_best_warp([(image, image) for image in edge_images.values()])
    probe_score = np.mean([image.score_warps(image, _PROBE_WARPS).max() for image in edge_images.values()])
    if given_scores.mean() > max(_MIN_ALTERNATIVE_SCORE, probe_score / 1.35):
        return None  # not even a warp of its own improves each view much
    offset_score, frame_offset = _search_frame_offsets(views, edge_images, given_scores, is_inconsistent)
    warp_score, warp = _search_warps(list(edge_images.values()), given_scores, stretch)
    if frame_offset is not None and offset_score >= 0.8 * warp_score:  # under steady motion, a delay resembles a shift
        is_sensor_skew = abs(frame_offset) * frame_period < MAX_SENSOR_SKEW
        return None if is_sensor_skew else Misregistration(frame_offset=frame_offset)
    return None if warp is None else Misregistration(warp=warp)


def _select_edge_images(views: ViewCache, frame_indices: Sequence[int]) -> dict[int, "_EdgeImage"]:
    edge_images = {}
    for index in frame_indices[:: max(-(-len(frame_indices) // _MAX_VIEW_COUNT), 1)]:
        view = views.get_view(index)
        if view is not None and view.depth is not None:
            image = _EdgeImage(view)
            if len(image.edge_axes) >= _MIN_EDGE_COUNT:
                edge_images[index] = image
    return edge_images


def _score_best_warp(depth_colour_pairs: Sequence[tuple["_EdgeImage", "_EdgeImage"]]) -> Float64[np.ndarray, " n"]:
    """Return each pair's score under the one tolerated warp that suits them best."""
    scores = np.array([depth.score_warps(colour, _TOLERATED_WARPS) for depth, colour in depth_colour_pairs])
    return scores[:, scores.mean(0).argmax()]


def _is_clear_improvement(scores: np.ndarray, given_scores: np.ndarray) -> bool:
    is_higher = scores.mean() > max(_MIN_ALTERNATIVE_SCORE, _MIN_SCORE_RATIO * given_scores.mean())
    return bool(is_higher and (scores > given_scores).mean() >= 0.6)


def _search_frame_offsets(
    views: ViewCache, edge_images: Mapping[int, "_EdgeImage"], given_scores: np.ndarray, searches_long_offsets: bool
) -> tuple[float, int | None]:
    """Return the score and the frame offset that is a clear improvement on the given pairing; else (0, None)."""
    all_given_scores = dict(zip(edge_images, given_scores, strict=True))

    def score_offset(offset: int, frame_indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores with and without the offset, of those frames for which it stays in the recording."""
        colour_views = {index: view for index in frame_indices if (view := views.get_view(index - offset))}
        pairs = [(edge_images[index], _EdgeImage(view)) for index, view in colour_views.items()]
        scores = _score_best_warp(pairs) if pairs else np.zeros(0)
        return scores, np.array([all_given_scores[index] for index in colour_views])

    offsets: Sequence[int] = _FRAME_OFFSETS
    if given_scores.mean() > _MIN_ALTERNATIVE_SCORE:
        # The edges already fit in part, so the depth is at most two frames off. A few frames tell in which direction.
        probes = {sign: score_offset(sign, list(edge_images)[1::3]) for sign in (-1, 1)}
        signs = [sign for sign, (scores, baseline) in probes.items() if scores.sum() > 1.2 * baseline.sum()]
        offsets = [sign * count for sign in signs for count in (1, 2)]
    elif searches_long_offsets:
        probe_indices = list(edge_images)[len(edge_images) // 6 :: max(len(edge_images) // 3, 1)][:3]
        gains = {offset: np.subtract(*score_offset(offset, probe_indices)).sum() for offset in _LONG_FRAME_OFFSETS}
        offsets = [*offsets, *sorted(gains, key=gains.__getitem__)[-_CONFIRMED_OFFSET_COUNT:]]
    best_score = 0.0
    best_offset = None
    for offset in offsets:
        scores, baseline = score_offset(offset, list(edge_images))
        if len(scores) >= 3 and scores.mean() > best_score and _is_clear_improvement(scores, baseline):
            best_score = float(scores.mean())
            best_offset = offset
    return best_score, best_offset


def _search_warps(
    edge_images: Sequence["_EdgeImage"], given_scores: np.ndarray, stretch: float
) -> tuple[float, tuple[float, ...] | None]:
    coarse_warps = _ALL_WARPS
    if abs(stretch - 1) > 0.03:  # if the depth has square pixels, it covers another field of view
        coarse_warps = np.concatenate([_ALL_WARPS, _ALL_WARPS * (stretch, 1, 1, 1)])
    coarse_scores = np.mean([image.score_warps(image, coarse_warps) for image in edge_images], axis=0)
    coarse_warp = coarse_warps[coarse_scores.argmax()]
    warps = np.column_stack([_REFINEMENT_WARPS[:, :2] * coarse_warp[:2], _REFINEMENT_WARPS[:, 2:] + coarse_warp[2:]])
    fine_scores = np.array([image.score_warps(image, warps) for image in edge_images])
    best_index = fine_scores.mean(0).argmax()
    scores = fine_scores[:, best_index]
    warp = warps[best_index]
    is_large = np.abs(np.log(warp[:2])).max() > np.log(_MIN_ZOOM_ERROR) or np.hypot(*warp[2:]) > _MIN_SHIFT_ERROR
    is_significant = coarse_scores.max() - coarse_scores.mean() > _MIN_SIGNIFICANCE * coarse_scores.std()
    if is_large and is_significant and _is_clear_improvement(scores, given_scores):
        return float(scores.mean()), tuple(warp.tolist())
    return 0.0, None


class _EdgeImage:
    """A view's occlusion edges in depth and its normalised intensity gradients, each by direction."""

    def __init__(self, view: DownsampledView) -> None:
        self._view = view
        self._size = np.array(view.grey.shape[::-1], np.float32)

    @cached_property
    def gradients(self) -> Float32[np.ndarray, "2 height width"]:
        return _compute_gradient_response(self._view.grey)

    @cached_property
    def _edges(self) -> tuple[Float32[np.ndarray, "n 2"], np.ndarray]:
        assert self._view.depth is not None
        return _find_depth_edges(self._view.depth)

    @property
    def edge_axes(self) -> np.ndarray:
        return self._edges[1]

    def score_warps(self, colour: "_EdgeImage", warps: Float64[np.ndarray, "m 4"]) -> Float32[np.ndarray, " m"]:
        """Return the mean gradient response of `colour` at this view's depth edges, under each warp."""
        centre = (self._size - 1) / 2
        pixels = self._edges[0] - centre
        zooms = warps[:, :2].astype(np.float32)
        offsets = (centre + warps[:, 2:] * self._size[0] + 1.5).astype(np.float32)  # 1 for the border, 0.5 to round
        height, width = colour.gradients.shape[1:]
        columns = (zooms[:, :1] * pixels[:, 0] + offsets[:, :1]).clip(0, width - 1).astype(np.int32)
        rows = (zooms[:, 1:] * pixels[:, 1] + offsets[:, 1:]).clip(0, height - 1).astype(np.int32)
        return colour.gradients.ravel()[(self.edge_axes * height + rows) * width + columns].mean(1)


def _find_depth_edges(depth: np.ndarray) -> tuple[Float32[np.ndarray, "n 2"], np.ndarray]:
    """Return the pixels (x, y) of occlusion edges, and the axis (0 for x, 1 for y) along which depth jumps there."""
    # A shadow lies on the background, so close it with the farthest depth nearby.
    kernel = np.ones((_MAX_HOLE_WIDTH + 1,) * 2, np.uint8)
    filled = np.where(depth > 0, depth, cv2.dilate(depth, kernel))
    pixels = []
    axes = []
    for axis, image in enumerate((filled, filled.T)):
        steps = np.abs(np.diff(image, axis=1))
        nearer = np.minimum(image[:, 1:], image[:, :-1])
        is_edge = (nearer > 0) & (steps > _EDGE_STEP * nearer)
        is_edge[:, 2:-2] &= steps[:, 2:-2] > 2 * np.maximum(steps[:, :-4], steps[:, 4:])  # not a grazing surface
        across, along = np.nonzero(is_edge)
        pixels.append(np.column_stack([along + 0.5, across])[:, :: 1 - 2 * axis])
        axes.append(np.full(len(along), axis, np.int32))
    all_axes = np.concatenate(axes)
    kept = np.linspace(0, len(all_axes) - 1, min(len(all_axes), _MAX_EDGE_COUNT)).astype(int)
    return np.concatenate(pixels)[kept].astype(np.float32), all_axes[kept]


def _compute_gradient_response(grey: np.ndarray) -> Float32[np.ndarray, "2 height width"]:
    """Return the gradient along x and y, compressed and with its local mean removed, inside a border of zeros."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 1.0)
    responses = []
    for orders in ((1, 0), (0, 1)):
        magnitude = np.abs(cv2.Sobel(smooth, cv2.CV_32F, *orders, scale=1 / 8))
        response = cv2.blur(magnitude / (magnitude + 3), (5, 5))
        responses.append(np.pad(response - cv2.blur(response, (41, 41)), 1))
    return np.stack(responses)
