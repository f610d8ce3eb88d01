"""The voxels whose segments match a text, as connected components."""

import numpy as np
from jaxtyping import Bool, Float32

from scene4d.freeocc.mapping.voxel_hash_map import label_connected_components
from scene4d.freeocc.objects.grouping import Part
from scene4d.freeocc.objects.voxels import LabelledVoxels, split_by_label
from scene4d.freeocc.semantics.colour_words import compute_colour_mask

_CONFIDENT_PROBABILITY = 0.8
_MIN_CONFIDENT_AREA_M2 = 0.008  # less is noise
_MIN_RELATIVE_AREA = 0.02  # of the largest component's confident area; less is a fragment


def match_voxels(
    voxels: LabelledVoxels, probabilities: Float32[np.ndarray, " embeddings"], min_score: float, colour: str | None
) -> Bool[np.ndarray, " voxels"]:
    """Return the mask of voxels whose weighted mean probability exceeds `min_score`, and which have the `colour`."""
    is_match = voxels.weights @ probabilities > min_score
    if colour and is_match.any():
        is_match[is_match] = compute_colour_mask(voxels.colours[is_match], colour)
    return is_match


def find_components(voxels: LabelledVoxels, mask: Bool[np.ndarray, " voxels"]) -> list[Part]:
    """Return the connected components of the voxels in `mask`."""
    indices = mask.nonzero()[0]
    if not len(indices):
        return []
    return split_by_label(indices, label_connected_components(voxels.points[indices], voxels.voxel_size))


def select_confident_parts(
    voxels: LabelledVoxels, parts: list[Part], probabilities: Float32[np.ndarray, " embeddings"], min_score: float
) -> list[Part]:
    """Return those of `parts` with enough surface that confidently matches, by descending area of it."""
    is_confident = (probabilities > max(_CONFIDENT_PROBABILITY, min_score)).astype(np.float32)
    confident_areas = voxels.weights @ is_confident * voxels.areas
    areas = np.array([confident_areas[part].sum() for part in parts])
    min_area = max(_MIN_CONFIDENT_AREA_M2, _MIN_RELATIVE_AREA * areas.max(initial=0))
    return [parts[index] for index in np.argsort(-areas, kind="stable") if areas[index] >= min_area]
