"""Spatial relations between the instances of two queries."""

import numpy as np
from scipy.spatial import KDTree

from scene4d.freeocc.query.instances import Instance

_NEAR_DISTANCE_M = 1.0  # between the two surfaces
_CONTACT_DISTANCE_M = 0.15
_FOOTPRINT_MARGIN_M = 0.1
_MAX_PANEL_THICKNESS_M = 0.25  # of something that hangs on a wall or door
_SUPPORT_QUANTILE = 0.2  # of a support's heights around an object: a sofa's seat, and not its back


def filter_by_relation(instances: list[Instance], relation: str, references: list[Instance]) -> list[Instance]:
    """Return the `instances` that are on, under, above, in or near any of `references`; for near, nearest first."""
    trees = [KDTree(reference.points) for reference in references]
    matches = []
    for instance in instances:
        distances = []
        for reference, tree in zip(references, trees, strict=True):
            is_same = instance.object_id == reference.object_id and np.array_equal(instance.points, reference.points)
            distance = float(tree.query(instance.points)[0].min())
            if not is_same and _has_relation(instance, relation, reference, distance):
                distances.append(distance)
        if distances:
            matches.append((min(distances) if relation == "near" else 0, instance))
    return [instance for _, instance in sorted(matches, key=lambda match: match[0])]


def _has_relation(instance: Instance, relation: str, reference: Instance, distance: float) -> bool:
    is_touching = distance <= _CONTACT_DISTANCE_M + instance.voxel_size
    if relation == "near":
        return distance <= _NEAR_DISTANCE_M
    if relation == "on":
        return is_touching and (_is_supported_by(instance, reference) or _is_mounted_on(instance, reference))
    if relation == "under":
        return _is_below(instance, reference)
    if relation == "above":
        return _is_below(reference, instance)
    offsets = np.abs(reference.upright_box.transform_to_box(instance.position[None]))
    return bool((offsets <= reference.upright_box.extent / 2 + _FOOTPRINT_MARGIN_M).all())


def _is_supported_by(instance: Instance, support: Instance) -> bool:
    heights = _compute_heights_around(support, instance)
    height = instance.position @ instance.level_from_world[2]
    return _is_centred_over(instance, support) and len(heights) > 0 and np.quantile(heights, _SUPPORT_QUANTILE) < height


def _is_mounted_on(instance: Instance, support: Instance) -> bool:
    """Return whether `instance` is an upright panel on a wall, or on a larger panel."""
    length, thickness, height = instance.upright_box.extent
    support_length, support_thickness, support_height = support.upright_box.extent
    is_wall = support.object_id is None and support_height > max(height, _MAX_PANEL_THICKNESS_M)
    is_larger_panel = support_thickness < _MAX_PANEL_THICKNESS_M and support_length * support_height > length * height
    return thickness < _MAX_PANEL_THICKNESS_M and (is_wall or (is_larger_panel and _is_centred_over(instance, support)))


def _is_below(lower: Instance, upper: Instance) -> bool:
    lower_heights = _compute_heights_around(lower, upper)
    upper_heights = _compute_heights_around(upper, lower)
    is_aligned = _is_centred_over(lower, upper) or _is_centred_over(upper, lower)
    if not (is_aligned and len(lower_heights) and len(upper_heights)):
        return False
    if _is_supported_by(upper, lower) != _is_supported_by(lower, upper):
        return _is_supported_by(upper, lower)
    return bool(np.median(lower_heights) < np.median(upper_heights))


def _is_centred_over(instance: Instance, other: Instance) -> bool:
    return bool(other.upright_box.compute_footprint_distances(instance.position[None])[0] <= _FOOTPRINT_MARGIN_M)


def _compute_heights_around(instance: Instance, other: Instance) -> np.ndarray:
    """Return the heights of the points of `instance` within the footprint of `other`."""
    is_inside = other.upright_box.compute_footprint_distances(instance.points) <= _FOOTPRINT_MARGIN_M
    return instance.points[is_inside] @ instance.level_from_world[2]
