"""Initialising a model from the weights of another, whose heads, classes or grid may differ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from scene4d.f4d.checkpoints import Checkpoint
from scene4d.f4d.heads.detection import REFERENCE_POINT_UNIT_M
from scene4d.f4d.model import Foundation4D
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError, make_unknown_choice_error

ClassMap = Mapping[str, str | None]
Rows = list[int | None]  # for each output of a layer, the checkpoint's output that it takes, if any

_REFERENCE_POINTS = "detection.points"
_MOTION_WEIGHTS = {"aggregator.conditioning.motion.weight", "poses.motion.weight"}  # columns by matching level


@dataclass
class LoadReport:
    """The names of tensors, by the outcome of a partial load.

    Attributes:
        loaded: The model's tensors that were loaded.
        missing: The model's tensors that keep their initial values.
        unused: The file's tensors that the model has no match for.
        new_classes: The model's classes whose classifier rows keep their initial values.
        changed_settings: How the file's architecture differs from the model's.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    new_classes: list[str] = field(default_factory=list)
    changed_settings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Loaded {len(self.loaded)} tensors.",
            f"Not loaded ({len(self.missing)}): {_format_module_names(self.missing)}",
            f"Unused in the file ({len(self.unused)}): {_format_module_names(self.unused)}",
        ]
        if self.new_classes:
            lines.append(f"Classes that start untrained (see class_map): {', '.join(self.new_classes)}")
        if self.changed_settings:
            lines.append(f"In the checkpoint, {'; '.join(self.changed_settings)}")
        return "\n  ".join(lines)


def initialise_from_checkpoint(
    model: Foundation4D, checkpoint: Checkpoint, class_map: ClassMap | None = None
) -> LoadReport:
    """Load everything of `checkpoint` that still applies under the model's classes, range, grid and tasks.

    Args:
        model: Modified in place.
        checkpoint: The pretrained model.
        class_map: For a class or attribute of the model, the checkpoint's whose classifier rows it takes, or None for
            random rows. Any other name takes those of its namesake, whatever the letter case.
    """
    spec = model.spec
    stored_spec = checkpoint.spec
    class_map = class_map or {}
    _validate_class_map(class_map, spec, stored_spec)
    class_rows = _match_names(spec.box_classes, stored_spec.box_classes, class_map)
    attribute_rows = _match_names(spec.attributes, stored_spec.attributes, class_map, len(stored_spec.box_classes))
    voxel_rows = _match_names(spec.occupancy_classes, stored_spec.occupancy_classes, class_map)
    rows_by_layer = {
        "detection.classify.2": class_rows + attribute_rows,
        "detection.image_detector.classify.1": class_rows,
        "occupancy.classify_bev": voxel_rows,
    }
    if spec.grid and stored_spec.grid:  # these layers have one output, or one per class, for each height
        levels = _match_height_levels(spec.grid, stored_spec.grid)
        class_count = len(stored_spec.occupancy_classes)
        rows_by_layer["occupancy.occupied"] = levels
        rows_by_layer["occupancy.classify"] = [
            None if level is None or row is None else level * class_count + row
            for level in levels
            for row in voxel_rows
        ]

    initial_weights = model.state_dict()
    weights = dict(checkpoint.weights)
    for name in checkpoint.weights.keys() & initial_weights.keys():
        rows = rows_by_layer.get(name.rpartition(".")[0])
        if rows is None:
            continue
        if all(row is None for row in rows) or weights[name].shape[1:] != initial_weights[name].shape[1:]:
            del weights[name]
        else:
            weights[name] = _copy_rows(initial_weights[name], weights[name], rows)
    if _REFERENCE_POINTS in weights and spec.box_range != stored_spec.box_range:
        weights[_REFERENCE_POINTS] = _rescale_reference_points(weights[_REFERENCE_POINTS], stored_spec, spec)
    for name in _MOTION_WEIGHTS & weights.keys() & initial_weights.keys():
        added_column_count = initial_weights[name].shape[1] - weights[name].shape[1]
        if added_column_count > 0:  # further levels start at zero, which leaves the outputs unchanged
            weights[name] = F.pad(weights[name], (0, added_column_count))

    report = load_matching_weights(model, weights)
    report.unused += [name for name in checkpoint.weights if name not in weights]
    if "det" in model.tasks and "det" in checkpoint.tasks:
        report.new_classes += [name for name, row in zip(spec.box_classes, class_rows, strict=True) if row is None]
    if "occ" in model.tasks and "occ" in checkpoint.tasks:
        report.new_classes += [
            name for name, row in zip(spec.occupancy_classes, voxel_rows, strict=True) if row is None
        ]
    stored_architecture = checkpoint.architecture.to_dict()
    report.changed_settings += [
        f"model.{name} was {stored_architecture[name]}"
        for name, value in model.architecture.to_dict().items()
        if value != stored_architecture[name]
    ]
    return report


