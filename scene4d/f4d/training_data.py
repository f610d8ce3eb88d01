"""What a checkpoint records of its training data: the clips, the camera order and the occupancy frame."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor

from scene4d.datamodules.driving.camera_order import reorder_cameras
from scene4d.datamodules.driving.image_fit import fit_images
from scene4d.datamodules.driving.source import Clip, DrivingSource
from scene4d.datamodules.driving.window_datasets import READ_ERRORS
from scene4d.f4d.config import ModelConfig
from scene4d.io.driving import DrivingSample, LabelSpec
from scene4d.utils.validation import Schema

_MAX_LISTED_CLIPS = 4096  # a larger split is identified by its name
_MIN_UNIX_TIME_US = 10**14  # 1973
_UUID_LENGTH = 32
_PROBE_IMAGE_SIZE = (28, 28)
_MAX_PROBED_CLIPS = 8

Pose = Annotated[
    tuple[Annotated[tuple[float, ...], Field(min_length=4, max_length=4)], ...], Field(min_length=4, max_length=4)
]


class TrainingSplit(Schema):
    """One split that a model was trained on. `clip_ids` is None if the split has too many clips to list."""

    dataset: str
    split: str
    camera_names: tuple[str, ...]
    clip_count: int
    clip_ids: tuple[str, ...] | None

    @classmethod
    def from_source(cls, source: DrivingSource) -> Self:
        clip_ids = None
        if len(source.clips) <= _MAX_LISTED_CLIPS:
            clip_ids = tuple(_compute_clip_id(source, clip) for clip in source.clips)
        return cls(
            dataset=_get_dataset_name(source),
            split=_get_split_name(source),
            camera_names=tuple(source.camera_names),
            clip_count=len(source.clips),
            clip_ids=clip_ids,
        )

    def find_shared_clips(self, source: DrivingSource, clip_indices: Iterable[int]) -> set[int]:
        """Return those of `clip_indices`, which index `source.clips`, that are in this split."""
        if self.dataset != _get_dataset_name(source):
            return set()
        if self.clip_ids is None:
            is_same_split = self.split == _get_split_name(source)
            return {index for index in clip_indices if is_same_split and index < self.clip_count}
        clip_ids = set(self.clip_ids)
        return {index for index in clip_indices if _compute_clip_id(source, source.clips[index]) in clip_ids}


class TrainingData(Schema):
    """The data of every run that led to a checkpoint.

    Attributes:
        splits: In order of training. Empty if the checkpoint does not record them.
        vehicle_from_grid: [4, 4] frame of the occupancy grid, in metres; None for the vehicle frame.
    """

    splits: tuple[TrainingSplit, ...] = ()
    vehicle_from_grid: Pose | None = None

    def add_sources(self, sources: Sequence[DrivingSource]) -> "TrainingData":
        """Return the record after training on `sources`."""
        new_splits = [TrainingSplit.from_source(source) for source in sources]
        splits = [split for split in self.splits if split not in new_splits] + new_splits
        occupancy_sources = [source for source in sources if source.spec.grid is not None]
        vehicle_from_grid = _read_grid_frame(occupancy_sources[0]) if occupancy_sources else self.vehicle_from_grid
        return TrainingData(splits=tuple(splits), vehicle_from_grid=vehicle_from_grid)

    def count_training_clips(self, source: DrivingSource, clip_indices: Collection[int]) -> int:
        """Return how many of `clip_indices`, which index `source.clips`, the model was trained on."""
        return len(set().union(*(split.find_shared_clips(source, clip_indices) for split in self.splits)))

    def adapt_source(self, source: DrivingSource, model_spec: LabelSpec, architecture: ModelConfig) -> DrivingSource:
        """Return `source` with its cameras in the training order, and with the model's image fit and occupancy frame.

        The model embeds each camera's index and treats camera 0 as the reference, so its output depends on the order.
        """
        for split in self.splits:
            source = reorder_cameras(source, split.camera_names)
        source = fit_images(source, architecture.image_fit, architecture.image_size)
        if model_spec.grid is None or model_spec.grid == source.spec.grid:
            return source
        if self.vehicle_from_grid is None and source.spec.grid is None:
            return source
        vehicle_from_grid = None if self.vehicle_from_grid is None else torch.tensor(self.vehicle_from_grid)
        # A copy rather than a wrapper, because the official benchmarks are selected by the type of the source.
        adapted_source = copy.copy(source)
        adapted_source.load = partial(_load_with_grid_frame, source, vehicle_from_grid)  # type: ignore[method-assign]
        return adapted_source


def _load_with_grid_frame(
    source: DrivingSource, vehicle_from_grid: Tensor | None, *arguments: Any, **keywords: Any
) -> DrivingSample:
    return source.load(*arguments, **keywords).replace(vehicle_from_grid=vehicle_from_grid)


def _read_grid_frame(source: DrivingSource) -> Any:
    """Return `vehicle_from_grid` of the first readable sample, as nested lists or None."""
    probes = [
        (index, frame)
        for index, clip in enumerate(source.clips[:_MAX_PROBED_CLIPS])
        for frame in range(len(clip.times_us))
    ]
    for probe_index, (clip_index, frame) in enumerate(probes):
        try:
            vehicle_from_grid = source.load(clip_index, [frame], _PROBE_IMAGE_SIZE, ()).vehicle_from_grid
        except READ_ERRORS:
            if probe_index == len(probes) - 1:
                raise
        else:
            return None if vehicle_from_grid is None else vehicle_from_grid.tolist()
    return None


def _get_dataset_name(source: DrivingSource) -> str:
    name = str(source.protocol.get("dataset", ""))
    return f"{name}, seed {source.protocol['scene_seed']}" if "scene_seed" in source.protocol else name


def _get_split_name(source: DrivingSource) -> str:
    return str(source.protocol.get("split", ""))


def _compute_clip_id(source: DrivingSource, clip: Clip) -> str:
    """Hash the clip's name, and its split unless it is identifiable across splits, such as `val` and `mini_val`."""
    has_unix_times = len(clip.times_us) > 0 and clip.times_us[0] > _MIN_UNIX_TIME_US
    if has_unix_times:  # by the hour, since settings such as data.sweeps change which frame is the first
        scope = str(clip.times_us[0] // 3_600_000_000)
    else:
        scope = "" if len(clip.name) >= _UUID_LENGTH else clip.split or _get_split_name(source)
    return hashlib.blake2b(f"{scope}/{clip.name}".encode(errors="backslashreplace"), digest_size=8).hexdigest()
