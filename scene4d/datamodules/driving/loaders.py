"""DataLoaders that shard batches between ranks, and continue from the Trainer's position in the batch sequence."""

import copy
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from scene4d.datamodules.driving.joining import join_samples
from scene4d.datamodules.driving.window_datasets import READ_ERRORS, TrainingBatchDataset, ValidationWindowDataset
from scene4d.datamodules.driving.windows import Window
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import UserError
from scene4d.utils.threads import prefetch_in_thread

_PROGRESS_COUNTERS = ("ready", "started", "processed", "completed")
_MAX_PART_BYTES = 64 * 2**20
_MAX_PREFETCH_BYTES = 2**30
_PART_COPY_COUNT = 4  # per worker: two parts that are ready, and two copies of the one that it is loading


@dataclass
class UnreadableBatch:
    """Yielded in place of a batch that cannot be read, since an exception would leave the other ranks waiting."""

    message: str


class TrainingLoader(DataLoader[Any]):
    """Divides the endless sequence of training batches into epochs.

    With W ranks, the k-th batch that rank r trains on is batch k * W + r. The workers prefetch across the end of an
    epoch, so short epochs cost no time.

    Args:
        dataset: The sequence of batches.
        trainer: Gives the rank, the epoch limits and the position. Without it there is one rank.
        options: Arguments of `DataLoader`.
    """

    def __init__(self, dataset: TrainingBatchDataset, trainer: Trainer | None, **options: Any) -> None:
        self._sampler = _ShardSampler(())
        super().__init__(
            _ReadErrorCatcher(dataset), batch_size=None, sampler=self._sampler, collate_fn=_keep_batch, **options
        )
        self._batch_dataset = dataset
        self._trainer = trainer
        self._position = 0  # the k of the next batch of `_iterator`

    def __len__(self) -> int:
        return count_full_epoch_batches(self._batch_dataset, self._trainer)

    def __iter__(self) -> Iterator[DrivingSample | UnreadableBatch]:  # type: ignore[override]
        # A generator reads the position at the first batch. Lightning may call iter() before it restores a checkpoint.
        epoch_length = count_epoch_batches(self._batch_dataset, self._trainer)
        position = self._position
        if self._trainer is not None:
            position = self._trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
        if self._iterator is None or position != self._position:
            self._position = position
            self._sampler.indices = self._generate_indices(position, epoch_length)
            self._iterator = self._get_iterator()  # Lightning stops the workers of `_iterator` at teardown
        for _ in range(epoch_length - position % epoch_length):
            batch = next(self._iterator)
            self._position += 1
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return no state, since the position is the Trainer's. The method marks the loader as resumable."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore `state_dict`; see `state_dict`."""

    def _generate_indices(self, start: int, epoch_length: int) -> Iterator[int]:
        rank, world_size = _get_rank_and_world_size(self._trainer)
        repeats_first_epoch = self._trainer is not None and self._trainer.overfit_batches > 0  # type: ignore[attr-defined]
        for position in itertools.count(start):
            yield (position % epoch_length if repeats_first_epoch else position) * world_size + rank


class EvaluationLoader(DataLoader[Any]):
    """A loader of validation windows, from `make_evaluation_loader`.

    Workers load a large window in parts, which a thread joins while the model runs on the previous window. So host
    memory holds two windows and a few parts, however many workers there are.
    """

    dataset: "_WindowParts"

    @property
    def windows(self) -> ValidationWindowDataset:
        """The windows of all ranks."""
        return self.dataset.windows

    def __len__(self) -> int:
        return len(self.dataset.parts_by_window)

    def __iter__(self) -> Iterator[DrivingSample | UnreadableBatch]:  # type: ignore[override]
        batches = super().__iter__()
        if not self.dataset.is_split:
            return batches
        return prefetch_in_thread(_join_parts(batches, parts) for parts in self.dataset.parts_by_window)


