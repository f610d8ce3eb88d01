"""The LightningDataModule of indoor benchmarks. A batch is one scene, whose frames are decoded as it is mapped."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from scene4d.datamodules.indoor.benchmarks import Benchmark, Frames, Truth
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError


class BenchmarkScene:
    """One batch: a scene that is read on demand, so that an unreadable one fails in the step and not in the loader.

    Attributes:
        name: None for the padding that gives every rank the same number of batches.
    """

    def __init__(self, benchmark: Benchmark, name: str | None, cut_at_missing_pose: bool = False) -> None:
        self.name = name
        self.classes = tuple(benchmark.classes)
        self._benchmark = benchmark
        self._cut_at_missing_pose = cut_at_missing_pose

    def read_ground_truth(self) -> Truth:
        assert self.name is not None
        return self._benchmark.truth(self.name)

    def open_frames(self) -> Frames:
        assert self.name is not None
        frames = self._benchmark.recording(self.name)
        if self._cut_at_missing_pose:
            frames = _cut_at_missing_pose(frames, self.name)
        return self._benchmark.check_frames(frames) if hasattr(self._benchmark, "check_frames") else frames


class IndoorDataModule(LightningDataModule):
    """Serves each scene of `benchmark` once, to one rank, for `Trainer.validate`, `test` and `predict`.

    Args:
        benchmark: An `OccupancyBenchmark`, generated `Rooms`, or any other `Benchmark`.
        cut_at_missing_pose: Use the frames that FreeOcc's released code does: those before the first one without a
            finite pose or, if there is none, all but the last.
    """

    def __init__(self, benchmark: Benchmark, cut_at_missing_pose: bool = False) -> None:
        super().__init__()
        self.benchmark = benchmark
        self.cut_at_missing_pose = cut_at_missing_pose

    def test_dataloader(self) -> DataLoader:
        rank_count = self.trainer.world_size if self.trainer else 1
        rank = self.trainer.global_rank if self.trainer else 0
        names: list[str | None] = list(self.benchmark.scenes)
        # DistributedSampler would fill the last round with repeated scenes, which would then be mapped twice.
        names += [None] * (math.ceil(len(names) / rank_count) * rank_count - len(names))
        scenes: Any = [BenchmarkScene(self.benchmark, name, self.cut_at_missing_pose) for name in names]
        sampler: DistributedSampler = DistributedSampler(scenes, rank_count, rank, shuffle=False)
        return DataLoader(scenes, batch_size=None, sampler=sampler)

    def val_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()


def _cut_at_missing_pose(frames: Frames, scene: str) -> Frames:
    """Return the leading frames that have poses, without the last if all have. A single frame is kept."""
    poses = frames.poses
    count = next((index for index in range(len(frames)) if index not in poses), max(len(frames) - 1, 1))
    if not count:
        raise UserError(f"The first frame of {scene} has no pose, so data.cut_at_missing_pose=true leaves none.")
    return frames[:count] if isinstance(frames, Recording) else _LeadingFrames(frames, count)


class _LeadingFrames:
    """The first `count` frames of a recording that cannot be sliced."""

    def __init__(self, frames: Frames, count: int) -> None:
        self.times: list[float] = frames.times[:count]
        self.poses: dict[int, np.ndarray] = {index: pose for index, pose in frames.poses.items() if index < count}
        self._frames = frames
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Frame]:
        return itertools.islice(self._frames, self._count)
