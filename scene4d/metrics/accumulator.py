"""The base classes of the metrics. Their state is on the CPU and merges exactly, however samples are sharded."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch.distributed as dist


class Metric(ABC):
    """An accumulator. A subclass's `update` stores each sample in `state`, under a key that identifies the sample."""

    def __init__(self) -> None:
        self.state: dict[Any, Any] = {}

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """Return the metrics by name. The result is empty if there are no samples."""

    def merge(self, other: Self) -> None:
        """Add the samples of `other`. A key that both have is the same sample, and counts once."""
        self.state.update(other.state)

    def gathered(self) -> Self:
        """Return a copy with the samples of every rank. All ranks must call this, also those with no samples."""
        rank_metrics: list[Any] = [self]
        if dist.is_available() and dist.is_initialized():
            rank_metrics *= dist.get_world_size()
            dist.all_gather_object(rank_metrics, self)
        merged = copy.copy(self)
        merged.state = {}
        for metric in rank_metrics:
            merged.merge(metric)
        return merged


class SummedMetric(Metric):
    """A metric whose state is arrays of sums. It cannot detect duplicates, so each sample must be added once."""

    def add(self, key: Any, sums: np.ndarray) -> None:
        """Add `sums` to the totals under `key`."""
        self.state[key] = self.state.get(key, 0) + sums

    def merge(self, other: Self) -> None:
        """Add the totals of `other`."""
        for key, sums in other.state.items():
            self.add(key, sums)


def average_metrics(metric_sets: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over the mappings that contain it."""
    values_by_name = defaultdict(list)
    for metrics in metric_sets:
        for name, value in metrics.items():
            values_by_name[name].append(value)
    return {name: math.fsum(values) / len(values) for name, values in values_by_name.items()}


def format_range_suffixes(edges: Sequence[float]) -> list[str]:
    """Return the metric name suffix of each band between increasing `edges` in metres, such as `/0-20m`."""
    return [f"/{near:g}-{far:g}m" if far < math.inf else f"/over_{near:g}m" for near, far in itertools.pairwise(edges)]


def check_same_shape(predicted_shape: Sequence[int], truth_shape: Sequence[int]) -> None:
    """Raise ValueError if the shapes differ, since broadcasting or reshaping would give a wrong metric."""
    if tuple(predicted_shape) != tuple(truth_shape):
        raise ValueError(f"The prediction has shape {list(predicted_shape)}, but truth has {list(truth_shape)}.")