def load_matching_weights(model: Foundation4D, weights: dict[str, Tensor]) -> LoadReport:
    """Load every tensor of `weights` whose name and shape the model has."""
    model_weights = model.state_dict()
    matching_weights = {
        name: tensor
        for name, tensor in weights.items()
        if name in model_weights and model_weights[name].shape == tensor.shape
    }
    backbone_names = (name for name in matching_weights if name.startswith(("encoder.vit.blocks", "aggregator")))
    if not any("attn.qkv" in name for name in backbone_names):
        raise UserError(
            "These weights are of another model size: none of their attention blocks fits an encoder of width "
            f"{model.encoder.width}. Check model=."
        )
    model.load_state_dict(matching_weights, strict=False)
    return LoadReport(
        loaded=list(matching_weights),
        missing=[name for name in model_weights if name not in matching_weights],
        unused=[name for name in weights if name not in matching_weights],
    )


def _format_module_names(tensor_names: list[str]) -> str:
    module_names = dict.fromkeys(".".join(name.split(".")[:2]) for name in tensor_names)
    return ", ".join(module_names) or "none"


def _get_label_names(spec: LabelSpec) -> list[str]:
    return [*spec.box_classes, *spec.attributes, *spec.occupancy_classes]


def _validate_class_map(class_map: ClassMap, spec: LabelSpec, stored_spec: LabelSpec) -> None:
    for name, stored_name in class_map.items():
        if name not in _get_label_names(spec):
            raise make_unknown_choice_error("dataset class in class_map", name, _get_label_names(spec))
        if stored_name is not None and stored_name not in _get_label_names(stored_spec):
            raise make_unknown_choice_error("checkpoint class in class_map", stored_name, _get_label_names(stored_spec))


def _match_names(names: Sequence[str], stored_names: Sequence[str], class_map: ClassMap, first_row: int = 0) -> Rows:
    rows_by_name = {name: first_row + index for index, name in enumerate(stored_names)}
    rows_by_folded_name = {name.casefold(): row for name, row in rows_by_name.items()}
    rows: Rows = []
    for name in names:
        stored_name = class_map.get(name, name)
        if stored_name is None:
            rows.append(None)
        else:
            rows.append(rows_by_name.get(stored_name, rows_by_folded_name.get(stored_name.casefold())))
    return rows


def _match_height_levels(grid: VoxelGrid, stored_grid: VoxelGrid) -> Rows:
    """Return, for each z level of `grid`, the level of `stored_grid` that has the same height and thickness."""
    level_offset = (grid.origin[2] - stored_grid.origin[2]) / grid.voxel_size
    if grid.voxel_size != stored_grid.voxel_size or not math.isclose(level_offset, round(level_offset), abs_tol=1e-3):
        return [None] * grid.shape[2]
    levels = range(round(level_offset), round(level_offset) + grid.shape[2])
    return [level if 0 <= level < stored_grid.shape[2] else None for level in levels]


def _copy_rows(initial: Tensor, stored: Tensor, rows: Rows) -> Tensor:
    return torch.stack([initial[index] if row is None else stored[row].to(initial) for index, row in enumerate(rows)])


def _rescale_reference_points(points: Tensor, stored_spec: LabelSpec, spec: LabelSpec) -> Tensor:
    """Map the x and y of [q, 3] points, in `REFERENCE_POINT_UNIT_M`, affinely from one `box_range` to another."""
    stored_minimum, stored_maximum = torch.tensor(stored_spec.box_range).view(2, 3)[:, :2] / REFERENCE_POINT_UNIT_M
    minimum, maximum = torch.tensor(spec.box_range).view(2, 3)[:, :2] / REFERENCE_POINT_UNIT_M
    fractions = (points[:, :2] - stored_minimum) / (stored_maximum - stored_minimum)
    return torch.cat([minimum + fractions * (maximum - minimum), points[:, 2:]], 1)
