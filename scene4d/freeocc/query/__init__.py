"""Open-vocabulary queries: where a text is in a map."""

from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float32, Float64
from scipy.spatial import KDTree

from scene4d.freeocc.mapping.bounding_boxes import compute_aabb, expand_aabb
from scene4d.freeocc.mapping.refinement import refine_map
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.voxel_hash_map import VoxelHashMap, compute_group_means
from scene4d.freeocc.objects.map_object import MapObject
from scene4d.freeocc.objects.object_map import ObjectMap, find_majority_object
from scene4d.freeocc.objects.voxels import LabelledVoxels, split_by_label
from scene4d.freeocc.projection.projector import grid_around, project, validate_voxel_size
from scene4d.freeocc.query.instances import Instance
from scene4d.freeocc.query.parsing import Query, parse_query
from scene4d.freeocc.query.relations import filter_by_relation
from scene4d.freeocc.query.surfaces import find_components, match_voxels, select_confident_parts
from scene4d.freeocc.query.text_matching import Target, TextMatcher
from scene4d.freeocc.query.verification import Match, find_matches
from scene4d.freeocc.semantics.language import normalise_text, validate_names
from scene4d.freeocc.semantics.lexicon import load_lexicon
from scene4d.io.occupancy import OCCUPIED, Occupancy
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError

COARSE_VOXEL_SIZE = 0.08


