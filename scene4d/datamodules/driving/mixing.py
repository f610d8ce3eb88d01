"""One label spec for a mix of datasets."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError


def merge_label_specs(specs: Sequence[LabelSpec]) -> LabelSpec:
    """Join box classes and attributes by name. Datasets with occupancy must share its grid and classes."""
    occupancy_specs = {(spec.grid, spec.occupancy_classes) for spec in specs if spec.grid}
    if len(occupancy_specs) > 1:
        grids = [spec.grid for spec in specs if spec.grid]
        raise UserError(
            f"The mixed datasets differ in their occupancy grid or classes ({grids}); give occupancy to only one."
        )
    grid, occupancy_classes = occupancy_specs.pop() if occupancy_specs else (None, ())
    box_classes = tuple(dict.fromkeys(name for spec in specs for name in spec.box_classes))
    attributes = tuple(dict.fromkeys(name for spec in specs for name in spec.attributes))
    attributes_by_class = {
        name: tuple(attributes.index(spec.attributes[index]) for index in attribute_indices)
        for spec in specs
        for name, attribute_indices in zip(spec.box_classes, spec.class_attributes, strict=False)
    }
    box_ranges = [spec.box_range for spec in specs if spec.box_classes] or [specs[0].box_range]
    bounds = list(zip(*box_ranges, strict=True))  # minimum xyz, then maximum xyz
    return replace(
        specs[0],
        box_classes=box_classes,
        box_range=(*map(min, bounds[:3]), *map(max, bounds[3:])),
        attributes=attributes,
        class_attributes=tuple(attributes_by_class.get(name, ()) for name in box_classes) if attributes else (),
        occupancy_classes=occupancy_classes,
        grid=grid,
    )


def remap_box_labels(boxes: Boxes, source_spec: LabelSpec, target_spec: LabelSpec) -> Boxes:
    """Convert class and attribute indices by name. A box whose class `target_spec` lacks becomes padding."""
    device = boxes.label.device
    return boxes.replace(
        label=_make_lookup_table(source_spec.box_classes, target_spec.box_classes, device)[boxes.label],
        attribute=_make_lookup_table(source_spec.attributes, target_spec.attributes, device)[boxes.attribute],
    )


def _make_lookup_table(source_names: Sequence[str], target_names: Sequence[str], device: torch.device) -> Tensor:
    indices = [target_names.index(name) if name in target_names else -1 for name in source_names]
    return torch.tensor([*indices, -1], device=device)  # the last entry maps index -1 to itself
