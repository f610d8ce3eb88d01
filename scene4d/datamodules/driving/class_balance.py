"""Class-balanced sampling of keyframes, after CBGS (Zhu et al., 2019)."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.utils.errors import UserError


class ClassBalancedSampler:
    """Draws a box class uniformly, and then one of the keyframes that have a box of that class within `box_range`.

    Args:
        source: A recorded dataset, whose boxes are all read once.
        clip_indices: The clips to draw from.
    """

    def __init__(self, source: DrivingSource, clip_indices: Iterable[int]) -> None:
        reader = source.unwrap()
        dataset_name = source.protocol.get("dataset")
        if not isinstance(reader, RecordedSource):
            raise UserError(f"loader.class_balance needs a recorded dataset, got {dataset_name}.")
        min_x, min_y, _, max_x, max_y, _ = source.spec.box_range
        keyframes_by_label = defaultdict(list)
        for clip_index in clip_indices:
            for frame in np.flatnonzero(source.clips[clip_index].is_keyframe).tolist():
                boxes = reader.boxes(clip_index, frame)
                if boxes is None:
                    continue
                boxes = source.convert_reader_boxes(boxes)
                x, y, _ = boxes.centre.unbind(-1)
                is_in_range = boxes.valid & (x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)
                for label in set(boxes.label[is_in_range].tolist()):
                    keyframes_by_label[label].append((clip_index, frame))
        self.class_count = len(keyframes_by_label)
        self._keyframes_by_class = [np.array(keyframes_by_label[label]) for label in sorted(keyframes_by_label)]

    def sample_keyframe(self, rng: np.random.Generator) -> tuple[int, int]:
        """Return a clip index and a frame index."""
        keyframes = self._keyframes_by_class[rng.integers(len(self._keyframes_by_class))]
        clip_index, frame = keyframes[rng.integers(len(keyframes))]
        return int(clip_index), int(frame)
