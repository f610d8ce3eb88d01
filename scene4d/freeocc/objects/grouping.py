"""Grouping of the surfaces of one kind into instances, by the largest usual size of that kind."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float64, Int64
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

from scene4d.freeocc.objects.boxes import UprightBox
from scene4d.freeocc.objects.voxels import LabelledVoxels
from scene4d.freeocc.semantics.lexicon import Noun

Part = Int64[np.ndarray, " voxels"]

_DEFAULT_SIZE_M = 1.0  # of a kind that the lexicon lacks
_RELATIVE_GAP = 0.3  # of the kind's size: parts farther apart are separate instances
_MAX_GAP_M = 0.3
_MIN_WHOLE_LENGTH_M = 1.0  # a longer part is an instance itself, unless it touches a larger one
_SIZE_TOLERANCE = 1.25  # a region longer than this multiple of its kind's size, plus the margin, holds several
_SIZE_MARGIN_M = 0.1  # embeddings spread beyond an outline
_MIN_CUT_OFFSET = 0.5  # of the kind's size, from either end of a region
_MIN_RELATIVE_LENGTH = 0.2
_MAX_RELATIVE_LENGTH = 2.0
_MIN_AREA_M2 = 0.006
_MIN_RELATIVE_AREA = 0.04  # of the square of the kind's size, up to `_DEFAULT_SIZE_M`; less is a fragment


@dataclass
class Grouping:
    """Joins the parts of an object that was seen in pieces, and splits a row of objects that touch.

    Attributes:
        voxels: Which the parts index.
        level_from_world: The rotation into a frame whose z is up.
        metric: False if lengths are in an arbitrary unit, so that no size is known.
    """

    voxels: LabelledVoxels
    level_from_world: Float64[np.ndarray, "3 3"]
    metric: bool

    def fit_box(self, part: Part) -> UprightBox:
        return UprightBox.fit(self.voxels.points[part], self.level_from_world, self.voxels.voxel_size / 2)

    def group_parts(self, parts: list[Part], noun: Noun | None) -> list[Part]:
        """Return the instances that `parts` of the kind `noun` form, without those that are too small to be one."""
        size = noun.max_size if noun and self.metric else None
        parts = [part for part in parts if self._compute_area(part) >= _MIN_AREA_M2 / 4]
        if size:
            parts = [piece for part in parts for piece in self._split_part(part, size)]
        min_area = max(_MIN_AREA_M2, _MIN_RELATIVE_AREA * min(size or 0, _DEFAULT_SIZE_M) ** 2)
        groups = [np.concatenate([parts[index] for index in group]) for group in self.join_parts(parts, noun)]
        return [group for group in groups if self._compute_area(group) >= min_area]

    def join_parts(self, parts: list[Part], noun: Noun | None) -> list[list[int]]:
        """Return the indices into `parts` by instance. A part joins the nearest larger one if both fit the size."""
        size = (noun.max_size if noun and self.metric else None) or _DEFAULT_SIZE_M
        groups: list[list[int]] = []
        members: list[Part] = []
        bounds = np.zeros((len(parts), 2, 3))
        for index in sorted(range(len(parts)), key=lambda index: -len(parts[index])):
            points = self.voxels.points[parts[index]]
            is_whole = self.fit_box(parts[index]).extent[0] > _MIN_WHOLE_LENGTH_M
            max_gap = max(0 if is_whole else min(_RELATIVE_GAP * size, _MAX_GAP_M), 2 * self.voxels.voxel_size)
            low = points.min(0) - max_gap
            high = points.max(0) + max_gap
            is_nearby = ((bounds[: len(groups), 0] <= high) & (bounds[: len(groups), 1] >= low)).all(1)
            gaps = {
                int(group): self._compute_gap(members[group], points, low, high) for group in is_nearby.nonzero()[0]
            }
            nearby_groups = (group for group in sorted(gaps, key=gaps.__getitem__) if gaps[group] <= max_gap)
            group = next(
                (each for each in nearby_groups if self._can_join(members[each], parts[index], size)), len(groups)
            )
            if group == len(groups):
                groups.append([])
                members.append(parts[index][:0])
            groups[group].append(index)
            members[group] = np.concatenate([members[group], parts[index]])
            member_points = self.voxels.points[members[group]]
            bounds[group] = member_points.min(0), member_points.max(0)
        return groups

    def has_plausible_size(self, part: Part, noun: Noun | None) -> bool:
        """Return whether `part` is neither far smaller nor far larger than things of the kind `noun` are."""
        if not (noun and noun.max_size and self.metric):
            return True
        extent = self.fit_box(part).extent
        is_too_small = extent.max() < _MIN_RELATIVE_LENGTH * min(noun.max_size, 2 * _DEFAULT_SIZE_M)
        return not is_too_small and extent[0] <= _MAX_RELATIVE_LENGTH * noun.max_size + 2 * _SIZE_MARGIN_M

    def _compute_area(self, part: Part) -> float:
        return float(self.voxels.areas[part].sum())

    def _compute_gap(self, part: Part, points: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
        """Return the distance to `points` from the voxels of `part` between the corners `low` and `high`."""
        part_points = self.voxels.points[part]
        part_points = part_points[((part_points >= low) & (part_points <= high)).all(1)]
        return float(KDTree(points).query(part_points)[0].min(initial=np.inf))

    def _can_join(self, large: Part, small: Part, size: float) -> bool:
        length = self.fit_box(np.concatenate([large, small])).extent[0]
        return bool(length <= size + _SIZE_MARGIN_M or length <= self.fit_box(large).extent[0] + _SIZE_MARGIN_M)

    def _split_part(self, part: Part, size: float) -> list[Part]:
        """Cut `part` across its length where it has the least surface, until every piece fits `size`."""
        pieces = []
        pending = [part]
        while pending:
            part = pending.pop()
            box = self.fit_box(part)
            if box.extent[0] <= _SIZE_TOLERANCE * size + _SIZE_MARGIN_M + self.voxels.voxel_size:
                pieces.append(part)
                continue
            positions = box.transform_to_box(self.voxels.points[part])[:, 0]
            bins = ((positions - positions.min()) / self.voxels.voxel_size).astype(int)
            density = gaussian_filter1d(np.bincount(bins, self.voxels.areas[part]), 1.0)
            offset = max(int(_MIN_CUT_OFFSET * size / self.voxels.voxel_size), 1)
            cut = offset + density[offset : len(density) - offset + 1].argmin()
            pending += [part[bins < cut], part[bins >= cut]]
        return pieces
