"""Datasets of windows: random training batches from a weighted mix of sources, and the validation windows of one."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.class_balance import ClassBalancedSampler
from scene4d.datamodules.driving.mixing import merge_label_specs, remap_box_labels
from scene4d.datamodules.driving.source import ALL_LABEL_KINDS, DrivingSource, LabelKind
from scene4d.datamodules.driving.windows import (
    Window,
    get_required_frame_count,
    make_covering_windows,
    sample_random_window,
)
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

READ_ERRORS = (UserError, OSError)
_MAX_READ_ATTEMPTS = 50  # windows drawn for one training sample before the data counts as unreadable
_SOURCE_STREAM = 0  # the second entry of a generator's seed, which separates the two uses of an index
_WINDOW_STREAM = 1

WeightedSources = Sequence[tuple[DrivingSource, float]]


@dataclass(frozen=True)
class WindowConfig:
    """The shape and the labels of the windows that a dataset loads.

    Attributes:
        image_size: Height and width in pixels.
        length: Timestamps per window.
        max_stride: Longest interval between the timestamps of a training window, in seconds.
        overlap: Timestamps shared by consecutive validation windows.
        labels: The kinds of label to load.
        hold_out: Whether to load further frames as rendering targets.
    """

    image_size: tuple[int, int]
    length: int = 4
    max_stride: float = 8 / 30
    overlap: int = 1
    labels: Collection[LabelKind] = ALL_LABEL_KINDS
    hold_out: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.length, int) or self.length < 1:
            raise UserError(
                f"The window length (stage.window, validation.window) must be an integer >= 1, got {self.length!r}."
            )
        if self.overlap < 1:
            raise UserError(f"validation.overlap must be >= 1, got {self.overlap!r}.")


def load_window(
    source: DrivingSource, window: Window, image_size: tuple[int, int], labels: Collection[LabelKind]
) -> DrivingSample:
    """Load the window's input and held-out frames as one sample, ordered by time."""
    return source.load(window.clip, sorted(window.frames + window.held_out), image_size, labels)


def split_held_out_frames(sample: DrivingSample, window: Window) -> DrivingSample:
    """Move the held-out frames of a sample from `load_window` into its `held_out` field."""
    if not window.held_out:
        return sample
    frames = sample.frames.tolist()
    input_indices = [frames.index(frame) for frame in window.frames]
    held_out_indices = [frames.index(frame) for frame in window.held_out]
    held_out = sample.replace(occupancy=None).select_timestamps(held_out_indices)
    return sample.select_timestamps(input_indices).replace(held_out=held_out)


@dataclass
class _ClipGroup:
    """Clips of one source whose windows stack into a batch."""

    source: DrivingSource
    clips: list[int]
    cumulative_keyframe_counts: np.ndarray
    window_length: int
    balanced_sampler: ClassBalancedSampler | None = None


class TrainingBatchDataset(Dataset[DrivingSample]):
    """An endless sequence of batches, in which batch n depends only on the seed and n, not on the rank or restart.

    A batch comes from clips of one source with the same cameras and window length. Clips are sampled in proportion to
    their keyframes, except that the fraction `class_balance` of the windows is drawn by `ClassBalancedSampler`. A
    window with an unreadable file is logged and replaced by another.
    """

    def __init__(
        self,
        sources: WeightedSources,
        window_config: WindowConfig,
        batch_size: int = 1,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (it is frozen)
        seed: int = 0,
        class_balance: float = 0.0,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"loader.batch_size must be >= 1, got {batch_size}.")
        source_weights = np.array([weight for _, weight in sources], float)
        if source_weights.min() < 0 or not source_weights.sum() > 0:
            raise UserError(f"data.sources.*.weight must be >= 0 with a positive sum, got {source_weights.tolist()}.")
        self.sources = [source for source, _ in sources]
        if (max_length := find_max_window_length(self.sources, window_config.hold_out)) < window_config.length:
            raise UserError(
                f"Training with stage.window={window_config.length} needs "
                f"{get_required_frame_count(window_config.length, window_config.hold_out)} frames, but the longest "
                f"clip has {get_required_frame_count(max_length, window_config.hold_out)}. "
                + ("Lower stage.window." if max_length > 0 else "Choose tasks without gs, which holds two frames out.")
            )
        self.source_weights = source_weights
        self.window_config = window_config
        self.batch_size = batch_size
        self.augmentation = augmentation
        self.seed = seed
        self.spec = merge_label_specs([source.spec for source in self.sources])
        self.class_balance = class_balance
        self._groups: list[_ClipGroup] = []
        group_probabilities = []
        for source, weight in zip(self.sources, source_weights / source_weights.sum(), strict=True):
            groups = _make_clip_groups(source, window_config)
            keyframe_counts = np.array([group.cumulative_keyframe_counts[-1] for group in groups])
            self._groups += groups
            group_probabilities += (weight * (keyframe_counts / keyframe_counts.sum())).tolist()
            if class_balance and source.spec.box_classes:
                _add_balanced_samplers(source, groups)
        self._group_probabilities = np.array(group_probabilities)
        if class_balance and not any(group.balanced_sampler for group in self._groups):
            raise UserError(f"loader.class_balance={class_balance} needs a dataset with box classes.")
        self._logged_errors: set[str] = set()

    @property
    def windows_per_epoch(self) -> int:
        """The number of keyframes in the clips that are sampled."""
        return int(sum(group.cumulative_keyframe_counts[-1] for group in self._groups))

    @property
    def sampled_sources(self) -> list[DrivingSource]:
        """The sources whose weight is above 0."""
        return [source for source, weight in zip(self.sources, self.source_weights, strict=True) if weight > 0]

    def __getitem__(self, batch_index: int) -> DrivingSample:
        rng = np.random.default_rng((self.seed, _SOURCE_STREAM, batch_index))
        group = self._groups[int(rng.choice(len(self._groups), p=self._group_probabilities))]
        sample_indices = range(batch_index * self.batch_size, (batch_index + 1) * self.batch_size)
        return DrivingSample.stack([self._load_readable_sample(group, index) for index in sample_indices])

    def _load_readable_sample(self, group: _ClipGroup, sample_index: int) -> DrivingSample:
        rng = np.random.default_rng((self.seed, _WINDOW_STREAM, sample_index))
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                return self._load_random_sample(group, rng)
            except READ_ERRORS as error:
                message = str(error)
            if message not in self._logged_errors:
                self._logged_errors.add(message)
                logger.warning("Training skips a window that cannot be read: %s", message)
        raise UserError(f"{_MAX_READ_ATTEMPTS} training windows in a row could not be read. The last: {message}")

    def _load_random_sample(self, group: _ClipGroup, rng: np.random.Generator) -> DrivingSample:
        source = group.source
        config = self.window_config
        window = self._sample_window(group, rng)
        load_size = self.augmentation.sample_load_size(config.image_size, rng)
        sample = load_window(source, window, load_size, config.labels)
        if sample.boxes is not None and source.spec != self.spec:
            sample.boxes = remap_box_labels(sample.boxes, source.spec, self.spec)
            sample.has_class = torch.tensor([name in source.spec.box_classes for name in self.spec.box_classes])
        sample = self.augmentation(sample, config.image_size, rng)
        return self.augmentation.transform_window(split_held_out_frames(sample, window), self.spec.grid, rng)

    def _sample_window(self, group: _ClipGroup, rng: np.random.Generator) -> Window:
        anchor_frame = None
        if group.balanced_sampler and rng.random() < self.class_balance:
            clip_index, anchor_frame = group.balanced_sampler.sample_keyframe(rng)
        else:
            cumulative_counts = group.cumulative_keyframe_counts
            clip_index = group.clips[np.searchsorted(cumulative_counts, rng.integers(cumulative_counts[-1]), "right")]
        clip = group.source.clips[clip_index]
        config = self.window_config
        return sample_random_window(
            clip_index, clip, group.window_length, config.max_stride, config.hold_out, rng, anchor_frame
        )


