"""The interface of a driving dataset."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Int64

from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import DrivingSample, LabelSpec
from scene4d.io.provenance import fingerprint_values

LabelKind = Literal["depth", "semantics", "boxes", "occupancy"]
ALL_LABEL_KINDS: tuple[LabelKind, ...] = ("depth", "semantics", "boxes", "occupancy")


@dataclass(frozen=True)
class Clip:
    """One continuous recording."""

    name: str
    times_us: Int64[np.ndarray, "frames"]  # the reference camera's exposure times, increasing
    is_keyframe: Bool[np.ndarray, "frames"]  # the frames that a benchmark scores
    split: str | None = None  # the dataset's own split that holds the clip, where `name` is unique only within that


class DrivingSource(ABC):
    """One split of a dataset, built as `Source(split=..., **options)`. It is pickled or forked into workers."""

    spec: LabelSpec
    clips: Sequence[Clip]
    camera_names: tuple[str, ...]  # of all clips together, the reference camera first
    protocol: dict[str, Any]  # dataset, split, masks and label origins, for `metrics.json`

    @abstractmethod
    def load(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind] = ALL_LABEL_KINDS
    ) -> DrivingSample:
        """Read a window.

        Whether a field is None depends on the source and on `labels`, never on the frame, so that samples stack.

        Args:
            clip: Index into `clips`.
            frames: Indices into that clip. The first defines the world frame and time zero.
            size: Height and width to which the images are resized.
            labels: The kinds of label to read, where the dataset has them.
        """

    def get_camera_names(self, clip: int) -> tuple[str, ...]:
        """Return the cameras of one clip, in the order of `camera_names`. The first is its reference camera."""
        return self.camera_names

    def group_clips_by_rig(self) -> list[list[int]]:
        """Partition the clip indices into groups whose samples stack into one batch."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for clip in range(len(self.clips)):
            groups.setdefault(self.get_camera_names(clip), []).append(clip)
        return list(groups.values())

    def get_image_sizes(self, clip: int) -> list[tuple[int, int]] | None:
        """Return the recorded height and width of each of a clip's cameras, or None if the dataset has no such size."""
        return None

    def convert_reader_boxes(self, boxes: Boxes) -> Boxes:
        """Convert [n] boxes of `unwrap()` to the classes of `spec`, without those that have none."""
        return boxes

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        """Return fingerprints of a clip's content by kind, for `Provenance.inputs`.

        This default suits a generated dataset, whose protocol determines its content.
        """
        return {"images": fingerprint_values(self.protocol, self.clips[clip].name, self.clips[clip].times_us)}

    def rebuild_with_cameras(self, camera_names: tuple[str, ...]) -> "DrivingSource | None":
        """Return this dataset as read with other cameras or in another order, or None if its cameras are fixed.

        For another order, call `camera_order.reorder_cameras`, which also handles fixed cameras.
        """
        return None

    def unwrap(self) -> "DrivingSource":
        """Return the dataset reader below any `SourceWrapper`."""
        return self


class CameraSelectingSource(DrivingSource):
    """A dataset that reads only the cameras of `data.cameras`."""

    @abstractmethod
    def open_clips(self, cameras: Sequence[str] | None) -> None:
        """Set `camera_names` and every attribute that depends on them. None selects the dataset's default cameras."""

    def rebuild_with_cameras(self, camera_names: tuple[str, ...]) -> Self:
        source = copy.copy(self)
        source.open_clips(camera_names)
        return source


def select_evenly_spaced(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` distinct indices below `count`, evenly spaced and including both ends."""
    return np.unique(np.linspace(0, count - 1, min(count, max_count)).round().astype(int)).tolist()
