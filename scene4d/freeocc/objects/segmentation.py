"""Division of a map's voxels into objects, by region merging on the segments that all views assigned to them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float32, Int64
from scipy.sparse.csgraph import connected_components

from scene4d.freeocc.mapping.voxel_hash_map import NEIGHBOUR_OFFSETS, VoxelHashMap
from scene4d.freeocc.objects.grouping import Grouping
from scene4d.freeocc.objects.voxels import LabelledVoxels, split_by_label
from scene4d.freeocc.semantics.lexicon import load_lexicon

_CHUNK_SIZE = 2**15  # voxels
_MAX_MERGE_ROUNDS = 12
# A region joins a neighbour if their best common word lowers its cosine by less than this, plus the second constant
# times the fraction of its voxels that touch the neighbour.
_MERGE_TOLERANCE = 0.006
_CONTACT_TOLERANCE = 0.008


class Region(NamedTuple):
    """The voxels of one object, and the index of its word in the map's vocabulary."""

    voxel_indices: Int64[np.ndarray, " n"]
    word: int


def segment_objects(
    voxels: LabelledVoxels,
    names: tuple[str, ...],
    similarities: Float32[np.ndarray, "embeddings words"],
    is_on_floor: Bool[np.ndarray, " voxels"],
    grouping: Grouping,
) -> list[Region]:
    """Return the objects by descending area. Walls, floors and ceilings are none.

    Args:
        voxels: Of the whole map.
        names: The map's vocabulary.
        similarities: The cosine of each of the map's embeddings with each of `names`.
        is_on_floor: The voxels that belong to no object other than a rug.
        grouping: Joins and splits regions by the size of their kind.
    """
    lexicon = load_lexicon()
    chunks = (voxels.weights[start : start + _CHUNK_SIZE] for start in range(0, len(voxels.points), _CHUNK_SIZE))
    words = np.concatenate([np.zeros(0, int), *((chunk @ similarities).argmax(1) for chunk in chunks)])
    is_rug = np.array(["rug" in lexicon.list_hypernyms(name) for name in names])[words]
    is_used = (voxels.areas > 0) & (is_rug | ~is_on_floor)
    if not is_used.any():
        return []

    edges = _find_adjacent_voxels(voxels)
    edges = edges[:, is_used[edges].all(0) & (is_on_floor[edges[0]] == is_on_floor[edges[1]])]
    labels = _label_components(edges[:, words[edges[0]] == words[edges[1]]], len(words))
    indices = is_used.nonzero()[0]
    labels[indices] = np.unique(labels[indices], return_inverse=True)[1]
    regions = split_by_label(indices, labels[indices])
    sizes = np.bincount(labels[indices])
    sums = voxels.compute_mean_weights(regions) @ similarities * sizes[:, None]
    merged_labels, merged_words = _merge_regions(sums, sizes, labels[edges])

    objects = []
    voxel_labels = merged_labels[labels[indices]]
    for word_indices in split_by_label(np.arange(len(indices)), merged_words[voxel_labels]):
        word = int(merged_words[voxel_labels[word_indices[0]]])
        if lexicon.is_structure(names[word]):
            continue
        noun = lexicon.find_head_noun(names[word])
        parts = split_by_label(indices[word_indices], voxel_labels[word_indices])
        objects += [Region(group, word) for group in grouping.group_parts(parts, noun)]
    areas = np.array([voxels.areas[region.voxel_indices].sum() for region in objects])
    return [objects[index] for index in np.argsort(-areas, kind="stable")]


def _find_adjacent_voxels(voxels: LabelledVoxels) -> Int64[np.ndarray, "2 edges"]:
    """Return each pair of 26-connected voxels once."""
    voxel_hash = VoxelHashMap(voxels.voxel_size, len(voxels.points))
    centres = (np.floor(voxels.points / voxels.voxel_size) + 0.5) * voxels.voxel_size
    owners = np.full(len(centres) + 1, -1)  # the last entry is for no voxel
    owners[voxel_hash.insert_points(centres)] = np.arange(len(centres))
    edges = []
    for offset in NEIGHBOUR_OFFSETS[:13]:
        neighbours = owners[voxel_hash.find_points(centres + offset * voxels.voxel_size)]
        edges.append(np.stack([(neighbours >= 0).nonzero()[0], neighbours[neighbours >= 0]]))
    return np.concatenate(edges, 1)


def _label_components(edges: Int64[np.ndarray, "2 edges"], node_count: int) -> Int64[np.ndarray, " nodes"]:
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _merge_regions(
    sums: Float32[np.ndarray, "regions words"], sizes: Int64[np.ndarray, " regions"], edges: Int64[np.ndarray, "2 n"]
) -> tuple[Int64[np.ndarray, " regions"], Int64[np.ndarray, " merged_regions"]]:
    """Merge regions into larger neighbours, which greedily lowers a Potts energy.

    Args:
        sums: Over each region's voxels, of their cosine with each word.
        sizes: The voxel count of each region.
        edges: The regions at the two ends of each edge between voxels.

    Returns:
        The merged region of each region, and the best word of each merged region.
    """
    labels = np.arange(len(sizes))
    for _ in range(_MAX_MERGE_ROUNDS):
        edges = edges[:, edges[0] != edges[1]]
        ranks = sizes.argsort(kind="stable").argsort()
        edges = np.where(ranks[edges[0]] < ranks[edges[1]], edges, edges[::-1])
        keys, edge_counts = np.unique(edges[0] * len(sizes) + edges[1], return_counts=True)
        small, large = np.divmod(keys, len(sizes))
        best_sums = sums.max(1)
        losses = (best_sums[small] + best_sums[large] - (sums[small] + sums[large]).max(1)) / sizes[small]
        contacts = np.minimum(edge_counts / (3 * sizes[small]), 1)  # a voxel on a straight boundary has three edges
        gains = _MERGE_TOLERANCE + _CONTACT_TOLERANCE * contacts - losses
        order = np.argsort(gains, kind="stable")[np.count_nonzero(gains <= 0) :]
        if not len(order):
            break
        targets = np.arange(len(sizes))
        targets[small[order]] = large[order]  # the greatest gain is written last
        targets = np.where(targets[targets] == targets, targets, np.arange(len(sizes)))  # a target must not move itself
        targets = np.unique(targets, return_inverse=True)[1]
        membership = scipy.sparse.csr_array((np.ones(len(sizes), int), (targets, np.arange(len(sizes)))))
        sums = membership @ sums
        sizes = membership @ sizes
        labels = targets[labels]
        edges = targets[edges]
    return labels, sums.argmax(1)
