"""The occupancy classes of the labels, and the mapping of box classes and image classes to them."""

from collections.abc import Sequence

import numpy as np

from scene4d.io.driving import IGNORE_LABEL, IMAGE_CLASSES

_IMAGE_CLASSES_BY_STATIC_CLASS = {
    "driveable_surface": ("road",),
    "sidewalk": ("sidewalk",),
    "terrain": ("terrain",),
    "manmade": ("building", "wall", "fence", "pole", "traffic light", "traffic sign"),
    "vegetation": ("vegetation",),
}
_GROUND_CLASSES = ("driveable_surface", "other_flat", "road", "sidewalk", "terrain")
_LOOKUP_LENGTH = 256


class OccupancyClasses:
    """The points' own classes or else five static ones, then the box classes, then "other".

    An object takes its class from its box alone: a mask's blurred edge would label the road beside a car as car.

    Attributes:
        names: The classes.
        other_index: The index of "other".
        by_box_label: [256] class index of each box label.
        by_image_class: [256] class index that each of `IMAGE_CLASSES` votes for, or `IGNORE_LABEL`.
        is_ground: [256] by class index.
    """

    def __init__(self, point_classes: Sequence[str], box_classes: Sequence[str]) -> None:
        self.names = tuple(dict.fromkeys([*(point_classes or _IMAGE_CLASSES_BY_STATIC_CLASS), *box_classes, "other"]))
        self.other_index = self.names.index("other")
        self.by_box_label = np.full(_LOOKUP_LENGTH, self.other_index, np.uint8)
        self.by_box_label[: len(box_classes)] = [self.names.index(name) for name in box_classes]
        self.by_image_class = np.full(_LOOKUP_LENGTH, IGNORE_LABEL, np.uint8)
        if not point_classes:
            for name, image_classes in _IMAGE_CLASSES_BY_STATIC_CLASS.items():
                self.by_image_class[[IMAGE_CLASSES.index(item) for item in image_classes]] = self.names.index(name)
        ground_indices = [self.names.index(name) for name in _GROUND_CLASSES if name in self.names]
        self.is_ground = np.isin(np.arange(_LOOKUP_LENGTH), ground_indices)
