"""Present a source's cameras in another order, such as the one that a checkpoint was trained with."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.source import ALL_LABEL_KINDS, Clip, DrivingSource, LabelKind
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import DrivingSample

_PER_CAMERA_READERS = ("rig", "frame", "images", "readout", "depth", "semantics")


def reorder_cameras(source: DrivingSource, camera_names: Sequence[str]) -> DrivingSource:
    """Return `source` with its cameras in the order of `camera_names`, whose first is the reference camera.

    The result is `source` itself if the order already matches, or if `camera_names` names other cameras.
    """
    names = tuple(camera_names)
    if names == tuple(source.camera_names) or sorted(names) != sorted(source.camera_names):
        return source
    return source.rebuild_with_cameras(names) or SourceWrapper(source, names)


class SourceWrapper(DrivingSource):
    """Permutes the cameras of `source` into the order of `camera_names`, and delegates other attributes to it."""

    def __init__(self, source: DrivingSource, camera_names: Sequence[str]) -> None:
        self.source = source
        self.spec = source.spec
        self.protocol = dict(source.protocol)
        self.camera_names = tuple(camera_names)
        self.clips = source.clips
        reader = source.unwrap()
        if self._is_permuted() and isinstance(reader, RecordedSource):
            self.clips = [self._retime_clip(reader, clip) for clip in range(len(source.clips))]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "clips" not in vars(self):  # also while unpickling
            raise AttributeError(name)
        if name in _PER_CAMERA_READERS and self._is_permuted():
            raise AttributeError(f"{name}() would return the cameras in the order of the wrapped source.")
        return getattr(self.source, name)

    def unwrap(self) -> DrivingSource:
        return self.source.unwrap()

    def get_camera_names(self, clip: int) -> tuple[str, ...]:
        return tuple(sorted(self.source.get_camera_names(clip), key=self.camera_names.index))

    def group_clips_by_rig(self) -> list[list[int]]:
        return self.source.group_clips_by_rig()

    def get_image_sizes(self, clip: int) -> list[tuple[int, int]] | None:
        sizes = self.source.get_image_sizes(clip)
        return None if sizes is None else [sizes[index] for index in self._get_camera_indices(clip)]

    def convert_reader_boxes(self, boxes: Boxes) -> Boxes:
        return self.source.convert_reader_boxes(boxes)

    def compute_clip_fingerprint(self, clip: int) -> dict[str, str]:
        return self.source.compute_clip_fingerprint(clip) | {"camera order": ", ".join(self.get_camera_names(clip))}

    def load(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind] = ALL_LABEL_KINDS
    ) -> DrivingSample:
        sample = self.load_in_source_order(clip, frames, size, labels)
        return select_cameras(sample, self._get_camera_indices(clip)) if self._is_permuted() else sample

    def load_in_source_order(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind]
    ) -> DrivingSample:
        """Return the window before the permutation. A subclass overrides this to change the sample."""
        return self.source.load(clip, frames, size, labels)

    def _is_permuted(self) -> bool:
        return self.camera_names != tuple(self.source.camera_names)

    def _get_camera_indices(self, clip: int) -> list[int]:
        source_names = self.source.get_camera_names(clip)
        return [source_names.index(name) for name in self.get_camera_names(clip)]

    def _retime_clip(self, reader: RecordedSource, clip: int) -> Clip:
        """Return the clip with the exposure times of its new reference camera."""
        if self._get_camera_indices(clip)[0] == 0:
            return self.source.clips[clip]
        camera_index = reader.get_camera_names(clip).index(self.get_camera_names(clip)[0])
        frames = range(len(reader.clips[clip].times_us))
        times_us = np.array([int(reader.frame(clip, frame).exposures_us[camera_index]) for frame in frames], np.int64)
        return dataclasses.replace(reader.clips[clip], times_us=times_us)


def select_cameras(sample: DrivingSample, camera_indices: list[int]) -> DrivingSample:
    """Index the camera axis of an unbatched window. Time zero moves to the exposure of `camera_indices[0]`."""
    reference_time = sample.times[0, camera_indices[0]]
    return sample.replace(
        camera=sample.camera[camera_indices],
        vehicle_from_camera=sample.vehicle_from_camera[camera_indices],
        times=sample.times[:, camera_indices] - reference_time,
        label_times=sample.label_times - reference_time,
        start_us=sample.start_us + round(float(reference_time) * 1e6),
        **{name: field[:, camera_indices] for name, field in sample.get_image_fields().items()},
    )