def make_evaluation_loader(
    dataset: ValidationWindowDataset,
    trainer: Trainer | None,
    num_workers: int,
    limit_workers: bool = False,
    **options: Any,
) -> EvaluationLoader:
    """Return this rank's shard of `dataset`. Unlike with `DistributedSampler`, no window is scored twice.

    With `limit_workers`, `num_workers` is lowered until their parts fit `_MAX_PREFETCH_BYTES`.
    """
    rank, world_size = _get_rank_and_world_size(trainer)
    windows = dataset.windows[rank::world_size]
    if not windows:  # a rank without a window gets one that scores nothing
        windows = [dataclasses.replace(dataset.windows[0], scored=(False,) * len(dataset.windows[0].frames))]
    part_length = dataset.window_config.length
    if num_workers:
        part_length, part_bytes = _choose_part_length(dataset)
        if limit_workers:
            num_workers = min(num_workers, max(_MAX_PREFETCH_BYTES // (_PART_COPY_COUNT * part_bytes), 1))
    parts = _WindowParts(dataset, [_split_window(window, part_length) for window in windows])
    if parts.is_split:
        options["pin_memory"] = False  # joining copies the parts again
    part_count = sum(map(len, parts.parts_by_window))
    return EvaluationLoader(
        parts,
        sampler=_ShardSampler(range(part_count)),
        collate_fn=_unwrap_batch,
        num_workers=min(num_workers, part_count),
        **options,
    )


def count_full_epoch_batches(dataset: TrainingBatchDataset, trainer: Trainer | None) -> int:
    """Return each rank's batches per epoch, rounded up to whole optimizer steps."""
    _, world_size = _get_rank_and_world_size(trainer)
    batches_per_step = 1 if trainer is None else trainer.accumulate_grad_batches
    windows_per_step = dataset.batch_size * world_size * batches_per_step
    return math.ceil(dataset.windows_per_epoch / windows_per_step) * batches_per_step


def count_epoch_batches(dataset: TrainingBatchDataset, trainer: Trainer | None) -> int:
    """Return each rank's batches per epoch under `trainer.limit_train_batches`, a count or a fraction."""
    if trainer is None:
        return count_full_epoch_batches(dataset, trainer)
    # Lightning fixes the count when it sets up the loader; a callback may change the accumulation after that.
    if 0 < trainer.num_training_batches < math.inf:
        return int(trainer.num_training_batches)
    batch_count = count_full_epoch_batches(dataset, trainer)
    limit = trainer.limit_train_batches
    return min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit)


def align_loop_progress(checkpoint: dict[str, Any], epoch_length: int, batches_per_step: int) -> None:
    """Rewrite the checkpoint's loop counters to the start of the first optimizer step that it does not contain.

    Lightning's counters depend on the hook in which a checkpoint was saved. It counts an epoch that `max_steps` cut
    short as complete, and would skip the batches of a partly accumulated step, whose gradients are not stored.

    Args:
        checkpoint: A Lightning checkpoint; modified in place.
        epoch_length: Batches per rank and epoch.
        batches_per_step: The Trainer's `accumulate_grad_batches`.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epoch, batch_index = divmod(loop["epoch_loop.batch_progress"]["total"]["processed"], epoch_length)
    batch_index -= batch_index % batches_per_step
    loop["epoch_loop.batch_progress"] = _make_batch_progress(epoch * epoch_length + batch_index, batch_index)
    loop["epoch_loop.val_loop.batch_progress"] = _make_batch_progress(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
    # An epoch that is ready but not started makes Lightning call `on_train_epoch_start` and keep the batch index.
    epoch_counters = dict.fromkeys(_PROGRESS_COUNTERS, epoch) | {"ready": epoch + 1}
    loop["epoch_progress"] = {"total": epoch_counters, "current": dict(epoch_counters)}


def _choose_part_length(dataset: ValidationWindowDataset) -> tuple[int, int]:
    """Return the timestamps that a worker loads at a time, and their size in bytes, from the first timestamp's."""
    config = dataset.window_config
    window = dataset.windows[0]
    try:
        sample = dataset.source.load(window.clip, window.frames[:1], config.image_size, config.labels)
    except READ_ERRORS:  # the window's own batch reports it
        return config.length, _MAX_PART_BYTES
    timestamp_bytes = sum(field.nbytes for field in sample.replace(boxes=None).get_timestamp_fields().values())
    part_length = min(max(_MAX_PART_BYTES // timestamp_bytes, 1), config.length)
    if sample.world_from_camera is not None and sample.global_from_world is None:  # parts could not be joined
        part_length = config.length
    return part_length, part_length * timestamp_bytes


def _split_window(window: Window, part_length: int) -> list[Window]:
    """Return consecutive parts of `window`. The last has its held-out frames."""
    assert window.scored is not None
    spans = [slice(start, start + part_length) for start in range(0, len(window.frames), part_length)]
    parts = [Window(window.clip, window.frames[span], (), window.scored[span]) for span in spans]
    return [*parts[:-1], dataclasses.replace(parts[-1], held_out=window.held_out)]


def _join_parts(batches: Iterator[Any], parts: list[Window]) -> DrivingSample | UnreadableBatch:
    """Take one batch for each of a window's `parts`, and join them."""
    part_batches = itertools.islice(batches, len(parts))

    def generate_samples() -> Iterator[DrivingSample]:
        for batch in part_batches:
            if isinstance(batch, UnreadableBatch):
                raise UserError(batch.message)
            yield batch[0]

    try:
        return join_samples(generate_samples(), sum(len(part.frames) for part in parts))[None]
    except UserError as error:
        deque(part_batches, maxlen=0)  # the next window starts after this one's last part
        return UnreadableBatch(str(error))


def _make_batch_progress(total_count: int, current_count: int) -> dict[str, Any]:
    return {
        "total": dict.fromkeys(_PROGRESS_COUNTERS, total_count),
        "current": dict.fromkeys(_PROGRESS_COUNTERS, current_count),
        "is_last_batch": False,
    }


class _ShardSampler(DistributedSampler[int], SequentialSampler):
    """Yields indices that are already sharded and ordered. Its base classes stop Lightning from replacing it."""

    def __init__(self, indices: Iterable[int]) -> None:
        self.indices = indices

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)  # type: ignore[arg-type]


class _ReadErrorCatcher(Dataset[DrivingSample | UnreadableBatch]):
    def __init__(self, dataset: Dataset[DrivingSample]) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> DrivingSample | UnreadableBatch:
        try:
            return self.dataset[index]
        except READ_ERRORS as error:
            return UnreadableBatch(str(error))


class _WindowParts(_ReadErrorCatcher):
    """The parts of some of `windows`, in order, each as a batch."""

    def __init__(self, windows: ValidationWindowDataset, parts_by_window: list[list[Window]]) -> None:
        parts = copy.copy(windows)
        parts.windows = list(itertools.chain.from_iterable(parts_by_window))
        super().__init__(parts)
        self.windows = windows
        self.parts_by_window = parts_by_window
        self.is_split = len(parts) > len(parts_by_window)


def _get_rank_and_world_size(trainer: Trainer | None) -> tuple[int, int]:
    return (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)


def _keep_batch(batch: Any) -> Any:
    return batch


def _unwrap_batch(batches: list[Any]) -> Any:
    return batches[0]