class MapIndex:
    """A map's objects and embeddings, which answer text queries. It follows changes to the map."""

    def __init__(self, scene_map: SceneMap, voxel_size: float = COARSE_VOXEL_SIZE) -> None:
        """`voxel_size` is the resolution of the instances in metres, and may be finer than the map's spacing."""
        if scene_map.language is None:
            raise UserError("This map has no semantics, so it cannot be queried. Map without semantics=none.")
        self.map = scene_map
        self.language = scene_map.language
        self.voxel_size = validate_voxel_size(voxel_size)
        self._revision = scene_map.revision

    def find(self, text: str, min_score: float = 0.5) -> list[Instance]:
        """Return every instance of `text`, the best first; none if it is absent.

        `text` is a noun with any attributes, or a function such as "somewhere to sit", optionally followed by on,
        under, above, in or near and another such text. An instance's score, which must exceed `min_score`, is the
        probability of the text against the best other known word. With voxels finer than the map's spacing, the region
        of each match is rebuilt from the keyframes.
        """
        validate_names([text])
        self._discard_stale_state()
        return self._find_query(parse_query(text, self.language.names), min_score)

    def list_objects(self, verify: bool = True) -> list[MapObject]:
        """Return the map's objects by id. With `verify`, a network embeds each one's image crops, and names it anew."""
        self._discard_stale_state()
        return self._objects.list_objects(verify)

    def compute_probabilities(self, text: str) -> Float32[np.ndarray, " embeddings"]:
        """Return for each of the map's embeddings the probability that it shows `text` and no other known word."""
        validate_names([text])
        self._discard_stale_state()
        return self._matcher.compute_probabilities(self._matcher.resolve_target(normalise_text(text)))

    def project_instance(self, instance: Instance, text: str, device: Device = "auto") -> Occupancy:
        """Return the occupancy around `instance`, in which only its own voxels are labelled, with `text`."""
        grid = grid_around(instance.box, self.voxel_size, margin=4)
        occupancy = project(self.map, grid, self.language.names[:1], device=device)
        occupancy.names = (text,)
        voxel_indices, _ = occupancy.grid.locate_points(torch.from_numpy(instance.points))
        index = tuple(voxel_indices.numpy().T)
        occupancy.state[index] = OCCUPIED
        occupancy.label[:] = 0
        occupancy.label[index] = 1
        return occupancy

    @cached_property
    def _objects(self) -> ObjectMap:
        return ObjectMap(self.map, self.language)

    @cached_property
    def _matcher(self) -> TextMatcher:
        return TextMatcher(self.map, self.language)

    @cached_property
    def _voxels(self) -> LabelledVoxels:
        size = max(COARSE_VOXEL_SIZE, self.map.spacing) if self._needs_refinement else self.voxel_size
        return LabelledVoxels(self.map, size)

    @property
    def _needs_refinement(self) -> bool:
        return self.voxel_size < 0.99 * self.map.spacing

    def _discard_stale_state(self) -> None:
        if self._revision != self.map.revision:
            for name in ("_objects", "_matcher", "_voxels"):
                vars(self).pop(name, None)
            self._revision = self.map.revision

    def _find_query(self, query: Query, min_score: float) -> list[Instance]:
        target = self._matcher.resolve_target(query.subject)
        probabilities = self._matcher.compute_probabilities(target)
        is_structure = target.noun is not None and load_lexicon().is_structure(target.noun.name)
        if self.language.prompt_config and not is_structure:
            matches = find_matches(self._objects, self._matcher, target, probabilities, min_score)
            instances = [
                self._create_instance(points, match.score, match.object_index)
                for match in matches
                for points in self._resample_match(match, target, probabilities)
            ]
        else:
            instances = self._find_surfaces(target, probabilities, min_score)
        if query.relation is None or query.reference is None:
            return instances
        return filter_by_relation(instances, query.relation, self._find_query(query.reference, min_score))

    def _find_surfaces(self, target: Target, probabilities: np.ndarray, min_score: float) -> list[Instance]:
        """Match voxels by their segments alone, which suffices for structure and for the labels of a closed set."""
        voxels = self._voxels
        if self._needs_refinement:
            # A small object shares its coarse voxels with others, so the coarse search is lenient.
            parts = find_components(voxels, match_voxels(voxels, probabilities, min_score / 2, None))
            parts = select_confident_parts(voxels, parts, probabilities, min_score)
            voxels = self._refine_voxels([voxels.points[part] for part in parts])
        is_match = match_voxels(voxels, probabilities, min_score, target.colour)
        scores = voxels.weights @ probabilities
        if target.noun and target.noun.name == "floor" and not target.colour:  # also where objects' segments cover it
            is_floor = self._objects.find_floor_points(voxels.points)
            is_match |= is_floor
            scores[is_floor] = 1
        owners = self._find_owners(voxels.points, is_match, target)
        is_owned = (owners >= 0) & (not self._needs_refinement)  # fine voxels separate what the objects' could not
        parts = split_by_label(is_owned.nonzero()[0], owners[is_owned]) + find_components(voxels, is_match & ~is_owned)
        return [
            self._create_instance(voxels.points[part], float(scores[part].mean()), find_majority_object(owners[part]))
            for part in select_confident_parts(voxels, parts, probabilities, min_score)
        ]

    def _find_owners(self, points: np.ndarray, mask: Bool[np.ndarray, " n"], target: Target) -> np.ndarray:
        """Return the index of the nearest object of the target's classes for the `points` in `mask`, and else -1."""
        objects = self._objects
        is_selected = [self.language.names[region.word] in target.texts for region in objects.regions]
        indices = np.append(is_selected, False)[objects.object_indices].nonzero()[0]
        max_distance = 2 * max(self.voxel_size, objects.voxels.voxel_size)
        _, nearest = KDTree(objects.voxels.points[indices]).query(points[mask], distance_upper_bound=max_distance)
        owners = np.full(len(points), -1)
        owners[mask] = np.append(objects.object_indices[indices], -1)[nearest]
        return owners

    def _resample_match(self, match: Match, target: Target, probabilities: np.ndarray) -> list[np.ndarray]:
        """Return the points of a verified match at `voxel_size`. Fine voxels may show it to be several things."""
        voxels = self._objects.voxels
        if not self._needs_refinement:
            gaussian_indices = np.isin(voxels.voxel_indices, match.part).nonzero()[0]
            centres = self.map.buffer.compute_centres(self.map.world_from_cameras, gaussian_indices)
            voxel_hash = VoxelHashMap(self.voxel_size)
            voxel_indices = voxel_hash.insert_points(centres)
            return [compute_group_means(voxel_indices, centres, voxel_hash.count)]
        points = voxels.points[match.part]
        fine_voxels = self._refine_voxels([points])
        is_nearby = np.isfinite(KDTree(points).query(fine_voxels.points, distance_upper_bound=voxels.voxel_size)[0])
        is_match = is_nearby & match_voxels(fine_voxels, probabilities, 0.5, target.colour)
        parts = select_confident_parts(fine_voxels, find_components(fine_voxels, is_match), probabilities, 0.5)
        # The segments give the outline, unless it was the crops alone that recognised the object.
        return [fine_voxels.points[part] for part in parts] or [
            fine_voxels.points[is_nearby] if is_nearby.any() else points
        ]

    def _refine_voxels(self, point_sets: list[Float64[np.ndarray, "n 3"]]) -> LabelledVoxels:
        boxes = np.reshape([compute_aabb(points, np.eye(4)) for points in point_sets], (-1, 2, 3))
        boxes = expand_aabb(boxes, 1.5 * max(COARSE_VOXEL_SIZE, self.map.spacing))
        return LabelledVoxels(refine_map(self.map, self.voxel_size, boxes), self.voxel_size)

    def _create_instance(self, points: Float64[np.ndarray, "n 3"], score: float, object_index: int) -> Instance:
        objects = self._objects
        instance = Instance(points, score, self.voxel_size, level_from_world=objects.level_from_world)
        if object_index >= 0:
            instance.object_id = objects.ids[object_index]
            instance.label = objects.name_object(object_index, verify=True)[0]
        return instance