def find_max_window_length(sources: Sequence[DrivingSource], hold_out: bool) -> int:
    """Return the length of the longest training window that some clip of `sources` gives. It may be below 1."""
    frame_count = max((len(clip.times_us) for source in sources for clip in source.clips), default=0)
    return frame_count - get_required_frame_count(0, hold_out)


def _make_clip_groups(source: DrivingSource, config: WindowConfig) -> list[_ClipGroup]:
    """A clip that is shorter than a window gives windows of a power of two, so that batches have few shapes."""
    held_out_count = get_required_frame_count(0, config.hold_out)
    keyframe_counts = np.array([np.count_nonzero(clip.is_keyframe) for clip in source.clips])
    groups = []
    for rig_clips in source.group_clips_by_rig():
        clips_by_length: dict[int, list[int]] = {}
        for clip in rig_clips:
            max_length = len(source.clips[clip].times_us) - held_out_count
            if max_length >= 1 and keyframe_counts[clip]:
                length = config.length if max_length >= config.length else 2 ** (max_length.bit_length() - 1)
                clips_by_length.setdefault(length, []).append(clip)
        for length, clips in clips_by_length.items():
            groups.append(_ClipGroup(source, clips, keyframe_counts[clips].cumsum(), length))
    name = f"{source.protocol.get('dataset')} ({source.protocol.get('split')})"
    if not groups:
        raise UserError(
            f"Training needs a clip with a keyframe and at least {held_out_count + 1} frames"
            f"{', since the task gs holds two out' * config.hold_out}, but {name} has none."
        )
    if short_count := sum(len(group.clips) for group in groups if group.window_length < config.length):
        logger.warning("%d clips of %s give windows shorter than stage.window=%d.", short_count, name, config.length)
    if unused_count := len(source.clips) - sum(len(group.clips) for group in groups):
        logger.warning("Training skips %d clips of %s without a keyframe or frames to hold out.", unused_count, name)
    return groups


def _add_balanced_samplers(source: DrivingSource, groups: Sequence[_ClipGroup]) -> None:
    """A group without boxes gets no sampler, and is sampled by its keyframes."""
    for group in groups:
        sampler = ClassBalancedSampler(source, group.clips)
        group.balanced_sampler = sampler if sampler.class_count else None
    if not any(group.balanced_sampler for group in groups):
        dataset_name = source.protocol.get("dataset")
        raise UserError(f"loader.class_balance needs boxes, but {dataset_name} has none within its box_range.")


class ValidationWindowDataset(Dataset[DrivingSample]):
    """Batches of one window each, which together score every keyframe of `source` once."""

    def __init__(self, source: DrivingSource, window_config: WindowConfig) -> None:
        self.source = source
        self.window_config = window_config
        self.windows: list[Window] = []
        for clip_index, clip in enumerate(source.clips):
            self.windows += make_covering_windows(
                clip_index, clip, window_config.length, window_config.overlap, window_config.hold_out
            )
        if not self.windows:
            raise UserError(f"The validation split {source.protocol.get('split')!r} has no keyframes.")

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> DrivingSample:
        """Load a window as a batch of one."""
        window = self.windows[index]
        sample = load_window(self.source, window, self.window_config.image_size, self.window_config.labels)
        sample = split_held_out_frames(sample, window)
        return DrivingSample.stack([sample.replace(scored=torch.tensor(window.scored))])
