"""The objects of a map at one revision."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float32, Float64, Int64
from torch import Tensor

from scene4d.freeocc.floor import FloorPlane, estimate_up_direction
from scene4d.freeocc.mapping.floor_detection import compute_floor_from_world, find_floor, fit_labelled_floor
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.crops import embed_crops
from scene4d.freeocc.objects.grouping import Grouping, Part
from scene4d.freeocc.objects.identity import assign_object_ids
from scene4d.freeocc.objects.map_object import MapObject
from scene4d.freeocc.objects.segmentation import segment_objects
from scene4d.freeocc.objects.voxels import LabelledVoxels
from scene4d.freeocc.semantics.language import SOFTMAX_TEMPERATURE, Language
from scene4d.freeocc.semantics.lexicon import load_lexicon
from scene4d.utils.errors import UserError

CROP_WEIGHT = 0.6  # of the crops' cosine with a text, against that of the segments
_VOXEL_SIZE_M = 0.04
_FLOOR_DISTANCE_M = 0.06  # embeddings spread onto the floor around legs, and would join all chairs into one
_MAX_SIZE_RATIO = 1.3  # by which an object may grow or shrink before its crops are embedded again
# Keys of `SceneMap.object_arrays`, and so part of the map's file format.
_EMBEDDING_KEYS = ("embedding_ids", "embedding_voxel_counts", "embeddings")


class ObjectMap:
    """Segments a map into objects, and stores their ids in it. Crops are embedded on first use.

    Attributes:
        regions: The objects by descending area; `ids` holds the id of each.
        object_indices: [voxels] the index into `regions` of each of `voxels`, or -1.
        is_on_floor: [voxels] `find_floor_points` of them.
    """

    def __init__(self, scene_map: SceneMap, language: Language) -> None:
        self._map = scene_map
        self._language = language
        self.voxels = LabelledVoxels(scene_map, max(_VOXEL_SIZE_M, 2 * scene_map.spacing))
        floor = _find_floor_if_any(scene_map)
        self.level_from_world = compute_floor_from_world(floor or FloorPlane(_estimate_up(scene_map), 0))[:3, :3]
        self._floor = floor
        self.is_on_floor = self.find_floor_points(self.voxels.points)
        self.grouping = Grouping(self.voxels, self.level_from_world, scene_map.metric)
        word_similarities = scene_map.compute_similarities(language.embeddings).numpy()
        self.regions = segment_objects(self.voxels, language.names, word_similarities, self.is_on_floor, self.grouping)
        self.object_indices = np.full(len(self.voxels.points), -1)
        for index, region in enumerate(self.regions):
            self.object_indices[region.voxel_indices] = index
        self.ids = assign_object_ids(scene_map, self.object_indices[self.voxels.voxel_indices])

    @cached_property
    def segment_embeddings(self) -> Float32[Tensor, "objects channels"]:
        """`compute_segment_embeddings` of each of `regions`."""
        return self.compute_segment_embeddings([region.voxel_indices for region in self.regions])

    def find_floor_points(self, points: Float64[np.ndarray, "n 3"]) -> Bool[np.ndarray, " n"]:
        """Return the mask of `points` in the floor's plane; none for a closed set, whose labels have exact outlines."""
        if self._floor is None or self._language.prompt_config is None:
            return np.zeros(len(points), bool)
        return np.abs(self._floor.compute_heights(points)) < _FLOOR_DISTANCE_M

    def list_objects(self, verify: bool) -> list[MapObject]:
        """Return the objects by id.

        With `verify` and an open vocabulary they are named by their crops too. Those that prove to be structure are
        dropped, and those that prove to be parts of one object are joined under the id of the largest.
        """
        verify = verify and self._language.prompt_config is not None
        lexicon = load_lexicon()
        names = [self.name_object(index, verify) for index in range(len(self.regions))]
        objects = []
        for label in {label for label, _ in names if not lexicon.is_structure(label)}:
            indices = [index for index, name in enumerate(names) if name[0] == label]
            parts = [self.regions[index].voxel_indices for index in indices]
            groups = self.grouping.join_parts(parts, lexicon.find_noun(label)) if verify else np.c_[: len(parts)]
            for group in groups:
                index = indices[group[0]]
                part = np.concatenate([parts[each] for each in group])
                embedding = self.embed_object(index) if verify else None
                objects.append(
                    MapObject(
                        id=self.ids[index],
                        label=label,
                        score=names[index][1],
                        box=self.grouping.fit_box(part),
                        points=self.voxels.points[part],
                        embedding=None if embedding is None else embedding.numpy(),
                    )
                )
        return sorted(objects, key=lambda each: each.id)

    def name_object(self, index: int, verify: bool) -> tuple[str, float]:
        """Return the label of `regions[index]` and its probability. `verify` uses the crops of an open vocabulary."""
        part = self.regions[index].voxel_indices
        embedding = self.embed_object(index) if verify and self._language.prompt_config else None
        if embedding is None:
            similarities = self._language.embeddings @ self.segment_embeddings[index]
            word = self.regions[index].word
            return self._language.names[word], float((similarities / SOFTMAX_TEMPERATURE).softmax(0)[word])
        lexicon = load_lexicon()
        fused = torch.lerp(self.segment_embeddings[index], embedding, CROP_WEIGHT)
        probabilities = (self._language.embed_cached(lexicon.names) @ fused / SOFTMAX_TEMPERATURE).softmax(0)
        ranked_names = [lexicon.names[word] for word in probabilities.argsort(descending=True).tolist()]
        plausible_names = (
            name
            for name in ranked_names
            if lexicon.is_structure(name) or self.grouping.has_plausible_size(part, lexicon.find_noun(name))
        )
        label = next(plausible_names)
        return label, float(probabilities[[lexicon.names.index(name) for name in lexicon.list_hyponyms(label)]].sum())

    def compute_segment_embeddings(self, parts: list[Part]) -> Float32[Tensor, "parts channels"]:
        """Return the unit mean of the embeddings that the views' segments gave each of `parts`."""
        weights = self.voxels.compute_mean_weights(parts)
        rows = np.unique(weights.indices)
        means = weights[:, rows] @ self._map.embeddings[torch.from_numpy(rows)].float().numpy()
        return F.normalize(torch.from_numpy(means), dim=1)

    def embed_part(self, part: Part) -> Float32[Tensor, " channels"] | None:
        """Return the embedding of the crops of any voxels, or None if no keyframe shows them."""
        return embed_crops(self._map, self._language.image_encoder, self.voxels.points[part], self.level_from_world[2])

    def embed_object(self, index: int) -> Float32[Tensor, " channels"] | None:
        """Return `embed_part` for `regions[index]`. The map keeps the result until the object's size changes."""
        part = self.regions[index].voxel_indices
        ids, counts, embeddings = self._get_stored_embeddings()
        is_current = (ids == self.ids[index]) & (np.abs(np.log(counts / len(part))) < np.log(_MAX_SIZE_RATIO))
        if is_current.any():
            return torch.from_numpy(embeddings[is_current.argmax()]).float()
        embedding = self.embed_part(part)
        if embedding is None:
            return None
        is_kept = np.isin(ids, self.ids) & (ids != self.ids[index])
        arrays = (
            np.append(ids[is_kept], np.int32(self.ids[index])),
            np.append(counts[is_kept], len(part)),
            np.vstack([embeddings[is_kept], embedding.half().numpy()]),
        )
        self._map.object_arrays = dict(self._map.object_arrays) | dict(zip(_EMBEDDING_KEYS, arrays, strict=True))
        return embedding.half().float()

    def _get_stored_embeddings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the arrays of `_EMBEDDING_KEYS`. They can be computed again, so inconsistent ones count as empty."""
        ids, counts, embeddings = (self._map.object_arrays.get(key, np.zeros(0)) for key in _EMBEDDING_KEYS)
        if ids.shape == counts.shape == (ids.size,) and embeddings.shape == (ids.size, self._map.embeddings.shape[1]):
            return ids, counts, embeddings
        return np.zeros(0, np.int32), np.zeros(0, np.int64), self._map.embeddings[:0].numpy()


def find_majority_object(object_indices: Int64[np.ndarray, " n"]) -> int:
    """Return the most frequent of `object_indices`, in which -1 is no object."""
    return int(np.bincount(object_indices + 1).argmax()) - 1


def _find_floor_if_any(scene_map: SceneMap) -> FloorPlane | None:
    try:
        return find_floor(scene_map)
    except UserError:
        return fit_labelled_floor(scene_map)


def _estimate_up(scene_map: SceneMap) -> Float64[np.ndarray, "3"]:
    """Return the direction in which the images are upright, or else z."""
    up = estimate_up_direction(scene_map.world_from_cameras) if scene_map.keyframes else None
    return np.eye(3)[2] if up is None else up / np.linalg.norm(up)
