"""Open-vocabulary search among objects: segments propose candidates, and each candidate's own crops decide."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float32
from scipy.spatial import KDTree
from scipy.special import expit

from scene4d.freeocc.objects.grouping import Part
from scene4d.freeocc.objects.object_map import CROP_WEIGHT, ObjectMap, find_majority_object
from scene4d.freeocc.query.surfaces import find_components, match_voxels
from scene4d.freeocc.query.text_matching import Target, TextMatcher
from scene4d.freeocc.semantics.colour_words import compute_colour_mask
from scene4d.freeocc.semantics.language import SOFTMAX_TEMPERATURE
from scene4d.freeocc.semantics.lexicon import Noun

_MIN_CANDIDATE_MARGIN = -0.03  # of an object's segments
_MAX_WEAK_CANDIDATES = 5  # objects whose segments favour another word
_MAX_SURFACE_CANDIDATES = 2  # matching surfaces that were not segmented as an object
_MIN_COLOUR_FRACTION = 0.25
_MIN_COLOUR_MARGIN = -0.015  # of the crops: the wall around a white door may be dark enough to count as black
_MATCH_MARGIN = 0.004  # at which the score is 0.5
_AREA_WEIGHT = 0.004  # of the logarithm of an instance's area, in its rank
_MIN_RELATIVE_AREA = 0.1  # of the first instance of the same kind; less is a fragment
_MIN_RELATIVE_NEIGHBOUR_AREA = 0.35  # the same beside any instance, since crops of the wall behind it show it too
_NEIGHBOUR_DISTANCE_M = 0.4


@dataclass
class Match:
    """Voxels of an `ObjectMap` that show the target."""

    part: Part
    object_index: int  # of the object that holds most of them, or -1
    margin: float
    noun: Noun | None

    @property
    def score(self) -> float:
        return float(expit((self.margin - _MATCH_MARGIN) / SOFTMAX_TEMPERATURE))


def find_matches(
    objects: ObjectMap,
    matcher: TextMatcher,
    target: Target,
    probabilities: Float32[np.ndarray, " embeddings"],
    min_score: float,
) -> list[Match]:
    """Return the instances of `target` whose score exceeds `min_score`, the best first."""
    matches = []
    is_covered = objects.is_on_floor.copy()
    for index in _propose_objects(objects, matcher, target):
        part = objects.regions[index].voxel_indices
        match = _verify_candidate(objects, matcher, target, part, index, objects.embed_object(index))
        if match and match.score > min_score:
            matches.append(match)
            is_covered[part] = True
    is_match = match_voxels(objects.voxels, probabilities, 0.5, target.colour)
    for part in _propose_surfaces(objects, target, is_match & ~is_covered, probabilities):
        owner = find_majority_object(objects.object_indices[part])
        if owner >= 0 and 2 * len(part) > len(objects.regions[owner].voxel_indices):
            continue  # that object was a candidate
        match = _verify_candidate(objects, matcher, target, part, owner, objects.embed_part(part))
        if match and match.score > min_score:
            matches.append(match)
    return _join_matches(objects, matches)


def _propose_objects(objects: ObjectMap, matcher: TextMatcher, target: Target) -> list[int]:
    margins, text_indices = matcher.compute_margins(target, objects.segment_embeddings).max(1)
    indices = [
        index
        for index in margins.argsort(descending=True, stable=True).tolist()
        if margins[index] > _MIN_CANDIDATE_MARGIN
        and _is_plausible(objects, objects.regions[index].voxel_indices, target, int(text_indices[index]))
    ]
    return indices[: int((margins[indices] > 0).sum()) + _MAX_WEAK_CANDIDATES]


def _propose_surfaces(objects: ObjectMap, target: Target, mask: np.ndarray, probabilities: np.ndarray) -> list[Part]:
    parts = objects.grouping.group_parts(find_components(objects.voxels, mask), target.noun)
    evidence = (objects.voxels.weights @ probabilities - 0.5) * objects.voxels.areas
    return sorted(parts, key=lambda part: -evidence[part].sum())[:_MAX_SURFACE_CANDIDATES]


def _is_plausible(objects: ObjectMap, part: Part, target: Target, text_index: int) -> bool:
    """Return whether `part` has the target's colour, and a size that its kind can have."""
    has_colour = _compute_colour_fraction(objects, part, target) >= _MIN_COLOUR_FRACTION
    return has_colour and objects.grouping.has_plausible_size(part, target.get_noun(text_index))


def _compute_colour_fraction(objects: ObjectMap, part: Part, target: Target) -> float:
    return float(compute_colour_mask(objects.voxels.colours[part], target.colour).mean()) if target.colour else 1.0


def _verify_candidate(
    objects: ObjectMap,
    matcher: TextMatcher,
    target: Target,
    part: Part,
    owner: int,
    crop_embedding: torch.Tensor | None,
) -> Match | None:
    if crop_embedding is None:
        return None
    # Each embedding has its own best negative: a word that both rank second must not win by their mean.
    embeddings = torch.cat([objects.compute_segment_embeddings([part]), crop_embedding[None]])
    margins = matcher.compute_margins(target, embeddings)
    margin = torch.lerp(margins[0].max(), margins[1].max(), CROP_WEIGHT)
    text_index = torch.lerp(margins[0], margins[1], CROP_WEIGHT).argmax()
    if not _is_plausible(objects, part, target, int(text_index)):
        return None
    if matcher.compute_colour_margin(target, crop_embedding) < _MIN_COLOUR_MARGIN:
        return None
    return Match(part, owner, float(margin), target.get_noun(int(text_index)))


def _join_matches(objects: ObjectMap, matches: list[Match]) -> list[Match]:
    """Join the matches that are parts of one object, and drop fragments."""

    def compute_rank(match: Match) -> float:
        return -match.margin - _AREA_WEIGHT * np.log(len(match.part))

    instances = []
    for noun in dict.fromkeys(match.noun for match in matches):
        parts = [match for match in matches if match.noun == noun]
        joined = [
            Match(
                np.unique(np.concatenate([parts[index].part for index in group])),
                parts[group[0]].object_index,
                max(parts[index].margin for index in group),
                noun,
            )
            for group in objects.grouping.join_parts([match.part for match in parts], noun)
        ]
        first = min(joined, key=compute_rank)
        instances += [match for match in joined if not _is_fragment(objects, match, first, joined)]
    return sorted(instances, key=compute_rank)


def _is_fragment(objects: ObjectMap, match: Match, first: Match, others: list[Match]) -> bool:
    """Return whether `match` is tiny beside the `first` of its kind, or is small and next to one of the `others`."""
    if len(match.part) < _MIN_RELATIVE_AREA * len(first.part):
        return True
    points = objects.voxels.points
    larger_parts = (other.part for other in others if len(match.part) < _MIN_RELATIVE_NEIGHBOUR_AREA * len(other.part))
    return any(KDTree(points[match.part]).query(points[part])[0].min() < _NEIGHBOUR_DISTANCE_M for part in larger_parts)
