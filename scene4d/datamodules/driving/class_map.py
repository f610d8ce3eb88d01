"""A source whose box classes are renamed, merged or dropped."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import torch

from scene4d.datamodules.driving.camera_order import SourceWrapper
from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import UserError, make_unknown_choice_error


class ClassMappedSource(SourceWrapper):
    """The reader of `data.class_map`.

    Args:
        source: A dataset with box classes.
        class_map: The new name of a class, or None to drop it. Classes with the same new name merge, and one that is
            not listed keeps its name. The keys are matched without regard to letter case.
    """

    def __init__(self, source: DrivingSource, class_map: Mapping[str, str | None]) -> None:
        super().__init__(source, source.camera_names)
        self.class_map = class_map
        old_spec = source.spec
        new_names = _resolve_class_names(old_spec.box_classes, class_map)
        box_classes = tuple(dict.fromkeys(name for name in new_names if name is not None))
        if not box_classes:
            raise UserError(f"data.class_map={dict(class_map)} drops every box class.")
        # The last entry maps the padding label -1 to itself.
        self.new_labels = torch.tensor([-1 if name is None else box_classes.index(name) for name in (*new_names, None)])
        attributes_by_class: dict[str | None, set[int]] = {}
        for name, attribute_indices in zip(new_names, old_spec.class_attributes, strict=False):
            attributes_by_class.setdefault(name, set()).update(attribute_indices)
        class_attributes = [tuple(sorted(attributes_by_class[name])) for name in box_classes if attributes_by_class]
        self.spec = dataclasses.replace(old_spec, box_classes=box_classes, class_attributes=tuple(class_attributes))
        changes = [(old, new) for old, new in zip(old_spec.box_classes, new_names, strict=True) if old != new]
        self.protocol["class_map"] = {old: new or "dropped" for old, new in changes}

    def rebuild_with_cameras(self, camera_names: tuple[str, ...]) -> "ClassMappedSource | None":
        source = self.source.rebuild_with_cameras(camera_names)
        return None if source is None else ClassMappedSource(source, self.class_map)

    def convert_reader_boxes(self, boxes: Boxes) -> Boxes:
        boxes = self._relabel_boxes(self.source.convert_reader_boxes(boxes))
        return boxes[boxes.valid]

    def load_in_source_order(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind]
    ) -> DrivingSample:
        sample = self.source.load(clip, frames, size, labels)
        return sample if sample.boxes is None else sample.replace(boxes=self._relabel_boxes(sample.boxes))

    def _relabel_boxes(self, boxes: Boxes) -> Boxes:
        """A box of a dropped class becomes padding."""
        return boxes.replace(label=self.new_labels[boxes.label])


def _resolve_class_names(class_names: Sequence[str], class_map: Mapping[str, str | None]) -> list[str | None]:
    """Return the new name of each of `class_names`."""
    if not isinstance(class_map, Mapping):
        raise UserError(f"data.class_map must be a mapping such as {{Car: car, Train: null}}, got {class_map!r}.")
    if not class_names:
        raise UserError(f"data.class_map={dict(class_map)} needs a dataset with box classes.")
    indices = {name.casefold(): index for index, name in enumerate(class_names)}
    indices |= {name: index for index, name in enumerate(class_names)}
    new_names: dict[int, str | None] = {}
    for old_name, new_name in class_map.items():
        index = indices.get(str(old_name), indices.get(str(old_name).casefold()))
        if index is None:
            raise make_unknown_choice_error("class in data.class_map", old_name, class_names)
        if new_name is not None and not (isinstance(new_name, str) and new_name):
            raise UserError(f"data.class_map.{old_name} must be a class name or null, got {new_name!r}.")
        if new_names.setdefault(index, new_name) != new_name:
            raise UserError(f"data.class_map gives the class {class_names[index]} two different names.")
    return [new_names.get(index, name) for index, name in enumerate(class_names)]
