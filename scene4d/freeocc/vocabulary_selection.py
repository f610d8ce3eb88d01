"""Selection of the words that a map shows, for when the user gives no class list."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.projection.projector import compute_class_scores
from scene4d.freeocc.semantics.language import SOFTMAX_TEMPERATURE

_MIN_PROBABILITY = 0.8  # from which a label is confident
_MIN_CONFIDENT_AREA = 0.02  # square metres
_MIN_CONFIDENT_FRACTION = 0.1  # of the area on which the word is the most probable
_MAX_SAMPLE_COUNT = 50_000  # Gaussians


def select_vocabulary(scene_map: SceneMap, candidates: Sequence[str] | None = None) -> list[str]:
    """Return those of `candidates` that the map shows, by decreasing area. The default is the map's vocabulary."""
    names, class_scores = compute_class_scores(scene_map, candidates)
    stride = len(scene_map.gaussians) // _MAX_SAMPLE_COUNT + 1
    embedding_indices = scene_map.gaussians.embedding_indices[::stride]
    weights = scene_map.gaussians.weights[::stride]
    is_labelled = weights.any(1)
    if not is_labelled.any():
        return list(names)
    weights = weights[is_labelled] / weights[is_labelled].sum(1, keepdim=True)
    similarities = F.embedding_bag(embedding_indices[is_labelled], class_scores, per_sample_weights=weights, mode="sum")
    areas = torch.full((len(similarities),), stride * scene_map.spacing**2)
    return [names[index] for index in select_confident_words(similarities, areas)]


def select_confident_words(similarities: Float[Tensor, "n words"], areas: Float[Tensor, " n"]) -> list[int]:
    """Return the indices of the words that confidently label some surface, by decreasing area.

    A word that only ever wins by a small margin is noise around another word.

    Args:
        similarities: Cosine similarity of each surface element to each word.
        areas: Of the surface elements, in square metres.
    """
    word_count = similarities.shape[1]
    probabilities, labels = (similarities / SOFTMAX_TEMPERATURE).softmax(1).max(1)
    labelled_areas = labels.bincount(areas, word_count)
    confident_areas = labels.bincount(areas * (probabilities > _MIN_PROBABILITY), word_count)
    is_selected = (confident_areas >= _MIN_CONFIDENT_AREA) & (
        confident_areas >= _MIN_CONFIDENT_FRACTION * labelled_areas
    )
    is_selected[labelled_areas.argmax()] = True
    return [index for index in labelled_areas.argsort(descending=True, stable=True).tolist() if is_selected[index]]
